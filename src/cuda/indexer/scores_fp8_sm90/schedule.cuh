// A block's shared memory, and its share of a pass. That is by stream-K, where a work tile is a tile of
// queries.
#pragma once

#include "cuda/indexer/weighted_heads.cuh"
#include "cuda/ptx/pipeline.cuh"
#include "plan/records.h"

constexpr int GROUPS = RAPT_SELECT_GROUPS, STAGE_BYTES = RAPT_SELECT_STAGE_BYTES,
              STEP_BYTES = STEP_COLUMNS * RAPT_SELECT_DIM;

// What changing to other queries costs a block, in tiles.
constexpr int START_TILES = 1;

struct alignas(16) pass_row {
    int sequence, query, reach;
    int through; // tiles of keys, summed from the first of 32 rows up to a tile of queries' last
};

// Beside a stage's keys.
struct alignas(16) tile_notes {
    float scales[TILE_KEYS];
    unsigned bad[TILE_KEYS / 32]; // a bit for each key
};

// The two buffers of queries, and then the stages, are in the block's dynamic memory.
struct shared_memory {
    pass_row rows[RAPT_SELECT_ROWS];
    int group_tiles[32]; // of 32 rows
    step_weights weights[2][2 * RAPT_SELECT_COLUMNS / STEP_COLUMNS];
    tile_notes notes[RAPT_SELECT_STAGES];
    pipeline<RAPT_SELECT_STAGES> keys; // from the loaders to one warpgroup
    pipeline<2> queries;               // and to all
};
static_assert(sizeof(shared_memory) <= RAPT_SELECT_STATIC_BYTES && RAPT_SELECT_ROWS == 32 * 32);

// A split of a work tile.
struct work_item {
    int first_row, queries; // of the pass
    rapt_range tiles;
    int buffer;
    unsigned lap; // of the buffer
};

// The next stage that a role uses.
struct stage_cursor {
    int index;
    unsigned lap;

    METHOD void advance(int step, int stages) {
        index += step;
        lap ^= index >= stages, index -= index >= stages ? stages : 0;
    }
};

struct block_role {
    const select_params &d;
    shared_memory &shared;
    const uint32_t memory;
    const int stages;

    METHOD int tile_queries() const { return d.tiling.columns >> d.heads_log2; }
    METHOD uint32_t queries_at(int buffer) const {
        return memory + buffer * d.tiling.columns * RAPT_SELECT_DIM;
    }
    METHOD uint32_t keys_at(int stage) const { return queries_at(2) + stage * STAGE_BYTES; }

    // By the block, which must then wait.
    METHOD void find_rows() const {
#pragma unroll 1
        for (int first = 32 * warp_id(); first < d.tokens; first += (int)blockDim.x) {
            const int r = first + lane_id();
            const rapt_select_view view = view_at(d, r);
            const rapt_select_row row = rapt_select_row_of(&d, &view);
            const bool is_last = r + 1 == d.tokens || row.query + 1 == view.q_len ||
                                 rapt_queries_through(r, row.query, tile_queries()) == tile_queries(),
                       counts = is_last && row.reach && !rapt_keeps_all(&d, &row);
            const int through =
                warp_scan(counts ? START_TILES + (int)((row.reach + TILE_KEYS - 1u) / TILE_KEYS) : 0);
            shared.rows[r] = {row.sequence, row.query, row.reach, through};
            if (lane_id() == 31)
                shared.group_tiles[first / 32] = through;
        }
    }

    // By a warp.
    template <typename Take>
    METHOD void for_each_item(Take take) const {
        const int groups_through =
            d.tokens <= 32 ? shared.group_tiles[0]
                           : warp_scan(32 * lane_id() < d.tokens ? shared.group_tiles[lane_id()] : 0);
        const rapt_share share =
            rapt_share_of((unsigned)rapt_max(__shfl_sync(FULL_WARP, groups_through, 31) - START_TILES, 0),
                          START_TILES, 1, gridDim.x, (int)blockIdx.x);
        const int begin = (int)share.begin, end = (int)share.end;
        unsigned items = 0;
#pragma unroll 1
        for (int at = begin; at < end;) {
            const int group = __popc(__ballot_sync(FULL_WARP, groups_through <= at)),
                      base = __reduce_max_sync(FULL_WARP, groups_through <= at ? groups_through : 0),
                      through = base + shared.rows[32 * group + lane_id()].through,
                      index = __popc(__ballot_sync(FULL_WARP, through <= at)),
                      origin = __reduce_max_sync(FULL_WARP, through <= at ? through : base) + START_TILES,
                      last = 32 * group + index,
                      queries = rapt_queries_through(last, recomputed_uniform(shared.rows[last].query),
                                                     tile_queries());
            at = __shfl_sync(FULL_WARP, through, index);
            const rapt_range tiles = {rapt_max(begin - origin, 0), rapt_min(end, at) - origin};
            if (tiles.begin < tiles.end)
                take(work_item{last + 1 - queries, queries, tiles, (int)items % 2, items / 2 % 2}), items++;
        }
    }
};
