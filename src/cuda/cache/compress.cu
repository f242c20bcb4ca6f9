// Compressing keys. A block takes a key, and a thread four channels of some of its tokens. Where those are
// many, the blocks of a cluster each pool a slice of the channels, and the first finishes the key. A sequence's
// first block takes all the keys that read its state, and then writes that.
#include <type_traits>

#include "cuda/cache/elements.cuh"
#include "cuda/cache/quantise.cuh"
#include "cuda/ptx/tile.cuh"
#include "cuda/runtime/launch.cuh"
#include "plan/append.h"
#include "plan/combine.h"
#include "plan/groups.h"
#include "plan/schedule/row_tiles.h"

constexpr int MOST_THREADS = 512, BATCH = 4; // tokens, whose loads are under way at once
// One multiprocessor would take too long to read so many tokens.
constexpr int LEAST_SHARED_SPAN = 64, SLICE = 256;

// Those of a block follow from the sizes of a key alone, as its bits must.
struct compress_params {
    rapt_compressing p;
    fault_sink faults;
    int row_threads, blocks; // of a key
    int team_threads, teams; // of a block: each team takes every teams-th batch of tokens
    int token_bytes;
    rapt_divisor by_ring;
};

// A channel's softmax over some tokens.
struct pooled {
    float most, sum, total;

    METHOD void raise(float at_least) {
        const float both = fmaxf(most, at_least), by = rapt_split_weight(most, both, RAPT_LOG2_E);
        most = both, sum = __fmul_rn(sum, by), total = __fmul_rn(total, by);
    }

    METHOD void add(const pooled &x) {
        const float weight = rapt_split_weight(x.most, most, RAPT_LOG2_E);
        sum = fmaf(weight, x.sum, sum), total = fmaf(weight, x.total, total);
    }
};

// Out of line, so that the usual formats' code is among the 64 KB that a launch prefetches.
static __device__ __noinline__ void quantise_any_row(const rapt_kv &kv, float *row, int dim, float descale,
                                                     char *to, char *scales) {
    quantise_row(kv, row, dim, descale, to, scales);
}

// What a key needs after its pooling, of a thread's four channels. Its loads are all under way at once.
struct finishing {
    int64_t page, position;
    raw_element weights[4], cosines[4], sines[4];
};

// If the tokens' type is KNOWN, their rows are aligned quads, and a bias has that type or float32.
template <int KNOWN>
struct key_maker {
    static constexpr bool WHOLE = KNOWN != RAPT_ABSENT;
    const compress_params &d;
    const rapt_compressing &p;
    const rapt_groups g;
    pooled *partials; // [teams][4][team_threads]
    float *row, *squares;
    const int rank;
    // Once a key is pooled, the first team of `row_threads` finishes it.
    const int team = (int)threadIdx.x / d.row_threads, channel = 4 * ((int)threadIdx.x - team * d.row_threads);

    // For the pooling: the warp's team, and the first of its 128 channels.
    const int own_team = (int)threadIdx.x / d.team_threads,
              first_channel = SLICE * rank + (4 * ((int)threadIdx.x - own_team * d.team_threads) & -128);

    METHOD int dtype() const { return WHOLE ? KNOWN : p.x.dtype; }

    // Where the warp's channels of a token are. Finding that takes more instructions than pooling them, so each
    // lane finds one token.
    struct token {
        const char *x, *gate, *bias;
    };

    METHOD token token_of(int t, int end) const {
        const int first = first_channel + (p.span > p.ratio && t >= end - p.ratio ? p.dim : 0),
                  within = t - end + (t >= end - p.ratio ? p.ratio : 2 * p.ratio),
                  at = first * rapt_dtype_bytes(dtype());
        return {rapt_token_at(&p, &g, t, false) + at, rapt_token_at(&p, &g, t, true) + at,
                p.bias.data + within * p.bias.token + first * rapt_dtype_bytes(p.bias.dtype)};
    }

    // The lanes from `lane` on have found the batch's tokens.
    METHOD void add_batch(pooled (&own)[4], const token &found, int lane, int first, int end) const {
        const int bias_type = KNOWN == RAPT_FLOAT32 ? KNOWN : type_in<KNOWN>(p.bias.dtype), at = 4 * lane_id();
        raw_quad<WHOLE> x[BATCH], gates[BATCH], biases[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const int size = first + i < end ? p.dim - first_channel : 0;
            x[i].load_from(pointer_of_lane(found.x, lane + i), dtype(), at, size);
            gates[i].load_from(pointer_of_lane(found.gate, lane + i), dtype(), at, p.gates.dtype ? size : 0);
            biases[i].load_from(pointer_of_lane(found.bias, lane + i), bias_type, at, p.bias.dtype ? size : 0);
        }
        float4 logits[BATCH], values[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const float4 gate = gates[i].value(dtype()), bias = biases[i].value(bias_type);
            logits[i] = first + i < end
                            ? float4{gate.x + bias.x, gate.y + bias.y, gate.z + bias.z, gate.w + bias.w}
                            : float4{-INFINITY, -INFINITY, -INFINITY, -INFINITY};
            values[i] = x[i].value(dtype());
        }
#pragma unroll
        for (int c = 0; c < 4; c++) {
            float most = -INFINITY;
            for (const float4 &of_token : logits)
                most = fmaxf(most, (&of_token.x)[c]);
            own[c].raise(most);
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                own[c].add({(&logits[i].x)[c], 1, (&values[i].x)[c]});
        }
    }

    // Into L2.
    METHOD void prefetch(const token &own, bool exists) const {
        const int left = exists ? rapt_min(p.dim - first_channel, 128) : 0;
#pragma unroll 1
        for (int at = 0; at < left * rapt_dtype_bytes(dtype()); at += 128)
            prefetch_line(own.x + at, true), prefetch_line(own.gate + at, p.gates.dtype);
#pragma unroll 1
        for (int at = 0; p.bias.dtype && at < left * rapt_dtype_bytes(p.bias.dtype); at += 128)
            prefetch_line(own.bias + at, true);
        __syncwarp(); // orders nothing: it tells the compiler that the warp is whole again
    }

    METHOD void wait_for_blocks() const { d.blocks > 1 ? cluster_sync() : __syncthreads(); }

    METHOD pooled &partial(int of_team, int c, int thread) const {
        return partials[(4 * of_team + c) * d.team_threads + thread];
    }

    // Leaves the result in the first block's row, with zeros past the key's size.
    METHOD void pool(int key) const {
        const int end = (key + 1) * p.ratio, begin = rapt_max(end - p.span, 0);
        pooled own[4];
        for (pooled &x : own)
            x = {-INFINITY, 0, 0};
        token found = {};
#pragma unroll 1
        for (int first = begin + own_team * BATCH, lane = 0; first < end;
             first += d.teams * BATCH, lane = (lane + BATCH) % 32) {
            if (lane == 0) {
                const int t = first + (lane_id() & -BATCH) * d.teams + lane_id() % BATCH;
                found = token_of(rapt_min(t, end - 1), end);
                prefetch(found, lane_id() >= BATCH && t < end);
            }
            add_batch(own, found, lane, first, end);
        }
#pragma unroll
        for (int c = 0; c < 4; c++)
            partial(own_team, c, (int)threadIdx.x - own_team * d.team_threads) = own[c];
        wait_for_blocks(); // for the other teams, and for the readers of the last row
#pragma unroll 1
        for (int i = (int)threadIdx.x; i < 4 * d.team_threads; i += (int)blockDim.x) {
            pooled x = partial(0, i % 4, i / 4);
#pragma unroll 4
            for (int other = 1; other < d.teams; other++)
                x.raise(partial(other, i % 4, i / 4).most), x.add(partial(other, i % 4, i / 4));
            const float mean = SLICE * rank + i < p.dim ? __fdividef(x.total, x.sum) : 0;
            if (!rank)
                row[i] = mean;
            else if constexpr (FROM_HOPPER_ON)
                store_in_block(0, shared_address(row + SLICE * rank + i), mean);
        }
        wait_for_blocks(); // for the row
    }

    // The channel's place in its pair, counted from the first that is rotated.
    struct pairing {
        int pair, partner;
        bool is_rotated, is_second;
    };

    METHOD pairing pairing_of(int c) const {
        const rapt_rotary &r = p.rotary;
        const int i = channel + c - p.rotary_offset, apart = r.interleaved ? 1 : r.pairs;
        const bool is_second = r.interleaved ? i & 1 : i >= r.pairs;
        return {r.interleaved ? i >> 1 : i - is_second * r.pairs, channel + c + (is_second ? -apart : apart),
                i >= 0 && i < 2 * r.pairs, is_second};
    }

    METHOD bool has_position(const finishing &f) const {
        return f.position >= 0 && f.position < p.rotary.positions;
    }

    METHOD finishing start_finishing(int key) const {
        const rapt_rotary &r = p.rotary;
        finishing f = {rapt_page_of_key(&p, &g, key), r.pairs ? rapt_position_of_key(&p, &g, key) : 0};
        const char *cosines = rapt_at(&r.cos, 0, f.position, 0), *sines = rapt_at(&r.sin, 0, f.position, 0);
#pragma unroll
        for (int c = 0; c < 4; c++) {
            const pairing own = pairing_of(c);
            const bool is_turned = !team && own.is_rotated && has_position(f);
            f.weights[c].load(p.norm.weights, p.norm.dtype, channel + c,
                              !team && p.norm.weights && channel + c < p.dim);
            f.cosines[c].load(cosines, r.cos.dtype, own.pair, is_turned);
            f.sines[c].load(sines, r.cos.dtype, own.pair, is_turned);
        }
        return f;
    }

    METHOD void wait_for_team() const { bar_sync(1, d.row_threads); }

    METHOD void norm(float4 &x, const finishing &f) const {
        float sum = rapt_quad_squares(x.x, x.y, x.z, x.w);
        for (int distance = 1; distance < 32; distance *= 2)
            sum += __shfl_xor_sync(FULL_WARP, sum, distance);
        if (lane_id() == 0)
            squares[threadIdx.x / 32] = sum;
        wait_for_team(); // for each warp's squares
        sum = 0;
#pragma unroll 1
        for (int warp = 0; 32 * warp < d.row_threads; warp++)
            sum += squares[warp];
        const float factor = rapt_norm_factor(&p.norm, sum);
#pragma unroll
        for (int c = 0; c < 4; c++)
            (&x.x)[c] = rapt_normed((&x.x)[c], factor, f.weights[c].value(p.norm.dtype));
    }

    // A bad position makes the channels NaN.
    METHOD void turn(float4 &x, const finishing &f) const {
        rapt_fault fault = {0, g.index};
        if (!rapt_position_exists(&p, f.position, &fault) && threadIdx.x == 0)
            report(d.faults, fault);
        *(float4 *)(row + channel) = x;
        wait_for_team(); // for the channels' partners
#pragma unroll
        for (int c = 0; c < 4; c++) {
            const pairing own = pairing_of(c);
            if (own.is_rotated)
                (&x.x)[c] = !has_position(f)
                                ? NAN
                                : rapt_rotate((&x.x)[c], own.is_second ? row[own.partner] : -row[own.partner],
                                              f.cosines[c].value(p.rotary.cos.dtype),
                                              f.sines[c].value(p.rotary.cos.dtype));
        }
    }

    METHOD void store(float4 x, int key, int64_t page) const {
        const rapt_kv &k = p.cache.k;
        const int offset = key % p.cache.page_size, dim = p.cache.dim, width = k.scales.width;
        const float descale = rapt_descale(&k.descale, g.index, 0);
        char *to = rapt_at(&k.rows, page, offset, 0), *scales = rapt_at(&k.scales.rows, page, offset, 0),
             *rope = rapt_at(&p.rope_cache, page, offset, 0);
        if (width && quantises_by_quads(k) && !k.format.rotation) {
            const float4 own = channel < dim ? x : float4{1, 1, 1, 1}; // dividing zeros is slow
            quantise_quads<1>(k, &own, channel, dim, descale, to, scales);
        } else if (width) {
            wait_for_team(); // for the readers of the partners
            *(float4 *)(row + channel) = x;
            wait_for_team(); // for the whole row
            if (threadIdx.x < 32)
                quantise_any_row(k, row, dim, descale, to, scales);
        }
#pragma unroll 1
        for (int i = channel; i < rapt_min(channel + 4, p.dim) && (!width || channel + 4 > dim); i++) {
            if (i >= dim)
                rapt_store(rope, p.rope_cache.dtype, i - dim, x.x);
            else if (!width)
                rapt_encode(to, k.rows.dtype, i, x.x / descale);
            x = {x.y, x.z, x.w, 0};
        }
    }

    METHOD void make(int key) const {
        constexpr bool HAS_ROOM = KNOWN == RAPT_BFLOAT16; // for both in the registers
        finishing f = HAS_ROOM ? start_finishing(key) : finishing{};
        pool(key);
        if constexpr (!HAS_ROOM)
            f = start_finishing(key);
        if (!team && !rank) {
            float4 x = *(const float4 *)(row + channel);
            rapt_fault fault = {0, g.index};
            if (p.norm.weights)
                norm(x, f);
            if (p.rotary.pairs)
                turn(x, f);
            if (rapt_within(&fault, RAPT_FAULT_PAGE, f.page, 0, p.cache.pages - 1))
                store(x, key, f.page);
            else if (threadIdx.x == 0)
                report(d.faults, fault);
        }
    }

    // Whether no other sequence with tokens has this one's slot.
    METHOD bool has_own_slot() const {
        bool is_shared = false;
        for (int b = (int)threadIdx.x; b < p.batch; b += (int)blockDim.x) {
            rapt_groups other;
            rapt_fault fault;
            if (b == g.index || rapt_index(&p.state_indices, b, 0) != g.slot ||
                !rapt_resolve_groups(&p, b, &other, &fault) || !other.length)
                continue;
            report(d.faults, rapt_shared_group_slot(g.slot, rapt_min(b, g.index), rapt_max(b, g.index)));
            is_shared = true;
        }
        return !__syncthreads_or(is_shared);
    }

    // A thread has several pieces under way at once. The first team, which finishes the key, comes last.
    METHOD void keep_tokens() const {
        using piece = std::conditional_t<WHOLE, uint2, uint16_t>;
        constexpr int AHEAD = 4;
        const int first = g.before + rapt_max(g.length - p.ring, 0), planes = p.gates.dtype ? 2 : 1,
                  teams = (int)blockDim.x / d.row_threads, count = (g.before + g.length - first) * planes;
#pragma unroll 1
        for (int at = channel / 4 * (int)sizeof(piece); at < d.token_bytes;
             at += d.row_threads * (int)sizeof(piece))
#pragma unroll 1
            for (int begin = teams - 1 - team; team < teams && begin < count; begin += AHEAD * teams) {
                piece pieces[AHEAD];
#pragma unroll
                for (int n = 0; n < 2 * AHEAD; n++) {
                    const int i = begin + n % AHEAD * teams, t = first + (i >> (planes - 1)),
                              plane = i & (planes - 1);
                    if (i < count && n < AHEAD)
                        pieces[n] = __ldg((const piece *)(rapt_at(plane ? &p.gates : &p.x, g.index,
                                                                  g.start + t - g.before, 0) +
                                                          at));
                    else if (i < count)
                        *(piece *)(rapt_at(&p.state, g.slot, t - rapt_divide(t, d.by_ring) * p.ring, 0) +
                                   plane * d.token_bytes + at) = pieces[n % AHEAD];
                }
            }
    }
};

template <int KNOWN>
static __global__ void __launch_bounds__(MOST_THREADS, 1)
    rapt_compress_kernel(const __grid_constant__ compress_params d) {
    extern __shared__ __align__(16) float rows[];
    __shared__ float squares[MOST_THREADS / 32];
    const rapt_compressing &p = d.p;
    pdl_wait_and_launch_dependents();
    rapt_groups g;
    rapt_fault fault;
    const int number = (int)blockIdx.x / d.blocks, rank = (int)blockIdx.x - number * d.blocks;
    const int b = rapt_tile_owner(&p.tokens, p.batch, 1, number, p.ratio),
              tile = (int)(number - rapt_first_tile(&p.tokens, 1, b, p.ratio));
    rapt_resolve_groups(&p, b, &g, &fault);
    const int readers = p.ring ? p.span / p.ratio : 1;
    const key_maker<KNOWN> maker = {d,    p,       g,   (pooled *)(rows + 4 * d.blocks * d.team_threads),
                                    rows, squares, rank};
    const bool has_work = rank ? g.keys.begin + tile < g.keys.end : g.length;
    if (has_work && tile >= (tile ? readers : 0) && (tile || !p.ring || maker.has_own_slot())) {
#pragma unroll 1
        for (int key = g.keys.begin + tile;
             key < rapt_min(g.keys.begin + rapt_max(tile + 1, readers), g.keys.end); key++)
            maker.make(key);
        if (!tile && !rank && p.ring)
            maker.keep_tokens();
    }
    if (number < p.batch && !rank && threadIdx.x == blockDim.x - 1 &&
        !rapt_resolve_groups(&p, number, &g, &fault))
        report(d.faults, fault);
}

cudaError_t rapt_cuda_compress_keys(const rapt_problem &problem, workspace *, const launch_site &site) {
    const rapt_compressing &p = problem.compressing;
    const int row_threads = rapt_round_up(rapt_ceil_div(p.dim, 4), 32);
    launch_site own = site;
    own.cluster_size =
        rapt_has_wgmma(&site.gpu) && p.span >= LEAST_SHARED_SPAN ? rapt_ceil_div(p.dim, SLICE) : 1;
    const int team_threads = own.cluster_size > 1 ? SLICE / 4 : row_threads,
              teams = rapt_min(rapt_ceil_div(p.span, BATCH), MOST_THREADS / team_threads);
    const compress_params d = {p,
                               site.device->faults,
                               row_threads,
                               own.cluster_size,
                               team_threads,
                               teams,
                               rapt_token_bytes(&p),
                               rapt_divisor_of(rapt_max(p.ring, 1))};
    bool is_whole =
        p.dim % 4 == 0 && (!p.bias.dtype || p.bias.dtype == p.x.dtype || p.bias.dtype == RAPT_FLOAT32);
    for (const rapt_view *view : {&p.x, &p.gates, &p.bias, &p.state})
        is_whole &= rapt_is_aligned(view, 4 * rapt_dtype_bytes(view->dtype));
    const int64_t tiles = rapt_tile_count(&p.tokens, p.batch, 1, p.ratio);
    const auto run =
        is_whole && p.x.dtype == RAPT_BFLOAT16  ? launch<rapt_compress_kernel<RAPT_BFLOAT16>, compress_params>
        : is_whole && p.x.dtype == RAPT_FLOAT32 ? launch<rapt_compress_kernel<RAPT_FLOAT32>, compress_params>
                                                : launch<rapt_compress_kernel<RAPT_ABSENT>, compress_params>;
    return tiles ? run(own, tiles * d.blocks, team_threads * teams,
                       4 * team_threads * (int)(d.blocks * sizeof(float) + teams * sizeof(pooled)), d)
                 : cudaSuccess;
}
