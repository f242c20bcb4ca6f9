// Reading a request of a recurrent layer.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/recurrent/pool.cuh"
#include "plan/chunks.h"

// From what rapt_read_parent() has given each lane.
DEVICE uint64_t tree_of_lanes(uint64_t unlike_chain) {
    return RAPT_CHAIN ^ join_words(__reduce_or_sync(FULL_WARP, (unsigned)unlike_chain),
                                   __reduce_or_sync(FULL_WARP, (unsigned)(unlike_chain >> 32)), 8);
}

// By a warp, which reports what is wrong with the request's record, its `kept`, its tree or the head's rate.
DEVICE bool read_layer_request(const recurrent_params &a, const rapt_record_layout &layout, int head,
                               rapt_layer_request &x) {
    const rapt_recurrent &p = a.p;
    rapt_fault fault = {};
    uint64_t unlike_chain = 0;
    x.is_provisional = rapt_is_provisional(&p, &x.r);
    bool is_sound =
        rapt_read_past(&p, &layout, &x.r, head, &x.past, &fault) && rapt_rate_is_sound(&p, head, &fault);
#pragma unroll 1
    for (int token = fresh_lane(); p.recent.tree.width && is_sound && token < x.r.length; token += 32)
        is_sound = rapt_read_parent(&p, &x.r, token, &unlike_chain, &fault);
    if (!is_sound)
        report(a.faults, fault);
    x.tree = tree_of_lanes(unlike_chain);
    return __all_sync(FULL_WARP, is_sound);
}

// Before a norm that is a kernel of its own, the output waits in `out` in a type that has the range for it.
DEVICE int output_type(const recurrent_params &a, int dtype) {
    return a.norms_apart && dtype == RAPT_FLOAT16 ? RAPT_BFLOAT16 : dtype;
}
