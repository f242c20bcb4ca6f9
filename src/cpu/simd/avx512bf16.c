/* AVX-512's dot products of bfloat16 pairs, as a matrix unit. */
#include "cpu/simd/pairs.h"

enum { ROWS = 8 };

static void keep_no_state(void) {}

/* Half a panel takes twice the rows at a time, or too few sums would hide the latency. A sum has the same order
 * either way, as batch invariance needs. */
static inline __attribute__((always_inline)) void product_of(int halves, float *c, const float *a,
                                                             ptrdiff_t a_row, int rows, const float *b,
                                                             int depth, bool adds) {
    const int step = 2 * ROWS / halves, second_row = step - ROWS, second_lane = (halves - 1) * LANES;
    for (int first = 0; first < rows; first += step, a += step * a_row, c += step * PANEL) {
        __m512 sum[ROWS][2];
        unrolled_for (int i = 0; i < ROWS; i++)
            sum[i][0] = sum[i][1] = _mm512_setzero_ps();
        for (int k = 0; k < depth; k++) {
            const __m512bh low = (__m512bh)_mm512_load_ps(b + k * PANEL);
            const __m512bh high = (__m512bh)_mm512_load_ps(b + k * PANEL + second_lane);
            unrolled_for (int i = 0; i < ROWS; i++) {
                const float *pairs = a + i * a_row + k;
                sum[i][0] = _mm512_dpbf16_ps(sum[i][0], low, (__m512bh)_mm512_set1_ps(pairs[0]));
                sum[i][1] =
                    _mm512_dpbf16_ps(sum[i][1], high, (__m512bh)_mm512_set1_ps(pairs[second_row * a_row]));
            }
        }
        /* Adding to c only now keeps a long sum from rounding each small term away. */
        unrolled_for (int i = 0; i < ROWS; i++) {
            unrolled_for (int j = 0; j < 2; j++) {
                float *to = c + (i + j * second_row) * PANEL + j * second_lane;
                _mm512_store_ps(to, adds ? _mm512_add_ps(_mm512_load_ps(to), sum[i][j]) : sum[i][j]);
                if (halves == 1 && !adds)
                    _mm512_store_ps(to + LANES, _mm512_setzero_ps());
            }
        }
    }
}

static void product(float *c, const float *a, ptrdiff_t a_row, int rows, const float *b, int depth, bool adds,
                    int halves) {
    halves == 2 ? product_of(2, c, a, a_row, rows, b, depth, adds)
                : product_of(1, c, a, a_row, rows, b, depth, adds);
}

const rapt_matrix_unit rapt_matrix_avx512bf16 = {keep_no_state, keep_no_state, product, pair_rows, softmax};
