// Online softmax on tensor-core accumulators: float[N][4] is 16 rows by 8 N columns, laid out as
// mma.cuh describes. A lane has two of the rows, its "halves", and shares each with three neighbours.
#pragma once

#include "cuda/runtime/launch.cuh"
#include "plan/combine.h"

constexpr float LN_2 = 0.6931471805599453f;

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

template <int N>
DEVICE float lane_max(const float (&s)[N][4], int half) {
    float even = s[0][2 * half], odd = s[0][2 * half + 1];
#pragma unroll
    for (int n = 1; n < N; n++) {
        even = fmaxf(even, s[n][2 * half]);
        odd = fmaxf(odd, s[n][2 * half + 1]);
    }
    return fmaxf(even, odd);
}

// The same, or 0 if that is more. Such floats compare as integers, which Hopper takes three at a time.
template <int N>
DEVICE float positive_lane_max(const float (&s)[N][4], int half) {
    int largest[2] = {0, 0};
#pragma unroll
    for (int n = 0; n < N; n++)
        largest[n % 2] =
            __vimax3_s32(largest[n % 2], __float_as_int(s[n][2 * half]), __float_as_int(s[n][2 * half + 1]));
    return __int_as_float(max(largest[0], largest[1]));
}

template <int N>
DEVICE float tile_max(const float (&s)[N][4], int half) {
    return quad_max(lane_max(s, half));
}

template <int N>
DEVICE float row_magnitude(const float (&x)[N][4], int half) {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 2 * N; i++)
        largest = fmaxf(largest, fabsf(x[i / 2][2 * half + i % 2]));
    return quad_max(largest);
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

// By a warp. `holes` has a bit for each of 64 keys.
DEVICE void mask_holes(float (&s)[8][4], uint64_t holes) {
    if (!__any_sync(FULL_WARP, holes != 0))
        return;
#pragma unroll
    for (int i = 0; i < 32; i++)
        if (holes >> lane_column() >> (i / 4 * 8 + i % 2) & 1)
            s[i / 4][i % 4] = -INFINITY;
}

// A weight is exp2(factor * (score - row_max)). A row's reference maximum moves only when a score passes it by
// more than `headroom`: with 0 no weight is above 1, and with more the output is seldom rescaled.
struct softmax_rule {
    float factor, headroom;
};

// Hopper's prefill lets a weight reach 2 to this power.
constexpr float RESCALE_LOG2 = 8;

// Up to this size, rounding the scaled maximum changes a weight by under 2^-15, and one multiply-add gives its
// exponent. Beyond it the maximum is subtracted first.
constexpr float MAX_FOLDED_SCORE = 512;

struct online_softmax {
    float row_max[2], row_sum[2]; // the sum is this lane's share until the quad adds it up

    // Not default member initialisers: in an array of arrays, nvcc 13.0 applies those only to each row's first
    // element. No struct that a kernel keeps in an array may have them.
    DEVICE online_softmax empty() { return {{-INFINITY, -INFINITY}, {0, 0}}; }

    // Gives the factor for the row's earlier output. Each row decides for itself, so that its bits do not
    // depend on its neighbours.
    METHOD float update_max(int half, float largest, softmax_rule rule) {
        const bool moves = largest > row_max[half] + rule.headroom;
        const float shrink = moves ? rapt_split_weight(row_max[half], largest, rule.factor) : 1;
        row_max[half] = moves ? largest : row_max[half];
        row_sum[half] = __fmul_rn(row_sum[half], shrink);
        return shrink;
    }

    // exponent(score, half) is that of a weight, in base 2.
    template <int N, typename Exponent>
    METHOD void exponentiate(float (&s)[N][4], Exponent exponent) {
#pragma unroll
        for (int i = 0; i < 4 * N; i++) {
            float &x = s[i / 4][i % 4];
            x = rapt_quick_exp2(exponent(x, i % 4 / 2));
            row_sum[i % 4 / 2] += x;
        }
    }

    // By a warp: turns a tile's scores into weights, and calls shrink(half, by) if any maximum moves. Where
    // that is common and a warp runs alone, it is quicker to be EAGER, and not wait for the vote first.
    template <bool EAGER = false, int N, typename Shrink>
    METHOD void step(float (&s)[N][4], softmax_rule rule, Shrink shrink) {
        const float largest[2] = {lane_max(s, 0), lane_max(s, 1)};
        const bool moves = __any_sync(FULL_WARP, largest[0] > row_max[0] + rule.headroom ||
                                                     largest[1] > row_max[1] + rule.headroom);
        float by[2];
        if (EAGER || moves)
            by[0] = update_max(0, quad_max(largest[0]), rule),
            by[1] = update_max(1, quad_max(largest[1]), rule);
        if (!EAGER && moves)
            shrink(0, by[0]), shrink(1, by[1]);
        // Subtracting first is exact near the maximum, however large the scores are.
        exponentiate(s, [&](float x, int half) { return (x - rapt_finite_max(row_max[half])) * rule.factor; });
        if (EAGER && moves)
            shrink(0, by[0]), shrink(1, by[1]);
    }

    template <bool EAGER = false, int N, int DN>
    METHOD void step(float (&s)[N][4], softmax_rule rule, float (&o)[DN][4]) {
        step<EAGER>(s, rule, [&](int half, float by) { scale_rows(o, half, by); });
    }

    // Some of a tile's weights in one row, with the bits of prefill_sm90/consumer.cuh. They are not yet summed.
    template <int N>
    METHOD void fold(float (&s)[N][4], int half, float factor) const {
        const float scaled = __fmul_rn(rapt_finite_max(row_max[half]), factor);
        const bool is_large = fabsf(scaled) > MAX_FOLDED_SCORE;
        const float base = is_large ? row_max[half] : 0, offset = is_large ? 0 : scaled;
#pragma unroll
        for (int i = 0; i < 2 * N; i++)
            s[i / 2][2 * half + i % 2] =
                rapt_quick_exp2(fmaf(s[i / 2][2 * half + i % 2] - base, factor, -offset));
    }
};

// The weights of keys 16 k to 16 k + 15, as the left operand of the second product.
template <typename T, int N>
DEVICE void pack_weights(uint32_t (&p)[4], const float (&s)[N][4], int k) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        p[i] = pack<T>(s[2 * k + i / 2][2 * (i % 2)], s[2 * k + i / 2][2 * (i % 2) + 1]);
}

// Gives a whole row's LSE, and adds its sink to its sum.
DEVICE float finish_row(const attention_params &a, float factor, float row_max, float &sum, float sink) {
    const float lse = __fmul_rn(fmaf(row_max, factor, __log2f(sum)), LN_2);
    if (!a.p.sinks.data)
        return lse;
    const float ratio = __expf(sink - lse);
    if (sum == 0)
        return sink;
    sum = fmaf(sum, ratio, sum);
    return sink > lse ? __fadd_rn(sink, __logf(1 + __expf(lse - sink))) : __fadd_rn(lse, __logf(1 + ratio));
}
