// The scores for choosing keys, with mma.sync.
#include "cuda/indexer/scores.cuh"

#include "cuda/attention/products.cuh"

template <typename T, int DIM>
struct mma_product : product_shape<2, DIM> {
    static constexpr int SLICES = product_shape<2, DIM>::SLICES;
    using operand = typename product_shape<2, DIM>::operand;

    DEVICE void publish() {}

    DEVICE void start(step_sums &, const operand &, uint32_t) {}

    template <int HALF>
    DEVICE void finish(step_sums &s, const operand &keys, uint32_t tile) {
        clear(s[HALF]);
#pragma unroll
        for (int i = 0; i < SLICES; i++)
            add_scores<T>((float (&)[1][STEP_COLUMNS / 8][4]) s[HALF], (const uint32_t (&)[1][4])keys[HALF][i],
                          tile, i);
    }
};

template <typename F>
static __global__ void __launch_bounds__(32 * WARPS, 1)
    rapt_sm80_scores_kernel(const __grid_constant__ select_params d) {
    score_pass<F, mma_product<typename F::operand, F::DIM>>(d);
}

cudaError_t launch_sm80_scores(const select_params &d, const launch_site &site) {
    return for_form(d.a.p,
                    [&](auto form) { return launch_scores<rapt_sm80_scores_kernel<decltype(form)>>(d, site); });
}
