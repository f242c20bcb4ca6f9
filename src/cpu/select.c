/* Choosing keys. An item is a few queries of a sequence, over all its keys or a split of them. A panel of keys,
 * one in each lane, is packed once for all of those queries' heads. A query has a list, or one for each head.
 */
#include "base/error.h"
#include "cpu/operators.h"
#include "cpu/prefetch.h"
#include "cpu/rows.h"
#include "cpu/threads.h"
#include "plan/score_order.h"

#include <stdlib.h>

enum {
    ITEM_ROWS = 512, /* queries times heads */
    MOST_QUERIES = 16,
    ITEMS_PER_WORKER = 4,
    LEAST_SPLIT = 1024, /* keys */
    LEAST_ROOM = 256,
    NEAR_KEYS = 8
};

typedef struct candidate {
    uint32_t score;
    int32_t key;
} candidate;

/* The best keys so far and some more, in ascending position. A later key must beat the bar. */
typedef struct list {
    candidate *all;
    int length;
    uint32_t bar;
    uint32_t so_far; /* the best score in the block that is being read */
} list;

typedef struct job {
    const rapt_selecting *p;
    const rapt_simd *simd;
    int heads, dim;        /* padded */
    int queries, splits;   /* of an item, and items for each group of queries */
    int choosers;          /* lists of a query */
    int count, room;       /* of a list: the keys that their scores choose, and all that it can hold */
    rapt_indices firsts;   /* each sequence's first group */
    candidate *candidates; /* for each worker, or if there are splits for each item */
    list *lists;
    float *scratch;
    size_t scratch_floats;
} job;

/* Finds the count-th score a byte at a time. */
static void keep_best(list *l, int count) {
    if (l->length <= count)
        return;
    uint32_t bar = 0, known = 0;
    for (int shift = 24; shift >= 0; shift -= 8) {
        int bins[256] = {0};
        for (int i = 0; i < l->length; i++)
            bins[l->all[i].score >> shift & 255] += (l->all[i].score & known) == bar;
        uint32_t digit = 255;
        while (count > bins[digit])
            count -= bins[digit--];
        bar |= digit << shift, known |= 255u << shift;
    }
    int kept = 0;
    for (int i = 0; i < l->length; i++) {
        const candidate c = l->all[kept] = l->all[i];
        kept += c.score > bar || (c.score == bar && count-- > 0);
    }
    l->length = kept, l->bar = bar;
}

static void offer(const job *j, list *l, candidate c) {
    if (c.score > l->bar)
        l->all[l->length++] = c;
    if (l->length == j->room)
        keep_best(l, j->count);
}

typedef struct group {
    rapt_sequence s;
    int first, count; /* of its queries */
} group;

static group group_at(const job *j, int index) {
    const int b = rapt_owner_of(&j->firsts, j->p->attention.batch, index);
    const rapt_sequence s = rapt_sequence_at(&j->p->attention, b);
    const int first = (index - (int)rapt_index(&j->firsts, b, 0)) * j->queries;
    return (group){s, first, rapt_min(j->queries, s.q_len - first)};
}

/* The blocks that query i of the group sees. */
static int blocks_seen(const job *j, const group *g, int i) {
    return rapt_ceil_div(rapt_visible(&j->p->attention, &g->s, g->first + i, g->first + i).end, j->p->block);
}

/* The end of the keys that compete for it. */
static int contested_keys(const job *j, const group *g, int i) {
    const int blocks = j->count ? rapt_max(blocks_seen(j, g, i) - j->p->keep_last, 0) : 0;
    return rapt_min(blocks * j->p->block,
                    rapt_visible(&j->p->attention, &g->s, g->first + i, g->first + i).end);
}

static void emit(const job *j, const group *g, int which, list *l) {
    const rapt_attention *a = &j->p->attention;
    const int i = which / j->choosers, blocks = blocks_seen(j, g, i);
    int32_t *out = (int32_t *)rapt_at(&a->out, g->s.index, g->s.q_start + g->first + i, which % j->choosers);
    keep_best(l, j->count);
    for (int n = 0; n < l->length; n++)
        *out++ = l->all[n].key;
    for (int block = rapt_max(blocks - j->p->keep_last, 0); block < blocks; block++)
        *out++ = block;
    if (j->p->open_group && rapt_tokens_seen(a, &g->s, g->first + i) % a->key_ratio)
        *out = blocks;
}

/* Takes the scores of `keys`, the last of whose blocks ends at `end` or later. */
static void offer_panel(const job *j, list *l, const float *scores, rapt_range keys, int end) {
    const int block = j->p->block;
    for (int key = keys.begin; block == 1 && key < keys.end; key++)
        offer(j, l, (candidate){rapt_ordered_score(scores[key - keys.begin]), key});
    for (int key = keys.begin; block > 1 && key < keys.end;) {
        const int number = key / block, block_end = rapt_min((number + 1) * block, end);
        uint32_t best = l->so_far;
        for (const int last = rapt_min(block_end, keys.end); key < last; key++) {
            const uint32_t score = rapt_ordered_score(scores[key - keys.begin]);
            best = score > best ? score : best;
        }
        l->so_far = key < block_end ? best : RAPT_SCORE_NONE;
        if (key == block_end)
            offer(j, l, (candidate){best, number});
    }
}

static void pack_keys(const job *j, const rapt_sequence *s, rapt_range keys, float *rows, float *panel) {
    const rapt_attention *a = &j->p->attention;
    const rapt_cache *c = &a->cache;
    for (int n = 0, key = keys.begin; n < j->simd->panel && key < keys.end; n++, key++) {
        if (key + NEAR_KEYS < keys.end)
            rapt_prefetch_row(rapt_cached(a, &c->k.rows, s, key + NEAR_KEYS, 0), rapt_row_bytes(&c->k, c->dim));
        j->simd->widen(rows + n * j->dim, rapt_cached(a, &c->k.rows, s, key, 0), c->k.rows.dtype, c->dim);
        rapt_cpu_scale_row(j->simd, rows + n * j->dim, c->dim, &c->k.scales,
                           rapt_cached_scales(a, &c->k.scales, s, key, 0));
    }
    j->simd->transpose(panel, j->simd->panel, rows, j->dim, j->simd->panel, j->dim);
}

static void run_item(const void *data, int64_t index, int worker) {
    const job *j = data;
    const rapt_attention *a = &j->p->attention;
    const group g = group_at(j, (int)(index / j->splits));
    const int width = j->simd->panel;
    const ptrdiff_t heads = j->heads, first_list = (j->splits > 1 ? index : worker) * j->queries * j->choosers;
    float *rows = memset(j->scratch + (size_t)worker * j->scratch_floats, 0, j->scratch_floats * sizeof(float));
    float *panel = rows + width * j->dim, *products = panel + width * j->dim, *q = products + heads * width,
          *weights = q + j->queries * heads * j->dim;
    list *lists = j->lists + first_list;
    for (int i = 0; i < g.count * j->choosers; i++)
        lists[i] = (list){j->candidates + (first_list + i) * j->room, 0, RAPT_SCORE_NONE, RAPT_SCORE_NONE};
    int ends[MOST_QUERIES];
    for (int i = 0; i < g.count; i++) {
        ends[i] = contested_keys(j, &g, i);
        for (int h = 0, token = g.s.q_start + g.first + i; h < a->heads; h++) {
            j->simd->widen(q + (i * heads + h) * j->dim, rapt_at(&a->q, g.s.index, token, h), a->q.dtype,
                           a->cache.dim);
            if (j->p->weights.dtype)
                weights[i * heads + h] = *rapt_float_at(&j->p->weights, g.s.index, token, h);
        }
    }
    const int most = contested_keys(j, &g, g.count - 1), block = j->p->block;
    const int64_t blocks = rapt_ceil_div(most, block), split = index % j->splits;
    rapt_range keys = {(int)(blocks * split / j->splits) * block,
                       rapt_min((int)(blocks * (split + 1) / j->splits) * block, most)};
    for (; keys.begin < keys.end; keys.begin += width) {
        pack_keys(j, &g.s, keys, rows, panel);
        for (int i = 0; i < g.count; i++) {
            const rapt_range own = {keys.begin, rapt_min(rapt_min(ends[i], keys.end), keys.begin + width)};
            float sums[RAPT_MAX_PANEL];
            j->simd->product(products, q + i * heads * j->dim, j->dim, 1, j->heads, panel, a->cache.dim, NULL);
            if (j->p->weights.dtype)
                j->simd->rectified_sum(sums, products, weights + i * heads, a->heads);
            for (int h = 0; h < j->choosers; h++)
                offer_panel(j, &lists[i * j->choosers + h], j->p->weights.dtype ? sums : products + h * width,
                            own, ends[i]);
        }
    }
    for (int i = 0; i < g.count * j->choosers; i++)
        j->splits > 1 ? keep_best(&lists[i], j->count) : emit(j, &g, i, &lists[i]);
}

static void join_splits(const void *data, int64_t index, int worker) {
    const job *j = data;
    const group g = group_at(j, (int)index);
    const ptrdiff_t of_item = j->queries * j->choosers;
    (void)worker;
    for (int i = 0; i < g.count * j->choosers; i++) {
        list *first = j->lists + index * j->splits * of_item + i;
        for (int split = 1; split < j->splits; split++)
            for (int n = 0; n < first[split * of_item].length; n++)
                offer(j, first, first[split * of_item].all[n]);
        emit(j, &g, i, first);
    }
}

rapt_status rapt_cpu_select_keys(const rapt_problem *problem, const rapt_isa *isa, const rapt_exec *exec) {
    const rapt_selecting *p = &problem->selecting;
    const rapt_attention *a = &p->attention;
    const int workers = rapt_worker_count(exec);
    int32_t *firsts = malloc(((size_t)a->batch + 1) * sizeof *firsts), groups = 0, longest = 0;
    job j = {p,
             isa->simd,
             rapt_round_up(a->heads, 2),
             rapt_round_up(a->cache.dim, RAPT_MAX_PANEL),
             rapt_max(rapt_min(rapt_min(ITEM_ROWS / a->heads, MOST_QUERIES), a->max_q_len), 1),
             .choosers = rapt_choosers(p),
             .count = p->count - p->keep_last,
             .room = p->count + rapt_max(p->count, LEAST_ROOM),
             .firsts = {(char *)firsts, sizeof *firsts, 0, sizeof *firsts}};
    for (int b = 0; firsts && b < a->batch; b++) {
        const rapt_sequence s = rapt_sequence_at(a, b);
        firsts[b] = groups, groups += rapt_ceil_div(s.q_len, j.queries), longest = rapt_max(longest, s.k_len);
    }
    const int wanted = workers > 1 ? rapt_ceil_div(workers * ITEMS_PER_WORKER, rapt_max(groups, 1)) : 1;
    j.splits = groups ? rapt_max(rapt_min(wanted, longest / LEAST_SPLIT), 1) : 1;
    j.scratch_floats = (2 * (size_t)j.dim + (size_t)j.heads) * RAPT_MAX_PANEL +
                       (size_t)j.queries * (size_t)j.heads * ((size_t)j.dim + 16);
    const size_t lists =
        (size_t)(j.splits > 1 ? groups * j.splits : workers) * (size_t)j.queries * (size_t)j.choosers;
    j.scratch = aligned_alloc(64, (size_t)workers * j.scratch_floats * sizeof(float));
    j.candidates = malloc(lists * (size_t)j.room * sizeof *j.candidates);
    j.lists = malloc(lists * sizeof *j.lists);
    const bool has_memory = firsts && j.scratch && j.candidates && j.lists;
    if (has_memory) {
        rapt_count_launch(&isa->kernels->select_keys);
        rapt_clear_selections(p);
        rapt_run_tasks(exec, workers, (int64_t)groups * j.splits, run_item, &j);
        rapt_run_tasks(exec, workers, j.splits > 1 ? groups : 0, join_splits, &j);
    }
    free(firsts), free(j.scratch), free(j.candidates), free(j.lists);
    return has_memory ? RAPT_OK : rapt_fail(RAPT_ERROR_RUNTIME, "could not allocate scratch memory");
}
