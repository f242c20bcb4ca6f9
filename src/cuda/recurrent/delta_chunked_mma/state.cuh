// A warp that holds 16 columns of the state. Transposed, they are the accumulators of one product and an
// operand of the others, and never leave the registers.
#pragma once

#include "cuda/recurrent/columns.cuh"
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
struct state_warp {
    using T = typename F::operand;
    static constexpr int D = F::DIM;
    const recurrent_params &a;
    const item &w;
    const int warp;
    float s[D / 8][4];
    float unit; // in half, `s` is the state times this power of two

    METHOD int first_column() const { return w.first_column + 16 * warp; }

    template <typename Visit>
    METHOD void for_each_element(int slot, Visit visit) {
        ::for_each_element<true>(a.p, slot, w.head, first_column(), s, visit);
    }

    METHOD float unscaled(float x) const { return is_half<T> ? __fdividef(x, unit) : x; }

    METHOD void store(int slot) {
        if (a.p.pool.state.dtype == RAPT_FLOAT32)
            for_each_element(slot, [&](char *to, float x) { *(float *)to = unscaled(x); });
        else
            for_each_element(slot, [&](char *to, float x) { *(T *)to = (T)unscaled(x); });
    }

    // ---- Segments: after one, the state is transition * state + offset. The first has only an offset. ----

    // The lane's first of D / 8 vectors, 32 apart, for 16 columns.
    METHOD uint4 *saved(int segment, bool is_transition, int column) const {
        const int64_t number = (int64_t)(w.first_saved + segment) * a.p.heads + w.head;
        return (uint4 *)(a.scratch->partials + number * RAPT_SEGMENT_BYTES(D, a.p.dim_v)) +
               (column + (is_transition ? 0 : D)) * (D / 4) + fresh_lane();
    }

    // A transition is kept as the right operand of a product, in two parts of bfloat16 whatever T is.
    METHOD void save() {
        uint4 *to = saved(w.index, w.is_transition, first_column());
        if (first_column() >= (w.is_transition ? D : a.p.dim_v))
            return;
#pragma unroll
        for (int n = 0; n < D / 8; n++) {
            const float x[4] = {unscaled(s[n][0]), unscaled(s[n][1]), unscaled(s[n][2]), unscaled(s[n][3])};
            uint4 bits = {__float_as_uint(x[0]), __float_as_uint(x[1]), __float_as_uint(x[2]),
                          __float_as_uint(x[3])};
            if (w.is_transition) {
                split_pair<__nv_bfloat16>(bits.x, bits.z, x[0], x[1]),
                    split_pair<__nv_bfloat16>(bits.y, bits.w, x[2], x[3]);
                bits = {movmatrix_trans(bits.x), movmatrix_trans(bits.y), movmatrix_trans(bits.z),
                        movmatrix_trans(bits.w)};
            }
            to[32 * n] = bits;
        }
    }

    METHOD void load_offset(int segment) {
        const float4 *from = (const float4 *)saved(segment, false, first_column());
#pragma unroll
        for (int n = 0; n < D / 8; n++) {
            const float4 x = from[32 * n];
            s[n][0] = x.x, s[n][1] = x.y, s[n][2] = x.z, s[n][3] = x.w;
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
        const int lane = fresh_lane(),
                  diagonal = w.is_transition ? first_column() + lane / 4 - lane % 4 * 2 : -D;
        unit = 1;
#pragma unroll
        for (int i = 0; i < D / 2; i++)
            s[i / 4][i % 4] = diagonal + i % 4 / 2 * 8 == i / 4 * 8 + i % 2;
        if (w.index == 0 && w.r.source >= 0 && a.p.pool.state.dtype == RAPT_FLOAT32)
            for_each_element(w.r.source, [](const char *from, float &x) { x = *(const float *)from; });
        else if (w.index == 0 && w.r.source >= 0)
            for_each_element(w.r.source, [](const char *from, float &x) { x = (float)*(const T *)from; });
        if (F::IS_LAYER && w.index == 0 && w.past.count)
            add_recorded_rows(s, a.p.recent.layout, is_half<T> ? RAPT_FLOAT16 : RAPT_BFLOAT16,
                              rapt_record_at(&a.p, w.r.source, w.head), w.past.rows, first_column());
        if (!F::IS_LARGE && w.index > 0 && w.has_output && first_column() < a.p.dim_v)
            join_earlier_segments(parked + warp * 4 * D + lane);
    }

    // ---- A chunk ----

    METHOD void pack_state(uint32_t (&x)[4], int step, float by) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float *pair = s[2 * step + i / 2] + i % 2 * 2;
            x[i] = is_half<T> ? pack<T>(pair[0] * by, pair[1] * by) : pack<T>(pair[0], pair[1]);
        }
    }

    METHOD void decay(const stage<F> &from, float by) {
#pragma unroll
        for (int n = 0; n < D / 8; n += 2) {
            float4 x = F::CHANNELS ? ((const float4 *)from.decay)[2 * n + lane_id() % 4]
                                   : float4{from.decay[0], from.decay[0], from.decay[0], from.decay[0]};
            if constexpr (is_half<T>)
                x = {x.x * by, x.y * by, x.z * by, x.w * by};
#pragma unroll
            for (int i = 0; i < 4; i++)
                s[n][i] *= i % 2 ? x.y : x.x, s[n + 1][i] *= i % 2 ? x.w : x.z;
        }
    }

    // `out` is the lane's address in the row of its first token. Each lane gets four columns, so that a row is
    // a sector.
    METHOD void write_output(const uint32_t (&o)[4], char *out, int count) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t low = movmatrix_trans(o[2 * half]), high = movmatrix_trans(o[2 * half + 1]);
            exchange(low, high, 1);
            store_global(out + 8 * half * a.p.out.token, {low, high}, lane_row(half) < count);
        }
    }

    // The token of a lane's i-th accumulator.
    METHOD static int token_of(int i) { return i / 4 * 8 + lane_column() + i % 2; }

    // Returns once it has read all of the stage.
    METHOD void advance(const stage<F> &from, uint32_t (&out)[4]) {
        const int lane = lane_id(), row = lane % 8 + lane / 16 * 8;
        const uint32_t squares = shared_address(from.squares) + row * SQUARE_ROW_BYTES + lane / 8 % 2 * 16;
        // Half needs the state and the rest each brought into its range.
        const float largest = is_half<T> ? largest_of(s) : 0,
                    fit = is_half<T> ? fitting_factor(largest, 14, 100) : 1;
        const float to_true = is_half<T> ? __fdividef(__fdividef(1, fit), unit) : 1;

        // The next chunk waits for what the keys know, and nothing waits for the output.
        uint32_t state[F::IS_LARGE ? 1 : D / 16][4], v[4], rest[4], added[4];
        float known[2][2][4] = {}, o[2][4] = {}, r[2][4], u[2][4] = {};
#pragma unroll
        for (int step = 0; step < D / 16; step++) {
            pack_state(state[F::IS_LARGE ? 0 : step], step, fit);
            add_for_tokens<T>(known[step % 2], state[F::IS_LARGE ? 0 : step], as_right(from.k, lane, step));
            if constexpr (F::IS_LARGE)
                add_for_tokens<T>(o, state[0], as_right(from.q, lane, step));
        }
        ldmatrix_trans(v, shared_address(from.v) + chunk_offset<CHUNK>(row, 2 * warp + lane / 8 % 2));
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float2 by = from.beta_and_erase[token_of(i)], pair = unpack<T>(v[i / 2]);
            r[i / 4][i % 4] = fmaf(-by.y * to_true, known[0][i / 4][i % 4] + known[1][i / 4][i % 4],
                                   by.x * (i % 2 ? pair.y : pair.x));
        }
        const float last_unit = unit;
        if constexpr (is_half<T>) {
            unit = fitting_factor(fmaxf(largest_of(r), unscaled(largest) * 0x1p-50f), 7, 60);
            scale_rows(r, 0, unit), scale_rows(r, 1, unit);
        }
        pack_weights<T>(rest, r, 0);
        add_for_tokens<T>(u, rest, squares + 2 * SQUARE_BYTES), add_for_tokens<T>(u, rest, squares);
#pragma unroll
        for (int step = 0; step < D / 16 && !F::IS_LARGE; step++)
            add_for_tokens<T>(o, state[step], as_right(from.q, lane, step));
        decay(from, is_half<T> ? __fdividef(unit, last_unit) : 1);
        pack_weights<T>(added, u, 0);
#pragma unroll
        for (int step = 0; step < D / 16; step++) {
            uint32_t k[4];
            ldmatrix_trans(k, as_left(F::CHANNELS ? from.k_to_end : from.k, lane, step));
            mma<T>(s[2 * step], added, k[0], k[1]), mma<T>(s[2 * step + 1], added, k[2], k[3]);
        }

#pragma unroll
        for (int i = 0; i < 8 && (is_half<T> || !F::CHANNELS); i++)
            o[i / 4][i % 4] *= from.before_and_after[token_of(i)].x * (is_half<T> ? to_true * unit : 1);
        add_for_tokens<T>(o, rest, squares + SQUARE_BYTES);
#pragma unroll
        for (int i = 0; i < 8; i++)
            o[i / 4][i % 4] *= unscaled(from.before_and_after[token_of(i)].y);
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
    }

    // `laps` has a bit for each stage.
    METHOD void run(control &shared, const stage<F> *stages, int stage_count, unsigned &laps) {
        const int lane = fresh_lane(), column = first_column() + lane % 2 * 8 + lane / 2 % 2 * 4;
        char *out = rapt_at(&a.p.out, w.r.index, lane / 4, w.head) + 2 * column;
        const bool has_output = w.has_output && column < a.p.dim_v, is_last = w.index == w.segments - 1;
        int index = 0, left = w.length;
#pragma unroll 1
        for (bool has_ended = false; !has_ended;) {
            has_ended = !left;
            int slot = has_ended && is_last ? w.r.destination : -1;
#pragma unroll 1
            while (left && slot < 0) {
                mbarrier_wait(&shared.full[index], laps >> index & 1);
                const chunk_info info = stages[index].info;
                uint32_t o[4];
                advance(stages[index], o);
                mbarrier_arrive(&shared.empty[index]);
                write_output(o, out + (unsigned)info.start * a.p.out.token, has_output ? info.count : 0);
                left -= info.count, slot = info.checkpoint, laps ^= 1 << index;
                index = info.continues ? index : index + 1 == stage_count ? 0 : index + 1;
            }
            if (slot >= 0)
                store(slot);
        }
        if (!F::IS_LARGE && !is_last)
            save();
    }
};
