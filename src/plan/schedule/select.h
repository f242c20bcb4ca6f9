/* What a block reads and writes in a pass of choosing keys on a GPU. route.h has the words. */
#ifndef RAPT_PLAN_SCHEDULE_SELECT_H
#define RAPT_PLAN_SCHEDULE_SELECT_H

#include "plan/route.h"

typedef struct rapt_select_pass {
    int32_t count; /* of keys to choose */
    rapt_select_tiling tiling;
    int32_t first_token, tokens;
    int32_t first_key, keys; /* of its window */
    uint32_t *scores;        /* [tokens][keys], and after them the lists */
} rapt_select_pass;

typedef struct rapt_select_row {
    int32_t sequence, token, table_row, query;
    int32_t keys; /* that it sees from the window's first on; perhaps more than the window has, or negative */
} rapt_select_row;

RAPT_SHARED rapt_select_row rapt_select_row_at(const rapt_attention *p, const rapt_select_pass *d, int r) {
    const rapt_select_row none = {-1, 0, 0, 0, -d->first_key};
    rapt_sequence s;
    int query = 0;
    if (r >= d->tokens || !rapt_find_query(p, d->first_token + r, &s, &query))
        return none;
    const rapt_select_row row = {s.index, s.q_start + query, s.row, query,
                                 rapt_visible(p, &s, query, query).end - d->first_key};
    return row;
}

/* Such a row needs no scores. */
RAPT_SHARED bool rapt_keeps_all(const rapt_select_pass *d, const rapt_select_row *row) {
    return row->keys + d->first_key <= d->count;
}

/* Scores in ascending position, padded with RAPT_SCORE_NONE; and their keys, unless those follow from the
 * first. */
typedef struct rapt_score_list {
    uint32_t *scores;
    int32_t *keys;
    int32_t length, first_key;
} rapt_score_list;

RAPT_SHARED rapt_score_list rapt_list_of(const rapt_select_pass *d, int row, int index) {
    const int size = d->tiling.list_size, all = d->tiling.rows * d->tiling.lists * size;
    uint32_t *scores = d->scores + d->tiling.rows * d->keys + (row * d->tiling.lists + index) * size;
    const rapt_score_list list = {scores, (int32_t *)scores + all, size, 0};
    return list;
}

/* A block keeps the best of two lists in a third. */
typedef struct rapt_top_k_job {
    rapt_score_list carried, from, to; /* without scores, `to` is a row of the output */
    int32_t keys_seen;
    bool has_work;
} rapt_top_k_job;

/* With `takes_chunks` there is a block for each chunk of each row, and otherwise one for each row. */
RAPT_SHARED rapt_top_k_job rapt_top_k_job_of(const rapt_attention *p, const rapt_select_pass *d, int block,
                                             bool takes_chunks) {
    const int chunks = d->tiling.chunks, size = d->tiling.chunk_keys, r = block / (takes_chunks ? chunks : 1);
    const rapt_select_row row = rapt_select_row_at(p, d, r);
    const int keys = rapt_min(row.keys, d->keys), chunk = takes_chunks ? block - r * chunks : 0;
    rapt_top_k_job j = {{0},
                        {d->scores + r * d->keys + chunk * size, NULL, rapt_min(keys - chunk * size, size),
                         d->first_key + chunk * size},
                        rapt_list_of(d, r, chunk),
                        row.keys + d->first_key};
    j.has_work = (j.from.length > 0 && !rapt_keeps_all(d, &row)) || (!takes_chunks && !d->first_key);
    if (takes_chunks)
        return j;
    const int first_carry = d->tiling.lists - 2, window = d->first_key / d->keys;
    const rapt_token_owner owner = rapt_find_owner(&p->queries, p->batch, d->first_token + r);
    const rapt_score_list out = {NULL, (int32_t *)rapt_at(&p->out, owner.sequence, owner.token, 0), d->count};
    if (chunks > 1)
        j.from = j.to, j.from.length *= rapt_ceil_div(keys, size);
    if (window)
        j.carried = rapt_list_of(d, r, first_carry + window % 2);
    j.to = row.keys > d->keys ? rapt_list_of(d, r, first_carry + (window + 1) % 2) : out;
    return j;
}

#endif
