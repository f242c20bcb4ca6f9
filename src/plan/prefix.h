/* Which keys two sequences share, from their rows of the block table. */
#ifndef RAPT_PLAN_PREFIX_H
#define RAPT_PLAN_PREFIX_H

#include "plan/mask.h"

enum {
    RAPT_LEAST_PREFIX = 128,     /* keys; fewer are not worth a second pass over the queries */
    RAPT_PREFIX_STEP = 64,       /* a shared range begins and ends at multiples of this */
    RAPT_MAX_PREFIX_BATCH = 1024 /* later sequences share nothing */
};

typedef struct rapt_prefix_group {
    rapt_range keys;
    int32_t first_member, members;
    int32_t q_len, first_token; /* each member has room for that many tokens' results */
    int32_t leader;             /* whose row of the table is read */
} rapt_prefix_group;

typedef struct rapt_prefix_member {
    rapt_range keys; /* empty if the sequence shares nothing */
    int32_t first_token;
} rapt_prefix_member;

/* Of a rapt_sequence, what a group's rows need. */
typedef struct __attribute__((aligned(16))) rapt_member_queries {
    int32_t index, q_start, q_len, k_len;
} rapt_member_queries;

typedef struct __attribute__((aligned(16))) rapt_prefix_match {
    int32_t leader, q_len;
    rapt_range keys;
} rapt_prefix_match;

/* What the GPU's search leaves for its attention. */
typedef struct rapt_prefix_plan {
    int32_t groups;
    rapt_prefix_group group[RAPT_MAX_PREFIX_BATCH / 2];
    rapt_prefix_member of_sequence[RAPT_MAX_PREFIX_BATCH];
    rapt_member_queries queries[RAPT_MAX_PREFIX_BATCH],
        members[RAPT_MAX_PREFIX_BATCH]; /* the second by group */
    rapt_prefix_match matches[RAPT_MAX_PREFIX_BATCH];
} rapt_prefix_plan;

/* The keys that a sequence could share: all of its queries see them, and they leave it at least one of its own.
 * Empty if that is too few. */
RAPT_SHARED rapt_range rapt_shareable(const rapt_attention *p, const rapt_sequence *s, int short_len) {
    const rapt_range common = rapt_common_keys(p, s, 0, s->q_len - 1), none = {0, 0};
    const int end = rapt_min(rapt_min(common.end, rapt_tree_start(p, s)), s->k_len - 1);
    const rapt_range keys = {rapt_round_up(common.begin, RAPT_PREFIX_STEP),
                             end / RAPT_PREFIX_STEP * RAPT_PREFIX_STEP};
    return s->q_len && s->q_len <= short_len && !s->k_start && keys.end - keys.begin >= RAPT_LEAST_PREFIX
               ? keys
               : none;
}

/* Sequences with the same page here are compared with the first of them. */
RAPT_SHARED int rapt_probed_column(const rapt_attention *p) {
    return (RAPT_LEAST_PREFIX - 1) / p->cache.page_size;
}

/* Where sharing ends, if two rows first differ in `column`. */
RAPT_SHARED int rapt_match_end(const rapt_attention *p, int column) {
    return column * p->cache.page_size / RAPT_PREFIX_STEP * RAPT_PREFIX_STEP;
}

#endif
