// The state pool, for the kernels of any recurrent operator.
#pragma once

#include "cuda/cache/formats.cuh"
#include "plan/element.h"
#include "plan/mask.h"
#include "plan/pool.h"

struct recurrent_params {
    rapt_recurrent p;
    fault_sink faults;
    workspace *scratch;
    int short_len;      // requests with at most this many tokens are not the chunked kernel's
    int segment_tokens; // of the chunked kernel
};

constexpr int QUAD = 4; // elements of a state that are moved at once

// Works out what is wrong, so that the callers need keep no fault in registers.
DEVICE void report_request(const recurrent_params &a, int b, int head, int other) {
    rapt_request r;
    rapt_fault fault = {};
    float slope;
    if (!rapt_resolve_request(&a.p, b, &r, &fault) ||
        (a.p.slopes.data && !rapt_read_slope(&a.p, head, &slope, &fault)) ||
        !rapt_slots_are_apart(&a.p, &r, other, &fault))
        report(a.faults, fault);
}

// One of the requests first, first + step, ... that shares a written slot with r; or r itself.
DEVICE int find_clash(const rapt_recurrent &p, const rapt_request &r, int first, int step) {
    rapt_fault unused;
    int clash = r.index;
#pragma unroll 2
    for (int other = first; other < p.batch; other += step)
        clash = rapt_slots_are_apart(&p, &r, other, &unused) ? clash : other;
    return clash;
}

// False for a bad one. Without slopes it is true.
DEVICE bool read_slope(const rapt_recurrent &p, int head, float *slope) {
    rapt_fault unused;
    return !p.slopes.data || rapt_read_slope(&p, head, slope, &unused);
}

// By the whole block, which learns the same answer. `resolved` is what rapt_resolve_request returned.
DEVICE bool request_is_legal(const recurrent_params &a, const rapt_request &r, int head, bool resolved,
                             float *slope) {
    const bool legal = read_slope(a.p, head, slope) && resolved;
    const int clash = find_clash(a.p, r, (int)threadIdx.x, (int)blockDim.x);
    if (!__syncthreads_or(!legal || clash != r.index))
        return true;
    if (clash != r.index || threadIdx.x == 0)
        report_request(a, r.index, head, clash);
    return false;
}

// By the whole block, or its first `warps`: `count` columns of one head of some tokens.
DEVICE void fill_output(const rapt_recurrent &p, int request, rapt_range tokens, int head, int first, int count,
                        float value, int warps = 0) {
    for (int t = tokens.begin + warp_id(); t < tokens.end; t += warps ? warps : (int)blockDim.x / 32)
        for (int column = first + lane_id(); column < rapt_min(first + count, p.dim_v); column += 32)
            rapt_store(rapt_at(&p.out, request, t, head), p.out.dtype, column, value);
}

// The last request's blocks zero the packed tokens that belong to no request.
DEVICE void clear_unowned(const rapt_recurrent &p, int b, int head, int first, int count) {
    if (b != rapt_max(p.batch - 1, 0) || !p.tokens.offsets.width)
        return;
    const rapt_range owned = rapt_owned_tokens(&p.tokens, p.batch);
    fill_output(p, 0, {0, owned.begin}, head, first, count, 0);
    fill_output(p, 0, {owned.end, p.tokens.count}, head, first, count, 0);
}

// Aligned, and past the caches: a state is used once in a step.
template <int STATE>
DEVICE float4 load_quad(const char *from) {
    if constexpr (STATE == RAPT_FLOAT32)
        return __ldcs((const float4 *)from);
    else {
        const uint2 x = __ldcs((const uint2 *)from);
        const float2 low = STATE == RAPT_FLOAT16 ? unpack<__half>(x.x) : unpack<__nv_bfloat16>(x.x);
        const float2 high = STATE == RAPT_FLOAT16 ? unpack<__half>(x.y) : unpack<__nv_bfloat16>(x.y);
        return {low.x, low.y, high.x, high.y};
    }
}

template <int STATE>
DEVICE void store_quad(char *to, float4 x) {
    if constexpr (STATE == RAPT_FLOAT32)
        __stcs((float4 *)to, x);
    else if constexpr (STATE == RAPT_FLOAT16)
        __stcs((uint2 *)to, make_uint2(pack<__half>(x.x, x.y), pack<__half>(x.z, x.w)));
    else
        __stcs((uint2 *)to, make_uint2(pack<__nv_bfloat16>(x.x, x.y), pack<__nv_bfloat16>(x.z, x.w)));
}
