/* What the core needs to know of an operator. Each file of ops/ checks its entry points and fills in one. */
#ifndef RAPT_CORE_OPERATOR_H
#define RAPT_CORE_OPERATOR_H

#include "core/job.h"

typedef struct rapt_operator {
    int max_head_size;
    rapt_needs (*needs_of)(const rapt_problem *problem); /* but for the device */
    /* Optional. A decode step with these needs, which points to no memory and serves only to choose a kernel.
     */
    void (*example)(const rapt_needs *needs, rapt_problem *problem);
    /* Optional. Checks every index value that a problem in host memory will use. */
    rapt_status (*check_values)(const rapt_problem *problem);
    /* For a plug-in, if one can have the operator: the first, which is optional, copies the index tensors to
     * the host. */
    void (*fetch)(rapt_job_builder *b);
    void (*describe)(rapt_job_builder *b);
} rapt_operator;

#define RAPT_DECLARE_OPERATOR(name, FEATURE) extern const rapt_operator rapt_##name##_operator;
RAPT_OPERATORS(RAPT_DECLARE_OPERATOR)

static inline rapt_needs rapt_sized_needs(int dtype, int dim, int dim_v, int heads, int kv_heads,
                                          uint64_t features) {
    return (rapt_needs){sizeof(rapt_needs), {0}, dtype, dim, dim_v, 0, heads, kv_heads, features};
}

#endif
