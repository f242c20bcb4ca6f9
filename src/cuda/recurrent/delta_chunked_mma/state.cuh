// A warp that takes its columns of the state through the chunks.
#pragma once

#include "cuda/recurrent/delta_chunked_mma/layout.cuh"

template <int N>
DEVICE float largest_of(const float (&x)[N][4]) {
    float largest[4] = {};
#pragma unroll
    for (int i = 0; i < 4 * N; i++)
        largest[i % 4] = fmaxf(largest[i % 4], fabsf(x[i / 4][i % 4]));
    return largest_of_lanes(fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3])));
}

template <typename F>
struct state_warp : item_columns<F> {
    using base = item_columns<F>;
    using base::a, base::w, base::warp, base::s, base::unit, base::unscaled, base::D, base::saved,
        base::load_offset, typename base::T;

    // As the right operand of a product, in two parts of bfloat16 whatever T is.
    METHOD void save_transition() {
        uint4 *to = saved(w.index, true, this->first_column());
#pragma unroll
        for (int n = 0; n < D / 8; n++) {
            uint4 bits;
            split_pair<__nv_bfloat16>(bits.x, bits.z, unscaled(s[n][0]), unscaled(s[n][1]));
            split_pair<__nv_bfloat16>(bits.y, bits.w, unscaled(s[n][2]), unscaled(s[n][3]));
            to[32 * n] = {movmatrix_trans(bits.x), movmatrix_trans(bits.y), movmatrix_trans(bits.z),
                          movmatrix_trans(bits.w)};
        }
    }

    // The state waits in shared memory, as the left operand, so that the product can be a loop.
    METHOD void join_earlier_segments(uint4 *parked) {
        load_offset(0);
#pragma unroll 1
        for (int segment = 1; segment < w.index; segment++) {
#pragma unroll
            for (int n = 0; n < D / 8; n++) {
                uint4 x;
                split_pair<__nv_bfloat16>(x.x, x.z, s[n][0], s[n][1]),
                    split_pair<__nv_bfloat16>(x.y, x.w, s[n][2], s[n][3]);
                parked[32 * n] = x;
            }
            load_offset(segment);
#pragma unroll 1
            for (int step = 0; step < D / 16; step++) {
                const uint4 first = parked[64 * step], second = parked[64 * step + 32],
                            *right = saved(segment, true, 16 * step);
                const uint32_t high[4] = {first.x, first.y, second.x, second.y},
                               low[4] = {first.z, first.w, second.z, second.w};
#pragma unroll
                for (int n = 0; n < D / 8; n++) {
                    const uint4 x = right[32 * n];
                    mma<__nv_bfloat16>(s[n], high, x.z, x.w), mma<__nv_bfloat16>(s[n], low, x.x, x.y),
                        mma<__nv_bfloat16>(s[n], high, x.x, x.y);
                }
            }
        }
    }

    METHOD void begin(uint4 *parked) {
        base::begin();
        if (!F::IS_LARGE && w.index > 0 && w.has_output && this->first_column() < a.p.dim_v)
            join_earlier_segments(parked + warp * 4 * D + fresh_lane());
    }

    METHOD void pack_state(uint32_t (&x)[4], int step, float by) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float *pair = s[2 * step + i / 2] + i % 2 * 2;
            x[i] = is_half<T> ? pack<T>(pair[0] * by, pair[1] * by) : pack<T>(pair[0], pair[1]);
        }
    }

    METHOD void decay(const stage<F> &from, int lane, float by) {
#pragma unroll
        for (int n = 0; n < D / 8; n += 2) {
            float4 x = F::CHANNELS ? ((const float4 *)from.decay)[2 * n + lane % 4]
                                   : float4{from.decay[0], from.decay[0], from.decay[0], from.decay[0]};
            if constexpr (is_half<T>)
                x = {x.x * by, x.y * by, x.z * by, x.w * by};
#pragma unroll
            for (int i = 0; i < 4; i++)
                s[n][i] *= i % 2 ? x.y : x.x, s[n + 1][i] *= i % 2 ? x.w : x.z;
        }
    }

    // The token of a lane's i-th accumulator.
    METHOD static int token_of(int lane, int i) { return i / 4 * 8 + lane % 4 * 2 + i % 2; }

    // A weight of 0 does not hide a NaN. So from the first token that is not finite, `r` becomes zeros for the
    // earlier tokens' sake, and the output NaN.
    METHOD static void confine_nan(int lane, uint32_t (&rest)[4], float (&r)[2][4], float (&o)[2][4]) {
        int first = CHUNK;
#pragma unroll
        for (int i = 7; i >= 0; i--)
            first = fabsf(r[i / 4][i % 4]) < 0x1p127f ? first : rapt_min(first, token_of(lane, i));
        if (__all_sync(FULL_WARP, first == CHUNK))
            return;
        first = __reduce_min_sync(FULL_WARP, first);
#pragma unroll
        for (int i = 0; i < 8; i++)
            if (token_of(lane, i) >= first)
                r[i / 4][i % 4] = 0, o[i / 4][i % 4] = NAN;
        pack_weights<T>(rest, r, 0);
    }

    // By a warpgroup: starts the products of STEPS of the state with the keys, and then with the queries.
    template <int FIRST, int STEPS>
    METHOD void start_reading(const stage<F> &from, uint32_t (&state)[STEPS][4], float (&known)[2][4],
                              float (&o)[2][4]) const {
#pragma unroll
        for (int i = 0; i < STEPS; i++)
            pack_state(state[i], FIRST + i, 1);
        pin(state), pin(known), pin(o), wgmma_fence();
#pragma unroll
        for (int is_query = 0; is_query < 2; is_query++) {
            const smem_descriptor rows(shared_address(is_query ? from.q : from.k));
#pragma unroll
            for (int i = 0, step = FIRST; i < STEPS; i++, step++)
                wgmma<T, CHUNK, true, false>(is_query ? o : known, state[i],
                                             rows.at(step / 4 * PANEL_BYTES + step % 4 * 32));
        }
        wgmma_commit();
    }

    // Returns once it has read all of the stage. Unless it `folds`, the state stays as it was. On WGMMA it
    // always does.
    template <bool WGMMA = false>
    METHOD void advance(const stage<F> &from, uint32_t (&out)[4], bool folds = true) {
        constexpr bool IS_CROWDED = F::IS_LARGE || F::IS_ORDERED; // it has no registers to keep the operand
        const int lane = F::lane(), row = lane % 8 + lane / 16 * 8;
        const uint32_t squares = shared_address(from.squares) + row * SQUARE_ROW_BYTES + lane / 8 % 2 * 16;
        // Half needs the state and the rest each brought into its range.
        const float largest = is_half<T> ? largest_of(s) : 0,
                    fit = is_half<T> ? fitting_factor(largest, 14, 100) : 1;
        const float to_true = is_half<T> ? __fdividef(__fdividef(1, fit), unit) : 1;

        // The next chunk waits for what the keys know, and nothing waits for the output.
        constexpr int HELD = !IS_CROWDED ? D / 16 : WGMMA ? D / 32 : 1;
        uint32_t state[HELD][4], v[4], rest[4], added[4];
        float known[2][2][4] = {}, o[2][4] = {}, r[2][4], u[2][4] = {};
        if constexpr (WGMMA) {
            static_assert(sizeof from % 1024 == 0);
            start_reading<0>(from, state, known[0], o);
            if constexpr (IS_CROWDED)
                wgmma_wait<0>(), pin(state), start_reading<HELD>(from, state, known[0], o);
            wgmma_wait<0>(), pin(state), pin(known[0]), pin(o);
        }
#pragma unroll
        for (int step = 0; step < D / 16 && !WGMMA; step++) {
            pack_state(state[IS_CROWDED ? 0 : step], step, fit);
            add_for_tokens<T>(known[F::IS_ORDERED ? 0 : step % 2], state[IS_CROWDED ? 0 : step],
                              as_right(from.k, lane, step));
            if constexpr (IS_CROWDED)
                add_for_tokens<T>(o, state[0], as_right(from.q, lane, step));
        }
        ldmatrix_trans(v, shared_address(from.v) + chunk_offset<CHUNK>(row, 2 * warp + lane / 8 % 2));
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float2 by = from.beta_and_erase[token_of(lane, i)], pair = unpack<T>(v[i / 2]);
            r[i / 4][i % 4] = fmaf(-by.y * to_true,
                                   F::IS_ORDERED || WGMMA ? known[0][i / 4][i % 4]
                                                          : known[0][i / 4][i % 4] + known[1][i / 4][i % 4],
                                   by.x * (i % 2 ? pair.y : pair.x));
        }
        const float last_unit = unit;
        if constexpr (is_half<T>) {
            unit = fitting_factor(fmaxf(largest_of(r), unscaled(largest) * 0x1p-50f), 7, 60);
            scale_rows(r, 0, unit), scale_rows(r, 1, unit);
        }
        pack_weights<T>(rest, r, 0);
        if (folds)
            add_for_tokens<T>(u, rest, squares + 2 * SQUARE_BYTES), add_for_tokens<T>(u, rest, squares);
#pragma unroll
        for (int step = 0; step < D / 16 && !IS_CROWDED && !WGMMA; step++)
            add_for_tokens<T>(o, state[step], as_right(from.q, lane, step));
        if constexpr (WGMMA) {
            decay(from, lane, 1);
            pack_weights<T>(added, u, 0);
            pin(s), pin((uint32_t (&)[1][4])added), wgmma_fence();
            wgmma<T, D, true, true>(s, added,
                                    smem_descriptor(shared_address(F::CHANNELS ? from.k_to_end : from.k),
                                                    8 * PANEL_ROW_BYTES, PANEL_BYTES)
                                        .at(0));
            wgmma_commit();
        } else if (folds) {
            decay(from, lane, is_half<T> ? __fdividef(unit, last_unit) : 1);
            pack_weights<T>(added, u, 0);
#pragma unroll
            for (int step = 0; step < D / 16; step++) {
                uint32_t k[4];
                ldmatrix_trans(k, as_left(F::CHANNELS ? from.k_to_end : from.k, lane, step));
                mma<T>(s[2 * step], added, k[0], k[1]), mma<T>(s[2 * step + 1], added, k[2], k[3]);
            }
        }
        if constexpr (F::IS_ORDERED)
            confine_nan(lane, rest, r, o);

#pragma unroll
        for (int i = 0; i < 8 && (is_half<T> || !F::CHANNELS); i++)
            o[i / 4][i % 4] *= from.before_and_after[token_of(lane, i)].x * (is_half<T> ? to_true * unit : 1);
        add_for_tokens<T>(o, rest, squares + SQUARE_BYTES);
#pragma unroll
        for (int i = 0; i < 8; i++)
            o[i / 4][i % 4] *= unscaled(from.before_and_after[token_of(lane, i)].y);
        if (F::IS_LAYER && !F::CHANNELS && a.p.steps.skips.data) {
            ldmatrix_trans(v, shared_address(from.v) + chunk_offset<CHUNK>(row, 2 * warp + lane / 8 % 2));
#pragma unroll
            for (int i = 0; i < 8; i++)
                o[i / 4][i % 4] =
                    fmaf(w.inputs.skip, i % 2 ? unpack<T>(v[i / 2]).y : unpack<T>(v[i / 2]).x, o[i / 4][i % 4]);
        }
        if (is_half<T> && (!F::IS_LAYER || output_type(a, RAPT_FLOAT16) == RAPT_FLOAT16))
            pack_weights<__half>(out, o, 0);
        else
            pack_weights<__nv_bfloat16>(out, o, 0);
        if constexpr (WGMMA)
            wgmma_wait<0>(), pin(s), pin((uint32_t (&)[1][4])added);
    }

    // The lane's address in the output's row of token 0, for write_output(); or null.
    METHOD char *find_output() const {
        const int lane = fresh_lane(), column = this->first_column() + lane % 2 * 8 + lane / 2 % 2 * 4;
        return w.has_output && column < a.p.dim_v ? rapt_at(&a.p.out, w.r.index, lane / 4, w.head) + 2 * column
                                                  : nullptr;
    }

    // Up to 16 tokens, from an operand. Each lane gets four columns, so that a row is a sector.
    METHOD void write_output(const uint32_t (&o)[4], char *out, int count) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t low = movmatrix_trans(o[2 * half]), high = movmatrix_trans(o[2 * half + 1]);
            exchange(low, high, 1);
            store_global(out + 8 * half * a.p.out.token, uint2{low, high}, lane_row(half) < count);
        }
    }

    // From stage `index` on, through the tokens that are `left` or to a checkpoint, whose slot it gives. `laps`
    // has a bit for each stage.
    METHOD int run_to_checkpoint(control &shared, const stage<F> *stages, int stage_count, char *out,
                                 int &index, unsigned &laps, int &left) {
        int checkpoint = -1;
#pragma unroll 1
        while (left && checkpoint < 0) {
            mbarrier_wait(&shared.full[index], laps >> index & 1);
            const chunk_info info = stages[index].info;
            uint32_t o[4];
            advance<HAS_WGMMA && F::SUITS_WGMMA>(stages[index], o);
            mbarrier_arrive(&shared.empty[index]);
            write_output(o, out + (unsigned)info.start * a.p.out.token, out ? info.count : 0);
            left -= info.count, checkpoint = info.checkpoint, laps ^= 1 << index;
            index = info.continues ? index : index + 1 == stage_count ? 0 : index + 1;
        }
        return checkpoint;
    }

    METHOD void run(control &shared, const stage<F> *stages, int stage_count, unsigned &laps) {
        char *out = find_output();
        int index = 0;
        this->run_chunks(
            [&](int &left) { return run_to_checkpoint(shared, stages, stage_count, out, index, laps, left); },
            [&] { save_transition(); });
    }
};
