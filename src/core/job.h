/* What an operator makes a plug-in's job with. */
#ifndef RAPT_CORE_JOB_H
#define RAPT_CORE_JOB_H

#include "base/provider.h"

/* The first failure sticks. */
typedef struct rapt_job_builder {
    rapt_status status;
    const rapt_plugin *plugin;
    const rapt_problem *given;
    rapt_problem problem; /* with its index tensors on the host, once they are fetched */
    rapt_job job;
    int array_count;
    void *arrays[16]; /* to be freed after the job */
} rapt_job_builder;

/* Zeros; null on failure. */
void *rapt_job_array(rapt_job_builder *b, int64_t count, size_t size);

/* Where `data` is in a copy on the host. The strides are in bytes, and still hold. */
char *rapt_fetch_strided(rapt_job_builder *b, const char *data, int dtype, int ndim, const int64_t *shape,
                         const int64_t *strides);

/* Points `x` to such a copy. A `dtype` of 0 is an integer of x's width. */
void rapt_fetch(rapt_job_builder *b, rapt_indices *x, int64_t rows, int64_t columns, rapt_dtype dtype);

/* [outer, token, head, dim]. Without `dim`, a number for each row, or absent. */
rapt_tensor rapt_job_rows(const rapt_job_builder *b, rapt_view view, int outer, int tokens, int heads, int dim);

/* Absent without data. The strides are in bytes. */
rapt_tensor rapt_job_matrix(const rapt_job_builder *b, const char *data, int dtype, int rows, int columns,
                            int64_t down, int64_t across);

void rapt_job_cache(rapt_job_builder *b, const rapt_cache *c, int descale_rows);
void rapt_job_new_rows(rapt_job_builder *b, const rapt_cache *c, rapt_view k, rapt_view v, int outer,
                       int tokens);

static inline int rapt_outer_count(const rapt_tokens *tokens, int batch) {
    return tokens->offsets.width ? 1 : batch;
}

#endif
