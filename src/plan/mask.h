/* Which keys and queries belong together. */
#ifndef RAPT_PLAN_MASK_H
#define RAPT_PLAN_MASK_H

#include "plan/divide.h"
#include "plan/sequence.h"

/* [begin, end); never of negative length. */
typedef struct rapt_range {
    int32_t begin, end;
} rapt_range;

/* Query i's position among the keys. Negative if there are more queries than keys. */
RAPT_SHARED int rapt_q_pos(const rapt_sequence *s, int i) {
    return i + s->k_len - s->q_len;
}

RAPT_SHARED int rapt_chunk_start(rapt_mask mask, int q_pos) {
    return q_pos < 0 ? -mask.chunk : rapt_divide(q_pos, mask.by_chunk) * mask.chunk;
}

/* The keys that a query at any position from `first` to `last` sees, but for a tree mask. They have no gaps.
 */
RAPT_SHARED rapt_range rapt_window(rapt_mask mask, int k_len, int first, int last) {
    rapt_range keys;
    keys.begin = rapt_max(first - mask.left, 0);
    keys.end = rapt_min(last + mask.right + 1, k_len);
    if (mask.chunk) {
        keys.begin = rapt_max(keys.begin, rapt_chunk_start(mask, first));
        keys.end = rapt_min(keys.end, rapt_chunk_start(mask, last) + mask.chunk);
    }
    keys.end = rapt_max(keys.end, keys.begin);
    return keys;
}

/* The keys that any of the queries `first` to `last` sees. */
RAPT_SHARED rapt_range rapt_visible(const rapt_attention *p, const rapt_sequence *s, int first, int last) {
    return rapt_window(p->mask, s->k_len, rapt_q_pos(s, first), rapt_q_pos(s, last));
}

/* The keys that all of them see. Unlike other ranges it may be of negative length. */
RAPT_SHARED rapt_range rapt_common_keys(const rapt_attention *p, const rapt_sequence *s, int first, int last) {
    const rapt_range keys = {rapt_visible(p, s, last, last).begin, rapt_visible(p, s, first, first).end};
    return keys;
}

/* A tree mask hides only keys from this one on. */
RAPT_SHARED int rapt_tree_start(const rapt_attention *p, const rapt_sequence *s) {
    return p->tree.width ? s->k_len - s->q_len : s->k_len;
}

/* The tree mask of queries `first` to `last` together. */
RAPT_SHARED uint64_t rapt_tree_bits(const rapt_attention *p, const rapt_sequence *s, int first, int last) {
    uint64_t bits = 0;
    for (int i = first; p->tree.width && i <= last; i++)
        bits |= (uint64_t)rapt_index(&p->tree, s->index, s->q_start + i);
    return bits;
}

/* For a key below k_len. */
RAPT_SHARED bool rapt_tree_shows(int tree_start, uint64_t bits, int key) {
    return key < tree_start || (bits >> ((key - tree_start) & 63) & 1);
}

/* For any of the keys [begin, end), which are below k_len. */
RAPT_SHARED bool rapt_tree_shows_any(int tree_start, uint64_t bits, int begin, int end) {
    if (begin < tree_start || begin >= end)
        return begin < end;
    return (bits >> ((begin - tree_start) & 63) << ((64 - (end - begin)) & 63)) != 0;
}

/* The packed tokens that belong to some sequence; those before and after are padding. */
RAPT_SHARED rapt_range rapt_owned_tokens(const rapt_tokens *tokens, int batch) {
    rapt_range owned = {0, tokens->count};
    if (tokens->offsets.width) {
        const int64_t first = rapt_index(&tokens->offsets, 0, 0), last = rapt_index(&tokens->offsets, batch, 0);
        const bool ordered = first >= 0 && first <= last && last <= tokens->count;
        owned.begin = ordered ? (int32_t)first : 0;
        owned.end = ordered ? (int32_t)last : 0;
    }
    return owned;
}

#endif
