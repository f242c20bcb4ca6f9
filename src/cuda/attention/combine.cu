// The kernel that combines the splits of the decode, wide and sparse kernels.
#include "cuda/attention/combine.cuh"
#include "cuda/attention/empty_rows.cuh"
#include "plan/schedule/sparse.h"

// A block for each record that a decode block may leave, unless the multiprocessors are limited. The first
// `fillers` start beside the decode kernel, and fill what no other kernel writes before the wait.
template <bool NARROW, bool SPARSE>
static __global__ void __maxnreg__(96) rapt_combine_kernel(const __grid_constant__ attention_params a,
                                                           int records, int fillers, rapt_sparse_grid grid) {
    pdl_launch_dependents();
    const bool fills = threadIdx.x < 32 && (int)blockIdx.x < fillers;
    if (fills || SPARSE)
        see_finished_kernels();
    if (fills)
        fill_empty_rows(a, (int)blockIdx.x, fillers);
    if (!SPARSE)
        pdl_wait();
#pragma unroll 1
    for (int i = (int)blockIdx.x; i < records; i += (int)gridDim.x) {
        const rapt_split_record record = SPARSE ? rapt_sparse_record(&a.p, &grid, i) : split_records(a)[i];
        if (SPARSE)
            pdl_wait();
        if (record.items.end)
            combine_work_tile<NARROW>(a, record);
    }
}

template <bool NARROW, bool SPARSE>
constexpr auto launch_form =
    launch<rapt_combine_kernel<NARROW, SPARSE>, attention_params, int, int, rapt_sparse_grid>;

cudaError_t launch_combine(const attention_params &a, const launch_site &site) {
    const auto [records, threads] = rapt_combining_of(&a, &site.route);
    const int fillers = rapt_min(records, site.gpu.usable);
    launch_site own = site;
    // With a limit it would wait on the multiprocessors that are to stay free.
    own.starts_early = site.gpu.usable == site.gpu.multiprocessors;
    const int blocks = own.starts_early ? records : fillers;
    const rapt_sparse_grid grid = rapt_sparse_grid_of(&a.p, &site.route);
    return (a.narrow_quads ? launch_form<true, false>
            : grid.splits  ? launch_form<false, true>
                           : launch_form<false, false>)(own, blocks, threads, 0, a, records, fillers, grid);
}
