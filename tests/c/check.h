/* Assertions that hold in every build type, and seeded random numbers. */
#ifndef RAPT_TESTS_CHECK_H
#define RAPT_TESTS_CHECK_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition)                                                                                       \
    ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition), _Exit(1)))

/* From low to high, both included. */
static inline int random_int(int low, int high) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (int)(low + (int64_t)((state >> 32) % (uint64_t)((int64_t)high - low + 1)));
}

#define ONE_OF(...)                                                                                            \
    ((const int[]){__VA_ARGS__}[random_int(0, (int)(sizeof((const int[]){__VA_ARGS__}) / sizeof(int)) - 1)])

#endif
