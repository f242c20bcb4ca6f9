// What the parts of the decode kernel for small caches share.
#pragma once

#include "cuda/attention/decode/append.cuh"
#include "cuda/attention/mask.cuh"
#include "cuda/cache/unpack.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tile.cuh"
#include "plan/hadamard.h"
#include "plan/records.h"
#include "plan/schedule/sparse.h"

// In place of an unpacker: the format is known only at run time, and is one of allocate_cache's or any.
struct usual_format {
    static constexpr int DTYPE = 0;
};
struct any_format : usual_format {};

// A warp has ROW_TILES of 8 rows, and up to 128 channels: one of the PARTS of a head. A lean form has heads of
// exactly D. Its queries are in bfloat16 if it knows its formats, and otherwise in fp16.
template <typename K, typename V, int D, int WARP_ROW_TILES, bool WITH_APPEND = false>
struct form {
    using keys = K;
    using values = V;
    static constexpr bool IS_LEAN = !is_same<K, any_format>, KNOWS_FORMATS = K::DTYPE, TAKES_PROMPTS = !IS_LEAN,
                          APPENDS = WITH_APPEND, IS_ORDERED = false, IS_TALL = false;
    static constexpr int DIM = D, DIM_V = D == RAPT_LATENT_DIM ? RAPT_LATENT_DIM_V : D;
    static constexpr int KEYS = RAPT_SMALL_TILE_KEYS, KEY_TILES = KEYS / 16, ROW_TILES = WARP_ROW_TILES,
                         ROWS = 8 * ROW_TILES;
    static constexpr int PARTS = RAPT_SMALL_PARTS(D), BLOCKS = DIM_V / PARTS / RAPT_BLOCK_CHANNELS;
    static constexpr int WARPS = RAPT_SMALL_WARPS(D, ROWS, KNOWS_FORMATS),
                         REGISTERS = WARPS == 8 ? 255 : 2048 / WARPS / 8 * 8;
    // Of a row of a team's output on its way to the others: its columns, its maximum and its sum.
    static constexpr int STAGED_BYTES = RAPT_STAGED_ROW_BYTES(DIM_V);

    // Lane l has keys l / 4 + 8 j, and of each 8 rows, 2 (l % 4) and the next. Key tile m has j = 2 m and the
    // next.
    using scores = float[KEY_TILES][ROW_TILES][4];
    // Likewise, with four of each block's channels in place of the keys.
    using outputs = float[2 * BLOCKS][ROW_TILES][4];
};

struct small_params : decode_params {
    rapt_records records;
    int team_log2;  // the warps that share a tile of keys, each with other rows or channels
    int ring_bytes; // of all teams
    rapt_sparse_grid sparse;
    float scale_over_softcap;
    bool has_runs;
};

template <typename F, typename U>
DEVICE void fix_side(rapt_kv &kv, rapt_record_side &side, int dim) {
    const bool is_latent = F::DIM != F::DIM_V;
    side.blocks = dim / RAPT_BLOCK_CHANNELS, side.has_scale_words = true,
    side.word_step = is_latent ? side.word_step : 4;
    side.group_blocks = is_latent ? RAPT_LATENT_GROUP / RAPT_BLOCK_CHANNELS : side.blocks;
    if constexpr (F::KNOWS_FORMATS) {
        kv.format.is_quantised = true, kv.format.bits = U::BITS, side.bytes = side.room = U::bytes(dim);
        kv.format.rotation = U::HOLDS_SCALES ? 0 : rapt_rotation_of(F::DIM, F::DIM_V);
        kv.rows.dtype = U::DTYPE, kv.scales.rows.dtype = U::SCALE_DTYPE;
        if (F::APPENDS)
            kv.scales.width = U::HOLDS_SCALES ? RAPT_HELD_SCALE_WIDTH : dim, kv.scales.step = U::HOLDS_SCALES;
        kv.descale.data = U::HOLDS_SCALES ? kv.descale.data : nullptr;
        side.scale_bytes = U::HOLDS_SCALES ? dim / RAPT_HELD_SCALE_WIDTH : 4 * side.blocks / side.group_blocks;
    }
}

// The arguments, with what the form fixes made constant. The copy costs nothing as long as no pointer to it
// leaves the kernel.
template <typename F>
DEVICE small_params params_in(const small_params &given) {
    small_params d = given;
    rapt_attention &p = d.a.p;
    if constexpr (F::IS_LEAN) {
        p.chosen.block = 0;
        p.qv.dtype = 0, p.q.dtype = p.out.dtype = F::KNOWS_FORMATS ? RAPT_BFLOAT16 : RAPT_FLOAT16,
        p.q_descale.data = nullptr;
        p.cache.dim = F::DIM, p.cache.dim_v = F::DIM_V;

        fix_side<F, typename F::keys>(p.cache.k, d.records.k, F::DIM);
        fix_side<F, typename F::values>(p.cache.v, d.records.v, F::DIM_V);
        rapt_lay_out_records(&d.records, &p, F::DIM != F::DIM_V);
        d.records.splits_weights = !F::KNOWS_FORMATS;
    }
    fix_features<F>(d);
    return d;
}

struct alignas(16) tile_row {
    row_target target;
    rapt_range keys;
    float q_scale, qv_scale;
    uint64_t tree;
    int tree_start, q_pos;
    float slope;
};
static_assert(sizeof(tile_row) <= RAPT_RECORD_ROW_BYTES);

DEVICE float unit_of(const rapt_kv &kv) {
    return kv.format.is_quantised ? CODE_UNIT : 1;
}
