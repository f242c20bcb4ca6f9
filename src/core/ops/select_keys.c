/* rapt_select_keys, checked and lowered. */
#include "core/dispatch.h"
#include "core/operands.h"
#include "core/ops/softmax.h"

#include <inttypes.h>

static void lower_cache(rapt_checker *c, rapt_attention *p, const rapt_select_keys_args *a) {
    const bool paged = rapt_given(&a->block_table);
    const rapt_named cache = {"k_cache", &a->k_cache};
    const rapt_shape shape = {paged ? "[pages, page, 1, D]" : "[B, capacity, 1, D]",
                              4,
                              {RAPT_ANY, RAPT_ANY, 1, a->q.shape[a->q.ndim - 1]}};
    if (!rapt_expect_cache(c, cache, cache, RAPT_TYPE(p->q.dtype) | RAPT_UNROTATED_TYPES, shape, 0, &p->cache))
        return;
    const rapt_tensor absent = {0};
    rapt_expect_scales(c, (rapt_given_scales){{&absent, &absent}, {&a->k_scales, &absent}}, shape, &a->k_cache,
                       0, &p->cache);
    p->rows = p->cache.pages;
    p->capacity = p->length = p->cache.page_size;
    rapt_lower_table(c, p, &a->block_table, "k_cache");
    rapt_require_rows(c, p, paged ? "block_table" : "k_cache");
    rapt_lower_key_ratio(c, p, a->key_ratio, rapt_given(&a->cache_seqlens) || a->has_cache_seqlen);
    rapt_lower_cache_lengths(c, p, &a->cache_seqlens, a->has_cache_seqlen ? &a->cache_seqlen : NULL,
                             &a->block_table);
}

static void lower_blocks(rapt_checker *c, rapt_selecting *s, const rapt_select_keys_args *a) {
    rapt_require(c, a->key_block >= 0 && a->key_block <= RAPT_MAX_SIZE,
                 "key_block is %" PRId64 ", expected 1 to %d", a->key_block, RAPT_MAX_SIZE);
    rapt_require(c, a->keep_last >= 0 && a->keep_last <= s->count,
                 "keep_last is %" PRId64 ", expected 0 to count = %d", a->keep_last, s->count);
    if (rapt_require(c, !a->open_group || (s->attention.key_ratio && a->key_block <= 1),
                     "open_group is given, expected a key_ratio of 2 or more and no key_block with it"))
        s->block = rapt_max((int)a->key_block, 1), s->keep_last = (int32_t)a->keep_last,
        s->open_group = a->open_group;
}

rapt_status rapt_select_keys(const rapt_select_keys_args *args, const rapt_exec *exec) {
    rapt_checker c = {0};
    rapt_problem problem = {.op = RAPT_OP_SELECT_KEYS};
    rapt_selecting *s = &problem.selecting;
    rapt_attention *p = &s->attention;
    rapt_select_keys_args a;
    rapt_take_struct(&c, "args", &a, sizeof a, args);
    rapt_expect_flag(&c, a.has_cache_seqlen, "has_cache_seqlen", "cache_seqlen", a.cache_seqlen);
    const bool packed = rapt_given(&a.cu_seqlens_q);
    rapt_require(&c, a.count >= 1 && a.count <= RAPT_MAX_SELECTED, "count is %" PRId64 ", expected 1 to %d",
                 a.count, RAPT_MAX_SELECTED);
    if (!rapt_lower_queries(&c, p, &a.q, packed ? &a.cu_seqlens_q : NULL, a.max_seqlen_q) ||
        !rapt_require(&c, p->heads > 0, "q has 0 heads, expected 1 or more"))
        return c.status;
    s->count = (int32_t)a.count, s->fast_accum = a.fast_accum;
    p->group = p->heads;
    p->mask = (rapt_mask){RAPT_MAX_SIZE, a.causal ? 0 : RAPT_MAX_SIZE};
    lower_cache(&c, p, &a);
    rapt_shape shape = rapt_shape_like(&a.q, packed ? "[total_q, H]" : "[B, Lq, H]", 0);
    shape.ndim--;
    if (rapt_given(&a.weights) && rapt_expect(&c, "weights", &a.weights, RAPT_TYPE(RAPT_FLOAT32), shape, 0))
        s->weights = rapt_view_of(&a.weights, packed ? -1 : 0, !packed, 1 + !packed);
    lower_blocks(&c, s, &a);
    shape =
        rapt_shape_like(&a.q, packed ? "[total_q, 1, count]" : "[B, Lq, 1, count]", a.count + s->open_group);
    if (s->weights.dtype)
        shape.sizes[shape.ndim - 2] = 1;
    else
        shape.layout = packed ? "[total_q, H, count]" : "[B, Lq, H, count]";
    if (rapt_expect(&c, "out", &a.out, RAPT_TYPE(RAPT_INT32), shape, RAPT_VECTORS | RAPT_WRITTEN))
        p->out = rapt_vectors_of(&a.out);
    return rapt_dispatch(&c, &rapt_select_keys_operator, &problem, exec);
}

static rapt_needs needs_of(const rapt_problem *problem) {
    const rapt_attention *p = &problem->selecting.attention;
    rapt_needs needs =
        rapt_sized_needs(rapt_is_quantised(&p->q) ? RAPT_BFLOAT16 : p->q.dtype, p->cache.dim, p->cache.dim,
                         p->heads, 1, rapt_selecting_features(&problem->selecting));
    needs.page_size = p->table.width ? p->cache.page_size : 0;
    return needs;
}

static void example(const rapt_needs *needs, rapt_problem *problem) {
    rapt_softmax_operator.example(needs, problem);
    problem->selecting.count = problem->selecting.block = 1;
    problem->selecting.weights.dtype = RAPT_FLOAT32;
    problem->selecting.attention.cache.k.rows.dtype = problem->selecting.attention.q.dtype;
}

static void describe(rapt_job_builder *b) {
    const rapt_selecting *s = &b->problem.selecting;
    const rapt_attention *p = &s->attention;
    const int outer = rapt_outer_count(&p->queries, p->batch);
    rapt_describe_attention(b);
    b->job.out = rapt_job_rows(b, p->out, outer, p->queries.count, 1, s->count);
    b->job.weights = rapt_job_rows(b, s->weights, outer, p->queries.count, p->heads, 0);
}

const rapt_operator rapt_select_keys_operator = {RAPT_MAX_HEAD_SIZE,   needs_of, example, rapt_check_sequences,
                                                 rapt_fetch_sequences, describe};
