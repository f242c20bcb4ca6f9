/* Sparse attention. A query's entries, each followed by the rest of its block, make a row of indices. An index
 * holds a key that the query sees, or is a hole. A block that is far longer than all that the query sees is cut
 * short, so that the work follows the keys and not the capacity. Without entries, the indices are the keys that
 * the query sees. */
#ifndef RAPT_PLAN_CHOSEN_H
#define RAPT_PLAN_CHOSEN_H

#include "plan/mask.h"

/* Of one query and KV head. */
typedef struct rapt_choice {
    const char *entries;
    rapt_range seen;
    int32_t block; /* the indices of an entry. If it is cut, only entry 0 has a key that the query sees */
    rapt_divisor by_block;
    int32_t last_entry, tree_start;
    uint64_t tree;
} rapt_choice;

RAPT_SHARED int rapt_chosen_count(const rapt_attention *p, const rapt_choice *c) {
    return p->chosen.entries.dtype ? p->chosen.count * c->block : c->seen.end - c->seen.begin;
}

/* For a sequence with keys. */
RAPT_SHARED rapt_choice rapt_choice_of(const rapt_attention *p, const rapt_sequence *s, int i, int kv_head) {
    const rapt_range seen = rapt_visible(p, s, i, i);
    const int reach_log2 = rapt_ceil_log2(seen.end), block = rapt_min(p->chosen.block, 1 << reach_log2);
    const rapt_divisor by_reach = {1, (uint32_t)reach_log2};
    const rapt_choice c = {rapt_at(&p->chosen.entries, s->index, s->q_start + i, kv_head),
                           seen,
                           block,
                           block < p->chosen.block ? by_reach : p->chosen.by_block,
                           rapt_divide(s->k_len - 1, p->chosen.by_block),
                           rapt_tree_start(p, s),
                           rapt_tree_bits(p, s, i, i)};
    return c;
}

RAPT_SHARED const char *rapt_entry_address(const rapt_attention *p, const rapt_choice *c, int index) {
    return c->entries + rapt_divide(index, c->by_block) * p->chosen.step;
}

RAPT_SHARED int64_t rapt_entry_at(const rapt_attention *p, const rapt_choice *c, int index) {
    const char *at = rapt_entry_address(p, c, index);
    return p->chosen.entries.dtype == RAPT_INT64 ? *(const int64_t *)at : *(const int32_t *)at;
}

RAPT_SHARED bool rapt_entry_is_legal(const rapt_choice *c, int64_t entry, rapt_fault *fault) {
    return entry < 0 || rapt_within(fault, RAPT_FAULT_KEY_INDEX, entry, 0, c->last_entry);
}

/* -1 for a hole, which an illegal entry is too. */
RAPT_SHARED int rapt_chosen_key(const rapt_attention *p, const rapt_choice *c, int64_t entry, int index) {
    const bool is_legal = (uint64_t)entry <= (uint64_t)c->last_entry;
    const int key = ((is_legal ? (int)entry : 0) - rapt_divide(index, c->by_block)) * c->block + index;
    const bool is_seen = is_legal & (key >= c->seen.begin) & (key < c->seen.end);
    const int seen = is_seen ? key : -1;
    return p->tree.width && !rapt_tree_shows(c->tree_start, c->tree, seen) ? -1 : seen;
}

#endif
