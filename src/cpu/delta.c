/* The gated delta rule on the CPU, and lightning attention with checkpoints or a transposed pool. An item is
 * some columns of one head's state for one request.
 *
 * One token takes the state from its source to its destination. More take it as panels of columns, each of
 * which stays in L1 through a few tokens. That is four operations for each element and token; chunks would need
 * nearly as many. */
#include "cpu/columns.h"
#include "cpu/conv.h"
#include "cpu/operators.h"
#include "cpu/prefetch.h"
#include "plan/features.h"
#include "plan/gates.h"
#include "plan/host_rows.h"

enum { TOKENS = 8, SIZE = RAPT_MAX_STATE_SIZE };

/* What lies past an item's rows and columns is finite, and has no effect. */
typedef struct scratch {
    float panels[SIZE * SIZE];         /* [panel][rows][width] */
    float lines[RAPT_MAX_PANEL][SIZE]; /* a panel's columns, on their way to or from a transposed pool */
    rapt_delta_token tokens[TOKENS];
    double pending[SIZE];
    float bias[SIZE];
} scratch;

typedef struct item {
    const rapt_recurrent *p;
    const rapt_simd *simd;
    scratch *memory;
    rapt_request r;
    int head, first, columns;
    int rows; /* Dk, rounded up to whole panels */
    float rate;
} item;

/* The item's columns of v or out. */
static char *token_row(const item *w, const rapt_view *view, int token) {
    return rapt_at(view, w->r.index, token, w->head) + w->first * rapt_dtype_bytes(view->dtype);
}

static char *key_row(const item *w, const rapt_view *view, int token) {
    return rapt_at(view, w->r.index, token, w->head / w->p->group);
}

static void load_key(const item *w, float *to, const rapt_view *view, int token, float scale) {
    rapt_widen_vector(w->simd, to, key_row(w, view, token), view->dtype, w->p->dim);
    if (w->p->gates.normalizes)
        scale /= sqrtf(w->simd->sum_of_squares(to, w->p->dim) + RAPT_NORM_EPSILON);
    w->simd->scale(to, scale, w->p->dim);
}

static void load_token(const item *w, rapt_delta_token *x, int token, double *pending) {
    const rapt_recurrent *p = w->p;
    const rapt_gates *gates = &p->gates;
    load_key(w, x->query, &p->q, token, (float)p->scale);
    load_key(w, x->write, &p->k, token, 1);
    rapt_widen_vector(w->simd, x->v, token_row(w, &p->v, token), p->v.dtype, w->columns);
    x->beta = rapt_beta(gates, rapt_raw_beta(p, w->r.index, token, w->head));
    x->erase = rapt_erases(p) ? x->beta : 0;
    if (gates->per_channel) {
        rapt_widen_vector(w->simd, x->keep, rapt_at(&gates->g, w->r.index, token, w->head), gates->g.dtype,
                          p->dim);
        if (gates->a_log.data)
            w->simd->activate(x->keep, w->memory->bias, w->rate, gates->lower_bound, p->dim);
    } else {
        const float g =
            rapt_log_decay(gates, rapt_raw_gate(p, w->r.index, token, w->head, 0), w->rate, w->memory->bias[0]);
        for (int d = 0; d < w->rows; d++)
            x->keep[d] = g;
    }
    w->simd->fold_decay(x, pending, p->dim);
}

static void prefetch_token(const item *w, int token) {
    const rapt_recurrent *p = w->p;
    const int bytes = rapt_dtype_bytes(p->q.dtype);
    rapt_prefetch_row(key_row(w, &p->q, token), p->dim * bytes);
    rapt_prefetch_row(key_row(w, &p->k, token), p->dim * bytes);
    rapt_prefetch_row(token_row(w, &p->v, token), w->columns * bytes);
    rapt_prefetch_row(token_row(w, &p->out, token), w->columns * bytes);
    if (p->gates.per_channel)
        rapt_prefetch_row(rapt_at(&p->gates.g, w->r.index, token, w->head),
                          p->dim * rapt_dtype_bytes(p->gates.g.dtype));
}

static bool is_step(const rapt_recurrent *p, const rapt_request *r) {
    return r->length == 1 && r->source >= 0 && r->destination >= 0 && p->pool.state.dtype == RAPT_FLOAT32 &&
           rapt_checkpoint(p, r->index, r->start) < 0;
}

static void step(const item *w) {
    const rapt_pool *pool = &w->p->pool;
    rapt_delta_token *x = w->memory->tokens;
    load_token(w, x, w->r.start, NULL);
    (pool->transposed ? w->simd->step_by_columns : w->simd->step_by_rows)(
        (float *)rapt_state_at(pool, w->r.destination, w->head, 0, w->first),
        (const float *)rapt_state_at(pool, w->r.source, w->head, 0, w->first),
        (pool->transposed ? pool->column : pool->state.token) / (ptrdiff_t)sizeof(float), w->p->dim, w->columns,
        x);
    w->simd->narrow(token_row(w, &w->p->out, w->r.start), x->out, w->p->out.dtype, w->columns);
}

static void load_state(const item *w) {
    const rapt_pool *pool = &w->p->pool;
    scratch *m = w->memory;
    const int width = w->simd->panel, dim = w->p->dim;
    memset(m->panels, 0, (size_t)(rapt_round_up(w->columns, width) * w->rows) * sizeof(float));
    memset(m->pending, 0, sizeof m->pending);
    for (int column = 0; column < w->columns && w->r.source >= 0; column += width) {
        float *panel = m->panels + column * w->rows;
        const int count = rapt_min(width, w->columns - column);
        for (int d = 0; d < dim && !pool->transposed; d++)
            w->simd->widen(panel + d * width, rapt_state_at(pool, w->r.source, w->head, d, w->first + column),
                           pool->state.dtype, count);
        if (!pool->transposed)
            continue;
        memset(m->lines + count, 0, (size_t)(width - count) * sizeof *m->lines);
        for (int c = 0; c < count; c++)
            rapt_widen_vector(w->simd, m->lines[c],
                              rapt_state_at(pool, w->r.source, w->head, 0, w->first + column + c),
                              pool->state.dtype, dim);
        w->simd->transpose(panel, width, m->lines[0], SIZE, width, w->rows);
    }
}

static void store_state(const item *w, int slot) {
    const rapt_pool *pool = &w->p->pool;
    scratch *m = w->memory;
    const int width = w->simd->panel, dim = w->p->dim;
    float left[SIZE], row[RAPT_MAX_PANEL];
    for (int d = 0; d < dim; d++)
        left[d] = d && m->pending[d] == m->pending[0] ? left[0] : expf((float)m->pending[d]);
    for (int column = 0; column < w->columns; column += width) {
        const float *panel = m->panels + column * w->rows;
        const int count = rapt_min(width, w->columns - column);
        for (int d = 0; d < dim && !pool->transposed; d++) {
            for (int c = 0; c < count; c++)
                row[c] = panel[d * width + c] * left[d];
            w->simd->narrow(rapt_state_at(pool, slot, w->head, d, w->first + column), row, pool->state.dtype,
                            count);
        }
        if (!pool->transposed)
            continue;
        w->simd->transpose(m->lines[0], SIZE, panel, width, w->rows, width);
        for (int c = 0; c < count; c++) {
            for (int d = 0; d < dim; d++)
                m->lines[c][d] *= left[d];
            w->simd->narrow(rapt_state_at(pool, slot, w->head, 0, w->first + column + c), m->lines[c],
                            pool->state.dtype, dim);
        }
    }
}

static void run_panels(const item *w) {
    const rapt_recurrent *p = w->p;
    scratch *m = w->memory;
    const int end = w->r.start + w->r.length;
    load_state(w);
    for (int first = w->r.start, count = 0; first < end; first += count) {
        int checkpoint = -1;
        for (count = 0; count < TOKENS && first + count < end && checkpoint < 0; count++) {
            load_token(w, &m->tokens[count], first + count, m->pending);
            checkpoint = (int)rapt_checkpoint(p, w->r.index, first + count);
            if (first + count + TOKENS < end)
                prefetch_token(w, first + count + TOKENS);
        }
        for (int column = 0; column < w->columns; column += w->simd->panel)
            w->simd->advance_panel(m->panels + column * w->rows, p->dim, m->tokens, count, column);
        for (int i = 0; i < count; i++)
            w->simd->narrow(token_row(w, &p->out, first + i), m->tokens[i].out, p->out.dtype, w->columns);
        if (checkpoint >= 0)
            store_state(w, checkpoint);
    }
    if (w->r.destination >= 0)
        store_state(w, w->r.destination);
}

static void run_item(const rapt_cpu_columns *c) {
    const rapt_recurrent *p = c->p;
    const float a_log = rapt_a_log(&p->gates, c->head);
    const item w = {p,
                    c->simd,
                    c->scratch,
                    c->r,
                    c->head,
                    c->first,
                    c->count,
                    rapt_round_up(p->dim, c->simd->panel),
                    rapt_gate_rate(&p->gates, a_log)};
    for (int d = 0; d < (p->gates.per_channel ? w.rows : 1); d++)
        w.memory->bias[d] =
            d < p->dim ? rapt_dt_bias(&p->gates, w.head, d) + rapt_gate_shift(&p->gates, a_log) : 0;
    if (is_step(p, &w.r))
        step(&w);
    else
        run_panels(&w);
}

rapt_status rapt_cpu_gated_delta_rule(const rapt_problem *problem, const rapt_isa *isa, const rapt_exec *exec) {
    const rapt_recurrent *p = &problem->recurrent;
    if (rapt_is_whole_layer(p))
        return rapt_cpu_layer(p, isa, exec);
    for (int b = 0; b < p->batch; b++) {
        const rapt_request r = rapt_request_at(p, b);
        rapt_count_launch(is_step(p, &r) ? &isa->kernels->delta_step : &isa->kernels->delta_panels);
    }
    return rapt_cpu_run_columns(p, isa->simd, exec, sizeof(scratch), run_item);
}
