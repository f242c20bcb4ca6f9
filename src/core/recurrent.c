#include "core/recurrent.h"

#include "core/operands.h"
#include "plan/host_rows.h"

#include <float.h>
#include <stdlib.h>

static bool lower_tokens(rapt_checker *c, rapt_recurrent *p, const rapt_recurrent_tensors *a) {
    const bool packed = rapt_given(a->cu_seqlens);
    const rapt_shape shape = {
        packed ? "[total, H, Dk]" : "[B, T, H, Dk]", packed ? 3 : 4, {RAPT_ANY, RAPT_ANY, RAPT_ANY, RAPT_ANY}};
    const char *values = packed ? "[total, H, Dv]" : "[B, T, H, Dv]";
    const int last = shape.ndim - 1;
    rapt_expect(c, "q", a->q, RAPT_FLOAT_TYPES, shape, RAPT_VECTORS);
    rapt_expect_head_size(c, "q", a->q, RAPT_MAX_STATE_SIZE);
    if (!rapt_expect_row_count(c, "q", a->q))
        return false;
    const unsigned type = RAPT_TYPE(a->q->dtype);
    rapt_expect(c, "k", a->k, type, rapt_shape_like(a->q, shape.layout, a->q->shape[last]), RAPT_VECTORS);
    rapt_expect(c, "v", a->v, type, rapt_shape_like(a->q, values, RAPT_ANY), RAPT_VECTORS);
    rapt_expect_head_size(c, "v", a->v, RAPT_MAX_STATE_SIZE);
    p->batch = packed ? rapt_expect_offsets(c, "cu_seqlens", a->cu_seqlens) : (int32_t)a->q->shape[0];
    if (!rapt_expect(c, "out", a->out, type, rapt_shape_like(a->q, values, a->v->shape[last]),
                     RAPT_VECTORS | RAPT_WRITTEN))
        return false;
    p->tokens = (rapt_tokens){rapt_indices_of(a->cu_seqlens), (int32_t)a->q->shape[last - 2]};
    p->heads = (int32_t)a->q->shape[last - 1];
    p->dim = (int32_t)a->q->shape[last];
    p->dim_v = (int32_t)a->v->shape[last];
    p->q = rapt_vectors_of(a->q);
    p->k = rapt_vectors_of(a->k);
    p->v = rapt_vectors_of(a->v);
    p->out = rapt_vectors_of(a->out);
    return rapt_require(c, p->heads > 0 && (int64_t)p->batch * p->heads <= RAPT_MAX_SIZE / 8,
                        "q has %d heads in %d requests, expected 1 or more, and at most %d in all", p->heads,
                        p->batch, RAPT_MAX_SIZE / 8);
}

bool rapt_lower_recurrent(rapt_checker *c, rapt_recurrent *p, const rapt_recurrent_tensors *a, double scale) {
    if (!lower_tokens(c, p, a))
        return false;
    const rapt_shape requests = {"[B]", 1, {p->batch}};
    rapt_expect(c, "state", a->state, RAPT_TYPE(RAPT_FLOAT32) | RAPT_TYPE(p->q.dtype),
                (rapt_shape){"[slots, H, Dk, Dv]", 4, {RAPT_ANY, p->heads, p->dim, p->dim_v}},
                RAPT_VECTORS | RAPT_WRITTEN);
    rapt_expect(c, "initial_state_indices", a->sources, RAPT_INDEX_TYPES, requests, 0);
    rapt_expect(c, "final_state_indices", a->destinations, RAPT_INDEX_TYPES, requests, 0);
    if (!rapt_require(c, fabs(scale) <= FLT_MAX, "scale is %g, expected a finite float32", scale))
        return false;
    p->scale = scale;
    p->pool = (rapt_pool){rapt_view_of(a->state, 0, 2, 1), (int32_t)a->state->shape[0],
                          rapt_indices_of(a->sources), rapt_indices_of(a->destinations)};
    return true;
}

void rapt_recurrent_example(const rapt_needs *n, rapt_problem *problem) {
    problem->recurrent = (rapt_recurrent){1,
                                          (int32_t)n->heads,
                                          (int32_t)n->head_size,
                                          (int32_t)n->value_size,
                                          .q.dtype = (int32_t)n->dtype,
                                          .tokens.count = 1,
                                          .pool.state.dtype = RAPT_FLOAT32};
}

typedef struct writer {
    int32_t slot, request;
} writer;

static int by_slot(const void *a, const void *b) {
    return ((const writer *)a)->slot - ((const writer *)b)->slot;
}

/* `writers` has room for the batch. Sorting them spares a comparison of every pair of requests. */
static bool requests_are_legal(const rapt_recurrent *p, writer *writers, rapt_fault *fault) {
    rapt_request r;
    for (int b = 0; b < p->batch; b++) {
        if (!rapt_resolve_request(p, b, &r, fault))
            return false;
        writers[b] = (writer){r.destination, b};
    }
    qsort(writers, (size_t)p->batch, sizeof *writers, by_slot);
    for (int b = 0; b < p->batch; b++) {
        rapt_resolve_request(p, b, &r, fault);
        const writer named[] = {{r.destination, b}, {r.source, b}};
        for (int i = 0; i < 2; i++) {
            const writer *other = bsearch(&named[i], writers, (size_t)p->batch, sizeof *writers, by_slot);
            if (other && !rapt_slots_are_apart(p, &r, other->request, fault))
                return false;
        }
    }
    return true;
}

rapt_status rapt_check_requests(const rapt_problem *problem) {
    const rapt_recurrent *p = &problem->recurrent;
    writer *writers = malloc(((size_t)p->batch + 1) * sizeof *writers);
    if (!writers)
        return rapt_fail(RAPT_ERROR_RUNTIME, "could not allocate memory to check %d requests", p->batch);
    rapt_fault fault;
    const bool legal = requests_are_legal(p, writers, &fault);
    free(writers);
    return legal ? RAPT_OK : rapt_fail_fault(&fault);
}

void rapt_fetch_requests(rapt_job_builder *b) {
    rapt_recurrent *p = &b->problem.recurrent;
    rapt_fetch(b, &p->tokens.offsets, p->batch + 1, 1, 0);
    rapt_fetch(b, &p->pool.sources, p->batch, 1, 0);
    rapt_fetch(b, &p->pool.destinations, p->batch, 1, 0);
}

void rapt_describe_requests(rapt_job_builder *b) {
    const rapt_recurrent *p = &b->problem.recurrent;
    rapt_job *job = &b->job;
    const int outer = rapt_outer_count(&p->tokens, p->batch), tokens = p->tokens.count;
    const rapt_view by_head = {p->pool.state.data, p->pool.state.outer, p->pool.state.head, p->pool.state.token,
                               p->pool.state.dtype};
    job->q = rapt_job_rows(b, p->q, outer, tokens, p->heads, p->dim);
    job->k = rapt_job_rows(b, p->k, outer, tokens, p->heads, p->dim);
    job->v = rapt_job_rows(b, p->v, outer, tokens, p->heads, p->dim_v);
    job->out = rapt_job_rows(b, p->out, outer, tokens, p->heads, p->dim_v);
    job->state = rapt_job_rows(b, by_head, p->pool.slots, p->heads, p->dim, p->dim_v);
    job->scale = p->scale;
    const rapt_range owned = rapt_owned_tokens(&p->tokens, p->batch);
    job->covered = owned.end - owned.begin == tokens;

    rapt_recurrence *requests = rapt_job_array(b, p->batch, sizeof *requests);
    job->request_count = p->batch;
    job->requests = requests;
    for (int i = 0; requests && i < p->batch; i++) {
        const rapt_request r = rapt_request_at(p, i);
        requests[i] =
            (rapt_recurrence){p->tokens.offsets.width ? 0 : i, r.start, r.length, r.source, r.destination};
    }
}
