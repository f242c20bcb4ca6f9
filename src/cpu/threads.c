#include "cpu/threads.h"

#include <stdatomic.h>

#ifdef _OPENMP
#include <omp.h>
#endif

enum { MAX_WORKERS = 1024 };

typedef struct queue {
    atomic_int_fast64_t next;
    int64_t count;
    rapt_task *task;
    const void *data;
} queue;

int rapt_worker_count(const rapt_exec *exec) {
    const int limit =
        exec->max_workers && exec->max_workers < MAX_WORKERS ? (int)exec->max_workers : MAX_WORKERS;
    if (exec->parallel_for)
        return limit;
#ifdef _OPENMP
    return rapt_min(omp_get_max_threads(), limit);
#else
    return 1;
#endif
}

static void drain(void *data, int64_t worker) {
    queue *q = data;
    for (int64_t item = q->next++; item < q->count; item = q->next++)
        q->task(q->data, item, (int)worker);
}

void rapt_run_tasks(const rapt_exec *exec, int workers, int64_t count, rapt_task *task, const void *data) {
    queue q = {.count = count, .task = task, .data = data};
    if (workers == 1 || count <= 1) {
        drain(&q, 0);
    } else if (exec->parallel_for) {
        exec->parallel_for(exec->pool, workers, drain, &q);
    } else {
        /* The whole team even for few items: OpenMP ends the threads that a smaller team leaves out. */
#pragma omp parallel for num_threads(workers) schedule(static, 1)
        for (int worker = 0; worker < workers; worker++)
            drain(&q, worker);
    }
}
