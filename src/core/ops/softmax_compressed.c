/* The options of attention over compressed keys, checked and lowered: key_ratio, the prior, rope_cache and the
 * window cache. */
#include "core/ops/softmax.h"

#include "core/operands.h"

#include <inttypes.h>

void rapt_lower_key_ratio(rapt_checker *c, rapt_attention *p, int64_t ratio, bool has_lengths) {
    if (ratio == 0 || ratio == 1 ||
        !rapt_require(c, ratio > 0 && ratio <= RAPT_MAX_SIZE, "key_ratio is %" PRId64 ", expected 1 to %d",
                      ratio, RAPT_MAX_SIZE))
        return;
    rapt_require(c, has_lengths, "key_ratio is given without cache_seqlens, which counts the tokens");
    p->key_ratio = (int32_t)ratio;
}

void rapt_refuse_with_key_ratio(rapt_checker *c, const rapt_kvcache_args *a, const rapt_softmax *softmax) {
    const char *other = rapt_given(&a->k) || rapt_given(&a->v) ? "an append"
                        : rapt_is_windowed(softmax)            ? "a window"
                        : softmax->attention_chunk             ? "attention_chunk"
                        : rapt_given(&softmax->alibi_slopes)   ? "alibi_slopes"
                        : rapt_given(&softmax->tree_mask)      ? "tree_mask"
                        : rapt_given(&a->cache_leftpad)        ? "cache_leftpad"
                                                               : NULL;
    rapt_require(c, !other, "key_ratio is given with %s, which needs a key for each token", other);
}

/* Of a checked tensor and any other. */
static bool is_same(const rapt_tensor *checked, const rapt_tensor *t) {
    bool same = t->data == checked->data && t->dtype == checked->dtype && t->ndim == checked->ndim &&
                t->device.type == checked->device.type;
    for (int i = 0; same && i < checked->ndim; i++)
        same = t->shape[i] == checked->shape[i] && (t->shape[i] < 2 || t->strides[i] == checked->strides[i]);
    return same;
}

/* Lets the tensor that was checked last overlap `written`, if it is that tensor. */
static void allow_in_place(rapt_checker *c, const rapt_tensor *t, const rapt_tensor *written) {
    if (!c->status && c->count && c->operands[c->count - 1].tensor == t && is_same(t, written))
        c->operands[c->count - 1].partner = written;
}

void rapt_lower_prior(rapt_checker *c, rapt_attention *p, const rapt_softmax *softmax, const rapt_tensor *q,
                      const rapt_tensor *out, const rapt_tensor *lse) {
    if (!rapt_expect(c, "prior's out", &softmax->prior_out, RAPT_FLOAT_TYPES, rapt_output_shape(p, q),
                     RAPT_VECTORS))
        return;
    p->prior_out = rapt_vectors_of(&softmax->prior_out);
    allow_in_place(c, &softmax->prior_out, out);
    p->prior_lse = rapt_expect_lse(c, "prior's lse", &softmax->prior_lse, q, 0);
    allow_in_place(c, &softmax->prior_lse, lse);
}

/* Leaves the channels from `count` on in `t`, and gives those before them. */
static rapt_tensor take_first_channels(rapt_tensor *t, int count) {
    rapt_tensor first = *t;
    first.shape[t->ndim - 1] = count;
    t->shape[t->ndim - 1] -= count;
    t->data = t->data ? (char *)t->data + (ptrdiff_t)count * rapt_dtype_bytes(t->dtype) : NULL;
    return first;
}

static bool expect_whole_rows(rapt_checker *c, const char *name, const rapt_tensor *t, unsigned types,
                              bool is_packed, int dim) {
    const rapt_shape packed = {"[total, heads, D + R]", 3, {RAPT_ANY, RAPT_ANY, dim}};
    const rapt_shape padded = {"[B, L, heads, D + R]", 4, {RAPT_ANY, RAPT_ANY, RAPT_ANY, dim}};
    return rapt_expect(c, name, t, types, is_packed ? packed : padded, RAPT_VECTORS);
}

/* The tensors are checked here under the caller's names, and again as they then stand. */
rapt_status rapt_split_rows(rapt_kvcache_args *a, rapt_softmax *softmax) {
    rapt_checker checker = {0}, *c = &checker;
    rapt_cache cache;
    const rapt_named rows = {"k_cache", &a->k_cache};
    const rapt_shape any = {"[pages, page, Hk, D]", 4, {RAPT_ANY, RAPT_ANY, RAPT_ANY, RAPT_ANY}};
    const char *other = rapt_given(&softmax->qv) ? "qv"
                        : rapt_given(&a->q_norm) ? "q_norm"
                        : rapt_given(&a->k_norm) ? "k_norm"
                                                 : NULL;
    rapt_require(c, !other, "rope_cache is given with %s, expected one of the two", other);
    if (!rapt_expect_cache(c, rows, rows, RAPT_CACHE_TYPES, any, 0, &cache))
        return c->status;
    rapt_expect_scales(c,
                       (rapt_given_scales){{&softmax->k_descale, &softmax->v_descale},
                                           {&softmax->k_scales, &softmax->v_scales}},
                       (rapt_shape){"[B, Hk]", 2, {RAPT_ANY, RAPT_ANY}}, &a->k_cache, 0, &cache);
    if (!rapt_expect_rope_cache(c, &a->rope_cache, RAPT_FLOAT_TYPES, &a->k_cache, &cache, 0))
        return c->status;
    const int dim = cache.dim + (int)a->rope_cache.shape[3];
    const bool appends = rapt_given(&a->k);
    if (!expect_whole_rows(c, "q", &a->q, RAPT_TYPE(a->rope_cache.dtype), rapt_given(&a->cu_seqlens_q), dim) ||
        (appends &&
         !expect_whole_rows(c, "k", &a->k, RAPT_TYPE(a->q.dtype), rapt_given(&a->cu_seqlens_k_new), dim)) ||
        !rapt_require(
            c,
            is_same(&a->k_cache, &a->v_cache) && (!appends || is_same(&a->k, &a->v)) &&
                (!rapt_given(&softmax->v_scales) || is_same(&softmax->v_scales, &softmax->k_scales)),
            "rope_cache is given, expected v_cache to be k_cache, v to be k, and any v_scales to be k_scales"))
        return c->status;
    softmax->qv = take_first_channels(&a->q, cache.dim);
    if (appends)
        a->v = take_first_channels(&a->k, cache.dim);
    a->k_cache = a->rope_cache;
    softmax->v_scales = softmax->k_scales, softmax->k_scales = (rapt_tensor){0};
    return RAPT_OK;
}

bool rapt_has_window_cache(const rapt_kvcache_args *a) {
    return rapt_given(&a->window_k_cache) || rapt_given(&a->window_k_scales) ||
           rapt_given(&a->window_rope_cache) || rapt_given(&a->window_block_table) ||
           rapt_given(&a->window_cache_seqlens);
}

static const char *at_odds_with_window(const rapt_kvcache_args *a, const rapt_softmax *softmax) {
    const rapt_named others[] = {{"an append", &a->k},
                                 {"an append", &a->v},
                                 {"a prior", &softmax->prior_out},
                                 {"a prior", &softmax->prior_lse},
                                 {"qv", &softmax->qv},
                                 {"q_norm", &a->q_norm},
                                 {"bias", &softmax->bias},
                                 {"tree_mask", &softmax->tree_mask},
                                 {"alibi_slopes", &softmax->alibi_slopes},
                                 {"cache_leftpad", &a->cache_leftpad}};
    for (size_t i = 0; i < sizeof others / sizeof *others; i++)
        if (rapt_given(others[i].tensor))
            return others[i].name;
    return softmax->attention_chunk               ? "attention_chunk"
           : a->q.dtype == RAPT_QUANTISED_QUERIES ? "FP8 queries"
                                                  : NULL;
}

bool rapt_part_with_window(rapt_checker *c, const rapt_kvcache_args *a, rapt_softmax *softmax,
                           rapt_kvcache_args *window_args, rapt_softmax *window_options) {
    const char *other = at_odds_with_window(a, softmax);
    const bool has_lengths = rapt_given(&a->window_cache_seqlens);
    *window_args =
        (rapt_kvcache_args){.q = a->q,
                            .k_cache = a->window_k_cache,
                            .v_cache = a->window_k_cache,
                            .out = a->out,
                            .softmax_lse = a->softmax_lse,
                            .cache_seqlens = has_lengths ? a->window_cache_seqlens : a->cache_seqlens,
                            .has_cache_seqlen = has_lengths ? 0 : a->has_cache_seqlen,
                            .cache_seqlen = has_lengths ? 0 : a->cache_seqlen,
                            .block_table = a->window_block_table,
                            .cache_batch_idx = a->cache_batch_idx,
                            .cu_seqlens_q = a->cu_seqlens_q,
                            .max_seqlen_q = a->max_seqlen_q,
                            .rope_cache = a->window_rope_cache};
    *window_options = (rapt_softmax){.has_scale = softmax->has_scale,
                                     .scale = softmax->scale,
                                     .causal = softmax->causal,
                                     .has_window = softmax->has_window,
                                     .window_left = softmax->window_left,
                                     .window_right = softmax->window_right,
                                     .softcap = softmax->softcap,
                                     .batch_invariant = softmax->batch_invariant,
                                     .k_scales = a->window_k_scales};
    softmax->has_window = softmax->window_left = softmax->window_right = 0;
    softmax->prior_out = a->out, softmax->prior_lse = a->softmax_lse;
    rapt_require(c, !other, "window_cache is given with %s, expected one of the two", other);
    return rapt_require(c, rapt_given(&a->softmax_lse),
                        "window_cache is given without softmax_lse, expected both");
}
