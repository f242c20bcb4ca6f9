// The rows that no tile covers. The tensor-core kernels skip sequences without keys, so one kernel of each
// call also walks the batch once: it reports faults, and fills such sequences and the padding rows.
#pragma once

#include "cuda/attention/output.cuh"
#include "cuda/runtime/launch.cuh"
#include "plan/combine.h"
#include "plan/mask.h"

// By a warp, for a token that sees no key. Every kernel has this code, so it is short and not fast.
DEVICE void copy_prior(const rapt_attention &p, int sequence, int token) {
#pragma unroll 1
    for (int head = 0; head < p.heads; head++) {
        float lse = rapt_sink(&p, head);
        const float share =
            rapt_share_with_prior(&lse, *rapt_float_at(&p.prior_lse, sequence, token, head)).prior;
        const char *prior = rapt_at(&p.prior_out, sequence, token, head),
                   *gate = gate_of(p, sequence, token, head);
        uint32_t *out = (uint32_t *)rapt_at(&p.out, sequence, token, head);
        __syncwarp(); // the LSE's writer waits for its readers
        if (p.lse.data && lane_id() == 0)
            *rapt_float_at(&p.lse, sequence, token, head) = lse;
#pragma unroll 1
        for (int pair = lane_id(); 2 * pair < p.cache.dim_v; pair += 32) {
            float2 x = load_pair(prior, p.prior_out.dtype, 2 * pair, share != 0);
            x = {x.x * share, x.y * share};
            if (gate)
                gate_pair(x.x, x.y, ((const uint32_t *)gate)[pair], p.out.dtype);
            out[pair] = narrow_quad({x.x, x.y}, p.out.dtype).x;
        }
    }
}

// One warp; output and LSE become NaN, or those of a row that sees no key.
DEVICE void fill_token(const rapt_attention &p, int sequence, int token, bool faulted) {
    if (has_prior(p) && !faulted)
        return copy_prior(p, sequence, token);
    const unsigned bits = faulted ? 0x7fff7fffu : 0; // NaN in both 16-bit types
    const int chunks = p.cache.dim_v / 8;
#pragma unroll 1
    for (int head = lane_id() / 8; head < p.heads; head += 4) {
        uint4 *row = (uint4 *)rapt_at(&p.out, sequence, token, head);
#pragma unroll 1
        for (int chunk = lane_id() % 8; chunk < chunks; chunk += 8)
            row[chunk] = make_uint4(bits, bits, bits, bits);
        if (p.lse.data && lane_id() % 8 == 0)
            *rapt_float_at(&p.lse, sequence, token, head) = faulted ? NAN : rapt_sink(&p, head);
    }
}

// Called by `warps` warps, numbered from 0.
DEVICE void fill_empty_rows(const attention_params &a, int warp, int warps) {
    const rapt_attention &p = a.p;
    if (!a.fills_empty_rows)
        return;
#pragma unroll 1
    for (int b = warp; b < p.batch; b += warps) {
        rapt_sequence s;
        rapt_fault fault;
        const bool legal = rapt_resolve(&p, b, &s, &fault);
        if (!legal && lane_id() == 0)
            report(a.faults, fault);
#pragma unroll 1
        for (int i = 0; !s.k_len && i < s.q_len; i++)
            fill_token(p, b, s.q_start + i, !legal);
    }
    const rapt_range owned = rapt_owned_tokens(&p.queries, recomputed(p.batch));
    const int length = owned.end - owned.begin;
#pragma unroll 1
    for (int i = warp; i < p.queries.count - length; i += warps)
        fill_token(p, 0, i < owned.begin ? i : i + length, false);
}
