/* The blocks of sparse attention on mma.sync: for each KV head, query and tile of the group's heads, one for
 * each split. */
#ifndef RAPT_PLAN_SCHEDULE_SPARSE_H
#define RAPT_PLAN_SCHEDULE_SPARSE_H

#include "plan/chosen.h"
#include "plan/schedule/decode.h"

typedef struct rapt_sparse_grid {
    int32_t tokens, rows, row_tiles, splits; /* no splits: the kernel is another */
    rapt_divisor by_tokens, by_row_tiles, by_splits;
} rapt_sparse_grid;

static inline rapt_sparse_grid rapt_work_tile_grid(const rapt_attention *p, const rapt_route *r) {
    rapt_sparse_grid g = {0};
    g.tokens = (int32_t)rapt_total_tokens(&p->queries, p->batch);
    g.rows = 1 << r->schedule.rows_log2, g.row_tiles = rapt_ceil_div(p->group, g.rows),
    g.splits = r->schedule.splits;
    g.by_tokens = rapt_divisor_of(rapt_max(g.tokens, 1)), g.by_row_tiles = rapt_divisor_of(g.row_tiles);
    g.by_splits = rapt_divisor_of(g.splits);
    return g;
}

/* The wide kernels keep their own records of the splits. */
static inline rapt_sparse_grid rapt_sparse_grid_of(const rapt_attention *p, const rapt_route *r) {
    const rapt_sparse_grid none = {0};
    return p->chosen.block && !rapt_is_narrow(&r->decode) ? rapt_work_tile_grid(p, r) : none;
}

typedef struct rapt_sparse_block {
    int32_t kv_head, token, first_row, split;
} rapt_sparse_block;

/* All queries take one KV head before the next, so that L2 need hold only one. */
RAPT_SHARED rapt_sparse_block rapt_sparse_block_of(const rapt_sparse_grid *g, int block) {
    const int work_tile = rapt_divide(block, g->by_splits), query = rapt_divide(work_tile, g->by_row_tiles),
              kv_head = rapt_divide(query, g->by_tokens);
    const rapt_sparse_block b = {kv_head, query - kv_head * g->tokens,
                                 g->rows * (work_tile - query * g->row_tiles), block - work_tile * g->splits};
    return b;
}

/* It follows from the indices alone, so the combining kernel has it ready before the partial results come. */
RAPT_SHARED rapt_split_record rapt_sparse_record(const rapt_attention *p, const rapt_sparse_grid *g,
                                                 int block) {
    const rapt_sparse_block b = rapt_sparse_block_of(g, block);
    rapt_sequence s;
    int query;
    const int rows = rapt_find_query(p, b.token, &s, &query) ? rapt_min(p->group - b.first_row, g->rows) : 0;
    return rapt_record_of(rapt_even_splits(g->splits, b.split, g->rows * block, g->rows), rows, p->cache.dim_v);
}

/* For the decode kernel, whose keys are then indices. Every split has a tile, if only of holes, and so leaves a
 * result. */
RAPT_SHARED rapt_decode_job rapt_sparse_job(const rapt_attention *p, const rapt_sparse_grid *g, int block,
                                            int tile_keys, rapt_choice *choice, int *partial_at) {
    const rapt_sparse_block b = rapt_sparse_block_of(g, block);
    rapt_decode_job j = {0};
    int query = 0;
    j.is_last = true;
    if (!g->tokens || !rapt_find_query(p, b.token, &j.e.s, &query))
        return j;
    *choice = rapt_choice_of(p, &j.e.s, query, b.kv_head);
    const int tiles = rapt_divide(
        rapt_ceil_div(rapt_chosen_count(p, choice), tile_keys) + g->splits - 1 - b.split, g->by_splits);
    j.kv_head = b.kv_head, j.first_row = query * p->group + b.first_row,
    j.rows = rapt_min(p->group - b.first_row, g->rows);
    j.first_key = b.split * tile_keys, j.keys = rapt_max(tiles, 1) * tile_keys;
    *partial_at = g->splits > 1 ? g->rows * block : -1;
    return j;
}

#endif
