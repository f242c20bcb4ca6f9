/* Vectors of four floats, which the compiler maps to whatever the baseline of the target has. */
#include "plan/element.h"

enum { LANES = 4 };
typedef float vec __attribute__((vector_size(16)));
typedef int32_t ivec __attribute__((vector_size(16)));
typedef uint32_t uvec __attribute__((vector_size(16)));

static inline vec splat(float x) {
    return (vec){x, x, x, x};
}
static inline vec madd(vec a, vec b, vec c) {
    return a * b + c;
}

/* b, if a is NaN. */
static inline vec vmax(vec a, vec b) {
    return (vec)(((a > b) & (ivec)a) | (~(a > b) & (ivec)b));
}

static inline vec load_half(const uint16_t *h) {
    return (vec){rapt_widen_half(h[0]), rapt_widen_half(h[1]), rapt_widen_half(h[2]), rapt_widen_half(h[3])};
}

static inline vec load_bfloat(const uint16_t *h) {
    return (vec)((uvec){h[0], h[1], h[2], h[3]} << 16);
}

/* totals[i] is the sum of x[i]'s lanes. */
static inline void sum8(float *totals, const vec *x) {
    for (int i = 0; i < 8; i++)
        totals[i] = (x[i][0] + x[i][1]) + (x[i][2] + x[i][3]);
}

#include "cpu/simd/kernels.h"

const rapt_simd rapt_simd_portable = {.name = "portable", KERNELS};
