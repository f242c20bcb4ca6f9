// Prefill on Hopper: a persistent block on each multiprocessor, with a warpgroup that schedules and loads and
// two or three that do the math. docs/hopper.md has the reasons.
#include "cuda/hopper/loaders.cuh"
#include "cuda/hopper/maps.cuh"
#include "cuda/hopper/math.cuh"
#include "cuda/hopper/scheduler.cuh"
#include "cuda/sweep.cuh"

constexpr int CACHED_BYTES = 8 << 20; // of K and V; each half of L2 keeps its own copy of what its side reads

template <int D>
DEVICE void init_barriers(shared_memory<D> &shared) {
    using S = shape<D>;
    for (auto &slabs : shared.q_ring)
        slabs.init(WARPGROUP);
    shared.k_ring.init(S::MATH_WARPS);
    shared.v_ring.init(S::MATH_WARPS);
    shared.job_ring.init(S::THREADS - 32);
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
            schedule<D, SHAPED>(h, shared, ticket);
            wait_for_previous_kernel(); // so that the end of this kernel means the end of both
        } else if (role == 1) {
            load_queries(h, shared);
        } else {
            key_loader<D, SHAPED>{h, shared, role == 2}.run();
        }
    } else {
        grow_registers<S::MATH_REGISTERS>();
        sweep(h.a, (role - 4) * (int)gridDim.x + (int)blockIdx.x, S::MATH_WARPS * (int)gridDim.x);
        math_warp<T, D, SHAPED>(h, shared, role - 4).run();
    }
}

template <typename T, int D>
struct hopper_launcher {
    static cudaError_t run(const attention_params &a, const launch_site &site) {
        using S = shape<D>;
        const rapt_attention &p = a.p;
        // Under batch invariance, tiles lie on a fixed grid of keys and no item is split.
        const int pack_heads =
            rapt_pack_heads(p.group, p.batch_invariant ? RAPT_MAX_SIZE : p.max_q_len, SLAB_ROWS, S::GROUPS);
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
        h.tiling.key_alignment = p.batch_invariant ? S::KEYS : p.table.width && h.box_keys ? h.box_keys : 1;
        h.tiling.cached_keys = CACHED_BYTES / ((p.cache.dim + p.cache.dim_v) * (int)sizeof(T));
        h.tiling.most_parts = p.batch_invariant
                                  ? 1
                                  : rapt_min(site.multiprocessors,
                                             PREFILL_PARTIAL_BYTES / (S::MATH_WARPS * sizeof(warp_partial<D>)));

        if (!describe_queries(h, site) || !describe_keys<D>(h, site))
            return cudaErrorInvalidValue;
        constexpr int BYTES = sizeof(shared_memory<D>);
        static_assert(BYTES <= 227 << 10 && S::MATH_WARPS <= MAX_MATH_WARPS);
        return a.shaped
                   ? launch<rapt_hopper_kernel<T, D, true>>(site, site.multiprocessors, S::THREADS, BYTES, h)
                   : launch<rapt_hopper_kernel<T, D, false>>(site, site.multiprocessors, S::THREADS, BYTES, h);
    }
};

cudaError_t launch_hopper(const attention_params &a, const launch_site &site) {
    const int dim = a.p.cache.dim_v > shape<192>::DV ? MAX_TUNED_DIM : widest(a.p.cache);
    return specialise<hopper_launcher, 64, 128, 192, 256>(a.p.dtype, dim, a, site);
}
