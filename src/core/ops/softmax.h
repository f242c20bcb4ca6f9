/* Between the files of softmax attention, and that of choosing keys. */
#ifndef RAPT_CORE_OPS_SOFTMAX_H
#define RAPT_CORE_OPS_SOFTMAX_H

#include "core/checker.h"
#include "core/job.h"

/* The queries are packed if `offsets` is given. */
bool rapt_lower_queries(rapt_checker *c, rapt_attention *p, const rapt_tensor *q, const rapt_tensor *offsets,
                        int64_t max_len);
void rapt_lower_table(rapt_checker *c, rapt_attention *p, const rapt_tensor *table, const char *cache_name);
void rapt_require_rows(rapt_checker *c, const rapt_attention *p, const char *name);
/* After the append is known. `length` is null unless one number is given for all. */
void rapt_lower_cache_lengths(rapt_checker *c, rapt_attention *p, const rapt_tensor *lengths,
                              const int64_t *length, const rapt_tensor *table);

/* That of the output; and that of a tensor with a number for each query. */
rapt_shape rapt_output_shape(const rapt_attention *p, const rapt_tensor *q);
rapt_shape rapt_token_shape(const rapt_attention *p);

/* The types that go with the queries', as those of sinks and rotary tables. */
unsigned rapt_query_types(const rapt_attention *p);

/* The norms, the rotary embedding and the gate; after the append. */
void rapt_lower_layer(rapt_checker *c, rapt_attention *p, const rapt_kvcache_args *a);

/* After the queries, qv, the output, the cache and the rotary tables. */
void rapt_lower_softmax(rapt_checker *c, rapt_attention *p, const rapt_softmax *softmax);

bool rapt_is_windowed(const rapt_softmax *softmax);

/* Before the lengths. */
void rapt_lower_key_ratio(rapt_checker *c, rapt_attention *p, int64_t ratio, bool has_lengths);
void rapt_refuse_with_key_ratio(rapt_checker *c, const rapt_kvcache_args *a, const rapt_softmax *softmax);

/* After the output. */
void rapt_lower_prior(rapt_checker *c, rapt_attention *p, const rapt_softmax *softmax, const rapt_tensor *q,
                      const rapt_tensor *out, const rapt_tensor *lse);

/* Rewrites a call with a rope_cache as one with qv: that cache is K, and the rows' first channels are V. */
rapt_status rapt_split_rows(rapt_kvcache_args *a, rapt_softmax *softmax);

bool rapt_has_window_cache(const rapt_kvcache_args *a);

/* Rewrites a call with a window cache as two: one over that, and one that has its result as a prior. */
bool rapt_part_with_window(rapt_checker *c, const rapt_kvcache_args *a, rapt_softmax *softmax,
                           rapt_kvcache_args *window_args, rapt_softmax *window_options);

rapt_status rapt_check_sequences(const rapt_problem *problem);
void rapt_fetch_sequences(rapt_job_builder *b);
void rapt_describe_attention(rapt_job_builder *b);

#endif
