/* Which kernels a problem gets on an NVIDIA GPU, and how they are launched. It depends only on the problem's
 * shapes and a description of the GPU, so it runs, and is tested, without one. */
#ifndef RAPT_PLAN_ROUTE_H
#define RAPT_PLAN_ROUTE_H

#include "plan/format.h"
#include "plan/schedule/work_tiles.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum rapt_family { RAPT_FAMILY_BEST, RAPT_FAMILY_MMA, RAPT_FAMILY_PLAIN } rapt_family;

typedef struct rapt_gpu {
    int32_t capability; /* 90 for an H100 */
    int32_t multiprocessors;
    int32_t shared_bytes; /* the most that a block can have */
    bool has_sm90_code;
    /* What the call asks for. */
    int32_t usable; /* multiprocessors that a persistent kernel may take */
    rapt_family family;
} rapt_gpu;

/* The features of rapt.h, and above them the traits, which only kernels tell apart. */
__extension__ typedef unsigned __int128 rapt_features;
#define RAPT_TRAIT(bit) ((rapt_features)1 << (64 + (bit)))

static inline rapt_features rapt_trait_when(bool condition, rapt_features trait) {
    return condition ? trait : 0;
}

#define RAPT_TRAIT_FLOAT32 RAPT_TRAIT(0)
/* Rows that are not whole, aligned vectors of 16 bytes. */
#define RAPT_TRAIT_UNALIGNED RAPT_TRAIT(1)
/* Head sizes past the tensor-core kernels'. */
#define RAPT_TRAIT_WIDE RAPT_TRAIT(2)
/* One tile of V serves both products: wide keys that begin with it, or qv. */
#define RAPT_TRAIT_LATENT RAPT_TRAIT(3)
/* Strides that a tensor map cannot hold. */
#define RAPT_TRAIT_NO_TMA RAPT_TRAIT(4)
/* Normed or rotated queries do not fit in `out`. */
#define RAPT_TRAIT_UNEVEN_ROPE RAPT_TRAIT(5)
/* Below RAPT_MIN_FOLDED_SCALE. */
#define RAPT_TRAIT_TINY_SCALE RAPT_TRAIT(6)
/* cu_seqlens_k */
#define RAPT_TRAIT_KEY_OFFSETS RAPT_TRAIT(7)
/* A recurrent request may have more tokens than the quickest kernel takes. */
#define RAPT_TRAIT_MANY_TOKENS RAPT_TRAIT(8)
#define RAPT_TRAIT_UNALIGNED_POOL RAPT_TRAIT(9)
/* Groups that are not whole steps of a product. */
#define RAPT_TRAIT_ODD_SCALES RAPT_TRAIT(10)
/* With chosen keys: groups of channels that are no multiple of 128. */
#define RAPT_TRAIT_FINE_SCALES RAPT_TRAIT(11)
/* See `places_trees`. */
#define RAPT_TRAIT_PLACED_TREE RAPT_TRAIT(12)
/* K and V of two types, unless only a latent V is quantised. */
#define RAPT_TRAIT_MIXED_TYPES RAPT_TRAIT(13)
/* A small cache that is not as allocate_cache gives it for heads of 64, 128 or 256;
 * nor a latent one of 576. */
#define RAPT_TRAIT_UNUSUAL_CACHE RAPT_TRAIT(14)
/* A recurrent layer whose every token must have the bits of a decode. */
#define RAPT_TRAIT_SAME_BITS RAPT_TRAIT(15)
/* Choosing by blocks or by head, unless it is both and a block is whole warps of keys. */
#define RAPT_TRAIT_ODD_BLOCKS RAPT_TRAIT(16)
#define RAPT_SCALAR_TRAITS (RAPT_TRAIT_FLOAT32 | RAPT_TRAIT_UNALIGNED | RAPT_TRAIT_WIDE)

typedef enum rapt_kernel_id {
    RAPT_NO_KERNEL,
    RAPT_DECODE_LEAN,
    RAPT_DECODE,
    RAPT_DECODE_TREES,
    RAPT_DECODE_ORDERED,
    RAPT_SMALL_DECODE_LEAN,
    RAPT_SMALL_DECODE,
    RAPT_SM90_DECODE,
    RAPT_SM90_PREFILL_LEAN,
    RAPT_SM90_PREFILL,
    RAPT_SM90_PREFILL_FP8,
    RAPT_SM90_WIDE,
    RAPT_SM90_BLOCKS,
    RAPT_SM90_COMPRESSED,
    RAPT_SM80_PREFILL,
    RAPT_SM80_BIASED,
    RAPT_SPARSE,
    RAPT_FALLBACK,
    RAPT_SM90_FP8_SELECT,
    RAPT_SM90_SELECT,
    RAPT_SM80_SELECT,
    RAPT_SELECT_FALLBACK,
    RAPT_LIGHTNING_STEP,
    RAPT_LIGHTNING_CHUNKED,
    RAPT_LIGHTNING_RECURRENT,
    RAPT_DELTA_STEP,
    RAPT_DELTA_RECURRENT,
    RAPT_DELTA_GENERAL,
    RAPT_DELTA_CHUNKED,
    RAPT_SM90_DELTA_CHUNKED,
    RAPT_LAYER_LEAN,
    RAPT_LAYER,
    RAPT_ORDERED_LAYER_LEAN,
    RAPT_ORDERED_LAYER,
    RAPT_KERNEL_IDS
} rapt_kernel_id;

enum { RAPT_KIB = 1 << 10, RAPT_MIB = 1 << 20 };

/* What the kernels and the route must agree on. */
enum {
    RAPT_HALF_BYTES = 2,
    RAPT_VECTOR_BYTES = 16,
    RAPT_PANEL_COLUMNS = 64,
    RAPT_MAX_PREFILL_DIM = 256,
    RAPT_LATENT_DIM = 576,
    RAPT_LATENT_DIM_V = 512,
    RAPT_LATENT_ROPE_DIM = RAPT_LATENT_DIM - RAPT_LATENT_DIM_V,
    RAPT_WIDE_ROWS = 64, /* of a block of the wide kernel */
    RAPT_WIDE_KEYS_LOG2 = 6,
    RAPT_WIDE_KEYS = 1 << RAPT_WIDE_KEYS_LOG2,
    RAPT_SMALL_TILE_KEYS = 32,
    RAPT_MERGE_BATCH = 4,         /* splits that a thread loads at a time */
    RAPT_LATENT_GROUP = 64,       /* channels that share a scale in the usual latent cache of integers */
    RAPT_SCALE_STEP = 32,         /* channels that share a scale, at least */
    RAPT_MAX_BLOCKS = 256,        /* of a persistent kernel */
    RAPT_MAX_SPLIT_ROWS = 32768,  /* of partial results, in the sm90 prefill kernel */
    RAPT_MAX_DECODE_BLOCKS = 512, /* that leave partial results */
    RAPT_PARTIAL_BYTES = 15872 * RAPT_KIB,
    RAPT_DECODE_ROW_BYTES = 64, /* of shared memory for each row, beside its query */
    RAPT_DECODE_STATIC_BYTES = 768,
    RAPT_SM90_BYTES = 227 * RAPT_KIB,
    RAPT_LEAST_SHARED_BYTES = 99 * RAPT_KIB, /* of any GPU */
    RAPT_SPARSE_CHANNELS = 128,              /* of a warp */
    RAPT_BLOCKS_WARPS = 4,                   /* of a block that attends to chosen blocks of keys */
    RAPT_BLOCKS_WARP_BYTES = 16 * RAPT_KIB,
    RAPT_BLOCKS_BYTES = 74 * RAPT_KIB,
    RAPT_BLOCKS_RESIDENT = 3, /* on a multiprocessor */
    RAPT_SELECT_DIM = 128,
    RAPT_SELECT_COLUMNS = 256, /* queries times heads, of a block; twice that for products in FP8 */
    RAPT_SELECT_ROWS = 1024,   /* of a pass */
    RAPT_SELECT_TILE_KEYS = 128,
    RAPT_SELECT_STEP_COLUMNS = 64,
    /* Of the kernel whose products are in FP8. */
    RAPT_SELECT_STAGE_BYTES = RAPT_SELECT_TILE_KEYS * RAPT_SELECT_DIM,
    RAPT_SELECT_GROUPS = 3,                      /* warpgroups that score */
    RAPT_SELECT_STAGES = 2 * RAPT_SELECT_GROUPS, /* or half as many */
    RAPT_SELECT_STATIC_BYTES = 25 * RAPT_KIB,
    RAPT_WARP_TOP_K_SCORES = 1024, /* that one warp holds */
    RAPT_TOP_K_WARPS = 4,          /* of a block in which each has a row */
    RAPT_TOP_K_THREADS = 1024,     /* at most */
    RAPT_TOP_K_SCORES = 32768,     /* that so many hold */
    RAPT_MOST_CHOOSERS = 64,
    RAPT_QUAD = 4,                  /* elements of a state that are moved at once */
    RAPT_LIGHTNING_COLUMNS = 32,    /* of a block that takes a few tokens */
    RAPT_LIGHTNING_CHUNK = 64,      /* tokens, and columns of a block */
    RAPT_LIGHTNING_STEP_BLOCKS = 2, /* on a multiprocessor */
    RAPT_DELTA_THREADS = 128,       /* of a block that takes a few tokens */
    RAPT_DELTA_STEP_THREADS = 256,
    RAPT_DELTA_STEP_ROWS = 8, /* of each thread, or twice as many */
    RAPT_DELTA_CHUNK = 16,
    RAPT_SM90_DELTA_CHUNK = 64,
    RAPT_DELTA_SHORT_TOKENS = 8, /* the most that the tuned kernel takes one by one */
    RAPT_DELTA_PREPARERS = 8,    /* warps of a block */
    RAPT_DELTA_STAGES = 14,      /* if blocks may pair; otherwise one for each of those */
    RAPT_DELTA_STATIC_BYTES = 1024,
    RAPT_MAX_SEGMENTED_DIM = 128,
    RAPT_LAYER_WARPS = 8, /* or half as many */
    RAPT_LAYER_STATIC_BYTES = 3072,
    RAPT_MOST_COMPARED = 1024, /* requests, with which a block compares its own by itself */
    RAPT_METADATA_BYTES = 128 * RAPT_KIB
};
#define RAPT_PANEL_BYTES(bytes) (((bytes) + 127) / 128 * 128)
#define RAPT_SM80_PREFILL_BYTES(dim, biased)                                                                   \
    (((dim) <= 128 && !(biased) ? 256 : 192) * RAPT_PANEL_BYTES(2 * (dim)))
#define RAPT_CHUNKED_BYTES(dim, stages) (64 * (256 + (stages) * (2 * RAPT_PANEL_BYTES(2 * (dim)) + 128)))
#define RAPT_DELTA_STAGE_BYTES(dim, per_channel)                                                               \
    ((2 + (per_channel)) * RAPT_DELTA_CHUNK * RAPT_PANEL_BYTES(2 * (dim)) +                                    \
     ((per_channel) ? 9 << 10 : 7 << 10) + 128)
#define RAPT_DELTA_LANE_QUADS(general) ((general) ? 2 : 4) /* of rows */
#define RAPT_SEGMENT_BYTES(dim, dim_v) (4 * (dim) * ((dim) + ((dim_v) + 15) / 16 * 16))
/* `bits` are those of an element of V. */
#define RAPT_DECODE_TILE_KEYS(dim, bits) ((bits) < 16 || (dim) == 64 ? 32 : 16)
#define RAPT_DECODE_DATA_BYTES(dim, bits)                                                                      \
    ((dim) == RAPT_LATENT_DIM ? 128 + RAPT_LATENT_DIM_V * (bits) / 8 : 2 * (dim) * (bits) / 8)
#define RAPT_DECODE_KEY_BYTES(dim, bits, scaled)                                                               \
    (RAPT_DECODE_DATA_BYTES(dim, bits) +                                                                       \
     (scaled) * ((dim) == RAPT_LATENT_DIM ? 4 : 8) * (dim) / RAPT_SCALE_STEP)
#define RAPT_DECODE_WARP_KEYS(dim, bits) (RAPT_DECODE_TILE_KEYS(dim, bits) / ((dim) > 128 ? 2 : 1))
#define RAPT_TALL_TILE_KEYS(dim) ((dim) > 128 ? 32 : 64)
#define RAPT_SMALL_PARTS(dim) ((dim) <= 128 ? 1 : (dim) <= 256 ? 2 : 4)
/* For which a multiprocessor has registers; `fixed`: the form knows its formats. */
#define RAPT_SMALL_WARPS(dim, rows, fixed)                                                                     \
    ((fixed) && ((rows) == 8 || (dim) == 64) ? 16 : (fixed) || ((rows) == 8 && (dim) == 128) ? 12 : 8)
#define RAPT_STAGED_ROW_BYTES(dim_v) (4 * (dim_v) + 16)
#define RAPT_SPARSE_KEYS(bits, latent) ((bits) < 16 || (latent) ? 32 : 16)
#define RAPT_SPARSE_STAGES(bits, latent) ((bits) < 16 && (latent) ? 3 : 2)
#define RAPT_SPARSE_STAGE_BYTES(bits, latent)                                                                  \
    (RAPT_SPARSE_KEYS(bits, latent) * RAPT_SPARSE_CHANNELS * (bits) / ((latent) ? 8 : 4) + 1024 * (latent) +   \
     ((bits) < 16 ? 384                                                                                        \
      : (latent)  ? 256                                                                                        \
                  : 128))
#define RAPT_PARTIAL_ROW_BYTES(dim_v) (4 * (dim_v) + 48)
#define RAPT_NARROW_ROW_BYTES(dim_v) (2 * (dim_v) + 64)
#define RAPT_PREFIX_ROW_BYTES(dim_v, element_bytes) ((element_bytes) * (dim_v) + 4)

typedef struct rapt_launch {
    rapt_kernel_id kernel;
    int32_t dim, shared_bytes;
    int32_t warps, stages;  /* where the kernel leaves them open */
    int32_t state_warps;    /* of a recurrent layer's, those that hold the state */
    rapt_features features; /* that the kernel declares */
    int32_t rows; /* of a state, for each thread of the delta rule's step; or for each warp of a small decode */
    /* Decode's. */
    bool scaled;                                   /* its tiles have scales for each token */
    int32_t ring_bytes, new_rows_at, new_slots_at; /* in shared memory */
    bool appends;                                  /* and changes the queries, in place of the append kernel */
} rapt_launch;

static inline bool rapt_is_small_decode(const rapt_launch *l) {
    return l->kernel == RAPT_SMALL_DECODE_LEAN || l->kernel == RAPT_SMALL_DECODE;
}

/* Whether its partial results are in half. */
static inline bool rapt_is_narrow(const rapt_launch *l) {
    return l->kernel == RAPT_SM90_WIDE || l->kernel == RAPT_SM90_COMPRESSED || l->kernel == RAPT_SM90_DECODE;
}

static inline int rapt_partial_row_bytes(const rapt_launch *decode, int dim_v) {
    return rapt_is_narrow(decode) ? RAPT_NARROW_ROW_BYTES(dim_v) : RAPT_PARTIAL_ROW_BYTES(dim_v);
}

static inline bool rapt_is_ordered_layer(const rapt_launch *l) {
    return l->kernel == RAPT_ORDERED_LAYER_LEAN || l->kernel == RAPT_ORDERED_LAYER;
}

/* Without erasing a segment only decays the state, and Hopper's chunked kernel keeps no matrix for that. */
static inline bool rapt_has_transitions(const rapt_recurrent *p, const rapt_launch *chunked) {
    return p->gates.erases || chunked->kernel != RAPT_SM90_DELTA_CHUNKED;
}

/* The `mma` family runs as on the GPUs with the least, so that any GPU can test their code. */
static inline int rapt_shared_bytes(const rapt_gpu *gpu) {
    return gpu->family == RAPT_FAMILY_MMA ? RAPT_LEAST_SHARED_BYTES : gpu->shared_bytes;
}

static inline bool rapt_has_wgmma(const rapt_gpu *gpu) {
    return gpu->has_sm90_code && gpu->capability == 90 && gpu->family == RAPT_FAMILY_BEST;
}

/* Choosing keys holds the scores of some queries over a window of keys at a time, in a pass. A row's best are
 * found in each chunk of the window, and then among those and the best of the earlier windows. */
typedef struct rapt_select_tiling {
    int32_t rows, chunks, chunk_keys;
    int32_t list_size; /* in keys; a row has one for each chunk if there are several, and two if there are more
                          windows */
    int32_t lists;
    int32_t choosers; /* heads of a query that choose for themselves, each with a row of scores; or 1 */
    int32_t threads;  /* that find a row's best */
    int32_t score_blocks;
    int32_t columns; /* queries times heads, of a block whose products are in FP8 */
    bool reads_once; /* each key, which L2 then need not keep */
} rapt_select_tiling;

/* A recurrent kernel that goes token by token has a block for each tile of columns of each head's state. */
typedef struct rapt_state_tiling {
    /* The lanes that share a row of the state, or in the delta rule's kernel for few tokens a column. */
    int32_t lanes_log2;
    int32_t columns, tiles;
    rapt_divisor by_tiles, by_heads, by_group;
} rapt_state_tiling;

static inline rapt_state_tiling rapt_state_tiling_of(const rapt_recurrent *p, int lanes_log2, int columns) {
    const int tiles = rapt_ceil_div(p->dim_v, columns);
    const rapt_state_tiling t = {lanes_log2,
                                 columns,
                                 tiles,
                                 rapt_divisor_of(tiles),
                                 rapt_divisor_of(rapt_max(p->heads, 1)),
                                 rapt_divisor_of(rapt_max(p->group, 1))};
    return t;
}

/* The lengths are on the device, so a batch that may be mixed gets two kernels. Sequences with up to
 * `short_len` tokens are the first one's, and each skips the other's. */
typedef struct rapt_route {
    rapt_features features; /* the problem's, with its traits */
    rapt_launch decode, prefill;
    rapt_launch trees; /* takes those that an ordered layer's kernel leaves */
    int32_t short_len;
    bool norms_apart;    /* a recurrent layer's norm is a kernel of its own */
    const char *name;    /* null if no kernel declares the features */
    const char *untuned; /* null, or why the kernels are slow */

    /* Softmax attention's. */
    rapt_decode_schedule schedule, wide_schedule;
    int32_t wide_blocks;
    bool takes_window;   /* its kernel reads the window cache too, which then needs no call of its own */
    int32_t sharing_len; /* sequences with up to this many tokens may share a prefix */
    int32_t side_by_side_percent; /* of decode's blocks that stay, where both kernels have work; or 0 */
    int32_t cached_bytes;         /* of K and V, that prefill may count on L2 to hold */
    /* The workspace has decode's partial results, the results over shared prefixes, and prefill's. */
    int32_t decode_bytes, prefix_bytes;
    int32_t prefix_element_bytes; /* of those results: 4, or 2 for one more rounding */
    int32_t segment_tokens;       /* a chunked kernel cuts longer requests into segments of this many */
    int32_t wide_percent;         /* the time of one of its wide items, over a narrow one's */
    rapt_state_tiling state_tiling;
    rapt_select_tiling tiling;
} rapt_route;

/* Whether a kernel of its own merges the splits. */
static inline bool rapt_combines(const rapt_route *r) {
    return r->decode.kernel && r->decode.kernel != RAPT_SM90_BLOCKS && r->schedule.splits != 1 &&
           !r->schedule.merger;
}

/* With placed trees decode takes every tree, and to the prefill kernel the other sequences are simply causal.
 */
static inline rapt_features rapt_prefill_features(const rapt_route *r) {
    const rapt_features trees = RAPT_FEATURE_TREE_MASK | RAPT_FEATURE_TREE_POSITIONS | RAPT_TRAIT_PLACED_TREE;
    return r->features & RAPT_TRAIT_PLACED_TREE ? (r->features & ~trees) | RAPT_FEATURE_CAUSAL : r->features;
}

/* Whether each query gathers its own keys. Without key_indices those are all that it sees. */
static inline bool rapt_gathers_keys(const rapt_attention *p) {
    return p->chosen.block || p->key_ratio || p->keys_are_values;
}

/* The problem as the kernels for that get it. */
rapt_attention rapt_as_sparse(const rapt_attention *p);

/* Of lightning attention. */
bool rapt_takes_delta_kernels(const rapt_route *r);

static inline bool rapt_has_whole_vectors(const rapt_recurrent *p) {
    return p->dim % 8 == 0 && p->dim_v % 8 == 0 && rapt_is_aligned(&p->q, 16) && rapt_is_aligned(&p->k, 16) &&
           rapt_is_aligned(&p->v, 16) && rapt_is_aligned(&p->out, 16);
}

rapt_route rapt_route_of(const rapt_problem *problem, const rapt_gpu *gpu);

rapt_route rapt_route_softmax(const rapt_attention *p, const rapt_gpu *gpu);
/* One kernel for both problems; or else the first one's own route. */
rapt_route rapt_route_with_window(const rapt_attention *p, const rapt_attention *window, const rapt_gpu *gpu);
rapt_route rapt_route_select(const rapt_selecting *p, const rapt_gpu *gpu);
rapt_route rapt_route_lightning(const rapt_recurrent *p, const rapt_gpu *gpu);
rapt_route rapt_route_delta(const rapt_recurrent *p,
                            const rapt_gpu *gpu); /* lightning with a pool's options too */

#ifdef __cplusplus
}
#endif

#endif
