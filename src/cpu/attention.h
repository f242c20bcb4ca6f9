/* Softmax attention on the CPU: attention.c cuts a problem into items, and panels.c or stream.c runs each. */
#ifndef RAPT_CPU_ATTENTION_H
#define RAPT_CPU_ATTENTION_H

#include "cpu/simd/simd.h"
#include "plan/host_rows.h"

enum {
    RAPT_CPU_ROWS = 256,      /* the most rows, over all its heads, that an item has */
    RAPT_CPU_STREAM_ROWS = 8, /* up to this many rows a KV head, keys are streamed in place */
    RAPT_CPU_STREAM_HEADS = 32,
    RAPT_CPU_TILE_KEYS = 96, /* keys widened at a time for the panels */
    /* Rows of a widened tile are a cache line longer than needed, or a column would fall into few cache sets.
     */
    RAPT_CPU_TILE_SKEW = 16
};

/* The rows of a KV head are its sequence's queries with the group's heads innermost: row r is query r / group.
 */
typedef struct rapt_cpu_item {
    rapt_sequence sequence;
    rapt_range kv_heads, rows, keys;
    int tree_start;
    uint64_t tree; /* of all the sequence's queries: what it hides may hold anything, and is not read */
    /* Where the keys are split: [heads][rows][dim_v + 2] floats for the unscaled output, maximum and sum.
     * The parts of a split follow each other, as items and in memory. Otherwise null. */
    float *partial;
    int parts; /* in the first item of a split; 0 in the others */
} rapt_cpu_item;

/* A worker's memory. */
typedef struct rapt_cpu_scratch {
    float *q, *o;   /* RAPT_CPU_ROWS rows of the head size, rounded up to a panel's width */
    float *k, *v;   /* RAPT_CPU_TILE_KEYS such rows, skewed */
    float *weights; /* RAPT_CPU_TILE_KEYS * RAPT_MAX_PANEL */
} rapt_cpu_scratch;

static inline int rapt_length(rapt_range range) {
    return range.end - range.begin;
}

/* A row of any type. */
static inline const char *rapt_cpu_zeros(void) {
    static const float zeros[RAPT_MAX_HEAD_SIZE];
    return (const char *)zeros;
}

rapt_status rapt_cpu_attention(const rapt_attention *p, const rapt_simd *simd, const rapt_exec *exec);

void rapt_cpu_panels(const rapt_attention *p, const rapt_simd *simd, const rapt_cpu_item *item,
                     const rapt_cpu_scratch *scratch);
void rapt_cpu_stream(const rapt_attention *p, const rapt_simd *simd, const rapt_cpu_item *item,
                     const rapt_cpu_scratch *scratch);

/* The steps on one row that both share, in rows.c. A row's elements are `stride` floats apart. */

/* The query, turned, and scaled for the keys as they are stored. */
void rapt_cpu_load_query(const rapt_attention *p, const rapt_simd *simd, const rapt_sequence *s, int kv_head,
                         int row, float *to, int stride);

/* Applies ALiBi and the mask to the scores of `keys`. */
void rapt_cpu_mask(const rapt_attention *p, const rapt_sequence *s, int kv_head, int row, rapt_range keys,
                   float *scores, int stride);

/* Writes a finished row to the output, or to the item's partial result. */
void rapt_cpu_emit(const rapt_attention *p, const rapt_cpu_item *item, int kv_head, int row, const float *o,
                   int stride, float row_max, float row_sum);

#endif
