/* The overlap proofs against marking every byte. */
#include "check.h"
#include "core/overlap.h"

#include <string.h>

enum { BYTES = 4096 };
static _Alignas(4) unsigned char memory[BYTES];

static rapt_tensor random_tensor(void) {
    rapt_tensor t = {.dtype = ONE_OF(RAPT_FLOAT16, RAPT_FLOAT32), .ndim = 3};
    t.data = memory + BYTES / 2 + random_int(-20, 20) * rapt_dtype_bytes(t.dtype);
    for (int i = 0; i < 3; i++) {
        t.shape[i] = random_int(1, 4);
        t.strides[i] = ONE_OF(1, random_int(-6, 6), random_int(-40, 40));
    }
    return t;
}

/* Sets `mark` in the tensor's bytes, and returns the marks that it met there. */
static int paint(const rapt_tensor *t, int mark) {
    const int bytes = rapt_dtype_bytes(t->dtype);
    int met = 0;
    for (int64_t i = 0; i < t->shape[0] * t->shape[1] * t->shape[2] * bytes; i++) {
        int64_t at = i % bytes, rest = i / bytes;
        for (int dim = 0; dim < 3; rest /= t->shape[dim++])
            at += rest % t->shape[dim] * t->strides[dim] * bytes;
        met |= ((unsigned char *)t->data)[at];
        ((unsigned char *)t->data)[at] |= (unsigned char)mark;
    }
    return met;
}

int main(void) {
    for (int round = 0; round < 20000; round++) {
        const rapt_tensor a = random_tensor(), b = random_tensor();
        memset(memory, 0, sizeof memory);
        CHECK(rapt_overlaps_itself(&a) == (paint(&a, 1) != 0));
        CHECK(rapt_overlap(&a, &b) == (paint(&b, 2) & 1));
    }
    return 0;
}
