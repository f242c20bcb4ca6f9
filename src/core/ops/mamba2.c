/* Mamba-2: the delta rule without the erasing, with C for q, B for k and x for v. */
#include "core/dispatch.h"
#include "core/recurrent.h"
#include "core/recurrent_layer.h"

#include <math.h>

static rapt_view for_each_head(rapt_checker *c, const rapt_recurrent *p, const char *name,
                               const rapt_tensor *t) {
    const unsigned types = RAPT_TYPE(RAPT_FLOAT32) | RAPT_TYPE(p->v.dtype);
    return rapt_expect(c, name, t, types, (rapt_shape){"[H]", 1, {p->heads}}, 0) ? rapt_view_of(t, -1, -1, 0)
                                                                                 : (rapt_view){0};
}

static void lower_steps(rapt_checker *c, rapt_recurrent *p, const rapt_mamba2_args *a) {
    const bool packed = p->tokens.offsets.width != 0, is_limited = a->dt_min != 0 || a->dt_max != 0;
    rapt_steps *steps = &p->steps;
    rapt_shape heads = rapt_shape_like(&a->x, packed ? "[total, H]" : "[batch, T, H]", 0);
    heads.ndim--;
    if (rapt_expect(c, "dt", &a->dt, RAPT_TYPE(RAPT_FLOAT32) | RAPT_TYPE(p->v.dtype), heads, 0))
        p->gates.g = packed ? rapt_view_of(&a->dt, -1, 0, 1) : rapt_view_of(&a->dt, 0, 1, 2);
    steps->rates = for_each_head(c, p, "A", &a->A);
    if (rapt_given(&a->D))
        steps->skips = for_each_head(c, p, "D", &a->D);
    if (rapt_given(&a->dt_bias))
        steps->biases = for_each_head(c, p, "dt_bias", &a->dt_bias);
    rapt_require(c, a->dt_min <= a->dt_max && a->dt_max >= 0,
                 "dt_limit is from %g to %g, expected the lower first, and an upper of 0 or more", a->dt_min,
                 a->dt_max);
    steps->least = is_limited ? (float)a->dt_min : -INFINITY,
    steps->most = is_limited ? (float)a->dt_max : INFINITY;
    steps->softplus = a->dt_softplus != 0;
}

rapt_status rapt_mamba2(const rapt_mamba2_args *args, const rapt_exec *exec) {
    static const rapt_recurrent_words words = {"C",
                                               "B",
                                               "x",
                                               {"[batch, T, G, N]", "[total, G, N]"},
                                               {"[batch, T, H, P]", "[total, H, P]"},
                                               "[slots, H, N, P]",
                                               true};
    rapt_checker c = {0};
    rapt_problem problem = {.op = RAPT_OP_MAMBA2};
    rapt_recurrent *p = &problem.recurrent;
    rapt_mamba2_args a;
    rapt_take_struct(&c, "args", &a, sizeof a, args);
    const rapt_recurrent_tensors tensors = {
        &words, &a.C, &a.B, &a.x, &a.out, &a.state, RAPT_REQUEST_TENSORS(a)};
    if (!rapt_lower_recurrent(&c, p, &tensors, 1))
        return c.status;
    lower_steps(&c, p, &a);
    rapt_lower_recurrent_layer(&c, p, &(rapt_layer_tensors)RAPT_LAYER_TENSORS(a));
    return c.status ? c.status : rapt_dispatch(&c, &rapt_mamba2_operator, &problem, exec);
}

const rapt_operator rapt_mamba2_operator = {RAPT_MAX_STATE_SIZE, rapt_recurrent_needs, rapt_recurrent_example,
                                            rapt_check_requests};
