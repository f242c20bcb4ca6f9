/* The `cpu` provider: picks the instruction set and the driver. */
#include "base/provider.h"

#include "cpu/attention.h"
#include "cpu/lightning.h"
#include "cpu/threads.h"

enum { MERGE_ROWS = 256 };

static const rapt_isa *isa_of(const rapt_call *call, rapt_status *status) {
    const rapt_isa *isa = rapt_choose_isa(call->family, status);
    const bool is_too_wide = isa && call->problem->op == RAPT_OP_LIGHTNING && isa->simd->panel > RAPT_CPU_CHUNK;
    return is_too_wide ? rapt_choose_isa(RAPT_ISA_AVX2, status) : isa;
}

static rapt_status supports(const rapt_call *call, rapt_plan *plan) {
    rapt_status status;
    const rapt_isa *isa = isa_of(call, &status);
    if (isa) {
        plan->kernel = isa->name;
        plan->tuned = isa->simd != &rapt_simd_portable;
    }
    return status;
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
    rapt_status status;
    const rapt_isa *isa = isa_of(call, &status);
    if (!isa)
        return status;
    switch (problem->op) {
    case RAPT_OP_ATTENTION:
        return rapt_cpu_attention(&problem->attention, isa, &call->exec);
    case RAPT_OP_LIGHTNING:
        return rapt_cpu_lightning(&problem->lightning, isa, &call->exec);
    case RAPT_OP_MERGE:
        rapt_count_launch(&rapt_cpu_merge_kernel);
        rapt_run_tasks(&call->exec, workers, rapt_ceil_div(merged_rows(&problem->merging), MERGE_ROWS),
                       merge_rows, &problem->merging);
        break;
    case RAPT_OP_WRITE:
        rapt_count_launch(&rapt_cpu_write_kernel);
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
                                                  .tested_on = "x86-64; Arm only under qemu"},
                                         .families = rapt_isa_names,
                                         .supports = supports,
                                         .run = run,
                                         .list_kernels = rapt_detect_isas};
