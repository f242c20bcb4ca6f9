// Attention for sequences with many queries, with mma.sync: a block takes one tile of a KV head's rows through
// the keys that they see. K and V have one buffer each, and each is refilled while the other is in use.
#include "cuda/attention/empty_rows.cuh"
#include "cuda/attention/output.cuh"
#include "cuda/attention/prefill_mma/bias.cuh"
#include "cuda/attention/products.cuh"
#include "cuda/cache/dequantise_tile.cuh"
#include "cuda/cache/pages.cuh"
#include "plan/schedule/row_tiles.h"

constexpr int WARPS = 4, KEYS = 64, WARP_KEYS = KEYS / WARPS;

// Two tiles of 16 rows for each warp halve the reads of shared memory, where the registers allow it.
template <int D, bool BIASED>
constexpr int WARP_TILES = D <= 128 && !BIASED ? 2 : 1;

template <int M>
constexpr int ROWS = 16 * M * WARPS;

// Null past the sequence's last row.
DEVICE char *row_address(const attention_params &a, const rapt_view &view, const rapt_sequence &s, int kv_head,
                         int r) {
    const rapt_query_row row = rapt_query_of_row(&a, kv_head, r);
    return row.query < s.q_len ? rapt_at(&view, s.index, s.q_start + row.query, row.head) : nullptr;
}

// By a warp, for one of the lane's rows. Its factor, its sum and its LSE become those of both.
template <int N>
DEVICE void add_prior(const attention_params &a, const rapt_sequence &s, int kv_head, int r, float (&o)[N][4],
                      int half, float &by, float &sum, float &lse) {
    const float *prior_lse = (const float *)row_address(a, a.p.prior_lse, s, kv_head, r);
    const rapt_prior_shares shares = rapt_share_with_prior(&lse, prior_lse ? *prior_lse : -INFINITY);
    __syncwarp(); // the LSE's writer waits for its readers
    if (shares.prior == 0)
        return;
    const char *row = row_address(a, a.p.prior_out, s, kv_head, r);
    by = sum == 0 ? 0 : by * shares.own;
#pragma unroll
    for (int n = 0; n < N; n++) {
        const float2 prior =
            load_pair(row, a.p.prior_out.dtype, 8 * n + lane_column(), 8 * n < a.p.cache.dim_v);
        o[n][2 * half] = with_prior(o[n][2 * half], by, prior.x, shares.prior);
        o[n][2 * half + 1] = with_prior(o[n][2 * half + 1], by, prior.y, shares.prior);
    }
    by = sum = 1;
}

// Through the warp's own rows of Q's tile, so that global memory gets whole rows.
template <typename T, int D, bool BIASED, int M>
DEVICE void write_rows(const attention_params &a, const rapt_sequence &s, int kv_head, int tile_row,
                       float (&o)[M][D / 8][4], const online_softmax (&state)[M], bool poisoned, float descale,
                       uint32_t q_tile) {
    const int first = 16 * M * warp_id();
#pragma unroll
    for (int i = 0; i < 2 * M; i++) {
        const int m = i / 2, half = i % 2, r = first + 16 * m + lane_row(half);
        float sum = poisoned ? NAN : quad_sum(state[m].row_sum[half]);
        const float sink = rapt_sink(&a.p, rapt_query_of_row(&a, kv_head, tile_row + r).head);
        float row_lse = finish_row(a, a.factor, state[m].row_max[half], sum, sink),
              by = __fdividef(1, sum) * descale;
        row_lse = BIASED && isinf(row_lse) && sum != 0 ? state[m].row_max[half]
                                                       : row_lse; // in base 2, a bias may overflow
        if (has_prior(a.p))
            add_prior(a, s, kv_head, tile_row + r, o[m], half, by, sum, row_lse);
        if (const char *gate = a.p.gate.dtype ? row_address(a, a.p.gate, s, kv_head, tile_row + r) : nullptr)
            gate_row(is_half<T> ? RAPT_FLOAT16 : RAPT_BFLOAT16, gate, a.p.cache.dim_v, o[m], half, by);
#pragma unroll
        for (int n = 0; n < D / 8; n++)
            store_shared(q_tile + chunk_offset<ROWS<M>>(r, n) + 2 * lane_column(),
                         sum == 0 ? 0 : pack<T>(o[m][n][2 * half] * by, o[m][n][2 * half + 1] * by));
        float *lse = a.p.lse.data ? (float *)row_address(a, a.p.lse, s, kv_head, tile_row + r) : nullptr;
        if (lse && lane_column() == 0)
            *lse = row_lse;
    }
    __syncwarp(); // each lane waits for the others' columns
    scatter_rows<ROWS<M>, D, 16 * M>(
        q_tile, first, row_address(a, a.p.out, s, kv_head, tile_row + first + lane_id()), a.p.cache.dim_v);
}

// Codes are widened to T, the type of the output.
template <typename F, typename T, int D, bool BIASED>
static __global__ void __launch_bounds__(32 * WARPS, 2)
    rapt_sm80_prefill_kernel(const __grid_constant__ attention_params a) {
    constexpr int M = WARP_TILES<D, BIASED>;
    extern __shared__ __align__(128) char tiles[];
    const uint32_t q_tile = shared_address(tiles), k_tile = q_tile + TILE_BYTES<ROWS<M>, D>;
    const uint32_t v_tile = k_tile + TILE_BYTES<KEYS, D>;
    const rapt_attention &p = a.p;
    const int warp = warp_id(), warp_row = 16 * M * warp;

    pdl_wait_and_launch_dependents();
    if (warp == 0)
        fill_empty_rows(a, (int)blockIdx.x, (int)gridDim.x);

    __shared__ rapt_row_tile work; // the loop has no registers to spare for it
    if (threadIdx.x == 32)
        work = rapt_row_tile_of(&a, ROWS<M>, (int)blockIdx.x, (int)gridDim.x);
    __syncthreads(); // all wait for the work
    if (!work.exists)
        return;
    const rapt_sequence &s = work.s;
    const rapt_range &keys = work.keys, &common = work.common;
    const int &kv_head = work.kv_head, &tile_row = work.first_row;

    const auto row_in_tile = [&](int m, int half) {
        const rapt_query_row row =
            rapt_query_of_row(&a, kv_head, recomputed(tile_row + warp_row + 16 * m) + lane_row(half));
        return rapt_score_row_of(&p, &s, row.query, row.head);
    };
    const auto row_of = [&](int half) { return row_in_tile(0, half); };
    bias_tile<WARPS, KEYS> bias = {};
#pragma unroll
    for (int half = 0; half < 2 && BIASED; half++) {
        const rapt_query_row row = rapt_query_of_row(&a, kv_head, tile_row + warp_row + lane_row(half));
        bias.rows[half] = row.query < s.q_len ? rapt_bias_row(&p, &s, row.query, row.head) : nullptr;
    }
    const auto next_tile = [&](int key) {
        if constexpr (BIASED)
            return bias.find_shown<T>(a, common, key, keys.end, row_of);
        else
            return key;
    };
    const auto find = [&](int first_key) {
        const int offset = warp * WARP_KEYS + lane_id(), key = first_key + offset;
        return find_slot(a, s.row, s.k_start + key,
                         lane_id() < WARP_KEYS &&
                             (BIASED
                                  ? bias.shown >> offset & 1
                                  : key >= keys.begin && key < keys.end &&
                                        (!p.tree.width || rapt_tree_shows(work.tree_start, work.tree, key))));
    };
    const auto load = [&](uint32_t to, const rapt_kv &kv, int dim, cache_slot slot) {
        gather_rows<KEYS, D, WARP_KEYS, F::bytes(1)>(to, warp * WARP_KEYS, slot_address(kv, slot, kv_head),
                                                     dim);
        cp_async_commit();
    };
    const auto await = [&](uint32_t tile) {
        cp_async_wait<0>();
        widen_gathered<F, T, KEYS, D, WARP_KEYS>(tile, warp * WARP_KEYS);
    };
    // Under batch invariance a key has the same place in its tile, whichever rows see it.
    int next_key =
        next_tile(!BIASED && p.batch_invariant && keys.begin < keys.end ? keys.begin & -KEYS : keys.begin);
    cache_slot slot = find(next_key);
    const char *query = row_address(a, p.q, s, kv_head, tile_row + warp_row + lane_id());
    if (F::has_codes(p.q)) {
        gather_rows<ROWS<M>, D, 16 * M, F::bytes(1)>(q_tile, warp_row, query, p.cache.dim);
        cp_async_commit();
        cp_async_wait<0>();
        widen_gathered<F, T, ROWS<M>, D, 16 * M>(q_tile, warp_row);
    } else {
        gather_rows<ROWS<M>, D, 16 * M>(q_tile, warp_row, query, p.cache.dim);
    }
    bool legal = check_slot(a, s.index, slot);
    load(k_tile, p.cache.k, p.cache.dim, slot);

    float o[M][D / 8][4];
    online_softmax state[M];
#pragma unroll
    for (int m = 0; m < M; m++)
        clear(o[m]), state[m] = online_softmax::empty();
    const tile_cursor<ROWS<M>> q_cursor(q_tile, warp_row + lane_id() % 16, lane_id() / 16);

#pragma unroll 1
    for (int key = next_key; key < keys.end; key = next_key) {
        await(k_tile);
        __syncthreads(); // all wait for K's copies, and V's copies for the readers of the last V
        load(v_tile, p.cache.v, p.cache.dim_v, slot);
        if constexpr (!BIASED)
            slot = find(next_key = key + KEYS);

        float scores[M][KEYS / 8][4];
#pragma unroll
        for (int m = 0; m < M; m++)
            clear(scores[m]);
#pragma unroll
        for (int step = 0; step < D / 16; step++) {
            uint32_t q[M][4];
#pragma unroll
            for (int m = 0; m < M; m++)
                ldmatrix(q[m], q_cursor.at(16 * m, 2 * step));
            add_scores<T>(scores, q, k_tile, step);
        }

        const auto descale_scores = [&] {
            const float descale = rapt_descale(&p.cache.k.descale, s.index, kv_head) *
                                  rapt_descale(&p.q_descale, s.index, kv_head);
#pragma unroll
            for (int i = 0; i < 2 * M; i++)
                scale_rows(scores[i / 2], i % 2, descale);
        };
        if constexpr (BIASED) {
            if constexpr (F::IS_QUANTISED)
                descale_scores();
            bias.apply(scores[0], a, key, row_of);
            slot = find(next_key = next_tile(key + KEYS));
        }

        await(v_tile);
        __syncthreads(); // all wait for V's copies, and K's copies for the readers of this K
        if (next_key < keys.end) {
            legal &= check_slot(a, s.index, slot);
            load(k_tile, p.cache.k, p.cache.dim, slot);
        }
        if constexpr (F::IS_QUANTISED && !BIASED)
            descale_scores();
        if (!BIASED && (a.score_mod || key < common.begin || key + KEYS > common.end)) {
#pragma unroll
            for (int m = 0; m < M; m++)
                mask_scores(scores[m], a, a.score_mod, common, keys.end, key,
                            [&](int half) { return row_in_tile(m, half); });
        }
#pragma unroll
        for (int m = 0; m < M; m++)
            state[m].step(scores[m], {a.factor, 0}, o[m]);
        add_values<T>(o, scores, v_tile);
    }

    cp_async_wait<0>();                             // Q's, if there was no key
    const bool poisoned = __syncthreads_or(!legal); // all learn of any warp's bad page
    write_rows<T, D, BIASED>(a, s, kv_head, tile_row, o, state, poisoned,
                             F::IS_QUANTISED ? rapt_descale(&p.cache.v.descale, s.index, kv_head) : 1, q_tile);
}

template <typename F, int D, bool BIASED>
static cudaError_t launch_tiles(const attention_params &a, const launch_site &site) {
    constexpr int M = WARP_TILES<D, BIASED>, BYTES = RAPT_SM80_PREFILL_BYTES(D, BIASED);
    static_assert(BYTES == TILE_BYTES<ROWS<M>, D> + 2 * TILE_BYTES<KEYS, D>);
    const int64_t blocks = rapt_tile_count(&a.p.queries, a.p.batch, a.p.group, ROWS<M>) * a.p.cache.kv_heads;
    if constexpr (F::IS_QUANTISED) {
        if (a.p.out.dtype == RAPT_BFLOAT16)
            return launch<rapt_sm80_prefill_kernel<F, __nv_bfloat16, D, BIASED>>(site, blocks, 32 * WARPS,
                                                                                 BYTES, a);
    }
    return launch<rapt_sm80_prefill_kernel<F, typename F::operand, D, BIASED>>(site, blocks, 32 * WARPS, BYTES,
                                                                               a);
}

template <typename F, int D>
struct prefill_launcher {
    static cudaError_t run(const attention_params &a, const launch_site &site) {
        constexpr int COARSE_D = D <= 64 ? 64 : D <= 128 ? 128 : 256; // as in the route
        return rapt_has_bias(&a.p) ? launch_tiles<F, COARSE_D, true>(a, site)
                                   : launch_tiles<F, (F::IS_QUANTISED ? COARSE_D : D), false>(a, site);
    }
};

cudaError_t launch_prefill_mma(const attention_params &a, const launch_site &site) {
    return specialise<prefill_launcher, 64, 96, 128, 192, 256>(a.p.cache.k.rows.dtype, site.route.prefill.dim,
                                                               a, site);
}
