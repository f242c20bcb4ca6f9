// Softmax attention: launches the kernels of its route, in order.
#include "cuda/runtime/launch.cuh"
#include "plan/append.h"

static cudaError_t launch_attention(attention_params a, const rapt_problem &problem, const rapt_launch &l,
                                    const launch_site &site) {
    rapt_fit_to_launch(&a, &site.route, &l);
    if constexpr (RAPT_HOPPER) {
        if (l.kernel == RAPT_SM90_COMPRESSED)
            return launch_compressed_sm90(a, site.route.takes_window ? problem.window : nullptr, site);
        if (l.kernel == RAPT_SM90_BLOCKS)
            return launch_sparse_blocks_sm90(a, site);
        if (l.kernel == RAPT_SM90_DECODE)
            return launch_decode_sm90(a, site);
        if (l.kernel == RAPT_SM90_WIDE)
            return a.p.chosen.block ? launch_wide_sparse_sm90(a, site) : launch_wide_sm90(a, site);
        if (l.kernel == RAPT_SM90_PREFILL || l.kernel == RAPT_SM90_PREFILL_LEAN ||
            l.kernel == RAPT_SM90_PREFILL_FP8)
            return launch_prefill_sm90(a, site);
    }
    return l.kernel == RAPT_FALLBACK                                       ? launch_plain(a, site)
           : rapt_is_small_decode(&l)                                      ? launch_small_decode(a, site)
           : l.kernel == RAPT_SPARSE                                       ? launch_sparse(a, site)
           : l.kernel == RAPT_SM80_PREFILL || l.kernel == RAPT_SM80_BIASED ? launch_prefill_mma(a, site)
                                                                           : launch_decode(a, site);
}

cudaError_t rapt_cuda_softmax(const rapt_problem &problem, workspace *scratch, const launch_site &site) {
    const rapt_attention &p = problem.attention;
    const rapt_route &r = site.route;
    attention_params a = params_of(p, scratch, site);
    // A normed or rotated query goes to its own row of `out`, where attention reads it before it writes the
    // result.
    const bool changes_queries =
        rapt_changes_queries(&p) && r.prefill.kernel != RAPT_FALLBACK && !r.decode.appends;
    const bool combines = rapt_combines(&r);
    cudaError_t error = r.prefix_bytes ? launch_prefix_search(a, site) : cudaSuccess;
    if (!error && (p.append || changes_queries) && p.batch && !r.decode.appends)
        error = launch_append(a, changes_queries, site);
    if (changes_queries)
        a.p.q = p.out, a.p.q.dtype = p.q.dtype;
    if (r.decode.kernel) // from here on, only `value_columns` tells a rope cache from the rest of its rows
        a.p.cache.dim_v = rapt_out_dim(&p);
    a.fills_empty_rows = !combines && !r.prefill.kernel;
    if (!error && r.decode.kernel)
        error = launch_attention(a, problem, r.decode, site);
    a.fills_empty_rows = !combines;
    if (!error && r.prefill.kernel)
        error = launch_attention(a, problem, r.prefill, site);
    a.fills_empty_rows = r.decode.kernel != RAPT_SM90_COMPRESSED; // which takes them as any others
    if (!error && combines)
        error = a.p.prior_out.dtype ? launch_combine_with_prior(a, site) : launch_combine(a, site);
    return error || !r.prefix_bytes ? error : launch_prefix_merge(a, site);
}
