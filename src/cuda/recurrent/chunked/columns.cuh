// A warp's 16 columns of the state through an item of a chunked kernel. Transposed, they are the accumulators
// of one product and an operand of the others, and never leave the registers.
#pragma once

#include "cuda/attention/products.cuh"
#include "cuda/recurrent/chunked/schedule.cuh"
#include "cuda/recurrent/columns.cuh"

// Its error near 1 is raised to the number of chunks.
DEVICE float careful_exp(float x) {
    return fabsf(x) < 0.01f ? fmaf(x, fmaf(x, fmaf(x, 1.f / 6, 0.5f), 1), 1) : rapt_quick_exp(x);
}

// What the first pass leaves of a segment: its transition, and behind that its offset.
DEVICE char *segment_memory(const recurrent_params &a, const item &w, int dim, int segment) {
    const int64_t number = (int64_t)(w.first_saved + segment) * a.p.heads + w.head;
    return a.scratch->partials + number * RAPT_SEGMENT_BYTES(dim, a.p.dim_v);
}

template <typename F>
struct item_columns {
    using T = typename F::operand;
    static constexpr int D = F::DIM;
    const recurrent_params &a;
    const item &w;
    int warp;
    float s[D / 8][4];
    float unit; // in half, `s` is the state times this power of two

    METHOD int first_column() const { return w.first_column + 16 * warp; }

    template <typename Visit>
    METHOD void for_each_element(int slot, Visit visit) {
        ::for_each_element<true>(a.p, slot, w.head, first_column(), s, visit);
    }

    METHOD float unscaled(float x) const { return is_half<T> ? __fdividef(x, unit) : x; }

    METHOD void store(int slot) {
        if (a.p.pool.state.dtype == RAPT_FLOAT32)
            for_each_element(slot, [&](char *to, float x) { *(float *)to = unscaled(x); });
        else
            for_each_element(slot, [&](char *to, float x) { *(T *)to = (T)unscaled(x); });
    }

    // ---- Segments: after one, the state is transition * state + offset. The first has only an offset. ----

    // The lane's first of D / 8 vectors, 32 apart, for 16 columns.
    METHOD uint4 *saved(int segment, bool is_transition, int column) const {
        return (uint4 *)segment_memory(a, w, D, segment) + (column + (is_transition ? 0 : D)) * (D / 4) +
               fresh_lane();
    }

    METHOD void save_offset() {
        float4 *to = (float4 *)saved(w.index, false, first_column());
#pragma unroll
        for (int n = 0; n < D / 8; n++)
            to[32 * n] = {unscaled(s[n][0]), unscaled(s[n][1]), unscaled(s[n][2]), unscaled(s[n][3])};
    }

    // A warp without columns reads the first one's.
    METHOD void load_offset(int segment) {
        const float4 *from =
            (const float4 *)saved(segment, false, first_column() < a.p.dim_v ? first_column() : 0);
#pragma unroll
        for (int n = 0; n < D / 8; n++) {
            const float4 x = from[32 * n];
            s[n][0] = x.x, s[n][1] = x.y, s[n][2] = x.z, s[n][3] = x.w;
        }
    }

    // Unless it must join earlier segments.
    METHOD void begin() {
        const int lane = fresh_lane(),
                  diagonal = w.is_transition ? first_column() + lane / 4 - lane % 4 * 2 : -D;
        unit = 1;
#pragma unroll
        for (int i = 0; i < D / 2; i++)
            s[i / 4][i % 4] = diagonal + i % 4 / 2 * 8 == i / 4 * 8 + i % 2;
        if (w.index == 0 && w.r.source >= 0 && a.p.pool.state.dtype == RAPT_FLOAT32)
            for_each_element(w.r.source, [](const char *from, float &x) { x = *(const float *)from; });
        else if (w.index == 0 && w.r.source >= 0)
            for_each_element(w.r.source, [](const char *from, float &x) { x = (float)*(const T *)from; });
        if constexpr (F::IS_LAYER)
            add_recorded_rows(s, a.p.recent.layout, is_half<T> ? RAPT_FLOAT16 : RAPT_BFLOAT16,
                              rapt_record_at(&a.p, w.r.source, w.head),
                              recomputed_uniform(w.index ? 0 : w.past.rows), first_column());
    }

    // advance(left) takes the columns through the tokens that are left, or to a checkpoint, whose slot it
    // gives.
    template <typename Advance, typename Save>
    METHOD void run_chunks(Advance advance, Save save_transition) {
        const bool is_last = w.index == w.segments - 1;
        int left = w.length;
#pragma unroll 1
        for (bool has_ended = false; !has_ended;) {
            has_ended = !left;
            int slot = has_ended && is_last ? w.r.destination : -1;
            if (left)
                slot = advance(left);
            if (slot >= 0)
                store(slot);
        }
        if (!F::IS_LARGE && w.is_saved && first_column() < (w.is_transition ? D : a.p.dim_v))
            w.is_transition ? save_transition() : save_offset();
    }
};
