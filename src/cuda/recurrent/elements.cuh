// The recurrent operators' arithmetic on quads. It is spelled out, so that every body of a kernel has the same
// bits.
#pragma once

#include "cuda/cache/elements.cuh"
#include "plan/gates.h"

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
