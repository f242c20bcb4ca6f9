// The wide kernel over chosen keys.
#include "cuda/attention/wide_sm90/kernel.cuh"

template <typename Format, int D>
struct wide_sparse_launcher {
    static cudaError_t run(const attention_params &a, const launch_site &site) {
        return launch_form<form<Format, D, true>>(a, site);
    }
};

cudaError_t launch_wide_sparse_sm90(const attention_params &a, const launch_site &site) {
    return specialise<wide_sparse_launcher, RAPT_LATENT_DIM>(a.p.cache.v.rows.dtype, RAPT_LATENT_DIM, a, site);
}
