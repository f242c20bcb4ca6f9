// The best of a row's ranks, in their order. A block holds them in registers, and finds the lowest that it
// keeps by a radix select.
#include "cuda/select/select.cuh"

constexpr int MOST_THREADS = 1024, QUADS = RAPT_TOP_K_RANKS / 4 / MOST_THREADS, DIGIT_BITS = 11,
              BINS = 1 << DIGIT_BITS;

// Ranks in ascending position, padded with RAPT_RANK_NONE; and their keys, unless those follow from the first.
struct rank_list {
    uint32_t *ranks;
    int *keys;
    int length, first_key;
};

DEVICE rank_list list_of(const select_params &d, int row, int index) {
    const int size = d.slabs.list_size, all = d.slabs.rows * d.slabs.lists * size;
    uint32_t *ranks = d.ranks + d.slabs.rows * d.keys + (row * d.slabs.lists + index) * size;
    return {ranks, (int *)ranks + all, size, 0};
}

// A thread's.
template <int THREADS>
struct alignas(4 * BINS / THREADS) bin_group {
    unsigned counts[BINS / THREADS];
};

struct top_k_memory {
    rank_list carried, from, to; // without ranks, `to` is a row of the output
    alignas(16) unsigned bins[BINS], warp_sums[MOST_THREADS / 32];
    unsigned digit, wanted, in_bin;
    alignas(
        8) uint8_t flags[QUADS * MOST_THREADS]; // of a quad: those above the threshold, and from bit 4 the ties
    uint16_t kept[RAPT_MAX_SELECTED];           // their places in the two lists together
};

// The sum of the earlier warps' totals, which their last lanes give.
DEVICE unsigned before_warp(unsigned *sums, unsigned total) {
    if (lane_id() == 31)
        sums[threadIdx.x / 32] = total;
    __syncthreads(); // all wait for every warp's total
    return __reduce_add_sync(FULL_WARP, lane_id() < (int)threadIdx.x / 32 ? sums[lane_id()] : 0);
}

// All ranks above it are kept, and the first `ties` that equal it.
struct threshold {
    uint32_t rank, ties;
};

template <int THREADS>
DEVICE threshold find_threshold(top_k_memory &shared, const uint32_t (&x)[QUADS][4], int rounds,
                                unsigned wanted) {
    uint32_t found = 0, known = 0;
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        if (i >= rounds)
            break;
        for (const uint32_t rank : x[i])
            atomicAdd(&shared.bins[rank >> (32 - DIGIT_BITS)], 1);
    }
#pragma unroll 1
    for (int shift = 32 - DIGIT_BITS;;) {
        __syncthreads(); // all wait for the counts
        bin_group<THREADS> &place = ((bin_group<THREADS> *)shared.bins)[THREADS - 1 - threadIdx.x];
        const bin_group<THREADS> own = place;
        place = {};
        unsigned sum = 0;
        for (const unsigned count : own.counts)
            sum += count;
        const unsigned through = warp_scan(sum);
        unsigned before = through - sum + before_warp(shared.warp_sums, through);
#pragma unroll
        for (int i = BINS / THREADS - 1; i >= 0; before += own.counts[i--])
            if (before < wanted && wanted <= before + own.counts[i])
                shared.digit = (THREADS - 1 - threadIdx.x) * (BINS / THREADS) + i,
                shared.wanted = wanted - before, shared.in_bin = own.counts[i];
        __syncthreads(); // all wait for the digit
        found |= shared.digit << shift, known |= (BINS - 1u) << shift, wanted = shared.wanted;
        if (__any_sync(FULL_WARP, !shift || wanted == shared.in_bin))
            return {found, found == RAPT_RANK_NONE ? 0 : wanted};
        shift = rapt_max(shift - DIGIT_BITS, 0);
#pragma unroll
        for (int i = 0; i < QUADS; i++) {
            if (i >= rounds ||
                min(min(x[i][0] - found, x[i][1] - found), min(x[i][2] - found, x[i][3] - found)) > ~known)
                continue;
            for (const uint32_t rank : x[i])
                if ((rank & known) == found)
                    atomicAdd(&shared.bins[rank >> shift & (BINS - 1)], 1);
        }
    }
}

// The lower four bits of each byte.
DEVICE uint32_t join_nibbles(uint2 bytes) {
    const uint32_t low = bytes.x & 0x0f0f0f0f, high = bytes.y & 0x0f0f0f0f;
    return __byte_perm(low | low >> 4, high | high >> 4, 0x6420);
}

template <int THREADS>
DEVICE void keep_best(top_k_memory &shared, int count) {
    const rank_list &a = shared.carried, &b = shared.from, &to = shared.to;
    const int length = recomputed_uniform(a.length + b.length),
              rounds = recomputed_uniform(rapt_ceil_div(length, 4 * THREADS));
    const int first = 4 * (int)threadIdx.x;
    const int to_a = a.length ? (int)(a.ranks - b.ranks) : 0;
    uint32_t x[QUADS][4];
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        const int at = first + 4 * THREADS * i;
        const uint4 quad = at < length
                               ? __ldcg((const uint4 *)(b.ranks + (at + (at < a.length ? to_a : -a.length))))
                               : uint4{};
        x[i][0] = quad.x, x[i][1] = quad.y, x[i][2] = quad.z, x[i][3] = quad.w;
    }
    ((bin_group<THREADS> *)shared.bins)[threadIdx.x] = {};
    uint32_t highest = 0;
#pragma unroll
    for (int i = 0; i < 4 * QUADS; i++) {
        uint32_t &rank = x[i / 4][i % 4];
        rank = 4 * THREADS * (i / 4) + i % 4 < length - first ? rank : RAPT_RANK_NONE;
        highest = max(highest, rank);
    }
    const bool is_faulted =
        __syncthreads_or(highest == RAPT_RANK_FAULT && !to.ranks); // all wait for the bins too
    const threshold bar = __any_sync(FULL_WARP, length <= count)
                              ? threshold{RAPT_RANK_NONE, 0}
                              : find_threshold<THREADS>(shared, x, rounds, count);

#pragma unroll
    for (int i = 0; i < QUADS; i++) {
        unsigned flags = 0;
#pragma unroll
        for (int j = 0; j < 4; j++)
            flags |= x[i][j] > bar.rank ? 1 << j : x[i][j] == bar.rank ? 16 << j : 0;
        shared.flags[i * THREADS + threadIdx.x] = (uint8_t)flags;
    }
    __syncthreads(); // all wait for the flags, of which each thread now takes neighbouring ones
    const uint2 own = ((const uint2 *)shared.flags)[threadIdx.x];
    const uint32_t above = join_nibbles(own), ties = bar.ties ? join_nibbles({own.x >> 4, own.y >> 4}) : 0;
    // Those above count in the lower 16 bits, and the ties in the upper.
    const auto kept = [&](unsigned both) { return (int)((both & 0xffff) + min(both >> 16, bar.ties)); };
    const unsigned counted = __popc(above) | __popc(ties) << 16, through = warp_scan(counted);
    unsigned both = through - counted + before_warp(shared.warp_sums, through);
    const unsigned of_warp = lane_id() < THREADS / 32 ? shared.warp_sums[lane_id()] : 0;
    const int total = is_faulted ? 0 : kept(__reduce_add_sync(FULL_WARP, of_warp));
#pragma unroll 1
    for (uint32_t left = above | ties; left; left &= left - 1) {
        const int bit = __ffs((int)left) - 1, place = kept(both);
        both += above >> bit & 1 ? 1 : 1 << 16;
        if (kept(both) > place)
            shared.kept[place] = (uint16_t)(32 * threadIdx.x + bit);
    }
    __syncthreads(); // all wait for the list of what is kept
#pragma unroll 1
    for (int i = (int)threadIdx.x; i < to.length; i += THREADS) {
        const int kept_at = i < total ? shared.kept[i] : 0,
                  at = kept_at < a.length ? kept_at : kept_at - a.length;
        const rank_list &from = kept_at < a.length ? a : b;
        to.keys[i] = i >= total ? -1 : from.keys ? from.keys[at] : from.first_key + at;
        if (to.ranks)
            to.ranks[i] = i < total ? from.ranks[at] : RAPT_RANK_NONE;
    }
}

// A block for each chunk of each row, or else one for each row.
template <int THREADS>
static __global__ void __launch_bounds__(THREADS, MOST_THREADS / THREADS)
    rapt_top_k_kernel(const __grid_constant__ select_params d, bool takes_chunks) {
    const rapt_attention &p = d.a.p;
    const int chunks = d.slabs.chunks, size = d.slabs.chunk_keys,
              r = (int)blockIdx.x / (takes_chunks ? chunks : 1);
    pdl_wait_and_launch_dependents();
    const slab_row row = slab_row_at(d, r);
    const int keys = rapt_min(row.keys, d.keys), chunk = takes_chunks ? (int)blockIdx.x - r * chunks : 0;
    rank_list carried = {}, from = {d.ranks + r * d.keys + chunk * size, nullptr,
                                    rapt_min(keys - chunk * size, size), d.first_key + chunk * size};
    rank_list to = list_of(d, r, chunk);
    if (__any_sync(FULL_WARP, (from.length <= 0 || keeps_all(d, row)) && (takes_chunks || d.first_key)))
        return;
    if (!takes_chunks) {
        const int first_carry = d.slabs.lists - 2, window = d.first_key / d.keys;
        const token_owner owner = owner_of(p.queries, p.batch, d.first_token + r);
        if (chunks > 1)
            from = to, from.length *= rapt_ceil_div(keys, size);
        if (window)
            carried = list_of(d, r, first_carry + window % 2);
        to = row.keys > d.keys
                 ? list_of(d, r, first_carry + (window + 1) % 2)
                 : rank_list{nullptr, (int *)rapt_at(&p.out, owner.sequence, owner.token, 0), d.count};
    }
    __shared__ top_k_memory shared;
    if (threadIdx.x == 0)
        shared.carried = carried, shared.from = from, shared.to = to;
    __syncthreads(); // all wait for the lists, which would crowd the registers
    if (__any_sync(FULL_WARP, keeps_all(d, row))) {
        for (int i = (int)threadIdx.x; i < d.count; i += THREADS)
            to.keys[i] = i < row.keys ? i : -1;
    } else {
        keep_best<THREADS>(shared, d.count);
    }
    if (takes_chunks || d.first_token || d.first_key)
        return;
    rapt_sequence s;
    rapt_fault fault;
    for (int b = (int)(blockIdx.x * THREADS + threadIdx.x); b < p.batch; b += d.tokens * THREADS)
        if (!rapt_resolve(&p, b, &s, &fault))
            report(d.a.faults, fault);
}

cudaError_t launch_top_k(const select_params &d, const launch_site &site) {
    constexpr int HALF = MOST_THREADS / 2;
    if (d.slabs.pairs_blocks)
        return launch<rapt_top_k_kernel<HALF>>(site, d.tokens, HALF, 0, d, false);
    const int64_t chunks = (int64_t)d.tokens * d.slabs.chunks;
    const cudaError_t error =
        d.slabs.chunks > 1 ? launch<rapt_top_k_kernel<MOST_THREADS>>(site, chunks, MOST_THREADS, 0, d, true)
                           : cudaSuccess;
    return error ? error : launch<rapt_top_k_kernel<MOST_THREADS>>(site, d.tokens, MOST_THREADS, 0, d, false);
}
