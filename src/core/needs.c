#include "core/needs.h"

#include "base/error.h"
#include "base/provider.h"

#include <inttypes.h>

/* In the order of their bits. */
static const char *const names[] = {"softmax",    "lightning",       "merge",         "write_cache",
                                    "graph",      "paged",           "varlen",        "append",
                                    "rotary",     "cache_batch_idx", "cache_leftpad", "causal",
                                    "window",     "softcap",         "alibi",         "lse",
                                    "value_size", "sinks",           "fp8_cache",     "attention_chunk",
                                    "tree_mask",  "batch_invariant"};
enum { FEATURE_COUNT = sizeof names / sizeof names[0] };
_Static_assert((UINT64_C(1) << FEATURE_COUNT) - 1 == RAPT_ALL_FEATURES, "every feature has a name");

enum { OTHER_OPERATORS = RAPT_FEATURE_LIGHTNING | RAPT_FEATURE_MERGE | RAPT_FEATURE_WRITE_CACHE };

const char *rapt_feature_name(uint64_t feature) {
    for (int i = 0; i < FEATURE_COUNT; i++)
        if (feature == UINT64_C(1) << i)
            return names[i];
    return NULL;
}

static uint64_t when(bool condition, rapt_feature feature) {
    return condition ? feature : 0;
}

static uint64_t features_of(const rapt_attention *p) {
    const bool windowed = p->mask.left < RAPT_MAX_SIZE || (p->mask.right && p->mask.right < RAPT_MAX_SIZE);
    return RAPT_FEATURE_SOFTMAX | when(p->table.width, RAPT_FEATURE_PAGED) |
           when(p->queries.offsets.width || p->appended.offsets.width, RAPT_FEATURE_VARLEN) |
           when(p->append, RAPT_FEATURE_APPEND) | when(p->rotary.pairs, RAPT_FEATURE_ROTARY) |
           when(p->row_of.width, RAPT_FEATURE_BATCH_IDX) | when(p->leftpad.width, RAPT_FEATURE_LEFTPAD) |
           when(!p->mask.right, RAPT_FEATURE_CAUSAL) | when(windowed, RAPT_FEATURE_WINDOW) |
           when(p->softcap > 0, RAPT_FEATURE_SOFTCAP) | when(p->slopes.data, RAPT_FEATURE_ALIBI) |
           when(p->lse.data, RAPT_FEATURE_LSE) | when(p->cache.dim != p->cache.dim_v, RAPT_FEATURE_VALUE_SIZE) |
           when(p->sinks.data, RAPT_FEATURE_SINKS) |
           when(p->cache.dtype == RAPT_FLOAT8_E4M3, RAPT_FEATURE_FP8_CACHE) |
           when(p->mask.chunk, RAPT_FEATURE_CHUNK) | when(p->tree.width, RAPT_FEATURE_TREE_MASK) |
           when(p->batch_invariant, RAPT_FEATURE_BATCH_INVARIANT);
}

static rapt_needs sized(int dtype, int dim, int dim_v, int heads, int kv_heads, uint64_t features) {
    return (rapt_needs){.size = sizeof(rapt_needs),
                        .dtype = dtype,
                        .head_size = dim,
                        .value_size = dim_v,
                        .heads = heads,
                        .kv_heads = kv_heads,
                        .features = features};
}

rapt_needs rapt_needs_of(const rapt_problem *problem) {
    const rapt_attention *a = &problem->attention;
    const rapt_lightning_problem *l = &problem->lightning;
    const rapt_merging *m = &problem->merging;
    const rapt_cache *w = &problem->writing.cache;
    rapt_needs needs = {0};
    switch (problem->op) {
    case RAPT_OP_ATTENTION:
        needs = sized(a->dtype, a->cache.dim, a->cache.dim_v, a->heads, a->cache.kv_heads, features_of(a));
        needs.page_size = a->table.width ? a->cache.page_size : 0;
        break;
    case RAPT_OP_LIGHTNING:
        needs = sized(l->dtype, l->dim, l->dim_v, l->heads, l->heads, RAPT_FEATURE_LIGHTNING);
        break;
    case RAPT_OP_MERGE:
        needs = sized(m->dtype, m->dim, m->dim, m->heads, m->heads, RAPT_FEATURE_MERGE);
        break;
    case RAPT_OP_WRITE:
        needs = sized(problem->writing.dtype, w->dim, w->dim_v, w->kv_heads, w->kv_heads,
                      RAPT_FEATURE_WRITE_CACHE | when(w->dtype == RAPT_FLOAT8_E4M3, RAPT_FEATURE_FP8_CACHE));
        break;
    }
    needs.device = problem->device;
    return needs;
}

static bool require_size(rapt_checker *c, const char *name, int64_t size, int least, int most) {
    return rapt_require(c, size >= least && size <= most, "%s is %" PRId64 ", expected %d to %d", name, size,
                        least, most);
}

bool rapt_complete_needs(rapt_checker *c, rapt_needs *n) {
    const uint64_t asked = n->features;
    const int most = asked & RAPT_FEATURE_LIGHTNING ? RAPT_MAX_STATE_SIZE : RAPT_MAX_HEAD_SIZE;
    n->value_size = n->value_size ? n->value_size : n->head_size;
    n->heads = n->heads ? n->heads : n->kv_heads ? n->kv_heads : 1;
    n->kv_heads = n->kv_heads ? n->kv_heads : n->heads;
    if (!(asked & OTHER_OPERATORS) || asked & ~(uint64_t)(OTHER_OPERATORS | RAPT_FEATURE_GRAPH) || n->page_size)
        n->features |= RAPT_FEATURE_SOFTMAX | when(n->page_size, RAPT_FEATURE_PAGED) |
                       when(n->value_size != n->head_size, RAPT_FEATURE_VALUE_SIZE) |
                       when(asked & RAPT_FEATURE_ROTARY, RAPT_FEATURE_APPEND);
    const uint64_t rivals = RAPT_FEATURE_ROTARY | RAPT_FEATURE_WINDOW | RAPT_FEATURE_CHUNK | RAPT_FEATURE_ALIBI;
    return rapt_expect_device(c, n->device) &&
           rapt_require(c, n->dtype >= RAPT_FLOAT16 && n->dtype <= RAPT_FLOAT32,
                        "dtype is %s, expected float16, bfloat16 or float32", rapt_dtype_name(n->dtype)) &&
           require_size(c, "head_size", n->head_size, 1, most) &&
           require_size(c, "value_size", n->value_size, 1, most) &&
           require_size(c, "page_size", n->page_size, !!(asked & RAPT_FEATURE_PAGED), RAPT_MAX_SIZE) &&
           require_size(c, "heads", n->heads, 1, RAPT_MAX_SIZE) &&
           require_size(c, "kv_heads", n->kv_heads, 1, RAPT_MAX_SIZE) &&
           rapt_require(c, n->heads % n->kv_heads == 0,
                        "heads is %" PRId64 ", expected a multiple of kv_heads, %" PRId64, n->heads,
                        n->kv_heads) &&
           rapt_require(c, !(asked & RAPT_FEATURE_FP8_CACHE) || n->dtype != RAPT_FLOAT32,
                        "fp8_cache is asked for with float32, expected float16 or bfloat16") &&
           rapt_require(
               c, !(asked & RAPT_FEATURE_TREE_MASK) || !(asked & rivals),
               "tree_mask is asked for with rotary, window, attention_chunk or alibi, which no call combines");
}

rapt_problem rapt_example_of(const rapt_needs *n) {
    const int32_t dtype = (int32_t)n->dtype, dim = (int32_t)n->head_size, dim_v = (int32_t)n->value_size;
    rapt_problem problem = {.device = n->device};
    if (n->features & RAPT_FEATURE_SOFTMAX) {
        problem.attention = (rapt_attention){
            .dtype = dtype,
            .batch = 1,
            .heads = (int32_t)n->heads,
            .group = (int32_t)(n->heads / n->kv_heads),
            .queries.count = 1,
            .max_q_len = 1,
            .batch_invariant = (n->features & RAPT_FEATURE_BATCH_INVARIANT) != 0,
            .cache = {.page_size = (int32_t)n->page_size,
                      .kv_heads = (int32_t)n->kv_heads,
                      .dim = dim,
                      .dim_v = dim_v,
                      .dtype = n->features & RAPT_FEATURE_FP8_CACHE ? RAPT_FLOAT8_E4M3 : dtype}};
    } else if (n->features & RAPT_FEATURE_LIGHTNING) {
        problem.op = RAPT_OP_LIGHTNING;
        problem.lightning = (rapt_lightning_problem){.dtype = dtype,
                                                     .state_dtype = RAPT_FLOAT32,
                                                     .batch = 1,
                                                     .heads = (int32_t)n->heads,
                                                     .dim = dim,
                                                     .dim_v = dim_v,
                                                     .tokens.count = 1};
    } else {
        problem.op = n->features & RAPT_FEATURE_MERGE ? RAPT_OP_MERGE : RAPT_OP_WRITE;
    }
    return problem;
}

rapt_status rapt_hold_against(const rapt_needs *needs, const rapt_provider_info *info) {
    if (info->device_type && info->device_type != needs->device.type && info->device_type != -1)
        return rapt_fail(RAPT_ERROR_UNSUPPORTED, "the tensors are on %s", rapt_name_device(needs->device).text);
    if (info->absent)
        return rapt_fail(RAPT_ERROR_UNSUPPORTED, "%s", info->absent);
    const uint64_t missing = needs->features & ~info->features;
    if (missing) {
        rapt_fail(RAPT_ERROR_UNSUPPORTED, "it lacks ");
        for (int i = 0; i < FEATURE_COUNT; i++)
            if (missing >> i & 1)
                rapt_fail_more("%s%s", names[i], missing >> (i + 1) ? ", " : "");
        if (missing >> FEATURE_COUNT)
            rapt_fail_more("a feature that Rapt " RAPT_VERSION " does not have yet");
        return RAPT_ERROR_UNSUPPORTED;
    }
    if (!(info->dtypes & RAPT_TYPE(needs->dtype)))
        return rapt_fail(RAPT_ERROR_UNSUPPORTED, "it lacks %s", rapt_dtype_name(needs->dtype));
    const int64_t size = needs->head_size > needs->value_size ? needs->head_size : needs->value_size;
    if (size > info->max_head_size && needs->features & (RAPT_FEATURE_SOFTMAX | RAPT_FEATURE_LIGHTNING))
        return rapt_fail(RAPT_ERROR_UNSUPPORTED, "the head size is %" PRId64 ", and its limit is %" PRId64,
                         size, info->max_head_size);
    return RAPT_OK;
}
