/* rapt_compress_keys, checked and lowered. */
#include "core/dispatch.h"
#include "core/operands.h"
#include "plan/groups.h"

#include <inttypes.h>
#include <stdlib.h>

static bool lower_cache(rapt_checker *c, rapt_compressing *p, const rapt_compress_keys_args *a) {
    const bool paged = rapt_given(&a->block_table);
    const rapt_named cache = {"k_cache", &a->k_cache};
    const rapt_shape shape = {
        paged ? "[pages, page, 1, D]" : "[B, capacity, 1, D]", 4, {RAPT_ANY, RAPT_ANY, 1, RAPT_ANY}};
    const rapt_tensor absent = {0};
    if (!rapt_expect_cache(c, cache, cache, RAPT_CACHE_TYPES, shape, RAPT_WRITTEN | RAPT_WRITTEN_ALIKE,
                           &p->cache))
        return false;
    rapt_expect_scales(c, (rapt_given_scales){{&a->k_descale, &absent}, {&a->k_scales, &absent}},
                       (rapt_shape){"[B, 1]", 2, {p->batch, 1}}, &a->k_cache, RAPT_WRITTEN, &p->cache);
    p->dim = p->cache.dim;
    if (rapt_given(&a->rope_cache) &&
        rapt_expect_rope_cache(c, &a->rope_cache, RAPT_FLOAT_TYPES, &a->k_cache, &p->cache, RAPT_WRITTEN))
        p->rope_cache = rapt_vectors_of(&a->rope_cache), p->dim += (int32_t)a->rope_cache.shape[3];
    int32_t rows = p->cache.pages;
    p->capacity = p->cache.page_size;
    if (paged)
        p->table = rapt_expect_table(c, &a->block_table, "k_cache", &p->cache, &rows, &p->capacity);
    return rapt_require(c, rows >= p->batch, "%s has %d rows, expected at least B = %d",
                        paged ? "block_table" : "k_cache", rows, p->batch);
}

static rapt_view tokens_of(const rapt_tensor *t) {
    return t->ndim == 3 ? rapt_view_of(t, 0, 1, -1) : rapt_view_of(t, -1, 0, -1);
}

static void lower_gates(rapt_checker *c, rapt_compressing *p, const rapt_compress_keys_args *a,
                        const char *layout) {
    const int64_t channels = a->x.shape[a->x.ndim - 1];
    if (rapt_given(&a->gates) && rapt_expect(c, "gates", &a->gates, RAPT_TYPE(p->x.dtype),
                                             rapt_shape_like(&a->x, layout, channels), RAPT_VECTORS))
        p->gates = tokens_of(&a->gates);
    if (rapt_given(&a->bias) &&
        rapt_require(c, p->gates.dtype, "bias is given without gates, which it is added to") &&
        rapt_expect(c, "bias", &a->bias, RAPT_TYPE(p->x.dtype) | RAPT_TYPE(RAPT_FLOAT32),
                    (rapt_shape){"[key_ratio, C]", 2, {p->ratio, channels}}, RAPT_VECTORS))
        p->bias = tokens_of(&a->bias);
}

static void lower_state(rapt_checker *c, rapt_compressing *p, const rapt_compress_keys_args *a) {
    const int given = rapt_given(&a->state) + rapt_given(&a->state_indices) + rapt_given(&a->cache_seqlens);
    const int64_t channels = a->x.shape[a->x.ndim - 1] * (p->gates.dtype ? 2 : 1);
    if (!given ||
        !rapt_require(c, given == 3, "state, state_indices and cache_seqlens must be given together") ||
        !rapt_expect(c, "state", &a->state, RAPT_TYPE(p->x.dtype),
                     (rapt_shape){p->gates.dtype ? "[slots, n, 2 C]" : "[slots, n, C]",
                                  3,
                                  {RAPT_ANY, RAPT_ANY, channels}},
                     RAPT_VECTORS | RAPT_WRITTEN) ||
        !rapt_require(c, a->state.shape[1] >= p->span,
                      "state holds %" PRId64 " tokens in a slot, expected at least the %d of a key",
                      a->state.shape[1], p->span))
        return;
    p->state = tokens_of(&a->state), p->slots = (int32_t)a->state.shape[0],
    p->ring = (int32_t)a->state.shape[1];
    p->state_indices = rapt_optional_indices(c, "state_indices", &a->state_indices, "[B]", p->batch);
    p->lengths = rapt_optional_indices(c, "cache_seqlens", &a->cache_seqlens, "[B]", p->batch);
}

static void lower_rotary(rapt_checker *c, rapt_compressing *p, const rapt_compress_keys_args *a) {
    if (!rapt_given(&a->rotary_cos) && !rapt_given(&a->rotary_sin)) {
        rapt_require(c, !a->rotary_offset && !rapt_given(&a->rotary_positions),
                     "%s is given without rotary_cos and rotary_sin",
                     a->rotary_offset ? "rotary_offset" : "rotary_positions");
        return;
    }
    p->rotary = rapt_expect_rotary(c, &a->rotary_cos, &a->rotary_sin, RAPT_TYPE(p->x.dtype), p->dim,
                                   a->rotary_interleaved);
    if (!rapt_require(c, a->rotary_offset >= 0 && a->rotary_offset <= p->dim - 2 * p->rotary.pairs,
                      "rotary_offset is %" PRId64 ", expected 0 to D - R = %d", a->rotary_offset,
                      p->dim - 2 * p->rotary.pairs))
        return;
    p->rotary_offset = (int32_t)a->rotary_offset;
    rapt_shape shape = rapt_shape_like(&a->x, a->x.ndim == 2 ? "[total]" : "[B, T]", 0);
    shape.ndim--;
    if (rapt_given(&a->rotary_positions) &&
        rapt_expect(c, "rotary_positions", &a->rotary_positions, RAPT_INDEX_TYPES, shape, 0))
        p->rotary.rows = rapt_token_indices_of(&a->rotary_positions);
}

rapt_status rapt_compress_keys(const rapt_compress_keys_args *args, const rapt_exec *exec) {
    rapt_checker c = {0};
    rapt_problem problem = {.op = RAPT_OP_COMPRESS_KEYS};
    rapt_compressing *p = &problem.compressing;
    rapt_compress_keys_args a;
    rapt_take_struct(&c, "args", &a, sizeof a, args);
    const bool packed = rapt_given(&a.cu_seqlens);
    const rapt_shape shape = {
        packed ? "[total, C]" : "[B, T, C]", packed ? 2 : 3, {RAPT_ANY, RAPT_ANY, RAPT_ANY}};
    if (!rapt_expect(&c, "x", &a.x, RAPT_FLOAT_TYPES, shape, RAPT_VECTORS) ||
        !rapt_expect_row_count(&c, "x", &a.x) ||
        !rapt_require(&c, a.key_ratio >= 1 && a.key_ratio <= RAPT_MAX_SIZE / 2,
                      "key_ratio is %" PRId64 ", expected 1 to %d", a.key_ratio, RAPT_MAX_SIZE / 2))
        return c.status;
    p->batch = packed ? rapt_expect_offsets(&c, "cu_seqlens", &a.cu_seqlens) : (int32_t)a.x.shape[0];
    const int64_t channels = a.x.shape[shape.ndim - 1];
    if (!lower_cache(&c, p, &a) ||
        !rapt_require(&c, channels == p->dim || channels == 2 * p->dim,
                      "x has %" PRId64 " channels, expected those of a key, %d, or twice as many", channels,
                      p->dim))
        return c.status;
    p->x = tokens_of(&a.x);
    p->tokens = (rapt_tokens){rapt_indices_of(&a.cu_seqlens), (int32_t)a.x.shape[shape.ndim - 2]};
    p->ratio = (int32_t)a.key_ratio, p->span = channels == p->dim ? p->ratio : 2 * p->ratio;
    lower_gates(&c, p, &a, shape.layout);
    lower_state(&c, p, &a);
    p->token_bytes = (int32_t)channels * rapt_dtype_bytes(p->x.dtype);
    p->by_ratio = rapt_divisor_of(p->ratio), p->by_ring = rapt_divisor_of(rapt_max(p->ring, 1));
    p->by_page_size = rapt_divisor_of(rapt_max(p->cache.page_size, 1));
    p->norm = rapt_optional_norm(&c, (rapt_named){"k_norm", &a.k_norm}, p->x.dtype, p->dim, a.norm_eps);
    lower_rotary(&c, p, &a);
    return rapt_dispatch(&c, &rapt_compress_keys_operator, &problem, exec);
}

static rapt_needs needs_of(const rapt_problem *problem) {
    const rapt_compressing *p = &problem->compressing;
    return rapt_sized_needs(p->x.dtype, p->dim, p->dim, 1, 1, RAPT_FEATURE_COMPRESS_KEYS);
}

static bool keys_have_places(const rapt_compressing *p, const rapt_groups *g, rapt_fault *fault) {
    for (int key = g->keys.begin; key < g->keys.end; key++)
        if (!rapt_within(fault, RAPT_FAULT_PAGE, rapt_page_of_key(p, g, key), 0, p->cache.pages - 1) ||
            (p->rotary.pairs && !rapt_position_exists(p, rapt_position_of_key(p, g, key), fault)))
            return false;
    return true;
}

static int by_slot(const void *first, const void *second) {
    const rapt_groups *a = first, *b = second;
    return a->slot != b->slot ? a->slot - b->slot : a->index - b->index;
}

/* `writers` has room for the batch. */
static rapt_status check_sequences(const rapt_compressing *p, rapt_groups *writers) {
    size_t count = 0;
    for (int b = 0; b < p->batch; b++) {
        rapt_fault fault;
        if (!rapt_resolve_groups(p, b, &writers[count], &fault) ||
            !keys_have_places(p, &writers[count], &fault))
            return rapt_fail_fault(&fault);
        count += p->ring && writers[count].length;
    }
    qsort(writers, count, sizeof *writers, by_slot);
    for (size_t i = 1; i < count; i++) {
        const rapt_fault shared =
            rapt_shared_group_slot(writers[i].slot, writers[i - 1].index, writers[i].index);
        if (writers[i].slot == writers[i - 1].slot)
            return rapt_fail_fault(&shared);
    }
    return RAPT_OK;
}

static rapt_status check_values(const rapt_problem *problem) {
    const rapt_compressing *p = &problem->compressing;
    rapt_groups *writers = malloc(((size_t)p->batch + 1) * sizeof *writers);
    const rapt_status status =
        writers ? check_sequences(p, writers)
                : rapt_fail(RAPT_ERROR_RUNTIME, "could not allocate memory to check %d sequences", p->batch);
    free(writers);
    return status;
}

const rapt_operator rapt_compress_keys_operator = {RAPT_MAX_HEAD_SIZE, needs_of, NULL, check_values};
