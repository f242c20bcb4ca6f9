// A work tile's rows on their way in and out. A warp takes a row at a time, as in cache/hadamard.cuh.
#pragma once

#include "cuda/attention/decode_small_mma/layout.cuh"
#include "cuda/cache/hadamard.cuh"

template <typename F>
struct tile_rows {
    const small_params &d;
    const rapt_decode_job &j;
    char *memory; // the rings, the queries, and the rows
    int warp;

    METHOD char *query(int r) const { return memory + d.ring_bytes + r * d.records.q_pitch; }
    METHOD tile_row &row(int r) const { return ((tile_row *)query(1 << d.schedule.rows_log2))[r]; }
    METHOD int padded_rows() const { return (j.rows + F::ROWS - 1) & -F::ROWS; }
    METHOD new_rows<F> added() const { return {d, j, memory}; }

    METHOD rapt_entry_row row_at(int r) const {
        return rapt_row_of_entry(&d.a, d.prefix.plan, &j.e, j.kv_head, j.first_row + rapt_min(r, j.rows - 1));
    }

    // As they are. Rows past the work tile's last get zeros.
    METHOD void load_queries() const {
        const rapt_attention &p = d.a.p;
#pragma unroll 1
        for (int r = warp; r < padded_rows(); r += block_warps()) {
            const rapt_entry_row own = row_at(r);
            const auto load = [&](const rapt_record_side &side, const rapt_view &view, int dim) {
                const int bytes = r < j.rows && own.query < own.s.q_len ? dim * rapt_dtype_bytes(p.q.dtype) : 0;
#pragma unroll 1
                for (int at = 16 * lane_id(); at < 64 * side.blocks; at += 512)
                    cp_async(shared_address(query(r)) + side.q_at + at, rapt_row_in(&view, own) + at,
                             at < bytes);
            };
            load(d.records.k, p.q, p.cache.dim);
            if (p.qv.dtype)
                load(d.records.v, p.qv, p.cache.dim_v);
        }
    }

    METHOD void describe(int r) const {
        const rapt_attention &p = d.a.p;
        const rapt_entry_row own = row_at(r);
        const int query = rapt_min(own.query, own.s.q_len - 1);
        const float q_descale = rapt_descale(&p.q_descale, own.s.index, j.kv_head),
                    v_descale = rapt_descale(&p.cache.v.descale, own.s.index, j.kv_head) * unit_of(p.cache.v);
        tile_row mine = {d.prefix.target(p, j.e, own), rapt_visible(&p, &own.s, query, query),
                         q_descale * rapt_descale(&p.cache.k.descale, own.s.index, j.kv_head) *
                             unit_of(p.cache.k),
                         q_descale * v_descale};
        mine.target.v_descale = v_descale;
        prefetch_gate(p, mine.target);
        if (d.a.score_mod) {
            mine.tree = rapt_tree_bits(&p, &own.s, query, query), mine.tree_start = rapt_tree_start(&p, &own.s);
            mine.q_pos = rapt_q_pos(&p, &own.s, query), mine.slope = slope_of(d.a, own.s.index, own.head);
        }
        row(r) = mine;
    }

    // Rotates a query in place.
    METHOD void prepare_query(char *at, const rapt_record_side &side, const rapt_kv &kv) const {
        constexpr int QUADS = (F::DIM + 127) / 128;
        const int dtype = d.a.p.q.dtype;
        float4 x[QUADS];
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            const int index = rapt_min(32 * i + lane_id(), 8 * side.blocks - 1);
            uint2 pairs = ((const uint2 *)at)[index];
            if (dtype == quantised_queries::DTYPE) {
                const uint32_t codes = ((const uint32_t *)at)[index];
                pairs = {quantised_queries::widen(codes), quantised_queries::widen(codes, true)};
            }
            const octet wide = widen_octet({pairs.x, pairs.y}, dtype == RAPT_BFLOAT16);
            x[i] = {wide.x[0], wide.x[1], wide.x[2], wide.x[3]};
        }
        if (kv.format.rotation)
            rotate_quads(x, kv.format.rotation, false);
        write_query(x, at, side, kv);
    }

    // With each block's channels in the order in which unpack() gives a key's.
    template <int QUADS>
    METHOD void write_query(const float4 (&x)[QUADS], char *at, const rapt_record_side &side,
                            const rapt_kv &kv) const {
        const int bits = kv.format.bits, quad = lane_id() % 8;
        __syncwarp(); // the writers wait for the readers
        const int first = bits == 4   ? quad / 2 * 8 + quad % 2
                          : bits == 8 ? quad % 4 * 8 + quad / 4 * 4
                                      : quad % 2 * 16 + quad / 2 * 2;
        const int odd = bits == 16 ? 1 : 2, upper = bits == 4 ? 4 : bits == 8 ? 1 : 8;
#pragma unroll
        for (int i = 0; i < 2 * QUADS; i++) {
            const int block = i / 2 * 4 + lane_id() / 8;
            const float2 pair = i % 2 ? float2{x[i / 2].z, x[i / 2].w} : float2{x[i / 2].x, x[i / 2].y};
            uint16_t *to = (uint16_t *)at + 32 * block + first + i % 2 * upper;
            uint32_t high, low;
            split_pair<__nv_bfloat16>(high, low, pair.x, pair.y);
            high = !F::IS_LEAN && kv.rows.dtype == RAPT_FLOAT16 ? pack<__half>(pair.x, pair.y) : high;
            if (block < side.blocks)
                to[0] = (uint16_t)high, to[odd] = (uint16_t)(high >> 16);
            if (block < side.blocks && d.records.q_rest)
                to[d.records.q_rest / 2] = (uint16_t)low,
                                      to[d.records.q_rest / 2 + odd] = (uint16_t)(low >> 16);
        }
    }

    // By the team's first warp, for a tile that has come.
    METHOD void put_new_keys(char *tile, int tile_key) const {
        const rapt_range tokens = added().tokens_in(tile_key);
        const int lane = fresh_lane();
#pragma unroll 1
        for (int i = 2 * tokens.begin; i < 2 * tokens.end; i++) {
            const rapt_record_side side = i & 1 ? d.records.v : d.records.k;
            const int token = i >> 1, kind = new_rows<F>::KEY + (i & 1);
            char *record = tile + (added().first_key() + token - tile_key) * d.records.pitch;
            if (16 * lane < side.bytes)
                ((uint4 *)(record + side.at))[lane] = ((const uint4 *)added().input(token, kind))[lane];
            if (4 * lane < side.scale_bytes)
                ((int *)(record + side.scales_at))[lane] = ((const int *)added().scales(token, kind))[lane];
        }
    }

    METHOD void prepare_queries() const {
        if constexpr (F::APPENDS) {
            added().prepare(
                warp, [&](int r, int index) { return (const uint2 *)query(r) + index; },
                [&](const auto &x, int r) { write_query(x, query(r), d.records.k, d.a.p.cache.k); });
            return;
        }
        __syncwarp(); // each lane waits for the others' copies
#pragma unroll 1
        for (int r = warp; r < padded_rows(); r += block_warps()) {
#pragma unroll 1
            for (int is_v = 0; is_v <= !!d.a.p.qv.dtype; is_v++) {
                const rapt_record_side side = is_v ? d.records.v : d.records.k;
                prepare_query(query(r) + side.q_at, side,
                              is_v ? rapt_kv{d.a.p.cache.v} : rapt_kv{d.a.p.cache.k});
            }
        }
    }

    // In the rings' place. The rows of a team lie together.
    METHOD float4 *staged(int team, int r) const {
        return (float4 *)(memory + ((team << d.schedule.rows_log2) + r) * F::STAGED_BYTES);
    }

    // By a warp, for its rows and blocks from these on.
    METHOD void stage(const typename F::outputs &o, const online_softmax (&state)[F::ROW_TILES], int team,
                      int first_row, int first_block, bool is_poisoned) const {
#pragma unroll
        for (int i = 0; i < 2 * F::ROW_TILES; i++) {
            const int n = i / 2, odd = i % 2, r = first_row + 8 * n + lane_column() + odd;
            float sum = state[n].row_sum[odd];
            add_lane(sum, 4), add_lane(sum, 8), add_lane(sum, 16);
            if (r >= j.rows)
                continue;
            float4 *to = staged(team, r) + lane_id() / 4;
            if (lane_id() < 4 && !first_block)
                *(float2 *)(to + F::DIM_V / 4) = {state[n].row_max[odd], is_poisoned ? NAN : sum};
#pragma unroll
            for (int block = 0; block < F::BLOCKS; block++)
                to[8 * (first_block + block)] = {o[2 * block][n][odd], o[2 * block][n][2 + odd],
                                                 o[2 * block + 1][n][odd], o[2 * block + 1][n][2 + odd]};
        }
    }

    // Brings a row's channels from the order of unpack() into their own.
    template <int QUADS>
    METHOD void order_channels(float4 (&x)[QUADS], float4 *through) const {
        const int bits = d.a.p.cache.v.format.bits, odd = bits == 8 ? 1 : 8;
        if (bits == 4)
            return;
        __syncwarp(); // the writers wait for the row's readers
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            float *to = (float *)through + 128 * i + lane_id() / 8 * 32 + lane_id() % 8 * (bits == 8 ? 2 : 1);
            if (4 * lane_id() < F::DIM_V)
                to[0] = x[i].x, to[odd] = x[i].y, to[16] = x[i].z, to[16 + odd] = x[i].w;
        }
        __syncwarp(); // and the readers for them
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            x[i] = through[32 * i + lane_id() % (F::DIM_V / 4)];
    }

    // Combines the teams' results, into the output or into a partial result.
    METHOD void finish(int partial_at) const {
        constexpr int QUADS = (F::DIM_V + 127) / 128;
        const int teams = rapt_min(block_warps() >> d.team_log2, j.keys / F::KEYS), lane = fresh_lane();
#pragma unroll 1
        for (int r = warp; r < j.rows; r += block_warps()) {
            const float2 own =
                lane < teams ? *(float2 *)(staged(lane, r) + F::DIM_V / 4) : float2{-INFINITY, 0};
            partial<QUADS> x = {{}, max_of_lanes(own.x, 1, 32)};
            const float weight = rapt_split_weight(own.x, x.row_max, d.a.factor),
                        sum = __fmul_rn(weight, own.y);
#pragma unroll(QUADS > 1 ? 1 : 4)
            for (int team = 0; team < teams; team++) {
                const float by = __shfl_sync(FULL_WARP, weight, team);
                x.row_sum = __fadd_rn(x.row_sum, __shfl_sync(FULL_WARP, sum, team));
#pragma unroll
                for (int i = 0; i < QUADS; i++)
                    add_weighted(x.o[i], by, staged(team, r)[32 * i + lane % (F::DIM_V / 4)]);
            }
            order_channels(x.o, staged(0, r));
            if (d.a.p.cache.v.format.rotation)
                rotate_quads(x.o, d.a.p.cache.v.format.rotation, true);
            if (partial_at < 0)
                write_quads<!F::APPENDS>(d.a, row(r).target, lane, 32, x, d.a.factor);
            else
                write_partial(d.a, partial_at + r, row(r).target, lane, 32, x);
        }
    }
};
