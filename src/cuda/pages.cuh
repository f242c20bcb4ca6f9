// From a position in a sequence's row of the cache to an address, with the page id checked on the way.
#pragma once

#include "cuda/launch.cuh"
#include "plan/mask.h"

struct cache_slot {
    int64_t page;
    int offset; // negative: nothing to read or write
};

// Only starts the load of the page id, so that other work can hide its latency before check_slot.
DEVICE cache_slot find_slot(const attention_params &a, int row, int position, bool wanted) {
    const int column = rapt_divide(position, a.page_size);
    if (!wanted)
        return {0, -1};
    return {rapt_page_of(&a.p, row, column), position - column * a.p.cache.page_size};
}

// Reports a page outside the pool, empties the slot, and returns false.
DEVICE bool check_slot(const attention_params &a, int sequence, cache_slot &slot) {
    rapt_fault fault;
    fault.sequence = sequence;
    if (slot.offset < 0 || rapt_page_exists(&a.p, slot.page, &fault))
        return true;
    report(a.faults, fault);
    slot.offset = -1;
    return false;
}

// Null for an empty slot.
DEVICE char *slot_address(const rapt_view &side, cache_slot slot, int kv_head) {
    return slot.offset < 0 ? nullptr : rapt_at(&side, (int)slot.page, slot.offset, kv_head);
}

// Finds the sequence of the token-th of a batch's `tokens`, counted through all sequences.
struct token_owner {
    int sequence, token; // the token's index in its tensor
};

DEVICE token_owner owner_of(const rapt_tokens &tokens, int batch, int token) {
    if (tokens.offsets.width)
        return {rapt_owner_of(&tokens.offsets, batch, token), token};
    return {token / tokens.count, token % tokens.count};
}

static __host__ __device__ inline int total_tokens(const rapt_tokens &tokens, int batch) {
    return tokens.offsets.width ? tokens.count : tokens.count * batch;
}
