/* rapt_lightning, checked and lowered. */
#include "core/dispatch.h"
#include "core/operands.h"

#include <float.h>
#include <math.h>

static bool lower_tokens(rapt_checker *c, rapt_lightning_problem *p, const rapt_lightning_args *a) {
    const bool packed = rapt_given(&a->cu_seqlens);
    const rapt_shape shape = {
        packed ? "[total, H, Dk]" : "[B, T, H, Dk]", packed ? 3 : 4, {RAPT_ANY, RAPT_ANY, RAPT_ANY, RAPT_ANY}};
    const char *values = packed ? "[total, H, Dv]" : "[B, T, H, Dv]";
    const int last = shape.ndim - 1;
    rapt_expect(c, "q", &a->q, RAPT_FLOAT_TYPES, shape, RAPT_VECTORS);
    rapt_expect_head_size(c, "q", &a->q, RAPT_MAX_STATE_SIZE);
    if (!rapt_expect_row_count(c, "q", &a->q))
        return false;
    const unsigned type = RAPT_TYPE(a->q.dtype);
    rapt_expect(c, "k", &a->k, type, rapt_shape_like(&a->q, shape.layout, a->q.shape[last]), RAPT_VECTORS);
    rapt_expect(c, "v", &a->v, type, rapt_shape_like(&a->q, values, RAPT_ANY), RAPT_VECTORS);
    rapt_expect_head_size(c, "v", &a->v, RAPT_MAX_STATE_SIZE);
    p->batch = packed ? rapt_expect_offsets(c, "cu_seqlens", &a->cu_seqlens) : (int32_t)a->q.shape[0];
    if (!rapt_expect(c, "out", &a->out, type, rapt_shape_like(&a->q, values, a->v.shape[last]),
                     RAPT_VECTORS | RAPT_WRITTEN))
        return false;
    p->dtype = (int32_t)a->q.dtype;
    p->tokens = (rapt_tokens){rapt_indices_of(&a->cu_seqlens), (int32_t)a->q.shape[last - 2]};
    p->heads = (int32_t)a->q.shape[last - 1];
    p->dim = (int32_t)a->q.shape[last];
    p->dim_v = (int32_t)a->v.shape[last];
    p->q = rapt_vectors_of(&a->q);
    p->k = rapt_vectors_of(&a->k);
    p->v = rapt_vectors_of(&a->v);
    p->out = rapt_vectors_of(&a->out);
    return rapt_require(c, p->heads > 0 && (int64_t)p->batch * p->heads <= RAPT_MAX_SIZE / 8,
                        "q has %d heads in %d requests, expected 1 or more, and at most %d in all", p->heads,
                        p->batch, RAPT_MAX_SIZE / 8);
}

rapt_status rapt_lightning(const rapt_lightning_args *args, const rapt_exec *exec) {
    rapt_checker c = {0};
    rapt_problem problem = {.op = RAPT_OP_LIGHTNING};
    rapt_lightning_problem *p = &problem.lightning;
    rapt_lightning_args a;
    rapt_take_struct(&c, "args", &a, sizeof a, args);
    if (!lower_tokens(&c, p, &a))
        return c.status;
    const rapt_shape requests = {"[B]", 1, {p->batch}};
    rapt_expect(&c, "slope", &a.slope, RAPT_TYPE(RAPT_FLOAT32), (rapt_shape){"[H]", 1, {p->heads}}, 0);
    rapt_expect(&c, "state", &a.state, RAPT_TYPE(RAPT_FLOAT32) | RAPT_TYPE(p->dtype),
                (rapt_shape){"[slots, H, Dk, Dv]", 4, {RAPT_ANY, p->heads, p->dim, p->dim_v}},
                RAPT_VECTORS | RAPT_WRITTEN);
    rapt_expect(&c, "initial_state_indices", &a.initial_state_indices, RAPT_INDEX_TYPES, requests, 0);
    rapt_expect(&c, "final_state_indices", &a.final_state_indices, RAPT_INDEX_TYPES, requests, 0);
    p->scale = a.has_scale ? a.scale : 1;
    if (!rapt_require(&c, fabs(p->scale) <= FLT_MAX, "scale is %g, expected a finite float32", p->scale))
        return c.status;
    p->slopes = rapt_view_of(&a.slope, -1, -1, 0);
    p->state = rapt_view_of(&a.state, 0, 2, 1);
    p->state_dtype = (int32_t)a.state.dtype;
    p->slots = (int32_t)a.state.shape[0];
    p->sources = rapt_indices_of(&a.initial_state_indices);
    p->destinations = rapt_indices_of(&a.final_state_indices);
    return rapt_dispatch(&c, &problem, exec);
}
