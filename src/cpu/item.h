/* The unit of work of softmax attention: softmax.c cuts a problem into items, and prefill.c or decode.c runs
 * each. */
#ifndef RAPT_CPU_ITEM_H
#define RAPT_CPU_ITEM_H

#include "cpu/isa.h"
#include "cpu/prefetch.h"
#include "plan/bias.h"
#include "plan/chosen.h"
#include "plan/host_rows.h"

#include <stdatomic.h>

enum {
    RAPT_CPU_ROWS = 256,       /* the most rows, over all its heads, that an item has */
    RAPT_CPU_MOST_ROWS = 1024, /* unless a large prefill has enough items without that limit */
    RAPT_CPU_STREAM_HEADS = 32,
    RAPT_CPU_TILE_KEYS = 96,                       /* keys widened at a time for the panels */
    RAPT_CPU_MATRIX_KEYS = 2 * RAPT_CPU_TILE_KEYS, /* or packed for a matrix unit */
    /* Rows of a widened tile are a cache line longer than needed, or a column would fall into few cache sets.
     */
    RAPT_CPU_TILE_SKEW = 16
};

/* The keys before `end` are attended to in another problem, whose tokens from `first_token` on are these. */
typedef struct rapt_cpu_prefix {
    const rapt_attention *problem;
    int end, first_token;
} rapt_cpu_prefix;

/* The rows of a KV head are its sequence's queries with the group's heads innermost: row r is query r / group.
 * In sparse attention an item has one query, and its `keys` are indices. */
typedef struct rapt_cpu_item {
    rapt_sequence sequence;
    rapt_range kv_heads, rows, keys;
    rapt_cpu_prefix prefix;
    int tree_start;
    uint64_t tree; /* of all the sequence's queries: what it hides may hold anything, and is not read */
    rapt_choice choice;
    /* Where the keys are split: [heads][rows][dim_v + 2] floats for the unscaled output, maximum and sum.
     * The splits of a split follow each other in memory. Otherwise null. */
    float *partial;
    int split, splits;
} rapt_cpu_item;

/* Hands out each item once, in order. */
typedef struct rapt_cpu_queue {
    const rapt_cpu_item *items;
    int64_t count;
    atomic_int_fast64_t next;
} rapt_cpu_queue;

/* Null when none is left. */
static inline const rapt_cpu_item *rapt_cpu_take(rapt_cpu_queue *queue) {
    const int64_t index = queue->next++;
    return index < queue->count ? &queue->items[index] : NULL;
}

/* A worker's memory. */
typedef struct rapt_cpu_scratch {
    float *q, *o;   /* an item's rows of the head size, rounded up to a panel's width */
    float *k, *v;   /* a packed tile of either kind, skewed */
    float *weights; /* of a tile, for a panel or for all the rows of a stream and its qv */
    float *rows;    /* a panel of q or o, before or after it is transposed */
} rapt_cpu_scratch;

static inline int rapt_length(rapt_range range) {
    return range.end - range.begin;
}

/* The key at an index of the item, or -1 if it is not to be read. */
static inline int rapt_cpu_key(const rapt_attention *p, const rapt_cpu_item *item, int index) {
    if (index < item->keys.begin || index >= item->keys.end)
        return -1;
    const int key = p->chosen.block
                        ? rapt_chosen_key(p, &item->choice, rapt_entry_at(p, &item->choice, index), index)
                    : rapt_tree_shows(item->tree_start, item->tree, index) ? index
                                                                           : -1;
    if (!rapt_has_bias(p) || key < 0)
        return key;
    const rapt_range queries = {item->rows.begin / p->group, rapt_ceil_div(item->rows.end, p->group)},
                     heads = {item->kv_heads.begin * p->group, item->kv_heads.end * p->group};
    return rapt_bias_shows(p, &item->sequence, queries, heads, key) ? key : -1;
}

/* Prefetches the first line of each row. In a loop this short their misses in the TLB overlap; among the
 * prefetches of whole rows they would come one by one. */
static inline void rapt_cpu_touch_rows(const char *const *k, const char *const *v, int count) {
    for (int j = 0; j < count; j++)
        rapt_prefetch_row(k[j], 1), rapt_prefetch_row(v[j], 1);
}

static inline bool rapt_cpu_is_bfloat(const rapt_attention *p) {
    return p->cache.k.rows.dtype == RAPT_BFLOAT16 && p->cache.v.rows.dtype == RAPT_BFLOAT16;
}

/* Null unless it takes this problem's prefill. */
static inline const rapt_matrix_unit *rapt_cpu_matrix_unit(const rapt_attention *p, const rapt_isa *isa) {
    return rapt_cpu_is_bfloat(p) && !p->keys_are_values ? isa->matrix : NULL;
}

/* With qv, a query is q and then qv, and a key is K's row and then V's. */
static inline int rapt_cpu_depth(const rapt_attention *p) {
    return p->cache.dim + (p->qv.dtype ? p->cache.dim_v : 0);
}

/* A row of any type. */
static inline const char *rapt_cpu_zeros(void) {
    static const float zeros[RAPT_MAX_HEAD_SIZE];
    return (const char *)zeros;
}

#endif
