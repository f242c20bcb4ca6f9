// Scores and online softmax on tensor-core accumulators: float[N][4] is 16 rows by 8 N columns, laid out as
// ptx.cuh's mma() describes. A lane has two of the rows, its "halves", and shares each with three neighbours.
#pragma once

#include "cuda/launch.cuh"
#include "plan/element.h"
#include "plan/mask.h"

constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

DEVICE int lane_row(int half) {
    return lane_id() / 4 + 8 * half;
}
DEVICE int lane_column() {
    return 2 * (lane_id() % 4);
}

DEVICE float quad_max(float x) {
    x = fmaxf(x, __shfl_xor_sync(FULL_WARP, x, 1));
    return fmaxf(x, __shfl_xor_sync(FULL_WARP, x, 2));
}

DEVICE float quad_sum(float x) {
    x += __shfl_xor_sync(FULL_WARP, x, 1);
    return x + __shfl_xor_sync(FULL_WARP, x, 2);
}

// A maximum that is safe to subtract: a row that has seen no key has -inf.
DEVICE float finite_top(float top) {
    return top == -INFINITY ? 0 : top;
}

// Row r of a KV head is query r / group and head r % group of the group.
struct query_row {
    int query, head;
};

DEVICE query_row query_of_row(const attention_params &a, int kv_head, int row) {
    const int query = rapt_divide(row, a.group);
    return {query, (kv_head - query) * a.p.group + row};
}

// Scale, softcap and ALiBi for one half. `distance` is where the query stands, less the tile's first key.
template <int N>
DEVICE void shape_scores(float (&s)[N][4], int half, const attention_params &a, int sequence, int head,
                         int distance) {
    if (a.softcap > 0) {
        const float inner = a.scale / a.softcap;
#pragma unroll
        for (int i = 0; i < 2 * N; i++)
            s[i / 2][2 * half + i % 2] = a.softcap * tanhf(s[i / 2][2 * half + i % 2] * inner);
    }
    const float scale = a.softcap > 0 ? 1 : a.scale;
    const float slope = a.p.slopes.data ? *rapt_float_at(&a.p.slopes, sequence, 0, head) : 0;
    const float from_lane = (float)(distance - lane_column());
#pragma unroll
    for (int i = 0; i < 2 * N; i++) {
        float &x = s[i / 2][2 * half + i % 2];
        const int column = i / 2 * 8 + i % 2;
        x = x * scale - slope * fabsf(from_lane - (float)column);
    }
}

// Hide the tile's columns before `begin`, or from `end` on. They select, so that NaN in a hidden key is lost.
template <int N>
DEVICE void hide_before(float (&s)[N][4], int half, int begin) {
    begin -= lane_column();
#pragma unroll
    for (int i = 0; i < 2 * N; i++)
        s[i / 2][2 * half + i % 2] = i / 2 * 8 + i % 2 < begin ? -INFINITY : s[i / 2][2 * half + i % 2];
}

template <int N>
DEVICE void hide_from(float (&s)[N][4], int half, int end) {
    end -= lane_column();
#pragma unroll
    for (int i = 0; i < 2 * N; i++)
        s[i / 2][2 * half + i % 2] = i / 2 * 8 + i % 2 >= end ? -INFINITY : s[i / 2][2 * half + i % 2];
}

// A query past the sequence's last is left alone.
template <int N>
DEVICE void hide_by_tree(float (&s)[N][4], int half, const rapt_attention &p, const rapt_sequence &sequence,
                         int query, int first_key) {
    const int start = rapt_tree_start(&p, &sequence) - first_key - lane_column();
    if (start >= 8 * N || query >= sequence.q_len)
        return;
    const uint64_t hidden = ~rapt_tree_bits(&p, &sequence, query, query);
#pragma unroll
    for (int word = 0; 32 * word < 8 * N; word++) {
        // Keys more than 64 past the start are past the sequence's end, which hides them.
        const int past = 32 * word - start;
        const uint32_t bits = past >= 0 ? hidden >> (past & 63) : hidden << rapt_min(-past, 32);
#pragma unroll
        for (int i = 8 * word; i < 8 * word + 8 && i < 2 * N; i++)
            if (bits >> ((i / 2 * 8 + i % 2) % 32) & 1)
                s[i / 2][2 * half + i % 2] = -INFINITY;
    }
}

// By a warp: the tree mask of all of a sequence's queries together. What it hides must not be read.
DEVICE uint64_t tree_of_sequence(const rapt_attention &p, const rapt_sequence &s) {
    const uint64_t mine = rapt_tree_bits(&p, &s, 2 * lane_id(), rapt_min(2 * lane_id() + 1, s.q_len - 1));
    return (uint64_t)__reduce_or_sync(FULL_WARP, (unsigned)(mine >> 32)) << 32 |
           __reduce_or_sync(FULL_WARP, (unsigned)mine);
}

// The keys for which the queries `first` to `last` can do without finish_scores().
DEVICE rapt_range common_keys(const attention_params &a, const rapt_sequence &s, int first, int last) {
    return {rapt_visible(&a.p, &s, last, last).begin, a.shaped ? 0 : rapt_visible(&a.p, &s, first, first).end};
}

// Everything between the product and softmax, for the 16 rows of a KV head from `first_row`.
template <int N>
DEVICE void finish_scores(float (&s)[N][4], const attention_params &a, const rapt_sequence &sequence,
                          int kv_head, int first_row, int first_key) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const query_row row = query_of_row(a, kv_head, recomputed(first_row) + lane_row(half));
        if (a.shaped)
            shape_scores(s, half, a, sequence.index, row.head, rapt_standing(&sequence, row.query) - first_key);
        const rapt_range keys = rapt_visible(&a.p, &sequence, row.query, row.query);
        hide_before(s, half, keys.begin - first_key);
        hide_from(s, half, keys.end - first_key);
        if (a.p.tree.width)
            hide_by_tree(s, half, a.p, sequence, row.query, first_key);
    }
}

template <int N>
DEVICE float row_top(const float (&s)[N][4], int half) {
    float even = s[0][2 * half], odd = s[0][2 * half + 1];
#pragma unroll
    for (int n = 1; n < N; n++) {
        even = fmaxf(even, s[n][2 * half]);
        odd = fmaxf(odd, s[n][2 * half + 1]);
    }
    return quad_max(fmaxf(even, odd));
}

template <int N>
DEVICE void scale_rows(float (&o)[N][4], int half, float by) {
#pragma unroll
    for (int n = 0; n < N; n++) {
        o[n][2 * half] *= by;
        o[n][2 * half + 1] *= by;
    }
}

template <int N>
DEVICE void clear(float (&x)[N][4]) {
#pragma unroll
    for (int i = 0; i < 4 * N; i++)
        x[i / 4][i % 4] = 0;
}

// `sum` is this lane's share until the quad adds it up.
struct softmax_state {
    float top[2], sum[2];
};

// Not default member initialisers: in an array of arrays, nvcc 13.0 applies those only to each row's first
// element. No struct that a kernel keeps in an array may have them.
DEVICE softmax_state new_softmax() {
    return {{-INFINITY, -INFINITY}, {0, 0}};
}

// Turns a tile's scores into weights, and shrinks the earlier output to match. With SKIPS, only if a maximum
// moves, which gives the same bits.
template <bool SKIPS = false, int N, int DN>
DEVICE void softmax_step(float (&s)[N][4], float (&o)[DN][4], softmax_state &state, float factor) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const float top = fmaxf(state.top[half], row_top(s, half)), base = finite_top(top);
        const float shrink = fast_exp2((state.top[half] - base) * factor);
        float sum = state.sum[half] * shrink;
#pragma unroll
        for (int i = 0; i < 2 * N; i++) {
            // Subtracting first is exact near the maximum, however large the scores are.
            float &x = s[i / 2][2 * half + i % 2];
            x = fast_exp2((x - base) * factor);
            sum += x;
        }
        if (!SKIPS || __any_sync(FULL_WARP, top > state.top[half]))
            scale_rows(o, half, shrink);
        state.top[half] = top;
        state.sum[half] = sum;
    }
}

// The weights of keys 16 k to 16 k + 15, as the left operand of the second product.
template <typename T, int N>
DEVICE void pack_weights(uint32_t (&p)[4], const float (&s)[N][4], int k) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        p[i] = pack<T>(s[2 * k + i / 2][2 * (i % 2)], s[2 * k + i / 2][2 * (i % 2) + 1]);
}

// A row that saw no key is 0, even if a neighbour's NaN value reached it through a weight of 0.
DEVICE float normalised(float x, float sum) {
    return sum == 0 ? 0 : x * __fdividef(1, sum);
}

// Gives a whole row's LSE, and adds its sink to its sum.
template <typename Sink>
DEVICE float close_row(const attention_params &a, float top, float &sum, Sink get_sink) {
    const float lse = __fmul_rn(fmaf(top, a.factor, __log2f(sum)), LN_2);
    if (!a.p.sinks.data)
        return lse;
    const float sink = get_sink(), ratio = __expf(sink - lse);
    if (sum == 0)
        return sink;
    sum = fmaf(sum, ratio, sum);
    return sink > lse ? __fadd_rn(sink, __logf(1 + __expf(lse - sink))) : __fadd_rn(lse, __logf(1 + ratio));
}

DEVICE float close_row(const attention_params &a, int head, float top, float &sum) {
    return close_row(a, top, sum, [&] { return rapt_sink(&a.p, head); });
}
