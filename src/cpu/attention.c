/* Cuts a problem into items, runs them on the workers, and joins the items whose keys were split. */
#include "cpu/attention.h"

#include "base/error.h"
#include "cpu/threads.h"

#include <stdlib.h>

enum {
    /* An item that costs more than such a share of a worker's load is split. A prefill's partial results are
       large. */
    STREAMS_PER_WORKER = 4,
    PANELS_PER_WORKER = 2,
    TALL_ITEMS_PER_WORKER = 4, /* that must remain when items grow past RAPT_CPU_ROWS */
    MIN_SPLIT_KEYS = 128,
    INVARIANT_KEYS = 512, /* of a part, at least, where the split may depend on the sequence alone */
    INVARIANT_PARTS = 64,
    READ_COST = 4 /* reading a key costs about as much as this many rows' arithmetic on it */
};

typedef struct job {
    const rapt_attention *p;
    const rapt_isa *isa;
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

static bool is_streamed(const rapt_attention *p, const rapt_sequence *s) {
    return s->q_len * p->group <= RAPT_STREAM_ROWS;
}

static int partial_size(const rapt_attention *p, const rapt_cpu_item *item) {
    return rapt_length(item->kv_heads) * rapt_length(item->rows) * (p->cache.dim_v + 2);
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

static int invariant_parts(const rapt_attention *p, const rapt_cpu_item *whole) {
    const int row_blocks = rapt_ceil_div(whole->sequence.q_len * p->group, RAPT_CPU_ROWS);
    return rapt_min(rapt_length(whole->keys) / INVARIANT_KEYS, INVARIANT_PARTS / row_blocks);
}

static int wanted_parts(const job *j, const rapt_cpu_item *whole) {
    if (j->p->batch_invariant)
        return rapt_max(invariant_parts(j->p, whole), 1);
    const int shares = is_streamed(j->p, &whole->sequence) ? STREAMS_PER_WORKER : PANELS_PER_WORKER;
    return j->load > 0 ? rapt_max((int)ceil(cost_of(whole) * shares / j->load), 1) : 1;
}

/* Where the part that starts at `begin` ends. A stream's parts shrink steadily, which lets the workers end
 * closer together than as many equal ones do. */
static int end_of_part(const job *j, const rapt_cpu_item *whole, int part, int begin) {
    const int left = whole->keys.end - begin, wanted = wanted_parts(j, whole);
    const int size = is_streamed(j->p, &whole->sequence) && !j->p->batch_invariant
                         ? 2 * rapt_ceil_div(left, wanted - part + 1)
                         : rapt_ceil_div(rapt_length(whole->keys), wanted);
    return begin + rapt_min(rapt_round_up(rapt_max(size, MIN_SPLIT_KEYS), RAPT_STREAM_KEYS), left);
}

static void add_parts(job *j, rapt_cpu_item whole) {
    int parts = 0;
    for (int key = whole.keys.begin; !parts || key < whole.keys.end; parts++)
        key = end_of_part(j, &whole, parts, key);
    j->cost += cost_of(&whole);
    for (int i = 0; i < parts; i++, j->count++) {
        if (j->items) {
            rapt_cpu_item *item = &j->items[j->count];
            *item = whole;
            item->keys.begin = i ? item[-1].keys.end : whole.keys.begin;
            item->keys.end = end_of_part(j, &whole, i, item->keys.begin);
            item->partial = parts > 1 ? j->partials + j->partial_floats : NULL;
            item->part = i, item->parts = parts;
        }
        j->partial_floats += parts > 1 ? partial_size(j->p, &whole) : 0;
    }
}

static rapt_kernel *kernel_for(const job *j, const rapt_sequence *s) {
    const rapt_attention *p = j->p;
    if (is_streamed(p, s))
        return &j->isa->kernels->decode[p->cache.dtype][s->q_len * p->group - 1];
    return rapt_cpu_matrix_unit(p, j->isa) ? j->isa->matrix_prefill : &j->isa->kernels->prefill[p->cache.dtype];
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
        item.tree_start = rapt_tree_start(p, &item.sequence);
        item.tree = rapt_tree_bits(p, &item.sequence, 0, item.sequence.q_len - 1);
        const int heads = is_streamed(p, &item.sequence) ? RAPT_CPU_STREAM_HEADS : 1;
        for (int row = 0; row < rows; row += j->item_rows) {
            item.rows = (rapt_range){row, rapt_min(row + j->item_rows, rows)};
            item.keys = rapt_visible(p, &item.sequence, row / p->group, (item.rows.end - 1) / p->group);
            for (int head = 0; head < p->cache.kv_heads; head += heads) {
                item.kv_heads = (rapt_range){head, rapt_min(head + heads, p->cache.kv_heads)};
                add_parts(j, item);
            }
        }
    }
}

/* A matrix unit is so fast that packing K and V counts, and a taller item packs them less often. */
static int rows_of_item(const rapt_attention *p, const rapt_isa *isa, int workers) {
    const int64_t all = (int64_t)p->queries.count * (p->queries.offsets.width ? 1 : p->batch) * p->heads;
    int rows = RAPT_CPU_ROWS;
    while (rapt_cpu_matrix_unit(p, isa) && !p->batch_invariant &&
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
    const int dim = rapt_round_up(p->cache.dim, RAPT_MAX_PANEL);
    const int dim_v = rapt_round_up(p->cache.dim_v, RAPT_MAX_PANEL);
    scratch_layout at = {.q = RAPT_CPU_MATRIX_KEYS * RAPT_MAX_PANEL};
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
            item = rapt_cpu_stream(j->p, j->isa, item, &scratch, j->queue);
        } else {
            rapt_cpu_panels(j->p, j->isa, item, &scratch);
            item = rapt_cpu_take(j->queue);
        }
    }
}

/* Each part's task joins its share of the rows. */
static void join_parts(const void *data, int64_t index, int worker) {
    const job *j = data;
    rapt_cpu_item whole = j->items[index];
    if (!whole.partial)
        return;
    const int dim = j->p->cache.dim_v, rows = rapt_length(whole.rows);
    const ptrdiff_t size = partial_size(j->p, &whole);
    const float *first = whole.partial - whole.part * size;
    whole.partial = NULL;
    (void)worker;
    for (int r = whole.part; r < rapt_length(whole.kv_heads) * rows; r += whole.parts) {
        float o[RAPT_MAX_HEAD_SIZE] = {0}, top = -INFINITY, sum = 0;
        for (int i = 0; i < whole.parts; i++)
            top = fmaxf(top, first[i * size + r * (dim + 2) + dim]);
        for (int i = 0; i < whole.parts; i++) {
            const float *part = first + i * size + r * (dim + 2);
            const float weight = top == -INFINITY ? 0 : expf(part[dim] - top);
            sum += weight * part[dim + 1];
            for (int d = 0; d < dim; d++)
                o[d] += weight * part[d];
        }
        rapt_cpu_emit(j->p, j->isa->simd, &whole, whole.kv_heads.begin + r / rows, whole.rows.begin + r % rows,
                      o, top, sum);
    }
}

static void append_head(const void *p, int64_t kv_head, int worker) {
    (void)worker;
    rapt_append_head(p, (int)kv_head);
}

rapt_status rapt_cpu_attention(const rapt_attention *p, const rapt_isa *isa, const rapt_exec *exec) {
    const int workers = rapt_worker_count(exec);
    job j = {.p = p, .isa = isa, .item_rows = rows_of_item(p, isa, workers)};
    add_items(&j);
    if (workers > 1) {
        j.load = j.cost / workers;
        add_items(&j);
    }

    /* Everything is allocated before anything is written. */
    const size_t scratch_floats = (size_t)workers * (size_t)lay_out_scratch(&j).size;
    const size_t float_bytes = (scratch_floats + (size_t)j.partial_floats) * sizeof(float);
    const size_t item_bytes = ((size_t)j.count + 1) * sizeof(rapt_cpu_item);
    j.scratch = aligned_alloc(64, (float_bytes + 63) / 64 * 64);
    j.items = malloc(item_bytes);
    rapt_status status = RAPT_OK;
    if (j.scratch && j.items) {
        j.partials = j.scratch + scratch_floats;
        add_items(&j);
        qsort(j.items, (size_t)j.count, sizeof *j.items, compare_items);
        if (p->append) {
            rapt_count_launch(&rapt_cpu_append_kernel);
            rapt_run_tasks(exec, workers, p->cache.kv_heads, append_head, p);
        }
        rapt_clear_unowned(p);
        rapt_cpu_queue queue = {.items = j.items, .count = j.count};
        j.queue = &queue;
        rapt_run_tasks(exec, workers, j.count < workers ? j.count : workers, run_items, &j);
        if (j.partial_floats) {
            rapt_count_launch(&rapt_cpu_combine_kernel);
            rapt_run_tasks(exec, workers, j.count, join_parts, &j);
        }
    } else {
        status = rapt_fail(RAPT_ERROR_RUNTIME, "could not allocate %zu bytes of scratch memory",
                           float_bytes + item_bytes);
    }
    free(j.scratch);
    free(j.items);
    return status;
}
