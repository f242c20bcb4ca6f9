// Decode over caches of 4 and 8 bits, in any pair of formats. docs/internals/decode.md has the reasons.
//
// A block takes its splits one after another, and its teams take a split's tiles in turn. A team is the warps
// that have all the work tile's rows. It has a ring of its own, and meets the others only at the split's end.
#include "cuda/attention/decode/scheduler.cuh"
#include "cuda/attention/decode_small_mma/loader.cuh"
#include "cuda/attention/decode_small_mma/products.cuh"
#include "cuda/attention/decode_small_mma/rows.cuh"

template <typename F>
struct split {
    static constexpr int M = F::KEY_TILES, N = F::ROW_TILES;
    using scores = typename F::scores;

    const small_params &d;
    const rapt_decode_job &j;
    const tile_rows<F> rows;
    tile_loader<F> loader;
    rapt_range *needed; // see run_jobs()
    cache_slot guess;

    METHOD int teams() const { return loader.teams(); }
    METHOD int team() const { return rows.warp >> d.team_log2; }
    METHOD int first_row() const { return (int)((unsigned)loader.member / F::PARTS) * F::ROWS; }
    // The last part may be the longest, so it falls to another scheduler in each team.
    METHOD int part() const { return (int)((unsigned)(rows.warp + team()) % F::PARTS); }
    METHOD char *stage_at(int stage) const {
        return rows.memory + (team() * d.stages + stage) * F::KEYS * d.records.pitch;
    }
    METHOD const tile_row &own_row(int n, int odd) const {
        return rows.row(first_row() + 8 * n + lane_column() + odd);
    }
    METHOD void team_sync() const {
        F::PARTS > 1 || d.team_log2 ? bar_sync(1 + team(), 32 << d.team_log2) : __syncwarp();
    }

    METHOD void start(bool has_guess, bool waits) {
        loader.begin(team(), has_guess, guess);
        if (waits)
            pdl_wait_and_launch_dependents();
        rows.load_queries();
        if constexpr (F::APPENDS)
            rows.added().load(rows.warp);
        cp_async_commit();
        if ((int)threadIdx.x < rows.padded_rows())
            rows.describe((int)threadIdx.x);
    }

    METHOD void scale_rows(scores &s, bool of_qv) const {
#pragma unroll
        for (int i = 0; i < 2 * N; i++) {
            const float by = of_qv ? own_row(i / 2, i % 2).qv_scale : own_row(i / 2, i % 2).q_scale;
#pragma unroll
            for (int key = 0; key < 2 * M; key++)
                s[key / 2][i / 2][key % 2 * 2 + i % 2] *= by;
        }
    }

    // It selects, so that NaN in a hidden key is lost.
    METHOD void mask(scores &s, const char *tile, int first_key) const {
        const attention_params &a = d.a;
#pragma unroll
        for (int i = 0; i < 2 * M; i++) {
            const int own = lane_id() / 4 + 8 * i;
            const int key = a.p.chosen.block
                                ? *(const int *)(tile + own * d.records.pitch + d.records.position_at)
                                : first_key + own;
            const int k_pos = a.score_mod && a.p.slopes.data
                                  ? rapt_k_pos(&a.p, &j.e.s, rapt_min(rapt_max(key, 0), j.e.s.k_len - 1))
                                  : 0;
#pragma unroll
            for (int r = 0; r < 2 * N; r++) {
                const tile_row &row = own_row(r / 2, r % 2);
                float &x = s[i / 2][r / 2][i % 2 * 2 + r % 2];
                bool is_seen = key >= row.keys.begin && key < row.keys.end;
                if (a.score_mod) {
                    x = a.softcap > 0 ? a.softcap * tanhf(x * d.scale_over_softcap) : x * a.scale;
                    x = fmaf(-row.slope, fabsf((float)(row.q_pos - k_pos)), x);
                    is_seen &= rapt_tree_shows(row.tree_start, row.tree, key);
                }
                x = is_seen ? x : -INFINITY;
            }
        }
    }

    // online_softmax's step, for rows that lie across the lanes with the same l % 4.
    METHOD void weigh(scores &s, online_softmax (&state)[N], typename F::outputs &o) const {
        const softmax_rule rule = {d.a.factor, d.a.headroom};
        float largest[2 * N];
        bool moves = false;
#pragma unroll
        for (int r = 0; r < 2 * N; r++) {
            largest[r] = s[0][r / 2][r % 2];
#pragma unroll
            for (int i = 1; i < 2 * M; i++)
                largest[r] = fmaxf(largest[r], s[i / 2][r / 2][i % 2 * 2 + r % 2]);
            moves |= largest[r] > state[r / 2].row_max[r % 2] + rule.headroom;
        }
        if (__any_sync(FULL_WARP, moves)) {
#pragma unroll
            for (int r = 0; r < 2 * N; r++) {
                const float by = state[r / 2].update_max(r % 2, max_of_lanes(largest[r], 4, 32), rule);
#pragma unroll
                for (int i = 0; i < 4 * F::BLOCKS; i++)
                    o[i / 2][r / 2][i % 2 * 2 + r % 2] *= by;
            }
        }
#pragma unroll
        for (int r = 0; r < 2 * N; r++) {
            const float base = rapt_finite_max(state[r / 2].row_max[r % 2]);
#pragma unroll
            for (int i = 0; i < 2 * M; i++) {
                float &x = s[i / 2][r / 2][i % 2 * 2 + r % 2];
                x = rapt_quick_exp2((x - base) * rule.factor), state[r / 2].row_sum[r % 2] += x;
            }
        }
    }

    // In order, so that every part gets the same bits. They lie behind the rows.
    METHOD void add_other_parts(scores &s) const {
        float4 *all =
            (float4 *)&rows.row(1 << d.schedule.rows_log2) + (rows.warp & -F::PARTS) * 32 * M * N + lane_id();
#pragma unroll
        for (int i = 0; i < M * N; i++)
            all[32 * (part() * M * N + i)] = {s[i / N][i % N][0], s[i / N][i % N][1], s[i / N][i % N][2],
                                              s[i / N][i % N][3]};
        team_sync(); // the team waits for its parts. The next tile's writers wait at that tile's barrier
#pragma unroll
        for (int i = 0; i < M * N; i++) {
            float4 sum = all[32 * i];
#pragma unroll
            for (int other = 1; other < F::PARTS; other++)
                add_weighted(sum, 1, all[32 * (other * M * N + i)]);
            memcpy(s[i / N][i % N], &sum, sizeof sum);
        }
    }

    METHOD void compute(typename F::outputs &o, online_softmax (&state)[N], uint32_t &nans, const char *tile,
                        int first_key) const {
        const rapt_attention &p = d.a.p;
        const tile_products<F> products = {d, tile, nans, part() * F::BLOCKS};
        const uint32_t queries = shared_address(rows.query(first_row() + lane_id() / 4)) + 16 * (lane_id() % 4);
        scores s = {};
#pragma unroll 1
        for (int is_v = 0; is_v <= !!p.qv.dtype; is_v++) {
            scores part = {};
            products.add_scores(part, is_v ? rapt_record_side{d.records.v} : rapt_record_side{d.records.k},
                                is_v ? rapt_kv{p.cache.v} : rapt_kv{p.cache.k}, queries);
            scale_rows(part, is_v);
#pragma unroll
            for (int i = 0; i < 4 * M * N; i++)
                s[i / 4 / N][i / 4 % N][i % 4] =
                    (is_v ? s[i / 4 / N][i / 4 % N][i % 4] : -0.f) + part[i / 4 / N][i / 4 % N][i % 4];
        }
        if constexpr (F::PARTS > 1)
            add_other_parts(s);
        if (d.a.score_mod || p.chosen.block ||
            __any_sync(FULL_WARP, first_key < j.common.begin || first_key + F::KEYS > j.common.end))
            mask(s, tile, first_key);
        weigh(s, state, o);
        products.add_values(o, s);
    }

    // The first steps only fill the ring. They are part of the loop so that its code is there once: a launch
    // prefetches only 64 KB.
    METHOD void run(const int &partial_at) {
        online_softmax state[N];
        typename F::outputs o = {};
        uint32_t nans = 0;
        for (online_softmax &x : state)
            x = online_softmax::empty();
        const int tiles = recomputed_uniform(j.keys / F::KEYS);
        const bool has_rows = __any_sync(FULL_WARP, first_row() < j.rows);
        const int ahead = (d.stages - 1) * teams();
#pragma unroll 1
        for (int tile = team() - ahead, stage = 0; tile < tiles; tile += teams()) {
            if (tile >= 0)
                d.stages == 2 ? cp_async_wait<0>() : cp_async_wait<1>();
            team_sync(); // the team waits for this tile's copies, and for the last one's readers
            if (tile + ahead < tiles && loader.member < F::PARTS) {
                new_slots{d, rows.memory}.note_writers(needed, loader.slot, j.e.s,
                                                       loader.first_of(tile + ahead) + lane_id());
                loader.load(tile + ahead, stage_at(stage));
            }
            cp_async_commit();
            stage = stage + 1 == d.stages ? 0 : stage + 1;
            if constexpr (F::APPENDS) {
                if (tile >= rapt_max(tiles - 2, 0) && needed && // the new keys are the last
                    __any_sync(FULL_WARP,
                               d.a.p.append && loader.first_of(tile) + F::KEYS > rows.added().first_key())) {
                    if (!loader.member)
                        rows.put_new_keys(stage_at(stage), loader.first_of(tile));
                    team_sync(); // the team waits for the new keys
                }
            }
            if (tile >= 0 && has_rows) {
                compute(o, state, nans, stage_at(stage), loader.first_of(tile));
            } else if (tile >= 0 && F::PARTS > 1) {
                team_sync();
            } else if (tile == team() - ahead) {
                cp_async_wait<1>();
                rows.prepare_queries();
                __syncthreads(); // all wait for the queries and the rows
            }
        }
        // The output waits for the rings' readers, and all learn of any warp's bad page.
        const bool is_poisoned = __syncthreads_or(loader.is_poisoned || has_lost_nans(nans));
        rows.stage(o, state, team(), first_row(), part() * F::BLOCKS, is_poisoned);
        __syncthreads(); // all wait for every team's output
        rows.finish(partial_at);
    }
};

// Most sequences' keys start at the head of their own row, so a static split's first page ids need not wait for
// the length. While the scheduler works, the other warps ask L2 for those keys.
template <typename F>
DEVICE cache_slot guess_slot(const small_params &d, rapt_static_block own, int warp) {
    const rapt_attention &p = d.a.p;
    const int key = (own.split + (warp >> d.team_log2) * d.tile_step) * F::KEYS + lane_id();
    int length = p.length, unused = 0;
    load_words(length, unused, p.lengths.data + own.sequence * p.lengths.row, rapt_min(p.lengths.width, 4));
    const cache_slot guess = find_slot(d.a, own.sequence, key, key < p.capacity && own.sequence < p.rows);
    if (threadIdx.x + 32 < blockDim.x && key < length && length <= p.mask.left &&
        own.work_tile < p.cache.kv_heads)
        prefetch_key(d, guess, own.work_tile, warp & ((1 << d.team_log2) - 1));
    return guess;
}

template <typename F>
static __global__ void __maxnreg__(F::REGISTERS)
    rapt_small_decode_kernel(const __grid_constant__ small_params given) {
    extern __shared__ __align__(128) char memory[];
    __shared__ control c;
    const small_params d = params_in<F>(given);
    const rapt_attention &p = d.a.p;
    const int warp = warp_id();
    cache_slot guess = {};
    begin_block<F>(d, c, d.sparse, memory, [&](rapt_static_block own) {
        if constexpr (F::IS_LEAN)
            guess = guess_slot<F>(d, own, warp);
        else
            prefetch_table(p, own.sequence, (int)threadIdx.x);
    });
    run_jobs<F>(d, c, [&](const rapt_decode_job &j, rapt_range *needed) {
        const uint64_t tree = p.tree.width && j.keys ? tree_of_sequence(p, j.e.s) : 0;
        const cache_slot first = guess;
        guess = {}; // it is for the first job alone, and the main loop needs its registers
        return split<F>{
            d, j, {d, j, memory, warp}, {d, j, c.choice, tree, warp & ((1 << d.team_log2) - 1)}, needed, first};
    });
    end_block<F>(d, c);
}

template <typename K, typename V, int D, int ROW_TILES>
static cudaError_t launch_form(const small_params &d, const launch_site &site) {
    // Where teams pass barriers of their own, racecheck loses track of the block's, even in a kernel that only
    // writes, waits and reads. So under RAPT_RACECHECK such a block has one team.
    const int warps = site.device->is_racechecked && d.team_log2 ? 1 << d.team_log2 : site.route.decode.warps;
    if constexpr (K::DTYPE && D * ROW_TILES <= 256) { // as in the route
        if (site.route.decode.appends)
            return launch_decode_form<rapt_small_decode_kernel<form<K, V, D, ROW_TILES, true>>>(d, site, warps);
    }
    return launch_decode_form<rapt_small_decode_kernel<form<K, V, D, ROW_TILES>>>(d, site, warps);
}

// As in the route, the narrowest and the widest heads have only the taller form.
template <typename K, typename V>
static cudaError_t launch_size(const small_params &d, const launch_site &site) {
    const rapt_launch &l = site.route.decode;
    if constexpr (is_same<K, V>) {
        if (l.dim == RAPT_LATENT_DIM)
            return launch_form<K, V, RAPT_LATENT_DIM, 2>(d, site);
    }
    if constexpr (!is_same<K, any_format>) {
        if (l.rows > 8)
            return l.dim == 64    ? launch_form<K, V, 64, 2>(d, site)
                   : l.dim == 128 ? launch_form<K, V, 128, 2>(d, site)
                                  : launch_form<K, V, 256, 2>(d, site);
    }
    return l.dim == 128 ? launch_form<K, V, 128, 1>(d, site) : launch_form<K, V, 256, 1>(d, site);
}

cudaError_t launch_small_decode(const attention_params &a, const launch_site &site) {
    const rapt_route &r = site.route;
    const rapt_launch &l = r.decode;
    const small_params d = {decode_params_of(a, r),
                            rapt_records_of(&a.p),
                            r.schedule.rows_log2 - rapt_ceil_log2(l.rows) +
                                rapt_ceil_log2(RAPT_SMALL_PARTS(l.dim)),
                            l.ring_bytes,
                            rapt_sparse_grid_of(&a.p, &r),
                            a.softcap > 0 ? a.scale / a.softcap : 0,
                            rapt_has_runs(&a.p)};
    const int k = a.p.cache.k.rows.dtype, v = a.p.cache.v.rows.dtype;
    return l.kernel == RAPT_SMALL_DECODE ? launch_size<any_format, any_format>(d, site)
           : a.p.q.dtype == RAPT_FLOAT16 ? launch_size<usual_format, usual_format>(d, site)
           : k == from_int4b::DTYPE      ? launch_size<from_int4b, from_int4b>(d, site)
           : k == from_nvfp4::DTYPE      ? launch_size<from_nvfp4, from_nvfp4>(d, site)
           : v == from_int4b::DTYPE      ? launch_size<from_int8, from_int4b>(d, site)
                                         : launch_size<from_int8, from_int8>(d, site);
}
