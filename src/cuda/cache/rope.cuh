// The norm and the rotary embedding on eight elements of a row for each lane, whose neighbours have the rest.
// They give the bits of rapt_moved_element(). The weights and tables are aligned, and R is a multiple of 16.
#pragma once

#include "cuda/ptx/warp.cuh"
#include "plan/append.h"

// Eight weights, or entries of a table. Loading is apart from widening, so that all loads share one round trip.
struct table_octet {
    uint4 low = {}, high = {};

    METHOD table_octet(const char *row, int dtype, int index, bool is_wanted) {
        if (is_wanted)
            low = ((const uint4 *)row)[dtype == RAPT_FLOAT32 ? 2 * index : index];
        if (is_wanted && dtype == RAPT_FLOAT32)
            high = ((const uint4 *)row)[2 * index + 1];
    }

    METHOD octet widened(int dtype) const {
        if (dtype != RAPT_FLOAT32)
            return widen_octet(low, dtype == RAPT_BFLOAT16);
        return {{__uint_as_float(low.x), __uint_as_float(low.y), __uint_as_float(low.z), __uint_as_float(low.w),
                 __uint_as_float(high.x), __uint_as_float(high.y), __uint_as_float(high.z),
                 __uint_as_float(high.w)}};
    }
};

// What is the same for all the heads of a token. A row has 2^lanes_log2 lanes, at most a warp's.
struct octet_changer {
    const rapt_norm norm;
    const rapt_rotary &r;
    int index, lanes_log2;
    int partner_lane, pairs;
    bool interleaves;
    octet weights, cos, sin; // the last has the partner's sign

    METHOD bool is_rotated() const { return 4 * index < pairs; }
    METHOD int partner() const { return 8 * index >= r.pairs ? index - r.pairs / 8 : index + r.pairs / 8; }

    METHOD void load(int dim, int position) {
        pairs = r.pairs, interleaves = r.interleaved, partner_lane = lane_id() - index + partner();
        const int at = r.interleaved ? index / 2 : rapt_min(index, partner());
        const bool reads = is_rotated() && position >= 0;
        const table_octet weight_bits(norm.weights, norm.dtype, index, norm.weights && 8 * index < dim),
            cos_bits(rapt_at(&r.cos, 0, position, 0), r.cos.dtype, at, reads),
            sin_bits(rapt_at(&r.sin, 0, position, 0), r.cos.dtype, at, reads);
        const octet all_cos = cos_bits.widened(r.cos.dtype), all_sin = sin_bits.widened(r.cos.dtype);
        weights = weight_bits.widened(norm.dtype);
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const auto pick = [&](const octet &t) {
                return !r.interleaved ? t.x[i] : index % 2 ? t.x[4 + i / 2] : t.x[i / 2];
            };
            cos.x[i] = position < 0 ? NAN : pick(all_cos);
            sin.x[i] = (r.interleaved ? i % 2 : 8 * index >= r.pairs) ? pick(all_sin) : -pick(all_sin);
        }
    }

    // By the whole warp. Lanes past the row's end give zeros.
    METHOD octet changed(octet x) const {
        if (norm.weights) {
            float squares = __fadd_rn(rapt_quad_squares(x.x[0], x.x[1], x.x[2], x.x[3]),
                                      rapt_quad_squares(x.x[4], x.x[5], x.x[6], x.x[7]));
#pragma unroll
            for (int step = 0; step < 5; step++)
                if (step < lanes_log2)
                    squares = __fadd_rn(squares, __shfl_xor_sync(FULL_WARP, squares, 1 << step));
            const float factor = rapt_norm_factor(&norm, squares);
#pragma unroll
            for (int i = 0; i < 8; i++)
                x.x[i] = rapt_normed(x.x[i], factor, weights.x[i]);
        }
        if (!pairs)
            return x;
        octet others, rotated;
        if (interleaves) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                others.x[i] = x.x[i ^ 1];
        } else {
#pragma unroll
            for (int i = 0; i < 8; i++)
                others.x[i] = __shfl_sync(FULL_WARP, x.x[i], partner_lane);
        }
#pragma unroll
        for (int i = 0; i < 8; i++)
            rotated.x[i] = is_rotated() ? rapt_rotate(x.x[i], others.x[i], cos.x[i], sin.x[i]) : x.x[i];
        return rotated;
    }
};
