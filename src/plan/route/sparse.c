/* Attention to chosen keys. A work tile is some heads of one query, and all have equally many keys. */
#include "plan/records.h"
#include "plan/route/softmax.h"

enum {
    BUSY_WARPS = 8, /* on a multiprocessor, keep memory busy */
    /* Keys on each multiprocessor, times how often each is gathered, that repay the wide kernel's start. */
    WIDE_START_KEYS = 1024,
    LEAST_SPLIT_TILES = 2,
    MOST_CLUSTER_BLOCKS = 8,
    BUSY_PERCENT = 50,          /* of the multiprocessors, past which larger clusters gain nothing */
    LONGEST_WHOLE_BLOCK = 1024, /* of keys; a longer one may need cutting short */
    SMALL_BLOCKS = 2,           /* over a small cache, on a multiprocessor */
    SCORE_BUFFERS = 2           /* through which the warps of a block add up their scores */
};

static int64_t work_tiles_of(const rapt_attention *p, int rows_log2) {
    return rapt_total_tokens(&p->queries, p->batch) * p->cache.kv_heads *
           rapt_ceil_div(p->group, 1 << rows_log2);
}

/* The wide kernel gathers each key once for 64 rows, and the other for 16. But that one starts sooner. */
static bool prefers_wide(const rapt_route *r, const rapt_attention *p, const rapt_gpu *gpu) {
    const double gathered = (double)work_tiles_of(p, RAPT_MMA_ROWS_LOG2) * p->chosen.count * p->chosen.block;
    const int gathers = rapt_ceil_div(rapt_min(p->group, RAPT_WIDE_ROWS), 1 << RAPT_MMA_ROWS_LOG2);
    const bool is_small = !p->batch_invariant && gathered * gathers <= (double)WIDE_START_KEYS * gpu->usable;
    return r->features & RAPT_TRAIT_LATENT &&
           ((p->group > 1 << RAPT_MMA_ROWS_LOG2 && !is_small) || r->features & RAPT_TRAIT_FINE_SCALES);
}

/* Whether a tile of keys is rows of one page, a short stride apart. */
static bool has_whole_tiles(const rapt_attention *p) {
    const rapt_cache *c = &p->cache;
    const int keys = RAPT_SPARSE_KEYS(c->v.format.bits, false);
    return p->chosen.block % keys == 0 && p->chosen.block <= LONGEST_WHOLE_BLOCK &&
           (!p->table.width || c->page_size % keys == 0) &&
           (uint64_t)(c->k.rows.token | c->v.rows.token) <= INT32_MAX / RAPT_SMALL_TILE_KEYS;
}

typedef struct block_shape {
    int rows_log2, keys;   /* of a tile */
    int resident;          /* on a multiprocessor */
    int partial_row_bytes; /* 0 if the splits are a cluster, and merge by themselves */
} block_shape;

static block_shape size_block(rapt_launch *l, const rapt_attention *p, const rapt_gpu *gpu) {
    if (rapt_is_small_decode(l)) {
        const int least = rapt_max(rapt_least_rows_log2(l), 0);
        block_shape b = {rapt_min(rapt_max(rapt_ceil_log2(p->group), least), RAPT_WGMMA_ROWS_LOG2),
                         RAPT_SMALL_TILE_KEYS, 0, RAPT_PARTIAL_ROW_BYTES(p->cache.dim_v)};
        while (!(b.resident = rapt_size_small_block(l, p, 1 << b.rows_log2, SMALL_BLOCKS, gpu)) &&
               b.rows_log2 > least)
            b.rows_log2--;
        b.keys *= l->warps * l->rows / RAPT_SMALL_PARTS(l->dim) >> b.rows_log2;
        return b;
    }
    if (l->kernel == RAPT_SM90_BLOCKS) {
        l->warps = RAPT_BLOCKS_WARPS, l->shared_bytes = RAPT_BLOCKS_BYTES;
        return (block_shape){.rows_log2 = RAPT_MMA_ROWS_LOG2,
                             .keys = RAPT_BLOCKS_WARPS * RAPT_SPARSE_KEYS(p->cache.v.format.bits, false)};
    }
    l->warps = l->dim / RAPT_SPARSE_CHANNELS;
    if (l->kernel == RAPT_SM90_WIDE) {
        l->shared_bytes = RAPT_SM90_BYTES;
        return (block_shape){.rows_log2 = RAPT_WGMMA_ROWS_LOG2,
                             .keys = RAPT_WIDE_KEYS,
                             .resident = 1,
                             .partial_row_bytes = RAPT_NARROW_ROW_BYTES(rapt_out_dim(p))};
    }
    const int bits = p->cache.v.format.bits;
    const bool latent = l->dim == RAPT_LATENT_DIM;
    const int keys = RAPT_SPARSE_KEYS(bits, latent),
              score_bytes = (keys << RAPT_MMA_ROWS_LOG2) * (int)sizeof(float);
    l->shared_bytes = l->warps * (RAPT_SPARSE_STAGES(bits, latent) * RAPT_SPARSE_STAGE_BYTES(bits, latent) +
                                  (l->warps > 1 ? SCORE_BUFFERS * score_bytes : 0));
    const int fitting = gpu->shared_bytes / (l->shared_bytes + RAPT_BLOCK_RESERVE);
    return (block_shape){.rows_log2 = RAPT_MMA_ROWS_LOG2,
                         .keys = keys,
                         .resident = rapt_max(rapt_min(BUSY_WARPS / l->warps, fitting), 1),
                         .partial_row_bytes = RAPT_PARTIAL_ROW_BYTES(p->cache.dim_v)};
}

/* Work tiles are split until they fill the GPU once. */
static int splits_of(const rapt_attention *p, const block_shape *b, int work_tiles, const rapt_gpu *gpu) {
    if (p->batch_invariant || !work_tiles)
        return 1;
    const int most = rapt_ceil_div(p->chosen.count * p->chosen.block, b->keys) / LEAST_SPLIT_TILES;
    if (!b->partial_row_bytes) {
        int size = 1;
        while (size < MOST_CLUSTER_BLOCKS && 2 * size <= most &&
               (int64_t)work_tiles * size < gpu->usable * BUSY_PERCENT / 100)
            size *= 2;
        return size;
    }
    const int room = RAPT_PARTIAL_BYTES / b->partial_row_bytes >> b->rows_log2;
    return rapt_max(rapt_min(rapt_min(b->resident * gpu->usable, room) / work_tiles, most), 1);
}

rapt_attention rapt_as_sparse(const rapt_attention *p) {
    rapt_attention sparse = *p;
    const int64_t window = (int64_t)p->mask.left + p->mask.right + 1;
    if (!p->chosen.block)
        sparse.chosen =
            (rapt_chosen){.count = p->tree.width || window > p->capacity ? p->capacity : (int)window,
                          .block = 1,
                          .by_block = rapt_divisor_of(1)};
    return sparse;
}

bool rapt_route_sparse(rapt_route *r, const rapt_attention *given, int dim, const rapt_gpu *gpu) {
    const rapt_attention sparse = rapt_as_sparse(given), *p = &sparse;
    const int roles = RAPT_ROLE_SPARSE | (prefers_wide(r, p, gpu) ? RAPT_ROLE_WIDE_SPARSE : 0) |
                      (has_whole_tiles(p) ? RAPT_ROLE_BLOCKS : 0);
    r->decode = rapt_choose_kernel(roles, r->features, dim, gpu);
    if (!r->decode.kernel)
        r->decode = rapt_choose_kernel(RAPT_ROLE_ANY_DECODE, r->features, dim, gpu);
    if (!r->decode.kernel || !rapt_fits(r->decode, p, gpu))
        return false;
    const bool is_wide = r->decode.kernel == RAPT_SM90_WIDE;
    const block_shape b = size_block(&r->decode, p, gpu);
    const int work_tiles = (int)work_tiles_of(p, b.rows_log2), splits = splits_of(p, &b, work_tiles, gpu);
    r->short_len = RAPT_MAX_SIZE, r->decode_bytes = RAPT_PARTIAL_BYTES;
    r->schedule = r->wide_schedule = (rapt_decode_schedule){.short_len = r->short_len,
                                                            .rows_log2 = b.rows_log2,
                                                            .worker_blocks = 1,
                                                            .head_groups = p->cache.kv_heads,
                                                            .workers = rapt_max(work_tiles * splits, 1),
                                                            .splits = splits,
                                                            .area_rows = 1 << b.rows_log2};
    /* Two blocks of one query share the widening of its keys. */
    const bool pairs = is_wide && p->cache.v.format.is_quantised &&
                       rapt_ceil_div(p->group, RAPT_WIDE_ROWS) % 2 == 0 && gpu->usable > 1;
    const int size = r->wide_schedule.worker_blocks = pairs ? 2 : 1;
    r->wide_blocks = rapt_max(rapt_min(r->schedule.workers, gpu->usable) / size, 1) * size;
    r->name = is_wide ? "sparse_hopper" : r->decode.kernel == RAPT_SM90_BLOCKS ? "sparse_blocks" : "sparse";
    return true;
}
