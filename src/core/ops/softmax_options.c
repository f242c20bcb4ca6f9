/* The options that every softmax entry point takes, checked and lowered. */
#include "core/ops/softmax.h"

#include "core/operands.h"
#include "plan/divide.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

unsigned rapt_query_types(const rapt_attention *p) {
    return rapt_is_quantised(&p->q) ? RAPT_FLOAT_TYPES : RAPT_TYPE(p->q.dtype);
}

static void lower_scores(rapt_checker *c, rapt_attention *p, const rapt_softmax *softmax) {
    p->scale = rapt_optional_scale(c, softmax->has_scale, softmax->scale,
                                   1 / sqrt(p->cache.dim + (p->qv.dtype ? p->cache.dim_v : 0)));
    p->softcap = softmax->softcap;
    rapt_require(c, fabs(p->scale) <= FLT_MAX / 2, "softmax_scale is %g, expected a finite float32", p->scale);
    rapt_require(c, p->softcap == 0 || (p->softcap >= FLT_MIN && p->softcap <= FLT_MAX / 2),
                 "softcap is %g, expected 0 (off) or a positive, finite float32", p->softcap);

    const rapt_tensor *slopes = &softmax->alibi_slopes, *sinks = &softmax->sinks;
    const bool batched = slopes->ndim == 2;
    const rapt_shape heads = {"[H]", 1, {p->heads}};
    if (rapt_given(slopes) && rapt_expect(c, "alibi_slopes", slopes, RAPT_TYPE(RAPT_FLOAT32),
                                          batched ? (rapt_shape){"[B, H]", 2, {p->batch, p->heads}} : heads, 0))
        p->slopes = batched ? rapt_view_of(slopes, 0, -1, 1) : rapt_view_of(slopes, -1, -1, 0);
    if (rapt_given(sinks) &&
        rapt_expect(c, "sinks", sinks, RAPT_TYPE(RAPT_FLOAT32) | rapt_query_types(p), heads, 0))
        p->sinks = rapt_view_of(sinks, -1, -1, 0);
}

static int32_t window_side(bool has_window, int64_t side) {
    return has_window && side >= 0 && side < RAPT_MAX_SIZE ? (int32_t)side : RAPT_MAX_SIZE;
}

bool rapt_is_windowed(const rapt_softmax *softmax) {
    return softmax->has_window && (softmax->window_left >= 0 || softmax->window_right >= 0);
}

static void lower_mask(rapt_checker *c, rapt_attention *p, const rapt_softmax *softmax) {
    const int64_t chunk = softmax->attention_chunk, left = softmax->window_left, right = softmax->window_right;
    rapt_expect_flag(c, softmax->has_window, "has_window", left ? "window_left" : "window_right",
                     (left || right) && (left >= 0 || right >= 0));
    p->mask.left = window_side(softmax->has_window, softmax->window_left);
    p->mask.right = softmax->causal ? 0 : window_side(softmax->has_window, softmax->window_right);
    p->rotary.queries_advance = softmax->causal || rapt_is_windowed(softmax) || chunk;
    if (chunk &&
        rapt_require(c, chunk > 0, "attention_chunk is %" PRId64 ", expected 0 (off) or more", chunk)) {
        p->mask.chunk = chunk < RAPT_MAX_SIZE ? (int32_t)chunk : RAPT_MAX_SIZE;
        p->mask.by_chunk = rapt_divisor_of(p->mask.chunk);
    }
}

static void lower_tree(rapt_checker *c, rapt_attention *p, const rapt_softmax *softmax) {
    const bool packed = p->queries.offsets.width != 0;

    const bool may_be_long = p->max_q_len > RAPT_MAX_TREE_SIZE;
    if (!rapt_expect(c, "tree_mask", &softmax->tree_mask, RAPT_TYPE(RAPT_INT64), rapt_token_shape(p), 0) ||
        !rapt_require(c, packed || !may_be_long, "tree_mask is given for %d queries, expected at most %d",
                      p->max_q_len, RAPT_MAX_TREE_SIZE))
        return;
    p->rotary.queries_advance = true;
    p->tree = rapt_token_indices_of(&softmax->tree_mask);
    p->mask.right = window_side(softmax->has_window, softmax->window_right);
    p->places_trees = may_be_long || rapt_is_windowed(softmax) || p->mask.chunk || p->slopes.data;
}

/* It may be narrower than the cache, if lengths say how many keys are used. */
static void lower_bias(rapt_checker *c, rapt_attention *p, const rapt_tensor *t) {
    const int64_t whole[] = {p->batch, p->heads, p->queries.count, p->capacity};
    const int ndim = t->ndim >= 0 && t->ndim < 4 ? (int)t->ndim : 4, skipped = 4 - ndim;
    const int64_t width = ndim ? t->shape[ndim - 1] : 1;
    const int appended = p->appended.offsets.width ? 0 : p->appended.count;
    const int keys = p->key_ratio ? p->length / p->key_ratio : p->length + appended;
    const bool is_narrow =
        width != 1 && width < p->capacity && (p->lengths.width || p->length < 0 || width >= keys);
    rapt_shape shape = {"one that broadcasts to [B, H, Lq, keys]", ndim, {0}};
    for (int i = 0; i < ndim; i++)
        shape.sizes[i] = t->shape[i] == 1 || (is_narrow && i == ndim - 1) ? t->shape[i] : whole[skipped + i];
    if (!rapt_require(c, !p->queries.offsets.width,
                      "bias is given with cu_seqlens_q, expected queries [B, Lq, H, D]") ||
        !rapt_expect(c, "bias", t, RAPT_TYPE(RAPT_BOOL) | RAPT_TYPE(RAPT_FLOAT32) | RAPT_TYPE(p->out.dtype),
                     shape, 0))
        return;
    const rapt_view rows = rapt_view_of(t, -skipped, 2 - skipped, 1 - skipped);
    p->bias = (rapt_bias){rows, rows.data && width > 1 ? t->strides[ndim - 1] * rapt_dtype_bytes(t->dtype) : 0};
    p->bias_bounds_keys = is_narrow;
    p->capacity = is_narrow ? (int32_t)width : p->capacity;
    p->shared_prefix = false; /* each sequence hides keys of its own */
}

static void lower_chosen(rapt_checker *c, rapt_attention *p, const rapt_tensor *t, int64_t block) {
    const int64_t heads = t->shape[p->queries.offsets.width ? 1 : 2] == 1 ? 1 : p->cache.kv_heads;
    const rapt_shape shape =
        p->queries.offsets.width
            ? (rapt_shape){"[total_q, Hk or 1, n]", 3, {p->queries.count, heads, RAPT_ANY}}
            : (rapt_shape){"[B, Lq, Hk or 1, n]", 4, {p->batch, p->queries.count, heads, RAPT_ANY}};
    if (!rapt_expect(c, "key_indices", t, RAPT_INDEX_TYPES, shape, 0))
        return;
    const int64_t count = t->shape[shape.ndim - 1], most = RAPT_MAX_SIZE / (count ? count : 1);
    if (!rapt_require(c, block > 0 && block <= most, "key_block is %" PRId64 ", expected 1 to %" PRId64, block,
                      most))
        return;
    /* A longer block names the same keys, and plan/chosen.h cuts it to the same indices. */
    const int32_t held = rapt_min((int)block, 1 << rapt_ceil_log2(p->capacity));
    const rapt_view entries = rapt_vectors_of(t);
    p->chosen = (rapt_chosen){
        entries, entries.data && count > 1 ? t->strides[shape.ndim - 1] * rapt_dtype_bytes(t->dtype) : 0,
        (int32_t)count, held, rapt_divisor_of(held)};
    p->shared_prefix = false; /* no two queries need read the same keys */
}

void rapt_lower_softmax(rapt_checker *c, rapt_attention *p, const rapt_softmax *softmax) {
    lower_scores(c, p, softmax);
    lower_mask(c, p, softmax);
    if (rapt_given(&softmax->tree_mask))
        lower_tree(c, p, softmax);
    p->batch_invariant = softmax->batch_invariant != 0;
    p->shared_prefix = softmax->shared_prefix != 0;
    rapt_require(c, !p->batch_invariant || !p->shared_prefix,
                 "shared_prefix is given with batch_invariant, and would make a sequence's bits depend on its "
                 "neighbours");
    p->shared_prefix &= !p->key_ratio && !p->keys_are_values;
    if (rapt_given(&softmax->key_indices))
        lower_chosen(c, p, &softmax->key_indices, softmax->key_block ? softmax->key_block : 1);
    else
        rapt_require(c, !softmax->key_block || softmax->key_block == 1,
                     "key_block is given without key_indices, expected both");
    if (rapt_given(&softmax->bias))
        lower_bias(c, p, &softmax->bias);
}
