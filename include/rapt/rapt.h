/* Rapt: the attention of an LLM inference engine.
 *
 * B sequences, H query heads, Hk KV heads, head size D (Dv for values); a sequence has Lq queries and Lk keys.
 * The caller owns every buffer. Every function may be called from several threads at once.
 *
 * The ABI only grows. An argument struct starts with its own size, and a field left zero is off:
 *
 *     rapt_kvcache_args args = {.size = sizeof args, .q = q, .k_cache = k, .v_cache = v, .out = out};
 *
 * Where 0 is a value too, a has_ flag says that the field is given. A value without its flag is refused.
 */
#ifndef RAPT_RAPT_H
#define RAPT_RAPT_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define RAPT_API __attribute__((visibility("default")))
#else
#define RAPT_API
#endif

#define RAPT_VERSION "0.2.0"

#define RAPT_MAX_DIMS 4
#define RAPT_MAX_HEAD_SIZE 576
#define RAPT_MAX_STATE_SIZE 256         /* Dk and Dv of the recurrent operators */
#define RAPT_MAX_CHECKPOINT_BATCH 65536 /* requests of a call with checkpoint_indices */
#define RAPT_MAX_CONV_WIDTH 4
#define RAPT_MAX_DRAFTS 15
#define RAPT_MAX_TREE_SIZE 64  /* queries of a sequence that a tree mask applies to */
#define RAPT_MAX_SELECTED 4096 /* keys that rapt_select_keys() gives a query */
#define RAPT_MAX_COPIED 524288 /* pairs of a call of rapt_copy_slots() */
/* The limit on each size of a tensor, on a sequence's length, and on query tokens times heads. */
#define RAPT_MAX_SIZE 1000000000

/* ---- Errors ---- */

typedef enum rapt_status {
    RAPT_OK = 0,
    RAPT_ERROR_TYPE = 1,        /* a tensor of the wrong type, or a required one missing */
    RAPT_ERROR_VALUE = 2,       /* a wrong shape, stride, device, value or combination */
    RAPT_ERROR_UNSUPPORTED = 3, /* a legal call that the chosen provider cannot run */
    RAPT_ERROR_RUNTIME = 4      /* the driver or an allocation failed */
} rapt_status;

/* The message of this thread's last failure. Valid until the thread's next call. */
RAPT_API const char *rapt_last_error(void);

/* The version of the library that is loaded. */
RAPT_API const char *rapt_version(void);

/* ---- Tensors ---- */

typedef enum rapt_dtype {
    RAPT_ABSENT = 0, /* an optional tensor that is not given */
    RAPT_FLOAT16 = 1,
    RAPT_BFLOAT16 = 2,
    RAPT_FLOAT32 = 3,
    RAPT_INT32 = 4,
    RAPT_INT64 = 5,
    RAPT_FLOAT8_E4M3 = 6, /* for a cache, and then for queries too; the kind without infinities */
    RAPT_BOOL = 7,        /* for a bias: a byte, which is 0 for false */
    /* For caches, with scales. In 4 bits an element is two channels, the even one in its low half. */
    RAPT_INT8 = 8,
    RAPT_UINT8 = 9, /* int4: a code stands for itself less 7.5 */
    RAPT_FLOAT4_E2M1X2 = 10,
    RAPT_FLOAT8_E8M0 = 11 /* for scales */
} rapt_dtype;

typedef enum rapt_device_type {
    RAPT_CPU = 1,           /* as in DLPack */
    RAPT_CUDA = 2,          /* as in DLPack; MetaX cards too */
    RAPT_OTHER_DEVICE = 12, /* any other device of torch's */
    RAPT_NPU = 101,         /* Ascend */
    RAPT_MLU = 102,         /* Cambricon */
    RAPT_MUSA = 103         /* Moore Threads */
} rapt_device_type;

typedef struct rapt_device {
    int64_t type; /* a rapt_device_type */
    int64_t index;
} rapt_device;

typedef struct rapt_tensor {
    void *data;
    int64_t dtype; /* a rapt_dtype */
    rapt_device device;
    int64_t ndim;
    int64_t shape[RAPT_MAX_DIMS];
    int64_t strides[RAPT_MAX_DIMS]; /* in elements; any, except that a head's D elements are contiguous */
} rapt_tensor;

/* Describes a row-major buffer. */
RAPT_API rapt_tensor rapt_contiguous(void *data, rapt_dtype dtype, rapt_device device, int64_t ndim,
                                     const int64_t *shape);

/* ---- Where and how a call runs ---- */

typedef struct rapt_plan {
    uint64_t size;
    const char *provider; /* the strings live as long as the library */
    const char *kernel;
    int64_t tuned;      /* 0: a slow path that is only there to be right */
    int64_t capturable; /* the call can be captured in a CUDA graph */
    const char *reason; /* null, or why the `cuda` provider has no tuned kernel for the call */
} rapt_plan;

/* Runs task(data, i) for every i in [0, count), on any threads, and returns when all have returned. */
typedef void rapt_parallel_for(void *pool, int64_t count, void (*task)(void *data, int64_t i), void *data);

/* On the CPU a null pointer stands for all defaults. */
typedef struct rapt_exec {
    uint64_t size;
    /* A name or a slot ("reference", "1"), and optionally a kernel family ("cpu:portable", "cuda:mma").
     * Null: the one that RAPT_PROVIDER names at the first call, or the device's own. None falls back. */
    const char *provider;
    /* If set, the call is validated and described here, and nothing runs. */
    rapt_plan *query;

    void *stream; /* a cudaStream_t, or the vendor's like of it */
    /* Device memory of rapt_workspace_size() bytes, 16-byte aligned. Calls that may overlap need one each. */
    void *workspace;
    int64_t workspace_bytes;
    /* Set if rapt_workspace_init() ran on the workspace and only Rapt has written it since: saves a memset. */
    int64_t workspace_ready;

    /* At most this many CPU threads, or GPU multiprocessors for the persistent kernels. 0: all. */
    int64_t max_workers;
    rapt_parallel_for *parallel_for; /* the host's thread pool, in place of OpenMP; needs max_workers */
    void *pool;

    int64_t sm_margin; /* multiprocessors that the persistent kernels leave free; they keep at least one */
    rapt_plan *chosen; /* if set, a call that runs is described here */
} rapt_exec;

/* The workspace that serves every call on the device: 16 MiB with CUDA, otherwise 0. */
RAPT_API rapt_status rapt_workspace_size(rapt_device device, int64_t *bytes);

/* Enqueues the clearing of exec->workspace on exec->stream. */
RAPT_API rapt_status rapt_workspace_init(rapt_device device, const rapt_exec *exec);

/* A number for the graph capture that the stream is in, or 0. Each capture needs its own workspace. */
RAPT_API rapt_status rapt_capture_id(rapt_device device, void *stream, uint64_t *id);

/* ---- Providers ---- */

/* What a call can ask for. A provider refuses any that it has not declared. */
typedef enum rapt_feature {
    RAPT_FEATURE_SOFTMAX = 1 << 0, /* implied, unless only other operators and their options are asked for */
    RAPT_FEATURE_LIGHTNING = 1 << 1,
    RAPT_FEATURE_MERGE = 1 << 2,
    RAPT_FEATURE_WRITE_CACHE = 1 << 3,
    RAPT_FEATURE_GRAPH = 1 << 4, /* calls never wait for the device, and can be captured */
    RAPT_FEATURE_PAGED = 1 << 5,
    RAPT_FEATURE_VARLEN = 1 << 6,
    RAPT_FEATURE_APPEND = 1 << 7,
    RAPT_FEATURE_ROTARY = 1 << 8,
    RAPT_FEATURE_BATCH_IDX = 1 << 9,
    RAPT_FEATURE_LEFTPAD = 1 << 10,
    RAPT_FEATURE_CAUSAL = 1 << 11,
    RAPT_FEATURE_WINDOW = 1 << 12,
    RAPT_FEATURE_SOFTCAP = 1 << 13,
    RAPT_FEATURE_ALIBI = 1 << 14,
    RAPT_FEATURE_LSE = 1 << 15,
    RAPT_FEATURE_VALUE_SIZE = 1 << 16, /* unlike the keys' */
    RAPT_FEATURE_SINKS = 1 << 17,
    RAPT_FEATURE_FP8_CACHE = 1 << 18,
    RAPT_FEATURE_CHUNK = 1 << 19,
    RAPT_FEATURE_TREE_MASK = 1 << 20,
    RAPT_FEATURE_BATCH_INVARIANT = 1 << 21,
    RAPT_FEATURE_SHARED_PREFIX = 1 << 22, /* only a hint: a provider that lacks it computes as without */
    RAPT_FEATURE_FP8_QUERIES = 1 << 23,
    RAPT_FEATURE_QV = 1 << 24, /* also caches that differ in type */
    RAPT_FEATURE_TOKEN_SCALES = 1 << 25,
    RAPT_FEATURE_GATED_DELTA_RULE = 1 << 26,
    /* Of the recurrent operators. */
    RAPT_FEATURE_CHECKPOINTS = 1 << 27,
    RAPT_FEATURE_TRANSPOSED_STATE = 1 << 28, /* Dk is the pool's contiguous axis */
    /* Sparse attention. */
    RAPT_FEATURE_SELECT_KEYS = 1 << 29,
    RAPT_FEATURE_KEY_INDICES = 1 << 30
} rapt_feature;
/* Further features, which an enum cannot hold. */
#define RAPT_FEATURE_COPY_SLOTS (UINT64_C(1) << 31)
/* A tree mask with rotary, a window, chunks or ALiBi, or beside sequences that are too long for it. */
#define RAPT_FEATURE_TREE_POSITIONS (UINT64_C(1) << 32)
#define RAPT_FEATURE_BIAS (UINT64_C(1) << 33)
/* From here on, only Rapt's own providers have them. */
#define RAPT_FEATURE_INT8_CACHE (UINT64_C(1) << 34)
#define RAPT_FEATURE_INT4_CACHE (UINT64_C(1) << 35)
#define RAPT_FEATURE_FP4_CACHE (UINT64_C(1) << 36)
#define RAPT_FEATURE_BYTE_SCALES (UINT64_C(1) << 37)
#define RAPT_FEATURE_COPY_SCALES (UINT64_C(1) << 38) /* rapt_copy_slots() with scales */
#define RAPT_FEATURE_READ_CACHE (UINT64_C(1) << 39)
#define RAPT_FEATURE_QK_NORM (UINT64_C(1) << 40)
#define RAPT_FEATURE_ROTARY_POSITIONS (UINT64_C(1) << 41)
#define RAPT_FEATURE_OUT_GATE (UINT64_C(1) << 42)
#define RAPT_FEATURE_CAUSAL_CONV (UINT64_C(1) << 43) /* alone, or inside a recurrent operator */
#define RAPT_FEATURE_SETTLE_STATES (UINT64_C(1) << 44)
#define RAPT_FEATURE_GATED_NORM (UINT64_C(1) << 45)
#define RAPT_FEATURE_RECENT (UINT64_C(1) << 46) /* with drafts, trees and batch invariance */
#define RAPT_FEATURE_MAMBA2 (UINT64_C(1) << 47)
#define RAPT_FEATURE_COMPRESS_KEYS (UINT64_C(1) << 48)
#define RAPT_FEATURE_KEY_RATIO (UINT64_C(1) << 49)
#define RAPT_FEATURE_PRIOR (UINT64_C(1) << 50)
#define RAPT_FEATURE_ROPE_CACHE (UINT64_C(1) << 51)
#define RAPT_FEATURE_SELECT_BLOCKS (UINT64_C(1) << 52) /* key_block or keep_last */
#define RAPT_FEATURE_SELECT_BY_HEAD (UINT64_C(1) << 53)
#define RAPT_FEATURE_SELECT_FORMATS (UINT64_C(1) << 54) /* keys in another type than q */
#define RAPT_FEATURE_WINDOW_CACHE (UINT64_C(1) << 55)

/* Such as "paged"; null for anything but one feature. */
RAPT_API const char *rapt_feature_name(uint64_t feature);

/* Calls, described without their tensors. */
typedef struct rapt_needs {
    uint64_t size;
    rapt_device device;
    int64_t dtype; /* of the queries; FP8 stands for RAPT_FEATURE_FP8_QUERIES with an output in bfloat16 */
    int64_t head_size;
    int64_t value_size;      /* 0: as head_size */
    int64_t page_size;       /* 0: no block table */
    int64_t heads, kv_heads; /* 0: one head, and as many KV heads as heads */
    uint64_t features;       /* rapt_feature bits; those that the sizes imply are added */
} rapt_needs;

/* RAPT_OK if the provider (as in rapt_exec) runs every such call; otherwise rapt_last_error() says why not.
 * `plan` may be null, and gets the kernel of a decode step on aligned tensors. */
RAPT_API rapt_status rapt_supports(const rapt_needs *needs, const char *provider, rapt_plan *plan);

/* What a provider declares. The strings live as long as the library. */
typedef struct rapt_provider_info {
    uint64_t size;
    const char *name;
    int64_t device_type; /* 0: any */
    int64_t slot;
    int64_t is_default; /* of its device; of several, the one loaded last */
    uint64_t dtypes;    /* 1 << rapt_dtype, for each type of queries */
    int64_t max_head_size;
    uint64_t features;
    const char *tested_on;
    const char *absent; /* null, or why it cannot be used; then only `name`, or the plug-in's path, is sure */
} rapt_provider_info;

RAPT_API int64_t rapt_provider_count(void);
RAPT_API rapt_status rapt_provider_at(int64_t index, rapt_provider_info *info);

/* Adds a plug-in (provider.h). Those in the folder `plugins` beside the library, and those that RAPT_PLUGINS
 * lists, are loaded by themselves. One that fails stays in the list of providers, as absent. */
RAPT_API rapt_status rapt_load_plugin(const char *path);

/* One body of a kernel, for one type and size. The strings live as long as the library; the names may change
 * between versions. */
typedef struct rapt_kernel_info {
    uint64_t size;
    const char *provider; /* "cuda", "cpu", or "cpu:" and an instruction set */
    const char *name;     /* on a GPU, as a profiler shows it */
    uint64_t launches;    /* by this process so far; a graph's replays are not counted */
} rapt_kernel_info;

/* Rapt's own kernels: all those of the build for a GPU, and those that this processor can run. */
RAPT_API int64_t rapt_kernel_count(void);
RAPT_API rapt_status rapt_kernel_at(int64_t index, rapt_kernel_info *info);

/* ---- Faults ----
 * A bad value inside a tensor (a page id, a length, ...) fails a call before anything is written. Only the
 * `cuda` provider does not wait to find out: the rows that need the value become NaN, and the device keeps its
 * first fault.
 */

/* Returns the device's fault as RAPT_ERROR_VALUE and forgets it. With `wait`, waits for the device first.
 * An index of -1 stands for every device of that type. */
RAPT_API rapt_status rapt_check(rapt_device device, int wait);

/* Like rapt_check() without waiting, but the fault is kept. */
RAPT_API rapt_status rapt_peek(rapt_device device);

/* ---- Softmax attention ---- */

/* Query i stands at p = i + Lk - Lq. Its score for key j is s = scale * q.k, then softcap * tanh(s / softcap),
 * then s - slope * |p - j|. A null pointer stands for all defaults. */
typedef struct rapt_softmax {
    uint64_t size;
    int64_t has_scale; /* otherwise D^-0.5, or with qv (D + Dv)^-0.5 */
    double scale;
    int64_t causal;     /* sets window_right to 0 */
    int64_t has_window; /* the query sees keys p - left to p + right; a negative side is unbounded */
    int64_t window_left, window_right;
    double softcap;
    rapt_tensor alibi_slopes; /* float32 [H] or [B, H] */

    rapt_tensor sinks; /* [H], float32 or q's type: one more logit in the denominator and the LSE */
    /* With a cache in FP8 or FP4, a key is its stored value times k_descale. float32, broadcast to [B, Hk];
     * default 1.
     */
    rapt_tensor k_descale, v_descale;
    int64_t attention_chunk; /* p sees j only if p / chunk == j / chunk, rounded down */
    /* int64 [B, Lq] or [total_q], in place of `causal`: bit t shows the query the t-th of the last Lq keys. The
     * query and its key stand at Lk - Lq + (bits set) - 1. Lq is at most 64, but a packed sequence with more is
     * causal. */
    rapt_tensor tree_mask;
    /* A token's bits depend only on its query, its position and the keys that it sees. With a tree mask, a bias
     * or queries in FP8, they depend on its sequence alone. */
    int64_t batch_invariant;
    /* Sequences may begin with the same pages: find them at each call, and read them once. Only rounding
     * changes. */
    int64_t shared_prefix;

    /* With q in FP8, over a cache in FP8; as k_descale. `out` may then have any floating type but FP8. */
    rapt_tensor q_descale;
    /* Shaped as `out`, in q's type: s = scale * (q.k + qv.v). */
    rapt_tensor qv;
    /* The cache's shape with a last axis of equal groups of channels, and any strides. An append sets them. FP8
     * may have float32 or E8M0 in place of a descale, int8 and int4 need float32, and FP4 needs E4M3 or E8M0.
     */
    rapt_tensor k_scales, v_scales;

    /* Sparse attention: [B, Lq, Hk or 1, n], or packed. Entry e gives its query the keys from e * key_block up
     * to the next block, as far as the masks show them. A negative entry is skipped, and a repeated one counts
     * each time. */
    rapt_tensor key_indices;
    int64_t key_block; /* 0: 1 */

    /* Not with packed queries: broadcast to [B, H, Lq, keys], with keys counted from a row's first slot.
     * Boolean (true is seen), or float32 or q's type and added after ALiBi; -inf hides a key. */
    rapt_tensor bias;

    /* The result of the same queries over other keys, which this call's is merged with. Shaped as `out`, in any
     * floating type, and as softmax_lse; they may be those very tensors. */
    rapt_tensor prior_out, prior_lse;
} rapt_softmax;

typedef struct rapt_kvcache_args {
    uint64_t size;
    rapt_tensor q;           /* [B, Lq, H, D], or with cu_seqlens_q [total_q, H, D] */
    rapt_tensor k_cache;     /* [rows, capacity, Hk, D], or with block_table [pages, page, Hk, D] */
    rapt_tensor v_cache;     /* the same, with Dv; it may be k_cache's first columns, and v then k's */
    rapt_tensor out;         /* as q, with Dv */
    rapt_tensor softmax_lse; /* optional: float32 [B, H, Lq] or [H, total_q], natural log */

    /* The keys held before the append: [B], or one number for all. Neither: the whole cache.
     * A negative length marks a padding row. */
    rapt_tensor cache_seqlens;
    int64_t has_cache_seqlen, cache_seqlen;
    rapt_tensor block_table;     /* [rows, columns] */
    rapt_tensor cache_batch_idx; /* [B]: the row of the cache, or of the table */
    rapt_tensor cache_leftpad;   /* [B]: hides the keys before it */

    rapt_tensor k, v; /* appended at cache_seqlens: [B, Lnew, Hk, D], or with cu_seqlens_k_new [total, Hk, D] */
    rapt_tensor rotary_cos, rotary_sin; /* [positions, R/2], in q's type or float32; turn k and q */
    int64_t rotary_interleaved;         /* pairs are (2i, 2i + 1), otherwise (i, i + R/2) */

    rapt_tensor cu_seqlens_q, cu_seqlens_k_new; /* [B + 1] */
    int64_t max_seqlen_q;                       /* with cu_seqlens_q: an upper bound */

    /* [D], in float32 or q's type. Before rotary, each head of q, and of k, becomes
     * x / sqrt(mean(x^2) + norm_eps) * weight. */
    rapt_tensor q_norm, k_norm;
    double norm_eps; /* 0: 1e-6 */
    /* [B, Lq] or [total_q]: the row of the rotary tables for each query and its new key. Lnew must be Lq. */
    rapt_tensor rotary_positions;
    rapt_tensor out_gate; /* as `out`, in q's type: the output is multiplied by its sigmoid */

    /* The cache has a key for every key_ratio tokens, and cache_seqlens counts tokens. With `causal`, the query
     * at token p sees the first (p + 1) / key_ratio keys. */
    int64_t key_ratio; /* 0: 1 */
    /* The cache's shape with R channels, in q's type. v_cache is k_cache, and v is k. A row is k_cache's
     * channels and then these, as both key and value; q, `out` and k have them all. Rotary turns only these. */
    rapt_tensor rope_cache;

    /* A second cache, with a row for every token that is both key and value. The window applies to it alone,
     * and the queries attend over both. It needs softmax_lse. The others are optional, and as those of k_cache;
     * without lengths of its own it has cache_seqlens. */
    rapt_tensor window_k_cache, window_k_scales, window_rope_cache, window_block_table, window_cache_seqlens;
} rapt_kvcache_args;

RAPT_API rapt_status rapt_kvcache(const rapt_kvcache_args *args, const rapt_softmax *softmax,
                                  const rapt_exec *exec);

/* rapt_kvcache() over the whole of a dense cache, unmasked. */
RAPT_API rapt_status rapt_kvcache_basic(const rapt_tensor *q, const rapt_tensor *k_cache,
                                        const rapt_tensor *v_cache, const rapt_tensor *out,
                                        const rapt_exec *exec);

typedef struct rapt_varlen_args {
    uint64_t size;
    rapt_tensor q;            /* [total_q, H, D] */
    rapt_tensor k, v;         /* [total_k, Hk, D], or with block_table [pages, page, Hk, D] */
    rapt_tensor out;          /* [total_q, H, Dv] */
    rapt_tensor softmax_lse;  /* optional: float32 [H, total_q] */
    rapt_tensor cu_seqlens_q; /* [B + 1] */
    rapt_tensor cu_seqlens_k; /* [B + 1]; optional when block_table and seqused_k are given */
    int64_t max_seqlen_q;     /* an upper bound */
    rapt_tensor seqused_k;    /* optional [B]: overrides the key lengths; negative marks a padding row */
    rapt_tensor block_table;  /* optional [B, columns] */
} rapt_varlen_args;

RAPT_API rapt_status rapt_varlen(const rapt_varlen_args *args, const rapt_softmax *softmax,
                                 const rapt_exec *exec);

typedef struct rapt_dense_args {
    uint64_t size;
    rapt_tensor q;           /* [B, Lq, H, D] */
    rapt_tensor k, v;        /* [B, Lk, Hk, D] */
    rapt_tensor out;         /* [B, Lq, H, Dv] */
    rapt_tensor softmax_lse; /* optional: float32 [B, H, Lq] */
} rapt_dense_args;

RAPT_API rapt_status rapt_dense(const rapt_dense_args *args, const rapt_softmax *softmax,
                                const rapt_exec *exec);

/* Joins the results over two disjoint sets of keys. An infinite LSE of either sign means an empty set. */
typedef struct rapt_merge_args {
    uint64_t size;
    rapt_tensor out_a, lse_a; /* [B, Lq, H, Dv] with [B, H, Lq], or [total_q, H, Dv] with [H, total_q] */
    rapt_tensor out_b, lse_b;
    rapt_tensor out, lse;
} rapt_merge_args;

RAPT_API rapt_status rapt_merge(const rapt_merge_args *args, const rapt_exec *exec);

/* Copies token t of k and v to slot slots[t], which is page * page_size + offset. Slot -1 is skipped. */
typedef struct rapt_write_cache_args {
    uint64_t size;
    rapt_tensor k_cache, v_cache;     /* [pages, page, Hk, D] */
    rapt_tensor k, v;                 /* [tokens, Hk, D] */
    rapt_tensor slots;                /* [tokens] */
    rapt_tensor k_descale, v_descale; /* for a cache in FP8 or FP4: float32, broadcast to [tokens, Hk] */
    rapt_tensor k_scales, v_scales;   /* as in rapt_softmax: written too */
} rapt_write_cache_args;

RAPT_API rapt_status rapt_write_cache(const rapt_write_cache_args *args, const rapt_exec *exec);

/* Its inverse: k and v are written, in any one floating type of 16 or 32 bits. Slot -1 gives zeros. */
typedef rapt_write_cache_args rapt_read_cache_args;

RAPT_API rapt_status rapt_read_cache(const rapt_read_cache_args *args, const rapt_exec *exec);

/* Copies tokens between such slots, as if all were read before any is written. A pair with -1 is skipped. */
typedef struct rapt_copy_slots_args {
    uint64_t size;
    rapt_tensor k_cache, v_cache;      /* [pages, page, Hk, D] */
    rapt_tensor sources, destinations; /* [pairs]; no two pairs should have one destination */
    rapt_tensor k_scales, v_scales;    /* as in rapt_softmax: moved too */
} rapt_copy_slots_args;

RAPT_API rapt_status rapt_copy_slots(const rapt_copy_slots_args *args, const rapt_exec *exec);

/* Gives each query the `count` best keys that it sees, in ascending position and padded with -1. Key j scores
 * the sum over h of weights[h] * max(0, q[h].k[j]); without weights each head chooses by its own q[h].k[j]. Of
 * equal scores the lower position wins, and NaN ranks last. */
typedef struct rapt_select_keys_args {
    uint64_t size;
    rapt_tensor q;       /* [B, Lq, H, D], or with cu_seqlens_q [total_q, H, D] */
    rapt_tensor weights; /* optional: float32 [B, Lq, H] or [total_q, H] */
    rapt_tensor
        k_cache;     /* in q's type, FP8 or FP4: [B, capacity, 1, D], or with block_table [pages, page, 1, D] */
    rapt_tensor out; /* int32 [B, Lq, 1, count] or [total_q, 1, count]; without weights, H for 1 */
    int64_t count, causal;
    rapt_tensor cache_seqlens; /* this and the next five as in rapt_kvcache_args */
    int64_t has_cache_seqlen, cache_seqlen;
    rapt_tensor block_table, cu_seqlens_q;
    int64_t max_seqlen_q;
    rapt_tensor k_scales; /* as in rapt_softmax */
    int64_t fast_accum;   /* with FP8, each q[h].k[j] may be summed in about 14 bits */

    int64_t key_ratio; /* as in rapt_kvcache_args */
    /* With key_ratio, `out` has count + 1 entries: after the chosen keys comes the number of the query's
     * incomplete group, if it has one. */
    int64_t open_group;
    int64_t key_block; /* 0: 1. Chooses blocks, which score the largest of their keys that the query sees */
    int64_t keep_last; /* so many of the last keys or blocks that it sees are among the `count` */
} rapt_select_keys_args;

RAPT_API rapt_status rapt_select_keys(const rapt_select_keys_args *args, const rapt_exec *exec);

/* Pools each group of key_ratio tokens that a step completes into one key, and norms, rotates and stores it.
 * Each channel is the sum of the group's x, weighted by the softmax of gates + bias, or else their mean. If x
 * has twice a key's D channels, a key pools the first half of the group before its own too, with the second
 * half of its own. */
typedef struct rapt_compress_keys_args {
    uint64_t size;
    rapt_tensor x, gates; /* [B, T, C], or with cu_seqlens [total, C]; the gates are optional, in x's type */
    rapt_tensor bias;     /* optional with gates: [key_ratio, C], in float32 or x's type */
    int64_t key_ratio;
    rapt_tensor cu_seqlens; /* optional [B + 1] */

    /* All three or none. Token p of a request stays in state[slot, p % n] as x and then the gates, where n is
     * at least the tokens of a key. A negative length marks a padding row. */
    rapt_tensor state;                        /* [slots, n, C or 2 C], in x's type */
    rapt_tensor state_indices, cache_seqlens; /* [B]: a slot of its own, and its tokens before this step */

    rapt_tensor k_cache;                                      /* [B, capacity, 1, D], or [pages, page, 1, D] */
    rapt_tensor block_table, k_scales, k_descale, rope_cache; /* optional, as for rapt_kvcache() */

    rapt_tensor k_norm; /* this and the next four as in rapt_kvcache_args, in float32 or x's type */
    double norm_eps;
    rapt_tensor rotary_cos, rotary_sin; /* a key is rotated by the position of its group's first token */
    int64_t rotary_interleaved;
    int64_t rotary_offset;        /* the first channel that is rotated */
    rapt_tensor rotary_positions; /* [B, T] or [total]: in place of that position, at the group's last token */
} rapt_compress_keys_args;

RAPT_API rapt_status rapt_compress_keys(const rapt_compress_keys_args *args, const rapt_exec *exec);

/* ---- The recurrent operators ----
 * Request b begins with S = state[initial_state_indices[b]], takes its tokens in order, and ends with
 * state[final_state_indices[b]] = S. After a token t, state[checkpoint_indices[t]] = S too. A source of -1 is
 * zeros, and a destination or checkpoint of -1 stores nothing. A slot that a request writes may be its own
 * source, but no other request may name it; if it writes one twice, the later state stays.
 */

/* S = exp(-slope[h]) * S + outer(k[t], v[t]);   out[t] = scale * q[t] @ S */
typedef struct rapt_lightning_args {
    uint64_t size;
    rapt_tensor q, k;   /* [B, T, H, Dk], or with cu_seqlens [total, H, Dk] */
    rapt_tensor v, out; /* the same, with Dv */
    rapt_tensor slope;  /* float32 [H], at least 0 */
    rapt_tensor state;  /* [slots, H, Dk, Dv], in float32 or q's type; Dk or Dv is contiguous */
    rapt_tensor initial_state_indices, final_state_indices; /* [B] */
    rapt_tensor cu_seqlens;                                 /* optional [B + 1] */
    int64_t has_scale;                                      /* otherwise 1 */
    double scale;
    rapt_tensor checkpoint_indices; /* optional [B, T] or [total] */
} rapt_lightning_args;

RAPT_API rapt_status rapt_lightning(const rapt_lightning_args *args, const rapt_exec *exec);

/* S = exp(g[t]) * S;   S = S + outer(k[t], beta[t] * (v[t] - k[t] @ S));   out[t] = scale * q[t] @ S */
typedef struct rapt_gated_delta_rule_args {
    uint64_t size;
    rapt_tensor q, k;   /* [B, T, Hk, Dk], or with cu_seqlens [total, Hk, Dk]; Hk divides H */
    rapt_tensor v, out; /* [B, T, H, Dv], or packed likewise, as are the next two */
    rapt_tensor g;      /* optional log decay, [B, T, H] or [B, T, H, Dk]; float32 or q's type */
    rapt_tensor beta;   /* [B, T, H]; float32 or q's type */
    rapt_tensor state;  /* this and the next four as in rapt_lightning_args */
    rapt_tensor initial_state_indices, final_state_indices, cu_seqlens, checkpoint_indices;
    int64_t has_scale; /* otherwise Dk^-0.5 */
    double scale;
    int64_t normalize_qk; /* divides q and k by sqrt(sum of squares + 1e-6) */
    int64_t beta_sigmoid;
    /* With A_log, float32 [H], the log decay is -exp(A_log) * softplus(g + dt_bias); or with a lower_bound,
     * which is negative, lower_bound * sigmoid(exp(A_log) * (g + dt_bias)). dt_bias is optional, float32 [H] or
     * [H, Dk] as g. */
    rapt_tensor A_log, dt_bias;
    double lower_bound;

    /* First, each channel becomes silu(bias + sum over w of weight[w] * x[t - W + 1 + w]). The channels are
     * those of q, k and v in that order: C = 2 Hk Dk + H Dv. */
    rapt_tensor conv_weight, conv_bias; /* [C, W] with W from 2 to 4, and [C]; float32 or q's type */
    /* [slots, C, W - 1] in q's type: the last inputs, oldest first. With `recent` it is optional, and is only
     * read, for a slot whose `recent` is zeros. */
    rapt_tensor conv_state;

    /* uint8 [slots, rapt_recent_bytes()], with slots at multiples of 16 bytes. A slot is then `state` as it
     * stood some tokens ago and the tokens since, so that a decode step seldom writes `state`. */
    rapt_tensor recent;
    int64_t drafts; /* the same in every call on a pool */
    /* bool [B], by default true: the tokens of a request of at most drafts + 1 can be taken back. */
    rapt_tensor provisional;
    /* [B]: bit t keeps the t-th provisional token of the source. They are the first n, or one path of a tree
     * from a root. -1, the default, keeps a whole chain. */
    rapt_tensor kept;
    /* [B, T] or [total]: a token follows those of its request whose bits are set. A request of more than
     * drafts + 1 tokens gives -1. */
    rapt_tensor tree_mask;
    /* With a state in float32: a token's bits do not depend on how its request is cut or batched. */
    int64_t batch_invariant;

    /* [Dv] in float32 or q's type, and a tensor like `out`. Last, each head's output becomes
     * o / sqrt(mean(o^2) + norm_eps) * weight * silu(gate). */
    rapt_tensor norm_weight, norm_gate;
    double norm_eps;      /* 0: 1e-6 */
    int64_t norm_sigmoid; /* in place of silu */
} rapt_gated_delta_rule_args;

RAPT_API rapt_status rapt_gated_delta_rule(const rapt_gated_delta_rule_args *args, const rapt_exec *exec);

/* d = dt[t] + dt_bias, or its softplus;   S = exp(d * A) * S + d * outer(B[t], x[t]);
 * out[t] = C[t] @ S + D * x[t] */
typedef struct rapt_mamba2_args {
    uint64_t size;
    rapt_tensor x, out;     /* [batch, T, H, P], or with cu_seqlens [total, H, P], as are the next three */
    rapt_tensor dt;         /* [batch, T, H]; float32 or x's type */
    rapt_tensor B, C;       /* [batch, T, G, N]; G divides H */
    rapt_tensor A;          /* [H], at most 0; float32 or x's type */
    rapt_tensor D, dt_bias; /* optional, as A */
    int64_t dt_softplus;
    double dt_min, dt_max; /* d is clamped to these, unless both are 0 */
    rapt_tensor state;     /* [slots, H, N, P]; this and the next four as in rapt_lightning_args */
    rapt_tensor initial_state_indices, final_state_indices, cu_seqlens, checkpoint_indices;
    /* The rest as in rapt_gated_delta_rule_args. The channels are those of x, B and C in that order. */
    rapt_tensor conv_weight, conv_bias, conv_state, recent;
    int64_t drafts;
    rapt_tensor provisional, kept, tree_mask;
    int64_t batch_invariant;
} rapt_mamba2_args;

RAPT_API rapt_status rapt_mamba2(const rapt_mamba2_args *args, const rapt_exec *exec);

typedef struct rapt_recent_sizes {
    uint64_t size;
    int64_t heads, key_heads, key_size, value_size;
    int64_t dtype;         /* q's */
    int64_t channel_gates; /* g has one for each channel */
    int64_t conv_width, drafts;
} rapt_recent_sizes;

/* The size of a slot of `recent`. */
RAPT_API rapt_status rapt_recent_bytes(const rapt_recent_sizes *sizes, int64_t *bytes);

/* Folds the kept tokens of some slots into `state`, for others to read. The slots stay usable. */
typedef struct rapt_settle_states_args {
    uint64_t size;
    rapt_tensor state, recent;
    rapt_tensor slots;      /* [count]; -1 is skipped, and no other may come twice */
    rapt_tensor kept;       /* optional [count] */
    rapt_tensor conv_state; /* optional: gets the slots' history */
} rapt_settle_states_args;

RAPT_API rapt_status rapt_settle_states(const rapt_settle_states_args *args, const rapt_exec *exec);

/* The recurrent layers' convolution by itself. */
typedef struct rapt_causal_conv_args {
    uint64_t size;
    rapt_tensor x, out;       /* [B, T, C], or with cu_seqlens [total, C] */
    rapt_tensor weight, bias; /* [C, W] with W from 2 to 4, and optional [C]; float32 or x's type */
    rapt_tensor state;        /* [slots, C, W - 1] in x's type: the last inputs, oldest first */
    rapt_tensor initial_state_indices, final_state_indices, cu_seqlens, checkpoint_indices;
    int64_t linear; /* leaves out the silu */
} rapt_causal_conv_args;

RAPT_API rapt_status rapt_causal_conv(const rapt_causal_conv_args *args, const rapt_exec *exec);

#ifdef __cplusplus
}
#endif

#endif
