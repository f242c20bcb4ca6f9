/* Division by a number that is fixed for a call, as one multiplication. */
#ifndef RAPT_PLAN_DIVIDE_H
#define RAPT_PLAN_DIVIDE_H

#include "plan/problem.h"

/* For 1 <= d < 2^31. */
static inline rapt_divisor rapt_divisor_of(int d) {
    rapt_divisor divisor = {0, 31};
    while ((UINT64_C(1) << (divisor.shift - 31)) < (uint64_t)d)
        divisor.shift++;
    divisor.multiplier = (uint32_t)(((UINT64_C(1) << divisor.shift) + (uint64_t)d - 1) / (uint64_t)d);
    return divisor;
}

/* Exact for 0 <= n < 2^31. */
RAPT_SHARED int rapt_divide(int n, rapt_divisor divisor) {
    return (int)(((uint64_t)(uint32_t)n * divisor.multiplier) >> divisor.shift);
}

#endif
