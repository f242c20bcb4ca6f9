/* The inner kernels of the CPU provider. Each instruction set fills in this table from kernels.h. */
#ifndef RAPT_CPU_SIMD_SIMD_H
#define RAPT_CPU_SIMD_SIMD_H

#include "plan/pool.h"

#define unrolled_for _Pragma("GCC unroll 8") for

enum {
    RAPT_MAX_PANEL = 32,   /* the widest panel of any instruction set */
    RAPT_MATRIX_STEP = 32, /* a matrix unit's panel, and the elements that it sums at a time */
    RAPT_CPU_CHUNK = 16,   /* tokens of lightning attention at a time: a multiple of the panel width */
    RAPT_STREAM_ROWS = 8,  /* up to this many rows a KV head, keys are streamed in place */
    RAPT_STREAM_STEP = 16,
    RAPT_STREAM_KEYS = 32 /* keys that a streaming kernel takes at a time */
};

/* Rows of K or V, read where they lie. */
typedef struct rapt_stream {
    const char *rows[RAPT_STREAM_KEYS];
    const char *const *ahead; /* as many rows to prefetch */
    int ahead_bytes, dtype;
    int dim; /* a multiple of RAPT_STREAM_STEP */
} rapt_stream;

/* A token of the delta rule, for a state that is kept as s. With known = read @ s, s becomes keep * s +
 * outer(write, beta * v - erase * known), and the output is query @ s. */
typedef struct rapt_delta_token {
    float keep[RAPT_MAX_STATE_SIZE], read[RAPT_MAX_STATE_SIZE], write[RAPT_MAX_STATE_SIZE],
        query[RAPT_MAX_STATE_SIZE];
    float v[RAPT_MAX_STATE_SIZE], out[RAPT_MAX_STATE_SIZE];
    float beta, erase;
    bool rescales;  /* otherwise `keep` is all 1 */
    float skew[13]; /* keeps tokens out of each other's cache sets */
} rapt_delta_token;

/* A recurrent layer's vectors have this many floats from one to the next, which spreads them over the cache's
 * sets. Past their size they are zeros, up to a whole panel. */
enum { RAPT_LAYER_PITCH = RAPT_MAX_STATE_SIZE + RAPT_MAX_PANEL };
typedef float rapt_vector[RAPT_LAYER_PITCH];

typedef struct rapt_filter {
    rapt_vector taps[RAPT_MAX_CONV_WIDTH], bias; /* by age */
} rapt_filter;

/* A token, for which S becomes decay * S + outer(k, beta * v - erase * k @ (decay * S)). */
typedef struct rapt_layer_row {
    rapt_vector k, v, decay;
    float beta, erase, skew[14];
} rapt_layer_row;

/* A state whose lines are contiguous, and are its rows or else its columns. Their size is whole panels. */
typedef struct rapt_lines {
    float *data;
    ptrdiff_t stride;
    int count, size;
    bool are_columns;
} rapt_lines;

typedef void rapt_product(float *c, const float *a, ptrdiff_t a_row, ptrdiff_t a_step, int rows, const float *b,
                          int depth, const float *keep);

typedef struct rapt_simd {
    /* A panel is a matrix [n][panel]: one query row in each lane of two vectors. */
    int panel;

    void (*widen)(float *to, const void *from, int dtype, int count);
    void (*narrow)(void *to, const float *from, int dtype, int count);
    void (*scale)(float *x, float by, int count);
    /* Multiplies each group of a row by its scale, of those at `at`. */
    void (*scale_groups)(float *x, int dim, const rapt_scales *scales, const char *at);
    /* Moves bits. Both sizes are multiples of half a panel. */
    void (*transpose)(float *to, ptrdiff_t to_row, const float *from, ptrdiff_t from_row, int rows,
                      int columns);
    /* to = decay * from + k * v, then out += q * to. `to` may be `from`. */
    void (*advance_row)(float *to, const float *from, rapt_decay decay, float k, const float *v, float q,
                        float *out, int count);
    /* s = cap * tanh(s / cap); count is a multiple of the panel width. */
    void (*softcap)(float *s, int count, float cap);

    /* c[i] = c[i] * keep + the sum over k < depth of a[i * a_row + k * a_step] * b[k], for i < rows, which is
     * even. b and c are panels. Without `keep`, c is overwritten. */
    rapt_product *product;
    rapt_product *half_product; /* for the first half of the panels; the second of an overwritten c is zeros */
    /* Adds each row's biases, from rows[r] on, to a panel of scores. */
    void (*add_biases)(float *s, const char *const *rows, int dtype, int keys);
    /* One step of online softmax: turns the scores into weights, updates each query's maximum and sum, and
     * gives the factor by which its earlier output shrinks. */
    void (*softmax_panel)(float *s, int keys, float *row_max, float *row_sum, float *keep);

    /* A row of the sums over i < rows of weights[i] * max(0, s[i]), for a panel. NaN stays NaN. */
    void (*rectified_sum)(float *sums, const float *s, const float *weights, int rows);

    /* One token more of a softmax for each channel, on whole panels. `most` and `sum` are as a row's. */
    void (*pool_token)(float *total, float *most, float *sum, const float *x, const float *gates,
                       const float *bias, int count);

    /* Attention's three steps for a few queries, with q and o as [rows][dim] and s as [rows][RAPT_STREAM_KEYS].
     */
    void (*stream_scores)(float *s, const float *q, int rows, const rapt_stream *k);
    void (*softmax_rows)(float *s, int rows, float *row_max, float *row_sum, float *keep);
    void (*stream_values)(float *o, const float *s, const float *keep, int rows, const rapt_stream *v);
    /* The same for codes of 8 or 4 bits, to the precision of 16-bit integers; null where that gains nothing.
     * `dim` is a multiple of two panels. Each query is first rounded, in place. */
    void (*round_query)(float *q, int dim, int bits);
    void (*stream_integer_scores)(float *s, const float *q, int rows, const rapt_stream *k);
    void (*stream_integer_values)(float *o, const float *s, const float *keep, int rows, const rapt_stream *v);

    /* The delta rule. The first two work on whole vectors, past `count`. */
    /* Turns raw gates into log decays, as gates.h does. */
    void (*activate)(float *g, const float *bias, float rate, float lower_bound, int count);
    /* Takes a token with its log decays in `keep`, k in `write` and q in `query`. A row of the state is
     * exp(pending) times s's, and `keep` is 1 until that is far from 1: in fp32, token by token, a slow decay's
     * rounding would add up. Without `pending`, s is the state. */
    void (*fold_decay)(rapt_delta_token *x, double *pending, int count);
    /* Takes a panel of s, from this column on, through some tokens. An odd `dim` has one more row. */
    void (*advance_panel)(float *s, int dim, rapt_delta_token *x, int tokens, int column);
    /* Takes some columns of s through one token, where rows or else columns are contiguous and `stride` floats
     * apart. */
    void (*step_by_rows)(float *to, const float *from, ptrdiff_t stride, int dim, int columns,
                         rapt_delta_token *x);
    void (*step_by_columns)(float *to, const float *from, ptrdiff_t stride, int dim, int columns,
                            rapt_delta_token *x);
    float (*sum_of_squares)(const float *x, int count);

    /* A whole recurrent layer. All work on whole panels, and no vector's bits depend on the others'. */
    void (*convolve)(float *to, const rapt_filter *filter, const float *const *inputs, const rapt_conv *conv,
                     int count);
    void (*gate)(float *x, const float *gates, bool is_sigmoid, int count); /* times their silu or sigmoid */
    void (*exponentiate)(float *to, const float *from, int count);
    /* With S the state after these rows and S0 that before them, x @ S + y becomes x @ S0 + y. With `is_key`, x
     * and y begin as zeros, and end so that the sum is what the last row adds for its key. */
    void (*pull_back)(float *x, float *y, const rapt_layer_row *rows, uint32_t which, bool is_key, int dim,
                      int dim_v);
    /* The same for a query, where no row erases and each has one decay. */
    void (*pull_back_unerased)(float *x, float *y, const rapt_layer_row *rows, uint32_t which, int dim,
                               int dim_v);
    /* y[i] += x[i] @ S */
    void (*apply_state)(rapt_vector *y, const rapt_vector *x, int count, const rapt_lines *state);
    /* to = (whole + rest) * from + the sum of outer(keys[i], added[i]), with a decay for each row. */
    void (*add_tokens)(const rapt_lines *to, const rapt_lines *from, const float *whole, const float *rest,
                       const rapt_vector *keys, const rapt_vector *added, int count);
} rapt_simd;

/* Prefill in bfloat16. In an operand, each float's place holds two elements that are neighbours along the sum.
 */
typedef struct rapt_matrix_unit {
    /* A thread's products lie between these two. */
    void (*acquire)(void);
    void (*release)(void);
    /* As rapt_simd's, for one or two halves of the panels. `rows`, and twice the depth, are multiples of
     * RAPT_MATRIX_STEP. */
    void (*product)(float *c, const float *a, ptrdiff_t a_row, int rows, const float *b, int depth, bool adds,
                    int halves);
    /* Pairs the elements of two rows, and adds zeros up to a multiple of RAPT_MATRIX_STEP. */
    void (*pair_rows)(float *to, const void *first, const void *second, int count);
    /* One step of online softmax, for scale * s. It turns the scores into an operand, and shrinks the `dim`
     * rows of o. A row's maximum may lag a little behind the true one. */
    void (*softmax)(float *s, int keys, float scale, float *row_max, float *row_sum, float *o, int dim,
                    int halves);
} rapt_matrix_unit;

extern const rapt_simd rapt_simd_portable, rapt_simd_neon, rapt_simd_avx2, rapt_simd_avx512;
extern const rapt_matrix_unit rapt_matrix_avx512bf16, rapt_matrix_amx;

#endif
