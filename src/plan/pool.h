/* Reads and checks what the index tensors say about one request of a recurrent operator. */
#ifndef RAPT_PLAN_POOL_H
#define RAPT_PLAN_POOL_H

#include "plan/element.h"
#include "plan/sequence.h"

/* exp(-slope) is 0 long before this, and unlike infinity it can be multiplied by a distance of 0. */
#define RAPT_MAX_SLOPE 1e4f

/* A token's decay, as a sum: a state becomes whole * S + (rest * S + k v). Near 1 a single float would be off
 * by a large part of the slope, and that error would be raised to the power of the length. */
typedef struct rapt_decay {
    float whole, rest;
} rapt_decay;

RAPT_SHARED rapt_decay rapt_decay_of(float slope) {
    const bool is_slow = slope < 0.5f;
    const rapt_decay decay = {is_slow ? 1 : expf(-slope), is_slow ? expm1f(-slope) : 0};
    return decay;
}

typedef struct rapt_request {
    int32_t index;
    int32_t start, length;       /* of its tokens */
    int32_t source, destination; /* -1: none */
} rapt_request;

/* Returns false on a fault. A faulted request has no slots; it keeps its tokens unless cu_seqlens is the fault.
 */
RAPT_SHARED bool rapt_resolve_request(const rapt_recurrent *p, int b, rapt_request *r, rapt_fault *fault) {
    const int64_t source = rapt_index(&p->pool.sources, b, 0),
                  destination = rapt_index(&p->pool.destinations, b, 0);
    r->index = fault->sequence = b;
    r->start = r->length = 0;
    r->source = r->destination = -1;
    if (!rapt_read_tokens(&p->tokens, b, RAPT_FAULT_TOKEN_OFFSETS, &r->start, &r->length, fault) ||
        !rapt_within(fault, RAPT_FAULT_SOURCE, source, -1, p->pool.slots - 1) ||
        !rapt_within(fault, RAPT_FAULT_DESTINATION, destination, -1, p->pool.slots - 1))
        return false;
    r->source = (int32_t)source;
    r->destination = (int32_t)destination;
    return true;
}

/* The slot for the state after a token, which counts along the token axis; or -1. Unchecked. */
RAPT_SHARED int64_t rapt_checkpoint(const rapt_recurrent *p, int b, int token) {
    return p->pool.checkpoints.width ? rapt_index(&p->pool.checkpoints, b, token) : -1;
}

RAPT_SHARED char *rapt_state_at(const rapt_pool *pool, int slot, int head, int row, int column) {
    return rapt_at(&pool->state, slot, row, head) + column * pool->column;
}

/* The fault of a destination, or a checkpoint, that another request also names. Always false. */
RAPT_SHARED bool rapt_shared_slot(rapt_fault *fault, int writer, int64_t slot, int other, bool is_checkpoint) {
    fault->kind = is_checkpoint ? RAPT_FAULT_SHARED_CHECKPOINT : RAPT_FAULT_SHARED_SLOT;
    fault->sequence = writer;
    fault->value = slot;
    fault->low = fault->high = other;
    return false;
}

/* Whether neither of two requests writes a slot that the other names. */
RAPT_SHARED bool rapt_slots_are_apart(const rapt_recurrent *p, const rapt_request *r, int other,
                                      rapt_fault *fault) {
    const int64_t source = rapt_index(&p->pool.sources, other, 0),
                  destination = rapt_index(&p->pool.destinations, other, 0);
    if (other == r->index)
        return true;
    if (r->destination >= 0 && (r->destination == source || r->destination == destination))
        return rapt_shared_slot(fault, r->index, r->destination, other, false);
    return r->source < 0 || r->source != destination ||
           rapt_shared_slot(fault, other, destination, r->index, false);
}

/* One of the requests first, first + step, ... below `end` that shares a written slot with r; or r itself. */
RAPT_SHARED int rapt_find_clash(const rapt_recurrent *p, const rapt_request *r, int first, int step, int end) {
    rapt_fault unused;
    int clash = r->index;
#ifdef __CUDA_ARCH__
#pragma unroll 2
#endif
    for (int other = first; other < end; other += step)
        clash = rapt_slots_are_apart(p, r, other, &unused) ? clash : other;
    return clash;
}

/* False for a slope that is negative or NaN; the fault's value is then its bits. */
RAPT_SHARED bool rapt_read_slope(const rapt_recurrent *p, int head, float *slope, rapt_fault *fault) {
    const float given = *rapt_float_at(&p->slopes, 0, 0, head);
    *slope = fminf(given, RAPT_MAX_SLOPE);
    if (given >= 0)
        return true;
    fault->kind = RAPT_FAULT_SLOPE;
    fault->sequence = head;
    fault->value = fault->low = fault->high = rapt_to_bits(given);
    return false;
}

/* The same for Mamba-2's A, which must not be positive. */
RAPT_SHARED bool rapt_rate_is_sound(const rapt_recurrent *p, int head, rapt_fault *fault) {
    const rapt_view *rates = &p->steps.rates;
    const float given = rates->data ? rapt_load(rapt_at(rates, 0, 0, head), rates->dtype, 0) : 0;
    if (given <= 0)
        return true;
    fault->sequence = head;
    return rapt_faulted(fault, RAPT_FAULT_RATE, rapt_to_bits(given), 0, 0);
}

/* settle_states has one tensor for its sources and its destinations, under another name. */
RAPT_SHARED void rapt_name_fault(const rapt_recurrent *p, rapt_fault *fault) {
    if (p->settles && fault->kind >= RAPT_FAULT_SOURCE && fault->kind <= RAPT_FAULT_SHARED_SLOT)
        fault->kind =
            fault->kind == RAPT_FAULT_SHARED_SLOT ? RAPT_FAULT_SETTLED_TWICE : RAPT_FAULT_SETTLED_SLOT;
}

/* All of the above but Mamba-2's, for one head of a request and one other request. */
RAPT_SHARED bool rapt_request_is_sound(const rapt_recurrent *p, int b, int head, int other, rapt_fault *fault) {
    rapt_request r;
    float slope;
    return rapt_resolve_request(p, b, &r, fault) &&
           (!p->slopes.data || rapt_read_slope(p, head, &slope, fault)) &&
           rapt_slots_are_apart(p, &r, other, fault);
}

#endif
