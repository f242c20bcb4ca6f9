/* What a block reads and writes in a pass of choosing keys on a GPU. route.h has the words. Where blocks of
 * keys are chosen, everything here counts those. */
#ifndef RAPT_PLAN_SCHEDULE_SELECT_H
#define RAPT_PLAN_SCHEDULE_SELECT_H

#include "plan/route.h"

typedef struct rapt_select_pass {
    int32_t count;     /* of keys to choose by their scores */
    int32_t keep_last; /* and after those */
    int32_t block;
    bool open_group, by_head;
    bool raises;        /* several warps raise one score, which must begin at RAPT_SCORE_NONE */
    int32_t heads_log2; /* the columns that a query takes in a product */
    rapt_divisor by_block;
    rapt_select_tiling tiling;
    int32_t first_token, tokens;
    int32_t window, first_key, keys; /* the last two are the window's */
    uint32_t *scores;                /* [tokens][choosers][keys], and after them the lists */
} rapt_select_pass;

static inline int rapt_select_heads_log2(int heads, bool by_head) {
    enum { LANE_HEADS = 16 };
    return rapt_ceil_log2(by_head ? heads : rapt_max(heads, LANE_HEADS));
}

/* A tile of queries begins with its sequence or with the pass. Those of its tile up to row r of the pass. */
RAPT_SHARED int rapt_queries_through(int r, int query, int tile_queries) {
    return (rapt_min(query, r) & (tile_queries - 1)) + 1;
}

typedef struct rapt_select_row {
    int32_t sequence, token, query;
    int32_t keys;  /* that compete, from the window's first on; perhaps more than the window has, or negative */
    int32_t reach; /* the same in single keys, and within the window */
} rapt_select_row;

/* What a query sees, which is nothing without a sequence. */
typedef struct rapt_select_view {
    int32_t sequence, token, query, q_len;
    int32_t keys, blocks;
    int32_t open_group; /* the number of its incomplete group, or -1 */
} rapt_select_view;

RAPT_SHARED rapt_select_row rapt_select_row_of(const rapt_select_pass *d, const rapt_select_view *v) {
    const int keys = rapt_max(v->blocks - d->keep_last, 0) - d->first_key;
    const int64_t reach = (int64_t)rapt_min(keys, d->keys) * d->block,
                  seen = v->keys - (int64_t)d->first_key * d->block;
    const rapt_select_row row = {v->sequence, v->token, v->query, keys,
                                 keys <= 0 ? 0 : (int32_t)(reach < seen ? reach : seen)};
    return row;
}

/* Such a row needs no scores. */
RAPT_SHARED bool rapt_keeps_all(const rapt_select_pass *d, const rapt_select_row *row) {
    return row->keys + d->first_key <= d->count || !d->count;
}

/* Scores in ascending position, padded with RAPT_SCORE_NONE; and their keys, unless those follow from the
 * first. */
typedef struct rapt_score_list {
    uint32_t *scores;
    int32_t *keys;
    int32_t length, first_key;
} rapt_score_list;

RAPT_SHARED rapt_score_list rapt_list_of(const rapt_select_pass *d, int row, int index) {
    const int size = d->tiling.list_size, rows = d->tiling.rows * d->tiling.choosers,
              all = rows * d->tiling.lists * size;
    uint32_t *scores = d->scores + rows * d->keys + (row * d->tiling.lists + index) * size;
    const rapt_score_list list = {scores, (int32_t *)scores + all, size, 0};
    return list;
}

/* A block keeps the best of two lists in a third. */
typedef struct rapt_top_k_job {
    rapt_score_list carried, from, to; /* without scores, `to` is a row of the output */
    int32_t keys_seen, open_group;
    bool has_work, keeps_all;
} rapt_top_k_job;

/* For a chunk of row r of the scores, or with -1 for the whole row, whose result is a row of the output. */
RAPT_SHARED rapt_top_k_job rapt_top_k_job_of(const rapt_select_pass *d, const rapt_select_view *view, int r,
                                             int own_chunk, int32_t *row_of_out) {
    const bool takes_chunks = own_chunk >= 0;
    const rapt_select_row row = rapt_select_row_of(d, view);
    const int chunks = d->tiling.chunks, size = d->tiling.chunk_keys, keys = rapt_min(row.keys, d->keys),
              chunk = rapt_max(own_chunk, 0);
    rapt_top_k_job j = {{0},
                        {d->scores + r * d->keys + chunk * size, NULL, rapt_min(keys - chunk * size, size),
                         d->first_key + chunk * size},
                        rapt_list_of(d, r, chunk),
                        view->blocks,
                        view->open_group,
                        false,
                        rapt_keeps_all(d, &row)};
    j.has_work = (j.from.length > 0 && !j.keeps_all) || (!takes_chunks && !d->first_key);
    if (takes_chunks)
        return j;
    const int first_carry = d->tiling.lists - 2;
    const rapt_score_list out = {NULL, row_of_out, d->count};
    if (chunks > 1)
        j.from = j.to, j.from.length *= rapt_ceil_div(keys, size);
    if (d->window)
        j.carried = rapt_list_of(d, r, first_carry + d->window % 2);
    j.to = row.keys > d->keys && !j.keeps_all ? rapt_list_of(d, r, first_carry + (d->window + 1) % 2) : out;
    return j;
}

#endif
