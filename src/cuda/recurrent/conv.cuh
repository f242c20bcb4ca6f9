// The recurrent layers' convolution, for a lane that has four channels.
#pragma once

#include "cuda/recurrent/elements.cuh"
#include "cuda/recurrent/pool.cuh"
#include "plan/chunks.h"

// A kernel that KNOWS the tokens' type has whole quads of channels.
template <int KNOWN>
struct raw_filter {
    raw_quad<true> taps[QUAD], bias;

    // If it `has_quads`.
    METHOD void load(const rapt_conv &conv, int channel, int count) {
        const char *weights = conv.weights.data + (int64_t)channel * (int)conv.weights.head;
        uint4 bits[QUAD] = {};
        if (count > 0 && conv.weights.dtype == RAPT_FLOAT32) {
#pragma unroll
            for (int i = 0; i < QUAD; i++)
                bits[i] = ((const uint4 *)weights)[i];
        } else if (count > 0) {
#pragma unroll
            for (int i = 0; i < QUAD; i++) {
                const uint2 pairs = ((const uint2 *)weights)[i];
                bits[i].x = pairs.x, bits[i].y = pairs.y;
            }
        }
        memcpy(taps, bits, sizeof taps);
        bias.load_from(conv.bias.data, type_in<KNOWN>(conv.bias.dtype), channel,
                       conv.bias.data ? channel + count : 0);
    }
};

template <int KNOWN>
struct filter {
    float4 taps[QUAD], bias; // a channel's taps come oldest first, and those that it lacks are its first, and 0

    METHOD void widen(const rapt_conv &conv, const raw_filter<KNOWN> &raw) {
#pragma unroll
        for (int i = 0; i < QUAD; i++)
            taps[i] = raw.taps[i].value(type_in<KNOWN>(conv.weights.dtype));
        bias = raw.bias.value(type_in<KNOWN>(conv.bias.dtype));
    }

    METHOD void load(const rapt_conv &conv, int channel, int count) {
        if (KNOWN && conv.has_quads) {
            raw_filter<KNOWN> raw;
            raw.load(conv, channel, count);
            return widen(conv, raw);
        }
        const int dtype = type_in<KNOWN>(conv.weights.dtype), bias_type = type_in<KNOWN>(conv.bias.dtype);
        const char *weights = rapt_at(&conv.weights, 0, 0, channel),
                   *biases = rapt_at(&conv.bias, 0, 0, channel);
        raw_quad<false> raw_bias;
        raw_bias.load(biases, conv.bias.head, bias_type, conv.bias.data ? count : 0);
#pragma unroll 1
        for (int i = 0; i < QUAD; i++, weights += conv.weights.head) {
            raw_quad<false> raw;
            raw.load(weights + (conv.width - 1) * conv.weights.token, -conv.weights.token, dtype,
                     i < count ? conv.width : 0);
            const float4 by_age = raw.value(dtype);
            taps[0] = taps[1], taps[1] = taps[2], taps[2] = taps[3],
            taps[3] = {by_age.w, by_age.z, by_age.y, by_age.x};
        }
        bias = raw_bias.value(bias_type);
    }

    METHOD void scale(float by) {
#pragma unroll
        for (float4 &of_channel : taps)
            of_channel = times(of_channel, by);
        bias = times(bias, by);
    }

    // Inputs come latest first. Those past the filter's width must be finite.
    METHOD float4 apply(const float4 (&x)[RAPT_MAX_CONV_WIDTH], bool is_linear = false) const {
        const float4 sums = {dot(taps[0], {x[3].x, x[2].x, x[1].x, x[0].x}, bias.x),
                             dot(taps[1], {x[3].y, x[2].y, x[1].y, x[0].y}, bias.y),
                             dot(taps[2], {x[3].z, x[2].z, x[1].z, x[0].z}, bias.z),
                             dot(taps[3], {x[3].w, x[2].w, x[1].w, x[0].w}, bias.w)};
        return is_linear ? sums : times(sums, sigmoids(sums));
    }

    // For consecutive tokens: the window moves on by one.
    METHOD float4 slide(float4 (&x)[RAPT_MAX_CONV_WIDTH], float4 latest, int width,
                        bool is_linear = false) const {
        x[3] = x[2], x[2] = x[1], x[1] = x[0], x[0] = latest;
        if (width < RAPT_MAX_CONV_WIDTH)
            x[3] = {}, x[2] = width > 2 ? x[2] : float4{};
        return apply(x, is_linear);
    }
};

// By a block: calls visit(slot, token) for a request's checkpoints in order, and then for its destination.
template <typename Visit>
DEVICE void for_each_saved_slot(const rapt_recurrent &p, const rapt_request &r, Visit visit) {
    constexpr int BATCH = 8;
    const int stretch = BATCH * (int)blockDim.x;
    const auto slot_at = [&](int token) {
        const int slot = (int)rapt_checkpoint(&p, r.index, r.start + rapt_min(token, r.length - 1));
        return token < r.length ? slot : -1;
    };
    unsigned named = 0;
#pragma unroll 1
    for (int next = 0, own = -1;;) {
#pragma unroll 1
        while (!named && p.pool.checkpoints.width && next < r.length) {
            bool has_any = next % stretch;
#pragma unroll
            for (int i = 0; i < BATCH && next % stretch == 0; i++)
                has_any |= slot_at(next + i * (int)blockDim.x + (int)threadIdx.x) >= 0;
            if (next % stretch == 0 && !__syncthreads_or(has_any)) { // orders nothing
                next += stretch;
                continue;
            }
            own = slot_at(next + lane_id()), named = __ballot_sync(FULL_WARP, own >= 0), next += 32;
        }
        const int lane = __ffs((int)named) - 1,
                  slot = named ? __shfl_sync(FULL_WARP, own, lane) : r.destination;
        if (slot >= 0)
            visit(slot, named ? next - 32 + lane : r.length - 1);
        if (!named)
            return;
        named &= named - 1;
    }
}
