/* Elements whose type is known only at run time, and the row operations built on them. */
#ifndef RAPT_PLAN_ELEMENT_H
#define RAPT_PLAN_ELEMENT_H

#include "plan/problem.h"

#include <math.h>
#include <string.h>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

RAPT_SHARED float rapt_from_bits(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

RAPT_SHARED uint32_t rapt_to_bits(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

RAPT_SHARED float rapt_widen_half(uint16_t half) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(half));
#else
    const uint32_t sign = (uint32_t)(half & 0x8000) << 16, size = half & 0x7fff;
    if (size < 0x400)
        return rapt_from_bits(sign | rapt_to_bits((float)size * 0x1p-24f));
    return rapt_from_bits(sign | ((size << 13) + ((size >= 0x7c00 ? 224u : 112u) << 23)));
#endif
}

RAPT_SHARED float rapt_widen_bfloat(uint16_t bits) {
    return rapt_from_bits((uint32_t)bits << 16);
}

/* FP8's bits are those of a half with one exponent bit less. */
RAPT_SHARED float rapt_widen_fp8(uint8_t bits) {
    return (bits & 0x7f) == 0x7f ? NAN
                                 : 256 * rapt_widen_half((uint16_t)((bits & 0x80) << 8 | (bits & 0x7f) << 7));
}

/* The narrowings round to nearest, ties to even. */
RAPT_SHARED uint16_t rapt_narrow_half(float x) {
#ifdef __CUDA_ARCH__
    return __half_as_ushort(__float2half_rn(x));
#else
    const uint32_t sign = (rapt_to_bits(x) >> 16) & 0x8000, size = rapt_to_bits(x) & 0x7fffffff;
    if (size >= 0x47800000)
        return (uint16_t)(sign | (size > 0x7f800000 ? 0x7e00 : 0x7c00));
    if (size < 0x38800000) /* subnormal: the floats next to 0.5 have its spacing, 2^-24 */
        return (uint16_t)(sign | (rapt_to_bits(fabsf(x) + 0.5f) - rapt_to_bits(0.5f)));
    return (uint16_t)(sign | ((size - (112u << 23) + 0xfff + ((size >> 13) & 1)) >> 13));
#endif
}

RAPT_SHARED uint16_t rapt_narrow_bfloat(float x) {
    const uint32_t bits = rapt_to_bits(x);
    return (uint16_t)((bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

/* Saturates at 448. */
RAPT_SHARED uint8_t rapt_narrow_fp8(float x) {
    const uint32_t sign = (rapt_to_bits(x) >> 24) & 0x80, size = rapt_to_bits(x) & 0x7fffffff;
    if (size >= 0x43e00000)
        return (uint8_t)(sign | (size > 0x7f800000 ? 0x7f : 0x7e));
    if (size < 0x3c800000) /* subnormal: the floats next to 2^14 have its spacing, 2^-9 */
        return (uint8_t)(sign | (rapt_to_bits(fabsf(x) + 0x1p14f) - rapt_to_bits(0x1p14f)));
    return (uint8_t)(sign | ((size - (120u << 23) + 0x7ffff + ((size >> 20) & 1)) >> 20));
}

RAPT_SHARED float rapt_load(const void *row, int dtype, int i) {
    if (dtype == RAPT_FLOAT32)
        return ((const float *)row)[i];
    const uint16_t bits = ((const uint16_t *)row)[i];
    return dtype == RAPT_BFLOAT16 ? rapt_widen_bfloat(bits) : rapt_widen_half(bits);
}

RAPT_SHARED void rapt_store(void *row, int dtype, int i, float x) {
    if (dtype == RAPT_FLOAT32)
        ((float *)row)[i] = x;
    else
        ((uint16_t *)row)[i] = dtype == RAPT_BFLOAT16 ? rapt_narrow_bfloat(x) : rapt_narrow_half(x);
}

/* The same for a cache, which may be in FP8. Loading leaves the descale to the caller. */
RAPT_SHARED float rapt_load_cached(const void *row, int dtype, int i) {
    return dtype == RAPT_FLOAT8_E4M3 ? rapt_widen_fp8(((const uint8_t *)row)[i]) : rapt_load(row, dtype, i);
}

RAPT_SHARED void rapt_store_cached(void *row, int dtype, int i, float x, float descale) {
    if (dtype == RAPT_FLOAT8_E4M3)
        ((uint8_t *)row)[i] = rapt_narrow_fp8(x / descale);
    else
        rapt_store(row, dtype, i, x);
}

RAPT_SHARED float rapt_descale(const rapt_view *descale, int b, int kv_head) {
    return descale->data ? *rapt_float_at(descale, b, 0, kv_head) : 1;
}

/* Also the LSE of a row that sees no key. */
RAPT_SHARED float rapt_sink(const rapt_attention *p, int head) {
    return p->sinks.data ? rapt_load(rapt_at(&p->sinks, 0, 0, head), p->sinks_dtype, 0) : -INFINITY;
}

/* How a finished row's weighted sum of values becomes its output, and its LSE. */
typedef struct rapt_closing {
    float factor, lse;
} rapt_closing;

/* `sum` is that of exp(score - top). The result means nothing if that is 0. */
RAPT_SHARED rapt_closing rapt_close_row(const rapt_attention *p, int b, int head, float top, float sum) {
    const float sink = rapt_sink(p, head), both = fmaxf(top, sink), shrink = expf(top - both);
    const float total = sum * shrink + expf(sink - both);
    rapt_closing closing;
    closing.factor = shrink * rapt_descale(&p->cache.v_descale, b, head / p->group) / total;
    closing.lse = both + logf(total);
    return closing;
}

/* On a GPU two kernels turn rows, and must give the same bits. */
RAPT_SHARED float rapt_turn(float x, float partner, float cos, float sin) {
#ifdef __CUDA_ARCH__
    return fmaf(x, cos, __fmul_rn(partner, sin));
#else
    return x * cos + partner * sin;
#endif
}

/* Element i of a row turned to `position`, before rounding. Elements past the rotary size pass through. */
RAPT_SHARED float rapt_turned(const rapt_rotary *r, int position, const void *row, int dtype, int i) {
    const float x = rapt_load(row, dtype, i);
    if (i >= 2 * r->pairs)
        return x;
    const bool second = r->interleaved ? (i & 1) != 0 : i >= r->pairs;
    const int pair = r->interleaved ? i / 2 : i - (second ? r->pairs : 0);
    const int apart = r->interleaved ? 1 : r->pairs;
    const float partner = second ? rapt_load(row, dtype, i - apart) : -rapt_load(row, dtype, i + apart);
    return rapt_turn(x, partner, rapt_load(rapt_at(&r->cos, 0, position, 0), r->dtype, pair),
                     rapt_load(rapt_at(&r->sin, 0, position, 0), r->dtype, pair));
}

/* Element i of a query as attention sees it: turned, then rounded to its type. */
RAPT_SHARED float rapt_query_element(const rapt_attention *p, int position, const void *row, int i) {
    const float x = rapt_turned(&p->rotary, position, row, p->dtype, i);
    if (p->dtype == RAPT_FLOAT32)
        return x;
    return p->dtype == RAPT_BFLOAT16 ? rapt_widen_bfloat(rapt_narrow_bfloat(x))
                                     : rapt_widen_half(rapt_narrow_half(x));
}

/* Merges elements first, first + step, ... of one row; the caller with first = 0 writes the LSE too.
 * An empty side's output is not read. */
RAPT_SHARED void rapt_merge_row(const rapt_merging *p, int64_t row, int first, int step) {
    const int64_t h = row % p->heads, t = row / p->heads % p->tokens, b = row / p->heads / p->tokens;
    const float lse_a = *rapt_float_at(&p->lse_a, b, t, h), lse_b = *rapt_float_at(&p->lse_b, b, t, h);
    const bool has_a = !isinf(lse_a), has_b = !isinf(lse_b);
    const float top = fmaxf(has_a ? lse_a : -INFINITY, has_b ? lse_b : -INFINITY);
    const float weight_a = has_a ? expf(lse_a - top) : 0, weight_b = has_b ? expf(lse_b - top) : 0;
    const float sum = weight_a + weight_b;
    for (int i = first; i < p->dim; i += step) {
        const float x = has_a ? weight_a / sum * rapt_load(rapt_at(&p->out_a, b, t, h), p->dtype, i) : 0;
        const float y = has_b ? weight_b / sum * rapt_load(rapt_at(&p->out_b, b, t, h), p->dtype, i) : 0;
        rapt_store(rapt_at(&p->out, b, t, h), p->dtype, i, x + y);
    }
    if (first == 0)
        *rapt_float_at(&p->lse, b, t, h) = top + logf(sum);
}

#endif
