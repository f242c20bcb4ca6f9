/* The part of kernels.h that a whole recurrent layer uses. */
#ifndef RAPT_CPU_SIMD_LAYER_H
#define RAPT_CPU_SIMD_LAYER_H

#include "cpu/simd/delta.h"
#include "plan/recent.h"

enum { BLOCK = 4, LINES_AHEAD = 8 }; /* vectors or lines at a time; and how far the pool is prefetched */

SPECIALISED vec sigmoid(vec x) {
    const vec e = exp_negative(-magnitude(x));
    return pick(x > splat(0), splat(1), e) / (1.0f + e);
}

static void convolve(float *to, const rapt_filter *filter, const float *const *inputs, const rapt_conv *conv,
                     int count) {
    for (int i = 0; i < count; i += LANES) {
        vec sum = load(filter->bias + i);
        for (int age = conv->width - 1; age >= 0; age--)
            sum = madd(load(filter->taps[age] + i), load(inputs[age] + i), sum);
        if (!conv->is_linear)
            sum *= sigmoid(sum);
        store(to + i, sum);
    }
}

static void gate(float *x, const float *gates, bool is_sigmoid, int count) {
    for (int i = 0; i < count; i += LANES)
        store(x + i, load(x + i) * (sigmoid(load(gates + i)) * (is_sigmoid ? splat(1) : load(gates + i))));
}

static void exponentiate(float *to, const float *from, int count) {
    for (int i = 0; i < count; i += LANES)
        store(to + i, pick(load(from + i) > splat(88), splat(INFINITY), exp_negative(load(from + i))));
}

/* As exp_negative() does, this keeps subnormals out of the products. */
SPECIALISED vec flushed(vec x) {
    return (vec)((ivec)x & ~(magnitude(x) < splat(0x1p-110f)));
}

static void pull_back(float *x, float *y, const rapt_layer_row *rows, uint32_t which, bool is_key, int dim,
                      int dim_v) {
    float seen = is_key ? 1 : dot(rows[rapt_last_bit(which)].k, x, dim);
    while (which) {
        const rapt_layer_row *row = rows + rapt_last_bit(which);
        which &= rapt_first_bits(rapt_last_bit(which));
        const float *next = which ? rows[rapt_last_bit(which)].k : row->k;
        const vec written = splat(row->beta * seen), erased = splat(-row->erase * seen);
        vec sums[2] = {splat(0), splat(0)};
        for (int i = 0; i < dim; i += PANEL) {
            unrolled_for (int h = 0; h < 2; h++) {
                const int at = i + h * LANES;
                const vec before =
                    flushed(madd(erased, load(row->k + at), load(x + at)) * load(row->decay + at));
                store(x + at, before), sums[h] = madd(before, load(next + at), sums[h]);
            }
        }
        for (int i = 0; i < dim_v; i += LANES)
            store(y + i, madd(written, load(row->v + i), load(y + i)));
        seen = lane_sum(sums[0] + sums[1]);
    }
}

/* No row then changes x but by a factor, so their products with it do not wait for each other. */
static void pull_back_unerased(float *x, float *y, const rapt_layer_row *rows, uint32_t which, int dim,
                               int dim_v) {
    float decay = 1;
    while (which) {
        const rapt_layer_row *taken[BLOCK];
        float weights[2 * BLOCK];
        vec sums[2 * BLOCK] = {0};
        const int count = rapt_min(rapt_count_bits(which), BLOCK);
        unrolled_for (int j = 0; j < BLOCK; j++) {
            taken[j] = j < count ? rows + rapt_last_bit(which) : taken[0];
            which &= j < count ? rapt_first_bits(rapt_last_bit(which)) : 0;
        }
        for (int i = 0; i < dim; i += PANEL)
            unrolled_for (int j = 0; j < 2 * BLOCK; j++)
                sums[j] = madd(load(x + i + j % 2 * LANES), load(taken[j / 2]->k + i + j % 2 * LANES), sums[j]);
        sum8(weights, sums);
        for (int j = 0; j < count; j++) {
            const vec weight = splat(taken[j]->beta * ((weights[2 * j] + weights[2 * j + 1]) * decay));
            for (int i = 0; i < dim_v; i += LANES)
                store(y + i, madd(weight, load(taken[j]->v + i), load(y + i)));
            decay *= taken[j]->decay[0];
            decay = decay < 0x1p-100f ? 0 : decay;
        }
    }
    for (int i = 0; i < dim; i += LANES)
        store(x + i, flushed(load(x + i) * splat(decay)));
}

SPECIALISED void prefetch_lines(const rapt_lines *s, int first, int at) {
    unrolled_for (int i = 0; i < BLOCK; i++)
        __builtin_prefetch(
            (const char *)((uintptr_t)s->data + sizeof(float) * ((first + LINES_AHEAD + i) * s->stride + at)));
}

/* For one vector, in the order of memory. */
static void stream_rows(float *y, const float *x, const rapt_lines *s) {
    int d = 0;
    for (; d + BLOCK <= s->count; d += BLOCK) {
        for (int c = 0; c < s->size; c += PANEL) {
            prefetch_lines(s, d, c);
            unrolled_for (int at = c; at < c + PANEL; at += LANES) {
                vec sum = load(y + at);
                unrolled_for (int i = 0; i < BLOCK; i++)
                    sum = madd(splat(x[d + i]), load(s->data + (d + i) * s->stride + at), sum);
                store(y + at, sum);
            }
        }
    }
    for (; d < s->count; d++)
        for (int c = 0; c < s->size; c += LANES)
            store(y + c, madd(splat(x[d]), load(s->data + d * s->stride + c), load(y + c)));
}

static void apply_rows(rapt_vector *y, const rapt_vector *x, const rapt_lines *s) {
    for (int c = 0; c < s->size; c += PANEL) {
        vec sums[BLOCK][2];
        unrolled_for (int i = 0; i < 2 * BLOCK; i++)
            sums[i / 2][i % 2] = load(y[i / 2] + c + i % 2 * LANES);
        const float *line = s->data + c;
        for (int d = 0; d < s->count; d++, line += s->stride)
            unrolled_for (int i = 0; i < 2 * BLOCK; i++)
                sums[i / 2][i % 2] = madd(splat(x[i / 2][d]), load(line + i % 2 * LANES), sums[i / 2][i % 2]);
        unrolled_for (int i = 0; i < 2 * BLOCK; i++)
            store(y[i / 2] + c + i % 2 * LANES, sums[i / 2][i % 2]);
    }
}

/* So many vectors, by as many columns as make eight sums. */
SPECIALISED void apply_columns(int vectors, rapt_vector *y, const rapt_vector *x, const rapt_lines *s) {
    const int columns = vectors == 1 ? BLOCK : 2 * BLOCK / vectors;
    for (int c = 0; c < s->count; c += columns) {
        vec sums[2 * BLOCK] = {0};
        const float *lines[BLOCK];
        unrolled_for (int i = 0; i < columns; i++)
            lines[i] = s->data + rapt_min(c + i, s->count - 1) * s->stride;
        for (int d = 0; d < s->size; d += LANES) {
            if (vectors == 1 && d % (RAPT_CACHE_LINE / (int)sizeof(float)) == 0)
                prefetch_lines(s, c, d);
            unrolled_for (int i = 0; i < vectors * columns; i++)
                sums[i] = madd(load(x[i / columns] + d), load(lines[i % columns] + d), sums[i]);
        }
        float totals[2 * BLOCK];
        sum8(totals, sums);
        unrolled_for (int i = 0; i < vectors * columns; i++)
            y[i / columns][c + i % columns] += c + i % columns < s->count ? totals[i] : 0;
    }
}

static void apply_state(rapt_vector *y, const rapt_vector *x, int count, const rapt_lines *s) {
    const int singles = count % BLOCK;
    for (int i = 0; i < singles; i++)
        s->are_columns ? apply_columns(1, y + i, x + i, s) : stream_rows(y[i], x[i], s);
    for (int i = singles; i < count; i += BLOCK)
        s->are_columns ? apply_columns(BLOCK, y + i, x + i, s) : apply_rows(y + i, x + i, s);
}

/* `to` has room for whole blocks of lines. */
static void add_tokens(const rapt_lines *to, const rapt_lines *from, const float *whole, const float *rest,
                       const rapt_vector *keys, const rapt_vector *added, int count) {
    const rapt_vector *across = from->are_columns ? added : keys, *along = from->are_columns ? keys : added;
    for (int first = 0; first < from->count; first += BLOCK) {
        for (int at = 0; at < from->size; at += PANEL) {
            vec sums[BLOCK][2];
            unrolled_for (int i = 0; i < 2 * BLOCK; i++) {
                const int line = rapt_min(first + i / 2, from->count - 1), c = at + i % 2 * LANES;
                const vec old = load(from->data + line * from->stride + c);
                sums[i / 2][i % 2] = from->are_columns ? madd(load(whole + c), old, load(rest + c) * old)
                                                       : madd(splat(whole[line]), old, splat(rest[line]) * old);
            }
            for (int t = 0; t < count; t++)
                unrolled_for (int i = 0; i < 2 * BLOCK; i++)
                    sums[i / 2][i % 2] = madd(splat(across[t][first + i / 2]),
                                              load(along[t] + at + i % 2 * LANES), sums[i / 2][i % 2]);
            unrolled_for (int i = 0; i < 2 * BLOCK; i++)
                store(to->data + (first + i / 2) * to->stride + at + i % 2 * LANES, sums[i / 2][i % 2]);
        }
    }
}

#define LAYER_KERNELS                                                                                          \
    .convolve = convolve, .gate = gate, .exponentiate = exponentiate, .pull_back = pull_back,                  \
    .pull_back_unerased = pull_back_unerased, .apply_state = apply_state, .add_tokens = add_tokens

#endif
