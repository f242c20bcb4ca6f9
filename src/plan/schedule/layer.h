/* The memory of a block of the GPU's recurrent layer, which takes one head of one request. */
#ifndef RAPT_PLAN_SCHEDULE_LAYER_H
#define RAPT_PLAN_SCHEDULE_LAYER_H

#include "plan/chunks.h"
#include "plan/route.h"

enum {
    RAPT_WARP_ELEMENTS = 2048, /* of the state, that a warp holds */
    /* In the ordered kernel: the warps that prepare a stage, and what the second needs behind it. */
    RAPT_PREPARING_WARPS = 2,
    RAPT_SPARE_BYTES = 1024
};

/* In bytes. The chunk's rows come first, and for a step those of a fold before them. The keys of a fold take
 * the place of its inputs. The ordered kernel has a stage in place of the sums, and rooms for the states
 * of the warps that prepare it. */
typedef struct rapt_layer_memory {
    int32_t history, inputs, queries, sums, rooms, bytes;
} rapt_layer_memory;

static inline int rapt_layer_columns(const rapt_launch *l) {
    return l->state_warps * RAPT_WARP_ELEMENTS / l->dim;
}

static inline rapt_layer_memory rapt_layer_memory_of(const rapt_recurrent *p, const rapt_launch *launch) {
    const rapt_record_layout *l = &p->recent.layout;
    const int tokens = rapt_min(p->tokens.count, RAPT_FOLDED_TOKENS), vector = launch->dim * (int)sizeof(float);
    const bool has_steps = launch->kernel == RAPT_LAYER_LEAN || launch->kernel == RAPT_ORDERED_LAYER_LEAN,
               is_ordered = rapt_is_ordered_layer(launch);
    rapt_layer_memory m = {(rapt_has_recent(p) ? l->rows + has_steps * RAPT_FOLDED_TOKENS : tokens) *
                           l->row_bytes};
    m.inputs = m.history + RAPT_MAX_AGES * l->input_bytes;
    m.queries = m.inputs +
                rapt_max((RAPT_MAX_AGES + tokens) * l->input_bytes, !is_ordered * RAPT_FOLDED_TOKENS * vector);
    m.sums = m.queries + tokens * vector;
    m.bytes = m.sums + RAPT_FOLDED_TOKENS * rapt_layer_columns(launch) * (int)sizeof(float);
    if (is_ordered) {
        m.sums = RAPT_PANEL_BYTES(m.sums);
        m.rooms = m.sums + RAPT_DELTA_STAGE_BYTES(launch->dim, p->gates.per_channel) + RAPT_SPARE_BYTES;
        m.bytes = m.rooms + RAPT_PREPARING_WARPS * RAPT_WARP_ELEMENTS * (int)sizeof(float);
    }
    return m;
}

#endif
