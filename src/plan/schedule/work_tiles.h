/* How the decode and wide kernels cut a batch into the work tiles of stream_k.h.
 *
 * A work tile has rows of one KV head, where row r is query r / group. A worker is a few blocks, on
 * neighbouring KV heads or rows, so that together they read whole tokens.
 *
 * Stream-K needs every block to add up the batch first. In a static schedule each work tile has the same number
 * of blocks, which take its tiles in turn. A block then reads only its own length, and knows its first tiles
 * without it. */
#ifndef RAPT_PLAN_SCHEDULE_WORK_TILES_H
#define RAPT_PLAN_SCHEDULE_WORK_TILES_H

#include "plan/schedule/stream_k.h"

/* Who merges a work tile's splits. */
typedef enum rapt_merger {
    RAPT_COMBINING_KERNEL,
    RAPT_OWN_CLUSTER, /* under a static schedule, its blocks together */
    RAPT_LAST_BLOCK   /* the last of its blocks to end */
} rapt_merger;

typedef struct rapt_decode_schedule {
    int32_t short_len;                  /* sequences with more queries are left out */
    int32_t rows_log2;                  /* of a work tile */
    int32_t worker_blocks, head_groups; /* their product is Hk */
    int32_t workers;
    /* Of a static schedule, whose workers are single blocks: for each work tile and each sequence. Or 0. */
    int32_t splits, sequence_workers;
    int32_t overhead, least_share; /* in iterations */
    /* For batch invariance a share has the whole of the work tiles that start in it, and a tile goes to the
     * same warps, of this many sets, wherever its work tile starts. Otherwise 0. */
    int32_t whole_teams;
    /* Or, for the ordered form, whole chunks of key_chunks.h, whose tiles are `whole_teams` of these. A work
     * tile that is split has one area, with `chunk_rows` for each chunk. */
    bool is_ordered;
    int32_t chunk_rows;
    int32_t area_rows; /* of partial results. In stream-K a block has two such areas */
    rapt_divisor by_splits;
    rapt_merger merger;
    int32_t tall_overhead; /* what a work tile of more than 16 rows takes more, where shared prefixes make some
                              so */
} rapt_decode_schedule;

/* A sequence, or a group of them with a shared prefix. Tiles lie at multiples of their size. */
typedef struct rapt_decode_work {
    int32_t rows; /* of each KV head; 0 if it is left out, or has no keys */
    int32_t first_tile, tiles;
} rapt_decode_work;

RAPT_SHARED rapt_decode_work rapt_decode_work_of(int rows, int begin, int end, int tile_keys) {
    const int first = (int)((unsigned)begin / (unsigned)tile_keys);
    const rapt_decode_work w = {rows, first,
                                (int)((unsigned)(end + tile_keys - 1) / (unsigned)tile_keys) - first};
    return w;
}

RAPT_SHARED int rapt_row_tiles_of(const rapt_decode_schedule *d, const rapt_decode_work *w) {
    return (w->rows + (1 << d->rows_log2) - 1) >> d->rows_log2;
}

RAPT_SHARED int rapt_work_tiles_of(const rapt_decode_schedule *d, const rapt_decode_work *w) {
    return rapt_row_tiles_of(d, w) * d->head_groups;
}

RAPT_SHARED int rapt_overhead_of(const rapt_decode_schedule *d, const rapt_decode_work *w) {
    return d->overhead + (w->rows > 16 ? d->tall_overhead : 0);
}

/* Passing over a sequence that is left out takes time too. */
RAPT_SHARED int64_t rapt_iterations_of(const rapt_decode_schedule *d, const rapt_decode_work *w) {
    return w->rows ? (int64_t)rapt_work_tiles_of(d, w) * (w->tiles + rapt_overhead_of(d, w)) : 1;
}

/* That a block may leave for the combining kernel. A static schedule's blocks have one work tile. */
static inline int rapt_block_records(const rapt_decode_schedule *d) {
    return d->merger ? 0 : d->splits ? d->splits > 1 : 2;
}

#endif
