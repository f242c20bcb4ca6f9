// What the parts of the decode kernel share.
#pragma once

#include "cuda/attention/decode/append.cuh"
#include "cuda/attention/mask.cuh"
#include "cuda/cache/dequantise_fragment.cuh"

// With SCALED, each token has its own scales. Only with TREES is there the code for `places_trees`.
// An ORDERED form runs ordered_split.cuh.
template <typename Format, int D, bool LEAN, bool SCALED, bool TREES, bool WITH_APPEND = false,
          bool ORDERED = false>
struct form : Format {
    static constexpr bool IS_LEAN = LEAN, IS_SCALED = SCALED, LATENT = D == RAPT_LATENT_DIM;
    static constexpr bool PLACES_TREES = TREES, APPENDS = WITH_APPEND, IS_ORDERED = ORDERED;
    static constexpr bool IS_TALL = false; // see decode_sm90.cu
    static constexpr int DIM = D, DIM_V = LATENT ? RAPT_LATENT_DIM_V : D;
    // No prefill kernel on mma.sync has these forms.
    static constexpr bool TAKES_PROMPTS = SCALED || D > RAPT_MAX_PREFILL_DIM;

    // A row of a tile is a key and then its value, in chunks of 16 bytes; the scales follow the rows. A latent
    // form's scores are q.k + qv.v, and its key has one panel, in either type.
    static constexpr int K_CHUNKS = LATENT ? 8 : Format::bytes(D) / 16,
                         CHUNKS = K_CHUNKS + Format::bytes(DIM_V) / 16;
    static constexpr int KEYS = RAPT_DECODE_TILE_KEYS(D, Format::BITS),
                         WARP_KEYS = ORDERED ? KEYS : RAPT_DECODE_WARP_KEYS(D, Format::BITS);
    // From the first key of one static split to that of the next, unless an ordered form's are longer.
    static constexpr int SPLIT_KEYS = ORDERED ? RAPT_LEAST_CHUNK_TILES * RAPT_SM90_TILE_KEYS(D) : KEYS;
    static constexpr int KEY_BYTES = RAPT_DECODE_KEY_BYTES(D, Format::BITS, SCALED),
                         Q_BYTES = TILE_BYTES<16, D>;
    static_assert(RAPT_DECODE_DATA_BYTES(D, Format::BITS) == 16 * CHUNKS && RAPT_PREFIX_STEP % KEYS == 0);

    // A wide output is too wide for one warp. Each of two computes all the scores, and half of the columns.
    static constexpr int HALVES = DIM_V > 256 ? 2 : 1, COLUMNS = DIM_V / HALVES;
    static constexpr bool Q_IN_REGISTERS = D <= 128;
    // A group of several warps is bound by a tile's chain of latencies, so it takes two at once.
    static constexpr bool TAKES_PAIRS = D <= 128 && !Format::IS_QUANTISED && LEAN;
    static constexpr bool IS_CROWDED =
        (SCALED && D > 128) || (TREES && D == 256); // it has no registers to spare
    // What is left lets the combining kernel wait beside this one.
    static constexpr int REGISTERS = D <= 128 && !SCALED ? 208 : 255;
    static_assert(16 * COLUMNS * sizeof(float) <= 2 * WARP_KEYS * KEY_BYTES,
                  "the output is staged in the ring");
};

// The arguments, with what the form fixes made constant. The copy costs nothing as long as no pointer to it
// leaves the kernel.
template <typename F>
DEVICE decode_params params_in(const decode_params &given) {
    decode_params d = given;
    rapt_attention &p = d.a.p;
    if constexpr (!F::IS_QUANTISED)
        p.out.dtype = F::DTYPE;
    if constexpr (!F::PLACES_TREES)
        p.places_trees = false;
    if constexpr (F::APPENDS) {
        p.q.dtype = F::IS_QUANTISED ? p.q.dtype : F::DTYPE;
        p.cache.k.format = p.cache.v.format = {F::BITS, 0, F::IS_QUANTISED};
        p.cache.k.scales.width = p.cache.v.scales.width = 0;
        if constexpr (!F::IS_QUANTISED)
            p.cache.k.descale.data = p.cache.v.descale.data = nullptr;
    }
    if constexpr (F::IS_LEAN && !F::APPENDS &&
                  !F::IS_TALL) // that code would not fit in what a launch prefetches
        p.gate.dtype = 0;
    p.chosen.block = 0;
    fix_features<F>(d);
    return d;
}

struct tile_row {
    row_target target;
    rapt_score_row scores;
    float q_scale, qv_scale; // with a quantised cache
};
static_assert(sizeof(tile_row) == RAPT_DECODE_ROW_BYTES);
