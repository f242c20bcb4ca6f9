// The launches of a call of the delta rule or Mamba-2.
#include "cuda/recurrent/delta.cuh"

static cudaError_t launch_short_requests(const recurrent_params &a, const launch_site &site) {
    const rapt_launch &l = site.route.decode;
    return rapt_is_ordered_layer(&l)                               ? launch_ordered_layer(a, l, site)
           : l.kernel == RAPT_LAYER_LEAN || l.kernel == RAPT_LAYER ? launch_layer(a, l, site)
           : l.kernel == RAPT_DELTA_STEP                           ? launch_delta_step(a, site)
                                                                   : launch_delta_recurrent(a, site);
}

static cudaError_t launch_long_requests(const recurrent_params &a, const launch_site &site) {
    if constexpr (RAPT_HOPPER) {
        if (site.route.prefill.kernel == RAPT_SM90_DELTA_CHUNKED)
            return launch_delta_chunked_sm90(a, site);
    }
    const rapt_launch &l = site.route.prefill;
    return rapt_is_ordered_layer(&l) ? launch_ordered_layer(a, l, site) : launch_delta_chunked(a, site);
}

cudaError_t rapt_cuda_gated_delta_rule(const rapt_problem &problem, workspace *scratch,
                                       const launch_site &site) {
    const rapt_route &r = site.route;
    recurrent_params a = params_of(problem.recurrent, scratch, site);
    const rapt_recurrent &p = a.p;
    if (p.slopes.data)
        a.p.gates.g = p.slopes;
    cudaError_t error = launch_check(a, site);
    if (!error && r.decode.kernel)
        error = launch_short_requests(a, site);
    if (!error && r.trees.kernel)
        error = launch_layer(a, r.trees, site);
    if (!error && r.prefill.kernel)
        error = launch_long_requests(a, site);
    const bool has_history =
        p.batch &&
        (p.recent.records.dtype ? r.prefill.kernel && !rapt_is_ordered_layer(&r.prefill) : p.conv.width != 0);
    if (!error && has_history)
        error = launch_history(a, site);
    return error || !r.norms_apart ? error : launch_gated_norm(a, has_history, site);
}

cudaError_t rapt_cuda_mamba2(const rapt_problem &problem, workspace *scratch, const launch_site &site) {
    return rapt_cuda_gated_delta_rule(problem, scratch, site);
}
