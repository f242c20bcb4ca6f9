// Finds the requests that share a written slot, in time that grows with the number of slots that a call names.
// One block keeps a table of each slot's uses, and touches only the entries that are named.
#include "cuda/recurrent/pool.cuh"

constexpr int THREADS = 1024, BATCH = 8, STRIDE = THREADS * BATCH; // tokens that the block loads at once

struct alignas(16) slot_uses {
    int first, last; // requests
    int writer;      // twice the first that writes it, plus 1 unless by a checkpoint
    int writes;
};
constexpr int SHARED_SLOTS = 2048, TABLE_SLOTS = RAPT_PARTIAL_BYTES / sizeof(slot_uses);

enum role { CHECKPOINT, DESTINATION, SOURCE };
enum pass { CLEARS, COUNTS, JUDGES, PASSES };

struct checker {
    const recurrent_params &a;
    slot_uses *table;
    int first_slot, now;

    METHOD void judge(int b, int bits) const {
        atomicOr((unsigned *)a.scratch->metadata + b / 4, bits << b % 4 * 8);
    }

    METHOD void use(int b, int64_t slot, role kind) const {
        const rapt_recurrent &p = a.p;
        rapt_fault fault = {RAPT_FAULT_NONE, b};
        const bool is_here = slot >= first_slot && slot < rapt_min(first_slot + TABLE_SLOTS, p.pool.slots);
        slot_uses *uses = table + (is_here ? slot - first_slot : 0);
        if (is_here && now == CLEARS) {
            *uses = {INT32_MAX, -1, INT32_MAX, 0};
        } else if (is_here && now == COUNTS) {
            atomicMin(&uses->first, b), atomicMax(&uses->last, b);
            if (kind != SOURCE)
                atomicMin(&uses->writer, 2 * b + kind), atomicAdd(&uses->writes, 1);
        } else if (is_here) {
            const slot_uses all = *uses;
            const int writer = all.writer / 2;
            if (all.writes && all.first != all.last)
                rapt_shared_slot(&fault, writer, slot, all.first == writer ? all.last : all.first,
                                 all.writer % 2 == CHECKPOINT);
            else if (all.writes > 1)
                judge(b, WRITES_A_SLOT_TWICE);
        } else if (now == JUDGES) {
            rapt_within(&fault, RAPT_FAULT_CHECKPOINT, slot, -1, p.pool.slots - 1);
        }
        if (fault.kind)
            judge(b, FAULTED), rapt_name_fault(&p, &fault), report(a.faults, fault);
    }

    // The kernels that follow report a bad request.
    METHOD void take_requests() const {
#pragma unroll 1
        for (int i = (int)threadIdx.x; i < 2 * a.p.batch; i += THREADS) {
            rapt_request r;
            rapt_fault unused;
            rapt_resolve_request(&a.p, i / 2, &r, &unused);
            use(i / 2, i % 2 ? r.source : r.destination, i % 2 ? SOURCE : DESTINATION);
        }
    }

    // Tokens count through all rows.
    METHOD void take_checkpoints() const {
        const rapt_recurrent &p = a.p;
        const bool packed = p.tokens.offsets.width;
        const unsigned count = p.tokens.count;
        const rapt_range all =
            packed ? rapt_owned_tokens(&p.tokens, p.batch) : rapt_range{0, p.batch * p.tokens.count};
        const auto slot_at = [&](unsigned at) {
            return rapt_checkpoint(&p, (int)(at / count), (int)(at % count));
        };
#pragma unroll 1
        for (int first = all.begin + (int)threadIdx.x; first < all.end; first += STRIDE) {
            unsigned named = 0;
#pragma unroll
            for (int i = 0; i < BATCH; i++)
                named |= (unsigned)(slot_at(rapt_min(first + i * THREADS, all.end - 1)) != -1 &&
                                    first + i * THREADS < all.end)
                         << i;
#pragma unroll 1
            for (; named; named &= named - 1) {
                const int at = first + (__ffs((int)named) - 1) * THREADS;
                use(packed ? rapt_owner_of(&p.tokens.offsets, p.batch, at) : at / p.tokens.count, slot_at(at),
                    CHECKPOINT);
            }
        }
    }
};

static __global__ void __launch_bounds__(THREADS)
    rapt_check_kernel(const __grid_constant__ recurrent_params a) {
    __shared__ slot_uses small_table[SHARED_SLOTS];
    const rapt_recurrent &p = a.p;
    checker own = {a, p.pool.slots <= SHARED_SLOTS ? small_table : (slot_uses *)a.scratch->partials};
    pdl_wait_and_launch_dependents();
#pragma unroll 1
    for (int i = (int)threadIdx.x; 4 * i < p.batch; i += THREADS)
        ((unsigned *)a.scratch->metadata)[i] = ALONE;
#pragma unroll 1
    for (own.first_slot = 0; own.first_slot < rapt_max(p.pool.slots, 1); own.first_slot += TABLE_SLOTS) {
#pragma unroll 1
        for (own.now = CLEARS; own.now < PASSES; own.now++) {
            own.take_requests();
            if (p.pool.checkpoints.width)
                own.take_checkpoints();
            __syncthreads(); // each pass waits for the last
        }
    }
}

cudaError_t launch_check(const recurrent_params &a, const launch_site &site) {
    return a.is_checked ? launch<rapt_check_kernel>(site, 1, THREADS, 0, a) : cudaSuccess;
}
