// A result over other keys, which is merged into a row as that is finished. It may lie where the row goes. So
// its LSE is read before any thread can have finished a part of the row, and each column by the thread that
// writes it.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "cuda/cache/elements.cuh"

// The build makes this 0 for kernels that do not declare RAPT_FEATURE_PRIOR, to spare them the code.
#ifndef RAPT_HAS_PRIOR
#define RAPT_HAS_PRIOR 1
#endif

DEVICE bool has_prior(const rapt_attention &p) {
    return RAPT_HAS_PRIOR && p.prior_out.dtype;
}

// Among all of a call's rows. It is below 2^31.
DEVICE unsigned row_number(const rapt_attention &p, int sequence, int token, int head) {
    return ((p.queries.offsets.width ? 0 : sequence * p.queries.count) + token) * p.heads + head;
}

DEVICE char *numbered_row(const rapt_attention &p, const rapt_view &view, unsigned row) {
    const unsigned token = row / p.heads;
    return rapt_at(&view, token / p.queries.count, token % p.queries.count, row % p.heads);
}

// x * by, and a share of the prior's. A row that saw no key has a `by` of 0, and may hold a neighbour's NaN.
DEVICE float with_prior(float x, float by, float prior, float share) {
    return fmaf(prior, share, by == 0 ? 0 : __fmul_rn(x, by));
}
