#include "plan/schedule/select.h"
#include "plan/features.h"
#include "plan/route/kernels.h"

enum { ROW_STEP = 8, KEY_STEP = RAPT_SELECT_TILE_KEYS, SMALLEST_TOP_K = 4, WARP = 32, WAITING_SHARE = 8 };

/* Few queries take several chunks each, as far as the workspace and the lists of one block allow. */
static void cut_windows(rapt_select_tiling *t, int tokens, int capacity, int count, const rapt_gpu *gpu) {
    const int bytes = RAPT_PARTIAL_BYTES / t->choosers, list_bytes = 8 * t->list_size,
              needed = rapt_ceil_div(capacity, RAPT_TOP_K_SCORES),
              most_lists = RAPT_TOP_K_SCORES / t->list_size - 1,
              room = (bytes / tokens - 2 * list_bytes) / (4 * RAPT_TOP_K_SCORES + list_bytes);
    t->chunks = rapt_max(rapt_min(rapt_min(needed, room), most_lists), 1);
    const bool carries = needed > t->chunks;
    /* On idle multiprocessors, the two steps are quickest if a chunk is as long as all the lists. */
    const int idle = rapt_min(gpu->usable / tokens / t->choosers, most_lists);
    while (!carries && needed > 1 && t->chunks < idle &&
           (t->chunks + 1) * (t->chunks + 1) <= capacity / t->list_size)
        t->chunks++;
    t->chunk_keys = !carries ? rapt_round_up(rapt_ceil_div(capacity, t->chunks), KEY_STEP)
                             : RAPT_TOP_K_SCORES - (t->chunks > 1 ? 0 : rapt_round_up(count, KEY_STEP));
    t->lists = (t->chunks > 1 ? t->chunks : 0) + 2 * carries;
    const int most =
        rapt_min(bytes / (4 * t->chunks * t->chunk_keys + t->lists * list_bytes), RAPT_SELECT_ROWS);
    t->rows = tokens <= most || most < ROW_STEP ? rapt_min(tokens, most) : most / ROW_STEP * ROW_STEP;
}

/* Smaller blocks, where they hold a row and there are more rows than the larger ones take at once. */
static int top_k_threads(int rows, int capacity, int count, const rapt_gpu *gpu) {
    if (count <= WARP && capacity <= RAPT_WARP_TOP_K_SCORES)
        return WARP;
    int share = 1;
    while (share < SMALLEST_TOP_K && rows > share * gpu->usable &&
           2 * share * (int64_t)capacity <= RAPT_TOP_K_SCORES)
        share *= 2;
    return RAPT_TOP_K_THREADS / share;
}

static rapt_select_tiling tiling_of(const rapt_selecting *s, const rapt_gpu *gpu) {
    const rapt_attention *p = &s->attention;
    const int tokens = rapt_max((int)rapt_total_tokens(&p->queries, p->batch), 1),
              capacity = rapt_max(p->capacity - 1, 0) / s->block + 1;
    rapt_select_tiling t = {.list_size = rapt_round_up(s->count, 4),
                            .choosers = s->weights.dtype ? 1 : rapt_min(p->heads, RAPT_MOST_CHOOSERS)};
    cut_windows(&t, tokens, capacity, s->count, gpu);
    const int rows = t.rows * t.choosers;
    t.threads = top_k_threads(rows, capacity, s->count, gpu);
    /* A few blocks that find the best start early, on multiprocessors of their own. */
    const int waiting = t.threads == WARP ? rapt_ceil_div(rows, RAPT_TOP_K_WARPS) + 1 : rows * t.chunks;
    t.score_blocks = gpu->usable - (tokens == t.rows && waiting <= gpu->usable / WAITING_SHARE ? waiting : 0);
    return t;
}

/* Keys in the queries' type, or under bfloat16 in one that it holds exactly. */
static bool has_usual_format(const rapt_attention *p) {
    const rapt_kv *k = &p->cache.k;
    if (k->rows.dtype == p->q.dtype)
        return !k->format.is_quantised || p->cache.dim <= RAPT_SELECT_DIM;
    return p->q.dtype == RAPT_BFLOAT16 && p->cache.dim <= RAPT_SELECT_DIM;
}

/* One in float32 for a key; or in FP4 one in a byte for each 16 or 32 channels. */
static bool has_usual_scales(const rapt_kv *k, int dim) {
    const rapt_scales *s = &k->scales;
    if (k->format.bits == 4)
        return (s->width == 16 || s->width == 32) && (s->rows.dtype == RAPT_FLOAT8_E8M0) == (s->width == 32);
    return !s->width || (s->width >= dim && s->rows.dtype == RAPT_FLOAT32);
}

/* The queries get no more memory than they can fill, and the stages the rest. */
static void size_fp8_block(rapt_route *r, const rapt_selecting *s) {
    const rapt_attention *p = &s->attention;
    const bool by_head = !s->weights.dtype;
    const int most = (by_head ? 1 : 2) * RAPT_SELECT_COLUMNS,
              heads_log2 = rapt_select_heads_log2(by_head ? r->tiling.choosers : p->heads, by_head);
    r->tiling.columns =
        rapt_max(rapt_min(1 << (rapt_ceil_log2(rapt_min(p->max_q_len, most)) + heads_log2), most),
                 RAPT_SELECT_STEP_COLUMNS);
    const int query_bytes = 2 * r->tiling.columns * RAPT_SELECT_DIM,
              room = (RAPT_SM90_BYTES - RAPT_SELECT_STATIC_BYTES - query_bytes) / RAPT_SELECT_STAGE_BYTES;
    r->decode.stages = room < RAPT_SELECT_STAGES ? RAPT_SELECT_GROUPS : RAPT_SELECT_STAGES;
    r->decode.shared_bytes = query_bytes + r->decode.stages * RAPT_SELECT_STAGE_BYTES;
    r->tiling.reads_once = p->max_q_len <= r->tiling.columns >> heads_log2;
}

rapt_route rapt_route_select(const rapt_selecting *s, const rapt_gpu *gpu) {
    const rapt_attention *p = &s->attention;
    const rapt_cache *c = &p->cache;
    const bool aligned = rapt_row_bytes(&c->k, c->dim) % 16 == 0 && rapt_is_aligned(&p->q, 16) &&
                         rapt_is_aligned(&c->k.rows, 16);
    rapt_route r = {
        .features = rapt_selecting_features(s) |
                    rapt_trait_when(p->q.dtype == RAPT_FLOAT32, RAPT_TRAIT_FLOAT32) |
                    rapt_trait_when(!aligned, RAPT_TRAIT_UNALIGNED) |
                    rapt_trait_when(s->weights.dtype &&
                                        p->heads > RAPT_SELECT_COLUMNS / (c->dim > RAPT_SELECT_DIM ? 2 : 1),
                                    RAPT_TRAIT_WIDE) |
                    rapt_trait_when(!has_usual_format(p), RAPT_TRAIT_UNUSUAL_CACHE) |
                    rapt_trait_when(s->weights.dtype ? s->block > 1 : s->block % WARP, RAPT_TRAIT_ODD_BLOCKS) |
                    rapt_trait_when(!has_usual_scales(&c->k, c->dim), RAPT_TRAIT_ODD_SCALES),
        .tiling = tiling_of(s, gpu)};
    r.decode = rapt_choose_kernel(RAPT_ROLE_SELECT | RAPT_ROLE_PLAIN, r.features, c->dim, gpu);
    const bool is_tuned = r.decode.kernel != RAPT_SELECT_FALLBACK;
    r.decode.shared_bytes = is_tuned * 2 * RAPT_SELECT_COLUMNS * RAPT_SELECT_DIM;
    r.name = !is_tuned ? "plain" : r.decode.kernel == RAPT_SM90_SELECT ? "select_hopper" : "select";
    if (r.decode.kernel == RAPT_SM90_SELECT && s->fast_accum && rapt_is_quantised(&p->q))
        r.decode.kernel = RAPT_SM90_FP8_SELECT, r.name = "select_hopper_fp8", size_fp8_block(&r, s);
    r.untuned =
        is_tuned ? NULL
        : r.features & RAPT_TRAIT_ODD_BLOCKS
            ? "the tensor cores choose single keys with weights, and without them blocks of a multiple of 32"
            : "the tensor cores choose keys for up to 256 heads of 128 or half as many of 256, in aligned "
              "rows: in 16 bits, or "
              "up to 128 in FP8 with one scale for a key, or under bfloat16 in NVFP4 or MXFP4";
    return r;
}
