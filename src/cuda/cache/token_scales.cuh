// Values with a scale for each token, in a product whose operands are in half.
//
// A weight carries its value's scale, and half has too little range for that. So each row's output is kept in a
// unit of its own, which follows the largest of its weights times their scales. A key that the row does not see
// or hardly weighs cannot move the unit, and nor can a group of zeros, whose scale may be anything.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/cache/formats.cuh"

constexpr float LEAST_SCALE = 1e-30f;

// The largest scale of a token's groups that are not all zeros. chunk_at(i) gives its i-th 16 channels.
template <typename F, typename ScaleOf, typename ChunkAt>
DEVICE float largest_used_scale(int dim, int width, ScaleOf scale_of_group, ChunkAt chunk_at) {
    float largest = 0;
#pragma unroll 1
    for (int group = 0, first = 0; first < dim; group++, first += width) {
        const float scale = fabsf(scale_of_group(group));
#pragma unroll 1
        for (int at = first; scale > largest && at < rapt_min(first + width, dim); at += 16)
            if (!F::are_zeros(chunk_at((int)((unsigned)at / 16))) || scale == INFINITY)
                largest = scale;
    }
    return largest;
}

// The scale of a group of zeros may take a weight past half's range.
DEVICE uint32_t pack_scaled_weights(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

struct output_units {
    // One unit becomes the weight TOP. A unit that grows takes ROOM times what it needs, so it seldom does.
    static constexpr float TOP = 1 << 15, ROOM = 32;
    float of_row[2];

    // In place of shrinking the output.
    METHOD void shrink(int half, float by) { of_row[half] *= by; }

    // By a warp. Each lane gives bounds on weights times scales, for its two rows.
    METHOD bool are_too_small(float first, float second) const {
        return __any_sync(FULL_WARP,
                          fmaxf(first, LEAST_SCALE) > of_row[0] || fmaxf(second, LEAST_SCALE) > of_row[1]);
    }

    // By a warp, with each lane's largest weight times scale. Gives the factor for the row's earlier output.
    METHOD float grow(int half, float largest) {
        const float before = of_row[half];
        of_row[half] = fmaxf(before, fmaxf(ROOM * quad_max(largest), LEAST_SCALE));
        return of_row[half] == before ? 1 : __fdividef(before, of_row[half]);
    }

    // The same if the row itself needs it, so that its bits do not depend on its neighbours.
    METHOD float grow_if_short(int half, float largest) {
        const float before = of_row[half], by = grow(half, largest);
        const bool is_short = fmaxf(quad_max(largest), LEAST_SCALE) > before;
        of_row[half] = is_short ? of_row[half] : before;
        return is_short ? by : 1;
    }

    METHOD float to_units(int half) const { return __fdividef(TOP, of_row[half]); }
    METHOD float from_units(int half) const { return of_row[half] * (1 / TOP); }

    // Brings a warp's weights for 32 keys, and its earlier output, into units that fit. Lane l has key l:
    // `bound` is its largest scale, and used_scale() its largest_used_scale().
    template <int DN, typename UsedScale>
    METHOD void fit(float (&s)[4][4], float (&o)[DN][4], float bound, UsedScale used_scale) {
        bound = largest_of_lanes(bound);
        if (are_too_small(bound, bound)) {
            const float own = used_scale();
            const int column = 2 * (fresh_lane() % 4);
            float largest[2] = {};
#pragma unroll
            for (int i = 0; i < 8; i++) {
                const float scale = __shfl_sync(FULL_WARP, own, i / 2 * 8 + column + i % 2);
                largest[0] = fmaxf(largest[0], s[i / 2][i % 2] * scale);
                largest[1] = fmaxf(largest[1], s[i / 2][2 + i % 2] * scale);
            }
            const float by[2] = {grow(0, largest[0]), grow(1, largest[1])};
            if (__any_sync(FULL_WARP, by[0] != 1 || by[1] != 1))
                scale_rows(o, 0, by[0]), scale_rows(o, 1, by[1]);
        }
        scale_rows(s, 0, to_units(0)), scale_rows(s, 1, to_units(1));
    }
};
