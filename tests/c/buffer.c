#include "buffer.h"

#include "check.h"

#ifdef TEST_CUDA
#include <cuda_runtime_api.h>
const rapt_device test_device = {RAPT_CUDA, 0};
#else
const rapt_device test_device = {RAPT_CPU, 0};
#endif

enum { MAX_TENSORS = 256 };
static rapt_tensor live[MAX_TENSORS];
static int live_count;

bool test_device_exists(void) {
    int count = 1;
#ifdef TEST_CUDA
    if (cudaGetDeviceCount(&count) != cudaSuccess)
        return false;
#endif
    return count > 0;
}

int64_t element_count(const rapt_tensor *t) {
    return t->shape[0] * t->strides[0];
}

static size_t bytes_of(const rapt_tensor *t) {
    return (size_t)(element_count(t) * rapt_dtype_bytes(t->dtype));
}

static rapt_tensor allocate(rapt_tensor t, rapt_device device) {
    t.device = device;
    if (device.type == RAPT_CPU)
        t.data = calloc(bytes_of(&t) + !bytes_of(&t), 1);
#ifdef TEST_CUDA
    else
        CHECK(cudaMalloc(&t.data, bytes_of(&t) + !bytes_of(&t)) == cudaSuccess);
#endif
    CHECK(t.data && live_count < MAX_TENSORS);
    return live[live_count++] = t;
}

rapt_tensor new_tensor(int dtype, int64_t ndim, const int64_t *shape) {
    const rapt_device host = {RAPT_CPU, 0};
    const rapt_tensor t = allocate(rapt_contiguous(NULL, dtype, host, ndim, shape), host);
    for (int i = 0; dtype != RAPT_INT32 && dtype != RAPT_INT64 && i < element_count(&t); i++)
        rapt_encode(t.data, dtype, i, (float)random_int(-256, 256) / 128);
    return t;
}

static rapt_tensor copy(const rapt_tensor *t, rapt_device device) {
    if (t->dtype == RAPT_ABSENT)
        return *t;
    const rapt_tensor moved = allocate(*t, device);
#ifdef TEST_CUDA
    CHECK(cudaMemcpy(moved.data, t->data, bytes_of(t), cudaMemcpyDefault) == cudaSuccess);
#else
    memcpy(moved.data, t->data, bytes_of(t));
#endif
    return moved;
}

rapt_tensor to_device(const rapt_tensor *t) {
    return copy(t, test_device);
}
rapt_tensor to_host(const rapt_tensor *t) {
    return copy(t, (rapt_device){RAPT_CPU, 0});
}

void free_tensors(void) {
    while (live_count) {
        const rapt_tensor *t = &live[--live_count];
        if (t->device.type == RAPT_CPU)
            free(t->data);
#ifdef TEST_CUDA
        else
            CHECK(cudaFree(t->data) == cudaSuccess);
#endif
    }
}
