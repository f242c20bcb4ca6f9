// What the roles of the Hopper kernel share: its constants, its arguments and its shared memory.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/common/tile.cuh"
#include "plan/tile_scheduler.h"

constexpr int WARPGROUP = 128;   // threads
constexpr int SUBTILE_ROWS = 64; // the query rows of one consumer warpgroup
constexpr int ITEM_SLOTS = 4;    // a consumer holds two items at a change, and the loaders run ahead

template <int D>
struct shape {
    static constexpr int DV = D == 192 ? 128 : D;
    // Small heads are bound by the exponentials, and a third warpgroup keeps that unit busy.
    static constexpr int GROUPS = D == 64 ? 3 : 2;
    // Two warpgroups fall into alternation by themselves; three must be made to take turns.
    static constexpr bool PING_PONG = GROUPS > 2;
    static constexpr int KEYS = D == 256 ? 80 : 128;
    // Q in registers takes a third off the first product's reads of shared memory.
    static constexpr bool Q_IN_REGISTERS = D == 128;
    // D = 64 has one panel, and D = 256 has time for the copies but no registers for a second layout.
    static constexpr bool MAY_COPY_WHOLE_ROWS = D == 128;
    static constexpr int Q_STAGES = D == 64 ? 2 : 1;
    static constexpr int STAGES = D > 128 ? 2 : 3; // of K, and of V
    static constexpr int CONSUMER_REGISTERS = GROUPS == 2 ? 232 : 160, LOADER_REGISTERS = GROUPS == 2 ? 40 : 32;

    static constexpr int CONSUMER_WARPS = 4 * GROUPS, THREADS = WARPGROUP * (1 + GROUPS);
    static constexpr int SUBTILE_BYTES = TILE_BYTES<SUBTILE_ROWS, D>;
    static constexpr int K_BYTES = TILE_BYTES<KEYS, D>, V_BYTES = TILE_BYTES<KEYS, DV>;
};

// A row's reference maximum moves only when a weight would pass 2 to this power, so the output is seldom
// rescaled.
constexpr float RESCALE_LOG2 = 8;

// Along the axis of a tensor map that pages and heads share.
struct map_steps {
    int page, head;
};

struct hopper_params {
    CUtensorMap q, k, v;
    attention_params a;
    char *partials;
    rapt_tiling tiling;
    rapt_divisor pack_heads;
    float headroom;      // RESCALE_LOG2 as a difference of scores
    int subtile_queries; // row r of a subtile is its query r / pack_heads; the rows left over hold nothing
    int box_keys;        // of one TMA copy; 0 if the pages are too small or odd for TMA

    // Where a tile of K or V keeps its blocks of 8 keys by one panel. TMA's cost is largely by the copy, so
    // small pages take one for all panels, which then lie side by side; otherwise the layout is tile.cuh's.
    int group_bytes, panel_bytes;
    bool whole_rows;
    map_steps k_steps, v_steps;
};

// An item as the scheduler hands it out.
struct job {
    rapt_sequence s;
    rapt_item item;
    int splits;     // 0: there are no more items
    int first_slot; // of the partial results of the item's splits
    int poisoned;   // set by K's loader, before the tile with the bad page is full
    uint64_t tree;  // of all the sequence's queries
};

// A ring of buffers. Use number n has buffer n % SIZE; `full` is the writer's signal, and `empty` the readers'.
template <int SIZE>
struct pipeline {
    uint64_t full[SIZE], empty[SIZE];

    __device__ void init(int readers) {
        for (int i = 0; i < SIZE; i++) {
            mbarrier_init(&full[i], 1);
            mbarrier_init(&empty[i], readers);
        }
    }
};

template <int SIZE>
struct pipeline_state {
    int index = 0;
    unsigned lap = 0; // its parity

    __device__ void advance() {
        const bool wraps = index == SIZE - 1;
        index = wraps ? 0 : index + 1;
        lap ^= wraps;
    }
    __device__ void wait_until_full(pipeline<SIZE> &r) const { mbarrier_wait(&r.full[index], lap); }
    __device__ void wait_until_empty(pipeline<SIZE> &r) const { mbarrier_wait(&r.empty[index], lap ^ 1); }

    __device__ void release(pipeline<SIZE> &r) {
        mbarrier_arrive(&r.empty[index]);
        advance();
    }

    // One arrival for the warp, where the tensor cores did the reading.
    __device__ void release_once(pipeline<SIZE> &r) {
        if (lane_id() == 0)
            mbarrier_arrive(&r.empty[index]);
        advance();
    }
};

// 32 consecutive sequences, as the scheduler sees them.
struct sequence_window {
    rapt_sequence s[32];
    int splits[32], first_slot[32];
    int64_t first_item[32];
};

template <int D>
struct shared_memory {
    using S = shape<D>;
    char q[S::Q_STAGES][S::GROUPS][S::SUBTILE_BYTES];
    char k[S::STAGES][S::K_BYTES], v[S::STAGES][S::V_BYTES];

    pipeline<S::Q_STAGES> q_pipeline[S::GROUPS];
    pipeline<S::STAGES> k_pipeline, v_pipeline;
    pipeline<ITEM_SLOTS> job_pipeline;
    uint64_t job_wanted; // the scheduler waits for K's loader to near the end of an item
    uint64_t v_landed;   // V's loader waits for its own copy of a tile that it must clean

    job jobs[ITEM_SLOTS];
    sequence_window window;
    int64_t warp_cost[S::THREADS / 32];
};

// One split's result for the 16 rows of a warp, in the layout of its registers.
template <int D>
struct warp_partial {
    float4 o[shape<D>::DV / 8][32];
    float4 max_and_sum[32];
};
