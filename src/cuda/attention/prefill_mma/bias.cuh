// A tile's biases for the prefill kernel. They are read before its keys, so that a key which they hide from all
// the block's rows is never read, and a tile of such keys is skipped.
#pragma once

#include "cuda/attention/mask.cuh"
#include "cuda/ptx/copy.cuh"
#include "plan/bias.h"

template <int WARPS, int KEYS>
struct bias_tile {
    static constexpr int N = KEYS / 8;
    static_assert(KEYS == 64, "a tile's keys are the bits of a word");

    float x[N][4];       // laid out as the scores; -inf for what any mask hides
    uint64_t shown;      // to any of the block's rows
    const char *rows[2]; // null past the sequence's last
    int parity;

    template <int DTYPE>
    METHOD void load_as(int64_t step, int first_key, int end) {
        const int key = first_key + lane_column();
#pragma unroll
        for (int i = 0; i < 4 * N; i++) {
            const char *row = rows[i % 4 / 2];
            const int column = i / 4 * 8 + i % 2;
            x[i / 4][i % 4] =
                row && key + column < end ? rapt_load_bias(row + (key + column) * step, DTYPE) : -INFINITY;
        }
    }

    template <typename T, typename RowOf>
    METHOD void load(const attention_params &a, const rapt_range &common, int first_key, int end,
                     RowOf row_of) {
        const rapt_bias &bias = a.p.bias;
        if (bias.rows.dtype == RAPT_BOOL)
            load_as<RAPT_BOOL>(bias.step, first_key, end);
        else if (bias.rows.dtype == RAPT_FLOAT32)
            load_as<RAPT_FLOAT32>(bias.step, first_key, end);
        else
            load_as<is_half<T> ? RAPT_FLOAT16 : RAPT_BFLOAT16>(bias.step, first_key, end);
        mask_scores(x, a, false, common, end, first_key, row_of);
#pragma unroll
        for (int half = 0; half < 2 && a.p.tree.width; half++)
            mask_by_tree(x, half, a.p.tree, row_of(half), first_key);
    }

    METHOD uint64_t or_of_block(uint64_t mine) {
        __shared__ uint64_t of_warps[2][WARPS];
        const int own = warp_id();
        mine = or_of_lanes(mine), parity ^= 1;
        if (lane_id() == 0)
            of_warps[parity][own] = mine;
        __syncthreads(); // all wait for every warp's word, and the next writers for the last readers
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++)
            mine |= of_warps[parity][warp];
        return mine;
    }

    // By the block: passes over tiles that a boolean mask hides whole, as far as it lies in aligned vectors.
    METHOD int skip_hidden(int key, int end) {
        constexpr int TILES = 4;
#pragma unroll 1
        for (;; key += TILES * KEYS) {
            unsigned mine = 0; // a bit for each tile that may show a key
#pragma unroll
            for (int i = 0; i < 2 * TILES; i++) {
                const int first = key + i / 2 * KEYS + lane_id() % 4 * 16;
                const char *row = rows[i % 2];
                const bool is_whole = first + 16 <= end && ((uintptr_t)row + first) % 16 == 0;
                const uint4 x = load_vector(row + first, row && is_whole);
                mine |= (unsigned)(first >= end || (row && !is_whole) || x.x | x.y | x.z | x.w) << i / 2;
            }
            if (const unsigned all = (unsigned)or_of_block(mine))
                return key + (__ffs((int)all) - 1) * KEYS;
        }
    }

    // By the block: loads the first tile from `key` on that shows any key, and gives its first key, or else one
    // from `end` on.
    template <typename T, typename RowOf>
    METHOD int find_shown(const attention_params &a, const rapt_range &common, int key, int end, RowOf row_of) {
        const bool is_packed_mask = a.p.bias.rows.dtype == RAPT_BOOL && a.p.bias.step == 1;
#pragma unroll 1
        for (shown = 0; key < end; key = is_packed_mask ? skip_hidden(key + KEYS, end) : key + KEYS) {
            load<T>(a, common, key, end, row_of);
            uint64_t mine = 0;
#pragma unroll
            for (int i = 0; i < 4 * N; i++)
                mine |= (uint64_t)(x[i / 4][i % 4] != -INFINITY) << (i / 4 * 8 + i % 2);
            shown = or_of_block(mine << lane_column());
            if (shown)
                break;
        }
        return key;
    }

    template <typename RowOf>
    METHOD void apply(float (&s)[N][4], const attention_params &a, int first_key, RowOf row_of) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const rapt_score_row row = row_of(half);
            modify_scores(s, half, a, row.sequence, row.head, row.q_pos - first_key);
        }
#pragma unroll
        for (int i = 0; i < 4 * N; i++)
            s[i / 4][i % 4] = rapt_add_bias(s[i / 4][i % 4], x[i / 4][i % 4]);
    }
};
