/* Test tensors, each in an allocation of exactly its size, so that a sanitizer sees any overrun. */
#ifndef RAPT_TESTS_BUFFER_H
#define RAPT_TESTS_BUFFER_H

#include "plan/format.h"

#define SHAPE(...)                                                                                             \
    (int64_t)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), (int64_t[]) {                               \
        __VA_ARGS__                                                                                            \
    }

/* The device under test: a GPU if built with TEST_CUDA, otherwise the CPU. */
extern const rapt_device test_device;
bool test_device_exists(void);

int64_t element_count(const rapt_tensor *t);

/* On the host. Floats are random, from -2 to 2, and integers 0. */
rapt_tensor new_tensor(int dtype, int64_t ndim, const int64_t *shape);

/* A copy on the device under test, or back on the host. */
rapt_tensor to_device(const rapt_tensor *t);
rapt_tensor to_host(const rapt_tensor *t);

void free_tensors(void);

#endif
