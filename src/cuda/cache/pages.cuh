// From a position in a sequence's row of the cache to an address, with the page id checked on the way.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/runtime/launch.cuh"
#include "plan/mask.h"

// A page id stays in two words until it is checked: widening an int32 would make the warp wait for its load.
struct cache_slot {
    int page, upper;
    int offset; // negative: nothing to read or write
};

DEVICE const char *table_entry(const rapt_indices &table, int row, int column) {
    return table.data + ((unsigned)row * table.row + (unsigned)column * table.column);
}

// A line of a row of the table, so that the page ids need not wait for the lengths.
DEVICE void prefetch_table(const rapt_attention &p, int row, int line) {
    const int column = line * (p.table.width == 8 ? 16 : 32);
    if (p.table.width && !p.row_of.width && row < p.batch && (int64_t)column * p.cache.page_size < p.capacity)
        prefetch_row(table_entry(p.table, row, column), 1);
}

// Only starts the load of the page id, so that other work can hide its latency before check_slot.
DEVICE cache_slot find_slot(const attention_params &a, int row, int position, bool wanted) {
    const rapt_indices &table = a.p.table;
    const int column = rapt_divide(position, a.page_size);
    cache_slot slot = {row, 0, wanted ? position - column * a.p.cache.page_size : -1};
    load_words(slot.page, slot.upper, table_entry(table, row, column), wanted ? table.width : 0);
    return slot;
}

// Here and below nothing is conditional but the last choice: a branch costs a lone warp more than it saves.
DEVICE bool is_bad(const attention_params &a, cache_slot slot) {
    const bool is_used = slot.offset >= 0, is_far = slot.upper,
               is_past = (unsigned)slot.page >= (unsigned)a.p.cache.pages;
    return is_used & (is_far | is_past);
}

// The same slot, unless it is bad. A plain copy would be made after the next page id's load has started, and
// the warp would then wait for that load.
DEVICE cache_slot settled(const attention_params &a, cache_slot slot) {
    return {(int)min((unsigned)slot.page, (unsigned)a.p.cache.pages), 0, slot.offset};
}

// Reports a page outside the pool, empties the slot, and returns false.
DEVICE bool check_slot(const attention_params &a, int sequence, cache_slot &slot) {
    if (!is_bad(a, slot))
        return true;
    const int64_t page = join_words(slot.page, slot.upper, a.p.table.width);
    report(a.faults, {RAPT_FAULT_PAGE, sequence, page, 0, a.p.cache.pages - 1});
    slot.offset = -1;
    return false;
}

// Null for an empty slot.
DEVICE char *slot_address(const rapt_view &rows, cache_slot slot, int kv_head) {
    char *at = rapt_at(&rows, (unsigned)slot.page, (unsigned)slot.offset, (unsigned)kv_head);
    return (char *)((uint64_t)at & ~(uint64_t)(int64_t)(slot.offset >> 31));
}

DEVICE char *slot_address(const rapt_kv &kv, cache_slot slot, int kv_head) {
    return slot_address(kv.rows, slot, kv_head);
}

// In a cache that has runs, whose strides fit 32 bits.
DEVICE const char *near_row(const rapt_view &rows, unsigned page, unsigned offset, unsigned kv_head) {
    return rows.data + (uint64_t)kv_head * (unsigned)rows.head + (uint64_t)page * (unsigned)rows.outer +
           (uint64_t)offset * (unsigned)rows.token;
}
