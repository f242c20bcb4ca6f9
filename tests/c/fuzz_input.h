/* Numbers and tensors from the fuzzer's bytes, which now and then spoil one. */
#pragma once

#include "check.h"
#include "plan/format.h"

enum { MAX_TENSORS = 48, MAX_ELEMENTS = 1 << 16 };
enum { RARE = 254 }; /* a byte from here on spoils something */

static const uint8_t *input, *input_end;
static struct {
    char *memory, *before;
    size_t bytes;
} buffers[MAX_TENSORS];
static int buffer_count;
static bool is_huge; /* some tensor has no memory, so the call may only be validated */

static inline int byte(void) {
    return input < input_end ? *input++ : 0;
}

static inline int below(int count) {
    return count > 256 ? (byte() << 8 | byte()) % count : count > 0 ? byte() % count : 0;
}

#define PICK(...) ((const int[]){__VA_ARGS__})[below(sizeof((int[]){__VA_ARGS__}) / sizeof(int))]

static inline int64_t wild(int64_t value) {
    static const int64_t edges[] = {0,
                                    -1,
                                    -2,
                                    65,
                                    257,
                                    577,
                                    65536,
                                    RAPT_MAX_SIZE,
                                    RAPT_MAX_SIZE + 1,
                                    INT32_MAX,
                                    INT32_MIN,
                                    INT64_C(1) << 32,
                                    INT64_C(1) << 61,
                                    INT64_MAX,
                                    INT64_MIN};
    const int kind = below(2 * sizeof edges / sizeof *edges);
    return kind % 2 ? edges[kind / 2] : (int64_t)((uint64_t)value + (uint64_t)PICK(-1, 1, 2, 16));
}

static inline int64_t spoiled(int64_t value) {
    return byte() < RARE ? value : wild(value);
}

static inline double real(double value) {
    static const double edges[] = {0, -1, 1e-45, 1e-300, 3e38, 1e300, INFINITY, -INFINITY, NAN};
    return byte() < RARE - 16 ? value : edges[below(sizeof edges / sizeof *edges)];
}

static inline void give_memory(rapt_tensor *t) {
    double lowest = 0, highest = 0, elements = 1;
    for (int i = 0; i < t->ndim && i < RAPT_MAX_DIMS; i++) {
        *(t->strides[i] < 0 ? &lowest : &highest) += (double)t->strides[i] * ((double)t->shape[i] - 1);
        elements *= t->shape[i] < 0 ? INFINITY : fmax((double)t->shape[i], 1);
    }
    const bool fits = elements <= MAX_ELEMENTS && highest - lowest <= 4 * MAX_ELEMENTS;
    bool is_empty = false;
    for (int i = 0; i < t->ndim && i < RAPT_MAX_DIMS; i++)
        is_empty |= t->shape[i] == 0;
    is_huge |= !fits;
    const int width = rapt_dtype_bytes(t->dtype);
    const size_t bytes = fits && !is_empty ? (size_t)(highest - lowest + 1) * (size_t)width : 0;
    char *memory = malloc(bytes + !bytes);
    CHECK(memory && buffer_count < MAX_TENSORS);
    memset(memory, PICK(0x3c, 0x3c, 0x3c, 0x00, 0xbb, 0x7b, 0xff), bytes);
    buffers[buffer_count].memory = memory;
    buffers[buffer_count++].bytes = bytes;
    t->data = byte() == 255 ? NULL : memory - (bytes ? (ptrdiff_t)lowest * width : 0);
}

/* Its dimensions lie in memory in any order, with gaps, and forwards or backwards. */
static inline rapt_tensor make(int dtype, int ndim, const int64_t *shape) {
    rapt_tensor t = {.dtype = byte() == 255 ? below(14) - 1 : dtype, .device = {RAPT_CPU, 0}, .ndim = ndim};
    const int layout = byte(), turn = layout % 4;
    uint64_t stride = 1;
    for (int n = 0; n < ndim; n++) {
        const int i = n ? ndim - 2 - (n - 1 + turn) % (ndim - 1) : ndim - 1;
        t.shape[i] = byte() == 255 ? wild(shape[i]) : shape[i];
        t.strides[i] = (int64_t)(n && layout >> (2 + n) & 1 && layout > 200 ? -stride : stride);
        t.strides[i] = byte() == 255 ? wild(t.strides[i]) : t.strides[i];
        stride *= (uint64_t)t.shape[i] + (layout % 7 == 1);
    }
    t.ndim = byte() == 255 ? below(8) - 1 : ndim;
    give_memory(&t);
    return t;
}

static inline rapt_tensor without_last_axis(rapt_tensor t) {
    t.ndim -= t.ndim > 0;
    give_memory(&t); /* that axis may have had size 0 */
    return t;
}

#define TENSOR(dtype, ...)                                                                                     \
    make(dtype, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t), (const int64_t[]){__VA_ARGS__})
#define MAYBE(tensor) (byte() % 3 == 1 ? (tensor) : (rapt_tensor){0})

/* Values from `low` to `high`, or with `step` rising from `low` to at most `high`. */
static inline rapt_tensor filled(rapt_tensor t, int low, int high, int step) {
    if (!t.data || !buffers[buffer_count - 1].bytes || (t.dtype != RAPT_INT32 && t.dtype != RAPT_INT64) ||
        t.ndim < 1 || t.ndim > RAPT_MAX_DIMS)
        return t;
    int64_t count = 1;
    for (int i = 0; i < t.ndim; i++)
        count *= t.shape[i];
    for (int64_t n = 0, rising = low; n < count; n++) {
        int64_t at = 0;
        for (int64_t i = t.ndim - 1, rest = n; i >= 0; rest /= t.shape[i--])
            at += rest % t.shape[i] * t.strides[i];
        const int64_t value = spoiled(step ? rising : low + below(high - low + 1));
        rising = rapt_min((int)rising + below(step + 1), high);
        if (t.dtype == RAPT_INT64)
            ((int64_t *)t.data)[at] = value;
        else
            ((int32_t *)t.data)[at] = (int32_t)value;
    }
    return t;
}

#define INDICES(low, high, ...) filled(TENSOR(PICK(RAPT_INT32, RAPT_INT64), __VA_ARGS__), low, high, 0)
#define OFFSETS(batch, most)                                                                                   \
    filled(TENSOR(PICK(RAPT_INT32, RAPT_INT64), (batch) + 1), 0, (batch) * (most), most)
