// The wide kernel over whole ranges of keys.
#include "cuda/attention/wide_sm90/kernel.cuh"

// As in the route, codes have no narrow form.
template <typename Format, int D>
struct wide_launcher {
    static cudaError_t run(const attention_params &a, const launch_site &site) {
        return launch_form < form < Format, Format::IS_QUANTISED && D < 512 ? RAPT_LATENT_DIM : D,
               false >> (a, site);
    }
};

cudaError_t launch_wide_sm90(const attention_params &a, const launch_site &site) {
    const rapt_route &r = site.route;
    return specialise<wide_launcher, 320, 512, RAPT_LATENT_DIM>(
        a.p.cache.v.rows.dtype, (r.prefill.kernel ? r.prefill : r.decode).dim, a, site);
}
