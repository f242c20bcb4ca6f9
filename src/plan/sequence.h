/* Reads and checks what the index tensors say about one sequence, and finds where its tokens live. */
#ifndef RAPT_PLAN_SEQUENCE_H
#define RAPT_PLAN_SEQUENCE_H

#include "plan/fault.h"

/* A position counts slots along a row of the cache; key j is at position k_start + j. */
typedef struct rapt_sequence {
    int32_t index;
    int32_t q_start, q_len;
    int32_t row;
    int32_t k_start, k_len;     /* appended keys included */
    int32_t new_start, new_len; /* within k and v */
    int32_t new_position;       /* of the first appended key; with a key ratio, the number of tokens */
} rapt_sequence;

/* The build makes this 0 for kernels that declare no key_ratio, to spare them the code. */
#ifndef RAPT_HAS_KEY_RATIO
#define RAPT_HAS_KEY_RATIO 1
#endif

RAPT_SHARED bool rapt_has_key_ratio(const rapt_attention *p) {
    return RAPT_HAS_KEY_RATIO && p->key_ratio;
}

/* The greatest length that a row of the cache has the keys for. */
RAPT_SHARED int rapt_most_tokens(const rapt_attention *p) {
    const int64_t most = rapt_has_key_ratio(p) ? ((int64_t)p->capacity + 1) * p->key_ratio - 1 : p->capacity;
    return (int)(most < RAPT_MAX_SIZE ? most : RAPT_MAX_SIZE);
}

RAPT_SHARED bool rapt_read_span(const rapt_indices *offsets, int b, int64_t limit, rapt_fault_kind kind,
                                int64_t *start, int64_t *length, rapt_fault *fault) {
    const int64_t first = rapt_index(offsets, b, 0), last = rapt_index(offsets, b + 1, 0);
    if (!rapt_within(fault, kind, first, 0, limit) || !rapt_within(fault, kind, last, first, limit))
        return false;
    *start = first;
    *length = last - first;
    return true;
}

RAPT_SHARED bool rapt_read_tokens(const rapt_tokens *tokens, int b, rapt_fault_kind kind, int32_t *start,
                                  int32_t *length, rapt_fault *fault) {
    int64_t first = 0, count = tokens->count;
    if (tokens->offsets.width &&
        !rapt_read_span(&tokens->offsets, b, tokens->count, kind, &first, &count, fault))
        return false;
    *start = (int32_t)first;
    *length = (int32_t)count;
    return true;
}

/* Keys given by cu_seqlens_k: a span of the one shared page or, with a table, only a length. */
RAPT_SHARED bool rapt_resolve_offsets(const rapt_attention *p, int64_t used, rapt_sequence *s,
                                      rapt_fault *fault) {
    const bool paged = p->table.width != 0;
    int64_t start = 0, length = 0;
    if (!rapt_read_span(&p->key_offsets, s->index, paged ? INT64_MAX : p->capacity, RAPT_FAULT_KEY_OFFSETS,
                        &start, &length, fault) ||
        !rapt_within(fault, RAPT_FAULT_OFFSET_LENGTH, length, 0, p->capacity))
        return false;
    if (p->lengths.width && used >= 0 && !rapt_within(fault, RAPT_FAULT_USED_LENGTH, used, 0, length))
        return false;
    s->row = paged ? s->index : 0;
    s->k_start = paged ? 0 : (int32_t)start;
    s->k_len = (int32_t)(p->lengths.width ? (used < 0 ? 0 : used) : length);
    return true;
}

RAPT_SHARED bool rapt_rotary_covers(const rapt_rotary *rotary, int stored, int q_len, int new_len,
                                    rapt_fault *fault) {
    if (rotary->rows.width) /* they are checked where they are used */
        return rapt_within(fault, RAPT_FAULT_ROTARY_COUNT, new_len, q_len, q_len);
    const int rotated = rapt_max(new_len, rotary->queries_advance ? q_len : rapt_min(q_len, 1));
    return !rotary->pairs || !rotated ||
           rapt_within(fault, RAPT_FAULT_ROTARY, (int64_t)stored + rotated - 1, 0, rotary->positions - 1);
}

/* Returns false on a fault. A faulted or padding sequence has no keys and appends nothing; it keeps its
 * queries unless cu_seqlens_q is the fault. Page ids are checked where they are used. */
RAPT_SHARED bool rapt_resolve(const rapt_attention *p, int b, rapt_sequence *s, rapt_fault *fault) {
    /* Read before any branch on a value, so that on a GPU the loads share one round trip. */
    const int64_t stored = p->lengths.width ? rapt_index(&p->lengths, b, 0) : p->length;
    const int64_t row = p->row_of.width ? rapt_index(&p->row_of, b, 0) : b;
    const int64_t leftpad = p->leftpad.width ? rapt_index(&p->leftpad, b, 0) : 0;

    s->index = fault->sequence = b;
    s->q_start = s->q_len = s->row = s->k_start = s->k_len = s->new_start = s->new_len = s->new_position = 0;
    if (!rapt_read_tokens(&p->queries, b, RAPT_FAULT_QUERY_OFFSETS, &s->q_start, &s->q_len, fault) ||
        !rapt_within(fault, RAPT_FAULT_QUERY_LENGTH, s->q_len, 0, p->max_q_len))
        return false;
    if (p->key_offsets.width)
        return rapt_resolve_offsets(p, stored, s, fault);

    int32_t new_len = 0;
    if (!rapt_read_tokens(&p->appended, b, RAPT_FAULT_APPEND_OFFSETS, &s->new_start, &new_len, fault))
        return false;
    if (stored < 0)
        return true;
    const bool has_narrow_bias = p->bias_bounds_keys;
    if (rapt_has_key_ratio(p)) {
        if (!rapt_within(fault, has_narrow_bias ? RAPT_FAULT_BIAS_WIDTH : RAPT_FAULT_CACHE_LENGTH, stored, 0,
                         rapt_most_tokens(p)) ||
            !rapt_within(fault, RAPT_FAULT_ROW, row, 0, p->rows - 1))
            return false;
        s->row = (int32_t)row, s->new_position = (int32_t)stored, s->k_len = s->new_position / p->key_ratio;
        return true;
    }
    if (!rapt_within(fault,
                     has_narrow_bias ? RAPT_FAULT_BIAS_WIDTH
                     : p->varlen     ? RAPT_FAULT_USED_LENGTH
                                     : RAPT_FAULT_CACHE_LENGTH,
                     stored, 0, p->capacity) ||
        !rapt_within(fault, has_narrow_bias ? RAPT_FAULT_BIAS_WIDTH : RAPT_FAULT_APPEND, stored + new_len, 0,
                     p->capacity) ||
        !rapt_within(fault, RAPT_FAULT_ROW, row, 0, p->rows - 1) ||
        !rapt_within(fault, RAPT_FAULT_LEFTPAD, leftpad, 0, stored + new_len) ||
        !rapt_rotary_covers(&p->rotary, (int)stored, s->q_len, new_len, fault))
        return false;
    s->row = (int32_t)row;
    s->k_start = (int32_t)leftpad;
    s->k_len = (int32_t)(stored + new_len - leftpad);
    s->new_len = new_len;
    s->new_position = (int32_t)stored;
    return true;
}

/* The page in a column of the sequence's row, unchecked. */
RAPT_SHARED int64_t rapt_page_of(const rapt_attention *p, int row, int column) {
    return p->table.width ? rapt_index(&p->table, row, column) : row;
}

RAPT_SHARED bool rapt_page_exists(const rapt_attention *p, int64_t page, rapt_fault *fault) {
    return rapt_within(fault, RAPT_FAULT_PAGE, page, 0, p->cache.pages - 1);
}

RAPT_SHARED bool rapt_slot_exists(const rapt_cache *cache, int64_t slot, rapt_fault *fault) {
    return rapt_within(fault, RAPT_FAULT_SLOT, slot, -1, (int64_t)cache->pages * cache->page_size - 1);
}

/* The last sequence whose offset is at most `token`: its owner, if it has one and the offsets are in order. */
RAPT_SHARED int rapt_owner_of(const rapt_indices *offsets, int batch, int token) {
    int low = 0, high = batch;
    while (high - low > 1) {
        const int middle = (low + high) / 2;
        if (rapt_index(offsets, middle, 0) <= token)
            low = middle;
        else
            high = middle;
    }
    return low;
}

typedef struct rapt_token_owner {
    int32_t sequence, token; /* the token's index in its tensor */
} rapt_token_owner;

/* Of the token-th of a batch's `tokens`, counted through all sequences. */
RAPT_SHARED rapt_token_owner rapt_find_owner(const rapt_tokens *tokens, int batch, int token) {
    rapt_token_owner owner = {0, token};
    if (tokens->offsets.width)
        owner.sequence = rapt_owner_of(&tokens->offsets, batch, token);
    else
        owner.sequence = token / tokens->count, owner.token = token % tokens->count;
    return owner;
}

/* The query that is the index-th of a batch's tokens. False if it has no sequence, or one without keys. */
RAPT_SHARED bool rapt_find_query(const rapt_attention *p, int index, rapt_sequence *s, int *query) {
    if (!p->batch)
        return false;
    const rapt_token_owner owner = rapt_find_owner(&p->queries, p->batch, index);
    rapt_fault unused;
    rapt_resolve(p, owner.sequence, s, &unused);
    *query = owner.token - s->q_start;
    return s->k_len && *query >= 0 && *query < s->q_len;
}

#endif
