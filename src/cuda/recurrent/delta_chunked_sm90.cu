// The delta rule on Hopper, with a gate for each head, in chunks of 64 tokens. docs/internals/recurrent.md has
// the formulas and the reasons.
//
// A persistent block takes items. One warp loads their chunks. Of three warpgroups, one or two hold the state,
// and the others prepare chunks in turn, ahead of it.
#include "cuda/ptx/tensor_map.cuh"
#include "cuda/recurrent/delta_chunked_sm90/convolver.cuh"
#include "cuda/recurrent/delta_chunked_sm90/loader.cuh"
#include "cuda/recurrent/delta_chunked_sm90/prepare.cuh"
#include "cuda/recurrent/delta_chunked_sm90/state.cuh"
#include "plan/features.h"

constexpr int STATE_REGISTERS = 184, PREPARER_REGISTERS = 96, LOADER_REGISTERS = 48;

template <typename F>
static __global__ void __launch_bounds__(THREADS, 1)
    rapt_sm90_delta_kernel(const __grid_constant__ hopper_chunked_params h) {
    extern __shared__ __align__(1024) char memory[];
    shared_memory &shared = *(shared_memory *)memory;
    const rapt_recurrent &p = h.c.a.p;
    const int warp = warp_id();
    if (warp == LOADER_WARP) {
        prefetch_tensor_map(&h.k), prefetch_tensor_map(&h.q), prefetch_tensor_map(&h.v);
        pdl_wait_and_launch_dependents();
        // Two narrow items without output take less time than a wide one with it. A wide one without it gains
        // only by convolving the keys once.
        constexpr bool MAY_MIX = F::IS_LAYER && F::ERASES;
        progress at = survey(h.c, MAY_MIX && p.conv.width ? widens::SOME_SEGMENTS : widens::WHOLE_REQUESTS);
        if (MAY_MIX && at.mixes) {
            progress unused = at;
            find_item(h.c, unused, blockIdx.x, shared.items[0]);
            __syncwarp(); // all wait for the item
            at.state_warps = shared.items[0].length && !shared.items[0].has_output ? WIDE_WARPS : NARROW_WARPS;
        }
        if (lane_id() == 0) {
            shared.at = at;
            shared.stage_pipeline.init(32, 32 * at.state_warps);
            shared.item_pipeline.init(32, 32 * (at.state_warps + 1));
            mbarrier_init(&shared.item_wanted, 32);
            for (int i = 0; i < STAGES; i++)
                mbarrier_init(&shared.is_convolved[i], 2 * 32),
                    mbarrier_init(&shared.is_prepared[i], WARPGROUP);
        }
    } else if (warp < LOADER_WARP) {
        for (unsigned i = threadIdx.x; i < sizeof shared.prepared / RAPT_VECTOR_BYTES; i += 32 * LOADER_WARP)
            ((uint4 *)shared.prepared)[i] = {};
    }
    pdl_wait_and_launch_dependents();
    fence_async_proxy();
    __syncthreads(); // all wait for the barriers, the zeros and the progress

    const int state_warps = recomputed_uniform(shared.at.state_warps);
    if (warp >= LOADER_WARP) {
        setmaxnreg_dec<LOADER_REGISTERS>();
        if (warp == LOADER_WARP)
            loader_warp<F>{h, p, shared}.run();
        else if (warp == SCHEDULER_WARP)
            schedule<F>(h.c, shared);
        else if (has_convolvers<F>(p, shared))
            convolver{p, shared}.run();
    } else if (warp >= state_warps) {
        setmaxnreg_dec<PREPARER_REGISTERS>();
        preparer<F>{p, shared}.run(LOADER_WARP / 4 - 1 - fresh_warp() / 4);
    } else {
        setmaxnreg_inc<STATE_REGISTERS>();
        unsigned chunks = 0;
#pragma unroll 1
        for (pipeline_state<ITEM_SLOTS> at;; at.release(shared.item_pipeline)) {
            at.wait_until_full(shared.item_pipeline);
            const item &w = shared.items[at.index];
            if (!__any_sync(FULL_WARP, w.length))
                return;
            if (__any_sync(FULL_WARP, w.is_legal))
                state_warp<F>{{h.c.a, w, warp}, shared}.run(chunks);
            else
                spoil_output(p, w, shared.at.state_warps);
        }
    }
}

template <bool ERASES, bool IS_LAYER>
constexpr auto launch_form =
    launch<rapt_sm90_delta_kernel<chunk_form<ERASES, IS_LAYER>>, hopper_chunked_params>;

cudaError_t launch_delta_chunked_sm90(const recurrent_params &a, const launch_site &site) {
    static_assert(sizeof(shared_memory) <= RAPT_SM90_BYTES);
    const rapt_recurrent &p = a.p;
    hopper_chunked_params h;
    const auto describe_rows = [&](CUtensorMap *map, const rapt_view &rows, int heads, int dim) {
        return describe(map, site, rows.data, dim,
                        {{heads, rows.head, 1},
                         {p.tokens.count, rows.token, CHUNK},
                         {p.tokens.offsets.width ? 1 : p.batch, rows.outer, 1}});
    };
    if (!describe_rows(&h.q, p.q, p.heads / p.group, p.dim) ||
        !describe_rows(&h.k, p.k, p.heads / p.group, p.dim) || !describe_rows(&h.v, p.v, p.heads, p.dim_v))
        return cudaErrorInvalidValue;
    const auto run = rapt_is_whole_layer(&p)
                         ? (p.gates.erases ? launch_form<true, true> : launch_form<false, true>)
                     : p.gates.erases ? launch_form<true, false>
                                      : launch_form<false, false>;
    return launch_passes(h.c, a, site.route,
                         [&] { return run(site, site.gpu.usable, THREADS, sizeof(shared_memory), h); });
}
