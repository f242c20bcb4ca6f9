/* Under batch invariance on Hopper, a row's keys are cut into chunks at fixed positions. Each chunk starts from
 * an empty result, and they are merged in order, so any kernel and any block may take any of them. */
#ifndef RAPT_PLAN_SCHEDULE_KEY_CHUNKS_H
#define RAPT_PLAN_SCHEDULE_KEY_CHUNKS_H

#include "plan/mask.h"

/* Of a tile of the prefill kernel, over a cache in 16 bits. */
#define RAPT_SM90_TILE_KEYS(dim) ((dim) < 256 ? 128 : 80)

enum { RAPT_LEAST_CHUNK_TILES = 4 };

/* Chunks have 4 tiles at first. From tile 64 on there are 8 of them wherever the position doubles. */
RAPT_SHARED int rapt_chunk_of_tile(int tile) {
    const int size_log2 = rapt_max(rapt_ceil_log2(tile + 1) - 4, 2);
    return 8 * (size_log2 - 2) + (tile >> size_log2);
}

RAPT_SHARED int rapt_first_tile_of_chunk(int chunk) {
    const int doublings = rapt_max((chunk >> 3) - 1, 0);
    return (chunk - 8 * doublings) << (2 + doublings);
}

/* The chunks that have some keys; one, if there are no keys. */
RAPT_SHARED rapt_range rapt_chunks_of(rapt_range keys, int tile_keys) {
    const rapt_range chunks = {rapt_chunk_of_tile(keys.begin / tile_keys),
                               rapt_chunk_of_tile(rapt_max(keys.end - 1, keys.begin) / tile_keys) + 1};
    return chunks;
}

#endif
