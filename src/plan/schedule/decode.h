/* How a block of the decode kernel finds its splits. One thread, the scheduler, describes each to the others.
 */
#ifndef RAPT_PLAN_SCHEDULE_DECODE_H
#define RAPT_PLAN_SCHEDULE_DECODE_H

#include "plan/schedule/entry.h"
#include "plan/schedule/key_chunks.h"

/* A split, as the scheduler hands it out. */
typedef struct rapt_decode_job {
    rapt_entry e;
    rapt_range common; /* keys that all its rows see */
    int32_t kv_head, first_row, rows;
    int32_t first_key, keys; /* as if the hole were closed; whole tiles, perhaps none */
    bool is_last;
} rapt_decode_job;

/* How far the scheduler has come. */
typedef struct rapt_decode_cursor {
    rapt_share share;
    int64_t next, before; /* the iteration that it is at, and the first of entry `index` */
    int32_t index, records;
    rapt_split split;
} rapt_decode_cursor;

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

/* Under a static schedule. */
typedef struct rapt_static_block {
    int32_t sequence, work_tile, split;
} rapt_static_block;

/* In stream-K. Beside the prefill kernel, only `percent` of the workers stay. */
RAPT_SHARED rapt_share rapt_decode_share(const rapt_block *b, int64_t total, int percent) {
    const rapt_decode_schedule *d = b->d;
    return rapt_share_of(total > d->overhead ? total - d->overhead : 0, d->overhead, d->least_share,
                         percent ? d->workers * percent / 100 + 1 : d->workers, b->worker);
}

/* For the ordered form, of a work tile's tile. */
RAPT_SHARED int rapt_chunk_in(const rapt_decode_schedule *d, const rapt_decode_work *w, int tile) {
    return rapt_chunk_of_tile((int)((unsigned)(w->first_tile + tile) / (unsigned)d->whole_teams));
}

/* Where a split that would begin or end at this tile does so. */
RAPT_SHARED int rapt_chunk_boundary(const rapt_decode_schedule *d, const rapt_decode_work *w, int tile) {
    const int next = rapt_chunk_in(d, w, rapt_max(rapt_min(tile, w->tiles) - 1, 0)) + 1;
    return tile <= 0 ? 0 : rapt_min(d->whole_teams * rapt_first_tile_of_chunk(next) - w->first_tile, w->tiles);
}

/* The tile that a split is read from, which for batch invariance may lie before the work tile's first. */
RAPT_SHARED int rapt_first_read(const rapt_decode_schedule *d, const rapt_decode_work *w, int begin) {
    return begin || !d->whole_teams ? begin : -(int)((unsigned)w->first_tile % (unsigned)d->whole_teams);
}

/* Moves on to the share's next split if this entry has one, and otherwise to the next entry. */
RAPT_SHARED bool rapt_find_split(const rapt_decode_schedule *d, rapt_decode_cursor *at,
                                 const rapt_decode_work *w) {
    const int64_t end = at->before + rapt_iterations_of(d, w);
    RAPT_ROLLED
    while (w->rows && at->next < end && at->next < at->share.end) {
        at->split =
            rapt_split_at(&at->share, at->next, at->next - at->before, w->tiles, rapt_overhead_of(d, w));
        at->next = at->split.origin + w->tiles;
        rapt_range *tiles = &at->split.tiles;
        if (d->is_ordered)
            tiles->begin = rapt_chunk_boundary(d, w, tiles->begin),
            tiles->end = rapt_chunk_boundary(d, w, tiles->end);
        else if (d->whole_teams)
            tiles->end = !tiles->begin && tiles->end > 0 ? w->tiles : 0;
        if (tiles->begin < tiles->end)
            return true;
    }
    at->next = at->next < end ? end : at->next;
    at->index++, at->before = end;
    return false;
}

/* With `trims`, a work tile of a prompt takes only its own rows' keys. */
RAPT_SHARED rapt_decode_job rapt_static_job(const rapt_block *b, rapt_static_block own, bool trims) {
    rapt_entry e = rapt_entry_of(b, own.sequence);
    if (b->d->is_ordered) {
        const int each = rapt_max(rapt_divide(e.work.tiles + b->d->splits - 1, b->d->by_splits),
                                  RAPT_LEAST_CHUNK_TILES * b->d->whole_teams);
        const int first = rapt_first_read(b->d, &e.work, rapt_chunk_boundary(b->d, &e.work, own.split * each));
        return rapt_decode_job_of(b, &e, own.work_tile, first,
                                  rapt_chunk_boundary(b->d, &e.work, (own.split + 1) * each) - first);
    }
    if (trims && e.work.rows > 1 << b->d->rows_log2)
        e.work = rapt_work_of_rows(b, &e, own.work_tile % rapt_row_tiles_of(b->d, &e.work) << b->d->rows_log2);
    return rapt_decode_job_of(b, &e, own.work_tile, own.split,
                              rapt_divide(e.work.tiles + b->d->splits - 1 - own.split, b->d->by_splits));
}

/* The share's next job. For a sequence that is `helped`, and not -1, it is instead one without rows over that
 * sequence's last tile. */
RAPT_SHARED void rapt_next_decode_job(const rapt_block *b, rapt_decode_cursor *kept, int helped,
                                      rapt_decode_job *j) {
    const rapt_decode_schedule *d = b->d;
    rapt_decode_cursor at = *kept;
    rapt_entry e;
    j->keys = 0, j->is_last = true;
    RAPT_ROLLED
    do {
        if (helped < 0 && at.next >= at.share.end)
            return;
        e = rapt_entry_of(b, helped < 0 ? at.index : helped);
    } while (helped < 0 && !rapt_find_split(d, &at, &e.work));
    const int first = rapt_first_read(d, &e.work, at.split.tiles.begin);
    *j = rapt_decode_job_of(b, &e, at.split.work_tile * d->worker_blocks + b->member, first,
                            at.split.tiles.end - first);
    j->is_last = helped < 0 && at.next + d->overhead >= at.share.end;
    if (helped < 0)
        *kept = at;
    else
        j->rows = j->first_row = 0, j->first_key = (e.s.k_len - 1) & -b->tile_keys,
        j->keys = e.s.k_len ? b->tile_keys : 0;
}

/* For the ordered form, whose splits are the chunks. A work tile's area goes by its number, or in stream-K by
 * its first block. */
RAPT_SHARED rapt_splits rapt_chunk_splits(const rapt_block *b, const rapt_decode_cursor *at,
                                          const rapt_decode_job *j) {
    const rapt_decode_schedule *d = b->d;
    const rapt_decode_work *w = &j->e.work;
    const int area = d->splits ? rapt_divide(b->worker, d->by_splits)
                               : b->member * d->workers + b->worker -
                                     rapt_shares_over(&at->share, at->share.begin - at->split.origin);
    const int first = rapt_chunk_in(d, w, 0), tile = j->first_key / b->tile_keys - w->first_tile;
    const rapt_splits s = {rapt_chunk_in(d, w, w->tiles - 1) + 1 - first,
                           rapt_chunk_in(d, w, tile) - first,
                           rapt_chunk_in(d, w, tile + j->keys / b->tile_keys - 1) + 1 - first,
                           area * d->area_rows,
                           area * d->area_rows,
                           d->chunk_rows};
    return s;
}

/* The rest of a job, which can wait until its first copies are under way. Gives the row of its partial result,
 * of which it leaves a record, or -1. `static_split` is the block's, if it has one. */
RAPT_SHARED int rapt_leave_split(const rapt_block *b, rapt_decode_cursor *at, const rapt_decode_job *j,
                                 int static_split) {
    const rapt_decode_schedule *d = b->d;
    const rapt_decode_work *w = &j->e.work;
    if (!d->is_ordered && j->keys >= w->tiles * b->tile_keys)
        return -1;
    const rapt_splits s = d->is_ordered ? rapt_chunk_splits(b, at, j)
                          : d->splits   ? rapt_even_splits(rapt_min(w->tiles, d->splits), static_split,
                                                           b->worker * d->area_rows, d->area_rows)
                                        : rapt_splits_of_block(b, &at->share, at->split.origin, w->tiles);
    if (d->is_ordered && s.end - s.begin == s.count)
        return -1;
    const rapt_split_record whole = {s, {0, j->rows * (b->a->p.cache.dim_v >> 3)}};
    b->records[at->records++] =
        d->merger == RAPT_LAST_BLOCK ? whole : rapt_record_of(s, j->rows, b->a->p.cache.dim_v);
    return rapt_split_row(&s, s.begin);
}

#endif
