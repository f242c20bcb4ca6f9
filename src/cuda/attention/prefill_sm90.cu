// Prefill on Hopper: a persistent block on each multiprocessor, with a warpgroup that schedules and loads and
// two or three consumers. docs/internals/prefill.md has the reasons.
#include "cuda/attention/empty_rows.cuh"
#include "cuda/attention/prefill_sm90/consumer.cuh"
#include "cuda/attention/prefill_sm90/expand.cuh"
#include "cuda/attention/prefill_sm90/maps.cuh"

template <typename S>
DEVICE void init_barriers(const hopper_params &h, shared_memory<S> &shared) {
    for (auto &subtiles : shared.q_pipeline)
        subtiles.init(1, WARPGROUP);
    const int writers = S::EXPANDS || !h.box_keys ? 4 : 1, readers = S::CONSUMER_WARPS << is_paired<S>(h);
    shared.k_pipeline.init(writers, readers);
    shared.v_pipeline.init(writers, readers);
    for (int i = 0; i < 2 * S::STAGES; i++)
        mbarrier_init(&shared.landed[i % 2][i / 2], writers);
    shared.job_pipeline.init(1, S::THREADS - 32);
    for (int i = 0; i < ITEM_SLOTS && S::MAY_PAIR; i++)
        mbarrier_init(&shared.has_index[i], 1);
    shared.scheduler_state = {};
    mbarrier_init(&shared.job_wanted, 1);
    mbarrier_init(&shared.v_landed, 1);
    fence_async_proxy();
}

template <typename S>
static __global__ void __launch_bounds__(S::THREADS, 1)
    rapt_sm90_prefill_kernel(const __grid_constant__ hopper_params h) {
    extern __shared__ __align__(1024) char memory[];
    shared_memory<S> &shared = *(shared_memory<S> *)memory;
    if (threadIdx.x == 32)
        init_barriers(h, shared);
    if (threadIdx.x == 64) {
        prefetch_tensor_map(&h.q);
        if (h.box_keys)
            prefetch_tensor_map(&h.k), prefetch_tensor_map(&h.v);
    }
    // Beside the decode kernel, that one has already waited for everything earlier, and the two share no data.
    if (!h.a.side_by_side)
        pdl_wait();
    pdl_launch_dependents();
    if (threadIdx.x == S::THREADS - 1 && !(is_paired<S>(h) && rank_in_pair()))
        shared.tile_index = (int64_t)atomicAdd(&h.a.scratch->counters.next_tile, 1ull);
    sum_costs(h, shared.warp_cost);
    // All wait for the barriers, and the scheduler for the weights.
    is_paired<S>(h) ? cluster_sync() : __syncthreads();

    const int role = warp_id();
    if (role < 4 * S::LOADER_GROUPS) {
        setmaxnreg_dec<S::LOADER_REGISTERS>();
        if constexpr (S::IS_SMALL) {
            expanding_warp<S>{{h, shared}}.run();
        } else if (S::EXPANDS || !h.box_keys) {
            gathering_warp<S>{{h, shared}}.run();
        } else if (role == 0) {
            schedule(h, shared);
        } else if (role == 1) {
            pipeline_state<S::Q_STAGES> at;
            for_each_job(shared, [&](const job &j) { load_queries(h, shared, j, at), at.advance(); });
        } else {
            key_loader<S>{h, shared, role == 2}.run();
        }
        if (thread_id() < 32)
            pdl_wait(); // so that the end of this kernel means the end of both
    } else {
        setmaxnreg_inc<S::CONSUMER_REGISTERS>();
        fill_empty_rows(h.a, (role - 4 * S::LOADER_GROUPS) * (int)gridDim.x + (int)blockIdx.x,
                        S::CONSUMER_WARPS * (int)gridDim.x);
        consumer_warp<S>(h, shared, role - 4 * S::LOADER_GROUPS).run();
    }
    if (is_paired<S>(h))
        __syncwarp(), cluster_sync(); // each block waits until the other is done with its shared memory
}

template <typename S>
static cudaError_t launch_shape(const attention_params &a, const launch_site &site) {
    hopper_params h = {};
    h.a = a;
    h.headroom = RESCALE_LOG2 / a.factor;
    h.box_keys = S::IS_SMALL ? 0 : rapt_box_keys(&a.p, S::IS_QUANTISED ? S::KEYS / 4 : S::KEYS);
    h.has_runs = rapt_has_runs(&a.p);
    h.pairs = S::MAY_PAIR && rapt_pairs_blocks(&a.p, site.gpu.usable);
    launch_site own = site;
    own.cluster_size = 1 + h.pairs;
    const int subtiles = S::GROUPS * own.cluster_size;
    h.tiling = rapt_tiling_of(&a, &site.route, site.gpu.usable / own.cluster_size, subtiles, S::KEYS,
                              h.box_keys, S::DV);
    h.pack_heads = rapt_divisor_of(h.tiling.pack_heads), h.subtile_queries = h.tiling.queries / subtiles;
    if (!describe_queries(h, site) || !describe_keys<S>(h, site))
        return cudaErrorInvalidValue;
    constexpr int BYTES = sizeof(shared_memory<S>);
    static_assert(BYTES <= RAPT_SM90_BYTES);
    return launch<rapt_sm90_prefill_kernel<S>>(own, h.tiling.blocks * own.cluster_size, S::THREADS, BYTES, h);
}

// As in the route, codes come in fewer sizes.
template <typename Format, int D>
struct hopper_launcher {
    static constexpr int DIM = Format::IS_QUANTISED && D == 192 ? 256 : D;

    static cudaError_t run(const attention_params &a, const launch_site &site) {
        const bool modifies = site.route.prefill.features & RAPT_FEATURE_SOFTCAP;
        if constexpr (D <= 128 && !shape<Format, DIM, false, false>::EXPANDS) {
            if (!modifies && !a.p.gate.dtype && !a.p.batch_invariant)
                return launch_shape<shape<Format, DIM, false, false, true>>(a, site);
        }
        return modifies ? launch_shape<shape<Format, DIM, true, false>>(a, site)
                        : launch_shape<shape<Format, DIM, false, false>>(a, site);
    }
};

cudaError_t launch_prefill_sm90(const attention_params &a, const launch_site &site) {
    const rapt_launch &l = site.route.prefill;
    if (l.features & RAPT_SMALL_CACHES)
        return l.dim == 64    ? hopper_launcher<small_cache, 64>::run(a, site)
               : l.dim == 128 ? hopper_launcher<small_cache, 128>::run(a, site)
                              : hopper_launcher<small_cache, 256>::run(a, site);
    if (l.kernel == RAPT_SM90_PREFILL_FP8)
        return (l.dim == 64    ? launch_shape<shape<e4m3, 64, false, true>>
                : l.dim == 128 ? launch_shape<shape<e4m3, 128, false, true>>
                               : launch_shape<shape<e4m3, 256, false, true>>)(a, site);
    return specialise<hopper_launcher, 64, 128, 192, 256>(a.p.cache.k.rows.dtype, l.dim, a, site);
}
