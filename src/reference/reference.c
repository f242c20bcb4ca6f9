/* The oracle: every operator as plain loops in double precision, on one thread. It has a mask, a rotary
 * embedding and an append of its own, so that it cannot share a mistake with the kernels. */
#include "reference/reference.h"

#include "base/provider.h"
#include "plan/groups.h"
#include "plan/host_rows.h"
#include "reference/cache.h"

static int64_t floor_div(int64_t a, int64_t b) {
    return a >= 0 ? a / b : -((b - 1 - a) / b);
}

static bool is_tree(const rapt_attention *p, const rapt_sequence *s) {
    return p->tree.width && s->q_len <= RAPT_MAX_TREE_SIZE;
}

static bool has_bit(const rapt_attention *p, const rapt_sequence *s, int i, int bit) {
    return rapt_index(&p->tree, s->index, s->q_start + i) >> bit & 1;
}

/* Where key j stands. Query i stands with key i + Lk - Lq. */
static int position_of(const rapt_attention *p, const rapt_sequence *s, int j) {
    const int first_own = s->k_len - s->q_len;
    if (!is_tree(p, s) || j < first_own)
        return j;
    int position = first_own - 1;
    for (int bit = 0; bit < s->q_len; bit++)
        position += has_bit(p, s, j - first_own, bit);
    return position;
}

static int rope_position_of(const rapt_attention *p, const rapt_sequence *s, int j) {
    return rapt_max(s->k_start + position_of(p, s, j), 0);
}

static double bias_of(const rapt_attention *p, const rapt_sequence *s, int i, int h, int j) {
    const rapt_view *rows = &p->bias.rows;
    if (!rows->dtype)
        return 0;
    const char *at = rapt_at(rows, s->index, i, h) + (s->k_start + j) * p->bias.step;
    return rows->dtype != RAPT_BOOL ? rapt_load(at, rows->dtype, 0) : *at ? 0 : -INFINITY;
}

static bool sees(const rapt_attention *p, const rapt_sequence *s, int i, int h, int j) {
    if (p->key_ratio) /* key j stands with the last token of its group */
        return (p->mask.right || (int64_t)(j + 1) * p->key_ratio <= s->new_position - s->q_len + i + 1) &&
               bias_of(p, s, i, h, j) != -INFINITY;
    const int first_own = s->k_len - s->q_len, q_pos = position_of(p, s, first_own + i),
              k_pos = position_of(p, s, j);
    const int right = p->tree.width && !is_tree(p, s) ? 0 : p->mask.right;
    return (!is_tree(p, s) || j < first_own || has_bit(p, s, i, j - first_own)) &&
           q_pos - k_pos <= p->mask.left && k_pos - q_pos <= right &&
           (!p->mask.chunk || floor_div(q_pos, p->mask.chunk) == floor_div(k_pos, p->mask.chunk)) &&
           bias_of(p, s, i, h, j) != -INFINITY;
}

static void rotate(const rapt_rotary *r, int position, float *x) {
    for (int i = 0; i < r->pairs; i++) {
        float *a = &x[r->interleaved ? 2 * i : i], *b = a + (r->interleaved ? 1 : r->pairs);
        const float cos = rapt_load(rapt_at(&r->cos, 0, position, 0), r->cos.dtype, i), first = *a;
        const float sin = rapt_load(rapt_at(&r->sin, 0, position, 0), r->cos.dtype, i);
        *a = first * cos - *b * sin;
        *b = first * sin + *b * cos;
    }
}

static void normalise(const rapt_norm *norm, float *x, int dim) {
    double squares = 0;
    for (int d = 0; d < dim; d++)
        squares += (double)x[d] * x[d];
    for (int d = 0; d < dim; d++)
        x[d] = (float)(x[d] / sqrt(squares / dim + norm->eps) * rapt_load(norm->weights, norm->dtype, d));
}

/* What happens to a query or a key on its way. Zeros are nothing. */
typedef struct changes {
    rapt_norm norm;
    rapt_rotary rotary;
    int position;
} changes;

/* What is not normed, rotated or quantised keeps its bits. */
static void put_row(rapt_cached_row to, const char *from, int dtype, int dim, const changes *how) {
    float x[RAPT_MAX_HEAD_SIZE] = {0};
    for (int d = 0; d < dim; d++)
        x[d] = rapt_decode(from, dtype, d);
    if (how->norm.weights)
        normalise(&how->norm, x, dim);
    rotate(&how->rotary, how->position, x);
    if (to.first_scale) {
        rapt_reference_quantise(&to, x, dim);
        return;
    }
    const bool quantises = to.dtype != dtype;
    if (!quantises)
        memcpy(to.data, from, (size_t)rapt_dtype_bytes(dtype) * (size_t)dim);
    for (int d = 0; d < (quantises || how->norm.weights ? dim : 2 * how->rotary.pairs); d++)
        rapt_encode(to.data, to.dtype, d, quantises ? x[d] / to.descale : x[d]);
}

/* Stores token `t` of `outer` in k and v. */
static void put_token(const rapt_cache *c, int64_t page, int64_t offset, const rapt_view *k, const rapt_view *v,
                      int outer, int t, int row, const changes *of_keys) {
    for (int h = 0; h < c->kv_heads; h++) {
        put_row(rapt_reference_row(c, false, page, offset, h, row), rapt_at(k, outer, t, h), k->dtype, c->dim,
                of_keys);
        if (!c->latent)
            put_row(rapt_reference_row(c, true, page, offset, h, row), rapt_at(v, outer, t, h), v->dtype,
                    c->dim_v, &(changes){0});
    }
}

/* Of a query or its key, unless rotary_positions says another. */
static int rope_row(const rapt_attention *p, const rapt_sequence *s, int i, int position) {
    return p->rotary.rows.width ? (int)rapt_index(&p->rotary.rows, s->index, s->q_start + i) : position;
}

static rapt_cached_row key_at(const rapt_attention *p, const rapt_sequence *s, bool is_v, int h, int j) {
    const int position = s->k_start + j, size = p->cache.page_size;
    return rapt_reference_row(&p->cache, is_v, rapt_page_of(p, s->row, position / size), position % size,
                              h / p->group, s->index);
}

static double dot(const double *q, rapt_cached_row row, int dim) {
    double x = 0;
    for (int d = 0; d < dim; d++)
        x += q[d] * rapt_reference_element(&row, d);
    return x;
}

/* In the coordinates in which the cache holds its rows. */
static void widen_query(double *to, const void *q, int dtype, int dim, int rotation) {
    for (int d = 0; d < dim; d++)
        to[d] = rapt_decode(q, dtype, d);
    rapt_reference_rotate(to, dim, rotation, false);
}

/* `q` has the query and then its qv. */
static double score(const rapt_attention *p, const rapt_sequence *s, const double *q, int i, int h, int j) {
    double x = dot(q, key_at(p, s, false, h, j), p->cache.dim);
    if (p->qv.dtype)
        x += dot(q + p->cache.dim, key_at(p, s, true, h, j), p->cache.dim_v);
    x *= p->scale * rapt_descale(&p->q_descale, s->index, h / p->group);
    if (p->softcap > 0)
        x = p->softcap * tanh(x / p->softcap);
    if (p->slopes.data)
        x -= *rapt_float_at(&p->slopes, s->index, 0, h) *
             fabs((double)position_of(p, s, i + s->k_len - s->q_len) - position_of(p, s, j));
    return x + bias_of(p, s, i, h, j);
}

/* Of a block of chosen keys, as many as a sequence can have. */
static int keys_of_block(const rapt_attention *p, const rapt_sequence *s) {
    return rapt_min(p->chosen.block, s->k_len);
}

/* The n-th of the keys that a query may attend to, or -1 if it does not. */
static int nth_key(const rapt_attention *p, const rapt_sequence *s, int i, int h, int n) {
    const rapt_chosen *c = &p->chosen;
    int64_t j = n;
    if (c->block) {
        const rapt_indices entries = {rapt_at(&c->entries, s->index, s->q_start + i, h / p->group), c->step, 0,
                                      rapt_dtype_bytes(c->entries.dtype)};
        const int64_t entry = rapt_index(&entries, n / keys_of_block(p, s), 0);
        j = entry < 0 ? -1 : entry * c->block + n % keys_of_block(p, s);
    }
    return j >= 0 && j < s->k_len && sees(p, s, i, h, (int)j) ? (int)j : -1;
}

/* `out` has the values' sum with weights of exp(score - row_max), which add up to `sum`. */
static void finish_row(const rapt_attention *p, int b, int token, int h, const double *out, double row_max,
                       double sum) {
    const double own = row_max + log(sum),
                 prior = p->prior_out.dtype ? *rapt_float_at(&p->prior_lse, b, token, h) : -INFINITY;
    const double lse = isinf(prior) ? own : fmax(own, prior) + log1p(exp(-fabs(own - prior)));
    for (int d = 0; d < rapt_out_dim(p); d++) {
        double x = sum == 0 ? 0 : out[d] / sum;
        if (!isinf(prior))
            x = exp(own - lse) * x +
                exp(prior - lse) * rapt_load(rapt_at(&p->prior_out, b, token, h), p->prior_out.dtype, d);
        if (p->gate.dtype && (x != 0 || sum != 0))
            x /= 1 + exp(-(double)rapt_load(rapt_at(&p->gate, b, token, h), p->gate.dtype, d));
        rapt_store(rapt_at(&p->out, b, token, h), p->out.dtype, d, (float)x);
    }
    if (p->lse.data)
        *rapt_float_at(&p->lse, b, token, h) = (float)lse;
}

static void attend_row(const rapt_attention *p, const rapt_sequence *s, int i, int h) {
    const int token = s->q_start + i,
              count = p->chosen.block ? p->chosen.count * keys_of_block(p, s) : s->k_len;
    float turned[RAPT_MAX_HEAD_SIZE] = {0}; /* holds elements of q's type */
    double q[2 * RAPT_MAX_HEAD_SIZE] = {0}, out[RAPT_MAX_HEAD_SIZE] = {0}, row_max = rapt_sink(p, h);
    if (s->k_len)
        put_row((rapt_cached_row){(char *)turned, p->q.dtype}, rapt_at(&p->q, s->index, token, h), p->q.dtype,
                p->cache.dim,
                &(changes){p->q_norm, p->rotary,
                           rope_row(p, s, i,
                                    is_tree(p, s) ? rope_position_of(p, s, i + s->k_len - s->q_len)
                                                  : s->new_position + (p->rotary.queries_advance ? i : 0))});
    widen_query(q, turned, p->q.dtype, p->cache.dim, p->cache.k.format.rotation);
    if (p->qv.dtype)
        widen_query(q + p->cache.dim, rapt_at(&p->qv, s->index, token, h), p->qv.dtype, p->cache.dim_v,
                    p->cache.v.format.rotation);
    for (int n = 0; n < count; n++) {
        const int j = nth_key(p, s, i, h, n);
        row_max = j < 0 ? row_max : fmax(row_max, score(p, s, q, i, h, j));
    }
    row_max = row_max == -INFINITY ? 0 : row_max; /* scores of -inf hide their keys, even if those are all */
    double sum = exp(rapt_sink(p, h) - row_max);
    for (int n = 0; n < count; n++) {
        const int j = nth_key(p, s, i, h, n);
        if (j < 0)
            continue;
        const double weight = exp(score(p, s, q, i, h, j) - row_max);
        const rapt_cached_row k = key_at(p, s, false, h, j), v = key_at(p, s, true, h, j);
        sum += weight;
        for (int d = 0; d < p->cache.dim_v; d++)
            out[d] += weight * rapt_reference_element(&v, d);
        for (int d = p->cache.dim_v; d < rapt_out_dim(p); d++)
            out[d] += weight * rapt_reference_element(&k, d - p->cache.dim_v);
    }
    rapt_reference_rotate(out, p->cache.dim_v, p->cache.v.format.rotation, true);
    finish_row(p, s->index, token, h, out, row_max, sum);
}

rapt_status rapt_reference_softmax(const rapt_problem *problem) {
    const rapt_attention *p = &problem->attention;
    for (int b = 0; b < p->batch; b++) {
        const rapt_sequence s = rapt_sequence_at(p, b);
        for (int t = 0, at = s.new_position; t < s.new_len; t++, at++)
            put_token(
                &p->cache, rapt_page_of(p, s.row, at / p->cache.page_size), at % p->cache.page_size, &p->new_k,
                &p->new_v, b, s.new_start + t, b,
                &(changes){p->k_norm, p->rotary, rope_row(p, &s, t, rope_position_of(p, &s, at - s.k_start))});
    }
    rapt_clear_unowned(p);
    for (int b = 0; b < p->batch; b++) {
        const rapt_sequence s = rapt_sequence_at(p, b);
        for (int i = 0; i < s.q_len; i++)
            for (int h = 0; h < p->heads; h++)
                attend_row(p, &s, i, h);
    }
    return RAPT_OK;
}

static float selection_score(const rapt_selecting *p, const rapt_sequence *s, int i, int chooser, int j) {
    const rapt_attention *a = &p->attention;
    double sum = 0;
    for (int h = chooser; h < a->heads; h++) {
        double q[RAPT_MAX_HEAD_SIZE];
        widen_query(q, rapt_at(&a->q, s->index, s->q_start + i, h), a->q.dtype, a->cache.dim, 0);
        const double x = dot(q, key_at(a, s, false, h, j), a->cache.dim);
        if (!p->weights.dtype)
            return (float)x;
        sum += *rapt_float_at(&p->weights, s->index, s->q_start + i, h) * (x < 0 ? 0 : x);
    }
    return (float)sum;
}

static bool beats(float a, float b) {
    return a > b || (isnan(b) && !isnan(a));
}

/* The best so far stand in ascending position, and the last of the worst among them makes way. */
static void select_row(const rapt_selecting *p, const rapt_sequence *s, int i, int chooser) {
    const rapt_attention *a = &p->attention;
    int32_t *best = (int32_t *)rapt_at(&a->out, s->index, s->q_start + i, chooser);
    float scores[RAPT_MAX_SELECTED];
    int seen = 0, kept = 0;
    while (seen < s->k_len && sees(a, s, i, 0, seen))
        seen++;
    const int blocks = rapt_ceil_div(seen, p->block), count = p->count - p->keep_last;
    for (int block = 0, worst = 0; count && block < blocks - p->keep_last; block++) {
        float x = NAN;
        for (int j = block * p->block; j < rapt_min((block + 1) * p->block, seen); j++)
            x = fmaxf(x, selection_score(p, s, i, chooser, j));
        if (kept && kept == count) {
            if (!beats(x, scores[worst]))
                continue;
            for (kept--; worst < kept; worst++)
                scores[worst] = scores[worst + 1], best[worst] = best[worst + 1];
        }
        scores[kept] = x, best[kept++] = block;
        for (int n = worst = 0; n < kept; n++)
            worst = beats(scores[n], scores[worst]) ? worst : n;
    }
    for (int block = rapt_max(blocks - p->keep_last, 0); block < blocks; block++)
        best[kept++] = block;
    if (p->open_group && s->new_position - (a->mask.right ? 0 : s->q_len - 1 - i) > seen * a->key_ratio)
        best[kept] = seen;
}

rapt_status rapt_reference_select_keys(const rapt_problem *problem) {
    const rapt_selecting *p = &problem->selecting;
    rapt_clear_selections(p);
    for (int b = 0; b < p->attention.batch; b++) {
        const rapt_sequence s = rapt_sequence_at(&p->attention, b);
        for (int i = 0; i < s.q_len; i++)
            for (int h = 0; h < rapt_choosers(p); h++)
                select_row(p, &s, i, h);
    }
    return RAPT_OK;
}

rapt_status rapt_reference_write_cache(const rapt_problem *problem) {
    const rapt_writing *p = &problem->writing;
    for (int t = 0; t < p->tokens; t++) {
        const int64_t slot = rapt_index(&p->slots, t, 0), size = p->cache.page_size;
        if (slot >= 0)
            put_token(&p->cache, slot / size, slot % size, &p->k, &p->v, 0, t, t, &(changes){0});
    }
    return RAPT_OK;
}

/* Channel d of a key, from the tokens that end with its group. */
static double pooled(const rapt_compressing *p, const rapt_groups *g, int key, int d) {
    const int end = (key + 1) * p->ratio;
    double most = -INFINITY, sum = 0, total = 0;
    for (int pass = 0; pass < 2; pass++) {
        for (int t = rapt_max(end - p->span, 0); t < end; t++) {
            const int channel = d + (p->span > p->ratio && t / p->ratio == key ? p->dim : 0);
            double gate = p->gates.dtype ? rapt_load(rapt_token_at(p, g, t, true), p->x.dtype, channel) : 0;
            gate +=
                p->bias.dtype ? rapt_load(rapt_at(&p->bias, 0, t % p->ratio, 0), p->bias.dtype, channel) : 0;
            most = fmax(most, gate);
            if (pass)
                sum += exp(gate - most),
                    total += exp(gate - most) * rapt_load(rapt_token_at(p, g, t, false), p->x.dtype, channel);
        }
    }
    return total / sum;
}

static void compress_key(const rapt_compressing *p, const rapt_groups *g, int key) {
    const int64_t page = rapt_page_of_key(p, g, key), offset = key % p->cache.page_size;
    float x[RAPT_MAX_HEAD_SIZE] = {0};
    for (int d = 0; d < p->dim; d++)
        x[d] = (float)pooled(p, g, key, d);
    if (p->norm.weights)
        normalise(&p->norm, x, p->dim);
    rotate(&p->rotary, (int)rapt_position_of_key(p, g, key), x + p->rotary_offset);
    put_row(rapt_reference_row(&p->cache, false, page, offset, 0, g->index), (const char *)x, RAPT_FLOAT32,
            p->cache.dim, &(changes){0});
    for (int d = p->cache.dim; d < p->dim; d++)
        rapt_store(rapt_at(&p->rope_cache, page, offset, 0), p->rope_cache.dtype, d - p->cache.dim, x[d]);
}

rapt_status rapt_reference_compress_keys(const rapt_problem *problem) {
    const rapt_compressing *p = &problem->compressing;
    for (int b = 0; b < p->batch; b++) {
        const rapt_groups g = rapt_groups_at(p, b);
        for (int key = g.keys.begin; key < g.keys.end; key++)
            compress_key(p, &g, key);
        for (int t = g.before; p->ring && t < g.before + g.length; t++)
            for (int is_gate = 0; is_gate <= (p->gates.dtype != 0); is_gate++)
                memcpy(rapt_kept_token(p, &g, t, is_gate), rapt_token_at(p, &g, t, is_gate),
                       (size_t)p->token_bytes);
    }
    return RAPT_OK;
}

static void merge_row(const rapt_merging *p, int b, int t, int h) {
    const double lse[2] = {*rapt_float_at(&p->lse_a, b, t, h), *rapt_float_at(&p->lse_b, b, t, h)};
    const char *part[2] = {rapt_at(&p->out_a, b, t, h), rapt_at(&p->out_b, b, t, h)};
    double total = -INFINITY;
    if (!isinf(lse[0]) && !isinf(lse[1]))
        total = fmax(lse[0], lse[1]) + log1p(exp(-fabs(lse[0] - lse[1])));
    else if (!isinf(lse[0]) || !isinf(lse[1]))
        total = lse[isinf(lse[0]) ? 1 : 0];
    for (int d = 0; d < p->dim; d++) {
        double x = 0;
        for (int i = 0; i < 2; i++)
            x += isinf(lse[i]) ? 0 : exp(lse[i] - total) * rapt_load(part[i], p->out.dtype, d);
        rapt_store(rapt_at(&p->out, b, t, h), p->out.dtype, d, (float)x);
    }
    *rapt_float_at(&p->lse, b, t, h) = (float)total;
}

rapt_status rapt_reference_merge(const rapt_problem *problem) {
    const rapt_merging *p = &problem->merging;
    const int64_t rows = (int64_t)p->batch * p->tokens * p->heads;
    for (int row = 0; row < rows; row++)
        merge_row(p, row / p->heads / p->tokens, row / p->heads % p->tokens, row % p->heads);
    return RAPT_OK;
}

static rapt_status supports(rapt_call *call, rapt_plan *plan) {
    (void)call;
    plan->kernel = "loops";
    return RAPT_OK;
}

static rapt_status run(const rapt_call *call) {
#define FUNCTION(name, FEATURE) rapt_reference_##name,
    static rapt_status (*const functions[])(const rapt_problem *) = {RAPT_OPERATORS(FUNCTION)};
    return functions[call->problem->op](call->problem);
}

const rapt_provider rapt_reference_provider = {.info = {.name = "reference",
                                                        .device_type = RAPT_CPU,
                                                        .slot = 1,
                                                        .dtypes = RAPT_FLOAT_TYPES,
                                                        .max_head_size = RAPT_MAX_HEAD_SIZE,
                                                        .features = RAPT_OWN_FEATURES,
                                                        .tested_on = "x86-64"},
                                               .supports = supports,
                                               .run = run};
