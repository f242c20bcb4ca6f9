/* How a GPU's warps share out the rows that are written to a cache, and the queries that are changed. A warp
 * takes some heads of one token's keys, values or queries, and a lane eight elements of every 256 of a row. */
#ifndef RAPT_PLAN_SCHEDULE_APPEND_H
#define RAPT_PLAN_SCHEDULE_APPEND_H

#include "plan/route.h"

enum { RAPT_APPEND_WARPS = 4 }; /* of a block */

typedef struct rapt_row_grid {
    int32_t heads;
    int32_t lanes_log2;  /* for each row */
    int32_t token_warps; /* for each token */
    int32_t passes;      /* of a warp over its rows */
    rapt_divisor by_token_warps;
    int32_t warps;
} rapt_row_grid;

/* A warp takes more of a token's rows where the GPU is full anyway. `by_warps`: it takes one row at a time. */
static inline rapt_row_grid rapt_row_grid_of(int64_t tokens, int heads, int dim, bool by_warps,
                                             const rapt_gpu *gpu) {
    enum { BUSY_WARPS = 16 }; /* on a multiprocessor */
    rapt_row_grid g = {heads, by_warps ? 5 : rapt_min(rapt_max(rapt_ceil_log2(dim) - 3, 0), 5)};
    const int passes = rapt_ceil_div(rapt_max(heads, 1), 32 >> g.lanes_log2), most = BUSY_WARPS * gpu->usable;
    g.passes =
        rapt_ceil_div(passes, tokens && tokens < most ? rapt_min(rapt_ceil_div(most, (int)tokens), passes) : 1);
    g.token_warps = rapt_ceil_div(passes, g.passes);
    g.by_token_warps = rapt_divisor_of(g.token_warps);
    g.warps = heads && dim ? (int)(tokens * g.token_warps) : 0;
    return g;
}

/* A lane's eight elements in some of a token's rows. */
typedef struct rapt_thread_rows {
    int32_t token, octet;
    int32_t first, step, end;
} rapt_thread_rows;

RAPT_SHARED rapt_thread_rows rapt_rows_of_thread(const rapt_row_grid *g, int warp, int lane) {
    const int token = rapt_divide(warp, g->by_token_warps), step = 32 >> g->lanes_log2;
    const int first = (warp - token * g->token_warps) * g->passes * step;
    const rapt_thread_rows rows = {token, lane & ((1 << g->lanes_log2) - 1), first + (lane >> g->lanes_log2),
                                   step, rapt_min(first + g->passes * step, g->heads)};
    return rows;
}

/* A call's keys, values or queries on their way. */
typedef struct rapt_rows_move {
    rapt_row_grid grid;
    rapt_view from;
    rapt_kv to;
    int32_t dim;
    bool vectors; /* every row, and all that changes it, is made of aligned vectors, and a warp has all that
                     changes */
    rapt_norm norm;
    rapt_rotary rotary;
} rapt_rows_move;

/* Whether the norms' weights and the rotary tables are aligned vectors. */
static inline bool rapt_changes_vectors(const rapt_attention *p) {
    const rapt_rotary *r = &p->rotary;
    return r->pairs % 8 == 0 && rapt_is_aligned(&r->cos, 16) && rapt_is_aligned(&r->sin, 16) &&
           ((uintptr_t)p->q_norm.weights | (uintptr_t)p->k_norm.weights) % 16 == 0;
}

/* They are normed by `norm`, and rotated as `p` says, unless those are null. */
static inline rapt_rows_move rapt_rows_move_of(const rapt_view *from, const rapt_kv *to, int64_t tokens,
                                               int heads, int dim, const rapt_attention *p,
                                               const rapt_norm *norm, const rapt_gpu *gpu) {
    rapt_rows_move m = {{0}, *from, *to, dim};
    m.vectors = rapt_dtype_bytes(from->dtype) == 2 && dim % 8 == 0 && rapt_is_aligned(from, 16) &&
                rapt_is_aligned(&to->rows, rapt_row_bytes(to, 8));
    if (p) {
        m.norm = *norm, m.rotary = p->rotary;
        m.vectors =
            m.vectors && rapt_changes_vectors(p) && (norm->weights ? dim : 2 * p->rotary.pairs) <= 8 * 32;
    }
    if (rapt_is_quantised(from))
        m.to.descale.data = NULL;
    m.grid = rapt_row_grid_of(tokens, heads, dim, to->scales.width || (m.norm.weights && !m.vectors), gpu);
    return m;
}

#endif
