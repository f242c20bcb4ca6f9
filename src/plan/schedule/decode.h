/* How a block of the decode kernel finds its splits. One thread, the scheduler, describes each to the others.
 */
#ifndef RAPT_PLAN_SCHEDULE_DECODE_H
#define RAPT_PLAN_SCHEDULE_DECODE_H

#include "plan/schedule/entry.h"

/* A split, as the scheduler hands it out. */
typedef struct rapt_decode_job {
    rapt_entry e;
    rapt_range common; /* keys that all its rows see */
    int32_t kv_head, first_row, rows;
    int32_t first_key, keys; /* as if the hole were closed; whole tiles, perhaps none */
    bool is_last, ends_segments;
} rapt_decode_job;

/* Where a split's result goes. */
typedef struct rapt_destination {
    rapt_split_record record;
    int32_t partial_at; /* the row of its partial result, or -1 */
} rapt_destination;

/* How far the scheduler has come. */
typedef struct rapt_decode_cursor {
    rapt_share share;
    int64_t next, before; /* the iteration that it is at, and the first of entry `index` */
    int32_t index, records;
    rapt_split split;
    int32_t next_tile; /* of the split */
} rapt_decode_cursor;

/* Each segment costs a change of work tile, so they grow to two steps once there are four. */
RAPT_SHARED int rapt_segment_of(const rapt_decode_schedule *d, const rapt_decode_work *w) {
    const int most = rapt_min(d->area_rows / rapt_min(w->rows, 1 << d->rows_log2), RAPT_MAX_SEGMENTS);
    const int wanted = rapt_min(w->tiles >> 2, 2 * d->segment_step);
    return rapt_round_up(rapt_max(rapt_ceil_div(w->tiles, most), wanted), d->segment_step);
}

/* A worker's blocks first share out a head's rows, so that L2 serves all but one of them. */
RAPT_SHARED rapt_decode_job rapt_decode_job_of(const rapt_block *b, const rapt_entry *e, unsigned index,
                                               int first_tile, int tiles) {
    const unsigned row_tiles = rapt_row_tiles_of(b->d, &e->work),
                   kv_head = row_tiles > 1 ? index / row_tiles : index;
    const int first_row = (int)(index - kv_head * row_tiles) << b->d->rows_log2;
    const rapt_decode_job j = {*e,
                               e->group.members ? e->keys
                                                : rapt_common_keys(&b->a->p, &e->s, 0, e->s.q_len - 1),
                               (int)kv_head,
                               first_row,
                               rapt_min(e->work.rows - first_row, 1 << b->d->rows_log2),
                               (e->work.first_tile + first_tile) * b->tile_keys,
                               row_tiles && (int)kv_head < b->a->p.cache.kv_heads ? tiles * b->tile_keys : 0,
                               true};
    return j;
}

/* ---- A static schedule ---- */

typedef struct rapt_static_block {
    int32_t sequence, work_tile, split;
} rapt_static_block;

/* With `trims`, a work tile of a prompt takes only its own rows' keys. */
RAPT_SHARED rapt_decode_job rapt_static_job(const rapt_block *b, rapt_static_block own, rapt_divisor by_splits,
                                            bool trims) {
    rapt_entry e = rapt_entry_of(b, own.sequence);
    if (trims && e.work.rows > 1 << b->d->rows_log2)
        e.work = rapt_work_of_rows(b, &e, own.work_tile % rapt_row_tiles_of(b->d, &e.work) << b->d->rows_log2);
    return rapt_decode_job_of(b, &e, own.work_tile, own.split,
                              rapt_divide(e.work.tiles + b->d->splits - 1 - own.split, by_splits));
}

/* ---- Stream-K ---- */

/* Beside the prefill kernel, only `percent` of the workers stay. */
RAPT_SHARED rapt_share rapt_decode_share(const rapt_block *b, int64_t total, int percent) {
    const rapt_decode_schedule *d = b->d;
    return rapt_share_of(total > d->overhead ? total - d->overhead : 0, d->overhead, d->least_share,
                         percent ? d->workers * percent / 100 + 1 : d->workers, b->worker);
}

/* Moves on to the share's next split, and describes its entry. False if there is none. */
RAPT_SHARED bool rapt_next_split(const rapt_block *b, rapt_decode_cursor *at, rapt_entry *e) {
    const rapt_decode_schedule *d = b->d;
    RAPT_ROLLED
    for (int64_t end = 0; at->next < at->share.end; at->index++, at->before = end) {
        *e = rapt_entry_of(b, at->index);
        end = at->before + rapt_iterations_of(d, &e->work);
        RAPT_ROLLED
        while (e->work.rows && at->next < end && at->next < at->share.end) {
            at->split = rapt_split_at(&at->share, at->next, at->next - at->before, e->work.tiles, d->overhead);
            at->next = at->split.origin + e->work.tiles;
            rapt_range *tiles = &at->split.tiles;
            if (d->segment_step) {
                const int segment = rapt_segment_of(d, &e->work);
                tiles->begin = rapt_round_up(tiles->begin, segment);
                tiles->end = rapt_min(rapt_round_up(tiles->end, segment), e->work.tiles);
            }
            at->next_tile = tiles->begin;
            if (tiles->begin < tiles->end)
                return true;
        }
        at->next = at->next < end ? end : at->next;
    }
    return false;
}

/* A job is a split, or under batch invariance one of its segments. */
RAPT_SHARED void rapt_next_decode_job(const rapt_block *b, rapt_decode_cursor *kept,
                                      const rapt_decode_job *last, rapt_decode_job *j) {
    const rapt_decode_schedule *d = b->d;
    rapt_decode_cursor at = *kept;
    rapt_entry e;
    j->keys = 0, j->is_last = true;
    if (d->segment_step && at.next_tile < at.split.tiles.end)
        e = last->e;
    else if (!rapt_next_split(b, &at, &e))
        return;
    const rapt_range tiles = at.split.tiles;
    const int first = at.next_tile;
    at.next_tile = d->segment_step ? rapt_min(first + rapt_segment_of(d, &e.work), tiles.end) : tiles.end;
    *kept = at;
    *j = rapt_decode_job_of(b, &e, at.split.work_tile * d->worker_blocks + b->member, first,
                            at.next_tile - first);
    j->is_last = at.next_tile == tiles.end && at.next + d->overhead >= at.share.end;
    j->ends_segments = at.next_tile == tiles.end && first > 0 && tiles.end - tiles.begin == e.work.tiles;
}

/* ---- Both ---- */

/* The rest of a job, which can wait until its first copies are under way. The segments of a work tile that
 * several workers have all go to the second area of the first. `static_split` is the block's, if it has one. */
RAPT_SHARED rapt_destination rapt_destination_of(const rapt_block *b, rapt_decode_cursor *at,
                                                 const rapt_decode_job *j, int static_split) {
    const rapt_decode_schedule *d = b->d;
    const rapt_decode_work *w = &j->e.work;
    const rapt_range *tiles = &at->split.tiles;
    rapt_destination to = {{{0}}, -1};
    if (j->keys == w->tiles * b->tile_keys)
        return to;
    rapt_splits s = d->splits ? rapt_even_splits(rapt_min(w->tiles, d->splits), static_split,
                                                 b->worker * d->area_rows, d->area_rows)
                              : rapt_splits_of_block(b, &at->share, at->split.origin, w->tiles);
    int split = s.begin;
    if (d->segment_step) {
        const int segment = rapt_segment_of(d, w);
        s.count = rapt_ceil_div(w->tiles, segment);
        s.begin = tiles->begin / segment, s.end = rapt_ceil_div(tiles->end, segment);
        s.first_row = s.base_row = s.end - s.begin == s.count ? s.base_row : s.first_row;
        s.stride = rapt_min(w->rows, 1 << d->rows_log2);
        split = (at->next_tile - 1) / segment;
    }
    to.record = rapt_record_of(s, j->rows, b->a->p.cache.dim_v), to.partial_at = rapt_split_row(&s, split);
    if (d->splits ? !d->merges : (tiles->end - tiles->begin < w->tiles && at->next_tile == tiles->end))
        b->records[at->records++] = to.record;
    return to;
}

#endif
