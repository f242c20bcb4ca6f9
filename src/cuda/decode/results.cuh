// From the crews' registers to the output: joined in the block, and through the workspace if the unit is
// shared.
#pragma once

#include "cuda/decode/layout.cuh"

constexpr int JOIN_BATCH = 18;               // partial results that a thread loads at once, for one quad
constexpr int FEW_PIECES = 4, FEW_ITEMS = 4; // or for several

// Four columns of one row, over some of the keys. `o` is not yet divided by the sum.
struct quad_result {
    float4 o;
    float top, sum;
};

DEVICE quad_result no_keys() {
    return {{0, 0, 0, 0}, -INFINITY, 0};
}

// Spelled out, because batch invariance needs the same bits wherever a unit's pieces are joined.
DEVICE void join(quad_result &into, const quad_result &x, float factor) {
    const float top = fmaxf(into.top, x.top), base = finite_top(top);
    const float keep = fast_exp2((into.top - base) * factor), weight = fast_exp2((x.top - base) * factor);
    const auto mix = [&](float old, float added) { return fmaf(old, keep, __fmul_rn(added, weight)); };
    into = {{mix(into.o.x, x.o.x), mix(into.o.y, x.o.y), mix(into.o.z, x.o.z), mix(into.o.w, x.o.w)},
            top,
            mix(into.sum, x.sum)};
}

DEVICE void add_weighted(float4 &sum, float weight, float4 x) {
    sum = {fmaf(weight, x.x, sum.x), fmaf(weight, x.y, sum.y), fmaf(weight, x.z, sum.z),
           fmaf(weight, x.w, sum.w)};
}

// As join() for N at once, with other bits.
template <int N>
DEVICE void join_all(quad_result &into, const quad_result (&parts)[N], float factor) {
    float top = into.top;
#pragma unroll
    for (const quad_result &x : parts)
        top = fmaxf(top, x.top);
    quad_result joined = no_keys();
    joined.top = top;
#pragma unroll
    for (int i = -1; i < N; i++) {
        const quad_result &x = i < 0 ? into : parts[i];
        const float weight = fast_exp2((x.top - finite_top(top)) * factor);
        add_weighted(joined.o, weight, x.o);
        joined.sum = fmaf(weight, x.sum, joined.sum);
    }
    into = joined;
}

template <typename F>
DEVICE void write_quad(const attention_params &a, const row_targets &to, int r, int quad, quad_result x) {
    const float lse = close_row(a, x.top, x.sum, [&] { return to.sinks[r]; });
    const auto pair = [&](float low, float high) {
        const float descale = F::IS_FP8 ? to.v_descale : 1;
        low = normalised(low, x.sum) * descale, high = normalised(high, x.sum) * descale;
        return F::IS_FP8 && a.p.dtype == RAPT_BFLOAT16 ? pack<__nv_bfloat16>(low, high)
                                                       : pack<typename F::operand>(low, high);
    };
    if (4 * quad < a.p.cache.dim_v)
        __stwb((uint2 *)to.out[r] + quad, uint2{pair(x.o.x, x.o.y), pair(x.o.z, x.o.w)});
    if (quad == 0 && a.p.lse.data)
        __stwb(to.lse[r], lse);
}

template <typename F>
DEVICE float4 *partial_rows(const decode_params &d, int first_team, int index, int rows) {
    const rapt_partial_place place = rapt_partial_place_of(&d.dealing, first_team, index, rows);
    const int block = member_of(d) * ((int)gridDim.x >> d.team_log2) + place.team;
    return (float4 *)d.a.scratch->partials + (block * d.dealing.area_rows + place.row) * F::ROW_QUADS;
}

// By a warp.
template <typename F>
DEVICE void find_targets(const attention_params &a, const rapt_sequence &s, unit_rows rows, row_targets &to) {
    const rapt_attention &p = a.p;
    const int lane = lane_id();
    if (lane == 0) {
        to.count = rows.count;
        to.v_descale = F::IS_FP8 ? rapt_descale(&p.cache.v_descale, s.index, rows.kv_head) : 1;
    }
    if (lane < rows.count) {
        const query_row row = query_of_row(a, rows.kv_head, rows.first + lane);
        to.out[lane] = rapt_at(&p.out, s.index, s.q_start + row.query, row.head);
        to.lse[lane] = rapt_float_at(&p.lse, s.index, s.q_start + row.query, row.head);
        to.sinks[lane] = rapt_sink(&p, row.head);
    }
}

// By the helper.
template <typename F>
DEVICE void plan_ending(const decode_params &d, control &c, const rapt_piece &piece, piece_ending &ending) {
    const rapt_decode_work &w = c.works[piece.work];
    const unit_rows rows = rows_of(d, w, piece.unit);
    const int lane = lane_id();
    float4 *partial = nullptr;
    row_targets *to = &ending.targets;
    if (rapt_is_shared(&d.dealing, &w, &c.run, &piece)) {
        const rapt_sharing sharing = rapt_sharing_of(&d.dealing, &w, &c.run, team_of(d), &piece);
        const auto rows_of_piece = [&](int index) {
            return partial_rows<F>(d, sharing.first_team, index, rows.count);
        };
        shared_unit &unit = c.shared[sharing.first_team == team_of(d)];
        partial = rows_of_piece(sharing.index);
        to = &unit.targets;
        if (lane == 0) {
            unit.first = rows_of_piece(0), unit.second = rows_of_piece(1);

            unit.pieces = sharing.pieces, unit.pieces_done++;
            unit.counter = &d.a.scratch->counters.decode[(sharing.first_team << d.team_log2) + member_of(d)];
        }
    }
    if (lane == 0) {
        ending.partial = partial, ending.is_first = piece.begin == 0, ending.is_last = piece.end == w.tiles;
        ending.targets.count = rows.count;
    }
    find_targets<F>(d.a, w.s, rows, *to);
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

template <typename F>
DEVICE float *staged_rows_of(char *stages, int crew) {
    return (float *)(stages + crew * STAGES * F::STAGE_BYTES);
}

// A math warp leaves its share of the rows from `first`, as many as a stage holds, in its crew's copy of
// `stages`.
template <typename F>
DEVICE void stage_output(float2 (*top_and_sum)[ROWS], char *stages, int warp, int first, int rows,
                         const float (&o)[F::COLUMNS / 8][4], const softmax_state &state) {
#pragma unroll
    for (int half = first / 8; half < (first + F::STAGED_ROWS) / 8; half++) {
        const float sum = quad_sum(state.sum[half]);
        if (lane_row(half) >= rows)
            continue;
        if (lane_column() == 0)
            top_and_sum[warp][lane_row(half)] = {state.top[half], sum};
        stage_rows<F>(staged_rows_of<F>(stages, warp / F::CREW), o, half, warp % F::CREW * F::COLUMNS);
    }
}

template <typename F, int MAX_CREWS = F::MAX_CREWS>
DEVICE quad_result join_crews(const float2 (*top_and_sum)[ROWS], char *stages, int crews, int r, int quad,
                              float factor) {
    quad_result x = no_keys(), parts[MAX_CREWS];
#pragma unroll
    for (int crew = 0; crew < MAX_CREWS; crew++) {
        const float2 *stats = &top_and_sum[crew * F::CREW][r];
        parts[crew] = no_keys();
        // Only the warp that copied a row knows whether its page was bad.
        if (crew < crews)
            parts[crew] = {*(float4 *)&staged_rows_of<F>(stages, crew)[staged_float<F>(r, 4 * quad)], stats->x,
                           F::CREW == 2 && isnan(stats[ROWS].y) ? NAN : stats->y};
    }
    join_all(x, parts, factor);
    return x;
}

// `running` is in shared memory: the join of the unit's earlier pieces, where all of them are this block's.
template <typename F>
DEVICE void deliver(const decode_params &d, const piece_ending &to, int r, int quad, quad_result x,
                    quad_result *running) {
    if (to.partial) {
        __stwb(&to.partial[r * F::ROW_QUADS + quad], x.o);
        if (quad == 0)
            __stwb(&to.partial[(r + 1) * F::ROW_QUADS - 1], float4{x.top, x.sum});
        return;
    }
    if (d.dealing.segment_step && !(to.is_first && to.is_last)) {
        quad_result &so_far = running[r * (F::DIM_V / 4) + quad], joined = to.is_first ? no_keys() : so_far;
        join(joined, x, d.a.factor);
        so_far = x = joined;
    }
    if (to.is_last)
        write_quad<F>(d.a, to.targets, r, quad, x);
}

// By the math warps. `stages` is crew 0's copy of the stage that every crew has just used up.
template <typename F>
DEVICE void finish_piece(const decode_params &d, control &c, int warp, int rows, const piece_ending &ending,
                         const float (&o)[F::COLUMNS / 8][4], const softmax_state &state, char *stages,
                         quad_result *running) {
    constexpr int QUADS = F::DIM_V / 4;
    const int threads = 32 * math_warps(), crews = math_warps() / F::CREW;
#pragma unroll
    for (int first = 0; first < ROWS; first += F::STAGED_ROWS) {
        stage_output<F>(c.top_and_sum, stages, warp, first, rows, o, state);
        // All wait for every crew's output, and for the helper's ending and next queries.
        sync_named(first ? MATH_BARRIER : PIECE_BARRIER, first ? threads : threads + 32);
#pragma unroll 1
        for (unsigned i = first * QUADS + threadIdx.x;
             i < (unsigned)rapt_min(rows, first + F::STAGED_ROWS) * QUADS; i += threads) {
            const int r = (int)(i / QUADS), quad = (int)(i % QUADS);
            deliver<F>(d, ending, r, quad, join_crews<F>(c.top_and_sum, stages, crews, r, quad, d.a.factor),
                       running);
        }
        sync_named(MATH_BARRIER, threads); // the stages' next writers wait for their readers
    }
}

// One piece after another, as deliver() joins segments. Each thread has FEW_ITEMS quads under way at once.
template <typename F>
DEVICE void join_in_turn(const decode_params &d, const shared_unit &unit, unsigned items, unsigned threads) {
    constexpr unsigned QUADS = F::DIM_V / 4;
    const int stride =
        d.dealing.segment_step ? (int)(unit.second - unit.first) : RAPT_TEAM_AREA_ROWS * F::ROW_QUADS;
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < items; first += FEW_ITEMS * threads) {
        quad_result x[FEW_ITEMS];
#pragma unroll
        for (quad_result &item : x)
            item = no_keys();
#pragma unroll 1
        for (int done = 0; done < unit.pieces; done += FEW_PIECES) {
            quad_result parts[FEW_ITEMS][FEW_PIECES];
#pragma unroll
            for (int j = 0; j < FEW_PIECES; j++) {
                const float4 *rows = done + j ? unit.second + (done + j - 1) * stride : unit.first;
#pragma unroll
                for (int i = 0; i < FEW_ITEMS; i++) {
                    const unsigned item = first + i * threads;
                    const float4 *row = rows + item / QUADS * F::ROW_QUADS;
                    parts[i][j] = no_keys();
                    if (done + j < unit.pieces && item < items) {
                        const float2 stats = __ldcg((const float2 *)&row[QUADS]);
                        parts[i][j] = {__ldcg(&row[item % QUADS]), stats.x, stats.y};
                    }
                }
            }
#pragma unroll
            for (int i = 0; i < FEW_ITEMS * FEW_PIECES; i++)
                join(x[i / FEW_PIECES], parts[i / FEW_PIECES][i % FEW_PIECES], d.a.factor);
        }
#pragma unroll
        for (int i = 0; i < FEW_ITEMS; i++) {
            const unsigned item = first + i * threads;
            if (item < items)
                write_quad<F>(d.a, unit.targets, (int)(item / QUADS), (int)(item % QUADS), x[i]);
        }
    }
}

// The pieces of the teams that share a unit. By whole warps: sixteen lanes have one row, and work out its
// weights between them.
template <typename F>
DEVICE quad_result join_pieces(const shared_unit &unit, unsigned r, unsigned quad, float factor) {
    constexpr int STRIDE = RAPT_TEAM_AREA_ROWS * F::ROW_QUADS, LANES = 16;
    const int lane = lane_id() % LANES;
    const float4 *first = unit.first + r * F::ROW_QUADS, *rest = unit.second + r * F::ROW_QUADS - STRIDE;
    quad_result x = no_keys();
#pragma unroll 1
    for (int left = unit.pieces; left > 0; left -= JOIN_BATCH, first = rest += JOIN_BATCH * STRIDE) {
        float2 stats[2];
        float4 parts[JOIN_BATCH];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int j = lane + i * LANES;
            stats[i] = j < rapt_min(left, JOIN_BATCH)
                           ? __ldcg((const float2 *)&(j ? rest + j * STRIDE : first)[F::ROW_QUADS - 1])
                           : float2{-INFINITY, 0};
        }
#pragma unroll
        for (int j = 0; j < JOIN_BATCH; j++)
            parts[j] = j < left ? __ldcg(&(j ? rest + j * STRIDE : first)[quad]) : float4{};

        float top = fmaxf(x.top, fmaxf(stats[0].x, stats[1].x));
#pragma unroll
        for (int distance = 1; distance < LANES; distance *= 2)
            top = fmaxf(top, __shfl_xor_sync(FULL_WARP, top, distance));
        const auto weigh = [&](float own) { return fast_exp2((own - finite_top(top)) * factor); };
        const float weights[2] = {weigh(stats[0].x), weigh(stats[1].x)}, keep = weigh(x.top);
        float sum = weights[0] * stats[0].y + weights[1] * stats[1].y;
#pragma unroll
        for (int distance = 1; distance < LANES; distance *= 2)
            sum += __shfl_xor_sync(FULL_WARP, sum, distance);
        x = {{keep * x.o.x, keep * x.o.y, keep * x.o.z, keep * x.o.w}, top, keep * x.sum + sum};
#pragma unroll
        for (int j = 0; j < JOIN_BATCH; j++)
            add_weighted(x.o, __shfl_sync(FULL_WARP, weights[j / LANES], j % LANES, LANES), parts[j]);
    }
    return x;
}

// By the math warps, at the block's end, so that no round trip to L2 stalls the copies. The last block to
// finish a unit joins its pieces in their order. finish_piece() has made the arrivals wait for the partial
// results.
template <typename F>
DEVICE void join_shared_units(const decode_params &d, control &c) {
    constexpr unsigned QUADS = F::DIM_V / 4;
    const unsigned threads = 32 * math_warps();
    if (threadIdx.x < 2 && c.shared[threadIdx.x].pieces_done) {
        shared_unit &unit = c.shared[threadIdx.x];
        unit.is_last = arrive_last(unit.counter, unit.pieces_done, unit.pieces);
    }
    sync_named(MATH_BARRIER, (int)threads); // all wait for the answers
#pragma unroll 1
    for (const shared_unit &unit : c.shared) {
        if (!unit.is_last)
            continue;
        const unsigned items = unit.targets.count * QUADS;
        if (d.dealing.segment_step || (unit.pieces <= FEW_PIECES && items > threads)) {
            join_in_turn<F>(d, unit, items, threads);
            continue;
        }
#pragma unroll 1
        for (unsigned first = threadIdx.x / 32 * 32; first < items; first += threads) {
            const unsigned item = first + lane_id(), r = min(item, items - 1) / QUADS, quad = item % QUADS;
            const quad_result x = join_pieces<F>(unit, r, quad, d.a.factor);
            if (item < items)
                write_quad<F>(d.a, unit.targets, (int)r, (int)quad, x);
        }
    }
}
