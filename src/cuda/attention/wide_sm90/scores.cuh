// The warpgroup that holds the queries in its registers, and turns each tile of keys into a tile of weights.
#pragma once

#include "cuda/attention/wide_sm90/layout.cuh"
#include "cuda/cache/dequantise_tile.cuh"
#include "cuda/cache/token_scales.cuh"
#include "cuda/ptx/wgmma.cuh"

template <typename F>
struct score_warp {
    using T = typename F::operand;
    const wide_params &w;
    shared_memory<F> &shared;

    pipeline_state<F::SLOTS> at;
    pipeline_state<WEIGHT_STAGES> weights_at;
    int rope = 1;
    const int kept_thread = thread_id() % WARPGROUP;
    uint32_t q[F::PART_COLUMNS / 16][4];
    float s[KEYS / 8][4];
    online_softmax state;
    output_units units; // with codes

    // NOLINTNEXTLINE(clang-analyzer-optin.cplusplus.UninitializedObject): each job sets the registers
    __device__ score_warp(const wide_params &params, shared_memory<F> &memory) : w(params), shared(memory) {}

    // In the warpgroup. The sparse forms have no register to keep it in.
    METHOD int own() const { return F::SPARSE ? thread_id() % WARPGROUP : kept_thread; }
    METHOD static int row_index(int thread, int half) { return thread / 32 * 16 + thread % 32 / 4 + 8 * half; }
    METHOD int row_index(int half) const { return row_index(own(), half); }

    // The lane's address for ldmatrix and stmatrix, in the warp's 16 rows of a tile.
    DEVICE tile_cursor<8> cursor_in(uint32_t tile, int group_bytes, int thread) {
        return {tile + (thread / 32 * 2 + thread / 8 % 2) * group_bytes, thread % 8, thread / 16 % 2};
    }

    METHOD float descale_of(const job &j, const rapt_view &descale, int half) const {
        const int sequence = row_of(w, j, row_index(half)).s.index;
        return rapt_descale(&w.a.p.q_descale, sequence, j.kv_head) *
               rapt_descale(&descale, sequence, j.kv_head);
    }

    // Calls visit(fragment, its offset) for the warp's 16 rows of a slot or a rope panel.
    template <int COLUMNS, typename Visit>
    METHOD void for_each_fragment(const char *tile, Visit visit) const {
        const tile_cursor<8> from =
            cursor_in(shared_address(tile), TILE_BYTES<8, COLUMNS>, thread_id() % WARPGROUP);
#pragma unroll 1
        for (int panel = 0; panel < COLUMNS / PANEL_COLUMNS; panel++) {
            uint32_t x[4][4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                ldmatrix(x[i], from.at(0, 2 * i) + panel * PANEL_BYTES);
#pragma unroll
            for (int i = 0; i < 4; i++)
                visit(x[i], from.at(0, 2 * i) + panel * PANEL_BYTES - shared_address(tile));
        }
    }

    // Each type has a loop of its own, since one for both would issue the instructions of both.
    template <int COLUMNS>
    METHOD void keep_queries(const char *tile, uint32_t to, query_scaler scaler, bool converts) const {
        const auto keep = [&](bool is_bfloat) {
            scaler.is_bfloat = is_bfloat;
            for_each_fragment<COLUMNS>(tile, [&](uint32_t (&x)[4], uint32_t offset) {
                if (converts)
                    scaler.convert(x);
                stmatrix(to + offset, x);
            });
        };
        if (F::IS_QUANTISED && scaler.is_bfloat)
            keep(true);
        else
            keep(false);
    }

    METHOD void take_queries(const job &j) {
        const rapt_attention &p = w.a.p;
        const bool converts_rope = F::LATENT && F::has_codes(p.cache.k);
        query_scaler scaler = {p.q.dtype == RAPT_BFLOAT16}, rope_scaler = scaler;
        float main_scale[2], rope_scale[2];
#pragma unroll
        for (int half = 0; half < 2 && F::IS_QUANTISED; half++) {
            rope_scale[half] = descale_of(j, p.cache.k.descale, half);
            main_scale[half] = F::LATENT ? descale_of(j, w.a.qv_descale, half) : rope_scale[half];
        }
        const char *first = shared.slots[at.index], *second = shared.slots[next_in_ring<F::SLOTS>(at.index)];
        wait_for_tile();
        if constexpr (F::IS_QUANTISED) {
            const auto see = [&](const uint32_t (&x)[4], uint32_t) { scaler.see(x); };
            for_each_fragment<F::PART_COLUMNS>(first, see), for_each_fragment<F::PART_COLUMNS>(second, see);
            if (converts_rope)
                for_each_fragment<PANEL_COLUMNS>(shared.ropes[rope],
                                                 [&](const uint32_t (&x)[4], uint32_t) { rope_scaler.see(x); });
#pragma unroll
            for (int half = 0; half < 2; half++) {
                rope_scale[half] = converts_rope ? rope_scaler.choose(half, rope_scale[half]) : 1;
                main_scale[half] = __fdividef(scaler.choose(half, main_scale[half]), rope_scale[half]);
                if (lane_column() == 0)
                    shared.row_scales[row_index(half)] = {main_scale[half], rope_scale[half]};
            }
        }
        if constexpr (F::LATENT)
            keep_queries<PANEL_COLUMNS>(shared.ropes[rope], shared.rope_queries(), rope_scaler, converts_rope);
        if constexpr (F::PARTS > 1)
            keep_queries<F::PART_COLUMNS>(second, shared.kept_queries(), scaler, F::IS_QUANTISED);
        if constexpr (F::IS_QUANTISED)
            keep_queries<F::PART_COLUMNS>(first, shared_address(first), scaler, true);
        fence_async_proxy();
        bar_sync(1, WARPGROUP); // the first product waits for every warp's rows
        const tile_cursor<8> from = cursor_in(shared_address(first), F::GROUP_BYTES, own());
#pragma unroll
        for (int i = 0; i < F::PART_COLUMNS / 16; i++)
            ldmatrix(q[i], from.at(0, 2 * i));
        pin(q);
        leave_tile(true);
        state = online_softmax::empty(), units = {};
    }

    METHOD void wait_for_part(int part) const {
        pipeline_state<F::SLOTS> state_of_part = at;
        if (part)
            state_of_part.advance();
        state_of_part.wait_until_full(shared.slot_pipeline);
    }

    METHOD void wait_for_tile() const {
#pragma unroll
        for (int part = 0; part < F::PARTS; part++)
            wait_for_part(part);
    }

    METHOD void leave_tile(bool releases) {
#pragma unroll
        for (int part = 0; part < F::PARTS; part++, at.advance())
            if (releases)
                release_slot<2>(w, &shared.slot_pipeline.empty[at.index], own() % 32);
        rope = F::LATENT ? next_in_ring<F::ROPES>(rope) : 0;
    }

    template <int PART, int I = 0>
    METHOD void start_part(smem_descriptor queries, smem_descriptor keys) {
        constexpr int AT = I / 4 * PANEL_BYTES + I % 4 * 32;
        if constexpr (PART)
            wgmma<T, KEYS, true>(s, queries.at(AT), keys.at(AT));
        else
            wgmma<T, KEYS, (I > 0), false>(s, q[I], keys.at(AT));
        if constexpr (I + 1 < F::PART_COLUMNS / 16)
            start_part<PART, I + 1>(queries, keys);
    }

    template <int PART>
    METHOD void start_product() {
        const int slot = PART ? next_in_ring<F::SLOTS>(at.index) : at.index;
        wait_for_part(PART);
        if (!F::IS_QUANTISED)
            fence_async_proxy(); // the loaders do not wait for their rows to land, so they cannot do this
        wgmma_fence();
        start_part<PART>(smem_descriptor(shared.kept_queries(), F::GROUP_BYTES),
                         smem_descriptor(shared_address(shared.slots[slot]), F::GROUP_BYTES));
        constexpr bool HAS_ROPE = F::LATENT && !F::IS_QUANTISED && PART == F::PARTS - 1;
        if constexpr (HAS_ROPE && !F::SPARSE)
            start_rope<T>();
        wgmma_commit();
        if (HAS_ROPE && F::SPARSE && w.a.p.cache.dim) { // DeepSeek-V4's keys are all in V
            wgmma_fence();
            start_rope<T>();
            wgmma_commit();
        }
    }

    template <typename Operand>
    METHOD void start_rope() {
        const smem_descriptor queries(shared.rope_queries()), keys(shared_address(shared.ropes[rope]));
#pragma unroll
        for (int i = 0; i < 4; i++)
            wgmma<Operand, KEYS, true>(s, queries.at(32 * i), keys.at(32 * i));
    }

    template <typename Operand>
    METHOD void add_rope() {
        pin(s);
        wgmma_fence();
        start_rope<Operand>();
        wgmma_commit();
        wgmma_wait<0>();
        pin(s);
    }

    METHOD const key_units &units_of_keys() const { return shared.units[F::LATENT ? rope : at.index]; }

    METHOD void scale_scores(float first, float second) { scale_rows(s, 0, first), scale_rows(s, 1, second); }

    METHOD void signal_late(int stage) const {
        if (F::STAGGERS)
            warp_arrives(w, &shared.late_weights[stage]);
    }

    METHOD void compute_scores(bool follows) {
        pin(s);
        start_product<0>();
        if constexpr (F::PARTS > 1)
            start_product<1>();
        if (follows)
            signal_late(weights_at.index ^ 1);
        wgmma_wait<0>();
        pin(s);
        const rapt_cache &c = w.a.p.cache;
        if constexpr (F::IS_QUANTISED) {
            scale_scores(shared.row_scales[row_index(0)].x, shared.row_scales[row_index(1)].x);
            if ((F::LATENT ? c.v.scales : c.k.scales).width)
                units_of_keys().apply(s);
        }
        if constexpr (F::IS_QUANTISED && F::LATENT) {
            if (c.k.scales.width)
                shared.rope_units[rope].template apply<true>(s);
            if (c.k.rows.dtype == RAPT_BFLOAT16)
                add_rope<__nv_bfloat16>();
            else
                add_rope<__half>();
            if (c.k.format.is_quantised)
                scale_scores(shared.row_scales[row_index(0)].y, shared.row_scales[row_index(1)].y);
            if (c.k.scales.width)
                shared.rope_units[rope].apply(s);
        }
        if constexpr (!F::LATENT)
            leave_tile(true);
    }

    // Multiplies the weights by their values' units, in those of the output.
    METHOD void scale_weights(float (&shrink)[2]) {
        if (w.a.p.cache.v.scales.width)
            units_of_keys().apply(s);
        const float largest[2] = {positive_lane_max(s, 0), positive_lane_max(s, 1)};
#pragma unroll
        for (int half = 0; half < 2; half++)
            units.shrink(half, shrink[half]), shrink[half] = 1;
        if (units.are_too_small(largest[0], largest[1]))
            shrink[0] = units.grow_if_short(0, largest[0]), shrink[1] = units.grow_if_short(1, largest[1]);
        scale_scores(units.to_units(0), units.to_units(1));
    }

    METHOD void hand_over(int slots) {
        if (own() == 0)
            shared.handovers[weights_at.index].slots = slots;
        warp_arrives(w, &shared.weight_pipeline.full[weights_at.index]);
        if (slots < 0)
            signal_late(weights_at.index);
        weights_at.advance();
    }

    METHOD void take_tile(const job &j, int tile, bool is_masked) {
        compute_scores(tile > 0);
        if constexpr (F::SPARSE)
            mask_holes(s, *(const uint64_t *)shared.holes[at.index]);
        else if (is_masked)
            mask_scores(s, w.a, w.a.score_mod, j.common, j.e.keys.end,
                        rapt_key_past_hole(&j.e, j.first_key + tile * KEYS), [&](int half) {
                            const rapt_entry_row row = row_of(w, j, row_index(half));
                            return rapt_score_row_of(&w.a.p, &row.s, row.query, row.head);
                        });
        weights_at.wait_until_empty(shared.weight_pipeline);
        float shrink[2] = {1, 1};
        state.step(s, {w.a.factor, w.a.headroom}, [&](int half, float by) { shrink[half] = by; });
        if constexpr (F::LATENT)
            bar_sync(1, WARPGROUP); // the weights wait until no warp's product reads the rope panel
        else
            wait_for_tile(); // for the other warpgroups, which do not
        if constexpr (F::IS_QUANTISED)
            scale_weights(shrink);
        const int weights = F::LATENT ? rope : weights_at.index;
        const int thread = own();
        const tile_cursor<8> to = cursor_in(shared_address(shared.ropes[weights]), PANEL_BYTES, thread);
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++) {
            uint32_t p[4];
            pack_weights<T>(p, s, k);
            stmatrix(to.at(0, 2 * k), p);
        }
        if (thread % 4 == 0)
            shared.handovers[weights_at.index].factors[thread / 4] = {shrink[0], shrink[1]};
        fence_async_proxy();
        hand_over(at.index + 256 * weights);
        leave_tile(false);
    }

    // Writes the LSE, or the head of a partial result, and says where the output goes. A lane takes a row.
    METHOD void finish(const job &j) {
        signal_late(weights_at.index ^ 1);
        const float sums[2] = {quad_sum(state.row_sum[0]), quad_sum(state.row_sum[1])};
        const int thread = thread_id() % WARPGROUP, half = thread % 2, index = row_index(thread, half);
        const float row_max = half ? state.row_max[1] : state.row_max[0];
        float sum = j.poisoned ? NAN : half ? sums[1] : sums[0];
        const rapt_entry_row row = row_of(w, j, index);
        row_target target = w.prefix.target(w.a.p, j.e, row);
        const bool exists = index < j.rows && thread % 4 < 2;
        rapt_prior_shares shares = {1, 0};
        if (j.partial_at >= 0) {
            partial_head *head = partial_row(w.a, j.partial_at + index);
            if (exists)
                *head = {{row_max, sum}, target};
            target.out = (char *)((narrow_head *)head + 1);
        } else if (target.lse || w.a.p.sinks.data || has_prior(w.a.p)) {
            float lse = finish_row(w.a, w.a.factor, row_max, sum, target.sink);
            if (has_prior(w.a.p))
                shares = rapt_share_with_prior(&lse, target.prior.lse),
                prefetch_row(rapt_row_in(&w.a.p.prior_out, row), exists ? 2 * w.a.p.cache.dim_v : 0);
            if (target.lse && exists)
                *target.lse = lse;
        }
        if ((has_prior(w.a.p) || target.gate) && j.partial_at < 0)
            target.out = named_row(w.a.p, row, shares.prior);
        const float descale = F::IS_QUANTISED ? rapt_descale(&w.a.p.cache.v.descale, row.s.index, j.kv_head) *
                                                    (half ? units.from_units(1) : units.from_units(0))
                                              : 1;
        weights_at.wait_until_empty(shared.weight_pipeline);
        if (thread % 4 < 2)
            shared.out[index] = exists ? target.out : nullptr,
            (&shared.handovers[weights_at.index].factors[thread / 4].x)[half] =
                sum == 0 ? 0 : __fdividef(1, sum) * descale * shares.own;
        hand_over(j.partial_at >= 0 ? handover::ENDS_SPLIT : handover::ENDS_WORK_TILE);
    }

    // Makes the other two warpgroups fetch their instructions for writing rows.
    METHOD void finish_no_rows() {
        if (own() < ROWS)
            shared.out[own()] = nullptr, (&shared.handovers[0].factors[0].x)[own()] = 0;
        hand_over(w.schedule.splits > 1 ? handover::ENDS_SPLIT : handover::ENDS_WORK_TILE);
    }

    METHOD void run() {
        if (!F::WARMS_UP)
            finish_no_rows();
#pragma unroll 1
        for (pipeline_state<JOB_SLOTS> job_at;; warp_releases(w, job_at, shared.job_pipeline)) {
            job_at.wait_until_full(shared.job_pipeline);
            const job &j = shared.jobs[job_at.index];
            const int tiles = recomputed_uniform(j.tiles), first = recomputed_uniform(j.unmasked.begin),
                      end = recomputed_uniform(j.unmasked.end);
            if (!tiles)
                break;
            take_queries(j);
#pragma unroll 1
            for (int tile = 0; tile < tiles; tile++)
                take_tile(j, tile, tile < first || tile >= end);
            finish(j);
        }
        weights_at.wait_until_empty(shared.weight_pipeline);
        hand_over(handover::ENDS_ALL);
    }
};
