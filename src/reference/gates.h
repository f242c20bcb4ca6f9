/* The recurrent operators' gates, in double precision. */
#ifndef RAPT_REFERENCE_GATES_H
#define RAPT_REFERENCE_GATES_H

#include "plan/element.h"

static inline double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static inline double softplus(double x) {
    return fmax(x, 0) + log1p(exp(-fabs(x)));
}

static inline double log_decay(const rapt_recurrent *p, int b, int t, int h, int channel) {
    const rapt_gates *gates = &p->gates;
    if (!gates->g.dtype)
        return p->slopes.data ? -(double)*rapt_float_at(&p->slopes, 0, 0, h) : 0;
    const double g = rapt_load(rapt_at(&gates->g, b, t, h), gates->g.dtype, channel);
    if (!gates->a_log.dtype)
        return g;
    const double a_log = *rapt_float_at(&gates->a_log, 0, 0, h);
    const double x = g + (gates->dt_bias.dtype ? rapt_float_at(&gates->dt_bias, 0, 0, h)[channel] : 0);
    /* Each product is a sum of logarithms, since one factor may overflow where the other underflows. */
    return gates->lower_bound != 0 ? gates->lower_bound * sigmoid(copysign(exp(a_log + log(fabs(x))), x))
                                   : -exp(a_log + (x < -40 ? x : log(softplus(x))));
}

static inline double beta_of(const rapt_recurrent *p, int b, int t, int h) {
    const rapt_view *given = &p->gates.beta;
    const double beta = given->dtype ? rapt_load(rapt_at(given, b, t, h), given->dtype, 0) : 1;
    return p->gates.beta_sigmoid ? sigmoid(beta) : beta;
}

#endif
