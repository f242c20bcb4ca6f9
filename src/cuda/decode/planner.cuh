// Finds the block's run from the lengths on the device. Unless it says otherwise, a function is called by the
// whole block.
#pragma once

#include "cuda/decode/layout.cuh"

// Of the blocks, where the Hopper kernel has work beside this one. It is enough to keep memory busy.
constexpr int SIDE_BY_SIDE_PERCENT = 55;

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
    find_work(*d.given, KEYS, b, spare + threadIdx.x);
    return spare[threadIdx.x];
}

// Calls visit(value, its copy) for a small batch's index values. Each of `warps` warps takes a tensor.
template <typename Control, typename Visit>
DEVICE void for_each_value(const decode_params &d, Control &c, int warp, int warps, Visit visit) {
#pragma unroll 1
    for (int i = warp; i < WATCHED; i += warps) {
        const rapt_indices &from = d.given->watched[i];
#pragma unroll 1
        for (int b = lane_id(); from.width && b < d.a.p.batch + (i < WATCHED_OFFSETS); b += 32) {
            int low = 0, high = 0;
            load_words(low, high, from.data + b * from.row, from.width);
            visit(join_words(low, high, from.width), c.watched[i][b]);
        }
    }
}

// By a warp of each block: the start of each row of the table, so that the page ids do not wait for the
// lengths.
DEVICE void prefetch_table(const decode_params &d) {
    constexpr int LINE_BYTES = 128;
    const rapt_attention &p = d.a.p;
    if (!p.table.width || !p.batch || p.table.column != p.table.width || p.row_of.width)
        return;
    const unsigned number = lane_id() * gridDim.x + blockIdx.x, row = number % p.batch;
    const int column = (int)(number / p.batch) * (LINE_BYTES / p.table.width);
    if ((int64_t)column * p.cache.page_size < p.capacity)
        prefetch_row(table_entry(p.table, (int)row, column), 1);
}

DEVICE void watch_indices(const decode_params &d, control &c, int warp, int warps) {
    for_each_value(d, c, warp, warps, [](int64_t value, int64_t &copy) { copy = value; });
}

// For this thread's share.
DEVICE bool have_indices_changed(const decode_params &d, const control &c, int warp, int warps) {
    bool changed = false;
    for_each_value(d, c, warp, warps, [&](int64_t value, int64_t copy) { changed |= value != copy; });
    return changed;
}

// The problem of a small batch, with the copies in place of its index tensors.
DEVICE rapt_attention watched_problem(const decode_params &d, const control &c) {
    rapt_attention p = d.a.p;
#pragma unroll
    for (int i = 0; i < WATCHED; i++)
        watched_in(p, i) = {(const char *)c.watched[i], sizeof(int64_t), 0, watched_in(p, i).width ? 8 : 0};
    return p;
}

// Takes a small batch to hand. Until plan_run() is done, a thread may read only its own sequence's work.
template <int KEYS>
DEVICE void take_batch(const decode_params &d, control &c) {
    const rapt_attention p = watched_problem(d, c);
    if ((int)threadIdx.x < p.batch)
        c.works[threadIdx.x] = rapt_decode_work_of(&p, &d.dealing, KEYS, (int)threadIdx.x);
    if (threadIdx.x == 0)
        c.first_sequence = 0, c.work_count = p.batch;
}

// Takes part of a large batch to hand.
template <int KEYS>
DEVICE void take_window(const decode_params &d, control &c) {
    const int first = c.next.work, count = rapt_min(d.a.p.batch - first, WINDOW);
    if ((int)threadIdx.x < count)
        find_work(*d.given, KEYS, first + (int)threadIdx.x, &c.works[threadIdx.x]);
    if (threadIdx.x == 0)
        c.first_sequence = first, c.work_count = count, c.start = c.next, c.start.work = 0;
    __syncthreads(); // all wait for the window
}

// Each thread counts the places of a stretch of sequences; the one whose stretch holds the run's start finds
// it. A batch that fits the window must be in it.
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
    // Every run starts with a change of unit, so the first unit's is not counted.
    int64_t total = -d.dealing.unit_cost, before = through - mine - d.dealing.unit_cost;
#pragma unroll
    for (int w = 0; w < MAX_WARPS; w++) {
        const int64_t places = w < threads / 32 ? c.warp_places[w] : 0;
        total += places;
        before += w < (int)threadIdx.x / 32 ? places : 0;
    }

    const int blocks = (int)gridDim.x * (has_long && d.a.side_by_side ? SIDE_BY_SIDE_PERCENT : 100) / 100;
    const rapt_run run = rapt_run_of(&d.dealing, total, rapt_max(blocks >> d.team_log2, 1), team_of(d));
    if (threadIdx.x == 0) {
        c.run = run;
        if (run.begin >= total)
            c.start = c.next = {run.end, 0, 0, 0, 0};
    }
    const int64_t after = before + mine;
#pragma unroll 1
    for (int b = first; before <= run.begin && run.begin < after; b++) {
        const rapt_decode_work &w =
            stretch == 1 && !fits_window(d) ? spare[threadIdx.x] : work_of<KEYS>(d, c, b, spare);
        if (run.begin < before + rapt_places_of(&d.dealing, &w))
            c.start = c.next = rapt_enter_run(&d.dealing, &w, b, before, &run);
        before += rapt_places_of(&d.dealing, &w);
    }
    __syncthreads(); // all wait for the thread that found the start
}
