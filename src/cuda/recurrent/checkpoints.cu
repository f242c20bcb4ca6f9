// Checks a call's checkpoints before any is stored: a block for each request lists its own, and reads
// everyone's.
#include "cuda/recurrent/delta.cuh"

constexpr int THREADS = 512, BATCH = 8, STRIDE = THREADS * BATCH; // tokens that a block loads at once
constexpr int ENOUGH = 1024;                                      // slots in the list, for a pass over the call

struct slot_list {
    int count, slots[ENOUGH + STRIDE];

    METHOD int matches(int64_t slot) const {
        int found = 0;
#pragma unroll 1
        for (int i = 0; i < count && slot >= 0; i++)
            found += slots[i] == slot;
        return found;
    }
};

struct findings {
    rapt_fault fault;
    bool repeats;
};

// Calls visit(token, slot) for those that are not -1, of the STRIDE from `first` on in all rows together.
template <typename Visit>
DEVICE void for_each_checkpoint(const rapt_recurrent &p, unsigned first, unsigned end, Visit visit) {
    const unsigned count = p.tokens.count;
    int64_t slots[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
        const unsigned at = min(first + i * THREADS + threadIdx.x, end - 1);
        slots[i] = rapt_checkpoint(&p, (int)(at / count), (int)(at % count));
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
        const unsigned at = first + i * THREADS + threadIdx.x;
        if (at < end && slots[i] != -1)
            visit(at, slots[i]);
    }
}

// `own` and `listed` count tokens through all rows.
DEVICE void compare(const rapt_recurrent &p, const rapt_request &r, rapt_range own, rapt_range listed,
                    const slot_list &list, findings &found) {
    const bool packed = p.tokens.offsets.width;
    const rapt_range all =
        packed ? rapt_owned_tokens(&p.tokens, p.batch) : rapt_range{0, p.batch * p.tokens.count};
#pragma unroll 1
    for (int first = all.begin; first < all.end; first += STRIDE) {
        for_each_checkpoint(p, first, all.end, [&](int at, int64_t slot) {
            const int matches = list.matches(slot);
            if (at >= own.begin && at < own.end) {
                found.repeats |= slot == r.destination || matches > (at >= listed.begin && at < listed.end);
            } else if (matches || slot == r.source || slot == r.destination) {
                const int other = packed ? rapt_owner_of(&p.tokens.offsets, p.batch, at) : at / p.tokens.count;
                rapt_shared_slot(&found.fault, other, slot, r.index, true);
            }
        });
    }
#pragma unroll 1
    for (int i = (int)threadIdx.x; i < 2 * p.batch && list.count; i += THREADS) {
        const int64_t slot = rapt_index(i % 2 ? &p.pool.sources : &p.pool.destinations, i / 2, 0);
        if (i / 2 != r.index && list.matches(slot))
            rapt_shared_slot(&found.fault, r.index, slot, i / 2, true);
    }
}

static __global__ void __launch_bounds__(THREADS)
    rapt_checkpoint_kernel(const __grid_constant__ recurrent_params a) {
    __shared__ slot_list list;
    const rapt_recurrent &p = a.p;
    const int b = (int)blockIdx.x;
    pdl_wait_and_launch_dependents();
    rapt_request r;
    rapt_fault unused;
    findings found = {{RAPT_FAULT_NONE, b}};
    rapt_resolve_request(&p, b, &r, &unused);
    const int begin = p.tokens.offsets.width ? r.start : b * p.tokens.count, end = begin + r.length;
    int next = begin;
    do {
        const int first = next;
        __syncthreads(); // the list's writers wait for its readers
        if (threadIdx.x == 0)
            list.count = 0;
        for (bool has_room = true; __syncthreads_and(has_room) && next < end;
             next += STRIDE) { // all wait for the count
            for_each_checkpoint(p, next, end, [&](int, int64_t slot) {
                if (!rapt_within(&found.fault, RAPT_FAULT_CHECKPOINT, slot, -1, p.pool.slots - 1)) {
                    found.fault.sequence = b;
                    return;
                }
                const int index = atomicAdd(&list.count, 1);
                list.slots[index] = (int)slot, has_room &= index < ENOUGH;
            });
        }
        compare(p, r, {begin, end}, {first, next}, list, found);
    } while (next < end);
    if (found.fault.kind)
        report(a.faults, found.fault);
    const bool is_faulted = __syncthreads_or(found.fault.kind), repeats = __syncthreads_or(found.repeats);
    if (threadIdx.x == 0)
        a.scratch->metadata[b] = is_faulted ? FAULTED : repeats ? WRITES_A_SLOT_TWICE : ALONE;
}

cudaError_t launch_checkpoint_check(const recurrent_params &a, const launch_site &site) {
    return launch<rapt_checkpoint_kernel>(site, a.p.batch, THREADS, 0, a);
}
