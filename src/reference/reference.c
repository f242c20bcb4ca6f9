/* The oracle: every operator as plain loops in double precision, on one thread. */
#include "reference/reference.h"

#include "base/provider.h"
#include "plan/host_rows.h"

static double score(const rapt_attention *p, const rapt_sequence *s, const double *q, int i, int h, int j) {
    const char *k = rapt_cached(p, &p->cache.k, s, s->k_start + j, h / p->group);
    double x = 0;
    for (int d = 0; d < p->cache.dim; d++)
        x += q[d] * rapt_load_cached(k, p->cache.dtype, d);
    x *= p->scale * rapt_descale(&p->cache.k_descale, s->index, h / p->group);
    if (p->softcap > 0)
        x = p->softcap * tanh(x / p->softcap);
    if (p->slopes.data)
        x -= *rapt_float_at(&p->slopes, s->index, 0, h) * fabs((double)rapt_standing(s, i) - j);
    return x;
}

static void attend_row(const rapt_attention *p, const rapt_sequence *s, int i, int h) {
    const int token = s->q_start + i;
    const rapt_range keys = rapt_visible(p, s, i, i);
    const int tree_start = rapt_tree_start(p, s);
    const uint64_t tree = rapt_tree_bits(p, s, i, i);
    double q[RAPT_MAX_HEAD_SIZE] = {0}, out[RAPT_MAX_HEAD_SIZE] = {0}, top = rapt_sink(p, h);
    for (int d = 0; d < p->cache.dim && keys.begin < keys.end; d++)
        q[d] = rapt_query_element(p, rapt_query_turn(p, s, i), rapt_at(&p->q, s->index, token, h), d);
    for (int j = keys.begin; j < keys.end; j++)
        if (rapt_tree_shows(tree_start, tree, j))
            top = fmax(top, score(p, s, q, i, h, j));
    top = top == -INFINITY ? 0 : top; /* scores of -inf hide their keys, even if those are all */
    double sum = rapt_sink(p, h) == -INFINITY ? 0 : exp(rapt_sink(p, h) - top);
    for (int j = keys.begin; j < keys.end; j++) {
        if (!rapt_tree_shows(tree_start, tree, j))
            continue;
        const double weight = exp(score(p, s, q, i, h, j) - top);
        const char *v = rapt_cached(p, &p->cache.v, s, s->k_start + j, h / p->group);
        sum += weight;
        for (int d = 0; d < p->cache.dim_v; d++)
            out[d] += weight * rapt_load_cached(v, p->cache.dtype, d) *
                      rapt_descale(&p->cache.v_descale, s->index, h / p->group);
    }
    for (int d = 0; d < p->cache.dim_v; d++)
        rapt_store(rapt_at(&p->out, s->index, token, h), p->dtype, d, sum == 0 ? 0 : (float)(out[d] / sum));
    if (p->lse.data)
        *rapt_float_at(&p->lse, s->index, token, h) = (float)(top + log(sum));
}

static void attend(const rapt_attention *p) {
    for (int h = 0; p->append && h < p->cache.kv_heads; h++)
        rapt_append_head(p, h);
    rapt_clear_unowned(p);
    for (int b = 0; b < p->batch; b++) {
        const rapt_sequence s = rapt_sequence_at(p, b);
        for (int i = 0; i < s.q_len; i++)
            for (int h = 0; h < p->heads; h++)
                attend_row(p, &s, i, h);
    }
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
            x += isinf(lse[i]) ? 0 : exp(lse[i] - total) * rapt_load(part[i], p->dtype, d);
        rapt_store(rapt_at(&p->out, b, t, h), p->dtype, d, (float)x);
    }
    *rapt_float_at(&p->lse, b, t, h) = (float)total;
}

static void merge(const rapt_merging *p) {
    const int64_t rows = (int64_t)p->batch * p->tokens * p->heads;
    for (int row = 0; row < rows; row++)
        merge_row(p, row / p->heads / p->tokens, row / p->heads % p->tokens, row % p->heads);
}

static rapt_status supports(const rapt_call *call, rapt_plan *plan) {
    (void)call;
    plan->kernel = "loops";
    return RAPT_OK;
}

static rapt_status run(const rapt_call *call) {
    const rapt_problem *problem = call->problem;
    switch (problem->op) {
    case RAPT_OP_ATTENTION:
        attend(&problem->attention);
        break;
    case RAPT_OP_LIGHTNING:
        rapt_reference_lightning(&problem->lightning);
        break;
    case RAPT_OP_MERGE:
        merge(&problem->merging);
        break;
    case RAPT_OP_WRITE:
        for (int h = 0; problem->writing.tokens && h < problem->writing.cache.kv_heads; h++)
            rapt_write_head(&problem->writing, h);
        break;
    }
    return RAPT_OK;
}

const rapt_provider rapt_reference_provider = {.info = {.name = "reference",
                                                        .device_type = RAPT_CPU,
                                                        .slot = 1,
                                                        .dtypes = RAPT_FLOAT_TYPES,
                                                        .max_head_size = RAPT_MAX_HEAD_SIZE,
                                                        .features = RAPT_ALL_FEATURES & ~RAPT_FEATURE_GRAPH,
                                                        .tested_on = "x86-64"},
                                               .supports = supports,
                                               .run = run};
