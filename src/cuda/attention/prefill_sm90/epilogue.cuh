// How a consumer warp's 16 rows leave its registers: to the output, or through the workspace if the item was
// split.
#pragma once

#include "cuda/attention/combine.cuh"
#include "cuda/attention/output.cuh"
#include "cuda/attention/prefill_sm90/layout.cuh"

// One of a lane's two rows. `warp` counts the consumer warps.
struct subtile_row {
    int query, head;
    bool exists;
};

DEVICE subtile_row row_of(const hopper_params &h, const job &j, int warp, int half) {
    const int row = warp % 4 * 16 + lane_row(half), in_subtile = rapt_divide(row, h.pack_heads);
    const int query = j.item.first_query + warp / 4 * h.subtile_queries + in_subtile;
    return {query, j.item.first_head + row - in_subtile * h.tiling.pack_heads,
            in_subtile < h.subtile_queries && query < j.s.q_len};
}

// Writes the LSE, and adds the sinks to the sums. `state.row_sum` is the whole row's here and below.
DEVICE void finish_rows(const hopper_params &h, const job &j, int warp, online_softmax &state) {
    if (!h.a.p.lse.data && !h.a.p.sinks.data)
        return;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const subtile_row row = row_of(h, j, warp, half);
        const float lse =
            finish_row(h.a, h.a.factor, state.row_max[half], state.row_sum[half], rapt_sink(&h.a.p, row.head));
        if (h.a.p.lse.data && row.exists && lane_column() == 0)
            *rapt_float_at(&h.a.p.lse, j.s.index, j.s.q_start + row.query, row.head) = lse;
    }
}

template <typename S>
DEVICE float value_scale(const hopper_params &h, const job &j) {
    return S::IS_SMALL       ? j.v_descale * unit_of_tile(h.a.p.cache.v)
           : S::IS_QUANTISED ? j.v_descale / (1 << S::WEIGHT_LOG2)
                             : 1;
}

template <typename S, bool MAY_GATE, int N>
DEVICE void write_output(const hopper_params &h, const job &j, int warp, float (&o)[N][4],
                         const float (&sum)[2]) {
    const rapt_attention &p = h.a.p;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const subtile_row row = row_of(h, j, warp, half);
        const int columns = row.exists ? p.cache.dim_v : 0;
        float by = __fmul_rn(__fdividef(1, sum[half]), value_scale<S>(h, j));
        if (MAY_GATE && p.gate.dtype)
            gate_row(S::IS_QUANTISED ? p.out.dtype : S::DTYPE,
                     rapt_at(&p.gate, j.s.index, j.s.q_start + row.query, row.head), columns, o, half, by);
        store_row<typename S::operand, S::IS_QUANTISED>(
            p.out.dtype, rapt_at(&p.out, j.s.index, j.s.q_start + row.query, row.head), columns, o, half, by,
            sum[half] == 0);
    }
}

// Where a block takes all of an item's chunks: merges those before into this one, as combine_in_order() would,
// and keeps the result unless this is the last. A lane reads only what it has written.
template <int N>
DEVICE void merge_turns(const hopper_params &h, const job &j, int warp, float (&o)[N][4],
                        online_softmax &state) {
    if (!__any_sync(FULL_WARP, row_of(h, j, warp, 0).exists))
        return;
    float4 *kept = partial_columns(h.a, h.tiling.split_rows) +
                   (blockIdx.x * h.tiling.own_floats + warp * rapt_warp_floats(8 * N)) / 4 + fresh_lane();
    if (j.turn) {
        const float4 head = __ldcg(kept + 32 * N);
        float earlier[2], own[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float before = half ? head.y : head.x, both = fmaxf(before, state.row_max[half]);
            earlier[half] = rapt_split_weight(before, both, h.a.factor);
            own[half] = rapt_split_weight(state.row_max[half], both, h.a.factor);
            state.row_sum[half] =
                fmaf(own[half], state.row_sum[half], __fmul_rn(earlier[half], half ? head.w : head.z));
            state.row_max[half] = both;
        }
#pragma unroll
        for (int n = 0; n < N; n++) {
            const float4 x = __ldcg(kept + 32 * n);
            const float before[4] = {x.x, x.y, x.z, x.w};
#pragma unroll
            for (int i = 0; i < 4; i++)
                o[n][i] = fmaf(own[i / 2], o[n][i], __fmul_rn(earlier[i / 2], before[i]));
        }
    }
    if (j.turn + 1 == j.turns)
        return;
    __stcg(kept + 32 * N, {state.row_max[0], state.row_max[1], state.row_sum[0], state.row_sum[1]});
#pragma unroll
    for (int n = 0; n < N; n++)
        __stcg(kept + 32 * n, {o[n][0], o[n][1], o[n][2], o[n][3]});
}

// Leaves this split's partial result in the workspace. The last warp to do so for its rows merges all the
// splits, and writes the rows.
template <typename S, int N>
DEVICE void finish_split(const hopper_params &h, const job &j, int warp, const float (&o)[N][4],
                         const online_softmax &state) {
    constexpr int LANES = 8, BATCH = N > 16 ? 2 : 4; // the lanes of a row read whole lines
    const int first_row = j.first_row + 16 * warp, step = j.split_rows, splits = j.splits, lane = fresh_lane();
    int rows = 0;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const subtile_row row = row_of(h, j, warp, half);
        const int at = first_row + j.item.split * step + lane / 4 + 8 * half;
        rows += __popc(__ballot_sync(FULL_WARP, row.exists)) / 4;
        if (row.exists && lane % 4 == 0) {
            row_target target = target_of(h.a.p, j.s.index, j.s.q_start + row.query, row.head);
            target.v_descale = value_scale<S>(h, j);
            *partial_row(h.a, at) = {{state.row_max[half], state.row_sum[half]}, target};
        }
        float2 *to = (float2 *)partial_columns(h.a, at) + lane % 4;
#pragma unroll
        for (int n = 0; n < N; n++)
            if (row.exists && 8 * n < h.a.p.cache.dim_v)
                __stwb(to + 4 * n, {o[n][2 * half], o[n][2 * half + 1]});
    }
    __syncwarp(); // lane 0's arrival waits for every lane's stores
    const bool is_last =
        lane == 0 && rows && arrive_last(&h.a.scratch->counters.splits[first_row / 4], 1, splits);
    __syncwarp(); // and every lane's loads for the arrival
    const int end = __any_sync(FULL_WARP, is_last) ? first_row + rows : 0;
#pragma unroll 1
    for (int row = first_row + lane / LANES; row < end; row += 32 / LANES) {
        const row_target target = partial_row(h.a, row)->target;
        const auto load = [&](int split) {
            return load_partial<2 * N / LANES, false>(h.a, row + split * step, lane % LANES, LANES);
        };
        const auto x = S::IS_BARE ? combine<BATCH>(0, 1, splits, h.a.factor, load)
                                  : combine_in_order<BATCH>(splits, h.a.factor, load);
        write_quads(h.a, target, lane % LANES, LANES, x, h.a.factor);
    }
    __syncwarp(); // orders nothing: it tells the compiler that the warp is whole again
}
