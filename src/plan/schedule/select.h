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
    rapt_select_tiling tiling;
    int32_t first_token, tokens;
    int32_t first_key, keys; /* of its window */
    uint32_t *scores;        /* [tokens][choosers][keys], and after them the lists */
} rapt_select_pass;

typedef struct rapt_select_row {
    int32_t sequence, token, table_row, query;
    int32_t keys;  /* that compete, from the window's first on; perhaps more than the window has, or negative */
    int32_t reach; /* the same in single keys, and within the window */
} rapt_select_row;

/* What a query sees, which is nothing without a sequence. */
typedef struct rapt_select_view {
    rapt_sequence s;
    int32_t query, keys, blocks;
} rapt_select_view;

RAPT_SHARED rapt_select_view rapt_select_view_at(const rapt_attention *p, const rapt_select_pass *d, int r) {
    rapt_select_view v = {{0}};
    if (r < d->tokens && rapt_find_query(p, d->first_token + r, &v.s, &v.query))
        v.keys = rapt_visible(p, &v.s, v.query, v.query).end;
    else
        v.s.index = -1;
    v.blocks = d->block > 1 ? (int)(((unsigned)v.keys + d->block - 1) / (unsigned)d->block) : v.keys;
    return v;
}

RAPT_SHARED rapt_select_row rapt_select_row_of(const rapt_select_pass *d, const rapt_select_view *v) {
    const int keys = rapt_max(v->blocks - d->keep_last, 0) - d->first_key;
    const int64_t reach = (int64_t)rapt_min(keys, d->keys) * d->block,
                  seen = v->keys - (int64_t)d->first_key * d->block;
    const rapt_select_row row = {v->s.index, v->s.q_start + v->query,
                                 v->s.row,   v->query,
                                 keys,       keys <= 0 ? 0 : (int32_t)(reach < seen ? reach : seen)};
    return row;
}

RAPT_SHARED rapt_select_row rapt_select_row_at(const rapt_attention *p, const rapt_select_pass *d, int r) {
    const rapt_select_view v = rapt_select_view_at(p, d, r);
    return rapt_select_row_of(d, &v);
}

/* Such a row needs no scores. */
RAPT_SHARED bool rapt_keeps_all(const rapt_select_pass *d, const rapt_select_row *row) {
    return row->keys + d->first_key <= d->count || !d->count;
}

/* The number of a query's incomplete group, or -1. It may have one before its sequence has any key. */
RAPT_SHARED int rapt_open_group_at(const rapt_attention *p, const rapt_select_pass *d, int r) {
    const rapt_token_owner owner = rapt_find_owner(&p->queries, p->batch, d->first_token + r);
    rapt_sequence s = {0};
    rapt_fault unused;
    if (!d->open_group || !p->batch || !rapt_resolve(p, owner.sequence, &s, &unused) ||
        owner.token < s.q_start || owner.token >= s.q_start + s.q_len)
        return -1;
    const int tokens = rapt_tokens_seen(p, &s, owner.token - s.q_start);
    return tokens % p->key_ratio ? tokens / p->key_ratio : -1;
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

/* With `takes_chunks` there is a block for each chunk of each row of scores, and otherwise one for each row. */
RAPT_SHARED rapt_top_k_job rapt_top_k_job_of(const rapt_attention *p, const rapt_select_pass *d, int block,
                                             bool takes_chunks) {
    const int chunks = d->tiling.chunks, size = d->tiling.chunk_keys, r = block / (takes_chunks ? chunks : 1);
    const int token = d->by_head ? r / d->tiling.choosers : r;
    const rapt_select_view view = rapt_select_view_at(p, d, token);
    const rapt_select_row row = rapt_select_row_of(d, &view);
    const int keys = rapt_min(row.keys, d->keys), chunk = takes_chunks ? block - r * chunks : 0;
    rapt_top_k_job j = {{0},
                        {d->scores + r * d->keys + chunk * size, NULL, rapt_min(keys - chunk * size, size),
                         d->first_key + chunk * size},
                        rapt_list_of(d, r, chunk),
                        view.blocks,
                        rapt_open_group_at(p, d, token),
                        false,
                        rapt_keeps_all(d, &row)};
    j.has_work = (j.from.length > 0 && !j.keeps_all) || (!takes_chunks && !d->first_key);
    if (takes_chunks)
        return j;
    const int first_carry = d->tiling.lists - 2, window = d->first_key / d->keys;
    const rapt_token_owner owner = rapt_find_owner(&p->queries, p->batch, d->first_token + token);
    const rapt_score_list out = {
        NULL, (int32_t *)rapt_at(&p->out, owner.sequence, owner.token, r - token * d->tiling.choosers),
        d->count};
    if (chunks > 1)
        j.from = j.to, j.from.length *= rapt_ceil_div(keys, size);
    if (window)
        j.carried = rapt_list_of(d, r, first_carry + window % 2);
    j.to = row.keys > d->keys && !j.keeps_all ? rapt_list_of(d, r, first_carry + (window + 1) % 2) : out;
    return j;
}

#endif
