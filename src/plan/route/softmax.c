/* Which of softmax attention's kernels take which sequences of a batch. */
#include "plan/route/softmax.h"

#include "plan/divide.h"

#include <math.h>

enum {
    SMALL_CALL_BYTES = 4 * RAPT_MIB,        /* of K and V */
    SMALL_USUAL_CALL_BYTES = 12 * RAPT_MIB, /* in 16 bits, with heads up to 256 */
    WIDE_OVERHEAD = 4,                      /* take as long as the wide kernel needs to change work tiles */
    WIDE_BOX_KEYS = 8,                      /* that one of its copies by TMA brings */
    WIDE_MANY_ROW_TILES = 8,                /* with so many, an odd one out hardly counts */
    NARROW_LATENT_DIM = 320                 /* its form for values up to 256 */
};

/* The head sizes that every form of a kernel is built for. */
static int next_power_of_two(int dim) {
    return 1 << rapt_ceil_log2(dim);
}

static bool is_ragged(const rapt_attention *p) {
    return p->queries.offsets.width && p->batch > 1 && (int64_t)p->batch * p->max_q_len > p->queries.count;
}

static bool is_sm90(const rapt_launch *prefill) {
    return prefill->kernel && prefill->kernel != RAPT_SM80_PREFILL;
}

/* ---- The kernels that have the problem's features ---- */

/* With scales for each token, a row's bits in the usual kernel depend on keys that only other rows see. */
static rapt_launch decode_kernel(const rapt_route *r, const rapt_attention *p, int dim, const rapt_gpu *gpu) {
    const bool is_scaled = r->features & RAPT_FEATURE_TOKEN_SCALES ||
                           (r->features & RAPT_QUANTISED_FEATURES && dim > RAPT_MAX_PREFILL_DIM);
    rapt_launch l = rapt_choose_kernel(
        is_scaled && p->batch_invariant ? RAPT_ROLE_ANY_DECODE : RAPT_ROLE_DECODE, r->features, dim, gpu);
    l.scaled = is_scaled && !rapt_is_small_decode(&l);
    if (l.scaled && l.dim < RAPT_MAX_PREFILL_DIM)
        l.dim = next_power_of_two(l.dim);
    return l;
}

static rapt_launch wide_kernel(const rapt_route *r, const rapt_attention *p, int dim, const rapt_gpu *gpu) {
    rapt_launch l = rapt_choose_kernel(RAPT_ROLE_WIDE, rapt_prefill_features(r), dim, gpu);
    const int columns = rapt_max(p->qv.dtype ? 0 : p->cache.dim, p->cache.dim_v + RAPT_LATENT_ROPE_DIM);
    if (r->features & RAPT_TRAIT_LATENT && !(r->features & RAPT_QUANTISED_FEATURES) &&
        columns <= NARROW_LATENT_DIM)
        l.dim = NARROW_LATENT_DIM;
    l.shared_bytes = RAPT_SM90_BYTES;
    return l;
}

static rapt_launch prefill_kernel(const rapt_route *r, const rapt_attention *p, int dim, const rapt_gpu *gpu) {
    const rapt_features features = rapt_prefill_features(r);
    const bool multiplies_fp8 = features & RAPT_FEATURE_FP8_QUERIES;
    const bool expands = features & RAPT_SMALL_CACHES && p->q.dtype == RAPT_BFLOAT16;
    rapt_launch l = rapt_choose_kernel(RAPT_ROLE_PREFILL | (expands ? RAPT_ROLE_SMALL_PREFILL : 0) |
                                           (multiplies_fp8 ? RAPT_ROLE_FP8_PREFILL : 0),
                                       features, dim, gpu);
    /* The sm90 kernel for 192 has values of 128, and quantised caches have fewer sizes, for the build's sake.
     */
    if (l.kernel &&
        ((is_sm90(&l) && p->cache.dim_v > RAPT_MAX_PREFILL_DIM / 2) || features & RAPT_QUANTISED_FEATURES))
        l.dim = next_power_of_two(l.dim);
    l.shared_bytes = is_sm90(&l) ? RAPT_SM90_BYTES : RAPT_SM80_PREFILL_BYTES(l.dim, false);
    return l;
}

/* Up to this many queries, a batch needs no prefill kernel. */
static int longest_decode(const rapt_route *r, const rapt_attention *p, const rapt_gpu *gpu) {
    const bool is_usual = !(r->features & (RAPT_QUANTISED_FEATURES | RAPT_TRAIT_LATENT)) &&
                          rapt_max(p->cache.dim, p->cache.dim_v) <= RAPT_MAX_PREFILL_DIM;
    const int small = is_usual ? SMALL_USUAL_CALL_BYTES : SMALL_CALL_BYTES;
    int length = rapt_max(rapt_architecture_of(gpu)->decode_rows / p->group, 1);
    if (p->batch_invariant) /* the usual decode has other bits than the prefill */
        length = -1;
    /* A small call is all fixed cost, and decode's is the lower. */
    else if (p->max_q_len <= RAPT_DRAFT_TOKENS && rapt_batch_bytes(p) <= small)
        length = rapt_max(length, RAPT_DRAFT_TOKENS);
    return r->features & RAPT_TRAIT_PLACED_TREE ? rapt_max(length, RAPT_MAX_TREE_SIZE) : length;
}

/* ---- The wide kernel ---- */

/* It plans on the device. With more rows than a block holds, two blocks share each copy of the keys. */
static void schedule_wide(rapt_route *r, const rapt_attention *p, const rapt_gpu *gpu) {
    const int rows = (int)fmin((double)p->max_q_len * p->group, WIDE_MANY_ROW_TILES * RAPT_WIDE_ROWS);
    const bool multicasts = !(r->features & (RAPT_QUANTISED_FEATURES | RAPT_TRAIT_NO_TMA)) &&
                            (!p->table.width || p->cache.page_size % WIDE_BOX_KEYS == 0);
    const int row_tiles = rapt_ceil_div(rows, RAPT_WIDE_ROWS);
    const int size = multicasts && row_tiles % 2 == 0 && row_tiles && gpu->usable > 1 ? 2 : 1;
    const int area_rows = rows < RAPT_WIDE_ROWS && !r->prefix_bytes ? rapt_max(rows, 1) : RAPT_WIDE_ROWS;
    const int room = r->decode_bytes / (2 * area_rows * RAPT_NARROW_ROW_BYTES(p->cache.dim_v));
    r->wide_blocks = gpu->usable / size * size;
    r->wide_schedule = (rapt_decode_schedule){.short_len = r->short_len,
                                              .rows_log2 = RAPT_WGMMA_ROWS_LOG2 + size - 1,
                                              .worker_blocks = size,
                                              .head_groups = p->cache.kv_heads,
                                              .workers = rapt_min(r->wide_blocks, room) / size,
                                              .overhead = WIDE_OVERHEAD,
                                              .least_share = 1,
                                              .area_rows = area_rows};
}

/* With one tile of rows, mma.sync nearly keeps up with memory, and its lean body over a latent cache does. It
 * starts sooner, and widens codes with more warps. */
static bool prefers_mma(const rapt_route *r, const rapt_attention *p, const rapt_launch *decode,
                        const rapt_gpu *gpu) {
    const rapt_decode_costs *costs = &rapt_costs_of_decode;
    const double reading = rapt_batch_bytes(p) / rapt_memory_rate(gpu),
                 row_tiles = ceil((double)p->max_q_len * p->group / (1 << RAPT_MMA_ROWS_LOG2));
    if (decode->kernel == RAPT_DECODE_LEAN && r->features & RAPT_TRAIT_LATENT)
        return row_tiles <= 1 ||
               (p->max_q_len <= longest_decode(r, p, gpu) && row_tiles * reading < costs->tall_break_even);
    return row_tiles <= 1 && (p->cache.v.format.is_quantised || reading < costs->wide_break_even);
}

static bool is_all_wide(const rapt_route *r, const rapt_attention *p, const rapt_launch *decode,
                        const rapt_gpu *gpu) {
    return !(r->features & RAPT_TRAIT_PLACED_TREE) && !p->batch_invariant && p->batch &&
           !prefers_mma(r, p, decode, gpu);
}

static void route_all_wide(rapt_route *r, const rapt_attention *p, rapt_launch wide, const rapt_gpu *gpu) {
    r->decode = wide;
    r->short_len = RAPT_MAX_SIZE;
    /* Sharing saves only reading, which a block with all its rows does not wait for. */
    r->sharing_len = RAPT_WIDE_ROWS / 2 / p->group;
    rapt_divide_wide_workspace(r, p, gpu);
    schedule_wide(r, p, gpu);
    r->name = "wide";
}

/* ---- Decode, prefill or both ---- */

/* In a batch that has a prefill kernel, the sequences that decode keeps. */
static int longest_beside_prefill(const rapt_route *r, const rapt_attention *p, const rapt_gpu *gpu) {
    if (r->features & RAPT_TRAIT_PLACED_TREE)
        return r->short_len;
    if (p->batch_invariant || !is_ragged(p))
        return 0;
    return is_sm90(&r->prefill) ? rapt_max(rapt_architecture_of(gpu)->mixed_decode_rows / p->group, 1)
                                : r->short_len;
}

static const char *name_of(const rapt_route *r) {
    if (!r->prefill.kernel)
        return "decode";
    if (r->prefill.kernel == RAPT_SM90_WIDE)
        return r->decode.kernel ? "decode+wide" : "wide";
    if (is_sm90(&r->prefill))
        return r->decode.kernel ? "decode+hopper" : "hopper";
    return r->decode.kernel ? "decode+prefill" : "prefill";
}

static void route_by_length(rapt_route *r, const rapt_attention *p, rapt_launch decode, rapt_launch prefill,
                            const rapt_gpu *gpu) {
    const rapt_architecture *arch = rapt_architecture_of(gpu);
    r->short_len = prefill.kernel ? longest_decode(r, p, gpu) : RAPT_MAX_SIZE;
    if ((p->batch || r->short_len < 0) && p->max_q_len > r->short_len) {
        r->prefill = prefill;
        r->short_len = longest_beside_prefill(r, p, gpu);
    }
    r->cached_bytes = arch->cached_bytes;
    r->sharing_len = r->short_len;
    rapt_divide_workspace(r, p, is_sm90(&r->prefill) && r->prefill.kernel != RAPT_SM90_WIDE, gpu);
    if (r->prefill.kernel == RAPT_SM90_WIDE)
        schedule_wide(r, p, gpu);
    if (r->short_len) {
        const bool shares_gpu =
            is_sm90(&r->prefill) && r->prefill.kernel != RAPT_SM90_WIDE && gpu->usable == gpu->multiprocessors;
        r->decode = decode;
        r->side_by_side_percent = shares_gpu ? arch->side_by_side_percent : 0;
        rapt_schedule_decode(r, p, gpu);
    }
    r->name = name_of(r);
}

/* False if no tensor-core kernel has the route's features. */
static bool route_dense(rapt_route *r, const rapt_attention *p, int dim, const rapt_gpu *gpu) {
    const rapt_launch decode = decode_kernel(r, p, dim, gpu);
    if (!decode.kernel || !rapt_fits(decode, p, gpu))
        return false;
    const bool is_wide = dim > RAPT_MAX_PREFILL_DIM;
    const rapt_launch prefill = is_wide ? wide_kernel(r, p, dim, gpu) : prefill_kernel(r, p, dim, gpu);
    if (p->batch_invariant && rapt_route_ordered(r, p, &prefill, gpu))
        return true;
    if (prefill.kernel == RAPT_SM90_WIDE && is_all_wide(r, p, &decode, gpu))
        route_all_wide(r, p, prefill, gpu);
    else
        route_by_length(r, p, decode, prefill, gpu);
    const bool has_prompts =
        p->max_q_len > 1 && (int64_t)p->max_q_len * p->group > rapt_architecture_of(gpu)->decode_rows;
    if (has_prompts && !prefill.kernel)
        r->untuned = r->features & (RAPT_SMALL_CACHES | RAPT_TRAIT_MIXED_TYPES)
                         ? "prompts over a small cache run on the decode kernel, but for heads of 64, 128 or "
                           "256 in bfloat16 on Hopper, in the formats of allocate_cache"
                     : is_wide ? "prompts with heads past 256 run on the decode kernel, except on Hopper"
                               : "prompts over scales for each token run on the decode kernel";
    return true;
}

static bool route_biased(rapt_route *r, int dim, const rapt_gpu *gpu) {
    r->prefill = rapt_choose_kernel(RAPT_ROLE_BIASED, r->features, dim, gpu);
    r->prefill.shared_bytes = RAPT_SM80_PREFILL_BYTES(r->prefill.dim, true);
    r->name = "biased";
    return r->prefill.kernel;
}

rapt_route rapt_route_softmax(const rapt_attention *p, const rapt_gpu *gpu) {
    rapt_route r = {.features = rapt_softmax_features(p)};
    const int dim = r.features & RAPT_TRAIT_LATENT ? RAPT_LATENT_DIM : rapt_max(p->cache.dim, p->cache.dim_v);
    const bool is_routed = p->bias.rows.dtype ? route_biased(&r, dim, gpu)
                           : rapt_gathers_keys(p)
                               ? rapt_route_compressed(&r, p, gpu) || rapt_route_sparse(&r, p, dim, gpu)
                               : route_dense(&r, p, dim, gpu);
    if (!is_routed) {
        r.decode.kernel = RAPT_NO_KERNEL;
        r.prefill = rapt_choose_kernel(RAPT_ROLE_PLAIN, r.features, rapt_out_dim(p), gpu);
        r.name = r.prefill.kernel ? "plain" : NULL;
        r.untuned = rapt_plain_reason(r.features, gpu);
    }
    return r;
}
