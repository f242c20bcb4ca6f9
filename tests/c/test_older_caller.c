/* A program compiled against an older header, whose structs end sooner. It has its own frozen copies of them,
 * so it also fails if a field ever moves. Each struct fills an allocation, so that a sanitizer sees a read past
 * its end. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct tensor {
    void *data;
    int64_t dtype, device_type, device_index, ndim, shape[4], strides[4];
} tensor;

typedef struct kvcache_args {
    uint64_t size;
    tensor q, k_cache, v_cache, out, softmax_lse, cache_seqlens;
} kvcache_args;

typedef struct softmax {
    uint64_t size;
    int64_t has_scale;
    double scale;
    int64_t causal;
} softmax;

typedef struct plan {
    uint64_t size;
    const char *provider;
} plan;

typedef struct exec {
    uint64_t size;
    const char *provider;
    plan *query;
} exec;

int rapt_kvcache(const kvcache_args *, const softmax *, const exec *);
const char *rapt_last_error(void);

enum { CPU = 1, FLOAT32 = 3, INT32 = 4 };

static tensor tokens(float *data, int count) {
    return (tensor){data, FLOAT32, CPU, 0, 4, {1, count, 1, 1}, {count, 1, 1, 1}};
}

/* The bytes after the struct are not zero, as on a real stack. */
static void *before_garbage(const void *from, size_t size, size_t garbage) {
    char *copy = malloc(size + garbage);
    if (!copy)
        abort();
    memset(copy, 0xff, size + garbage);
    return memcpy(copy, from, size);
}

static int attends(size_t garbage) {
    float q[] = {1, 1}, k[] = {0, logf(3) / 2, 9}, v[] = {4, 8, NAN}, out[2] = {0};
    int32_t length = 2;
    const kvcache_args given = {sizeof given,
                                tokens(q, 2),
                                tokens(k, 3),
                                tokens(v, 3),
                                tokens(out, 2),
                                {0},
                                {&length, INT32, CPU, 0, 1, {1}, {1}}};
    kvcache_args *a = before_garbage(&given, sizeof *a, garbage);
    softmax *s = before_garbage(&(softmax){sizeof *s, 1, 2.0, 1}, sizeof *s, garbage);
    plan *p = before_garbage(&(plan){sizeof *p, NULL}, sizeof *p, garbage);
    exec *e = before_garbage(&(exec){sizeof *e, "cpu", p}, sizeof *e, garbage);
    int ok = !rapt_kvcache(a, s, e) && strcmp(p->provider, "cpu") == 0 && out[0] == 0;
    e->query = NULL;
    ok = ok && !rapt_kvcache(a, s, e) && out[0] == 4 && fabsf(out[1] - 7) < 1e-5f;
    if (!ok)
        fprintf(stderr, "out is %g and %g, expected 4 and 7. %s\n", out[0], out[1], rapt_last_error());
    free(a), free(s), free(p), free(e);
    return ok;
}

int main(void) {
    return !(attends(0) && attends(4096));
}
