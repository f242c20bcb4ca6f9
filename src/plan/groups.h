/* Compressing keys: which groups of tokens a step completes, and where their tokens and their keys are. */
#ifndef RAPT_PLAN_GROUPS_H
#define RAPT_PLAN_GROUPS_H

#include "plan/mask.h"

/* A sequence's part of a step. */
typedef struct rapt_groups {
    int32_t index;
    int32_t start, length; /* within x */
    int32_t before;        /* its tokens in earlier steps */
    int32_t slot;
    rapt_range keys; /* that the step completes */
} rapt_groups;

/* Returns false on a fault. A padding row has no tokens. Pages and positions are checked where they are used.
 */
RAPT_SHARED bool rapt_resolve_groups(const rapt_compressing *p, int b, rapt_groups *g, rapt_fault *fault) {
    const int64_t before = p->ring ? rapt_index(&p->lengths, b, 0) : 0;
    const int64_t slot = p->ring ? rapt_index(&p->state_indices, b, 0) : 0;
    int32_t length = 0;
    g->index = fault->sequence = b;
    g->start = g->length = g->before = g->slot = g->keys.begin = g->keys.end = 0;
    if (!rapt_read_tokens(&p->tokens, b, RAPT_FAULT_TOKEN_OFFSETS, &g->start, &length, fault))
        return false;
    if (before < 0 || !length)
        return true;
    if (!rapt_within(fault, RAPT_FAULT_CACHE_LENGTH, before, 0, RAPT_MAX_SIZE - length))
        return false;
    const int end = rapt_divide((int)before + length, p->by_ratio);
    if (!rapt_within(fault, RAPT_FAULT_GROUP_COUNT, end, 0, p->capacity) ||
        (p->ring && !rapt_within(fault, RAPT_FAULT_GROUP_SLOT, slot, 0, p->slots - 1)))
        return false;
    g->length = length, g->before = (int32_t)before, g->slot = (int32_t)slot;
    g->keys.begin = rapt_divide(g->before, p->by_ratio), g->keys.end = end;
    return true;
}

RAPT_SHARED int64_t rapt_page_of_key(const rapt_compressing *p, const rapt_groups *g, int key) {
    return p->table.width ? rapt_index(&p->table, g->index, rapt_divide(key, p->by_page_size)) : g->index;
}

/* The row of the rotary tables. */
RAPT_SHARED int64_t rapt_position_of_key(const rapt_compressing *p, const rapt_groups *g, int key) {
    const int first = key * p->ratio;
    return p->rotary.rows.width
               ? rapt_index(&p->rotary.rows, g->index, g->start + first + p->ratio - 1 - g->before)
               : first;
}

RAPT_SHARED bool rapt_position_exists(const rapt_compressing *p, int64_t position, rapt_fault *fault) {
    return rapt_within(fault, p->rotary.rows.width ? RAPT_FAULT_ROTARY_ROW : RAPT_FAULT_ROTARY, position, 0,
                       p->rotary.positions - 1);
}

RAPT_SHARED rapt_fault rapt_shared_group_slot(int slot, int first, int second) {
    const rapt_fault fault = {RAPT_FAULT_SHARED_GROUP_SLOT, first, slot, second, second};
    return fault;
}

/* Of a token's x, or its gates: in the state, or else in the step. Nothing is conditional but the choices. */
RAPT_SHARED char *rapt_token_in(const rapt_compressing *p, const rapt_groups *g, int position, bool is_gate,
                                bool is_kept) {
    const rapt_view *step = is_gate ? &p->gates : &p->x;
    const int64_t kept = (unsigned)g->slot * p->state.outer + (is_gate ? p->token_bytes : 0),
                  given = (unsigned)g->index * step->outer + (unsigned)g->start * step->token;
    const unsigned in_ring = position - rapt_divide(position, p->by_ring) * p->ring,
                   in_step = position - g->before;
    return (is_kept ? p->state.data + kept : step->data + given) +
           (is_kept ? in_ring : in_step) * (is_kept ? p->state.token : step->token);
}

/* Where they stay between steps. */
RAPT_SHARED char *rapt_kept_token(const rapt_compressing *p, const rapt_groups *g, int position, bool is_gate) {
    return rapt_token_in(p, g, position, is_gate, true);
}

/* Where they are read from. */
RAPT_SHARED const char *rapt_token_at(const rapt_compressing *p, const rapt_groups *g, int position,
                                      bool is_gate) {
    return rapt_token_in(p, g, position, is_gate, position < g->before);
}

static inline rapt_groups rapt_groups_at(const rapt_compressing *p, int b) {
    rapt_groups g;
    rapt_fault unused;
    rapt_resolve_groups(p, b, &g, &unused);
    return g;
}

#endif
