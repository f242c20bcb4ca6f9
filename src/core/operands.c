#include "core/operands.h"

#include "plan/features.h"
#include "plan/hadamard.h"

#include <float.h>
#include <inttypes.h>
#include <string.h>

rapt_shape rapt_shape_like(const rapt_tensor *t, const char *layout, int64_t last) {
    rapt_shape shape = {.layout = layout, .ndim = (int)t->ndim};
    for (int i = 0; i < shape.ndim; i++)
        shape.sizes[i] = i + 1 < shape.ndim ? t->shape[i] : last;
    return shape;
}

static bool is_first_columns(const rapt_tensor *part, const rapt_tensor *whole) {
    const int64_t last = whole->ndim - 1;
    bool same = part->data == whole->data && part->dtype == whole->dtype && part->ndim == whole->ndim &&
                part->shape[last] <= whole->shape[last];
    for (int i = 0; same && i < last; i++)
        same = whole->shape[i] < 2 || part->strides[i] == whole->strides[i];
    return same;
}

static bool is_whole_pages_apart(const rapt_tensor *v, const rapt_tensor *k) {
    const int64_t page_bytes = rapt_vectors_of(k).outer,
                  distance = (int64_t)((uintptr_t)v->data - (uintptr_t)k->data);
    return page_bytes > 0 && distance && distance % page_bytes == 0 && v->dtype == k->dtype &&
           !memcmp(v->shape, k->shape, sizeof k->shape) && !memcmp(v->strides, k->strides, sizeof k->strides);
}

unsigned rapt_write_flags(const rapt_tensor *k, const rapt_tensor *v) {
    return rapt_given(k) || rapt_given(v) ? RAPT_WRITTEN | (k->data == v->data ? RAPT_WRITTEN_ALIKE : 0) : 0;
}

static int64_t channels_of(const rapt_tensor *t) {
    return t->shape[t->ndim - 1] * rapt_channels_in(t->dtype);
}

/* Engines allocate FP8 pools as bytes. */
static void explain_bytes(const rapt_checker *c, const char *name, int64_t dtype) {
    if (c->status && dtype == RAPT_UINT8)
        rapt_fail_more(". %s is uint8, which stands for int4, with two channels in a byte; if it holds FP8, "
                       "view it as float8_e4m3fn",
                       name);
}

/* `shape` counts channels. */
static bool expect_rows(rapt_checker *c, rapt_named x, unsigned types, rapt_shape shape, unsigned flags) {
    const int packed = rapt_channels_in(x.tensor->dtype);
    int64_t *last = &shape.sizes[shape.ndim - 1];
    if (c->status ||
        !rapt_require(c, *last == RAPT_ANY || *last % packed == 0,
                      "%s has 4 bits and the head size is %" PRId64 ", expected an even one", x.name, *last))
        return false;
    *last /= *last == RAPT_ANY ? 1 : packed;
    if (rapt_expect(c, x.name, x.tensor, types, shape, RAPT_VECTORS | flags))
        rapt_require(c, channels_of(x.tensor) >= 1 && channels_of(x.tensor) <= RAPT_MAX_HEAD_SIZE,
                     "%s has head size %" PRId64 ", expected 1 to %d", x.name, channels_of(x.tensor),
                     RAPT_MAX_HEAD_SIZE);
    explain_bytes(c, x.name, x.tensor->dtype);
    return !c->status;
}

static void complete_format(rapt_checker *c, const char *name, const rapt_cache *cache, rapt_kv *kv) {
    if (!rapt_format_has(kv->rows.dtype, RAPT_ROTATED))
        return;
    kv->format.rotation = (int16_t)rapt_rotation_of(cache->dim, cache->dim_v);
    if (!c->status &&
        !rapt_require(c, kv->format.rotation >= RAPT_LEAST_ROTATION,
                      "%s holds integers and the head sizes are %d and %d, expected multiples of %d", name,
                      cache->dim, cache->dim_v, RAPT_LEAST_ROTATION))
        explain_bytes(c, name, kv->rows.dtype);
}

bool rapt_expect_cache(rapt_checker *c, rapt_named k, rapt_named v, unsigned types, rapt_shape shape,
                       unsigned flags, rapt_cache *cache) {
    if (!expect_rows(c, k, types, shape, flags))
        return false;
    const int operands = c->count;
    if (RAPT_TYPE(k.tensor->dtype) & RAPT_FLOAT_TYPES)
        types &= RAPT_TYPE(k.tensor->dtype) | RAPT_QUANTISED_TYPES;
    if (!expect_rows(c, v, types, rapt_shape_like(k.tensor, shape.layout, RAPT_ANY), flags))
        return false;
    const bool may_be_whole = !(flags & RAPT_WRITTEN) || flags & RAPT_WRITTEN_ALIKE;
    const bool latent = c->count > operands && is_first_columns(v.tensor, k.tensor) &&
                        (may_be_whole || v.tensor->shape[shape.ndim - 1] < k.tensor->shape[shape.ndim - 1]);
    if (flags & RAPT_PAGED && c->count > operands && is_whole_pages_apart(v.tensor, k.tensor))
        c->operands[operands].partner = k.tensor;
    c->count -= latent; /* K stands for both in the test of overlap */
    const int64_t *sizes = k.tensor->shape + shape.ndim - 3;
    *cache = (rapt_cache){.k = rapt_kv_of(rapt_vectors_of(k.tensor)),
                          .v = rapt_kv_of(rapt_vectors_of(v.tensor)),
                          .pages = shape.ndim == 4 ? (int32_t)k.tensor->shape[0] : 1,
                          .page_size = (int32_t)sizes[0],
                          .kv_heads = (int32_t)sizes[1],
                          .dim = (int32_t)channels_of(k.tensor),
                          .dim_v = (int32_t)channels_of(v.tensor),
                          .latent = latent};
    complete_format(c, k.name, cache, &cache->k);
    complete_format(c, v.name, cache, &cache->v);
    return !c->status;
}

bool rapt_expect_new_rows(rapt_checker *c, const rapt_tensor *k, const rapt_tensor *v, unsigned types,
                          rapt_shape shape, const rapt_cache *cache) {
    if (c->status)
        return false;
    rapt_expect(c, "k", k, types, shape, RAPT_VECTORS);
    explain_bytes(c, "k_cache", cache->k.rows.dtype);
    if (c->status)
        return false;
    rapt_expect(c, "v", v, RAPT_TYPE(k->dtype), rapt_shape_like(k, shape.layout, cache->dim_v), RAPT_VECTORS);
    explain_bytes(c, "v_cache", cache->v.rows.dtype);
    const int width = cache->k.scales.width;
    return rapt_require(
               c,
               !cache->latent || !width || !(rapt_cache_features(cache) & RAPT_SMALL_CACHES) ||
                   cache->dim_v % width == 0,
               "v_cache is the first %d channels of k_cache, expected whole groups of k_scales, which have %d",
               cache->dim_v, width) &&
           rapt_expect_row_count(c, "k", k) &&
           rapt_require(
               c, !cache->latent || !rapt_vectors_of(k).data || is_first_columns(v, k),
               "v_cache is the first columns of k_cache, expected v to be a view of the first columns of k");
}

/* Whether x is given, for an owner that may have it: one whose format has that rule, or for 0 any format. */
static bool is_for_codes(rapt_checker *c, rapt_named x, const char *owner, int dtype, int rule) {
    if (!rapt_given(x.tensor) || c->status)
        return false;
    unsigned types = 0;
    for (int type = 0; type < RAPT_DTYPES; type++)
        types |= !rule || rapt_format_has(type, rule) ? RAPT_TYPE(type) & RAPT_QUANTISED_TYPES : 0;
    if (!rapt_require(c, RAPT_TYPE(dtype) & types, "%s is given and %s is %s, expected ", x.name, owner,
                      rapt_dtype_name(dtype)))
        rapt_fail_types(types), explain_bytes(c, owner, dtype);
    return !c->status;
}

rapt_view rapt_optional_descale(rapt_checker *c, rapt_named descale, const char *owner, int dtype,
                                rapt_shape shape) {
    const rapt_tensor *t = descale.tensor;
    if (!is_for_codes(c, descale, owner, dtype, RAPT_MAY_DESCALE))
        return (rapt_view){0};
    const int ndim = shape.ndim = t->ndim == 0 || t->ndim == 1 ? (int)t->ndim : 2;
    for (int i = 0; i < ndim; i++)
        shape.sizes[i] = t->shape[i] == 1 ? 1 : shape.sizes[i + 2 - ndim];
    if (!rapt_expect(c, descale.name, t, RAPT_TYPE(RAPT_FLOAT32), shape, 0))
        return (rapt_view){0};
    return rapt_view_of(t, ndim - 2, -1, ndim - 1);
}

static rapt_scales optional_scales(rapt_checker *c, rapt_named scales, int dtype, int dim, const rapt_tensor *k,
                                   unsigned flags) {
    const rapt_tensor *t = scales.tensor;
    if (!is_for_codes(c, scales, "the cache", dtype, 0) ||
        !rapt_expect(c, scales.name, t, rapt_scale_types(dtype),
                     rapt_shape_like(k, "the cache's shape with a last axis of groups", RAPT_ANY), flags))
        return (rapt_scales){0};
    const int64_t groups = t->shape[t->ndim - 1];
    if (!rapt_require(c, groups && dim % groups == 0,
                      "%s has %" PRId64 " groups of channels, expected a divisor of the head size, %d",
                      scales.name, groups, dim))
        return (rapt_scales){0};
    const int width = dim / (int)groups;
    const rapt_view rows = rapt_vectors_of(t);
    return (rapt_scales){rows,
                         rows.data && groups > 1 ? t->strides[t->ndim - 1] * rapt_dtype_bytes(t->dtype) : 0,
                         width, rapt_divisor_of(width)};
}

static bool are_first_scales(const rapt_scales *part, const rapt_scales *whole, int dim) {
    const rapt_view *a = &part->rows, *b = &whole->rows;
    return a->data == b->data && a->outer == b->outer && a->token == b->token && a->head == b->head &&
           a->dtype == b->dtype && rapt_min(part->width, dim) == rapt_min(whole->width, dim) &&
           (part->width >= dim || part->step == whole->step);
}

void rapt_expect_scales(rapt_checker *c, rapt_given_scales given, rapt_shape descale_shape,
                        const rapt_tensor *k, unsigned flags, rapt_cache *cache) {
    static const char *const names[2][2] = {{"k_descale", "k_scales"}, {"v_descale", "v_scales"}};
    for (int is_v = 0; is_v < 2; is_v++) {
        rapt_kv *kv = is_v ? &cache->v : &cache->k;
        const rapt_named descale = {names[is_v][0], given.descales[is_v]},
                         scales = {names[is_v][1], given.scales[is_v]};
        const bool needs_scales = rapt_format_has(kv->rows.dtype, RAPT_NEEDS_SCALES);
        if (!c->status &&
            !rapt_require(
                c, !needs_scales || rapt_given(scales.tensor) || (is_v && (cache->latent || !kv->rows.data)),
                "%s is absent, expected it for a cache of %s", scales.name, rapt_dtype_name(kv->rows.dtype)))
            explain_bytes(c, is_v ? "v_cache" : "k_cache", kv->rows.dtype);
        rapt_require(c, needs_scales || !rapt_given(descale.tensor) || !rapt_given(scales.tensor),
                     "%s is given with %s, expected one of the two", scales.name, descale.name);
        kv->descale = rapt_optional_descale(c, descale, "the cache", kv->rows.dtype, descale_shape);
        const int operands = c->count;
        kv->scales = optional_scales(c, scales, kv->rows.dtype, is_v ? cache->dim_v : cache->dim, k, flags);
        c->count = is_v && cache->latent ? operands : c->count; /* K's stand for both in the test of overlap */
    }
    if (!cache->latent || c->status)
        return;
    /* Values that are a key's first columns have its scales, unless they are given others to be read with. */
    const bool has_own = rapt_given(given.scales[1])
                             ? !are_first_scales(&cache->v.scales, &cache->k.scales, cache->dim_v)
                             : rapt_given(given.descales[1]) && cache->k.scales.width &&
                                   !rapt_format_has(cache->v.rows.dtype, RAPT_NEEDS_SCALES);
    if (!has_own)
        cache->v.scales = cache->k.scales;
    rapt_require(c, !has_own || !(flags & RAPT_WRITTEN), "v_cache is the first columns of k_cache, expected %s",
                 rapt_given(given.scales[1]) ? "v_scales to be absent or the first groups of k_scales"
                                             : "no v_descale with k_scales");
}

bool rapt_expect_rope_cache(rapt_checker *c, const rapt_tensor *t, unsigned types, const rapt_tensor *k,
                            const rapt_cache *cache, unsigned flags) {
    return !c->status &&
           rapt_expect(c, "rope_cache", t, types,
                       rapt_shape_like(k, "k_cache's shape with R channels", RAPT_ANY), RAPT_VECTORS | flags) &&
           rapt_expect_head_size(c, "rope_cache", t, RAPT_MAX_HEAD_SIZE - cache->dim) &&
           rapt_require(c, !cache->k.format.rotation && !cache->k.descale.dtype && !cache->v.descale.dtype,
                        "rope_cache is given with %s, expected floating rows with or without k_scales",
                        cache->k.format.rotation ? "a cache of integers" : "a descale");
}

rapt_indices rapt_expect_table(rapt_checker *c, const rapt_tensor *table, const char *cache_name,
                               const rapt_cache *cache, int32_t *rows, int32_t *capacity) {
    if (!rapt_expect(c, "block_table", table, RAPT_INDEX_TYPES,
                     (rapt_shape){"[B, columns]", 2, {RAPT_ANY, RAPT_ANY}}, 0) ||
        !rapt_require(c, cache->page_size > 0, "%s has page size 0, expected 1 or more", cache_name))
        return (rapt_indices){0};
    const int64_t keys = table->shape[1] * cache->page_size;
    *rows = (int32_t)table->shape[0], *capacity = (int32_t)(keys < RAPT_MAX_SIZE ? keys : RAPT_MAX_SIZE);
    return rapt_indices_of(table);
}

rapt_rotary rapt_expect_rotary(rapt_checker *c, const rapt_tensor *cos, const rapt_tensor *sin, unsigned types,
                               int dim, int64_t interleaved) {
    const char *layout = "[positions, R/2]";
    rapt_require(c, rapt_given(cos) && rapt_given(sin), "rotary_cos and rotary_sin must be given together");
    if (!rapt_expect(c, "rotary_cos", cos, types | RAPT_TYPE(RAPT_FLOAT32),
                     (rapt_shape){layout, 2, {RAPT_ANY, RAPT_ANY}}, RAPT_VECTORS) ||
        !rapt_expect(c, "rotary_sin", sin, RAPT_TYPE(cos->dtype), rapt_shape_like(cos, layout, cos->shape[1]),
                     RAPT_VECTORS) ||
        !rapt_require(c, 2 * cos->shape[1] <= dim,
                      "rotary_cos has %" PRId64 " columns, expected at most D / 2 = %d", cos->shape[1],
                      dim / 2))
        return (rapt_rotary){0};
    return (rapt_rotary){.cos = rapt_view_of(cos, -1, 0, -1),
                         .sin = rapt_view_of(sin, -1, 0, -1),
                         .positions = (int32_t)cos->shape[0],
                         .pairs = (int32_t)cos->shape[1],
                         .interleaved = interleaved != 0};
}

rapt_norm rapt_optional_norm(rapt_checker *c, rapt_named weights, int dtype, int dim, double eps) {
    const rapt_tensor *t = weights.tensor;
    if (!rapt_require(c, eps >= 0 && eps <= FLT_MAX, "norm_eps is %g, expected a finite float32 of 0 or more",
                      eps) ||
        !rapt_given(t) ||
        !rapt_require(c, dtype != RAPT_QUANTISED_QUERIES,
                      "%s is given with queries in %s, expected 16 or 32 bits", weights.name,
                      rapt_dtype_name(dtype)) ||
        !rapt_expect(c, weights.name, t, RAPT_TYPE(dtype) | RAPT_TYPE(RAPT_FLOAT32),
                     (rapt_shape){"[D]", 1, {dim}}, RAPT_VECTORS))
        return (rapt_norm){0};
    return (rapt_norm){t->data, (int32_t)t->dtype, eps != 0 ? (float)eps : 1e-6f, 1 / (float)dim};
}

rapt_view rapt_expect_lse(rapt_checker *c, const char *name, const rapt_tensor *lse, const rapt_tensor *rows,
                          unsigned flags) {
    const int64_t *sizes = rows->shape;
    const bool batched = rows->ndim == 4;
    const rapt_shape shape = batched ? (rapt_shape){"[B, H, Lq]", 3, {sizes[0], sizes[2], sizes[1]}}
                                     : (rapt_shape){"[H, total_q]", 2, {sizes[1], sizes[0]}};
    if (!rapt_expect(c, name, lse, RAPT_TYPE(RAPT_FLOAT32), shape, flags))
        return (rapt_view){0};
    return batched ? rapt_view_of(lse, 0, 2, 1) : rapt_view_of(lse, -1, 1, 0);
}

rapt_indices rapt_optional_indices(rapt_checker *c, const char *name, const rapt_tensor *t, const char *layout,
                                   int64_t size) {
    if (!rapt_given(t) || !rapt_expect(c, name, t, RAPT_INDEX_TYPES, (rapt_shape){layout, 1, {size}}, 0))
        return (rapt_indices){0};
    return rapt_indices_of(t);
}

int32_t rapt_expect_offsets(rapt_checker *c, const char *name, const rapt_tensor *t) {
    if (!rapt_expect(c, name, t, RAPT_INDEX_TYPES, (rapt_shape){"[B + 1]", 1, {RAPT_ANY}}, 0) ||
        !rapt_require(c, t->shape[0] > 0, "%s has shape [0], expected [B + 1]", name))
        return 0;
    return (int32_t)t->shape[0] - 1;
}

bool rapt_expect_row_count(rapt_checker *c, const char *name, const rapt_tensor *t) {
    if (c->status)
        return false;
    double rows = 1;
    for (int i = 0; i + 1 < t->ndim; i++)
        rows *= (double)t->shape[i];
    return rapt_require(c, rows <= RAPT_MAX_SIZE, "%s has %.0f rows (tokens times heads), expected at most %d",
                        name, rows, RAPT_MAX_SIZE);
}
