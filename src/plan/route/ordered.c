/* The decode kernel's ordered form, whose splits are the chunks of plan/schedule/key_chunks.h. */
#include "plan/divide.h"
#include "plan/route/softmax.h"
#include "plan/schedule/key_chunks.h"

/* A work tile has all the rows of a KV head. Two would each read the keys, and lose to the prefill kernel. */
enum { WORK_TILE_ROWS = 1 << RAPT_MMA_ROWS_LOG2, MOST_WARPS = 8, BITS = 16 };

/* A warp copies one tile of each step. Behind the rows, the warps exchange a step's weights and maxima. */
static bool size_block(rapt_launch *l, const rapt_attention *p, const rapt_gpu *gpu) {
    const int keys = RAPT_SM90_TILE_KEYS(l->dim);
    l->appends = rapt_pays_to_append(p, gpu, p->max_q_len * p->group);
    l->warps = keys / RAPT_DECODE_TILE_KEYS(l->dim, BITS);
    for (l->stages = 3; l->stages >= 2; l->stages--) {
        l->shared_bytes = l->stages * keys * RAPT_DECODE_DATA_BYTES(l->dim, BITS) +
                          WORK_TILE_ROWS * (RAPT_HALF_BYTES * l->dim + RAPT_DECODE_ROW_BYTES +
                                            (keys + MOST_WARPS) * (int)sizeof(float));
        if (rapt_fit_decode_block(1, l, p, gpu))
            return true;
    }
    return false;
}

/* Of each work tile under a static schedule, or 0 for stream-K. As in decode.c, one sequence at the capacity
 * must lose little by it. */
static int static_splits(const rapt_attention *p, int64_t work_tiles, int chunks, const rapt_gpu *gpu) {
    if (gpu->usable < gpu->multiprocessors || work_tiles > gpu->usable)
        return 0;
    const rapt_decode_costs *costs = &rapt_costs_of_decode;
    const int splits = rapt_min(gpu->usable / (int)work_tiles, chunks);
    const double bytes = rapt_head_bytes(p), alone = bytes / (splits * costs->ordered_rate);
    return p->batch == 1 || alone - bytes * p->cache.kv_heads / rapt_memory_rate(gpu) < costs->regret ? splits
                                                                                                      : 0;
}

bool rapt_route_ordered(rapt_route *r, const rapt_attention *p, const rapt_launch *prefill,
                        const rapt_gpu *gpu) {
    rapt_launch l = rapt_choose_kernel(RAPT_ROLE_ORDERED_DECODE, r->features, prefill->dim, gpu);
    if (!l.kernel || prefill->kernel != RAPT_SM90_PREFILL_LEAN || l.dim != prefill->dim || !p->batch ||
        !p->max_q_len || p->cache.latent || (int64_t)p->max_q_len * p->group > WORK_TILE_ROWS ||
        !size_block(&l, p, gpu))
        return false;
    const int work_tiles = p->cache.kv_heads,
              chunks = rapt_chunks_of((rapt_range){0, p->capacity}, RAPT_SM90_TILE_KEYS(l.dim)).end;
    rapt_decode_schedule d = {.short_len = p->max_q_len,
                              .rows_log2 = RAPT_MMA_ROWS_LOG2,
                              .splits = static_splits(p, (int64_t)work_tiles * p->batch, chunks, gpu),
                              .whole_teams = l.warps,
                              .is_ordered = true,
                              .chunk_rows = p->max_q_len * p->group,
                              .merger = RAPT_LAST_BLOCK};
    d.area_rows = chunks * d.chunk_rows;
    if (d.splits) {
        d.worker_blocks = 1, d.head_groups = p->cache.kv_heads, d.by_splits = rapt_divisor_of(d.splits);
        d.sequence_workers = work_tiles * d.splits, d.workers = d.sequence_workers * p->batch;
        if (d.splits > 1 && d.splits <= RAPT_MOST_CLUSTER_BLOCKS && d.workers <= rapt_most_clustered(gpu))
            d.merger = RAPT_OWN_CLUSTER;
    } else {
        rapt_form_workers(&d, p, gpu->usable,
                          RAPT_DECODE_TILE_KEYS(l.dim, BITS) * RAPT_DECODE_DATA_BYTES(l.dim, BITS), gpu);
    }
    const int64_t areas = d.splits == 1 ? 0 : d.splits ? work_tiles * p->batch : d.workers * d.worker_blocks;
    if (areas * d.area_rows * RAPT_PARTIAL_ROW_BYTES(p->cache.dim_v) > RAPT_PARTIAL_BYTES)
        return false;
    r->decode = l, r->schedule = d, r->short_len = d.short_len, r->decode_bytes = RAPT_PARTIAL_BYTES;
    r->name = "decode";
    return true;
}
