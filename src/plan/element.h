/* Elements of 16 or 32 bits, whose type is known only at run time. format.h has the quantised ones. */
#ifndef RAPT_PLAN_ELEMENT_H
#define RAPT_PLAN_ELEMENT_H

#include "plan/divide.h"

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

RAPT_SHARED float rapt_descale(const rapt_view *descale, int b, int kv_head) {
    return descale->data ? *rapt_float_at(descale, b, 0, kv_head) : 1;
}

/* Also the LSE of a row that sees no key. */
RAPT_SHARED float rapt_sink(const rapt_attention *p, int head) {
    return p->sinks.data ? rapt_load(rapt_at(&p->sinks, 0, 0, head), p->sinks.dtype, 0) : -INFINITY;
}

#endif
