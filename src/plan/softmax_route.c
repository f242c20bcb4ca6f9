#include "plan/route.h"

#include "plan/features.h"

#include <math.h>

/* ---- What each kernel declares ---- */

#define LEAN                                                                                                   \
    (RAPT_FEATURE_SOFTMAX | RAPT_FEATURE_PAGED | RAPT_FEATURE_VARLEN | RAPT_FEATURE_APPEND |                   \
     RAPT_FEATURE_ROTARY | RAPT_FEATURE_CAUSAL | RAPT_FEATURE_WINDOW | RAPT_FEATURE_LSE |                      \
     RAPT_FEATURE_VALUE_SIZE | RAPT_FEATURE_SINKS | RAPT_FEATURE_SHARED_PREFIX)
#define INDIRECT                                                                                               \
    (RAPT_FEATURE_BATCH_IDX | RAPT_FEATURE_LEFTPAD | RAPT_FEATURE_CHUNK | RAPT_FEATURE_BATCH_INVARIANT |       \
     RAPT_TRAIT_KEY_OFFSETS)
#define SCORE_MOD (RAPT_FEATURE_SOFTCAP | RAPT_FEATURE_ALIBI | RAPT_FEATURE_TREE_MASK | RAPT_TRAIT_TINY_SCALE)
#define GATHERS (RAPT_FEATURE_FP8_CACHE | RAPT_TRAIT_NO_TMA)

static const rapt_kernel_spec decode_kernels[] = {
    {RAPT_DECODE_LEAN, LEAN | GATHERS, {64, 128, 192, 256}},
    {RAPT_DECODE,
     LEAN | GATHERS | INDIRECT | SCORE_MOD | RAPT_TRAIT_LATENT,
     {64, 128, 192, 256, RAPT_LATENT_DIM}},
};
static const rapt_kernel_spec sm90_prefill_kernels[] = {
    {RAPT_SM90_PREFILL_LEAN, LEAN | INDIRECT, {64, 128, 192, 256}},
    {RAPT_SM90_PREFILL, LEAN | INDIRECT | SCORE_MOD, {64, 128, 192, 256}},
};
static const rapt_kernel_spec sm80_prefill_kernel = {
    RAPT_SM80_PREFILL, LEAN | GATHERS | INDIRECT | SCORE_MOD, {64, 96, 128, 192, 256}};
static const rapt_kernel_spec fallback_kernel = {RAPT_FALLBACK,
                                                 LEAN | GATHERS | INDIRECT | SCORE_MOD | RAPT_SCALAR_TRAITS |
                                                     RAPT_TRAIT_LATENT | RAPT_TRAIT_UNEVEN_ROPE,
                                                 {256, RAPT_MAX_HEAD_SIZE}};

/* ---- The constants of each architecture ---- */

typedef struct architecture {
    int capability; /* the first with these constants */
    int share_rate; /* bytes in a microsecond: a multiprocessor's share of the memory's rate */
    int launch_ns;  /* what one more kernel adds to a call */
    int unit_bytes; /* take as long to read as a block needs to change units */
    /* Up to this many rows for each KV head a sequence is decode's: in a batch with none longer, and otherwise.
     */
    int decode_rows, mixed_decode_rows;
    int side_by_side_percent; /* of the multiprocessors keep memory busy */
    int cached_bytes;         /* each half of L2 keeps its own copy of what its side reads */
} architecture;

/* Only Hopper's are measured; the other rates are from data sheets. Without wgmma, prefill cannot split keys.
 */
static const architecture architectures[] = {
    {80, 17000, 3000, 80 << 10, 64, 64, 0, 0},       {86, 7000, 3000, 32 << 10, 64, 64, 0, 0},
    {90, 23500, 700, 96 << 10, 64, 16, 55, 8 << 20}, {100, 50000, 700, 192 << 10, 64, 64, 0, 0},
    {120, 10000, 700, 48 << 10, 64, 64, 0, 0},
};

/* What a block of the decode kernel takes, in microseconds and bytes. Instructions and latency bound these, and
 * differ little between GPUs. They are fitted to an H100's times on 200 random batches. */
static const struct {
    double warp_rate, crew_rate; /* of K and V: that one warp can copy, and that one crew can multiply */
    double start, per_warp, per_element; /* of a block */
    double per_split, per_partial_byte;  /* of combining */
    double planning, per_unit;           /* of stream-K */
    double mean_length;                  /* of a batch's sequences, as a share of the bound */
    double straggling; /* the share of the longest split's time for which memory is not busy */
    double regret;     /* what a static schedule may lose on the worst lengths */
} costs = {6500, 18000, 11, 0.18, 7e-5, 3e-3, 1.1e-6, 2.7, 3.4, 0.67, 0.11, 22};

static const architecture *architecture_of(const rapt_gpu *gpu) {
    const architecture *a = &architectures[sizeof architectures / sizeof *architectures - 1];
    while (a > architectures && a->capability > gpu->capability)
        a--;
    return a;
}

/* ---- The route ---- */

enum {
    ROW_TILE_LOG2 = 4,
    MAX_ROWS_LOG2 = 6,
    MAX_TEAM = 8,
    MIN_TEAMS = 4,
    /* Of shared memory: the driver's share of one more block, and of one that combines. */
    BLOCK_RESERVE = 2 << 10,
    SEGMENT_BYTES = 256 << 10, /* the least of a batch-invariant split */
    LEAST_RUN_BYTES = 16 << 10,
    /* With this many heads for each multiprocessor, stream-K pays more for changing units than for smaller
       blocks. */
    PAIRED_DEPTH = 2,
    PAIRED_PREFIX_DEPTH = 6,
    DRAFT_TOKENS = 8,
    SMALL_CALL_BYTES = 4 << 20 /* of K and V */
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

/* Sizes a decode block for units of `rows`, and returns how many fit on a multiprocessor: `most`, or fewer. Of
 * several small blocks, one reads while another changes units. */
static int size_decode_block(rapt_launch *l, const rapt_attention *p, int rows, int most, const rapt_gpu *gpu) {
    static const struct {
        int blocks, warps, stages;
    } choices[] = {{4, 2, 3}, {2, 4, 3}, {2, 4, 2}, {1, 8, 3}, {1, 8, 2}, {1, 4, 3}, {1, 4, 2}, {1, 2, 3}};
    const bool fp8 = p->cache.k.dtype == RAPT_FLOAT8_E4M3;
    const int warp_bytes = RAPT_DECODE_WARP_KEYS(l->dim, fp8) * RAPT_DECODE_KEY_BYTES(l->dim, fp8);
    const int least_warps = (rows >> ROW_TILE_LOG2) * (l->dim == RAPT_LATENT_DIM ? 2 : 1);
    for (size_t i = 0; i < sizeof choices / sizeof *choices; i++) {
        l->warps = choices[i].warps, l->stages = choices[i].stages;
        l->shared_bytes = l->stages * l->warps * warp_bytes + rows * (2 * l->dim + RAPT_DECODE_ROW_BYTES);
        if (choices[i].blocks <= most && l->warps >= least_warps &&
            choices[i].blocks * (l->shared_bytes + RAPT_DECODE_STATIC_BYTES + BLOCK_RESERVE) <=
                rapt_shared_bytes(gpu) + BLOCK_RESERVE)
            return choices[i].blocks;
    }
    return 0;
}

static int rows_log2_for(int rows) {
    int log2 = ROW_TILE_LOG2;
    while (log2 < MAX_ROWS_LOG2 && rows > 1 << log2)
        log2++;
    return log2;
}

/* The most of K and V that one head of a sequence reads. */
static double head_bytes(const rapt_attention *p) {
    const rapt_cache *c = &p->cache;
    const int seen = rapt_min(p->mask.chunk ? p->mask.chunk : RAPT_MAX_SIZE, p->mask.left) +
                     rapt_min(p->max_q_len, p->capacity);
    return (double)rapt_min(p->capacity, seen) * (c->dim + (c->latent ? 0 : c->dim_v)) *
           rapt_dtype_bytes(c->k.dtype);
}

/* A way to run a batch, and the terms of its time in microseconds. */
typedef struct choice {
    rapt_launch launch;
    int resident, rows_log2, units, splits; /* `units` are a sequence's; stream-K has no `splits` */
    double rate, start, combining;          /* of a block */
    double time;
} choice;

static void price_block(choice *c, const rapt_attention *p, int rows) {
    const int warps = c->launch.warps, elements = rapt_min(rows, 1 << c->rows_log2) * p->cache.dim_v;
    c->rate = fmin(warps * costs.warp_rate, (warps >> (c->rows_log2 - ROW_TILE_LOG2)) * costs.crew_rate);
    c->start = costs.start + warps * costs.per_warp + elements * costs.per_element;
    c->combining = costs.per_split + 4 * elements * costs.per_partial_byte;
}

/* The static schedule that is fastest, or stream-K. The host knows only a bound on the lengths, which in a
 * captured graph is loose. So a static schedule counts only if even one sequence at that bound, with all the
 * others empty, loses little by it. */
static choice choose_schedule(const rapt_route *r, const rapt_attention *p, const architecture *arch,
                              const rapt_gpu *gpu, int rows) {
    const int sms = gpu->multiprocessors, area_rows = r->decode_bytes / RAPT_PARTIAL_ROW_BYTES(p->cache.dim_v);
    const double bytes = head_bytes(p), heads = (double)p->batch * p->cache.kv_heads,
                 launch = arch->launch_ns / 1e3;
    const double expected = costs.mean_length * bytes * heads, memory_rate = (double)arch->share_rate * sms;
    choice c = {r->decode, .rows_log2 = rows_log2_for(rows)};
    size_decode_block(&c.launch, p, 1 << c.rows_log2, 1, gpu);
    price_block(&c, p, rows);
    choice best = c;
    best.time = c.start + costs.planning + costs.per_unit * heads / sms +
                expected / fmin(memory_rate, sms * c.rate) + launch + sms * c.combining;
    for (; c.rows_log2 >= ROW_TILE_LOG2 && heads * rows < RAPT_MAX_SIZE; c.rows_log2--) {
        c.units = rapt_ceil_div(rows, 1 << c.rows_log2) * p->cache.kv_heads;
        const int units = c.units * p->batch, room = rapt_min(area_rows >> c.rows_log2, RAPT_MAX_DECODE_BLOCKS);
        for (int most = 4; most && units; most = c.resident / 2) {
            c.resident = size_decode_block(&c.launch, p, 1 << c.rows_log2, most, gpu);
            if (!c.resident)
                break;
            price_block(&c, p, rows);
            /* No splits, or as many as give each multiprocessor one block, or two. */
            for (int depth = 0; depth <= (units > sms ? 0 : rapt_min(c.resident, 2)); depth++) {
                c.splits = rapt_max(rapt_min(depth * sms, room) / units, 1);
                const int blocks = units * c.splits, later_waves = (blocks - 1) / (c.resident * sms);
                const double split = bytes / (c.splits * c.rate);
                c.time = fmax((c.start + split) * (1 + later_waves * costs.mean_length),
                              c.start + expected / memory_rate + costs.straggling * split) +
                         (c.splits > 1 ? launch + blocks * c.combining : 0);
                if (c.time < best.time && split - bytes * p->cache.kv_heads / memory_rate < costs.regret)
                    best = c;
            }
        }
    }
    return best;
}

/* Under batch invariance, nothing that shapes a sum may depend on the batch, or on the limit on
 * multiprocessors. */
static void schedule_stream_k(rapt_route *r, const rapt_attention *p, const architecture *arch,
                              const rapt_gpu *gpu, int rows) {
    rapt_decode_schedule *d = &r->schedule;
    const bool fp8 = p->cache.k.dtype == RAPT_FLOAT8_E4M3, is_limited = gpu->usable < gpu->multiprocessors;
    const int area_rows = r->decode_bytes / RAPT_PARTIAL_ROW_BYTES(p->cache.dim_v) / 2;
    const int64_t depth = (int64_t)p->batch * p->cache.kv_heads / gpu->multiprocessors;
    const bool pairs = !p->batch_invariant && !r->side_by_side_percent && !is_limited &&
                       depth >= (r->prefix_bytes ? PAIRED_PREFIX_DEPTH : PAIRED_DEPTH);
    int blocks = 0;
    d->rows_log2 = p->batch_invariant
                       ? ROW_TILE_LOG2
                       : rapt_max(rows_log2_for(rows), r->prefix_bytes ? MAX_ROWS_LOG2 - pairs : 0);
    /* Tall units read the keys less often, as long as their partial results leave room for enough blocks. */
    for (;; d->rows_log2--) {
        const int room = rapt_min(area_rows >> d->rows_log2, RAPT_MAX_DECODE_BLOCKS);
        const int most = pairs && room >= 2 * gpu->multiprocessors ? 2 : 1;
        blocks = rapt_min(size_decode_block(&r->decode, p, 1 << d->rows_log2, most, gpu) * gpu->multiprocessors,
                          room);
        if (d->rows_log2 == ROW_TILE_LOG2 || 4 * blocks >= 3 * gpu->multiprocessors)
            break;
    }
    const int tile_keys = RAPT_DECODE_TILE_KEYS(r->decode.dim, fp8),
              tile_bytes = tile_keys * RAPT_DECODE_KEY_BYTES(r->decode.dim, fp8);
    d->area_rows = p->batch_invariant ? area_rows / blocks : 1 << d->rows_log2;
    d->segment_step = p->batch_invariant ? SEGMENT_BYTES / tile_bytes : 0;
    d->short_len = r->short_len;
    d->unit_cost = rapt_ceil_div(arch->unit_bytes, tile_bytes);
    d->least_run = rapt_ceil_div(LEAST_RUN_BYTES, tile_bytes);
    blocks = is_limited ? rapt_min(blocks, gpu->usable) : blocks;
    d->team_size = MAX_TEAM;
    while (d->team_size > 1 && (p->cache.kv_heads % d->team_size || blocks / d->team_size < MIN_TEAMS))
        d->team_size--;
    d->head_groups = p->cache.kv_heads / d->team_size;
    d->teams = blocks / d->team_size;
}

static void schedule_decode(rapt_route *r, const rapt_attention *p, const architecture *arch,
                            const rapt_gpu *gpu) {
    const int rows = rapt_min(p->max_q_len, r->short_len) * p->group;
    const bool is_free =
        !p->batch_invariant && !r->prefix_bytes && !r->prefill.kernel && gpu->usable == gpu->multiprocessors;
    const choice c = is_free ? choose_schedule(r, p, arch, gpu, rows) : (choice){.splits = 0};
    if (!c.splits) {
        schedule_stream_k(r, p, arch, gpu, rows);
        return;
    }
    r->decode = c.launch;
    r->schedule = (rapt_decode_schedule){.short_len = r->short_len,
                                         .rows_log2 = c.rows_log2,
                                         .team_size = 1,
                                         .head_groups = p->cache.kv_heads,
                                         .teams = c.units * c.splits * p->batch,
                                         .splits = c.splits,
                                         .sequence_teams = c.units * c.splits,
                                         .area_rows = 1 << c.rows_log2};
}

rapt_route rapt_route_softmax(const rapt_attention *p, const rapt_gpu *gpu) {
    const architecture *arch = architecture_of(gpu);
    const int dim = rapt_max(p->cache.dim, p->cache.dim_v);
    rapt_route r = {.features = softmax_features(p)};
    const rapt_launch decode = rapt_first_with(r.features, dim, decode_kernels, 2);
    if (!decode.kernel || gpu->family == RAPT_FAMILY_PLAIN) {
        r.prefill = rapt_first_with(r.features, p->cache.dim_v, &fallback_kernel, 1);
        r.name = r.prefill.kernel ? "plain" : NULL;
        return r;
    }
    const bool has_wgmma = gpu->has_sm90_code && gpu->capability == 90 && gpu->family == RAPT_FAMILY_BEST;
    rapt_launch prefill = rapt_first_with(r.features, dim, sm90_prefill_kernels, has_wgmma ? 2 : 0);
    const bool is_sm90 = prefill.kernel != RAPT_NO_KERNEL;
    if (!is_sm90)
        prefill = rapt_first_with(r.features, dim, &sm80_prefill_kernel, 1);
    /* The sm90 kernel for 192 has values of 128, and FP8 has fewer sizes, for the build's sake. */
    if (is_sm90 ? p->cache.dim_v > 128
                : r.features & RAPT_FEATURE_FP8_CACHE && prefill.dim % 128 && prefill.dim > 64)
        prefill.dim = prefill.dim > 128 ? 256 : 128;
    prefill.shared_bytes = is_sm90 ? RAPT_SM90_PREFILL_BYTES : RAPT_SM80_PREFILL_BYTES(prefill.dim);

    r.short_len = prefill.kernel ? rapt_max(arch->decode_rows / p->group, 1) : RAPT_MAX_SIZE;
    /* A small call is all fixed cost, and decode's is the lower. */
    if (!p->batch_invariant && p->max_q_len <= DRAFT_TOKENS &&
        head_bytes(p) * p->batch * p->cache.kv_heads <= SMALL_CALL_BYTES)
        r.short_len = rapt_max(r.short_len, DRAFT_TOKENS);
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
