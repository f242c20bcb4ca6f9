/* What the decode and wide kernels read about a sequence or a group, and about its rows. */
#ifndef RAPT_PLAN_SCHEDULE_ENTRY_H
#define RAPT_PLAN_SCHEDULE_ENTRY_H

#include "plan/arguments.h"
#include "plan/prefix.h"

/* A block, as its scheduler sees it. */
typedef struct rapt_block {
    const rapt_gpu_attention *a;
    const rapt_decode_schedule *d;
    const rapt_prefix_plan *plan; /* or null */
    rapt_split_record *records;   /* its own */
    int32_t tile_keys;
    int32_t worker, member; /* which of its worker's blocks it is */
    bool takes_long;        /* the sequences with more than `short_len` queries, and not the others */
} rapt_block;

/* An entry of the batch: a sequence, or after the last of those a group with a shared prefix. */
typedef struct rapt_entry {
    rapt_decode_work work;
    rapt_sequence s; /* of a group, its first member */
    rapt_range keys;
    rapt_range hole;         /* of a member, the keys that it leaves to its group */
    int32_t first_token;     /* of a group's or a member's results, which are to be merged */
    rapt_prefix_group group; /* without members for a sequence */
} rapt_entry;

RAPT_SHARED int rapt_entry_count(const rapt_block *b) {
    return b->a->p.batch + (b->plan ? b->plan->groups : 0);
}

RAPT_SHARED rapt_entry rapt_entry_of(const rapt_block *b, int index) {
    const rapt_attention *p = &b->a->p;
    const bool is_group = b->plan && index >= p->batch;
    rapt_entry e = {0};
    rapt_fault unused;
    if (is_group) {
        e.group = b->plan->group[index - p->batch];
        e.first_token = e.group.first_token;
        index = e.group.leader;
    } else if (b->plan && index < RAPT_MAX_PREFIX_BATCH) {
        e.hole = b->plan->of_sequence[index].keys, e.first_token = b->plan->of_sequence[index].first_token;
    }
    rapt_resolve(p, index, &e.s, &unused);
    e.keys = is_group ? e.group.keys : rapt_visible(p, &e.s, 0, e.s.q_len - 1);
    const bool is_taken = e.s.k_len && (e.s.q_len > b->a->short_len) == b->takes_long;
    const int tokens = is_group ? e.group.members * e.group.q_len : is_taken ? e.s.q_len : 0;
    e.work = rapt_decode_work_of(tokens * p->group, e.keys.begin, e.keys.end - (e.hole.end - e.hole.begin),
                                 b->tile_keys);
    return e;
}

/* The key that lies `key` keys along if the hole is closed. */
RAPT_SHARED int rapt_key_past_hole(const rapt_entry *e, int key) {
    return key + (key >= e->hole.begin ? e->hole.end - e->hole.begin : 0);
}

/* Whether any of the entry's rows sees a key; `tree` is that of all the sequence's queries. */
RAPT_SHARED bool rapt_is_read(const rapt_attention *p, const rapt_entry *e, uint64_t tree, int key) {
    return key >= e->keys.begin && key < e->keys.end &&
           (!p->tree.width || e->group.members || rapt_tree_shows(rapt_tree_start(p, &e->s), tree, key));
}

/* The tiles that a work tile of a sequence's rows needs; at least one, so that they get a result. */
RAPT_SHARED rapt_decode_work rapt_work_of_rows(const rapt_block *b, const rapt_entry *e, int first_row) {
    const int last = rapt_min(rapt_divide(first_row + (1 << b->d->rows_log2) - 1, b->a->group), e->s.q_len - 1);
    const rapt_range keys = rapt_visible(&b->a->p, &e->s, rapt_divide(first_row, b->a->group), last);
    return rapt_decode_work_of(e->work.rows, keys.begin, rapt_max(keys.end, keys.begin + 1), b->tile_keys);
}

/* In stream-K. The areas of a worker's blocks lie apart, so that those of neighbouring workers lie together. */
RAPT_SHARED rapt_splits rapt_splits_of_block(const rapt_block *b, const rapt_share *share, int64_t origin,
                                             int tiles) {
    return rapt_splits_in_share(share, origin, tiles, b->member * b->d->workers + b->worker, b->d->area_rows);
}

typedef struct rapt_entry_row {
    rapt_sequence s;
    int32_t query, head;
    int32_t token; /* among the results that are to be merged */
} rapt_entry_row;

/* The rows of a group are its members', each with room for the longest one's queries. */
RAPT_SHARED rapt_entry_row rapt_row_of_entry(const rapt_gpu_attention *a, const rapt_prefix_plan *plan,
                                             const rapt_entry *e, int kv_head, int index) {
    const rapt_query_row at = rapt_query_of_row(a, kv_head, index);
    rapt_entry_row row = {e->s, at.query, at.head, e->first_token + at.query};
    if (plan && e->group.members) {
        const int member = (int)((unsigned)row.query / (unsigned)e->group.q_len);
        const rapt_member_queries m = plan->members[e->group.first_member + member];
        row.s.index = m.index, row.s.q_start = m.q_start, row.s.q_len = m.q_len, row.s.k_len = m.k_len;
        row.query -= member * e->group.q_len;
    }
    return row;
}

RAPT_SHARED char *rapt_row_in(const rapt_view *view, rapt_entry_row row) {
    return rapt_at(view, row.s.index, row.s.q_start + row.query, row.head);
}

#endif
