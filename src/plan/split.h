/* How the GPU kernels share out a batch. The rows of a KV head are its sequence's queries with the group's
 * heads innermost: row r is query r / group. */
#ifndef RAPT_PLAN_SPLIT_H
#define RAPT_PLAN_SPLIT_H

#include "plan/mask.h"

/* ---- Decode ----
 * A unit is one tile of rows of one KV head, and takes its sequence's visible keys in steps. Blocks work in
 * teams, each member on its own `team_heads` of the KV heads. The steps of the whole batch, in the order
 * sequence, head, row tile, are cut into equal runs, one for each team. */

enum { RAPT_DECODE_ROWS = 16 };

typedef struct rapt_decode_work {
    rapt_sequence s;
    rapt_range keys;
    int32_t row_tiles;
    int32_t units; /* 0 for a sequence with no keys, or with more than `short_len` queries */
    int32_t steps; /* of each unit */
} rapt_decode_work;

RAPT_SHARED rapt_decode_work rapt_decode_work_of(const rapt_attention *p, int b, int short_len, int step_keys,
                                                 int team_heads) {
    rapt_decode_work w;
    rapt_fault unused;
    rapt_resolve(p, b, &w.s, &unused);
    w.keys = rapt_visible(p, &w.s, 0, w.s.q_len - 1);
    w.row_tiles = rapt_ceil_div(w.s.q_len * p->group, RAPT_DECODE_ROWS);
    w.units = w.s.k_len && w.s.q_len <= short_len ? w.row_tiles * team_heads : 0;
    w.steps = rapt_ceil_div(w.keys.end - w.keys.begin, step_keys);
    return w;
}

/* The teams that share a unit. */
typedef struct rapt_sharers {
    int32_t first, count;
} rapt_sharers;

RAPT_SHARED rapt_sharers rapt_sharers_of(int64_t first_step, int steps, int64_t run_length) {
    rapt_sharers sharers;
    sharers.first = (int32_t)(first_step / run_length);
    sharers.count = (int32_t)((first_step + steps - 1) / run_length) - sharers.first + 1;
    return sharers;
}

/* A run shares at most two units: one that it starts inside, and one that it ends inside. */
RAPT_SHARED int rapt_partial_slot(rapt_sharers sharers, int team) {
    return 2 * team + (team == sharers.first);
}

/* ---- Prefill, one block for each tile of rows, of which a token has `token_rows` ----
 * A sequence's tiles are numbered from a place that depends on its own offset alone, so a block finds its tile
 * by bisection, with no sum over the batch. At most one number for each sequence goes unused. */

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

#endif
