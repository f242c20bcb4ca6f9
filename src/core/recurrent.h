/* What every recurrent operator does with its tokens and its state pool. */
#ifndef RAPT_CORE_RECURRENT_H
#define RAPT_CORE_RECURRENT_H

#include "core/checker.h"
#include "core/job.h"

/* As the operator's manual has them. Each pair of shapes is padded, and then packed. */
typedef struct rapt_recurrent_words {
    const char *q, *k, *v, *keys[2], *values[2], *state;
    bool may_group; /* q and k may have fewer heads than v */
} rapt_recurrent_words;

typedef struct rapt_request_tensors {
    const rapt_tensor *cu_seqlens, *sources, *destinations, *checkpoints;
} rapt_request_tensors;

typedef struct rapt_recurrent_tensors {
    const rapt_recurrent_words *words;
    const rapt_tensor *q, *k, *v, *out, *state;
    rapt_request_tensors requests;
} rapt_recurrent_tensors;

#define RAPT_REQUEST_TENSORS(a)                                                                                \
    {&(a).cu_seqlens, &(a).initial_state_indices, &(a).final_state_indices, &(a).checkpoint_indices}

bool rapt_lower_recurrent(rapt_checker *c, rapt_recurrent *p, const rapt_recurrent_tensors *a, double scale);

/* Its parts. The last needs the batch and its tokens. */
void rapt_lower_state(rapt_checker *c, rapt_recurrent *p, const rapt_tensor *state);
bool rapt_lower_slots(rapt_checker *c, rapt_recurrent *p, const rapt_request_tensors *a);

/* Checks a number for each token, and gives its view. */
rapt_indices rapt_lower_token_indices(rapt_checker *c, const rapt_recurrent *p, const char *name,
                                      const rapt_tensor *t);

/* As in rapt_operator. */
rapt_needs rapt_recurrent_needs(const rapt_problem *problem);
void rapt_recurrent_example(const rapt_needs *needs, rapt_problem *problem);
rapt_status rapt_check_requests(const rapt_problem *problem);
void rapt_fetch_requests(rapt_job_builder *b);
void rapt_describe_requests(rapt_job_builder *b);

#endif
