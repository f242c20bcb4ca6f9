/* What tells softmax attention's kernels apart, beside the features of rapt.h. */
#include "plan/append.h"
#include "plan/features.h"
#include "plan/records.h"
#include "plan/route/softmax.h"

static bool has_groups_of(const rapt_cache *c, int step) {
    return (c->k.scales.width % step == 0 || c->k.scales.width >= c->dim || rapt_holds_scales(&c->k)) &&
           (c->v.scales.width % step == 0 || c->v.scales.width >= c->dim_v || rapt_holds_scales(&c->v));
}

/* Its scales are whole words; a row of integers has one, unless the cache is latent. */
static bool is_usual_side(const rapt_kv *kv, int dim, bool is_latent) {
    return rapt_holds_scales(kv) ? kv->scales.step == 1 && rapt_is_aligned(&kv->scales.rows, sizeof(uint32_t))
                                 : rapt_format_has(kv->rows.dtype, RAPT_ROTATED) &&
                                       kv->scales.width == (is_latent ? RAPT_LATENT_GROUP : dim);
}

static bool is_usual_size(int dim) {
    return dim == 64 || dim == 128 || dim == 256;
}

static bool is_usual_latent(const rapt_cache *c) {
    return rapt_keys_hold_values(c) && c->dim == RAPT_LATENT_DIM && c->dim_v == RAPT_LATENT_DIM_V;
}

static bool is_usual_cache(const rapt_attention *p) {
    const rapt_cache *c = &p->cache;
    const bool is_latent = rapt_keys_hold_values(c);
    const bool has_sizes = is_latent ? is_usual_latent(c) : c->dim == c->dim_v && is_usual_size(c->dim);
    const bool is_usual_pair =
        c->k.rows.dtype == c->v.rows.dtype ||
        (c->v.format.bits < c->k.format.bits && rapt_format_has(c->v.rows.dtype, RAPT_ROTATED));
    return has_sizes && is_usual_pair && !p->qv.dtype && is_usual_side(&c->k, c->dim, is_latent) &&
           is_usual_side(&c->v, c->dim_v, is_latent);
}

/* Whether the scores can be taken from a tile of V and at most one more panel. */
static bool has_latent_form(const rapt_attention *p) {
    const rapt_cache *c = &p->cache;
    return c->dim_v <= RAPT_LATENT_DIM_V &&
           (p->qv.dtype ? c->dim <= RAPT_LATENT_ROPE_DIM
                        : rapt_keys_hold_values(c) && c->dim > RAPT_MAX_PREFILL_DIM);
}

rapt_features rapt_softmax_features(const rapt_attention *p) {
    const rapt_cache *c = &p->cache;
    const int k_bytes = rapt_row_bytes(&c->k, c->dim), v_bytes = rapt_row_bytes(&c->v, c->dim_v);
    const bool is_latent = has_latent_form(p);
    bool aligned = (k_bytes | v_bytes) % RAPT_VECTOR_BYTES == 0 && rapt_is_aligned(&p->qv, RAPT_VECTOR_BYTES) &&
                   rapt_is_aligned(&p->gate, RAPT_VECTOR_BYTES) &&
                   rapt_is_aligned(&p->prior_out, RAPT_VECTOR_BYTES),
         tma = true;
    const rapt_view *views[] = {&p->q, &p->out, &c->k.rows, &c->v.rows};
    for (size_t i = 0; i < sizeof views / sizeof views[0]; i++) {
        aligned = aligned && rapt_is_aligned(views[i], RAPT_VECTOR_BYTES);
        tma = tma && rapt_suits_tma(views[i]);
    }
    const rapt_features features = rapt_features_of(p);
    const bool is_mixed = c->k.rows.dtype != c->v.rows.dtype && !(is_latent && !c->k.format.is_quantised);
    const bool has_room = c->dim * rapt_dtype_bytes(p->q.dtype) <= RAPT_HALF_BYTES * c->dim_v &&
                          !(p->prior_out.dtype && p->prior_out.data == p->out.data);
    /* Under batch invariance, a tree's kernel may not depend on whether its neighbours are long. */
    const bool places_trees = p->tree.width && (p->places_trees || (p->batch_invariant && !p->bias.rows.dtype));
    return features | rapt_trait_when(is_mixed, RAPT_TRAIT_MIXED_TYPES) |
           rapt_trait_when((is_mixed || features & RAPT_SMALL_CACHES) && !is_usual_cache(p),
                           RAPT_TRAIT_UNUSUAL_CACHE) |
           rapt_trait_when(places_trees, RAPT_TRAIT_PLACED_TREE) |
           rapt_trait_when(p->out.dtype == RAPT_FLOAT32, RAPT_TRAIT_FLOAT32) |
           rapt_trait_when(!aligned, RAPT_TRAIT_UNALIGNED) | rapt_trait_when(!tma, RAPT_TRAIT_NO_TMA) |
           rapt_trait_when(is_latent, RAPT_TRAIT_LATENT) |
           rapt_trait_when(!has_groups_of(c, RAPT_SCALE_STEP), RAPT_TRAIT_ODD_SCALES) |
           rapt_trait_when(!is_latent && (p->qv.dtype || rapt_max(c->dim, c->dim_v) > RAPT_LATENT_DIM_V),
                           RAPT_TRAIT_WIDE) |
           rapt_trait_when(rapt_changes_queries(p) && !has_room, RAPT_TRAIT_UNEVEN_ROPE) |
           rapt_trait_when(p->scale < RAPT_MIN_FOLDED_SCALE, RAPT_TRAIT_TINY_SCALE) |
           rapt_trait_when(rapt_gathers_keys(p) && !has_groups_of(c, RAPT_SPARSE_CHANNELS),
                           RAPT_TRAIT_FINE_SCALES) |
           rapt_trait_when(p->key_offsets.width, RAPT_TRAIT_KEY_OFFSETS);
}

const char *rapt_plain_reason(rapt_features features, const rapt_gpu *gpu) {
    if (features & RAPT_TRAIT_FLOAT32)
        return "the tensor cores take 16-bit types and FP8, not float32";
    if (features & RAPT_TRAIT_UNALIGNED)
        return "the rows of q, the cache, the gate, the prior and the output are not all whole, aligned "
               "vectors of 16 "
               "bytes";
    if (features & RAPT_TRAIT_WIDE)
        return "heads past 512 must be a latent cache's, with values up to 512, and with qv the keys must be "
               "at most 64";
    if (features & RAPT_TRAIT_UNEVEN_ROPE)
        return "normed or rotated queries are larger than the output's rows, or those hold the prior";
    if (features & RAPT_FEATURE_ROPE_CACHE)
        return "with rope_cache only DeepSeek-V4's rows are tuned, on Hopper, and without softcap, ALiBi, a "
               "tree or a bias";
    if (features & RAPT_TRAIT_ODD_SCALES)
        return "a group of channels with one scale is not a multiple of 32";
    if (gpu->family == RAPT_FAMILY_PLAIN)
        return "the family `plain` was asked for";
    if (!(features & RAPT_FEATURE_BIAS))
        return "two tiles of keys this wide do not fit in shared memory";
    return "a bias comes with heads past 256, qv, scales for each token, K and V of two types, key_indices, "
           "key_ratio, or "
           "a tree under a window, chunks or ALiBi";
}
