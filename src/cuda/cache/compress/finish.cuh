// Norming, rotating and storing a pooled key. A thread has four channels.
#pragma once

#include "cuda/cache/compress/layout.cuh"
#include "cuda/cache/pages.cuh"
#include "cuda/cache/quantise.cuh"
#include "cuda/cache/unpack.cuh"
#include "plan/append.h"

// These two are out of line, so that the usual code lies together.

// Any pairs, from a row in shared memory.
static __device__ __noinline__ float4 turn_any_pairs(const rapt_compressing &p, const float *row, int channel,
                                                     int64_t position) {
    const rapt_rotary &r = p.rotary;
    const int apart = r.interleaved ? 1 : r.pairs;
    float4 x = {};
#pragma unroll 1
    for (int own = channel; own < channel + 4; own++) {
        const int i = own - p.rotary_offset;
        const bool is_second = r.interleaved ? i & 1 : i >= r.pairs;
        const int pair = r.interleaved ? i >> 1 : i - is_second * r.pairs;
        x = {x.y, x.z, x.w,
             i < 0 || i >= 2 * r.pairs ? row[own]
             : position < 0 ? NAN
                            : rapt_rotate(row[own], is_second ? row[own - apart] : -row[own + apart],
                                          rapt_load(rapt_at(&r.cos, 0, position, 0), r.cos.dtype, pair),
                                          rapt_load(rapt_at(&r.sin, 0, position, 0), r.cos.dtype, pair))};
    }
    return x;
}

static __device__ __noinline__ void quantise_any_row(const rapt_kv &kv, float *row, int dim, float descale,
                                                     char *to, char *scales) {
    quantise_row(kv, row, dim, descale, to, scales);
}

struct key_finisher {
    const compress_params &d;
    const rapt_compressing &p;
    const rapt_groups &g;
    const int key, channel;
    // These are loaded before the pooling.
    int page[2];
    int64_t position;
    float descale;
    raw_quad<true> weights;
    uint2 cosines, sines;

    METHOD bool has_position() const { return position >= 0 && position < p.rotary.positions; }
    METHOD bool is_turned() const { return (unsigned)(channel - p.rotary_offset) < 2u * p.rotary.pairs; }
    METHOD int column() const { return rapt_divide(key, p.by_page_size); }

    METHOD void start() {
        const rapt_rotary &r = p.rotary;
        page[0] = g.index, page[1] = 0;
        load_words(page[0], page[1], table_entry(p.table, g.index, column()), p.table.width);
        position = rapt_position_of_key(&p, &g, key);
        descale = rapt_descale(&p.cache.k.descale, g.index, 0);
        const bool turns = d.turns_quads && is_turned() && has_position();
        cosines =
            load_pairs(rapt_at(&r.cos, 0, (unsigned)position, 0) + 2 * (channel - p.rotary_offset), turns);
        sines = load_pairs(rapt_at(&r.sin, 0, (unsigned)position, 0) + 2 * (channel - p.rotary_offset), turns);
        weights.load_from(p.norm.weights, p.norm.dtype, channel, d.has_weight_quads ? p.dim : 0);
    }

    METHOD void wait_for_row() const { bar_sync(1, d.row_threads); }

    METHOD void put_in_row(float *row, float4 x) const {
        wait_for_row(); // for its readers
        *(float4 *)(row + channel) = x;
        wait_for_row(); // and for all of it
    }

    METHOD void norm(float4 &x, float *squares) const {
        float sum = rapt_quad_squares(x.x, x.y, x.z, x.w);
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2)
            sum += __shfl_xor_sync(FULL_WARP, sum, distance);
        if (d.row_threads > 32) {
            if (lane_id() == 0)
                squares[threadIdx.x / 32] = sum;
            wait_for_row(); // for each warp's squares
            sum = 0;
#pragma unroll
            for (int warp = 0; 128 * warp < RAPT_MAX_HEAD_SIZE; warp++)
                sum += 32 * warp < d.row_threads ? squares[warp] : 0;
        }
        float4 by = weights.value(p.norm.dtype);
        if (!d.has_weight_quads) {
            raw_quad<false> raw;
            raw.load_from(p.norm.weights, p.norm.dtype, channel, p.dim), by = raw.value(p.norm.dtype);
        }
        const float factor = rapt_norm_factor(&p.norm, sum);
        x = {rapt_normed(x.x, factor, by.x), rapt_normed(x.y, factor, by.y), rapt_normed(x.z, factor, by.z),
             rapt_normed(x.w, factor, by.w)};
    }

    // A bad position makes the channels NaN.
    METHOD void turn(float4 &x, float *row) const {
        if (!d.turns_quads) {
            put_in_row(row, x);
            x = turn_any_pairs(p, row, channel, has_position() ? position : -1);
        } else if (is_turned()) {
            const float2 cos = has_position() ? (const float2 &)cosines : float2{NAN, NAN},
                         sin = (const float2 &)sines;
            x = {rapt_rotate(x.x, -x.y, cos.x, sin.x), rapt_rotate(x.y, x.x, cos.x, sin.x),
                 rapt_rotate(x.z, -x.w, cos.y, sin.y), rapt_rotate(x.w, x.z, cos.y, sin.y)};
        }
    }

    // With the format known to the compiler, and perhaps that there is no descale.
    template <int DTYPE>
    METHOD void quantise_as(float4 x, char *to, char *scales) const {
        rapt_kv k = p.cache.k;
        k.rows.dtype = DTYPE, k.format = rapt_kv_of(k.rows).format;
        x = channel < p.cache.dim ? x : float4{1, 1, 1, 1}; // dividing zeros is slow
        quantise_quads<1>(k, &x, channel, p.cache.dim, rapt_format_has(DTYPE, RAPT_NEEDS_SCALES) ? descale : 1,
                          to, scales);
    }

    METHOD void store(float4 x, float *row) const {
        const rapt_kv &k = p.cache.k;
        const unsigned offset = key - column() * p.cache.page_size;
        const int dim = p.cache.dim, width = k.scales.width;
        const auto row_in = [&](const rapt_view &view) { return rapt_at(&view, (unsigned)page[0], offset, 0); };
        char *to = row_in(k.rows), *scales = row_in(k.scales.rows);
        if (d.stores_quads && channel < p.dim && (channel >= dim || !width))
            set_quad(channel >= dim ? row_in(p.rope_cache) : to, RAPT_BFLOAT16,
                     channel >= dim ? channel - dim : channel, x);
        if (d.quantises_quads) {
            k.format.bits == 8 ? quantise_as<e4m3::DTYPE>(x, to, scales)
                               : quantise_as<from_e2m1::DTYPE>(x, to, scales);
        } else if (width) {
            put_in_row(row, x);
            if (threadIdx.x < 32)
                quantise_any_row(k, row, dim, descale, to, scales);
        }
#pragma unroll 1
        for (int i = channel; !d.stores_quads && i < rapt_min(channel + 4, p.dim); i++) {
            if (i >= dim)
                rapt_store(row_in(p.rope_cache), p.rope_cache.dtype, i - dim, x.x);
            else if (!width)
                rapt_encode(to, k.rows.dtype, i, x.x / descale);
            x = {x.y, x.z, x.w, 0};
        }
    }

    METHOD void finish(float4 x, float *row, float *squares) const {
#pragma unroll
        for (int c = 0; c < 4; c++)
            (&x.x)[c] = channel + c < p.dim ? (&x.x)[c] : 0;
        if (p.norm.weights)
            norm(x, squares);
        if (p.rotary.pairs)
            turn(x, row);
        rapt_fault fault = {0, g.index};
        if (rapt_within(&fault, RAPT_FAULT_PAGE, join_words(page[0], page[1], p.table.width), 0,
                        p.cache.pages - 1))
            store(x, row);
        if (threadIdx.x == 0 && ((p.rotary.pairs && !rapt_position_exists(&p, position, &fault)) || fault.kind))
            report(d.faults, fault);
    }
};
