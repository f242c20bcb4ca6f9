#include "cpu/rows.h"

#include "plan/append.h"
#include "plan/combine.h"

void rapt_cpu_norm_row(const rapt_simd *simd, const rapt_norm *norm, float *x, int dim) {
    if (!norm->weights)
        return;
    float weights[RAPT_MAX_HEAD_SIZE], squares = 0;
    for (int d = 0; d < dim; d++)
        squares += x[d] * x[d];
    const float factor = rapt_norm_factor(norm, squares);
    simd->widen(weights, norm->weights, norm->dtype, dim);
    for (int d = 0; d < dim; d++)
        x[d] = rapt_normed(x[d], factor, weights[d]);
}

void rapt_cpu_rope_row(const rapt_simd *simd, const rapt_rotary *r, int position, float *x) {
    if (!r->pairs)
        return;
    const int step = r->interleaved ? 2 : 1, apart = r->interleaved ? 1 : r->pairs;
    float table[RAPT_MAX_HEAD_SIZE];
    simd->widen(table, rapt_at(&r->cos, 0, position, 0), r->cos.dtype, r->pairs);
    simd->widen(table + r->pairs, rapt_at(&r->sin, 0, position, 0), r->cos.dtype, r->pairs);
    for (int i = 0; i < r->pairs; i++) {
        const float first = x[i * step], second = x[i * step + apart];
        x[i * step] = rapt_rotate(first, -second, table[i], table[r->pairs + i]);
        x[i * step + apart] = rapt_rotate(second, first, table[i], table[r->pairs + i]);
    }
}

/* It ends rounded to q's type. */
static void change_query(const rapt_attention *p, const rapt_simd *simd, int position, float *x) {
    const int dim = p->cache.dim;
    float table[RAPT_MAX_HEAD_SIZE];
    rapt_cpu_norm_row(simd, &p->q_norm, x, dim);
    rapt_cpu_rope_row(simd, &p->rotary, position, x);
    if (rapt_is_quantised(&p->q))
        for (int d = 0; d < dim; d++)
            rapt_encode(table, p->q.dtype, d, x[d]);
    else
        simd->narrow(table, x, p->q.dtype, dim);
    simd->widen(x, table, p->q.dtype, dim);
}

void rapt_cpu_load_query(const rapt_attention *p, const rapt_simd *simd, const rapt_sequence *s, int kv_head,
                         int row, float *to, float *to_qv, bool scales) {
    const int i = row / p->group, head = kv_head * p->group + row % p->group;
    const char *q = rapt_at(&p->q, s->index, s->q_start + i, head);
    const double scale = p->scale * rapt_descale(&p->q_descale, s->index, kv_head);
    simd->widen(to, q, p->q.dtype, p->cache.dim);
    if (rapt_changes_queries(p))
        change_query(p, simd, rapt_query_rope_position(p, s, i, &(rapt_fault){0}), to);
    if (scales) {
        simd->scale(to, (float)(scale * rapt_descale(&p->cache.k.descale, s->index, kv_head)), p->cache.dim);
        rapt_rotate_row(to, p->cache.dim, p->cache.k.format.rotation, false);
    }
    if (!p->qv.dtype)
        return;
    simd->widen(to_qv, rapt_at(&p->qv, s->index, s->q_start + i, head), p->qv.dtype, p->cache.dim_v);
    if (scales) {
        simd->scale(to_qv, (float)(scale * rapt_descale(&p->cache.v.descale, s->index, kv_head)),
                    p->cache.dim_v);
        rapt_rotate_row(to_qv, p->cache.dim_v, p->cache.v.format.rotation, false);
    }
}

void rapt_cpu_scale_row(const rapt_simd *simd, float *x, int dim, const rapt_scales *scales, char *row) {
    if (row)
        simd->scale_groups(x, dim, scales, row);
}

void rapt_cpu_add_bias(const rapt_attention *p, const char *bias_row, int count, const int *keys, float *scores,
                       int stride) {
    for (int j = 0; j < count; j++)
        scores[j * stride] =
            rapt_add_bias(scores[j * stride], keys[j] < 0 ? -INFINITY : rapt_bias_at(p, bias_row, keys[j]));
}

bool rapt_cpu_bias_hides(const rapt_attention *p, const rapt_sequence *s, int kv_head, rapt_range rows,
                         rapt_range keys) {
    const char *last = NULL;
    for (int row = rows.end - 1; rapt_cpu_has_bias_vectors(p) && row >= rows.begin; row--) {
        const char *first = rapt_cpu_bias_row(p, s, kv_head, row) + keys.begin * p->bias.step;
        /* The first hides its key, and each of the others is as the one before it. */
        if (first != last &&
            (rapt_bias_at(p, first, 0) != -INFINITY ||
             memcmp(first, first + p->bias.step, (size_t)((rapt_length(keys) - 1) * p->bias.step)) != 0))
            return false;
        last = first;
    }
    return last != NULL;
}

void rapt_cpu_mask(const rapt_attention *p, const rapt_sequence *s, int kv_head, int row, rapt_range indices,
                   const int *keys, float *scores, int stride) {
    const int i = row / p->group, head = kv_head * p->group + row % p->group, count = rapt_length(indices);
    if (p->slopes.data) {
        const float slope = *rapt_float_at(&p->slopes, s->index, 0, head);
        const int q_pos = rapt_q_pos(p, s, i);
        for (int j = 0; j < count; j++)
            scores[j * stride] -= slope * fabsf((float)(q_pos - rapt_k_pos(p, s, keys[j])));
    }
    if (p->chosen.block) {
        for (int j = 0; j < count; j++)
            if (keys[j] < 0)
                scores[j * stride] = -INFINITY;
        return;
    }
    const rapt_range seen = rapt_visible(p, s, i, i);
    for (int j = 0; j < rapt_min(seen.begin - indices.begin, count); j++)
        scores[j * stride] = -INFINITY;
    for (int j = rapt_max(seen.end - indices.begin, 0); j < count; j++)
        scores[j * stride] = -INFINITY;
    const int tree_start = rapt_tree_start(p, s);
    const uint64_t tree = indices.end > tree_start ? rapt_tree_bits(p, s, i, i) : 0;
    for (int j = rapt_max(tree_start - indices.begin, 0); j < count; j++)
        if (!rapt_tree_shows(tree_start, tree, indices.begin + j))
            scores[j * stride] = -INFINITY;
}

/* Of a row that has seen a key. Where K is a value too, `o` has its channels first. */
static void finish_row(const rapt_attention *p, const rapt_simd *simd, int b, int token, int head, float *o,
                       float row_max, float row_sum) {
    const int dim = rapt_out_dim(p);
    float ordered[RAPT_MAX_HEAD_SIZE], gates[RAPT_MAX_HEAD_SIZE];
    if (p->keys_are_values) {
        memcpy(ordered, o + p->cache.dim, (size_t)p->cache.dim_v * sizeof *o);
        memcpy(ordered + p->cache.dim_v, o, (size_t)p->cache.dim * sizeof *o);
        o = ordered;
    }
    rapt_row_end closing =
        p->sinks.data || p->lse.data || p->prior_out.dtype
            ? rapt_finish_row(p, b, head, row_max, row_sum)
            : (rapt_row_end){rapt_descale(&p->cache.v.descale, b, head / p->group) / row_sum, 0};
    simd->scale(o, closing.factor, dim);
    rapt_rotate_row(o, dim, p->cache.v.format.rotation, true);
    if (p->prior_out.dtype)
        closing.lse = rapt_merge_prior(p, b, token, head, o, closing.lse);
    if (p->gate.dtype) {
        simd->widen(gates, rapt_at(&p->gate, b, token, head), p->gate.dtype, dim);
        for (int d = 0; d < dim; d++)
            o[d] = rapt_gated(o[d], gates[d]);
    }
    simd->narrow(rapt_at(&p->out, b, token, head), o, p->out.dtype, dim);
    if (p->lse.data)
        *rapt_float_at(&p->lse, b, token, head) = closing.lse;
}

void rapt_cpu_emit(const rapt_attention *p, const rapt_simd *simd, const rapt_cpu_item *item, int kv_head,
                   int row, float *o, float row_max, float row_sum) {
    const int dim = rapt_out_dim(p);
    if (item->partial) {
        const int at = (kv_head - item->kv_heads.begin) * rapt_length(item->rows) + row - item->rows.begin;
        float *to = item->partial + at * (dim + 2);
        memcpy(to, o, (size_t)dim * sizeof *o);
        to[dim] = row_max;
        to[dim + 1] = row_sum;
        return;
    }
    const int b = item->sequence.index, token = item->sequence.q_start + row / p->group;
    const int head = kv_head * p->group + row % p->group;
    if (item->prefix.end) {
        const int at = item->prefix.first_token + row / p->group;
        const float lse = *rapt_float_at(&item->prefix.problem->lse, 0, at, head), both = fmaxf(row_max, lse);
        const float own = rapt_split_weight(row_max, both, RAPT_LOG2_E),
                    shared = rapt_split_weight(lse, both, RAPT_LOG2_E);
        const float *from = rapt_float_at(&item->prefix.problem->out, 0, at, head);
        for (int d = 0; d < dim; d++)
            o[d] = own * o[d] + shared * from[d];
        row_max = both, row_sum = own * row_sum + shared;
    }
    if (row_sum == 0)
        rapt_clear_row(p, b, token, head);
    else
        finish_row(p, simd, b, token, head, o, row_max, row_sum);
}
