// Four 16-bit elements whose type may be known only at run time.
#pragma once

#include "cuda/ptx/warp.cuh"
#include "rapt/rapt.h"

DEVICE float4 widen_quad(uint2 pairs, int dtype) {
    const octet wide = widen_octet({pairs.x, pairs.y}, dtype == RAPT_BFLOAT16);
    return {wide.x[0], wide.x[1], wide.x[2], wide.x[3]};
}

DEVICE uint2 narrow_quad(float4 x, int dtype) {
    const uint4 pairs = narrow_octet({{x.x, x.y, x.z, x.w}}, dtype == RAPT_BFLOAT16);
    return {pairs.x, pairs.y};
}
