/* From a problem to the job that a plug-in gets. */
#include "core/job.h"

#include "base/error.h"
#include "core/mirror.h"
#include "plan/host_rows.h"

typedef struct builder {
    rapt_job job;
    rapt_mirror mirror;
} builder;

/* The strides are in bytes. */
static rapt_tensor tensor_of(const builder *b, const char *data, int dtype, int ndim, const int64_t *shape,
                             const int64_t *strides) {
    rapt_tensor t = {.data = (char *)data, .dtype = dtype, .device = b->mirror.problem.device, .ndim = ndim};
    for (int i = 0; i < ndim; i++) {
        t.shape[i] = shape[i];
        t.strides[i] = strides[i] / rapt_dtype_bytes(dtype);
    }
    return t;
}

/* Without `dim`, a number for each row, or absent. */
static rapt_tensor rows_of(const builder *b, rapt_view view, int dtype, int outer, int tokens, int heads,
                           int dim) {
    if (!dim && !view.data)
        return (rapt_tensor){0};
    return tensor_of(b, view.data, dtype, dim ? 4 : 3, (int64_t[]){outer, tokens, heads, dim},
                     (int64_t[]){view.outer, view.token, view.head, rapt_dtype_bytes(dtype)});
}

/* Absent without data. */
static rapt_tensor matrix_of(const builder *b, const char *data, int dtype, int rows, int columns, int64_t down,
                             int64_t across) {
    return data ? tensor_of(b, data, dtype, 2, (int64_t[]){rows, columns}, (int64_t[]){down, across})
                : (rapt_tensor){0};
}

static rapt_tensor floats_of(const builder *b, rapt_view view, int rows, int heads) {
    return matrix_of(b, view.data, RAPT_FLOAT32, rows, heads, view.outer, view.head);
}

static int outer_count(const rapt_tokens *tokens, int batch) {
    return tokens->offsets.width ? 1 : batch;
}

static void describe_cache(builder *b, const rapt_cache *c, int descale_rows) {
    b->job.k = rows_of(b, c->k, c->dtype, c->pages, c->page_size, c->kv_heads, c->dim);
    b->job.v = rows_of(b, c->v, c->dtype, c->pages, c->page_size, c->kv_heads, c->dim_v);
    b->job.k_descale = floats_of(b, c->k_descale, descale_rows, c->kv_heads);
    b->job.v_descale = floats_of(b, c->v_descale, descale_rows, c->kv_heads);
}

static void describe_new_rows(builder *b, const rapt_cache *c, rapt_view k, rapt_view v, int dtype, int outer,
                              int tokens) {
    b->job.new_k = rows_of(b, k, dtype, outer, tokens, c->kv_heads, c->dim);
    if (!c->latent)
        b->job.new_v = rows_of(b, v, dtype, outer, tokens, c->kv_heads, c->dim_v);
}

static void list_moves(builder *b, const rapt_attention *p) {
    const int outer = outer_count(&p->appended, p->batch), page_size = p->cache.page_size;
    rapt_move *moves = rapt_mirror_array(&b->mirror, (int64_t)outer * p->appended.count, sizeof *moves);
    describe_new_rows(b, &p->cache, p->new_k, p->new_v, p->dtype, outer, p->appended.count);
    b->job.moves = moves;
    for (int i = 0; moves && i < p->batch; i++) {
        const rapt_sequence s = rapt_sequence_at(p, i);
        for (int t = 0, count; t < s.new_len; t += count) {
            const int position = s.new_position + t;
            count = rapt_min(s.new_len - t, page_size - position % page_size);
            moves[b->job.move_count++] = (rapt_move){.outer = p->appended.offsets.width ? 0 : i,
                                                     .token = s.new_start + t,
                                                     .count = count,
                                                     .page = rapt_page_of(p, s.row, position / page_size),
                                                     .offset = position % page_size,
                                                     .turn = position,
                                                     .sequence = i};
        }
    }
}

/* Without queries if none sees a key. Only the first queries, which stand before the keys, can be blind. */
static rapt_span span_of(const rapt_attention *p, int sequence) {
    const rapt_sequence s = rapt_sequence_at(p, sequence);
    const int blind = rapt_max(s.q_len - s.k_len - (p->mask.chunk ? 0 : p->mask.right), 0);
    if (!s.k_len || !s.q_len)
        return (rapt_span){0};
    const rapt_range keys = rapt_visible(p, &s, blind, s.q_len - 1);
    return (rapt_span){.sequence = sequence,
                       .outer = p->queries.offsets.width ? 0 : sequence,
                       .q_start = s.q_start + blind,
                       .q_len = s.q_len - blind,
                       .k_start = s.k_start + keys.begin,
                       .k_len = keys.end - keys.begin,
                       .hidden = keys.begin,
                       .turn = rapt_query_turn(p, &s, blind)};
}

static void list_spans(builder *b, const rapt_attention *p) {
    rapt_job *job = &b->job;
    rapt_span *spans = rapt_mirror_array(&b->mirror, p->batch, sizeof *spans);
    if (!spans)
        return;
    int64_t rows = 0;
    job->spans = spans;
    for (int i = 0; i < p->batch; i++) {
        const rapt_span span = span_of(p, i);
        if (!span.q_len)
            continue;
        spans[job->span_count++] = span;
        rows += span.q_len;
        job->columns =
            rapt_max((int)job->columns, rapt_ceil_div((int)(span.k_start + span.k_len), p->cache.page_size));
    }
    job->covered = rows == job->q.shape[0] * job->q.shape[1];

    int32_t *pages = rapt_mirror_array(&b->mirror, job->span_count * job->columns, sizeof *pages);
    job->pages = pages;
    for (int i = 0; pages && i < job->span_count; i++) {
        const int row = rapt_sequence_at(p, (int)spans[i].sequence).row;
        for (int column = 0; column < job->columns; column++) {
            const int64_t page = rapt_page_of(p, row, column);
            pages[i * job->columns + column] = page >= 0 && page < p->cache.pages ? (int32_t)page : 0;
        }
    }
}

static int64_t side_of(int side) {
    return side < RAPT_MAX_SIZE ? side : -1;
}

/* `tree` is the one on the device. */
static void describe_attention(builder *b, const rapt_attention *p, rapt_indices tree) {
    rapt_job *job = &b->job;
    const rapt_rotary *r = &p->rotary;
    const int outer = outer_count(&p->queries, p->batch), tokens = p->queries.count;
    job->q = rows_of(b, p->q, p->dtype, outer, tokens, p->heads, p->cache.dim);
    job->out = rows_of(b, p->out, p->dtype, outer, tokens, p->heads, p->cache.dim_v);
    job->lse = rows_of(b, p->lse, RAPT_FLOAT32, outer, tokens, p->heads, 0);
    describe_cache(b, &p->cache, p->batch);
    job->rotary_cos =
        matrix_of(b, r->cos.data, r->dtype, r->positions, r->pairs, r->cos.token, rapt_dtype_bytes(r->dtype));
    job->rotary_sin =
        matrix_of(b, r->sin.data, r->dtype, r->positions, r->pairs, r->sin.token, rapt_dtype_bytes(r->dtype));
    job->rotary_interleaved = r->interleaved;
    job->queries_advance = r->queries_advance;
    job->scale = p->scale;
    job->softcap = p->softcap;
    job->window_left = side_of(p->mask.left);
    job->window_right = side_of(p->mask.right);
    job->attention_chunk = p->mask.chunk;
    job->alibi_slopes = floats_of(b, p->slopes, p->batch, p->heads);
    if (p->sinks.data)
        job->sinks = tensor_of(b, p->sinks.data, p->sinks_dtype, 1, (int64_t[]){p->heads}, &p->sinks.head);
    job->tree_mask = matrix_of(b, tree.data, RAPT_INT64, outer, tokens, tree.row, tree.column);
    if (p->append)
        list_moves(b, p);
    list_spans(b, p);
}

static void describe_writing(builder *b, const rapt_writing *p) {
    rapt_move *moves = rapt_mirror_array(&b->mirror, p->tokens, sizeof *moves), *last = NULL;
    describe_cache(b, &p->cache, p->tokens);
    describe_new_rows(b, &p->cache, p->k, p->v, p->dtype, 1, p->tokens);
    b->job.moves = moves;
    const bool scaled = p->cache.k_descale.outer || p->cache.v_descale.outer;
    for (int t = 0; moves && t < p->tokens; t++) {
        const int64_t slot = rapt_index(&p->slots, t, 0);
        if (slot < 0)
            continue;
        const rapt_move move = {.token = t,
                                .count = 1,
                                .page = slot / p->cache.page_size,
                                .offset = slot % p->cache.page_size,
                                .sequence = t};
        if (last && !scaled && last->page == move.page && last->offset + last->count == move.offset &&
            last->token + last->count == t) {
            last->count++;
        } else {
            last = &moves[b->job.move_count++];
            *last = move;
        }
    }
}

static void describe_lightning(builder *b, const rapt_lightning_problem *p) {
    rapt_job *job = &b->job;
    const int outer = outer_count(&p->tokens, p->batch), tokens = p->tokens.count;
    const rapt_view by_head = {p->state.data, p->state.outer, p->state.head, p->state.token};
    job->q = rows_of(b, p->q, p->dtype, outer, tokens, p->heads, p->dim);
    job->k = rows_of(b, p->k, p->dtype, outer, tokens, p->heads, p->dim);
    job->v = rows_of(b, p->v, p->dtype, outer, tokens, p->heads, p->dim_v);
    job->out = rows_of(b, p->out, p->dtype, outer, tokens, p->heads, p->dim_v);
    job->state = rows_of(b, by_head, p->state_dtype, p->slots, p->heads, p->dim, p->dim_v);
    job->scale = p->scale;
    const rapt_range owned = rapt_owned_tokens(&p->tokens, p->batch);
    job->covered = owned.end - owned.begin == tokens;

    rapt_recurrence *requests = rapt_mirror_array(&b->mirror, p->batch, sizeof *requests);
    float *slopes = rapt_mirror_array(&b->mirror, p->heads, sizeof *slopes);
    rapt_fault unused;
    job->request_count = p->batch;
    job->requests = requests;
    job->slopes = slopes;
    for (int h = 0; slopes && h < p->heads; h++)
        rapt_read_slope(p, h, &slopes[h], &unused);
    for (int i = 0; requests && i < p->batch; i++) {
        const rapt_request r = rapt_request_at(p, i);
        requests[i] =
            (rapt_recurrence){p->tokens.offsets.width ? 0 : i, r.start, r.length, r.source, r.destination};
    }
}

static void describe_merging(builder *b, const rapt_merging *p) {
    rapt_job *job = &b->job;
    rapt_tensor *outs[] = {&job->out_a, &job->out_b, &job->out},
                *lses[] = {&job->lse_a, &job->lse_b, &job->lse};
    const rapt_view out_views[] = {p->out_a, p->out_b, p->out}, lse_views[] = {p->lse_a, p->lse_b, p->lse};
    for (int i = 0; i < 3; i++) {
        *outs[i] = rows_of(b, out_views[i], p->dtype, p->batch, p->tokens, p->heads, p->dim);
        *lses[i] = rows_of(b, lse_views[i], RAPT_FLOAT32, p->batch, p->tokens, p->heads, 0);
    }
}

rapt_status rapt_run_plugin(const rapt_plugin *plugin, const rapt_call *call) {
    builder b = {.job = {.size = sizeof b.job, .needs = &call->needs, .stream = call->exec.stream},
                 .mirror = rapt_open_mirror(plugin, call)};
    const rapt_problem *problem = &b.mirror.problem;
    if (!b.mirror.status) {
        switch (problem->op) {
        case RAPT_OP_ATTENTION:
            describe_attention(&b, &problem->attention, call->problem->attention.tree);
            break;
        case RAPT_OP_WRITE:
            describe_writing(&b, &problem->writing);
            break;
        case RAPT_OP_LIGHTNING:
            describe_lightning(&b, &problem->lightning);
            break;
        case RAPT_OP_MERGE:
            describe_merging(&b, &problem->merging);
            break;
        }
    }
    rapt_reason why = {""};
    const rapt_status status =
        b.mirror.status ? b.mirror.status : rapt_fail_reason(plugin->run(&b.job, &why), &why);
    rapt_close_mirror(&b.mirror);
    return status;
}
