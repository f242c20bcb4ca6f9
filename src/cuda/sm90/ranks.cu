// The scores for choosing keys, with wgmma.
#include "cuda/select/ranks.cuh"

#include "cuda/common/wgmma.cuh"

template <typename T>
struct wgmma_product {
    DEVICE void publish() { fence_async_proxy(); }

    DEVICE void run(float (&s)[STEP_COLUMNS / 8][4], uint32_t (&keys)[DIM / 16][4], uint32_t tile) {
        const smem_descriptor columns(tile);
        pin(keys);
        wgmma_fence();
        wgmma<T, STEP_COLUMNS, false, false>(s, keys[0], columns.at(0));
#pragma unroll
        for (int i = 1; i < DIM / 16; i++)
            wgmma<T, STEP_COLUMNS, true, false>(
                s, keys[i], columns.at(i / 4 * STEP_COLUMNS * PANEL_ROW_BYTES + i % 4 * 32));
        wgmma_commit();
        wgmma_wait<0>();
        pin(s), pin(keys);
    }
};

template <typename T, bool FP8>
static __global__ void __launch_bounds__(32 * WARPS, FP8 ? 2 : 1)
    rapt_sm90_ranks_kernel(const __grid_constant__ select_params d) {
    rank_slab<FP8, wgmma_product<T>>(d);
}

cudaError_t launch_sm90_ranks(const select_params &d, const launch_site &site) {
    return launch_ranks<rapt_sm90_ranks_kernel<__half, false>, rapt_sm90_ranks_kernel<__nv_bfloat16, false>,
                        rapt_sm90_ranks_kernel<__half, true>>(d, site);
}
