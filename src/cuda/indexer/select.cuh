// What the kernels that choose keys share. plan/route.h has the words, and docs/internals/sparse.md the
// reasons.
#pragma once

#include "cuda/attention/chosen.cuh"
#include "plan/schedule/select.h"
#include "plan/score_order.h"

struct select_params : rapt_select_pass {
    attention_params a;
    rapt_view weights;
};

// NaN stays NaN.
DEVICE float rectified(float x) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
}

// Each fills in the scores that its rows see.
cudaError_t launch_sm90_scores(const select_params &d, const launch_site &site);
cudaError_t launch_sm80_scores(const select_params &d, const launch_site &site);

cudaError_t launch_top_k(const select_params &d, const launch_site &site);
