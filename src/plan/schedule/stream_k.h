/* Stream-K, for every kernel that shares out a batch in equal parts.
 *
 * A work tile is some rows, with the tiles of keys that they see. It counts as `overhead` iterations, for
 * changing to it, and then one for each tile of keys. Each worker takes an equal share of the batch's
 * iterations, in order. A work tile that the shares cut into splits leaves partial results, to be combined. */
#ifndef RAPT_PLAN_SCHEDULE_STREAM_K_H
#define RAPT_PLAN_SCHEDULE_STREAM_K_H

#include "plan/mask.h"

/* A worker's iterations. */
typedef struct rapt_share {
    int64_t length; /* of every share but the last */
    int64_t begin, end;
} rapt_share;

/* Every worker starts by changing to a work tile, so what is shared out is the `count` iterations after the
 * first one's overhead. Here and below, a caller that gives 32 bits is spared the division in 64. */
RAPT_SHARED rapt_share rapt_share_of(uint64_t count, int overhead, int least, unsigned workers, int worker) {
    const int64_t even = (int64_t)(count / workers + (count % workers != 0)),
                  length = even < least ? least : even;
    const int64_t begin = overhead + length * worker, total = overhead + (int64_t)count;
    const rapt_share share = {length, begin, begin + length < total ? begin + length : total};
    return share;
}

typedef struct rapt_split {
    int64_t origin;    /* the iteration of its work tile's first tile of keys */
    int32_t work_tile; /* among those of its sequence */
    rapt_range tiles;  /* empty if the share ends before them */
} rapt_split;

/* The share's split of the work tile that has iteration `next`. That is the offset-th of a sequence whose work
 * tiles have `tiles` each. The next work tile begins at origin + tiles. */
RAPT_SHARED rapt_split rapt_split_at(const rapt_share *share, int64_t next, uint64_t offset, int tiles,
                                     int overhead) {
    const unsigned size = (unsigned)(tiles + overhead), index = offset < size ? 0 : (unsigned)(offset / size);
    const int64_t origin = next - ((unsigned)offset - index * size) + overhead;
    const rapt_split split = {origin,
                              (int32_t)index,
                              {share->begin > origin ? (int32_t)(share->begin - origin) : 0,
                               share->end < origin + tiles ? (int32_t)(share->end - origin) : tiles}};
    return split;
}

/* Where a work tile's partial results lie, in rows, and which of them a block makes. */
typedef struct rapt_splits {
    int32_t count, begin, end;
    int32_t first_row, base_row, stride; /* split 0 is at first_row, and split i at base_row + i * stride */
} rapt_splits;

RAPT_SHARED int rapt_split_row(const rapt_splits *s, int index) {
    return index ? s->base_row + index * s->stride : s->first_row;
}

/* Without stream-K: one of `count` splits whose results lie evenly apart, and this one's at `row`. */
RAPT_SHARED rapt_splits rapt_even_splits(int count, int split, int row, int stride) {
    const rapt_splits s = {count, split, split + 1, row - split * stride, row - split * stride, stride};
    return s;
}

/* How many shares it takes to cover a part of a work tile. */
RAPT_SHARED int rapt_shares_over(const rapt_share *share, int64_t iterations) {
    return iterations <= 0               ? 0
           : iterations <= share->length ? 1
                                         : (int)(((unsigned)iterations - 1) / (unsigned)share->length) + 1;
}

/* A worker has at most two work tiles in common with others, and an area of partial results for each. Its split
 * of the first goes to its first area, and that of the last to its second. */
RAPT_SHARED rapt_splits rapt_splits_in_share(const rapt_share *share, int64_t origin, int tiles, int worker,
                                             int area_rows) {
    const int before = rapt_shares_over(share, share->begin - origin),
              after = rapt_shares_over(share, origin + tiles - share->end);
    const int area = (worker - before) * 2 * area_rows;
    const rapt_splits s = {before + 1 + after, before, before + 1, area + area_rows, area, 2 * area_rows};
    return s;
}

/* What a block tells the combining kernel of each work tile that it has in common with others. An item is a
 * quad in each half of a row. The block's part of them is that which it had of the splits, so however many
 * there are, it reads about as much as it wrote. */
typedef struct __attribute__((aligned(16))) rapt_split_record {
    rapt_splits splits;
    rapt_range items; /* they end at 0 if there is no such work tile */
} rapt_split_record;

RAPT_SHARED rapt_split_record rapt_record_of(rapt_splits s, int rows, int dim_v) {
    const unsigned items = (unsigned)(rows * (dim_v >> 3));
    const rapt_split_record record = {s, {(int)(items * s.begin / s.count), (int)(items * s.end / s.count)}};
    return record;
}

#endif
