// Shared prefixes. prefix.cu finds the groups; decode then takes each group's prefix as one more sequence,
// whose rows are the queries of all its members; and prefix.cu merges that result with each member's own.
#pragma once

#include "cuda/attention/combine.cuh"
#include "plan/schedule/entry.h"

static_assert(SPLIT_RECORDS_BYTES + sizeof(rapt_prefix_plan) <= sizeof(workspace::metadata));

// The results to be merged: for each token and head, that over the prefix and then the member's own.
struct prefix_memory {
    rapt_prefix_plan *plan; // null without shared prefixes
    char *out;
    float *lse;
    int tokens; // that there is room for
    int row_bytes;

    METHOD row_target target(const rapt_attention &p, int token, int head, bool is_own) const {
        const int row = (token * p.heads + head) * 2 + is_own;
        return {out + row * row_bytes, {nullptr}, lse + row, -INFINITY, 1};
    }

    METHOD row_target target(const rapt_attention &p, const rapt_entry &e, const rapt_entry_row &row) const {
        return plan && (e.group.members || e.hole.end)
                   ? target(p, row.token, row.head, !e.group.members)
                   : target_of(p, row.s.index, row.s.q_start + row.query, row.head);
    }
};

static inline prefix_memory prefix_memory_of(const attention_params &a, const rapt_route &r) {
    const int64_t rows = 2 * (int64_t)a.p.heads;
    const int tokens =
        (int)(r.prefix_bytes / (rows * RAPT_PREFIX_ROW_BYTES(a.p.cache.dim_v, r.prefix_element_bytes)));
    const int row_bytes = r.prefix_element_bytes * a.p.cache.dim_v;
    char *out = a.scratch->partials + r.decode_bytes;
    return {r.prefix_bytes ? (rapt_prefix_plan *)(a.scratch->metadata + SPLIT_RECORDS_BYTES) : nullptr,
            out + (r.prefix_element_bytes == sizeof(float)), (float *)(out + tokens * rows * row_bytes), tokens,
            row_bytes};
}
