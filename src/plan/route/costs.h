/* The constants from which routes estimate times. */
#ifndef RAPT_PLAN_ROUTE_COSTS_H
#define RAPT_PLAN_ROUTE_COSTS_H

#include "plan/route.h"

typedef struct rapt_architecture {
    int capability;     /* the first with these constants */
    int share_rate;     /* bytes in a microsecond: a multiprocessor's share of the memory's rate */
    int launch_ns;      /* what one more kernel adds to a call */
    int overhead_bytes; /* take as long to read as a block needs to change work tiles */
    /* Up to this many rows for each KV head a sequence is decode's: in a batch with none longer, and otherwise.
     */
    int decode_rows, mixed_decode_rows;
    int side_by_side_percent; /* of the multiprocessors keep memory busy */
    int cached_bytes;         /* each half of L2 keeps its own copy of what its multiprocessors read */
} rapt_architecture;

const rapt_architecture *rapt_architecture_of(const rapt_gpu *gpu);

/* What a block of the decode kernel takes, in microseconds and bytes. */
typedef struct rapt_decode_costs {
    double warp_rate, warp_group_rate; /* of K and V: that one warp can copy, and that one group can multiply */
    double widening_rate, line_rate;   /* of codes: by such a group, and in whole lines by a multiprocessor */
    double ordered_rate;               /* of a block of the ordered form */
    double team_rate;                  /* likewise, of a team over a small cache */
    double unpacking_rate;             /* of its elements, by a whole multiprocessor */
    double start, per_warp, per_element; /* of a block */
    double per_row;                      /* of those that fall to each of its warps */
    double per_split, per_partial_byte;  /* of combining */
    double cluster_merge;                /* in place of a launch */
    double small_combining;              /* what that launch takes more, behind a decode over a small cache */
    double merging, per_merge; /* by the last block in its place, and each round of that block's loads */
    double plain_merging;      /* a factor on any merging, unless the cache is small or the kernel appends */
    double merging_regret;     /* what that may lose on the worst lengths */
    double one_launch;         /* what a step may lose on the GPU so as to be one kernel */
    double changed_rows;       /* that a multiprocessor norms or stores in the time of the append kernel */
    double planning, per_work_tile; /* of stream-K */
    double mean_length;             /* of a batch's sequences, as a share of the bound */
    double straggling;              /* the share of the longest split's time for which memory is not busy */
    double regret;                  /* what a static schedule may lose on the worst lengths */
    double wide_break_even;    /* the time of reading from which the wide kernel makes up for its later start */
    double tall_break_even;    /* the same for each 16 rows, where there are more and the body is lean */
    double sharing_break_even; /* and from which a shared prefix can pay */
} rapt_decode_costs;

extern const rapt_decode_costs rapt_costs_of_decode;

/* Of one head's K and V. */
static inline double rapt_key_bytes(const rapt_attention *p) {
    const rapt_cache *c = &p->cache;
    return rapt_row_bytes(&c->k, c->dim) + rapt_row_bytes(&c->v, c->latent ? 0 : c->dim_v);
}

/* The most of K and V that one head of a sequence reads. */
double rapt_head_bytes(const rapt_attention *p);

/* The same for the whole batch. */
static inline double rapt_batch_bytes(const rapt_attention *p) {
    return rapt_head_bytes(p) * p->batch * p->cache.kv_heads;
}

/* In bytes in a microsecond. */
static inline double rapt_memory_rate(const rapt_gpu *gpu) {
    return (double)rapt_architecture_of(gpu)->share_rate * gpu->multiprocessors;
}

#endif
