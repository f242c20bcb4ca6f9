// A tile of keys and values in a stage: copying it there, and its two products.
#pragma once

#include "cuda/decode/fp8.cuh"
#include "cuda/decode/layout.cuh"

// By a warp: starts the copies of its share of a tile, from `first_row`. Lane l gives the addresses of the l-th
// of those rows. Unless the share is WHOLE, rows without an address become zeros, and those in `skipped` are
// left alone.
template <typename F, bool WHOLE>
DEVICE void copy_rows(const rapt_cache &cache, uint32_t stage, int first_row, const char *my_k,
                      const char *my_v, unsigned skipped = 0) {
    constexpr int KEYS = F::KEYS, OWN_KEYS = KEYS / F::CREW;
    const int k_bytes = cache.dim * F::ELEMENT_BYTES, v_bytes = cache.dim_v * F::ELEMENT_BYTES;
    const int lane = lane_id();
#pragma unroll(WHOLE ? OWN_KEYS : 1)
    for (int i = 0; i < OWN_KEYS; i += 4) {
        const int r = i + lane / 8;
        const char *k = pointer_of_lane(my_k, r), *v = F::LATENT ? nullptr : pointer_of_lane(my_v, r);
        const uint32_t to = stage + first_row * PANEL_ROW_BYTES + chunk_offset<KEYS>(r, lane % 8);
#pragma unroll
        for (int first = 0; first < F::CHUNKS; first += 8) {
            const bool is_value = !F::LATENT && first + 8 > F::K_CHUNKS && first + lane % 8 >= F::K_CHUNKS;
            const int at = 16 * (first - (is_value ? F::K_CHUNKS : 0));
            const char *from = (is_value ? v : k) + 16 * (lane % 8) + at;
            if constexpr (WHOLE)
                copy_async(to + first / 8 * KEYS * PANEL_ROW_BYTES, from,
                           first + 8 <= F::CHUNKS || first + lane % 8 < F::CHUNKS);
            else
                copy_async_unless(skipped >> r & 1, to + first / 8 * KEYS * PANEL_ROW_BYTES, from,
                                  k && at + 16 * (lane % 8) < (is_value ? v_bytes : k_bytes));
        }
    }
}

// Adds a tile to a warp's output. finish(scores) comes between the first product and the softmax, and
// `q_scales` goes with FP8.
template <typename F, typename Finish>
DEVICE void take_tile(float (&o)[1][F::COLUMNS / 8][4], softmax_state &state, float factor, uint32_t q_tile,
                      const float *q_scales, uint32_t stage, int warp, Finish finish) {
    using T = typename F::operand;
    const tile_cursor<ROWS> queries(q_tile, lane_id() % 16, lane_id() / 16);
    float s[1][F::KEYS / 8][4];
    clear(s[0]);
    if constexpr (F::IS_FP8) {
        add_fp8_scores<F>(s[0], queries, stage);
        scale_rows(s[0], 0, q_scales[lane_row(0)]);
        scale_rows(s[0], 1, q_scales[lane_row(1)]);
    } else {
#pragma unroll
        for (int i = 0; i < F::DIM / 16; i++) {
            uint32_t q[1][4];
            load_matrices(q[0], queries.at(0, 2 * i));
            add_scores<T>(s, q, stage, i);
        }
    }
    finish(s[0]);
    softmax_step<true>(s[0], o[0], state, factor);
    constexpr int PANEL_BYTES = F::KEYS * PANEL_ROW_BYTES;
    const uint32_t columns =
        stage + warp % F::CREW * (F::COLUMNS * F::ELEMENT_BYTES / PANEL_ROW_BYTES * PANEL_BYTES);
    if constexpr (F::IS_FP8)
        add_fp8_values<F>(o[0], s[0], columns);
    else
        add_values<T>(o, s, columns + F::FIRST_V_CHUNK / 8 * PANEL_BYTES);
}
