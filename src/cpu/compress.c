/* Compressing keys. An item is a few of the keys that a step completes. The state is written once all are done.
 */
#include "base/error.h"
#include "cpu/operators.h"
#include "cpu/rows.h"
#include "cpu/threads.h"
#include "plan/append.h"
#include "plan/groups.h"

#include <stdlib.h>

enum { ITEM_TOKENS = 128 };

typedef struct job {
    const rapt_compressing *p;
    const rapt_simd *simd;
    int keys;            /* of an item */
    rapt_indices firsts; /* each sequence's first item */
} job;

static void widen_from(const job *j, float *to, const char *row, int dtype, int first) {
    j->simd->widen(to, row + first * rapt_dtype_bytes(dtype), dtype, j->p->dim);
}

static void pool(const job *j, const rapt_groups *g, int key, float *total) {
    const rapt_compressing *p = j->p;
    const int end = (key + 1) * p->ratio, padded = rapt_round_up(p->dim, RAPT_MAX_PANEL);
    float x[RAPT_MAX_HEAD_SIZE], gates[RAPT_MAX_HEAD_SIZE], bias[RAPT_MAX_HEAD_SIZE], most[RAPT_MAX_HEAD_SIZE],
        sum[RAPT_MAX_HEAD_SIZE];
    for (int d = 0; d < padded; d++)
        total[d] = x[d] = gates[d] = bias[d] = sum[d] = 0, most[d] = -INFINITY;
    for (int t = rapt_max(end - p->span, 0); t < end; t++) {
        const int first = p->span > p->ratio && t >= end - p->ratio ? p->dim : 0;
        widen_from(j, x, rapt_token_at(p, g, t, false), p->x.dtype, first);
        if (p->gates.dtype)
            widen_from(j, gates, rapt_token_at(p, g, t, true), p->x.dtype, first);
        if (p->bias.dtype)
            widen_from(j, bias, rapt_at(&p->bias, 0, t % p->ratio, 0), p->bias.dtype, first);
        j->simd->pool_token(total, most, sum, x, gates, bias, padded);
    }
    for (int d = 0; d < padded; d++)
        total[d] /= sum[d];
}

static void store(const job *j, const rapt_groups *g, int key, const float *x) {
    const rapt_compressing *p = j->p;
    const int64_t page = rapt_page_of_key(p, g, key), offset = key % p->cache.page_size;
    const rapt_view row = {(char *)x, .dtype = RAPT_FLOAT32};
    const rapt_row_move move = rapt_move_to_cache(&p->cache, false, page, offset, &row, 0, 0, 0, g->index);
    if (p->cache.k.format.is_quantised)
        rapt_move_row(&move);
    else
        j->simd->narrow(move.to, x, move.to_dtype, move.dim);
    if (p->rope_cache.dtype)
        j->simd->narrow(rapt_at(&p->rope_cache, page, offset, 0), x + move.dim, p->rope_cache.dtype,
                        p->dim - move.dim);
}

static void run_item(const void *data, int64_t index, int worker) {
    const job *j = data;
    const rapt_compressing *p = j->p;
    const rapt_groups g = rapt_groups_at(p, rapt_owner_of(&j->firsts, p->batch, (int)index));
    const int first = g.keys.begin + (int)(index - rapt_index(&j->firsts, g.index, 0)) * j->keys;
    (void)worker;
    for (int key = first; key < rapt_min(first + j->keys, g.keys.end); key++) {
        float x[RAPT_MAX_HEAD_SIZE];
        pool(j, &g, key, x);
        rapt_cpu_norm_row(j->simd, &p->norm, x, p->dim);
        rapt_cpu_rope_row(j->simd, &p->rotary, (int)rapt_position_of_key(p, &g, key), x + p->rotary_offset);
        store(j, &g, key, x);
    }
}

static void keep_tokens(const rapt_compressing *p, const rapt_groups *g) {
    for (int t = g->before + rapt_max(g->length - p->ring, 0); t < g->before + g->length; t++)
        for (int is_gate = 0; is_gate <= (p->gates.dtype != 0); is_gate++)
            memcpy(rapt_kept_token(p, g, t, is_gate), rapt_token_at(p, g, t, is_gate), (size_t)p->token_bytes);
}

rapt_status rapt_cpu_compress_keys(const rapt_problem *problem, const rapt_isa *isa, const rapt_exec *exec) {
    const rapt_compressing *p = &problem->compressing;
    int32_t *firsts = malloc(((size_t)p->batch + 1) * sizeof *firsts), items = 0;
    if (!firsts)
        return rapt_fail(RAPT_ERROR_RUNTIME, "could not allocate scratch memory");
    const job j = {
        p, isa->simd, rapt_max(ITEM_TOKENS / p->span, 1), {(char *)firsts, sizeof *firsts, 0, sizeof *firsts}};
    for (int b = 0; b < p->batch; b++)
        firsts[b] = items, items += rapt_ceil_div(rapt_length(rapt_groups_at(p, b).keys), j.keys);
    rapt_count_launch(&isa->kernels->compress_keys);
    rapt_run_tasks(exec, rapt_worker_count(exec), items, run_item, &j);
    for (int b = 0; p->ring && b < p->batch; b++) {
        const rapt_groups g = rapt_groups_at(p, b);
        keep_tokens(p, &g);
    }
    free(firsts);
    return RAPT_OK;
}
