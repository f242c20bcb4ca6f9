// Elements whose type may be known only at run time. Loading does not wait, so that several loads can be under
// way at once.
#pragma once

#include "cuda/cache/quad.cuh"
#include "cuda/ptx/copy.cuh"
#include "plan/element.h"

// Of any type, or 0.
struct raw_element {
    uint32_t bits;

    METHOD void load(const char *row, int dtype, int i, bool wanted) {
        const int bytes = dtype == RAPT_FLOAT32 ? 4 : 2;
        bits = 0;
        load_element(bits, row + i * bytes, wanted ? bytes : 0);
    }

    METHOD float value(int dtype) const {
        return dtype == RAPT_FLOAT16 ? unpack<__half>(bits).x
                                     : __uint_as_float(dtype == RAPT_FLOAT32 ? bits : bits << 16);
    }

    METHOD void store(char *to, int dtype) const {
        if (dtype == RAPT_FLOAT32)
            *(uint32_t *)to = bits;
        else
            *(uint16_t *)to = (uint16_t)bits;
    }
};

// Where a kernel knows its 16-bit type, any other is float32.
template <int KNOWN>
DEVICE int type_in(int dtype) {
    return KNOWN == RAPT_ABSENT ? dtype : dtype == RAPT_FLOAT32 ? RAPT_FLOAT32 : KNOWN;
}

// Two aligned elements in global memory, or zeros.
DEVICE float2 load_pair(const char *row, int dtype, int first, bool wanted) {
    int low = 0, high = 0;
    load_words(low, high, row + first * rapt_dtype_bytes(dtype), wanted ? 2 * rapt_dtype_bytes(dtype) : 0);
    const float4 wide = widen_quad({(uint32_t)low}, dtype);
    return dtype == RAPT_FLOAT32 ? float2{__int_as_float(low), __int_as_float(high)} : float2{wide.x, wide.y};
}

// Four aligned elements from `first` on.
DEVICE float4 quad_at(const char *row, int dtype, int first) {
    return dtype == RAPT_FLOAT32 ? *(const float4 *)(row + 4 * first)
                                 : widen_quad(*(const uint2 *)(row + 2 * first), dtype);
}

// Gives them as they then read.
DEVICE float4 set_quad(char *row, int dtype, int first, float4 x) {
    if (dtype == RAPT_FLOAT32)
        return *(float4 *)(row + 4 * first) = x;
    return widen_quad(*(uint2 *)(row + 2 * first) = narrow_quad(x, dtype), dtype);
}

// Up to `count` of four elements in global memory, `step` bytes apart, and zeros. If they are WHOLE they are
// all there or none, contiguous and aligned.
template <bool WHOLE>
struct raw_quad {
    raw_element x[4];

    METHOD void load(const char *from, int64_t step, int dtype, int count) {
        if constexpr (WHOLE) {
            const uint4 bits = load_pairs_or_words(from, count <= 0 ? 0 : dtype == RAPT_FLOAT32 ? 16 : 8);
            x[0] = {bits.x}, x[1] = {bits.y}, x[2] = {bits.z}, x[3] = {bits.w};
        } else {
#pragma unroll
            for (int i = 0; i < 4; i++)
                x[i].load(from + i * step, dtype, 0, i < count);
        }
    }

    // Of a row of `size`.
    METHOD void load_from(const char *row, int dtype, int first, int size) {
        const int bytes = dtype == RAPT_FLOAT32 ? 4 : 2;
        load(row + first * bytes, bytes, dtype, size - first);
    }

    METHOD float4 value(int dtype) const {
        if (WHOLE && dtype != RAPT_FLOAT32)
            return widen_quad({x[0].bits, x[1].bits}, dtype);
        return {x[0].value(dtype), x[1].value(dtype), x[2].value(dtype), x[3].value(dtype)};
    }
};

template <bool WHOLE>
DEVICE void store_elements(char *to, int64_t step, int dtype, int count, float4 x) {
    if (WHOLE && count > 0)
        set_quad(to, dtype, 0, x);
#pragma unroll
    for (int i = 0; i < 4 && !WHOLE; i++)
        if (i < count)
            rapt_store(to + i * step, dtype, 0, (&x.x)[i]);
}

template <bool WHOLE>
DEVICE void store_to(char *row, int dtype, int first, int size, float4 x) {
    const int bytes = dtype == RAPT_FLOAT32 ? 4 : 2;
    store_elements<WHOLE>(row + first * bytes, bytes, dtype, size - first, x);
}
