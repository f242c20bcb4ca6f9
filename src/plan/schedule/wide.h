/* How a cluster of the wide kernel finds its jobs. Each of its blocks works them out alike, so they need not
 * tell each other.
 *
 * A sequence is flat if its work tiles see about the same keys, as in decode. Those are shared out by stream-K.
 * The work tiles of a prompt are assigned whole, the longest first and back and forth over the clusters, which
 * keeps them within what L2 holds. So are the flat ones, whole or in equal splits, where they are alike: a
 * cluster then changes work tiles less often. */
#ifndef RAPT_PLAN_SCHEDULE_WIDE_H
#define RAPT_PLAN_SCHEDULE_WIDE_H

#include "plan/chosen.h"
#include "plan/schedule/entry.h"

enum {
    RAPT_FLAT_RATIO = 8,  /* of keys to queries */
    RAPT_MANY_ROUNDS = 8, /* of one sequence's work tiles: the last round's gaps then matter little */
    RAPT_EVEN_SHARE = 16, /* of a share may be lost by a static schedule: memory serves fewer clusters faster */
    RAPT_COMBINING_TILES = 3 /* take as long as combining does */
};

/* A work tile or a split of one, as the scheduler hands it out. A cluster's blocks differ only in their rows.
 */
typedef struct rapt_wide_job {
    rapt_entry e;
    int32_t kv_head, first_row, rows; /* perhaps none */
    int32_t first_key, tiles;         /* as if the hole were closed. 0 tiles: there are no more jobs */
    int32_t partial_at;               /* the row of its partial result, or -1 */
    rapt_range unmasked;              /* tiles */
    int32_t poisoned;                 /* set by a loader, before the tile with the bad page is full */
    union {
        rapt_range common;  /* keys that all its rows see */
        rapt_choice choice; /* in the sparse form */
    };
} rapt_wide_job;

/* Of some entries: the flat ones' iterations, work tiles and longest work tile, and the others' work tiles. */
typedef struct rapt_wide_cost {
    int32_t iterations, flat, longest, other;
} rapt_wide_cost;

/* How far the scheduler has come. */
typedef struct rapt_wide_cursor {
    rapt_share share;
    int32_t next; /* iteration */
    int32_t round, static_jobs, records;
    int32_t splits; /* of each flat work tile, if those are in the static schedule too; otherwise 0 */
} rapt_wide_cursor;

/* With more than `most` iterations an entry is not flat, so that the batch's fit in 32 bits. */
RAPT_SHARED rapt_wide_cost rapt_wide_cost_of(const rapt_block *b, const rapt_entry *e, int clusters, int most) {
    const int count = rapt_work_tiles_of(b->d, &e->work), size = e->work.tiles + b->d->overhead;
    const bool is_even =
        count == b->d->head_groups || e->s.q_len <= (e->keys.end - e->keys.begin) / RAPT_FLAT_RATIO;
    const bool is_flat = !b->takes_long && count && is_even && count < RAPT_MANY_ROUNDS * clusters &&
                         (int64_t)count * size <= most;
    const rapt_wide_cost flat = {(int)((unsigned)count * size), count, size, 0}, other = {0, 0, 0, count};
    return is_flat ? flat : other;
}

/* Only the schedule's `workers` of the clusters have room for partial results. */
RAPT_SHARED rapt_wide_cursor rapt_wide_start(const rapt_block *b, rapt_wide_cost all, int clusters) {
    const rapt_decode_schedule *d = b->d;
    const rapt_share share = rapt_share_of((unsigned)rapt_max(all.iterations - d->overhead, 0), d->overhead, 1,
                                           d->workers, rapt_min(b->worker, d->workers));
    const int length = (int)share.length;
    const unsigned count = all.flat, tiles = rapt_max(all.longest - d->overhead, 1);
    /* Equal splits take one area each, where a share takes two. */
    const int splits =
        all.other || !count
            ? 1
            : rapt_max(rapt_min((int)(rapt_min(clusters, 2 * d->workers) / count), (int)tiles), 1);
    const int64_t if_static =
        (int64_t)((count + clusters - 1) / clusters) * ((tiles + splits - 1) / splits + d->overhead);
    const bool is_static =
        if_static <= length + d->overhead + (splits > 1 ? 0 : RAPT_COMBINING_TILES) + length / RAPT_EVEN_SHARE;
    const rapt_wide_cursor at = {share, (int)(is_static ? share.end : share.begin),
                                 0,     all.other + is_static * (int)count * splits,
                                 0,     is_static * splits};
    return at;
}

/* The number of the cluster's next job in the static schedule. */
RAPT_SHARED int rapt_static_number(const rapt_block *b, const rapt_wide_cursor *at, int clusters) {
    return at->round * clusters + (at->round % 2 ? clusters - 1 - b->worker : b->worker);
}

/* The heads' rows go up and down in turn, so that neighbouring work tiles take about as long, and the last head
 * ends with its first rows. */
RAPT_SHARED void rapt_take_rows(const rapt_block *b, unsigned work_tile, rapt_wide_job *j) {
    const rapt_gpu_attention *a = b->a;
    const unsigned row_tiles = rapt_row_tiles_of(b->d, &j->e.work), tile = work_tile % row_tiles;
    j->kv_head = (int)(work_tile / row_tiles);
    const bool rises = ((a->p.batch - j->e.s.index) * (unsigned)b->d->head_groups - j->kv_head) % 2 == 0;
    j->first_row = ((int)(rises ? tile : row_tiles - 1 - tile) << b->d->rows_log2) + RAPT_WIDE_ROWS * b->member;
    j->rows = rapt_min(j->e.work.rows - j->first_row, RAPT_WIDE_ROWS);
    const int first = rapt_min(rapt_divide(j->first_row, a->group), j->e.s.q_len - 1),
              last = rapt_min(rapt_divide(j->first_row + RAPT_WIDE_ROWS - 1, a->group), j->e.s.q_len - 1);
    j->common = j->e.group.members ? j->e.keys : rapt_common_keys(&a->p, &j->e.s, first, last);
    j->partial_at = -1, j->poisoned = 0;
}

RAPT_SHARED void rapt_leave_partial(const rapt_block *b, rapt_wide_cursor *at, rapt_splits s,
                                    rapt_wide_job *j) {
    if (s.count == 1 || j->rows <= 0)
        return;
    j->partial_at = rapt_split_row(&s, s.begin);
    b->records[at->records++] = rapt_record_of(s, j->rows, b->a->p.cache.dim_v);
}

/* One of `splits` equal parts of some tiles, whose result goes to `area`. It has none if they are too few. */
RAPT_SHARED void rapt_take_part(const rapt_block *b, rapt_wide_cursor *at, int first_tile, unsigned tiles,
                                unsigned splits, unsigned split, int area, int area_step, rapt_wide_job *j) {
    const unsigned each = (tiles + splits - 1) / splits;
    j->first_key = (first_tile + (int)(split * each)) * RAPT_WIDE_KEYS;
    j->tiles = rapt_max(rapt_min((int)(tiles - split * each), (int)each), 0);
    if (j->tiles && splits > 1)
        rapt_leave_partial(b, at,
                           rapt_even_splits((int)((tiles + each - 1) / each), (int)split,
                                            area * b->d->area_rows, area_step * b->d->area_rows),
                           j);
}

RAPT_SHARED void rapt_take_static(const rapt_block *b, rapt_wide_cursor *at, int work_tile, unsigned split,
                                  rapt_wide_job *j) {
    const int size = b->d->worker_blocks;
    rapt_take_rows(b, work_tile, j);
    const rapt_decode_work w = j->e.group.members || j->e.hole.end
                                   ? j->e.work
                                   : rapt_work_of_rows(b, &j->e, j->first_row & -(1 << b->d->rows_log2));
    at->round++;
    rapt_take_part(b, at, w.first_tile, w.tiles, rapt_max(at->splits, 1), split, b->worker * size + b->member,
                   size, j);
}

/* The next iteration is the offset-th of the job's entry. The job may be left without tiles. */
RAPT_SHARED void rapt_take_from_share(const rapt_block *b, rapt_wide_cursor *at, unsigned offset,
                                      rapt_wide_job *j) {
    const rapt_split split = rapt_split_at(&at->share, at->next, offset, j->e.work.tiles, b->d->overhead);
    at->next = (int)split.origin + j->e.work.tiles;
    if (split.tiles.begin >= split.tiles.end)
        return;
    j->first_key = (j->e.work.first_tile + split.tiles.begin) * RAPT_WIDE_KEYS;
    j->tiles = split.tiles.end - split.tiles.begin;
    rapt_take_rows(b, split.work_tile, j);
    rapt_leave_partial(b, at, rapt_splits_of_block(b, &at->share, (int)split.origin, j->e.work.tiles), j);
}

/* A hole lies within the keys that all rows see. The shifts round down. */
RAPT_SHARED void rapt_find_unmasked(const rapt_block *b, rapt_wide_job *j) {

    const int end = j->common.end - (j->e.hole.end - j->e.hole.begin) - j->first_key;
    j->unmasked.begin = (j->common.begin - j->first_key + RAPT_WIDE_KEYS - 1) >> RAPT_WIDE_KEYS_LOG2;
    j->unmasked.end = b->a->score_mod ? 0 : end >> RAPT_WIDE_KEYS_LOG2;
}

#endif
