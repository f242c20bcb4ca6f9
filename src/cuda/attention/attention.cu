// Softmax attention: launches the kernels of its route, in order.
#include "cuda/runtime/launch.cuh"
#include "plan/bias.h"
#include "plan/combine.h"

attention_params params_of(const rapt_attention &p, workspace *scratch, const launch_site &site) {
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
    a.score_mod =
        p.softcap > 0 || p.slopes.data || p.tree.width || rapt_has_bias(&p) || p.scale < RAPT_MIN_FOLDED_SCALE;
    a.factor = a.score_mod ? RAPT_LOG2_E : (float)(p.scale * RAPT_LOG2_E);
    a.value_columns = p.cache.dim_v, a.qv_descale = p.cache.v.descale;
    a.narrow_quads = site.route.decode.kernel == RAPT_SM90_WIDE ? site.route.decode.dim / 128 * 16 : 0;
    a.partial_row_bytes =
        a.narrow_quads ? RAPT_NARROW_ROW_BYTES(p.cache.dim_v) : RAPT_PARTIAL_ROW_BYTES(p.cache.dim_v);
    return a;
}

// Cuts the queries and the keys of a latent cache in two, so that the kernels need know only qv.
static void see_as_qv(attention_params &a, int columns) {
    rapt_attention &p = a.p;
    a.value_columns = a.first_k_channel = rapt_min(p.cache.dim, columns);
    a.qv_descale = p.cache.k.descale;
    p.qv = p.q;
    p.q.data += a.value_columns * rapt_dtype_bytes(p.q.dtype);
    p.cache.k.rows.data += rapt_row_bytes(&p.cache.k, a.value_columns);
    p.cache.dim -= a.value_columns;
}

static cudaError_t launch_attention(attention_params a, const rapt_launch &l, const launch_site &site) {
    if (site.route.features & RAPT_TRAIT_LATENT && !a.p.qv.dtype && l.kernel != RAPT_FALLBACK)
        see_as_qv(a, l.dim - 64);
    if constexpr (RAPT_HOPPER) {
        if (l.kernel == RAPT_SM90_WIDE)
            return launch_wide_sm90(a, site);
        if (l.kernel == RAPT_SM90_PREFILL || l.kernel == RAPT_SM90_PREFILL_LEAN ||
            l.kernel == RAPT_SM90_PREFILL_FP8)
            return launch_prefill_sm90(a, site);
    }
    return l.kernel == RAPT_FALLBACK                                       ? launch_plain(a, site)
           : l.kernel == RAPT_SPARSE                                       ? launch_sparse(a, site)
           : l.kernel == RAPT_SM80_PREFILL || l.kernel == RAPT_SM80_BIASED ? launch_prefill_mma(a, site)
                                                                           : launch_decode(a, site);
}

// See rapt_prefill_features().
static attention_params without_trees(const attention_params &a, const launch_site &site) {
    rapt_attention p = a.p;
    p.tree = {}, p.mask.right = 0;
    attention_params causal = params_of(p, a.scratch, site);
    causal.fills_empty_rows = a.fills_empty_rows;
    return causal;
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
        a.p.q = p.out, a.p.q.dtype = p.q.dtype;
    a.fills_empty_rows = !combines;
    if (!error && r.decode.kernel)
        error = launch_attention(a, r.decode, site);
    if (!error && r.prefill.kernel)
        error = launch_attention(r.decode.kernel && r.features & RAPT_TRAIT_PLACED_TREE ? without_trees(a, site)
                                                                                        : a,
                                 r.prefill, site);
    a.fills_empty_rows = true;
    if (!error && combines)
        error = launch_combine(a, site);
    return error || !r.prefix_bytes ? error : launch_prefix_merge(a, site);
}
