/* The features that a problem has. A provider or a kernel runs it only if it declares them all. */
#ifndef RAPT_PLAN_FEATURES_H
#define RAPT_PLAN_FEATURES_H

#include "plan/problem.h"

/* The options that `reference`, `cpu` and `cuda` all have. */
enum {
    RAPT_SOFTMAX_OPTIONS = RAPT_FEATURE_PAGED | RAPT_FEATURE_VARLEN | RAPT_FEATURE_APPEND |
    RAPT_FEATURE_ROTARY | RAPT_FEATURE_BATCH_IDX | RAPT_FEATURE_LEFTPAD | RAPT_FEATURE_CAUSAL |
    RAPT_FEATURE_WINDOW | RAPT_FEATURE_SOFTCAP | RAPT_FEATURE_ALIBI | RAPT_FEATURE_LSE |
    RAPT_FEATURE_VALUE_SIZE | RAPT_FEATURE_SINKS | RAPT_FEATURE_FP8_CACHE | RAPT_FEATURE_CHUNK |
    RAPT_FEATURE_TREE_MASK | RAPT_FEATURE_BATCH_INVARIANT | RAPT_FEATURE_SHARED_PREFIX
};

static inline uint64_t rapt_when(bool condition, uint64_t feature) {
    return condition ? feature : 0;
}

static inline uint64_t rapt_features_of(const rapt_attention *p) {
    const bool windowed = p->mask.left < RAPT_MAX_SIZE || (p->mask.right && p->mask.right < RAPT_MAX_SIZE);
    return RAPT_FEATURE_SOFTMAX | rapt_when(p->table.width, RAPT_FEATURE_PAGED) |
           rapt_when(p->queries.offsets.width || p->appended.offsets.width, RAPT_FEATURE_VARLEN) |
           rapt_when(p->append, RAPT_FEATURE_APPEND) | rapt_when(p->rotary.pairs, RAPT_FEATURE_ROTARY) |
           rapt_when(p->row_of.width, RAPT_FEATURE_BATCH_IDX) |
           rapt_when(p->leftpad.width, RAPT_FEATURE_LEFTPAD) | rapt_when(!p->mask.right, RAPT_FEATURE_CAUSAL) |
           rapt_when(windowed, RAPT_FEATURE_WINDOW) | rapt_when(p->softcap > 0, RAPT_FEATURE_SOFTCAP) |
           rapt_when(p->slopes.data, RAPT_FEATURE_ALIBI) | rapt_when(p->lse.data, RAPT_FEATURE_LSE) |
           rapt_when(p->cache.dim != p->cache.dim_v, RAPT_FEATURE_VALUE_SIZE) |
           rapt_when(p->sinks.data, RAPT_FEATURE_SINKS) |
           rapt_when(p->cache.k.dtype == RAPT_FLOAT8_E4M3, RAPT_FEATURE_FP8_CACHE) |
           rapt_when(p->mask.chunk, RAPT_FEATURE_CHUNK) | rapt_when(p->tree.width, RAPT_FEATURE_TREE_MASK) |
           rapt_when(p->shared_prefix, RAPT_FEATURE_SHARED_PREFIX) |
           rapt_when(p->batch_invariant, RAPT_FEATURE_BATCH_INVARIANT);
}

#endif
