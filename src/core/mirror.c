#include "core/mirror.h"

#include "base/error.h"
#include "core/values.h"

#include <inttypes.h>
#include <stdlib.h>

void *rapt_mirror_array(rapt_mirror *mirror, int64_t count, size_t size) {
    void *block = mirror->status ? NULL : calloc((size_t)count + 1, size);
    if (block)
        mirror->blocks[mirror->block_count++] = block;
    else if (!mirror->status)
        mirror->status =
            rapt_fail(RAPT_ERROR_RUNTIME, "could not allocate host memory for %" PRId64 " indices", count);
    return block;
}

void rapt_close_mirror(rapt_mirror *mirror) {
    while (mirror->block_count)
        free(mirror->blocks[--mirror->block_count]);
}

typedef struct fetcher {
    rapt_mirror *mirror;
    const rapt_plugin *plugin;
    void *stream;
} fetcher;

/* Copies everything from the first element to the last, so that the strides still hold. */
static void fetch_as(const fetcher *f, rapt_indices *x, int64_t rows, int64_t columns, rapt_dtype dtype) {
    if (!x->data || !rows || !columns)
        return;
    const int64_t down = (rows - 1) * x->row, across = (columns - 1) * x->column;
    const int64_t first = (down < 0 ? down : 0) + (across < 0 ? across : 0);
    const int64_t count = (llabs(down) + llabs(across)) / x->width + 1;
    const rapt_tensor run =
        rapt_contiguous((char *)x->data + first, dtype, f->mirror->problem.device, 1, &count);
    char *copy = rapt_mirror_array(f->mirror, count, (size_t)x->width);
    if (!copy)
        return;
    rapt_reason why = {""};
    f->mirror->status = rapt_fail_reason(f->plugin->fetch(f->stream, &run, copy, &why), &why);
    x->data = copy - first;
}

static void fetch(const fetcher *f, rapt_indices *x, int64_t rows, int64_t columns) {
    fetch_as(f, x, rows, columns, x->width == 8 ? RAPT_INT64 : RAPT_INT32);
}

static void fetch_attention(const fetcher *f, rapt_attention *p) {
    fetch(f, &p->queries.offsets, p->batch + 1, 1);
    fetch(f, &p->appended.offsets, p->batch + 1, 1);
    fetch(f, &p->key_offsets, p->batch + 1, 1);
    fetch(f, &p->lengths, p->batch, 1);
    fetch(f, &p->row_of, p->batch, 1);
    fetch(f, &p->leftpad, p->batch, 1);
    fetch(f, &p->tree, p->queries.offsets.width ? 1 : p->batch, p->queries.count);
    if (p->table.width)
        fetch(f, &p->table, p->row_of.width ? p->rows : p->batch,
              rapt_ceil_div(p->capacity, p->cache.page_size));
}

static void fetch_lightning(const fetcher *f, rapt_lightning_problem *p) {
    rapt_indices slopes = {.data = p->slopes.data, .row = p->slopes.head, .width = sizeof(float)};
    fetch(f, &p->tokens.offsets, p->batch + 1, 1);
    fetch(f, &p->sources, p->batch, 1);
    fetch(f, &p->destinations, p->batch, 1);
    fetch_as(f, &slopes, p->heads, 1, RAPT_FLOAT32);
    p->slopes.data = (char *)slopes.data;
}

rapt_mirror rapt_open_mirror(const rapt_plugin *plugin, const rapt_call *call) {
    rapt_mirror mirror = {.problem = *call->problem};
    rapt_problem *problem = &mirror.problem;
    const fetcher f = {&mirror, plugin, call->exec.stream};
    if (problem->device.type != RAPT_CPU) {
        if (problem->op == RAPT_OP_ATTENTION)
            fetch_attention(&f, &problem->attention);
        if (problem->op == RAPT_OP_LIGHTNING)
            fetch_lightning(&f, &problem->lightning);
        if (problem->op == RAPT_OP_WRITE)
            fetch(&f, &problem->writing.slots, problem->writing.tokens, 1);
    }
    if (!mirror.status)
        mirror.status = rapt_check_values(problem);
    return mirror;
}
