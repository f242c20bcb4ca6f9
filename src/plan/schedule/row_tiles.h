/* How a kernel with one block for each tile of rows, of which a token has `token_rows`, shares out a batch.
 *
 * A sequence's tiles are numbered from a number that depends on its own offset alone, so a block finds its tile
 * by bisection, with no sum over the batch. At most one number for each sequence goes unused. */
#ifndef RAPT_PLAN_SCHEDULE_ROW_TILES_H
#define RAPT_PLAN_SCHEDULE_ROW_TILES_H

#include "plan/arguments.h"

RAPT_SHARED int64_t rapt_first_tile(const rapt_tokens *tokens, int token_rows, int b, int tile_rows) {
    if (!tokens->offsets.width)
        return (int64_t)b * rapt_ceil_div(tokens->count * token_rows, tile_rows);
    const int64_t offset = rapt_index(&tokens->offsets, b, 0);
    return (offset < 0 || offset > tokens->count ? 0 : (int32_t)offset * token_rows / tile_rows) + b;
}

RAPT_SHARED int64_t rapt_tile_count(const rapt_tokens *tokens, int batch, int token_rows, int tile_rows) {
    if (!tokens->offsets.width)
        return rapt_first_tile(tokens, token_rows, batch, tile_rows);
    return batch ? tokens->count * token_rows / tile_rows + batch : 0;
}

RAPT_SHARED int rapt_tile_owner(const rapt_tokens *tokens, int batch, int token_rows, int64_t tile,
                                int tile_rows) {
    int low = 0, high = batch;
    while (high - low > 1) {
        const int middle = (low + high) / 2;
        if (rapt_first_tile(tokens, token_rows, middle, tile_rows) <= tile)
            low = middle;
        else
            high = middle;
    }
    return low;
}

/* Of a block of attention. */
typedef struct rapt_row_tile {
    rapt_sequence s;
    int32_t kv_head, first_row;
    rapt_range keys, common; /* that any of its rows sees, and that all do */
    int32_t tree_start;
    uint64_t tree; /* of all the sequence's queries */
    bool exists;
} rapt_row_tile;

/* Last tiles first: under a causal mask they take the longest. */
RAPT_SHARED rapt_row_tile rapt_row_tile_of(const rapt_gpu_attention *a, int rows, int block, int blocks) {
    const rapt_attention *p = &a->p;
    const int tile = (blocks - 1 - block) / p->cache.kv_heads,
              b = rapt_tile_owner(&p->queries, p->batch, p->group, tile, rows);
    rapt_row_tile w = {{0}};
    rapt_fault unused;
    rapt_resolve(p, b, &w.s, &unused);
    const int64_t first_row = (tile - rapt_first_tile(&p->queries, p->group, b, rows)) * rows;
    w.exists = w.s.k_len && w.s.q_len > a->short_len && first_row >= 0 && first_row < w.s.q_len * p->group;
    if (!w.exists)
        return w;
    w.kv_head = block % p->cache.kv_heads;
    w.first_row = (int)first_row;
    const int first = rapt_divide(w.first_row, a->group);
    const int last = rapt_min(rapt_divide(w.first_row + rows - 1, a->group), w.s.q_len - 1);
    w.keys = rapt_visible(p, &w.s, first, last);
    w.common = rapt_common_keys(p, &w.s, first, last);
    w.tree_start = rapt_tree_start(p, &w.s);
    w.tree = rapt_tree_bits(p, &w.s, 0, w.s.q_len - 1);
    return w;
}

#endif
