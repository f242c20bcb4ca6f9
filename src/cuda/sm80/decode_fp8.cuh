// Decode's two products on a tile in FP8, which is widened to half in registers. ldmatrix takes its bytes in
// pairs, so a lane gets other elements than mma() expects: the queries' columns are permuted to match, and so
// are the output's.
#pragma once

#include "cuda/common/products.cuh"

// The exponent, with its bias, to which a row of bfloat16 is scaled so that it fits in half.
constexpr int HALF_TOP_EXPONENT = 127 + 14;

// By eight lanes: makes a row of a tile of 16 queries ready, in place. Returns by what its scores are to be
// multiplied.
template <int D>
DEVICE float prepare_fp8_query(uint32_t tile, int row, bool is_bfloat) {
    const auto index = [](int i) { return 8 * i + lane_id() % 8; };
    uint4 chunks[PANELS<D>];
    unsigned largest = 0;
#pragma unroll
    for (int i = 0; i < PANELS<D>; i++) {
        const uint4 x = chunks[i] = load_shared(tile + chunk_offset<16>(row, index(i)));
        for (const unsigned pair : {x.x, x.y, x.z, x.w})
            largest = max(largest, max(pair & 0x7fff, pair >> 16 & 0x7fff));
    }
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2)
        largest = max(largest, __shfl_xor_sync(FULL_WARP, largest, distance));
    const int shift = is_bfloat ? HALF_TOP_EXPONENT - rapt_max((int)largest >> 7, HALF_TOP_EXPONENT - 126) : 0;
    __syncwarp(); // a chunk's writers wait for its reader
#pragma unroll
    for (int i = 0; i < PANELS<D>; i++) {
        octet wide = widen_octet(chunks[i], true);
        for (float &x : wide.x)
            x *= __int_as_float((127 + shift) << 23);
        const uint4 x = is_bfloat ? narrow_octet(wide, false) : chunks[i];
        store_shared(tile + chunk_offset<16>(row, index(i) & ~1) + lane_id() % 2 * 8, uint2{x.x, x.z});
        store_shared(tile + chunk_offset<16>(row, index(i) | 1) + lane_id() % 2 * 8, uint2{x.y, x.w});
    }
    return __int_as_float((127 - shift) << 23);
}

// s += q k^T over columns 32 step to 32 step + 31.
template <int N>
DEVICE void add_fp8_scores(float (&s)[N][4], const uint32_t (&low)[4], const uint32_t (&high)[4], uint32_t tile,
                           int step) {
    const tile_cursor<8 * N> keys(tile, lane_id() % 8 + lane_id() / 16 * 8, lane_id() / 8 % 2);
#pragma unroll
    for (int n = 0; n < N; n += 2) {
        uint32_t k[4];
        ldmatrix(k, keys.at(8 * n, 2 * step));
#pragma unroll
        for (int i = 0; i < 4; i++)
            mma<__half>(s[n + i / 2], i % 2 ? high : low, widen_fp8(k[i]), widen_fp8(k[i] >> 16));
    }
}

// Of each 16 columns, o[n] gets the even ones and o[n + 1] the odd ones.
template <int FIRST_CHUNK, int N, int DN>
DEVICE void add_fp8_values(float (&o)[DN][4], const float (&weights)[N][4], uint32_t tile) {
    const tile_cursor<8 * N> values(tile, lane_id() % 16, lane_id() / 16);
#pragma unroll
    for (int step = 0; step < N / 2; step++) {
        uint32_t p[4];
        pack_weights<__half>(p, weights, step);
#pragma unroll
        for (int chunk = 0; chunk < DN / 2; chunk += 2) {
            uint32_t v[4];
            ldmatrix_trans(v, values.at(16 * step, FIRST_CHUNK + chunk));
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
