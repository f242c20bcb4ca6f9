// A consumer warpgroup: one subtile of an item's rows, through the item's tiles.
//
// A step starts two products, this tile's scores and the last tile's weights times V, and runs softmax under
// the second. The warpgroups start theirs in turn, so each one's softmax also lies under the others' products.
// The pipeline does not drain between items: an item's first step finishes the item before it.
#pragma once

#include "cuda/attention/mask.cuh"
#include "cuda/attention/prefill_sm90/epilogue.cuh"
#include "cuda/cache/dequantise_fragment.cuh"
#include "cuda/cache/dequantise_tile.cuh"
#include "cuda/ptx/wgmma.cuh"

// Products in FP8 keep about 14 bits of their sums. Past this exponent that is too few, and a warp computes its
// scores again in half.
template <int D>
constexpr float MAX_FP8_SCORE = D > 128 ? 32 : 64; // the error grows with the steps of a sum

template <typename S>
struct consumer_warp {
    using T = typename S::operand;
    static constexpr int KEYS = S::KEYS, D = S::DIM;
    static constexpr bool SCORE_MOD = S::SCORE_MOD;
    // With codes a row's products are in units of its own, which become part of the exponent's multiply-add.
    static constexpr bool FOLDS_SCALE = S::EXPANDS && !SCORE_MOD;
    static constexpr bool KEEPS_QUERIES = S::MULTIPLIES_CODES && !S::Q_IN_REGISTERS; // for large scores
    static constexpr bool HAS_ONE_SCALE = S::MULTIPLIES_CODES || S::IS_SMALL;        // for all rows

    const hopper_params &h;
    shared_memory<S> &shared;
    const int warp; // among the consumer warps

    pipeline_state<ITEM_SLOTS> next_job, last_job; // to take, and to give back
    pipeline_state<S::Q_STAGES> q_at;
    pipeline_state<S::STAGES> k_at, v_at;

    uint32_t q[!S::Q_IN_REGISTERS ? 1 : S::MULTIPLIES_CODES ? D / 32 : D / 16][4];
    float row_scale[2], gain[2]; // from a product to its score, and to its exponent
    float s[KEYS / 8][4];
    uint32_t p[KEYS / 16][4];
    float o[S::DV / 8][4];
    online_softmax state;
    float offset[2]; // the scaled maximum
    bool is_settled; // in every row of the warp the limit is positive and the maximum is folded

    // NOLINTBEGIN(clang-analyzer-optin.cplusplus.UninitializedObject): the first step sets the registers
    __device__ consumer_warp(const hopper_params &params, shared_memory<S> &memory, int index)
        : h(params), shared(memory), warp(index) {}
    // NOLINTEND(clang-analyzer-optin.cplusplus.UninitializedObject)

    METHOD int group() const { return warp / 4; }

    // Warpgroup g waits at barrier 1 + g until the one before it has started its products.
    METHOD void ping_pong_wait() const {
        if constexpr (S::PING_PONG)
            bar_sync(1 + group(), 2 * WARPGROUP);
    }
    METHOD void ping_pong_arrive() const {
        if constexpr (S::PING_PONG)
            bar_arrive(1 + (group() + 1) % S::GROUPS, 2 * WARPGROUP);
    }

    // Null at the end.
    METHOD const job *take_job() {
        next_job.wait_until_full(shared.job_pipeline);
        const job *j = &shared.jobs[next_job.index];
        next_job.advance();
        return __any_sync(FULL_WARP, j->splits) ? j : nullptr;
    }

    METHOD void give_back_job() { last_job.release(shared.job_pipeline); }

    METHOD int group_bytes() const { return S::MAY_COPY_WHOLE_ROWS ? h.group_bytes : 8 * PANEL_ROW_BYTES; }
    METHOD int panel_bytes() const { return S::MAY_COPY_WHOLE_ROWS ? h.panel_bytes : KEYS * PANEL_ROW_BYTES; }

    METHOD uint32_t q_subtile() const { return shared_address(shared.q[q_at.index][group()]); }

    // Of the warp's rows and 16 columns, or 32 that stay codes.
    METHOD void load_fragment(uint32_t (&x)[4], int index) const {
        const int thread = S::IS_QUANTISED || S::JOINS_TURNS ? thread_id() : 32 * warp + lane_id(),
                  first_row = thread / 32 % 4 * 16;
        const bool widens = !S::MULTIPLIES_CODES && S::has_codes(h.a.p.q);
        if (!widens)
            ldmatrix(x, tile_cursor<SUBTILE_ROWS>(q_subtile(), first_row + thread % 16, thread / 16 % 2)
                            .at(0, 2 * index));
        const uint32_t pair =
            q_subtile() + chunk_offset<SUBTILE_ROWS>(first_row + thread % 32 / 4, index) + thread % 4 * 2;
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (widens)
                x[i] = S::widen(load_shared_pair_of_bytes(pair + i % 2 * 8 * PANEL_ROW_BYTES + i / 2 * 8));
    }

    // In shared memory the last columns go first, so that codes can grow in place.
    METHOD void make_queries_half(const job &j) {
        query_scaler scaler = {h.a.p.q.dtype == RAPT_BFLOAT16};
#pragma unroll(S::Q_IN_REGISTERS ? D / 16 : 2)
        for (int i = 0; i < D / 16; i++) {
            if constexpr (!S::Q_IN_REGISTERS)
                load_fragment(q[0], i);
            scaler.see(q[S::Q_IN_REGISTERS ? i : 0]);
        }
        row_scale[0] = scaler.choose(0, j.score_descale), row_scale[1] = scaler.choose(1, j.score_descale);
#pragma unroll(S::Q_IN_REGISTERS ? D / 16 : 1)
        for (int i = D / 16 - 1; i >= 0; i--) {
            if constexpr (!S::Q_IN_REGISTERS)
                load_fragment(q[0], i);
            scaler.convert(q[S::Q_IN_REGISTERS ? i : 0]);
            if constexpr (!S::Q_IN_REGISTERS) {
                __syncwarp(); // the store waits for every lane's loads
                stmatrix(tile_cursor<SUBTILE_ROWS>(q_subtile(), warp % 4 * 16 + lane_id() % 16, lane_id() / 16)
                             .at(0, 2 * i),
                         q[0]);
            }
        }
        if constexpr (!S::Q_IN_REGISTERS) {
            fence_async_proxy();
            bar_sync(1 + S::GROUPS + group(), WARPGROUP); // the first product waits for every warp's rows
        }
    }

    // Each half of the lane's rows in turn, in floats.
    METHOD void match_queries(const job &j) {
        const rapt_kv &k = h.a.p.cache.k;
        const float unit = j.score_descale < 0 ? -unit_of_tile(k) : unit_of_tile(k);
        const int thread = thread_id();
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            const uint32_t first =
                q_subtile() + chunk_offset<SUBTILE_ROWS>(thread / 32 % 4 * 16 + thread % 32 / 4 + 8 * half, 0) +
                thread % 4 * 4;
            const auto at = [&](int n) {
                return (first ^ n % 8 * 16) + n / 8 * SUBTILE_ROWS * PANEL_ROW_BYTES;
            };
            float x[D / 4];
#pragma unroll
            for (int n = 0; n < D / 8; n++) {
                const float2 pair = unpack<T>(load_shared_word(at(n)));
                x[2 * n] = pair.x * unit, x[2 * n + 1] = pair.y * unit;
            }
            match_tile<D, false>(k, [&](int i) -> float & { return x[i]; });
#pragma unroll
            for (int n = 0; n < D / 8; n++)
                store_shared(at(n), pack<T>(x[2 * n], x[2 * n + 1]));
        }
        fence_async_proxy();
        bar_sync(1 + S::GROUPS + group(), WARPGROUP); // the first product waits for every warp's rows
    }

    METHOD void match_output() {
#pragma unroll
        for (int half = 0; half < 2 && S::IS_SMALL; half++)
            match_tile<D, true>(h.a.p.cache.v, [&](int i) -> float & { return o[i / 2][2 * half + i % 2]; });
    }

    METHOD void sign_queries(const job &j) {
        if constexpr (S::Q_IN_REGISTERS) {
#pragma unroll
            for (int i = 0; i < D / 8; i++)
                q[i / 4][i % 4] ^= j.score_descale < 0 ? S::SIGNS : 0;
        } else if (__any_sync(FULL_WARP, j.score_descale < 0)) {
            uint32_t *words = (uint32_t *)shared.q[q_at.index][group()];
#pragma unroll 1
            for (int i = thread_id() % WARPGROUP; i < SUBTILE_ROWS * D / 4; i += WARPGROUP)
                words[i] ^= S::SIGNS;
            fence_async_proxy();
            bar_sync(1 + S::GROUPS + group(), WARPGROUP); // the first product waits for every warp's rows
        }
    }

    // A negative descale goes into the queries' signs. One of 0 makes every weight 1, as does the least
    // positive one.
    METHOD void take_descale(const job &j) {
        row_scale[0] = __int_as_float(recomputed_uniform(
            __float_as_int(fabsf(j.score_descale) < FLT_MIN ? FLT_MIN : fabsf(j.score_descale))));
    }

    METHOD void begin_item(const job &j) {
        state = online_softmax::empty();
        q_at.wait_until_full(shared.q_pipeline[group()]);
#pragma unroll
        for (int i = 0; i < (int)(sizeof q / sizeof *q) && S::Q_IN_REGISTERS; i++)
            load_fragment(q[i], i);
        if constexpr (S::MULTIPLIES_CODES)
            sign_queries(j);
        else if constexpr (S::IS_QUANTISED)
            make_queries_half(j);
        else if constexpr (S::IS_SMALL)
            match_queries(j);
        if constexpr (HAS_ONE_SCALE)
            take_descale(j);
    }

    // Once a product has used Q for the last time, or Q's registers for the first.
    METHOD void release_queries() { q_at.release(shared.q_pipeline[group()]); }

    template <int I = 0>
    METHOD void multiply_keys(smem_descriptor queries, smem_descriptor keys) {
        constexpr int PANEL = I / 4, WITHIN = I % 4 * 32;
        if constexpr (S::MULTIPLIES_CODES && S::Q_IN_REGISTERS)
            wgmma_fp8<KEYS, (I > 0)>(s, q[I], keys.at(WITHIN));
        else if constexpr (S::MULTIPLIES_CODES)
            wgmma_fp8<KEYS, (I > 0)>(s, queries.at(PANEL * SUBTILE_ROWS * PANEL_ROW_BYTES + WITHIN),
                                     keys.at(PANEL * panel_bytes() + WITHIN));
        else if constexpr (S::Q_IN_REGISTERS)
            wgmma<T, KEYS, (I > 0), false>(s, q[I], keys.at(PANEL * panel_bytes() + WITHIN));
        else
            wgmma<T, KEYS, (I > 0)>(s, queries.at(PANEL * SUBTILE_ROWS * PANEL_ROW_BYTES + WITHIN),
                                    keys.at(PANEL * panel_bytes() + WITHIN));
        if constexpr (I + 1 < D / (S::MULTIPLIES_CODES ? 32 : 16))
            multiply_keys<I + 1>(queries, keys);
    }

    METHOD void wait_for_tile(const pipeline_state<S::STAGES> &at, pipeline<S::STAGES> &stages) const {
        at.wait_until_full(stages);
        if (!S::LOADERS_FENCE && !h.box_keys)
            fence_async_proxy(); // the loader does not wait for its rows to land, so it cannot do this
    }

    // In a pair, a stage is free once both blocks have read it.
    METHOD void release(pipeline_state<S::STAGES> &at, pipeline<S::STAGES> &stages) const {
        if (is_paired<S>(h) && elect_one())
            mbarrier_arrive_in(&stages.empty[at.index], rank_in_pair() ^ 1);
        at.release_once(stages);
    }

    METHOD void start_scores() {
        wait_for_tile(k_at, shared.k_pipeline);
        ping_pong_wait();
        pin(s);
        wgmma_fence();
        multiply_keys(smem_descriptor(D > 128 ? recomputed_uniform(q_subtile()) : q_subtile()),
                      smem_descriptor(shared_address(shared.stages[k_at.index].k), group_bytes()));
        wgmma_commit();
    }

    METHOD void start_values() {
        constexpr int WIDTH = D < 128 ? D : 128;
        wait_for_tile(v_at, shared.v_pipeline);
        const smem_descriptor values(shared_address(shared.stages[v_at.index].v), group_bytes(), panel_bytes());
        pin(o);
        pin(p);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++)
#pragma unroll
            for (int column = 0; column < S::DV; column += WIDTH)
                wgmma<T, WIDTH, true, true>(
                    o + column / 8, p[k],
                    values.at(2 * k * group_bytes() + column / PANEL_COLUMNS * panel_bytes()));
        wgmma_commit();
    }

    template <int PENDING>
    METHOD void await_scores() {
        wgmma_wait<PENDING>();
        pin(s);
        if constexpr (!S::MULTIPLIES_CODES)
            release(k_at, shared.k_pipeline);
    }

    METHOD void await_values() {
        // This passes at once, but it is a loop, and ptxas would otherwise move the wait up, above the softmax.
        v_at.wait_until_full(shared.v_pipeline);
        wgmma_wait<0>();
        pin(o);
        pin(p);
        release(v_at, shared.v_pipeline);
    }

    METHOD void mask(const job &j, int first_key) {
        if constexpr (S::EXPANDS && SCORE_MOD)
            scale_rows(s, 0, row_scale[0]), scale_rows(s, 1, row_scale[!HAS_ONE_SCALE]);
        mask_scores(s, h.a, SCORE_MOD, j.item.common, j.item.keys.end, first_key, [&](int half) {
            const subtile_row row = row_of(h, j, recomputed_uniform(warp), half);
            return rapt_score_row_of(&h.a.p, &j.s, row.query, row.head);
        });
    }

    METHOD float scaled(float product, int half) const {
        return FOLDS_SCALE ? __fmul_rn(product, row_scale[HAS_ONE_SCALE ? 0 : half]) : product;
    }

    // For products in FP8, whose tile of K is kept until here.
    METHOD void recompute_large_scores(const job &j, int tile, bool may_be_large) {
        bool is_large = false;
#pragma unroll
        for (int half = 0; half < 2 && may_be_large; half++)
            is_large |= fabsf(rapt_finite_max(fmaxf(state.row_max[half], scaled(tile_max(s, half), half)))) *
                            h.a.factor >
                        MAX_FP8_SCORE<D>;
        if (may_be_large && __any_sync(FULL_WARP, is_large)) {
            clear(s);
#pragma unroll(S::Q_IN_REGISTERS ? D / 32 : 1)
            for (int i = 0; i < D / 32; i++) {
                if constexpr (!S::Q_IN_REGISTERS)
                    load_fragment(q[0], i);
                const uint32_t *x = q[S::Q_IN_REGISTERS ? i : 0];
                const uint32_t low[4] = {S::widen(x[0]), S::widen(x[1]), S::widen(x[0], true),
                                         S::widen(x[1], true)};
                const uint32_t high[4] = {S::widen(x[2]), S::widen(x[3]), S::widen(x[2], true),
                                          S::widen(x[3], true)};
                add_dequantised_scores<S>(s, low, high, shared_address(shared.stages[k_at.index].k), i);
            }
            mask(j, j.item.first_key + tile * KEYS);
        }
        k_at.release_once(shared.k_pipeline);
        if (KEEPS_QUERIES && tile == j.item.tiles - 1)
            release_queries();
    }

    // Gives the factors by which the rows' outputs shrink, and folds their new maxima.
    METHOD void update_max(float (&shrink)[2]) {
        const float factor = h.a.factor;
        bool large[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            shrink[half] = state.update_max(half, scaled(tile_max(s, half), half), {factor, h.headroom});
            offset[half] = __fmul_rn(rapt_finite_max(state.row_max[half]), factor);
            large[half] = fabsf(offset[half]) > (S::MULTIPLIES_CODES ? MAX_FP8_SCORE<D> : MAX_FOLDED_SCORE);
            offset[half] -= S::WEIGHT_LOG2;
            gain[half] = scaled(factor, half) < FLT_MIN ? FLT_MIN : scaled(factor, half);
        }
        const float lowest = fminf(state.row_max[0], state.row_max[1]) + h.headroom;
        is_settled = __all_sync(FULL_WARP, lowest > 0 && !large[0] && !large[1]);
        if (!__any_sync(FULL_WARP, large[0] || large[1]))
            return;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float base = large[half] ? state.row_max[half] : 0;
            const float by = large[half] ? scaled(1, half) : 1;
            offset[half] = large[half] ? -S::WEIGHT_LOG2 : offset[half];
            gain[half] = large[half] ? factor : gain[half];
#pragma unroll
            for (int i = 0; i < KEYS / 4; i++)
                s[i / 2][2 * half + i % 2] =
                    (FOLDS_SCALE ? __fmul_rn(s[i / 2][2 * half + i % 2], by) : s[i / 2][2 * half + i % 2]) -
                    base;
        }
    }

    // Whether any score passes its row's limit, which is positive.
    METHOD bool exceeds_max() const {
        bool outgrows = false;
#pragma unroll
        for (int half = 0; half < 2; half++)
            outgrows |= __float_as_int(scaled(positive_lane_max(s, half), half)) >
                        __float_as_int(state.row_max[half] + h.headroom);
        return __any_sync(FULL_WARP, outgrows);
    }

    METHOD void exponentiate() {
        state.exponentiate(s, [&](float x, int half) {
            return fmaf(x, FOLDS_SCALE ? gain[half] : h.a.factor, -offset[half]);
        });
    }

    METHOD void keep_weights() {
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++)
            pack_weights<T>(p[k], s, k);
    }

    // Of an item that is not split, whose output is in `o`.
    template <bool MAY_GATE>
    METHOD void finish_turn(const job &j, online_softmax &of_item) {
        if (__any_sync(FULL_WARP, j.turns > 1))
            merge_turns(h, j, recomputed_uniform(warp), o, of_item);
        if (__any_sync(FULL_WARP, j.turn + 1 == j.turns)) {
            finish_rows(h, j, recomputed_uniform(warp), of_item);
            write_output<S, MAY_GATE>(h, j, recomputed_uniform(warp), o, of_item.row_sum);
        }
    }

    // An item's first step, which also finishes the item `before`, if FOLLOWS.
    template <bool FOLLOWS>
    METHOD void first_step(const job &j, const job &before) {
        online_softmax of_before = state;
        float unused[2];
        begin_item(j);
        start_scores();
        if constexpr (FOLLOWS)
            start_values();
        ping_pong_arrive();
        await_scores<FOLLOWS>();
        if (S::Q_IN_REGISTERS || (!KEEPS_QUERIES && j.item.tiles == 1))
            release_queries();
        mask(j, j.item.first_key);
        if constexpr (S::MULTIPLIES_CODES)
            recompute_large_scores(j, 0, true);
        update_max(unused);
        exponentiate();
        if constexpr (FOLLOWS) {
            await_values();
            keep_weights();
            if constexpr (S::JOINS_TURNS)
                finish_turn<false>(before, of_before), clear(s); // or the scores would keep their registers
            else
                write_output<S, false>(h, before, recomputed_uniform(warp), o, of_before.row_sum);
            give_back_job();
        } else {
            keep_weights();
        }
        clear(o);
    }

    // The item's other steps. Its last weights are then still to be multiplied, and its sums are whole.
    METHOD void later_steps(const job &j) {
        const int tiles = recomputed_uniform(j.item.tiles);
        const rapt_range held = {recomputed_uniform(j.whole_tiles.begin),
                                 recomputed_uniform(j.whole_tiles.end)};
        const rapt_range &whole =
            S::MULTIPLIES_CODES ? j.whole_tiles : held; // that form has no registers for it
#pragma unroll 1
        for (int t = 1; t < tiles; t++) {
            float shrink[2];
            const bool is_masked = SCORE_MOD || ((t < whole.begin) | (t >= whole.end));
            start_scores();
            start_values();
            ping_pong_arrive();
            await_scores<1>();
            if (!S::Q_IN_REGISTERS && !KEEPS_QUERIES && t == tiles - 1)
                release_queries();
            if (is_masked)
                mask(j, j.item.first_key + t * KEYS);
            const bool moved = SCORE_MOD || !is_settled || exceeds_max();
            if constexpr (S::MULTIPLIES_CODES)
                recompute_large_scores(j, t, moved);
            if (moved)
                update_max(shrink);
            exponentiate();
            await_values();
            if (moved) {
                scale_rows(o, 0, shrink[0]);
                scale_rows(o, 1, shrink[1]);
            }
            keep_weights();
        }
#pragma unroll
        for (float &sum : state.row_sum)
            sum = quad_sum(j.poisoned ? NAN : sum) / (1 << S::WEIGHT_LOG2);
    }

    METHOD void run() {
        if (group() == S::GROUPS - 1)
            ping_pong_arrive();
        for (const job *j = take_job(); j; j = take_job()) {
            first_step<false>(*j, *j);
            // Items follow each other in the pipeline up to one that is split or gated. The combine needs the
            // registers, as does matching the queries to a small cache, and the gate's code would crowd the
            // instruction cache.
            bool is_apart = false;
            for (;;) {
                later_steps(*j);
                is_apart =
                    S::IS_SMALL ||
                    __any_sync(FULL_WARP, j->splits + (S::JOINS_TURNS ? 1 : j->turns) > 2 || h.a.p.gate.dtype);
                if (is_apart)
                    break;
                if constexpr (!S::JOINS_TURNS)
                    finish_rows(h, *j, recomputed_uniform(warp), state);
                const job *next = take_job();
                if (!next)
                    break;
                if constexpr (!S::IS_SMALL)
                    first_step<true>(*next, *j);
                j = next;
            }
            start_values();
            await_values();
            match_output();
            if (!S::JOINS_TURNS && !is_apart) {
                write_output<S, false>(h, *j, recomputed_uniform(warp), o, state.row_sum);
                break;
            }
            if (__any_sync(FULL_WARP, j->splits > 1)) {
                finish_split<S>(h, *j, recomputed_uniform(warp), o, state);
            } else if constexpr (!S::IS_BARE) {
                // The form that multiplies codes has no registers for the gate.
                finish_turn<!S::MULTIPLIES_CODES>(*j, state);
            }
            if (!is_apart)
                break;
            give_back_job();
        }
        if (group() == 0)
            ping_pong_wait(); // takes up the last warpgroup's last pass
    }
};
