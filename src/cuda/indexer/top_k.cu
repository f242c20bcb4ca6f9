// The best of a row's scores, in their order. A block holds them in registers, and finds the lowest that it
// keeps by a radix select.
#include "cuda/indexer/top_k.cuh"

constexpr int MOST_THREADS = RAPT_TOP_K_THREADS, QUADS = RAPT_TOP_K_SCORES / 4 / MOST_THREADS, DIGIT_BITS = 11,
              BINS = 1 << DIGIT_BITS;

// A thread's.
template <int THREADS>
struct alignas(THREADS < MOST_THREADS ? 16 : 8) bin_group {
    unsigned counts[BINS / THREADS];
};

struct top_k_memory : rapt_top_k_job {
    alignas(16) unsigned bins[BINS + 1]; // the last spares a branch, and is never read
    unsigned warp_sums[MOST_THREADS / 32], tie_sums[MOST_THREADS / 32];
    unsigned digit, wanted, in_bin;
    bool is_faulted;
    alignas(8) uint8_t flags[2][QUADS * MOST_THREADS]; // of a quad: those above the threshold, and the ties
    uint16_t kept[RAPT_MAX_SELECTED];                  // their indices in the two lists together
};

// The sum of the earlier warps' totals, which their last lanes give.
DEVICE unsigned before_warp(unsigned *sums, unsigned total) {
    if (lane_id() == 31)
        sums[threadIdx.x / 32] = total;
    __syncthreads(); // all wait for every warp's total
    return __reduce_add_sync(FULL_WARP, lane_id() < (int)threadIdx.x / 32 ? sums[lane_id()] : 0);
}

// The bins begin at 0. Only RAPT_SCORE_FAULT has the highest first digit.
template <int THREADS>
DEVICE threshold find_threshold(top_k_memory &shared, const uint32_t (&x)[QUADS][4], int rounds,
                                unsigned wanted) {
    constexpr int FIRST_SHIFT = 32 - DIGIT_BITS, OWN_BINS = BINS / THREADS;
    uint32_t found = 0;
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        if (i >= rounds)
            break;
        for (const uint32_t score : x[i])
            atomicAdd(&shared.bins[score >> FIRST_SHIFT], 1);
    }
#pragma unroll 1
    for (int shift = FIRST_SHIFT;;) {
        __syncthreads(); // all wait for the counts
        bin_group<THREADS> &bins = ((bin_group<THREADS> *)shared.bins)[THREADS - 1 - threadIdx.x];
        const bin_group<THREADS> own = bins;
        bins = {};
        if (shift == FIRST_SHIFT && threadIdx.x == 0)
            shared.is_faulted = own.counts[OWN_BINS - 1];
        unsigned sum = 0;
        for (const unsigned count : own.counts)
            sum += count;
        const unsigned of_warp = __reduce_add_sync(FULL_WARP, sum),
                       earlier = before_warp(shared.warp_sums, of_warp);
        if (wanted - 1 - earlier < of_warp) {
            unsigned before = earlier + warp_scan(sum) - sum;
#pragma unroll
            for (int i = OWN_BINS - 1; i >= 0; before += own.counts[i--])
                if (wanted - 1 - before < own.counts[i])
                    shared.digit = (THREADS - 1 - threadIdx.x) * OWN_BINS + i, shared.wanted = wanted - before,
                    shared.in_bin = own.counts[i];
        }
        __syncthreads(); // all wait for the digit
        found += shared.digit << shift, wanted = shared.wanted;
        if (__any_sync(FULL_WARP, wanted == shared.in_bin))
            return {max(found, RAPT_SCORE_NONE + 1) - 1, 0};
        if (!shift)
            return {found, found == RAPT_SCORE_NONE ? 0 : wanted};
        const uint32_t width = 1 << shift;
        shift = rapt_max(shift - DIGIT_BITS, 0);
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            if (i >= rounds)
                break;
            if (min(min(x[i][0] - found, x[i][1] - found), min(x[i][2] - found, x[i][3] - found)) >= width)
                continue;
            for (const uint32_t score : x[i])
                atomicAdd(&shared.bins[score - found < width ? (score - found) >> shift : BINS], 1);
        }
    }
}

// Of a thread's neighbouring scores, the bits of those that pass the test. It has the least power of two of
// quads with which the threads cover the row.
template <int THREADS, typename Test>
DEVICE uint32_t find_all(uint8_t *flags, const uint32_t (&x)[QUADS][4], int rounds, Test test) {
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        if (i >= rounds)
            break;
        unsigned bits = 0;
#pragma unroll
        for (int j = 0; j < 4; j++)
            bits |= test(x[i][j]) ? 1 << j : 0;
        flags[i * THREADS + threadIdx.x] = (uint8_t)bits;
    }
    __syncthreads(); // all wait for the flags
    const unsigned first = threadIdx.x << rapt_ceil_log2(rounds);
    const uint2 own = first < rounds * THREADS ? ((const uint2 *)flags)[first / QUADS] : uint2{};
    return __byte_perm(own.x | own.x >> 4, own.y | own.y >> 4, 0x6420) >> first % QUADS * 4 &
           ~0u >> (32 - (4 << rapt_ceil_log2(rounds)));
}

// The bits that the earlier threads have.
DEVICE unsigned count_earlier(unsigned *sums, uint32_t bits) {
    const unsigned through = warp_scan(__popc(bits));
    return through - __popc(bits) + before_warp(sums, through);
}

// It waits for the kernel ahead.
template <int THREADS>
DEVICE void keep_best(top_k_memory &shared, int count) {
    const rapt_score_list &a = shared.carried, &b = shared.from, &to = shared.to;
    const int length = recomputed_uniform(a.length + b.length),
              rounds = recomputed_uniform(rapt_ceil_div(length, 4 * THREADS));
    const int first = 4 * (int)threadIdx.x;
    const int to_a = a.length ? (int)(a.scores - b.scores) : 0;
    const uint32_t *scores = b.scores;
    const int carried = a.length;
    uint32_t x[QUADS][4];
    pdl_wait_and_launch_dependents();
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        if (i >= rounds)
            break;
        const int at = first + 4 * THREADS * i;
        const uint4 quad = load_vector(scores + (at + (at < carried ? to_a : -carried)), at < length);
        x[i][0] = quad.x, x[i][1] = quad.y, x[i][2] = quad.z, x[i][3] = quad.w;
    }
    if (length % 4 && (int)threadIdx.x == length / 4 % THREADS) {
#pragma unroll
        for (int i = 0; i < 4 * QUADS; i++)
            if (i % 4 && 4 * THREADS * (i / 4) + i % 4 >= length - first)
                x[i / 4][i % 4] = RAPT_SCORE_NONE;
    }
    const threshold bar = find_threshold<THREADS>(shared, x, rounds, rapt_min(count, length));

    uint32_t bits =
        find_all<THREADS>(shared.flags[0], x, rounds, [&](uint32_t score) { return score > bar.score; });
    if (__any_sync(FULL_WARP, bar.ties)) {
        uint32_t ties =
            find_all<THREADS>(shared.flags[1], x, rounds, [&](uint32_t score) { return score == bar.score; });
#pragma unroll 1
        for (unsigned earlier = count_earlier(shared.tie_sums, ties); ties && earlier < bar.ties; earlier++)
            bits |= ties & -ties, ties &= ties - 1;
    }
    uint16_t *next = shared.kept + count_earlier(shared.warp_sums, bits) + __popc(bits);
    const unsigned of_warp = lane_id() < THREADS / 32 ? shared.warp_sums[lane_id()] : 0;
    const int total = shared.is_faulted && !to.scores ? 0 : (int)__reduce_add_sync(FULL_WARP, of_warp);
#pragma unroll 1
    for (int bit; bits; bits ^= 1u << bit)
        bit = 31 - __clz((int)bits), *--next = (uint16_t)((4 * threadIdx.x << rapt_ceil_log2(rounds)) + bit);
    __syncthreads(); // all wait for the list of what is kept
    if (!carried && !b.keys && !to.scores) {
        int32_t *const out = to.keys;
        const int first_key = b.first_key;
#pragma unroll 1
        for (int i = (int)threadIdx.x; i < count; i += THREADS)
            __stwb(out + i, i < total ? first_key + shared.kept[i] : -1);
        return;
    }
#pragma unroll 1
    for (int i = (int)threadIdx.x; i < to.length; i += THREADS) {
        const int kept_at = i < total ? shared.kept[i] : 0,
                  at = kept_at < a.length ? kept_at : kept_at - a.length;
        const rapt_score_list &from = kept_at < a.length ? a : b;
        to.keys[i] = i >= total ? -1 : from.keys ? from.keys[at] : from.first_key + at;
        if (to.scores)
            to.scores[i] = i < total ? from.scores[at] : RAPT_SCORE_NONE;
    }
}

// The kernel ahead is the same call's, so only the scores must be waited for.
template <int THREADS>
static __global__ void __launch_bounds__(THREADS, MOST_THREADS / THREADS)
    rapt_top_k_kernel(const __grid_constant__ select_params d, bool takes_chunks) {
    __shared__ top_k_memory shared;
    if (threadIdx.x == 0) {
        const int r = (int)(takes_chunks ? blockIdx.x / d.tiling.chunks : blockIdx.x);
        (rapt_top_k_job &)shared = job_at(d, r, takes_chunks ? (int)blockIdx.x - r * d.tiling.chunks : -1);
    }
    if (threadIdx.x >= 32 && !takes_chunks && !d.first_token && !d.first_key)
        check_sequences(d, (int)(blockIdx.x * (THREADS - 32) + threadIdx.x - 32),
                        (int)gridDim.x * (THREADS - 32));
    ((bin_group<THREADS> *)shared.bins)[threadIdx.x] = {};
    __syncthreads(); // all wait for the lists and the bins
    const bool has_work = __any_sync(FULL_WARP, shared.has_work),
               keeps_all = __any_sync(FULL_WARP, shared.keeps_all);
    if (has_work && !keeps_all)
        keep_best<THREADS>(shared, d.count);
    else
        pdl_wait_and_launch_dependents();
    if (has_work && !shared.to.scores)
        end_row(d, shared, (keeps_all ? 0 : d.count) + (int)threadIdx.x, THREADS,
                !keeps_all && shared.is_faulted);
}

cudaError_t launch_top_k(const select_params &d, const launch_site &site) {
    const int rows = d.tokens * d.tiling.choosers, threads = d.tiling.threads;
    if (threads < MOST_THREADS)
        return (threads < MOST_THREADS / 2
                    ? launch<rapt_top_k_kernel<MOST_THREADS / 4>, select_params, bool>
                    : launch<rapt_top_k_kernel<MOST_THREADS / 2>, select_params, bool>)(site, rows, threads, 0,
                                                                                        d, false);
    const int64_t chunks = (int64_t)rows * d.tiling.chunks;
    const cudaError_t error =
        d.tiling.chunks > 1 ? launch<rapt_top_k_kernel<MOST_THREADS>>(site, chunks, MOST_THREADS, 0, d, true)
                            : cudaSuccess;
    return error ? error : launch<rapt_top_k_kernel<MOST_THREADS>>(site, rows, MOST_THREADS, 0, d, false);
}
