// What the kernels that choose keys share. plan/route.h has the words, and docs/internals/sparse.md the
// reasons.
#pragma once

#include "cuda/attention/chosen.cuh"
#include "cuda/attention/find_query.cuh"
#include "plan/schedule/select.h"
#include "plan/score_order.h"

struct select_params : rapt_select_pass {
    query_finder finder;
    rapt_view weights;
    attention_params a;
};

// Of row r of the pass.
DEVICE rapt_select_view view_at(const select_params &d, int r) {
    if (r >= d.tokens)
        return {-1};
    const found_query found = d.finder.find(d.first_token + r);
    const int keys = rapt_divide(found.seen, d.finder.by_ratio);
    return {found.q_len ? found.sequence : -1,
            found.token,
            found.query,
            found.q_len,
            keys,
            keys ? rapt_divide(keys - 1, d.by_block) + 1 : 0,
            d.open_group && keys * d.a.p.key_ratio < found.seen ? keys : -1};
}

DEVICE rapt_select_row row_at(const select_params &d, int r) {
    const rapt_select_view view = view_at(d, r);
    return rapt_select_row_of(&d, &view);
}

// NaN stays NaN.
DEVICE float rectified(float x) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
}

// Each fills in the scores that its rows see.
cudaError_t launch_sm90_scores(const select_params &d, const launch_site &site);
cudaError_t launch_sm90_fp8_scores(const select_params &d, const launch_site &site);
cudaError_t launch_sm80_scores(const select_params &d, const launch_site &site);

cudaError_t launch_top_k(const select_params &d, const launch_site &site);
cudaError_t launch_warp_top_k(const select_params &d, const launch_site &site);
