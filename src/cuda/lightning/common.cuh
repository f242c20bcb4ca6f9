// What the two kernels of lightning attention share.
#pragma once

#include "cuda/launch.cuh"
#include "plan/element.h"
#include "plan/mask.h"
#include "plan/request.h"

struct lightning_params {
    rapt_lightning_problem p;
    fault_sink faults;
    workspace *scratch;
    int short_len;      // requests with at most this many tokens are the recurrent kernel's
    int segment_tokens; // of the chunked kernel
};

cudaError_t launch_recurrent(const lightning_params &a, const launch_site &site);
cudaError_t launch_chunked(lightning_params a, const launch_site &site);

// Works out what is wrong, so that the callers need keep no fault in registers.
DEVICE void report_request(const lightning_params &a, int b, int head, int other) {
    rapt_request r;
    rapt_fault fault;
    float slope;
    if (!rapt_resolve_request(&a.p, b, &r, &fault) || !rapt_read_slope(&a.p, head, &slope, &fault) ||
        !rapt_slots_are_apart(&a.p, &r, other, &fault))
        report(a.faults, fault);
}

// By the whole block, which learns the same answer. `resolved` is what rapt_resolve_request returned.
DEVICE bool request_is_legal(const lightning_params &a, const rapt_request &r, int head, bool resolved,
                             float *slope) {
    rapt_fault unused;
    const bool legal = rapt_read_slope(&a.p, head, slope, &unused) && resolved;
    int clash = r.index;
#pragma unroll 2
    for (int other = (int)threadIdx.x; other < a.p.batch; other += (int)blockDim.x)
        clash = rapt_slots_are_apart(&a.p, &r, other, &unused) ? clash : other;
    if (!__syncthreads_or(!legal || clash != r.index))
        return true;
    if (clash != r.index || threadIdx.x == 0)
        report_request(a, r.index, head, clash);
    return false;
}

// By the whole block: `count` columns of one head of some tokens.
DEVICE void fill_output(const rapt_lightning_problem &p, int request, rapt_range tokens, int head, int first,
                        int count, float value) {
    for (int t = tokens.begin + warp_id(); t < tokens.end; t += (int)blockDim.x / 32)
        for (int column = first + lane_id(); column < rapt_min(first + count, p.dim_v); column += 32)
            rapt_store(rapt_at(&p.out, request, t, head), p.dtype, column, value);
}
