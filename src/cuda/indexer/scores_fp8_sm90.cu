// The scores for choosing keys, with Hopper's products in FP8. One warpgroup streams keys through a ring of
// stages, and runs ahead into the next queries while the others score.
#include "cuda/indexer/scores_fp8_sm90/loader.cuh"
#include "cuda/indexer/scores_fp8_sm90/products.cuh"

constexpr int THREADS = (GROUPS + 1) * WARPGROUP, MATH_REGISTERS = 152, LOADER_REGISTERS = 56;

// After a call's first launch the kernel ahead is its own top-k, which only the stores of the scores must wait
// for.
template <bool BY_HEAD>
static __global__ void __launch_bounds__(THREADS, 1)
    rapt_sm90_fp8_scores_kernel(const __grid_constant__ select_params d, int stages) {
    extern __shared__ __align__(1024) char memory[];
    __shared__ shared_memory shared;
    const block_role role = {d, shared, shared_address(memory), stages};
    const int warp = warp_id(), group = warp / 4;
    if (warp == 4 * GROUPS + 3 && lane_id() < RAPT_SELECT_STAGES) {
        mbarrier_init(&shared.keys.full[lane_id()], WARPGROUP),
            mbarrier_init(&shared.keys.empty[lane_id()], WARPGROUP);
        if (lane_id() < 2)
            mbarrier_init(&shared.queries.full[lane_id()], WARPGROUP),
                mbarrier_init(&shared.queries.empty[lane_id()], GROUPS * WARPGROUP);
    }
    if (!d.first_token && !d.first_key)
        pdl_wait_and_launch_dependents();
    else if (group == GROUPS)
        see_finished_kernels();
    if (const unsigned line = blockIdx.x + gridDim.x * lane_id(); warp == 4 * GROUPS + 2 && d.a.p.batch)
        prefetch_table(d.a.p, (int)(line % d.a.p.batch), (int)(line / d.a.p.batch));
    role.find_rows();
    __syncthreads(); // all wait for the rows and the barriers
    if (group < GROUPS) {
        setmaxnreg_inc<MATH_REGISTERS>();
        key_scorer<BY_HEAD> scorer = {role, warp % 4, group, {group, 0}};
        pdl_wait_and_launch_dependents();
        role.for_each_item([&](const work_item &w) { scorer.take(w); });
    } else {
        setmaxnreg_dec<LOADER_REGISTERS>();
        key_loader<BY_HEAD> loader = {role, {0, 0}};
        role.for_each_item([&](const work_item &w) { loader.take(w); });
        cp_async_commit(), cp_async_wait<0>();
    }
}

cudaError_t launch_sm90_fp8_scores(const select_params &d, const launch_site &site) {
    const rapt_launch &l = site.route.decode;
    return (d.by_head ? launch<rapt_sm90_fp8_scores_kernel<true>, select_params, int>
                      : launch<rapt_sm90_fp8_scores_kernel<false>, select_params, int>)(site,
                                                                                        d.tiling.score_blocks,
                                                                                        THREADS, l.shared_bytes,
                                                                                        d, l.stages);
}
