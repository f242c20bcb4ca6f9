// A warp's two products with mma.sync, for M tiles of 16 query rows and a tile of K or V in shared memory.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tile.cuh"

// s += q k^T over columns 16 step to 16 step + 15, for the keys from 8 first to 8 end; both are even. They
// may be only some of a tile's KEYS.
template <typename T, int KEYS = 0, int M, int N>
DEVICE void add_scores(float (&s)[M][N][4], const uint32_t (&q)[M][4], uint32_t k_tile, int step, int first = 0,
                       int end = N) {
    const tile_cursor<KEYS ? KEYS : 8 * N> cursor(k_tile, lane_id() % 8 + lane_id() / 16 * 8,
                                                  lane_id() / 8 % 2);
#pragma unroll
    for (int n = 0; n < N; n += 2) {
        if (n < first || n >= end)
            continue;
        uint32_t k[4];
        ldmatrix(k, cursor.at(8 * n, 2 * step));
#pragma unroll
        for (int m = 0; m < M; m++) {
            mma<T>(s[m][n], q[m], k[0], k[1]);
            mma<T>(s[m][n + 1], q[m], k[2], k[3]);
        }
    }
}

// o += p v over keys 16 step to 16 step + 15 of a tile of KEYS.
template <typename T, int KEYS, int M, int DN>
DEVICE void add_value_step(float (&o)[M][DN][4], const uint32_t (&p)[M][4], uint32_t v_tile, int step) {
    const tile_cursor<KEYS> cursor(v_tile, lane_id() % 16, lane_id() / 16);
#pragma unroll
    for (int n = 0; n < DN; n += 2) {
        uint32_t v[4];
        ldmatrix_trans(v, cursor.at(16 * step, n));
#pragma unroll
        for (int m = 0; m < M; m++) {
            mma<T>(o[m][n], p[m], v[0], v[1]);
            mma<T>(o[m][n + 1], p[m], v[2], v[3]);
        }
    }
}

// o += weights v.
template <typename T, int KEYS = 0, int M, int N, int DN>
DEVICE void add_values(float (&o)[M][DN][4], const float (&weights)[M][N][4], uint32_t v_tile) {
#pragma unroll
    for (int step = 0; step < N / 2; step++) {
        uint32_t p[M][4];
#pragma unroll
        for (int m = 0; m < M; m++)
            pack_weights<T>(p[m], weights[m], step);
        add_value_step<T, KEYS ? KEYS : 8 * N>(o, p, v_tile, step);
    }
}
