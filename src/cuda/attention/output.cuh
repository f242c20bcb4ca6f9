// How a row of accumulators goes to global memory.
#pragma once

#include "cuda/attention/prior.cuh"

// Null without a gate.
DEVICE const char *gate_of(const rapt_attention &p, int sequence, int token, int head) {
    return p.gate.dtype ? rapt_at(&p.gate, sequence, token, head) : nullptr;
}

// Two elements of the output, and their gates in its type.
DEVICE void gate_pair(float &low, float &high, uint32_t gates, int dtype) {
    const float2 wide = dtype == RAPT_BFLOAT16 ? unpack<__nv_bfloat16>(gates) : unpack<__half>(gates);
    low = rapt_gated(low, wide.x), high = rapt_gated(high, wide.y);
}

// Multiplies one of the lane's rows by `by` and by its gate, and leaves `by` at 1.
template <int N>
DEVICE void gate_row(int dtype, const char *gate, int columns, float (&o)[N][4], int half, float &by) {
    const uint32_t *pairs = (const uint32_t *)gate + fresh_lane() % 4;
#pragma unroll
    for (int n = 0; n < N; n++) {
        float &low = o[n][2 * half], &high = o[n][2 * half + 1];
        low = __fmul_rn(low, by), high = __fmul_rn(high, by);
        gate_pair(low, high, 8 * n < columns ? __ldg(pairs + 4 * n) : 0, dtype);
    }
    by = 1;
}

// Among four lanes.
DEVICE void transpose_quad(uint32_t (&x)[4], int lane) {
    exchange(x[0], x[1], 1, lane), exchange(x[2], x[3], 1, lane);
    exchange(x[0], x[2], 2, lane), exchange(x[1], x[3], 2, lane);
}

// Writes one of the lane's rows, times `by`, or zeros. A quad transposes each 32 columns, so that every lane
// stores 16 bytes and no shared memory is needed. With EITHER_TYPE, `dtype` may name bfloat16 in place of T.
template <typename T, bool EITHER_TYPE, int N>
DEVICE void store_row(int dtype, char *row, int columns, const float (&o)[N][4], int half, float by,
                      bool is_empty) {
    const int lane = fresh_lane() % 4, chunks = columns / 8 - lane;
    uint4 *to = (uint4 *)row + lane;
    uint32_t kept = is_empty ? 0 : ~0u;
    if constexpr (EITHER_TYPE) // a mask that the compiler can see through becomes a branch around each pair
        asm("" : "+r"(kept));
#pragma unroll
    for (int n = 0; n < N; n += 4) {
        uint32_t x[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float low = o[n + i][2 * half] * by, high = o[n + i][2 * half + 1] * by;
            x[i] = kept & (EITHER_TYPE && dtype == RAPT_BFLOAT16 ? pack<__nv_bfloat16>(low, high)
                                                                 : pack<T>(low, high));
        }
        transpose_quad(x, lane);
        if (n < chunks)
            __stwb(to + n, make_uint4(x[0], x[1], x[2], x[3]));
    }
}
