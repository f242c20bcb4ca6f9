/* From a recurrent operator's raw inputs to a token's gates. Lightning attention is the delta rule with a
 * constant decay and a beta of 1 that erases nothing, and Mamba-2 takes its decay and its beta from one step.
 */
#ifndef RAPT_PLAN_GATES_H
#define RAPT_PLAN_GATES_H

#include "plan/combine.h"

#include <float.h>

#define RAPT_NORM_EPSILON 1e-6f

RAPT_SHARED float rapt_quick_exp(float x) {
#ifdef __CUDA_ARCH__
    return rapt_quick_exp2(x * RAPT_LOG2_E);
#else
    return expf(x);
#endif
}

RAPT_SHARED float rapt_quick_quotient(float a, float b) {
#ifdef __CUDA_ARCH__
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(b));
    return a * b;
#else
    return a / b;
#endif
}

RAPT_SHARED bool rapt_erases(const rapt_recurrent *p) {
    return p->gates.erases;
}

RAPT_SHARED float rapt_sigmoid(float x) {
    return rapt_quick_quotient(1.0f, 1 + rapt_quick_exp(-x));
}

/* log(1 + e) for e from 0 to 1, of floats or vectors, from z = e / (2 + e) and its square. It keeps its
 * relative precision near 0. */
#define RAPT_LOG1P(z, z2)                                                                                      \
    ((z) * (2.0f +                                                                                             \
            (z2) * (2.0f / 3 +                                                                                 \
                    (z2) * (2.0f / 5 + (z2) * (2.0f / 7 + (z2) * (2.0f / 9 + (z2) * (2.0f / 11 +               \
                                                                                     (z2) * (2.0f / 13))))))))

RAPT_SHARED float rapt_softplus(float x) {
    const float e = rapt_quick_exp(-fabsf(x)), z = rapt_quick_quotient(e, 2 + e), z2 = z * z;
    return fmaxf(x, 0) + RAPT_LOG1P(z, z2);
}

/* exp(A_log) may overflow where softplus underflows. So what A_log has past this is added to the gate instead,
 * which is the same while softplus is an exponential; beyond that the decay is 0 either way. */
#define RAPT_MOST_A_LOG 32.0f

/* What a head's raw gates are multiplied by. It is neither 0 nor infinite, as a gate may be. */
RAPT_SHARED float rapt_gate_rate(const rapt_gates *gates, float a_log) {
    const float least = -103, most = gates->lower_bound < 0 ? 88 : RAPT_MOST_A_LOG;
    return expf(a_log < least ? least : a_log > most ? most : a_log);
}

/* What is added to them, beside dt_bias. */
RAPT_SHARED float rapt_gate_shift(const rapt_gates *gates, float a_log) {
    return gates->lower_bound < 0 ? 0 : fmaxf(a_log - RAPT_MOST_A_LOG, 0);
}

RAPT_SHARED float rapt_a_log(const rapt_gates *gates, int head) {
    return gates->a_log.data ? *rapt_float_at(&gates->a_log, 0, 0, head) : 0;
}

RAPT_SHARED float rapt_dt_bias(const rapt_gates *gates, int head, int channel) {
    return gates->dt_bias.data ? rapt_float_at(&gates->dt_bias, 0, 0, head)[channel] : 0;
}

/* With A_log. `x` is the gate plus its bias. */
RAPT_SHARED float rapt_activate(float x, float rate, float lower_bound) {
    return lower_bound < 0 ? lower_bound * rapt_sigmoid(rate * x) : -rate * rapt_softplus(x);
}

RAPT_SHARED float rapt_raw_gate(const rapt_recurrent *p, int b, int token, int head, int channel) {
    const rapt_view *g = &p->gates.g;
    return g->data          ? rapt_load(rapt_at(g, b, token, head), g->dtype, channel)
           : p->slopes.data ? -*rapt_float_at(&p->slopes, 0, 0, head)
                            : 0;
}

RAPT_SHARED float rapt_raw_beta(const rapt_recurrent *p, int b, int token, int head) {
    return rapt_erases(p) ? rapt_load(rapt_at(&p->gates.beta, b, token, head), p->gates.beta.dtype, 0) : 1;
}

RAPT_SHARED float rapt_log_decay(const rapt_gates *gates, float raw, float rate, float bias) {
    return gates->a_log.data ? rapt_activate(raw + bias, rate, gates->lower_bound) : raw;
}

RAPT_SHARED float rapt_beta(const rapt_gates *gates, float raw) {
    return gates->beta_sigmoid ? rapt_sigmoid(raw) : raw;
}

/* ---- Of any rule ---- */

RAPT_SHARED float rapt_of_head(const rapt_view *view, int head) {
    return view->data ? rapt_load(rapt_at(view, 0, 0, head), view->dtype, 0) : 0;
}

typedef struct rapt_head_gates {
    float rate, bias; /* the second leaves out a channel's own */
} rapt_head_gates;

/* Where those come from: A_log or A, and dt_bias. */
RAPT_SHARED const rapt_view *rapt_head_rates(const rapt_recurrent *p) {
    return p->steps.rates.dtype ? &p->steps.rates : &p->gates.a_log;
}

RAPT_SHARED const rapt_view *rapt_head_biases(const rapt_recurrent *p) {
    return p->steps.rates.dtype ? &p->steps.biases : &p->gates.dt_bias;
}

RAPT_SHARED rapt_head_gates rapt_head_gates_from(const rapt_recurrent *p, float rate, float bias) {
    const rapt_gates *gates = &p->gates;
    /* A step of 0 times a rate of -inf is no decay. */
    const rapt_head_gates of_steps = {fmaxf(rate, -FLT_MAX), bias},
                          of_gates = {rapt_gate_rate(gates, rate),
                                      (gates->per_channel ? 0 : bias) + rapt_gate_shift(gates, rate)};
    return p->steps.rates.dtype ? of_steps : of_gates;
}

RAPT_SHARED rapt_head_gates rapt_head_gates_of(const rapt_recurrent *p, int head) {
    return rapt_head_gates_from(p, rapt_of_head(rapt_head_rates(p), head),
                                rapt_of_head(rapt_head_biases(p), head));
}

typedef struct rapt_token_gates {
    float log_decay, beta;
} rapt_token_gates;

/* From g and beta as they are given. With a gate for each channel the log decay means nothing. */
RAPT_SHARED rapt_token_gates rapt_token_gates_of(const rapt_recurrent *p, rapt_head_gates head, float g,
                                                 float beta) {
    const rapt_steps *steps = &p->steps;
    rapt_token_gates token;
    if (steps->rates.dtype) {
        const float step = steps->softplus ? rapt_softplus(g + head.bias) : g + head.bias;
        token.beta = step < steps->least ? steps->least : step > steps->most ? steps->most : step;
        token.log_decay = token.beta * head.rate;
    } else {
        token.log_decay = rapt_log_decay(&p->gates, p->slopes.data ? -g : g, head.rate, head.bias);
        token.beta = rapt_erases(p) ? rapt_beta(&p->gates, beta) : 1;
    }
    return token;
}

#endif
