// What the roles of the wide kernel share: its constants, its arguments and its shared memory.
#pragma once

#include "cuda/attention/chosen.cuh"
#include "cuda/attention/find_query.cuh"
#include "cuda/attention/mask.cuh"
#include "cuda/attention/prefix.cuh"
#include "cuda/cache/formats.cuh"
#include "cuda/ptx/pipeline.cuh"
#include "cuda/ptx/tile.cuh"
#include "plan/schedule/sparse.h"
#include "plan/schedule/wide.h"

using job = rapt_wide_job;

constexpr int ROWS = RAPT_WIDE_ROWS, KEYS = RAPT_WIDE_KEYS, WARPS = 16, JOB_SLOTS = 3, WEIGHT_STAGES = 2;
static_assert(RAPT_PREFIX_STEP % KEYS == 0);

// A tile is 8 groups of 8 rows, and each group is laid out as tile.cuh says. One TMA copy then fills a group,
// from a page of any multiple of 8 keys.
constexpr int PANEL_BYTES = 8 * PANEL_ROW_BYTES, ROPE_BYTES = 8 * PANEL_BYTES;

// In a LATENT form the scores are qv.v + q.k: V's tile serves both products, and K has one panel, its rope
// part. In a SPARSE one a job has one query, and its tiles are of indices.
template <typename Format, int D, bool IS_SPARSE>
struct form : Format {
    static constexpr bool SPARSE = IS_SPARSE, LATENT = D % 128 != 0;
    // A tile of 512 columns comes in two parts, each in a slot of its own. The queries' first part is in
    // registers.
    static constexpr int COLUMNS = D / 128 * 128, PARTS = COLUMNS / 256, PART_COLUMNS = 256;
    static constexpr int GROUP_BYTES = TILE_BYTES<8, PART_COLUMNS>, SLOT_BYTES = 8 * GROUP_BYTES;
    static constexpr int SLOTS = 5;
    static constexpr int ROPES = LATENT ? (SLOTS + PARTS - 1) / PARTS : WEIGHT_STAGES;
    static constexpr int KEPT_QUERY_BYTES = (PARTS - 1) * SLOT_BYTES + LATENT * ROPE_BYTES;
    // Half of the second product waits for the next tile's first, so that it runs under that tile's softmax.
    // Other forms have too few slots, or no need.
    static constexpr bool STAGGERS = LATENT && PARTS > 1;
    // See warm_up_job(). A job of chosen keys is mostly too short to gain from it.
    static constexpr bool WARMS_UP = !SPARSE;
    // Every warp starts with 128.
    static constexpr int SCORE_REGISTERS = SPARSE      ? 136
                                           : PARTS > 1 ? 144
                                                       : 160,
                         VALUE_REGISTERS = PARTS > 1 ? 160 : 128,
                         LOADER_REGISTERS = 512 - SCORE_REGISTERS - 2 * VALUE_REGISTERS;
};

struct wide_params {
    CUtensorMap k, v;
    attention_params a;
    rapt_decode_schedule schedule; // a worker is a cluster, and `workers` of them have room for partial results
    prefix_memory prefix;
    int clusters;
    int stretch;         // of the entries, that each warp adds up
    int most_iterations; // of a flat entry
    bool has_maps, every_lane_arrives;
    bool has_usual_prior;  // it and the output are contiguous and in bfloat16, and there is no gate
    bool takes_long;       // the decode kernel has the short sequences, and nothing is split
    rapt_sparse_grid grid; // in a sparse form, as is the next
    query_finder finder;
};

// What the scores' warpgroup tells the other two, with a tile of weights or after a job's last.
struct handover {
    float2 factors[WARPGROUP / 4]; // for the output so far, of each quad's two rows
    int slots; // the values' first, plus 256 times the weights' rope panel; or one of these:
    static constexpr int ENDS_WORK_TILE = -1, ENDS_SPLIT = -2, ENDS_ALL = -3;
};

// With scales for each token, by what each key of a tile is to be multiplied. That is an odd power of two, so
// the top byte of a float. The 16 keys of a lane's scores lie together.
struct alignas(16) key_units {
    uint8_t bytes[KEYS];

    // The least that is at least x.
    DEVICE float round_up(float x) { return __uint_as_float((__float_as_uint(x) + 0x00ffffff) & 0xff000000); }
    DEVICE float inverse(float unit) { return __uint_as_float(0x7f000000 - __float_as_uint(unit)); }

    METHOD void set(unsigned key, float unit) {
        bytes[key % 8 / 2 * 16 + key / 8 * 2 + key % 2] = (uint8_t)(__float_as_uint(unit) >> 24);
    }

    template <bool DIVIDES = false>
    METHOD void apply(float (&s)[KEYS / 8][4]) const {
        const uint4 own = ((const uint4 *)bytes)[fresh_lane() % 4];
        const uint32_t words[4] = {own.x, own.y, own.z, own.w};
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const uint32_t word = DIVIDES ? 0x7f7f7f7f - words[i / 4] : words[i / 4];
            const float by = __uint_as_float(__byte_perm(word, 0, i % 4 << 12 | 0x444));
            s[i / 2][i % 2] *= by, s[i / 2][2 + i % 2] *= by;
        }
    }
};

template <typename F>
struct shared_memory {
    char slots[F::SLOTS][F::SLOT_BYTES]; // a job's queries, and then its tiles of K and V
    // The weights. In a latent form each tile takes the next of these, which holds q or K until then. After
    // them lie the queries that are not in registers: the second part, and then q.
    char ropes[F::ROPES + F::KEPT_QUERY_BYTES / ROPE_BYTES][ROPE_BYTES];

    pipeline<F::SLOTS> slot_pipeline;
    pipeline<WEIGHT_STAGES> weight_pipeline;
    pipeline<JOB_SLOTS> job_pipeline;
    uint64_t late_weights[WEIGHT_STAGES]; // the second warpgroup of values waits for this in place of `full`
    uint64_t landed[4];                   // a loader warp waits for its own copies of codes

    handover handovers[WEIGHT_STAGES];
    char *out[ROWS]; // after a job's last tile; or null. Two such handovers never follow each other
    // With codes, for each row's scores: from the main product's units to the rope panel's, and from those to
    // the true ones.
    float2 row_scales[ROWS];
    key_units rope_units[F::ROPES];
    key_units units[F::LATENT ? F::ROPES : F::SLOTS]; // by a tile's rope panel, or else its first slot
    uint16_t holes[F::SLOTS][4];                      // by a tile's first slot: a bit for each index
    job jobs[JOB_SLOTS];
    rapt_wide_cost costs[WARPS];
    rapt_wide_cursor cursor;

    METHOD uint32_t kept_queries() const { return shared_address(ropes) + F::ROPES * ROPE_BYTES; }
    METHOD uint32_t rope_queries() const { return kept_queries() + (F::PARTS - 1) * F::SLOT_BYTES; }
};

// Racecheck credits only the lane that arrives, so under RAPT_RACECHECK every lane does.
DEVICE void warp_arrives(const wide_params &w, uint64_t *barrier) {
    publish(barrier, w.every_lane_arrives);
}

template <int SIZE>
DEVICE void warp_releases(const wide_params &w, pipeline_state<SIZE> &at, pipeline<SIZE> &ring) {
    warp_arrives(w, &ring.empty[at.index]);
    at.advance();
}

// A slot is free once the readers in every block of the cluster have left it: 8 arrivals from each. A warp
// makes COUNT of them, in the manner of warp_arrives().
template <int COUNT>
DEVICE void release_slot(const wide_params &w, uint64_t *empty, int lane) {
    __syncwarp();
    if (w.every_lane_arrives) {
#pragma unroll 1
        for (int i = 0; i < COUNT; i++) {
            mbarrier_arrive(empty);
            if (w.schedule.worker_blocks > 1)
                mbarrier_arrive_in(empty, (blockIdx.x & 1) ^ 1);
        }
    } else if (lane < COUNT * w.schedule.worker_blocks) {
        mbarrier_arrive_in(empty, lane / COUNT);
    }
}

template <int SIZE>
DEVICE int next_in_ring(int index) {
    return index + 1 == SIZE ? 0 : index + 1;
}

// Shared memory has no room for the address of a gate or a prior beside the output's. In place of them all, an
// odd word names the row, and the other has the prior's share.
DEVICE char *named_row(const rapt_attention &p, const rapt_entry_row &row, float share) {
    return (char *)join_words((int)(2 * row_number(p, row.s.index, row.s.q_start + row.query, row.head) + 1),
                              __float_as_int(share), 8);
}

DEVICE char *address_of_named_row(const rapt_attention &p, const rapt_view &view, const char *name) {
    return numbered_row(p, view, (unsigned)(uintptr_t)name / 2);
}

DEVICE float share_of_prior(const char *name) {
    return (uintptr_t)name & 1 ? __uint_as_float((unsigned)((uintptr_t)name >> 32)) : 0;
}

DEVICE rapt_entry_row row_of(const wide_params &w, const job &j, int row) {
    return rapt_row_of_entry(&w.a, w.prefix.plan, &j.e, j.kv_head,
                             rapt_min(j.first_row + row, j.e.work.rows - 1));
}
