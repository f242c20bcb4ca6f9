// Compressing keys. A block takes a key, and a thread four channels of some of its tokens. A sequence's first
// block takes all the keys that read its state, and then writes that.
#include <type_traits>

#include "cuda/cache/elements.cuh"
#include "cuda/cache/quantise.cuh"
#include "cuda/runtime/launch.cuh"
#include "plan/append.h"
#include "plan/combine.h"
#include "plan/groups.h"
#include "plan/schedule/row_tiles.h"

constexpr int MOST_THREADS = 512, BATCH = 4; // tokens, whose loads are under way at once

// Those of a block follow from the sizes of a key alone, as its bits must.
struct compress_params {
    rapt_compressing p;
    fault_sink faults;
    int row_threads, teams; // each team takes every teams-th batch of tokens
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
    pooled *partials; // [teams][4][row_threads]
    float *row, *squares;
    const int team = (int)threadIdx.x / d.row_threads, channel = 4 * ((int)threadIdx.x - team * d.row_threads);

    METHOD int dtype() const { return WHOLE ? KNOWN : p.x.dtype; }

    // Where the thread's channels of a token are.
    struct token {
        const char *x, *gate, *bias;
    };

    METHOD token token_of(int t, int end) const {
        const int first = channel + (p.span > p.ratio && t >= end - p.ratio ? p.dim : 0),
                  within = t - end + (t >= end - p.ratio ? p.ratio : 2 * p.ratio),
                  at = first * rapt_dtype_bytes(dtype());
        const char *kept = rapt_at(&p.state, g.slot, t - rapt_divide(t, d.by_ring) * p.ring, 0),
                   *bias = p.bias.data + within * p.bias.token + first * rapt_dtype_bytes(p.bias.dtype);
        if (t < g.before)
            return {kept + at, kept + d.token_bytes + at, bias};
        const int given = g.start + t - g.before;
        return {rapt_at(&p.x, g.index, given, 0) + at, rapt_at(&p.gates, g.index, given, 0) + at, bias};
    }

    METHOD void add_batch(pooled (&own)[4], int first, int end) const {
        const int bias_type = KNOWN == RAPT_FLOAT32 ? KNOWN : type_in<KNOWN>(p.bias.dtype);
        raw_quad<WHOLE> x[BATCH], gates[BATCH], biases[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; i++) {
            const token from = token_of(first + i, end);
            const int size = first + i < end ? p.dim - channel : 0;
            x[i].load_from(from.x, dtype(), 0, size);
            gates[i].load_from(from.gate, dtype(), 0, p.gates.dtype ? size : 0);
            biases[i].load_from(from.bias, bias_type, 0, p.bias.dtype ? size : 0);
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

    // Into L2, the tokens after each team's first batch. A thread takes one line of a token's x and gates at a
    // time.
    METHOD void prefetch(int begin, int end) const {
        const int step = 128 / rapt_dtype_bytes(dtype()), to_line = (lane_id() % 4 * step - channel % 128);
#pragma unroll 1
        for (int t = begin + d.teams * BATCH + team * 8 + lane_id() / 4; t < end; t += 8 * d.teams) {
            const token from = token_of(t, end);
            const bool exists = lane_id() % 4 * step < 128 && channel + to_line < p.dim;
            prefetch_line(from.x + to_line * rapt_dtype_bytes(dtype()), exists);
            prefetch_line(from.gate + to_line * rapt_dtype_bytes(dtype()), exists && p.gates.dtype);
            prefetch_line(from.bias + to_line * rapt_dtype_bytes(p.bias.dtype), exists && p.bias.dtype);
        }
    }

    // The first team gets the result, with zeros past the key's size.
    METHOD float4 pool(int key) const {
        const int end = (key + 1) * p.ratio, begin = rapt_max(end - p.span, 0);
        pooled own[4];
        for (pooled &x : own)
            x = {-INFINITY, 0, 0};
        prefetch(begin, end);
#pragma unroll 1
        for (int first = begin + team * BATCH; first < end; first += d.teams * BATCH)
            add_batch(own, first, end);
        const auto partial = [&](int of_team, int c) -> pooled & {
            return partials[(4 * of_team + c) * d.row_threads + channel / 4];
        };
#pragma unroll
        for (int c = 0; c < 4; c++)
            partial(team, c) = own[c];
        __syncthreads(); // the first team waits for the others
#pragma unroll 1
        for (int other = 1; other < d.teams && !team; other++)
#pragma unroll
            for (int c = 0; c < 4; c++)
                own[c].raise(partial(other, c).most), own[c].add(partial(other, c));
        float4 x;
#pragma unroll
        for (int c = 0; c < 4; c++)
            (&x.x)[c] = channel + c < p.dim ? __fdividef(own[c].total, own[c].sum) : 0;
        return x;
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
            const float4 own = channel < dim ? x : float4{};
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
        float4 x = pool(key);
        if constexpr (!HAS_ROOM)
            f = start_finishing(key);
        if (!team) {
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

    // A thread has several pieces under way at once.
    METHOD void keep_tokens() const {
        using piece = std::conditional_t<WHOLE, uint2, uint16_t>;
        constexpr int AHEAD = 4;
        const int first = g.before + rapt_max(g.length - p.ring, 0), planes = p.gates.dtype ? 2 : 1,
                  count = (g.before + g.length - first) * planes;
#pragma unroll 1
        for (int at = channel / 4 * (int)sizeof(piece); at < d.token_bytes;
             at += d.row_threads * (int)sizeof(piece))
#pragma unroll 1
            for (int begin = team; begin < count; begin += AHEAD * d.teams) {
                piece pieces[AHEAD];
#pragma unroll
                for (int n = 0; n < 2 * AHEAD; n++) {
                    const int i = begin + n % AHEAD * d.teams, t = first + (i >> (planes - 1)),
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
    const int b = rapt_tile_owner(&p.tokens, p.batch, 1, blockIdx.x, p.ratio),
              tile = (int)(blockIdx.x - rapt_first_tile(&p.tokens, 1, b, p.ratio));
    rapt_resolve_groups(&p, b, &g, &fault);
    const int readers = p.ring ? p.span / p.ratio : 1;
    const key_maker<KNOWN> maker = {d, p, g, (pooled *)(rows + 4 * d.row_threads), rows, squares};
    if (g.length && tile >= (tile ? readers : 0) && (tile || !p.ring || maker.has_own_slot())) {
#pragma unroll 1
        for (int key = g.keys.begin + tile;
             key < rapt_min(g.keys.begin + rapt_max(tile + 1, readers), g.keys.end); key++) {
            if (key > g.keys.begin + tile)
                __syncthreads(); // all wait for the readers of the last key's partials
            maker.make(key);
        }
        if (!tile && p.ring)
            maker.keep_tokens();
    }
    if (const int checked = (int)blockIdx.x;
        checked < p.batch && threadIdx.x == blockDim.x - 1 && !rapt_resolve_groups(&p, checked, &g, &fault))
        report(d.faults, fault);
}

cudaError_t rapt_cuda_compress_keys(const rapt_problem &problem, workspace *, const launch_site &site) {
    const rapt_compressing &p = problem.compressing;
    const int row_threads = rapt_round_up(rapt_ceil_div(p.dim, 4), 32),
              teams = rapt_min(rapt_ceil_div(p.span, BATCH), MOST_THREADS / row_threads);
    const compress_params d = {p,     site.device->faults,  row_threads,
                               teams, rapt_token_bytes(&p), rapt_divisor_of(rapt_max(p.ring, 1))};
    bool is_whole =
        p.dim % 4 == 0 && (!p.bias.dtype || p.bias.dtype == p.x.dtype || p.bias.dtype == RAPT_FLOAT32);
    for (const rapt_view *view : {&p.x, &p.gates, &p.bias, &p.state})
        is_whole &= rapt_is_aligned(view, 4 * rapt_dtype_bytes(view->dtype));
    const int64_t tiles = rapt_tile_count(&p.tokens, p.batch, 1, p.ratio);
    const auto run =
        is_whole && p.x.dtype == RAPT_BFLOAT16  ? launch<rapt_compress_kernel<RAPT_BFLOAT16>, compress_params>
        : is_whole && p.x.dtype == RAPT_FLOAT32 ? launch<rapt_compress_kernel<RAPT_FLOAT32>, compress_params>
                                                : launch<rapt_compress_kernel<RAPT_ABSENT>, compress_params>;
    return tiles ? run(site, tiles, row_threads * teams,
                       4 * row_threads * (int)(sizeof(float) + teams * sizeof(pooled)), d)
                 : cudaSuccess;
}
