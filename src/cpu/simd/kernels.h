/* The kernels of simd.h, written once. An instruction set's file first defines what portable.c does, and
 * then includes this. */
#ifndef RAPT_CPU_SIMD_KERNELS_H
#define RAPT_CPU_SIMD_KERNELS_H

#include "cpu/prefetch.h"
#include "cpu/simd/elements.h"
#include "plan/bias.h"

#define each_lane(i)                                                                                           \
    _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++) /* NOLINT(bugprone-macro-parentheses) */

enum { PANEL = 2 * LANES, KEYS = RAPT_STREAM_KEYS };
enum { PRODUCT_ROWS = REGISTERS < 32 ? 6 : 8, PASS_ROWS = REGISTERS / 4 };

SPECIALISED vec pick(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

/* e^x for x <= 0, within 2e-7; NaN stays NaN. Below 2^-100 it is 0, which keeps subnormals out of the sums. */
SPECIALISED vec exp_negative(vec x) {
    const vec rounder = splat(0x1.8p23f), t = x * splat(1.44269504f);
    const vec shifted = t + rounder, f = t - (shifted - rounder);
    vec y = madd(splat(1.32764720e-3f), f, splat(9.67554133e-3f));
    y = madd(y, f, splat(5.55071327e-2f));
    y = madd(y, f, splat(2.40221197e-1f));
    y = madd(y, f, splat(6.93146967e-1f));
    y = madd(y, f, splat(1.0f));
    typedef uint32_t bits __attribute__((vector_size(sizeof(vec)))); /* those of a NaN may overflow an int */
    const vec power = (vec)((((bits)shifted + 127) & 0xff) << 23);
    return (vec)((ivec)(y * power) & ~(t < splat(-100.0f)));
}

/* A maximum that is safe to subtract: a row that has seen no key has -inf. */
SPECIALISED vec finite_max(vec new_max) {
    return (vec)((ivec)new_max & (new_max != splat(-INFINITY)));
}

static void scale(float *x, float by, int count) {
    for (int i = 0; i < count; i++)
        x[i] *= by;
}

static void scale_groups(float *x, int dim, const rapt_scales *scales, const char *at) {
    const int width = scales->width, groups = rapt_ceil_div(dim, width), dtype = scales->rows.dtype;
    float by[RAPT_MAX_HEAD_SIZE];
    if (scales->step == 1 && RAPT_TYPE(dtype) & RAPT_CACHE_TYPES)
        widen(by, at, dtype, groups);
    else
        for (int i = 0; i < groups; i++)
            by[i] = rapt_decode_scale(at + i * scales->step, dtype);
    for (int i = 0, d = 0; i < groups; i++) {
        const int end = rapt_min(d + width, dim);
        for (; d + LANES <= end; d += LANES)
            store(x + d, load(x + d) * splat(by[i]));
        for (; d < end; d++)
            x[d] *= by[i];
    }
}

/* Each round moves one bit of the row's number into the column's. */
SPECIALISED void transpose_vectors(vec *x) {
    vec zipped[LANES];
    unrolled_for (int round = 0; round < __builtin_ctz(LANES); round++) {
        each_lane (i)
            zipped[i] = zip(x[i / 2], x[i / 2 + LANES / 2], i % 2);
        each_lane (i)
            x[i] = zipped[i];
    }
}

static void transpose(float *to, ptrdiff_t to_row, const float *from, ptrdiff_t from_row, int rows,
                      int columns) {
    for (int r = 0; r < rows; r += LANES) {
        for (int c = 0; c < columns; c += LANES) {
            vec x[LANES];
            each_lane (i)
                x[i] = load(from + (r + i) * from_row + c);
            transpose_vectors(x);
            each_lane (i)
                store(to + (c + i) * to_row + r, x[i]);
        }
    }
}

static void advance_row(float *to, const float *from, rapt_decay decay, float k, const float *v, float q,
                        float *out, int count) {
    int i = 0;
    for (; i + LANES <= count; i += LANES) {
        const vec old = load(from + i);
        const vec s = madd(splat(decay.whole), old, madd(splat(decay.rest), old, splat(k) * load(v + i)));
        store(to + i, s);
        store(out + i, madd(splat(q), s, load(out + i)));
    }
    for (; i < count; i++) {
        to[i] = decay.whole * from[i] + (decay.rest * from[i] + k * v[i]);
        out[i] += q * to[i];
    }
}

static void softcap(float *s, int count, float cap) {
    const ivec sign_bit = (ivec)splat(-0.0f);
    for (int i = 0; i < count; i += LANES) {
        const vec score = load(s + i), x = score * splat(1 / cap), size = (vec)((ivec)x & ~sign_bit);
        const vec e = exp_negative(size * splat(-2.0f)), far = splat(cap) * (1.0f - e) / (1.0f + e);
        /* Near 0 that quotient cancels, so Taylor's series takes over. */
        const vec x2 = x * x;
        vec series = madd(splat(21844.0f / 6081075), x2, splat(-1382.0f / 155925));
        series = madd(series, x2, splat(62.0f / 2835));
        series = madd(series, x2, splat(-17.0f / 315));
        series = madd(series, x2, splat(2.0f / 15));
        series = madd(series, x2, splat(-1.0f / 3));
        store(s + i, pick(size < splat(0.45f), madd(series * x2, score, score),
                          (vec)((ivec)far | ((ivec)x & sign_bit))));
    }
}

SPECIALISED void product_rows(int rows, int halves, float *c, const float *a, ptrdiff_t a_row, ptrdiff_t a_step,
                              const float *b, int depth, const float *keep) {
    vec sum[8][2];
    unrolled_for (int i = 0; i < rows; i++)
        sum[i][0] = sum[i][1] = splat(0);
    unrolled_for (int k = 0; k < depth; k++, a += a_step, b += PANEL) {
        const vec low = load(b), high = load(b + LANES);
        unrolled_for (int i = 0; i < rows; i++) {
            const vec x = splat(a[i * a_row]);
            sum[i][0] = madd(x, low, sum[i][0]);
            if (halves == 2)
                sum[i][1] = madd(x, high, sum[i][1]);
        }
    }
    unrolled_for (int i = 0; i < rows; i++, c += PANEL) {
        store(c, keep ? madd(load(c), load(keep), sum[i][0]) : sum[i][0]);
        if (halves == 2 || !keep)
            store(c + LANES, keep ? madd(load(c + LANES), load(keep + LANES), sum[i][1]) : sum[i][1]);
    }
}

SPECIALISED void product_of(int halves, float *c, const float *a, ptrdiff_t a_row, ptrdiff_t a_step, int rows,
                            const float *b, int depth, const float *keep) {
    const int most = halves == 2 ? PRODUCT_ROWS : 8;
    while (rows > 0) {
        /* Two rows have too few sums to hide the latency of a multiply-add, so larger steps avoid leaving them.
         */
        const int step = rows >= most && rows != most + 2 ? most : rapt_min(rows, 4);
        if (step == most)
            product_rows(most, halves, c, a, a_row, a_step, b, depth, keep);
        else if (step == 4)
            product_rows(4, halves, c, a, a_row, a_step, b, depth, keep);
        else
            product_rows(2, halves, c, a, a_row, a_step, b, depth, keep);
        rows -= step;
        c += step * PANEL;
        a += step * a_row;
    }
}

static void product(float *c, const float *a, ptrdiff_t a_row, ptrdiff_t a_step, int rows, const float *b,
                    int depth, const float *keep) {
    product_of(2, c, a, a_row, a_step, rows, b, depth, keep);
}

static void half_product(float *c, const float *a, ptrdiff_t a_row, ptrdiff_t a_step, int rows, const float *b,
                         int depth, const float *keep) {
    product_of(1, c, a, a_row, a_step, rows, b, depth, keep);
}

SPECIALISED vec load_biases(int dtype, const char *row, int i) {
    if (dtype != RAPT_BOOL)
        return load_as(dtype, row, i);
    typedef int8_t bytes __attribute__((vector_size(LANES)));
    bytes seen;
    memcpy(&seen, row + i, sizeof seen);
    return (vec)(__builtin_convertvector(seen == 0, ivec) & (ivec)splat(-INFINITY));
}

SPECIALISED void add_biases_as(int dtype, float *s, const char *const *rows, int keys) {
    for (int half = 0; half < PANEL; half += LANES) {
        int j = 0;
        for (; j + LANES <= keys; j += LANES) {
            vec x[LANES];
            each_lane (r)
                x[r] = load_biases(dtype, rows[half + r], j);
            transpose_vectors(x);
            each_lane (i) {
                float *at = s + (j + i) * PANEL + half;
                store(at, pick(x[i] == splat(-INFINITY), x[i], load(at) + x[i]));
            }
        }
        for (; j < keys; j++)
            for (int r = half; r < half + LANES; r++)
                s[j * PANEL + r] = rapt_add_bias(s[j * PANEL + r],
                                                 rapt_load_bias(rows[r] + j * rapt_dtype_bytes(dtype), dtype));
    }
}

static void add_biases(float *s, const char *const *rows, int dtype, int keys) {
    if (dtype == RAPT_BOOL)
        add_biases_as(RAPT_BOOL, s, rows, keys);
    else if (dtype == RAPT_FLOAT32)
        add_biases_as(RAPT_FLOAT32, s, rows, keys);
    else if (dtype == RAPT_BFLOAT16)
        add_biases_as(RAPT_BFLOAT16, s, rows, keys);
    else
        add_biases_as(RAPT_FLOAT16, s, rows, keys);
}

static void softmax_panel(float *s, int keys, float *row_max, float *row_sum, float *keep) {
    vec new_max[2] = {load(row_max), load(row_max + LANES)}, base[2], sum[2] = {splat(0), splat(0)};
    for (int j = 0; j < keys; j++)
        unrolled_for (int h = 0; h < 2; h++)
            new_max[h] = vmax(load(s + j * PANEL + h * LANES), new_max[h]);
    unrolled_for (int h = 0; h < 2; h++)
        base[h] = finite_max(new_max[h]);
    for (int j = 0; j < keys; j++, s += PANEL) {
        unrolled_for (int h = 0; h < 2; h++) {
            const vec weight = exp_negative(load(s + h * LANES) - base[h]);
            store(s + h * LANES, weight);
            sum[h] += weight;
        }
    }
    unrolled_for (int h = 0; h < 2; h++) {
        const vec shrink = exp_negative(load(row_max + h * LANES) - base[h]);
        store(keep + h * LANES, shrink);
        store(row_sum + h * LANES, madd(load(row_sum + h * LANES), shrink, sum[h]));
        store(row_max + h * LANES, new_max[h]);
    }
}

static void rectified_sum(float *sums, const float *s, const float *weights, int rows) {
    vec sum[2] = {splat(0), splat(0)};
    for (int i = 0; i < rows; i++, s += PANEL) {
        unrolled_for (int h = 0; h < 2; h++) {
            const vec x = load(s + h * LANES);
            sum[h] = madd(splat(weights[i]), (vec)((ivec)x & ~(x < splat(0))), sum[h]);
        }
    }
    store(sums, sum[0]), store(sums + LANES, sum[1]);
}

static void pool_token(float *total, float *most, float *sum, const float *x, const float *gates,
                       const float *bias, int count) {
    for (int i = 0; i < count; i += LANES) {
        const vec gate = load(gates + i) + load(bias + i), new_max = vmax(gate, load(most + i)),
                  base = finite_max(new_max);
        const vec keep = exp_negative(load(most + i) - base), weight = exp_negative(gate - base);
        store(total + i, madd(weight, load(x + i), keep * load(total + i)));
        store(sum + i, madd(keep, load(sum + i), weight));
        store(most + i, new_max);
    }
}

static void softmax_rows(float *s, int rows, float *row_max, float *row_sum, float *keep) {
    for (int r = 0; r < rows; r++, s += KEYS) {
        vec maxima = splat(row_max[r]), sums = splat(0);
        unrolled_for (int j = 0; j < KEYS; j += LANES)
            maxima = vmax(load(s + j), maxima);
        const float new_max = lane_max(maxima);
        const vec base = finite_max(splat(new_max));
        unrolled_for (int j = 0; j < KEYS; j += LANES) {
            const vec weight = exp_negative(load(s + j) - base);
            store(s + j, weight);
            sums += weight;
        }
        keep[r] = exp_negative(splat(row_max[r]) - base)[0];
        row_sum[r] = row_sum[r] * keep[r] + lane_sum(sums);
        row_max[r] = new_max;
    }
}

/* A pass over streamed keys takes up to PASS_ROWS of the rows that are left, as a constant. */
#define IS_PASS(rows, left) ((rows) <= PASS_ROWS && (left) >= (rows))
#define CALL_FOR_PASS(kernel, dtype, left, ...)                                                                \
    (IS_PASS(8, left)   ? kernel(dtype, 8, __VA_ARGS__)                                                        \
     : IS_PASS(7, left) ? kernel(dtype, 7, __VA_ARGS__)                                                        \
     : IS_PASS(6, left) ? kernel(dtype, 6, __VA_ARGS__)                                                        \
     : IS_PASS(5, left) ? kernel(dtype, 5, __VA_ARGS__)                                                        \
     : IS_PASS(4, left) ? kernel(dtype, 4, __VA_ARGS__)                                                        \
     : IS_PASS(3, left) ? kernel(dtype, 3, __VA_ARGS__)                                                        \
     : IS_PASS(2, left) ? kernel(dtype, 2, __VA_ARGS__)                                                        \
                        : kernel(dtype, 1, __VA_ARGS__))

/* Prefetches whole rows in the order of memory, at the pace at which the tile's elements are used. A burst
 * would stall the arithmetic behind it, and any other order loses the processor's own prefetching. */
typedef struct pacer {
    const char *const *row;
    int bytes, owed; /* of a row; and elements */
} pacer;

SPECIALISED void keep_pace(pacer *p, int dim, int used) {
    for (p->owed += used; p->owed >= dim; p->owed -= dim, p->row++)
        rapt_prefetch_row(*p->row, p->bytes);
}

/* `rows` queries by as many keys at a time as give 8 dot products, or 16 where there are registers for them. */
SPECIALISED void score_rows(int dtype, int rows, bool prefetch, float *s, const float *q,
                            const rapt_stream *k) {
    const int keys = rows <= 2 ? 8 / rows : rows <= 4 ? PASS_ROWS / 2 : 2;
    const int sums = rapt_round_up(rows * keys, 8), dim = k->dim;
    pacer ahead = {k->ahead, k->ahead_bytes};
    for (int first = 0; first < KEYS; first += keys) {
        vec sum[16];
        unrolled_for (int i = 0; i < 8; i++)
            sum[i] = sum[i + 8] = splat(0);
        for (int d = 0; d < dim; d += LANES) {
            if (prefetch)
                keep_pace(&ahead, dim, keys * LANES);
            unrolled_for (int j = 0; j < keys; j++) {
                const vec key = load_as(dtype, k->rows[first + j], d);
                unrolled_for (int r = 0; r < rows; r++)
                    sum[r * keys + j] = madd(load(q + r * dim + d), key, sum[r * keys + j]);
            }
        }
        float totals[16];
        unrolled_for (int i = 0; i < sums; i += 8)
            sum8(totals + i, sum + i);
        unrolled_for (int r = 0; r < rows; r++)
            memcpy(s + r * KEYS + first, totals + r * keys, (size_t)keys * sizeof(float));
    }
}

SPECIALISED void score_as(int dtype, float *s, const float *q, int rows, const rapt_stream *k) {
    for (int r = 0; r < rows; r += PASS_ROWS)
        CALL_FOR_PASS(score_rows, dtype, rows - r, r == 0, s + r * KEYS, q + r * k->dim, k);
}

/* A function for each type: in one that held them all, the compiler would keep the loops' values in memory. */
#define SCORE_AS(name, DTYPE, ...)                                                                             \
    static __attribute__((noinline)) void score_##name(float *s, const float *q, int rows,                     \
                                                       const rapt_stream *k) {                                 \
        score_as(DTYPE, s, q, rows, k);                                                                        \
    }
EACH_CACHE_TYPE(SCORE_AS)

static void stream_scores(float *s, const float *q, int rows, const rapt_stream *k) {
#define SCORE_IF(name, DTYPE, ...)                                                                             \
    if (k->dtype == (DTYPE))                                                                                   \
        score_##name(s, q, rows, k);
    EACH_CACHE_TYPE(SCORE_IF);
}

/* `width` vectors of `rows` outputs, from column d. */
SPECIALISED void value_block(int dtype, int rows, int width, bool prefetch, float *o, const float *s,
                             const float *keep, const rapt_stream *v, int d) {
    pacer ahead = {v->ahead + KEYS * d / v->dim, v->ahead_bytes, KEYS * d % v->dim};
    vec sum[PASS_ROWS][4];
    unrolled_for (int r = 0; r < rows; r++)
        unrolled_for (int c = 0; c < width; c++)
            sum[r][c] = splat(0);
    for (int j = 0; j < KEYS; j++) {
        if (prefetch)
            keep_pace(&ahead, v->dim, width * LANES);
        unrolled_for (int c = 0; c < width; c++) {
            const vec value = load_as(dtype, v->rows[j], d + c * LANES);
            unrolled_for (int r = 0; r < rows; r++)
                sum[r][c] = madd(splat(s[r * KEYS + j]), value, sum[r][c]);
        }
    }
    unrolled_for (int r = 0; r < rows; r++) {
        unrolled_for (int c = 0; c < width; c++) {
            float *at = o + r * v->dim + d + c * LANES;
            store(at, madd(load(at), splat(keep[r]), sum[r][c]));
        }
    }
}

SPECIALISED void value_rows(int dtype, int rows, bool prefetch, float *o, const float *s, const float *keep,
                            const rapt_stream *v) {
    int d = 0;
    for (; 4 * rows <= REGISTERS * 3 / 4 && d + 4 * LANES <= v->dim; d += 4 * LANES)
        value_block(dtype, rows, 4, prefetch, o, s, keep, v, d);
    for (; d + 2 * LANES <= v->dim; d += 2 * LANES)
        value_block(dtype, rows, 2, prefetch, o, s, keep, v, d);
    if (2 * LANES > RAPT_STREAM_STEP && d < v->dim)
        value_block(dtype, rows, 1, prefetch, o, s, keep, v, d);
}

SPECIALISED void values_as(int dtype, float *o, const float *s, const float *keep, int rows,
                           const rapt_stream *v) {
    for (int r = 0; r < rows; r += PASS_ROWS)
        CALL_FOR_PASS(value_rows, dtype, rows - r, r == 0, o + r * v->dim, s + r * KEYS, keep + r, v);
}

#define VALUES_AS(name, DTYPE, ...)                                                                            \
    static __attribute__((noinline)) void values_##name(float *o, const float *s, const float *keep, int rows, \
                                                        const rapt_stream *v) {                                \
        values_as(DTYPE, o, s, keep, rows, v);                                                                 \
    }
EACH_CACHE_TYPE(VALUES_AS)

static void stream_values(float *o, const float *s, const float *keep, int rows, const rapt_stream *v) {
#define VALUES_IF(name, DTYPE, ...)                                                                            \
    if (v->dtype == (DTYPE))                                                                                   \
        values_##name(o, s, keep, rows, v);
    EACH_CACHE_TYPE(VALUES_IF);
}

#include "cpu/simd/delta.h"
#include "cpu/simd/layer.h"

/* A rapt_simd's initialiser. */
#define KERNELS                                                                                                \
    .panel = PANEL, .widen = widen, .narrow = narrow, .scale = scale, .scale_groups = scale_groups,            \
    .transpose = transpose, .advance_row = advance_row, .softcap = softcap, .product = product,                \
    .half_product = half_product, .add_biases = add_biases, .softmax_panel = softmax_panel,                    \
    .rectified_sum = rectified_sum, .pool_token = pool_token, .stream_scores = stream_scores,                  \
    .softmax_rows = softmax_rows, .stream_values = stream_values, DELTA_KERNELS, LAYER_KERNELS

#endif
