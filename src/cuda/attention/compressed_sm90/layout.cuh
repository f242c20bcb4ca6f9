// What the roles of the kernel for compressed keys share: its constants, its arguments and its shared memory.
#pragma once

#include "cuda/attention/combine.cuh"
#include "cuda/ptx/pipeline.cuh"
#include "cuda/ptx/tile.cuh"

using bfloat = __nv_bfloat16;

constexpr int ROWS = RAPT_WIDE_ROWS, KEYS = RAPT_WIDE_KEYS, DIM = RAPT_LATENT_DIM_V;
constexpr int COLUMNS = DIM / 2; // of a warpgroup that attends
constexpr int PANEL_BYTES = KEYS * PANEL_ROW_BYTES, HALF_BYTES = TILE_BYTES<KEYS, COLUMNS>;
constexpr int MATH_THREADS = 2 * WARPGROUP, SCHEDULERS = 4, THREADS = 4 * WARPGROUP;
constexpr int TAIL_AT = RAPT_HALF_BYTES * (DIM - PANEL_COLUMNS); // in a row of 16 bits

// The first has one for each warpgroup.
enum named_barrier { SCORES_ARE_READ = 1, SCORES_ARE_STORED = 3, BOTH_HAVE_PRIORS };

enum class row_kind { NONE, BFLOAT16, FP8, FP8_WITH_TAIL, FP4 };

// A view of one head, whose strides fit 32 bits.
struct plane {
    const char *data;
    uint32_t outer, token;

    METHOD const char *at(int2 slot) const {
        return data + (uint64_t)(unsigned)slot.x * outer + (uint64_t)(unsigned)slot.y * token;
    }
};

// A cache, and all that differs between the two of a call. A kernel waits for each 64 bytes of its arguments
// that it reads, so they lie together.
struct key_source {
    plane codes, tails, scales;
    row_kind kind;
    int32_t scale_step;
    rapt_divisor by_page_size, by_ratio;
    rapt_indices lengths, table;
    int32_t length, rows, capacity, key_ratio, most_tokens, left, right, pages, page_size;
};

// A work tile is 64 heads of one query, and a job one of its splits.
struct compressed_params {
    CUtensorMap query_map, tail_map;
    key_source sources[2]; // the call's own, and the window's
    rapt_view queries;
    int32_t jobs, splits, row_tiles;
    rapt_divisor by_splits, by_row_tiles, by_tokens;
    attention_params a;
};

struct job_place {
    int split;
    int outer, token; // of the query, in its tensor
    int first_head;
};

DEVICE job_place place_of(const compressed_params &w, int job) {
    const int work_tile = rapt_divide(job, w.by_splits), index = rapt_divide(work_tile, w.by_row_tiles),
              outer = rapt_divide(index, w.by_tokens);
    return {job - work_tile * w.splits, outer, index - outer * w.a.p.queries.count,
            (work_tile - index * w.row_tiles) * ROWS};
}

// What a scheduler tells the others of 64 keys.
struct key_tile {
    int2 slots[KEYS]; // the page and the offset, which for a hole is negative
    uint64_t holes;
    float2 units; // of the scores and of the values, if the codes are FP4
    int source;   // or -1 after the last job
    int job, first_head;
    bool is_first, is_last, is_split, is_poisoned, has_units;
    char *out;  // in a job's last tile, its first row: of the output, or of its partial result
    float *lse; // likewise, or null
};

struct shared_memory {
    char queries[2 * HALF_BYTES], keys[2][2 * HALF_BYTES];
    float scores[MATH_THREADS / 32][16 * KEYS]; // a warp's part of them; and its output on the way out

    key_tile tiles[SCHEDULERS];
    pipeline<SCHEDULERS> tile_pipeline; // from a scheduler to the loaders, and back from the products
    pipeline<2> key_pipeline;           // from the loaders to the products
    uint64_t queries_are_read;
};
