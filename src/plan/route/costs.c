#include "plan/route/costs.h"

/* Only Hopper's are measured; the other rates are from data sheets. Without wgmma, prefill cannot split keys.
 */
static const rapt_architecture architectures[] = {
    {.capability = 80,
     .share_rate = 17000,
     .launch_ns = 3000,
     .overhead_bytes = 80 * RAPT_KIB,
     .decode_rows = 64,
     .mixed_decode_rows = 64},
    {.capability = 86,
     .share_rate = 7000,
     .launch_ns = 3000,
     .overhead_bytes = 32 * RAPT_KIB,
     .decode_rows = 64,
     .mixed_decode_rows = 64},
    {.capability = 90,
     .share_rate = 23500,
     .launch_ns = 700,
     .overhead_bytes = 96 * RAPT_KIB,
     .decode_rows = 64,
     .mixed_decode_rows = 16,
     .side_by_side_percent = 55,
     .cached_bytes = 8 * RAPT_MIB},
    {.capability = 100,
     .share_rate = 50000,
     .launch_ns = 700,
     .overhead_bytes = 192 * RAPT_KIB,
     .decode_rows = 64,
     .mixed_decode_rows = 64},
    {.capability = 120,
     .share_rate = 10000,
     .launch_ns = 700,
     .overhead_bytes = 48 * RAPT_KIB,
     .decode_rows = 64,
     .mixed_decode_rows = 64},
};

/* Instructions and latency bound these, and differ little between GPUs. They are fitted to an H100's times on
 * 390 random batches. */
const rapt_decode_costs rapt_costs_of_decode = {.warp_rate = 7500,
                                                .warp_group_rate = 18000,
                                                .widening_rate = 8000,
                                                .line_rate = 50000,
                                                .ordered_rate = 50000,
                                                .team_rate = 4500,
                                                .unpacking_rate = 42000,
                                                .start = 11,
                                                .per_warp = 0.1,
                                                .per_element = 7e-5,
                                                .per_row = 0.08,
                                                .per_split = 3e-3,
                                                .per_partial_byte = 1.1e-6,
                                                .cluster_merge = 0.3,
                                                .small_combining = 1,
                                                .merging = 0.9,
                                                .per_merge = 0.6,
                                                .plain_merging = 2,
                                                .merging_regret = 4,
                                                .one_launch = 2.3,
                                                .changed_rows = 24,
                                                .planning = 2.7,
                                                .per_work_tile = 3.4,
                                                .mean_length = 0.67,
                                                .straggling = 0.11,
                                                .regret = 22,
                                                .wide_break_even = 40,
                                                .tall_break_even = 14,
                                                .sharing_break_even = 20};

const rapt_architecture *rapt_architecture_of(const rapt_gpu *gpu) {
    const rapt_architecture *a = &architectures[sizeof architectures / sizeof *architectures - 1];
    while (a > architectures && a->capability > gpu->capability)
        a--;
    return a;
}

double rapt_head_bytes(const rapt_attention *p) {
    const int seen = rapt_min(p->mask.chunk ? p->mask.chunk : RAPT_MAX_SIZE, p->mask.left) +
                     rapt_min(p->max_q_len, p->capacity);
    return (double)rapt_min(p->capacity, seen) * rapt_key_bytes(p);
}
