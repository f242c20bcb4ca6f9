// How a consumer warp's 16 rows leave its registers: to the output, or through the workspace if the item was
// split.
#pragma once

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
DEVICE void finish_rows(const hopper_params &h, const job &j, int warp, softmax_state &state) {
    if (!h.a.p.lse.data && !h.a.p.sinks.data)
        return;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const subtile_row row = row_of(h, j, warp, half);
        const float lse = finish_row(h.a, row.head, state.row_max[half], state.row_sum[half]);
        if (h.a.p.lse.data && row.exists && lane_column() == 0)
            *rapt_float_at(&h.a.p.lse, j.s.index, j.s.q_start + row.query, row.head) = lse;
    }
}

template <typename S, int N>
DEVICE void write_output(const hopper_params &h, const job &j, int warp, const float (&o)[N][4],
                         const float (&sum)[2]) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const subtile_row row = row_of(h, j, warp, half);
        store_row<typename S::operand, S::IS_QUANTISED>(
            h.a.p.out.dtype, rapt_at(&h.a.p.out, j.s.index, j.s.q_start + row.query, row.head),
            row.exists ? h.a.p.cache.dim_v : 0, o, half,
            __fdividef(1, sum[half]) * (S::IS_QUANTISED ? j.v_descale / (1 << S::WEIGHT_LOG2) : 1),
            sum[half] == 0);
    }
}

// Leaves this split's result in the workspace. The last warp to do so for its rows gets true, and in `o` and
// `state` the combine of all splits, in their order.
template <typename S, int N>
DEVICE bool combine_splits(const hopper_params &h, const job &j, int warp, float (&o)[N][4],
                           softmax_state &state) {
    constexpr int WARPS = S::CONSUMER_WARPS;
    if (!__any_sync(FULL_WARP, row_of(h, j, warp, 0).exists))
        return false;
    const int lane = lane_id(), splits = j.splits;
    warp_partial<S> *first = (warp_partial<S> *)h.partials + j.first_slot * WARPS + warp;
    warp_partial<S> &mine = first[j.item.split * WARPS];
#pragma unroll
    for (int n = 0; n < N; n++)
        mine.o[n][lane] = {o[n][0], o[n][1], o[n][2], o[n][3]};
    mine.max_and_sum[lane] = {state.row_max[0], state.row_max[1], state.row_sum[0], state.row_sum[1]};
    __syncwarp(); // lane 0's arrival waits for every lane's stores
    const bool is_last =
        lane == 0 && arrive_last(&h.a.scratch->counters.prefill[j.first_slot][warp], 1, splits);
    __syncwarp(); // and every lane's loads for the arrival
    if (!__any_sync(FULL_WARP, is_last))
        return false;

    state = new_softmax();
#pragma unroll 8
    for (int i = 0; i < splits; i++) {
        const float4 x = __ldcg(&first[i * WARPS].max_and_sum[lane]);
        state.row_max[0] = fmaxf(state.row_max[0], x.x);
        state.row_max[1] = fmaxf(state.row_max[1], x.y);
    }
    clear(o);
#pragma unroll 1
    for (int i = 0; i < splits; i++) {
        const float4 x = __ldcg(&first[i * WARPS].max_and_sum[lane]);
        const float weight[2] = {rapt_split_weight(x.x, state.row_max[0], h.a.factor),
                                 rapt_split_weight(x.y, state.row_max[1], h.a.factor)};
        state.row_sum[0] += weight[0] * x.z;
        state.row_sum[1] += weight[1] * x.w;
#pragma unroll
        for (int n = 0; n < N; n++) {
            const float4 split = __ldcg(&first[i * WARPS].o[n][lane]);
            o[n][0] += weight[0] * split.x;
            o[n][1] += weight[0] * split.y;
            o[n][2] += weight[1] * split.z;
            o[n][3] += weight[1] * split.w;
        }
    }
    return true;
}
