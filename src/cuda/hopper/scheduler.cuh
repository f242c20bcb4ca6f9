// The scheduler warp: draws tickets from the grid's counter, and turns each into a job.
//
// Tickets number the items of the batch in two passes: first the sequences with heavy items, then the rest, so
// that the kernel does not end on a heavy one. A block's tickets only grow, so a window slides over the batch.
#pragma once

#include "cuda/hopper/layout.cuh"
#include "cuda/softmax.cuh"

constexpr int HEAVY_SHARE = 8; // an item is heavy from this fraction of a block's work

DEVICE rapt_burden burden_of(const hopper_params &h, int b, rapt_sequence *s) {
    rapt_fault unused;
    rapt_resolve(&h.a.p, b, s, &unused);
    return rapt_burden_of(&h.a.p, &h.tiling, s, h.a.short_len);
}

// By the whole block, before it divides into roles: each warp's share of the sum of items times key tiles.
DEVICE void weigh_batch(const hopper_params &h, int64_t *warp_burden) {
    int64_t sum = 0;
    for (int b = (int)threadIdx.x; b < h.a.p.batch; b += (int)blockDim.x) {
        rapt_sequence s;
        const rapt_burden burden = burden_of(h, b, &s);
        sum += (int64_t)burden.items * burden.key_tiles;
    }
    sum = running_sum(sum);
    if (lane_id() == 31)
        warp_burden[threadIdx.x / 32] = sum;
}

DEVICE int64_t draw_ticket(const hopper_params &h) {
    return lane_id() == 0 ? (int64_t)atomicAdd(&h.a.scratch->counters.tickets, 1ull) : 0;
}

struct scheduler {
    int next = 0;      // the first sequence after the window
    bool heavy = true; // the pass
    int64_t items = 0; // in the window and before it
    int slots = 0;

    // False at the end of the second pass.
    template <int D>
    __device__ bool slide(const hopper_params &h, shared_memory<D> &shared) {
        if (next >= h.a.p.batch) {
            if (!heavy)
                return false;
            heavy = false;
            next = 0;
        }
        sequence_window &window = shared.window;
        const int lane = lane_id();
        __syncwarp(); // the writers of the window wait for lane 0's reads of the last one
        rapt_burden burden = {0, 0};
        if (next + lane < h.a.p.batch)
            burden = burden_of(h, next + lane, &window.s[lane]);
        int64_t total = 0;
#pragma unroll 1
        for (const int64_t share : shared.warp_burden)
            total += share;
        if (heavy != ((int64_t)burden.key_tiles * HEAVY_SHARE * gridDim.x >= total))
            burden.items = 0;
        const int parts = rapt_parts_of(&h.tiling, burden, total), count = burden.items * parts;
        window.parts[lane] = parts;

        const int slots_through = slots + running_sum(parts > 1 ? count : 0);
        window.first_slot[lane] = slots_through - count;
        slots = __shfl_sync(FULL_WARP, slots_through, 31);
        const int64_t items_through = items + running_sum((int64_t)count);
        window.first_item[lane] = items_through - count;
        items = __shfl_sync(FULL_WARP, items_through, 31);
        next += 32;
        __syncwarp(); // lane 0 waits for the window
        return true;
    }
};

// `ticket` is the block's first, in lane 0.
template <int D, bool SHAPED>
DEVICE void schedule(const hopper_params &h, shared_memory<D> &shared, int64_t ticket) {
    scheduler state;
    ring_position<ITEM_SLOTS> at;
    for (unsigned parity = 0;; parity ^= 1) {
        ticket = __shfl_sync(FULL_WARP, ticket, 0);
        while (ticket >= state.items && state.slide(h, shared)) {
        }
        const sequence_window &window = shared.window;
        const int owner = __popc(__ballot_sync(FULL_WARP, window.first_item[lane_id()] <= ticket)) - 1;
        const bool exists = ticket < state.items;
        at.wait_until_empty(shared.job_ring);
        job &j = shared.jobs[at.index];
        if (lane_id() == 0 && exists) {
            const int index = (int)(ticket - window.first_item[owner]);
            j.s = window.s[owner];
            j.poisoned = 0;
            rapt_place_item(&h.a.p, &h.tiling, &window.s[owner], window.parts[owner], index, &j.item);
            j.first_slot = window.first_slot[owner] + index - j.item.part;
        }
        __syncwarp(); // orders nothing: it ends the life of the registers above, of which there are few
        if (SHAPED && exists && h.a.p.tree.width) {
            const uint64_t tree = tree_of_sequence(h.a.p, window.s[owner]);
            if (lane_id() == 0)
                j.tree = tree;
        }
        if (lane_id() == 0) {
            j.parts = exists ? window.parts[owner] : 0;
            if (exists)
                rapt_bound_item(&h.a.p, &h.tiling, &j.s, j.parts, &j.item);
            arrive(&shared.job_ring.full[at.index]);
            // Every block draws exactly one ticket past the end, so after the last of those nobody draws.
            if (ticket == state.items + gridDim.x - 1 && !exists)
                h.a.scratch->counters.tickets = 0;
        }
        if (!exists)
            return;
        at.advance();
        wait(&shared.job_wanted, parity);
        ticket = draw_ticket(h);
    }
}
