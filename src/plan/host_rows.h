/* Rows in host memory, for problems whose values have been checked. */
#ifndef RAPT_PLAN_HOST_ROWS_H
#define RAPT_PLAN_HOST_ROWS_H

#include "plan/element.h"
#include "plan/mask.h"
#include "plan/pool.h"

static inline rapt_sequence rapt_sequence_at(const rapt_attention *p, int b) {
    rapt_sequence s;
    rapt_fault unused;
    rapt_resolve(p, b, &s, &unused);
    return s;
}

typedef struct rapt_host_slot {
    int64_t page;
    int offset;
} rapt_host_slot;

/* Where a position of the sequence's row lives. */
static inline rapt_host_slot rapt_host_slot_of(const rapt_attention *p, const rapt_sequence *s, int position) {
    return (rapt_host_slot){rapt_page_of(p, s->row, position / p->cache.page_size),
                            position % p->cache.page_size};
}

/* Its address in `rows`, the cache's k or v. */
static inline char *rapt_cached(const rapt_attention *p, const rapt_view *rows, const rapt_sequence *s,
                                int position, int kv_head) {
    const rapt_host_slot slot = rapt_host_slot_of(p, s, position);
    return rapt_at(rows, slot.page, slot.offset, kv_head);
}

/* The scales of that token and head, or null if there are none. */
static inline char *rapt_cached_scales(const rapt_attention *p, const rapt_scales *scales,
                                       const rapt_sequence *s, int position, int kv_head) {
    return scales->width ? rapt_cached(p, &scales->rows, s, position, kv_head) : NULL;
}

/* Writes the result of tokens that see no key. */
static inline void rapt_clear_tokens(const rapt_attention *p, int b, int begin, int end) {
    for (int t = begin; t < end; t++) {
        for (int h = 0; h < p->heads; h++) {
            memset(rapt_at(&p->out, b, t, h), 0,
                   (size_t)rapt_dtype_bytes(p->out.dtype) * (size_t)p->cache.dim_v);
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

/* To -1. */
static inline void rapt_clear_selections(const rapt_selecting *p) {
    const rapt_attention *a = &p->attention;
    for (int b = 0; b < (a->queries.offsets.width ? 1 : a->batch); b++)
        for (int t = 0; t < a->queries.count; t++)
            memset(rapt_at(&a->out, b, t, 0), 0xff, (size_t)p->count * sizeof(int32_t));
}

static inline rapt_request rapt_request_at(const rapt_recurrent *p, int b) {
    rapt_request r;
    rapt_fault unused;
    rapt_resolve_request(p, b, &r, &unused);
    return r;
}

static inline void rapt_clear_unowned_tokens(const rapt_recurrent *p) {
    const rapt_range owned = rapt_owned_tokens(&p->tokens, p->batch);
    const int length = owned.end - owned.begin;
    for (int i = 0; i < p->tokens.count - length; i++)
        for (int h = 0; h < p->heads; h++)
            memset(rapt_at(&p->out, 0, i < owned.begin ? i : i + length, h), 0,
                   (size_t)rapt_dtype_bytes(p->out.dtype) * (size_t)p->dim_v);
}

static inline void rapt_prefetch_row(const char *row, int bytes) {
    for (int at = 0; at < bytes; at += 64)
        __builtin_prefetch(row + at, 0, 2);
    __asm__ volatile(""); /* or GCC drops every call of a function that only prefetches */
}

#endif
