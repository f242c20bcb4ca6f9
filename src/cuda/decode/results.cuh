// From the crews' registers to the output: joined in the block, and through the workspace if the unit is
// shared.
#pragma once

#include "cuda/decode/layout.cuh"

constexpr int JOIN_BATCH = 18; // partial results that a thread loads at once

// Four columns of one row, over some of the keys. `o` is not yet divided by the sum.
struct quad_result {
    float4 o = {0, 0, 0, 0};
    float top = -INFINITY, sum = 0;
};

// Spelled out, because batch invariance needs the same bits wherever a unit's pieces are joined.
DEVICE void join(quad_result &into, const quad_result &x, float factor) {
    const float top = fmaxf(into.top, x.top), base = finite_top(top);
    const float keep = fast_exp2((into.top - base) * factor), weight = fast_exp2((x.top - base) * factor);
    const auto mix = [&](float old, float added) { return fmaf(old, keep, __fmul_rn(added, weight)); };
    into = {{mix(into.o.x, x.o.x), mix(into.o.y, x.o.y), mix(into.o.z, x.o.z), mix(into.o.w, x.o.w)},
            top,
            mix(into.sum, x.sum)};
}

template <typename F>
DEVICE void write_quad(const attention_params &a, const rapt_sequence &s, unit_rows rows, int r, int quad,
                       quad_result x) {
    const query_row row = query_of_row(a, rows.kv_head, rows.first + r);
    const float lse = close_row(a, row.head, x.top, x.sum);
    const float descale = F::IS_FP8 ? rapt_descale(&a.p.cache.v_descale, s.index, rows.kv_head) : 1;
    const auto pair = [&](float low, float high) {
        low = normalised(low, x.sum) * descale, high = normalised(high, x.sum) * descale;
        return F::IS_FP8 && a.p.dtype == RAPT_BFLOAT16 ? pack<__nv_bfloat16>(low, high)
                                                       : pack<typename F::operand>(low, high);
    };
    if (4 * quad < a.p.cache.dim_v)
        ((uint2 *)rapt_at(&a.p.out, s.index, s.q_start + row.query, row.head))[quad] = {pair(x.o.x, x.o.y),
                                                                                        pair(x.o.z, x.o.w)};
    if (quad == 0 && a.p.lse.data)
        *rapt_float_at(&a.p.lse, s.index, s.q_start + row.query, row.head) = lse;
}

template <typename F>
DEVICE float4 *partial_rows(const decode_params &d, int first_team, int index, int rows) {
    const rapt_partial_place place = rapt_partial_place_of(&d.dealing, first_team, index, rows);
    const int block = (place.team << d.team_log2) + member_of(d);
    return (float4 *)d.a.scratch->partials + (block * d.dealing.area_rows + place.row) * F::ROW_QUADS;
}

// Where a column of a crew's output lies in its stage, spread over the banks.
template <typename F>
DEVICE int staged_float(int row, int column) {
    return row % F::STAGED_ROWS * F::DIM_V + (column ^ (row % 8 * 8));
}

template <typename F>
DEVICE void stage_rows(float *staged, const float (&o)[F::COLUMNS / 8][4], int half, int first_column) {
#pragma unroll
    for (int n = 0; n < F::COLUMNS / 8; n += 2) {
        const float *even = o[n] + 2 * half, *odd = o[n + 1] + 2 * half;
        const auto at = [&](int column) {
            return &staged[staged_float<F>(lane_row(half), first_column + 8 * n + column)];
        };
        if constexpr (F::IS_FP8) {
            *(float4 *)at(2 * lane_column()) = {even[0], odd[0], even[1], odd[1]};
        } else {
            *(float2 *)at(lane_column()) = {even[0], even[1]};
            *(float2 *)at(8 + lane_column()) = {odd[0], odd[1]};
        }
    }
}

// What becomes of the joined rows of a piece.
template <typename F>
struct destination {
    const decode_params &d;
    const rapt_decode_work &w;
    const unit_rows rows;
    const bool is_first, is_last; // of its unit
    quad_result *running; // in shared memory: the join of the unit's earlier pieces, if all are this block's
    float4 *partial = nullptr;

    // Notes a shared unit for join_shared_units().
    METHOD destination(const decode_params &params, control &c, const rapt_piece &piece, quad_result *memory)
        : d(params), w(c.works[piece.work]), rows(rows_of(d, w, piece.unit)), is_first(piece.begin == 0),
          is_last(piece.end == w.tiles), running(memory) {
        if (!rapt_is_shared(&w, &c.run, &piece))
            return;
        const rapt_sharing sharing = rapt_sharing_of(&w, &c.run, team_of(d), &piece);
        partial = partial_rows<F>(d, sharing.first_team, sharing.index, rows.count);
        shared_unit &unit = c.shared[sharing.first_team == team_of(d)];
        if (threadIdx.x == 0)
            unit = {w.s, rows, sharing, unit.pieces_done + 1, false};
    }

    METHOD void take(int r, int quad, quad_result x) const {
        if (partial) {
            partial[r * F::ROW_QUADS + quad] = x.o;
            if (quad == 0)
                *(float2 *)&partial[(r + 1) * F::ROW_QUADS - 1] = {x.top, x.sum};
            return;
        }
        if (!is_first || !is_last) {
            quad_result &so_far = running[r * (F::DIM_V / 4) + quad],
                        joined = is_first ? quad_result{} : so_far;
            join(joined, x, d.a.factor);
            so_far = x = joined;
        }
        if (is_last)
            write_quad<F>(d.a, w.s, rows, r, quad, x);
    }
};

// By the math warps. `stages` is crew 0's copy of the stage that every crew has just used up.
template <typename F>
DEVICE void finish_piece(const decode_params &d, control &c, const rapt_piece &piece,
                         const float (&o)[F::COLUMNS / 8][4], const softmax_state &state, char *stages,
                         quad_result *running) {
    constexpr int QUADS = F::DIM_V / 4, MAX_CREWS = (MAX_WARPS - 1) / F::CREW;
    const int warp = warp_id(), threads = 32 * math_warps(), crews = math_warps() / F::CREW;
    const auto staged = [stages](int crew) { return (float *)(stages + crew * STAGES * F::STAGE_BYTES); };
    const destination<F> to(d, c, piece, running);
#pragma unroll
    for (int first = 0; first < ROWS; first += F::STAGED_ROWS) {
#pragma unroll
        for (int half = first / 8; half < (first + F::STAGED_ROWS) / 8; half++) {
            const float sum = quad_sum(state.sum[half]);
            if (lane_row(half) >= to.rows.count)
                continue;
            if (lane_column() == 0)
                c.top_and_sum[warp][lane_row(half)] = {state.top[half], sum};
            stage_rows<F>(staged(warp / F::CREW), o, half, warp % F::CREW * F::COLUMNS);
        }
        // All wait for every crew's output, and for the helper's next queries.
        sync_named(first ? MATH_BARRIER : PIECE_BARRIER, first ? threads : threads + 32);
#pragma unroll 1
        for (int i = first * QUADS + (int)threadIdx.x;
             i < rapt_min(to.rows.count, first + F::STAGED_ROWS) * QUADS; i += threads) {
            const int r = i / QUADS, quad = i % QUADS;
            quad_result x;
#pragma unroll
            for (int crew = 0; crew < MAX_CREWS; crew++) {
                const int from = rapt_min(crew, crews - 1);
                const float2 *stats = &c.top_and_sum[from * F::CREW][r];
                // Only the warp that copied a row knows whether its page was bad.
                const float sum = F::CREW == 2 && isnan(stats[ROWS].y) ? NAN : stats->y;
                const float4 part = *(float4 *)&staged(from)[staged_float<F>(r, 4 * quad)];
                if (crew < crews)
                    join(x, {part, stats->x, sum}, d.a.factor);
            }
            to.take(r, quad, x);
        }
        sync_named(MATH_BARRIER, threads); // the stages' next writers wait for their readers
    }
}

// By the whole block, at its end, so that no round trip to L2 stalls the copies. The last block to finish a
// unit joins its pieces in their order.
template <typename F>
DEVICE void join_shared_units(const decode_params &d, control &c) {
    constexpr int QUADS = F::DIM_V / 4;
    __syncthreads(); // the arrivals wait for the partial results
    if (threadIdx.x < 2 && c.shared[threadIdx.x].pieces_done) {
        shared_unit &unit = c.shared[threadIdx.x];
        unit.is_last =
            arrive_last(&d.a.scratch->counters.decode[(unit.sharing.first_team << d.team_log2) + member_of(d)],
                        unit.pieces_done, unit.sharing.pieces);
    }
    __syncthreads(); // all wait for the answers
    const int counts[2] = {c.shared[0].is_last ? c.shared[0].rows.count * QUADS : 0,
                           c.shared[1].is_last ? c.shared[1].rows.count * QUADS : 0};
#pragma unroll 1
    for (int item = (int)threadIdx.x; item < counts[0] + counts[1]; item += (int)blockDim.x) {
        const shared_unit &unit = c.shared[item >= counts[0]];
        const int i = item < counts[0] ? item : item - counts[0], r = i / QUADS, quad = i % QUADS;
        const int pieces = unit.sharing.pieces;
        const auto row_of = [&](int index) {
            return partial_rows<F>(d, unit.sharing.first_team, index, unit.rows.count) + r * F::ROW_QUADS;
        };
        const float4 *first = row_of(0), *second = row_of(1);
        const int stride = (int)(row_of(2) - second); // all but the first are evenly spaced
        quad_result x;
#pragma unroll 1
        for (int done = 0; done < pieces; done += JOIN_BATCH) {
            quad_result parts[JOIN_BATCH];
#pragma unroll
            for (int j = 0; j < JOIN_BATCH; j++) {
                const float4 *row = j == 0 && done == 0 ? first : second + (done + j - 1) * stride;
                if (done + j < pieces) {
                    const float2 stats = __ldcg((const float2 *)&row[QUADS]);
                    parts[j] = {__ldcg(&row[quad]), stats.x, stats.y};
                }
            }
#pragma unroll
            for (const quad_result &part : parts)
                join(x, part, d.a.factor);
        }
        write_quad<F>(d.a, unit.s, unit.rows, r, quad, x);
    }
}
