#include "cpu/columns.h"

#include "base/error.h"
#include "cpu/threads.h"
#include "plan/host_rows.h"

#include <stdlib.h>

enum { ITEMS_PER_WORKER = 2 };

typedef struct job {
    const rapt_recurrent *p;
    const rapt_simd *simd;
    void (*run)(const rapt_cpu_columns *item);
    int columns, splits; /* of an item, and items for each head */
    char *scratch;
    size_t scratch_bytes;
} job;

static void run_item(const void *data, int64_t index, int worker) {
    const job *j = data;
    const int first = (int)(index % j->splits) * j->columns;
    j->run(&(rapt_cpu_columns){j->p, j->simd, j->scratch + (size_t)worker * j->scratch_bytes,
                               rapt_request_at(j->p, (int)(index / j->splits / j->p->heads)),
                               (int)(index / j->splits % j->p->heads), first,
                               rapt_min(j->columns, j->p->dim_v - first)});
}

rapt_status rapt_cpu_run_columns(const rapt_recurrent *p, const rapt_simd *simd, const rapt_exec *exec,
                                 size_t scratch_bytes, void (*run)(const rapt_cpu_columns *item)) {
    const int workers = rapt_worker_count(exec), heads = p->batch * p->heads;
    const int wanted = workers > 1 ? rapt_ceil_div(workers * ITEMS_PER_WORKER, rapt_max(heads, 1)) : 1;
    const int columns = rapt_round_up(rapt_ceil_div(p->dim_v, wanted), RAPT_MAX_PANEL);
    const size_t bytes = (scratch_bytes + 63) / 64 * 64;
    const job j = {
        p,    simd, run, columns, rapt_ceil_div(p->dim_v, columns), aligned_alloc(64, (size_t)workers * bytes),
        bytes};
    if (!j.scratch)
        return rapt_fail(RAPT_ERROR_RUNTIME, "could not allocate %zu bytes of scratch memory",
                         (size_t)workers * bytes);
    rapt_clear_unowned_tokens(p);
    rapt_run_tasks(exec, workers, (int64_t)heads * j.splits, run_item, &j);
    free(j.scratch);
    return RAPT_OK;
}
