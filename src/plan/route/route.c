#include "plan/route.h"

#include "plan/features.h"

/* They have the pool's options, and Hopper's faster prefill. */
bool rapt_takes_delta_kernels(const rapt_route *r) {
    return r->features & RAPT_POOL_OPTIONS || r->prefill.kernel == RAPT_SM90_DELTA_CHUNKED;
}

static rapt_route route_lightning(const rapt_recurrent *p, const rapt_gpu *gpu) {
    const rapt_route shared = rapt_route_delta(p, gpu);
    return rapt_takes_delta_kernels(&shared) ? shared : rapt_route_lightning(p, gpu);
}

rapt_route rapt_route_of(const rapt_problem *problem, const rapt_gpu *gpu) {
    const rapt_recurrent *recurrent = &problem->recurrent;
    switch (problem->op) {
    case RAPT_OP_SOFTMAX:
        return problem->window ? rapt_route_with_window(&problem->attention, &problem->window->attention, gpu)
                               : rapt_route_softmax(&problem->attention, gpu);
    case RAPT_OP_SELECT_KEYS:
        return rapt_route_select(&problem->selecting, gpu);
    case RAPT_OP_LIGHTNING:
        return route_lightning(recurrent, gpu);
    case RAPT_OP_GATED_DELTA_RULE:
    case RAPT_OP_MAMBA2:
        return rapt_route_delta(recurrent, gpu);
    case RAPT_OP_CAUSAL_CONV:
        return (rapt_route){.name = "conv"};
    case RAPT_OP_SETTLE_STATES:
        return (rapt_route){.name = "settle"};
    case RAPT_OP_MERGE:
        return (rapt_route){.name = "merge"};
    case RAPT_OP_WRITE_CACHE:
        return (rapt_route){.name = "write"};
    case RAPT_OP_READ_CACHE:
        return (rapt_route){.name = "read"};
    case RAPT_OP_COPY_SLOTS:
        return (rapt_route){.name = "copy_slots"};
    case RAPT_OP_COMPRESS_KEYS:
        return (rapt_route){.name = "compress"};
    case RAPT_OP_COUNT:
        break;
    }
    return (rapt_route){0};
}
