// What the roles of Hopper's chunked delta kernel share: its constants, its arguments and its shared memory.
#pragma once

#include "cuda/ptx/pipeline.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/recurrent/chunked/columns.cuh"

using bfloat = __nv_bfloat16;

constexpr int CHUNK = RAPT_SM90_DELTA_CHUNK, DIM = RAPT_MAX_SEGMENTED_DIM;
constexpr int BLOCKS = CHUNK / 16; // of tokens; a square's warp has one block of rows
constexpr int PANEL_BYTES = CHUNK * PANEL_ROW_BYTES;
constexpr int STAGES = 4, SQUARE_STAGES = STAGES - 1, ITEM_SLOTS = 4;
constexpr int LOADER_WARP = 12, SCHEDULER_WARP = 13, CONVOLVER_WARP = 14, THREADS = 4 * WARPGROUP;

template <bool WITH_ERASING, bool WHOLE_LAYER>
struct chunk_form {
    using operand = bfloat;
    static constexpr int DIM = ::DIM;
    static constexpr bool ERASES = WITH_ERASING, IS_LAYER = WHOLE_LAYER, IS_LARGE = false;
};

struct hopper_chunked_params {
    CUtensorMap q, k, v;
    chunked_params c;
};

// A number for each of a chunk's tokens, in the order of the accumulators' columns.
struct alignas(16) token_vector {
    float x[CHUNK];

    METHOD float &operator[](unsigned token) {
        return x[token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2];
    }
    METHOD float4 of_block(int block) const { return ((const float4 *)x)[4 * block + lane_id() % 4]; }
};

// Of those, the one for the i-th of a lane's eight accumulators in a block.
DEVICE float of_column(const float4 &x, int i) {
    return (&x.x)[i / 4 * 2 + i % 2];
}

// With r[t] = v[t] - erase[t] k[t] S and u = solves r,
//     out = before * q S + attends u        S = decay * S + k^T (to_end * u)
// Without erasing u is v. A key's beta and the inverse of its norm are in `attends` and `to_end`.
struct chunk_tokens {
    token_vector log2_decay; // from the chunk's start
    token_vector beta, erase, to_end;
    token_vector after, before; // what a query's products are multiplied by; and with the decay too
    chunk_info info;
    float decay;
    const item *w;
};

// In place of a chunk's count. A segment's transition is in two parts, and each fills a stage's tiles.
constexpr int ENDS_PREPARER = 0, HOLDS_TRANSITION = -1;

// `attends` is transposed. The blocks that are always zeros are cleared only once.
struct squares {
    char solves[PANEL_BYTES], attends[PANEL_BYTES];
};

struct chunk_tiles {
    char k[TILE_BYTES<CHUNK, DIM>], q[TILE_BYTES<CHUNK, DIM>];
};

// A lower triangle's blocks, row by row, each as the lanes hold it.
struct triangle {
    uint4 blocks[BLOCKS * (BLOCKS + 1) / 2][32];
};

// Chunk n of a block has stage n % STAGES, and squares n % SQUARE_STAGES.
struct shared_memory {
    chunk_tiles tiles[STAGES];
    squares prepared[SQUARE_STAGES];
    // Each warp of the state has its own columns of these two.
    char v[TILE_BYTES<CHUNK, 16 * WIDE_WARPS>], out[TILE_BYTES<CHUNK, 16 * WIDE_WARPS>];
    triangle triangles[2]; // one for each preparer

    chunk_tokens tokens[STAGES];
    item items[ITEM_SLOTS];
    progress at;
    pipeline<STAGES> stage_pipeline; // from the loader to a preparer, and back from the state
    uint64_t is_convolved[STAGES], is_prepared[STAGES];
    pipeline<ITEM_SLOTS> item_pipeline;
    uint64_t item_wanted; // the scheduler waits for the loader to near the end of one
};

DEVICE int preparers_of(const shared_memory &shared) {
    return (LOADER_WARP - recomputed_uniform(shared.at.state_warps)) / 4;
}

// Two preparers are quicker at the keys than the convolvers.
template <typename F>
DEVICE bool has_convolvers(const rapt_recurrent &p, const shared_memory &shared) {
    return F::IS_LAYER && p.conv.width && preparers_of(shared) == 1;
}

// Where a step of 16 channels lies in a tile.
DEVICE int step_offset(int step) {
    return step / 4 * PANEL_BYTES + step % 4 * 32;
}
