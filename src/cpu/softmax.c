/* Cuts a problem into items, runs them on the workers, and combines the items whose keys were split. */
#include "base/error.h"
#include "cpu/decode.h"
#include "cpu/operators.h"
#include "cpu/prefill.h"
#include "cpu/prefix.h"
#include "cpu/rows.h"
#include "cpu/threads.h"
#include "plan/combine.h"

#include <stdlib.h>

enum {
    /* An item that costs more than such a share of a worker's load is split. A prefill's partial results are
       large. */
    STREAMS_PER_WORKER = 4,
    PANELS_PER_WORKER = 2,
    TALL_ITEMS_PER_WORKER = 4, /* that must remain when items grow past RAPT_CPU_ROWS */
    MIN_SPLIT_KEYS = 128,
    READ_COST = 4 /* reading a key costs about as much as this many rows' arithmetic on it */
};

typedef struct job {
    const rapt_attention *p;
    const rapt_isa *isa;
    const rapt_cpu_prefix *prefixes; /* of each sequence, or null */
    int workers;
    double load; /* the cost of a worker's share; 0 splits nothing */
    int item_rows;

    /* A pass over the batch counts these. With `items` set it fills them in too. */
    double cost;
    int64_t count, partial_floats;
    rapt_cpu_item *items;
    float *partials;

    float *scratch;
    rapt_cpu_queue *queue;
} job;

/* That read the same keys. */
static int rows_together(const rapt_attention *p, const rapt_sequence *s) {
    return (p->chosen.block ? 1 : s->q_len) * p->group;
}

/* Under batch invariance, a token's kernel may not depend on how many come with it. */
static bool is_streamed(const rapt_attention *p, const rapt_sequence *s) {
    return rows_together(p, s) <= RAPT_STREAM_ROWS && (!p->batch_invariant || p->chosen.block) &&
           !p->keys_are_values;
}

static int partial_size(const rapt_attention *p, const rapt_cpu_item *item) {
    return rapt_length(item->kv_heads) * rapt_length(item->rows) * (rapt_out_dim(p) + 2);
}

static double cost_of(const rapt_cpu_item *item) {
    return (double)rapt_length(item->kv_heads) * (rapt_length(item->rows) + READ_COST) *
           rapt_length(item->keys);
}

/* The costliest first, so that the workers end together. Equal ones take the sequences in turn: threads that
 * first touch neighbouring pages of a new output may contend for them. */
static int compare_items(const void *first, const void *second) {
    const rapt_cpu_item *a = first, *b = second;
    const double difference = cost_of(b) - cost_of(a);
    if (difference != 0)
        return difference > 0 ? 1 : -1;
    return a->kv_heads.begin != b->kv_heads.begin ? a->kv_heads.begin - b->kv_heads.begin
                                                  : a->sequence.index - b->sequence.index;
}

static int wanted_splits(const job *j, const rapt_cpu_item *whole) {
    if (j->p->batch_invariant)
        return 1;
    const int shares = is_streamed(j->p, &whole->sequence) ? STREAMS_PER_WORKER : PANELS_PER_WORKER;
    return j->load > 0 ? rapt_max((int)ceil(cost_of(whole) * shares / j->load), 1) : 1;
}

/* Where the split that starts at `begin` ends. A stream's splits shrink steadily, which lets the workers end
 * closer together than as many equal ones do. */
static int end_of_split(const job *j, const rapt_cpu_item *whole, int split, int begin) {
    const int left = whole->keys.end - begin, wanted = wanted_splits(j, whole);
    const int size = is_streamed(j->p, &whole->sequence) ? 2 * rapt_ceil_div(left, wanted - split + 1)
                                                         : rapt_ceil_div(rapt_length(whole->keys), wanted);
    return begin + rapt_min(rapt_round_up(rapt_max(size, MIN_SPLIT_KEYS), RAPT_STREAM_KEYS), left);
}

static void add_splits(job *j, rapt_cpu_item whole) {
    int splits = 0;
    for (int key = whole.keys.begin; !splits || key < whole.keys.end; splits++)
        key = end_of_split(j, &whole, splits, key);
    j->cost += cost_of(&whole);
    for (int i = 0; i < splits; i++, j->count++) {
        if (j->items) {
            rapt_cpu_item *item = &j->items[j->count];
            *item = whole;
            item->keys.begin = i ? item[-1].keys.end : whole.keys.begin;
            item->keys.end = end_of_split(j, &whole, i, item->keys.begin);
            item->partial = splits > 1 ? j->partials + j->partial_floats : NULL;
            item->split = i, item->splits = splits;
        }
        j->partial_floats += splits > 1 ? partial_size(j->p, &whole) : 0;
    }
}

static rapt_kernel *kernel_for(const job *j, const rapt_sequence *s) {
    const rapt_attention *p = j->p;
    if (is_streamed(p, s))
        return &j->isa->kernels->decode[p->cache.k.rows.dtype][rows_together(p, s) - 1];
    return rapt_cpu_matrix_unit(p, j->isa) ? j->isa->matrix_prefill
                                           : &j->isa->kernels->prefill[p->cache.k.rows.dtype];
}

/* Indices after the query's last entry that is not negative are left out. */
static void choose_keys(const rapt_attention *p, rapt_cpu_item *item) {
    item->keys = (rapt_range){0, 0};
    if (!item->sequence.k_len || !p->chosen.count)
        return;
    item->choice = rapt_choice_of(p, &item->sequence, item->rows.begin / p->group, item->kv_heads.begin);
    item->keys.end = rapt_chosen_count(p, &item->choice);
    while (item->keys.end && rapt_entry_at(p, &item->choice, item->keys.end - 1) < 0)
        item->keys.end -= item->choice.block;
}

static void add_items(job *j) {
    const rapt_attention *p = j->p;
    j->cost = 0;
    j->count = j->partial_floats = 0;
    for (int b = 0; b < p->batch; b++) {
        rapt_cpu_item item = {.sequence = rapt_sequence_at(p, b)};
        const int rows = item.sequence.q_len * p->group;
        if (j->items && rows)
            rapt_count_launch(kernel_for(j, &item.sequence));
        if (j->prefixes)
            item.prefix = j->prefixes[b];
        item.tree_start = rapt_tree_start(p, &item.sequence);
        item.tree = rapt_tree_bits(p, &item.sequence, 0, item.sequence.q_len - 1);
        const int heads = is_streamed(p, &item.sequence) && !p->chosen.entries.head ? RAPT_CPU_STREAM_HEADS : 1;
        const int together = rows_together(p, &item.sequence);
        for (int row = 0; row < rows; row = item.rows.end) {
            item.rows = (rapt_range){row, row + rapt_min(j->item_rows, together - row % together)};
            item.keys = rapt_visible(p, &item.sequence, row / p->group, (item.rows.end - 1) / p->group);
            item.keys.begin = rapt_max(item.keys.begin, item.prefix.end);
            for (int head = 0; head < p->cache.kv_heads; head += heads) {
                item.kv_heads = (rapt_range){head, rapt_min(head + heads, p->cache.kv_heads)};
                if (p->chosen.block)
                    choose_keys(p, &item);
                add_splits(j, item);
            }
        }
    }
}

/* A matrix unit is so fast that packing K and V counts, and a taller item packs them less often. */
static int rows_of_item(const rapt_attention *p, const rapt_isa *isa, int workers) {
    const int64_t all = rapt_total_tokens(&p->queries, p->batch) * p->heads;
    int rows = RAPT_CPU_ROWS;
    while (rapt_cpu_matrix_unit(p, isa) && !p->batch_invariant && !p->chosen.block &&
           rows < rapt_min(p->max_q_len * p->group, RAPT_CPU_MOST_ROWS) &&
           all >= (int64_t)2 * rows * workers * TALL_ITEMS_PER_WORKER)
        rows *= 2;
    return rows;
}

/* Where each array of a worker's scratch starts, and the size of the whole, in floats. */
typedef struct scratch_layout {
    int q, o, k, v, rows, size;
} scratch_layout;

static scratch_layout lay_out_scratch(const job *j) {
    const rapt_attention *p = j->p;
    /* Decode pads q and qv each. */
    const int dim = rapt_round_up(rapt_cpu_depth(p), RAPT_MAX_PANEL) + (p->qv.dtype ? RAPT_MAX_PANEL : 0);
    const int dim_v = rapt_round_up(rapt_out_dim(p), RAPT_MAX_PANEL);
    scratch_layout at = {.q = rapt_max(RAPT_CPU_MATRIX_KEYS * RAPT_MAX_PANEL,
                                       (RAPT_CPU_ROWS + RAPT_STREAM_ROWS) * RAPT_STREAM_KEYS)};
    at.o = at.q + j->item_rows * dim;
    at.k = at.o + j->item_rows * dim_v;
    at.v = at.k + RAPT_CPU_MATRIX_KEYS * (dim / 2 + RAPT_CPU_TILE_SKEW);
    at.rows = at.v + (RAPT_CPU_TILE_KEYS + RAPT_CPU_TILE_SKEW) * (dim_v + RAPT_CPU_TILE_SKEW);
    at.size = at.rows + RAPT_MAX_PANEL * rapt_max(dim, dim_v);
    return at;
}

static void run_items(const void *data, int64_t task, int worker) {
    const job *j = data;
    const scratch_layout at = lay_out_scratch(j);
    float *mine = j->scratch + (int64_t)worker * at.size;
    const rapt_cpu_scratch scratch = {.weights = mine,
                                      .q = mine + at.q,
                                      .o = mine + at.o,
                                      .k = mine + at.k,
                                      .v = mine + at.v,
                                      .rows = mine + at.rows};
    (void)task;
    for (const rapt_cpu_item *item = rapt_cpu_take(j->queue); item;) {
        if (is_streamed(j->p, &item->sequence)) {
            item = rapt_cpu_decode(j->p, j->isa, item, &scratch, j->queue);
        } else {
            rapt_cpu_prefill(j->p, j->isa, item, &scratch);
            item = rapt_cpu_take(j->queue);
        }
    }
}

/* Each split's task combines its share of the rows. */
static void combine_splits(const void *data, int64_t index, int worker) {
    const job *j = data;
    rapt_cpu_item whole = j->items[index];
    if (!whole.partial)
        return;
    const int dim = rapt_out_dim(j->p), rows = rapt_length(whole.rows);
    const ptrdiff_t size = partial_size(j->p, &whole);
    const float *first = whole.partial - whole.split * size;
    whole.partial = NULL;
    (void)worker;
    for (int r = whole.split; r < rapt_length(whole.kv_heads) * rows; r += whole.splits) {
        float o[RAPT_MAX_HEAD_SIZE] = {0}, row_max = -INFINITY, sum = 0;
        for (int i = 0; i < whole.splits; i++)
            row_max = fmaxf(row_max, first[i * size + r * (dim + 2) + dim]);
        for (int i = 0; i < whole.splits; i++) {
            const float *split = first + i * size + r * (dim + 2);
            const float weight = rapt_split_weight(split[dim], row_max, RAPT_LOG2_E);
            sum += weight * split[dim + 1];
            for (int d = 0; d < dim; d++)
                o[d] += weight * split[d];
        }
        rapt_cpu_emit(j->p, j->isa->simd, &whole, whole.kv_heads.begin + r / rows, whole.rows.begin + r % rows,
                      o, row_max, sum);
    }
}

/* False if memory ran out. */
static bool prepare(job *j) {
    j->item_rows = rows_of_item(j->p, j->isa, j->workers);
    add_items(j);
    if (j->workers > 1) {
        j->load = j->cost / j->workers;
        add_items(j);
    }
    const size_t scratch_floats = (size_t)j->workers * (size_t)lay_out_scratch(j).size;
    const size_t float_bytes = (scratch_floats + (size_t)j->partial_floats) * sizeof(float);
    j->scratch = aligned_alloc(64, (float_bytes + 63) / 64 * 64);
    j->items = malloc(((size_t)j->count + 1) * sizeof(rapt_cpu_item));
    if (!j->scratch || !j->items)
        return false;
    j->partials = j->scratch + scratch_floats;
    add_items(j);
    qsort(j->items, (size_t)j->count, sizeof *j->items, compare_items);
    return true;
}

static void run(job *j, const rapt_exec *exec) {
    j->queue->items = j->items, j->queue->count = j->count, j->queue->next = 0;
    rapt_run_tasks(exec, j->workers, j->count < j->workers ? j->count : j->workers, run_items, j);
    if (j->partial_floats) {
        rapt_count_launch(&rapt_cpu_combine_kernel);
        rapt_run_tasks(exec, j->workers, j->count, combine_splits, j);
    }
}

/* Everything is allocated before anything is written. */
rapt_status rapt_cpu_softmax(const rapt_problem *problem, const rapt_isa *isa, const rapt_exec *exec) {
    const rapt_attention *p = &problem->attention;
    rapt_cpu_prefixes prefixes = {0};
    rapt_cpu_queue queue = {0};
    bool has_memory = rapt_cpu_find_prefixes(p, isa->simd, &prefixes);
    job own = {p, isa, prefixes.sequences, rapt_worker_count(exec), .queue = &queue};
    job shared = {&prefixes.problem, isa, NULL, own.workers, .queue = &queue};
    has_memory = has_memory && prepare(&own) && (!shared.p->batch || prepare(&shared));
    if (has_memory) {
        if (p->append)
            rapt_cpu_append(p, exec);
        rapt_clear_unowned(p);
        if (shared.count)
            run(&shared, exec);
        run(&own, exec);
    }
    free(own.scratch), free(own.items), free(shared.scratch), free(shared.items);
    rapt_cpu_free_prefixes(&prefixes);
    return has_memory ? RAPT_OK : rapt_fail(RAPT_ERROR_RUNTIME, "could not allocate scratch memory");
}
