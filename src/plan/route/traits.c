/* What tells softmax attention's kernels apart, beside the features of rapt.h. */
#include "plan/features.h"
#include "plan/route/softmax.h"

enum { TMA_STRIDE_BITS = 40 };

static bool suits_tma(const rapt_view *view) {
    return view->data && (uint64_t)(view->outer | view->token | view->head) >> TMA_STRIDE_BITS == 0;
}

static bool has_groups_of(const rapt_cache *c, int step) {
    return (c->k.scales.width % step == 0 || c->k.scales.width >= c->dim) &&
           (c->v.scales.width % step == 0 || c->v.scales.width >= c->dim_v);
}

/* Whether the scores can be taken from a tile of V and at most one more panel. */
static bool has_latent_form(const rapt_attention *p) {
    const rapt_cache *c = &p->cache;
    return c->dim_v <= RAPT_LATENT_DIM_V &&
           (p->qv.dtype ? c->dim <= RAPT_LATENT_ROPE_DIM
                        : rapt_keys_hold_values(c) && c->dim > RAPT_MAX_PREFILL_DIM);
}

uint64_t rapt_softmax_features(const rapt_attention *p) {
    const rapt_cache *c = &p->cache;
    const int k_bytes = rapt_row_bytes(&c->k, c->dim), v_bytes = rapt_row_bytes(&c->v, c->dim_v);
    const bool is_latent = has_latent_form(p);
    bool aligned = (k_bytes | v_bytes) % RAPT_VECTOR_BYTES == 0 && rapt_is_aligned(&p->qv, RAPT_VECTOR_BYTES),
         tma = true;
    const rapt_view *views[] = {&p->q, &p->out, &c->k.rows, &c->v.rows};
    for (size_t i = 0; i < sizeof views / sizeof views[0]; i++) {
        aligned = aligned && rapt_is_aligned(views[i], RAPT_VECTOR_BYTES);
        tma = tma && suits_tma(views[i]);
    }
    const bool has_odd_scales =
        !has_groups_of(c, RAPT_SCALE_STEP) ||
        (c->k.rows.dtype != c->v.rows.dtype && !(is_latent && !c->k.format.is_quantised));
    /* Under batch invariance, a tree's kernel may not depend on whether its neighbours are long. */
    const bool places_trees = p->tree.width && (p->places_trees || (p->batch_invariant && !p->bias.rows.dtype));
    return rapt_features_of(p) | rapt_when(places_trees, RAPT_TRAIT_PLACED_TREE) |
           rapt_when(p->out.dtype == RAPT_FLOAT32, RAPT_TRAIT_FLOAT32) |
           rapt_when(!aligned, RAPT_TRAIT_UNALIGNED) | rapt_when(!tma, RAPT_TRAIT_NO_TMA) |
           rapt_when(is_latent, RAPT_TRAIT_LATENT) | rapt_when(has_odd_scales, RAPT_TRAIT_ODD_SCALES) |
           rapt_when(!is_latent && (p->qv.dtype || rapt_max(c->dim, c->dim_v) > RAPT_LATENT_DIM_V),
                     RAPT_TRAIT_WIDE) |
           rapt_when(p->rotary.pairs && c->dim * rapt_dtype_bytes(p->q.dtype) > RAPT_HALF_BYTES * c->dim_v,
                     RAPT_TRAIT_UNEVEN_ROPE) |
           rapt_when(p->scale < RAPT_MIN_FOLDED_SCALE, RAPT_TRAIT_TINY_SCALE) |
           rapt_when(p->chosen.block && !has_groups_of(c, RAPT_SPARSE_CHANNELS), RAPT_TRAIT_FINE_SCALES) |
           rapt_when(p->key_offsets.width, RAPT_TRAIT_KEY_OFFSETS);
}

const char *rapt_plain_reason(uint64_t features, const rapt_gpu *gpu) {
    if (features & RAPT_TRAIT_FLOAT32)
        return "the tensor cores take 16-bit types and FP8, not float32";
    if (features & RAPT_TRAIT_UNALIGNED)
        return "the rows of q, the cache and the output are not all whole, aligned vectors of 16 bytes";
    if (features & RAPT_TRAIT_WIDE)
        return "heads past 512 must be a latent cache's, with values up to 512, and with qv the keys must be "
               "at most 64";
    if (features & RAPT_TRAIT_UNEVEN_ROPE)
        return "rotated queries are larger than the output's rows";
    if (features & RAPT_TRAIT_ODD_SCALES)
        return "a group of channels with one scale is not a multiple of 32, or K and V differ in type";
    if (gpu->family == RAPT_FAMILY_PLAIN)
        return "the family `plain` was asked for";
    return features & RAPT_FEATURE_BIAS
               ? "a bias comes with heads past 256, qv, scales for each token, key_indices, or a tree under a "
                 "window, chunks or ALiBi"
               : "with key_indices, a group of channels with one scale is not a multiple of 128";
}
