// A cache in FP8 for wgmma, whose operands must have one type. That is half: FP8 widens to it exactly and in
// one instruction, and queries in bfloat16 are scaled into its range row by row.
#pragma once

#include "cuda/common/mma.cuh"
#include "cuda/common/softmax.cuh"
#include "cuda/common/tile.cuh"

// ---- By a loader's lane, for one row of a tile ----

// The row lands as if it had half as many 16-bit elements, from this panel on.
template <int D>
constexpr int LANDING_PANEL = PANELS<D> / 2;

// 32 columns of it, on their way to their place. `first` is the address of the row's chunk 0.
template <int D>
struct fp8_columns {
    uint4 x[2];

    METHOD void load(uint32_t first, int panel_bytes, int group) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            x[i] =
                load_shared((first ^ (group % 4 * 2 + i) * 16) + (LANDING_PANEL<D> + group / 4) * panel_bytes);
    }

    // With SCALED they are multiplied by a factor that fits in half, and rounded once.
    template <bool SCALED>
    METHOD void store(uint32_t first, int panel_bytes, int group, float by) const {
        uint32_t high, low;
        split_pair<__half>(high, low, by, by);
        const auto widen = [&](uint32_t bytes) {
            const uint32_t pair = widen_fp8(bytes);
            return SCALED ? fma_halves(pair, high, multiply_pairs<__half>(pair, low)) : pair;
        };
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t a = i % 2 ? x[i / 2].z : x[i / 2].x, b = i % 2 ? x[i / 2].w : x[i / 2].y;
            store_shared((first ^ (group % 2 * 4 + i) * 16) + group / 2 * panel_bytes,
                         uint4{widen(a), widen(a >> 16), widen(b), widen(b >> 16)});
        }
    }
};

// Widens the row in place. With SCALED, each 32 columns take factor(their number).
template <int D, bool SCALED, typename Factor>
DEVICE void widen_row(uint32_t first, int panel_bytes, Factor factor) {
    // In this order no write reaches a chunk that is still to be read.
    const auto group_of = [](int step) { return D == 64 ? 1 - step : step; };
    float next = SCALED ? factor(group_of(0)) : 1;
#pragma unroll(SCALED ? 1 : D / 32)
    for (int step = 0; step < D / 32; step++) {
        fp8_columns<D> columns;
        columns.load(first, panel_bytes, group_of(step));
        const float by = next;
        next = SCALED ? factor(group_of(rapt_min(step + 1, D / 32 - 1))) : 1;
        columns.template store<SCALED>(first, panel_bytes, group_of(step), by);
    }
}

template <int D>
DEVICE void widen_row(uint32_t first, int panel_bytes) {
    widen_row<D, false>(first, panel_bytes, [](int) { return 1.f; });
}

// ---- By a warp, for the fragments of its 16 queries ----

// Makes them half. It is shown all of a row's fragments, then chooses, and then converts them.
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
