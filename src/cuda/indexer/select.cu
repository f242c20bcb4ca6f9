// Choosing keys: scores the keys of each pass, and keeps the best.
#include "cuda/indexer/select.cuh"

DEVICE float product(const rapt_attention &p, const rapt_select_row &row, int head, cache_slot slot) {
    const char *q = rapt_at(&p.q, row.sequence, row.token, head);
    char *k = slot_address(p.cache.k, slot, 0), *scales = slot_address(p.cache.k.scales.rows, slot, 0);
    float x = 0;
    for (int i = 0; k && i < p.cache.dim; i++)
        x += rapt_decode(q, p.q.dtype, i) * rapt_dequantise(&p.cache.k, k, scales, i);
    return x;
}

// For every legal input, without tensor cores. A lane takes a key, and a row has so many `warps`.
static __global__ void __launch_bounds__(32 * ROW_WARPS)
    rapt_fallback_scores_kernel(const __grid_constant__ select_params d, int warps) {
    const rapt_attention &p = d.a.p;
    const int choosers = d.tiling.choosers;
    pdl_wait_and_launch_dependents();
    for (int64_t item = first_row_of_warp(); item < (int64_t)d.tokens * choosers * warps;
         item += row_stride()) {
        const int r = (int)(item / warps), key = (int)(item % warps) * 32 + lane_id();
        const rapt_select_row row = row_at(d, r / choosers);
        if (key >= row.reach)
            continue;
        cache_slot slot = find_slot(d.a, row.sequence, d.first_key * d.block + key, true);
        const bool is_legal = check_slot(d.a, row.sequence, slot);
        float sum = d.by_head ? product(p, row, r % choosers, slot) : 0;
        for (int head = 0; !d.by_head && head < p.heads; head++)
            sum += *rapt_float_at(&d.weights, row.sequence, row.token, head) *
                   rectified(product(p, row, head, slot));
        uint32_t *to = d.scores + r * d.keys + key / d.block,
                 score = is_legal ? rapt_ordered_score(sum) : RAPT_SCORE_FAULT;
        if (d.block > 1)
            atomicMax(to, score);
        else
            *to = score;
    }
}

static cudaError_t launch_scores(const select_params &d, const launch_site &site) {
    if constexpr (RAPT_HOPPER) {
        if (site.route.decode.kernel == RAPT_SM90_FP8_SELECT)
            return launch_sm90_fp8_scores(d, site);
        if (site.route.decode.kernel == RAPT_SM90_SELECT)
            return launch_sm90_scores(d, site);
    }
    const int64_t keys = (int64_t)d.keys * d.block;
    const int warps = rapt_ceil_div((int)(keys < d.a.p.capacity ? keys : d.a.p.capacity), 32);
    return site.route.decode.kernel == RAPT_SM80_SELECT
               ? launch_sm80_scores(d, site)
               : launch_rows<rapt_fallback_scores_kernel>(site, (int64_t)d.tokens * d.tiling.choosers * warps,
                                                          d, warps);
}

static cudaError_t launch_pass(const select_params &d, const launch_site &site) {
    const size_t bytes = sizeof *d.scores * d.tokens * d.tiling.choosers * d.keys;
    cudaError_t error = d.raises ? cudaMemsetAsync(d.scores, RAPT_SCORE_NONE, bytes, site.stream) : cudaSuccess;
    error = error ? error : launch_scores(d, site);
    return error ? error : d.tiling.threads == 32 ? launch_warp_top_k(d, site) : launch_top_k(d, site);
}

static cudaError_t launch_passes(select_params d, const launch_site &site) {
    const rapt_attention &p = d.a.p;
    const int tokens = (int)rapt_total_tokens(&p.queries, p.batch),
              longest = p.lengths.width ? p.capacity : p.length / rapt_max(p.key_ratio, 1);
    cudaError_t error = cudaSuccess;
    for (; d.first_token < tokens && !error; d.first_token += d.tiling.rows) {
        d.tokens = rapt_min(d.tiling.rows, tokens - d.first_token);
        for (d.window = d.first_key = 0; (!d.first_key || (int64_t)d.first_key * d.block < longest) && !error;
             d.first_key += d.keys, d.window++)
            error = launch_pass(d, site);
    }
    return error;
}

cudaError_t rapt_cuda_select_keys(const rapt_problem &problem, workspace *scratch, const launch_site &site) {
    const rapt_selecting &s = problem.selecting;
    const rapt_attention &p = s.attention;
    const bool holds_blocks =
        site.route.decode.kernel == RAPT_SM90_FP8_SELECT && RAPT_SELECT_TILE_KEYS % s.block == 0;
    select_params d = {{s.count - s.keep_last, s.keep_last, s.block, s.open_group, !s.weights.dtype,
                        s.block > 1 && !holds_blocks, rapt_select_heads_log2(p.heads, false),
                        rapt_divisor_of(s.block), site.route.tiling},
                       query_finder::of(p),
                       s.weights,
                       params_of(p, scratch, site)};
    d.a.p = p, d.keys = d.tiling.chunks * d.tiling.chunk_keys, d.scores = (uint32_t *)scratch->partials;
    if (!d.by_head)
        return launch_passes(d, site);
    cudaError_t error = cudaSuccess;
    for (int first = 0; first < p.heads && !error; first += RAPT_MOST_CHOOSERS) {
        d.a.p.heads = d.tiling.choosers = rapt_min(p.heads - first, RAPT_MOST_CHOOSERS);
        d.heads_log2 = rapt_select_heads_log2(d.a.p.heads, true);
        d.a.p.q.data = rapt_at(&p.q, 0, 0, first), d.a.p.out.data = rapt_at(&p.out, 0, 0, first);
        error = launch_passes(d, site);
    }
    return error;
}
