/* Softmax attention's index values on the host: checked, and for a plug-in resolved to moves and spans. */
#include "core/ops/softmax.h"

#include "plan/bias.h"
#include "plan/chosen.h"
#include "plan/host_rows.h"

static bool pages_exist(const rapt_attention *p, const rapt_sequence *s, int begin, int end,
                        rapt_fault *fault) {
    if (!p->table.width || begin == end)
        return true;
    for (int column = begin / p->cache.page_size; column <= (end - 1) / p->cache.page_size; column++)
        if (!rapt_page_exists(p, rapt_page_of(p, s->row, column), fault))
            return false;
    return true;
}

/* `keys` and `tree` are what the masks show to `queries`. */
static bool seen_pages_exist(const rapt_attention *p, const rapt_sequence *s, rapt_range queries,
                             rapt_range keys, uint64_t tree, rapt_fault *fault) {
    if (rapt_has_bias(p)) {
        for (int j = keys.begin; p->table.width && j < keys.end; j++)
            if (!pages_exist(p, s, s->k_start + j, s->k_start + j + 1, fault) &&
                rapt_bias_shows(p, s, queries, (rapt_range){0, p->heads}, j))
                return false;
        return true;
    }
    const int tree_start = rapt_tree_start(p, s), plain = rapt_max(rapt_min(keys.end, tree_start), keys.begin);
    if (!pages_exist(p, s, s->k_start + keys.begin, s->k_start + plain, fault))
        return false;
    for (int j = plain; j < keys.end; j++)
        if (rapt_tree_shows(tree_start, tree, j) &&
            !pages_exist(p, s, s->k_start + j, s->k_start + j + 1, fault))
            return false;
    return true;
}

static bool choice_is_legal(const rapt_attention *p, const rapt_sequence *s, int i, int kv_head,
                            bool checks_pages, rapt_fault *fault) {
    const rapt_choice c = rapt_choice_of(p, s, i, kv_head);
    for (int index = 0; index < rapt_chosen_count(p, &c); index += c.block) {
        const int64_t entry = rapt_entry_at(p, &c, index);
        if (!rapt_entry_is_legal(&c, entry, fault))
            return false;
        if (entry < 0 || !checks_pages)
            continue;
        const int first = (int)entry * p->chosen.block;
        if (!seen_pages_exist(
                p, s, (rapt_range){i, i + 1},
                (rapt_range){rapt_max(first, c.seen.begin), rapt_min(first + p->chosen.block, c.seen.end)},
                c.tree, fault))
            return false;
    }
    return true;
}

/* Where the entries outnumber the pages, it is quicker to find that all of those are good. */
static bool choices_are_legal(const rapt_attention *p, const rapt_sequence *s, rapt_fault *fault) {
    const bool checks_pages =
        p->table.width && (s->k_len / p->cache.page_size > (int64_t)s->q_len * p->chosen.count ||
                           !pages_exist(p, s, s->k_start, s->k_start + s->k_len, fault));
    for (int i = 0; i < s->q_len && p->chosen.count; i++)
        for (int head = 0; head < (p->chosen.entries.head ? p->cache.kv_heads : 1); head++)
            if (!choice_is_legal(p, s, i, head, checks_pages, fault))
                return false;
    return true;
}

static bool sequences_are_legal(const rapt_attention *p, rapt_fault *fault) {
    for (int b = 0; b < p->batch; b++) {
        rapt_sequence s;
        if (!rapt_resolve(p, b, &s, fault) ||
            !pages_exist(p, &s, s.new_position, s.new_position + s.new_len, fault))
            return false;
        if (!s.q_len || !s.k_len)
            continue;
        for (int i = 0; p->rotary.rows.width && i < s.q_len; i++)
            if (rapt_query_rope_position(p, &s, i, fault) < 0)
                return false;
        if (p->chosen.block
                ? !choices_are_legal(p, &s, fault)
                : !seen_pages_exist(p, &s, (rapt_range){0, s.q_len}, rapt_visible(p, &s, 0, s.q_len - 1),
                                    rapt_tree_bits(p, &s, 0, s.q_len - 1), fault))
            return false;
    }
    return true;
}

rapt_status rapt_check_sequences(const rapt_problem *problem) {
    rapt_fault fault;
    return sequences_are_legal(&problem->attention, &fault) ? RAPT_OK : rapt_fail_fault(&fault);
}

void rapt_fetch_sequences(rapt_job_builder *b) {
    rapt_attention *p = &b->problem.attention;
    rapt_fetch(b, &p->queries.offsets, p->batch + 1, 1, 0);
    rapt_fetch(b, &p->appended.offsets, p->batch + 1, 1, 0);
    rapt_fetch(b, &p->key_offsets, p->batch + 1, 1, 0);
    rapt_fetch(b, &p->lengths, p->batch, 1, 0);
    rapt_fetch(b, &p->row_of, p->batch, 1, 0);
    rapt_fetch(b, &p->leftpad, p->batch, 1, 0);
    rapt_fetch(b, &p->tree, p->queries.offsets.width ? 1 : p->batch, p->queries.count, 0);
    rapt_view *entries = &p->chosen.entries;
    entries->data =
        rapt_fetch_strided(b, entries->data, entries->dtype, 4,
                           (const int64_t[]){rapt_outer_count(&p->queries, p->batch), p->queries.count,
                                             p->cache.kv_heads, p->chosen.count},
                           (const int64_t[]){entries->outer, entries->token, entries->head, p->chosen.step});
    if (!p->table.width)
        return;
    rapt_fetch(b, &p->table, p->row_of.width ? p->rows : p->batch,
               rapt_ceil_div(p->capacity, p->cache.page_size), 0);
    rapt_view *bias = &p->bias.rows; /* it says which pages are needed */
    bias->data = rapt_fetch_strided(b, bias->data, bias->dtype, 4,
                                    (const int64_t[]){p->batch, p->queries.count, p->heads, p->capacity},
                                    (const int64_t[]){bias->outer, bias->token, bias->head, p->bias.step});
}

static void list_moves(rapt_job_builder *b, const rapt_attention *p) {
    const int outer = rapt_outer_count(&p->appended, p->batch), page_size = p->cache.page_size;
    rapt_move *moves = rapt_job_array(b, (int64_t)outer * p->appended.count, sizeof *moves);
    rapt_job_new_rows(b, &p->cache, p->new_k, p->new_v, outer, p->appended.count);
    b->job.moves = moves;
    for (int i = 0; moves && i < p->batch; i++) {
        const rapt_sequence s = rapt_sequence_at(p, i);
        for (int t = 0, count; t < s.new_len; t += count) {
            const int position = s.new_position + t;
            count = p->rotary.pairs && rapt_has_tree(p, &s)
                        ? 1
                        : rapt_min(s.new_len - t, page_size - position % page_size);
            moves[b->job.move_count++] = (rapt_move){
                .outer = p->appended.offsets.width ? 0 : i,
                .token = s.new_start + t,
                .count = count,
                .page = rapt_page_of(p, s.row, position / page_size),
                .offset = position % page_size,
                .turn = p->rotary.pairs ? rapt_key_rope_position(p, &s, t, &(rapt_fault){0}) : position,
                .sequence = i};
        }
    }
}

/* Without queries if none sees a key. Only the first queries, which stand before the keys, can be blind. */
static rapt_span span_of(const rapt_attention *p, int sequence) {
    const rapt_sequence s = rapt_sequence_at(p, sequence);
    const bool has_tree = rapt_has_tree(p, &s);
    const int blind =
        has_tree ? 0 : rapt_max(s.q_len - s.k_len - (p->mask.chunk || p->tree.width ? 0 : p->mask.right), 0);
    if (!s.k_len || !s.q_len || (p->chosen.block && !p->chosen.count))
        return (rapt_span){0};
    const rapt_range keys = rapt_visible(p, &s, blind, s.q_len - 1);
    return (rapt_span){.sequence = sequence,
                       .outer = p->queries.offsets.width ? 0 : sequence,
                       .q_start = s.q_start + blind,
                       .q_len = s.q_len - blind,
                       .k_start = s.k_start + keys.begin,
                       .k_len = keys.end - keys.begin,
                       .hidden = keys.begin,
                       .turn = has_tree ? s.k_start + s.k_len - s.q_len
                                        : rapt_query_rope_position(p, &s, blind, &(rapt_fault){0})};
}

static void list_spans(rapt_job_builder *b, const rapt_attention *p) {
    rapt_job *job = &b->job;
    rapt_span *spans = rapt_job_array(b, p->batch, sizeof *spans);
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

    int32_t *pages = rapt_job_array(b, job->span_count * job->columns, sizeof *pages);
    job->pages = pages;
    for (int i = 0; pages && i < job->span_count; i++) {
        const int row = rapt_sequence_at(p, (int)spans[i].sequence).row;
        for (int column = 0; column < job->columns; column++) {
            const int64_t page = rapt_page_of(p, row, column);
            pages[i * job->columns + column] = page >= 0 && page < p->cache.pages ? (int32_t)page : 0;
        }
    }
}

/* Only the lengths tell whether a sequence is too long for its tree mask. */
static void list_trees(rapt_job_builder *b, const rapt_attention *p) {
    int32_t *is_tree = rapt_job_array(b, b->job.span_count, sizeof *is_tree);
    b->job.span_is_tree = is_tree;
    for (int i = 0; is_tree && i < b->job.span_count && !b->status; i++) {
        const rapt_sequence s = rapt_sequence_at(p, (int)b->job.spans[i].sequence);
        is_tree[i] = rapt_has_tree(p, &s);
        if (!is_tree[i] && !(b->plugin->info->features & RAPT_FEATURE_TREE_POSITIONS))
            b->status = rapt_fail(RAPT_ERROR_UNSUPPORTED,
                                  "provider '%.40s' refuses this call: it lacks tree_positions, and under "
                                  "tree_mask sequence %d has %d queries",
                                  b->plugin->info->name, s.index, s.q_len);
    }
}

static int64_t side_of(int side) {
    return side < RAPT_MAX_SIZE ? side : -1;
}

void rapt_describe_attention(rapt_job_builder *b) {
    const rapt_attention *p = &b->problem.attention;
    const rapt_indices tree = b->given->attention.tree;
    rapt_job *job = &b->job;
    const rapt_rotary *r = &p->rotary;
    const int outer = rapt_outer_count(&p->queries, p->batch), tokens = p->queries.count;
    job->q = rapt_job_rows(b, p->q, outer, tokens, p->heads, p->cache.dim);
    job->out = rapt_job_rows(b, p->out, outer, tokens, p->heads, p->cache.dim_v);
    job->lse = rapt_job_rows(b, p->lse, outer, tokens, p->heads, 0);
    if (p->qv.dtype)
        job->qv = rapt_job_rows(b, p->qv, outer, tokens, p->heads, p->cache.dim_v);
    job->q_descale = rapt_job_matrix(b, p->q_descale.data, RAPT_FLOAT32, p->batch, p->cache.kv_heads,
                                     p->q_descale.outer, p->q_descale.head);
    rapt_job_cache(b, &p->cache, p->batch);
    job->rotary_cos = rapt_job_matrix(b, r->cos.data, r->cos.dtype, r->positions, r->pairs, r->cos.token,
                                      rapt_dtype_bytes(r->cos.dtype));
    job->rotary_sin = rapt_job_matrix(b, r->sin.data, r->cos.dtype, r->positions, r->pairs, r->sin.token,
                                      rapt_dtype_bytes(r->cos.dtype));
    job->rotary_interleaved = r->interleaved;
    job->queries_advance = r->queries_advance;
    job->scale = p->scale;
    job->softcap = p->softcap;
    job->window_left = side_of(p->mask.left);
    job->window_right = side_of(p->mask.right);
    job->attention_chunk = p->mask.chunk;
    job->alibi_slopes =
        rapt_job_matrix(b, p->slopes.data, RAPT_FLOAT32, p->batch, p->heads, p->slopes.outer, p->slopes.head);
    if (p->sinks.data)
        job->sinks = (rapt_tensor){p->sinks.data,     p->sinks.dtype,
                                   b->problem.device, 1,
                                   {p->heads},        {p->sinks.head / rapt_dtype_bytes(p->sinks.dtype)}};
    job->tree_mask = rapt_job_matrix(b, tree.data, RAPT_INT64, outer, tokens, tree.row, tree.column);
    if (p->chosen.count) {
        const rapt_chosen *chosen = &b->given->attention.chosen;
        job->key_indices = rapt_job_rows(b, chosen->entries, outer, tokens, p->cache.kv_heads, chosen->count);
        job->key_indices.strides[3] = chosen->step / rapt_dtype_bytes(chosen->entries.dtype);
    }
    job->key_block = p->chosen.block;
    if (rapt_has_bias(p)) {
        job->bias = rapt_job_rows(b, b->given->attention.bias.rows, outer, tokens, p->heads, p->capacity);
        job->bias.strides[3] = p->bias.step / rapt_dtype_bytes(p->bias.rows.dtype);
    }
    if (p->append)
        list_moves(b, p);
    list_spans(b, p);
    if (p->tree.width)
        list_trees(b, p);
}
