/* Spreads work over OpenMP's threads, or over the host's pool. */
#ifndef RAPT_CPU_THREADS_H
#define RAPT_CPU_THREADS_H

#include "plan/problem.h"

/* How many threads may run for this call. */
int rapt_worker_count(const rapt_exec *exec);

/* `worker` is below the number of workers, and no two running tasks have the same one. */
typedef void rapt_task(const void *data, int64_t item, int worker);

/* Runs items 0 to count - 1, handed out in that order. */
void rapt_run_tasks(const rapt_exec *exec, int workers, int64_t count, rapt_task *task, const void *data);

#endif
