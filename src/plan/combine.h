/* How results over disjoint sets of keys combine, and how the whole becomes a row's output. */
#ifndef RAPT_PLAN_COMBINE_H
#define RAPT_PLAN_COMBINE_H

#include "plan/element.h"

#define RAPT_LOG2_E 1.4426950408889634f

/* On a GPU a subnormal result is 0, which spares most of the instructions. */
RAPT_SHARED float rapt_quick_exp2(float x) {
#ifdef __CUDA_ARCH__
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x));
    return x;
#else
    return exp2f(x);
#endif
}

/* A maximum that is safe to subtract: a row that has seen no key has -inf. */
RAPT_SHARED float rapt_finite_max(float row_max) {
    return row_max == -INFINITY ? 0 : row_max;
}

/* What a split's output and sum are multiplied by, where a score's weight is exp2(factor * (score - maximum)).
 * Subtracting first is exact near the maximum, however large the scores are. */
RAPT_SHARED float rapt_split_weight(float split_max, float row_max, float factor) {
    return rapt_quick_exp2((split_max - rapt_finite_max(row_max)) * factor);
}

/* An element of the output times the sigmoid of its gate. */
RAPT_SHARED float rapt_gated(float x, float gate) {
#ifdef __CUDA_ARCH__
    return __fmul_rn(x, __fdividef(1, __fadd_rn(1, __expf(-gate))));
#else
    return x / (1 + expf(-gate));
#endif
}

/* How a finished row's weighted sum of values becomes its output, and its LSE. */
typedef struct rapt_row_end {
    float factor, lse;
} rapt_row_end;

/* `row_sum` is that of exp(score - row_max). The result means nothing if that is 0. */
RAPT_SHARED rapt_row_end rapt_finish_row(const rapt_attention *p, int b, int head, float row_max,
                                         float row_sum) {
    const float sink = rapt_sink(p, head), both = fmaxf(row_max, sink), shrink = expf(row_max - both);
    const float total = row_sum * shrink + expf(sink - both);
    const rapt_row_end end = {shrink * rapt_descale(&p->cache.v.descale, b, head / p->group) / total,
                              both + logf(total)};
    return end;
}

/* What a row's own result and its prior are multiplied by. */
typedef struct rapt_prior_shares {
    float own, prior;
} rapt_prior_shares;

/* `lse` becomes that of both. An infinite `prior_lse` is empty. */
RAPT_SHARED rapt_prior_shares rapt_share_with_prior(float *lse, float prior_lse) {
    const float both = fmaxf(*lse, prior_lse), own = rapt_split_weight(*lse, both, RAPT_LOG2_E),
                prior = rapt_split_weight(prior_lse, both, RAPT_LOG2_E);
#ifdef __CUDA_ARCH__
    const float inverse = __fdividef(1, own + prior), log = __logf(own + prior);
#else
    const float inverse = 1 / (own + prior), log = logf(own + prior);
#endif
    const rapt_prior_shares alone = {1, 0}, shares = {own * inverse, prior * inverse};
    *lse = isinf(prior_lse) ? *lse : both + log;
    return isinf(prior_lse) ? alone : shares;
}

/* Merges elements first, first + step, ... of one row; the caller with first = 0 writes the LSE too.
 * An empty side's output is not read. */
RAPT_SHARED void rapt_merge_row(const rapt_merging *p, int64_t row, int first, int step) {
    const int64_t h = row % p->heads, t = row / p->heads % p->tokens, b = row / p->heads / p->tokens;
    const float lse_a = *rapt_float_at(&p->lse_a, b, t, h), lse_b = *rapt_float_at(&p->lse_b, b, t, h);
    const bool has_a = !isinf(lse_a), has_b = !isinf(lse_b);
    const float row_max = fmaxf(has_a ? lse_a : -INFINITY, has_b ? lse_b : -INFINITY);
    const float weight_a = has_a ? rapt_split_weight(lse_a, row_max, RAPT_LOG2_E) : 0;
    const float weight_b = has_b ? rapt_split_weight(lse_b, row_max, RAPT_LOG2_E) : 0,
                sum = weight_a + weight_b;
    for (int i = first; i < p->dim; i += step) {
        const float x = has_a ? weight_a / sum * rapt_load(rapt_at(&p->out_a, b, t, h), p->out.dtype, i) : 0;
        const float y = has_b ? weight_b / sum * rapt_load(rapt_at(&p->out_b, b, t, h), p->out.dtype, i) : 0;
        rapt_store(rapt_at(&p->out, b, t, h), p->out.dtype, i, x + y);
    }
    if (first == 0)
        *rapt_float_at(&p->lse, b, t, h) = row_max + logf(sum);
}

#endif
