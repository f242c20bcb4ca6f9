/* A whole recurrent layer, and its convolution alone. Each output comes from the recurrence, run from the state
 * with which its chunk began. */
#include "reference/gates.h"
#include "reference/reference.h"

#include "base/error.h"
#include "plan/host_layer.h"
#include "plan/host_rows.h"

#include <float.h>
#include <stdlib.h>

enum { SIZE = RAPT_MAX_STATE_SIZE };

typedef struct token {
    double k[SIZE], v[SIZE], decay[SIZE], beta;
} token;

typedef struct head {
    rapt_host_head host;
    double state[SIZE][SIZE], running[SIZE][SIZE]; /* by columns */
    double queries[RAPT_FOLDED_TOKENS][SIZE];
} head;

static double element(const rapt_view *view, int64_t outer, int64_t token_index, int64_t index) {
    return view->data ? rapt_load(rapt_at(view, outer, token_index, index), view->dtype, 0) : 0;
}

/* inputs[age] is the channel's input so many tokens ago. */
static double convolve(const rapt_conv *conv, int channel, const double *inputs) {
    double sum = element(&conv->bias, 0, 0, channel);
    for (int age = 0; age < conv->width; age++)
        sum += element(&conv->weights, 0, conv->width - 1 - age, channel) * inputs[age];
    return conv->is_linear ? sum : sum * sigmoid(sum);
}

/* Stores a part of the token in q's type, and returns what normalises that. */
static double take_part(rapt_host_head *h, int t, rapt_part part, void *to) {
    const rapt_recurrent *p = h->p;
    double squares = 1e-6, inputs[RAPT_MAX_CONV_WIDTH];
    for (int i = 0; i < rapt_part_size(p, part); i++) {
        for (int age = 0, at = t; age < rapt_max(p->conv.width, 1);
             age++, at = rapt_token_before(h->x.tree, at))
            inputs[age] = rapt_load(rapt_host_input(h, at, part), p->q.dtype, i);
        const double x =
            p->conv.width ? convolve(&p->conv, rapt_first_channel(p, h->head, part) + i, inputs) : inputs[0];
        rapt_store(to, p->q.dtype, i, (float)x);
        squares += pow(rapt_load(to, p->q.dtype, i), 2);
    }
    return p->gates.normalizes ? 1 / sqrt(squares) : 1;
}

static rapt_row_gates step_of(const rapt_recurrent *p, int b, int t, int h) {
    const rapt_steps *steps = &p->steps;
    const double raw = element(&p->gates.g, b, t, h) + element(&steps->biases, 0, 0, h),
                 unclamped = steps->softplus ? softplus(raw) : raw,
                 step = isnan(unclamped) ? unclamped : fmin(fmax(unclamped, steps->least), steps->most);
    return (rapt_row_gates){(float)(step * fmax(element(&steps->rates, 0, 0, h), -FLT_MAX)), (float)step};
}

static void take_token(rapt_host_head *h, int t, char *row) {
    const rapt_recurrent *p = h->p;
    const int b = h->x.r.index, at = h->x.r.start + t, index = h->head.of_values;
    float query[SIZE], *decays = (float *)(row + rapt_in_row(h->layout, RAPT_TOKEN_PARTS));
    const double factor = take_part(h, t, RAPT_QUERY_PART, query);
    for (int d = 0; d < p->dim; d++)
        ((head *)h)->queries[t - h->chunk.tokens.begin][d] =
            p->scale * factor * rapt_load(query, p->q.dtype, d);
    rapt_row_gates *gates = (rapt_row_gates *)row;
    *gates = p->gates.erases ? (rapt_row_gates){p->gates.per_channel ? 0 : (float)log_decay(p, b, at, index, 0),
                                                (float)beta_of(p, b, at, index)}
                             : step_of(p, b, at, index);
    gates->key_factor = (float)take_part(h, t, RAPT_KEY_PART, row + rapt_in_row(h->layout, RAPT_KEY_PART));
    take_part(h, t, RAPT_VALUE_PART, row + rapt_in_row(h->layout, RAPT_VALUE_PART));
    for (int d = 0; d < p->dim && p->gates.per_channel; d++)
        decays[d] = (float)log_decay(p, b, at, index, d);
}

static void read_row(rapt_host_head *h, int index, token *x) {
    const rapt_record_layout *l = h->layout;
    const char *row = rapt_host_row(h, index);
    const rapt_row_gates *gates = (const rapt_row_gates *)row;
    const float *decays = (const float *)(row + rapt_in_row(l, RAPT_TOKEN_PARTS));
    for (int d = 0; d < l->sizes.dim; d++) {
        x->k[d] = (double)gates->key_factor * rapt_load(row + rapt_in_row(l, RAPT_KEY_PART), l->sizes.dtype, d);
        x->decay[d] = exp((double)(l->sizes.rule == RAPT_CHANNEL_GATES ? decays[d] : gates->log_decay));
    }
    for (int c = 0; c < l->sizes.dim_v; c++)
        x->v[c] = rapt_load(row + rapt_in_row(l, RAPT_VALUE_PART), l->sizes.dtype, c);
    x->beta = gates->beta;
}

static void advance(rapt_host_head *h, double (*state)[SIZE], uint32_t rows, token *x) {
    for (; rows; rows &= rows - 1) {
        read_row(h, rapt_last_bit(rows & (0u - rows)), x);
        for (int c = 0; c < h->p->dim_v; c++) {
            double known = 0, *s = state[c];
            for (int d = 0; d < h->p->dim; d++)
                s[d] *= x->decay[d], known += x->k[d] * s[d];
            const double added =
                x->beta * (h->layout->sizes.rule == RAPT_NO_ERASING ? x->v[c] : x->v[c] - known);
            for (int d = 0; d < h->p->dim; d++)
                s[d] += x->k[d] * added;
        }
    }
}

static void write_output(rapt_host_head *h, int t, const double *o) {
    const rapt_recurrent *p = h->p;
    const rapt_norm *norm = &p->gated_norm.norm;
    const int b = h->x.r.index, at = h->x.r.start + t, index = h->head.of_values;
    double squares = 0;
    for (int c = 0; c < p->dim_v; c++)
        squares += o[c] * o[c];
    for (int c = 0; c < p->dim_v; c++) {
        double x = o[c];
        if (norm->weights) {
            const double gate = rapt_load(rapt_at(&p->gated_norm.gate, b, at, index), p->q.dtype, c);
            x *= rapt_load(norm->weights, norm->dtype, c) * sigmoid(gate) *
                 (p->gated_norm.is_sigmoid ? 1 : gate) / sqrt(squares / p->dim_v + norm->eps);
        }
        rapt_store(rapt_at(&p->out, b, at, index), p->out.dtype, c, (float)x);
    }
}

static void attend(rapt_host_head *h, rapt_range tokens, int folded) {
    const rapt_recurrent *p = h->p;
    head *own = (head *)h;
    uint32_t taken = UINT32_MAX; /* the rows that `running` holds */
    for (int t = tokens.begin; t < tokens.end; t++) {
        const uint32_t rows = rapt_rows_to(&h->x, &h->chunk, t) & ~rapt_first_bits(folded);
        if (taken != (rows & rapt_first_bits(rapt_last_bit(rows | 1))))
            memcpy(own->running, own->state, (size_t)p->dim_v * sizeof *own->state), taken = 0;
        token x = {0};
        advance(h, own->running, rows & ~taken, &x);
        taken = rows;
        double o[SIZE] = {0};
        for (int c = 0; c < p->dim_v; c++) {
            o[c] = p->steps.skips.data ? element(&p->steps.skips, 0, 0, h->head.of_values) * x.v[c] : 0;
            for (int d = 0; d < p->dim; d++)
                o[c] += own->queries[t - h->chunk.tokens.begin][d] * own->running[c][d];
        }
        write_output(h, t, o);
    }
}

static void fold(rapt_host_head *h, int rows) {
    head *own = (head *)h;
    token x = {0};
    advance(h, own->state, rapt_first_bits(rows), &x);
    for (int c = 0; c < h->p->dim_v && h->p->recent.batch_invariant; c++) /* as if it had been stored */
        for (int d = 0; d < h->p->dim; d++)
            own->state[c][d] = (float)own->state[c][d];
}

static void begin(rapt_host_head *h) {
    const rapt_pool *pool = &h->p->pool;
    const int source = h->x.r.source;
    for (int c = 0; c < h->p->dim_v; c++)
        for (int d = 0; d < h->p->dim; d++)
            ((head *)h)->state[c][d] =
                source < 0
                    ? 0
                    : rapt_load(rapt_state_at(pool, source, h->head.of_values, d, c), pool->state.dtype, 0);
}

static void store(rapt_host_head *h, int slot) {
    const rapt_pool *pool = &h->p->pool;
    for (int c = 0; c < h->p->dim_v; c++)
        for (int d = 0; d < h->p->dim; d++)
            rapt_store(rapt_state_at(pool, slot, h->head.of_values, d, c), pool->state.dtype, 0,
                       (float)((head *)h)->state[c][d]);
}

rapt_status rapt_reference_layer(const rapt_recurrent *p) {
    static const rapt_host_math math = {begin, take_token, attend, fold, store};
    head *own = malloc(sizeof *own);
    if (!own)
        return rapt_fail(RAPT_ERROR_RUNTIME, "could not allocate %zu bytes of scratch memory", sizeof *own);
    rapt_clear_unowned_tokens(p);
    for (int b = 0; b < p->batch; b++) {
        for (int h = 0; h < p->heads; h++)
            rapt_run_host_head(p, b, h, &math, &own->host);
        rapt_store_history(p, b);
    }
    free(own);
    return RAPT_OK;
}

rapt_status rapt_reference_mamba2(const rapt_problem *problem) {
    return rapt_reference_layer(&problem->recurrent);
}

rapt_status rapt_reference_settle_states(const rapt_problem *problem) {
    return rapt_reference_layer(&problem->recurrent);
}

rapt_status rapt_reference_causal_conv(const rapt_problem *problem) {
    const rapt_recurrent *p = &problem->recurrent;
    const rapt_conv *conv = &p->conv;
    rapt_clear_unowned_tokens(p);
    for (int b = 0; b < p->batch; b++) {
        const rapt_request r = rapt_request_at(p, b);
        for (int t = 0; t < r.length; t++) {
            for (int c = 0; c < p->dim_v; c++) {
                double inputs[RAPT_MAX_CONV_WIDTH];
                for (int age = 0; age < conv->width; age++)
                    inputs[age] = age <= t ? rapt_load(rapt_at(&p->v, b, r.start + t - age, 0), p->v.dtype, c)
                                  : r.source < 0
                                      ? 0
                                      : element(&conv->history, r.source, conv->width - 1 + t - age, c);
                rapt_store(rapt_at(&p->out, b, r.start + t, 0), p->out.dtype, c,
                           (float)convolve(conv, c, inputs));
            }
        }
        rapt_store_history(p, b);
    }
    return RAPT_OK;
}
