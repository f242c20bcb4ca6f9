/* The features that a problem has. A provider or a kernel runs it only if it declares them all. */
#ifndef RAPT_PLAN_FEATURES_H
#define RAPT_PLAN_FEATURES_H

#include "plan/format.h"

/* The options that `reference`, `cpu` and `cuda` all have. */
enum {
    RAPT_SOFTMAX_OPTIONS = RAPT_FEATURE_PAGED | RAPT_FEATURE_VARLEN | RAPT_FEATURE_APPEND |
        RAPT_FEATURE_ROTARY | RAPT_FEATURE_BATCH_IDX | RAPT_FEATURE_LEFTPAD | RAPT_FEATURE_CAUSAL |
        RAPT_FEATURE_WINDOW | RAPT_FEATURE_SOFTCAP | RAPT_FEATURE_ALIBI | RAPT_FEATURE_LSE |
        RAPT_FEATURE_VALUE_SIZE | RAPT_FEATURE_SINKS | RAPT_FEATURE_FP8_CACHE | RAPT_FEATURE_CHUNK |
        RAPT_FEATURE_TREE_MASK | RAPT_FEATURE_BATCH_INVARIANT | RAPT_FEATURE_SHARED_PREFIX |
        RAPT_FEATURE_FP8_QUERIES | RAPT_FEATURE_QV | RAPT_FEATURE_TOKEN_SCALES | RAPT_FEATURE_KEY_INDICES,
    /* Those of them that choosing keys has too. */
    RAPT_SELECTING_OPTIONS = RAPT_FEATURE_PAGED | RAPT_FEATURE_VARLEN | RAPT_FEATURE_CAUSAL |
        RAPT_FEATURE_FP8_CACHE | RAPT_FEATURE_FP8_QUERIES | RAPT_FEATURE_TOKEN_SCALES,
    RAPT_POOL_OPTIONS = RAPT_FEATURE_CHECKPOINTS | RAPT_FEATURE_TRANSPOSED_STATE
};
#define RAPT_LAYER_OPTIONS (RAPT_FEATURE_QK_NORM | RAPT_FEATURE_ROTARY_POSITIONS | RAPT_FEATURE_OUT_GATE)
#define RAPT_RECURRENT_LAYER_OPTIONS (RAPT_FEATURE_CAUSAL_CONV | RAPT_FEATURE_GATED_NORM | RAPT_FEATURE_RECENT)
#define RAPT_WAYS_OF_SELECTING                                                                                 \
    (RAPT_FEATURE_SELECT_BLOCKS | RAPT_FEATURE_SELECT_BY_HEAD | RAPT_FEATURE_SELECT_FORMATS)
#define RAPT_COMPRESSED_OPTIONS                                                                                \
    (RAPT_FEATURE_KEY_RATIO | RAPT_FEATURE_PRIOR | RAPT_FEATURE_ROPE_CACHE | RAPT_FEATURE_WINDOW_CACHE)
#define RAPT_OWN_FEATURES                                                                                      \
    (RAPT_OPERATOR_FEATURES | RAPT_SOFTMAX_OPTIONS | RAPT_POOL_OPTIONS | RAPT_FEATURE_TREE_POSITIONS |         \
     RAPT_FEATURE_BIAS | RAPT_SMALL_CACHES | RAPT_FEATURE_COPY_SCALES | RAPT_LAYER_OPTIONS |                   \
     RAPT_RECURRENT_LAYER_OPTIONS | RAPT_COMPRESSED_OPTIONS | RAPT_WAYS_OF_SELECTING)

static inline uint64_t rapt_when(bool condition, uint64_t feature) {
    return condition ? feature : 0;
}

static inline uint64_t rapt_with_tree_positions(uint64_t features) {
    const uint64_t placed = RAPT_FEATURE_ROTARY | RAPT_FEATURE_WINDOW | RAPT_FEATURE_CHUNK | RAPT_FEATURE_ALIBI;
    return features |
           rapt_when(features & RAPT_FEATURE_TREE_MASK && features & placed, RAPT_FEATURE_TREE_POSITIONS);
}

static inline uint64_t rapt_cache_features(const rapt_cache *c) {
    return rapt_format_feature(c->k.rows.dtype) | rapt_format_feature(c->v.rows.dtype) |
           rapt_when(c->k.rows.dtype != c->v.rows.dtype, RAPT_FEATURE_QV) |
           rapt_when(c->k.scales.width || c->v.scales.width, RAPT_FEATURE_TOKEN_SCALES) |
           rapt_when((RAPT_TYPE(c->k.scales.rows.dtype) | RAPT_TYPE(c->v.scales.rows.dtype)) & RAPT_BYTE_SCALES,
                     RAPT_FEATURE_BYTE_SCALES);
}

static inline uint64_t rapt_features_of(const rapt_attention *p) {
    const bool windowed =
        p->mask.left < RAPT_MAX_SIZE || ((p->mask.right || p->tree.width) && p->mask.right < RAPT_MAX_SIZE);
    return rapt_with_tree_positions(
        RAPT_FEATURE_SOFTMAX | rapt_when(p->table.width, RAPT_FEATURE_PAGED) |
        rapt_when(p->queries.offsets.width || p->appended.offsets.width, RAPT_FEATURE_VARLEN) |
        rapt_when(p->append, RAPT_FEATURE_APPEND) | rapt_when(p->rotary.pairs, RAPT_FEATURE_ROTARY) |
        rapt_when(p->row_of.width, RAPT_FEATURE_BATCH_IDX) | rapt_when(p->leftpad.width, RAPT_FEATURE_LEFTPAD) |
        rapt_when(!p->mask.right && !p->tree.width, RAPT_FEATURE_CAUSAL) |
        rapt_when(windowed, RAPT_FEATURE_WINDOW) | rapt_when(p->softcap > 0, RAPT_FEATURE_SOFTCAP) |
        rapt_when(p->slopes.data, RAPT_FEATURE_ALIBI) | rapt_when(p->lse.data, RAPT_FEATURE_LSE) |
        rapt_when(p->cache.dim != p->cache.dim_v || (p->cache.latent && p->append), RAPT_FEATURE_VALUE_SIZE) |
        rapt_when(p->sinks.data, RAPT_FEATURE_SINKS) | rapt_cache_features(&p->cache) |
        rapt_when(rapt_is_quantised(&p->q), RAPT_FEATURE_FP8_QUERIES) |
        rapt_when(p->qv.dtype, RAPT_FEATURE_QV) | rapt_when(p->mask.chunk, RAPT_FEATURE_CHUNK) |
        rapt_when(p->tree.width, RAPT_FEATURE_TREE_MASK) |
        rapt_when(p->shared_prefix, RAPT_FEATURE_SHARED_PREFIX) |
        rapt_when(p->batch_invariant, RAPT_FEATURE_BATCH_INVARIANT) |
        rapt_when(p->chosen.block, RAPT_FEATURE_KEY_INDICES) |
        rapt_when(p->bias.rows.dtype, RAPT_FEATURE_BIAS) |
        rapt_when(p->q_norm.weights || p->k_norm.weights, RAPT_FEATURE_QK_NORM) |
        rapt_when(p->rotary.rows.width, RAPT_FEATURE_ROTARY_POSITIONS) |
        rapt_when(p->gate.dtype, RAPT_FEATURE_OUT_GATE) | rapt_when(p->key_ratio, RAPT_FEATURE_KEY_RATIO) |
        rapt_when(p->prior_out.dtype, RAPT_FEATURE_PRIOR) |
        rapt_when(p->keys_are_values, RAPT_FEATURE_ROPE_CACHE));
}

static inline uint64_t rapt_selecting_features(const rapt_selecting *p) {
    const rapt_attention *a = &p->attention;
    return RAPT_FEATURE_SELECT_KEYS |
           (rapt_features_of(a) & (RAPT_SELECTING_OPTIONS | RAPT_FEATURE_KEY_RATIO)) |
           rapt_when(p->block > 1 || p->keep_last, RAPT_FEATURE_SELECT_BLOCKS) |
           rapt_when(!p->weights.dtype, RAPT_FEATURE_SELECT_BY_HEAD) |
           rapt_when(a->cache.k.rows.dtype != a->q.dtype, RAPT_FEATURE_SELECT_FORMATS);
}

static inline uint64_t rapt_recurrent_features(const rapt_recurrent *p) {
    const uint64_t rule = p->gates.erases        ? RAPT_FEATURE_GATED_DELTA_RULE
                          : p->steps.rates.dtype ? RAPT_FEATURE_MAMBA2
                          : p->settles           ? RAPT_FEATURE_SETTLE_STATES
                          : p->conv.width        ? RAPT_FEATURE_CAUSAL_CONV
                                                 : RAPT_FEATURE_LIGHTNING;
    return rule | rapt_when(p->conv.width, RAPT_FEATURE_CAUSAL_CONV) |
           rapt_when(p->gated_norm.norm.weights, RAPT_FEATURE_GATED_NORM) |
           rapt_when(p->recent.records.dtype, RAPT_FEATURE_RECENT) |
           rapt_when(p->pool.checkpoints.width, RAPT_FEATURE_CHECKPOINTS) |
           rapt_when(p->pool.transposed, RAPT_FEATURE_TRANSPOSED_STATE);
}

/* Whether it runs as chunks.h says. */
static inline bool rapt_is_whole_layer(const rapt_recurrent *p) {
    return rapt_recurrent_features(p) & (RAPT_RECURRENT_LAYER_OPTIONS | RAPT_FEATURE_MAMBA2);
}

#endif
