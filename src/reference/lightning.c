/* Lightning attention as its recurrence, one column of the state at a time. */
#include "reference/reference.h"

#include "plan/host_rows.h"

static void run_column(const rapt_recurrent *p, const rapt_request *r, int h, int column) {
    const double decay = exp(-(double)*rapt_float_at(&p->slopes, 0, 0, h));
    double s[RAPT_MAX_STATE_SIZE] = {0};
    for (int d = 0; r->source >= 0 && d < p->dim; d++)
        s[d] = rapt_load(rapt_at(&p->pool.state, r->source, d, h), p->pool.state.dtype, column);
    for (int t = r->start; t < r->start + r->length; t++) {
        const double v = rapt_load(rapt_at(&p->v, r->index, t, h), p->v.dtype, column);
        double out = 0;
        for (int d = 0; d < p->dim; d++) {
            s[d] = decay * s[d] + v * rapt_load(rapt_at(&p->k, r->index, t, h), p->k.dtype, d);
            out += s[d] * rapt_load(rapt_at(&p->q, r->index, t, h), p->out.dtype, d);
        }
        rapt_store(rapt_at(&p->out, r->index, t, h), p->out.dtype, column, (float)(p->scale * out));
    }
    for (int d = 0; r->destination >= 0 && d < p->dim; d++)
        rapt_store(rapt_at(&p->pool.state, r->destination, d, h), p->pool.state.dtype, column, (float)s[d]);
}

void rapt_reference_lightning(const rapt_problem *problem) {
    const rapt_recurrent *p = &problem->recurrent;
    rapt_clear_unowned_tokens(p);
    for (int b = 0; b < p->batch; b++) {
        const rapt_request r = rapt_request_at(p, b);
        for (int h = 0; h < p->heads; h++)
            for (int column = 0; column < p->dim_v; column++)
                run_column(p, &r, h, column);
    }
}
