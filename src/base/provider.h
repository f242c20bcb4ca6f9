/* A provider as the library sees it, whether built in or a plug-in. */
#ifndef RAPT_BASE_PROVIDER_H
#define RAPT_BASE_PROVIDER_H

#include "plan/features.h"
#include "plan/route.h"

#include <rapt/provider.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The same in builds with and without CUDA. */
#define RAPT_CUDA_INFO(absent)                                                                                 \
    {0,                                                                                                        \
     "cuda",                                                                                                   \
     RAPT_CUDA,                                                                                                \
     0,                                                                                                        \
     1,                                                                                                        \
     RAPT_FLOAT_TYPES,                                                                                         \
     RAPT_MAX_HEAD_SIZE,                                                                                       \
     RAPT_OWN_FEATURES | RAPT_FEATURE_GRAPH,                                                                   \
     "an H100",                                                                                                \
     absent}

typedef struct rapt_call {
    const rapt_problem *problem;
    rapt_needs needs;
    rapt_exec exec;
    int family;       /* an index into the provider's families; 0 leaves the choice to it */
    rapt_route route; /* which the `cuda` provider finds in `supports`, and follows in `run` */
} rapt_call;

typedef struct rapt_provider {
    rapt_provider_info info;
    /* Optional kernel families that a caller can force, after an empty name; ends with a null pointer. */
    const char *const *families;
    /* Gets only needs within `info`. Fills in the plan's kernel and tuned, or refuses and says why. */
    rapt_status (*supports)(rapt_call *call, rapt_plan *plan);
    /* Runs what `supports` accepted. On the CPU, the values inside the tensors are already checked. */
    rapt_status (*run)(const rapt_call *call);
    const rapt_plugin *plugin;  /* in place of the two functions */
    void (*list_kernels)(void); /* optional: completes the census */
} rapt_provider;

extern const rapt_provider rapt_cpu_provider, rapt_cuda_provider, rapt_reference_provider;

#ifdef __cplusplus
}
#endif

#endif
