// At most 32 of the best of a short row's scores, in their order. A warp holds them in registers, and finds the
// lowest that it keeps by bisection.
#include "cuda/indexer/top_k.cuh"

constexpr int WARPS = RAPT_TOP_K_WARPS, SCORES = RAPT_WARP_TOP_K_SCORES / 32, GROUP = 4;

// Lane l has keys l, l + 32, ...
struct warp_row {
    int length;
    uint32_t x[SCORES];

    // Calls visit(its number, the score), in groups up to the row's end.
    template <typename Visit>
    METHOD void for_each_score(Visit visit) {
#pragma unroll
        for (int first = 0; first < SCORES; first += GROUP) {
            if (32 * first >= length)
                break;
#pragma unroll
            for (int i = first; i < first + GROUP; i++)
                visit(i, x[i]);
        }
    }

    // `most` is the lane's highest score. Every lane has one as high as the lowest of those, which is thus a
    // bound.
    METHOD threshold find_threshold(uint32_t most, int wanted) {
        uint32_t high = __reduce_max_sync(FULL_WARP, most),
                 low = __reduce_min_sync(FULL_WARP, lane_id() < length ? most : RAPT_SCORE_FAULT);
        int above = 0; // `high`
#pragma unroll 1
        while (low < high) {
            const uint32_t middle = high - (high - low) / 2;
            int counts[2] = {};
            for_each_score([&](int i, uint32_t score) { counts[i % 2] += score >= middle; });
            const int count = __reduce_add_sync(FULL_WARP, counts[0] + counts[1]);
            if (count == wanted)
                return {middle - 1, 0};
            if (count > wanted)
                low = middle;
            else
                high = middle - 1, above = count;
        }
        return {high, (uint32_t)(wanted - above)};
    }

    // False if a key's page is bad.
    METHOD bool keep_best(const uint32_t *scores, int32_t *to, int wanted) {
        const int lane = lane_id();
        const unsigned lower_lanes = (1u << lane) - 1;
        uint32_t most = RAPT_SCORE_NONE;
        for_each_score([&](int i, uint32_t &score) {
            score = lane < length - 32 * i ? __ldcg(scores + lane + 32 * i) : RAPT_SCORE_NONE;
        });
        for_each_score([&](int, uint32_t score) { most = max(most, score); });
        if (__any_sync(FULL_WARP, most == RAPT_SCORE_FAULT))
            return false;
        const threshold bar = find_threshold(most, wanted);
        int ties = (int)bar.ties, kept = 0;
        for_each_score([&](int i, uint32_t score) {
            bool keeps = score > bar.score;
            if (ties > 0) {
                const unsigned tied = __ballot_sync(FULL_WARP, score == bar.score);
                keeps |= score == bar.score && __popc(tied & lower_lanes) < ties, ties -= __popc(tied);
            }
            const unsigned lanes = __ballot_sync(FULL_WARP, keeps);
            if (keeps)
                to[kept + __popc(lanes & lower_lanes)] = lane + 32 * i;
            kept += __popc(lanes);
        });
        return true;
    }
};

// The kernel ahead is the same call's, so only the scores must be waited for. A last block checks the
// sequences.
static __global__ void __launch_bounds__(32 * WARPS, 8)
    rapt_warp_top_k_kernel(const __grid_constant__ select_params d) {
    const int row = (int)blockIdx.x * WARPS + warp_id();
    if (blockIdx.x + 1 == gridDim.x && !d.first_token)
        check_sequences(d, (int)threadIdx.x, 32 * WARPS);
    if (row >= d.tokens * d.tiling.choosers)
        return;
    const rapt_top_k_job j = job_at(d, row, -1);
    warp_row own = {recomputed_uniform(j.keeps_all ? 0 : j.from.length)};
    pdl_wait_and_launch_dependents();
    const bool is_whole = own.length && own.keep_best(j.from.scores, j.to.keys, d.count);
    end_row(d, j, (is_whole ? d.count : 0) + lane_id(), 32, own.length && !is_whole);
}

cudaError_t launch_warp_top_k(const select_params &d, const launch_site &site) {
    return launch<rapt_warp_top_k_kernel>(site, rapt_ceil_div(d.tokens * d.tiling.choosers, WARPS) + 1,
                                          32 * WARPS, 0, d);
}
