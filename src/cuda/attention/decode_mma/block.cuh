// A block of the decode kernel, on mma.sync or on wgmma.
#pragma once

#include "cuda/attention/decode_mma/ring.cuh"

// Split is what runs a split_ring.
template <typename F, typename Split>
DEVICE void run_decode_block(const decode_params &given, char *memory) {
    __shared__ control c;
    decode_params d = params_in<F>(given);
    const int warp = warp_id();
    slots_ahead slots = {};
    begin_block<F>(d, c, {}, memory, [&](rapt_static_block own) {
        if constexpr (!F::IS_CROWDED)
            guess_slots<F>(d, own, slots);
    });
    // With more copies under way, the other blocks would starve those that have a prefix.
    if (F::IS_TALL && d.prefix.plan && d.prefix.plan->groups)
        d.stages = 2;
    run_jobs<F>(d, c, [&](const rapt_decode_job &j, rapt_range *needed) {
        if (F::IS_CROWDED) // so that none live on from the last job
            slots = {};
        const uint64_t tree = d.a.p.tree.width && j.keys ? tree_of_sequence(d.a.p, j.e.s) : 0;
        return Split{split_ring<F>{{{d, j, j.e, memory, tree, warp, needed}}, slots}};
    });
    end_block<F>(d, c);
}
