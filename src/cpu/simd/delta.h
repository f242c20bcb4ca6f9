/* The part of kernels.h that the delta rule uses. */
#ifndef RAPT_CPU_SIMD_DELTA_H
#define RAPT_CPU_SIMD_DELTA_H

#include "plan/gates.h"

SPECIALISED vec magnitude(vec x) {
    return (vec)((ivec)x & ~(ivec)splat(-0.0f));
}

static void activate(float *g, const float *bias, float rate, float lower_bound, int count) {
    for (int i = 0; i < count; i += LANES) {
        const vec x = (load(g + i) + load(bias + i)) * splat(lower_bound < 0 ? rate : 1),
                  e = exp_negative(-magnitude(x));
        if (lower_bound < 0) {
            store(g + i, splat(lower_bound) * pick(x > splat(0), splat(1), e) / (1.0f + e));
        } else {
            const vec z = e / (2.0f + e), z2 = z * z;
            store(g + i, splat(-rate) * (vmax(x, splat(0)) + RAPT_LOG1P(z, z2)));
        }
    }
}

static void fold_decay(rapt_delta_token *x, double *pending, int count) {
    typedef double wide __attribute__((vector_size(2 * sizeof(vec))));
    typedef int64_t wide_mask __attribute__((vector_size(2 * sizeof(vec))));
    ivec all_wait = ~(ivec){0};
    for (int i = 0; i < count; i += LANES) {
        vec log = load(x->keep + i);
        ivec waits = {0};
        if (pending) {
            wide sum;
            memcpy(&sum, pending + i, sizeof sum);
            sum += __builtin_convertvector(log, wide);
            log = __builtin_convertvector(sum, vec);
            waits = magnitude(log) < splat(8);
            sum = (wide)((wide_mask)sum & __builtin_convertvector(waits, wide_mask));
            memcpy(pending + i, &sum, sizeof sum);
        }
        const vec decay = pick(log > splat(88), splat(INFINITY), exp_negative(log)),
                  left = pick(waits, decay, splat(1));
        store(x->keep + i, pick(waits, splat(1), decay));
        store(x->read + i, load(x->write + i) * decay);
        store(x->write + i, load(x->write + i) / left);
        store(x->query + i, load(x->query + i) * left);
        all_wait &= waits;
    }
    x->rescales = false;
    each_lane (i)
        x->rescales |= !all_wait[i];
}

/* One pass serves a token's update and output, and what the next one reads. Even and odd rows have sums of
 * their own, so that none waits for the last. */
SPECIALISED void advance_rows(bool rescales, float *s, int dim, rapt_delta_token *x, const float *next,
                              int column, vec *known) {
    vec added[2], out[2][2] = {0}, sums[2][2] = {0};
    unrolled_for (int h = 0; h < 2; h++)
        added[h] = splat(x->beta) * load(x->v + column + h * LANES) - splat(x->erase) * known[h];
    for (int pair = 0; pair < dim; pair += 2) {
        unrolled_for (int i = 0; i < 2; i++) {
            const int d = pair + i, own = rescales ? 0 : i;
            vec now[2];
            unrolled_for (int h = 0; h < 2; h++) {
                const vec old = load(s + d * PANEL + h * LANES);
                now[h] = madd(splat(x->write[d]), added[h], old * splat(rescales ? x->keep[d] : 1));
                store(s + d * PANEL + h * LANES, now[h]);
            }
            unrolled_for (int h = 0; h < 2; h++)
                out[own][h] = madd(splat(x->query[d]), now[h], out[own][h]);
            unrolled_for (int h = 0; h < 2; h++)
                sums[own][h] = madd(splat(next[d]), now[h], sums[own][h]);
        }
    }
    unrolled_for (int h = 0; h < 2; h++)
        store(x->out + column + h * LANES, out[0][h] + out[1][h]), known[h] = sums[0][h] + sums[1][h];
}

static void advance_panel(float *s, int dim, rapt_delta_token *x, int tokens, int column) {
    vec sums[2][2] = {0};
    for (int d = 0; d < dim; d += 2)
        unrolled_for (int i = 0; i < 4; i++)
            sums[i / 2][i % 2] =
                madd(splat(x->read[d + i / 2]), load(s + d * PANEL + i * LANES), sums[i / 2][i % 2]);
    vec known[2] = {sums[0][0] + sums[1][0], sums[0][1] + sums[1][1]};
    for (; tokens > 0; tokens--, x++) {
        if (x->rescales)
            advance_rows(true, s, dim, x, x[tokens > 1].read, column, known);
        else
            advance_rows(false, s, dim, x, x[tokens > 1].read, column, known);
    }
}

static void step_by_rows(float *to, const float *from, ptrdiff_t stride, int dim, int columns,
                         rapt_delta_token *x) {
    float known[RAPT_MAX_STATE_SIZE] = {0};
    for (int d = 0; d < dim; d++)
        for (int c = 0; c < columns; c++)
            known[c] += x->read[d] * from[d * stride + c];
    for (int c = 0; c < columns; c++)
        known[c] = x->beta * x->v[c] - x->erase * known[c], x->out[c] = 0;
    for (int d = 0; d < dim; d++)
        advance_row(to + d * stride, from + d * stride, (rapt_decay){x->keep[d], 0}, x->write[d], known,
                    x->query[d], x->out, columns);
}

static float dot(const float *a, const float *b, int count) {
    vec sums[2] = {splat(0), splat(0)};
    float rest = 0;
    int i = 0;
    for (; i + PANEL <= count; i += PANEL)
        unrolled_for (int h = 0; h < 2; h++)
            sums[h] = madd(load(a + i + h * LANES), load(b + i + h * LANES), sums[h]);
    for (; i < count; i++)
        rest += a[i] * b[i];
    return lane_sum(sums[0] + sums[1]) + rest;
}

static void step_by_columns(float *to, const float *from, ptrdiff_t stride, int dim, int columns,
                            rapt_delta_token *x) {
    for (int c = 0; c < columns; c++, to += stride, from += stride) {
        const float added = x->beta * x->v[c] - x->erase * dot(x->read, from, dim);
        for (int d = 0; d < dim; d++)
            to[d] = x->keep[d] * from[d] + x->write[d] * added;
        x->out[c] = dot(x->query, to, dim);
    }
}

static float sum_of_squares(const float *x, int count) {
    return dot(x, x, count);
}

#define DELTA_KERNELS                                                                                          \
    .activate = activate, .fold_decay = fold_decay, .advance_panel = advance_panel,                            \
    .step_by_rows = step_by_rows, .step_by_columns = step_by_columns, .sum_of_squares = sum_of_squares

#endif
