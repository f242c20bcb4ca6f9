#include "plan/route/kernels.h"

#include "plan/features.h"

#define LEAN                                                                                                   \
    (RAPT_FEATURE_SOFTMAX | RAPT_FEATURE_PAGED | RAPT_FEATURE_VARLEN | RAPT_FEATURE_APPEND |                   \
     RAPT_FEATURE_ROTARY | RAPT_FEATURE_CAUSAL | RAPT_FEATURE_WINDOW | RAPT_FEATURE_LSE |                      \
     RAPT_FEATURE_VALUE_SIZE | RAPT_FEATURE_SINKS | RAPT_FEATURE_SHARED_PREFIX | RAPT_LAYER_OPTIONS)
#define INDIRECT                                                                                               \
    (RAPT_FEATURE_BATCH_IDX | RAPT_FEATURE_LEFTPAD | RAPT_FEATURE_CHUNK | RAPT_FEATURE_BATCH_INVARIANT |       \
     RAPT_TRAIT_KEY_OFFSETS)
/* The append rotates a tree by its positions; kernels that need them themselves declare the trait. */
#define SCORE_MOD                                                                                              \
    (RAPT_FEATURE_SOFTCAP | RAPT_FEATURE_ALIBI | RAPT_FEATURE_TREE_MASK | RAPT_FEATURE_TREE_POSITIONS |        \
     RAPT_TRAIT_TINY_SCALE)
#define QUANTISED (RAPT_FEATURE_FP8_CACHE | RAPT_FEATURE_FP8_QUERIES)
#define SMALL (RAPT_SMALL_CACHES | RAPT_FEATURE_TOKEN_SCALES | RAPT_FEATURE_QV | RAPT_TRAIT_MIXED_TYPES)
#define ANY_SMALL (RAPT_SMALL_CACHES | RAPT_TRAIT_MIXED_TYPES | RAPT_TRAIT_UNUSUAL_CACHE)
#define GATHERS (QUANTISED | RAPT_TRAIT_NO_TMA)
#define LATENT (RAPT_FEATURE_QV | RAPT_TRAIT_LATENT)
#define WIDE (LEAN | GATHERS | INDIRECT | SCORE_MOD | LATENT | RAPT_FEATURE_TOKEN_SCALES)
#define ALIGNED (WIDE | RAPT_FEATURE_PRIOR)
#define CHOSEN (RAPT_FEATURE_KEY_INDICES | RAPT_FEATURE_KEY_RATIO)
#define SELECTING                                                                                              \
    (RAPT_FEATURE_SELECT_KEYS | RAPT_SELECTING_OPTIONS | RAPT_FEATURE_KEY_RATIO | RAPT_WAYS_OF_SELECTING)
#define ANY_LIGHTNING (RAPT_FEATURE_LIGHTNING | RAPT_TRAIT_MANY_TOKENS | RAPT_TRAIT_UNALIGNED_POOL)
#define RECURRENT (RAPT_FEATURE_GATED_DELTA_RULE | RAPT_FEATURE_LIGHTNING | RAPT_POOL_OPTIONS)
#define LAYER                                                                                                  \
    (RAPT_FEATURE_GATED_DELTA_RULE | RAPT_FEATURE_MAMBA2 | RAPT_POOL_OPTIONS | RAPT_RECURRENT_LAYER_OPTIONS)
#define ANY_LAYER (LAYER | RAPT_TRAIT_SAME_BITS | RAPT_TRAIT_MANY_TOKENS)

const rapt_kernel_spec rapt_kernel_table[] = {
    {"biased", RAPT_SM80_BIASED, RAPT_ROLE_BIASED,
     .features = LEAN | GATHERS | INDIRECT | SCORE_MOD | RAPT_FEATURE_BIAS | RAPT_FEATURE_PRIOR,
     .dims = {64, 128, 256}},
    {"decode, lean", RAPT_DECODE_LEAN, RAPT_ROLE_DECODE, .features = LEAN | GATHERS,
     .dims = {64, 128, 192, 256}},
    {"decode, lean and wide", RAPT_DECODE_LEAN, RAPT_ROLE_DECODE, .features = LEAN | LATENT | RAPT_TRAIT_NO_TMA,
     .dims = {512, RAPT_LATENT_DIM}},
    {"decode", RAPT_DECODE, RAPT_ROLE_DECODE, .features = ALIGNED,
     .dims = {64, 128, 192, 256, 512, RAPT_LATENT_DIM}},
    {"decode, trees", RAPT_DECODE_TREES, RAPT_ROLE_DECODE, .features = ALIGNED | RAPT_TRAIT_PLACED_TREE,
     .dims = {128, 256, 512, RAPT_LATENT_DIM}},
    {"decode, ordered", RAPT_DECODE_ORDERED, RAPT_ROLE_ORDERED_DECODE, .needs_wgmma = true,
     .features = (LEAN & ~RAPT_FEATURE_SHARED_PREFIX) | RAPT_FEATURE_BATCH_INVARIANT, .dims = {64, 128, 256}},
    {"decode, tall", RAPT_SM90_DECODE, RAPT_ROLE_TALL_DECODE, .needs_wgmma = true,
     .features = LEAN | RAPT_TRAIT_NO_TMA, .dims = {128, 256}},
    {"small decode, lean", RAPT_SMALL_DECODE_LEAN, RAPT_ROLE_DECODE,
     .features = LEAN | SMALL | RAPT_TRAIT_NO_TMA | RAPT_TRAIT_LATENT, .dims = {64, 128, 256, RAPT_LATENT_DIM}},
    {"small decode", RAPT_SMALL_DECODE, RAPT_ROLE_DECODE | RAPT_ROLE_ANY_DECODE,
     .features = ALIGNED | ANY_SMALL | RAPT_TRAIT_PLACED_TREE | CHOSEN | RAPT_TRAIT_FINE_SCALES,
     .dims = {128, 256, RAPT_LATENT_DIM}},
    {"hopper, FP8 products", RAPT_SM90_PREFILL_FP8, RAPT_ROLE_FP8_PREFILL, .needs_wgmma = true,
     .features = (LEAN & ~RAPT_FEATURE_OUT_GATE) | INDIRECT | QUANTISED, .dims = {64, 128, 256}},
    {"hopper, lean", RAPT_SM90_PREFILL_LEAN, RAPT_ROLE_PREFILL, .needs_wgmma = true,
     .features = LEAN | INDIRECT | QUANTISED, .dims = {64, 128, 192, 256}},
    {"hopper", RAPT_SM90_PREFILL, RAPT_ROLE_PREFILL, .needs_wgmma = true,
     .features = LEAN | INDIRECT | QUANTISED | SCORE_MOD, .dims = {64, 128, 192, 256}},
    {"hopper, small caches, lean", RAPT_SM90_PREFILL_LEAN, RAPT_ROLE_SMALL_PREFILL, .needs_wgmma = true,
     .features = LEAN | INDIRECT | SMALL, .dims = {64, 128, 256}},
    {"hopper, small caches", RAPT_SM90_PREFILL, RAPT_ROLE_SMALL_PREFILL, .needs_wgmma = true,
     .features = LEAN | INDIRECT | SMALL | SCORE_MOD, .dims = {64, 128, 256}},
    {"prefill", RAPT_SM80_PREFILL, RAPT_ROLE_PREFILL,
     .features = LEAN | GATHERS | INDIRECT | SCORE_MOD | RAPT_FEATURE_PRIOR, .dims = {64, 96, 128, 192, 256}},
    {"wide", RAPT_SM90_WIDE, RAPT_ROLE_WIDE, .needs_wgmma = true, .features = WIDE,
     .dims = {512, RAPT_LATENT_DIM}},
    {"sparse_hopper", RAPT_SM90_WIDE, RAPT_ROLE_WIDE_SPARSE, .needs_wgmma = true,
     .features = (ALIGNED & ~SCORE_MOD) | CHOSEN | RAPT_TRAIT_FINE_SCALES, .dims = {RAPT_LATENT_DIM}},
    {"compressed", RAPT_SM90_COMPRESSED, RAPT_ROLE_COMPRESSED, .needs_wgmma = true,
     .features = (ALIGNED & ~SCORE_MOD) | CHOSEN | RAPT_TRAIT_FINE_SCALES | RAPT_FEATURE_ROPE_CACHE |
                 RAPT_FEATURE_FP4_CACHE | RAPT_FEATURE_BYTE_SCALES | RAPT_TRAIT_UNUSUAL_CACHE,
     .dims = {RAPT_LATENT_DIM}},
    {"sparse_blocks", RAPT_SM90_BLOCKS, RAPT_ROLE_BLOCKS, .needs_wgmma = true,
     .features = (LEAN & ~(RAPT_FEATURE_WINDOW | RAPT_FEATURE_VALUE_SIZE)) | RAPT_FEATURE_FP8_CACHE |
                 RAPT_TRAIT_NO_TMA | CHOSEN | RAPT_FEATURE_BATCH_IDX,
     .dims = {RAPT_SPARSE_CHANNELS}},
    {"sparse", RAPT_SPARSE, RAPT_ROLE_SPARSE, .features = ALIGNED | CHOSEN | RAPT_TRAIT_PLACED_TREE,
     .dims = {128, 256, 512, RAPT_LATENT_DIM}},
    {"plain", RAPT_FALLBACK, RAPT_ROLE_PLAIN,
     .features = ALIGNED | CHOSEN | RAPT_FEATURE_BIAS | RAPT_TRAIT_FINE_SCALES | RAPT_FEATURE_ROPE_CACHE |
                 RAPT_SCALAR_TRAITS | RAPT_TRAIT_UNEVEN_ROPE | ANY_SMALL | RAPT_TRAIT_ODD_SCALES |
                 RAPT_TRAIT_PLACED_TREE,
     .dims = {256, RAPT_MAX_HEAD_SIZE}},

    {"select_hopper", RAPT_SM90_SELECT, RAPT_ROLE_SELECT, .needs_wgmma = true, .features = SELECTING,
     .dims = {RAPT_SELECT_DIM, 2 * RAPT_SELECT_DIM}},
    {"select", RAPT_SM80_SELECT, RAPT_ROLE_SELECT, .features = SELECTING,
     .dims = {RAPT_SELECT_DIM, 2 * RAPT_SELECT_DIM}},
    {"plain", RAPT_SELECT_FALLBACK, RAPT_ROLE_PLAIN,
     .features = SELECTING | RAPT_SCALAR_TRAITS | RAPT_TRAIT_ODD_SCALES | RAPT_TRAIT_UNUSUAL_CACHE |
                 RAPT_TRAIT_ODD_BLOCKS,
     .dims = {RAPT_MAX_HEAD_SIZE}},

    {"step", RAPT_LIGHTNING_STEP, RAPT_ROLE_LIGHTNING_STEP,
     .features = RAPT_FEATURE_LIGHTNING | RAPT_SCALAR_TRAITS, .dims = {RAPT_MAX_STATE_SIZE}},
    {"chunked", RAPT_LIGHTNING_CHUNKED, RAPT_ROLE_LIGHTNING_CHUNKS, .features = ANY_LIGHTNING,
     .dims = {64, 96, 128}},
    {"recurrent", RAPT_LIGHTNING_RECURRENT, RAPT_ROLE_PLAIN_LIGHTNING,
     .features = ANY_LIGHTNING | RAPT_SCALAR_TRAITS, .dims = {RAPT_MAX_STATE_SIZE}},

    {"recurrent, one token", RAPT_DELTA_STEP, RAPT_ROLE_DELTA_STEP,
     .features = RAPT_FEATURE_GATED_DELTA_RULE | RAPT_SCALAR_TRAITS, .dims = {RAPT_MAX_STATE_SIZE}},
    {"recurrent, few tokens", RAPT_DELTA_RECURRENT, RAPT_ROLE_DELTA_TOKENS,
     .features = RECURRENT | RAPT_SCALAR_TRAITS, .dims = {RAPT_MAX_STATE_SIZE}},
    {"chunked, hopper", RAPT_SM90_DELTA_CHUNKED, RAPT_ROLE_LONG_CHUNKS, .needs_wgmma = true,
     .features = LAYER | RAPT_FEATURE_LIGHTNING | RAPT_TRAIT_UNALIGNED_POOL, .dims = {RAPT_MAX_SEGMENTED_DIM}},
    {"chunked", RAPT_DELTA_CHUNKED, RAPT_ROLE_DELTA_CHUNKS,
     .features = LAYER | RAPT_FEATURE_LIGHTNING | RAPT_TRAIT_UNALIGNED_POOL, .dims = {64, 96, 128, 256}},
    {"recurrent", RAPT_DELTA_GENERAL, RAPT_ROLE_PLAIN_DELTA,
     .features = RECURRENT | RAPT_SCALAR_TRAITS | RAPT_TRAIT_UNALIGNED_POOL | RAPT_TRAIT_MANY_TOKENS,
     .dims = {RAPT_MAX_STATE_SIZE}},
    {"layer, ordered", RAPT_ORDERED_LAYER_LEAN, RAPT_ROLE_ORDERED_LAYER, .features = ANY_LAYER, .dims = {128}},
    {"layer, ordered and general", RAPT_ORDERED_LAYER, RAPT_ROLE_ORDERED_LAYER,
     .features = ANY_LAYER | RAPT_TRAIT_UNALIGNED | RAPT_TRAIT_UNALIGNED_POOL, .dims = {128}},
    {"layer", RAPT_LAYER_LEAN, RAPT_ROLE_LAYER, .features = ANY_LAYER, .dims = {128}},
    {"layer, general", RAPT_LAYER, RAPT_ROLE_PLAIN_LAYER,
     .features = ANY_LAYER | RAPT_SCALAR_TRAITS | RAPT_TRAIT_UNALIGNED_POOL,
     .dims = {128, RAPT_MAX_STATE_SIZE}},
    {NULL}};

rapt_launch rapt_choose_kernel(int roles, rapt_features features, int dim, const rapt_gpu *gpu) {
    roles &= gpu->family == RAPT_FAMILY_PLAIN ? RAPT_PLAIN_ROLES : roles;
    for (const rapt_kernel_spec *spec = rapt_kernel_table; spec->name; spec++) {
        if (!(spec->role & roles) || features & ~spec->features || (spec->needs_wgmma && !rapt_has_wgmma(gpu)))
            continue;
        for (const int32_t *size = spec->dims; *size; size++)
            if (*size >= dim)
                return (rapt_launch){.kernel = spec->id, .dim = *size, .features = spec->features};
    }
    return (rapt_launch){.kernel = RAPT_NO_KERNEL};
}
