// rapt_merge: a warp for each row.
#include "cuda/launch.cuh"
#include "plan/element.h"

static __global__ void __launch_bounds__(32 * ROW_WARPS)
    rapt_merge_kernel(const __grid_constant__ rapt_merging p, int rows) {
    take_turn();
    for (int row = first_row_of_warp(); row < rows; row += row_stride())
        rapt_merge_row(&p, row, lane_id(), 32);
}

cudaError_t launch_merge(const rapt_merging &p, const launch_site &site) {
    const int rows = (int)((int64_t)p.batch * p.tokens * p.heads);
    return launch_rows<rapt_merge_kernel>(site, rows, p, rows);
}
