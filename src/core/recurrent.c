#include "core/recurrent.h"

#include "core/operands.h"
#include "core/operator.h"
#include "core/recurrent_layer.h"
#include "plan/host_rows.h"

#include <float.h>
#include <inttypes.h>
#include <stdlib.h>

static bool lower_tokens(rapt_checker *c, rapt_recurrent *p, const rapt_recurrent_tensors *a) {
    const rapt_recurrent_words *words = a->words;
    const bool packed = rapt_given(a->requests.cu_seqlens);
    const rapt_shape shape = {words->keys[packed], packed ? 3 : 4, {RAPT_ANY, RAPT_ANY, RAPT_ANY, RAPT_ANY}};
    const char *values = words->values[packed];
    const int last = shape.ndim - 1;
    rapt_expect(c, words->q, a->q, RAPT_FLOAT_TYPES, shape, RAPT_VECTORS);
    rapt_expect_head_size(c, words->q, a->q, RAPT_MAX_STATE_SIZE);
    if (!rapt_expect_row_count(c, words->q, a->q))
        return false;
    const unsigned type = RAPT_TYPE(a->q->dtype);
    rapt_expect(c, words->k, a->k, type, rapt_shape_like(a->q, shape.layout, a->q->shape[last]), RAPT_VECTORS);
    rapt_shape of_v = rapt_shape_like(a->q, values, RAPT_ANY);
    const int64_t key_heads = of_v.sizes[last - 1];
    of_v.sizes[last - 1] = words->may_group ? RAPT_ANY : key_heads;
    rapt_expect(c, words->v, a->v, type, of_v, RAPT_VECTORS);
    rapt_expect_head_size(c, words->v, a->v, RAPT_MAX_STATE_SIZE);
    if (!rapt_expect_row_count(c, words->v, a->v))
        return false;
    p->batch = packed ? rapt_expect_offsets(c, "cu_seqlens", a->requests.cu_seqlens) : (int32_t)a->q->shape[0];
    if (!rapt_expect(c, "out", a->out, type, rapt_shape_like(a->v, values, a->v->shape[last]),
                     RAPT_VECTORS | RAPT_WRITTEN))
        return false;
    p->tokens = (rapt_tokens){rapt_indices_of(a->requests.cu_seqlens), (int32_t)a->q->shape[last - 2]};
    p->heads = (int32_t)a->v->shape[last - 1];
    p->group = key_heads ? p->heads / (int32_t)key_heads : 0;
    p->dim = (int32_t)a->q->shape[last];
    p->dim_v = (int32_t)a->v->shape[last];
    p->q = rapt_vectors_of(a->q);
    p->k = rapt_vectors_of(a->k);
    p->v = rapt_vectors_of(a->v);
    p->out = rapt_vectors_of(a->out);
    rapt_require(c, p->group * key_heads == p->heads, "%s has %d heads, expected a multiple of %s's %d",
                 words->v, p->heads, words->q, (int)key_heads);
    return rapt_require(c, p->heads > 0 && (int64_t)p->batch * p->heads <= RAPT_MAX_SIZE / 8,
                        "%s has %d heads in %d requests, expected 1 or more, and at most %d in all",
                        words->may_group ? words->v : words->q, p->heads, p->batch, RAPT_MAX_SIZE / 8);
}

void rapt_lower_state(rapt_checker *c, rapt_recurrent *p, const rapt_tensor *state) {
    rapt_pool *pool = &p->pool;
    pool->state = rapt_view_of(state, 0, 2, 1);
    pool->slots = (int32_t)state->shape[0];
    pool->transposed = pool->slots && p->dim_v > 1 && state->strides[3] != 1;
    pool->column = (pool->transposed ? state->strides[3] : 1) * rapt_dtype_bytes(state->dtype);
    rapt_require(c, !pool->transposed || p->dim == 1 || state->strides[2] == 1,
                 "state has strides %" PRId64 " and %" PRId64
                 " in its last two dimensions, expected one to be 1 (contiguous)",
                 state->strides[2], state->strides[3]);
}

rapt_indices rapt_lower_token_indices(rapt_checker *c, const rapt_recurrent *p, const char *name,
                                      const rapt_tensor *t) {
    const rapt_shape shape = p->tokens.offsets.width ? (rapt_shape){"[total]", 1, {p->tokens.count}}
                                                     : (rapt_shape){"[B, T]", 2, {p->batch, p->tokens.count}};
    return rapt_given(t) && rapt_expect(c, name, t, RAPT_INDEX_TYPES, shape, 0) ? rapt_token_indices_of(t)
                                                                                : (rapt_indices){0};
}

bool rapt_lower_slots(rapt_checker *c, rapt_recurrent *p, const rapt_request_tensors *a) {
    const rapt_shape requests = {"[B]", 1, {p->batch}};
    rapt_expect(c, "initial_state_indices", a->sources, RAPT_INDEX_TYPES, requests, 0);
    rapt_expect(c, "final_state_indices", a->destinations, RAPT_INDEX_TYPES, requests, 0);
    rapt_require(c, !rapt_given(a->checkpoints) || p->batch <= RAPT_MAX_CHECKPOINT_BATCH,
                 "checkpoint_indices is given for %d requests, expected at most %d", p->batch,
                 RAPT_MAX_CHECKPOINT_BATCH);
    p->pool.checkpoints = rapt_lower_token_indices(c, p, "checkpoint_indices", a->checkpoints);
    if (!c->status)
        p->pool.sources = rapt_indices_of(a->sources), p->pool.destinations = rapt_indices_of(a->destinations);
    return !c->status;
}

bool rapt_lower_recurrent(rapt_checker *c, rapt_recurrent *p, const rapt_recurrent_tensors *a, double scale) {
    if (!lower_tokens(c, p, a) ||
        !rapt_expect(c, "state", a->state, RAPT_TYPE(RAPT_FLOAT32) | RAPT_TYPE(p->q.dtype),
                     (rapt_shape){a->words->state, 4, {RAPT_ANY, p->heads, p->dim, p->dim_v}}, RAPT_WRITTEN))
        return false;
    rapt_lower_state(c, p, a->state);
    rapt_lower_slots(c, p, &a->requests);
    p->scale = scale;
    return rapt_require(c, fabs(scale) <= FLT_MAX, "scale is %g, expected a finite float32", scale);
}

rapt_needs rapt_recurrent_needs(const rapt_problem *problem) {
    const rapt_recurrent *p = &problem->recurrent;
    return rapt_sized_needs(p->q.dtype, p->dim, p->dim_v, p->heads, p->heads / p->group,
                            rapt_recurrent_features(p));
}

void rapt_recurrent_example(const rapt_needs *n, rapt_problem *problem) {
    problem->recurrent =
        (rapt_recurrent){1,
                         (int32_t)n->heads,
                         (int32_t)n->head_size,
                         (int32_t)n->value_size,
                         .q.dtype = (int32_t)n->dtype,
                         .tokens.count = 1,
                         .pool = {.state.dtype = RAPT_FLOAT32,
                                  .checkpoints.width = n->features & RAPT_FEATURE_CHECKPOINTS ? 4 : 0,
                                  .transposed = n->features & RAPT_FEATURE_TRANSPOSED_STATE},
                         .group = 1,
                         .gates.erases = problem->op == RAPT_OP_GATED_DELTA_RULE};
    rapt_layer_example(n, problem);
}

/* A slot that a request names. Of those for one slot, the sources come last. */
typedef struct use {
    int32_t slot, request;
    enum { CHECKPOINT, DESTINATION, SOURCE } role;
} use;

static int by_slot(const void *first, const void *second) {
    const use *a = first, *b = second;
    return a->slot != b->slot   ? a->slot - b->slot
           : a->role != b->role ? (int)a->role - (int)b->role
                                : a->request - b->request;
}

/* Checks each slot's range, and counts the uses; lists them too unless `uses` is null. Returns -1 on a fault.
 */
static int64_t list_uses(const rapt_recurrent *p, use *uses, rapt_fault *fault) {
    int64_t count = 0;
    for (int b = 0; b < p->batch; b++) {
        rapt_request r;
        if (!rapt_resolve_request(p, b, &r, fault))
            return -1;
        for (int i = -2; i < (p->pool.checkpoints.width ? r.length : 0); i++) {
            const int64_t slot = i == -2   ? r.source
                                 : i == -1 ? r.destination
                                           : rapt_checkpoint(p, b, r.start + i);
            if (!rapt_within(fault, RAPT_FAULT_CHECKPOINT, slot, -1, p->pool.slots - 1))
                return -1;
            if (uses && slot >= 0)
                uses[count] = (use){(int32_t)slot, b, i == -2 ? SOURCE : i == -1 ? DESTINATION : CHECKPOINT};
            count += slot >= 0;
        }
    }
    return count;
}

/* Sorting spares a comparison of every pair of requests. */
static bool writers_are_alone(use *uses, int64_t count, rapt_fault *fault) {
    qsort(uses, (size_t)count, sizeof *uses, by_slot);
    for (const use *first = uses, *next = uses; next < uses + count; next++) {
        first = first->slot == next->slot ? first : next;
        if (first->role != SOURCE && first->request != next->request)
            return rapt_shared_slot(fault, first->request, first->slot, next->request,
                                    first->role == CHECKPOINT);
    }
    return true;
}

static rapt_status fail_request(const rapt_recurrent *p, rapt_fault *fault) {
    rapt_name_fault(p, fault);
    return rapt_fail_fault(fault);
}

rapt_status rapt_check_requests(const rapt_problem *problem) {
    const rapt_recurrent *p = &problem->recurrent;
    rapt_fault fault;
    const int64_t count = list_uses(p, NULL, &fault);
    if (count < 0)
        return fail_request(p, &fault);
    use *uses = malloc(((size_t)count + 1) * sizeof *uses);
    if (!uses)
        return rapt_fail(RAPT_ERROR_RUNTIME, "could not allocate memory to check %d requests", p->batch);
    const bool legal = writers_are_alone(uses, list_uses(p, uses, &fault), &fault);
    free(uses);
    return legal ? rapt_check_layer(p) : fail_request(p, &fault);
}

void rapt_fetch_requests(rapt_job_builder *b) {
    rapt_recurrent *p = &b->problem.recurrent;
    rapt_fetch(b, &p->tokens.offsets, p->batch + 1, 1, 0);
    rapt_fetch(b, &p->pool.sources, p->batch, 1, 0);
    rapt_fetch(b, &p->pool.destinations, p->batch, 1, 0);
    rapt_fetch(b, &p->pool.checkpoints, rapt_outer_count(&p->tokens, p->batch), p->tokens.count, 0);
}

void rapt_describe_requests(rapt_job_builder *b) {
    const rapt_recurrent *p = &b->problem.recurrent;
    rapt_job *job = &b->job;
    const int outer = rapt_outer_count(&p->tokens, p->batch), tokens = p->tokens.count;
    const rapt_view by_head = {p->pool.state.data, p->pool.state.outer, p->pool.state.head, p->pool.state.token,
                               p->pool.state.dtype};
    job->q = rapt_job_rows(b, p->q, outer, tokens, p->heads / p->group, p->dim);
    job->k = rapt_job_rows(b, p->k, outer, tokens, p->heads / p->group, p->dim);
    job->v = rapt_job_rows(b, p->v, outer, tokens, p->heads, p->dim_v);
    job->out = rapt_job_rows(b, p->out, outer, tokens, p->heads, p->dim_v);
    job->state = rapt_job_rows(b, by_head, p->pool.slots, p->heads, p->dim, p->dim_v);
    job->state.strides[3] = p->pool.column / rapt_dtype_bytes(p->pool.state.dtype);
    job->scale = p->scale;
    const rapt_range owned = rapt_owned_tokens(&p->tokens, p->batch);
    job->covered = owned.end - owned.begin == tokens;

    rapt_recurrence *requests = rapt_job_array(b, p->batch, sizeof *requests);
    int32_t *checkpoints =
        p->pool.checkpoints.width ? rapt_job_array(b, (int64_t)outer * tokens, sizeof *checkpoints) : NULL;
    for (int i = 0; checkpoints && i < outer * tokens; i++)
        checkpoints[i] = i % tokens >= owned.begin && i % tokens < owned.end
                             ? (int32_t)rapt_checkpoint(p, i / tokens, i % tokens)
                             : -1;
    job->checkpoints = checkpoints;
    job->request_count = p->batch;
    job->requests = requests;
    for (int i = 0; requests && i < p->batch; i++) {
        const rapt_request r = rapt_request_at(p, i);
        requests[i] =
            (rapt_recurrence){p->tokens.offsets.width ? 0 : i, r.start, r.length, r.source, r.destination};
    }
}
