// The state pool, for the kernels of any recurrent operator.
#pragma once

#include "cuda/cache/formats.cuh"
#include "plan/schedule/recurrent.h"

struct recurrent_params {
    fault_sink faults;
    workspace *scratch;
    int short_len;            // requests with at most this many tokens are not the chunked kernel's
    int segment_tokens;       // of the chunked kernel
    rapt_state_tiling tiling; // of the others
    int compared;             // requests with which a block compares its own: all, or none after check.cu
    bool is_checked;
    bool norms_apart;
    rapt_recurrent p;
};

constexpr int QUAD = RAPT_QUAD;

static inline recurrent_params params_of(const rapt_recurrent &p, workspace *scratch, const launch_site &site) {
    const rapt_route &r = site.route;
    const bool is_checked =
        p.batch && p.batch <= RAPT_METADATA_BYTES && (p.pool.checkpoints.width || p.batch > RAPT_MOST_COMPARED);
    return {site.device->faults, scratch,        r.short_len,
            r.segment_tokens,    r.state_tiling, is_checked ? 0 : p.batch,
            is_checked,          r.norms_apart,  p};
}

// It launches nothing unless the call `is_checked`.
cudaError_t launch_check(const recurrent_params &a, const launch_site &site);

// What that leaves in the workspace's metadata, as bits of a byte for each request.
enum verdict { ALONE = 0, WRITES_A_SLOT_TWICE = 1, FAULTED = 2 };
static_assert(RAPT_MAX_CHECKPOINT_BATCH <= RAPT_METADATA_BYTES);

DEVICE int verdict_of(const recurrent_params &a, int b) {
    return a.is_checked ? a.scratch->metadata[b] : ALONE;
}

// Without requests there are blocks all the same, to clear the output.
template <auto KERNEL, typename... More>
static cudaError_t launch_state_tiles(const recurrent_params &a, const launch_site &site, int threads,
                                      int bytes, More... more) {
    return launch<KERNEL>(site, (int64_t)rapt_max(a.p.batch, 1) * a.p.heads * a.tiling.tiles, threads, bytes, a,
                          more...);
}

// Calls run(x), where x.DTYPE is this one of a state's types.
template <typename Run>
static cudaError_t for_type(int dtype, Run run) {
    return dtype == RAPT_FLOAT32   ? run(format<float, RAPT_FLOAT32, 32>{})
           : dtype == RAPT_FLOAT16 ? run(f16{})
                                   : run(bf16{});
}

// Works out what is wrong, so that the callers need keep no fault in registers.
DEVICE void report_request(const recurrent_params &a, int b, int head, int other) {
    rapt_fault fault = {};
    if (!rapt_request_is_sound(&a.p, b, head, other, &fault))
        rapt_name_fault(&a.p, &fault), report(a.faults, fault);
}

// False for a bad one. Without slopes it is true.
DEVICE bool read_slope(const rapt_recurrent &p, int head, float *slope) {
    rapt_fault unused;
    return !p.slopes.data || rapt_read_slope(&p, head, slope, &unused);
}

// By the whole block, which learns the same answer. `resolved` is what rapt_resolve_request returned.
DEVICE bool request_is_legal(const recurrent_params &a, const rapt_request &r, int head, bool resolved,
                             float *slope) {
    const bool legal = read_slope(a.p, head, slope) && resolved && verdict_of(a, r.index) < FAULTED;
    const int clash = rapt_find_clash(&a.p, &r, (int)threadIdx.x, (int)blockDim.x, a.compared);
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
