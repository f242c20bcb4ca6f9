/* Between the files of softmax attention. */
#ifndef RAPT_CORE_OPS_SOFTMAX_H
#define RAPT_CORE_OPS_SOFTMAX_H

#include "core/checker.h"
#include "core/job.h"

/* The types that go with the queries', as those of sinks and rotary tables. */
unsigned rapt_query_types(const rapt_attention *p);

/* After the queries, qv, the cache and the rotary tables. */
void rapt_lower_softmax(rapt_checker *c, rapt_attention *p, const rapt_softmax *softmax);

rapt_status rapt_check_sequences(const rapt_problem *problem);
void rapt_fetch_sequences(rapt_job_builder *b);
void rapt_describe_attention(rapt_job_builder *b);

#endif
