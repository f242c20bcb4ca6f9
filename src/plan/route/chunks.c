#include "plan/route/chunks.h"

#include "plan/features.h"

#include <math.h>

enum { NARROW_COLUMNS = 64, LEAST_LAYER_DIM = 128 };

/* In microseconds, on an H100. */
typedef struct chunk_costs {
    int tokens;          /* of a chunk */
    double narrow, wide; /* a chunk of such an item */
    double first_pass;   /* finding what a chunk does to a state, with as many blocks as narrow items take */
    double start;        /* what an item takes beyond one of the mma kernel */
    double join, pass;   /* joining a segment, and one more launch */
} chunk_costs;

/* Without a convolution, and with one. */
static const chunk_costs of_mma[] = {
    {RAPT_DELTA_CHUNK, .narrow = 0.55, .wide = 1.0, .first_pass = 1.0, .join = 3, .pass = 12},
    {RAPT_DELTA_CHUNK, .narrow = 1.1, .wide = 2.0, .first_pass = 2.2, .join = 3, .pass = 16},
};
static const chunk_costs of_sm90[] = {
    {RAPT_SM90_DELTA_CHUNK, .narrow = 2.1, .wide = 3.4, .first_pass = 2.8, .start = 0.4, .join = 2, .pass = 15},
    {RAPT_SM90_DELTA_CHUNK, .narrow = 4.0, .wide = 6.1, .first_pass = 4.3, .start = 3, .join = 2, .pass = 20},
};
static const chunk_costs of_sm90_unerased[] = {
    {RAPT_SM90_DELTA_CHUNK, .narrow = 1.4, .wide = 2.1, .first_pass = 1.4, .start = -1, .join = 1, .pass = 10},
    {RAPT_SM90_DELTA_CHUNK, .narrow = 3.3, .wide = 5.5, .first_pass = 3.3, .start = 3, .join = 1, .pass = 15},
};

static const chunk_costs *costs_of(const rapt_recurrent *p, const rapt_launch *l) {
    return (l->kernel == RAPT_DELTA_CHUNKED ? of_mma
            : p->gates.erases               ? of_sm90
                                            : of_sm90_unerased) +
           (p->conv.width > 0);
}

/* With offsets the lengths are unknown here, and all the tokens may be one request's. */
static int segment_tokens_for(const rapt_recurrent *p, const rapt_launch *l, const rapt_gpu *gpu) {
    const chunk_costs *costs = costs_of(p, l);
    const int64_t heads = (int64_t)p->heads * (p->tokens.offsets.width ? 1 : p->batch);
    const int chunks = rapt_ceil_div(p->tokens.count, costs->tokens),
              columns = rapt_max(p->dim_v, rapt_has_transitions(p, l) ? p->dim : 0);
    const int64_t segment_bytes = heads * RAPT_SEGMENT_BYTES(l->dim, p->dim_v);
    const double room = fmin((double)gpu->usable / (double)(heads * rapt_ceil_div(columns, NARROW_COLUMNS)) + 1,
                             (double)RAPT_PARTIAL_BYTES / (double)segment_bytes);
    const double both = costs->narrow + costs->first_pass;
    const int segments = (int)fmax(fmin(room, sqrt(chunks * both / costs->join)), 1);
    const bool pays = chunks * both / segments + segments * costs->join + costs->pass < chunks * costs->narrow;
    return pays && l->dim <= RAPT_MAX_SEGMENTED_DIM ? rapt_ceil_div(chunks, segments) * costs->tokens
                                                    : RAPT_MAX_SIZE;
}

static rapt_launch mma_kernel(const rapt_route *r, const rapt_recurrent *p, const rapt_gpu *gpu) {
    rapt_launch l = rapt_choose_kernel(RAPT_ROLE_DELTA_CHUNKS, r->features,
                                       rapt_max(p->dim, rapt_is_whole_layer(p) ? LEAST_LAYER_DIM : 0), gpu);
    if (p->gates.per_channel) /* their decays are worked out in whole panels anyway */
        l.dim = rapt_round_up(l.dim, RAPT_PANEL_COLUMNS);
    const int stage_bytes = RAPT_DELTA_STAGE_BYTES(l.dim, p->gates.per_channel);
    l.stages = rapt_min((rapt_shared_bytes(gpu) - RAPT_DELTA_STATIC_BYTES) / stage_bytes, RAPT_DELTA_PREPARERS);
    l.shared_bytes = l.stages * stage_bytes;
    return l;
}

/* Its inverse is in half, which needs keys of unit length and a beta of at most 1. */
static rapt_launch sm90_kernel(const rapt_route *r, const rapt_recurrent *p, const rapt_gpu *gpu) {
    const rapt_gates *gates = &p->gates;
    const bool contracts = !gates->erases || (gates->normalizes && gates->beta_sigmoid),
               suits = contracts && p->q.dtype == RAPT_BFLOAT16 && !gates->per_channel &&
                       p->dim > RAPT_PANEL_COLUMNS && rapt_suits_tma(&p->q) && rapt_suits_tma(&p->k) &&
                       rapt_suits_tma(&p->v);
    rapt_launch l = rapt_choose_kernel(suits ? RAPT_ROLE_LONG_CHUNKS : 0, r->features, p->dim, gpu);
    l.shared_bytes = RAPT_SM90_BYTES;
    return l;
}

/* Of an item. With offsets the lengths are unknown, and a batch's prompts may be few among its decodes. */
static double item_time(const rapt_recurrent *p, const rapt_launch *l) {
    const chunk_costs *costs = costs_of(p, l);
    return costs->start + rapt_ceil_div(p->tokens.count, costs->tokens) * costs->narrow;
}

void rapt_route_chunks(rapt_route *r, const rapt_recurrent *p, int short_len, const rapt_gpu *gpu) {
    const rapt_launch mma = mma_kernel(r, p, gpu), sm90 = sm90_kernel(r, p, gpu);
    if (!mma.kernel)
        return;
    r->prefill = sm90.kernel && item_time(p, &sm90) < item_time(p, &mma) ? sm90 : mma;
    const chunk_costs *costs = costs_of(p, &r->prefill);
    r->short_len = short_len;
    r->segment_tokens = segment_tokens_for(p, &r->prefill, gpu);
    r->wide_percent = (int)(100 * costs->wide / costs->narrow);
}
