// Finds the block's run from the lengths on the device. Every function is called by the whole block.
#pragma once

#include "cuda/decode/layout.cuh"

// Of the blocks, where the Hopper kernel has work beside this one. It is enough to keep memory busy.
constexpr int SIDE_BY_SIDE_PERCENT = 60;

DEVICE bool is_same(const rapt_decode_work &a, const rapt_decode_work &b) {
    return a.units == b.units && a.s.q_len == b.s.q_len && a.s.k_len == b.s.k_len;
}

DEVICE bool fits_window(const decode_params &d) {
    return d.a.p.batch <= WINDOW;
}

// One copy serves all uses in a large batch, where its latency matters little.
static __device__ __noinline__ void find_work(const decode_params &d, int tile_keys, int b,
                                              rapt_decode_work *w) {
    *w = rapt_decode_work_of(&d.a.p, &d.dealing, tile_keys, b);
}

// In a large batch this overwrites a place of the thread's own, in the rings.
template <int KEYS>
DEVICE const rapt_decode_work &work_of(const decode_params &d, const control &c, int b,
                                       rapt_decode_work *spare) {
    if (fits_window(d))
        return c.works[b];
    find_work(d, KEYS, b, spare + threadIdx.x);
    return spare[threadIdx.x];
}

// Takes a small batch to hand. Returns whether its places differ from those that were there.
template <int KEYS>
DEVICE bool take_batch(const decode_params &d, control &c) {
    bool differs = false;
    if ((int)threadIdx.x < d.a.p.batch) {
        const rapt_decode_work w = rapt_decode_work_of(&d.a.p, &d.dealing, KEYS, (int)threadIdx.x);
        differs = !is_same(w, c.works[threadIdx.x]);
        c.works[threadIdx.x] = w;
    }
    if (threadIdx.x == 0)
        c.first_sequence = 0, c.work_count = d.a.p.batch;
    return __syncthreads_or(differs); // all wait for the window
}

// Takes part of a large batch to hand.
template <int KEYS>
DEVICE void take_window(const decode_params &d, control &c, int first) {
    const int count = rapt_min(d.a.p.batch - first, WINDOW);
    if ((int)threadIdx.x < count)
        find_work(d, KEYS, first + (int)threadIdx.x, &c.works[threadIdx.x]);
    if (threadIdx.x == 0)
        c.first_sequence = first, c.work_count = count;
    __syncthreads(); // all wait for the window
}

// Each thread counts the places of a stretch of sequences; the one whose stretch holds the run's start finds
// it. A batch that fits the window must be in it. In the result, `work` is the index of the sequence.
template <int KEYS>
DEVICE void plan_run(const decode_params &d, control &c, rapt_decode_work *spare) {
    const int batch = d.a.p.batch, threads = (int)blockDim.x;
    const int stretch = batch <= threads ? 1 : rapt_ceil_div(batch, threads),
              first = (int)threadIdx.x * stretch;
    int64_t mine = 0;
    bool has_long = false;
#pragma unroll 1
    for (int b = first; b < rapt_min(first + stretch, batch); b++) {
        const rapt_decode_work &w = work_of<KEYS>(d, c, b, spare);
        mine += rapt_places_of(&d.dealing, &w);
        has_long |= w.s.k_len && w.s.q_len > d.dealing.short_len;
    }
    const int64_t through = running_sum(mine);
    if (lane_id() == 31)
        c.warp_places[threadIdx.x / 32] = through;
    has_long = __syncthreads_or(has_long); // all wait for every warp's total
    int64_t total = 0, before = through - mine;
#pragma unroll
    for (int w = 0; w < MAX_WARPS; w++) {
        const int64_t places = w < threads / 32 ? c.warp_places[w] : 0;
        total += places;
        before += w < (int)threadIdx.x / 32 ? places : 0;
    }

    const int blocks = (int)gridDim.x * (has_long && d.a.side_by_side ? d.knob >> 8 : 100) / 100;
    const rapt_run run = rapt_run_of(&d.dealing, total, rapt_max(blocks >> d.team_log2, 1), team_of(d));
    if (threadIdx.x == 0) {
        c.run = run;
        if (run.begin >= total)
            c.start = {run.end, 0, 0, 0, 0};
    }
    const int64_t after = before + mine;
#pragma unroll 1
    for (int b = first; before <= run.begin && run.begin < after; b++) {
        const rapt_decode_work &w =
            stretch == 1 && !fits_window(d) ? spare[threadIdx.x] : work_of<KEYS>(d, c, b, spare);
        if (run.begin < before + rapt_places_of(&d.dealing, &w))
            c.start = rapt_enter_run(&d.dealing, &w, b, before, &run);
        before += rapt_places_of(&d.dealing, &w);
    }
    __syncthreads(); // all wait for the thread that found the start
}
