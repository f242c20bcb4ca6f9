// The scores for choosing keys in any format, on tensor cores. Keys go from memory straight to registers. Where
// each head chooses, a product's columns are all the queries' heads in order, padded to a power of two.
#pragma once

#include "cuda/indexer/weighted_heads.cuh"
#include "plan/records.h"

constexpr int WARPS = 8;
static_assert(RAPT_SELECT_ROWS % (32 * WARPS) == 0);

// What changing to other queries costs a block, in tiles.
constexpr int START_TILES = 3;

struct pass_memory {
    rapt_select_row rows[RAPT_SELECT_ROWS];
    int through[RAPT_SELECT_ROWS]; // tiles of keys, summed up to a tile of queries' last row
    int warp_tiles[WARPS];
    step_weights weights[RAPT_SELECT_COLUMNS / STEP_COLUMNS];
};

template <typename F, typename Product>
struct score_block : weighted_heads<F, Product> {
    using base = weighted_heads<F, Product>;
    using base::d, base::layout, base::columns, base::first_row, base::queries;
    static constexpr int SLICES = Product::SLICES, STEP_BYTES = Product::STEP_BYTES;
    using operand = typename Product::operand;
    pass_memory &shared;

    METHOD int steps() const {
        return d.by_head ? rapt_ceil_div(queries << d.heads_log2, STEP_COLUMNS) : layout.steps(queries);
    }

    // A warp takes half a step at a time. All its loads are in flight during `meanwhile`.
    template <typename Meanwhile>
    METHOD void load_queries(Meanwhile meanwhile) const {
        constexpr int ROUNDS = (Product::COLUMNS / 32 + WARPS - 1) / WARPS;
        const rapt_attention &p = d.a.p;
        const rapt_select_row &row = shared.rows[first_row];
        const int warp = warp_id(), first_column = warp % 2 * 32,
                  column = first_column + lane_id() / 4 + lane_id() % 4 * 8, lane = column / 2 % 4,
                  index = column / 8 * 2 + column % 2;
        row_quad<F, false> q[ROUNDS];
        float weights[ROUNDS];
#pragma unroll
        for (int i = 0; i < ROUNDS; i++) {
            const unsigned step = (i * WARPS + warp) / 2;
            const int flat = (int)step * STEP_COLUMNS + 16 * lane + index;
            const int query = d.by_head ? flat >> d.heads_log2
                                        : layout.query_of((int)(step / layout.head_steps), lane),
                      head = d.by_head ? flat - (query << d.heads_log2)
                                       : layout.first_head((int)(step % layout.head_steps), lane) + index;
            const bool exists = query < queries && head < p.heads;
            q[i].load(exists ? rapt_at(&p.q, row.sequence, row.token + query, head) : (const char *)absent.row,
                      p.cache.dim);
            weights[i] =
                __ldca(exists && !d.by_head ? rapt_float_at(&d.weights, row.sequence, row.token + query, head)
                                            : (const float *)absent.row);
        }
        meanwhile();
        __syncthreads(); // the writers wait for the readers of the last queries
#pragma unroll
        for (int i = 0; i < ROUNDS; i++) {
            const int step = (i * WARPS + warp) / 2;
            if (step >= steps())
                break;
            operand x;
            q[i].arrange(x, p.cache.dim);
            (&shared.weights[step][index / 4][lane].x)[index % 4] = weights[i];
#pragma unroll
            for (int j = 0; j < 8 * SLICES; j++)
                store_shared(columns + step * STEP_BYTES + (first_column + j % 4 * 8) * PANEL_ROW_BYTES +
                                 chunk_offset<STEP_COLUMNS>(lane_row(0), j / 4) + 2 * lane_column(),
                             x[j % 4 / 2][j / 8][j / 4 % 2 * 2 + j % 2]);
        }
        Product::publish();
        __syncthreads(); // all wait for the queries
    }

    // Each lane gives the scales of its own key, or null.
    METHOD void load_held_scales(uint32_t (&held)[4][2], const char *mine) const {
        const rapt_cache &c = d.a.p.cache;
        const int count = holds_pairs<F> ? 2 : 1, lane = lane_id() % 4;
#pragma unroll
        for (int r = 0; r < 4; r++) {
            const char *row = pointer_of_lane(mine, r, 4);
#pragma unroll
            for (int i = 0; i < count; i++)
                held[r][i] = load_byte(row + (count * lane + i) * c.k.scales.step, row && 32 * lane < c.dim);
        }
    }

    // Where each head chooses: raises the score of the block that has the warp's keys. NaN ranks last, so it
    // stands for a key that a query does not see.
    METHOD void score_blocks(operand &keys, int key, const float (&scales)[4], unsigned bad) const {
        const int lane = fresh_lane(), first_key = key - lane % 4, to_column = 16 * (lane % 4);
        const bool is_masked = __any_sync(FULL_WARP, key >= shared.rows[first_row].reach || bad & 15);
        uint32_t *to = d.scores + first_row * d.tiling.choosers * d.keys + (unsigned)(key - lane) / d.block;
        const int first_bad = __reduce_min_sync(FULL_WARP, bad >> lane % 4 & 1 ? key : INT32_MAX);
#pragma unroll 1
        for (int step = 0, count = steps(); step < count; step++) {
            const auto query_of = [&](int i) { return (step * STEP_COLUMNS + to_column + i) >> d.heads_log2; };
            const auto reach_of = [&](int i) {
                return query_of(i) < queries ? shared.rows[first_row + query_of(i)].reach : 0;
            };
            const uint32_t tile = columns + step * STEP_BYTES;
            step_sums s;
            Product::start(s, keys, tile);
            Product::template finish<0>(s, keys, tile), Product::template finish<1>(s, keys, tile);
            const auto score = [&](int r, int i) -> float & { return s[r / 2][i / 2][r % 2 * 2 + i % 2]; };
#pragma unroll
            for (int i = 0; i < 64 && F::HAS_SCALE; i++)
                score(i / 16, i % 16) *= scales[i / 16];
#pragma unroll
            for (int i = 0; i < 16 && is_masked; i++) {
                const int left = reach_of(i) - first_key;
#pragma unroll
                for (int r = 0; r < 4; r++)
                    score(r, i) = r < left ? score(r, i) : NAN;
            }
            float most[16];
#pragma unroll
            for (int i = 0; i < 16; i++)
                most[i] = fmaxf(fmaxf(score(0, i), score(1, i)), fmaxf(score(2, i), score(3, i)));
#pragma unroll
            for (int turn = 0; turn < 14; turn++) { // which leaves a lane the columns from 2 (lane / 4) on
                const int half = turn < 8 ? 8 : turn < 12 ? 4 : 2, i = turn % half;
                exchange(most[i], most[half + i], 2 * half, lane), most[i] = fmaxf(most[i], most[half + i]);
            }
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const int own = lane / 4 * 2 + i, query = query_of(own), reach = reach_of(own),
                          head = (step * STEP_COLUMNS + to_column + own) - (query << d.heads_log2);
                if (key - lane < reach && head < d.tiling.choosers)
                    atomicMax(to + (query * d.tiling.choosers + head) * d.keys,
                              first_bad < reach ? RAPT_SCORE_FAULT : rapt_ordered_score(most[i]));
            }
        }
    }

    // A lane follows one key of each of its warp's tiles, and loads it a tile ahead. Few queries leave too
    // little time for that, so they ask L2 for it a tile earlier still.
    METHOD void run(int first_tile, int end_tile) const {
        constexpr int STRIDE = 32 * WARPS;
        constexpr bool LOADS_AHEAD = F::DIM == RAPT_SELECT_DIM; // larger keys leave no registers for that
        const rapt_cache &c = d.a.p.cache;
        const rapt_select_row &last = shared.rows[first_row + queries - 1];
        const int end = rapt_min(last.reach, end_tile * TILE_KEYS);
        int key = first_tile * TILE_KEYS + (int)threadIdx.x;
        const auto find = [&](int ahead) {
            return find_slot(d.a, last.sequence, d.first_key * d.block + key + ahead, key + ahead < end);
        };
        cache_slot next = find(0), further = find(STRIDE);
        row_quad<F, true> loading;
        float scale = 1;
        uint32_t held[4][2]; // the scales of the lane's channels in FP4
        unsigned bad;
        const auto of_quad = [](bool own) { return __ballot_sync(FULL_WARP, own) >> lane_id() / 4 * 4; };
        const auto load_keys = [&](int ahead) {
            cache_slot slot = next;
            next = further, further = find(ahead + 2 * STRIDE);
            bad = of_quad(!check_slot(d.a, last.sequence, slot));
            const bool exists = slot.offset >= 0;
            loading.load(exists ? slot_address(c.k, slot, 0) : (const char *)absent.row, c.dim);
            if constexpr (F::HOLDS_SCALES)
                load_held_scales(held, slot_address(c.k.scales.rows, slot, 0));
            if constexpr (F::HAS_SCALE)
                scale =
                    __ldca(exists && c.k.scales.width ? (const float *)slot_address(c.k.scales.rows, slot, 0)
                                                      : &absent.scale);
            if (layout.lanes_log2 || !LOADS_AHEAD) {
#pragma unroll
                for (int line = 0; 128 * line < F::keys::bytes(F::DIM); line++)
                    prefetch_line(slot_address(c.k, next, 0) + 128 * line,
                                  next.offset >= 0 && !is_bad(d.a, next) && 64 * line < c.dim);
            }
        };
        load_queries([&] {
            if (LOADS_AHEAD)
                load_keys(0);
        });
        pdl_wait_and_launch_dependents();
#pragma unroll 1
        for (int tile = first_tile + warp_id() / 4; tile < end_tile; tile += WARPS / 4, key += STRIDE) {
            if (!LOADS_AHEAD)
                load_keys(0);
            operand keys;
            uint32_t pairs[4];
#pragma unroll
            for (int r = 0; r < 4 && F::HOLDS_SCALES; r++)
                pairs[r] =
                    holds_pairs<F> ? operand_scales(held[r][0] | held[r][1] << 8) : power_pair(held[r][0]);
            loading.arrange(keys, c.dim, F::HAS_SCALE ? of_quad(scale < 0) : 0, pairs);
            float scales[4];
#pragma unroll
            for (int r = 0; r < 4 && F::HAS_SCALE; r++)
                scales[r] = __shfl_sync(FULL_WARP, fabsf(scale), r, 4);
            const unsigned was_bad = bad;
            if (LOADS_AHEAD)
                load_keys(STRIDE);
            d.by_head ? score_blocks(keys, key, scales, was_bad) : this->score_keys(keys, key, scales, was_bad);
        }
    }
};

// The blocks share out the pass by stream-K, where a work tile is a tile of queries. After a call's
// first launch the kernel ahead is its own top-k, which only the stores of the scores must wait for.
template <typename F, typename Product>
DEVICE void score_pass(const select_params &d) {
    const int heads_log2 = d.heads_log2, tile_queries = Product::COLUMNS >> heads_log2;
    extern __shared__ __align__(1024) char columns[];
    __shared__ pass_memory shared;
    if (d.first_token || d.first_key)
        see_finished_kernels();
    else
        pdl_wait_and_launch_dependents();
#pragma unroll 1
    for (int first = 0; first < d.tokens; first += 32 * WARPS)
        shared.rows[first + threadIdx.x] = row_at(d, first + (int)threadIdx.x);
    const auto queries_through = [&](int last) {
        return rapt_queries_through(last, shared.rows[last].query, tile_queries);
    };
    int total = 0;
#pragma unroll 1
    for (int first = 0; first < d.tokens; first += 32 * WARPS) {
        const int r = first + (int)threadIdx.x;
        __syncthreads(); // all wait for their neighbours' rows, and the warps' sums for their readers
        const rapt_select_row &row = shared.rows[r];
        const int tiles = rapt_keeps_all(&d, &row) ? 0 : rapt_ceil_div(row.reach, TILE_KEYS);
        const bool counts = tiles > 0 && (r + 1 == d.tokens || queries_through(r) == tile_queries ||
                                          shared.rows[r + 1].sequence != row.sequence);
        int added;
        bool unused = false;
        shared.through[r] =
            total + block_scan(counts ? START_TILES + tiles : 0, shared.warp_tiles, added, unused);
        total += added;
    }
    const rapt_share share = rapt_share_of((unsigned)rapt_max(recomputed_uniform(total) - START_TILES, 0),
                                           START_TILES, 1, (int)gridDim.x, (int)blockIdx.x);
#pragma unroll 1
    for (int at = (int)share.begin; at < share.end;) {
        int last = 0;
#pragma unroll 1
        for (int first = 0; first < d.tokens; first += 32 * WARPS)
            last += __syncthreads_count(shared.through[first + threadIdx.x] <= at); // all wait for the sums too
        const int before = recomputed_uniform(last ? shared.through[last - 1] : 0),
                  stop = recomputed_uniform(shared.through[last]),
                  queries = recomputed_uniform(queries_through(last));
        const rapt_range own = rapt_split_at(&share, before, 0, stop - before - START_TILES, START_TILES).tiles;
        const column_layout layout =
            layout_of(d, d.by_head ? 2 * (queries << heads_log2 <= STEP_COLUMNS) : sharing_log2(queries));
        const uint32_t address = recomputed_uniform((int)shared_address(columns));
        if (own.begin < own.end)
            score_block<F, Product>{{d, layout, shared.weights, address, last + 1 - queries, queries}, shared}
                .run(own.begin, own.end);
        at = stop;
    }
    pdl_wait();
}

template <auto KERNEL>
static cudaError_t launch_scores(const select_params &d, const launch_site &site) {
    return launch<KERNEL>(site, d.tiling.score_blocks, 32 * WARPS, site.route.decode.shared_bytes, d);
}

// Calls launch_form(a select_form) for a call that the route has given to these kernels.
template <typename LaunchForm>
static cudaError_t for_form(const rapt_attention &p, LaunchForm launch_form) {
    const rapt_kv &k = p.cache.k;
    constexpr int LARGE = 2 * RAPT_SELECT_DIM;
    if (p.cache.dim > RAPT_SELECT_DIM)
        return p.q.dtype == RAPT_FLOAT16 ? launch_form(select_form<f16, f16, LARGE>{})
                                         : launch_form(select_form<bf16, bf16, LARGE>{});
    if (k.rows.dtype == p.q.dtype)
        return p.q.dtype == RAPT_FLOAT16    ? launch_form(usual_select_form<f16>{})
               : p.q.dtype == RAPT_BFLOAT16 ? launch_form(usual_select_form<bf16>{})
                                            : launch_form(usual_select_form<quantised_queries>{});
    return k.format.bits == 8      ? launch_form(usual_select_form<bf16, quantised_queries>{})
           : rapt_holds_scales(&k) ? launch_form(usual_select_form<bf16, from_nvfp4>{})
                                   : launch_form(usual_select_form<bf16, from_e2m1>{});
}
