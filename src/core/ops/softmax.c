/* The softmax entry points: each is checked and lowered to one rapt_attention. */
#include "core/ops/softmax.h"
#include "core/dispatch.h"
#include "core/operands.h"
#include "plan/sequence.h"

#include <inttypes.h>

static const char PAGED_LAYOUT[] = "[pages, page, Hk, D]";

bool rapt_lower_queries(rapt_checker *c, rapt_attention *p, const rapt_tensor *q, const rapt_tensor *offsets,
                        int64_t max_len) {
    const rapt_shape shape = {offsets ? "[total_q, H, D]" : "[B, Lq, H, D]",
                              offsets ? 3 : 4,
                              {RAPT_ANY, RAPT_ANY, RAPT_ANY, RAPT_ANY}};
    rapt_expect(c, "q", q, RAPT_FLOAT_TYPES | RAPT_TYPE(RAPT_QUANTISED_QUERIES), shape, RAPT_VECTORS);
    rapt_expect_head_size(c, "q", q, RAPT_MAX_HEAD_SIZE);
    rapt_expect_row_count(c, "q", q);
    p->batch = offsets ? rapt_expect_offsets(c, "cu_seqlens_q", offsets) : (int32_t)q->shape[0];
    if (!rapt_require(c, !offsets || max_len >= 0, "max_seqlen_q is %" PRId64 ", expected 0 or more", max_len))
        return false;
    p->q = rapt_vectors_of(q);
    p->queries.count = p->max_q_len = (int32_t)q->shape[shape.ndim - 3];
    p->heads = (int32_t)q->shape[shape.ndim - 2];
    if (offsets) {
        p->queries.offsets = rapt_indices_of(offsets);
        p->max_q_len = max_len < p->max_q_len ? (int32_t)max_len : p->max_q_len;
    }
    return true;
}

/* `shape` leaves out the head size, which is q's. */
static bool lower_keys(rapt_checker *c, rapt_attention *p, const rapt_tensor *q, rapt_named k, rapt_named v,
                       rapt_shape shape, const rapt_softmax *softmax, unsigned flags) {
    shape.sizes[shape.ndim - 1] = q->shape[q->ndim - 1];
    const unsigned types = RAPT_TYPE(p->q.dtype) | (rapt_is_quantised(&p->q) ? 0 : RAPT_QUANTISED_TYPES);
    if (!rapt_expect_cache(c, k, v, types, shape, flags, &p->cache))
        return false;
    const int kv_heads = p->cache.kv_heads;
    if (!rapt_require(c, kv_heads > 0 && p->heads > 0 && p->heads % kv_heads == 0,
                      "q has %d heads and %s has %d, expected a positive multiple", p->heads, k.name, kv_heads))
        return false;
    p->group = p->heads / kv_heads;
    p->rows = p->cache.pages;
    p->capacity = p->length = p->cache.page_size;
    const rapt_shape descales = {"[B, Hk]", 2, {p->batch, kv_heads}};
    p->q_descale =
        rapt_optional_descale(c, (rapt_named){"q_descale", &softmax->q_descale}, "q", p->q.dtype, descales);
    rapt_expect_scales(c,
                       (rapt_given_scales){{&softmax->k_descale, &softmax->v_descale},
                                           {&softmax->k_scales, &softmax->v_scales}},
                       descales, k.tensor, flags, &p->cache);
    return !c->status;
}

void rapt_lower_table(rapt_checker *c, rapt_attention *p, const rapt_tensor *table, const char *cache_name) {
    if (!rapt_given(table))
        return;
    p->table = rapt_expect_table(c, table, cache_name, &p->cache, &p->rows, &p->capacity);
    p->length = p->capacity;
}

void rapt_require_rows(rapt_checker *c, const rapt_attention *p, const char *name) {
    rapt_require(c, p->rows >= p->batch, "%s has %d rows, expected at least B = %d", name, p->rows, p->batch);
}

rapt_shape rapt_output_shape(const rapt_attention *p, const rapt_tensor *q) {
    return rapt_shape_like(q, q->ndim == 4 ? "[B, Lq, H, Dv]" : "[total_q, H, Dv]", rapt_out_dim(p));
}

rapt_shape rapt_token_shape(const rapt_attention *p) {
    return p->queries.offsets.width ? (rapt_shape){"[total_q]", 1, {p->queries.count}}
                                    : (rapt_shape){"[B, Lq]", 2, {p->batch, p->queries.count}};
}

/* What every entry point ends with. */
static bool lower_results(rapt_checker *c, rapt_attention *p, const rapt_tensor *q, const rapt_tensor *out,
                          const rapt_tensor *lse, const rapt_softmax *softmax) {
    const rapt_shape shape = rapt_output_shape(p, q);
    if (rapt_given(&softmax->qv) && rapt_expect(c, "qv", &softmax->qv, RAPT_TYPE(p->q.dtype),
                                                rapt_shape_like(q, shape.layout, p->cache.dim_v), RAPT_VECTORS))
        p->qv = rapt_vectors_of(&softmax->qv);
    if (c->status)
        return false;
    if (rapt_expect(c, "out", out, rapt_query_types(p), shape, RAPT_VECTORS | RAPT_WRITTEN))
        p->out = rapt_vectors_of(out);
    rapt_require(c, !p->gate.dtype || p->gate.dtype == p->out.dtype,
                 "out_gate is %s, expected the output's type, %s", rapt_dtype_name(p->gate.dtype),
                 rapt_dtype_name(p->out.dtype));
    rapt_lower_softmax(c, p, softmax);
    if (rapt_given(lse))
        p->lse = rapt_expect_lse(c, "softmax_lse", lse, q, RAPT_WRITTEN);
    if (rapt_given(&softmax->prior_out) || rapt_given(&softmax->prior_lse))
        rapt_lower_prior(c, p, softmax, q, out, lse);
    return !c->status;
}

static void lower_append(rapt_checker *c, rapt_attention *p, const rapt_kvcache_args *a) {
    const bool packed = rapt_given(&a->cu_seqlens_k_new);
    const int64_t heads = p->cache.kv_heads, dim = p->cache.dim;
    const rapt_shape shape = packed ? (rapt_shape){"[total_new, Hk, D]", 3, {RAPT_ANY, heads, dim}}
                                    : (rapt_shape){"[B, Lnew, Hk, D]", 4, {p->batch, RAPT_ANY, heads, dim}};
    rapt_require(c, rapt_given(&a->k) && rapt_given(&a->v), "%s is given without %s, expected both",
                 rapt_given(&a->k) ? "k" : "v", rapt_given(&a->k) ? "v" : "k");
    rapt_require(c, rapt_given(&a->cache_seqlens) || a->has_cache_seqlen,
                 "k and v are given without cache_seqlens, which says where to append them");
    const unsigned types = RAPT_TYPE(p->q.dtype) | (rapt_is_quantised(&p->q) ? RAPT_HALF_TYPES : 0);
    if (!rapt_expect_new_rows(c, &a->k, &a->v, types, shape, &p->cache))
        return;
    p->new_k = rapt_vectors_of(&a->k);
    p->new_v = rapt_vectors_of(&a->v);
    p->appended.count = (int32_t)a->k.shape[shape.ndim - 3];
    p->appended.offsets =
        rapt_optional_indices(c, "cu_seqlens_k_new", &a->cu_seqlens_k_new, "[B + 1]", p->batch + 1);
}

void rapt_lower_cache_lengths(rapt_checker *c, rapt_attention *p, const rapt_tensor *lengths,
                              const int64_t *length, const rapt_tensor *table) {
    p->lengths = rapt_optional_indices(c, "cache_seqlens", lengths, "[B]", p->batch);
    if (length) {
        const int appended = p->appended.offsets.width ? 0 : p->appended.count;
        rapt_require(c, !p->lengths.width, "cache_seqlens is given both as a tensor and as a number");
        rapt_require(c, *length < 0 || *length <= rapt_most_tokens(p) - appended,
                     "cache_seqlens is %" PRId64 " and %d keys are appended, expected at most the capacity, %d",
                     *length, appended, rapt_most_tokens(p));
        p->length = *length < 0 ? -1 : (int32_t)*length;
    } else if (!c->status && !p->lengths.width && p->table.width) {
        rapt_require(c, table->shape[1] * p->cache.page_size <= RAPT_MAX_SIZE,
                     "block_table spans more than %d keys, expected cache_seqlens to say how many are used",
                     RAPT_MAX_SIZE);
    }
}

/* The checker points into the arguments, which this may rewrite. */
static bool lower_kvcache(rapt_checker *c, rapt_attention *p, rapt_kvcache_args *a, rapt_softmax *options) {
    rapt_expect_flag(c, a->has_cache_seqlen, "has_cache_seqlen", "cache_seqlen", a->cache_seqlen);
    p->keys_are_values = rapt_given(&a->rope_cache);
    if (p->keys_are_values && !c->status)
        c->status = rapt_split_rows(a, options);
    rapt_lower_key_ratio(c, p, a->key_ratio, rapt_given(&a->cache_seqlens) || a->has_cache_seqlen);
    if (p->key_ratio)
        rapt_refuse_with_key_ratio(c, a, options);
    const bool paged = rapt_given(&a->block_table);
    p->append = rapt_given(&a->k) || rapt_given(&a->v);
    if (!rapt_lower_queries(c, p, &a->q, rapt_given(&a->cu_seqlens_q) ? &a->cu_seqlens_q : NULL,
                            a->max_seqlen_q) ||
        !lower_keys(
            c, p, &a->q, (rapt_named){p->keys_are_values ? "rope_cache" : "k_cache", &a->k_cache},
            (rapt_named){p->keys_are_values ? "k_cache" : "v_cache", &a->v_cache},
            (rapt_shape){paged ? PAGED_LAYOUT : "[rows, capacity, Hk, D]", 4, {RAPT_ANY, RAPT_ANY, RAPT_ANY}},
            options, rapt_write_flags(&a->k, &a->v) | (paged ? RAPT_PAGED : 0)))
        return false;
    rapt_lower_table(c, p, &a->block_table, "k_cache");
    p->row_of = rapt_optional_indices(c, "cache_batch_idx", &a->cache_batch_idx, "[B]", p->batch);
    p->leftpad = rapt_optional_indices(c, "cache_leftpad", &a->cache_leftpad, "[B]", p->batch);
    if (!p->row_of.width)
        rapt_require_rows(c, p, paged ? "block_table" : "k_cache");
    if (p->append)
        lower_append(c, p, a);
    rapt_require(c, p->append || !rapt_given(&a->cu_seqlens_k_new),
                 "cu_seqlens_k_new is given without k and v");

    rapt_lower_layer(c, p, a);
    rapt_lower_cache_lengths(c, p, &a->cache_seqlens, a->has_cache_seqlen ? &a->cache_seqlen : NULL,
                             &a->block_table);
    return lower_results(c, p, &a->q, &a->out, &a->softmax_lse, options);
}

static rapt_status attend_with_window(rapt_checker *c, rapt_problem *problem, rapt_kvcache_args *a,
                                      rapt_softmax *options, const rapt_exec *exec) {
    rapt_checker own = {0};
    rapt_problem window = {.op = RAPT_OP_SOFTMAX};
    rapt_kvcache_args window_args;
    rapt_softmax window_options;
    if (!rapt_part_with_window(c, a, options, &window_args, &window_options) ||
        !lower_kvcache(c, &problem->attention, a, options))
        return c->status;
    if (!lower_kvcache(&own, &window.attention, &window_args, &window_options) || !rapt_expect_apart(&own)) {
        rapt_fail_more(" (in window_cache)");
        return own.status;
    }
    window.device = own.device, problem->window = &window;
    const rapt_status status = rapt_dispatch(c, &rapt_softmax_operator, problem, exec);
    problem->window = NULL;
    return status;
}

rapt_status rapt_kvcache(const rapt_kvcache_args *args, const rapt_softmax *softmax, const rapt_exec *exec) {
    rapt_checker c = {0};
    rapt_problem problem = {.op = RAPT_OP_SOFTMAX};
    rapt_kvcache_args a;
    rapt_softmax options;
    rapt_take_struct(&c, "args", &a, sizeof a, args);
    rapt_take_struct(&c, "softmax", &options, sizeof options, softmax);
    if (rapt_has_window_cache(&a))
        return attend_with_window(&c, &problem, &a, &options, exec);
    return lower_kvcache(&c, &problem.attention, &a, &options)
               ? rapt_dispatch(&c, &rapt_softmax_operator, &problem, exec)
               : c.status;
}

rapt_status rapt_kvcache_basic(const rapt_tensor *q, const rapt_tensor *k_cache, const rapt_tensor *v_cache,
                               const rapt_tensor *out, const rapt_exec *exec) {
    const rapt_tensor absent = {0};
    const rapt_kvcache_args args = {.size = sizeof args,
                                    .q = q ? *q : absent,
                                    .k_cache = k_cache ? *k_cache : absent,
                                    .v_cache = v_cache ? *v_cache : absent,
                                    .out = out ? *out : absent};
    return rapt_kvcache(&args, NULL, exec);
}

rapt_status rapt_varlen(const rapt_varlen_args *args, const rapt_softmax *softmax, const rapt_exec *exec) {
    rapt_checker c = {0};
    rapt_problem problem = {.op = RAPT_OP_SOFTMAX};
    rapt_attention *p = &problem.attention;
    rapt_varlen_args a;
    rapt_softmax options;
    rapt_take_struct(&c, "args", &a, sizeof a, args);
    rapt_take_struct(&c, "softmax", &options, sizeof options, softmax);
    const bool paged = rapt_given(&a.block_table);
    const rapt_shape keys = {
        paged ? PAGED_LAYOUT : "[total_k, Hk, D]", paged ? 4 : 3, {RAPT_ANY, RAPT_ANY, RAPT_ANY}};
    if (!rapt_lower_queries(&c, p, &a.q, &a.cu_seqlens_q, a.max_seqlen_q) ||
        !lower_keys(&c, p, &a.q, (rapt_named){"k", &a.k}, (rapt_named){"v", &a.v}, keys, &options, 0))
        return c.status;
    rapt_lower_table(&c, p, &a.block_table, "k");
    if (paged)
        rapt_require_rows(&c, p, "block_table");
    p->varlen = true;
    p->lengths = rapt_optional_indices(&c, "seqused_k", &a.seqused_k, "[B]", p->batch);
    const rapt_indices offsets =
        rapt_optional_indices(&c, "cu_seqlens_k", &a.cu_seqlens_k, "[B + 1]", p->batch + 1);
    if (!paged || !p->lengths.width) {
        rapt_require(&c, offsets.width,
                     "cu_seqlens_k is absent, expected it unless block_table and seqused_k are given");
        p->key_offsets = offsets;
    }
    return lower_results(&c, p, &a.q, &a.out, &a.softmax_lse, &options)
               ? rapt_dispatch(&c, &rapt_softmax_operator, &problem, exec)
               : c.status;
}

rapt_status rapt_dense(const rapt_dense_args *args, const rapt_softmax *softmax, const rapt_exec *exec) {
    rapt_checker c = {0};
    rapt_problem problem = {.op = RAPT_OP_SOFTMAX};
    rapt_attention *p = &problem.attention;
    rapt_dense_args a;
    rapt_softmax options;
    rapt_take_struct(&c, "args", &a, sizeof a, args);
    rapt_take_struct(&c, "softmax", &options, sizeof options, softmax);
    if (!rapt_lower_queries(&c, p, &a.q, NULL, 0) ||
        !lower_keys(&c, p, &a.q, (rapt_named){"k", &a.k}, (rapt_named){"v", &a.v},
                    (rapt_shape){"[B, Lk, Hk, D]", 4, {p->batch, RAPT_ANY, RAPT_ANY}}, &options, 0))
        return c.status;
    return lower_results(&c, p, &a.q, &a.out, &a.softmax_lse, &options)
               ? rapt_dispatch(&c, &rapt_softmax_operator, &problem, exec)
               : c.status;
}

static rapt_needs needs_of(const rapt_problem *problem) {
    const rapt_attention *p = &problem->attention;
    rapt_needs needs = rapt_sized_needs(p->out.dtype, p->cache.dim, p->cache.dim_v, p->heads, p->cache.kv_heads,
                                        rapt_features_of(p));
    if (problem->window)
        needs.features |= RAPT_FEATURE_WINDOW_CACHE | rapt_features_of(&problem->window->attention);
    needs.page_size = p->table.width ? p->cache.page_size : 0;
    return needs;
}

static void example(const rapt_needs *n, rapt_problem *problem) {
    const rapt_view rows = {.dtype = (int32_t)n->dtype};
    const rapt_view cached = {.dtype = rapt_type_with(n->features, rows.dtype)};
    problem->attention =
        (rapt_attention){.batch = 1,
                         .heads = (int32_t)n->heads,
                         .group = (int32_t)(n->heads / n->kv_heads),
                         .q = n->features & RAPT_FEATURE_FP8_QUERIES ? cached : rows,
                         .qv = n->features & RAPT_FEATURE_QV ? rows : (rapt_view){0},
                         .out = rows,
                         .queries.count = 1,
                         .max_q_len = 1,
                         .scale = 1,
                         .batch_invariant = (n->features & RAPT_FEATURE_BATCH_INVARIANT) != 0,
                         .bias.rows = n->features & RAPT_FEATURE_BIAS ? rows : (rapt_view){0},
                         .chosen = {.count = 1, .block = (n->features & RAPT_FEATURE_KEY_INDICES) != 0},
                         .cache = {rapt_kv_of(cached), rapt_kv_of(cached), 1, (int32_t)n->page_size,
                                   (int32_t)n->kv_heads, (int32_t)n->head_size, (int32_t)n->value_size}};
    rapt_cache *c = &problem->attention.cache;
    if (n->features & RAPT_FEATURE_TOKEN_SCALES)
        c->k.scales.width = c->dim, c->v.scales.width = c->dim_v;
    c->k.scales.rows.dtype = c->v.scales.rows.dtype =
        n->features & RAPT_FEATURE_BYTE_SCALES ? RAPT_FLOAT8_E8M0 : RAPT_FLOAT32;
}

const rapt_operator rapt_softmax_operator = {
    RAPT_MAX_HEAD_SIZE, needs_of, example, rapt_check_sequences, rapt_fetch_sequences, rapt_describe_attention};
