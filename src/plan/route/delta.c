#include "plan/features.h"
#include "plan/route/kernels.h"

#include <math.h>

enum { NARROW_COLUMNS = 64, WARP_LOG2 = 5, LEAST_LANES_LOG2 = 2 };

/* In microseconds, on an H100: a chunk of a narrow and of a wide item, joining a segment, and one more pass. */
static const struct {
    double narrow, wide, join, pass;
} costs = {.narrow = 0.54, .wide = 1.0, .join = 3, .pass = 12};

/* With offsets the lengths are unknown here, and all the tokens may be one request's. */
static int segment_tokens_for(const rapt_recurrent *p, const rapt_launch *l, const rapt_gpu *gpu) {
    const int64_t heads = (int64_t)p->heads * (p->tokens.offsets.width ? 1 : p->batch);
    const int chunks = rapt_ceil_div(p->tokens.count, RAPT_DELTA_CHUNK);
    const int64_t segment_bytes = heads * RAPT_SEGMENT_BYTES(l->dim, p->dim_v);
    const double room = fmin(
        (double)gpu->usable / (double)(heads * rapt_ceil_div(rapt_max(p->dim_v, p->dim), NARROW_COLUMNS)) + 1,
        (double)RAPT_PARTIAL_BYTES / (double)segment_bytes);
    const double both = costs.narrow + costs.wide;
    const int segments = (int)fmax(fmin(room, sqrt(chunks * both / costs.join)), 1);
    const bool pays = chunks * both / segments + segments * costs.join + costs.pass < chunks * costs.narrow;
    return pays && l->dim <= RAPT_MAX_SEGMENTED_DIM ? rapt_ceil_div(chunks, segments) * RAPT_DELTA_CHUNK
                                                    : RAPT_MAX_SIZE;
}

/* Of the state, in a block of the step kernel with the fewer rows. */
enum { STEP_ELEMENTS = 4 * RAPT_DELTA_STEP_ROWS * RAPT_DELTA_STEP_THREADS };

/* Whether the states are too many for their blocks to run all at once. */
static bool is_large(const rapt_recurrent *p, const rapt_gpu *gpu) {
    return (int64_t)p->batch * p->heads * p->dim * p->dim_v > (int64_t)2 * gpu->usable * STEP_ELEMENTS;
}

/* Token by token starts sooner and stores checkpoints faster, but takes longer for each token. */
static int short_len_for(const rapt_recurrent *p, const rapt_gpu *gpu) {
    return is_large(p, gpu) && !p->pool.checkpoints.width ? 2 : RAPT_DELTA_SHORT_TOKENS;
}

static uint64_t delta_features(const rapt_recurrent *p) {
    const rapt_pool *pool = &p->pool;
    const int quad = 4 * rapt_dtype_bytes(pool->state.dtype);
    const rapt_view rows = {pool->state.data, pool->state.outer,
                            pool->transposed ? pool->column : pool->state.token, pool->state.head};
    const bool has_vectors =
        !p->gates.per_channel || rapt_is_aligned(&p->gates.g, p->gates.g.dtype == RAPT_FLOAT32 ? 8 : 16);
    return rapt_recurrent_features(p) | rapt_when(p->q.dtype == RAPT_FLOAT32, RAPT_TRAIT_FLOAT32) |
           rapt_when(!rapt_has_whole_vectors(p) || !has_vectors, RAPT_TRAIT_UNALIGNED) |
           rapt_when((pool->transposed ? p->dim : p->dim_v) % 4 || !rapt_is_aligned(&rows, quad),
                     RAPT_TRAIT_UNALIGNED_POOL);
}

static rapt_state_tiling tiling_for(const rapt_recurrent *p, const rapt_launch *l) {
    if (l->kernel == RAPT_DELTA_STEP) {
        const int lanes_log2 =
            rapt_min(rapt_ceil_log2(RAPT_DELTA_STEP_THREADS * l->rows) - rapt_ceil_log2(p->dim), WARP_LOG2);
        return rapt_state_tiling_of(p, lanes_log2, RAPT_QUAD << lanes_log2);
    }
    const int lane_rows = RAPT_QUAD * RAPT_DELTA_LANE_QUADS(l->kernel == RAPT_DELTA_GENERAL);
    const int lanes_log2 = rapt_max(rapt_ceil_log2(rapt_ceil_div(p->dim, lane_rows)), LEAST_LANES_LOG2);
    return rapt_state_tiling_of(p, lanes_log2, RAPT_QUAD * RAPT_DELTA_THREADS >> lanes_log2);
}

rapt_route rapt_route_delta(const rapt_recurrent *p, const rapt_gpu *gpu) {
    rapt_route r = {delta_features(p), .short_len = RAPT_MAX_SIZE};
    const bool is_plain = gpu->family == RAPT_FAMILY_PLAIN, is_long = p->tokens.count > RAPT_DELTA_SHORT_TOKENS;
    const rapt_launch chunked = rapt_choose_kernel(RAPT_ROLE_DELTA_CHUNKS, r.features, p->dim, gpu);
    if (p->tokens.count > short_len_for(p, gpu) && chunked.kernel && p->batch) {
        const int stage_bytes = RAPT_DELTA_STAGE_BYTES(chunked.dim, p->gates.per_channel);
        r.prefill = chunked;
        r.prefill.stages =
            rapt_min((rapt_shared_bytes(gpu) - RAPT_DELTA_STATIC_BYTES) / stage_bytes, RAPT_DELTA_STAGES);
        r.prefill.shared_bytes = r.prefill.stages * stage_bytes;
        r.short_len = short_len_for(p, gpu);
        r.segment_tokens = segment_tokens_for(p, &chunked, gpu);
    }
    if (!r.prefill.kernel || p->tokens.offsets.width) {
        const bool is_step = !p->tokens.offsets.width && p->tokens.count == 1 && p->batch &&
                             2 * p->dim * p->dim_v > STEP_ELEMENTS;
        const int roles = (is_step ? RAPT_ROLE_DELTA_STEP : 0) | RAPT_ROLE_DELTA_TOKENS | RAPT_ROLE_PLAIN_DELTA;
        r.features |= rapt_when(!r.prefill.kernel && is_long, RAPT_TRAIT_MANY_TOKENS);
        r.decode = rapt_choose_kernel(roles, r.features, p->dim, gpu);
        r.decode.rows = RAPT_DELTA_STEP_ROWS * (is_large(p, gpu) && p->dim * p->dim_v > STEP_ELEMENTS ? 2 : 1);
        r.state_tiling = tiling_for(p, &r.decode);
    }
    r.name = !r.prefill.kernel ? "recurrent" : r.decode.kernel ? "recurrent+chunked" : "chunked";
    r.untuned =
        is_plain ? "the family `plain` was asked for"
        : is_long && !chunked.kernel
            ? "more than a few tokens need a 16-bit type, and rows of whole, aligned vectors of 16 bytes"
        : r.decode.kernel == RAPT_DELTA_GENERAL && p->batch
            ? "the pool's rows are not whole, aligned vectors of 4 elements"
            : NULL;
    return r;
}
