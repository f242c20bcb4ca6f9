// The two products on a tile in FP8, which is widened to half in registers. ldmatrix takes its bytes in pairs,
// so a lane gets other elements than mma() expects: the queries' columns are permuted to match, and so are the
// output's.
#pragma once

#include "cuda/decode/layout.cuh"

template <typename F>
DEVICE void add_fp8_scores(float (&s)[F::KEYS / 8][4], const tile_cursor<ROWS> &queries, uint32_t tile) {
    const tile_cursor<F::KEYS> keys(tile, lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2);
#pragma unroll
    for (int chunk = 0; chunk < F::K_CHUNKS; chunk += 2) {
        uint32_t q[2][4];
        load_matrices(q[0], queries.at(0, 2 * chunk));
        load_matrices(q[1], queries.at(0, 2 * chunk + 2));
#pragma unroll
        for (int n = 0; n < F::KEYS / 8; n += 2) {
            uint32_t k[4];
            load_matrices(k, keys.at(8 * n, chunk));
#pragma unroll
            for (int i = 0; i < 4; i++)
                mma<__half>(s[n + i / 2], q[i % 2], widen_fp8(k[i]), widen_fp8(k[i] >> 16));
        }
    }
}

// Of each 16 columns, o[n] gets the even ones and o[n + 1] the odd ones.
template <typename F>
DEVICE void add_fp8_values(float (&o)[F::COLUMNS / 8][4], const float (&weights)[F::KEYS / 8][4],
                           uint32_t tile) {
    const tile_cursor<F::KEYS> values(tile, lane_id() % 16, lane_id() / 16);
#pragma unroll
    for (int step = 0; step < F::KEYS / 16; step++) {
        uint32_t p[4];
        pack_weights<__half>(p, weights, step);
#pragma unroll
        for (int chunk = 0; chunk < F::COLUMNS / 16; chunk += 2) {
            uint32_t v[4];
            load_matrices_transposed(v, values.at(16 * step, F::FIRST_V_CHUNK + chunk));
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const uint32_t upper = __byte_perm(v[2 * i], 0, 0x3120),
                               lower = __byte_perm(v[2 * i + 1], 0, 0x3120);
                mma<__half>(o[2 * (chunk + i)], p, widen_fp8(upper), widen_fp8(lower));
                mma<__half>(o[2 * (chunk + i) + 1], p, widen_fp8(upper >> 16), widen_fp8(lower >> 16));
            }
        }
    }
}
