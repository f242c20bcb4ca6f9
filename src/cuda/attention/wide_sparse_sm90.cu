// The wide kernel over chosen or compressed keys.
#include "cuda/attention/wide_sm90/kernel.cuh"

template <typename Format, int D>
struct wide_sparse_launcher {
    static cudaError_t run(const attention_params &a, const launch_site &site) {
        return launch_form<form<Format, D, true>>(a, site);
    }
};

cudaError_t launch_wide_sparse_sm90(const attention_params &a, const launch_site &site) {
    if (site.route.decode.features & RAPT_FEATURE_ROPE_CACHE)
        return (a.p.cache.v.format.bits == 8
                    ? launch_form<form<bf16, RAPT_LATENT_DIM, true, from_e4m3>>
                    : launch_form<form<bf16, RAPT_LATENT_DIM, true, from_nvfp4>>)(a, site);
    return specialise<wide_sparse_launcher, RAPT_LATENT_DIM>(a.p.cache.v.rows.dtype, RAPT_LATENT_DIM, a, site);
}
