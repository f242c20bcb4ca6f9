// Dequantising a tile in shared memory, in place, for products that read it from there. Codes of one byte widen
// to half exactly, and query_scaler.cuh brings the queries into its range.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/cache/formats.cuh"
#include "cuda/cache/query_scaler.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/tile.cuh"

// A loader's lane takes a row of a tile. It lands as if it had half as many 16-bit elements, from this panel
// on.
template <int D>
constexpr int LANDING_PANEL = PANELS<D> / 2;

// A vector is 16 columns of it. `first` is the address of the row's chunk 0.
template <int D>
DEVICE uint4 load_codes(uint32_t first, int panel_bytes, unsigned vector) {
    return load_shared((first ^ vector % 8 * 16) + (LANDING_PANEL<D> + vector / 8) * panel_bytes);
}

// With SCALED they are multiplied by a factor that fits in half, and rounded once.
template <typename F, bool SCALED>
DEVICE void store_widened(uint32_t first, int panel_bytes, unsigned vector, uint4 x, float by) {
    uint32_t high, low;
    split_pair<__half>(high, low, by, by);
    const auto widen = [&](uint32_t bytes, bool upper) {
        const uint32_t pair = F::widen(bytes, upper);
        return SCALED ? fma_halves(pair, high, multiply_pairs<__half>(pair, low)) : pair;
    };
#pragma unroll
    for (int i = 0; i < 2; i++) {
        const uint32_t a = i ? x.z : x.x, b = i ? x.w : x.y;
        store_shared((first ^ (vector % 4 * 2 + i) * 16) + vector / 4 * panel_bytes,
                     uint4{widen(a, false), widen(a, true), widen(b, false), widen(b, true)});
    }
}

// Widens VECTORS in place, each while the next AHEAD are being read. With two LANES for a row, the warp's upper
// half takes the odd vectors.
template <typename F, int D, int VECTORS, bool SCALED, int AHEAD, int LANES>
DEVICE void widen_vectors(uint32_t first, int panel_bytes, unsigned from, float by) {
    constexpr int COUNT = VECTORS / LANES;
    // In this order no write reaches a chunk that is still to be read.
    const auto vector_of = [=](int i) { return D == 64 ? 3 - i : from + LANES * i; };
    const unsigned odd = LANES > 1 ? thread_id() & 16 : 0;
    uint4 x[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT + AHEAD; i++) {
        if (i < COUNT)
            x[i] = load_codes<D>(first ^ odd, panel_bytes, vector_of(i));
        if (LANES > 1 && i >= AHEAD)
            __syncwarp(); // the stores wait for the other lane's loads
        if (i >= AHEAD)
            store_widened<F, SCALED>(first ^ 2 * odd, panel_bytes, vector_of(i - AHEAD), x[i - AHEAD], by);
    }
}

template <typename F, int D, int AHEAD = 1, int LANES = 1>
DEVICE void widen_row(uint32_t first, int panel_bytes) {
    widen_vectors<F, D, D / 16, false, AHEAD, LANES>(first, panel_bytes, 0, 1);
}

// Each SPAN columns take factor(the first of them).
template <typename F, int D, int SPAN, int LANES, typename Factor>
DEVICE void widen_row(uint32_t first, int panel_bytes, Factor factor) {
    float next = factor(0);
#pragma unroll 1
    for (unsigned span = 0; span < D / SPAN; span++) {
        const float by = next;
        next = factor(rapt_min((int)span + 1, D / SPAN - 1) * SPAN);
        widen_vectors<F, D, SPAN / 16, true, 1, LANES>(first, panel_bytes, span * (SPAN / 16), by);
    }
}

// For rows that gather_rows() has spread over their chunks: widens to T those that this very lane has gathered.
template <typename F, typename T, int ROWS, int D, int COUNT>
DEVICE void widen_gathered(uint32_t tile, int first) {
    const auto widen = [](uint32_t codes) {
        const float2 pair = unpack<__half>(F::widen(codes));
        return is_half<T> ? F::widen(codes) : pack<T>(pair.x, pair.y);
    };
#pragma unroll
    for (int i = 0; i < COUNT / 4 * PANELS<D> && F::IS_QUANTISED; i++) {
        const uint32_t at =
            tile + first * PANEL_ROW_BYTES +
            chunk_offset<ROWS>(i % (COUNT / 4) * 4 + lane_id() / 8, i / (COUNT / 4) * 8 + lane_id() % 8);
        const uint4 x = load_shared(at);
        store_shared(at, uint4{widen(x.x), widen(x.x >> 16), widen(x.y), widen(x.y >> 16)});
    }
}
