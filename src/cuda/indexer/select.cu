// Choosing keys: scores the keys of each pass, and keeps the best.
#include "cuda/indexer/select.cuh"

// For every legal input, without tensor cores. A lane takes a key.
static __global__ void __launch_bounds__(32 * ROW_WARPS)
    rapt_fallback_scores_kernel(const __grid_constant__ select_params d) {
    const rapt_attention &p = d.a.p;
    const rapt_cache &c = p.cache;
    pdl_wait_and_launch_dependents();
    for (int first = 32 * first_row_of_warp(); first < d.tokens * d.keys; first += 32 * row_stride()) {
        const rapt_select_row row = rapt_select_row_at(&d.a.p, &d, first / d.keys);
        const int key = first % d.keys + lane_id();
        cache_slot slot = find_slot(d.a, row.table_row, d.first_key + key, key < row.keys);
        const bool is_legal = check_slot(d.a, row.sequence, slot);
        char *k = slot_address(c.k, slot, 0), *scales = slot_address(c.k.scales.rows, slot, 0);
        float sum = 0;
        for (int head = 0; k && head < p.heads; head++) {
            const char *q = rapt_at(&p.q, row.sequence, row.token, head);
            float x = 0;
            for (int i = 0; i < c.dim; i++)
                x += rapt_decode(q, p.q.dtype, i) * rapt_dequantise(&c.k, k, scales, i);
            sum += *rapt_float_at(&d.weights, row.sequence, row.token, head) * rectified(x);
        }
        d.scores[first + lane_id()] = is_legal ? rapt_ordered_score(sum) : RAPT_SCORE_FAULT;
    }
}

static cudaError_t launch_scores(const select_params &d, const launch_site &site) {
    if constexpr (RAPT_HOPPER) {
        if (site.route.decode.kernel == RAPT_SM90_SELECT || site.route.decode.kernel == RAPT_SM90_FP8_SELECT)
            return launch_sm90_scores(d, site);
    }
    return site.route.decode.kernel == RAPT_SM80_SELECT
               ? launch_sm80_scores(d, site)
               : launch_rows<rapt_fallback_scores_kernel>(site, d.tokens * d.keys / 32, d);
}

cudaError_t rapt_cuda_select_keys(const rapt_problem &problem, workspace *scratch, const launch_site &site) {
    const rapt_selecting &s = problem.selecting;
    const rapt_attention &p = s.attention;
    select_params d = {{s.count, site.route.tiling}, params_of(p, scratch, site), s.weights};
    d.keys = d.tiling.chunks * d.tiling.chunk_keys, d.scores = (uint32_t *)scratch->partials;
    const int tokens = (int)rapt_total_tokens(&p.queries, p.batch),
              longest = p.lengths.width ? p.capacity : p.length;
    cudaError_t error = cudaSuccess;
    for (; d.first_token < tokens && !error; d.first_token += d.tiling.rows) {
        d.tokens = rapt_min(d.tiling.rows, tokens - d.first_token);
        for (d.first_key = 0; (!d.first_key || d.first_key < longest) && !error; d.first_key += d.keys) {
            error = launch_scores(d, site);
            error = error ? error : launch_top_k(d, site);
        }
    }
    return error;
}
