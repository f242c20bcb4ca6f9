/* What only moves rows: the append, the write and the read by slot, the copy between slots, and the merge. KV
 * heads never share memory, so they can be written at once. */
#include "base/error.h"
#include "cpu/operators.h"
#include "cpu/threads.h"
#include "plan/append.h"
#include "plan/combine.h"
#include "plan/host_rows.h"
#include "plan/slots.h"

#include <stdlib.h>

enum { MERGE_ROWS = 256, READ_TOKENS = 64 };

static void append_head(const void *data, int64_t kv_head, int worker) {
    const rapt_attention *p = data;
    const int size = p->cache.page_size;
    (void)worker;
    for (int b = 0; b < p->batch; b++) {
        const rapt_sequence s = rapt_sequence_at(p, b);
        for (int i = 0; i < 2 * s.new_len; i++) {
            const int is_v = i % 2, position = s.new_position + i / 2;
            rapt_row_move move =
                rapt_move_to_cache(&p->cache, is_v, rapt_page_of(p, s.row, position / size), position % size,
                                   is_v ? &p->new_v : &p->new_k, b, s.new_start + i / 2, (int)kv_head, b);
            if (!is_v) {
                move.rotary = &p->rotary,
                move.position = rapt_key_rope_position(p, &s, i / 2, &(rapt_fault){0});
                rapt_set_norm(&move, &p->k_norm);
            }
            rapt_move_row(&move);
        }
    }
}

void rapt_cpu_append(const rapt_attention *p, const rapt_exec *exec) {
    rapt_count_launch(&rapt_cpu_append_kernel);
    rapt_run_tasks(exec, rapt_worker_count(exec), p->cache.kv_heads, append_head, p);
}

static void write_head(const void *data, int64_t kv_head, int worker) {
    const rapt_writing *p = data;
    (void)worker;
    for (int i = 0; i < 2 * p->tokens; i++) {
        const int64_t slot = rapt_index(&p->slots, i / 2, 0), size = p->cache.page_size;
        if (slot < 0)
            continue;
        const rapt_row_move move = rapt_move_to_cache(&p->cache, i % 2, slot / size, slot % size,
                                                      i % 2 ? &p->v : &p->k, 0, i / 2, (int)kv_head, i / 2);
        rapt_move_row(&move);
    }
}

rapt_status rapt_cpu_write_cache(const rapt_problem *problem, const rapt_isa *isa, const rapt_exec *exec) {
    const rapt_writing *p = &problem->writing;
    (void)isa;
    rapt_count_launch(&rapt_cpu_write_kernel);
    rapt_run_tasks(exec, rapt_worker_count(exec), p->tokens ? p->cache.kv_heads : 0, write_head, p);
    return RAPT_OK;
}

static void read_tokens(const void *data, int64_t block, int worker) {
    const rapt_writing *p = data;
    const int first = (int)block * READ_TOKENS;
    float x[RAPT_MAX_HEAD_SIZE];
    (void)worker;
    for (int token = first; token < rapt_min(first + READ_TOKENS, p->tokens); token++)
        for (int row = 0; row < 2 * p->cache.kv_heads; row++)
            rapt_read_row(p, token, row / 2, row % 2, true, x);
}

rapt_status rapt_cpu_read_cache(const rapt_problem *problem, const rapt_isa *isa, const rapt_exec *exec) {
    const rapt_writing *p = &problem->writing;
    (void)isa;
    rapt_count_launch(&rapt_cpu_read_kernel);
    rapt_run_tasks(exec, rapt_worker_count(exec), rapt_ceil_div(p->tokens, READ_TOKENS), read_tokens, p);
    return RAPT_OK;
}

typedef struct copy_job {
    const rapt_copying *p;
    char *stages; /* for each worker, a row of every pair */
    size_t stage_bytes;
} copy_job;

/* A task is one head of K or of V, with its scales. */
static void copy_head(const void *data, int64_t task, int worker) {
    const copy_job *j = data;
    const size_t bytes = (size_t)rapt_kv_bytes(&j->p->cache, task % 2);
    const int k_scales = rapt_scale_bytes(&j->p->cache, false), v_scales = rapt_scale_bytes(&j->p->cache, true),
              scales = task % 2 ? v_scales : k_scales;
    const int64_t first_scale = task / 2 * (k_scales + v_scales) + task % 2 * k_scales;
    int64_t slots[2];
    rapt_fault unused = {0};
    for (int writes = 0; writes < 2 && bytes; writes++) {
        char *staged = j->stages + (size_t)worker * j->stage_bytes;
        for (int pair = 0; pair < j->p->pairs; pair++, staged += bytes + (size_t)scales) {
            if (!rapt_resolve_pair(j->p, pair, slots, &unused))
                continue;
            char *cached = rapt_slot_row(&j->p->cache, task % 2, slots[writes], task / 2);
            memcpy(writes ? cached : staged, writes ? staged : cached, bytes);
            for (int i = 0; i < scales; i++) {
                char *own = rapt_slot_scale_byte(&j->p->cache, slots[writes], first_scale + i),
                     *kept = staged + bytes + i;
                *(writes ? own : kept) = *(writes ? kept : own);
            }
        }
    }
}

rapt_status rapt_cpu_copy_slots(const rapt_problem *problem, const rapt_isa *isa, const rapt_exec *exec) {
    const rapt_copying *p = &problem->copying;
    const int workers = rapt_min(rapt_worker_count(exec), 2 * p->cache.kv_heads),
              bytes = rapt_max(rapt_kv_bytes(&p->cache, false) + rapt_scale_bytes(&p->cache, false),
                               rapt_kv_bytes(&p->cache, true) + rapt_scale_bytes(&p->cache, true));
    (void)isa;
    if (!p->pairs || !workers || !bytes)
        return RAPT_OK;
    copy_job j = {p, NULL, (size_t)p->pairs * (size_t)bytes};
    j.stages = malloc((size_t)workers * j.stage_bytes);
    if (!j.stages)
        return rapt_fail(RAPT_ERROR_RUNTIME, "could not allocate scratch memory");
    rapt_count_launch(&rapt_cpu_copy_kernel);
    rapt_run_tasks(exec, workers, 2 * (int64_t)p->cache.kv_heads, copy_head, &j);
    free(j.stages);
    return RAPT_OK;
}

static int merged_rows(const rapt_merging *p) {
    return (int)((int64_t)p->batch * p->tokens * p->heads);
}

static void merge_rows(const void *p, int64_t block, int worker) {
    const int first = (int)block * MERGE_ROWS;
    (void)worker;
    for (int row = first; row < rapt_min(first + MERGE_ROWS, merged_rows(p)); row++)
        rapt_merge_row(p, row, 0, 1);
}

rapt_status rapt_cpu_merge(const rapt_problem *problem, const rapt_isa *isa, const rapt_exec *exec) {
    const rapt_merging *p = &problem->merging;
    (void)isa;
    rapt_count_launch(&rapt_cpu_merge_kernel);
    rapt_run_tasks(exec, rapt_worker_count(exec), rapt_ceil_div(merged_rows(p), MERGE_ROWS), merge_rows, p);
    return RAPT_OK;
}
