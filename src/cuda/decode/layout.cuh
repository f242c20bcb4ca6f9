// What the parts of the decode kernel share: its constants, its arguments and its shared memory.
#pragma once

// The kernel reads indices before the one ahead of it has ended, and must not find those values in L1
// afterwards.
#define RAPT_INDICES_BYPASS_L1
#define RAPT_OPAQUE_LANES

#include "cuda/pages.cuh"
#include "cuda/products.cuh"
#include "plan/runs.h"

constexpr int STAGES = 2, ROWS = RAPT_DECODE_ROWS;
constexpr int MAX_WARPS = 8; // the last one is the helper
constexpr int WINDOW = 64;   // sequences that a block has at hand
constexpr int BUCKETS = 4 * MAX_FUSED_TOKENS;

// Named barriers.
constexpr int PIECE_BARRIER = 1, MATH_BARRIER = 2, FIRST_CREW_BARRIER = 3;

// T is the type of the products' operands, which for a cache in FP8 is always half.
template <typename T, int D, bool FP8>
struct form {
    using operand = T;
    static constexpr bool IS_FP8 = FP8, LATENT = D == LATENT_DIM;
    static constexpr int DIM = D, DIM_V = LATENT ? LATENT_DIM_V : D;

    // A row of a tile is a key and then its value, in chunks of 16 bytes. A latent key holds its value.
    static constexpr int ELEMENT_BYTES = FP8 ? 1 : 2, K_CHUNKS = D * ELEMENT_BYTES / 16;
    static constexpr int FIRST_V_CHUNK = LATENT ? 0 : K_CHUNKS, CHUNKS = FIRST_V_CHUNK + K_CHUNKS;
    static constexpr int KEYS = FP8 || D == 64 ? 32 : 16;
    static constexpr int STAGE_BYTES = TILE_BYTES<KEYS, 8 * CHUNKS>, Q_BYTES = TILE_BYTES<ROWS, D>;

    // The warps that share a tile. Each computes all its scores, and its own columns of the output.
    static constexpr int CREW = LATENT ? 2 : 1, COLUMNS = DIM_V / CREW;
    // A crew's output passes through a stage as floats, so many rows at a time.
    static constexpr int STAGED_ROWS = LATENT ? ROWS / 2 : ROWS;
    static_assert(STAGED_ROWS * DIM_V * sizeof(float) <= STAGE_BYTES);

    // Of a partial result: the output's columns, and then its maximum and sum.
    static constexpr int ROW_QUADS = DIM_V / 4 + 1;
};

struct decode_params {
    attention_params a;
    rapt_dealing dealing;
    int team_log2;
    int fused_tokens; // that this kernel appends
    bool turns_queries, speculates;
    int knob;
};

// A unit's rows of a KV head.
struct unit_rows {
    int kv_head, first, count;
};

// A unit of which the block has left partial results.
struct shared_unit {
    rapt_sequence s;
    unit_rows rows;
    rapt_sharing sharing;
    int pieces_done;
    bool is_last; // to finish, so that it joins them
};

struct new_token {
    int sequence, token, position;
    unsigned slot;
};

struct control {
    rapt_run run;
    rapt_piece start;
    int first_sequence, work_count; // of `works`
    rapt_decode_work works[WINDOW];
    int64_t warp_places[MAX_WARPS];

    float q_scales[2][ROWS];
    float2 top_and_sum[MAX_WARPS][ROWS];
    shared_unit shared[2]; // the run's first unit, and its last

    // A hash table from a slot of the cache, in the upper half, to 1 + the index of the token that it gets.
    alignas(16) unsigned long long buckets[BUCKETS];
    new_token new_tokens[MAX_FUSED_TOKENS];
};

constexpr int CONTROL_BYTES = (sizeof(control) + 127) / 128 * 128;

DEVICE int team_of(const decode_params &d) {
    return (int)blockIdx.x >> d.team_log2;
}

DEVICE int member_of(const decode_params &d) {
    return (int)blockIdx.x & ((1 << d.team_log2) - 1);
}

DEVICE int math_warps() {
    return (int)blockDim.x / 32 - 1;
}

DEVICE bool next_piece(const decode_params &d, const control &c, rapt_piece &piece) {
    return rapt_next_piece(&d.dealing, c.works, c.work_count, &c.run, &piece);
}

DEVICE unit_rows rows_of(const decode_params &d, const rapt_decode_work &w, int unit) {
    const int head = w.row_tiles == 1 ? unit : unit / w.row_tiles, first = (unit - head * w.row_tiles) * ROWS;
    return {(head << d.team_log2) + member_of(d), first, rapt_min(w.s.q_len * d.a.p.group - first, ROWS)};
}

template <typename F>
DEVICE void sync_crew(int crew) {
    if constexpr (F::CREW == 1)
        __syncwarp();
    else
        sync_named(FIRST_CREW_BARRIER + crew, 32 * F::CREW);
}
