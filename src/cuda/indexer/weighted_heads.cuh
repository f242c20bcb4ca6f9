// A key's score as a weighted sum over heads. Keys are a product's rows, in registers. Its columns are the
// heads of a few queries, in shared memory.
//
// A step is 64 columns, of which a lane gets 16: heads of one query. Lanes share a query only where there are
// few.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/indexer/row_quad.cuh"
#include "cuda/indexer/select.cuh"

// Four warps take a tile of keys, as two products that share their columns and weights.
constexpr int TILE_KEYS = RAPT_SELECT_TILE_KEYS, STEP_COLUMNS = RAPT_SELECT_STEP_COLUMNS;

using step_weights = float4[4][4]; // innermost by lane
using step_sums = float[2][STEP_COLUMNS / 8][4];

// A product derives from this. After its start(s, a, tile) and finish<half>(s, a, tile), that half of s is
// the warp's keys times a step's columns. Its publish() comes between the writes of the columns and a barrier.
template <int OPERAND_BYTES, int DIM>
struct product_shape {
    static constexpr int SLICES = DIM * OPERAND_BYTES / 32;
    static constexpr int COLUMNS = 2 * RAPT_SELECT_COLUMNS * RAPT_SELECT_DIM / (OPERAND_BYTES * DIM),
                         STEP_BYTES = 32 * SLICES * STEP_COLUMNS;
    using operand = uint32_t[2][SLICES][4];
};

struct column_layout {
    int lanes_log2, head_steps; // of a query

    METHOD int step_queries() const { return 4 >> lanes_log2; }
    METHOD int steps(int queries) const {
        return ((queries + step_queries() - 1) >> (2 - lanes_log2)) * head_steps;
    }
    METHOD int query_of(int first_step, int lane) const {
        return first_step * step_queries() + (lane >> lanes_log2);
    }
    METHOD int first_head(int head_step, int lane) const {
        return 16 * ((head_step << lanes_log2) + (lane & ((1 << lanes_log2) - 1)));
    }
};

DEVICE int sharing_log2(int queries) {
    return (queries < 3) + (queries < 2);
}

DEVICE column_layout layout_of(const select_params &d, int lanes_log2) {
    return {lanes_log2, (d.a.p.heads + (16 << lanes_log2) - 1) >> (4 + lanes_log2)};
}

// In the order of rapt_ordered_score(), for a product. The canonical NaN wraps around to the lowest score.
DEVICE uint32_t quickly_ordered(float x, float by) {
    int bits;
    asm("max.NaN.f32 %0, %1, 0fff800000;" : "=r"(bits) : "f"(fmaf(x, by, 0)));
    return (bits ^ (bits >> 31 | INT32_MIN)) + RAPT_SCORE_NONE + 2;
}

template <typename F, typename Product>
struct weighted_heads {
    static constexpr int STEP_BYTES = Product::STEP_BYTES;
    using operand = typename Product::operand;
    const select_params &d;
    const column_layout layout;
    const step_weights *all_weights;
    const uint32_t columns;
    int first_row, queries; // of the pass

    DEVICE void add_heads(float *sums, const float (&s)[STEP_COLUMNS / 8][4], const float4 (&weights)[4]) {
#pragma unroll
        for (int n = 0; n < STEP_COLUMNS / 8; n++) {
            const float4 &w = weights[n / 2];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                sums[half] = fmaf(n % 2 ? w.z : w.x, rectified(s[n][2 * half]), sums[half]);
                sums[half] = fmaf(n % 2 ? w.w : w.y, rectified(s[n][2 * half + 1]), sums[half]);
            }
        }
    }

    // A column past the last head holds zeros, whose product with an infinite key is NaN.
    DEVICE void clear_absent_heads(float (&s)[STEP_COLUMNS / 8][4], int heads) {
#pragma unroll
        for (int i = 0; i < STEP_COLUMNS / 2; i++)
            s[i / 4][i % 4] = i / 4 * 2 + i % 2 < heads ? s[i / 4][i % 4] : 0;
    }

    // With CLEARS, the lane has only that many `heads` in this step. A query's first lane adds up its heads by
    // sixteens and in order, so that a score does not depend on how many lanes share the query.
    template <bool CLEARS>
    METHOD void add_step(float (&sums)[4], operand &keys, int step, int heads = 0) const {
        step_sums s;
        float4 weights[4];
        float own[4] = {};
        const uint32_t tile = columns + step * STEP_BYTES;
        Product::start(s, keys, tile);
#pragma unroll
        for (int i = 0; i < 4; i++)
            weights[i] = all_weights[step][i][lane_id() % 4];
        Product::template finish<0>(s, keys, tile);
        if constexpr (CLEARS)
            clear_absent_heads(s[0], heads);
        add_heads(own, s[0], weights);
        Product::template finish<1>(s, keys, tile);
        if constexpr (CLEARS)
            clear_absent_heads(s[1], heads);
        add_heads(own + 2, s[1], weights);
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums[i] += own[i];
        if (layout.lanes_log2) {
#pragma unroll
            for (int i = 0; i < 12; i++) {
                const float other = __shfl_down_sync(FULL_WARP, own[i % 4], 1 + i / 4);
                sums[i % 4] += i < 4 || layout.lanes_log2 == 2 ? other : 0;
            }
        }
    }

    // A quad of lanes has four neighbouring keys, with their scales and a bit each in `bad`.
    METHOD void score_keys(operand &keys, int key, const float (&scales)[4], unsigned bad) const {
        const bool clears =
            !F::HAS_SCALE && d.a.p.heads < layout.first_head(layout.head_steps, 0); // no code is infinite
        const uint32_t faults[4] = {-(bad & 1), -(bad >> 1 & 1), -(bad >> 2 & 1), -(bad >> 3 & 1)};
#pragma unroll 1
        for (int step = 0, query = layout.query_of(0, lane_id() % 4), count = layout.steps(queries);
             step < count; query += layout.step_queries()) {
            float sums[4] = {};
#pragma unroll 1
            for (const int end = step + layout.head_steps - clears; step < end; step++)
                add_step<false>(sums, keys, step);
            if (clears)
                add_step<true>(sums, keys, step++,
                               d.a.p.heads - layout.first_head(layout.head_steps - 1, lane_id()));
            uint32_t scores[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                scores[i] = quickly_ordered(sums[i], F::HAS_SCALE ? scales[i] : 1) | faults[i];
            if (query < queries && !layout.first_head(0, lane_id()))
                ((uint4 *)d.scores)[((first_row + query) * d.keys + key) >> 2] = {scores[0], scores[1],
                                                                                  scores[2], scores[3]};
        }
    }
};
