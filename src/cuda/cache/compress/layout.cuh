// The arguments of the kernel that compresses keys.
#pragma once

#include "cuda/cache/elements.cuh"
#include "cuda/runtime/launch.cuh"
#include "plan/groups.h"

constexpr int MOST_THREADS = 512;
constexpr int BATCH = 4; // tokens whose loads are under way at once; and teams that one thread merges

// A thread pools four channels, and a team of them a slice of a key. Each team takes every teams-th batch of
// tokens. The teams follow from the sizes of a key alone, as its bits must.
struct compress_params {
    int row_threads; // that finish a key
    int team_threads, teams, slices;
    int blocks_log2; // of a cluster, which shares out the slices
    int tiles;       // of a sequence, unless they are packed
    int readers;     // a sequence's keys that may read its state
    int token_pieces;
    rapt_divisor by_team_threads, by_tiles, by_token_pieces;
    bool turns_quads; // rotary pairs are neighbours, and a thread's two lie together in tables of float32
    bool has_weight_quads, quantises_quads;
    bool stores_quads; // of all that is not quantised, in bfloat16
    rapt_compressing p;
    fault_sink faults;
};
