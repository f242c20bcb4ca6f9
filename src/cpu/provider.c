/* The `cpu` provider: picks the instruction set and the driver. */
#include "core/provider.h"

#include "core/error.h"
#include "cpu/attention.h"
#include "cpu/lightning.h"
#include "cpu/threads.h"

enum { BEST, PORTABLE, AVX2 };
static const char *const families[] = {[BEST] = "", [PORTABLE] = "portable", [AVX2] = "avx2", NULL};

enum { MERGE_ROWS = 256 };

/* Null if this machine cannot run the family. */
static const rapt_simd *choose_simd(int family) {
#ifdef __x86_64__
    /* Every processor with both of these has F16C too. */
    if (family != PORTABLE && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return &rapt_simd_avx2;
#endif
    return family == AVX2 ? NULL : &rapt_simd_portable;
}

static rapt_status supports(const rapt_call *call, rapt_plan *plan) {
    const rapt_simd *simd = choose_simd(call->family);
    if (!simd)
        return rapt_fail(RAPT_ERROR_UNSUPPORTED, "this processor lacks %s", families[call->family]);
    plan->kernel = simd->name;
    plan->tuned = simd->tuned;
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

static void write_head(const void *p, int64_t kv_head, int worker) {
    (void)worker;
    rapt_write_head(p, (int)kv_head);
}

static rapt_status run(const rapt_call *call) {
    const rapt_problem *problem = call->problem;
    const int workers = rapt_worker_count(&call->exec);
    switch (problem->op) {
    case RAPT_OP_ATTENTION:
        return rapt_cpu_attention(&problem->attention, choose_simd(call->family), &call->exec);
    case RAPT_OP_LIGHTNING:
        return rapt_cpu_lightning(&problem->lightning, choose_simd(call->family), &call->exec);
    case RAPT_OP_MERGE:
        rapt_run_tasks(&call->exec, workers, rapt_ceil_div(merged_rows(&problem->merging), MERGE_ROWS),
                       merge_rows, &problem->merging);
        break;
    case RAPT_OP_WRITE:
        if (problem->writing.tokens)
            rapt_run_tasks(&call->exec, workers, problem->writing.cache.kv_heads, write_head,
                           &problem->writing);
        break;
    }
    return RAPT_OK;
}

const rapt_provider rapt_cpu_provider = {.info = {.name = "cpu",
                                                  .device_type = RAPT_CPU,
                                                  .is_default = 1,
                                                  .dtypes = RAPT_FLOAT_TYPES,
                                                  .max_head_size = RAPT_MAX_HEAD_SIZE,
                                                  .features = RAPT_ALL_FEATURES & ~RAPT_FEATURE_GRAPH,
                                                  .tested_on = "x86-64"},
                                         .families = families,
                                         .supports = supports,
                                         .run = run};
