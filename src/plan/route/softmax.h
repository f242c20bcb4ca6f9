/* What the parts of softmax attention's route share. */
#ifndef RAPT_PLAN_ROUTE_SOFTMAX_H
#define RAPT_PLAN_ROUTE_SOFTMAX_H

#include "plan/route/costs.h"
#include "plan/route/kernels.h"

enum {
    RAPT_MMA_ROWS_LOG2 = 4,   /* of one product with mma.sync */
    RAPT_WGMMA_ROWS_LOG2 = 6, /* and with wgmma, which is the most of a work tile */
    RAPT_DRAFT_TOKENS = 8,    /* a sequence with more queries counts as a prompt */
    RAPT_MOST_CLUSTER_BLOCKS = 8,
    /* Of shared memory: the driver's share of one more block, and of one that combines. */
    RAPT_BLOCK_RESERVE = 2 * RAPT_KIB
};

/* Clusters do not pack tightly, so they get at most so many blocks in all. */
static inline int rapt_most_clustered(const rapt_gpu *gpu) {
    return gpu->multiprocessors / 2;
}

/* The problem's features, and its traits. */
rapt_features rapt_softmax_features(const rapt_attention *p);

/* Why a problem with these has no kernel but the plain one. */
const char *rapt_plain_reason(rapt_features features, const rapt_gpu *gpu);

/* Each divides the workspace: first the partial results of the route's `decode`, then the results over shared
 * prefixes, and in what is left the partial results of Hopper's prefill. */
void rapt_divide_workspace(rapt_route *r, const rapt_attention *p, bool splits_prefill, const rapt_gpu *gpu);
void rapt_divide_wide_workspace(rapt_route *r, const rapt_attention *p, const rapt_gpu *gpu);

/* Sizes the blocks of the decode kernel, and shares out the batch among them. */
void rapt_schedule_decode(rapt_route *r, const rapt_attention *p, const rapt_gpu *gpu);

/* Adds what a block needs to append, and says whether so many fit on a multiprocessor. */
bool rapt_fit_decode_block(int blocks, rapt_launch *l, const rapt_attention *p, const rapt_gpu *gpu);

/* Whether a decode kernel with a form for that should do the append kernel's work, for `rows` of a KV head. */
bool rapt_pays_to_append(const rapt_attention *p, const rapt_gpu *gpu, int rows);

/* Groups `blocks` into the workers of stream-K, for tiles of `tile_bytes`. */
void rapt_form_workers(rapt_decode_schedule *d, const rapt_attention *p, int blocks, int tile_bytes,
                       const rapt_gpu *gpu);

/* Under batch invariance, gives a step to the decode kernel in place of Hopper's `prefill`. False if it cannot
 * have that kernel's bits, or the workspace has too little room. */
bool rapt_route_ordered(rapt_route *r, const rapt_attention *p, const rapt_launch *prefill,
                        const rapt_gpu *gpu);

/* Sizes a block of the decode kernel for small caches, for work tiles of `rows`. Returns how many fit on a
 * multiprocessor: `most`, fewer, or none. */
int rapt_size_small_block(rapt_launch *l, const rapt_attention *p, int rows, int most, const rapt_gpu *gpu);

/* Of a work tile of either decode kernel. */
int rapt_least_rows_log2(const rapt_launch *l);

/* Only the widest mixed caches do not, where a block has the least shared memory. */
static inline bool rapt_fits(rapt_launch l, const rapt_attention *p, const rapt_gpu *gpu) {
    return l.kernel != RAPT_SMALL_DECODE || rapt_size_small_block(&l, p, 1 << rapt_least_rows_log2(&l), 1, gpu);
}

/* False unless the rows are for Hopper's kernel for compressed keys. */
bool rapt_route_compressed(rapt_route *r, const rapt_attention *p, const rapt_gpu *gpu);

/* False if no kernel for chosen keys has the route's features. */
bool rapt_route_sparse(rapt_route *r, const rapt_attention *p, int dim, const rapt_gpu *gpu);

#endif
