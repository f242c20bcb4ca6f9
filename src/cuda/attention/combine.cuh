// A split's partial result, its merge with others, and writing the finished rows, for every kernel. The
// arithmetic is spelled out, because batch invariance needs the same bits wherever it runs.
#pragma once

#include "cuda/attention/output.cuh"

// Some of a row's columns, over some of the keys. `o` is not yet divided by the sum.
template <int QUADS>
struct partial {
    float4 o[QUADS];
    float row_max, row_sum;
};

// `to` has the maximum of both.
template <int QUADS>
DEVICE void add_split(partial<QUADS> &to, const partial<QUADS> &x, float factor) {
    const float weight = rapt_split_weight(x.row_max, to.row_max, factor);
#pragma unroll
    for (int i = 0; i < QUADS; i++)
        add_weighted(to.o[i], weight, x.o[i]);
    to.row_sum = fmaf(weight, x.row_sum, to.row_sum);
}

template <int QUADS>
DEVICE partial<QUADS> rescaled(const partial<QUADS> &x, float row_max, float factor) {
    partial<QUADS> result = {{}, row_max, 0};
    add_split(result, x, factor);
    return result;
}

// By a warp: one of the lane's rows of accumulators, as every fourth quad from first_quad() on. They are
// INTERLEAVED if add_dequantised_values() has made them.
template <bool INTERLEAVED, int N>
DEVICE partial<N / 2> partial_of(const float (&o)[N][4], int half, float row_max, float row_sum) {
    partial<N / 2> x = {{}, row_max, row_sum};
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
        const float *even = o[2 * i] + 2 * half, *odd = o[2 * i + 1] + 2 * half;
        x.o[i] =
            INTERLEAVED ? float4{even[0], odd[0], even[1], odd[1]} : float4{even[0], even[1], odd[0], odd[1]};
        if constexpr (!INTERLEAVED)
            exchange(x.o[i].x, x.o[i].z, 1), exchange(x.o[i].y, x.o[i].w, 1);
    }
    return x;
}

DEVICE int first_quad(bool interleaved) {
    const int lane = fresh_lane() % 4;
    return interleaved ? lane : lane % 2 * 2 + lane / 2;
}

// Over the lanes that differ only in the bits from `first` up to `end`.
DEVICE float max_of_lanes(float x, int first, int end) {
    for (int distance = first; distance < end; distance *= 2)
        x = fmaxf(x, __shfl_xor_sync(FULL_WARP, x, distance));
    return x;
}

DEVICE void add_lane(float &x, int distance) {
    x = __fadd_rn(x, __shfl_xor_sync(FULL_WARP, x, distance));
}

// Splits first, first + step, ... below `count`, with BATCH of their loads under way at once. The last split is
// loaded in place of those past it, which saves branches.
template <int BATCH, typename Load>
DEVICE auto combine(int first, int step, int count, float factor, Load load) {
    decltype(load(0)) total = {{}, -INFINITY, 0};
#pragma unroll 1
    for (bool is_first = true; first < count; first += BATCH * step, is_first = false) {
        decltype(total) x[BATCH];
        float row_max = total.row_max;
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            x[i] = load(rapt_min(first + i * step, count - 1));
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            row_max = fmaxf(row_max, x[i].row_max);
        if (!is_first)
            total = rescaled(total, row_max, factor);
        total.row_max = row_max;
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (first + i * step < count)
                add_split(total, x[i], factor);
    }
    return total;
}

// An empty result changes no bit.
template <int QUADS>
DEVICE partial<QUADS> followed_by(const partial<QUADS> &first, const partial<QUADS> &second, float factor) {
    partial<QUADS> both = rescaled(first, fmaxf(first.row_max, second.row_max), factor);
    add_split(both, second, factor);
    return both;
}

// As combine(), but one split after another.
template <int BATCH, typename Load>
DEVICE auto combine_in_order(int count, float factor, Load load) {
    decltype(load(0)) total = {{}, -INFINITY, 0};
#pragma unroll 1
    for (int first = 0; first < count; first += BATCH) {
        decltype(total) x[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            x[i] = load(rapt_min(first + i, count - 1));
#pragma unroll
        for (int i = 0; i < BATCH; i++)
            if (first + i < count)
                total = followed_by(total, x[i], factor);
    }
    return total;
}

// Where a finished row goes. Any pointer may be null.
struct row_target {
    char *out; // one past its first byte, if it is in floats and not in the output's type
    union {
        const char *gate;
        struct {
            unsigned row; // by its number, which then names the gate too
            float lse;
        } prior;
    };
    float *lse;
    float sink, v_descale;
};

DEVICE row_target target_of(const rapt_attention &p, int sequence, int token, int head) {
    row_target to = {rapt_at(&p.out, sequence, token, head),
                     {gate_of(p, sequence, token, head)},
                     p.lse.data ? rapt_float_at(&p.lse, sequence, token, head) : nullptr,
                     rapt_sink(&p, head),
                     1};
    if (has_prior(p))
        to.prior = {row_number(p, sequence, token, head), *rapt_float_at(&p.prior_lse, sequence, token, head)};
    return to;
}

DEVICE void prefetch_gate(const rapt_attention &p, const row_target &to) {
    prefetch_row(to.gate, p.gate.dtype && !has_prior(p) && to.gate ? 2 * p.cache.dim_v : 0);
}

// To some quads of a row that is divided by its sum.
template <int QUADS>
DEVICE void add_prior(const rapt_attention &p, const char *row, int first, int step, rapt_prior_shares shares,
                      partial<QUADS> &x) {
    const float own = x.row_sum == 0 ? 0 : shares.own;
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        raw_quad<true> raw;
        raw.load_from(row, p.prior_out.dtype, 4 * (first + i * step), p.cache.dim_v);
        const float4 prior = raw.value(p.prior_out.dtype);
#pragma unroll
        for (int j = 0; j < 4; j++)
            (&x.o[i].x)[j] = with_prior((&x.o[i].x)[j], own, (&prior.x)[j], shares.prior);
    }
    x.row_sum = 1;
}

// `x` has the row's quads first, first + step, ... Only a kernel that SHARES prefixes meets rows in floats.
template <bool SHARES = false, int QUADS>
DEVICE void write_quads(const attention_params &a, const row_target &to, int first, int step, partial<QUADS> x,
                        float factor) {
    rapt_prior_shares shares = {1, 0};
    if (to.lse || a.p.sinks.data || has_prior(a.p)) {
        float lse = finish_row(a, factor, x.row_max, x.row_sum, to.sink);
        if (has_prior(a.p))
            shares = rapt_share_with_prior(&lse, to.prior.lse);
        if (to.lse && first == 0)
            *to.lse = lse;
    }
    const float by = __fmul_rn(__fdividef(1, x.row_sum), to.v_descale);
    const int left = to.out ? (a.p.cache.dim_v >> 2) - first : 0;
    const char *gate = to.gate;
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        float4 &o = x.o[i];
        o = {__fmul_rn(o.x, by), __fmul_rn(o.y, by), __fmul_rn(o.z, by), __fmul_rn(o.w, by)};
    }
    if (has_prior(a.p)) {
        gate = a.p.gate.dtype ? numbered_row(a.p, a.p.gate, to.prior.row) : nullptr;
        if (shares.prior != 0)
            add_prior(a.p, numbered_row(a.p, a.p.prior_out, to.prior.row), first, step, shares, x);
    }
    if (a.p.gate.dtype && gate) {
        uint2 gates[QUADS];
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            gates[i] = i * step < left ? ((const uint2 *)gate)[first + i * step] : uint2{};
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            gate_pair(x.o[i].x, x.o[i].y, gates[i].x, a.p.out.dtype),
                gate_pair(x.o[i].z, x.o[i].w, gates[i].y, a.p.out.dtype);
    }
    if (SHARES && (uintptr_t)to.out % 2) {
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            if (i * step < left)
                __stwb((float4 *)(to.out - 1) + first + i * step, x.row_sum == 0 ? float4{} : x.o[i]);
        return;
    }
    const auto pair = [&](float low, float high) {
        const uint32_t bits =
            a.p.out.dtype == RAPT_BFLOAT16 ? pack<__nv_bfloat16>(low, high) : pack<__half>(low, high);
        // A row that saw no key is 0, even if a neighbour's NaN value reached it through a weight of 0.
        return x.row_sum == 0 ? 0 : bits;
    };
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        const uint2 bits = {pair(x.o[i].x, x.o[i].y), pair(x.o[i].z, x.o[i].w)};
        if (i * step < left)
            __stwb((uint2 *)to.out + first + i * step, bits);
    }
}

// A row of a partial result has this, and its columns.
struct alignas(16) partial_head {
    float2 max_and_sum;
    row_target target;
};
static_assert(sizeof(partial_head) == RAPT_PARTIAL_ROW_BYTES(0));

// The kernels with 64 rows keep theirs in half, to fit the workspace. Each of the wide kernel's two warpgroups
// gives its columns a scale, which also divides them by the sum. Decode has only the first.
struct narrow_head {
    partial_head head;
    float scales[2];
};
static_assert(sizeof(narrow_head) == RAPT_NARROW_ROW_BYTES(0));

DEVICE partial_head *partial_row(const attention_params &a, int row) {
    return (partial_head *)(a.scratch->partials + (a.partials.heads + row * a.partials.head_step));
}
DEVICE float4 *partial_columns(const attention_params &a, int row) {
    return (float4 *)(a.scratch->partials + (a.partials.columns + row * a.partials.column_step));
}

// As write_quads().
template <int QUADS>
DEVICE void write_partial(const attention_params &a, int index, const row_target &target, int first, int step,
                          const partial<QUADS> &x) {
    float4 *to = partial_columns(a, index) + first;
#pragma unroll
    for (int i = 0; i < QUADS; i++)
        if (4 * step * i < a.p.cache.dim_v - 4 * first)
            __stwb(to + step * i, x.o[i]);
    if (first == 0)
        *partial_row(a, index) = {{x.row_max, x.row_sum}, target};
}

// By a warp, of which `lanes` share a row: the power of two that brings it into half's range.
template <int QUADS>
DEVICE int narrowing_shift(const partial<QUADS> &x, int lanes) {
    float largest = 0;
#pragma unroll
    for (const float4 &o : x.o)
        largest = fmaxf(fmaxf(largest, fmaxf(fabsf(o.x), fabsf(o.y))), fmaxf(fabsf(o.z), fabsf(o.w)));
    return shift_into_half(__float_as_uint(max_of_lanes(largest, 1, lanes)) >> 16);
}

template <int QUADS>
DEVICE void write_narrow_partial(const attention_params &a, int index, const row_target &target, int first,
                                 int step, const partial<QUADS> &x, int shift) {
    narrow_head *head = (narrow_head *)partial_row(a, index);
    const float by = power_of_two(shift);
#pragma unroll
    for (int i = 0; i < QUADS; i++)
        if (4 * step * i < a.p.cache.dim_v - 4 * first)
            __stwb((uint2 *)(head + 1) + first + step * i,
                   {pack<__half>(x.o[i].x * by, x.o[i].y * by), pack<__half>(x.o[i].z * by, x.o[i].w * by)});
    if (first == 0)
        *head = {{{x.row_max, x.row_sum}, target},
                 {x.row_sum == 0 ? 0 : __fdividef(power_of_two(-shift), x.row_sum)}};
}

// Eight columns in 16 bits, which have been divided by their sum.
DEVICE partial<2> widen_partial(uint4 bits, bool is_bfloat, float2 by, float row_max, float row_sum) {
    const octet o = widen_octet(bits, is_bfloat);
    return {{{o.x[0] * by.x, o.x[1] * by.x, o.x[2] * by.x, o.x[3] * by.x},
             {o.x[4] * by.y, o.x[5] * by.y, o.x[6] * by.y, o.x[7] * by.y}},
            row_max,
            row_sum};
}

// The reverse of write_partial(). Quads past the row's end are some others of the workspace.
template <int QUADS, bool NARROW>
DEVICE partial<QUADS> load_partial(const attention_params &a, int index, int first, int step) {
    const partial_head *row = partial_row(a, index);
    partial<QUADS> x = {{}, row->max_and_sum.x, row->max_and_sum.y};
    if constexpr (NARROW) {
        const narrow_head *narrow = (const narrow_head *)row;
        const uint2 low = ((const uint2 *)(narrow + 1))[first],
                    high = ((const uint2 *)(narrow + 1))[first + step];
        const auto scale = [&](int quad) { return narrow->scales[quad >= a.narrow_quads] * x.row_sum; };
        return widen_partial({low.x, low.y, high.x, high.y}, false, {scale(first), scale(first + step)},
                             x.row_max, x.row_sum);
    } else {
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            x.o[i] = partial_columns(a, index)[first + i * step];
        return x;
    }
}

// Merges the index-th eight columns of two finished rows, such as those over a prefix and over the keys after
// it.
DEVICE void merge_finished(const attention_params &a, const row_target (&from)[2], const row_target &to,
                           int index) {
    const partial<2> x = combine<2>(0, 1, 2, RAPT_LOG2_E, [&](int i) {
        const row_target &row = i ? from[1] : from[0];
        if ((uintptr_t)row.out % 2) {
            const float4 *quads = (const float4 *)(row.out - 1) + 2 * index;
            return partial<2>{{__ldcg(quads), __ldcg(quads + 1)}, __ldcg(row.lse), 1};
        }
        return widen_partial(__ldcg((const uint4 *)row.out + index), a.p.out.dtype == RAPT_BFLOAT16, {1, 1},
                             __ldcg(row.lse), 1);
    });
    write_quads(a, to, 2 * index, 1, x, RAPT_LOG2_E);
}

constexpr int SPLIT_RECORDS_BYTES = 2 * RAPT_MAX_DECODE_BLOCKS * sizeof(rapt_split_record);

DEVICE rapt_split_record *split_records(const attention_params &a) {
    return (rapt_split_record *)a.scratch->metadata;
}

// By a block, from the workspace. Where there are many splits, the lanes that it has to spare share an item.
template <bool NARROW = false, bool SHARES = false>
DEVICE void combine_work_tile(const attention_params &a, const rapt_split_record &record) {
    constexpr int BATCH = RAPT_MERGE_BATCH;
    const rapt_splits &s = record.splits;
    const int spare_log2 =
        rapt_max(__clz(record.items.end - record.items.begin - 1) - __clz((int)blockDim.x - 1), 0);
    const int lanes_log2 = rapt_min(32 - __clz((unsigned)(s.count - 1) / BATCH), rapt_min(spare_log2, 5)),
              warp_items = 32 >> lanes_log2;
    const int lane = lane_id() >> (5 - lanes_log2), half = a.p.cache.dim_v >> 3;
#pragma unroll 1
    for (int first = record.items.begin + (int)(threadIdx.x / 32) * warp_items; first < record.items.end;
         first += (int)blockDim.x >> lanes_log2) {
        const int wanted = first + (lane_id() & (warp_items - 1)),
                  item = rapt_min(wanted, record.items.end - 1);
        const int r = rapt_divide(item, a.octets), quad = item - r * half;
        const row_target target = partial_row(a, s.first_row + r)->target;
        const auto load = [&](int split) {
            return load_partial<2, NARROW>(a, rapt_split_row(&s, split) + r, quad, half);
        };
        // Tall work tiles mostly have two splits, and so many items that the instructions count.
        partial<2> x = NARROW && s.count == 2 ? combine<2>(0, 1, 2, a.factor, load)
                                              : combine<BATCH>(lane, 1 << lanes_log2, s.count, a.factor, load);
        if (lanes_log2)
            x = rescaled(x, max_of_lanes(x.row_max, warp_items, 32), a.factor);
#pragma unroll 1
        for (int distance = warp_items; distance < 32; distance *= 2) {
            for (float4 &o : x.o)
                add_lane(o.x, distance), add_lane(o.y, distance), add_lane(o.z, distance),
                    add_lane(o.w, distance);
            add_lane(x.row_sum, distance);
        }
        if (wanted < record.items.end && !lane)
            write_quads<SHARES>(a, target, quad, half, x, a.factor);
    }
}

// The same for the chunks of batch invariance. A thread takes a quad.
DEVICE void combine_chunks(const attention_params &a, const rapt_split_record &record) {
    constexpr int BATCH = 8;
    const rapt_splits &s = record.splits;
#pragma unroll 1
    for (int item = 2 * record.items.begin + (int)threadIdx.x; item < 2 * record.items.end;
         item += (int)blockDim.x) {
        const int r = rapt_divide(item / 2, a.octets), quad = item - r * (a.p.cache.dim_v >> 2);
        const row_target target = partial_row(a, s.first_row + r)->target;
        const partial<1> x = combine_in_order<BATCH>(s.count, a.factor, [&](int chunk) {
            return load_partial<1, false>(a, s.first_row + chunk * s.stride + r, quad, 0);
        });
        write_quads(a, target, quad, 0, x, a.factor);
    }
    __syncwarp(); // orders nothing: it tells the compiler that the warp is whole again
}
