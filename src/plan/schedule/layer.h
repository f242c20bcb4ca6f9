/* The memory of a block of the GPU's recurrent layer, which takes one head of one request. */
#ifndef RAPT_PLAN_SCHEDULE_LAYER_H
#define RAPT_PLAN_SCHEDULE_LAYER_H

#include "plan/chunks.h"
#include "plan/route.h"

/* A warp holds this many elements of the state. */
enum { RAPT_WARP_ELEMENTS = 2048 };

/* In bytes. The chunk's rows come first, and for a step those of a fold before them. The keys of a fold take
 * the place of its inputs. */
typedef struct rapt_layer_memory {
    int32_t history, inputs, queries, sums, bytes;
} rapt_layer_memory;

static inline int rapt_layer_columns(const rapt_launch *l) {
    return l->warps * RAPT_WARP_ELEMENTS / l->dim;
}

static inline rapt_layer_memory rapt_layer_memory_of(const rapt_recurrent *p, const rapt_launch *launch) {
    const rapt_record_layout *l = &p->recent.layout;
    const int tokens = rapt_min(p->tokens.count, RAPT_FOLDED_TOKENS), vector = launch->dim * (int)sizeof(float);
    rapt_layer_memory m = {
        (rapt_has_recent(p) ? l->rows + (launch->kernel == RAPT_LAYER_LEAN) * RAPT_FOLDED_TOKENS : tokens) *
        l->row_bytes};
    m.inputs = m.history + RAPT_MAX_AGES * l->input_bytes;
    m.queries = m.inputs + rapt_max((RAPT_MAX_AGES + tokens) * l->input_bytes, RAPT_FOLDED_TOKENS * vector);
    m.sums = m.queries + tokens * vector;
    m.bytes = m.sums + RAPT_FOLDED_TOKENS * rapt_layer_columns(launch) * (int)sizeof(float);
    return m;
}

#endif
