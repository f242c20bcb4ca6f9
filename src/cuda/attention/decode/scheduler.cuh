// What a block of either decode kernel does together for plan/schedule/decode.h: it takes its splits one after
// another, and may merge them with those of other blocks.
#pragma once

#include "cuda/attention/decode/new_slots.cuh"
#include "cuda/attention/empty_rows.cuh"

// In shared memory, so that the main loop has the registers.
struct control {
    rapt_decode_cursor at;
    rapt_decode_job
        jobs[3];       // this one and the next, in turn; and one that only appends another sequence's keys
    rapt_range needed; // the sequences whose keys this job has still to append; see new_slots.cuh
    rapt_split_record
        records[2]; // if the kernel merges: of the work tiles that the block has in common with others
    rapt_choice choice;
    int partial_at;
    bool is_last_of[2];
    bool has_empty_rows; // some queries belong to no sequence, or in stream-K some sequence has no keys
};
static_assert(sizeof(control) <= RAPT_DECODE_STATIC_BYTES);

// A job that needs other sequences' new keys goes through HELPS for each, with FINDS before and after, and then
// AGAIN.
enum class phase { FIRST, FINDS, HELPS, AGAIN };

DEVICE bool is_scheduler() {
    return threadIdx.x == blockDim.x - 1; // its warp is the first to be done with a split
}

DEVICE rapt_block block_of(const decode_params &d, control &c, int tile_keys) {
    const int worker = rapt_divide((int)blockIdx.x, d.by_worker_blocks);
    return {&d.a,
            &d.schedule,
            d.prefix.plan,
            d.schedule.merger ? c.records : split_records(d.a) + d.block_records * blockIdx.x,
            tile_keys,
            worker,
            (int)blockIdx.x - worker * d.schedule.worker_blocks};
}

DEVICE rapt_static_block static_block_of(const decode_params &d, int block = (int)blockIdx.x) {
    const int sequence = rapt_divide(block, d.by_sequence_workers),
              within = block - sequence * d.schedule.sequence_workers,
              work_tile = rapt_divide(within, d.schedule.by_splits);
    return {sequence, work_tile, within - work_tile * d.schedule.splits};
}

// By the block, for stream-K. Each thread adds up a stretch of the entries, and the one in whose stretch the
// share begins sets the cursor. Gives whether the thread has met a sequence without keys.
DEVICE bool find_share(const decode_params &d, const rapt_block &b, rapt_decode_cursor &at, char *memory) {
    const int entries = rapt_entry_count(&b);
    const int stretch = (entries + (int)blockDim.x - 1) >> (31 - __clz((int)blockDim.x)),
              first = (int)threadIdx.x * stretch;
    int64_t mine = 0, total;
    bool has_long = false, has_empty = false;
#pragma unroll 1
    for (int i = first; i < rapt_min(first + stretch, entries); i++) {
        const rapt_entry e = rapt_entry_of(&b, i);
        mine += rapt_iterations_of(&d.schedule, &e.work);
        has_long |= e.s.k_len && !e.work.rows, has_empty |= !e.s.k_len;
    }
    const int64_t before = block_scan(mine, (int64_t *)memory, total, has_long) - mine;
    const rapt_share share = rapt_decode_share(&b, total, has_long ? d.side_by_side_percent : 0);
    if (share.begin < share.end ? before <= share.begin && share.begin < before + mine : threadIdx.x == 0)
        at = {share, share.begin, before, first};
    return has_empty;
}

// By the block, once it has left all its partial results.
template <typename F>
DEVICE void merge_splits(const decode_params &d, control &c) {
    const int count = recomputed_uniform(c.at.records);
    const bool by_last = d.schedule.merger == RAPT_LAST_BLOCK;
    if (!count)
        return;
    if (by_last) {
        __syncthreads(); // the arrivals wait for every warp's stores
        if ((int)threadIdx.x < count) {
            const rapt_splits &s = c.records[threadIdx.x].splits;
            const bool is_ordered = d.schedule.is_ordered;
            const int area =
                is_ordered ? s.first_row / d.schedule.area_rows : s.first_row >> d.schedule.rows_log2;
            c.is_last_of[threadIdx.x] =
                arrive_last(&d.a.scratch->counters.work_tiles[area], is_ordered ? s.end - s.begin : 1, s.count);
        }
    }
    by_last ? __syncthreads() : cluster_sync(); // all wait for every split's partial result
#pragma unroll 1
    for (int i = 0; i < count; i++)
        if (__any_sync(FULL_WARP, !by_last || c.is_last_of[i]))
            d.schedule.is_ordered ? combine_chunks(d.a, c.records[i])
                                  : combine_work_tile<F::IS_TALL>(d.a, c.records[i]);
}

// Finds the block's first job, or in stream-K an empty one, in which the scheduler finds the first. guess(own)
// may start what need not wait for the job.
template <typename F, typename Guess>
DEVICE void begin_block(const decode_params &d, control &c, const rapt_sparse_grid &sparse, char *memory,
                        Guess guess) {
    const rapt_attention &p = d.a.p;
    const rapt_static_block own = static_block_of(d);
    if (d.new_slots_at)
        new_slots{d, memory}.clear();
    if (!d.follows_append)
        pdl_wait_and_launch_dependents();
    else
        see_finished_kernels();
    if (d.new_slots_at)
        new_slots{d, memory}.prefetch();
    bool has_empty = false;
    if (p.chosen.block) {
        if (is_scheduler())
            c.jobs[0] = rapt_sparse_job(&p, &sparse, (int)blockIdx.x, F::KEYS, &c.choice, &c.partial_at),
            c.at.records = 2;
    } else if (!d.schedule.splits) {
        prefetch_table(p, (int)blockIdx.x, (int)threadIdx.x);
        if (threadIdx.x == 0)
            c.jobs[0].keys = 0, c.jobs[0].is_last = false;
        has_empty = __syncthreads_or(find_share(d, block_of(d, c, F::KEYS), c.at, memory));
    } else {
        if (d.new_slots_at) // for the other blocks' new slots
            prefetch_table(p, (int)blockIdx.x, (int)threadIdx.x);
        guess(own);
        if (is_scheduler()) {
            const rapt_block block = block_of(d, c, F::KEYS);
            c.at.records = 0, c.jobs[0] = rapt_static_job(&block, own, F::TAKES_PROMPTS);
        }
    }
    if (threadIdx.x == 0) {
        const rapt_range owned = rapt_owned_tokens(&p.queries, p.batch);
        c.has_empty_rows = has_empty || owned.end - owned.begin < p.queries.count;
        c.needed = {INT32_MAX, 0};
    }
    if (d.new_slots_at)
        new_slots{d, memory}.fill();
}

// By the scheduler, while the first keys of job n are on their way.
template <typename F>
DEVICE void look_ahead(const decode_params &d, control &c, unsigned n, bool finds_help) {
    const rapt_block block = block_of(d, c, F::KEYS);
    const rapt_decode_job &j = c.jobs[n % 2];
    rapt_decode_job &next = c.jobs[finds_help ? 2 : ~n % 2];
    const int helped = finds_help ? c.needed.begin++ : -1;
    if (!finds_help && j.keys)
        c.partial_at = rapt_leave_split(&block, &c.at, &j, static_block_of(d).split);
    if (finds_help ? helped < c.needed.end : !j.is_last)
        rapt_next_decode_job(&block, &c.at, helped, &next);
    if (finds_help) {
        next.kv_head = j.kv_head, next.is_last = helped >= c.needed.end;
        c.needed = next.is_last ? rapt_range{INT32_MAX, 0} : c.needed;
    }
}

// split_of(job, needed) gives what has start(is_first, waits) and run(partial_at). `needed` is null once the
// new keys that the job reads have been stored.
template <typename F, typename SplitOf>
DEVICE void run_jobs(const decode_params &d, control &c, SplitOf split_of) {
    phase now = phase::FIRST;
#pragma unroll 1
    for (unsigned n = 0;;) {
        // All wait for the job, and the writers of shared memory for the last job's readers. In stream-K the
        // scheduler finds the first job while the others still list the new slots.
        if (!F::APPENDS || n || d.schedule.splits)
            __syncthreads();
        const rapt_decode_job &j = c.jobs[now == phase::HELPS ? 2 : n % 2];
        auto s = split_of(j, now == phase::FIRST ? &c.needed : nullptr);
        const bool has_keys = now != phase::FINDS && __any_sync(FULL_WARP, j.keys);
        if (has_keys)
            s.start(now == phase::FIRST, d.follows_append && n < 2); // the first job with keys
        if (is_scheduler() && now <= phase::FINDS && !d.a.p.chosen.block)
            look_ahead<F>(d, c, n, now == phase::FINDS);
        if (has_keys)
            s.run(c.partial_at);
        if (d.new_slots_at && now != phase::AGAIN &&
            __any_sync(FULL_WARP, now != phase::FIRST || (has_keys && c.needed.end))) {
            __syncthreads(); // all wait for the helping job
            now = now != phase::FINDS                        ? phase::FINDS
                  : __any_sync(FULL_WARP, c.jobs[2].is_last) ? phase::AGAIN
                                                             : phase::HELPS;
            continue;
        }
        if (__any_sync(FULL_WARP, j.is_last))
            return;
        n++, now = phase::FIRST;
    }
}

template <typename F>
DEVICE void end_block(const decode_params &d, control &c) {
    const rapt_attention &p = d.a.p;
    if (!F::APPENDS &&
        recomputed_uniform(d.follows_append)) // it may have had no keys; a second wait passes at once
        pdl_wait_and_launch_dependents();
#pragma unroll 1
    for (int i = is_scheduler() ? c.at.records : 2; i < d.block_records; i++)
        block_of(d, c, F::KEYS).records[i].items.end = 0;
    if (d.schedule.merger)
        merge_splits<F>(d, c);
    if (!d.a.fills_empty_rows || fresh_warp()) // the rest is then never fetched
        return;
    // Under a static schedule this falls to each sequence's first block.
    const rapt_static_block own = static_block_of(d, recomputed_uniform((int)blockIdx.x));
    const bool is_static = d.schedule.splits && !p.chosen.block;
    if (p.chosen.block ||
        (is_static ? !own.work_tile && !own.split && (c.has_empty_rows || !c.jobs[0].keys) : c.has_empty_rows))
        fill_empty_rows(d.a, is_static ? own.sequence : (int)blockIdx.x, is_static ? p.batch : (int)gridDim.x);
}
