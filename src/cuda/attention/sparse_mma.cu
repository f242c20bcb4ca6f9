// Sparse attention with mma.sync. docs/internals/sparse.md has the reasons.
//
// A block takes 16 heads of one query through its indices, or through every n-th tile of them. Each warp has
// 128 of the channels, which it copies and multiplies by itself. The warps meet once for a tile, to add up its
// scores.
#include "cuda/attention/chosen.cuh"
#include "cuda/attention/combine.cuh"
#include "cuda/attention/empty_rows.cuh"
#include "cuda/attention/find_query.cuh"
#include "cuda/attention/mask.cuh"
#include "cuda/cache/dequantise_fragment.cuh"
#include "cuda/cache/query_scaler.cuh"
#include "plan/schedule/sparse.h"

constexpr int CHANNELS = RAPT_SPARSE_CHANNELS, MAX_WARPS = 4;

// In a LATENT form the scores are qv.v + q.k, and of K, the rope part, a warp has 8 whole keys.
// Each warp keeps a tile's keys in an order of its own, in which those come first.
template <typename Format, bool IS_LATENT>
struct form : Format {
    static constexpr bool LATENT = IS_LATENT;
    static constexpr int KEYS = RAPT_SPARSE_KEYS(Format::BITS, LATENT),
                         STAGES = RAPT_SPARSE_STAGES(Format::BITS, LATENT);

    struct alignas(128) stage {
        char v[KEYS * Format::bytes(CHANNELS)], k[LATENT ? 8 * PANEL_ROW_BYTES : sizeof v];
        float v_scales[Format::IS_QUANTISED ? KEYS : 1], k_scales[Format::IS_QUANTISED ? KEYS : 1];
        int keys[KEYS];
    };
    static_assert(sizeof(stage) == RAPT_SPARSE_STAGE_BYTES(Format::BITS, LATENT));
    using warp_scores = float4[KEYS / 8][32];
};

struct sparse_params {
    attention_params a;
    rapt_sparse_grid grid;
    query_finder finder;
    float scale_over_softcap;
};

template <typename F>
struct sparse_warp {
    static constexpr int KEYS = F::KEYS, N = KEYS / 8;
    using T = typename F::operand;
    using stage = typename F::stage;

    const sparse_params &d;
    const attention_params &a;
    const rapt_sequence &s;
    const rapt_choice &choice;
    const int query, kv_head, first_head, warp;

    uint32_t q[CHANNELS / 16][4], rope_q[4][4];
    float q_scale[2], rope_scale[2]; // with codes, as is the next
    output_units units;
    float o[1][CHANNELS / 8][4];
    online_softmax state;

    // NOLINTNEXTLINE(clang-analyzer-optin.cplusplus.UninitializedObject): begin() sets the registers
    __device__ sparse_warp(const sparse_params &params, const rapt_sequence &sequence, const rapt_choice &c,
                           int i, int kv, int head, int index)
        : d(params), a(params.a), s(sequence), choice(c), query(i), kv_head(kv), first_head(head), warp(index) {
    }

    METHOD int rows() const { return rapt_min((kv_head + 1) * a.p.group - first_head, 16); }
    METHOD int head_of(int half) const { return first_head + rapt_min(lane_row(half), rows() - 1); }
    METHOD bool rope_has_codes() const { return F::has_codes(a.p.cache.k); }

    // For quantised keys a lane has four neighbouring columns of each 16.
    template <int STEPS>
    METHOD void load_queries(uint32_t (&x)[STEPS][4], const rapt_view &view, int first, int dim,
                             bool for_codes) const {
        const bool has_codes = F::has_codes(view);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const char *row = rapt_at(&view, s.index, s.q_start + query, head_of(half));
#pragma unroll
            for (int i = 0; i < 2 * STEPS; i++) {
                const int column = first + i / 2 * 16 +
                                   (for_codes ? 2 * lane_column() + i % 2 * 2 : lane_column() + i % 2 * 8);
                uint32_t &pair = x[i / 2][i % 2 * 2 + half] = 0;
                load_element(pair, row + (has_codes ? column : 2 * column),
                             column >= dim ? 0
                             : has_codes   ? 2
                                           : 4);
            }
        }
    }

    // Loads return in order, so these go ahead of the first copies.
    METHOD void load_queries() {
        const rapt_cache &c = a.p.cache;
        load_queries(q, F::LATENT ? a.p.qv : a.p.q, CHANNELS * warp, F::LATENT ? a.value_columns : c.dim,
                     F::IS_QUANTISED);
        if constexpr (F::LATENT)
            load_queries(rope_q, a.p.q, 0, c.dim, rope_has_codes());
    }

    // For quantised keys they are in half, and scaled.
    template <int STEPS>
    METHOD void convert_queries(uint32_t (&x)[STEPS][4], float (&scale)[2], const rapt_view &view,
                                bool for_codes, const rapt_view &descale) const {
        const bool has_codes = F::has_codes(view);
        scale[0] = scale[1] = 1;
        if (!for_codes)
            return;
        query_scaler scaler = {view.dtype == RAPT_BFLOAT16};
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            for (uint32_t &pair : x[i])
                pair = has_codes ? F::widen(pair) : pair;
            scaler.see(x[i]);
        }
        const float both =
            rapt_descale(&a.p.q_descale, s.index, kv_head) * rapt_descale(&descale, s.index, kv_head);
        scale[0] = scaler.choose(0, both), scale[1] = scaler.choose(1, both);
#pragma unroll
        for (int i = 0; i < STEPS; i++)
            scaler.convert(x[i]);
    }

    METHOD void begin() {
        const rapt_cache &c = a.p.cache;
        convert_queries(q, q_scale, F::LATENT ? a.p.qv : a.p.q, F::IS_QUANTISED,
                        F::LATENT ? a.qv_descale : c.k.descale);
        if constexpr (F::LATENT)
            convert_queries(rope_q, rope_scale, a.p.q, rope_has_codes(), c.k.descale);
        clear(o[0]);
        state = online_softmax::empty(), units = {};
    }

    // Of one key in K or V: the warp's channels, or null, and their scale.
    struct key_row {
        const char *data;
        const float *scale;
    };

    METHOD key_row locate(bool is_v, cache_slot slot) const {
        const rapt_cache &c = a.p.cache;
        const rapt_scales &scales = is_v ? c.v.scales : c.k.scales;
        const bool is_rope = F::LATENT && !is_v;
        const int first = is_rope ? 0 : CHANNELS * warp;
        rapt_view view = is_v ? c.v.rows : c.k.rows;
        view.data += F::bytes(first);
        slot.offset =
            first < (is_v ? a.value_columns : c.dim) && (!is_rope || lane_id() < 8) ? slot.offset : -1;
        key_row row = {slot_address(view, slot, kv_head)};
        if (F::IS_QUANTISED && scales.width)
            row.scale = (const float *)rapt_scale_at(&scales, slot_address(scales.rows, slot, kv_head),
                                                     is_rope ? a.first_k_channel : first);
        asm volatile(""
                     : "+l"(row.data), "+l"(row.scale)); // so that the slot's registers are free for the next
        return row;
    }

    METHOD void load_scale(float *to, const rapt_scales &scales, key_row row) const {
        if (F::IS_QUANTISED && scales.width)
            cp_async_4(shared_address(to + lane_id()), row.scale, row.data);
        else if (F::IS_QUANTISED)
            to[lane_id()] = 1;
    }

    METHOD void load_channels(char *to, key_row row, int dim) const {
        gather_rows<KEYS, F::bytes(CHANNELS) / 2, KEYS>(shared_address(to), 0, row.data,
                                                        F::bytes(dim - CHANNELS * warp) / 2);
    }

    // Lane l has the warp's key l % KEYS.
    METHOD void load(stage &to, int key, key_row k, key_row v) const {
        const rapt_cache &c = a.p.cache;
        __syncwarp(); // orders nothing: it tells the compiler that the warp is whole again
        if (lane_id() < KEYS)
            to.keys[lane_id()] = key;
        if (!__any_sync(FULL_WARP, key >= 0))
            return;
        if constexpr (F::LATENT)
            gather_rows<8, PANEL_COLUMNS, 8>(shared_address(to.k), 0, k.data,
                                             c.dim / (rope_has_codes() ? 2 : 1));
        else
            load_channels(to.k, k, c.dim);
        load_channels(to.v, v, a.value_columns);
        load_scale(to.k_scales, c.k.scales, k), load_scale(to.v_scales, c.v.scales, v);
    }

    // By a factor for each row, and one for each key.
    METHOD static void scale_block(float (&x)[4], const float (&of_rows)[2], const float *of_keys) {
        const float2 by = *(const float2 *)(of_keys + lane_column());
#pragma unroll
        for (int i = 0; i < 4; i++)
            x[i] = x[i] * (i % 2 ? by.y : by.x) * of_rows[i / 2];
    }

    template <typename Operand>
    METHOD void multiply_rope(float (&sum)[4], const uint32_t (&k)[2][4]) const {
#pragma unroll
        for (int i = 0; i < 4; i++)
            mma<Operand>(sum, rope_q[i], k[i / 2][i % 2 * 2], k[i / 2][i % 2 * 2 + 1]);
    }

    METHOD void add_rope(float (&x)[N][4], const stage &from) const {
        const uint32_t at = shared_address(from.k) + chunk_offset<8>(lane_id() % 8, lane_id() / 8);
        uint32_t k[2][4];
        float sum[4] = {};
        ldmatrix(k[0], at), ldmatrix(k[1], at ^ 64);
        if (rope_has_codes()) {
#pragma unroll
            for (int i = 0; i < 4; i++)
                mma<__half>(sum, rope_q[i], F::widen(k[0][i]), F::widen(k[0][i], true));
            scale_block(sum, rope_scale, from.k_scales);
        } else if (F::IS_QUANTISED && a.p.q.dtype == RAPT_BFLOAT16) {
            multiply_rope<__nv_bfloat16>(sum, k);
        } else {
            multiply_rope<T>(sum, k);
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            x[0][i] += sum[i];
    }

    METHOD void multiply_keys(float (&x)[1][N][4], const stage &from) const {
        const uint32_t tile = shared_address(F::LATENT ? from.v : from.k);
        clear(x[0]);
#pragma unroll
        for (int i = 0; i < CHANNELS / 16; i++) {
            if constexpr (!F::IS_QUANTISED)
                add_scores<T>(x, (const uint32_t (&)[1][4])q[i], tile, i);
            else if (i % 2 == 0)
                add_dequantised_scores<F>(x[0], q[i], q[i + 1], tile, i / 2);
        }
#pragma unroll
        for (int n = 0; n < N && F::IS_QUANTISED; n++)
            scale_block(x[0][n], q_scale, (F::LATENT ? from.v_scales : from.k_scales) + 8 * n);
        if constexpr (F::LATENT)
            add_rope(x[0], from);
    }

    // In pairs, so that every warp gets the same bits.
    METHOD void add_other_warps(float (&x)[N][4], typename F::warp_scores *all) const {
        const int order = F::LATENT ? warp : 0;
#pragma unroll
        for (int n = 0; n < N; n++)
            all[warp][n ^ order][lane_id()] = {x[n][0], x[n][1], x[n][2], x[n][3]};
        __syncthreads(); // all wait for every warp's scores. The other buffer's next writers wait for its
                         // readers
#pragma unroll
        for (int n = 0; n < N; n++) {
            const float4 near = all[warp ^ 1][n ^ order][lane_id()];
            float4 far = {};
            if (F::LATENT || blockDim.x == 32 * MAX_WARPS)
                far = all[warp ^ 2][n ^ order][lane_id()],
                add_weighted(far, 1, all[warp ^ 3][n ^ order][lane_id()]);
            x[n][0] = x[n][0] + near.x + far.x, x[n][1] = x[n][1] + near.y + far.y;
            x[n][2] = x[n][2] + near.z + far.z, x[n][3] = x[n][3] + near.w + far.w;
        }
    }

    METHOD void mask(float (&x)[N][4], const stage &from) const {
        float slopes[2] = {};
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (a.softcap > 0)
                cap_scores(x, half, a.softcap, d.scale_over_softcap);
            slopes[half] = slope_of(a, s.index, head_of(half));
        }
        const float scale = a.score_mod && a.softcap == 0 ? a.scale : 1;
        const int q_pos = rapt_q_pos(&a.p, &s, query);
#pragma unroll
        for (int i = 0; i < 4 * N; i++) {
            const int key = from.keys[i / 4 * 8 + lane_column() + i % 2];
            float &score = x[i / 4][i % 4];
            score = key < 0 ? -INFINITY : score * scale - slopes[i % 4 / 2] * fabsf((float)(q_pos - key));
        }
        if (!a.p.slopes.data || !rapt_places_trees(&a.p))
            return;
#pragma unroll 1
        for (int at = 0; at < 4 * N; at++) {
            const int key = from.keys[at / 4 * 8 + lane_column() + at % 2];
            if (key >= 0)
                add_bias_at(x, at,
                            (at % 4 / 2 ? slopes[1] : slopes[0]) *
                                nearer_by(q_pos, key, rapt_k_pos(&a.p, &s, key)));
        }
    }

    METHOD void multiply_values(float (&x)[1][N][4], const stage &from) {
        if constexpr (F::IS_QUANTISED) {
            const uint32_t tile = shared_address(from.v);
            const float scale = from.v_scales[lane_id()];
            units.fit(x[0], o[0], scale, [&] {
                return largest_used_scale<F>(
                    CHANNELS, CHANNELS, [&](int) { return scale; },
                    [&](int chunk) { return load_shared(tile + chunk_offset<KEYS>(fresh_lane(), chunk)); });
            });
#pragma unroll
            for (int n = 0; n < N; n++)
                scale_block(x[0][n], {1, 1}, from.v_scales + 8 * n);
            add_dequantised_values<F, 0, KEYS, false>(o[0], tile, [&](uint32_t (&p)[4], int step, int) {
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const float *pair = x[0][2 * step + i / 2] + i % 2 * 2;
                    p[i] = pack_scaled_weights(pair[0], pair[1]);
                }
            });
        } else {
            add_values<T>(o, x, shared_address(from.v));
        }
    }

    // False if the tile is all holes.
    METHOD bool compute(const stage &from, typename F::warp_scores *all) {
        const unsigned holes = __ballot_sync(FULL_WARP, from.keys[lane_id() % KEYS] < 0);
        if (holes == FULL_WARP)
            return false;
        float x[1][N][4];
        multiply_keys(x, from);
        if (F::LATENT || blockDim.x > 32)
            add_other_warps(x[0], all);
        if (holes || a.score_mod)
            mask(x[0], from);
        if constexpr (F::IS_QUANTISED) // the units need weights of at most 1
            state.step<true>(x[0], {a.factor, 0}, [&](int half, float by) { units.shrink(half, by); });
        else
            state.step(x[0], {a.factor, a.headroom}, o[0]);
        multiply_values(x, from);
        return true;
    }

    // Into the output, or from that row on into a partial result. The halves take turns in the first one's
    // registers, since this code lies past what a launch prefetches.
    METHOD void finish(bool is_poisoned, int partial_at) {
        const int first = CHANNELS / 4 * warp + first_quad(F::IS_QUANTISED);
        if constexpr (F::IS_QUANTISED)
            scale_rows(o[0], 0, units.from_units(0)), scale_rows(o[0], 1, units.from_units(1));
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            const auto x = partial_of<F::IS_QUANTISED>(o[0], 0, state.row_max[0],
                                                       quad_sum(is_poisoned ? NAN : state.row_sum[0]));
            state.row_max[0] = state.row_max[1], state.row_sum[0] = state.row_sum[1];
#pragma unroll
            for (float (&columns)[4] : o[0])
                columns[0] = columns[2], columns[1] = columns[3];
            const bool exists = lane_row(half) < rows();
            row_target target =
                exists ? target_of(a.p, s.index, s.q_start + query, head_of(half)) : row_target{};
            if (has_prior(a.p))
                __syncthreads(); // the LSE's writer waits until every warp has read the prior's
            if (!exists)
                continue;
            target.v_descale = F::IS_QUANTISED ? rapt_descale(&a.p.cache.v.descale, s.index, kv_head) : 1;
            if (partial_at < 0)
                write_quads(a, target, first, 4, x, a.factor);
            else
                write_partial(a, partial_at + lane_row(half), target, first, 4, x);
        }
    }
};

template <typename F>
static __global__ void __launch_bounds__(32 * MAX_WARPS, 2)
    rapt_sparse_kernel(const __grid_constant__ sparse_params d) {
    extern __shared__ __align__(128) char memory[];
    const attention_params &a = d.a;
    const rapt_attention &p = a.p;
    const int warp = warp_id(), warps = (int)blockDim.x / 32;
    typename F::stage *ring = (typename F::stage *)memory + warp * F::STAGES;
    auto *scores = (typename F::warp_scores *)((typename F::stage *)memory + warps * F::STAGES);
    const rapt_sparse_block own = rapt_sparse_block_of(&d.grid, (int)blockIdx.x);
    const int kv_head = own.kv_head, split = own.split;
    pdl_wait_and_launch_dependents();

    rapt_sequence s;
    int query = 0;
    const bool exists = d.grid.tokens && d.finder.find(p, own.token, s, query);
    if (__any_sync(FULL_WARP, exists)) {
        const rapt_choice choice = rapt_choice_of(&p, &s, query, kv_head);
        sparse_warp<F> w(d, s, choice, query, kv_head, kv_head * p.group + own.first_row, warp);
        const int step = d.grid.splits * F::KEYS;
        int index = split * F::KEYS + (lane_id() % F::KEYS ^ (F::LATENT ? 8 * warp : 0)); // of `entry`
        pending_entry entry = find_entry(p, choice, index, true);
        w.load_queries();
        const int tiles = recomputed_uniform((used_count(p, choice) + step - 1 - split * F::KEYS) / step);
        bool is_poisoned = false;
        int key = -1, parity = 0;
        cache_slot slot = {0, 0, -1};
        // Loads return in order, so those for later tiles go ahead of the copies.
        const auto load_tile = [&](int tile, typename F::stage &to) {
            const int loaded_key = key;
            is_poisoned |= !check_slot(a, s.index, slot);
            const auto k = w.locate(false, slot), v = w.locate(true, slot);
            key = check_entry(a, s.index, choice, entry, index, [&] { is_poisoned = true; });
            slot = find_slot(a, s.row, s.k_start + key, key >= 0);
            const bool has_more = tile + 2 < tiles;
            entry = find_entry(p, choice, index += has_more ? step : 0, has_more);
            w.load(to, loaded_key, k, v);
            cp_async_commit();
        };
#pragma unroll 1
        for (int tile = -1; tile < F::STAGES; tile++)
            load_tile(tile, ring[rapt_max(tile, 0)]);
        w.begin();
#pragma unroll 1
        for (int tile = 0, at = 0; tile < tiles; tile++, at = at + 1 == F::STAGES ? 0 : at + 1) {
            cp_async_wait<F::STAGES - 1>();
            __syncwarp(); // each lane waits for the others' copies
            parity ^= w.compute(ring[at], scores + parity * warps);
            __syncwarp(); // and the next copies for the others' reads
            load_tile(tile + F::STAGES, ring[at]);
        }
        w.finish(__any_sync(FULL_WARP, is_poisoned), d.grid.splits > 1 ? 16 * (int)blockIdx.x : -1);
    }
    if (warp == 0)
        fill_empty_rows(a, (int)blockIdx.x, (int)gridDim.x);
}

template <typename Format, int D>
struct sparse_launcher {
    static cudaError_t run(const sparse_params &d, const launch_site &site) {
        const rapt_launch &l = site.route.decode;
        return launch<rapt_sparse_kernel<form<Format, D == RAPT_LATENT_DIM>>>(site, site.route.schedule.workers,
                                                                              32 * l.warps, l.shared_bytes, d);
    }
};

cudaError_t launch_sparse(const attention_params &a, const launch_site &site) {
    const rapt_attention &p = a.p;
    const sparse_params d = {a, rapt_sparse_grid_of(&p, &site.route), query_finder::of(p),
                             a.softcap > 0 ? a.scale / a.softcap : 0};
    return specialise<sparse_launcher, 512, RAPT_LATENT_DIM>(p.cache.v.rows.dtype, site.route.decode.dim, d,
                                                             site);
}
