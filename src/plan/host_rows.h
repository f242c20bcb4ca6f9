/* Rows in host memory, for problems whose values have been checked. */
#ifndef RAPT_PLAN_HOST_ROWS_H
#define RAPT_PLAN_HOST_ROWS_H

#include "plan/combine.h"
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

/* Merges a row's own output with its prior, and gives the LSE of both. */
static inline float rapt_merge_prior(const rapt_attention *p, int b, int token, int head, float *out,
                                     float lse) {
    const rapt_prior_shares shares = rapt_share_with_prior(&lse, *rapt_float_at(&p->prior_lse, b, token, head));
    const char *from = rapt_at(&p->prior_out, b, token, head);
    for (int d = 0, dim = shares.prior == 0 ? 0 : rapt_out_dim(p); d < dim; d++)
        out[d] = shares.own * out[d] + shares.prior * rapt_load(from, p->prior_out.dtype, d);
    return lse;
}

/* Writes the result of a row that sees no key. The gates of a padding row may hold anything. */
static inline void rapt_clear_row(const rapt_attention *p, int b, int token, int head) {
    char *to = rapt_at(&p->out, b, token, head);
    float lse = rapt_sink(p, head);
    if (p->prior_out.dtype) {
        float out[RAPT_MAX_HEAD_SIZE] = {0};
        lse = rapt_merge_prior(p, b, token, head, out, lse);
        for (int d = 0; d < rapt_out_dim(p); d++)
            rapt_store(to, p->out.dtype, d,
                       p->gate.dtype && out[d] != 0
                           ? rapt_gated(out[d], rapt_load(rapt_at(&p->gate, b, token, head), p->gate.dtype, d))
                           : out[d]);
    } else {
        memset(to, 0, (size_t)rapt_dtype_bytes(p->out.dtype) * (size_t)rapt_out_dim(p));
    }
    if (p->lse.data)
        *rapt_float_at(&p->lse, b, token, head) = lse;
}

static inline void rapt_clear_unowned(const rapt_attention *p) {
    const rapt_range owned = rapt_owned_tokens(&p->queries, p->batch);
    const int length = owned.end - owned.begin;
    for (int i = 0; i < p->queries.count - length; i++)
        for (int h = 0; h < p->heads; h++)
            rapt_clear_row(p, 0, i < owned.begin ? i : i + length, h);
}

/* The lists of keys that each query gets. */
static inline int rapt_choosers(const rapt_selecting *p) {
    return p->weights.dtype ? 1 : p->attention.heads;
}

/* To -1. */
static inline void rapt_clear_selections(const rapt_selecting *p) {
    const rapt_attention *a = &p->attention;
    for (int b = 0; b < (a->queries.offsets.width ? 1 : a->batch); b++)
        for (int t = 0; t < a->queries.count; t++)
            for (int h = 0; h < rapt_choosers(p); h++)
                memset(rapt_at(&a->out, b, t, h), 0xff, (size_t)(p->count + p->open_group) * sizeof(int32_t));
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

#endif
