/* How a new token's row is stored: normed, rotated, quantised, or else bit for bit. */
#ifndef RAPT_PLAN_APPEND_H
#define RAPT_PLAN_APPEND_H

#include "plan/quantise.h"

/* These three are spelled out on a GPU, where every path must give the same bits. */
#ifdef __CUDA_ARCH__
RAPT_SHARED float rapt_rotate(float x, float partner, float cos, float sin) {
    return fmaf(x, cos, __fmul_rn(partner, sin));
}
RAPT_SHARED float rapt_norm_factor(const rapt_norm *norm, float squares) {
    return rsqrtf(fmaf(squares, norm->inverse_dim, norm->eps));
}
RAPT_SHARED float rapt_normed(float x, float factor, float weight) {
    return __fmul_rn(__fmul_rn(x, factor), weight);
}
#else
RAPT_SHARED float rapt_rotate(float x, float partner, float cos, float sin) {
    return x * cos + partner * sin;
}
RAPT_SHARED float rapt_norm_factor(const rapt_norm *norm, float squares) {
    return 1 / sqrtf(squares * norm->inverse_dim + norm->eps);
}
RAPT_SHARED float rapt_normed(float x, float factor, float weight) {
    return x * factor * weight;
}
#endif

/* Whether attention sees other queries than those that it is given. */
RAPT_SHARED bool rapt_changes_queries(const rapt_attention *p) {
    return p->rotary.pairs || p->q_norm.weights;
}

/* One head of a token, on its way. */
typedef struct rapt_row_move {
    char *to;
    const char *from;
    int32_t to_dtype, from_dtype, dim; /* a `dim` of 0 moves nothing */
    float descale;
    const rapt_rotary *rotary; /* or null */
    int32_t position;          /* -1 makes the row NaN */
    const rapt_kv *scaled;     /* where it goes, if that has scales; or null */
    char *to_scales;
    const rapt_norm *norm; /* null, or one with weights */
    float norm_factor;
} rapt_row_move;

RAPT_SHARED float rapt_normed_element(const rapt_row_move *m, int i) {
    const float x = rapt_decode_unscaled(m->from, m->from_dtype, i);
    return m->norm ? rapt_normed(x, m->norm_factor, rapt_load(m->norm->weights, m->norm->dtype, i)) : x;
}

/* Element i after the norm and the rotary embedding, before rounding. */
RAPT_SHARED float rapt_moved_element(const rapt_row_move *m, int i) {
    const rapt_rotary *r = m->rotary;
    const float x = rapt_normed_element(m, i);
    if (!r || i >= 2 * r->pairs)
        return x;
    if (m->position < 0)
        return NAN;
    const bool second = r->interleaved ? (i & 1) != 0 : i >= r->pairs;
    const int pair = r->interleaved ? i / 2 : i - (second ? r->pairs : 0);
    const int apart = r->interleaved ? 1 : r->pairs;
    const float partner = rapt_normed_element(m, second ? i - apart : i + apart);
    return rapt_rotate(x, second ? partner : -partner,
                       rapt_load(rapt_at(&r->cos, 0, m->position, 0), r->cos.dtype, pair),
                       rapt_load(rapt_at(&r->sin, 0, m->position, 0), r->cos.dtype, pair));
}

/* The same as attention sees it in a query: rounded to its type. */
RAPT_SHARED float rapt_query_element(const rapt_row_move *m, int i) {
    union {
        float whole;
        uint16_t half;
    } rounded = {0};
    rapt_encode(&rounded, m->from_dtype, 0, rapt_moved_element(m, i));
    return rapt_decode_unscaled(&rounded, m->from_dtype, 0);
}

RAPT_SHARED float rapt_quad_squares(float a, float b, float c, float d) {
#ifdef __CUDA_ARCH__
    return fmaf(d, d, fmaf(c, c, fmaf(b, b, __fmul_rn(a, a))));
#else
    return (a * a + b * b) + (c * c + d * d);
#endif
}

/* Gives the move its norm, if that has weights. By a team, whose lanes add up each 128 channels as a tree. */
RAPT_SHARED void rapt_set_norm(rapt_row_move *m, const rapt_norm *norm) {
    if (!norm->weights)
        return;
    float squares = 0;
    RAPT_ROLLED
    for (int first = 0; first < m->dim; first += 4 * RAPT_LANES) {
        float x[4];
        for (int i = 0, at = first + 4 * RAPT_LANE; i < 4; i++, at++)
            x[i] = at < m->dim ? rapt_load(m->from, m->from_dtype, at) : 0;
        float sum = rapt_quad_squares(x[0], x[1], x[2], x[3]);
        for (int distance = 1; distance < RAPT_LANES; distance *= 2)
            sum += RAPT_OF_LANE(sum, distance);
        squares += sum;
    }
    m->norm = norm, m->norm_factor = rapt_norm_factor(norm, squares);
}

/* Token [outer, token] of `rows` goes to a slot of the cache's K or V. `scales_row` is that of the descales. */
RAPT_SHARED rapt_row_move rapt_move_to_cache(const rapt_cache *cache, bool is_v, int64_t page, int64_t offset,
                                             const rapt_view *rows, int outer, int token, int kv_head,
                                             int scales_row) {
    const rapt_kv *kv = is_v ? &cache->v : &cache->k;
    const int dim_v = cache->latent ? 0 : cache->dim_v;
    const rapt_row_move move = {rapt_at(&kv->rows, page, offset, kv_head),
                                rapt_at(rows, outer, token, kv_head),
                                kv->rows.dtype,
                                rows->dtype,
                                is_v ? dim_v : cache->dim,
                                rapt_is_quantised(rows) ? 1 : rapt_descale(&kv->descale, scales_row, kv_head),
                                NULL,
                                0,
                                kv->scales.width ? kv : NULL,
                                kv->scales.width ? rapt_at(&kv->scales.rows, page, offset, kv_head) : NULL};
    return move;
}

/* A query goes to its own row of the output. */
RAPT_SHARED rapt_row_move rapt_move_query(const rapt_attention *p, int b, int token, int head) {
    const rapt_row_move move = {rapt_at(&p->out, b, token, head),
                                rapt_at(&p->q, b, token, head),
                                p->q.dtype,
                                p->q.dtype,
                                p->cache.dim,
                                1,
                                &p->rotary};
    return move;
}

/* Elements [begin, end) of a row that has no scales. */
RAPT_SHARED void rapt_move_elements(const rapt_row_move *m, int begin, int end) {
    const int computed = m->to_dtype != m->from_dtype || m->norm ? end
                         : m->rotary                             ? rapt_min(2 * m->rotary->pairs, end)
                                                                 : 0;
    for (; begin < computed; begin++)
        rapt_encode(m->to, m->to_dtype, begin, rapt_moved_element(m, begin) / m->descale);
    const ptrdiff_t bytes = rapt_dtype_bytes(m->to_dtype);
    if (begin < end)
        memcpy(m->to + begin * bytes, m->from + begin * bytes, (size_t)((end - begin) * bytes));
}

/* On the host. */
static inline void rapt_move_row(const rapt_row_move *m) {
    if (!m->scaled) {
        rapt_move_elements(m, 0, m->dim);
        return;
    }
    float x[RAPT_MAX_HEAD_SIZE] = {0};
    for (int i = 0; i < m->dim; i++)
        x[i] = rapt_moved_element(m, i);
    rapt_rotate_row(x, m->dim, m->scaled->format.rotation, false);
    rapt_quantise_row(m->scaled, x, m->dim, m->descale, m->to, m->to_scales);
}

#endif
