// What the roles of the chunked delta kernel share: its constants, its arguments and its shared memory.
#pragma once

#include "cuda/ptx/wgmma.cuh"
#include "cuda/recurrent/chunked/columns.cuh"

constexpr int CHUNK = RAPT_DELTA_CHUNK, MAX_STAGES = RAPT_DELTA_STAGES;
constexpr int PANEL_BYTES = CHUNK * PANEL_ROW_BYTES;

// The ORDERED forms are those of layer_ordered.cu, in which a token's bits do not depend on later ones.
template <typename T, int D, bool PER_CHANNEL, bool WHOLE_LAYER, bool ORDERED = false>
struct chunk_form {
    using operand = T;
    static constexpr int DIM = D, TILE = TILE_BYTES<CHUNK, D>;
    static constexpr bool CHANNELS = PER_CHANNEL, IS_LAYER = WHOLE_LAYER, IS_ORDERED = ORDERED;
    // A larger state leaves registers for fewer warps, and none for joining segments.
    static constexpr bool IS_LARGE = D > RAPT_MAX_SEGMENTED_DIM;
    static constexpr int WARPS = IS_LARGE ? 8 : 12;

    // Four warps of the state then read each tile once, and not once each. The sums are alike.
    static constexpr bool SUITS_WGMMA = D == 128 && !is_half<T>;
    // A second block may then do the preparing. With a gate for each channel that gains nothing.
    static constexpr bool MAY_PAIR = FROM_HOPPER_ON && ORDERED && !PER_CHANNEL;

    // An ordered form has no registers for what follows from the lane.
    DEVICE int lane() { return ORDERED ? fresh_lane() : lane_id(); }
};

// A square of CHUNK numbers in 16 bits has rows this far apart, which spreads them over the banks.
constexpr int SQUARE_ROW_BYTES = 48, SQUARE_BYTES = CHUNK * SQUARE_ROW_BYTES;

// A lane's address for ldmatrix in 16 channels of a tile, to have the tokens as the rows of either operand. The
// first also serves ldmatrix_trans, to sum over the tokens.
DEVICE uint32_t as_left(const char *tile, int lane, int step) {
    return shared_address(tile) + tile_cursor<CHUNK>(0, lane % 16, lane / 16).at(0, 2 * step);
}
DEVICE uint32_t as_right(const char *tile, int lane, int step) {
    return shared_address(tile) + tile_cursor<CHUNK>(0, lane % 8 + lane / 16 * 8, lane / 8 % 2).at(0, 2 * step);
}

// sums[16 x tokens] += left right^T.
template <typename T>
DEVICE void add_for_tokens(float (&sums)[2][4], const uint32_t (&left)[4], uint32_t right_address) {
    uint32_t right[4];
    ldmatrix(right, right_address);
    mma<T>(sums[0], left, right[0], right[1]), mma<T>(sums[1], left, right[2], right[3]);
}

// A chunk as the state's warps get it. With r[t] = beta[t] v[t] - erase[t] k[t] S,
//     out = after * (before * q S + attends r)        S = decay * S + k_to_end^T (solves r)
// With a gate for each channel, q and k carry their decay since the chunk's start; otherwise k_to_end is k.
template <typename F>
struct alignas(128) stage {
    char q[F::TILE], k[F::TILE], v[TILE_BYTES<CHUNK, 16 * WIDE_WARPS>];
    char k_to_end[F::CHANNELS ? F::TILE + PANEL_BYTES / 2 : 128]; // and some rows that its maker needs
    union {
        float products[2 * CHUNK][CHUNK + 4]; // K K^T, and under it Q K^T
        char squares[3][SQUARE_BYTES];        // `solves`, `attends`, and what rounding took from the first
    };
    alignas(16) float2 beta_and_erase[CHUNK], before_and_after[CHUNK];
    float token_decays[CHUNK];
    float decay[F::CHANNELS ? PANELS<F::DIM> * PANEL_COLUMNS : 4]; // in the order of the accumulators
    chunk_info info;
    char padding[F::SUITS_WGMMA && F::CHANNELS ? 640 : 16]; // wgmma needs every stage aligned to 1024 bytes
};

struct control {
    uint64_t full[MAX_STAGES], empty[MAX_STAGES];
    item items[2]; // this one and the next
    progress at;
    bool pairs;
};

template <typename F>
DEVICE bool is_helper(bool pairs) {
    return F::MAY_PAIR && pairs && blockIdx.x % 2;
}

// `laps` has a bit for each stage.
DEVICE void wait_until_free(control &shared, int index, unsigned laps) {
    mbarrier_wait(&shared.empty[index], ~laps >> index & 1);
}

// How a block's warps and stages are used in this pass. Chunk n of an item has stage n % stages, and is
// prepared by warp n % preparers.
struct roles {
    int state_warps, preparers, stages;
};
