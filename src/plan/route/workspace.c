/* Who gets which part of the workspace's partial results. */
#include "plan/route/softmax.h"

enum {
    PREFIX_BYTES = 6400 * RAPT_KIB,       /* decode keeps room for two blocks on each multiprocessor */
    FLOAT_PREFIX_BYTES = 4608 * RAPT_KIB, /* and for two tall ones */
    /* In a batch whose prompts are split too. Prefill has the rest. */
    MIXED_PREFIX_BYTES = 3 * RAPT_MIB,
    MIXED_DECODE_BYTES = 4608 * RAPT_KIB,
    MIXED_SHARING_DECODE_BYTES = 7 * RAPT_MIB
};

/* Not if reading all of the batch's capacity takes less than the search and the merge could win back. */
static bool may_share(const rapt_attention *p, const rapt_gpu *gpu) {
    return p->shared_prefix && p->batch > 1 && !p->prior_out.dtype &&
           rapt_key_bytes(p) * p->capacity * p->batch * p->cache.kv_heads >=
               rapt_costs_of_decode.sharing_break_even * rapt_memory_rate(gpu);
}

/* Each row has a result over its prefix, and one over its own keys. */
static int64_t bytes_to_share(const rapt_route *r, const rapt_attention *p, int element_bytes) {
    const int64_t rows = (int64_t)p->batch * rapt_min(p->max_q_len, r->sharing_len) * p->heads;
    return 2 * rows * RAPT_PREFIX_ROW_BYTES(p->cache.dim_v, element_bytes);
}

static int element_bytes_within(const rapt_route *r, const rapt_attention *p, int bytes) {
    return bytes_to_share(r, p, sizeof(float)) <= bytes ? sizeof(float) : RAPT_HALF_BYTES;
}

/* The prefixes get no more than they can use, since partial results of 64 rows need the rest. */
static void divide_in_two(rapt_route *r, const rapt_attention *p, bool shares) {
    const int64_t needed = bytes_to_share(r, p, r->prefix_element_bytes);
    r->prefix_bytes = shares ? (int)(needed < PREFIX_BYTES ? needed : PREFIX_BYTES) : 0;
    r->decode_bytes = (RAPT_PARTIAL_BYTES - r->prefix_bytes) / RAPT_VECTOR_BYTES * RAPT_VECTOR_BYTES;
}

void rapt_divide_workspace(rapt_route *r, const rapt_attention *p, bool splits_prefill, const rapt_gpu *gpu) {
    const bool shares = r->short_len && may_share(p, gpu);
    r->prefix_element_bytes =
        element_bytes_within(r, p, splits_prefill ? MIXED_PREFIX_BYTES : FLOAT_PREFIX_BYTES);
    if (splits_prefill) {
        r->prefix_bytes = shares ? MIXED_PREFIX_BYTES : 0;
        r->decode_bytes = p->batch_invariant || !r->short_len ? 0
                          : shares                            ? MIXED_SHARING_DECODE_BYTES
                                                              : MIXED_DECODE_BYTES;
    } else {
        divide_in_two(r, p, shares);
    }
}

void rapt_divide_wide_workspace(rapt_route *r, const rapt_attention *p, const rapt_gpu *gpu) {
    r->prefix_element_bytes = RAPT_HALF_BYTES; /* it stores no others */
    divide_in_two(r, p, may_share(p, gpu));
}
