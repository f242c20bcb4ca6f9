/* How the persistent prefill kernel cuts a batch into items, which its blocks take in order.
 *
 * An item is a tile of queries for a pack of query heads that share a KV head, with all the keys that they see
 * or, where there are too few items to fill the GPU, one split of those keys.
 *
 * Under batch invariance the splits are the chunks of key_chunks.h. Either the blocks share out an item's
 * chunks, or one block takes them one after another: the bits are the same. */
#ifndef RAPT_PLAN_SCHEDULE_PREFILL_H
#define RAPT_PLAN_SCHEDULE_PREFILL_H

#include "plan/arguments.h"
#include "plan/schedule/key_chunks.h"

enum { RAPT_MIN_SPLIT_TILES = 4, RAPT_SUBTILE_ROWS = 64, RAPT_WARP_ROWS = 16 };

typedef struct rapt_tiling {
    int32_t pack_heads, packs;  /* packs * pack_heads is H */
    int32_t queries, keys;      /* of a tile */
    int32_t key_alignment;      /* a tile starts at a position that is a multiple of this */
    int32_t cached_keys;        /* how many keys of one head stay in L2 */
    int32_t last_section_items; /* at least, in a prompt, so that its long items do not start last */
    int32_t most_splits;        /* of all split items together */
    int32_t blocks;
    /* The rows of partial results that split items may leave. Under batch invariance each block's own follow
     * them, in `own_floats`, for what it has merged of an item's chunks so far. */
    int32_t split_rows, own_floats;
} rapt_tiling;

/* The divisor of the group that needs the fewest tiles for `q_len` queries; of equals the largest, whose tiles
 * span the fewest queries and so waste the least on the diagonal. A tile is `subtiles` subtiles of
 * `subtile_rows` rows.
 */
static inline int rapt_pack_heads(int group, int q_len, int subtile_rows, int subtiles) {
    int best = 1;
    int64_t fewest = INT64_MAX;
    for (int heads = 1; heads <= rapt_min(group, subtile_rows); heads++) {
        if (group % heads)
            continue;
        const int64_t tiles = (int64_t)(group / heads) * rapt_ceil_div(q_len, subtile_rows / heads * subtiles);
        if (tiles <= fewest) {
            fewest = tiles;
            best = heads;
        }
    }
    return best;
}

/* Over a small cache, whether two blocks take an item together, so that each expands only half of its keys.
 * That wastes a block on a sequence with few rows, so most tokens must be those of long ones. */
static inline bool rapt_pairs_blocks(const rapt_attention *p, int blocks) {
    enum { LEAST_ROWS = 8 * RAPT_SUBTILE_ROWS };
    const int64_t tokens = rapt_total_tokens(&p->queries, p->batch);
    const int64_t typical = 2 * (int64_t)p->max_q_len >= tokens ? p->max_q_len : tokens / p->batch;
    return !p->batch_invariant && blocks > 1 && typical * p->group >= LEAST_ROWS;
}

/* The largest box of a copy by TMA that fits both a tile and a page a whole number of times, or 0. The swizzle
 * needs a multiple of 8. */
static inline int rapt_box_keys(const rapt_attention *p, int tile_keys) {
    /* Under batch invariance the tiles start where the padding ends, which may be inside a box. */
    int keys = p->batch_invariant && p->table.width && p->leftpad.width ? 0 : tile_keys;
    while (p->table.width && keys && (tile_keys % keys || p->cache.page_size % keys))
        keys -= 8;
    return keys;
}

/* One axis for the pages and the heads of K or V, in steps of their strides' common divisor. */
typedef struct rapt_joint_axis {
    int64_t size, stride;
    int32_t page, head; /* in steps */
} rapt_joint_axis;

static inline rapt_joint_axis rapt_joint_axis_of(const rapt_cache *c, const rapt_view *rows) {
    int64_t stride = rows->outer;
    for (int64_t other = rows->head, rest; other; stride = other, other = rest)
        rest = stride % other;
    stride = stride ? stride : RAPT_VECTOR_BYTES;
    const int64_t page = rows->outer / stride, head = rows->head / stride;
    const rapt_joint_axis axis = {(c->pages - 1) * page + (c->kv_heads - 1) * head + 1, stride, (int)page,
                                  (int)head};
    return axis;
}

/* What a warp keeps of an item between its chunks: its lanes' accumulators, maxima and sums. */
RAPT_SHARED int rapt_warp_floats(int columns) {
    return RAPT_WARP_ROWS * (columns + 8);
}

/* `columns` are those of the kernel's accumulators. */
static inline rapt_tiling rapt_tiling_of(const rapt_gpu_attention *a, const rapt_route *r, int blocks,
                                         int subtiles, int keys, int box_keys, int columns) {
    enum { LEAST_SPLIT_BYTES = RAPT_MIB };
    const rapt_attention *p = &a->p;
    const int heads = rapt_pack_heads(p->group, p->max_q_len, RAPT_SUBTILE_ROWS, subtiles);
    const int bytes = (int)(a->partials.heads - a->partials.columns), row_bytes = (int)a->partials.column_step;
    rapt_tiling t = {
        heads,
        p->heads / heads,
        RAPT_SUBTILE_ROWS / heads * subtiles,
        keys,
        p->table.width && box_keys ? box_keys : 1,
        r->cached_bytes / rapt_row_bytes(&p->cache.k, p->cache.dim + p->cache.dim_v),
        2 * blocks,
        rapt_min(blocks, rapt_min(bytes / row_bytes, RAPT_MAX_SPLIT_ROWS) / (subtiles * RAPT_SUBTILE_ROWS)),
        blocks,
        rapt_min(bytes / row_bytes, RAPT_MAX_SPLIT_ROWS)};
    if (!p->batch_invariant)
        return t;
    const int rows = p->max_q_len <= t.queries / subtiles ? p->max_q_len * heads : subtiles * RAPT_SUBTILE_ROWS;
    t.own_floats = rapt_ceil_div(rapt_max(rows, 1), RAPT_WARP_ROWS) * rapt_warp_floats(columns);
    const int own_bytes = t.own_floats * (int)sizeof(float);
    t.most_splits = t.blocks = rapt_min(blocks, (bytes - LEAST_SPLIT_BYTES) / own_bytes);
    t.split_rows = rapt_min((bytes - t.blocks * own_bytes) / row_bytes, RAPT_MAX_SPLIT_ROWS);
    return t;
}

/* Of the partial result of each of a sequence's splits. */
RAPT_SHARED int rapt_split_rows(const rapt_tiling *t, const rapt_sequence *s, int subtiles) {
    return s->q_len * subtiles <= t->queries ? rapt_round_up(s->q_len * t->pack_heads, 4)
                                             : subtiles * RAPT_SUBTILE_ROWS;
}

/* A sequence before any split. */
typedef struct rapt_cost {
    int32_t items;
    int32_t key_tiles; /* of its longest item, roughly */
} rapt_cost;

RAPT_SHARED rapt_cost rapt_cost_of(const rapt_attention *p, const rapt_tiling *t, const rapt_sequence *s,
                                   int short_len) {
    const rapt_range keys = rapt_visible(p, s, rapt_max(s->q_len - t->queries, 0), s->q_len - 1);
    rapt_cost cost;
    cost.items = s->k_len && s->q_len > short_len ? rapt_ceil_div(s->q_len, t->queries) * t->packs : 0;
    cost.key_tiles = rapt_ceil_div(keys.end - keys.begin, t->keys);
    return cost;
}

/* Into how many splits a sequence's items are split, where `total` is the batch's sum of items times key tiles.
 * Rounding down keeps the splits of the whole batch within most_splits. One block combines an item's splits,
 * each at about half the cost of a tile, so more than sqrt(2 tiles) of them would lose time. */
RAPT_SHARED int rapt_splits_of(const rapt_tiling *t, rapt_cost cost, int64_t total) {
    const int64_t share = (int64_t)cost.key_tiles * t->most_splits;
    int splits = 1;
    while (cost.items && (splits + 1) * total <= share &&
           (splits + 1) * RAPT_MIN_SPLIT_TILES <= cost.key_tiles && splits * splits < 2 * cost.key_tiles)
        splits++;
    return splits;
}

typedef struct rapt_item {
    int32_t first_query, first_head, kv_head;
    int32_t split;
    int32_t first_key; /* of its first tile; negative if alignment puts that in the left padding */
    int32_t tiles;     /* at least one, even if it sees no key */
    rapt_range keys;   /* that any of its queries sees; empty if none lies in this split */
    rapt_range common; /* that all of them see */
    int32_t number;    /* among its sequence's items */
} rapt_item;

/* A sequence's items come in sections of as many KV heads as stay in L2. Within a section the last queries come
 * first, because under a causal mask they take the longest. The splits of an item are neighbours, unless they
 * are chunks. */
RAPT_SHARED void rapt_place_item(const rapt_attention *p, const rapt_tiling *t, const rapt_sequence *s,
                                 int splits, int index, rapt_item *item) {
    const int query_tiles = rapt_ceil_div(s->q_len, t->queries);
    /* The last chunks are the longest, so they come first. */
    const int divisor = p->batch_invariant ? query_tiles * t->packs : splits, quotient = index / divisor,
              rest = index - quotient * divisor;
    item->split = p->batch_invariant ? splits - 1 - quotient : rest;
    item->number = index = p->batch_invariant ? rest : quotient;
    const int section_heads = rapt_min(rapt_max(t->cached_keys / s->k_len, 1), p->cache.kv_heads);
    const int section_packs = section_heads * (p->group / t->pack_heads);
    const int least_packs =
        2 * (int64_t)s->q_len > s->k_len ? rapt_ceil_div(t->last_section_items, query_tiles) : 0;
    const int last_pack = least_packs > section_packs ? rapt_max(t->packs - least_packs, 0) : t->packs;
    const bool is_last = index >= last_pack * query_tiles;
    const int first_pack = is_last ? last_pack : index / (section_packs * query_tiles) * section_packs;
    const int packs = is_last ? t->packs - last_pack : rapt_min(section_packs, last_pack - first_pack);
    index -= first_pack * query_tiles;
    item->first_head = (first_pack + index % packs) * t->pack_heads;
    item->kv_head = item->first_head / p->group;
    item->first_query = (query_tiles - 1 - index / packs) * t->queries;
}

/* Fills in the rest of a placed item. Under batch invariance, one that has no `splits` is the turn-th of its
 * own chunks. Gives how many turns it takes. */
RAPT_SHARED int rapt_bound_item(const rapt_attention *p, const rapt_tiling *t, const rapt_sequence *s,
                                int splits, int turn, int tile_keys, rapt_item *item) {
    const int first = item->first_query, last = rapt_min(first + t->queries, s->q_len) - 1;
    const rapt_range keys = rapt_visible(p, s, first, last);
    int origin = 0, begin, end, turns = 1;
    if (p->batch_invariant) {
        const rapt_range chunks =
            rapt_chunks_of(splits > 1 ? rapt_visible(p, s, 0, s->q_len - 1) : keys, tile_keys);
        const int chunk = chunks.begin + item->split + turn;
        turns = splits > 1 ? 1 : chunks.end - chunks.begin;
        begin = rapt_max(rapt_first_tile_of_chunk(chunk), keys.begin / tile_keys);
        end = keys.begin < keys.end
                  ? rapt_min(rapt_first_tile_of_chunk(chunk + 1), rapt_ceil_div(keys.end, tile_keys))
                  : 0;
    } else {
        /* Where packed keys start depends on the neighbours. */
        origin = keys.begin - ((p->key_offsets.width ? 0 : s->k_start) + keys.begin) % t->key_alignment;
        const int tiles = keys.begin < keys.end ? rapt_ceil_div(keys.end - origin, tile_keys) : 0;
        begin = tiles * item->split / splits, end = tiles * (item->split + 1) / splits;
    }
    item->first_key = origin + begin * tile_keys;
    item->tiles = rapt_max(end - begin, 1);
    item->keys.begin = begin < end ? keys.begin : 0;
    item->keys.end = begin < end ? keys.end : 0;
    item->common = rapt_common_keys(p, s, first, last);
    item->common.end = begin < end ? item->common.end : 0;
    return turns;
}

#endif
