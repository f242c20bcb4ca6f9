// The arguments of both decode kernels.
#pragma once

#include "cuda/attention/prefix.cuh"
#include "plan/new_rows.h"
#include "plan/schedule/sparse.h"

constexpr int MAX_STAGES = 3;

struct decode_params {
    attention_params a;
    rapt_decode_schedule schedule;
    rapt_divisor by_worker_blocks, by_sequence_workers;
    prefix_memory prefix;
    int stages, side_by_side_percent;
    int block_records;   // for the combining kernel
    int late_warps;      // see loads_late()
    int tile_step;       // from one of a split's tiles to the next
    bool follows_append; // which has waited for all earlier kernels, so the indices can be read at once
    // In shared memory, if the kernel appends. The second is 0 where sequences cannot share slots.
    int new_rows_at, new_slots_at, new_slots_log2;
    rapt_divisor by_tokens; // max_q_len
    rapt_scale_layout k_scales, v_scales;
};

static inline decode_params decode_params_of(const attention_params &a, const rapt_route &r) {
    const rapt_decode_schedule &s = r.schedule;
    const rapt_launch &l = r.decode;
    return {a,
            s,
            rapt_divisor_of(s.worker_blocks),
            rapt_divisor_of(rapt_max(s.sequence_workers, 1)),
            prefix_memory_of(a, r),
            l.stages,
            r.side_by_side_percent,
            rapt_block_records(&s),
            l.stages == MAX_STAGES && l.warps >= 4 ? l.warps / 2 : 0,
            rapt_max(s.splits, 1),
            !l.appends && a.p.append && a.p.batch && a.p.appended.count,
            l.new_rows_at,
            l.new_slots_at,
            l.appends ? rapt_new_slots_log2(&a.p) : 0,
            l.appends ? rapt_divisor_of(rapt_max(a.p.max_q_len, 1)) : rapt_divisor{}};
}

// Makes constant what a form leaves out.
template <typename F>
DEVICE void fix_features(decode_params &d) {
    rapt_attention &p = d.a.p;
    if constexpr (F::IS_LEAN) {
        p.tree.width = p.key_offsets.width = p.row_of.width = p.leftpad.width = p.mask.chunk = 0;
        p.key_ratio = p.prior_out.dtype = 0;
        d.a.score_mod = false, d.schedule.whole_teams = 0;
    }
    if constexpr (F::IS_ORDERED)
        d.schedule.whole_teams = RAPT_SM90_TILE_KEYS(F::DIM) / F::KEYS;
    d.schedule.is_ordered = F::IS_ORDERED;
    if constexpr (F::APPENDS)
        d.prefix.plan = nullptr, d.follows_append = false, d.side_by_side_percent = 0;
    else
        d.new_slots_at = 0;
}

template <auto KERNEL, typename Params>
static cudaError_t launch_decode_form(const Params &d, const launch_site &site, int warps) {
    launch_site own = site;
    own.cluster_size = d.schedule.merger == RAPT_OWN_CLUSTER ? d.schedule.splits : 1;
    return launch<KERNEL>(own, (int64_t)d.schedule.workers * d.schedule.worker_blocks, 32 * warps,
                          site.route.decode.shared_bytes, d);
}

DEVICE int block_warps() {
    return (int)blockDim.x / 32;
}
