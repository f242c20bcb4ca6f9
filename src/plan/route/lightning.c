#include "plan/features.h"
#include "plan/route/kernels.h"

enum { SHORT_TOKENS = 4, MAX_CHUNKED_DIM = 128, MAX_CHUNKED_STAGES = 4, CHUNKED_STATIC_BYTES = 2 * RAPT_KIB };

enum {
    LEAST_LANES_LOG2 = 3,
    MOST_LANES_LOG2 = 5,
    FULL_WAVES = 2, /* the step has narrower tiles until its grid is this many times the GPU */
    LEAST_SEGMENT_TOKENS = 512,
    SEGMENT_STATES = 3 /* in the workspace, at most, for each block of the chunked kernel */
};

/* Whole rows where there are enough heads, and a tile of columns otherwise. */
static rapt_state_tiling step_tiling(const rapt_recurrent *p, const rapt_gpu *gpu) {
    const int64_t heads = (int64_t)p->batch * p->heads;
    int lanes_log2 = MOST_LANES_LOG2;
    while (lanes_log2 > LEAST_LANES_LOG2 && (p->dim_v <= RAPT_QUAD << (lanes_log2 - 1) ||
                                             heads * rapt_ceil_div(p->dim_v, RAPT_QUAD << lanes_log2) <
                                                 FULL_WAVES * RAPT_LIGHTNING_STEP_BLOCKS * gpu->usable))
        lanes_log2--;
    return rapt_state_tiling_of(p, lanes_log2, RAPT_QUAD << lanes_log2);
}

/* With offsets the lengths are unknown here, and all the tokens may be one request's. */
static int segment_tokens_for(const rapt_recurrent *p, int dim, const rapt_gpu *gpu) {
    const int64_t unsplit = (int64_t)p->heads * rapt_ceil_div(p->dim_v, RAPT_LIGHTNING_CHUNK) *
                            (p->tokens.offsets.width ? 1 : p->batch);
    const int states = RAPT_PARTIAL_BYTES / (dim * RAPT_LIGHTNING_CHUNK * (int)sizeof(float));
    const int room = rapt_min(gpu->usable, states / SEGMENT_STATES),
              segments = unsplit && unsplit < room ? room / (int)unsplit : 1;
    return rapt_round_up(rapt_max(rapt_ceil_div(p->tokens.count, segments), LEAST_SEGMENT_TOKENS),
                         RAPT_LIGHTNING_CHUNK);
}

rapt_route rapt_route_lightning(const rapt_recurrent *p, const rapt_gpu *gpu) {
    const bool is_tuned = gpu->family != RAPT_FAMILY_PLAIN, is_long = p->tokens.count > SHORT_TOKENS;
    const bool has_quads =
        p->dim_v % 4 == 0 && rapt_is_aligned(&p->pool.state, 4 * rapt_dtype_bytes(p->pool.state.dtype));
    rapt_route r = {RAPT_FEATURE_LIGHTNING | rapt_trait_when(p->q.dtype == RAPT_FLOAT32, RAPT_TRAIT_FLOAT32) |
                    rapt_trait_when(!rapt_has_whole_vectors(p), RAPT_TRAIT_UNALIGNED) |
                    rapt_trait_when(p->dim > MAX_CHUNKED_DIM, RAPT_TRAIT_WIDE) |
                    rapt_trait_when(!has_quads, RAPT_TRAIT_UNALIGNED_POOL)};
    const rapt_launch chunked = rapt_choose_kernel(RAPT_ROLE_LIGHTNING_CHUNKS, r.features, p->dim, gpu);
    r.untuned =
        !is_long    ? NULL
        : !is_tuned ? "the family `plain` was asked for"
        : chunked.kernel
            ? NULL
            : "prompts need a 16-bit type, keys of at most 128, and rows of whole, aligned vectors of 16 bytes";
    if (is_long && !r.untuned && p->batch) {
        r.prefill = chunked;
        r.segment_tokens = segment_tokens_for(p, chunked.dim, gpu);
        r.prefill.stages = MAX_CHUNKED_STAGES + 1;
        do {
            r.prefill.stages--;
            r.prefill.shared_bytes = RAPT_CHUNKED_BYTES(chunked.dim, r.prefill.stages);
        } while (r.prefill.shared_bytes + CHUNKED_STATIC_BYTES > rapt_shared_bytes(gpu));
    }
    r.features |= rapt_trait_when(!r.prefill.kernel && p->tokens.count > 1, RAPT_TRAIT_MANY_TOKENS);
    const rapt_launch step = rapt_choose_kernel(RAPT_ROLE_LIGHTNING_STEP, r.features, p->dim, gpu);
    const bool steps = p->batch && step.kernel;
    if (!r.prefill.kernel || p->tokens.offsets.width)
        r.decode = steps ? step : rapt_choose_kernel(RAPT_ROLE_PLAIN_LIGHTNING, r.features, p->dim, gpu);
    r.state_tiling = steps ? step_tiling(p, gpu) : rapt_state_tiling_of(p, 0, RAPT_LIGHTNING_COLUMNS);
    r.short_len = steps ? 1 : r.prefill.kernel ? SHORT_TOKENS : RAPT_MAX_SIZE;
    const char *with_decode[2][2] = {{"recurrent", "recurrent+chunked"}, {"step", "step+chunked"}};
    r.name = r.decode.kernel ? with_decode[steps][r.prefill.kernel != RAPT_NO_KERNEL] : "chunked";
    return r;
}
