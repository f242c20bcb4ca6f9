/* A whole recurrent layer, of any rule. An item is one head of one request, or in a step of decodes of several.
 *
 * A query is pulled back through its chunk's rows to the state with which that began, so a decode step reads
 * the state once, where it lies. Folding a chunk does the same for its keys. */
#include "base/error.h"
#include "cpu/conv.h"
#include "cpu/operators.h"
#include "cpu/prefetch.h"
#include "cpu/threads.h"
#include "plan/gates.h"
#include "plan/host_layer.h"
#include "plan/host_rows.h"

#include <stdlib.h>

enum { TOKENS = RAPT_FOLDED_TOKENS, MOST_REQUESTS = 16, LEAST_ITEMS = 8 }; /* in an item; for a worker */

typedef struct head {
    rapt_host_head host;
    const rapt_simd *simd;
    rapt_head_gates gates;
    rapt_lines state, own; /* the first is the pool's until it changes */
    int dim, dim_v;        /* in whole panels */
    int prefetched;        /* lines of the state */
    int widened_first;     /* names the chunk that `rows` has */
    int next;              /* the item's next request until that is prefetched, or 0 */
    bool has_weights;      /* of the item's head */
    _Alignas(64) rapt_layer_row rows[RAPT_MAX_RECORD_ROWS];
    rapt_filter filters[RAPT_TOKEN_PARTS];
    rapt_vector queries[TOKENS], keys[TOKENS], sums[TOKENS], inputs[RAPT_TOKEN_PARTS][RAPT_MAX_CONV_WIDTH];
    int input_tokens[RAPT_TOKEN_PARTS][RAPT_MAX_CONV_WIDTH]; /* that `inputs` has */
    rapt_vector gate_biases, norm_weights, whole, rest, logs;
    float lines[(RAPT_MAX_STATE_SIZE + 4) * RAPT_LAYER_PITCH];
} head;

static char *line_of(const head *w, int slot, int line) {
    const bool is_column = w->own.are_columns;
    return rapt_state_at(&w->host.p->pool, slot, w->host.head.of_values, is_column ? 0 : line,
                         is_column ? line : 0);
}

static int line_size(const rapt_recurrent *p) {
    return p->pool.transposed ? p->dim : p->dim_v;
}

static void load_state(head *w) {
    const rapt_recurrent *p = w->host.p;
    const rapt_pool *pool = &p->pool;
    const int source = w->host.x.r.source, size = pool->transposed ? w->dim : w->dim_v;
    w->state = w->own = (rapt_lines){w->lines, size + RAPT_MAX_PANEL / 2, pool->transposed ? p->dim_v : p->dim,
                                     size, pool->transposed};
    if (source >= 0 && pool->state.dtype == RAPT_FLOAT32 && size == line_size(p)) {
        w->state.data = (float *)line_of(w, source, 0);
        w->state.stride = (pool->transposed ? pool->column : pool->state.token) / (ptrdiff_t)sizeof(float);
        return;
    }
    for (int i = 0; i < w->own.count; i++) {
        if (source < 0)
            memset(w->lines + i * w->own.stride, 0, (size_t)size * sizeof(float));
        else
            rapt_widen_vector(w->simd, w->lines + i * w->own.stride, line_of(w, source, i), pool->state.dtype,
                              line_size(p));
    }
}

/* Called between the steps that come before the state is read, in which memory would be idle. */
static void prefetch_state(head *w) {
    enum { LINES = 4 };
    for (int i = 0; i < LINES && w->prefetched < w->state.count && w->state.data != w->lines; i++)
        rapt_prefetch_row((const char *)(w->state.data + w->prefetched++ * w->state.stride),
                          w->state.size * (int)sizeof(float));
}

/* What the next request reads before its state, each part of which would otherwise wait for memory in turn. */
static void prefetch_next(head *w) {
    const rapt_recurrent *p = w->host.p;
    const rapt_record_layout *l = w->host.layout;
    if (!w->next)
        return;
    const rapt_request r = rapt_request_at(p, w->next);
    w->next = 0;
    for (rapt_part part = 0; part < RAPT_TOKEN_PARTS && r.length; part++)
        rapt_prefetch_row(rapt_part_at(p, &r, 0, w->host.head, part),
                          part == RAPT_VALUE_PART ? l->value_bytes : l->key_bytes);
    if (r.source < 0 || !rapt_has_recent(p))
        return;
    const char *record = rapt_record_at(p, r.source, w->host.head.of_values);
    const rapt_record_header *header = (const rapt_record_header *)record;
    rapt_prefetch_row(record,
                      l->rows_at + rapt_min(header->final + header->provisional + 1, l->rows) * l->row_bytes);
}

static void begin(rapt_host_head *h) {
    const rapt_recurrent *p = h->p;
    head *w = (head *)h;
    const rapt_norm *norm = &p->gated_norm.norm;
    w->dim = rapt_round_up(p->dim, w->simd->panel), w->dim_v = rapt_round_up(p->dim_v, w->simd->panel);
    w->widened_first = -1, w->prefetched = 0;
    load_state(w);
    if (!h->x.r.length)
        return;
    for (rapt_part part = 0; part < RAPT_TOKEN_PARTS; part++)
        for (int i = 0; i < RAPT_MAX_CONV_WIDTH; i++)
            w->input_tokens[part][i] = INT32_MIN;
    if (w->has_weights)
        return;
    w->has_weights = true;
    w->gates = rapt_head_gates_of(p, h->head.of_values);
    for (int d = 0; d < w->dim && p->gates.per_channel; d++)
        w->gate_biases[d] = d < p->dim ? w->gates.bias + rapt_dt_bias(&p->gates, h->head.of_values, d) : 0;
    for (rapt_part part = 0; part < RAPT_TOKEN_PARTS && p->conv.width; part++) {
        prefetch_state(w);
        rapt_load_filter(w->simd, &w->filters[part], &p->conv, rapt_first_channel(p, h->head, part),
                         rapt_part_size(p, part));
    }
    if (norm->weights)
        rapt_widen_vector(w->simd, w->norm_weights, norm->weights, norm->dtype, p->dim_v);
}

static void store(rapt_host_head *h, int slot) {
    const head *w = (const head *)h;
    for (int i = 0; i < w->state.count; i++)
        w->simd->narrow(line_of(w, slot, i), w->state.data + i * w->state.stride, h->p->pool.state.dtype,
                        line_size(h->p));
}

/* In a chain, an input stays where it is for all the tokens that need it. */
static const float *widened_input(head *w, int token, rapt_part part, int age) {
    const rapt_recurrent *p = w->host.p;
    const int i = w->host.x.tree == RAPT_CHAIN ? (token + RAPT_MAX_CONV_WIDTH) % RAPT_MAX_CONV_WIDTH : age;
    if (w->input_tokens[part][i] != token)
        rapt_widen_vector(w->simd, w->inputs[part][i], rapt_host_input(&w->host, token, part), p->q.dtype,
                          rapt_part_size(p, part));
    w->input_tokens[part][i] = token;
    return w->inputs[part][i];
}

/* Stores a part of the token in q's type. For q and k it also widens that, and returns what normalises it. */
static float take_part(head *w, int token, rapt_part part, void *to, float *wide) {
    const rapt_recurrent *p = w->host.p;
    const int size = rapt_part_size(p, part), dtype = p->q.dtype, bytes = size * rapt_dtype_bytes(dtype);
    prefetch_state(w);
    if (token + TOKENS < w->host.x.r.length)
        rapt_prefetch_row(rapt_host_input(&w->host, token + TOKENS, part), bytes);
    if (p->conv.width) {
        const float *inputs[RAPT_MAX_CONV_WIDTH];
        for (int age = 0, at = token; age < p->conv.width; age++, at = rapt_token_before(w->host.x.tree, at))
            inputs[age] = widened_input(w, at, part, age);
        w->simd->convolve(wide, &w->filters[part], inputs, &p->conv, size);
        w->simd->narrow(to, wide, dtype, size);
    } else {
        memcpy(to, rapt_host_input(&w->host, token, part), (size_t)bytes);
    }
    if (part == RAPT_VALUE_PART)
        return 1;
    rapt_widen_vector(w->simd, wide, to, dtype, size);
    return p->gates.normalizes ? 1 / sqrtf(w->simd->sum_of_squares(wide, w->dim) + RAPT_NORM_EPSILON) : 1;
}

static void take_token(rapt_host_head *h, int token, char *row) {
    const rapt_recurrent *p = h->p;
    const rapt_record_layout *l = h->layout;
    head *w = (head *)h;
    const int b = h->x.r.index, at = h->x.r.start + token, index = h->head.of_values;
    float *query = w->queries[token - h->chunk.tokens.begin];
    w->simd->scale(query, (float)p->scale * take_part(w, token, RAPT_QUERY_PART, w->logs, query), p->dim);
    const float key_factor = take_part(w, token, RAPT_KEY_PART, row + rapt_in_row(l, RAPT_KEY_PART), w->logs);
    take_part(w, token, RAPT_VALUE_PART, row + rapt_in_row(l, RAPT_VALUE_PART), w->logs);
    const rapt_token_gates gates =
        rapt_token_gates_of(p, w->gates, rapt_raw_gate(p, b, at, index, 0), rapt_raw_beta(p, b, at, index));
    *(rapt_row_gates *)row =
        (rapt_row_gates){p->gates.per_channel ? 0 : gates.log_decay, gates.beta, key_factor};
    if (!p->gates.per_channel)
        return;
    rapt_widen_vector(w->simd, w->logs, rapt_at(&p->gates.g, b, at, index), p->gates.g.dtype, p->dim);
    if (p->gates.a_log.data)
        w->simd->activate(w->logs, w->gate_biases, w->gates.rate, p->gates.lower_bound, p->dim);
    memcpy(row + rapt_in_row(l, RAPT_TOKEN_PARTS), w->logs, (size_t)p->dim * sizeof(float));
}

static void widen_rows(head *w) {
    const rapt_record_layout *l = w->host.layout;
    if (w->widened_first == w->host.chunk.first)
        return;
    w->widened_first = w->host.chunk.first;
    for (int i = 0; i < w->host.chunk.rows; i++) {
        const char *row = rapt_host_row(&w->host, i);
        const rapt_row_gates gates = *(const rapt_row_gates *)row;
        rapt_layer_row *to = &w->rows[i];
        prefetch_state(w);
        rapt_widen_vector(w->simd, to->k, row + rapt_in_row(l, RAPT_KEY_PART), l->sizes.dtype, l->sizes.dim);
        w->simd->scale(to->k, gates.key_factor, l->sizes.dim);
        rapt_widen_vector(w->simd, to->v, row + rapt_in_row(l, RAPT_VALUE_PART), l->sizes.dtype,
                          l->sizes.dim_v);
        to->beta = gates.beta, to->erase = l->sizes.rule == RAPT_NO_ERASING ? 0 : gates.beta;
        if (l->sizes.rule == RAPT_CHANNEL_GATES) {
            rapt_widen_vector(w->simd, to->decay, row + rapt_in_row(l, RAPT_TOKEN_PARTS), RAPT_FLOAT32,
                              l->sizes.dim);
            w->simd->exponentiate(to->decay, to->decay, w->dim);
        } else {
            const float decay = gates.log_decay < -69 ? 0 : expf(gates.log_decay);
            for (int d = 0; d < w->dim; d++)
                to->decay[d] = decay;
        }
    }
}

static void write_output(head *w, int token, float *o) {
    const rapt_recurrent *p = w->host.p;
    const rapt_gated_norm *gated = &p->gated_norm;
    const int b = w->host.x.r.index, at = w->host.x.r.start + token, index = w->host.head.of_values;
    if (gated->norm.weights) {
        const float factor =
            1 / sqrtf(w->simd->sum_of_squares(o, p->dim_v) * gated->norm.inverse_dim + gated->norm.eps);
        for (int c = 0; c < p->dim_v; c++)
            o[c] = o[c] * factor * w->norm_weights[c];
        rapt_widen_vector(w->simd, w->logs, rapt_at(&gated->gate, b, at, index), p->q.dtype, p->dim_v);
        w->simd->gate(o, w->logs, gated->is_sigmoid, p->dim_v);
    }
    w->simd->narrow(rapt_at(&p->out, b, at, index), o, p->out.dtype, p->dim_v);
}

static void attend(rapt_host_head *h, rapt_range tokens, int folded) {
    head *w = (head *)h;
    const rapt_view *gate = &h->p->gated_norm.gate;
    const int first = tokens.begin - h->chunk.tokens.begin, count = tokens.end - tokens.begin;
    const float skip = rapt_of_head(&h->p->steps.skips, h->head.of_values);
    if (!count)
        return;
    widen_rows(w);
    for (int i = 0; i < count; i++) {
        const uint32_t rows = rapt_rows_to(&h->x, &h->chunk, tokens.begin + i);
        if (gate->data)
            rapt_prefetch_row(rapt_at(gate, h->x.r.index, h->x.r.start + tokens.begin + i, h->head.of_values),
                              h->layout->value_bytes);
        for (int c = 0; c < w->dim_v; c++)
            w->sums[i][c] = skip != 0 ? skip * w->rows[rapt_last_bit(rows)].v[c] : 0;
        const uint32_t unfolded = rows & ~rapt_first_bits(folded);
        if (h->layout->sizes.rule == RAPT_NO_ERASING)
            w->simd->pull_back_unerased(w->queries[first + i], w->sums[i], w->rows, unfolded, w->dim, w->dim_v);
        else
            w->simd->pull_back(w->queries[first + i], w->sums[i], w->rows, unfolded, false, w->dim, w->dim_v);
    }
    w->simd->apply_state(w->sums, (const rapt_vector *)w->queries + first, count, &w->state);
    prefetch_next(w);
    for (int i = 0; i < count; i++)
        write_output(w, tokens.begin + i, w->sums[i]);
}

/* The keys as they stand at the end of the rows, and the state's decay over all of them. */
static void decay_keys(head *w, int rows) {
    const rapt_record_layout *l = w->host.layout;
    const int channels = l->sizes.rule == RAPT_CHANNEL_GATES ? l->sizes.dim : 1;
    for (int d = 0; d < w->dim; d++)
        w->whole[d] = 1, w->logs[d] = 0;
    for (int i = rows - 1; i >= 0; i--) {
        const char *row = rapt_host_row(&w->host, i);
        const float *logs = l->sizes.rule == RAPT_CHANNEL_GATES
                                ? (const float *)(row + rapt_in_row(l, RAPT_TOKEN_PARTS))
                                : &((const rapt_row_gates *)row)->log_decay;
        for (int d = 0; d < w->dim; d++) {
            const float decay = w->whole[d] * w->rows[i].decay[d];
            w->keys[i][d] = w->rows[i].k[d] * w->whole[d], w->whole[d] = decay < 0x1p-100f ? 0 : decay;
        }
        for (int d = 0; d < channels; d++)
            w->logs[d] += logs[d];
    }
    for (int d = 0; d < w->dim; d++) {
        const rapt_decay decay =
            d < channels ? rapt_decay_of(-w->logs[d]) : (rapt_decay){w->whole[0], w->rest[0]};
        w->whole[d] = decay.whole < 0x1p-100f ? 0 : decay.whole, w->rest[d] = decay.rest;
    }
}

static void fold(rapt_host_head *h, int rows) {
    head *w = (head *)h;
    const bool erases = h->layout->sizes.rule != RAPT_NO_ERASING;
    widen_rows(w);
    for (int i = 0; i < rows; i++) {
        if (!erases) {
            memcpy(w->sums[i], w->rows[i].v, (size_t)w->dim_v * sizeof(float));
            w->simd->scale(w->sums[i], w->rows[i].beta, w->dim_v);
            continue;
        }
        memset(w->keys[i], 0, (size_t)w->dim * sizeof(float));
        memset(w->sums[i], 0, (size_t)w->dim_v * sizeof(float));
        w->simd->pull_back(w->keys[i], w->sums[i], w->rows, rapt_first_bits(i + 1), true, w->dim, w->dim_v);
    }
    if (erases)
        w->simd->apply_state(w->sums, (const rapt_vector *)w->keys, rows, &w->state);
    decay_keys(w, rows);
    w->simd->add_tokens(&w->own, &w->state, w->whole, w->rest, (const rapt_vector *)w->keys,
                        (const rapt_vector *)w->sums, rows);
    w->state = w->own;
}

typedef struct job {
    const rapt_recurrent *p;
    const rapt_simd *simd;
    head *heads;  /* one for each worker */
    int requests; /* in an item */
} job;

static int requests_in_item(const rapt_recurrent *p, int workers) {
    const int64_t tokens = rapt_total_tokens(&p->tokens, p->batch),
                  most = (int64_t)p->batch * p->heads / ((int64_t)workers * LEAST_ITEMS);
    if (tokens > (int64_t)p->batch * (p->recent.layout.sizes.drafts + 1) || most < 1)
        return 1;
    return most < MOST_REQUESTS ? (int)most : MOST_REQUESTS;
}

static void run_item(const void *data, int64_t item, int worker) {
    static const rapt_host_math math = {begin, take_token, attend, fold, store};
    const job *j = data;
    const int first = (int)(item / j->p->heads) * j->requests,
              end = first + rapt_min(j->requests, j->p->batch - first);
    head *w = &j->heads[worker];
    w->simd = j->simd, w->has_weights = false;
    for (int b = first; b < end; b++) {
        w->next = b + 1 < end ? b + 1 : 0;
        rapt_run_host_head(j->p, b, (int)(item % j->p->heads), &math, &w->host);
    }
}

rapt_status rapt_cpu_layer(const rapt_recurrent *p, const rapt_isa *isa, const rapt_exec *exec) {
    const int workers = rapt_worker_count(exec);
    const job j = {p, isa->simd, aligned_alloc(_Alignof(head), (size_t)workers * sizeof(head)),
                   requests_in_item(p, workers)};
    if (!j.heads)
        return rapt_fail(RAPT_ERROR_RUNTIME, "could not allocate %zu bytes of scratch memory",
                         (size_t)workers * sizeof(head));
    rapt_count_launch(&isa->kernels->layer);
    rapt_clear_unowned_tokens(p);
    rapt_run_tasks(exec, workers, (int64_t)rapt_ceil_div(p->batch, j.requests) * p->heads, run_item, &j);
    rapt_cpu_store_histories(p, exec);
    free(j.heads);
    return RAPT_OK;
}

rapt_status rapt_cpu_mamba2(const rapt_problem *problem, const rapt_isa *isa, const rapt_exec *exec) {
    return rapt_cpu_layer(&problem->recurrent, isa, exec);
}

rapt_status rapt_cpu_settle_states(const rapt_problem *problem, const rapt_isa *isa, const rapt_exec *exec) {
    return rapt_cpu_layer(&problem->recurrent, isa, exec);
}
