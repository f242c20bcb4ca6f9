// The kernel that combines the splits of the decode, wide and sparse kernels.
#pragma once

#include "cuda/attention/combine.cuh"
#include "cuda/attention/empty_rows.cuh"
#include "plan/schedule/sparse.h"

// The first `fillers` of the blocks start beside the decode kernel, and fill what no other kernel writes before
// the wait.
template <bool NARROW, bool SPARSE, bool PRIOR>
static __global__ void __maxnreg__(RAPT_COMBINING_REGISTERS(NARROW))
    rapt_combine_kernel(const __grid_constant__ attention_params a, rapt_combining c, int fillers,
                        rapt_sparse_grid grid) {
    pdl_launch_dependents();
    const bool fills = threadIdx.x < 32 && (int)blockIdx.x < fillers;
    if (fills || SPARSE)
        see_finished_kernels();
    if (fills)
        fill_empty_rows(a, (int)blockIdx.x, fillers);
    if (!SPARSE)
        pdl_wait();
#pragma unroll 1
    for (int own = (int)blockIdx.x >> c.parts_log2, i = own * c.each;
         i < rapt_min((own + 1) * c.each, c.records); i++) {
        rapt_split_record record = SPARSE ? rapt_sparse_record(&a.p, &grid, i) : split_records(a)[i];
        if (SPARSE)
            pdl_wait();
        if (!record.items.end) // the rest of such a record may be anything
            continue;
        if constexpr (NARROW)
            record.items =
                rapt_part_of_items(record.items, (int)blockIdx.x - (own << c.parts_log2), c.parts_log2);
        if (!NARROW || record.items.begin < record.items.end)
            combine_work_tile<NARROW, !SPARSE && !PRIOR>(a, record);
    }
}

template <bool NARROW, bool SPARSE>
static constexpr auto launch_form = launch<rapt_combine_kernel<NARROW, SPARSE, RAPT_HAS_PRIOR>,
                                           attention_params, rapt_combining, int, rapt_sparse_grid>;

static cudaError_t launch_combine_kernel(const attention_params &a, const launch_site &site) {
    const rapt_combining c = rapt_combining_of(&a, &site.route, &site.gpu);
    launch_site own = site;
    // With a limit it would wait on the multiprocessors that are to stay free.
    own.starts_early = site.gpu.usable == site.gpu.multiprocessors;
    const rapt_sparse_grid grid = rapt_sparse_grid_of(&a.p, &site.route);
    return (a.narrow_quads ? launch_form<true, false>
            : grid.splits  ? launch_form<false, true>
                           : launch_form<false, false>)(own, c.blocks, c.threads, 0, a, c,
                                                       rapt_min(c.blocks, site.gpu.usable), grid);
}
