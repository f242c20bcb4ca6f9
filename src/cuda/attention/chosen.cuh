// From an index of sparse attention to a slot of the cache. That takes two dependent loads, so each is started
// a tile before its result is needed.
#pragma once

#include "cuda/cache/pages.cuh"
#include "plan/chosen.h"

// In two words, as a page id is.
struct pending_entry {
    int low, high;
};

DEVICE int entry_bytes(const rapt_attention &p) {
    return p.chosen.entries.dtype == RAPT_INT64 ? 8 : 4;
}

DEVICE pending_entry find_entry(const rapt_attention &p, const rapt_choice &c, int index, bool wanted) {
    const bool exists = wanted && index < rapt_chosen_count(&p, &c), is_given = p.chosen.entries.dtype;
    pending_entry e = {exists ? c.seen.begin + index : -1, -1};
    load_words(e.low, e.high, rapt_entry_address(&p, &c, index), exists && is_given ? entry_bytes(p) : 0);
    return e;
}

// Gives the key or -1. An entry past the sequence is reported, and calls poison().
template <typename Poison>
DEVICE int check_entry(const attention_params &a, int sequence, const rapt_choice &c, pending_entry e,
                       int index, Poison poison) {
    const int64_t entry = join_words(e.low, e.high, entry_bytes(a.p));
    if (entry > c.last_entry)
        report(a.faults, {RAPT_FAULT_KEY_INDEX, sequence, entry, 0, c.last_entry}), poison();
    return rapt_chosen_key(&a.p, &c, entry, index);
}

// By a warp: the indices up to the last entry that is not negative. Only a query that sees fewer keys than it
// has indices is likely to have any after that, and no other looks.
DEVICE int used_count(const rapt_attention &p, const rapt_choice &c) {
    constexpr int LOADS = 8;
    int entries = p.chosen.count;
    if (__any_sync(FULL_WARP, c.seen.end >= rapt_chosen_count(&p, &c)))
        return rapt_chosen_count(&p, &c);
#pragma unroll 1
    for (; entries > 0; entries -= 32 * LOADS) {
        int used = 0;
#pragma unroll
        for (int i = LOADS - 1; i >= 0; i--) {
            const int at = rapt_max(entries - 1 - 32 * i - lane_id(), 0);
            used = *(const int *)(c.entries + at * p.chosen.step + (entry_bytes(p) - 4)) < 0 ? used : at + 1;
        }
        used = __reduce_max_sync(FULL_WARP, used);
        if (used)
            return used * c.block;
    }
    return 0;
}
