#include "plan/features.h"
#include "plan/route/chunks.h"
#include "plan/schedule/layer.h"

#include <stdlib.h>

enum { WARP_LOG2 = 5, LEAST_LANES_LOG2 = 2 };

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

static rapt_features delta_features(const rapt_recurrent *p) {
    const rapt_pool *pool = &p->pool;
    const int quad = 4 * rapt_dtype_bytes(pool->state.dtype);
    const rapt_view rows = {pool->state.data, pool->state.outer,
                            pool->transposed ? pool->column : pool->state.token, pool->state.head};
    const bool has_vectors =
        !p->gates.per_channel || rapt_is_aligned(&p->gates.g, p->gates.g.dtype == RAPT_FLOAT32 ? 8 : 16);
    return rapt_recurrent_features(p) | rapt_trait_when(p->recent.batch_invariant, RAPT_TRAIT_SAME_BITS) |
           rapt_trait_when(p->q.dtype == RAPT_FLOAT32, RAPT_TRAIT_FLOAT32) |
           rapt_trait_when(!rapt_has_whole_vectors(p) || !has_vectors, RAPT_TRAIT_UNALIGNED) |
           rapt_trait_when((pool->transposed ? p->dim : p->dim_v) % 4 || !rapt_is_aligned(&rows, quad),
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

/* For 32 bits; those within a head's state with room for all of it. */
static bool has_short_strides(const rapt_recurrent *p) {
    const rapt_view *views[] = {&p->q,
                                &p->k,
                                &p->v,
                                &p->out,
                                &p->pool.state,
                                &p->gates.g,
                                &p->gates.beta,
                                &p->gates.a_log,
                                &p->gates.dt_bias,
                                &p->gated_norm.gate,
                                &p->recent.records,
                                &p->steps.rates,
                                &p->steps.biases};
    int64_t all = llabs(p->pool.sources.row) | llabs(p->pool.destinations.row) | llabs(p->tokens.offsets.row) |
                  llabs(p->recent.kept.row);
    for (size_t i = 0; i < sizeof views / sizeof views[0]; i++)
        all |= llabs(views[i]->outer) | llabs(views[i]->token) | llabs(views[i]->head);
    return all <= INT32_MAX &&
           (uint64_t)(p->pool.state.token | p->pool.column) < INT32_MAX / (2 * RAPT_MAX_STATE_SIZE);
}

/* The general body works in the workspace where a GPU has too little shared memory. */
static rapt_launch layer_kernel(const rapt_route *r, const rapt_recurrent *p, int roles, const rapt_gpu *gpu) {
    const int quad = RAPT_QUAD * rapt_dtype_bytes(p->q.dtype);
    const bool has_quads =
        has_short_strides(p) && rapt_is_aligned(&p->gated_norm.gate, quad) &&
        (uintptr_t)p->gated_norm.norm.weights % RAPT_VECTOR_BYTES == 0 &&
        (!p->gates.per_channel || rapt_is_aligned(&p->gates.g, RAPT_QUAD * rapt_dtype_bytes(p->gates.g.dtype)));
    rapt_launch l =
        rapt_choose_kernel(roles | RAPT_ROLE_LAYER | RAPT_ROLE_PLAIN_LAYER,
                           r->features | rapt_trait_when(!has_quads, RAPT_TRAIT_UNALIGNED), p->dim, gpu);
    l.warps = l.state_warps =
        2 * l.dim * p->dim_v > RAPT_LAYER_WARPS * RAPT_WARP_ELEMENTS ? RAPT_LAYER_WARPS : RAPT_LAYER_WARPS / 2;
    const int room = rapt_shared_bytes(gpu) - RAPT_LAYER_STATIC_BYTES;
    if (rapt_layer_memory_of(p, &l).bytes > room)
        l.kernel = rapt_is_ordered_layer(&l) ? RAPT_ORDERED_LAYER : RAPT_LAYER;
    l.shared_bytes = rapt_layer_memory_of(p, &l).bytes > room ? 0 : rapt_layer_memory_of(p, &l).bytes;
    return l;
}

/* Its further warps prepare whole chunks, in stages that take the place of all else. */
static rapt_launch with_preparers(rapt_launch l, const rapt_recurrent *p, const rapt_gpu *gpu) {
    const int stage_bytes = RAPT_DELTA_STAGE_BYTES(l.dim, p->gates.per_channel);
    l.warps = RAPT_LAYER_WARPS + RAPT_DELTA_PREPARERS;
    const bool may_pair = rapt_has_wgmma(gpu) && !p->gates.per_channel;
    l.stages = rapt_min((rapt_shared_bytes(gpu) - RAPT_LAYER_STATIC_BYTES) / stage_bytes,
                        may_pair ? RAPT_DELTA_STAGES : RAPT_DELTA_PREPARERS);
    l.shared_bytes = rapt_max(l.shared_bytes, l.stages * stage_bytes);
    return l;
}

/* A packed batch that may be all decodes and drafts is one launch, even if it turns out to have a prompt. */
static rapt_route route_layer(const rapt_recurrent *p, const rapt_gpu *gpu) {
    rapt_route r = {delta_features(p), .short_len = RAPT_MAX_SIZE};
    const int64_t drafted =
        p->tokens.offsets.width ? (int64_t)p->batch * (p->recent.layout.sizes.drafts + 1) : 0;
    const bool has_prompts = p->batch && p->tokens.count > RAPT_FOLDED_TOKENS && p->tokens.count > drafted;
    /* The arithmetic must follow from what all of a pool's calls have in common. */
    const bool is_ordered =
        p->recent.batch_invariant && p->q.dtype == RAPT_BFLOAT16 && p->dim_v <= RAPT_MAX_SEGMENTED_DIM;
    const rapt_launch layer = layer_kernel(&r, p, is_ordered ? RAPT_ROLE_ORDERED_LAYER : 0, gpu);
    if (has_prompts && layer.kernel == RAPT_ORDERED_LAYER_LEAN)
        r.prefill = with_preparers(layer, p, gpu), r.short_len = RAPT_FOLDED_TOKENS;
    else if (has_prompts)
        rapt_route_chunks(&r, p, RAPT_FOLDED_TOKENS, gpu);
    if (!r.prefill.kernel || p->tokens.offsets.width)
        r.decode = layer;
    if (rapt_is_ordered_layer(&r.decode) && p->recent.tree.width)
        r.trees = layer_kernel(&r, p, 0, gpu);
    r.state_tiling = rapt_state_tiling_of(p, 0, p->dim_v);
    r.norms_apart =
        p->gated_norm.norm.weights && (r.prefill.kernel || p->dim_v > rapt_layer_columns(&r.decode));
    r.name = !r.prefill.kernel ? "layer" : r.decode.kernel ? "layer+chunked" : "chunked";
    r.untuned =
        gpu->family == RAPT_FAMILY_PLAIN ? "the family `plain` was asked for"
        : !r.prefill.kernel && (layer.kernel == RAPT_LAYER || layer.kernel == RAPT_ORDERED_LAYER) && p->batch
            ? "a recurrent layer needs a 16-bit type, keys of at most 128, and rows of whole, aligned "
              "vectors of 16 bytes"
            : NULL;
    return r;
}

rapt_route rapt_route_delta(const rapt_recurrent *p, const rapt_gpu *gpu) {
    if (rapt_is_whole_layer(p))
        return route_layer(p, gpu);
    rapt_route r = {delta_features(p), .short_len = RAPT_MAX_SIZE};
    const bool is_plain = gpu->family == RAPT_FAMILY_PLAIN, is_long = p->tokens.count > RAPT_DELTA_SHORT_TOKENS;
    if (p->tokens.count > short_len_for(p, gpu) && p->batch)
        rapt_route_chunks(&r, p, short_len_for(p, gpu), gpu);
    if (!r.prefill.kernel || p->tokens.offsets.width) {
        const bool is_step = !p->tokens.offsets.width && p->tokens.count == 1 && p->batch &&
                             2 * p->dim * p->dim_v > STEP_ELEMENTS;
        const int roles = (is_step ? RAPT_ROLE_DELTA_STEP : 0) | RAPT_ROLE_DELTA_TOKENS | RAPT_ROLE_PLAIN_DELTA;
        r.features |= rapt_trait_when(!r.prefill.kernel && is_long, RAPT_TRAIT_MANY_TOKENS);
        r.decode = rapt_choose_kernel(roles, r.features, p->dim, gpu);
        r.decode.rows = RAPT_DELTA_STEP_ROWS * (is_large(p, gpu) && p->dim * p->dim_v > STEP_ELEMENTS ? 2 : 1);
        r.state_tiling = tiling_for(p, &r.decode);
    }
    r.name = !r.prefill.kernel ? "recurrent" : r.decode.kernel ? "recurrent+chunked" : "chunked";
    r.untuned =
        is_plain ? "the family `plain` was asked for"
        : is_long && !r.prefill.kernel && p->batch
            ? "more than a few tokens need a 16-bit type, and rows of whole, aligned vectors of 16 bytes"
        : r.decode.kernel == RAPT_DELTA_GENERAL && p->batch
            ? "the pool's rows are not whole, aligned vectors of 4 elements"
            : NULL;
    return r;
}
