// Softmax attention: launches the kernels of its route, in order.
#include "cuda/common/launch.cuh"
#include "plan/combine.h"

static attention_params params_of(const rapt_attention &p, workspace *scratch, const launch_site &site) {
    attention_params a = {p,
                          site.device->faults,
                          scratch,
                          rapt_divisor_of(rapt_max(p.cache.page_size, 1)),
                          rapt_divisor_of(p.group),
                          rapt_divisor_of(rapt_ceil_div(p.cache.dim_v, 8)),
                          site.route.short_len};
    a.side_by_side = site.route.side_by_side_percent;
    a.scale = (float)p.scale;
    a.softcap = (float)p.softcap;
    a.score_mod = p.softcap > 0 || p.slopes.data || p.tree.width || p.scale < RAPT_MIN_FOLDED_SCALE;
    a.factor = a.score_mod ? RAPT_LOG2_E : (float)(p.scale * RAPT_LOG2_E);
    return a;
}

static cudaError_t launch_prefill(const attention_params &a, const launch_site &site) {
    const rapt_kernel_id kernel = site.route.prefill.kernel;
    if constexpr (RAPT_HOPPER) {
        if (kernel == RAPT_SM90_PREFILL || kernel == RAPT_SM90_PREFILL_LEAN)
            return launch_sm90_prefill(a, site);
    }
    return kernel == RAPT_FALLBACK ? launch_fallback(a, site) : launch_sm80_prefill(a, site);
}

cudaError_t rapt_cuda_softmax(const rapt_problem &problem, workspace *scratch, launch_site &site, bool runs) {
    const rapt_attention &p = problem.attention;
    const rapt_route &r = site.route = rapt_route_softmax(&p, &site.gpu);
    if (!runs)
        return cudaSuccess;
    attention_params a = params_of(p, scratch, site);
    // A rotated query goes to its own row of `out`, where attention reads it before it writes the result.
    const bool rotates_queries = p.rotary.pairs && r.prefill.kernel != RAPT_FALLBACK;
    const bool combines = r.decode.kernel && r.schedule.splits != 1;
    cudaError_t error = r.prefix_bytes ? launch_prefix_search(a, site) : cudaSuccess;
    if (!error && p.append && p.batch)
        error = launch_append(a, rotates_queries, site);
    if (rotates_queries)
        a.p.q = p.out;
    a.fills_empty_rows = !combines;
    if (!error && r.decode.kernel)
        error = launch_decode(a, site);
    if (!error && r.prefill.kernel)
        error = launch_prefill(a, site);
    a.fills_empty_rows = true;
    if (!error && combines)
        error = launch_combine(a, site);
    return error || !r.prefix_bytes ? error : launch_prefix_merge(a, site);
}
