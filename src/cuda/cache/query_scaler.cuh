// Queries for products in half with a quantised cache: those in bfloat16 are scaled into its range row by row.
#pragma once

#include "cuda/ptx/warp.cuh"

// By a warp, for the fragments of its 16 queries. It is shown all of a row's fragments, then chooses, and then
// converts them.
struct query_scaler {
    bool is_bfloat;
    unsigned largest[2] = {0, 0}; // two magnitudes' bits for each of the lane's rows
    float by[2] = {1, 1};

    METHOD void see(const uint32_t (&q)[4]) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            largest[i % 2] = __vmaxu2(largest[i % 2], q[i] & 0x7fff7fff);
    }

    // A row's scores, times `descale`, will be its products times the result, which is positive.
    METHOD float choose(int half, float descale) {
        unsigned bits = max(largest[half] & 0xffff, largest[half] >> 16);
        bits = max(bits, __shfl_xor_sync(FULL_WARP, bits, 1));
        bits = max(bits, __shfl_xor_sync(FULL_WARP, bits, 2));
        const int shift = is_bfloat && bits ? shift_into_half(bits) : 0;
        by[half] = descale == 0 ? 0 : copysignf(power_of_two(shift), descale);
        const float scale = descale == 0 ? 1 : fabsf(descale) * power_of_two(-shift);
        return scale < FLT_MIN ? FLT_MIN : scale;
    }

    METHOD void convert(uint32_t (&q)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 x = is_bfloat ? unpack<__nv_bfloat16>(q[i]) : unpack<__half>(q[i]);
            q[i] = pack<__half>(x.x * by[i % 2], x.y * by[i % 2]);
        }
    }
};
