// The scheduler warp: draws tile indices from the grid's counter, and turns each into a job.
//
// They number the items of the batch in two passes: first the sequences with heavy items, then the rest, so
// that the kernel does not end on a heavy one. A block's indices only grow, so a window slides over the batch.
#pragma once

#include "cuda/attention/mask.cuh"
#include "cuda/attention/prefill_sm90/layout.cuh"

constexpr int HEAVY_SHARE = 8; // an item is heavy from this fraction of a block's work

DEVICE rapt_cost cost_of(const hopper_params &h, int b, rapt_sequence *s) {
    rapt_fault unused;
    rapt_resolve(&h.a.p, b, s, &unused);
    return rapt_cost_of(&h.a.p, &h.tiling, s, h.a.short_len);
}

// By the whole block, before it divides into roles: each warp's share of the sum of items times key tiles.
DEVICE void sum_costs(const hopper_params &h, int64_t *warp_cost) {
    int64_t sum = 0;
    for (int b = (int)threadIdx.x; b < h.a.p.batch; b += (int)blockDim.x) {
        rapt_sequence s;
        const rapt_cost cost = cost_of(h, b, &s);
        sum += (int64_t)cost.items * cost.key_tiles;
    }
    sum = warp_scan(sum);
    if (lane_id() == 31)
        warp_cost[threadIdx.x / 32] = sum;
}

// By the scheduler's warp, unless the item has more turns.
template <typename S>
DEVICE void draw_tile_index(const hopper_params &h, shared_memory<S> &shared) {
    __syncwarp(); // the writer waits for the readers of the last one
    if (lane_id() == 0 && !shared.scheduler_state.turn && !(is_paired<S>(h) && rank_in_pair()))
        shared.tile_index = (int64_t)atomicAdd(&h.a.scratch->counters.next_tile, 1ull);
}

// By that warp in both blocks of a pair, for each job.
template <typename S>
DEVICE void pass_tile_index(shared_memory<S> &shared, pipeline_state<ITEM_SLOTS> at) {
    if (lane_id())
        return;
    if (rank_in_pair()) {
        mbarrier_arrive_expect_tx(&shared.has_index[at.index], sizeof(int64_t));
        mbarrier_wait(&shared.has_index[at.index], at.lap);
        shared.tile_index = shared.passed_indices[at.index];
    } else {
        store_in_block(1, &shared.passed_indices[at.index], shared.tile_index, &shared.has_index[at.index]);
    }
}

// False at the end of the second pass.
template <typename S>
DEVICE bool slide(const hopper_params &h, shared_memory<S> &shared) {
    scheduler &state = shared.scheduler_state;
    const bool starts_over = state.next >= h.a.p.batch, light = state.light || starts_over;
    const int next = starts_over ? 0 : state.next;
    if (__any_sync(FULL_WARP, starts_over && state.light))
        return false;
    sequence_window &window = shared.window;
    const int lane = fresh_lane();
    __syncwarp(); // the writers of the window wait for lane 0's reads of the last one
    rapt_cost cost = {0, 0};
    if (next + lane < h.a.p.batch)
        cost = cost_of(h, next + lane, &window.s[lane]);
    int64_t total = 0;
#pragma unroll 1
    for (const int64_t share : shared.warp_cost)
        total += share;
    if (light == ((int64_t)cost.key_tiles * HEAVY_SHARE * (gridDim.x >> is_paired<S>(h)) >= total))
        cost.items = 0;
    int splits = rapt_splits_of(&h.tiling, cost, total), rows = 0;
    if (splits > 1) {
        const rapt_sequence &s = window.s[lane];
        const rapt_range chunks = rapt_chunks_of(rapt_visible(&h.a.p, &s, 0, s.q_len - 1), S::KEYS);
        splits = h.a.p.batch_invariant ? chunks.end - chunks.begin : splits;
        rows = cost.items * splits * rapt_split_rows(&h.tiling, &s, S::GROUPS << is_paired<S>(h));
    }
    // Only chunks can be too many.
    if (rows > h.tiling.split_rows)
        splits = 1, rows = 0;
    const int rows_through = rapt_min(state.rows + warp_scan(rows), h.tiling.split_rows + 1);
    splits = rows_through > h.tiling.split_rows ? 1 : splits;
    window.splits[lane] = splits, window.first_row[lane] = rows_through - rows;
    const int count = cost.items * splits;
    const int64_t items_through = state.items + warp_scan((int64_t)count);
    window.first_item[lane] = items_through - count;
    __syncwarp(); // the state's writer waits for its readers
    if (lane == 31)
        state = {items_through, next + 32, rows_through, 0, light};
    __syncwarp(); // lane 0 waits for the window
    return true;
}

// Fills the slot with the block's next job. False if there is none.
template <typename S>
DEVICE bool hand_out(const hopper_params &h, shared_memory<S> &shared, pipeline_state<ITEM_SLOTS> at) {
    scheduler &state = shared.scheduler_state;
    if (is_paired<S>(h))
        pass_tile_index(shared, at);
    __syncwarp(); // all wait for the index
    while (__any_sync(FULL_WARP, shared.tile_index >= state.items) && slide(h, shared)) {
    }
    const int64_t &tile_index = shared.tile_index;
    const sequence_window &window = shared.window;
    const int owner = __popc(__ballot_sync(FULL_WARP, window.first_item[fresh_lane()] <= tile_index)) - 1;
    const bool exists = tile_index < state.items;
    at.wait_until_empty(shared.job_pipeline);
    job &j = shared.jobs[at.index];
    if (lane_id() == 0 && exists) {
        const int index = (int)(tile_index - window.first_item[owner]);
        j.s = window.s[owner];
        j.poisoned = 0;
        rapt_place_item(&h.a.p, &h.tiling, &window.s[owner], window.splits[owner], index, &j.item);
        j.split_rows = rapt_split_rows(&h.tiling, &window.s[owner], S::GROUPS << is_paired<S>(h));
        j.first_row = window.first_row[owner] + j.item.number * window.splits[owner] * j.split_rows;
    }
    __syncwarp(); // orders nothing: it ends the life of the registers above, of which there are few
    if (S::SCORE_MOD && exists && h.a.p.tree.width) {
        const uint64_t tree = tree_of_sequence(h.a.p, window.s[owner]);
        if (lane_id() == 0)
            j.tree = tree;
    }
    if (S::EXPANDS && exists && lane_id() == 0) {
        const rapt_attention &p = h.a.p;
        j.score_descale = rapt_descale(&p.q_descale, j.s.index, j.item.kv_head) *
                          rapt_descale(&p.cache.k.descale, j.s.index, j.item.kv_head);
        j.v_descale = rapt_descale(&p.cache.v.descale, j.s.index, j.item.kv_head);
    }
    if (lane_id() == 0) {
        j.splits = exists ? window.splits[owner] : 0;
        if (exists) {
            j.turn = state.turn;
            j.turns = rapt_bound_item(&h.a.p, &h.tiling, &j.s, j.splits, j.turn, S::KEYS, &j.item);
            state.turn = j.turn + 1 < j.turns ? j.turn + 1 : 0;
            j.whole_tiles = {rapt_ceil_div(rapt_max(j.item.common.begin - j.item.first_key, 0), S::KEYS),
                             rapt_max(j.item.common.end - j.item.first_key, 0) / S::KEYS};
            if (is_paired<S>(h) && rank_in_pair())
                j.item.first_query += S::GROUPS * h.subtile_queries, j.first_row += S::GROUPS * SUBTILE_ROWS;
        }
        mbarrier_arrive(&shared.job_pipeline.full[at.index]);
        // Every block draws exactly one index past the end, so after the last of those nobody draws.
        if (tile_index == state.items + (gridDim.x >> is_paired<S>(h)) - 1 && !exists)
            h.a.scratch->counters.next_tile = 0;
    }
    return __any_sync(FULL_WARP, exists);
}

template <typename S>
DEVICE void schedule(const hopper_params &h, shared_memory<S> &shared) {
    pipeline_state<ITEM_SLOTS> at;
    for (unsigned parity = 0; hand_out(h, shared, at); parity ^= 1) {
        at.advance();
        mbarrier_wait(&shared.job_wanted, parity);
        draw_tile_index(h, shared);
    }
}
