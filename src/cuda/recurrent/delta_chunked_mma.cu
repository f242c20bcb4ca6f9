// The delta rule in chunks of 16 tokens, on the tensor cores. docs/internals/recurrent.md has the formulas and
// the reasons.
//
// A persistent block takes items. Some of its warps hold the state, and go through the chunks in order. Each of
// the others prepares whole chunks by itself, ahead of them.
#include "cuda/recurrent/delta_chunked_mma/prepare.cuh"
#include "cuda/recurrent/delta_chunked_mma/state.cuh"
#include "plan/features.h"

template <typename F>
static __global__ void __launch_bounds__(32 * F::WARPS, 1)
    rapt_delta_chunked_kernel(const __grid_constant__ chunked_params c) {
    extern __shared__ __align__(1024) char memory[];
    __shared__ control shared;
    stage<F> *stages = (stage<F> *)memory;
    const int warp = warp_id();
    pdl_wait_and_launch_dependents();
    if (warp == F::WARPS - 1) {
        const progress at = survey(c, F::IS_LARGE ? widens::NEVER : widens::SEGMENTS_TOO);
        if (lane_id() < MAX_STAGES)
            mbarrier_init(&shared.full[lane_id()], 32),
                mbarrier_init(&shared.empty[lane_id()], 32 * at.state_warps);
        if (lane_id() == 0)
            shared.at = at;
    }
    __syncthreads(); // all wait for the progress

    const int state_warps = recomputed_uniform(shared.at.state_warps),
              preparers = rapt_min(F::WARPS - state_warps, c.stages);
    const roles warps = {state_warps, preparers, 2 * preparers <= c.stages ? 2 * preparers : preparers};
    const bool joins = !F::IS_LARGE && c.is_second_pass;
    unsigned laps = 0;
    // Before each item all wait for it, and for the end of the last one, at barrier 1.
    if (warp < state_warps) {
#pragma unroll 1
        for (int parity = 0;; parity ^= 1) {
            bar_sync(1, 32 * F::WARPS);
            const item &w = shared.items[parity];
            if (!w.length)
                return;
            if (!w.is_legal) {
                spoil_output(c.a.p, w, state_warps);
                continue;
            }
            state_warp<F> own = {{c.a, w, warp}};
            own.begin((uint4 *)memory);
            if (joins)
                bar_arrive(2, 32 * F::WARPS);
            own.run(shared, stages, warps.stages, laps);
        }
    }
    // For want of registers, the bits above the stages' say which item this is.
    constexpr unsigned IS_ODD = 1 << MAX_STAGES, IS_LATER = 2 * IS_ODD;
#pragma unroll 1
    for (;; laps = (laps ^ IS_ODD) | IS_LATER) {
        item &w = shared.items[laps / IS_ODD % 2];
        if (fresh_warp() == F::WARPS - 1)
            next_item(c, shared.at, laps < IS_LATER, F::IS_LAYER, w);
        bar_sync(1, 32 * F::WARPS);
        if (!w.length)
            return;
        if (joins && w.is_legal)
            bar_sync(2, 32 * F::WARPS); // the stages wait for the states that are parked in them
        const int index = fresh_warp() - state_warps;
        if (w.is_legal && index < preparers)
            preparer<F>{{c.a.p}, w, shared, stages, warps}.run(index, laps);
    }
}

template <typename Format, int D>
struct delta_launcher {
    template <int DIM, bool CHANNELS, bool IS_LAYER>
    static cudaError_t run_form(const recurrent_params &a, const launch_site &site) {
        using F = chunk_form<typename Format::operand, DIM, CHANNELS, IS_LAYER>;
        static_assert(sizeof(stage<F>) <= RAPT_DELTA_STAGE_BYTES(DIM, CHANNELS) &&
                      sizeof(control) <= RAPT_DELTA_STATIC_BYTES);
        chunked_params c;
        return launch_passes(c, a, site.route, [&] {
            return launch<rapt_delta_chunked_kernel<F>>(site, site.gpu.usable, 32 * F::WARPS,
                                                        site.route.prefill.shared_bytes, c);
        });
    }

    static cudaError_t run(const recurrent_params &a, const launch_site &site) {
        constexpr int WHOLE_PANELS = PANELS<D> * PANEL_COLUMNS, OF_LAYER = D < 128 ? 128 : D; // as in the route
        if (rapt_is_whole_layer(&a.p))
            return (a.p.gates.per_channel ? run_form<OF_LAYER, true, true>
                                          : run_form<OF_LAYER, false, true>)(a, site);
        return (a.p.gates.per_channel ? run_form<WHOLE_PANELS, true, false> : run_form<D, false, false>)(a,
                                                                                                         site);
    }
};

cudaError_t launch_delta_chunked(const recurrent_params &a, const launch_site &site) {
    return specialise<delta_launcher, 64, 96, 128, 256>(a.p.q.dtype, site.route.prefill.dim, a, site);
}
