/* AVX-512's dot products of bfloat16 pairs, as a matrix unit. */
#include "cpu/simd/pairs.h"

enum { ROWS = 8 };

static void keep_no_state(void) {}

static inline __attribute__((always_inline)) void product_of(int halves, float *c, const float *a,
                                                             ptrdiff_t a_row, int rows, const float *b,
                                                             int depth, bool adds) {
    for (int first = 0; first < rows; first += ROWS, a += ROWS * a_row, c += ROWS * PANEL) {
        __m512 sum[ROWS][2];
        unrolled_for (int i = 0; i < ROWS; i++)
            sum[i][0] = sum[i][1] = _mm512_setzero_ps();
        /* Half a panel takes two steps of the sum at a time, or too few sums would hide the latency. */
        for (int k = 0; k < depth; k += 3 - halves) {
            const __m512bh low = (__m512bh)_mm512_load_ps(b + k * PANEL);
            const __m512bh high = (__m512bh)_mm512_load_ps(b + k * PANEL + (halves == 2 ? LANES : PANEL));
            unrolled_for (int i = 0; i < ROWS; i++) {
                const float *pairs = a + i * a_row + k;
                sum[i][0] = _mm512_dpbf16_ps(sum[i][0], low, (__m512bh)_mm512_set1_ps(pairs[0]));
                sum[i][1] = _mm512_dpbf16_ps(sum[i][1], high, (__m512bh)_mm512_set1_ps(pairs[2 - halves]));
            }
        }
        /* Adding to c only now keeps a long sum from rounding each small term away. */
        unrolled_for (int i = 0; i < ROWS; i++) {
            float *to = c + i * PANEL;
            if (halves == 1)
                sum[i][0] += sum[i][1], sum[i][1] = _mm512_setzero_ps();
            _mm512_store_ps(to, adds ? _mm512_add_ps(_mm512_load_ps(to), sum[i][0]) : sum[i][0]);
            if (halves == 2 || !adds)
                _mm512_store_ps(to + LANES,
                                adds ? _mm512_add_ps(_mm512_load_ps(to + LANES), sum[i][1]) : sum[i][1]);
        }
    }
}

static void product(float *c, const float *a, ptrdiff_t a_row, int rows, const float *b, int depth, bool adds,
                    int halves) {
    halves == 2 ? product_of(2, c, a, a_row, rows, b, depth, adds)
                : product_of(1, c, a, a_row, rows, b, depth, adds);
}

const rapt_matrix_unit rapt_matrix_avx512bf16 = {keep_no_state, keep_no_state, product, pair_rows, softmax};
