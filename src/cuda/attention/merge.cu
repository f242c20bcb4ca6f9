// rapt_merge: a warp for each row.
#include "cuda/runtime/launch.cuh"
#include "plan/combine.h"

static __global__ void __launch_bounds__(32 * ROW_WARPS)
    rapt_merge_kernel(const __grid_constant__ rapt_merging p, int rows) {
    pdl_wait_and_launch_dependents();
    for (int row = first_row_of_warp(); row < rows; row += row_stride())
        rapt_merge_row(&p, row, lane_id(), 32);
}

cudaError_t rapt_cuda_merge(const rapt_problem &problem, workspace *, const launch_site &site) {
    const rapt_merging &p = problem.merging;
    const int rows = (int)((int64_t)p.batch * p.tokens * p.heads);
    return launch_rows<rapt_merge_kernel>(site, rows, p, rows);
}
