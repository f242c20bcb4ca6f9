/* Small ragged batches under any mask, and who sees what in them. */
#ifndef RAPT_TESTS_RANDOM_BATCH_H
#define RAPT_TESTS_RANDOM_BATCH_H

#include "check.h"
#include "plan/mask.h"

enum { MAX_BATCH = 6, MAX_QUERIES = 70, MAX_KEYS = 300, MAX_HEADS = 18 };

static int32_t offsets[MAX_BATCH + 1], lengths[MAX_BATCH], leftpads[MAX_BATCH];

static inline rapt_indices indices(const int32_t *values) {
    return (rapt_indices){(const char *)values, 4, 0, 4};
}

static inline rapt_attention random_problem(void) {
    rapt_attention p = {.batch = random_int(1, MAX_BATCH),
                        .group = ONE_OF(1, 4, 6),
                        .max_q_len = MAX_QUERIES,
                        .rows = MAX_BATCH,
                        .capacity = MAX_KEYS,
                        .lengths = indices(lengths),
                        .leftpad = indices(leftpads)};
    p.cache.kv_heads = random_int(1, 3);
    p.heads = p.group * p.cache.kv_heads;
    p.mask = (rapt_mask){ONE_OF(RAPT_MAX_SIZE, random_int(0, 50)), ONE_OF(RAPT_MAX_SIZE, 0, random_int(0, 50))};
    p.mask.chunk = ONE_OF(0, 0, random_int(1, 90));
    p.mask.by_chunk = rapt_divisor_of(rapt_max(p.mask.chunk, 1));
    for (int b = 0; b < p.batch; b++) {
        offsets[b + 1] = offsets[b] + random_int(0, ONE_OF(2, MAX_QUERIES));
        lengths[b] = random_int(0, ONE_OF(9, MAX_KEYS));
        leftpads[b] = random_int(0, lengths[b] / 3);
    }
    p.queries = (rapt_tokens){indices(offsets), offsets[p.batch]};
    return p;
}

static inline rapt_sequence sequence(const rapt_attention *p, int b) {
    rapt_sequence s;
    rapt_fault fault;
    CHECK(rapt_resolve(p, b, &s, &fault));
    return s;
}

static inline bool sees(const rapt_attention *p, const rapt_sequence *s, int i, int j) {
    const int ahead = j - (i + s->k_len - s->q_len);
    const int chunk = p->mask.chunk;
    return (!chunk || (j >= ahead && (j - ahead) / chunk == j / chunk)) && j >= 0 && j < s->k_len &&
           ahead >= -p->mask.left && ahead <= p->mask.right;
}

static inline bool holds(rapt_range range, int j) {
    return j >= range.begin && j < range.end;
}

#endif
