#include "core/operands.h"

#include <inttypes.h>

rapt_shape rapt_shape_like(const rapt_tensor *t, const char *layout, int64_t last) {
    rapt_shape shape = {.layout = layout, .ndim = (int)t->ndim};
    for (int i = 0; i < shape.ndim; i++)
        shape.sizes[i] = i + 1 < shape.ndim ? t->shape[i] : last;
    return shape;
}

static bool is_first_columns(const rapt_tensor *part, const rapt_tensor *whole) {
    const int64_t last = whole->ndim - 1;
    bool same =
        part->data == whole->data && part->ndim == whole->ndim && part->shape[last] < whole->shape[last];
    for (int i = 0; same && i < last; i++)
        same = whole->shape[i] < 2 || part->strides[i] == whole->strides[i];
    return same;
}

bool rapt_expect_cache(rapt_checker *c, rapt_named k, rapt_named v, unsigned types, rapt_shape shape,
                       unsigned flags, rapt_cache *cache) {
    if (!rapt_expect(c, k.name, k.tensor, types, shape, RAPT_VECTORS | flags))
        return false;
    const int operands = c->count;
    if (!rapt_expect(c, v.name, v.tensor, RAPT_TYPE(k.tensor->dtype),
                     rapt_shape_like(k.tensor, shape.layout, RAPT_ANY), RAPT_VECTORS | flags) ||
        !rapt_expect_head_size(c, k.name, k.tensor, RAPT_MAX_HEAD_SIZE) ||
        !rapt_expect_head_size(c, v.name, v.tensor, RAPT_MAX_HEAD_SIZE))
        return false;
    const bool latent = c->count > operands && is_first_columns(v.tensor, k.tensor);
    c->count -= latent; /* K stands for both in the test of overlap */
    const int64_t *sizes = k.tensor->shape + shape.ndim - 3;
    *cache = (rapt_cache){.k = rapt_vectors_of(k.tensor),
                          .v = rapt_vectors_of(v.tensor),
                          .pages = shape.ndim == 4 ? (int32_t)k.tensor->shape[0] : 1,
                          .page_size = (int32_t)sizes[0],
                          .kv_heads = (int32_t)sizes[1],
                          .dim = (int32_t)sizes[2],
                          .dim_v = (int32_t)v.tensor->shape[shape.ndim - 1],
                          .latent = latent};
    return true;
}

bool rapt_expect_new_rows(rapt_checker *c, const rapt_tensor *k, const rapt_tensor *v, unsigned types,
                          rapt_shape shape, const rapt_cache *cache) {
    return rapt_expect(c, "k", k, types, shape, RAPT_VECTORS) &&
           rapt_expect(c, "v", v, RAPT_TYPE(k->dtype), rapt_shape_like(k, shape.layout, cache->dim_v),
                       RAPT_VECTORS) &&
           rapt_expect_row_count(c, "k", k) &&
           rapt_require(
               c, !cache->latent || !rapt_vectors_of(k).data || is_first_columns(v, k),
               "v_cache is the first columns of k_cache, expected v to be a view of the first columns of k");
}

rapt_view rapt_optional_descale(rapt_checker *c, const char *name, const rapt_tensor *t, const char *layout,
                                int64_t rows, const rapt_cache *cache) {
    if (!rapt_given(t) || !rapt_require(c, cache->k.dtype == RAPT_FLOAT8_E4M3,
                                        "%s is given and the cache is %s, expected float8_e4m3fn", name,
                                        rapt_dtype_name(cache->k.dtype)))
        return (rapt_view){0};
    const int ndim = t->ndim == 0 || t->ndim == 1 ? (int)t->ndim : 2;
    rapt_shape shape = {layout, ndim, {ndim == 2 ? rows : cache->kv_heads, cache->kv_heads}};
    for (int i = 0; i < ndim; i++)
        shape.sizes[i] = t->shape[i] == 1 ? 1 : shape.sizes[i];
    if (!rapt_expect(c, name, t, RAPT_TYPE(RAPT_FLOAT32), shape, 0))
        return (rapt_view){0};
    return rapt_view_of(t, ndim - 2, -1, ndim - 1);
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
