/* How the recurrent operators' GPU kernels share out a batch. */
#ifndef RAPT_PLAN_SCHEDULE_RECURRENT_H
#define RAPT_PLAN_SCHEDULE_RECURRENT_H

#include "plan/gates.h"
#include "plan/recent.h"
#include "plan/schedule/row_tiles.h"

/* ---- Token by token: a block has some columns of one head's state ---- */

typedef struct rapt_state_tile {
    int32_t request, head, key_head, first_column;
} rapt_state_tile;

RAPT_SHARED rapt_state_tile rapt_state_tile_of(const rapt_recurrent *p, const rapt_state_tiling *t, int block) {
    const int state = rapt_divide(block, t->by_tiles), b = rapt_divide(state, t->by_heads),
              head = state - b * p->heads;
    const rapt_state_tile tile = {b, head, rapt_divide(head, t->by_group),
                                  (block - state * t->tiles) * t->columns};
    return tile;
}

/* ---- Chunked lightning attention: a block has such columns through a segment of a request ---- */

typedef struct rapt_lightning_segment {
    rapt_request r;
    int32_t head, first_column;
    int32_t index, count;      /* among its request's */
    int32_t start, length;     /* of its tokens */
    int64_t first_saved;       /* where the request's states start in the workspace */
    bool resolved, only_state; /* the first pass only finds each segment's share of the state */
} rapt_lightning_segment;

/* False if the block has none in this pass. */
RAPT_SHARED bool rapt_find_segment(const rapt_recurrent *p, int block, int segment_tokens, bool only_state,
                                   rapt_lightning_segment *g) {
    const int tiles = rapt_ceil_div(p->dim_v, RAPT_LIGHTNING_CHUNK), number = block / (p->heads * tiles);
    const int b = rapt_tile_owner(&p->tokens, p->batch, 1, number, segment_tokens);
    rapt_fault unused;
    g->resolved = rapt_resolve_request(p, b, &g->r, &unused), g->only_state = only_state;
    const int64_t first = rapt_first_tile(&p->tokens, 1, b, segment_tokens);
    g->count = rapt_ceil_div(g->r.length, segment_tokens);
    if (number < first || number - first >= g->count || (only_state && g->count == 1))
        return false;
    g->index = (int)(number - first);
    g->first_saved = p->tokens.offsets.width ? first - b : first;
    g->head = block % (p->heads * tiles) / tiles, g->first_column = block % tiles * RAPT_LIGHTNING_CHUNK;
    g->start = g->r.start + g->index * segment_tokens;
    /* Nothing comes after the last segment, so in the first pass its block copies the source instead. */
    const bool copies = only_state && g->index == g->count - 1;
    g->length = copies ? 0 : rapt_min(g->r.length - g->index * segment_tokens, segment_tokens);
    return true;
}

/* ---- The chunked delta rule: persistent blocks take items ----
 *
 * With few heads a long request is cut into segments. The first pass runs the first, and finds for each of
 * those in the middle its transition and its offset. The second runs all but the first. */

enum { RAPT_NARROW_WARPS = 4, RAPT_WIDE_WARPS = 8 }; /* that hold the state, 16 columns each */

typedef struct rapt_delta_pass {
    const rapt_recurrent *p;
    int32_t segment_tokens, state_warps;
    bool has_transitions, is_second;
    bool mixes; /* the items without output are wide, whatever the others are */
} rapt_delta_pass;

RAPT_SHARED rapt_delta_pass rapt_without_output(rapt_delta_pass pass) {
    pass.state_warps = pass.mixes ? RAPT_WIDE_WARPS : pass.state_warps;
    return pass;
}

/* Where an item's inputs lie for token 0. */
typedef struct __attribute__((aligned(16))) rapt_item_inputs {
    const char *q, *k, *v, *g, *beta;
    rapt_head_gates gates;
    int32_t columns; /* of v */
    float skip;      /* Mamba-2's D */
    int32_t key_head;
} rapt_item_inputs;

/* Some columns of one head's state, through a request or a segment of one. */
typedef struct rapt_delta_item {
    rapt_item_inputs inputs;
    rapt_request r;
    int32_t head, first_column;
    int32_t start, length;   /* of its tokens; 0: there are no more items */
    int32_t index, segments; /* its segment, among the request's */
    int32_t first_saved;     /* the number in the workspace of the request's first segment */
    bool is_legal;
    bool has_output;    /* otherwise it begins from nothing, and only finds what its segment does to a state */
    bool is_transition; /* the columns are the identity's, and have no values */
    bool is_saved;      /* its end goes to the workspace, which the second pass only reads */
    rapt_past past;
} rapt_delta_item;

typedef struct rapt_cut_request {
    rapt_request r;
    bool resolved;
    int32_t segments; /* 0 if the request is not this kernel's */
} rapt_cut_request;

RAPT_SHARED int rapt_column_tiles(rapt_delta_pass pass, int columns) {
    return (columns + 16 * pass.state_warps - 1) >> (pass.state_warps == RAPT_WIDE_WARPS ? 7 : 6);
}

RAPT_SHARED int rapt_transition_tiles(rapt_delta_pass pass) {
    return pass.has_transitions ? rapt_column_tiles(pass, pass.p->dim) : 0;
}

/* For one head. */
RAPT_SHARED int rapt_delta_items(rapt_delta_pass pass, int segments) {
    const int tiles = rapt_column_tiles(pass, pass.p->dim_v);
    if (pass.is_second || !segments)
        return rapt_max(segments - 1, 0) * tiles;
    pass = rapt_without_output(pass);
    return tiles +
           rapt_max(segments - 2, 0) * (rapt_column_tiles(pass, pass.p->dim_v) + rapt_transition_tiles(pass));
}

/* The request's item of this number, without its inputs. */
RAPT_SHARED rapt_delta_item rapt_delta_item_of(rapt_delta_pass pass, const rapt_cut_request *x, int number,
                                               int first_saved) {
    const rapt_recurrent *p = pass.p;
    const int with_output = rapt_column_tiles(pass, p->dim_v) * p->heads;
    const bool has_output = pass.is_second || number < with_output;
    pass = has_output ? pass : rapt_without_output(pass);
    const unsigned tiles = rapt_column_tiles(pass, p->dim_v);
    const unsigned per_head = tiles + (has_output ? 0 : rapt_transition_tiles(pass));
    const unsigned at = number - (has_output ? 0 : with_output), tile = at % per_head, state = at / per_head;
    const int index = (int)(state / p->heads) + (pass.is_second || !has_output),
              passed = index * pass.segment_tokens;
    const rapt_delta_item item = {{0},
                                  x->r,
                                  (int)(state % p->heads),
                                  (int)(tile < tiles ? tile : tile - tiles) * 16 * pass.state_warps,
                                  x->r.start + passed,
                                  x->segments > 1 ? rapt_min(x->r.length - passed, pass.segment_tokens)
                                                  : x->r.length,
                                  index,
                                  x->segments,
                                  first_saved,
                                  x->resolved,
                                  has_output,
                                  tile >= tiles,
                                  !pass.is_second && x->segments > 1};
    return item;
}

RAPT_SHARED rapt_item_inputs rapt_inputs_of(const rapt_recurrent *p, const rapt_delta_item *w, int state_warps,
                                            bool is_layer) {
    const rapt_gates *gates = &p->gates;
    const int b = w->r.index, key_head = (int)((unsigned)w->head / (unsigned)p->group);
    const rapt_item_inputs inputs = {rapt_at(&p->q, b, 0, key_head),
                                     rapt_at(&p->k, b, 0, key_head),
                                     rapt_at(&p->v, b, 0, w->head) + 2 * w->first_column,
                                     rapt_at(&gates->g, b, 0, w->head),
                                     rapt_at(&gates->beta, b, 0, w->head),
                                     rapt_head_gates_of(p, w->head),
                                     w->is_transition ? 0
                                                      : rapt_min(p->dim_v - w->first_column, 16 * state_warps),
                                     is_layer ? rapt_of_head(&p->steps.skips, w->head) : 0,
                                     key_head};
    return inputs;
}

#endif
