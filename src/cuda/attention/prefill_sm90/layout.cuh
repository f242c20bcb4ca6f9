// What the roles of the Hopper kernel share: its constants, its arguments and its shared memory.
#pragma once

#include "cuda/cache/small_tile.cuh"
#include "cuda/ptx/pipeline.cuh"
#include "cuda/ptx/tile.cuh"
#include "plan/schedule/prefill.h"

constexpr int SUBTILE_ROWS = RAPT_SUBTILE_ROWS; // the query rows of one consumer warpgroup
constexpr int ITEM_SLOTS = 4; // a consumer holds two items at a change, and the loaders run ahead

// With ON_CODES the queries are in the cache's format too, the scores are products of codes, and only V is
// widened. A BARE form has no code for the gate or for batch invariance, whose mere size costs a short prompt
// 4%.
template <typename Format, int D, bool MODIFIES, bool ON_CODES, bool BARE = false>
struct shape : Format {
    using Format::IS_QUANTISED;
    static constexpr bool SCORE_MOD = MODIFIES, MULTIPLIES_CODES = ON_CODES, IS_BARE = BARE;
    static constexpr bool IS_SMALL = is_same<Format, small_cache>,
                          EXPANDS = IS_QUANTISED || IS_SMALL; // its loaders
    static constexpr int DIM = D, DV = D == 192 ? 128 : D;
    // Small heads are bound by the exponentials, and a third warpgroup keeps that unit busy.
    static constexpr int GROUPS = D == 64 && !EXPANDS ? 3 : 2;
    // Two warpgroups fall into alternation by themselves, unless their products are short.
    static constexpr bool PING_PONG = GROUPS > 2 || (D == 64 && ON_CODES);
    static constexpr int KEYS = D == 256 && EXPANDS ? 64 : RAPT_SM90_TILE_KEYS(D);
    // Q in registers takes a third off the first product's reads of shared memory.
    static constexpr bool Q_IN_REGISTERS = (ON_CODES && D == 64) || (D == 128 && !IS_SMALL);
    // D = 64 has one panel, and D = 256 has time for the copies but no registers for a second layout.
    static constexpr bool MAY_COPY_WHOLE_ROWS = D == 128 && !EXPANDS;
    // The chunks of batch invariance follow each other in the pipeline, as items do.
    static constexpr bool JOINS_TURNS = !BARE && !EXPANDS && !MODIFIES;
    static constexpr int Q_STAGES = D == 64 ? 2 : 1;
    static constexpr int STAGES = D > 128 && !ON_CODES ? 2 : 3; // of K, and of V
    // Expanding a small cache is bound by each warp's latencies, so K and V each have a warpgroup.
    static constexpr int LOADER_GROUPS = IS_SMALL ? 2 : 1;
    // With two stages, sending a tile to the other block takes as long as expanding it there would.
    static constexpr bool MAY_PAIR = IS_SMALL && STAGES > 2;
    static constexpr int LOADER_REGISTERS = GROUPS > 2 ? 32
                                            : IS_SMALL ? (D == 256   ? 48
                                                          : D == 128 ? 56
                                                                     : 72)
                                            : D == 64 || ((D == 256 || !ON_CODES) && !MODIFIES && IS_QUANTISED)
                                                ? 56
                                                : 40;
    static constexpr int CONSUMER_REGISTERS = GROUPS > 2 ? 160
                                              : IS_SMALL ? 256 - LOADER_REGISTERS
                                                         : (504 - LOADER_REGISTERS) / 2;

    // With codes the weights are half even under bfloat16. They are raised by this, so that small ones keep
    // their bits.
    static constexpr int WEIGHT_LOG2 = IS_QUANTISED ? 7 : 0;

    // wgmma needs a fence after copies without TMA. With a stage to spare the loaders wait for theirs, and make
    // it.
    static constexpr bool LOADERS_FENCE = EXPANDS || STAGES > 2;

    static constexpr int CONSUMER_WARPS = 4 * GROUPS, THREADS = WARPGROUP * (LOADER_GROUPS + GROUPS);
    static constexpr int SUBTILE_BYTES = TILE_BYTES<SUBTILE_ROWS, D>;
    static constexpr int K_BYTES = TILE_BYTES < KEYS, ON_CODES ? D / 2 : D >, V_BYTES = TILE_BYTES<KEYS, DV>;
};

struct hopper_params {
    CUtensorMap q, k, v;
    attention_params a;
    rapt_tiling tiling;
    rapt_divisor pack_heads;
    float headroom;      // RESCALE_LOG2 as a difference of scores
    int subtile_queries; // row r of a subtile is its query r / pack_heads; the rows left over hold nothing
    int box_keys;        // of one TMA copy; 0 if the pages are too small or odd for TMA
    bool has_runs;       // over a small cache, see rapt_has_runs()
    bool pairs;          // and rapt_pairs_blocks()

    // Where a tile of K or V keeps its blocks of 8 keys by one panel. TMA's cost is largely by the copy, so
    // small pages take one for all panels, which then lie side by side; otherwise the layout is tile.cuh's.
    int group_bytes, panel_bytes;
    bool whole_rows;
    rapt_joint_axis k_steps, v_steps;
};

// Whether the block is one of a cluster of two, which the tiling counts as one with twice the subtiles.
template <typename S>
DEVICE bool is_paired(const hopper_params &h) {
    return S::MAY_PAIR && h.pairs;
}

DEVICE int rank_in_pair() {
    return (int)(blockIdx.x % 2);
}

// An item as the scheduler hands it out.
struct job {
    rapt_sequence s;
    rapt_item item;
    int splits;                // 0: there are no more items
    int first_row, split_rows; // of the partial results of the item's splits
    int turn, turns;           // where the block takes all of an item's chunks; otherwise 0 and 1
    int poisoned;              // set by K's loader, before the tile with the bad page is full
    uint64_t tree;             // of all the sequence's queries
    float score_descale, v_descale;
    rapt_range whole_tiles; // of which every row sees every key
};

// How far the scheduler's window has slid.
struct scheduler {
    int64_t items; // in the window and before it
    int next;      // the first sequence after the window
    int rows;      // of partial results
    int turn;      // of the next job
    bool light;    // the pass
};

// 32 consecutive sequences, as the scheduler sees them.
struct sequence_window {
    rapt_sequence s[32];
    int splits[32], first_row[32];
    int64_t first_item[32];
};

template <typename S>
struct shared_memory {
    pipeline<S::Q_STAGES> q_pipeline[S::GROUPS];
    pipeline<S::STAGES> k_pipeline, v_pipeline;
    pipeline<ITEM_SLOTS> job_pipeline;
    uint64_t job_wanted; // the scheduler waits for K's loader to near the end of an item
    uint64_t v_landed;   // V's loader waits for its own copy of a tile that it must clean

    uint64_t landed[2][S::STAGES]; // the gathering warps wait for their copies of K or V

    job jobs[ITEM_SLOTS];
    sequence_window window;
    scheduler scheduler_state;
    int64_t warp_cost[S::THREADS / 32];
    int64_t tile_index; // the last that the block has drawn

    // The second block of a pair gets its indices from the first, which the stages keep from running further
    // ahead.
    int64_t passed_indices[ITEM_SLOTS];
    uint64_t has_index[ITEM_SLOTS];
    static_assert(ITEM_SLOTS > S::STAGES);

    alignas(1024) char q[S::Q_STAGES][S::GROUPS][S::SUBTILE_BYTES];
    struct {
        char k[S::K_BYTES], v[S::V_BYTES];
    } stages[S::STAGES];
};
