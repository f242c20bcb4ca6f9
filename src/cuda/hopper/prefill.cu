// Prefill on Hopper: a persistent block on each multiprocessor, with a warpgroup that schedules and loads and
// two or three that do the math. docs/hopper.md has the reasons.
#include "cuda/hopper/loaders.cuh"
#include "cuda/hopper/math.cuh"
#include "cuda/hopper/scheduler.cuh"
#include "cuda/sweep.cuh"

constexpr int CACHED_BYTES = 8 << 20; // of K and V; each half of L2 keeps its own copy of what its side reads

template <int D>
DEVICE void init_barriers(shared_memory<D> &shared) {
    using S = shape<D>;
    for (auto &slabs : shared.q_ring)
        slabs.init(4);
    shared.k_ring.init(S::MATH_WARPS);
    shared.v_ring.init(S::MATH_WARPS);
    shared.job_ring.init(S::MATH_WARPS + 3);
    init_barrier(&shared.job_wanted, 1);
    init_barrier(&shared.v_landed, 1);
    fence_async_proxy();
}

template <typename T, int D, bool SHAPED>
static __global__ void __launch_bounds__(shape<D>::THREADS, 1)
    rapt_hopper_kernel(const __grid_constant__ hopper_params h) {
    using S = shape<D>;
    extern __shared__ __align__(1024) char memory[];
    shared_memory<D> &shared = *(shared_memory<D> *)memory;
    if (threadIdx.x == 32)
        init_barriers(shared);
    if (threadIdx.x == 64) {
        prefetch_tensor_map(&h.q);
        prefetch_tensor_map(&h.k);
        prefetch_tensor_map(&h.v);
    }
    // Beside the decode kernel, that one has already waited for everything earlier, and the two share no data.
    if (!h.a.side_by_side)
        wait_for_previous_kernel();
    let_next_kernel_start();
    const int64_t ticket = threadIdx.x < 32 ? draw_ticket(h) : 0;
    weigh_batch(h, shared.warp_burden);
    __syncthreads(); // all wait for the barriers, and the scheduler for the weights

    const int role = warp_id();
    if (role < 4) {
        shrink_registers<S::LOADER_REGISTERS>();
        if (role == 0) {
            schedule(h, shared, ticket);
            wait_for_previous_kernel(); // so that the end of this kernel means the end of both
        } else if (role == 1) {
            load_queries(h, shared);
        } else {
            key_loader<D>{h, shared, role == 2}.run();
        }
    } else {
        grow_registers<S::MATH_REGISTERS>();
        sweep(h.a, (role - 4) * (int)gridDim.x + (int)blockIdx.x, S::MATH_WARPS * (int)gridDim.x);
        math_warp<T, D, SHAPED>(h, shared, role - 4).run();
    }
}

struct map_axis {
    int size;
    int64_t stride;
    int box;
};

// Rows of `dim` elements along three axes, cut into boxes one panel wide.
static bool describe(CUtensorMap *map, const launch_site &site, void *data, int dim, map_axis y, map_axis z,
                     map_axis w) {
    const auto size = [](map_axis axis) { return (cuuint64_t)rapt_max(axis.size, 1); };
    const cuuint64_t sizes[] = {(cuuint64_t)dim, size(y), size(z), size(w)};
    const cuuint64_t strides[] = {(cuuint64_t)y.stride, (cuuint64_t)z.stride, (cuuint64_t)w.stride};
    const cuuint32_t box[] = {PANEL_COLUMNS, (cuuint32_t)y.box, (cuuint32_t)z.box, (cuuint32_t)w.box},
                     steps[] = {1, 1, 1, 1};
    return site.device->driver->encode_tensor_map(
               map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, data, sizes, strides, box, steps,
               CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
}

// The largest box that fits both a tile and a page a whole number of times. The swizzle needs a multiple of 8.
static int box_keys_of(const rapt_attention &p, int tile_keys) {
    int keys = tile_keys;
    while (p.table.width && keys && (tile_keys % keys || p.cache.page_size % keys))
        keys -= 8;
    return keys;
}

template <typename T, int D>
struct hopper_launcher {
    static cudaError_t run(const attention_params &a, const launch_site &site) {
        using S = shape<D>;
        const rapt_attention &p = a.p;
        const int pack_heads = rapt_pack_heads(p.group, p.max_q_len, SLAB_ROWS, S::GROUPS);
        hopper_params h = {};
        h.a = a;
        h.headroom = RESCALE_LOG2 / a.factor;
        h.pack_heads = rapt_divisor_of(pack_heads);
        h.slab_queries = SLAB_ROWS / pack_heads;
        h.box_keys = box_keys_of(p, S::KEYS);
        h.tiling.pack_heads = pack_heads;
        h.tiling.packs = p.heads / pack_heads;
        h.tiling.queries = h.slab_queries * S::GROUPS;
        h.tiling.keys = S::KEYS;
        h.tiling.key_alignment = p.table.width && h.box_keys ? h.box_keys : 1;
        h.tiling.cached_keys = CACHED_BYTES / (2 * p.cache.dim * (int)sizeof(T));
        h.tiling.most_parts =
            rapt_min(site.multiprocessors, PREFILL_PARTIAL_BYTES / (S::MATH_WARPS * sizeof(warp_partial<D>)));

        const auto describe_cache = [&](CUtensorMap *map, const rapt_view &side) {
            return describe(map, site, side.data, p.cache.dim,
                            {p.cache.page_size, side.token, rapt_max(h.box_keys, 1)},
                            {p.cache.kv_heads, side.head, 1}, {p.cache.pages, side.outer, 1});
        };
        if (!describe(&h.q, site, p.q.data, p.cache.dim, {p.heads, p.q.head, pack_heads},
                      {p.queries.count, p.q.token, h.slab_queries},
                      {p.queries.offsets.width ? 1 : p.batch, p.q.outer, 1}) ||
            !describe_cache(&h.k, p.cache.k) || !describe_cache(&h.v, p.cache.v))
            return cudaErrorInvalidValue;
        constexpr int BYTES = sizeof(shared_memory<D>);
        static_assert(BYTES <= 227 << 10 && S::MATH_WARPS <= MAX_MATH_WARPS);
        return a.shaped
                   ? launch<rapt_hopper_kernel<T, D, true>>(site, site.multiprocessors, S::THREADS, BYTES, h)
                   : launch<rapt_hopper_kernel<T, D, false>>(site, site.multiprocessors, S::THREADS, BYTES, h);
    }
};

cudaError_t launch_hopper(const attention_params &a, const launch_site &site) {
    return specialise<hopper_launcher, 64, 128, 256>(a.p.dtype, a.p.cache.dim, a, site);
}
