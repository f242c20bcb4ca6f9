/* The gated delta rule: a recurrent operator whose tokens have gates. */
#include "core/dispatch.h"
#include "core/operands.h"
#include "core/recurrent.h"
#include "core/recurrent_layer.h"

#include <float.h>
#include <math.h>

static rapt_view per_head(const rapt_tensor *t, bool packed) {
    return packed ? rapt_view_of(t, -1, 0, 1) : rapt_view_of(t, 0, 1, 2);
}

static void lower_activation(rapt_checker *c, rapt_recurrent *p, const rapt_gated_delta_rule_args *a) {
    rapt_gates *gates = &p->gates;
    const rapt_shape heads = {"[H]", 1, {p->heads}}, channels = {"[H, Dk]", 2, {p->heads, p->dim}};
    const unsigned type = RAPT_TYPE(RAPT_FLOAT32);
    rapt_require(c, rapt_given(&a->A_log) || (!rapt_given(&a->dt_bias) && a->lower_bound == 0),
                 "%s is given without A_log, expected both or neither",
                 rapt_given(&a->dt_bias) ? "dt_bias" : "lower_bound");
    rapt_require(c, !rapt_given(&a->A_log) || rapt_given(&a->g),
                 "A_log is given without g, expected raw gates with it");
    if (rapt_require(c, a->lower_bound == 0 || (a->lower_bound <= -FLT_MIN && a->lower_bound >= -FLT_MAX),
                     "lower_bound is %g, expected a negative, finite float32", a->lower_bound))
        gates->lower_bound = (float)a->lower_bound;
    if (rapt_given(&a->A_log) && rapt_expect(c, "A_log", &a->A_log, type, heads, 0))
        gates->a_log = rapt_view_of(&a->A_log, -1, -1, 0);
    if (rapt_given(&a->dt_bias) &&
        rapt_expect(c, "dt_bias", &a->dt_bias, type, gates->per_channel ? channels : heads,
                    gates->per_channel ? RAPT_VECTORS : 0))
        gates->dt_bias = rapt_view_of(&a->dt_bias, -1, -1, 0);
}

static void lower_gates(rapt_checker *c, rapt_recurrent *p, const rapt_gated_delta_rule_args *a) {
    rapt_gates *gates = &p->gates;
    const bool packed = p->tokens.offsets.width != 0;
    const unsigned types = RAPT_TYPE(RAPT_FLOAT32) | RAPT_TYPE(p->q.dtype);
    const rapt_shape channels = rapt_shape_like(&a->v, packed ? "[total, H, Dk]" : "[B, T, H, Dk]", p->dim);
    rapt_shape heads = channels;
    heads.layout = packed ? "[total, H]" : "[B, T, H]", heads.ndim--;
    gates->per_channel = rapt_given(&a->g) && a->g.ndim >= channels.ndim;
    gates->erases = true;
    gates->normalizes = a->normalize_qk != 0, gates->beta_sigmoid = a->beta_sigmoid != 0;
    if (rapt_given(&a->g) && rapt_expect(c, "g", &a->g, types, gates->per_channel ? channels : heads,
                                         gates->per_channel ? RAPT_VECTORS : 0))
        gates->g = per_head(&a->g, packed);
    if (rapt_expect(c, "beta", &a->beta, types, heads, 0))
        gates->beta = per_head(&a->beta, packed);
    lower_activation(c, p, a);
}

static void lower_norm(rapt_checker *c, rapt_recurrent *p, const rapt_gated_delta_rule_args *a) {
    const rapt_tensor *weight = &a->norm_weight, *gate = &a->norm_gate;
    rapt_require(c, a->norm_eps >= 0 && a->norm_eps <= FLT_MAX,
                 "norm_eps is %g, expected a finite float32 of 0 or more", a->norm_eps);
    rapt_require(c, rapt_given(weight) == rapt_given(gate), "norm_weight and norm_gate must be given together");
    if (rapt_given(weight) &&
        rapt_expect(c, "norm_weight", weight, RAPT_TYPE(RAPT_FLOAT32) | RAPT_TYPE(p->q.dtype),
                    (rapt_shape){"[Dv]", 1, {p->dim_v}}, RAPT_VECTORS) &&
        rapt_expect(
            c, "norm_gate", gate, RAPT_TYPE(p->q.dtype),
            rapt_shape_like(&a->v, p->tokens.offsets.width ? "[total, H, Dv]" : "[B, T, H, Dv]", p->dim_v),
            RAPT_VECTORS))
        p->gated_norm = (rapt_gated_norm){{weight->data, (int32_t)weight->dtype,
                                           a->norm_eps != 0 ? (float)a->norm_eps : 1e-6f, 1 / (float)p->dim_v},
                                          rapt_vectors_of(gate),
                                          a->norm_sigmoid != 0};
}

rapt_status rapt_gated_delta_rule(const rapt_gated_delta_rule_args *args, const rapt_exec *exec) {
    rapt_checker c = {0};
    rapt_problem problem = {.op = RAPT_OP_GATED_DELTA_RULE};
    rapt_recurrent *p = &problem.recurrent;
    rapt_gated_delta_rule_args a;
    rapt_take_struct(&c, "args", &a, sizeof a, args);
    static const rapt_recurrent_words words = {"q",
                                               "k",
                                               "v",
                                               {"[B, T, Hk, Dk]", "[total, Hk, Dk]"},
                                               {"[B, T, H, Dv]", "[total, H, Dv]"},
                                               "[slots, H, Dk, Dv]",
                                               true};
    const rapt_recurrent_tensors tensors = {
        &words, &a.q, &a.k, &a.v, &a.out, &a.state, RAPT_REQUEST_TENSORS(a)};
    if (!rapt_lower_recurrent(&c, p, &tensors, rapt_optional_scale(&c, a.has_scale, a.scale, 1)))
        return c.status;
    p->scale = a.has_scale ? a.scale : 1 / sqrt(p->dim);
    lower_gates(&c, p, &a);
    rapt_lower_recurrent_layer(&c, p, &(rapt_layer_tensors)RAPT_LAYER_TENSORS(a));
    lower_norm(&c, p, &a);
    return c.status ? c.status : rapt_dispatch(&c, &rapt_gated_delta_rule_operator, &problem, exec);
}

static void describe(rapt_job_builder *b) {
    const rapt_recurrent *p = &b->problem.recurrent;
    const rapt_gates *gates = &p->gates;
    const int outer = rapt_outer_count(&p->tokens, p->batch), channels = gates->per_channel ? p->dim : 0;
    rapt_job *job = &b->job;
    job->g = rapt_job_rows(b, gates->g, outer, p->tokens.count, p->heads, channels);
    job->beta = rapt_job_rows(b, gates->beta, outer, p->tokens.count, p->heads, 0);
    job->A_log = rapt_job_matrix(b, gates->a_log.data, RAPT_FLOAT32, p->heads, 1, gates->a_log.head, 0);
    job->dt_bias = rapt_job_matrix(b, gates->dt_bias.data, RAPT_FLOAT32, p->heads, rapt_max(channels, 1),
                                   gates->dt_bias.head, channels > 1 ? sizeof(float) : 0);
    job->normalize_qk = gates->normalizes, job->beta_sigmoid = gates->beta_sigmoid;
    job->lower_bound = gates->lower_bound;
    rapt_describe_requests(b);
}

const rapt_operator rapt_gated_delta_rule_operator = {RAPT_MAX_STATE_SIZE,    rapt_recurrent_needs,
                                                      rapt_recurrent_example, rapt_check_requests,
                                                      rapt_fetch_requests,    describe};
