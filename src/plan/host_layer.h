/* A whole recurrent layer in host memory: what `cpu` and `reference` read and write, around their own
 * arithmetic. The problem's values have been checked. */
#ifndef RAPT_PLAN_HOST_LAYER_H
#define RAPT_PLAN_HOST_LAYER_H

#include "plan/chunks.h"

enum {
    RAPT_MAX_PART_BYTES = RAPT_MAX_STATE_SIZE * sizeof(float),
    RAPT_MAX_ROW_BYTES = sizeof(rapt_row_gates) + 3 * RAPT_MAX_PART_BYTES
};

/* One head of one request. */
typedef struct rapt_host_head {
    const rapt_recurrent *p;
    const rapt_record_layout *layout;
    rapt_layer_request x;
    rapt_head head;
    rapt_chunk chunk;
    _Alignas(RAPT_RECORD_ALIGNMENT) char rows[RAPT_MAX_RECORD_ROWS * RAPT_MAX_ROW_BYTES]; /* the chunk's */
    _Alignas(RAPT_RECORD_ALIGNMENT) char history[RAPT_MAX_AGES][RAPT_TOKEN_PARTS * RAPT_MAX_PART_BYTES];
} rapt_host_head;

/* Each gets the rapt_host_head that its own struct begins with. */
typedef struct rapt_host_math {
    void (*begin)(rapt_host_head *h); /* from the source's state */
    /* Fills in the token's row, which is zeros, and keeps its query. */
    void (*take_token)(rapt_host_head *h, int token, char *row);
    /* Writes their outputs. The state holds the chunk's rows before `folded`. */
    void (*attend)(rapt_host_head *h, rapt_range tokens, int folded);
    void (*fold)(rapt_host_head *h, int rows); /* the chunk's first */
    void (*store)(rapt_host_head *h, int slot);
} rapt_host_math;

static inline char *rapt_host_row(rapt_host_head *h, int row) {
    return h->rows + row * h->layout->row_bytes;
}

/* In q's type. Negative tokens are the history. */
const char *rapt_host_input(const rapt_host_head *h, int token, rapt_part part);

/* Returns false on a fault. When settling it finds the slot's own layout too. */
bool rapt_read_layer_request(const rapt_recurrent *p, int b, int head, rapt_layer_request *x,
                             rapt_record_layout *layout, rapt_fault *fault);

/* Settles it, if that is the operator. Without `recent` it leaves the history to rapt_store_history(). */
void rapt_run_host_head(const rapt_recurrent *p, int b, int head, const rapt_host_math *math,
                        rapt_host_head *h);

/* Once every head has run: a request's last inputs go to conv_state, for its checkpoints and its destination.
 */
void rapt_store_history(const rapt_recurrent *p, int b);

#endif
