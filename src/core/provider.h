/* A provider runs problems on one kind of device. */
#ifndef RAPT_CORE_PROVIDER_H
#define RAPT_CORE_PROVIDER_H

#include "plan/problem.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct rapt_call {
    const rapt_problem *problem;
    rapt_exec exec;
    int family; /* an index into the provider's families; 0 leaves the choice to it */
} rapt_call;

typedef struct rapt_provider {
    const char *name;
    int64_t device_type;
    int slot;
    /* Kernel families that a caller can force, after an empty name; ends with a null pointer. */
    const char *const *families;
    /* Fills in the plan's kernel, tuned and capturable, or refuses and says why. */
    rapt_status (*supports)(const rapt_call *call, rapt_plan *plan);
    /* Runs what `supports` accepted. On the CPU, the values inside the tensors are already checked. */
    rapt_status (*run)(const rapt_call *call);
} rapt_provider;

extern const rapt_provider rapt_cpu_provider, rapt_cuda_provider, rapt_reference_provider;

#ifdef __cplusplus
}
#endif

#endif
