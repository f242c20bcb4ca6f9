// Combining splits for the decode kernels: a block's warps through shared memory, and blocks through the
// workspace. The arithmetic is spelled out, because batch invariance needs the same bits wherever it runs.
#pragma once

#include "cuda/common/softmax.cuh"

// Eight columns of one row, over some of the keys. `o` is not yet divided by the sum.
struct partial {
    octet o;
    float row_max, row_sum;
};

DEVICE partial no_keys() {
    return {{}, -INFINITY, 0};
}

DEVICE partial partial_of(float4 low, float4 high, float2 max_and_sum) {
    return {{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}}, max_and_sum.x, max_and_sum.y};
}

DEVICE void add_split(partial &to, const partial &x, float factor) {
    const float weight = rapt_split_weight(x.row_max, to.row_max, factor);
#pragma unroll
    for (int i = 0; i < 8; i++)
        to.o.x[i] = fmaf(weight, x.o.x[i], to.o.x[i]);
    to.row_sum = fmaf(weight, x.row_sum, to.row_sum);
}

DEVICE partial rescaled(const partial &x, float row_max, float factor) {
    partial result = {{}, row_max, 0};
    add_split(result, x, factor);
    return result;
}

// Splits first, first + step, ... below `count`, with BATCH of their loads under way at once.
template <int BATCH, typename Load>
DEVICE partial combine(int first, int step, int count, float factor, Load load) {
    partial total = no_keys();
#pragma unroll 1
    for (; first < count; first += BATCH * step) {
        partial x[BATCH];
        float row_max = total.row_max;
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            x[i] = first + i * step < count ? load(first + i * step) : no_keys();
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            row_max = fmaxf(row_max, x[i].row_max);
        total = rescaled(total, row_max, factor);
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            add_split(total, x[i], factor);
    }
    return total;
}

// Where a finished row goes. Either pointer may be null.
struct row_target {
    char *out;
    float *lse;
    float sink, v_descale;
};

DEVICE row_target target_of(const rapt_attention &p, int sequence, int token, int head) {
    return {rapt_at(&p.out, sequence, token, head),
            p.lse.data ? rapt_float_at(&p.lse, sequence, token, head) : nullptr, rapt_sink(&p, head), 1};
}

DEVICE void write_octet(const attention_params &a, const row_target &to, int index, partial x, float factor) {
    if (to.lse || a.p.sinks.data) {
        const float lse = finish_row(a, factor, x.row_max, x.row_sum, [&] { return to.sink; });
        if (to.lse && index == 0)
            *to.lse = lse;
    }
    const float by = __fmul_rn(__fdividef(1, x.row_sum), to.v_descale);
    for (float &value : x.o.x)
        value = __fmul_rn(value, by);
    // A row that saw no key is 0, even if a neighbour's NaN value reached it through a weight of 0.
    if (to.out)
        ((uint4 *)to.out)[index] = x.row_sum == 0 ? uint4{} : narrow_octet(x.o, a.p.out.dtype == RAPT_BFLOAT16);
}

// A row of a partial result is this, and then its columns.
struct alignas(16) partial_head {
    float2 max_and_sum;
    row_target target;
};
static_assert(sizeof(partial_head) == RAPT_PARTIAL_ROW_BYTES(0));

DEVICE partial_head *partial_row(const attention_params &a, int row) {
    return (partial_head *)(a.scratch->partials + (unsigned)(row * RAPT_PARTIAL_ROW_BYTES(a.p.cache.dim_v)));
}

// What a decode block tells the combining kernel of each unit that it shares with others.
struct alignas(16) split_note {
    rapt_splits splits;
    int rows; // 0: there is no such unit
};

constexpr int SPLIT_NOTES_BYTES = 2 * RAPT_MAX_DECODE_BLOCKS * sizeof(split_note);

// By a block, which takes the share of the unit's rows that it had of its splits. So however many splits there
// are, it reads about as much as it wrote, and in one round trip.
DEVICE void combine_unit(const attention_params &a, const split_note &note) {
    constexpr int BATCH = 4;
    const rapt_splits &s = note.splits;
    const unsigned octets = a.p.cache.dim_v / 8, items = note.rows * octets, count = s.count;
    const int lanes_log2 = rapt_min(32 - __clz((s.count - 1) / BATCH), 5), lanes = 1 << lanes_log2;
    const unsigned end = items * s.end / count;
#pragma unroll 1
    for (unsigned first = items * s.begin / count + (threadIdx.x / 32 * 32 >> lanes_log2); first < end;
         first += blockDim.x >> lanes_log2) {
        const unsigned wanted = first + (lane_id() >> lanes_log2), item = min(wanted, end - 1),
                       r = item / octets, index = item - r * octets;
        const row_target target = partial_row(a, s.first_row + r)->target;
        partial x = combine<BATCH>(lane_id() & (lanes - 1), lanes, s.count, a.factor, [&](int split) {
            const partial_head *row = partial_row(a, rapt_split_row(&s, split) + r);
            const float4 *columns = (const float4 *)(row + 1) + 2 * index;
            return partial_of(__ldcg(columns), __ldcg(columns + 1), __ldcg(&row->max_and_sum));
        });
        float row_max = x.row_max;
#pragma unroll 1
        for (int distance = 1; distance < lanes; distance *= 2)
            row_max = fmaxf(row_max, __shfl_xor_sync(FULL_WARP, row_max, distance));
        x = rescaled(x, row_max, a.factor);
#pragma unroll 1
        for (int distance = 1; distance < lanes; distance *= 2) {
            for (float &value : x.o.x)
                value = __fadd_rn(value, __shfl_xor_sync(FULL_WARP, value, distance));
            x.row_sum = __fadd_rn(x.row_sum, __shfl_xor_sync(FULL_WARP, x.row_sum, distance));
        }
        if (wanted < end && !(lane_id() & (lanes - 1)))
            write_octet(a, target, (int)index, x, a.factor);
    }
}
