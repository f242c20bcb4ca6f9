// The scores for choosing keys, on tensor cores. Keys are a product's rows, and go from memory straight to
// registers. Its columns are the heads of a few queries, which stay in shared memory.
//
// A step is 64 columns, of which a lane gets 16: heads of one query. Lanes share a query only where there are
// few.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/common/tile.cuh"
#include "cuda/select/select.cuh"

constexpr int WARPS = 8, TILE_KEYS = 16 * WARPS, DIM = RAPT_SELECT_DIM, STEP_COLUMNS = 64;
static_assert(RAPT_SELECT_ROWS == 32 * WARPS);

// A product derives from this. Its start(s, a, tile) sets s to the warp's keys times a step's columns, which is
// done once wait(s, a) returns. Its publish() comes between the writes of the columns and a barrier.
template <int OPERAND_BYTES>
struct product_shape {
    static constexpr bool IS_FP8 = OPERAND_BYTES == 1;
    static constexpr int SLICES = DIM * OPERAND_BYTES / 32;
    static constexpr int COLUMNS = 2 * RAPT_SELECT_COLUMNS / OPERAND_BYTES,
                         STEP_BYTES = 32 * SLICES * STEP_COLUMNS;
};

struct column_layout {
    int lanes_log2, head_steps; // of a query

    METHOD int step_queries() const { return 4 >> lanes_log2; }
    METHOD int query_of(int first_step, int lane) const {
        return first_step * step_queries() + (lane >> lanes_log2);
    }
    METHOD int first_head(int head_step, int lane) const {
        return 16 * ((head_step << lanes_log2) + (lane & ((1 << lanes_log2) - 1)));
    }
};

// A lane's vectors of two rows. They are not the channels that mma() expects it to have, which does no harm as
// long as queries and keys agree.
template <bool FP8>
struct row_pair {
    static constexpr int VECTORS = FP8 ? 2 : 4;
    uint4 x[2][VECTORS];

    // Lane l gives the address of row l % 16, or null.
    METHOD void load(const char *mine, int dim) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const uint4 *row = (const uint4 *)pointer_of_lane(mine, lane_row(half)), *own = row + lane_id() % 4;
#pragma unroll
            for (int i = 0; i < VECTORS; i++)
                x[half][i] = load_vector(own + 4 * i, row && (4 * i + lane_id() % 4) * (FP8 ? 16 : 8) < dim);
        }
    }

    // As a product's operand, in slices of 32 bytes.
    template <int SLICES>
    METHOD void arrange(uint32_t (&a)[SLICES][4]) const {
        constexpr bool WIDENS = SLICES > 2 * VECTORS;
#pragma unroll
        for (int i = 0; i < 4 * SLICES; i++) {
            const int half = i % 2, pair = i / 2, word = WIDENS ? pair / 2 : pair;
            const uint4 &v = x[half][word / 4];
            const uint32_t bits = word % 4 == 0 ? v.x : word % 4 == 1 ? v.y : word % 4 == 2 ? v.z : v.w;
            a[i / 4][i % 4] = WIDENS ? widen_fp8(bits, pair % 2) : bits;
        }
    }
};

struct slab_memory {
    slab_row rows[RAPT_SELECT_ROWS];
    int through[RAPT_SELECT_ROWS]; // tiles of keys, summed up to a tile of queries' last row
    int warp_tiles[WARPS];
    float4 weights[2 * RAPT_SELECT_COLUMNS / STEP_COLUMNS][4][4]; // by step, and innermost by lane
};

template <bool FP8, typename Product>
struct rank_block {
    static constexpr int SLICES = Product::SLICES, STEP_BYTES = Product::STEP_BYTES;
    const select_params &d;
    const column_layout layout;
    slab_memory &shared;
    const uint32_t columns;
    int first_row, queries; // of the slab

    METHOD int steps() const {
        return ((queries + layout.step_queries() - 1) >> (2 - layout.lanes_log2)) * layout.head_steps;
    }

    METHOD void load_queries() const {
        const rapt_attention &p = d.a.p;
#pragma unroll 1
        for (int first = 16 * warp_id(); first < steps() * STEP_COLUMNS; first += 16 * WARPS) {
            const int step = first / STEP_COLUMNS, column = first % STEP_COLUMNS + lane_id() % 16,
                      lane = column / 2 % 4, index = column / 8 * 2 + column % 2;
            const int query = layout.query_of(step / layout.head_steps, lane),
                      head = layout.first_head(step % layout.head_steps, lane) + index;
            const bool exists = query < queries && head < p.heads;
            const slab_row &row = shared.rows[first_row];
            row_pair<FP8> q;
            uint32_t x[SLICES][4];
            q.load(exists ? rapt_at(&p.q, row.sequence, row.token + query, head) : nullptr, p.cache.dim);
            if (lane_id() < 16)
                (&shared.weights[step][index / 4][lane].x)[index % 4] =
                    exists ? *rapt_float_at(&d.weights, row.sequence, row.token + query, head) : 0;
            q.arrange(x);
#pragma unroll
            for (int i = 0; i < 4 * SLICES; i++)
                store_shared(columns + step * STEP_BYTES +
                                 chunk_offset<STEP_COLUMNS>(first % STEP_COLUMNS + lane_row(i % 2), i / 2) +
                                 2 * lane_column(),
                             x[i / 4][i % 4]);
        }
        Product::publish();
    }

    // Waits for the step's products. Keys in FP8 leave registers for loading the weights meanwhile.
    METHOD void add_heads(float (&sums)[2], float (&s)[STEP_COLUMNS / 8][4], uint32_t (&keys)[SLICES][4],
                          int step) const {
        float4 weights[4];
        if constexpr (!Product::IS_FP8)
            Product::wait(s, keys);
#pragma unroll
        for (int i = 0; i < 4; i++)
            weights[i] = shared.weights[step][i][lane_id() % 4];
        if constexpr (Product::IS_FP8)
            Product::wait(s, keys);
        float odd[2] = {};
#pragma unroll
        for (int n = 0; n < STEP_COLUMNS / 8; n++) {
            const float4 &w = weights[n / 2];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                sums[half] = fmaf(n % 2 ? w.z : w.x, rectified(s[n][2 * half]), sums[half]);
                odd[half] = fmaf(n % 2 ? w.w : w.y, rectified(s[n][2 * half + 1]), odd[half]);
            }
        }
        sums[0] += odd[0], sums[1] += odd[1];
    }

    // `scale` and `is_bad` are those of the warp's key l % 16 in lane l.
    METHOD void score(uint32_t (&keys)[SLICES][4], int first_key, float scale, bool is_bad) const {
        const float scales[2] = {__shfl_sync(FULL_WARP, scale, lane_row(0)),
                                 __shfl_sync(FULL_WARP, scale, lane_row(1))};
        const unsigned bad = __ballot_sync(FULL_WARP, is_bad) >> lane_row(0);
        if (FP8 && __any_sync(FULL_WARP, scale < 0)) {
#pragma unroll
            for (int i = 0; i < 4 * SLICES; i++)
                keys[i / 4][i % 4] ^= scales[i % 2] < 0 ? (Product::IS_FP8 ? 0x80808080u : 0x80008000u) : 0;
        }
#pragma unroll 1
        for (int step = 0, query = layout.query_of(0, lane_id() % 4), count = steps(); step < count;
             query += layout.step_queries()) {
            float sums[2] = {};
#pragma unroll 1
            for (const int end = step + layout.head_steps; step < end; step++) {
                float s[STEP_COLUMNS / 8][4];
                Product::start(s, keys, columns + step * STEP_BYTES);
                add_heads(sums, s, keys, step);
            }
            if (layout.lanes_log2) {
                for (float &sum : sums) {
                    sum += __shfl_xor_sync(FULL_WARP, sum, 1);
                    const float other = __shfl_xor_sync(FULL_WARP, sum, 2);
                    sum = layout.lanes_log2 == 2 ? sum + other : sum;
                }
            }
            if (query < queries && !layout.first_head(0, lane_id())) {
                uint32_t *to = d.ranks + ((first_row + query) * d.keys + first_key + lane_row(0));
#pragma unroll
                for (int half = 0; half < 2; half++)
                    to[8 * half] =
                        bad >> 8 * half & 1 ? RAPT_RANK_FAULT : rapt_rank_of(sums[half] * fabsf(scales[half]));
            }
        }
    }

    // A lane of the upper 16 looks further ahead, and only asks L2 for its key.
    METHOD void run(int first_tile, int end_tile) const {
        constexpr int PREFETCHED_TILES = 2;
        const rapt_cache &c = d.a.p.cache;
        const slab_row &last = shared.rows[first_row + queries - 1];
        const int own = 16 * warp_id(), end = rapt_min(last.keys, end_tile * TILE_KEYS);
        const auto find = [&](int tile) {
            const int key = (tile + lane_id() / 16 * PREFETCHED_TILES) * TILE_KEYS + own + lane_id() % 16;
            return find_slot(d.a, last.table_row, d.first_key + key, key < end);
        };
        cache_slot next = find(first_tile);
        row_pair<FP8> loading = {};
        float scale = 1;
        bool is_bad = false;
#pragma unroll 1
        for (int tile = first_tile - 1; tile < end_tile; tile++) {
            uint32_t keys[SLICES][4];
            loading.arrange(keys);
            const float loaded_scale = scale;
            const bool was_bad = is_bad;
            cache_slot slot = next;
            next = find(tile + 2);
            is_bad = !check_slot(d.a, last.sequence, slot);
            const char *row = slot_address(c.k, slot, 0);
            loading.load(row, c.dim);
            if (FP8 && c.k_scales.width && row)
                scale = *(const float *)slot_address(c.k_scales.rows, slot, 0);
#pragma unroll
            for (int line = 0; line < (FP8 ? 1 : 2); line++)
                prefetch_line(row + 128 * line, row && lane_id() >= 16 && 64 * line < c.dim);
            if (tile >= first_tile) {
                score(keys, tile * TILE_KEYS + own, loaded_scale, was_bad);
            } else {
                __syncthreads(); // the writers of the queries wait for the readers of the last ones
                load_queries();
                __syncthreads(); // and all wait for the queries
            }
        }
    }
};

// The blocks take equal shares of all the tiles of keys that the slab's tiles of queries see.
template <bool FP8, typename Product>
DEVICE void rank_slab(const select_params &d) {
    const int heads = d.a.p.heads, tile_queries = Product::COLUMNS >> (32 - __clz(rapt_max(heads, 16) - 1));
    extern __shared__ __align__(1024) char columns[];
    __shared__ slab_memory shared;
    const int r = (int)threadIdx.x;
    pdl_wait_and_launch_dependents();
    const slab_row row = shared.rows[r] = slab_row_at(d, r);
    __syncthreads(); // all wait for their neighbours' rows
    const auto queries_through = [&](int last) {
        return rapt_min(shared.rows[last].query, last) % tile_queries + 1;
    };
    const bool is_last = r + 1 == d.tokens || queries_through(r) == tile_queries ||
                         shared.rows[(r + 1) % RAPT_SELECT_ROWS].sequence != row.sequence;
    int through = warp_scan(is_last && !keeps_all(d, row)
                                ? rapt_ceil_div(rapt_max(rapt_min(row.keys, d.keys), 0), TILE_KEYS)
                                : 0),
        total = 0;
    if (lane_id() == 31)
        shared.warp_tiles[r / 32] = through;
    __syncthreads(); // all wait for every warp's sum
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++)
        total += shared.warp_tiles[warp], through += warp < r / 32 ? shared.warp_tiles[warp] : 0;
    shared.through[r] = through;
    const int share = rapt_ceil_div(total, (int)gridDim.x),
              end = rapt_min(share * ((int)blockIdx.x + 1), total);
#pragma unroll 1
    for (int at = share * (int)blockIdx.x; at < end;) {
        const int last = __syncthreads_count(through <= at); // all wait for the sums too
        const int before = last ? shared.through[last - 1] : 0, stop = rapt_min(shared.through[last], end),
                  queries = recomputed_uniform(queries_through(last));
        const int lanes_log2 = (queries < 3) + (queries < 2);
        const column_layout layout = {lanes_log2, (heads + (16 << lanes_log2) - 1) >> (4 + lanes_log2)};
        const uint32_t address = recomputed_uniform((int)shared_address(columns));
        rank_block<FP8, Product>{d, layout, shared, address, last + 1 - queries, queries}.run(at - before,
                                                                                              stop - before);
        at = stop;
    }
}

template <auto KERNEL>
static cudaError_t launch_ranks(const select_params &d, const launch_site &site) {
    const int bytes = site.route.decode.shared_bytes;
    const int blocks =
        rapt_min(site.gpu.shared_bytes / (bytes + (int)sizeof(slab_memory) + 1024), 2) * site.gpu.usable;
    return launch<KERNEL>(site, blocks, 32 * WARPS, bytes, d);
}

template <auto FOR_HALF, auto FOR_BFLOAT, auto FOR_FP8>
static cudaError_t launch_ranks_by_type(const select_params &d, const launch_site &site) {
    const int dtype = d.a.p.q.dtype;
    return dtype == RAPT_FLOAT16    ? launch_ranks<FOR_HALF>(d, site)
           : dtype == RAPT_BFLOAT16 ? launch_ranks<FOR_BFLOAT>(d, site)
                                    : launch_ranks<FOR_FP8>(d, site);
}
