#ifndef RAPT_CPU_ROWS_H
#define RAPT_CPU_ROWS_H

#include "cpu/item.h"

/* The steps on one row that prefill and decode share. */

/* The norm and the rotary embedding of plan/append.h, on a widened row, if there are any. */
void rapt_cpu_norm_row(const rapt_simd *simd, const rapt_norm *norm, float *x, int dim);
void rapt_cpu_rope_row(const rapt_simd *simd, const rapt_rotary *r, int position, float *x);

/* The query, normed and rotated, and its qv if there is one; if asked, scaled and rotated for the cache as it
 * is stored.
 */
void rapt_cpu_load_query(const rapt_attention *p, const rapt_simd *simd, const rapt_sequence *s, int kv_head,
                         int row, float *to, float *to_qv, bool scales);

/* Multiplies a widened row of the cache by its own scales, unless `row` is null. */
void rapt_cpu_scale_row(const rapt_simd *simd, float *x, int dim, const rapt_scales *scales, char *row);

/* Applies ALiBi and the mask to the scores at some indices, which are `stride` floats apart. `keys`
 * has what rapt_cpu_key() gives for each. */
void rapt_cpu_mask(const rapt_attention *p, const rapt_sequence *s, int kv_head, int row, rapt_range indices,
                   const int *keys, float *scores, int stride);

/* The same for the bias. */
void rapt_cpu_add_bias(const rapt_attention *p, const char *bias_row, int count, const int *keys, float *scores,
                       int stride);

/* Whether the bias hides some neighbouring keys from all of a KV head's `rows`. It may miss that it does. */
bool rapt_cpu_bias_hides(const rapt_attention *p, const rapt_sequence *s, int kv_head, rapt_range rows,
                         rapt_range keys);

static inline const char *rapt_cpu_bias_row(const rapt_attention *p, const rapt_sequence *s, int kv_head,
                                            int row) {
    return rapt_bias_row(p, s, row / p->group, kv_head * p->group + row % p->group);
}

static inline bool rapt_cpu_has_bias_vectors(const rapt_attention *p) {
    return rapt_has_bias(p) && !p->chosen.block && p->bias.step == rapt_dtype_bytes(p->bias.rows.dtype);
}

/* Writes a finished row to the output, or to the item's partial result. It may change `o`. */
void rapt_cpu_emit(const rapt_attention *p, const rapt_simd *simd, const rapt_cpu_item *item, int kv_head,
                   int row, float *o, float row_max, float row_sum);

#endif
