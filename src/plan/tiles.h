/* How a kernel with one block for each tile of rows, of which a token has `token_rows`, shares out a batch.
 *
 * A sequence's tiles are numbered from a place that depends on its own offset alone, so a block finds its tile
 * by bisection, with no sum over the batch. At most one number for each sequence goes unused. */
#ifndef RAPT_PLAN_TILES_H
#define RAPT_PLAN_TILES_H

#include "plan/mask.h"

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
