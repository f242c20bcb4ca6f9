/* The inner kernels of the CPU provider. Each instruction set fills in this table from kernels.h. */
#ifndef RAPT_CPU_SIMD_SIMD_H
#define RAPT_CPU_SIMD_SIMD_H

#include "plan/problem.h"

enum {
    RAPT_MAX_PANEL = 16,  /* the widest panel of any instruction set */
    RAPT_STREAM_KEYS = 32 /* keys that a streaming kernel takes at a time */
};

/* Rows of K or V, read where they lie. */
typedef struct rapt_stream {
    const char *rows[RAPT_STREAM_KEYS];
    const char *const *ahead; /* as many rows to prefetch */
    int dtype;
    int dim; /* a multiple of the panel width */
} rapt_stream;

typedef struct rapt_simd {
    const char *name;
    bool tuned;
    /* A panel is a matrix [n][panel]: one query row in each lane of two vectors. */
    int panel;

    void (*widen)(float *to, const void *from, int dtype, int count);
    void (*narrow)(void *to, const float *from, int dtype, int count);
    void (*scale)(float *x, float by, int count);
    /* to = decay * from + k * v, then out += q * to. `to` may be `from`. */
    void (*advance_row)(float *to, const float *from, float decay, float k, const float *v, float q, float *out,
                        int count);
    /* s = cap * tanh(s / cap); count is a multiple of the panel width. */
    void (*softcap)(float *s, int count, float cap);

    /* c[i] = c[i] * keep + the sum over k < depth of a[i * a_row + k * a_step] * b[k], for i < rows, which is
     * even. b and c are panels. Without `keep`, c is overwritten. */
    void (*product)(float *c, const float *a, ptrdiff_t a_row, ptrdiff_t a_step, int rows, const float *b,
                    int depth, const float *keep);
    /* One step of online softmax: turns the scores into weights, updates each query's maximum and sum, and
     * gives the factor by which its earlier output shrinks. */
    void (*softmax_panel)(float *s, int keys, float *row_max, float *row_sum, float *keep);

    /* The same three steps for a few queries, with q and o as [rows][dim] and s as [rows][RAPT_STREAM_KEYS]. */
    void (*stream_scores)(float *s, const float *q, int rows, const rapt_stream *k);
    void (*softmax_rows)(float *s, int rows, float *row_max, float *row_sum, float *keep);
    void (*stream_values)(float *o, const float *s, const float *keep, int rows, const rapt_stream *v);
} rapt_simd;

extern const rapt_simd rapt_simd_portable, rapt_simd_avx2;

#endif
