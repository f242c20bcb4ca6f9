/* Lightning attention and the gated delta rule as their recurrences, one column of the state at a time. */
#include "reference/gates.h"
#include "reference/reference.h"

#include "plan/features.h"
#include "plan/host_rows.h"

typedef struct token {
    double q[RAPT_MAX_STATE_SIZE], k[RAPT_MAX_STATE_SIZE], decay[RAPT_MAX_STATE_SIZE], beta;
} token;

static void load_key(const rapt_recurrent *p, double *to, const char *from) {
    double squares = 1e-6;
    for (int d = 0; d < p->dim; d++)
        to[d] = rapt_load(from, p->q.dtype, d), squares += to[d] * to[d];
    for (int d = 0; d < p->dim && p->gates.normalizes; d++)
        to[d] /= sqrt(squares);
}

static void load_token(const rapt_recurrent *p, int b, int t, int h, token *x) {
    const rapt_gates *gates = &p->gates;
    load_key(p, x->q, rapt_at(&p->q, b, t, h / p->group));
    load_key(p, x->k, rapt_at(&p->k, b, t, h / p->group));
    for (int d = 0; d < p->dim; d++)
        x->decay[d] = d && !gates->per_channel ? x->decay[0] : exp(log_decay(p, b, t, h, d));
    x->beta = beta_of(p, b, t, h);
}

/* Returns the column's output, unscaled. Lightning attention erases nothing. */
static double advance(const rapt_recurrent *p, const token *x, double v, double *s) {
    double known = 0, out = 0;
    for (int d = 0; d < p->dim; d++)
        s[d] *= x->decay[d], known += x->k[d] * s[d];
    const double added = p->gates.beta.dtype ? x->beta * (v - known) : v;
    for (int d = 0; d < p->dim; d++)
        s[d] += x->k[d] * added, out += x->q[d] * s[d];
    return out;
}

static void store(const rapt_recurrent *p, int64_t slot, int h, int column, const double *s) {
    for (int d = 0; slot >= 0 && d < p->dim; d++)
        rapt_store(rapt_state_at(&p->pool, (int)slot, h, d, column), p->pool.state.dtype, 0, (float)s[d]);
}

enum { COLUMNS = 16 }; /* that share the loading of each token */

static void run_columns(const rapt_recurrent *p, const rapt_request *r, int h, int first, int count) {
    double s[COLUMNS][RAPT_MAX_STATE_SIZE] = {0};
    for (int c = 0; c < count; c++)
        for (int d = 0; r->source >= 0 && d < p->dim; d++)
            s[c][d] = rapt_load(rapt_state_at(&p->pool, r->source, h, d, first + c), p->pool.state.dtype, 0);
    for (int t = r->start; t < r->start + r->length; t++) {
        token x;
        load_token(p, r->index, t, h, &x);
        for (int c = 0; c < count; c++) {
            const double out =
                advance(p, &x, rapt_load(rapt_at(&p->v, r->index, t, h), p->v.dtype, first + c), s[c]);
            rapt_store(rapt_at(&p->out, r->index, t, h), p->out.dtype, first + c, (float)(p->scale * out));
            store(p, rapt_checkpoint(p, r->index, t), h, first + c, s[c]);
        }
    }
    for (int c = 0; c < count; c++)
        store(p, r->destination, h, first + c, s[c]);
}

rapt_status rapt_reference_gated_delta_rule(const rapt_problem *problem) {
    const rapt_recurrent *p = &problem->recurrent;
    if (rapt_is_whole_layer(p))
        return rapt_reference_layer(p);
    rapt_clear_unowned_tokens(p);
    for (int b = 0; b < p->batch; b++) {
        const rapt_request r = rapt_request_at(p, b);
        for (int h = 0; h < p->heads; h++)
            for (int first = 0; first < p->dim_v; first += COLUMNS)
                run_columns(p, &r, h, first, rapt_min(COLUMNS, p->dim_v - first));
    }
    return RAPT_OK;
}

rapt_status rapt_reference_lightning(const rapt_problem *problem) {
    return rapt_reference_gated_delta_rule(problem);
}
