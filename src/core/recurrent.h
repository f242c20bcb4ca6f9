/* What every recurrent operator does with its tokens and its state pool. */
#ifndef RAPT_CORE_RECURRENT_H
#define RAPT_CORE_RECURRENT_H

#include "core/checker.h"
#include "core/job.h"

typedef struct rapt_recurrent_tensors {
    const rapt_tensor *q, *k, *v, *out, *cu_seqlens, *state, *sources, *destinations, *checkpoints;
    bool may_group; /* q and k may have fewer heads than v */
} rapt_recurrent_tensors;

bool rapt_lower_recurrent(rapt_checker *c, rapt_recurrent *p, const rapt_recurrent_tensors *a, double scale);

/* As in rapt_operator. */
rapt_needs rapt_recurrent_needs(const rapt_problem *problem);
void rapt_recurrent_example(const rapt_needs *needs, rapt_problem *problem);
rapt_status rapt_check_requests(const rapt_problem *problem);
void rapt_fetch_requests(rapt_job_builder *b);
void rapt_describe_requests(rapt_job_builder *b);

#endif
