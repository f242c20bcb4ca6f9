/* Hopper's kernel for rows of 512 that are both key and value, in one cache or in two. */
#include "plan/records.h"
#include "plan/route/softmax.h"

enum { MOST_UNSPLIT_TILES = 3 /* take as long as one does, with its partial result and the combining */ };

/* Rows that bfloat16 holds exactly: its own, DeepSeek-V4's and V4.1's. */
static bool has_exact_rows(const rapt_attention *p) {
    const rapt_cache *c = &p->cache;
    const rapt_scales *scales = &c->v.scales;
    const bool is_whole = rapt_keys_hold_values(c) && !p->qv.dtype && c->dim == c->dim_v,
               has_tail = p->keys_are_values && c->dim == RAPT_LATENT_ROPE_DIM,
               has_powers = scales->rows.dtype == RAPT_FLOAT8_E8M0 && scales->width == RAPT_LATENT_GROUP &&
                            c->v.format.bits == 8,
               has_quads = rapt_holds_scales(&c->v) && scales->step == 1 &&
                           rapt_is_aligned(&scales->rows, sizeof(uint32_t));
    return p->q.dtype == RAPT_BFLOAT16 && rapt_out_dim(p) == RAPT_LATENT_DIM_V && c->kv_heads == 1 &&
           (is_whole || has_tail) && (!c->v.format.is_quantised || has_powers || (is_whole && has_quads));
}

static bool has_short_strides(const rapt_attention *p) {
    const rapt_cache *c = &p->cache;
    const rapt_view *planes[] = {&c->k.rows, &c->v.rows, &c->v.scales.rows};
    uint64_t strides = (uint64_t)(p->out.head | c->v.scales.step * RAPT_VECTOR_BYTES);
    for (size_t i = 0; i < sizeof planes / sizeof(const rapt_view *); i++)
        strides |= (uint64_t)(planes[i]->outer | planes[i]->token);
    return strides <= INT32_MAX && rapt_suits_tma(&p->q);
}

static rapt_launch kernel_for(const rapt_attention *p, rapt_features features, const rapt_gpu *gpu) {
    return rapt_choose_kernel(has_exact_rows(p) && has_short_strides(p) ? RAPT_ROLE_COMPRESSED : 0, features,
                              RAPT_LATENT_DIM, gpu);
}

/* The most that a query has. */
static int tiles_of(const rapt_attention *p) {
    const rapt_chosen chosen = rapt_as_sparse(p).chosen;
    return rapt_ceil_div(chosen.count * chosen.block, RAPT_WIDE_KEYS);
}

static int work_tiles_of(const rapt_attention *p) {
    return (int)rapt_total_tokens(&p->queries, p->batch) * rapt_ceil_div(p->heads, RAPT_WIDE_ROWS);
}

/* Work tiles are split until they fill the GPU once. */
static void schedule(rapt_route *r, const rapt_attention *p, int tiles, const rapt_gpu *gpu) {
    const int work_tiles = work_tiles_of(p),
              room = RAPT_PARTIAL_BYTES / RAPT_NARROW_ROW_BYTES(RAPT_LATENT_DIM_V) / RAPT_WIDE_ROWS,
              most = rapt_max(rapt_min(gpu->usable, room) / rapt_max(work_tiles, 1), 1),
              each = rapt_ceil_div(tiles, most),
              splits = p->batch_invariant || !work_tiles || tiles - each < MOST_UNSPLIT_TILES
                           ? 1
                           : rapt_ceil_div(tiles, each);
    r->short_len = RAPT_MAX_SIZE, r->decode_bytes = RAPT_PARTIAL_BYTES;
    r->decode.shared_bytes = RAPT_SM90_BYTES;
    r->schedule = (rapt_decode_schedule){.short_len = r->short_len,
                                         .rows_log2 = RAPT_WGMMA_ROWS_LOG2,
                                         .worker_blocks = 1,
                                         .head_groups = 1,
                                         .workers = work_tiles * splits,
                                         .splits = splits,
                                         .area_rows = RAPT_WIDE_ROWS};
    r->wide_blocks = rapt_max(rapt_min(r->schedule.workers, gpu->usable), 1);
    r->name = "compressed";
}

bool rapt_route_compressed(rapt_route *r, const rapt_attention *p, const rapt_gpu *gpu) {
    /* Few heads waste its rows. And the wide kernel is faster once it is busy, if there is nothing to expand.
     */
    const bool is_busy = p->batch_invariant || work_tiles_of(p) > gpu->usable;
    if (!p->keys_are_values &&
        (p->group <= 1 << RAPT_MMA_ROWS_LOG2 || (is_busy && !p->cache.v.format.is_quantised)))
        return false;
    r->decode = kernel_for(p, r->features, gpu);
    if (r->decode.kernel)
        schedule(r, p, tiles_of(p), gpu);
    return r->decode.kernel;
}

rapt_route rapt_route_with_window(const rapt_attention *p, const rapt_attention *window, const rapt_gpu *gpu) {
    rapt_route r = {.features = rapt_softmax_features(p), .takes_window = true};
    r.decode = kernel_for(p, r.features, gpu);
    if (!r.decode.kernel || !kernel_for(window, rapt_softmax_features(window), gpu).kernel)
        return rapt_route_softmax(p, gpu);
    schedule(&r, p, tiles_of(p) + tiles_of(window), gpu);
    return r;
}
