// How a block of the decode kernel finds its splits, in the terms of plan/decode_schedule.h. One thread, the
// scheduler, describes each to the others.
#pragma once

#include "cuda/attention/entry.cuh"
#include "cuda/cache/dequantise_fragment.cuh"

constexpr int MAX_WARPS = 8;

struct decode_params {
    attention_params a;
    rapt_decode_schedule schedule;
    rapt_divisor by_worker_blocks, by_splits, by_sequence_workers;
    prefix_memory prefix;
    int stages, side_by_side_percent;
    int block_records;   // for the combining kernel
    int late_warps;      // see loads_late()
    int tile_step;       // from one of a split's tiles to the next
    bool follows_append; // which has waited for all earlier kernels, so the indices can be read at once
    scale_layout k_scales, v_scales;
};

// A split, as the scheduler hands it out.
struct job {
    entry e;
    rapt_range common; // keys that all its rows see
    int kv_head, first_row, rows;
    int first_key, keys; // as if the hole were closed; whole tiles, perhaps none
    bool ends_run, ends_segments;
};

// Where a split's result goes.
struct destination {
    split_record record;
    int partial_at; // the row of its partial result, or -1
};

// One thread's, in shared memory so that the main loop has the registers.
struct scheduler {
    rapt_run run;
    int64_t before, origin; // the places at which the entry and the unit's tiles begin
    int index, unit;
    rapt_range tiles; // of the unit, that are in the run
    int next_tile, shared_units;
};

struct control {
    scheduler at;
    job jobs[2]; // this one and the next
    destination to;
    bool has_padding; // under a static schedule: some of the queries belong to no sequence
};
static_assert(sizeof(control) <= RAPT_DECODE_STATIC_BYTES);

DEVICE int worker_of(const decode_params &d) {
    return rapt_divide((int)blockIdx.x, d.by_worker_blocks);
}
DEVICE int member_of(const decode_params &d) {
    return (int)blockIdx.x - worker_of(d) * d.schedule.worker_blocks;
}
DEVICE bool is_scheduler() {
    return threadIdx.x == blockDim.x - 1; // its warp is the first to be done with a split
}
DEVICE split_record *records_of_block(const decode_params &d) {
    return (split_record *)d.a.scratch->metadata + d.block_records * blockIdx.x;
}

template <typename F>
DEVICE job job_of(const decode_params &d, const entry &e, int unit, int member, rapt_range tiles) {
    const rapt_decode_schedule &schedule = d.schedule;
    // A worker's blocks first share out a head's rows, so that L2 serves all but one of them.
    const unsigned row_tiles = (e.work.rows + (1 << schedule.rows_log2) - 1) >> schedule.rows_log2;
    const unsigned index = unit * schedule.worker_blocks + member,
                   kv_head = row_tiles > 1 ? index / row_tiles : index;
    const int first_row = (int)(index - kv_head * row_tiles) << schedule.rows_log2;
    return {e,
            e.group.members ? e.keys : rapt_common_keys(&d.a.p, &e.s, 0, e.s.q_len - 1),
            (int)kv_head,
            first_row,
            rapt_min(e.work.rows - first_row, 1 << schedule.rows_log2),
            (e.work.first_tile + tiles.begin) * F::KEYS,
            row_tiles && (int)kv_head < d.a.p.cache.kv_heads ? (tiles.end - tiles.begin) * F::KEYS : 0,
            true};
}

struct static_place {
    int sequence, unit, split;
};

DEVICE static_place static_place_of(const decode_params &d) {
    const int sequence = rapt_divide((int)blockIdx.x, d.by_sequence_workers),
              within = (int)blockIdx.x - sequence * d.schedule.sequence_workers,
              unit = rapt_divide(within, d.by_splits);
    return {sequence, unit, within - unit * d.schedule.splits};
}

template <typename F>
DEVICE job static_job(const decode_params &d, static_place place) {
    entry e = entry_at(d.a, d.prefix.plan, place.sequence, F::KEYS);
    if (F::TAKES_PROMPTS && e.work.rows > 1 << d.schedule.rows_log2) { // a unit needs only its own rows' keys
        const int row_tiles = (e.work.rows + (1 << d.schedule.rows_log2) - 1) >> d.schedule.rows_log2;
        e.work = work_of_rows(d.a, e, place.unit % row_tiles << d.schedule.rows_log2, 1 << d.schedule.rows_log2,
                              F::KEYS);
    }
    const int tiles = rapt_divide(e.work.tiles + d.schedule.splits - 1 - place.split, d.by_splits);
    return job_of<F>(d, e, place.unit, 0, {place.split, place.split + tiles});
}

// By the block, for stream-K. Each thread adds up a stretch of the entries, and the one in whose stretch the
// run begins finds the place.
template <typename F>
DEVICE void find_run(const decode_params &d, scheduler &at, char *memory) {
    int64_t *warp_places = (int64_t *)memory;
    const int entries = d.a.p.batch + (d.prefix.plan ? d.prefix.plan->groups : 0), warps = (int)blockDim.x / 32;
    const int stretch = (entries + (int)blockDim.x - 1) >> (31 - __clz((int)blockDim.x)),
              first = (int)threadIdx.x * stretch;
    const int end = rapt_min(first + stretch, entries);
    int64_t mine = 0;
    bool has_long = false;
#pragma unroll 1
    for (int i = first; i < end; i++) {
        const entry e = entry_at(d.a, d.prefix.plan, i, F::KEYS);
        mine += rapt_places_of(&d.schedule, &e.work);
        has_long |= e.s.k_len && !e.work.rows;
    }
    int64_t before = warp_scan(mine), total = 0;
    if (lane_id() == 31)
        warp_places[threadIdx.x / 32] = before;
    has_long = __syncthreads_or(has_long); // all wait for every warp's sum
    before -= mine;
#pragma unroll
    for (int w = 0; w < MAX_WARPS; w++) {
        const int64_t places = w < warps ? warp_places[w] : 0;
        total += places;
        before += w < (int)threadIdx.x / 32 ? places : 0;
    }
    const int workers = has_long && d.side_by_side_percent
                            ? d.schedule.workers * d.side_by_side_percent / 100 + 1
                            : d.schedule.workers;
    // Every run starts with a change of unit, so the first unit's is not counted.
    const rapt_run run = rapt_run_of(&d.schedule, d.schedule.unit_cost, total, workers, worker_of(d));
    if (run.begin < run.end ? before <= run.begin && run.begin < before + mine : threadIdx.x == 0)
        at = {run, run.begin < run.end ? before : run.end, 0, first, -1};
}

// Moves on to the next unit that has tiles in the run, and describes its entry. False if there is none.
template <typename F>
DEVICE bool next_unit(const decode_params &d, scheduler &at, entry &e) {
    const rapt_decode_schedule &schedule = d.schedule;
    const rapt_run &run = at.run;
#pragma unroll 1
    for (; at.before < run.end; at.index++, at.unit = -1) {
        e = entry_at(d.a, d.prefix.plan, at.index, F::KEYS);
        const int size = e.work.tiles + schedule.unit_cost, units = rapt_units_of(&schedule, &e.work);
        if (at.unit < 0 && run.begin - at.before >= size) {
            const int64_t passed = (run.begin - at.before) / size;
            at.unit = (passed < units ? (int)passed : units) - 1;
        }
#pragma unroll 1
        for (at.unit++; at.unit < units; at.unit++) {
            at.origin = at.before + (int64_t)at.unit * size + schedule.unit_cost;
            if (at.origin >= run.end)
                break;
            at.tiles = rapt_tiles_in_run(&schedule, &e.work, &run, at.origin);
            at.next_tile = at.tiles.begin;
            if (at.tiles.begin < at.tiles.end)
                return true;
        }
        at.before += rapt_places_of(&schedule, &e.work);
    }
    return false;
}

template <typename F>
DEVICE void next_job(const decode_params &d, scheduler &kept, const job &last, job &j) {
    const rapt_decode_schedule &schedule = d.schedule;
    scheduler at = kept;
    entry e;
    j.keys = 0, j.ends_run = true;
    if (schedule.segment_step && at.next_tile < at.tiles.end)
        e = last.e;
    else if (!next_unit<F>(d, at, e))
        return;
    const int first = at.next_tile;
    at.next_tile = schedule.segment_step ? rapt_min(first + rapt_segment_of(&schedule, &e.work), at.tiles.end)
                                         : at.tiles.end;
    const bool ends_unit = at.next_tile == at.tiles.end;
    kept = at;
    j = job_of<F>(d, e, at.unit, member_of(d), {first, at.next_tile});
    j.ends_run = ends_unit && at.origin + e.work.tiles + schedule.unit_cost >= at.run.end;
    j.ends_segments = ends_unit && first > 0 && at.tiles.end - at.tiles.begin == e.work.tiles;
}

// The rest of a job, which can wait until its first copies are under way.
template <typename F>
DEVICE destination place_result(const decode_params &d, scheduler &at, const job &j) {
    const rapt_decode_schedule &schedule = d.schedule;
    const rapt_decode_work &w = j.e.work;
    if (j.keys == w.tiles * F::KEYS)
        return {{}, -1};
    const rapt_splits s =
        schedule.splits
            ? rapt_static_splits(&schedule, &w, (int)blockIdx.x, static_place_of(d).split)
            : rapt_splits_in_run(&schedule, &w, &at.run, at.origin, at.tiles, worker_of(d), member_of(d));
    const split_record record = record_of(s, j.rows * (d.a.p.cache.dim_v >> 3));
    if (schedule.splits || (at.tiles.end - at.tiles.begin < w.tiles && at.next_tile == at.tiles.end))
        records_of_block(d)[at.shared_units++] = record;
    return {record,
            rapt_split_row(&s, schedule.segment_step ? (at.next_tile - 1) / rapt_segment_of(&schedule, &w)
                                                     : s.begin)};
}
