/* Which keys two sequences share, from their rows of the block table. */
#ifndef RAPT_PLAN_PREFIX_H
#define RAPT_PLAN_PREFIX_H

#include "plan/mask.h"

enum {
    RAPT_LEAST_PREFIX = 128,     /* keys; fewer are not worth a second pass over the queries */
    RAPT_PREFIX_STEP = 64,       /* a shared range begins and ends at multiples of this */
    RAPT_MAX_PREFIX_BATCH = 1024 /* later sequences share nothing */
};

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
