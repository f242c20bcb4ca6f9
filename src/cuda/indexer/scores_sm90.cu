// The scores for choosing keys, with wgmma.
#include "cuda/indexer/scores.cuh"
#include "cuda/indexer/wgmma_product.cuh"

template <typename F>
static __global__ void __launch_bounds__(32 * WARPS, 1)
    rapt_sm90_scores_kernel(const __grid_constant__ select_params d) {
    score_pass<F, wgmma_product<typename F::operand, F::DIM>>(d);
}

cudaError_t launch_sm90_scores(const select_params &d, const launch_site &site) {
    return for_form(d.a.p,
                    [&](auto form) { return launch_scores<rapt_sm90_scores_kernel<decltype(form)>>(d, site); });
}
