// Prefill on Hopper: a persistent block on each multiprocessor, with a warpgroup that schedules and loads and
// two or three consumers. docs/hopper.md has the reasons.
#include "cuda/common/empty_rows.cuh"
#include "cuda/sm90/prefill/consumer.cuh"
#include "cuda/sm90/prefill/loaders.cuh"
#include "cuda/sm90/prefill/maps.cuh"
#include "cuda/sm90/prefill/scheduler.cuh"

template <int D>
DEVICE void init_barriers(shared_memory<D> &shared) {
    using S = shape<D>;
    for (auto &subtiles : shared.q_pipeline)
        subtiles.init(WARPGROUP);
    shared.k_pipeline.init(S::CONSUMER_WARPS);
    shared.v_pipeline.init(S::CONSUMER_WARPS);
    shared.job_pipeline.init(S::THREADS - 32);
    mbarrier_init(&shared.job_wanted, 1);
    mbarrier_init(&shared.v_landed, 1);
    fence_async_proxy();
}

template <typename T, int D, bool SCORE_MOD>
static __global__ void __launch_bounds__(shape<D>::THREADS, 1)
    rapt_sm90_prefill_kernel(const __grid_constant__ hopper_params h) {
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
        pdl_wait();
    pdl_launch_dependents();
    const int64_t tile_index = threadIdx.x < 32 ? next_tile_index(h) : 0;
    sum_costs(h, shared.warp_cost);
    __syncthreads(); // all wait for the barriers, and the scheduler for the weights

    const int role = warp_id();
    if (role < 4) {
        setmaxnreg_dec<S::LOADER_REGISTERS>();
        if (role == 0) {
            schedule<D, SCORE_MOD>(h, shared, tile_index);
            pdl_wait(); // so that the end of this kernel means the end of both
        } else if (role == 1) {
            load_queries(h, shared);
        } else {
            key_loader<D, SCORE_MOD>{h, shared, role == 2}.run();
        }
    } else {
        setmaxnreg_inc<S::CONSUMER_REGISTERS>();
        fill_empty_rows(h.a, (role - 4) * (int)gridDim.x + (int)blockIdx.x, S::CONSUMER_WARPS * (int)gridDim.x);
        consumer_warp<T, D, SCORE_MOD>(h, shared, role - 4).run();
    }
}

template <typename T, int D>
struct hopper_launcher {
    static cudaError_t run(const attention_params &a, const launch_site &site) {
        using S = shape<D>;
        const rapt_attention &p = a.p;
        // Under batch invariance, tiles lie on a fixed grid of keys and no item is split.
        const int pack_heads =
            rapt_pack_heads(p.group, p.batch_invariant ? RAPT_MAX_SIZE : p.max_q_len, SUBTILE_ROWS, S::GROUPS);
        hopper_params h = {};
        const int taken = site.route.decode_bytes + site.route.prefix_bytes;
        h.a = a;
        h.partials = a.scratch->partials + taken;
        h.headroom = RESCALE_LOG2 / a.factor;
        h.pack_heads = rapt_divisor_of(pack_heads);
        h.subtile_queries = SUBTILE_ROWS / pack_heads;
        h.box_keys = box_keys_of(p, S::KEYS);
        h.tiling.pack_heads = pack_heads;
        h.tiling.packs = p.heads / pack_heads;
        h.tiling.queries = h.subtile_queries * S::GROUPS;
        h.tiling.keys = S::KEYS;
        h.tiling.key_alignment = p.batch_invariant ? S::KEYS : p.table.width && h.box_keys ? h.box_keys : 1;
        h.tiling.cached_keys = site.route.cached_bytes / ((p.cache.dim + p.cache.dim_v) * (int)sizeof(T));
        h.tiling.most_splits =
            p.batch_invariant
                ? 1
                : rapt_min(site.gpu.usable,
                           (RAPT_PARTIAL_BYTES - taken) / (S::CONSUMER_WARPS * (int)sizeof(warp_partial<D>)));

        if (!describe_queries(h, site) || !describe_keys<D>(h, site))
            return cudaErrorInvalidValue;
        constexpr int BYTES = sizeof(shared_memory<D>);
        static_assert(BYTES <= RAPT_SM90_PREFILL_BYTES && S::CONSUMER_WARPS <= MAX_CONSUMER_WARPS);
        return site.route.prefill.kernel == RAPT_SM90_PREFILL
                   ? launch<rapt_sm90_prefill_kernel<T, D, true>>(site, site.gpu.usable, S::THREADS, BYTES, h)
                   : launch<rapt_sm90_prefill_kernel<T, D, false>>(site, site.gpu.usable, S::THREADS, BYTES, h);
    }
};

cudaError_t launch_sm90_prefill(const attention_params &a, const launch_site &site) {
    return specialise<hopper_launcher, 64, 128, 192, 256>(a.p.q.dtype, site.route.prefill.dim, a, site);
}
