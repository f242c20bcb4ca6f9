// The gated norm with which a recurrent layer ends, for a lane that has four channels of a head.
#pragma once

#include "cuda/recurrent/elements.cuh"

DEVICE float norm_factor(const rapt_norm &norm, float squares) {
    return rsqrtf(fmaf(squares, norm.inverse_dim, norm.eps));
}

DEVICE float4 gated(const rapt_gated_norm &n, float4 o, float factor, float4 weights, float4 gates) {
    return times(times(times(o, factor), weights),
                 n.is_sigmoid ? sigmoids(gates) : times(gates, sigmoids(gates)));
}
