// How a row of accumulators goes to global memory.
#pragma once

#include "cuda/attention/softmax.cuh"

// Writes one of the lane's rows, times `by`, or zeros. A quad transposes each 32 columns, so that every lane
// stores 16 bytes and no shared memory is needed. With EITHER_TYPE, `dtype` may name bfloat16 in place of T.
template <typename T, bool EITHER_TYPE, int N>
DEVICE void store_row(int dtype, char *row, int columns, const float (&o)[N][4], int half, float by,
                      bool is_empty) {
    const int lane = fresh_lane() % 4, chunks = columns / 8 - lane;
    uint4 *to = (uint4 *)row + lane;
#pragma unroll
    for (int n = 0; n < N; n += 4) {
        uint32_t x[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float low = o[n + i][2 * half] * by, high = o[n + i][2 * half + 1] * by;
            x[i] = is_empty                                ? 0
                   : EITHER_TYPE && dtype == RAPT_BFLOAT16 ? pack<__nv_bfloat16>(low, high)
                                                           : pack<T>(low, high);
        }
        exchange(x[0], x[1], 1, lane), exchange(x[2], x[3], 1, lane);
        exchange(x[0], x[2], 2, lane), exchange(x[1], x[3], 2, lane);
        if (n < chunks)
            __stwb(to + n, make_uint4(x[0], x[1], x[2], x[3]));
    }
}
