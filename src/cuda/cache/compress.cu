// Compressing keys. A block takes a key, or where its tokens are many, the blocks of a cluster take slices of
// it and the first finishes it. A sequence's first block takes all the keys that read its state, and then
// writes that. A decode step's time is one warp's chain of instructions, so the host works out what it can.
#include <type_traits>

#include "cuda/cache/compress/finish.cuh"
#include "cuda/cache/compress/pool.cuh"
#include "plan/schedule/row_tiles.h"

// One multiprocessor would take too long to read so many tokens.
constexpr int LEAST_SLICED_SPAN = 64, SLICE = 64, MOST_BLOCKS_LOG2 = 3;

// Whether no other sequence with tokens has this one's slot.
DEVICE bool has_own_slot(const compress_params &d, const rapt_groups &g) {
    const rapt_compressing &p = d.p;
    bool is_shared = false;
#pragma unroll 1
    for (int b = (int)threadIdx.x; b < p.batch; b += (int)blockDim.x) {
        rapt_groups other;
        rapt_fault fault;
        if (__builtin_expect(b == g.index || rapt_index(&p.state_indices, b, 0) != g.slot, true) ||
            !rapt_resolve_groups(&p, b, &other, &fault) || !other.length)
            continue;
        report(d.faults, rapt_shared_group_slot(g.slot, rapt_min(b, g.index), rapt_max(b, g.index)));
        is_shared = true;
    }
    return !__syncthreads_or(is_shared);
}

// Of a step's tokens, those that a block keeps: `count` from `first` on, passing over `gap` at `gap_at`.
struct kept_tokens {
    int first, count, gap_at, gap;
};

// A large ring has rows that no key reads. The later tiles keep their own tokens where they go to those.
DEVICE kept_tokens tokens_of_tile(const compress_params &d, const rapt_groups &g, int tile) {
    const rapt_compressing &p = d.p;
    const int oldest = rapt_max(g.length - p.ring, 0), unread = rapt_min(g.length, p.ring - p.span),
              begin = rapt_max(oldest, (tile ? tile : d.readers) * p.ratio), rest = rapt_max(unread - begin, 0);
    return tile ? kept_tokens{begin, rapt_min(rest, p.ratio - (begin - tile * p.ratio)), 0, 0}
                : kept_tokens{oldest, g.length - oldest - rest, begin, rest};
}

// By the threads that do not finish a key, if there are any. Each has several pieces under way at once.
template <typename Piece>
DEVICE void keep_tokens(const compress_params &d, const rapt_groups &g, kept_tokens kept) {
    constexpr int AHEAD = 2;
    const rapt_compressing &p = d.p;
    const int skipped = (int)blockDim.x > d.row_threads && g.keys.begin < g.keys.end ? d.row_threads : 0,
              threads = (int)blockDim.x - skipped, planes = p.gates.dtype ? 2 : 1;
    const int64_t count = (int64_t)kept.count * d.token_pieces;
#pragma unroll 1
    for (int begin = (int)threadIdx.x - skipped; begin >= 0 && begin < count; begin += AHEAD * threads) {
        Piece pieces[AHEAD][2], *to[AHEAD];
#pragma unroll
        for (int n = 0; n < AHEAD; n++) {
            const int i = rapt_min(begin + n * threads, (int)count - 1),
                      token = rapt_divide(i, d.by_token_pieces), at = i - token * d.token_pieces,
                      position =
                          g.before + kept.first + token + (kept.first + token >= kept.gap_at ? kept.gap : 0);
#pragma unroll
            for (int plane = 0; plane < 2 && plane < planes; plane++)
                pieces[n][plane] = __ldg((const Piece *)rapt_token_in(&p, &g, position, plane, false) + at);
            to[n] = (Piece *)rapt_kept_token(&p, &g, position, false) + at;
        }
#pragma unroll
        for (int i = 0; i < 2 * AHEAD; i++)
            if (begin + i / 2 * threads < count && i % 2 < planes)
                to[i / 2][i % 2 * d.token_pieces] = pieces[i / 2][i % 2];
    }
}

template <int KNOWN, bool SLICED>
static __global__ void __launch_bounds__(MOST_THREADS, 1)
    rapt_compress_kernel(const __grid_constant__ compress_params d) {
    constexpr bool HAS_ROOM = KNOWN != RAPT_ABSENT; // in the registers, to load for both steps at once
    extern __shared__ pooled partials[];
    __shared__ __align__(16) float row[(RAPT_MAX_HEAD_SIZE + 127) / 128 * 128], squares[MOST_THREADS / 32];
    const rapt_compressing &p = d.p;
    const int number = (int)blockIdx.x >> d.blocks_log2,
              rank = SLICED ? (int)blockIdx.x - (number << d.blocks_log2) : 0;
    int b = rapt_divide(number, d.by_tiles), tile = number - b * d.tiles;
    pdl_wait_and_launch_dependents();
    if (p.tokens.offsets.width)
        b = rapt_tile_owner(&p.tokens, p.batch, 1, number, p.ratio),
        tile = (int)(number - rapt_first_tile(&p.tokens, 1, b, p.ratio));
    rapt_groups g;
    rapt_fault fault;
    rapt_resolve_groups(&p, b, &g, &fault);
    const bool has_work = rank ? g.keys.begin + tile < g.keys.end : g.length;
    if (has_work && tile >= (tile ? d.readers : 0) && (tile || !p.ring || has_own_slot(d, g))) {
        const int first = g.keys.begin + tile,
                  end = rapt_min(g.keys.begin + rapt_max(tile + 1, d.readers), g.keys.end);
        const bool finishes = !rank && (int)threadIdx.x < d.row_threads;
#pragma unroll 1
        for (int key = first; key < end; key++) {
            const key_pooler<KNOWN> pooler = {d, p, g, partials};
            key_finisher finisher = {d, p, g, key, 4 * thread_id()};
            if (HAS_ROOM && finishes)
                finisher.start();
            if (!SLICED && key > first)
                __syncthreads(); // the teams wait for the readers of their last results
            const float4 x = SLICED ? pooler.pool_in_slices(key, rank, row) : pooler.pool_whole(key);
            if (!HAS_ROOM && finishes)
                finisher.start();
            if (finishes)
                finisher.finish(x, row, squares);
        }
        if (!HAS_ROOM)
            rapt_resolve_groups(&p, recomputed_uniform(b), &g, &fault);
        if (const kept_tokens kept = tokens_of_tile(d, g, tile);
            !rank && kept.count > 0 && (!tile || has_own_slot(d, g)))
            keep_tokens<std::conditional_t<KNOWN != RAPT_ABSENT, uint4, uint16_t>>(d, g, kept);
    }
    if (number < p.batch && !rank && threadIdx.x == blockDim.x - 1 &&
        !rapt_resolve_groups(&p, number, &g, &fault))
        report(d.faults, fault);
}

static compress_params params_of(const rapt_compressing &p, int64_t keys, bool is_whole,
                                 const launch_site &site) {
    const rapt_rotary &r = p.rotary;
    const rapt_kv &k = p.cache.k;
    const auto holds_quads = [](const rapt_view &rows) {
        return rows.dtype == RAPT_BFLOAT16 && rapt_is_aligned(&rows, 4 * RAPT_HALF_BYTES);
    };
    const bool is_sliced = p.span >= LEAST_SLICED_SPAN;
    compress_params d = {rapt_round_up(rapt_ceil_div(p.dim, 4), 32)};
    d.team_threads = is_sliced ? SLICE / 4 : d.row_threads;
    d.teams = rapt_min(MOST_THREADS / d.team_threads,
                       is_sliced ? MOST_THREADS : rapt_min(rapt_ceil_div(p.span, BATCH), BATCH));
    d.slices = rapt_ceil_div(p.dim, 4 * d.team_threads);
    // Clusters of more than two do not pack tightly.
    while (rapt_has_wgmma(&site.gpu) && d.blocks_log2 < MOST_BLOCKS_LOG2 && 2 << d.blocks_log2 <= d.slices &&
           keys << (d.blocks_log2 + 1) <= site.gpu.usable * (d.blocks_log2 ? 3 : 4) / 4)
        d.blocks_log2++;
    d.tiles = rapt_max(rapt_ceil_div(p.tokens.count, p.ratio), 1), d.readers = p.ring ? p.span / p.ratio : 1;
    d.token_pieces = p.token_bytes / (int)(is_whole ? sizeof(uint4) : sizeof(uint16_t));
    d.by_team_threads = rapt_divisor_of(d.team_threads), d.by_tiles = rapt_divisor_of(d.tiles);
    d.by_token_pieces = rapt_divisor_of(d.token_pieces);
    d.turns_quads = r.interleaved && r.cos.dtype == RAPT_FLOAT32 && p.rotary_offset % 4 == 0 &&
                    r.pairs % 2 == 0 && rapt_is_aligned(&r.cos, sizeof(float2)) &&
                    rapt_is_aligned(&r.sin, sizeof(float2));
    d.has_weight_quads = p.norm.weights && p.dim % 4 == 0 &&
                         (uintptr_t)p.norm.weights % (4 * rapt_dtype_bytes(p.norm.dtype)) == 0;
    d.quantises_quads =
        quantises_by_quads(k) && (k.rows.dtype == e4m3::DTYPE || k.rows.dtype == from_e2m1::DTYPE);
    d.stores_quads = (p.dim | p.cache.dim) % 4 == 0 && (k.scales.width || holds_quads(k.rows)) &&
                     (p.dim == p.cache.dim || holds_quads(p.rope_cache));
    d.p = p, d.faults = site.device->faults;
    return d;
}

template <int KNOWN>
static auto launcher_of(const compress_params &d) {
    return d.teams > BATCH ? launch<rapt_compress_kernel<KNOWN, true>, compress_params>
                           : launch<rapt_compress_kernel<KNOWN, false>, compress_params>;
}

cudaError_t rapt_cuda_compress_keys(const rapt_problem &problem, workspace *, const launch_site &site) {
    const rapt_compressing &p = problem.compressing;
    bool is_whole = p.dim % 8 == 0 && p.x.dtype != RAPT_FLOAT16 &&
                    (!p.bias.dtype || p.bias.dtype == p.x.dtype || p.bias.dtype == RAPT_FLOAT32);
    for (const rapt_view *view : {&p.x, &p.gates, &p.bias, &p.state})
        is_whole &= rapt_is_aligned(view, RAPT_VECTOR_BYTES);
    const int64_t keys = rapt_tile_count(&p.tokens, p.batch, 1, p.ratio);
    const compress_params d = params_of(p, keys, is_whole, site);
    const int threads = d.team_threads * d.teams;
    launch_site own = site;
    own.cluster_size = 1 << d.blocks_log2;
    const auto run = !is_whole                   ? launcher_of<RAPT_ABSENT>(d)
                     : p.x.dtype == RAPT_FLOAT32 ? launcher_of<RAPT_FLOAT32>(d)
                                                 : launcher_of<RAPT_BFLOAT16>(d);
    return keys ? run(own, keys << d.blocks_log2, threads, threads * (int)sizeof(pooled), d) : cudaSuccess;
}
