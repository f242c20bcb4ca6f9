/* How a request of a whole recurrent layer runs. docs/internals/recurrent-layer.md has the reasons.
 *
 * Its rows are the tokens that its source's record keeps, and then its own. They are taken in chunks, each of
 * which begins with a state that holds all earlier rows. With `recent` a chunk is folded into the state only
 * if more rows follow, so chunks begin at multiples of RAPT_FOLDED_TOKENS from the sequence's start. */
#ifndef RAPT_PLAN_CHUNKS_H
#define RAPT_PLAN_CHUNKS_H

#include "plan/conv.h"

typedef struct rapt_layer_request {
    rapt_request r;
    rapt_past past;
    uint64_t tree;
    bool is_provisional;
} rapt_layer_request;

RAPT_SHARED bool rapt_has_recent(const rapt_recurrent *p) {
    return p->recent.records.dtype != RAPT_ABSENT;
}

RAPT_SHARED bool rapt_may_be_drafts(const rapt_recurrent *p, const rapt_request *r) {
    return rapt_has_recent(p) && r->length <= (int)p->recent.layout.sizes.drafts + 1;
}

RAPT_SHARED bool rapt_is_provisional(const rapt_recurrent *p, const rapt_request *r) {
    const rapt_indices *given = &p->recent.provisional;
    return r->length && rapt_may_be_drafts(p, r) && (!given->width || given->data[r->index * given->row]);
}

/* Checks a token's mask, and sets in `unlike_chain` where its four bits of the tree differ from a chain's. */
RAPT_SHARED bool rapt_read_parent(const rapt_recurrent *p, const rapt_request *r, int token,
                                  uint64_t *unlike_chain, rapt_fault *fault) {
    const int64_t mask = rapt_index(&p->recent.tree, r->index, r->start + token),
                  most = p->recent.layout.sizes.drafts + 1;
    fault->sequence = r->index;
    if (r->length > most)
        return mask == -1 || rapt_faulted(fault, RAPT_FAULT_LONG_TREE, mask, token, most);
    const uint32_t ancestors = (uint32_t)mask & rapt_first_bits(token),
                   later = mask == -1 ? 0 : ((uint32_t)mask & rapt_first_bits(r->length)) >> token >> 1;
    const int parent = rapt_last_bit(ancestors);
    const uint32_t parents = (uint32_t)rapt_index(&p->recent.tree, r->index, r->start + rapt_max(parent, 0));
    *unlike_chain |= (uint64_t)(token ^ (parent + 1)) << 4 * token;
    return (!later && !((ancestors ^ parents) & rapt_first_bits(rapt_max(parent, 0)))) ||
           rapt_faulted(fault, RAPT_FAULT_TREE, mask, token, most);
}

typedef struct rapt_chunk {
    int32_t first, rows;
    int32_t stored;    /* of its rows, the first so many come from the record */
    rapt_range tokens; /* and the others are these of the request */
    bool is_last;
} rapt_chunk;

/* Tokens that may be taken back, or that are a tree, lie in one chunk. Without `recent` the caller ends a chunk
 * at a checkpoint, by giving that `length`. */
RAPT_SHARED rapt_chunk rapt_chunk_at(const rapt_layer_request *x, int first, int length) {
    const int stored = x->past.count - first, left = stored + length;
    const bool is_whole = (x->is_provisional || x->tree != RAPT_CHAIN) && stored < RAPT_FOLDED_TOKENS;
    const int rows = is_whole ? left : rapt_min(left, RAPT_FOLDED_TOKENS);
    const rapt_chunk w = {first,
                          rows,
                          rapt_min(rapt_max(stored, 0), rows),
                          {rapt_max(-stored, 0), rapt_max(rows - stored, 0)},
                          rows == stored + x->r.length};
    return w;
}

/* The chunk's rows that a token follows, and its own. */
RAPT_SHARED uint32_t rapt_rows_to(const rapt_layer_request *x, const rapt_chunk *w, int token) {
    return rapt_first_bits(w->stored) | rapt_path_to(x->tree, token - w->tokens.begin) << w->stored;
}

/* How many of its first rows are folded into the state, after their outputs and before those of the others. For
 * invariance that includes provisional ones, but the state is then not stored again. */
RAPT_SHARED int rapt_folded_rows(const rapt_recurrent *p, const rapt_layer_request *x, const rapt_chunk *w) {
    if (!rapt_has_recent(p) || !w->is_last)
        return w->rows;
    return p->recent.batch_invariant && x->tree == RAPT_CHAIN && w->rows > RAPT_FOLDED_TOKENS
               ? RAPT_FOLDED_TOKENS
               : 0;
}

/* What a slot's record gets, beside the state with which the chunk began. */
typedef struct rapt_save {
    uint32_t rows;
    int32_t provisional; /* the last of those rows */
    int32_t last;        /* the token with which the history ends */
} rapt_save;

RAPT_SHARED rapt_save rapt_save_after(const rapt_layer_request *x, const rapt_chunk *w, int token) {
    const rapt_save save = {rapt_rows_to(x, w, token), 0, token};
    return save;
}

RAPT_SHARED rapt_save rapt_last_save(const rapt_layer_request *x, const rapt_chunk *w) {
    const rapt_save undecided = {rapt_first_bits(w->rows), x->r.length, -1};
    return x->is_provisional ? undecided : rapt_save_after(x, w, x->r.length - 1);
}

RAPT_SHARED rapt_record_header rapt_header_of(const rapt_record_layout *l, const rapt_layer_request *x,
                                              const rapt_save *save) {
    const rapt_record_header header = {l->sizes,
                                       (uint8_t)(rapt_count_bits(save->rows) - save->provisional),
                                       (uint8_t)save->provisional,
                                       x->past.oldest,
                                       0,
                                       save->provisional ? x->tree : RAPT_CHAIN};
    return header;
}

RAPT_SHARED int rapt_saved_inputs(const rapt_recurrent *p, const rapt_save *save) {
    return p->conv.width ? p->conv.width - 1 + save->provisional : 0;
}

/* The token whose input is the index-th of a saved ring. */
RAPT_SHARED int rapt_saved_input(const rapt_recurrent *p, const rapt_layer_request *x, const rapt_save *save,
                                 int index) {
    int token = save->last;
    RAPT_ROLLED
    for (int age = p->conv.width - 2 - index; age > 0; age--)
        token = rapt_token_before(x->tree, token);
    return save->provisional ? index - (p->conv.width - 1) : token;
}

/* Whether a slot still has what the request has read from it. */
RAPT_SHARED bool rapt_is_in_place(const rapt_recurrent *p, const rapt_layer_request *x, int slot) {
    return slot == x->r.source && x->past.has_record && !p->pool.checkpoints.width;
}

/* Then so many of the first rows need no writing. */
RAPT_SHARED int rapt_unmoved_rows(const rapt_layer_request *x, const rapt_chunk *w) {
    return w->first ? 0 : rapt_count_bits(x->past.rows & ~(x->past.rows + 1));
}

/* Nor does such an input. */
RAPT_SHARED bool rapt_input_is_unmoved(const rapt_layer_request *x, int token, int in_ring) {
    return token < 0 && (int)(x->past.history >> 8 * (-1 - token) & 255) == in_ring;
}

#endif
