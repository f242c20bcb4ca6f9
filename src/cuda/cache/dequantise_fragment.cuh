// The two products on a tile of codes, which are dequantised in registers. ldmatrix takes their bytes in
// pairs, so a lane gets other elements than mma() expects: the queries' columns are permuted to match, and so
// are the output's.
#pragma once

#include "cuda/attention/products.cuh"
#include "cuda/cache/token_scales.cuh"

template <int KEYS>
struct tile_scales {
    const rapt_scale_layout &layout;
    float *groups;

    // By the lane that has found the key.
    METHOD void load(int key, const rapt_scales &scales, const char *row, int dim) const {
        if (!scales.width || !dim) {
            groups[key] = 1;
            return;
        }
#pragma unroll 1
        for (int group = 0; group < layout.groups; group++)
            cp_async_4(shared_address(groups + group * KEYS + key), row + layout.first + group * scales.step,
                       row);
    }

    // Those of the lane's two keys in a block of 8.
    METHOD float2 at(int group, int block) const {
        return load_shared_floats(shared_address(groups + group * KEYS + 8 * block + lane_column()));
    }
    // The groups of the 256 columns from this one on, as in `of_step`.
    METHOD unsigned groups_from(int column) const {
        return recomputed_uniform((int)(layout.of_step >> column / RAPT_SCALE_STEP * 4));
    }

    METHOD float of_key(int key, int group) const { return groups[group * KEYS + key]; }

    METHOD float largest(int key) const {
        float x = 0;
#pragma unroll 1
        for (int group = 0; group < layout.groups; group++)
            x = fmaxf(x, fabsf(of_key(key, group)));
        return x;
    }
};

// By eight lanes: makes a row of a tile of 16 queries ready, in place. Quantised queries fill half of each
// chunk. Returns by what its scores are to be multiplied.
template <typename F, int D>
DEVICE float prepare_query(uint32_t tile, int row, int dtype) {
    const auto index = [](int i) { return 8 * i + lane_id() % 8; };
    const bool is_bfloat = dtype == RAPT_BFLOAT16;
    uint4 chunks[PANELS<D>];
    unsigned largest = 0;
#pragma unroll
    for (int i = 0; i < PANELS<D>; i++) {
        const uint4 x = chunks[i] = load_shared(tile + chunk_offset<16>(row, index(i)));
        for (const unsigned pair : {x.x, x.y, x.z, x.w})
            largest = max(largest, max(pair & 0x7fff, pair >> 16 & 0x7fff));
        if (dtype == F::DTYPE)
            chunks[i] = {F::widen(x.x), F::widen(x.x, true), F::widen(x.y), F::widen(x.y, true)};
    }
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2)
        largest = max(largest, __shfl_xor_sync(FULL_WARP, largest, distance));
    const int shift = is_bfloat ? shift_into_half(largest) : 0;
    __syncwarp(); // a chunk's writers wait for its reader
#pragma unroll
    for (int i = 0; i < PANELS<D>; i++) {
        octet wide = widen_octet(chunks[i], true);
        for (float &x : wide.x)
            x *= power_of_two(shift);
        const uint4 x = is_bfloat ? narrow_octet(wide, false) : chunks[i];
        store_shared(tile + chunk_offset<16>(row, index(i) & ~1) + lane_id() % 2 * 8, uint2{x.x, x.z});
        store_shared(tile + chunk_offset<16>(row, index(i) | 1) + lane_id() % 2 * 8, uint2{x.y, x.w});
    }
    return power_of_two(-shift);
}

// add_scores() for 32 columns. A lane has columns 4 (l % 4) to 4 (l % 4) + 3 of each 16,
// and the queries must be laid out to match.
template <typename F, int N>
DEVICE void add_dequantised_scores(float (&s)[N][4], const uint32_t (&low)[4], const uint32_t (&high)[4],
                                   uint32_t tile, int step, int lane = lane_id()) {
    const tile_cursor<8 * N> keys(tile, lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int n = 0; n < N; n += 2) {
        uint32_t k[4];
        ldmatrix(k, keys.at(8 * n, 2 * step));
#pragma unroll
        for (int i = 0; i < 4; i++)
            mma<__half>(s[n + i / 2], i % 2 ? high : low, F::widen(k[i]), F::widen(k[i], true));
    }
}

// Of each 16 columns, o[n] gets the even ones and o[n + 1] the odd ones. weigh(p, step, column) packs the
// weights of 16 keys for the 32 columns from that one on; with SCALED they differ from one 32 to the next.
template <typename F, int FIRST_CHUNK, int KEYS, bool SCALED, int DN, typename Weigh>
DEVICE void add_dequantised_values(float (&o)[DN][4], uint32_t tile, Weigh weigh) {
    const int lane = SCALED ? fresh_lane() : lane_id();
    const tile_cursor<KEYS> values(tile, lane % 16, lane / 16);
#pragma unroll
    for (int step = 0; step < KEYS / 16; step++) {
        uint32_t p[4];
#pragma unroll
        for (int chunk = 0; chunk < DN / 2; chunk += 2) {
            if (SCALED || chunk == 0)
                weigh(p, step, 16 * chunk);
            uint32_t v[4];
            ldmatrix_trans(v, values.at(16 * step, FIRST_CHUNK + chunk));
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const uint32_t upper = __byte_perm(v[2 * i], 0, 0x3120),
                               lower = __byte_perm(v[2 * i + 1], 0, 0x3120);
                mma<__half>(o[2 * (chunk + i)], p, F::widen(upper), F::widen(lower));
                mma<__half>(o[2 * (chunk + i) + 1], p, F::widen(upper, true), F::widen(lower, true));
            }
        }
    }
}
