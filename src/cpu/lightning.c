/* Lightning attention on the CPU. An item is some columns of one head's state for one request.
 *
 * One token streams the state from its source to its destination. More take it in chunks: with the state as
 * panels of columns and a chunk's V stacked under it, the output is one product, [decayed Q | decayed Q K^T]
 * [S; V]. */
#include "cpu/columns.h"
#include "cpu/operators.h"
#include "cpu/prefetch.h"
#include "plan/features.h"
#include "plan/host_rows.h"

enum {
    CHUNK = RAPT_CPU_CHUNK,
    SKEW = 16 /* keeps the rows of a matrix out of each other's cache sets */
};

#define NEGLIGIBLE 1e-30 /* a decay below this is 0, which keeps subnormals out of the products */

typedef struct scratch {
    float stack[(RAPT_MAX_STATE_SIZE + CHUNK) * RAPT_MAX_STATE_SIZE]; /* [panel][even Dk + CHUNK][width] */
    float left[CHUNK * (RAPT_MAX_STATE_SIZE + CHUNK)];                /* rows of even Dk + CHUNK */
    float k[CHUNK][RAPT_MAX_STATE_SIZE + SKEW];
    float q_panels[CHUNK * RAPT_MAX_STATE_SIZE];
    float out[CHUNK][RAPT_MAX_STATE_SIZE];
} scratch;

typedef struct item {
    const rapt_recurrent *p;
    const rapt_simd *simd;
    scratch *memory;
    rapt_request r;
    int head, first, columns;
    int dim, depth; /* Dk rounded up to even, and the rows of a panel of the stack */
    double powers[CHUNK + 1];
    /* The state is this times the stack. A slow decay gathers here and is applied only once it has halved the
     * state: in fp32, chunk by chunk, its rounding would add up. */
    double pending;
} item;

static char *state_row(const item *w, int slot, int d) {
    return rapt_at(&w->p->pool.state, slot, d, w->head) + w->first * rapt_dtype_bytes(w->p->pool.state.dtype);
}

/* The item's columns of v or out. */
static char *token_row(const item *w, const rapt_view *view, int t) {
    return rapt_at(view, w->r.index, w->r.start + t, w->head) + w->first * rapt_dtype_bytes(view->dtype);
}

static void widen_key_row(const item *w, float *to, const rapt_view *view, int t) {
    w->simd->widen(to, rapt_at(view, w->r.index, w->r.start + t, w->head), view->dtype, w->p->dim);
    if (w->p->dim < w->dim)
        to[w->p->dim] = 0;
}

static void stream_token(const item *w) {
    const rapt_recurrent *p = w->p;
    const bool in_fp32 = p->pool.state.dtype == RAPT_FLOAT32;
    static const float zeros[RAPT_MAX_STATE_SIZE];
    float q[RAPT_MAX_STATE_SIZE], k[RAPT_MAX_STATE_SIZE], v[RAPT_MAX_STATE_SIZE], row[RAPT_MAX_STATE_SIZE];
    float out[RAPT_MAX_STATE_SIZE] = {0};
    const rapt_decay decay =
        rapt_decay_of(w->powers[1] != 0 ? *rapt_float_at(&p->slopes, 0, 0, w->head) : INFINITY);
    widen_key_row(w, q, &p->q, 0);
    widen_key_row(w, k, &p->k, 0);
    w->simd->widen(v, token_row(w, &p->v, 0), p->v.dtype, w->columns);
    for (int d = 0; d < p->dim; d++) {
        const float *from = w->r.source < 0 ? zeros
                            : in_fp32       ? (const float *)state_row(w, w->r.source, d)
                                            : row;
        float *to = w->r.destination >= 0 && in_fp32 ? (float *)state_row(w, w->r.destination, d) : row;
        if (from == row)
            w->simd->widen(row, state_row(w, w->r.source, d), p->pool.state.dtype, w->columns);
        w->simd->advance_row(to, from, decay, k[d], v, q[d] * (float)p->scale, out, w->columns);
        if (w->r.destination >= 0 && !in_fp32)
            w->simd->narrow(state_row(w, w->r.destination, d), row, p->pool.state.dtype, w->columns);
    }
    w->simd->narrow(token_row(w, &p->out, 0), out, p->out.dtype, w->columns);
}

/* Copies a row of the item's columns into row d of the stack, or out of it. */
static void stack_row(const item *w, int d, float *row, bool into) {
    const int width = w->simd->panel;
    for (int column = 0; column < w->columns; column += width) {
        float *in_panel = w->memory->stack + column * w->depth + d * width;
        for (int i = 0; i < width; i += 8)
            memcpy(into ? in_panel + i : row + column + i, into ? row + column + i : in_panel + i,
                   8 * sizeof(float));
    }
}

/* Fills `left` and k for a chunk: row i of `left` is scale * [decay^(i + 1) q[i] | decay^(i - j) q[i].k[j]],
 * and k[j] ends up weighted by its decay to the end of the chunk. Rows past `count` are finite and unused.
 * Returns the factor by which the stack decays. */
static float prepare_chunk(item *w, int first, int count) {
    scratch *m = w->memory;
    const int width = w->simd->panel;
    const double scale = w->p->scale;
    float scaled[CHUNK];
    for (int i = 0; i < CHUNK; i++) {
        scaled[i] = (float)(scale * w->powers[i]);
        float *q = m->left + i * w->depth;
        widen_key_row(w, q, &w->p->q, first + rapt_min(i, count - 1));
        widen_key_row(w, m->k[i], &w->p->k, first + rapt_min(i, count - 1));
        float *lane = m->q_panels + (i - i % width) * w->dim + i % width;
        for (int d = 0; d < w->dim; d++)
            lane[d * width] = q[d];
        w->simd->scale(q, (float)(scale * w->pending * w->powers[i + 1]), w->dim);
    }
    for (int panel = 0; panel < CHUNK; panel += width) {
        float scores[CHUNK * RAPT_MAX_PANEL]; /* [j][i - panel] */
        w->simd->product(scores, m->k[0], RAPT_MAX_STATE_SIZE + SKEW, 1, panel + width,
                         m->q_panels + panel * w->dim, w->dim, NULL);
        for (int i = panel; i < panel + width; i++)
            for (int j = 0; j < CHUNK; j++)
                m->left[i * w->depth + w->dim + j] = j <= i ? scaled[i - j] * scores[j * width + i - panel] : 0;
    }
    const double decay = w->pending * w->powers[count];
    w->pending = decay < 0.5 ? 1 : decay;
    for (int j = 0; j < count; j++)
        w->simd->scale(m->k[j], (float)(w->powers[count - 1 - j] / w->pending), w->dim);
    return (float)(decay / w->pending);
}

static void prefetch_token(const item *w, int t) {
    const rapt_recurrent *p = w->p;
    const int bytes = rapt_dtype_bytes(p->q.dtype);
    rapt_prefetch_row(rapt_at(&p->q, w->r.index, w->r.start + t, w->head), p->dim * bytes);
    rapt_prefetch_row(rapt_at(&p->k, w->r.index, w->r.start + t, w->head), p->dim * bytes);
    rapt_prefetch_row(token_row(w, &p->v, t), w->columns * bytes);
    rapt_prefetch_row(token_row(w, &p->out, t), w->columns * bytes);
}

static void run_chunk(item *w, int first, int count) {
    scratch *m = w->memory;
    const int width = w->simd->panel, panels = rapt_ceil_div(w->columns, width);
    float row[RAPT_MAX_STATE_SIZE] = {0}, keep[RAPT_MAX_PANEL], out[CHUNK * RAPT_MAX_PANEL];
    const float decay = prepare_chunk(w, first, count);
    for (int j = 0; j < count; j++) {
        w->simd->widen(row, token_row(w, &w->p->v, first + j), w->p->v.dtype, w->columns);
        stack_row(w, w->dim + j, row, true);
    }
    for (int i = 0; i < width; i++)
        keep[i] = decay;
    for (int panel = 0, ahead = 0; panel < panels; panel++) {
        for (; ahead * panels < (panel + 1) * CHUNK && first + CHUNK + ahead < w->r.length; ahead++)
            prefetch_token(w, first + CHUNK + ahead);
        float *stack = m->stack + panel * width * w->depth;
        w->simd->product(out, m->left, w->depth, 1, count + count % 2, stack, w->dim + count, NULL);
        w->simd->product(stack, m->k[0], 1, RAPT_MAX_STATE_SIZE + SKEW, w->dim, stack + w->dim * width, count,
                         keep);
        for (int i = 0; i < count; i++)
            for (int c = 0; c < width; c += 8)
                memcpy(m->out[i] + panel * width + c, out + i * width + c, 8 * sizeof(float));
    }
    for (int i = 0; i < count; i++)
        w->simd->narrow(token_row(w, &w->p->out, first + i), m->out[i], w->p->out.dtype, w->columns);
}

static void run_chunks(item *w) {
    for (int d = 0; d < w->dim; d++) {
        float row[RAPT_MAX_STATE_SIZE] = {0};
        if (w->r.source >= 0 && d < w->p->dim)
            w->simd->widen(row, state_row(w, w->r.source, d), w->p->pool.state.dtype, w->columns);
        stack_row(w, d, row, true);
    }
    for (int first = 0; first < w->r.length; first += CHUNK)
        run_chunk(w, first, rapt_min(CHUNK, w->r.length - first));
    for (int d = 0; w->r.destination >= 0 && d < w->p->dim; d++) {
        float row[RAPT_MAX_STATE_SIZE];
        stack_row(w, d, row, false);
        w->simd->scale(row, (float)w->pending, w->columns);
        w->simd->narrow(state_row(w, w->r.destination, d), row, w->p->pool.state.dtype, w->columns);
    }
}

static void run_item(const rapt_cpu_columns *c) {
    const rapt_recurrent *p = c->p;
    item w = {p,
              c->simd,
              c->scratch,
              c->r,
              c->head,
              c->first,
              c->count,
              rapt_round_up(p->dim, 2),
              .powers = {1},
              .pending = 1};
    w.depth = w.dim + CHUNK;
    const double decay = exp(-(double)*rapt_float_at(&p->slopes, 0, 0, w.head));
    double power = 1;
    for (int i = 1; i <= CHUNK; i++) {
        power *= decay;
        w.powers[i] = power < NEGLIGIBLE ? 0 : power;
    }
    if (w.r.length == 1)
        stream_token(&w);
    else
        run_chunks(&w);
}

rapt_status rapt_cpu_lightning(const rapt_problem *problem, const rapt_isa *isa, const rapt_exec *exec) {
    const rapt_recurrent *p = &problem->recurrent;
    if (rapt_recurrent_features(p) & RAPT_POOL_OPTIONS)
        return rapt_cpu_gated_delta_rule(problem, isa, exec);
    for (int b = 0; b < p->batch; b++)
        rapt_count_launch(rapt_request_at(p, b).length == 1 ? &isa->kernels->lightning_step
                                                            : &isa->kernels->lightning_chunked);
    return rapt_cpu_run_columns(p, isa->simd, exec, sizeof(scratch), run_item);
}
