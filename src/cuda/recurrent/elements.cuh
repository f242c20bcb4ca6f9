// Elements of the recurrent operators' inputs, whose type may be known only at run time. Loading does not wait,
// so that several loads can be under way at once.
#pragma once

#include "cuda/cache/quad.cuh"
#include "cuda/ptx/copy.cuh"
#include "plan/gates.h"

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

// The arithmetic from here on is spelled out, so that every body of a kernel has the same bits.

template <typename Function>
DEVICE float4 each_of(float4 a, float4 b, Function function) {
    return {function(a.x, b.x), function(a.y, b.y), function(a.z, b.z), function(a.w, b.w)};
}

DEVICE float4 times(float4 a, float4 b) {
    return each_of(a, b, __fmul_rn);
}

DEVICE float4 times(float4 a, float by) {
    return times(a, {by, by, by, by});
}

DEVICE float dot(float4 a, float4 b, float sum = 0) {
    return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

DEVICE float warp_total(float x) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2)
        x = __fadd_rn(x, __shfl_xor_sync(FULL_WARP, x, distance));
    return x;
}

DEVICE float quick_rsqrt(float x) {
    float y;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

DEVICE float4 sigmoids(float4 x) {
    return {rapt_sigmoid(x.x), rapt_sigmoid(x.y), rapt_sigmoid(x.z), rapt_sigmoid(x.w)};
}
