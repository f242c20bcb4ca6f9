/* The recurrent layers' convolution by itself: x is their v, with one head of any size. */
#include "core/dispatch.h"
#include "core/recurrent.h"
#include "core/recurrent_layer.h"

static rapt_view tokens_of(const rapt_tensor *t) {
    return t->ndim == 2 ? rapt_view_of(t, -1, 0, -1) : rapt_view_of(t, 0, 1, -1);
}

rapt_status rapt_causal_conv(const rapt_causal_conv_args *args, const rapt_exec *exec) {
    rapt_checker c = {0};
    rapt_problem problem = {.op = RAPT_OP_CAUSAL_CONV};
    rapt_recurrent *p = &problem.recurrent;
    rapt_causal_conv_args a;
    rapt_take_struct(&c, "args", &a, sizeof a, args);
    const bool packed = rapt_given(&a.cu_seqlens);
    const rapt_shape shape = {
        packed ? "[total, C]" : "[B, T, C]", packed ? 2 : 3, {RAPT_ANY, RAPT_ANY, RAPT_ANY}};
    if (!rapt_expect(&c, "x", &a.x, RAPT_FLOAT_TYPES, shape, RAPT_VECTORS) ||
        !rapt_expect_row_count(&c, "x", &a.x))
        return c.status;
    const int64_t channels = a.x.shape[shape.ndim - 1];
    *p = (rapt_recurrent){.batch = packed ? rapt_expect_offsets(&c, "cu_seqlens", &a.cu_seqlens)
                                          : (int32_t)a.x.shape[0],
                          .heads = 1,
                          .dim_v = (int32_t)channels,
                          .q.dtype = (int32_t)a.x.dtype,
                          .v = tokens_of(&a.x),
                          .group = 1,
                          .conv.is_linear = a.linear != 0};
    if (!rapt_require(&c, channels, "x has 0 channels, expected 1 or more") ||
        !rapt_expect(&c, "out", &a.out, RAPT_TYPE(a.x.dtype), rapt_shape_like(&a.x, shape.layout, channels),
                     RAPT_VECTORS | RAPT_WRITTEN) ||
        !rapt_lower_filter(&c, p, &(rapt_conv_tensors){{"weight", &a.weight}, {"bias", &a.bias}}, channels) ||
        !rapt_expect(&c, "state", &a.state, RAPT_TYPE(a.x.dtype),
                     (rapt_shape){"[slots, C, W - 1]", 3, {RAPT_ANY, channels, p->conv.width - 1}},
                     RAPT_WRITTEN))
        return c.status;
    p->out = tokens_of(&a.out);
    p->tokens = (rapt_tokens){rapt_indices_of(&a.cu_seqlens), (int32_t)a.x.shape[shape.ndim - 2]};
    p->conv.history = rapt_view_of(&a.state, 0, 2, 1), p->pool.slots = (int32_t)a.state.shape[0];
    return rapt_lower_slots(&c, p, &(rapt_request_tensors)RAPT_REQUEST_TENSORS(a))
               ? rapt_dispatch(&c, &rapt_causal_conv_operator, &problem, exec)
               : c.status;
}

/* Channels are no head, and have no limit. */
static rapt_needs needs_of(const rapt_problem *problem) {
    rapt_needs needs = rapt_recurrent_needs(problem);
    needs.head_size = needs.value_size = 1;
    return needs;
}

const rapt_operator rapt_causal_conv_operator = {RAPT_MAX_HEAD_SIZE, needs_of, rapt_recurrent_example,
                                                 rapt_check_requests};
