// A warp's two products on a split's tiles, and the softmax between them.
#pragma once

#include "cuda/attention/decode_mma/loader.cuh"

template <typename F>
struct split_products : split_loader<F> {
    using base = split_loader<F>;
    using base::d, base::e, base::j, base::memory, base::warp, base::KEYS, base::TILE, base::key_at,
        base::q_tiles, base::tile_rows, base::scales_of, base::k_has_codes;

    // A group of warps has all the work tile's rows and columns. The warp groups take a step's tiles in turn.
    struct role {
        int warp_group_log2, warp_groups, warp_group, row_tile, half;
    };

    METHOD role role_of_warp() const {
        const int row_tiles_log2 = (j.rows > 16) + (j.rows > 32),
                  warp_group_log2 = row_tiles_log2 + F::HALVES / 2;
        return {warp_group_log2, (int)blockDim.x / 32 >> warp_group_log2, warp >> warp_group_log2,
                warp / F::HALVES & ((1 << row_tiles_log2) - 1), warp % F::HALVES};
    }

    using queries = uint32_t[F::Q_IN_REGISTERS ? F::DIM / 16 : 1][1][4];
    using outputs = float[1][F::COLUMNS / 8][4];

    METHOD tile_cursor<16> q_cursor(role me) const {
        return {shared_address(q_tiles()) + me.row_tile * F::Q_BYTES, lane_id() % 16, lane_id() / 16};
    }

    METHOD void query_step(uint32_t (&q)[1][4], const queries &held, role me, int step,
                           int first_column = 0) const {
        if constexpr (F::Q_IN_REGISTERS)
            memcpy(q, held[step], sizeof q);
        else
            ldmatrix(q[0], q_cursor(me).at(0, 2 * step) + first_column * 2 * 16);
    }

    // s += q.k, or with IS_V qv.v, on a tile of codes.
    template <bool IS_V>
    METHOD void add_quantised_part(float (&s)[KEYS / 8][4], const queries &held, role me, uint32_t tile) const {
        constexpr int N = KEYS / 8, COLUMNS = IS_V ? F::DIM_V : F::LATENT ? PANEL_COLUMNS : F::DIM;
        constexpr int SPAN = F::IS_SCALED && COLUMNS > 128 ? 64 : COLUMNS; // any more would spill
        const int lane = F::IS_CROWDED ? fresh_lane() : lane_id();
#pragma unroll 1
        for (int first = 0; first < COLUMNS; first += SPAN) {
            const unsigned groups = F::IS_SCALED ? scales_of(tile, IS_V).groups_from(first) : 0;
#pragma unroll
            for (int column = 0; column < SPAN; column += 32) {
                uint32_t low[1][4], high[1][4];
                query_step(low, held, me, 4 * IS_V + column / 16, first);
                query_step(high, held, me, 4 * IS_V + column / 16 + 1, first);
                float part[N][4] = {};
                add_dequantised_scores<F>(F::IS_SCALED ? part : s, low[0], high[0], tile,
                                          4 * IS_V + (int)((unsigned)(first + column) / 32), lane);
#pragma unroll
                for (int n = 0; n < N && F::IS_SCALED; n++) {
                    const float2 by = scales_of(tile, IS_V).at(groups >> column / 8 & 15, n);
#pragma unroll
                    for (int i = 0; i < 4; i++)
                        s[n][i] = fmaf(part[n][i], i % 2 ? by.y : by.x, s[n][i]);
                }
            }
        }
    }

    METHOD void quantised_scores(float (&s)[1][KEYS / 8][4], const queries &held, role me,
                                 uint32_t tile) const {
        const tile_row *own = tile_rows() + 16 * me.row_tile;
        float rest[KEYS / 8][4] = {};
        if constexpr (F::LATENT)
            add_quantised_part<true>(rest, held, me, tile);
        if (k_has_codes())
            add_quantised_part<false>(s[0], held, me, tile);
#pragma unroll
        for (int step = 0; step < 4 && !k_has_codes(); step++) {
            uint32_t q[1][4];
            query_step(q, held, me, step);
            d.a.p.q.dtype == RAPT_BFLOAT16 ? add_scores<__nv_bfloat16>(s, q, tile, step)
                                           : add_scores<__half>(s, q, tile, step);
        }
        scale_rows(s[0], 0, own[lane_row(0)].q_scale), scale_rows(s[0], 1, own[lane_row(1)].q_scale);
        if constexpr (F::LATENT) {
#pragma unroll
            for (int i = 0; i < KEYS / 2; i++)
                s[0][i / 4][i % 4] =
                    fmaf(rest[i / 4][i % 4], own[lane_row(i % 4 / 2)].qv_scale, s[0][i / 4][i % 4]);
        }
    }

    // With scales, the weights carry them.
    METHOD void quantised_values(outputs &o, float (&s)[KEYS / 8][4], output_units &units, role me,
                                 uint32_t tile) const {
        const tile_scales<KEYS> scales = scales_of(tile, true);
        if constexpr (F::IS_SCALED)
            units.fit(s, o[0], scales.largest(lane_id()), [&] {
                const int width = d.a.p.cache.v.scales.width, key = fresh_lane();
                return largest_used_scale<F>(
                    d.a.value_columns, width ? width : F::DIM_V,
                    [&](int group) { return scales.of_key(key, group); },
                    [&](int chunk) {
                        return load_shared(tile + chunk_offset<KEYS>(key, F::K_CHUNKS + chunk));
                    });
            });
        const unsigned groups = F::IS_SCALED ? scales.groups_from(me.half * F::COLUMNS) : 0;
        add_dequantised_values<F, F::K_CHUNKS, KEYS, F::IS_SCALED>(
            o[0], tile + me.half * F::COLUMNS * KEYS, [&](uint32_t (&p)[4], int step, int column) {
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const float2 by =
                        F::IS_SCALED ? scales.at(groups >> column / 8 & 15, 2 * step + i / 2) : float2{1, 1};
                    const float *pair = s[2 * step + i / 2] + i % 2 * 2;
                    p[i] = (F::IS_SCALED ? pack_scaled_weights : pack<__half>)(pair[0] * by.x, pair[1] * by.y);
                }
            });
    }

    // The tiles from `tile` on, which are at `offset` in the split.
    template <int TILES>
    METHOD void compute(outputs &o, online_softmax &state, output_units &units, const queries &held, role me,
                        uint32_t tile, int offset) const {
        // With one small tile, two sums halve the chain of dependent products.
        constexpr int N = KEYS / 8, SUMS = TILES * KEYS == 16 ? 2 : 1;
        const tile_row *own = tile_rows() + 16 * me.row_tile;
        float sums[SUMS][TILES][1][N][4] = {};
        auto &s = sums[0];
        if constexpr (F::IS_QUANTISED)
            quantised_scores(s[0], held, me, tile);
#pragma unroll
        for (int i = 0; i < F::DIM / 16 && !F::IS_QUANTISED; i++) {
            const int step =
                F::LATENT ? (i + PANEL_COLUMNS / 16) % (F::DIM / 16) : i; // in a latent row's order
            uint32_t q[1][4];
            query_step(q, held, me, step);
#pragma unroll
            for (int t = 0; t < TILES; t++)
                add_scores<typename F::operand>(sums[i % SUMS][t], q, tile + t * TILE, step);
        }
#pragma unroll
        for (int i = 0; SUMS == 2 && i < 8; i++)
            s[0][0][i / 4][i % 4] += sums[SUMS - 1][0][0][i / 4][i % 4];
        const auto row_of = [&](int half) { return own[lane_row(half)].scores; };
        const int keys[2] = {key_at(offset), key_at(offset + (TILES - 1) * KEYS)};
        if (d.a.score_mod || __any_sync(FULL_WARP, keys[0] < j.common.begin || keys[1] + KEYS > j.common.end)) {
#pragma unroll
            for (int t = 0; t < TILES; t++)
                mask_scores(s[t][0], d.a, d.a.score_mod, j.common, e.keys.end, keys[t], row_of);
        }
#pragma unroll
        for (int t = 0; t < TILES && rapt_places_trees(&d.a.p); t++)
            place_tree_keys(s[t][0], d.a, e.s, keys[t], row_of);
        if constexpr (F::IS_SCALED)
            state.step<true>(s[0][0], {d.a.factor, 0}, [&](int half, float by) { units.shrink(half, by); });
        else
            state.step<true>((float (&)[TILES * N][4]) s, {d.a.factor, 0}, o[0]);
        if constexpr (F::IS_QUANTISED)
            quantised_values(o, s[0][0], units, me, tile);
#pragma unroll
        for (int t = 0; t < TILES && !F::IS_QUANTISED; t++)
            add_values<typename F::operand>(
                o, s[t], tile + t * TILE + (16 * F::K_CHUNKS + 2 * me.half * F::COLUMNS) * KEYS);
    }
};
