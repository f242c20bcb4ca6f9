/* The pool `recent`, which is a stored format: docs/reference/recent.md has its bytes.
 *
 * A slot has a record for each head, which repeats what heads share, so that whoever works on a head may change
 * it in place. A record has a header, a ring of the convolution's inputs, and a row for each token that the
 * state does not hold yet. */
#ifndef RAPT_PLAN_RECENT_H
#define RAPT_PLAN_RECENT_H

#include "plan/mask.h"
#include "plan/pool.h"

enum {
    RAPT_RECENT_VERSION = 1,
    RAPT_RECORD_ALIGNMENT = 16,
    RAPT_FOLDED_TOKENS = 16, /* go into the state at a time */
    RAPT_MAX_RECORD_ROWS = RAPT_FOLDED_TOKENS + RAPT_MAX_DRAFTS
};

typedef enum rapt_rule { RAPT_HEAD_GATES, RAPT_CHANNEL_GATES, RAPT_NO_ERASING } rapt_rule;

/* A tree has four bits for each token: its parent's number plus 1. Tokens past its end are as in this one. */
#define RAPT_CHAIN UINT64_C(0xfedcba9876543210)

typedef struct __attribute__((aligned(RAPT_RECORD_ALIGNMENT))) rapt_record_header {
    rapt_record_sizes sizes;
    uint8_t final, provisional; /* rows, in that order */
    uint8_t oldest;             /* where the ring begins: the history, and then the provisional tokens */
    uint8_t unused;
    uint64_t tree;
} rapt_record_header;

/* A row has this, k, v, and perhaps a log decay in float32 for each channel. The key is k times its factor. */
typedef struct __attribute__((aligned(RAPT_RECORD_ALIGNMENT))) rapt_row_gates {
    float log_decay, beta, key_factor, unused;
} rapt_row_gates;

RAPT_SHARED int rapt_padded_bytes(int elements, int dtype) {
    return (elements * rapt_dtype_bytes(dtype) + RAPT_RECORD_ALIGNMENT - 1) & -RAPT_RECORD_ALIGNMENT;
}

RAPT_SHARED rapt_record_layout rapt_record_layout_of(rapt_record_sizes sizes) {
    rapt_record_layout l = {sizes, rapt_padded_bytes(sizes.dim, sizes.dtype),
                            rapt_padded_bytes(sizes.dim_v, sizes.dtype)};
    l.input_bytes = 2 * l.key_bytes + l.value_bytes;
    l.inputs = sizes.conv_width ? sizes.conv_width + (int)sizes.drafts : 0;
    l.rows_at = (int)sizeof(rapt_record_header) + l.inputs * l.input_bytes;
    l.row_bytes = (int)sizeof(rapt_row_gates) + l.key_bytes + l.value_bytes +
                  (sizes.rule == RAPT_CHANNEL_GATES ? rapt_padded_bytes(sizes.dim, RAPT_FLOAT32) : 0);
    l.rows = RAPT_FOLDED_TOKENS + (int)sizes.drafts;
    l.bytes = l.rows_at + l.rows * l.row_bytes;
    return l;
}

/* Where k or v lies in a row, or past those the channels' decays. */
RAPT_SHARED int rapt_in_row(const rapt_record_layout *l, rapt_part part) {
    return (int)sizeof(rapt_row_gates) + (part > RAPT_KEY_PART ? l->key_bytes : 0) +
           (part > RAPT_VALUE_PART ? l->value_bytes : 0);
}

RAPT_SHARED char *rapt_record_at(const rapt_recurrent *p, int slot, int head) {
    return rapt_at(&p->recent.records, slot, 0, head);
}

/* `index` is below twice the ring's size. */
RAPT_SHARED int rapt_in_ring(const rapt_record_layout *l, int index) {
    return index < l->inputs ? index : index - l->inputs;
}

RAPT_SHARED char *rapt_ring_input(const rapt_record_layout *l, char *record, int index) {
    return record + sizeof(rapt_record_header) + index * l->input_bytes;
}

/* ---- Sets of tokens or rows, as bits ---- */

RAPT_SHARED uint32_t rapt_first_bits(int count) {
    return (1u << count) - 1;
}

/* -1 if there is none. */
RAPT_SHARED int rapt_last_bit(uint32_t bits) {
#ifdef __CUDA_ARCH__
    return 31 - __clz((int)bits);
#else
    return bits ? 31 - __builtin_clz(bits) : -1;
#endif
}

RAPT_SHARED int rapt_nth_bit(uint32_t bits, int n) {
    if (!(bits & (bits + 1)))
        return n;
    RAPT_ROLLED
    for (; n > 0; n--)
        bits &= bits - 1;
    return rapt_last_bit(bits & (0u - bits));
}

/* Tokens before a request's first are numbered from -1 down. */
RAPT_SHARED int rapt_token_before(uint64_t tree, int token) {
    return (token > 0 && token <= RAPT_MAX_DRAFTS ? (int)(tree >> 4 * token & 15) : token) - 1;
}

/* The token and its ancestors. 0 if the tree has a parent that does not come before its child. */
RAPT_SHARED uint32_t rapt_path_to(uint64_t tree, int token) {
    if (tree == RAPT_CHAIN)
        return rapt_first_bits(token + 1);
    uint32_t path = 0;
    RAPT_ROLLED
    for (int child = token + 1; token >= 0; child = token, token = rapt_token_before(tree, token)) {
        if (token >= child)
            return 0;
        path |= 1u << token;
    }
    return path;
}

/* ---- A source, as `kept` leaves it ---- */

typedef struct rapt_past {
    uint32_t rows; /* of the record, that stay */
    uint32_t
        history;    /* a byte for each of the convolution's last inputs, latest first: its place in the ring */
    uint8_t count;  /* of the rows */
    uint8_t oldest; /* of a ring that leaves a chain's history where it is */
    bool has_record;
} rapt_past;

enum { RAPT_SIZE_WORDS = sizeof(rapt_record_sizes) / sizeof(uint32_t) };

RAPT_SHARED bool rapt_counts_are_sound(const rapt_record_layout *l, const rapt_record_header *h) {
    return h->final + h->provisional <= l->rows && h->provisional <= l->sizes.drafts + 1 &&
           h->oldest < rapt_max(l->inputs, 1);
}

/* A head's record has these sizes, or is blank. So has the slot's first, which another head's worker may be
 * writing: in a slot of other sizes, this head's place could hold zeros by chance. */
RAPT_SHARED bool rapt_header_is_sound(const rapt_record_layout *l, const rapt_record_header *own,
                                      const rapt_record_header *first) {
    uint32_t expected[RAPT_SIZE_WORDS], owns[RAPT_SIZE_WORDS], firsts[RAPT_SIZE_WORDS], wrong = 0;
    memcpy(expected, &l->sizes, sizeof expected);
    memcpy(owns, own, sizeof owns), memcpy(firsts, first, sizeof firsts);
    for (int i = 0; i < RAPT_SIZE_WORDS; i++)
        wrong |= (owns[i] ^ (own->sizes.version ? expected[i] : 0)) | (firsts[i] ? firsts[i] ^ expected[i] : 0);
    return !wrong && (own->sizes.version ? rapt_counts_are_sound(l, own)
                                         : !(own->final | own->provisional | own->oldest | own->tree));
}

/* The provisional tokens that stay, or -1 if `given` is no such set. */
RAPT_SHARED int rapt_kept_tokens(const rapt_record_header *header, int64_t given) {
    const uint32_t all = rapt_first_bits(header->provisional), kept = (uint32_t)given & all;
    const bool is_path = given >= -1 && given <= all && kept == rapt_path_to(header->tree, rapt_last_bit(kept));
    return is_path || !all ? (int)kept : -1;
}

RAPT_SHARED rapt_past rapt_past_of(const rapt_record_layout *l, const rapt_record_header *header,
                                   uint32_t kept) {
    const int ages = rapt_max(l->sizes.conv_width - 1, 0), count = rapt_count_bits(kept);
    rapt_past past = {
        rapt_first_bits(header->final) | kept << header->final, 0, (uint8_t)(header->final + count),
        (uint8_t)(ages ? rapt_in_ring(l, header->oldest + count) : 0), header->sizes.version != 0};
    uint32_t inputs = rapt_first_bits(ages) | kept << ages;
    for (int age = 0; age < RAPT_MAX_CONV_WIDTH - 1; age++) {
        const int latest = rapt_last_bit(inputs | 1);
        past.history |= (uint32_t)rapt_in_ring(l, header->oldest + latest) << 8 * age;
        inputs &= ~(1u << latest);
    }
    return past;
}

RAPT_SHARED bool rapt_read_past(const rapt_recurrent *p, const rapt_record_layout *l, const rapt_request *r,
                                int head, rapt_past *past, rapt_fault *fault) {
    const rapt_past nothing = {0};
    *past = nothing;
    if (!p->recent.records.dtype || r->source < 0)
        return true;
    const rapt_record_header header = *(const rapt_record_header *)rapt_record_at(p, r->source, head),
                             first = *(const rapt_record_header *)rapt_record_at(p, r->source, 0);
    const int64_t given = p->recent.kept.width ? rapt_index(&p->recent.kept, r->index, 0) : -1;
    fault->sequence = r->index;
    if (!rapt_header_is_sound(l, &header, &first))
        return rapt_faulted(fault, RAPT_FAULT_RECORD, r->source, 0, 0);
    const int kept = rapt_kept_tokens(&header, given);
    if (kept < 0)
        return rapt_faulted(fault, RAPT_FAULT_KEPT, given, 0, header.provisional);
    *past = rapt_past_of(l, &header, (uint32_t)kept);
    return true;
}

/* For settle_states, which knows only the pools' shapes. The layout of a blank slot is all zeros. */
RAPT_SHARED bool rapt_read_layout(const rapt_recurrent *p, const rapt_request *r, rapt_record_layout *l,
                                  rapt_fault *fault) {
    const rapt_record_layout blank = {{0}};
    *l = blank;
    if (r->source < 0)
        return true;
    const rapt_record_sizes s = ((const rapt_record_header *)rapt_record_at(p, r->source, 0))->sizes;
    const rapt_conv *conv = &p->conv;
    if (!s.version)
        return true;
    const bool is_known = s.version == RAPT_RECENT_VERSION && s.dtype >= RAPT_FLOAT16 &&
                          s.dtype <= RAPT_FLOAT32 && s.rule <= RAPT_NO_ERASING &&
                          s.conv_width <= RAPT_MAX_CONV_WIDTH && s.drafts <= RAPT_MAX_DRAFTS && s.key_heads &&
                          s.heads % s.key_heads == 0;
    const bool fits_state = s.heads == (uint32_t)p->heads && s.dim == p->dim && s.dim_v == p->dim_v &&
                            (p->pool.state.dtype == RAPT_FLOAT32 || p->pool.state.dtype == s.dtype);
    const bool fits_history =
        !conv->history.dtype || (conv->history.dtype == s.dtype && conv->width == s.conv_width &&
                                 conv->first_channel[RAPT_VALUE_PART] == 2 * (int64_t)s.key_heads * s.dim);
    if (is_known && fits_state && fits_history)
        *l = rapt_record_layout_of(s);
    fault->sequence = r->index;
    return l->bytes == p->recent.layout.bytes || rapt_faulted(fault, RAPT_FAULT_RECORD, r->source, 0, 0);
}

#endif
