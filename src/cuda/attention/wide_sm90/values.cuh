// The two warpgroups that multiply the weights by half of the values' columns each, and write the rows.
#pragma once

#include "cuda/attention/output.cuh"
#include "cuda/attention/wide_sm90/layout.cuh"
#include "cuda/ptx/wgmma.cuh"

// Gives the power of two that brings a row of a split's result into half's range, and stores what undoes it.
template <int N>
DEVICE float scale_partial(char *out, int group, const float (&o)[N][4], int half, float factor) {
    const int shift = shift_into_half(__float_as_uint(row_magnitude(o, half)) >> 16);
    if (out && lane_column() == 0)
        ((narrow_head *)out)[-1].scales[group] = factor * power_of_two(-shift);
    return power_of_two(shift);
}

// Where two rows that named_row() may have named lie in a view; another row is `kept` as it is, or is null.
DEVICE void find_rows(const rapt_attention &p, const rapt_view &view, bool kept, char *(&rows)[2]) {
#pragma unroll 1
    for (int half = 0; half < 2; half++) {
        const bool is_named = (uintptr_t)rows[0] & 1;
        char *named = address_of_named_row(p, view, is_named ? rows[0] : nullptr), *row = is_named ? named
                                                                                          : kept   ? rows[0]
                                                                                                   : nullptr;
        rows[0] = rows[1], rows[1] = row;
    }
}

// Multiplies the lane's named rows by their factors and adds their priors, and then applies their gates.
// `names` has the first row's, and 8 further on the second's. The registers take turns at the front, since
// unrolled this would crowd every call's instruction cache.
template <int N>
DEVICE void finish_named_rows(const rapt_attention &p, int first_column, float (&o)[N][4],
                              char *const volatile *names, const float2 &factors) {
    constexpr int TURN = 2;
#pragma unroll 1
    for (int gates = !has_prior(p); gates <= (p.gate.dtype != RAPT_ABSENT); gates++) {
        const rapt_view &view = gates ? p.gate : p.prior_out;
        char *rows[2] = {names[0], names[8]};
        find_rows(p, view, false, rows);
#pragma unroll 1
        for (int column = first_column; column < first_column + 8 * N; column += 8 * TURN) {
            float front[TURN][4];
#pragma unroll
            for (int i = 0; i < 2 * TURN; i++) {
                const int half = i % 2, at = column + i / 2 * 8 + fresh_lane() % 4 * 2;
                const float by = gates && has_prior(p) ? 1 : ((const volatile float *)&factors)[half],
                            share = gates ? 0 : share_of_prior(names[8 * half]);
                const float2 x = load_pair(rows[half], view.dtype, at,
                                           rows[half] && at < p.cache.dim_v && (gates || share != 0));
                const float low = with_prior(o[i / 2][2 * half], by, gates ? 0 : x.x, share),
                            high = with_prior(o[i / 2][2 * half + 1], by, gates ? 0 : x.y, share);
                front[i / 2][2 * half] = gates ? rapt_gated(low, x.x) : low;
                front[i / 2][2 * half + 1] = gates ? rapt_gated(high, x.y) : high;
            }
#pragma unroll
            for (int i = 0; i < 4 * N; i++)
                o[i / 4][i % 4] = i / 4 + TURN < N ? o[(i / 4 + TURN) % N][i % 4] : front[i / 4 % TURN][i % 4];
        }
    }
}

// As store_row(), with a usual prior. Each lane reads the bytes that it then writes.
template <int N>
DEVICE void store_with_prior(const rapt_attention &p, const char *name, int first_column,
                             const float (&o)[N][4], int half, float by) {
    constexpr int AHEAD = 2;
    const int lane = fresh_lane() % 4, chunks = name ? (p.cache.dim_v - first_column) / 8 - lane : 0;
    const float share = share_of_prior(name);
    const uint64_t at =
        (uint64_t)((unsigned)(uintptr_t)name / 2) * (p.cache.dim_v / 8) + (first_column / 8 + lane);
    const uint4 *from = (const uint4 *)p.prior_out.data + at;
    uint4 *to = (uint4 *)p.out.data + at, priors[N / 4];
#pragma unroll
    for (int n = -4 * AHEAD; n < N; n += 4) {
        if (n + 4 * AHEAD < N)
            priors[n / 4 + AHEAD] = load_vector(from + n + 4 * AHEAD, n + 4 * AHEAD < chunks && share != 0);
        if (n < 0)
            continue;
        uint32_t x[4] = {priors[n / 4].x, priors[n / 4].y, priors[n / 4].z, priors[n / 4].w};
        transpose_quad(x, lane);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 prior = unpack<__nv_bfloat16>(x[i]);
            x[i] = pack<__nv_bfloat16>(with_prior(o[n + i][2 * half], by, prior.x, share),
                                       with_prior(o[n + i][2 * half + 1], by, prior.y, share));
        }
        transpose_quad(x, lane);
        store_global(to + n, make_uint4(x[0], x[1], x[2], x[3]), n < chunks);
    }
}

template <typename F>
DEVICE void multiply_values(const wide_params &w, shared_memory<F> &shared, int group) {
    constexpr int WIDTH = F::COLUMNS / 2, STEP = 128;
    const int own = thread_id() % WARPGROUP;
    float o[WIDTH / 8][4];
    clear(o);
#pragma unroll 1
    for (pipeline_state<WEIGHT_STAGES> at;; warp_releases(w, at, shared.weight_pipeline)) {
        mbarrier_wait(F::STAGGERS && group ? &shared.late_weights[at.index]
                                           : &shared.weight_pipeline.full[at.index],
                      at.lap);
        const handover &handed = shared.handovers[at.index];
        const int slots = recomputed_uniform(handed.slots);
        const float2 factors = handed.factors[own / 4];
        if (slots == handover::ENDS_ALL)
            return;
        if (slots < 0) {
            const bool is_split = slots == handover::ENDS_SPLIT;
            const auto row_of_lane = [] { return thread_id() % WARPGROUP / 32 * 16 + fresh_lane() / 4; };
            if (F::SPARSE && !is_split && w.has_usual_prior) {
#pragma unroll
                for (int half = 0; half < 2; half++)
                    store_with_prior(
                        w.a.p, shared.out[row_of_lane() + 8 * half], group * WIDTH, o, half,
                        ((const volatile float *)&handed.factors[thread_id() % WARPGROUP / 4])[half]);
                clear(o);
                continue;
            }
            char *out[2] = {shared.out[row_of_lane()], shared.out[row_of_lane() + 8]};
            const bool is_named = (w.a.p.gate.dtype || has_prior(w.a.p)) &&
                                  __any_sync(FULL_WARP, ((uintptr_t)out[0] | (uintptr_t)out[1]) & 1);
            if (is_named) {
                finish_named_rows(w.a.p, group * WIDTH, o, &shared.out[row_of_lane()], handed.factors[own / 4]);
                out[0] = shared.out[row_of_lane()], out[1] = shared.out[row_of_lane() + 8];
                find_rows(w.a.p, w.a.p.out, true, out);
            }
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const float factor = ((const volatile float *)&handed.factors[own / 4])[half];
                store_row<__half, F::IS_QUANTISED || !is_half<typename F::operand>>(
                    is_split ? RAPT_FLOAT16 : w.a.p.out.dtype, out[half] + group * 2 * WIDTH,
                    out[half] ? w.a.p.cache.dim_v - group * WIDTH : 0, o, half,
                    is_split   ? scale_partial(out[half], group, o, half, factor)
                    : is_named ? 1
                               : factor,
                    factor == 0 && share_of_prior(shared.out[row_of_lane() + 8 * half]) == 0);
            }
            clear(o);
            continue;
        }
        if (__any_sync(FULL_WARP, factors.x != 1 || factors.y != 1))
            scale_rows(o, 0, factors.x), scale_rows(o, 1, factors.y);
        const int slot = F::PARTS > 1 && group ? next_in_ring<F::SLOTS>(slots & 255) : slots & 255;
        const smem_descriptor weights(shared_address(shared.ropes[slots >> 8])),
            values(shared_address(shared.slots[slot]) + (F::PARTS > 1 ? 0 : group * TILE_BYTES<8, WIDTH>),
                   F::GROUP_BYTES, PANEL_BYTES);
        pin(o);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++)
#pragma unroll
            for (int column = 0; column < WIDTH; column += STEP)
                wgmma<typename F::operand, STEP, true, true>(
                    o + column / 8, weights.at(32 * k),
                    values.at(2 * k * F::GROUP_BYTES + column / PANEL_COLUMNS * PANEL_BYTES));
        wgmma_commit();
        wgmma_wait<0>();
        pin(o);
        release_slot<F::PARTS>(w, &shared.slot_pipeline.empty[slot], own % 32);
    }
}
