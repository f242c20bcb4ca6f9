/* The shared memory of a decode kernel that appends by itself; see cuda/attention/decode/. */
#ifndef RAPT_PLAN_NEW_ROWS_H
#define RAPT_PLAN_NEW_ROWS_H

#include "plan/divide.h"

enum { RAPT_MAX_NEW_SLOTS = 1024, RAPT_NEW_SLOT_BYTES = 10, RAPT_NEW_TOKEN_ROWS = 4 };

/* Rows of `dim` elements in 16 bits: for the norms' weights, and for each token. */
static inline int rapt_new_rows_bytes(const rapt_attention *p, int dim) {
    return RAPT_NEW_TOKEN_ROWS * 2 * dim * (1 + p->max_q_len);
}

/* Of the entries of the table of new slots, or 0 where no two sequences can have a slot in common. */
static inline int rapt_new_slots_log2(const rapt_attention *p) {
    const int64_t writers = (int64_t)p->batch * p->max_q_len;
    const int log2 = rapt_ceil_log2((int)(writers < RAPT_MAX_NEW_SLOTS ? writers : RAPT_MAX_NEW_SLOTS));
    return p->append && p->table.width && p->batch > 1 ? rapt_max(log2 + 1, rapt_min(log2 + 3, 9)) : 0;
}

#endif
