/* What a provider sees: a call after validation, whichever entry point it came through. */
#ifndef RAPT_PLAN_PROBLEM_H
#define RAPT_PLAN_PROBLEM_H

#include <rapt/rapt.h>
#include <stdbool.h>
#include <stddef.h>

/* The functions of src/plan run on the CPU and in CUDA kernels alike. */
#ifdef __CUDACC__
#define RAPT_SHARED static __host__ __device__ __forceinline__
#else
#define RAPT_SHARED static inline
#endif

/* Before a loop that a kernel seldom runs. */
#ifdef __CUDA_ARCH__
#define RAPT_ROLLED _Pragma("unroll 1")
#else
#define RAPT_ROLLED
#endif

#define RAPT_TYPE(dtype) (1u << (dtype))
#define RAPT_HALF_TYPES (RAPT_TYPE(RAPT_FLOAT16) | RAPT_TYPE(RAPT_BFLOAT16))
#define RAPT_FLOAT_TYPES (RAPT_HALF_TYPES | RAPT_TYPE(RAPT_FLOAT32))

/* Below this the scale cannot be folded into the exponent: -inf times a flushed factor would be NaN. */
#define RAPT_MIN_FOLDED_SCALE 1e-30

/* Vectors of contiguous elements, indexed [outer, token, head]. Strides are in bytes. `outer` is the sequence
 * or the page; its stride is 0 where all sequences are packed along `token`. */
typedef struct rapt_view {
    char *data;
    int64_t outer, token, head;
    int32_t dtype;
} rapt_view;

/* Integers of `width` bytes (0: absent), indexed [row, column]. Strides are in bytes. */
typedef struct rapt_indices {
    const char *data;
    int64_t row, column;
    int32_t width;
} rapt_indices;

/* Tokens of a batch: `count` for each sequence, or with offsets `count` in all. */
typedef struct rapt_tokens {
    rapt_indices offsets;
    int32_t count;
} rapt_tokens;

/* See divide.h. */
typedef struct rapt_divisor {
    uint32_t multiplier, shift;
} rapt_divisor;

/* Numbers for each token and head of K or V, one for each group of channels. */
typedef struct rapt_scales {
    rapt_view rows;
    int64_t step;  /* in bytes, from one group's to the next */
    int32_t width; /* channels of a group; 0 if there are no scales */
    rapt_divisor by_width;
} rapt_scales;

/* See format.h. */
typedef struct rapt_format {
    int32_t bits;  /* of an element */
    float largest; /* magnitude of a code */
    bool is_quantised;
    int16_t rotation; /* channels of a block of hadamard.h; 0 unless the codes are integers */
} rapt_format;

/* K or V, and how it is stored. An element reads as its code, times the descale and its group's scale. */
typedef struct rapt_kv {
    rapt_view rows;
    rapt_format format;
    rapt_view descale;
    rapt_scales scales;
} rapt_kv;

/* A dense cache has one page for each sequence, and packed keys are one page that all sequences share. */
typedef struct rapt_cache {
    rapt_kv k, v;
    int32_t pages, page_size;
    int32_t kv_heads, dim, dim_v;
    bool latent; /* V is the first columns of K */
} rapt_cache;

/* V is the first columns of K, and has K's scales too. */
RAPT_SHARED bool rapt_keys_hold_values(const rapt_cache *c) {
    const rapt_scales *k = &c->k.scales, *v = &c->v.scales;
    return c->latent && k->rows.data == v->rows.data && k->width == v->width && k->step == v->step &&
           k->rows.outer == v->rows.outer && k->rows.token == v->rows.token && k->rows.head == v->rows.head;
}

typedef struct rapt_rotary {
    rapt_view cos, sin; /* `token` is the position */
    int32_t positions;
    int32_t pairs; /* R / 2; 0 is off */
    bool interleaved;
    bool queries_advance; /* query i is rotated by its own position, not by the first one's */
    rapt_indices rows;    /* [sequence, token], as q: in place of the positions */
} rapt_rotary;

/* The RMS norm of a head. */
typedef struct rapt_norm {
    const char *weights; /* or null */
    int32_t dtype;
    float eps, inverse_dim;
} rapt_norm;

typedef struct rapt_mask {
    int32_t left, right; /* the sides of the window; RAPT_MAX_SIZE is unbounded */
    int32_t chunk;       /* 0 is off */
    rapt_divisor by_chunk;
} rapt_mask;

/* See chosen.h. */
typedef struct rapt_chosen {
    rapt_view entries;    /* `head` is the KV head */
    int64_t step;         /* in bytes, from one entry to the next */
    int32_t count, block; /* a block of 0 is dense attention */
    rapt_divisor by_block;
} rapt_chosen;

/* See bias.h. */
typedef struct rapt_bias {
    rapt_view rows; /* absent unless it has a type */
    int64_t step;   /* in bytes, from one key to the next */
} rapt_bias;

/* What any call needs comes first: a GPU kernel waits for each 64 bytes of its arguments that it reads. */
typedef struct rapt_attention {
    int32_t batch, heads;
    int32_t group; /* query heads for each KV head */
    int32_t max_q_len;
    rapt_view q, out, lse, sinks;
    rapt_tokens queries, appended;
    rapt_mask mask;

    rapt_indices table, lengths;
    int32_t rows;     /* of the table, or of a dense cache */
    int32_t capacity; /* keys that a row can hold */
    int32_t length;   /* of every sequence, without `lengths` or `key_offsets` */
    bool varlen;      /* `lengths` goes by the name seqused_k */
    bool append;
    bool bias_bounds_keys; /* a bias is narrower than the cache, and `capacity` is its width */
    bool places_trees; /* the mask or ALiBi needs the trees' positions, or a sequence may be too long for a tree
                        */
    rapt_cache cache;
    rapt_rotary rotary;
    rapt_view gate; /* of the output; there is one if it has a type */
    rapt_norm q_norm, k_norm;

    rapt_indices row_of, leftpad, key_offsets;
    rapt_indices tree; /* [sequence, token], as q */
    rapt_view slopes;
    rapt_view new_k, new_v;
    rapt_view qv, q_descale; /* there is a qv if it has a type */
    rapt_chosen chosen;
    rapt_bias bias;
    double scale, softcap;
    bool batch_invariant, shared_prefix;
    bool keys_are_values; /* with a qv: the output is V's channels and then K's */
    int32_t key_ratio;    /* tokens for each key; 0 is off */
    rapt_view prior_out, prior_lse;
} rapt_attention;

RAPT_SHARED int rapt_out_dim(const rapt_attention *p) {
    return p->cache.dim_v + (p->keys_are_values ? p->cache.dim : 0);
}

/* The queries, their keys and the output are described as attention's. */
typedef struct rapt_selecting {
    rapt_attention attention;
    rapt_view weights; /* without a type, each head chooses */
    int32_t count;
    bool fast_accum; /* allows less precision, so it is no feature: any provider may ignore it */
    bool open_group;
    int32_t block, keep_last;
} rapt_selecting;

typedef struct rapt_merging {
    int32_t batch, tokens, heads, dim;
    rapt_view out_a, lse_a, out_b, lse_b, out, lse;
} rapt_merging;

/* Reading too, which writes k and v. */
typedef struct rapt_writing {
    int32_t tokens;
    rapt_cache cache;
    rapt_view k, v;
    rapt_indices slots;
} rapt_writing;

typedef struct rapt_copying {
    int32_t pairs;
    rapt_cache cache;
    rapt_indices slots[2]; /* the sources, and the destinations */
} rapt_copying;

/* See groups.h. */
typedef struct rapt_compressing {
    int32_t batch, ratio;
    int32_t span;        /* the tokens of a key: `ratio`, or twice that */
    int32_t dim;         /* of a key, with its channels in the rope cache */
    int32_t token_bytes; /* of x, and of the gates */
    rapt_divisor by_ratio, by_ring, by_page_size;
    rapt_tokens tokens;
    rapt_view x, gates, bias; /* the last two are absent unless they have a type */
    rapt_view state;          /* `outer` is the slot */
    int32_t slots, ring;
    rapt_indices state_indices, lengths, table;
    int32_t capacity;
    rapt_cache cache; /* of which only K counts */
    rapt_view rope_cache;
    rapt_norm norm;
    rapt_rotary rotary;
    int32_t rotary_offset;
} rapt_compressing;

typedef struct rapt_pool {
    rapt_view state; /* `outer` is the slot, and `token` the row */
    int32_t slots;
    rapt_indices sources, destinations;
    rapt_indices checkpoints; /* [request, token], as q */
    int64_t column;           /* the stride of Dv, in bytes */
    bool transposed;          /* Dk is contiguous, and Dv is not */
} rapt_pool;

/* Mamba-2's, for each head. Its dt stands for both g and beta. */
typedef struct rapt_steps {
    rapt_view rates, biases, skips; /* A, dt_bias and D */
    float least, most;
    bool softplus;
} rapt_steps;

/* The delta rule's. See gates.h. */
typedef struct rapt_gates {
    rapt_view g, beta, a_log, dt_bias; /* each is absent unless it has a type */
    float lower_bound;                 /* or 0 */
    bool per_channel, normalizes, beta_sigmoid;
    bool erases;
} rapt_gates;

typedef enum rapt_part { RAPT_QUERY_PART, RAPT_KEY_PART, RAPT_VALUE_PART, RAPT_TOKEN_PARTS } rapt_part;

/* See conv.h. */
typedef struct rapt_conv {
    rapt_view weights, bias; /* `head` is the channel, and `token` the tap */
    rapt_view history;       /* `outer` is the slot, and `token` the age, oldest first */
    int32_t width;           /* 0 is off */
    int32_t first_channel[RAPT_TOKEN_PARTS];
    bool is_linear;
    bool has_quads; /* the weights are contiguous, aligned vectors of four, and so are the biases */
} rapt_conv;

typedef struct rapt_gated_norm {
    rapt_norm norm;
    rapt_view gate;
    bool is_sigmoid;
} rapt_gated_norm;

/* See recent.h. These bytes are stored. */
typedef struct rapt_record_sizes {
    uint8_t version, dtype, rule, conv_width;
    uint16_t dim, dim_v;
    uint32_t heads, key_heads, drafts;
} rapt_record_sizes;

typedef struct rapt_record_layout {
    rapt_record_sizes sizes;
    int32_t key_bytes, value_bytes;
    int32_t input_bytes, inputs; /* of the ring */
    int32_t rows_at, row_bytes, rows;
    int32_t bytes;
} rapt_record_layout;

typedef struct rapt_recent {
    rapt_view records;         /* absent unless it has a type; `outer` is the slot */
    rapt_record_layout layout; /* with a convolution or a norm too; when settling, each slot has its own */
    rapt_indices kept, provisional, tree;
    bool batch_invariant;
} rapt_recent;

/* What any recurrent operator takes. To causal_conv, x is v with one head; settle_states has requests without
 * tokens. */
typedef struct rapt_recurrent {
    int32_t batch, heads, dim, dim_v;
    rapt_view q, k, v, out;
    rapt_tokens tokens;
    rapt_pool pool;
    double scale;
    rapt_view slopes; /* lightning attention's */
    int32_t group;    /* heads for each of q's and k's */
    rapt_gates gates;
    bool settles;
    rapt_recent recent;
    rapt_conv conv;
    rapt_gated_norm gated_norm;
    rapt_steps steps;
} rapt_recurrent;

/* The table of operators. X(name, FEATURE) stands for RAPT_FEATURE_<FEATURE>, for rapt_<name>_operator in
 * core/ops, and for the functions rapt_reference_<name>, rapt_cpu_<name> and rapt_cuda_<name>. */
#define RAPT_OPERATORS(X)                                                                                      \
    X(softmax, SOFTMAX)                                                                                        \
    X(lightning, LIGHTNING)                                                                                    \
    X(merge, MERGE)                                                                                            \
    X(write_cache, WRITE_CACHE)                                                                                \
    X(gated_delta_rule, GATED_DELTA_RULE)                                                                      \
    X(select_keys, SELECT_KEYS)                                                                                \
    X(copy_slots, COPY_SLOTS)                                                                                  \
    X(read_cache, READ_CACHE)                                                                                  \
    X(mamba2, MAMBA2)                                                                                          \
    X(causal_conv, CAUSAL_CONV) X(settle_states, SETTLE_STATES) X(compress_keys, COMPRESS_KEYS)

#define RAPT_OP_ID(name, FEATURE) RAPT_OP_##FEATURE,
#define RAPT_OP_BIT(name, FEATURE) | RAPT_FEATURE_##FEATURE
typedef enum rapt_op { RAPT_OPERATORS(RAPT_OP_ID) RAPT_OP_COUNT } rapt_op;
#define RAPT_OPERATOR_FEATURES (0 RAPT_OPERATORS(RAPT_OP_BIT))

typedef struct rapt_problem {
    rapt_op op;
    rapt_device device;
    /* Attention over a window cache, or null. Its result is this one's prior. */
    const struct rapt_problem *window;
    union {
        rapt_attention attention;
        rapt_selecting selecting; /* which begins with the above */
        rapt_merging merging;
        rapt_writing writing;
        rapt_copying copying;
        rapt_compressing compressing;
        rapt_recurrent recurrent;
    };
} rapt_problem;

RAPT_SHARED int rapt_min(int a, int b) {
    return a < b ? a : b;
}
RAPT_SHARED int rapt_max(int a, int b) {
    return a > b ? a : b;
}
RAPT_SHARED int rapt_ceil_div(int a, int b) {
    return (a + b - 1) / b;
}

RAPT_SHARED int rapt_round_up(int n, int step) {
    return rapt_ceil_div(n, step) * step;
}

RAPT_SHARED int64_t rapt_total_tokens(const rapt_tokens *tokens, int batch) {
    return (int64_t)tokens->count * (tokens->offsets.width ? 1 : batch);
}

RAPT_SHARED int rapt_dtype_bytes(int64_t dtype) {
    if (dtype >= RAPT_INT64)
        return dtype == RAPT_INT64 ? 8 : 1;
    return dtype == RAPT_FLOAT16 || dtype == RAPT_BFLOAT16 ? 2 : 4;
}

RAPT_SHARED char *rapt_at(const rapt_view *view, int64_t outer, int64_t token, int64_t head) {
    return view->data + (outer * view->outer + token * view->token + head * view->head);
}

RAPT_SHARED float *rapt_float_at(const rapt_view *view, int64_t outer, int64_t token, int64_t head) {
    return (float *)rapt_at(view, outer, token, head);
}

RAPT_SHARED bool rapt_is_aligned(const rapt_view *view, int bytes) {
    return ((uintptr_t)view->data | (uint64_t)(view->outer | view->token | view->head)) % (unsigned)bytes == 0;
}

RAPT_SHARED int64_t rapt_index(const rapt_indices *indices, int64_t row, int64_t column) {
    const char *at = indices->data + (row * indices->row + column * indices->column);
    return indices->width == 8 ? *(const int64_t *)at : *(const int32_t *)at;
}

#endif
