// What the wide kernel's warps do together for plan/schedule/wide.h.
#pragma once

#include "cuda/attention/wide_sm90/layout.cuh"

DEVICE int rank_in_cluster(const wide_params &w) {
    return (int)blockIdx.x & (w.schedule.worker_blocks - 1);
}

DEVICE rapt_block block_of(const wide_params &w) {
    return {&w.a,
            &w.schedule,
            w.prefix.plan,
            split_records(w.a) + 2 * blockIdx.x,
            KEYS,
            (int)blockIdx.x >> (w.schedule.worker_blocks - 1),
            rank_in_cluster(w),
            w.takes_long};
}

// Past the last entry it is nothing.
DEVICE rapt_wide_cost cost_at(const wide_params &w, int index, rapt_entry &e) {
    const rapt_block b = block_of(w);
    e = index < rapt_entry_count(&b) ? rapt_entry_of(&b, index) : rapt_entry{};
    return rapt_wide_cost_of(&b, &e, w.clusters, w.most_iterations);
}

DEVICE rapt_wide_cost sum_of_lanes(rapt_wide_cost x) {
    const auto sum = [](int own) { return (int)__reduce_add_sync(FULL_WARP, own); };
    return {sum(x.iterations), sum(x.flat), (int)__reduce_max_sync(FULL_WARP, x.longest), sum(x.other)};
}

// By every warp, before the block divides into roles.
DEVICE void add_up_stretch(const wide_params &w, rapt_wide_cost *costs) {
    const int warp = warp_id();
    rapt_wide_cost sum = {};
#pragma unroll 1
    for (int i = 0; i < w.stretch; i += 32) {
        rapt_entry e;
        const rapt_wide_cost x = cost_at(w, warp * w.stretch + i + fresh_lane(), e);
        sum = {sum.iterations + x.iterations, sum.flat + x.flat, rapt_max(sum.longest, x.longest),
               sum.other + x.other};
    }
    sum = sum_of_lanes(sum);
    if (fresh_lane() == 0)
        costs[warp] = sum;
}

// By the scheduler's warp, as is all that follows.
DEVICE void start_cursor(const wide_params &w, const rapt_wide_cost *costs, rapt_wide_cursor &cursor) {
    const rapt_block b = block_of(w);
    const rapt_wide_cost all = sum_of_lanes(fresh_lane() < WARPS ? costs[fresh_lane()] : rapt_wide_cost{});
    if (fresh_lane() == 0)
        cursor = rapt_wide_start(&b, all, w.clusters);
    __syncwarp(); // all wait for the cursor
}

// The entry that has an iteration, or else a work tile of the static schedule. `at` becomes relative to that
// entry. There is none only if another stream has changed the lengths.
DEVICE bool find_entry(const wide_params &w, const rapt_wide_cost *costs, bool in_share, bool is_all_static,
                       int &at, rapt_entry &found) {
    const auto pass = [&](const rapt_wide_cost &x) {
        const int through = warp_scan(in_share ? x.iterations : x.other + is_all_static * x.flat);
        const int passed = __popc(__ballot_sync(FULL_WARP, through <= at));
        at -= __reduce_max_sync(FULL_WARP, through <= at ? through : 0);
        return passed;
    };
    const rapt_block b = block_of(w);
    const int count = recomputed_uniform(rapt_entry_count(&b));
    int index =
        count <= 32 ? 0 : w.stretch * pass(fresh_lane() < WARPS ? costs[fresh_lane()] : rapt_wide_cost{});
#pragma unroll 1
    for (; index < count; index += 32) {
        rapt_entry e;
        const int passed = pass(cost_at(w, index + fresh_lane(), e));
        if (fresh_lane() == passed)
            found = e;
        if (passed < 32)
            return true;
    }
    return false;
}

// One try at the next job, which may leave it without tiles. False if it has some already, or if there are no
// more. With one vote for both, ptxas sees that the warp stays whole, and uses its uniform registers.
DEVICE bool try_job(const wide_params &w, const rapt_wide_cost *costs, rapt_wide_cursor &cursor, job &j) {
    const rapt_block b = block_of(w);
    const bool in_share = cursor.next < cursor.share.end;
    int at = in_share ? cursor.next : rapt_static_number(&b, &cursor, w.clusters);
    if (__any_sync(FULL_WARP, j.tiles || (!in_share && at >= cursor.static_jobs)))
        return false;
    const unsigned splits = rapt_max(cursor.splits, 1), split = at % splits;
    at = (int)(at / splits);
    if (!find_entry(w, costs, in_share, cursor.splits, at, j.e))
        return false;
    __syncwarp(); // lane 0 waits for the entry, and for the others' reads of the cursor and the job
    if (fresh_lane() == 0) {
        in_share ? rapt_take_from_share(&b, &cursor, at, &j) : rapt_take_static(&b, &cursor, at, split, &j);
        rapt_find_unmasked(&b, &j);
    }
    return true;
}

// By a lane. A job of sparse attention has one query, and is left without rows if its token is none.
DEVICE void take_query(const wide_params &w, const rapt_sparse_block &own, job &j) {
    const rapt_attention &p = w.a.p;
    rapt_sequence s;
    int query;
    const bool exists = w.finder.find(p, own.token, s, query);
    j.e = {}, j.e.s = s, j.poisoned = 0, j.partial_at = -1, j.kv_head = own.kv_head;
    j.rows = exists ? rapt_min(p.group - own.first_row, ROWS) : 0;
    j.e.work.rows = s.q_len * p.group, j.first_row = query * p.group + own.first_row;
    if (exists)
        j.choice = rapt_choice_of(&p, &s, query, own.kv_head);
}

// As try_job() in sparse attention, where all work tiles are alike and are assigned in order, with their
// splits. A cluster's blocks take neighbouring tiles of rows.
DEVICE bool try_sparse_job(const wide_params &w, rapt_wide_cursor &cursor, job &j) {
    const rapt_attention &p = w.a.p;
    const rapt_block b = block_of(w);
    const int splits = w.grid.splits, at = recomputed_uniform(cursor.round) * w.clusters + b.worker,
              first = rapt_divide(at, w.grid.by_splits), split = at - first * splits,
              area = (first * w.schedule.worker_blocks + b.member) * splits + split;
    if (__any_sync(FULL_WARP, j.tiles || !w.grid.tokens || area >= w.schedule.workers))
        return false;
    __syncwarp(); // lane 0 waits for the others' reads of the cursor and the job
    if (fresh_lane() == 0)
        cursor.round++, take_query(w, rapt_sparse_block_of(&w.grid, area), j);
    __syncwarp(); // all wait for what lane 0 has found
    if (__any_sync(FULL_WARP, j.rows)) {
        const int tiles = rapt_max((int)((used_count(p, j.choice) + KEYS - 1u) / KEYS), 1);
        if (fresh_lane() == 0)
            rapt_take_part(&b, &cursor, 0, tiles, splits, split, area, 1, &j);
    }
    return true;
}

template <bool SPARSE>
DEVICE void next_job(const wide_params &w, const rapt_wide_cost *costs, rapt_wide_cursor &cursor, job &j) {
    if (fresh_lane() == 0)
        j.tiles = 0;
    __syncwarp(); // all wait for that
#pragma unroll 1
    while (SPARSE ? try_sparse_job(w, cursor, j) : try_job(w, costs, cursor, j))
        __syncwarp(); // all wait for what lane 0 has decided
    const int lane = fresh_lane();
    if (!j.tiles && !w.takes_long && lane >= cursor.records && lane < 2)
        block_of(w).records[lane].items.end = 0;
}

// A block's first job has no rows. The keys that stream through L2 have evicted the kernel's instructions, and
// this makes the other roles fetch theirs while the scheduler works, before the copies keep the memory busy.
DEVICE job warm_up_job() {
    job j = {};
    j.e.work.rows = j.e.s.q_len = j.tiles = 1;
    j.partial_at = -1;
    return j;
}
