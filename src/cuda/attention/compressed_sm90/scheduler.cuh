// The warps that find the keys. Each works out all of the block's jobs, and takes every fourth of their tiles.
#pragma once

#include "cuda/attention/chosen.cuh"
#include "cuda/attention/compressed_sm90/layout.cuh"
#include "cuda/cache/unpack.cuh"

// The problem over one source. What the compiler sees to be absent costs nothing.
DEVICE attention_params problem_of(const compressed_params &w, int source) {
    const key_source &from = w.sources[source];
    const rapt_attention &whole = w.a.p;
    attention_params a = {};
    rapt_attention &p = a.p;
    p.batch = whole.batch, p.max_q_len = whole.max_q_len, p.queries = whole.queries, p.row_of = whole.row_of;
    p.lengths = from.lengths, p.table = from.table, p.length = from.length, p.rows = from.rows;
    p.capacity = from.capacity, p.key_ratio = from.key_ratio;
    p.cache.pages = from.pages, p.cache.page_size = from.page_size, a.page_size = from.by_page_size;
    p.chosen = whole.chosen, p.chosen.entries.dtype = source ? RAPT_ABSENT : whole.chosen.entries.dtype;
    a.faults = w.a.faults;
    return a;
}

// The keys of a query in one source.
struct found_keys {
    rapt_range seen;
    int last_entry, row, k_start, block;
    rapt_divisor by_block;
};

template <bool GENERAL>
struct scheduler {
    const compressed_params &w;
    shared_memory &shared;
    const int warp; // among the schedulers
    unsigned lap;
    bool is_rehearsal; // a job without keys, which reads no memory and is not handed over

    // Of the job. A lane has the keys in the source of its parity.
    int sequence;
    const char *entries;
    found_keys found;
    bool is_illegal;

    // What rapt_resolve() and rapt_choice_of() find, in a third of the instructions. A small call's time is
    // this warp's chain of them.
    METHOD void find_keys(int token) {
        const rapt_attention &p = w.a.p;
        const key_source &from = w.sources[fresh_lane() % 2];
        int tokens = from.length, upper = 0, row = sequence, upper_row = 0, start = 0, length = 0;
        load_words(tokens, upper, from.lengths.data + (unsigned)sequence * from.lengths.row,
                   is_rehearsal ? 0 : from.lengths.width);
        load_words(row, upper_row, p.row_of.data + (unsigned)sequence * p.row_of.row,
                   is_rehearsal ? 0 : p.row_of.width);
        rapt_fault unused;
        if (!is_rehearsal)
            rapt_read_tokens(&p.queries, sequence, RAPT_FAULT_QUERY_OFFSETS, &start, &length, &unused);
        const bool is_query = (unsigned)(token - start) < (unsigned)length && from.kind != row_kind::NONE,
                   is_padding = (from.lengths.width == 8 ? upper : tokens) < 0,
                   has_keys = !upper & ((unsigned)tokens <= from.most_tokens) & !upper_row &
                              ((unsigned)row < from.rows);
        is_illegal = is_query & ((length > p.max_q_len) | (!is_padding & !has_keys));
        tokens = is_query & has_keys & !is_illegal ? tokens : 0;
        const int position = tokens - length + token - start;
        const rapt_range seen = rapt_window({from.left, from.right}, tokens, position, position);
        found = {{seen.begin, rapt_divide(seen.end, from.by_ratio)},
                 rapt_divide(tokens, from.by_ratio) - 1,
                 row,
                 0,
                 1,
                 {1, 0}};
    }

    METHOD void find_any_keys(int token) {
        rapt_sequence s;
        rapt_fault unused;
        const bool is_legal = rapt_resolve(&w.a.p, sequence, &s, &unused),
                   is_query = (unsigned)(token - s.q_start) < (unsigned)s.q_len;
        const rapt_choice c = rapt_choice_of(&w.a.p, &s, is_query ? token - s.q_start : 0, 0);
        if (fresh_lane() % 2 == 0)
            found = {is_query && s.k_len ? c.seen : rapt_range{},
                     is_query && s.k_len ? c.last_entry : -1,
                     s.row,
                     s.k_start,
                     c.block,
                     c.by_block},
            is_illegal = is_query && !is_legal;
    }

    METHOD void find_sources(const job_place &at) {
        const rapt_attention &p = w.a.p;
        sequence = p.queries.offsets.width && !is_rehearsal
                       ? rapt_owner_of(&p.queries.offsets, p.batch, at.token)
                       : at.outer;
        entries = rapt_at(&p.chosen.entries, (unsigned)at.outer, (unsigned)at.token, 0);
        found = {{}, -1, 0, 0, 1, {1, 0}}, is_illegal = false;
        if (p.batch)
            find_keys(at.token);
        if (GENERAL && p.batch && !is_rehearsal)
            find_any_keys(at.token);
    }

    METHOD rapt_choice choice_in(int source) const {
        const auto own = [&](auto x) { return __shfl_sync(FULL_WARP, x, source); };
        return {entries,
                {own(found.seen.begin), own(found.seen.end)},
                GENERAL ? own(found.block) : 1,
                GENERAL ? rapt_divisor{own(found.by_block.multiplier), own(found.by_block.shift)}
                        : rapt_divisor{1, 0},
                own(found.last_entry)};
    }

    METHOD int tiles_in(int source) const {
        const rapt_choice c = choice_in(source);
        const bool has_entries = !source && w.a.p.chosen.entries.dtype;
        const int count = c.last_entry < 0 ? 0 : has_entries ? used_count(w.a.p, c) : c.seen.end - c.seen.begin;
        return (int)((unsigned)(count + KEYS - 1) / KEYS);
    }

    METHOD key_tile &take_turn() {
        mbarrier_wait(&shared.tile_pipeline.empty[warp], ++lap % 2);
        return shared.tiles[warp];
    }

    METHOD void hand_over() const {
        if (!is_rehearsal)
            mbarrier_arrive(&shared.tile_pipeline.full[warp]);
    }

    // A lane takes two keys. Calls meanwhile(the tile) as their pages are on their way.
    template <typename Meanwhile>
    METHOD void describe_keys(int source, int first, Meanwhile meanwhile) {
        const attention_params a = problem_of(w, source);
        const rapt_choice choice = choice_in(source);
        const int lane = fresh_lane(), row = __shfl_sync(FULL_WARP, found.row, source),
                  k_start = GENERAL ? __shfl_sync(FULL_WARP, found.k_start, source) : 0;
        const bool has_keys = choice.last_entry >= 0, has_units = w.sources[source].kind == row_kind::FP4;
        bool is_poisoned = is_illegal;
        pending_entry pending[2];
        cache_slot slots[2];
#pragma unroll
        for (int i = 0; i < 2; i++)
            pending[i] = find_entry(a.p, choice, first + 32 * i + lane, has_keys);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int key = check_entry(a, sequence, choice, pending[i], first + 32 * i + lane,
                                        [&] { is_poisoned = true; });
            slots[i] = find_slot(a, row, k_start + key, has_keys && key >= 0);
        }
        key_tile &to = take_turn();
        meanwhile(to);
        if (const rapt_cache &c = w.a.p.cache; has_units && lane < 2)
            (&to.units.x)[lane] =
                CODE_UNIT *
                (source || !has_keys ? 1 : rapt_descale(lane ? &c.v.descale : &c.k.descale, sequence, 0));
#pragma unroll
        for (int i = 0; i < 2; i++) {
            is_poisoned |= !check_slot(a, sequence, slots[i]);
            to.slots[32 * i + lane] = {slots[i].page, slots[i].offset};
        }
        const uint64_t holes = __ballot_sync(FULL_WARP, slots[0].offset < 0) |
                               (uint64_t)__ballot_sync(FULL_WARP, slots[1].offset < 0) << 32;
        is_poisoned = __any_sync(FULL_WARP, is_poisoned);
        if (lane == 0)
            to.holes = holes, to.source = source, to.has_units = has_units, to.is_poisoned = is_poisoned;
    }

    // Into L2.
    METHOD void prefetch_rows(const rapt_view &rows, int job) const {
        const job_place at = place_of(w, recomputed_uniform(job));
        const int bytes = DIM * rapt_dtype_bytes(rows.dtype),
                  count = rapt_min(w.a.p.heads - at.first_head, ROWS);
        if (rows.head == bytes && elect_one())
            prefetch_run(rapt_at(&rows, at.outer, at.token, at.first_head), count * bytes);
    }

    METHOD void describe_job(key_tile &to, int job, bool is_first, bool is_last, bool is_split) const {
        const rapt_attention &p = w.a.p;
        const job_place at = place_of(w, recomputed_uniform(job));
        const auto first_in = [&](const rapt_view &rows) {
            return rapt_at(&rows, (unsigned)at.outer, (unsigned)at.token, (unsigned)at.first_head);
        };
        if (fresh_lane())
            return;
        to.job = job, to.first_head = at.first_head, to.is_first = is_first, to.is_last = is_last,
        to.is_split = is_split;
        if (is_split)
            to.out = (char *)partial_row(w.a, job * ROWS);
        else if (is_last)
            to.out = first_in(p.out), to.lse = p.lse.data ? (float *)first_in(p.lse) : nullptr;
    }

    // Gives the tiles of all its work tile's splits. `count` is that of the block's earlier tiles.
    METHOD int take_job(int job, unsigned &count) {
        const rapt_attention &p = w.a.p;
        find_sources(place_of(w, job));
        const int window_tiles = tiles_in(1), tiles = rapt_max(window_tiles + tiles_in(0), 1),
                  each = rapt_divide(tiles + w.splits - 1, w.by_splits), begin = place_of(w, job).split * each,
                  end = rapt_min(begin + each, tiles);
#pragma unroll 1
        for (int tile = begin + (int)((warp - count) % SCHEDULERS); tile < end; tile += SCHEDULERS) {
            const bool is_near = tile < window_tiles;
            describe_keys(is_near, KEYS * (is_near ? tile : tile - window_tiles), [&](key_tile &to) {
                describe_job(to, job, tile == begin, tile == end - 1, each < tiles);
            });
            hand_over();
            if (job >= (int)gridDim.x && tile == begin)
                prefetch_rows(w.queries, job);
            if (GENERAL && has_prior(p) && tile == end - 1)
                prefetch_rows(p.prior_out, job);
        }
        count += rapt_max(end - begin, 0);
        return tiles;
    }

    // For the kernel that combines. With splits, a block has one job.
    METHOD void describe_split(int tiles) const {
        const rapt_attention &p = w.a.p;
        const int job = (int)blockIdx.x, each = rapt_divide(tiles + w.splits - 1, w.by_splits),
                  count = rapt_ceil_div(tiles, each);
        const job_place at = place_of(w, job);
        const int rows = count > 1 && at.split < count ? rapt_min(p.heads - at.first_head, ROWS) : 0,
                  row = thread_id() % WARPGROUP;
        if (row < rows)
            partial_row(w.a, job * ROWS + row)->target = target_of(p, at.outer, at.token, at.first_head + row);
        if (row == ROWS)
            split_records(w.a)[job] =
                rapt_record_of(rapt_even_splits(count, at.split, job * ROWS, ROWS), rows, DIM);
    }

    // Those without queries too.
    METHOD void check_sequences() const {
#pragma unroll 1
        for (int i = (int)(blockIdx.x + fresh_lane() * gridDim.x); i < 2 * w.a.p.batch;
             i += 32 * (int)gridDim.x) {
            rapt_sequence s;
            rapt_fault fault;
            const attention_params own = problem_of(w, i % 2);
            if (w.sources[i % 2].kind != row_kind::NONE &&
                !(GENERAL && i % 2 == 0 ? rapt_resolve(&w.a.p, i / 2, &s, &fault)
                                        : rapt_resolve(&own.p, i / 2, &s, &fault)))
                report(w.a.faults, fault);
        }
    }

    // While the kernel ahead ends, the last warp rehearses, which fetches the instructions and the arguments.
    METHOD void run() {
        const int first = (int)blockIdx.x, step = (int)gridDim.x;
        unsigned count = warp;
        int tiles = 0;
        is_rehearsal = warp == SCHEDULERS - 1 && w.jobs;
        if (is_rehearsal && elect_one())
            prefetch_tensor_map(&w.query_map), prefetch_tensor_map(&w.tail_map);
#pragma unroll 1
        for (int job = is_rehearsal ? first - step : first;; job += step) {
            if (job == first)
                pdl_wait_and_launch_dependents(), is_rehearsal = false, count = lap = 0;
            if (job >= w.jobs)
                break;
            tiles = take_job(rapt_max(job, 0), count);
        }
        key_tile &end = take_turn();
        if (fresh_lane() == 0)
            end.source = -1;
        hand_over();
        if (w.splits > 1)
            describe_split(tiles);
        if (warp == SCHEDULERS - 1)
            check_sequences();
    }
};
