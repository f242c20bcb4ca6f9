#include "core/overlap.h"

#include <stdlib.h>

enum { SEARCH_STEPS = 4096 };
#define MAX_SPAN (INT64_C(1) << 56)

/* The sums of stride[i] * x[i] with 0 <= x[i] <= most[i]. Strides are positive, distinct and falling. */
typedef struct lattice {
    int count;
    int64_t stride[2 * RAPT_MAX_DIMS + 1], most[2 * RAPT_MAX_DIMS + 1];
} lattice;

static void add_term(lattice *l, int64_t stride, int64_t most) {
    if (!stride || !most)
        return;
    int at = 0;
    while (at < l->count && l->stride[at] > stride)
        at++;
    if (at < l->count && l->stride[at] == stride) {
        l->most[at] += most;
        return;
    }
    for (int i = l->count++; i > at; i--) {
        l->stride[i] = l->stride[i - 1];
        l->most[i] = l->most[i - 1];
    }
    l->stride[at] = stride;
    l->most[at] = most;
}

static void add_tensor(lattice *l, const rapt_tensor *t) {
    const int bytes = rapt_dtype_bytes(t->dtype);
    add_term(l, 1, bytes - 1);
    for (int i = 0; i < t->ndim; i++)
        if (t->shape[i] > 1)
            add_term(l, llabs(t->strides[i]) * bytes, t->shape[i] - 1);
}

static bool reaches(const lattice *l, int term, int64_t target, int *steps) {
    if (term == l->count)
        return target == 0;
    int64_t rest = 0;
    for (int i = term + 1; i < l->count; i++)
        rest += l->stride[i] * l->most[i];
    const int64_t stride = l->stride[term];
    int64_t x = target / stride < l->most[term] ? target / stride : l->most[term];
    for (; x >= 0 && target - x * stride <= rest && --*steps > 0; x--)
        if (reaches(l, term + 1, target - x * stride, steps))
            return true;
    return false;
}

bool rapt_extent_of(const rapt_tensor *t, rapt_extent *extent) {
    const int64_t bytes = rapt_dtype_bytes(t->dtype);
    int64_t below = 0, above = bytes - 1;
    for (int i = 0; i < t->ndim; i++) {
        int64_t span;
        if (__builtin_mul_overflow(t->strides[i], (t->shape[i] - 1) * bytes, &span) || span > MAX_SPAN ||
            span < -MAX_SPAN)
            return false;
        *(span < 0 ? &below : &above) += llabs(span);
    }
    const uint64_t at = (uintptr_t)t->data;
    return !__builtin_sub_overflow(at, below, &extent->first) &&
           !__builtin_add_overflow(at, above, &extent->last);
}

/* Counting up from a's first byte and down from b's last, a shared byte is a sum that covers the distance. */
bool rapt_overlap(const rapt_tensor *a, const rapt_tensor *b) {
    rapt_extent of_a, of_b;
    if (!rapt_extent_of(a, &of_a) || !rapt_extent_of(b, &of_b) || of_a.last < of_b.first ||
        of_b.last < of_a.first)
        return false;
    lattice l = {0};
    add_tensor(&l, a);
    add_tensor(&l, b);
    int steps = SEARCH_STEPS;
    return reaches(&l, 0, (int64_t)(of_b.last - of_a.first), &steps);
}

/* Two elements that collide first differ in some dimension; there, one of them can be taken to have index 0. */
bool rapt_overlaps_itself(const rapt_tensor *t) {
    int64_t reach = 1; /* the usual case: each stride steps over all the later dimensions */
    for (int64_t i = t->ndim - 1; i >= 0 && reach; i--)
        if (t->shape[i] > 1)
            reach = t->strides[i] >= reach ? reach + t->strides[i] * (t->shape[i] - 1) : 0;
    if (reach)
        return false;
    rapt_tensor head = *t;
    for (int i = 0; i < t->ndim; i++) {
        if (t->shape[i] == 1)
            continue;
        rapt_tensor tail = head;
        tail.data = (char *)t->data + t->strides[i] * rapt_dtype_bytes(t->dtype);
        tail.shape[i]--;
        head.shape[i] = 1;
        if (rapt_overlap(&head, &tail))
            return true;
    }
    return false;
}
