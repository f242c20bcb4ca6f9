/* The bias of a score. One of -inf hides the key, as a boolean's false does. */
#ifndef RAPT_PLAN_BIAS_H
#define RAPT_PLAN_BIAS_H

#include "plan/element.h"
#include "plan/mask.h"

RAPT_SHARED bool rapt_has_bias(const rapt_attention *p) {
    return p->bias.rows.dtype != RAPT_ABSENT;
}

/* Where the biases of a query and head begin, at the sequence's first key. */
RAPT_SHARED const char *rapt_bias_row(const rapt_attention *p, const rapt_sequence *s, int i, int head) {
    return rapt_at(&p->bias.rows, s->index, i, head) + s->k_start * p->bias.step;
}

RAPT_SHARED float rapt_load_bias(const char *at, int dtype) {
    return dtype != RAPT_BOOL ? rapt_load(at, dtype, 0) : *at ? 0 : -INFINITY;
}

RAPT_SHARED float rapt_bias_at(const rapt_attention *p, const char *row, int key) {
    return rapt_load_bias(row + key * p->bias.step, p->bias.rows.dtype);
}

/* It selects, so that NaN in a hidden key is lost. */
RAPT_SHARED float rapt_add_bias(float score, float bias) {
    return bias == -INFINITY ? bias : score + bias;
}

/* Whether the bias and the masks together show a key to any of these queries and heads. If not, it may hold
 * anything. */
static inline bool rapt_bias_shows(const rapt_attention *p, const rapt_sequence *s, rapt_range queries,
                                   rapt_range heads, int key) {
    for (int i = queries.end - 1; i >= queries.begin; i--) {
        bool is_shown = false;
        for (int head = heads.begin; !is_shown && head < (p->bias.rows.head ? heads.end : heads.begin + 1);
             head++)
            is_shown = rapt_bias_at(p, rapt_bias_row(p, s, i, head), key) != -INFINITY;
        if (!is_shown && !p->bias.rows.token)
            return false;
        if (!is_shown)
            continue;
        const rapt_range seen = rapt_visible(p, s, i, i);
        const int tree_start = rapt_tree_start(p, s);
        if (key >= seen.begin && key < seen.end &&
            (key < tree_start || rapt_tree_shows(tree_start, rapt_tree_bits(p, s, i, i), key)))
            return true;
    }
    return false;
}

#endif
