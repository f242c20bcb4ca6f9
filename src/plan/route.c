#include "plan/route.h"

#include "plan/features.h"

/* ---- What each kernel declares ---- */

#define LEAN                                                                                                   \
    (RAPT_FEATURE_SOFTMAX | RAPT_FEATURE_PAGED | RAPT_FEATURE_VARLEN | RAPT_FEATURE_APPEND |                   \
     RAPT_FEATURE_ROTARY | RAPT_FEATURE_CAUSAL | RAPT_FEATURE_WINDOW | RAPT_FEATURE_LSE |                      \
     RAPT_FEATURE_VALUE_SIZE | RAPT_FEATURE_SINKS)
#define INDIRECT                                                                                               \
    (RAPT_FEATURE_BATCH_IDX | RAPT_FEATURE_LEFTPAD | RAPT_FEATURE_CHUNK | RAPT_FEATURE_BATCH_INVARIANT |       \
     RAPT_FEATURE_SHARED_PREFIX | RAPT_TRAIT_KEY_OFFSETS)
#define SCORE_MOD (RAPT_FEATURE_SOFTCAP | RAPT_FEATURE_ALIBI | RAPT_FEATURE_TREE_MASK | RAPT_TRAIT_TINY_SCALE)
#define GATHERS (RAPT_FEATURE_FP8_CACHE | RAPT_TRAIT_NO_TMA)
#define SCALAR (RAPT_TRAIT_FLOAT32 | RAPT_TRAIT_UNALIGNED | RAPT_TRAIT_WIDE)

const rapt_kernel_spec rapt_kernel_specs[RAPT_KERNEL_IDS] = {
    [RAPT_DECODE_LEAN] = {LEAN | GATHERS, {64, 128, 192, 256}},
    [RAPT_DECODE] = {LEAN | GATHERS | INDIRECT | SCORE_MOD | RAPT_TRAIT_LATENT,
                     {64, 128, 192, 256, RAPT_LATENT_DIM}},
    [RAPT_SM90_PREFILL_LEAN] = {LEAN | INDIRECT, {64, 128, 192, 256}},
    [RAPT_SM90_PREFILL] = {LEAN | INDIRECT | SCORE_MOD, {64, 128, 192, 256}},
    [RAPT_SM80_PREFILL] = {LEAN | GATHERS | INDIRECT | SCORE_MOD, {64, 96, 128, 192, 256}},
    [RAPT_FALLBACK] = {LEAN | GATHERS | INDIRECT | SCORE_MOD | SCALAR | RAPT_TRAIT_LATENT |
                           RAPT_TRAIT_UNEVEN_ROPE,
                       {256, RAPT_MAX_HEAD_SIZE}},
    [RAPT_LIGHTNING_STEP] = {RAPT_FEATURE_LIGHTNING | SCALAR, {RAPT_MAX_STATE_SIZE}},
    [RAPT_LIGHTNING_CHUNKED] = {RAPT_FEATURE_LIGHTNING | RAPT_TRAIT_MANY_TOKENS | RAPT_TRAIT_UNALIGNED_POOL,
                                {64, 96, 128}},
    [RAPT_LIGHTNING_RECURRENT] = {RAPT_FEATURE_LIGHTNING | RAPT_TRAIT_MANY_TOKENS | RAPT_TRAIT_UNALIGNED_POOL |
                                      SCALAR,
                                  {RAPT_MAX_STATE_SIZE}},
};

/* The first of the kernels `first` to `last` that declares the features and holds the head size. */
static rapt_launch first_with(uint64_t features, int dim, rapt_kernel_id first, rapt_kernel_id last) {
    for (rapt_kernel_id id = first; id <= last; id++)
        for (const int32_t *size = rapt_kernel_specs[id].dims;
             *size && !(features & ~rapt_kernel_specs[id].features); size++)
            if (*size >= dim)
                return (rapt_launch){id, *size};
    return (rapt_launch){RAPT_NO_KERNEL};
}

/* ---- The constants of each architecture ---- */

typedef struct architecture {
    int capability; /* the first with these constants */
    /* Bytes in a microsecond: a multiprocessor's share of the memory's rate, and the most that it can read. */
    int share_rate, peak_rate;
    int planning_ns, combining_ns; /* what stream-K's sum adds to a call, and a launch that combines splits */
    int unit_bytes;                /* take as long to read as a block needs to change units */
    /* Up to this many rows for each KV head a sequence is decode's: in a batch with none longer, and otherwise.
     */
    int decode_rows, mixed_decode_rows;
    int side_by_side_percent; /* of the multiprocessors keep memory busy */
    int cached_bytes;         /* each half of L2 keeps its own copy of what its side reads */
} architecture;

/* Only Hopper's are measured; the other rates are from data sheets. Without wgmma, prefill cannot split keys.
 */
static const architecture architectures[] = {
    {80, 17000, 40000, 1000, 3000, 48 << 10, 64, 64, 0, 0},
    {86, 7000, 40000, 1000, 3000, 24 << 10, 64, 64, 0, 0},
    {90, 23500, 60000, 800, 800, 64 << 10, 64, 16, 55, 8 << 20},
    {100, 50000, 80000, 800, 800, 96 << 10, 64, 64, 0, 0},
    {120, 10000, 50000, 800, 800, 32 << 10, 64, 64, 0, 0},
};

static const architecture *architecture_of(const rapt_gpu *gpu) {
    const architecture *a = &architectures[sizeof architectures / sizeof *architectures - 1];
    while (a > architectures && a->capability > gpu->capability)
        a--;
    return a;
}

/* The `mma` family runs as on the GPUs with the least, so that any GPU can test their code. */
static int shared_bytes_of(const rapt_gpu *gpu) {
    return gpu->family == RAPT_FAMILY_MMA ? 99 << 10 : gpu->shared_bytes;
}

/* ---- Softmax attention ---- */

enum {
    ROW_TILE_LOG2 = 4,
    MAX_ROWS_LOG2 = 6,
    MAX_TEAM = 8,
    MIN_TEAMS = 4,
    BLOCK_RESERVE = 2
        << 10,          /* of shared memory: the driver's share of one more block, and of one that combines */
    SEGMENT_KEYS = 512, /* the least of a batch-invariant split */
    LEAST_RUN_BYTES = 16 << 10,
    STATIC_REGRET = 4 /* a static schedule may lose this many times what it saves, on the worst lengths */
};

static bool suits_tma(const rapt_view *view) {
    return view->data && (uint64_t)(view->outer | view->token | view->head) >> 40 == 0;
}

static uint64_t softmax_features(const rapt_attention *p) {
    const rapt_cache *c = &p->cache;
    const int vector = 16 / rapt_dtype_bytes(c->k.dtype);
    const bool is_wide = rapt_max(c->dim, c->dim_v) > RAPT_MAX_TUNED_DIM;
    bool aligned = c->dim % vector == 0 && c->dim_v % vector == 0, tma = true;
    const rapt_view *views[] = {&p->q, &p->out, &c->k, &c->v};
    for (int i = 0; i < 4; i++) {
        aligned = aligned && rapt_is_aligned(views[i], 16);
        tma = tma && suits_tma(views[i]);
    }
    return rapt_features_of(p) | rapt_when(p->q.dtype == RAPT_FLOAT32, RAPT_TRAIT_FLOAT32) |
           rapt_when(!aligned, RAPT_TRAIT_UNALIGNED) | rapt_when(!tma, RAPT_TRAIT_NO_TMA) |
           rapt_when(is_wide,
                     c->latent && c->dim_v <= RAPT_LATENT_DIM_V ? RAPT_TRAIT_LATENT : RAPT_TRAIT_WIDE) |
           rapt_when(p->rotary.pairs && c->dim != c->dim_v, RAPT_TRAIT_UNEVEN_ROPE) |
           rapt_when(p->scale < RAPT_MIN_FOLDED_SCALE, RAPT_TRAIT_TINY_SCALE) |
           rapt_when(p->key_offsets.width, RAPT_TRAIT_KEY_OFFSETS);
}

/* Sizes a decode block for units of `rows`, and returns how many fit on a multiprocessor. Of two small blocks,
 * one reads while the other changes units. */
static int size_decode_block(rapt_launch *l, bool fp8, int rows, bool may_pair, int shared_bytes) {
    static const struct {
        int blocks, warps, stages;
    } choices[] = {{2, 4, 3}, {1, 8, 3}, {1, 8, 2}, {1, 4, 3}, {1, 4, 2}, {1, 2, 3}};
    const int warp_bytes = RAPT_DECODE_WARP_KEYS(l->dim, fp8) * RAPT_DECODE_KEY_BYTES(l->dim, fp8);
    const int least_warps = (rows >> ROW_TILE_LOG2) * (l->dim == RAPT_LATENT_DIM ? 2 : 1);
    for (size_t i = !may_pair; i < sizeof choices / sizeof *choices; i++) {
        l->warps = choices[i].warps, l->stages = choices[i].stages;
        l->shared_bytes = l->stages * l->warps * warp_bytes + rows * (2 * l->dim + RAPT_DECODE_ROW_BYTES);
        if (l->warps >= least_warps &&
            choices[i].blocks * (l->shared_bytes + RAPT_DECODE_STATIC_BYTES + BLOCK_RESERVE) <=
                shared_bytes + BLOCK_RESERVE)
            return choices[i].blocks;
    }
    return 0;
}

/* The host knows only a bound on the lengths, which in a captured graph is loose. So the schedule is static
 * only if even one sequence at that bound, with all the others empty, loses little by it. */
static void consider_static(rapt_decode_schedule *d, const rapt_attention *p, const architecture *arch,
                            const rapt_gpu *gpu, int rows) {
    const rapt_cache *c = &p->cache;
    const int seen = rapt_min(p->mask.chunk ? p->mask.chunk : RAPT_MAX_SIZE, p->mask.left) +
                     rapt_min(p->max_q_len, p->capacity);
    const double unit_bytes = (double)rapt_min(p->capacity, seen) * (c->dim + (c->latent ? 0 : c->dim_v)) *
                              rapt_dtype_bytes(c->k.dtype);
    const int64_t units = (int64_t)rapt_ceil_div(rows, 1 << d->rows_log2) * d->head_groups,
                  all = units * p->batch;
    if (!all || all * d->team_size > RAPT_MAX_SIZE)
        return;
    const double unit_ns = 1000 * unit_bytes / arch->peak_rate;
    int splits = all < d->teams ? d->teams / (int)all : 1;
    splits = unit_ns - unit_ns / splits > arch->combining_ns ? splits : 1;
    const double stream_ns = 1000 * unit_bytes * c->kv_heads / arch->share_rate / gpu->multiprocessors;
    if (unit_ns / splits - stream_ns > STATIC_REGRET * (arch->planning_ns + (splits == 1) * arch->combining_ns))
        return;
    d->splits = splits;
    d->sequence_teams = (int)units * splits;
    d->teams = (int)all * splits;
}

/* Under batch invariance, nothing that shapes a sum may depend on the batch, or on the limit on
 * multiprocessors. */
static void schedule_decode(rapt_route *r, const rapt_attention *p, const architecture *arch,
                            const rapt_gpu *gpu) {
    rapt_decode_schedule *d = &r->schedule;
    const bool fp8 = p->cache.k.dtype == RAPT_FLOAT8_E4M3, is_limited = gpu->usable < gpu->multiprocessors;
    const int dim = r->decode.dim, rows = rapt_min(p->max_q_len, r->short_len) * p->group;
    const int area_rows = r->decode_bytes / RAPT_PARTIAL_ROW_BYTES(p->cache.dim_v) / 2;
    int blocks = 0;
    d->rows_log2 = ROW_TILE_LOG2;
    while (!p->batch_invariant && d->rows_log2 < MAX_ROWS_LOG2 && (r->prefix_bytes || rows > 1 << d->rows_log2))
        d->rows_log2++;
    /* Tall units read the keys less often, as long as their partial results leave room for enough blocks. */
    for (;; d->rows_log2--) {
        const bool may_pair =
            d->rows_log2 == ROW_TILE_LOG2 && !p->batch_invariant && !r->side_by_side_percent && !is_limited;
        const int resident =
            size_decode_block(&r->decode, fp8, 1 << d->rows_log2, may_pair, shared_bytes_of(gpu));
        blocks = rapt_min(rapt_min(resident * gpu->multiprocessors, area_rows >> d->rows_log2),
                          RAPT_MAX_DECODE_BLOCKS);
        if (d->rows_log2 == ROW_TILE_LOG2 || 4 * blocks >= 3 * gpu->multiprocessors)
            break;
    }
    const int tile_keys = RAPT_DECODE_TILE_KEYS(dim, fp8),
              tile_bytes = tile_keys * RAPT_DECODE_KEY_BYTES(dim, fp8);
    d->area_rows = p->batch_invariant ? area_rows / blocks : 1 << d->rows_log2;
    d->segment_step = p->batch_invariant ? SEGMENT_KEYS / tile_keys : 0;
    d->short_len = r->short_len;
    d->unit_cost = rapt_ceil_div(arch->unit_bytes, tile_bytes);
    d->least_run = rapt_ceil_div(LEAST_RUN_BYTES, tile_bytes);
    blocks = is_limited ? rapt_min(blocks, gpu->usable) : blocks;
    d->team_size = MAX_TEAM;
    while (d->team_size > 1 && (p->cache.kv_heads % d->team_size || blocks / d->team_size < MIN_TEAMS))
        d->team_size--;
    d->head_groups = p->cache.kv_heads / d->team_size;
    d->teams = blocks / d->team_size;
    if (!p->batch_invariant && !r->prefix_bytes && !r->prefill.kernel && !is_limited)
        consider_static(d, p, arch, gpu, rows);
}

rapt_route rapt_route_softmax(const rapt_attention *p, const rapt_gpu *gpu) {
    const architecture *arch = architecture_of(gpu);
    const int dim = rapt_max(p->cache.dim, p->cache.dim_v);
    rapt_route r = {.features = softmax_features(p)};
    const rapt_launch decode = first_with(r.features, dim, RAPT_DECODE_LEAN, RAPT_DECODE);
    if (!decode.kernel || gpu->family == RAPT_FAMILY_PLAIN) {
        r.prefill = first_with(r.features, p->cache.dim_v, RAPT_FALLBACK, RAPT_FALLBACK);
        r.name = r.prefill.kernel ? "plain" : NULL;
        return r;
    }
    const bool has_wgmma = gpu->has_sm90_code && gpu->capability == 90 && gpu->family == RAPT_FAMILY_BEST;
    rapt_launch prefill =
        first_with(r.features, dim, has_wgmma ? RAPT_SM90_PREFILL_LEAN : RAPT_SM80_PREFILL, RAPT_SM80_PREFILL);
    const bool is_sm90 = prefill.kernel && prefill.kernel != RAPT_SM80_PREFILL;
    /* The sm90 kernel for 192 has values of 128, and FP8 has fewer sizes, for the build's sake. */
    if (is_sm90 ? p->cache.dim_v > 128
                : r.features & RAPT_FEATURE_FP8_CACHE && prefill.dim % 128 && prefill.dim > 64)
        prefill.dim = prefill.dim > 128 ? 256 : 128;
    prefill.shared_bytes = is_sm90 ? RAPT_SM90_PREFILL_BYTES : RAPT_SM80_PREFILL_BYTES(prefill.dim);

    r.short_len = prefill.kernel ? rapt_max(arch->decode_rows / p->group, 1) : RAPT_MAX_SIZE;
    if (p->batch && p->max_q_len > r.short_len) {
        r.prefill = prefill;
        if (is_sm90 && !p->batch_invariant)
            r.short_len = rapt_max(arch->mixed_decode_rows / p->group, 1);
        /* The prefill kernel alone would be right too, but with other bits. */
        const bool is_ragged = p->batch > 1 && (int64_t)p->batch * p->max_q_len > p->queries.count;
        r.short_len = p->queries.offsets.width && (p->batch_invariant || is_ragged) ? r.short_len : 0;
    }
    const bool splits_prefill = r.prefill.kernel && is_sm90 && !p->batch_invariant;
    r.cached_bytes = arch->cached_bytes;
    r.prefix_bytes = r.short_len && p->shared_prefix && p->batch > 1 ? (splits_prefill ? 6 : 13) << 19 : 0;
    r.decode_bytes = !splits_prefill ? RAPT_PARTIAL_BYTES - r.prefix_bytes : (r.prefix_bytes ? 14 : 9) << 19;
    if (r.short_len) {
        r.decode = decode;
        r.side_by_side_percent =
            r.prefill.kernel && is_sm90 && gpu->usable == gpu->multiprocessors ? arch->side_by_side_percent : 0;
        schedule_decode(&r, p, arch, gpu);
    }
    const char *with_prefill[2][2] = {{"prefill", "decode+prefill"}, {"hopper", "decode+hopper"}};
    r.name = r.prefill.kernel ? with_prefill[is_sm90][r.short_len > 0] : "decode";
    r.tuned = prefill.kernel || p->max_q_len * p->group <= arch->decode_rows;
    return r;
}

/* ---- Lightning attention ---- */

enum { SHORT_TOKENS = 4, MAX_CHUNKED_DIM = 128, MAX_CHUNKED_STAGES = 4, CHUNKED_STATIC_BYTES = 2 << 10 };

rapt_route rapt_route_lightning(const rapt_recurrent *p, const rapt_gpu *gpu) {
    const bool is_tuned = gpu->family != RAPT_FAMILY_PLAIN, is_long = p->tokens.count > SHORT_TOKENS;
    const bool aligned = p->dim % 8 == 0 && p->dim_v % 8 == 0 && rapt_is_aligned(&p->q, 16) &&
                         rapt_is_aligned(&p->k, 16) && rapt_is_aligned(&p->v, 16) &&
                         rapt_is_aligned(&p->out, 16);
    const bool has_quads =
        p->dim_v % 4 == 0 && rapt_is_aligned(&p->pool.state, 4 * rapt_dtype_bytes(p->pool.state.dtype));
    rapt_route r = {RAPT_FEATURE_LIGHTNING | rapt_when(p->q.dtype == RAPT_FLOAT32, RAPT_TRAIT_FLOAT32) |
                    rapt_when(!aligned, RAPT_TRAIT_UNALIGNED) |
                    rapt_when(p->dim > MAX_CHUNKED_DIM, RAPT_TRAIT_WIDE) |
                    rapt_when(!has_quads, RAPT_TRAIT_UNALIGNED_POOL)};
    const rapt_launch chunked = first_with(r.features, p->dim, RAPT_LIGHTNING_CHUNKED, RAPT_LIGHTNING_CHUNKED);
    r.tuned = !is_long || (is_tuned && chunked.kernel);
    if (is_long && r.tuned && p->batch) {
        r.prefill = chunked;
        r.prefill.stages = MAX_CHUNKED_STAGES + 1;
        do {
            r.prefill.stages--;
            r.prefill.shared_bytes = RAPT_CHUNKED_BYTES(chunked.dim, r.prefill.stages);
        } while (r.prefill.shared_bytes + CHUNKED_STATIC_BYTES > shared_bytes_of(gpu));
    }
    r.features |= rapt_when(!r.prefill.kernel && p->tokens.count > 1, RAPT_TRAIT_MANY_TOKENS);
    const rapt_launch step = first_with(r.features, p->dim, RAPT_LIGHTNING_STEP, RAPT_LIGHTNING_STEP);
    const bool steps = is_tuned && p->batch && step.kernel;
    if (!r.prefill.kernel || p->tokens.offsets.width)
        r.decode =
            steps ? step : first_with(r.features, p->dim, RAPT_LIGHTNING_RECURRENT, RAPT_LIGHTNING_RECURRENT);
    r.short_len = steps ? 1 : r.prefill.kernel ? SHORT_TOKENS : RAPT_MAX_SIZE;
    const char *with_decode[2][2] = {{"recurrent", "recurrent+chunked"}, {"step", "step+chunked"}};
    r.name = r.decode.kernel ? with_decode[steps][r.prefill.kernel != RAPT_NO_KERNEL] : "chunked";
    return r;
}
