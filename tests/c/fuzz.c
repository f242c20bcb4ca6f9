/* A libFuzzer target for the C API. It makes a legal call of some operator, and spoils any of its shapes,
 * strides, types and values. Each tensor gets exactly the memory that it describes, so a sanitizer sees every
 * stray access. A refused call must leave a message and write nothing. */
#include "fuzz.h"
#include "fuzz_input.h"

long fuzz_accepted;

typedef struct sizes {
    int dtype, cache_dtypes[2], batch, queries, keys, heads, kv_heads, dim, dim_v, page, pages;
} sizes;

static bool needs_scales(int dtype) {
    return rapt_format_has(dtype, RAPT_NEEDS_SCALES);
}

static sizes make_sizes(void) {
    sizes s = {.dtype = 1 + below(3)};
    for (int side = 0; side < 2; side++)
        s.cache_dtypes[side] = side && below(4) < 3 ? s.cache_dtypes[0]
                               : below(5) < 3       ? s.dtype
                                                    : PICK(RAPT_FLOAT8_E4M3, RAPT_INT8, RAPT_UINT8,
                                                           RAPT_FLOAT4_E2M1X2, RAPT_FLOAT8_E4M3);
    s.batch = PICK(1, 2, 3, 1, 2, 0);
    s.queries = PICK(1, 1, 2, 5, 33, 70, 0);
    s.keys = PICK(9, 1, 31, 33, 100, 300, 0);
    s.kv_heads = PICK(1, 1, 2, 3);
    s.heads = s.kv_heads * PICK(1, 2, 4, 9);
    s.dim = byte() == 255 ? 576 : PICK(8, 1, 2, 7, 16, 17, 32, 48, 64);
    s.dim_v = below(4) == 3 ? PICK(1, 5, 16, 33) : s.dim;
    if (needs_scales(s.cache_dtypes[0]) || needs_scales(s.cache_dtypes[1]))
        s.dim = rapt_round_up(s.dim, PICK(16, 16, 16, 2)),
        s.dim_v = rapt_round_up(s.dim_v, PICK(16, 16, 16, 2));
    s.page = PICK(0, 0, 1, 3, 16);
    s.pages = 1 + below(8);
    return s;
}

static rapt_tensor rows(const sizes *s, bool packed, int count, int heads, int dim) {
    return packed ? TENSOR(s->dtype, s->batch * count, heads, dim)
                  : TENSOR(s->dtype, s->batch, count, heads, dim);
}

static rapt_tensor lse(const sizes *s, bool packed) {
    return packed ? TENSOR(RAPT_FLOAT32, s->heads, s->batch * s->queries)
                  : TENSOR(RAPT_FLOAT32, s->batch, s->heads, s->queries);
}

static int elements(const sizes *s, int side, int dim) {
    return dim / rapt_channels_in(s->cache_dtypes[side]);
}

static rapt_tensor cache(const sizes *s, int side) {
    return TENSOR(s->cache_dtypes[side], s->page ? s->pages : s->batch, s->page ? s->page : s->keys,
                  s->kv_heads, elements(s, side, side ? s->dim_v : s->dim));
}

static rapt_tensor table(const sizes *s) {
    return s->page ? INDICES(0, s->pages - 1, s->batch, rapt_ceil_div(s->keys, s->page)) : (rapt_tensor){0};
}

static rapt_tensor descale(const sizes *s, int side) {
    return s->cache_dtypes[side] == RAPT_FLOAT8_E4M3 || s->cache_dtypes[side] == RAPT_FLOAT4_E2M1X2
               ? MAYBE(TENSOR(RAPT_FLOAT32, s->kv_heads))
               : (rapt_tensor){0};
}

static rapt_tensor token_scales(const rapt_tensor *cache) {
    if (!needs_scales((int)cache->dtype) && (cache->dtype != RAPT_FLOAT8_E4M3 || below(3) != 1))
        return (rapt_tensor){0};
    const int dtype = cache->dtype == RAPT_FLOAT4_E2M1X2 ? PICK(RAPT_FLOAT8_E4M3, RAPT_FLOAT8_E8M0)
                      : cache->dtype == RAPT_FLOAT8_E4M3 ? PICK(RAPT_FLOAT32, RAPT_FLOAT32, RAPT_FLOAT8_E8M0)
                                                         : RAPT_FLOAT32;
    const int groups = PICK(1, 1, 2, 4);
    return cache->ndim == 3 ? TENSOR(dtype, cache->shape[0], cache->shape[1], groups)
                            : TENSOR(dtype, cache->shape[0], cache->shape[1], cache->shape[2], groups);
}

/* Whether to set the field that has this has_ flag. Now and then the flag is forgotten. */
static bool is_set(int64_t flag) {
    return flag || byte() == 255;
}

static rapt_softmax make_softmax(const sizes *s, bool packed) {
    rapt_softmax x = {.size = sizeof x - (byte() == 255 ? (size_t)below(sizeof x) : 0)};
    x.has_scale = below(2), x.scale = is_set(x.has_scale) ? real(0.2) : 0, x.softcap = real(PICK(0, 0, 5));
    x.causal = below(2), x.batch_invariant = below(2);
    x.sinks = MAYBE(TENSOR(RAPT_FLOAT32, s->heads));
    x.k_descale = descale(s, 0), x.v_descale = descale(s, 1);
    if (below(4) == 3) {
        const int heads = PICK(1, s->kv_heads), count = PICK(3, 0, 1, 40);
        x.key_block = spoiled(PICK(0, 1, 4, 50));
        x.key_indices = packed ? INDICES(-1, count % 2, s->batch * s->queries, heads, count)
                               : INDICES(-1, count % 2, s->batch, s->queries, heads, count);
    }
    if (below(4) == 3)
        x.tree_mask =
            packed ? TENSOR(RAPT_INT64, s->batch * s->queries) : TENSOR(RAPT_INT64, s->batch, s->queries);
    if (below(packed ? 64 : 4) == 3)
        x.bias = TENSOR(PICK(RAPT_BOOL, RAPT_FLOAT32, s->dtype), PICK(1, s->batch), PICK(1, s->heads),
                        PICK(s->queries, 1), PICK(s->keys, 1, 9));
    x.has_window = below(2);
    if (is_set(x.has_window))
        x.window_left = spoiled(below(40) - 1), x.window_right = spoiled(below(9) - 1);
    x.attention_chunk = spoiled(PICK(0, 0, 0, 1, 7));
    x.alibi_slopes = MAYBE(TENSOR(RAPT_FLOAT32, s->batch, s->heads));
    if (below(4) == 3)
        x.prior_out = rows(s, packed, s->queries, s->heads, s->dim_v), x.prior_lse = lse(s, packed);
    return x;
}

/* A pool of any size on one thread, so that the work is split as for many and a failure repeats. */
static void in_turn(void *pool, int64_t count, void (*task)(void *, int64_t), void *data) {
    (void)pool;
    while (count--)
        task(data, count);
}

/* Remembers the memory, and completes the call's exec. */
static const rapt_exec *ready(void) {
    static const char *const providers[] = {NULL, "cpu:portable", "reference", "cpu:avx2",
                                            NULL, "cpu:avx512",   NULL,        "0"};
    static rapt_plan plan = {.size = sizeof plan};
    static rapt_exec exec;
    for (int i = 0; i < buffer_count; i++) {
        CHECK((buffers[i].before = malloc(buffers[i].bytes + 1)) != NULL);
        memcpy(buffers[i].before, buffers[i].memory, buffers[i].bytes);
    }
    exec = (rapt_exec){.size = sizeof exec, .query = is_huge ? &plan : NULL, .parallel_for = in_turn};
    exec.provider = providers[below(sizeof providers / sizeof *providers)];
    exec.max_workers = byte() == 255 ? PICK(-1, 0, 70) : 1 + below(5);
    return &exec;
}

static rapt_status kvcache(const sizes *s) {
    const bool packed = below(2), packs_new = below(2);
    const int appended = PICK(0, 0, 1, 4, s->queries), stored = rapt_max(s->keys - appended, 0);
    rapt_kvcache_args a = {.size = sizeof a, .max_seqlen_q = spoiled(s->queries)};
    a.q = rows(s, packed, s->queries, s->heads, s->dim);
    a.out = rows(s, packed, s->queries, s->heads, s->dim_v);
    a.softmax_lse = MAYBE(lse(s, packed));
    a.k_cache = cache(s, 0);
    a.v_cache = cache(s, 1);
    a.block_table = table(s);
    a.has_cache_seqlen = below(4) == 3,
    a.cache_seqlen = is_set(a.has_cache_seqlen) ? spoiled(below(stored + 1)) : 0;
    a.cache_seqlens = a.has_cache_seqlen ? a.cache_seqlens : INDICES(stored / 4 - 1, stored, s->batch);
    a.cache_batch_idx = MAYBE(INDICES(0, s->batch - 1, s->batch));
    a.cache_leftpad = MAYBE(INDICES(0, stored / 4, s->batch));
    a.cu_seqlens_q = packed ? OFFSETS(s->batch, s->queries) : a.cu_seqlens_q;
    if (appended) {
        const int pairs = below(2) * below(s->dim / 2 + 1);
        a.k = rows(s, packs_new, appended, s->kv_heads, s->dim);
        a.v = rows(s, packs_new, appended, s->kv_heads, s->dim_v);
        a.cu_seqlens_k_new = packs_new ? OFFSETS(s->batch, appended) : a.cu_seqlens_k_new;
        a.rotary_cos = pairs ? TENSOR(s->dtype, s->keys + s->queries / 2, pairs) : a.rotary_cos;
        a.rotary_sin = pairs ? TENSOR(s->dtype, s->keys + s->queries / 2, pairs) : a.rotary_sin;
        a.rotary_interleaved = below(2);
        a.k_norm = MAYBE(TENSOR(PICK(RAPT_FLOAT32, s->dtype), s->dim));
        if (pairs && below(3) == 1)
            a.rotary_positions = packed ? INDICES(0, s->keys - 1, s->batch * s->queries)
                                        : INDICES(0, s->keys - 1, s->batch, s->queries);
    }
    a.q_norm = MAYBE(TENSOR(PICK(RAPT_FLOAT32, s->dtype), s->dim)), a.norm_eps = real(PICK(0, 1));
    a.out_gate = MAYBE(rows(s, packed, s->queries, s->heads, s->dim_v));
    const bool is_latent = s->dim_v < s->dim && a.k_cache.shape[3] == elements(s, 0, s->dim) &&
                           a.k.shape[3 - packs_new] == s->dim * !!appended && below(2);
    if (is_latent) {
        a.v_cache = a.k_cache, a.v = a.k;
        a.v_cache.shape[3] = elements(s, 0, s->dim_v), a.v.shape[3 - packs_new] = s->dim_v;
    }
    a.out = byte() == 255 ? a.q : a.out;
    rapt_softmax softmax = make_softmax(s, packed);
    softmax.qv = MAYBE(rows(s, packed, s->queries, s->heads, s->dim_v));
    softmax.k_scales = token_scales(&a.k_cache);
    if (!is_latent || below(4) == 3)
        softmax.v_scales = token_scales(&a.v_cache);
    if (s->cache_dtypes[0] == RAPT_FLOAT8_E4M3 && below(4) == 3 && a.q.dtype >= RAPT_FLOAT16 &&
        a.q.dtype <= RAPT_FLOAT32)
        a.q.dtype = RAPT_FLOAT8_E4M3, softmax.q_descale = descale(s, 0);
    return rapt_kvcache(&a, &softmax, ready());
}

static rapt_tensor rope_cache(const sizes *s, int dim) {
    return TENSOR(s->dtype, s->page ? s->pages : s->batch, s->page ? s->page : s->keys, s->kv_heads, dim);
}

/* Attention with the options that most others exclude. */
static rapt_status compressed_attention(const sizes *s) {
    const bool packed = below(2);
    const int ratio = PICK(1, 2, 4, 128), more = PICK(0, 0, 2, 16), dim = s->dim + more;
    rapt_kvcache_args a = {.size = sizeof a, .max_seqlen_q = spoiled(s->queries), .key_ratio = spoiled(ratio)};
    a.q = rows(s, packed, s->queries, s->heads, dim), a.out = rows(s, packed, s->queries, s->heads, dim);
    a.softmax_lse = lse(s, packed), a.out_gate = MAYBE(rows(s, packed, s->queries, s->heads, dim));
    a.k_cache = a.v_cache = cache(s, 0), a.block_table = table(s);
    a.rope_cache = more ? rope_cache(s, more) : a.rope_cache;
    a.cache_seqlens = INDICES(-1, s->keys * ratio, s->batch);
    a.cu_seqlens_q = packed ? OFFSETS(s->batch, s->queries) : a.cu_seqlens_q;
    a.k = a.v = ratio == 1 && below(2) ? rows(s, false, 1, s->kv_heads, dim) : a.k;
    rapt_softmax softmax = {.size = sizeof softmax, .causal = below(2), .k_scales = token_scales(&a.k_cache)};
    if (below(2))
        softmax.key_indices =
            packed ? INDICES(-1, 1, s->batch * s->queries, 1, 5) : INDICES(-1, 1, s->batch, s->queries, 1, 5);
    if (!packed)
        softmax.bias = MAYBE(TENSOR(RAPT_BOOL, PICK(s->keys, 9)));
    if (below(2))
        softmax.prior_out = a.out, softmax.prior_lse = a.softmax_lse;
    else if (below(2)) {
        a.window_k_cache = cache(s, 0), a.window_k_scales = token_scales(&a.window_k_cache);
        a.window_rope_cache = more ? rope_cache(s, more) : a.window_rope_cache;
        a.window_block_table = table(s), a.window_cache_seqlens = MAYBE(INDICES(-1, s->keys, s->batch));
        softmax.has_window = true, softmax.window_left = spoiled(below(9));
    }
    return rapt_kvcache(&a, &softmax, ready());
}

static rapt_status compress_keys(const sizes *given) {
    const bool packed = below(2), has_gates = below(3);
    sizes s = *given;
    const int ratio = PICK(4, 1, 3, 40), more = PICK(0, 0, 2, 16), halves = 1 + below(2), dim = s.dim + more;
    const int tokens = s.batch * s.queries, channels = halves * dim, pairs = below(2) * below(dim / 2 + 1);
    rapt_compress_keys_args a = {.size = sizeof a, .key_ratio = spoiled(ratio), .norm_eps = real(0)};
    s.kv_heads = 1;
    a.x = packed ? TENSOR(s.dtype, tokens, channels) : TENSOR(s.dtype, s.batch, s.queries, channels);
    a.cu_seqlens = packed ? OFFSETS(s.batch, s.queries) : a.cu_seqlens;
    if (has_gates)
        a.gates = a.x, a.bias = MAYBE(TENSOR(PICK(RAPT_FLOAT32, s.dtype), ratio, channels));
    if (below(4)) {
        a.state = TENSOR(s.dtype, s.pages, halves * ratio + below(3), channels * (1 + has_gates));
        a.state_indices = INDICES(0, s.pages - 1, s.batch), a.cache_seqlens = INDICES(-1, s.keys, s.batch);
    }
    a.k_cache = cache(&s, 0), a.block_table = table(&s), a.k_descale = descale(&s, 0);
    a.k_scales = token_scales(&a.k_cache), a.rope_cache = more ? rope_cache(&s, more) : a.rope_cache;
    a.k_norm = MAYBE(TENSOR(PICK(RAPT_FLOAT32, s.dtype), dim));
    if (pairs) {
        a.rotary_cos = a.rotary_sin = TENSOR(s.dtype, s.keys + s.queries, pairs);
        a.rotary_interleaved = below(2), a.rotary_offset = spoiled(below(dim - 2 * pairs + 1));
        a.rotary_positions =
            MAYBE(packed ? INDICES(0, s.keys, tokens) : INDICES(0, s.keys, s.batch, s.queries));
    }
    return rapt_compress_keys(&a, ready());
}

static rapt_status varlen(const sizes *s) {
    rapt_varlen_args a = {.size = sizeof a, .max_seqlen_q = spoiled(s->queries)};
    a.q = rows(s, true, s->queries, s->heads, s->dim);
    a.out = rows(s, true, s->queries, s->heads, s->dim_v);
    a.softmax_lse = MAYBE(lse(s, true));
    a.k = s->page ? cache(s, 0)
                  : TENSOR(s->cache_dtypes[0], s->batch * s->keys, s->kv_heads, elements(s, 0, s->dim));
    a.v = s->page ? cache(s, 1)
                  : TENSOR(s->cache_dtypes[1], s->batch * s->keys, s->kv_heads, elements(s, 1, s->dim_v));
    a.block_table = table(s);
    a.cu_seqlens_q = OFFSETS(s->batch, s->queries);
    a.cu_seqlens_k = s->page && below(2) ? a.cu_seqlens_k : OFFSETS(s->batch, s->keys);
    a.seqused_k = MAYBE(INDICES(-1, s->keys / 2, s->batch));
    rapt_softmax softmax = make_softmax(s, true);
    softmax.k_scales = token_scales(&a.k), softmax.v_scales = token_scales(&a.v);
    return rapt_varlen(&a, &softmax, ready());
}

static rapt_status dense(const sizes *s) {
    rapt_dense_args a = {.size = sizeof a};
    a.q = rows(s, false, s->queries, s->heads, s->dim);
    a.out = rows(s, false, s->queries, s->heads, s->dim_v);
    a.softmax_lse = MAYBE(lse(s, false));
    a.k = TENSOR(s->cache_dtypes[0], s->batch, s->keys, s->kv_heads, elements(s, 0, s->dim));
    a.v = TENSOR(s->cache_dtypes[1], s->batch, s->keys, s->kv_heads, elements(s, 1, s->dim_v));
    rapt_softmax softmax = make_softmax(s, false);
    softmax.k_scales = token_scales(&a.k), softmax.v_scales = token_scales(&a.v);
    return rapt_dense(&a, &softmax, ready());
}

static rapt_status merge(const sizes *s) {
    const bool packed = below(2);
    rapt_merge_args a = {.size = sizeof a};
    a.out_a = rows(s, packed, s->queries, s->heads, s->dim), a.lse_a = lse(s, packed);
    a.out_b = rows(s, packed, s->queries, s->heads, s->dim), a.lse_b = lse(s, packed);
    a.out = rows(s, packed, s->queries, s->heads, s->dim), a.lse = lse(s, packed);
    return rapt_merge(&a, ready());
}

static rapt_status write_cache(const sizes *s) {
    rapt_write_cache_args a = {.size = sizeof a};
    a.k_cache = cache(s, 0), a.v_cache = cache(s, 1);
    a.k = TENSOR(s->dtype, s->queries, s->kv_heads, s->dim);
    a.v = TENSOR(s->dtype, s->queries, s->kv_heads, s->dim_v);
    a.slots = INDICES(-1, (s->page ? s->pages * s->page : s->batch * s->keys) - 1, s->queries);
    a.k_descale = descale(s, 0), a.v_descale = descale(s, 1);
    a.k_scales = token_scales(&a.k_cache), a.v_scales = token_scales(&a.v_cache);
    return (below(3) == 2 ? rapt_read_cache : rapt_write_cache)(&a, ready());
}

static rapt_status copy_slots(const sizes *s) {
    const int last = (s->page ? s->pages * s->page : s->batch * s->keys) - 1;
    rapt_copy_slots_args a = {.size = sizeof a};
    a.k_cache = cache(s, 0), a.v_cache = cache(s, 1);
    a.sources = INDICES(-1, last, s->queries), a.destinations = INDICES(-1, last, s->queries);
    a.k_scales = token_scales(&a.k_cache), a.v_scales = token_scales(&a.v_cache);
    return rapt_copy_slots(&a, ready());
}

static rapt_status select_keys(const sizes *given) {
    const bool packed = below(2);
    const int count = PICK(1, 7, 64);
    sizes s = *given;
    rapt_select_keys_args a = {.size = sizeof a, .count = spoiled(count)};
    a.causal = below(2), a.fast_accum = below(2), a.max_seqlen_q = spoiled(s.queries);
    const int ratio = PICK(1, 1, 4);
    const bool by_head = below(4) == 3;
    a.key_ratio = spoiled(ratio), a.open_group = ratio > 1 && below(2);
    a.key_block = spoiled(PICK(0, 0, 3, 50)), a.keep_last = spoiled(PICK(0, 0, 1, count));
    s.kv_heads = 1, s.dtype = below(2) && s.cache_dtypes[0] == RAPT_FLOAT8_E4M3 ? RAPT_FLOAT8_E4M3 : s.dtype;
    a.q = rows(&s, packed, s.queries, s.heads, s.dim), a.k_cache = cache(&s, 0);
    s.dtype = RAPT_FLOAT32;
    a.weights = by_head ? a.weights : without_last_axis(rows(&s, packed, s.queries, s.heads, 1));
    s.dtype = RAPT_INT32, a.out = rows(&s, packed, s.queries, by_head ? s.heads : 1, count + (int)a.open_group);
    a.block_table = table(&s);
    a.cache_seqlens = ratio > 1 || below(2) ? INDICES(-1, s.keys * ratio, s.batch) : a.cache_seqlens;
    a.cu_seqlens_q = packed ? OFFSETS(s.batch, s.queries) : a.cu_seqlens_q;
    a.k_scales = token_scales(&a.k_cache);
    return rapt_select_keys(&a, ready());
}

static rapt_tensor checkpoints(const sizes *s, bool packed) {
    if (below(2))
        return (rapt_tensor){0};
    return packed ? INDICES(-1, s->pages - 1, s->batch * s->queries)
                  : INDICES(-1, s->pages - 1, s->batch, s->queries);
}

static rapt_status lightning(const sizes *s) {
    const bool packed = below(2);
    rapt_lightning_args a = {.size = sizeof a, .has_scale = below(2)};
    a.scale = is_set(a.has_scale) ? real(0.5) : 0;
    a.q = rows(s, packed, s->queries, s->kv_heads, s->dim),
    a.k = rows(s, packed, s->queries, s->kv_heads, s->dim);
    a.v = rows(s, packed, s->queries, s->kv_heads, s->dim_v),
    a.out = rows(s, packed, s->queries, s->kv_heads, s->dim_v);
    a.slope = TENSOR(RAPT_FLOAT32, s->kv_heads);
    a.state = TENSOR(below(2) ? RAPT_FLOAT32 : s->dtype, s->pages, s->kv_heads, s->dim, s->dim_v);
    a.initial_state_indices = INDICES(-1, s->pages - 1, s->batch);
    a.final_state_indices = INDICES(-1, s->pages - 1, s->batch);
    a.cu_seqlens = packed ? OFFSETS(s->batch, s->queries) : a.cu_seqlens;
    a.checkpoint_indices = checkpoints(s, packed);
    return rapt_lightning(&a, ready());
}

/* A new pool for these sizes, if they are legal. */
static rapt_tensor new_recent(const sizes *s, bool per_channel, int width, int drafts) {
    const rapt_recent_sizes wanted = {sizeof wanted, s->heads,    s->kv_heads, s->dim, s->dim_v,
                                      s->dtype,      per_channel, width,       drafts};
    int64_t bytes = 16;
    rapt_recent_bytes(&wanted, &bytes);
    const rapt_tensor t = TENSOR(RAPT_UINT8, s->pages, bytes);
    memset(buffers[buffer_count - 1].memory, 0, buffers[buffer_count - 1].bytes);
    return t;
}

/* Changes bytes of a pool that a call has written, most often in a slot's first header. */
static void spoil_recent(const rapt_tensor *t) {
    for (int i = 0; i < buffer_count && t->data; i++)
        for (int left = buffers[i].memory == t->data && buffers[i].bytes >= 32 ? below(3) : 0; left; left--)
            buffers[i].memory[below(4) ? below(32) : below((int)buffers[i].bytes)] = (char)byte();
}

/* The fields that the delta rule and Mamba-2 share. */
#define ADD_LAYER(a, s, packed, per_channel)                                                                   \
    do {                                                                                                       \
        const int width = PICK(0, 2, 3, 4), channels = 2 * (s)->kv_heads * (s)->dim + (s)->heads * (s)->dim_v; \
        if (width) {                                                                                           \
            (a).conv_weight = TENSOR(PICK(RAPT_FLOAT32, (s)->dtype), channels, width);                         \
            (a).conv_bias = MAYBE(TENSOR((s)->dtype, channels));                                               \
            (a).conv_state = TENSOR((s)->dtype, (s)->pages, channels, width - 1);                              \
        }                                                                                                      \
        if (below(3)) {                                                                                        \
            const int drafts = PICK(0, 1, 4, 15);                                                              \
            (a).recent = new_recent(s, per_channel, width, drafts), (a).drafts = spoiled(drafts);              \
            (a).provisional = MAYBE(TENSOR(RAPT_BOOL, (s)->batch)), (a).batch_invariant = below(4) == 3;       \
            (a).kept = MAYBE(filled(TENSOR(RAPT_INT64, (s)->batch), -1, 1, 0));                                \
            if (below(4) == 3)                                                                                 \
                (a).tree_mask = filled((packed) ? TENSOR(RAPT_INT64, (s)->batch * (s)->queries)                \
                                                : TENSOR(RAPT_INT64, (s)->batch, (s)->queries),                \
                                       -1, 1, 0);                                                              \
        }                                                                                                      \
    } while (0)

static const rapt_exec earlier = {.size = sizeof earlier, .parallel_for = in_turn, .max_workers = 1};

static rapt_status settle_states(const sizes *s, const rapt_gated_delta_rule_args *of) {
    rapt_settle_states_args a = {.size = sizeof a, .state = of->state, .recent = of->recent};
    a.slots = INDICES(-1, s->pages - 1, s->batch), a.conv_state = of->conv_state;
    a.kept = MAYBE(filled(TENSOR(RAPT_INT64, s->batch), -1, 1, 0));
    return rapt_settle_states(&a, ready());
}

static rapt_status gated_delta_rule(const sizes *s) {
    const bool packed = below(2), per_channel = below(2);
    rapt_gated_delta_rule_args a = {.size = sizeof a, .has_scale = below(2)};
    a.scale = is_set(a.has_scale) ? real(0.5) : 0, a.normalize_qk = below(2), a.beta_sigmoid = below(2);
    a.q = rows(s, packed, s->queries, s->kv_heads, s->dim),
    a.k = rows(s, packed, s->queries, s->kv_heads, s->dim);
    a.v = rows(s, packed, s->queries, s->heads, s->dim_v),
    a.out = rows(s, packed, s->queries, s->heads, s->dim_v);
    a.beta = without_last_axis(rows(s, packed, s->queries, s->heads, 1));
    a.g = per_channel ? rows(s, packed, s->queries, s->heads, s->dim) : below(2) ? a.beta : a.g;
    if (below(2)) {
        a.A_log = TENSOR(RAPT_FLOAT32, s->heads), a.lower_bound = below(2) ? 0 : real(-5);
        a.dt_bias = per_channel ? TENSOR(RAPT_FLOAT32, s->heads, s->dim) : below(2) ? a.A_log : a.dt_bias;
    }
    const bool transposed = below(2);
    a.state = TENSOR(below(2) ? RAPT_FLOAT32 : s->dtype, s->pages, s->heads, transposed ? s->dim_v : s->dim,
                     transposed ? s->dim : s->dim_v);
    for (int i = 0; i < 2 && transposed; i++) {
        int64_t *pair = (i ? a.state.shape : a.state.strides) + 2;
        const int64_t first = pair[0];
        pair[0] = pair[1], pair[1] = first;
    }
    a.initial_state_indices = INDICES(-1, s->pages - 1, s->batch);
    a.final_state_indices = INDICES(-1, s->pages - 1, s->batch);
    a.cu_seqlens = packed ? OFFSETS(s->batch, s->queries) : a.cu_seqlens;
    a.checkpoint_indices = checkpoints(s, packed);
    if (below(3)) {
        ADD_LAYER(a, s, packed, per_channel);
        if (below(2)) {
            a.norm_weight = TENSOR(PICK(RAPT_FLOAT32, s->dtype), s->dim_v), a.norm_eps = real(0);
            a.norm_gate = rows(s, packed, s->queries, s->heads, s->dim_v), a.norm_sigmoid = below(2);
        }
    }
    for (int left = a.recent.ndim && !is_huge ? below(3) : 0; left; left--)
        rapt_gated_delta_rule(&a, &earlier);
    spoil_recent(&a.recent);
    return a.recent.ndim && below(4) == 3 ? settle_states(s, &a) : rapt_gated_delta_rule(&a, ready());
}

static rapt_status mamba2(const sizes *s) {
    const bool packed = below(2);
    rapt_mamba2_args a = {.size = sizeof a, .dt_softplus = below(2), .dt_max = real(PICK(0, 2))};
    a.x = rows(s, packed, s->queries, s->heads, s->dim_v),
    a.out = rows(s, packed, s->queries, s->heads, s->dim_v);
    a.B = rows(s, packed, s->queries, s->kv_heads, s->dim),
    a.C = rows(s, packed, s->queries, s->kv_heads, s->dim);
    a.dt = without_last_axis(rows(s, packed, s->queries, s->heads, 1));
    a.A = TENSOR(PICK(RAPT_FLOAT32, s->dtype), s->heads), a.D = MAYBE(a.A), a.dt_bias = MAYBE(a.A);
    memset(buffers[buffer_count - 1].memory, PICK(0xbb, 0xbb, 0x00, 0x3c), buffers[buffer_count - 1].bytes);
    a.state = TENSOR(below(2) ? RAPT_FLOAT32 : s->dtype, s->pages, s->heads, s->dim, s->dim_v);
    a.initial_state_indices = INDICES(-1, s->pages - 1, s->batch);
    a.final_state_indices = INDICES(-1, s->pages - 1, s->batch);
    a.cu_seqlens = packed ? OFFSETS(s->batch, s->queries) : a.cu_seqlens;
    a.checkpoint_indices = checkpoints(s, packed);
    ADD_LAYER(a, s, packed, false);
    return rapt_mamba2(&a, ready());
}

static rapt_status causal_conv(const sizes *s) {
    const bool packed = below(2);
    const int width = PICK(2, 3, 4), tokens = s->batch * s->queries;
    rapt_causal_conv_args a = {.size = sizeof a, .linear = below(2)};
    a.x = packed ? TENSOR(s->dtype, tokens, s->dim) : TENSOR(s->dtype, s->batch, s->queries, s->dim);
    a.out = packed ? TENSOR(s->dtype, tokens, s->dim) : TENSOR(s->dtype, s->batch, s->queries, s->dim);
    a.weight = TENSOR(PICK(RAPT_FLOAT32, s->dtype), s->dim, width), a.bias = MAYBE(TENSOR(s->dtype, s->dim));
    a.state = TENSOR(s->dtype, s->pages, s->dim, width - 1);
    a.initial_state_indices = INDICES(-1, s->pages - 1, s->batch);
    a.final_state_indices = INDICES(-1, s->pages - 1, s->batch);
    a.cu_seqlens = packed ? OFFSETS(s->batch, s->queries) : a.cu_seqlens;
    a.checkpoint_indices = checkpoints(s, packed);
    return rapt_causal_conv(&a, ready());
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static rapt_status (*const operators[])(const sizes *) = {kvcache,
                                                              varlen,
                                                              dense,
                                                              merge,
                                                              write_cache,
                                                              lightning,
                                                              kvcache,
                                                              kvcache,
                                                              gated_delta_rule,
                                                              select_keys,
                                                              copy_slots,
                                                              write_cache,
                                                              gated_delta_rule,
                                                              mamba2,
                                                              causal_conv,
                                                              compress_keys,
                                                              compressed_attention};
    input = data, input_end = data + size, is_huge = false;
    const sizes s = make_sizes();
    const rapt_status status = operators[below(sizeof operators / sizeof *operators)](&s);
    CHECK(status == RAPT_OK || (status != RAPT_ERROR_RUNTIME && *rapt_last_error()));
    fuzz_accepted += status == RAPT_OK && !is_huge;
    while (buffer_count) {
        buffer_count--;
        CHECK((status == RAPT_OK && !is_huge) ||
              memcmp(buffers[buffer_count].memory, buffers[buffer_count].before, buffers[buffer_count].bytes) ==
                  0);
        free(buffers[buffer_count].memory), free(buffers[buffer_count].before);
    }
    return 0;
}
