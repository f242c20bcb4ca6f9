// What the parts of the decode kernels share: constants, arguments and shared memory.
#pragma once

// The kernel reads page ids before the one ahead of it has ended, and must not find those values in L1
// afterwards.
#define RAPT_INDICES_BYPASS_L1
#define RAPT_OPAQUE_LANES

#include "cuda/pages.cuh"
#include "cuda/products.cuh"
#include "plan/runs.h"

constexpr int STAGES = 2, ROWS = RAPT_DECODE_ROWS;
constexpr int MAX_WARPS = 9; // the last one is the helper
constexpr int WINDOW = 64;   // sequences that a block has at hand
constexpr int WATCHED = 6;   // index tensors with a value for each sequence
constexpr int BUCKETS = 3 * MAX_FUSED_TOKENS;

// Named barriers.
constexpr int PIECE_BARRIER = 1, MATH_BARRIER = 2, START_BARRIER = 3, FIRST_CREW_BARRIER = 4;

// T is the type of the products' operands, which for a cache in FP8 is always half. bodies.cuh explains PLAIN.
template <typename T, int D, bool FP8, bool PLAIN>
struct form {
    using operand = T;
    static constexpr bool IS_FP8 = FP8, IS_PLAIN = PLAIN, LATENT = D == LATENT_DIM;
    static constexpr int DIM = D, DIM_V = LATENT ? LATENT_DIM_V : D;

    // A row of a tile is a key and then its value, in chunks of 16 bytes. A latent key holds its value.
    static constexpr int ELEMENT_BYTES = FP8 ? 1 : 2, K_CHUNKS = D * ELEMENT_BYTES / 16;
    static constexpr int FIRST_V_CHUNK = LATENT ? 0 : K_CHUNKS, CHUNKS = FIRST_V_CHUNK + K_CHUNKS;
    static constexpr int KEYS = FP8 || D == 64 ? 32 : 16;
    static constexpr int STAGE_BYTES = TILE_BYTES<KEYS, 8 * CHUNKS>, Q_BYTES = TILE_BYTES<ROWS, D>;

    // The warps that share a tile. Each computes all its scores, and its own columns of the output.
    static constexpr int CREW = LATENT ? 2 : 1, COLUMNS = DIM_V / CREW;
    // Three warps on one scheduler have 168 registers each.
    static constexpr int REGISTERS = D <= 128 ? 168 : 255, MAX_CREWS = (MAX_WARPS - 1 - (D > 128)) / CREW;
    // A crew's output passes through a stage as floats, so many rows at a time.
    static constexpr int STAGED_ROWS = LATENT ? ROWS / 2 : ROWS;
    static_assert(STAGED_ROWS * DIM_V * sizeof(float) <= STAGE_BYTES);

    // A warp's two step_rows for each of its keys.
    static constexpr int STEP_BYTES = STAGES * KEYS / CREW * 16;

    // Of a partial result: the output's columns, and then its maximum and sum.
    static constexpr int ROW_QUADS = DIM_V / 4 + 1;
};

struct decode_params {
    attention_params a;
    rapt_dealing dealing;
    int team_log2;
    int fused_tokens;              // that this kernel appends
    rapt_indices watched[WATCHED]; // as watched_in() orders them
    const decode_params *given;    // set by params_in()
    int step_keys;
    bool is_tall;    // a KV head may have more rows than a tile
    bool fills_rows; // the head sizes are the kernel's own
    bool turns_queries, speculates;
};

// A unit's rows of a KV head.
struct unit_rows {
    int kv_head, first, count;
};

// What the helper tells the math warps before a piece.
struct piece_brief {
    int work;
    int first_key, end_key; // equal if there are no more pieces
    rapt_range common;      // keys that need no mask
    unit_rows rows;
    float q_scales[ROWS];
};

// Where a unit's rows go, worked out by the helper while the math warps are busy.
struct row_targets {
    char *out[ROWS];
    float *lse[ROWS];
    float sinks[ROWS], v_descale;
    int count;
};

// What becomes of a piece's rows.
struct piece_ending {
    float4 *partial;        // if the unit is shared
    bool is_first, is_last; // of its unit
    row_targets targets;
};

// A unit of which the block leaves partial results.
struct shared_unit {
    row_targets targets;
    const float4 *first, *second; // partial results; from the second on they are evenly spaced
    int pieces, pieces_done;
    unsigned *counter;
    bool is_last; // to finish, so that it joins them
};

// In place of the sequence of a token that is not stored: it has none, or its page is bad.
constexpr int NOWHERE = -1, UNREPORTED = -2;

struct new_token {
    int sequence, position;
    unsigned slot;
};

struct control {
    rapt_run run;
    rapt_piece start; // in the window
    rapt_piece
        next; // in a large batch, where the next window starts; `work` is the index of its first sequence
    bool has_appended;
    int first_sequence, work_count; // of `works`
    rapt_decode_work works[WINDOW];
    int64_t warp_places[MAX_WARPS];
    int64_t watched[WATCHED][WINDOW + 1]; // a small batch's index values

    piece_brief briefs[2];
    piece_ending endings[2];
    float2 top_and_sum[MAX_WARPS][ROWS];
    shared_unit shared[2]; // the run's first unit, and its last

    // A hash table from a slot of the cache, in the upper half, to 1 + the index of the token that it gets.
    alignas(16) unsigned long long buckets[BUCKETS];
    new_token new_tokens[MAX_FUSED_TOKENS];
};

constexpr int CONTROL_BYTES = (sizeof(control) + 127) / 128 * 128;

// Offsets, of which there is one more than sequences, come first.
constexpr int WATCHED_OFFSETS = 3;

template <typename Problem>
RAPT_SHARED auto &watched_in(Problem &p, int i) {
    decltype(&p.lengths) all[WATCHED] = {&p.queries.offsets, &p.appended.offsets, &p.key_offsets,
                                         &p.lengths,         &p.row_of,           &p.leftpad};
    return *all[i];
}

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
    const int head = d.is_tall ? unit / w.row_tiles : unit, first = d.is_tall ? unit % w.row_tiles * ROWS : 0;
    return {(head << d.team_log2) + member_of(d), first, rapt_min(w.s.q_len * d.a.p.group - first, ROWS)};
}

template <typename F>
DEVICE void sync_crew(int crew) {
    if constexpr (F::CREW == 1)
        __syncwarp();
    else
        sync_named(FIRST_CREW_BARRIER + crew, 32 * F::CREW);
}
