/* Rows in host memory, for problems whose values have been checked. */
#ifndef RAPT_PLAN_HOST_ROWS_H
#define RAPT_PLAN_HOST_ROWS_H

#include "plan/element.h"
#include "plan/mask.h"
#include "plan/request.h"

static inline rapt_sequence rapt_sequence_at(const rapt_attention *p, int b) {
    rapt_sequence s;
    rapt_fault unused;
    rapt_resolve(p, b, &s, &unused);
    return s;
}

/* Where a position of the sequence's row lives in `side`, the cache's k or v. */
static inline char *rapt_cached(const rapt_attention *p, const rapt_view *side, const rapt_sequence *s,
                                int position, int kv_head) {
    const int page_size = p->cache.page_size;
    return rapt_at(side, rapt_page_of(p, s->row, position / page_size), position % page_size, kv_head);
}

/* Bit for bit, unless the cache is in FP8. */
static inline void rapt_store_row(char *to, int cache_dtype, const char *from, int dtype, int count,
                                  float descale) {
    if (cache_dtype == dtype)
        memcpy(to, from, (size_t)rapt_dtype_bytes(dtype) * (size_t)count);
    for (int i = 0; cache_dtype != dtype && i < count; i++)
        rapt_store_cached(to, cache_dtype, i, rapt_load(from, dtype, i), descale);
}

static inline void rapt_append_token(const rapt_attention *p, const rapt_sequence *s, int t, int kv_head) {
    const rapt_cache *cache = &p->cache;
    const int position = s->new_position + t;
    const float descale = rapt_descale(&cache->k_descale, s->index, kv_head);
    const char *k = rapt_at(&p->new_k, s->index, s->new_start + t, kv_head);
    char *stored = rapt_cached(p, &cache->k, s, position, kv_head);
    rapt_store_row(stored, cache->dtype, k, p->dtype, cache->dim, descale);
    for (int i = 0; i < 2 * p->rotary.pairs; i++)
        rapt_store_cached(stored, cache->dtype, i, rapt_turned(&p->rotary, position, k, p->dtype, i), descale);
    if (!cache->latent)
        rapt_store_row(rapt_cached(p, &cache->v, s, position, kv_head), cache->dtype,
                       rapt_at(&p->new_v, s->index, s->new_start + t, kv_head), p->dtype, cache->dim_v,
                       rapt_descale(&cache->v_descale, s->index, kv_head));
}

/* One KV head of every appended token. Heads never share memory, so they can run at once. */
static inline void rapt_append_head(const rapt_attention *p, int kv_head) {
    for (int b = 0; b < p->batch; b++) {
        const rapt_sequence s = rapt_sequence_at(p, b);
        for (int t = 0; t < s.new_len; t++)
            rapt_append_token(p, &s, t, kv_head);
    }
}

static inline void rapt_write_head(const rapt_writing *p, int kv_head) {
    const rapt_cache *cache = &p->cache;
    for (int t = 0; t < p->tokens; t++) {
        const int64_t slot = rapt_index(&p->slots, t, 0);
        if (slot < 0)
            continue;
        const int64_t page = slot / cache->page_size, offset = slot % cache->page_size;
        rapt_store_row(rapt_at(&cache->k, page, offset, kv_head), cache->dtype, rapt_at(&p->k, 0, t, kv_head),
                       p->dtype, cache->dim, rapt_descale(&cache->k_descale, t, kv_head));
        if (!cache->latent)
            rapt_store_row(rapt_at(&cache->v, page, offset, kv_head), cache->dtype,
                           rapt_at(&p->v, 0, t, kv_head), p->dtype, cache->dim_v,
                           rapt_descale(&cache->v_descale, t, kv_head));
    }
}

/* Writes the result of tokens that see no key. */
static inline void rapt_clear_tokens(const rapt_attention *p, int b, int begin, int end) {
    for (int t = begin; t < end; t++) {
        for (int h = 0; h < p->heads; h++) {
            memset(rapt_at(&p->out, b, t, h), 0, (size_t)rapt_dtype_bytes(p->dtype) * (size_t)p->cache.dim_v);
            if (p->lse.data)
                *rapt_float_at(&p->lse, b, t, h) = rapt_sink(p, h);
        }
    }
}

static inline void rapt_clear_unowned(const rapt_attention *p) {
    const rapt_range owned = rapt_owned_tokens(&p->queries, p->batch);
    rapt_clear_tokens(p, 0, 0, owned.begin);
    rapt_clear_tokens(p, 0, owned.end, p->queries.count);
}

static inline rapt_request rapt_request_at(const rapt_lightning_problem *p, int b) {
    rapt_request r;
    rapt_fault unused;
    rapt_resolve_request(p, b, &r, &unused);
    return r;
}

static inline void rapt_clear_unowned_tokens(const rapt_lightning_problem *p) {
    const rapt_range owned = rapt_owned_tokens(&p->tokens, p->batch);
    const int length = owned.end - owned.begin;
    for (int i = 0; i < p->tokens.count - length; i++)
        for (int h = 0; h < p->heads; h++)
            memset(rapt_at(&p->out, 0, i < owned.begin ? i : i + length, h), 0,
                   (size_t)rapt_dtype_bytes(p->dtype) * (size_t)p->dim_v);
}

static inline void rapt_prefetch_row(const char *row, int bytes) {
    for (int at = 0; at < bytes; at += 64)
        __builtin_prefetch(row + at, 0, 2);
    __asm__ volatile(""); /* or GCC drops every call of a function that only prefetches */
}

#endif
