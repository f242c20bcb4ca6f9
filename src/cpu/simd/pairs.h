/* What the matrix units of x86 share: operands in pairs of bfloat16, made with AVX-512 and its conversions. */
#ifndef RAPT_CPU_SIMD_PAIRS_H
#define RAPT_CPU_SIMD_PAIRS_H

#include "cpu/simd/simd.h"

#include <immintrin.h>
#include <math.h>

enum { LANES = 16, PANEL = 2 * LANES };

#define LOG2_E 1.44269504f
#define SLACK 4.0f /* a row's maximum is moved only when a weight would pass 2 to this power */

/* From 16 first halves and then 16 second ones. */
static inline __m512i as_pairs(__m512i halves) {
    const __m512i firsts = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    const __m512i seconds = _mm512_slli_epi32(_mm512_add_epi32(firsts, _mm512_set1_epi32(LANES)), 16);
    return _mm512_permutexvar_epi16(_mm512_or_si512(firsts, seconds), halves);
}

static inline __mmask16 first_lanes(int count) {
    return (__mmask16)((1u << rapt_min(rapt_max(count, 0), LANES)) - 1);
}

static void pair_rows(float *to, const void *first, const void *second, int count) {
    for (int i = 0; i < rapt_round_up(count, PANEL); i += LANES) {
        const __m256i a = _mm256_maskz_loadu_epi16(first_lanes(count - i), (const uint16_t *)first + i);
        const __m256i b = _mm256_maskz_loadu_epi16(first_lanes(count - i), (const uint16_t *)second + i);
        _mm512_storeu_si512(to + i, as_pairs(_mm512_inserti64x4(_mm512_castsi256_si512(a), b, 1)));
    }
}

/* 2^t within 4e-6; NaN stays NaN. Below 2^-100 it is 0, which keeps subnormals out. */
static inline __m512 power_of_two(__m512 t) {
    const __m512 f = _mm512_reduce_ps(t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    __m512 y = _mm512_fmadd_ps(_mm512_set1_ps(0.0134267284f), f, _mm512_set1_ps(0.0522424031f));
    y = _mm512_fmadd_ps(y, f, _mm512_set1_ps(0.241280238f));
    y = _mm512_fmadd_ps(y, f, _mm512_set1_ps(0.693044841f));
    y = _mm512_fmadd_ps(y, f, _mm512_set1_ps(1));
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(t, _mm512_set1_ps(-100), _CMP_NLT_UQ), y, t);
}

/* One half of a panel. A pair of weights is stored no later in the panel than its scores. */
static void softmax_half(float *s, int keys, float scale, float *row_max, float *row_sum, float *o, int dim) {
    const __m512 factor = _mm512_set1_ps(scale * LOG2_E), old = _mm512_loadu_ps(row_max);
    __m512 maxima[4] = {old, old, old, old};
    for (int j = 0; j < keys; j += 4)
        for (int i = 0; i < 4; i++)
            maxima[i] = _mm512_max_ps(_mm512_load_ps(s + (j + i) * PANEL), maxima[i]);
    const __m512 highest =
        _mm512_max_ps(_mm512_max_ps(maxima[0], maxima[1]), _mm512_max_ps(maxima[2], maxima[3]));
    const __mmask16 moves = _mm512_cmp_ps_mask((highest - old) * factor, _mm512_set1_ps(SLACK), _CMP_GT_OQ);
    const __m512 new_max = _mm512_mask_mov_ps(old, moves, highest);
    const __m512 base =
        _mm512_maskz_mov_ps(_mm512_cmp_ps_mask(new_max, _mm512_set1_ps(-INFINITY), _CMP_NEQ_UQ), new_max);
    const __m512 keep = power_of_two((old - base) * factor);
    for (int d = 0; moves && d < dim; d++)
        _mm512_store_ps(o + d * PANEL, _mm512_load_ps(o + d * PANEL) * keep);
    __m512 sum = _mm512_setzero_ps();
    for (int j = 0; j < keys; j += 2) {
        const __m512 even = power_of_two((_mm512_load_ps(s + j * PANEL) - base) * factor);
        const __m512 odd = power_of_two((_mm512_load_ps(s + (j + 1) * PANEL) - base) * factor);
        sum += even + odd;
        _mm512_store_si512(s + j / 2 * PANEL, as_pairs((__m512i)_mm512_cvtne2ps_pbh(odd, even)));
    }
    _mm512_storeu_ps(row_sum, _mm512_fmadd_ps(_mm512_loadu_ps(row_sum), keep, sum));
    _mm512_storeu_ps(row_max, new_max);
}

static void softmax(float *s, int keys, float scale, float *row_max, float *row_sum, float *o, int dim,
                    int halves) {
    for (int half = 0; half < halves * LANES; half += LANES)
        softmax_half(s + half, keys, scale, row_max + half, row_sum + half, o + half, dim);
}

#endif
