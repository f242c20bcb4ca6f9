// What the kernels that find the best scores share.
#pragma once

#include "cuda/indexer/select.cuh"

// All scores above it are kept, and the first `ties` that equal it.
struct threshold {
    uint32_t score, ties;
};

// For a chunk of row r of the scores, or with -1 for all of it.
DEVICE rapt_top_k_job job_at(const select_params &d, int r, int chunk) {
    const int token = d.by_head ? (int)((unsigned)r / d.tiling.choosers) : r;
    const rapt_select_view view = view_at(d, token);
    char *out = rapt_at(&d.a.p.out, (unsigned)rapt_max(view.sequence, 0), (unsigned)view.token,
                        (unsigned)(r - token * d.tiling.choosers));
    return rapt_top_k_job_of(&d, &view, r, chunk, (int32_t *)out);
}

// Of a row of the output, every step-th entry from `first` on: the last keys, the open group, and -1.
DEVICE void end_row(const select_params &d, const rapt_top_k_job &j, int first, int step, bool is_faulted) {
    const int end = rapt_min(j.keys_seen, d.count + d.keep_last);
#pragma unroll 1
    for (int i = first; i < d.count + d.keep_last + d.open_group; i += step)
        j.to.keys[i] = is_faulted || i > end ? -1 : i < end ? j.keys_seen - end + i : j.open_group;
}

// Every step-th from `first` on.
DEVICE void check_sequences(const select_params &d, int first, int step) {
    const rapt_attention &p = d.a.p;
#pragma unroll 1
    for (int b = first; b < p.batch; b += step) {
        if (d.finder.read(b).has_keys)
            continue;
        rapt_sequence s;
        rapt_fault fault;
        see_finished_kernels();
        if (!rapt_resolve(&p, b, &s, &fault))
            report(d.a.faults, fault);
    }
}
