/* Operands that several operators take. */
#ifndef RAPT_CORE_OPERANDS_H
#define RAPT_CORE_OPERANDS_H

#include "core/checker.h"

/* A tensor with the caller's name for it. */
typedef struct rapt_named {
    const char *name;
    const rapt_tensor *tensor;
} rapt_named;

/* Checks k against `shape` and v against k, and describes them as a cache. Three dimensions are one page. */
bool rapt_expect_cache(rapt_checker *c, rapt_named k, rapt_named v, unsigned types, rapt_shape shape,
                       unsigned flags, rapt_cache *cache);

/* Checks the k, of `shape`, and the v that are to be written to a cache. */
bool rapt_expect_new_rows(rapt_checker *c, const rapt_tensor *k, const rapt_tensor *v, unsigned types,
                          rapt_shape shape, const rapt_cache *cache);

/* How a call writes its cache, if k or v is given. */
unsigned rapt_write_flags(const rapt_tensor *k, const rapt_tensor *v);

/* The scales of `owner`, which must be quantised. They broadcast to `shape`, which is [rows, Hk]. */
rapt_view rapt_optional_descale(rapt_checker *c, rapt_named descale, const char *owner, int dtype,
                                rapt_shape shape);

/* What a quantised cache is multiplied by, for K and then for V. */
typedef struct rapt_given_scales {
    const rapt_tensor *descales[2], *scales[2];
} rapt_given_scales;

/* `k` is the checked tensor of the cache's K. */
void rapt_expect_scales(rapt_checker *c, rapt_given_scales given, rapt_shape descale_shape,
                        const rapt_tensor *k, unsigned flags, rapt_cache *cache);

/* The further channels of a checked cache's rows, whose K is `k`. */
bool rapt_expect_rope_cache(rapt_checker *c, const rapt_tensor *t, unsigned types, const rapt_tensor *k,
                            const rapt_cache *cache, unsigned flags);

/* If it is good, also gives its rows and the keys that each can hold. */
rapt_indices rapt_expect_table(rapt_checker *c, const rapt_tensor *table, const char *cache_name,
                               const rapt_cache *cache, int32_t *rows, int32_t *capacity);

/* These two are in float32, or in the rows' types, and for rows of `dim` channels. */
rapt_rotary rapt_expect_rotary(rapt_checker *c, const rapt_tensor *cos, const rapt_tensor *sin, unsigned types,
                               int dim, int64_t interleaved);
rapt_norm rapt_optional_norm(rapt_checker *c, rapt_named weights, int dtype, int dim, double eps);

/* The shape of a checked tensor, with another last size. */
rapt_shape rapt_shape_like(const rapt_tensor *t, const char *layout, int64_t last);

/* Checks the LSE that belongs to the checked rows [B, Lq, H, D] or [total_q, H, D], and gives its view. */
rapt_view rapt_expect_lse(rapt_checker *c, const char *name, const rapt_tensor *lse, const rapt_tensor *rows,
                          unsigned flags);

/* An optional index tensor [size]. */
rapt_indices rapt_optional_indices(rapt_checker *c, const char *name, const rapt_tensor *t, const char *layout,
                                   int64_t size);

/* Checks offsets [B + 1] and returns B. */
int32_t rapt_expect_offsets(rapt_checker *c, const char *name, const rapt_tensor *t);

/* The product of all sizes but the last is within RAPT_MAX_SIZE. */
bool rapt_expect_row_count(rapt_checker *c, const char *name, const rapt_tensor *t);

#endif
