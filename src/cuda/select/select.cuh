// What the kernels that choose keys share. plan/route.h has the words, and docs/sparse.md the reasons.
#pragma once

#include "cuda/common/chosen.cuh"
#include "plan/rank.h"

struct select_params {
    attention_params a;
    rapt_view weights;
    int count;
    rapt_slabs slabs;
    int first_token, tokens; // of this slab
    int first_key, keys;     // of this window
    uint32_t *ranks;         // [tokens][keys]
};

struct slab_row {
    int sequence, token, table_row, query;
    int keys; // that it sees from the window's first on; perhaps more than the window has, or negative
};

DEVICE slab_row slab_row_at(const select_params &d, int r) {
    const rapt_attention &p = d.a.p;
    rapt_sequence s;
    int query = 0;
    if (r >= d.tokens || !find_query(p, d.first_token + r, s, query))
        return {-1, 0, 0, 0, -d.first_key};
    return {s.index, s.q_start + query, s.row, query, rapt_visible(&p, &s, query, query).end - d.first_key};
}

// Such a row needs no ranks.
DEVICE bool keeps_all(const select_params &d, const slab_row &row) {
    return row.keys + d.first_key <= d.count;
}

// NaN stays NaN.
DEVICE float rectified(float x) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
}

// Each fills in the ranks that its rows see.
cudaError_t launch_sm90_ranks(const select_params &d, const launch_site &site);
cudaError_t launch_sm80_ranks(const select_params &d, const launch_site &site);

cudaError_t launch_top_k(const select_params &d, const launch_site &site);
