// How the roles of a Hopper kernel hand buffers to each other.
#pragma once

#include "cuda/ptx/barrier.cuh"

constexpr int WARPGROUP = 128; // threads

// A ring of buffers. Use number n has buffer n % SIZE; `full` is the writer's signal, and `empty` the readers'.
template <int SIZE>
struct pipeline {
    uint64_t full[SIZE], empty[SIZE];

    __device__ void init(int writers, int readers) {
        for (int i = 0; i < SIZE; i++) {
            mbarrier_init(&full[i], writers);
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
        if (elect_one())
            mbarrier_arrive(&r.empty[index]);
        advance();
    }
};

// A warp arrives at a barrier through one lane, and those that wait see what all its lanes did. By the PTX
// manual's memory model, bar.warp.sync synchronizes the lanes with each other, the arrival has release
// semantics and the wait acquire semantics, and causality order is transitive over the two steps.
DEVICE void publish(uint64_t *barrier, bool every_lane = false) {
    __syncwarp();
    if (elect_one() | every_lane)
        mbarrier_arrive(barrier);
}
