// Attention to chosen blocks of keys on Hopper, with mma.sync. docs/internals/sparse.md has the reasons.
//
// A cluster takes 16 heads of one query. Each of its warps copies and multiplies every n-th tile of keys by
// itself, and a tile lies within one block of keys and one page. At the end they merge through shared memory.
#include "cuda/attention/chosen.cuh"
#include "cuda/attention/combine.cuh"
#include "cuda/attention/empty_rows.cuh"
#include "cuda/attention/find_query.cuh"
#include "cuda/cache/dequantise_fragment.cuh"
#include "cuda/cache/query_scaler.cuh"
#include "plan/schedule/sparse.h"

constexpr int DIM = RAPT_SPARSE_CHANNELS, WARPS = RAPT_BLOCKS_WARPS, STAGES = 2;
constexpr int WARP_BYTES = RAPT_BLOCKS_WARP_BYTES, STAGE_BYTES = WARP_BYTES / STAGES, V_AT = STAGE_BYTES / 2;
// A warp's partial result replaces its stages. A row has its columns, and then its maximum and sum.
constexpr int SUMS_AT = DIM * sizeof(float), ROW_BYTES = SUMS_AT + 64;
// Weights for codes are in half, and this keeps the small ones.
constexpr float WEIGHT_UNIT = 1 << (15 - RAPT_HEADROOM_LOG2);

// An item of the merge is every eighth quad of a row.
constexpr int THREADS = 32 * WARPS, ITEM_STEP = 8, ITEM_QUADS = DIM / 4 / ITEM_STEP;
static_assert(16 * ITEM_STEP == THREADS);

struct blocks_params {
    rapt_sparse_grid grid;
    query_finder finder;
    int32_t workers; // the further blocks fill the empty rows
    bool reads_once; // most keys, which L2 then need not keep
    attention_params a;
};

struct work_tile {
    int sequence, token, table_row;
    int keys, seen; // in the sequence, and for the query
    int kv_head, first_head, rows;
};

struct shared_memory {
    char rings[WARPS][WARP_BYTES];
    uint4 inbox[ITEM_QUADS][THREADS]; // of the block's items, each block's partial results
    float2 inbox_sums[THREADS];
    work_tile kept[WARPS]; // for which the loop has no registers
};
static_assert(sizeof(shared_memory) <= RAPT_BLOCKS_BYTES);

DEVICE work_tile find_work(const blocks_params &d, const rapt_sparse_block &own) {
    const rapt_attention &p = d.a.p;
    work_tile w = {0,
                   0,
                   0,
                   0,
                   0,
                   own.kv_head,
                   own.kv_head * p.group + own.first_row,
                   rapt_min(p.group - own.first_row, 16)};
    if (d.finder.is_enough) {
        const found_query found = d.finder.find(own.token);
        w.sequence = w.table_row = found.sequence, w.token = found.token;
        w.keys = rapt_divide(found.stored, d.finder.by_ratio),
        w.seen = rapt_divide(found.seen, d.finder.by_ratio);
        return w;
    }
    rapt_sequence s;
    if (int query; rapt_find_query(&p, own.token, &s, &query)) {
        w.sequence = s.index, w.token = s.q_start + query, w.table_row = s.row;
        w.keys = s.k_len, w.seen = rapt_visible(&p, &s, query, query).end;
    }
    return w;
}

template <typename F>
struct blocks_warp {
    static constexpr int KEYS = RAPT_SPARSE_KEYS(F::BITS, false), N = KEYS / 8;
    static_assert(KEYS * F::bytes(DIM) == V_AT);

    const attention_params &a;
    const work_tile &w;
    const uint32_t ring;
    const bool reads_once;

    uint32_t q[DIM / 16][4];
    float q_scale[2];
    float o[1][DIM / 8][4];
    online_softmax state;
    bool is_poisoned;

    // Of the next 32 tiles, the lane's.
    const char *k, *v;
    int keys;

    // For codes a lane has four neighbouring columns of each 16.
    METHOD void load_queries() {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int first = (F::IS_QUANTISED ? 2 : 1) * lane_column(), left = a.p.cache.dim - first;
            const char *row = rapt_at(&a.p.q, (unsigned)w.sequence, (unsigned)w.token,
                                      (unsigned)(w.first_head + rapt_min(lane_row(half), w.rows - 1))) +
                              2 * first;
#pragma unroll
            for (int i = 0; i < DIM / 16; i++) {
                const uint2 x = F::IS_QUANTISED ? load_pairs(row + 32 * i, 16 * i < left)
                                                : uint2{load_word(row + 32 * i, 16 * i < left),
                                                        load_word(row + 32 * i + 16, 16 * i + 8 < left)};
                q[i][half] = x.x, q[i][2 + half] = x.y;
            }
        }
    }

    METHOD void begin() {
        if constexpr (F::IS_QUANTISED) {
            const float descale = rapt_descale(&a.p.cache.k.descale, w.sequence, w.kv_head);
            query_scaler scaler = {a.p.q.dtype == RAPT_BFLOAT16};
#pragma unroll
            for (const auto &fragment : q)
                scaler.see(fragment);
            q_scale[0] = scaler.choose(0, descale), q_scale[1] = scaler.choose(1, descale);
#pragma unroll
            for (auto &fragment : q)
                scaler.convert(fragment);
        }
        clear(o[0]), state = online_softmax::empty();
    }

    // Calls meanwhile() as the pages are on their way. Gives the lanes that have keys.
    template <typename Meanwhile>
    METHOD unsigned find_tiles(const rapt_choice &choice, int index, Meanwhile meanwhile) {
        const int key = check_entry(a, w.sequence, choice, find_entry(a.p, choice, index, true), index,
                                    [&] { is_poisoned = true; });
        cache_slot slot = find_slot(a, w.table_row, key, key >= 0);
        meanwhile();
        is_poisoned |= !check_slot(a, w.sequence, slot);
        k = slot_address(a.p.cache.k, slot, w.kv_head), v = slot_address(a.p.cache.v, slot, w.kv_head);
        keys = rapt_min(choice.seen.end - key, KEYS);
        return __ballot_sync(FULL_WARP, slot.offset >= 0);
    }

    // Rows from `count` on become zeros.
    METHOD void copy_rows(uint32_t tile, const char *from, unsigned stride, int count) const {
        const int row = lane_id() / 8, chunk = lane_id() % 8;
        tile += chunk_offset<KEYS>(row, chunk), from += row * stride + 16 * chunk;
#pragma unroll
        for (int i = 0; i < KEYS; i += 4)
#pragma unroll
            for (int at = 0; at < F::bytes(DIM); at += PANEL_ROW_BYTES)
                cp_async_under(l2_policy(reads_once), (tile ^ i % 8 * 16) + i * PANEL_ROW_BYTES + at * KEYS,
                               from + (uint64_t)stride * i + at,
                               i < count - row && at + 16 * chunk < F::bytes(a.p.cache.dim));
    }

    // The first of the lanes that are `left`, if any.
    METHOD void load(uint32_t stage, unsigned &left) const {
        if (left) {
            const int lane = __ffs((int)left) - 1, count = __shfl_sync(FULL_WARP, keys, lane);
            copy_rows(stage, pointer_of_lane(k, lane), (unsigned)a.p.cache.k.rows.token, count);
            copy_rows(stage + V_AT, pointer_of_lane(v, lane), (unsigned)a.p.cache.v.rows.token, count);
        }
        cp_async_commit();
        left &= left - 1;
    }

    METHOD void compute(uint32_t stage, int count) {
        float x[1][N][4];
        clear(x[0]);
#pragma unroll
        for (int i = 0; i < DIM / 16; i++) {
            if constexpr (!F::IS_QUANTISED)
                add_scores<typename F::operand>(x, (const uint32_t (&)[1][4])q[i], stage, i);
            else if (i % 2 == 0)
                add_dequantised_scores<F>(x[0], q[i], q[i + 1], stage, i / 2);
        }
        if constexpr (F::IS_QUANTISED)
            scale_rows(x[0], 0, q_scale[0]), scale_rows(x[0], 1, q_scale[1]);
        if (count < KEYS) {
#pragma unroll
            for (int i = 0; i < 4 * N; i++)
                x[0][i / 4][i % 4] = i / 4 * 8 + i % 2 < count - lane_column() ? x[0][i / 4][i % 4] : -INFINITY;
        }
        state.step(x[0], {a.factor, a.headroom}, o[0]);
        if constexpr (F::IS_QUANTISED) {
            scale_rows(x[0], 0, WEIGHT_UNIT), scale_rows(x[0], 1, WEIGHT_UNIT);
            add_dequantised_values<F, 0, KEYS, false>(o[0], stage + V_AT, [&](uint32_t (&p)[4], int step, int) {
                pack_weights<__half>(p, x[0], step);
            });
        } else {
            add_values<typename F::operand>(o, x, stage + V_AT);
        }
    }

    METHOD rapt_choice find_choice() const {
        const rapt_chosen &c = a.p.chosen;
        return {rapt_at(&c.entries, (unsigned)w.sequence, (unsigned)w.token, (unsigned)w.kv_head),
                {0, w.seen},
                c.block,
                c.by_block,
                rapt_divide(w.keys - 1, c.by_block)};
    }

    METHOD void attend(int first_tile, int step) {
        int first = first_tile * KEYS;
        bool is_first = true;
        is_poisoned = false;
#pragma unroll 1
        while (is_first || first < a.p.chosen.count * a.p.chosen.block) {
            unsigned to_use = find_tiles(find_choice(), first + lane_id() * step * KEYS,
                                         [&] {
                                             if (is_first)
                                                 load_queries();
                                         }),
                     to_load = to_use;
#pragma unroll 1
            for (int stage = 0; stage < STAGES; stage++)
                load(ring + stage * STAGE_BYTES, to_load);
            if (is_first)
                begin();
#pragma unroll 1
            for (uint32_t at = 0; to_use; to_use &= to_use - 1, at ^= STAGE_BYTES) {
                const int count = __shfl_sync(FULL_WARP, keys, __ffs((int)to_use) - 1);
                cp_async_wait<STAGES - 1>();
                __syncwarp(); // each lane waits for the others' copies
                compute(ring + at, count);
                __syncwarp(); // and the next copies for the others' reads
                load(ring + at, to_load);
            }
            first += 32 * step * KEYS, is_first = false;
        }
    }

    METHOD void leave_partial() const {
        const bool is_spoilt = __any_sync(FULL_WARP, is_poisoned);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const auto x = partial_of<F::IS_QUANTISED>(o[0], half, state.row_max[half],
                                                       quad_sum(is_spoilt ? NAN : state.row_sum[half]));
            const uint32_t row = ring + lane_row(half) * ROW_BYTES;
#pragma unroll
            for (int i = 0; i < DIM / 16; i++)
                store_shared(row + 16 * (first_quad(F::IS_QUANTISED) + 4 * i), (const uint4 &)x.o[i]);
            store_shared(row + SUMS_AT, uint2{__float_as_uint(x.row_max), __float_as_uint(x.row_sum)},
                         lane_id() % 4 == 0);
        }
    }
};

// By the cluster. Each block merges its warps' results, and has some of the items merged from all the blocks.
template <typename F>
DEVICE void merge_rows(const blocks_params &d, const work_tile &w, int rank, shared_memory &shared) {
    const attention_params &a = d.a;
    const int thread = (int)threadIdx.x, items_log2 = __clz(d.grid.splits) - __clz(THREADS),
              items = 1 << items_log2;
    __syncthreads(); // all wait for every warp's result
    const partial<ITEM_QUADS> own = combine<WARPS>(0, 1, WARPS, a.factor, [&](int warp) {
        const float4 *row = (const float4 *)(shared.rings[warp] + thread / ITEM_STEP * ROW_BYTES);
        partial<ITEM_QUADS> x = {{}, row[DIM / 4].x, row[DIM / 4].y};
#pragma unroll
        for (int i = 0; i < ITEM_QUADS; i++)
            x.o[i] = row[thread % ITEM_STEP + ITEM_STEP * i];
        return x;
    });
    const int owner = thread >> items_log2, place = rank * items + (thread & (items - 1));
    cluster_wait(); // the stores wait until every block has begun
#pragma unroll
    for (int i = 0; i < ITEM_QUADS; i++)
        store_in_block(owner, shared_address(&shared.inbox[i][place]), (const uint4 &)own.o[i]);
    store_in_block(owner, shared_address(&shared.inbox_sums[place].x), own.row_max);
    store_in_block(owner, shared_address(&shared.inbox_sums[place].y), own.row_sum);
    cluster_arrive();
    const int item = rank * items + thread, row = item / ITEM_STEP;
    row_target target = target_of(a.p, w.sequence, w.token, w.first_head + rapt_min(row, w.rows - 1));
    target.v_descale = F::IS_QUANTISED ? rapt_descale(&a.p.cache.v.descale, w.sequence, w.kv_head) : 1;
    cluster_wait(); // and the owners for the stores
    if (thread >= items || row >= w.rows)
        return;
    partial<ITEM_QUADS> x = combine<2>(0, 1, d.grid.splits, a.factor, [&](int source) {
        const int from = source * items + thread;
        partial<ITEM_QUADS> given = {{}, shared.inbox_sums[from].x, shared.inbox_sums[from].y};
#pragma unroll
        for (int i = 0; i < ITEM_QUADS; i++)
            given.o[i] = (const float4 &)shared.inbox[i][from];
        return given;
    });
#pragma unroll
    for (int i = 0; i < 4 * ITEM_QUADS && F::IS_QUANTISED; i++)
        (&x.o[i / 4].x)[i % 4] *= 1 / WEIGHT_UNIT;
    write_quads(a, target, item % ITEM_STEP, ITEM_STEP, x, a.factor);
}

template <typename F>
static __global__ void __launch_bounds__(THREADS, RAPT_BLOCKS_RESIDENT)
    rapt_sm90_blocks_kernel(const __grid_constant__ blocks_params d) {
    extern __shared__ __align__(128) char memory[];
    shared_memory &shared = *(shared_memory *)memory;
    const rapt_sparse_block own = rapt_sparse_block_of(&d.grid, (int)blockIdx.x);
    const int warp = warp_id(), spare = (int)blockIdx.x - d.workers;
    pdl_wait_and_launch_dependents();
    if (spare >= 0)
        return fill_empty_rows(d.a, spare * WARPS + warp, ((int)gridDim.x - d.workers) * WARPS);
    const work_tile w = find_work(d, own);
    if (__all_sync(FULL_WARP, !w.keys))
        return;
    cluster_arrive<false>();
    if (lane_id() == 0)
        shared.kept[warp] = w;
    __syncwarp(); // all wait for that
    blocks_warp<F> worker = {d.a, shared.kept[warp], shared_address(shared.rings[warp]), d.reads_once};
    worker.attend(own.split * WARPS + warp, d.grid.splits * WARPS);
    worker.leave_partial();
    merge_rows<F>(d, shared.kept[warp], own.split, shared);
}

template <typename F, int>
struct blocks_launcher {
    static cudaError_t run(const blocks_params &d, const launch_site &site) {
        const int rows = rapt_max(rapt_max(d.a.p.batch, d.grid.tokens), 1), size = site.cluster_size,
                  spare = rapt_round_up(rapt_min(rapt_ceil_div(rows, WARPS), site.gpu.usable), size);
        return launch<rapt_sm90_blocks_kernel<F>>(site, (int64_t)d.workers + spare, THREADS,
                                                  sizeof(shared_memory), d);
    }
};

cudaError_t launch_sparse_blocks_sm90(const attention_params &a, const launch_site &site) {
    const rapt_sparse_grid grid = rapt_sparse_grid_of(&a.p, &site.route);
    const blocks_params d = {grid, query_finder::of(a.p), grid.tokens ? site.route.schedule.workers : 0,
                             a.p.max_q_len * grid.row_tiles == 1, a};
    launch_site own = site;
    own.cluster_size = grid.splits;
    return specialise<blocks_launcher, DIM>(a.p.cache.v.rows.dtype, DIM, d, own);
}
