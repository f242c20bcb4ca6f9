// Combining splits and a prior.
#include "cuda/attention/combine_kernel.cuh"

cudaError_t launch_combine_with_prior(const attention_params &a, const launch_site &site) {
    return launch_combine_kernel(a, site);
}
