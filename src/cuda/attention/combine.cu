// Combining splits, without the code for a prior, which would cost every decode 0.3 us.
#include "cuda/attention/combine_kernel.cuh"

cudaError_t launch_combine(const attention_params &a, const launch_site &site) {
    return launch_combine_kernel(a, site);
}
