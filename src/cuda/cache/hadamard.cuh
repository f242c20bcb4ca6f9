// plan/hadamard.h on rows that a warp has in registers. It gives the same bits.
#pragma once

#include "cuda/ptx/warp.cuh"
#include "plan/hadamard.h"

DEVICE void butterfly(float &low, float &high) {
    const float sum = low + high;
    high = low - high, low = sum;
}

// With the lane `apart` away.
DEVICE void butterfly_across(float &x, int apart, int lane) {
    x = fmaf(x, lane & apart ? -1.f : 1.f, __shfl_xor_sync(FULL_WARP, x, apart));
}

// Lane l has channels 128 i + 4 l to 128 i + 4 l + 3 in x[i]. `n` is not 0.
template <int QUADS>
DEVICE void rotate_quads(float4 (&x)[QUADS], int n, bool back) {
    const int lane = fresh_lane();
    const float norm = rapt_rotation_norm(n);
    const auto multiply = [&](int i, float by, bool has_signs) {
        const int first = 128 * i + 4 * lane;
        const float low = has_signs ? rapt_signed(by, first, n) : by, high = has_signs && lane % 2 ? -low : low;
        x[i] = {__fmul_rn(x[i].x, low), __fmul_rn(x[i].y, low), __fmul_rn(x[i].z, high),
                __fmul_rn(x[i].w, has_signs ? -high : high)};
    };
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        multiply(i, norm, !back);
        butterfly(x[i].x, x[i].y), butterfly(x[i].z, x[i].w), butterfly(x[i].x, x[i].z),
            butterfly(x[i].y, x[i].w);
    }
#pragma unroll 1
    for (int apart = 1; apart < rapt_min(n / 4, 32); apart *= 2) {
#pragma unroll
        for (float4 &quad : x)
            butterfly_across(quad.x, apart, lane), butterfly_across(quad.y, apart, lane),
                butterfly_across(quad.z, apart, lane), butterfly_across(quad.w, apart, lane);
    }
#pragma unroll
    for (int apart = 1; apart < QUADS; apart *= 2) {
#pragma unroll
        for (int i = 0; i + apart < QUADS; i++) {
            float4 &low = x[i], &high = x[i + apart];
            if (!(i & apart) && 128 * apart < n)
                butterfly(low.x, high.x), butterfly(low.y, high.y), butterfly(low.z, high.z),
                    butterfly(low.w, high.w);
        }
    }
#pragma unroll
    for (int i = 0; i < QUADS && back; i++)
        multiply(i, 1, true);
}

// The same on one of a lane's two rows of a fragment, whose block is the whole row: x(i) is its column 8 (i /
// 2) + 2 (l % 4) + i % 2.
template <int COLUMNS, bool BACK, typename Row>
DEVICE void rotate_fragment_row(Row x) {
    constexpr int COUNT = COLUMNS / 4;
    const int lane = fresh_lane();
    const auto apply_signs = [&] {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            const float by =
                rapt_signed(rapt_rotation_norm(COLUMNS), 8 * (i / 2 % 2) + 2 * (lane % 4) + i % 2, 16);
            x(i) *= rapt_signed(1, i / 2, COUNT) < 0 ? -by : by;
        }
    };
    if (!BACK)
        apply_signs();
#pragma unroll
    for (int apart = 1; apart < COUNT; apart *= 2) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            if (!(i & apart))
                butterfly(x(i), x(i + apart));
    }
#pragma unroll 1
    for (int apart = 1; apart < 4; apart *= 2) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            butterfly_across(x(i), apart, lane);
    }
    if (BACK)
        apply_signs();
}
