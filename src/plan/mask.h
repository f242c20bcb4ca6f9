/* Which keys and queries belong together.
 *
 * A key's position is its index, but for the last Lq keys under a tree mask: each of those, and its query,
 * stands at its depth in the tree. */
#ifndef RAPT_PLAN_MASK_H
#define RAPT_PLAN_MASK_H

#include "plan/divide.h"
#include "plan/sequence.h"

/* The build makes this 0 for kernels that do not declare RAPT_TRAIT_PLACED_TREE, to spare them the code. */
#ifndef RAPT_PLACES_TREES
#define RAPT_PLACES_TREES 1
#endif

/* [begin, end); never of negative length. */
typedef struct rapt_range {
    int32_t begin, end;
} rapt_range;

RAPT_SHARED bool rapt_places_trees(const rapt_attention *p) {
    return RAPT_PLACES_TREES && p->tree.width && p->places_trees;
}

/* A longer sequence is causal. */
RAPT_SHARED bool rapt_has_tree(const rapt_attention *p, const rapt_sequence *s) {
    return p->tree.width && (!rapt_places_trees(p) || s->q_len <= RAPT_MAX_TREE_SIZE);
}

/* A tree mask hides only keys from this one on. */
RAPT_SHARED int rapt_tree_start(const rapt_attention *p, const rapt_sequence *s) {
    return rapt_has_tree(p, s) ? s->k_len - s->q_len : s->k_len;
}

RAPT_SHARED int rapt_count_bits(uint64_t bits) {
#ifdef __CUDA_ARCH__
    return __popcll(bits);
#else
    return __builtin_popcountll(bits);
#endif
}

RAPT_SHARED int rapt_tree_position(const rapt_attention *p, const rapt_sequence *s, int i) {
    const uint64_t bits = (uint64_t)rapt_index(&p->tree, s->index, s->q_start + i);
    return s->k_len - s->q_len + rapt_count_bits(bits << (-s->q_len & 63)) - 1;
}

/* Query i's position among the keys, where masks or ALiBi need it. Negative if there are more queries than
 * keys.
 */
RAPT_SHARED int rapt_q_pos(const rapt_attention *p, const rapt_sequence *s, int i) {
    return rapt_places_trees(p) && rapt_has_tree(p, s) && i < s->q_len ? rapt_tree_position(p, s, i)
                                                                       : i + s->k_len - s->q_len;
}

RAPT_SHARED int rapt_k_pos(const rapt_attention *p, const rapt_sequence *s, int key) {
    return rapt_places_trees(p) && key >= rapt_tree_start(p, s)
               ? rapt_tree_position(p, s, key - rapt_tree_start(p, s))
               : key;
}

/* The position by which query i is rotated, or -1 on a fault. */
RAPT_SHARED int rapt_query_rope_position(const rapt_attention *p, const rapt_sequence *s, int i,
                                         rapt_fault *fault) {
    if (p->rotary.rows.width) {
        const int64_t row = rapt_index(&p->rotary.rows, s->index, s->q_start + i);
        return rapt_within(fault, RAPT_FAULT_ROTARY_ROW, row, 0, p->rotary.positions - 1) ? (int)row : -1;
    }
    return rapt_has_tree(p, s) ? rapt_max(s->k_start + rapt_tree_position(p, s, i), 0)
                               : s->new_position + (p->rotary.queries_advance ? i : 0);
}

/* The same for the t-th appended key. */
RAPT_SHARED int rapt_key_rope_position(const rapt_attention *p, const rapt_sequence *s, int t,
                                       rapt_fault *fault) {
    const int query = t - s->new_len + s->q_len;
    return (p->rotary.rows.width || rapt_has_tree(p, s)) && query >= 0
               ? rapt_query_rope_position(p, s, query, fault)
               : s->new_position + t;
}

RAPT_SHARED int rapt_chunk_start(rapt_mask mask, int q_pos) {
    return q_pos < 0 ? -mask.chunk : rapt_divide(q_pos, mask.by_chunk) * mask.chunk;
}

RAPT_SHARED int rapt_chunk_of(rapt_mask mask, int position) {
    const int sign = position >> 31;
    return rapt_divide(position ^ sign, mask.by_chunk) ^ sign;
}

RAPT_SHARED bool rapt_is_in_window(rapt_mask mask, int q_pos, int k_pos) {
    return q_pos - k_pos <= mask.left && k_pos - q_pos <= mask.right &&
           (!mask.chunk || rapt_chunk_of(mask, q_pos) == rapt_chunk_of(mask, k_pos));
}

/* The keys that a query at any position from `first` to `last` sees, without a tree mask. They have no gaps. */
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

/* The same for any problem. A tree's own keys are all in the range, and left to rapt_tree_bits(). */
RAPT_SHARED rapt_range rapt_reach(const rapt_attention *p, bool has_tree, int tree_start, int k_len, int first,
                                  int last) {
    rapt_mask mask = p->mask;
    mask.right = rapt_places_trees(p) ? 0 : mask.right;
    rapt_range keys = rapt_window(mask, k_len, first, last);
    if (rapt_places_trees(p) && has_tree)
        keys.begin = rapt_min(keys.begin, rapt_max(tree_start, 0)), keys.end = k_len;
    return keys;
}

/* The lowest position of the queries `first` to `last`, or the highest, as far as it bounds their first key. */
RAPT_SHARED int rapt_outer_q_pos(const rapt_attention *p, const rapt_sequence *s, int first, int last,
                                 bool highest) {
    if (!rapt_places_trees(p) || !rapt_has_tree(p, s) || (p->mask.left == RAPT_MAX_SIZE && !p->mask.chunk))
        return (highest ? last : first) + s->k_len - s->q_len;
    int position = highest ? -RAPT_MAX_TREE_SIZE : s->k_len;
    RAPT_ROLLED
    for (int i = first; i <= last; i++) {
        const int own = rapt_tree_position(p, s, i);
        position = highest ? rapt_max(position, own) : rapt_min(position, own);
    }
    return position;
}

/* With a key ratio: the tokens that query i sees. It sees the keys of their complete groups. */
RAPT_SHARED int rapt_tokens_seen(const rapt_attention *p, const rapt_sequence *s, int i) {
    return p->mask.right ? s->new_position : rapt_max(s->new_position - s->q_len + i + 1, 0);
}

RAPT_SHARED rapt_range rapt_complete_groups(const rapt_attention *p, const rapt_sequence *s, int i) {
    const rapt_range keys = {0, rapt_tokens_seen(p, s, i) / p->key_ratio};
    return keys;
}

/* The keys that any of the queries `first` to `last` sees. */
RAPT_SHARED rapt_range rapt_visible(const rapt_attention *p, const rapt_sequence *s, int first, int last) {
    if (rapt_has_key_ratio(p))
        return rapt_complete_groups(p, s, last);
    const int start = s->k_len - s->q_len;
    return rapt_reach(p, rapt_has_tree(p, s), start, s->k_len, rapt_outer_q_pos(p, s, first, last, false),
                      start + last);
}

/* The keys that all of them see. Unlike other ranges it may be of negative length. */
RAPT_SHARED rapt_range rapt_common_keys(const rapt_attention *p, const rapt_sequence *s, int first, int last) {
    if (rapt_has_key_ratio(p))
        return rapt_complete_groups(p, s, first);
    const int start = s->k_len - s->q_len, highest = rapt_outer_q_pos(p, s, first, last, true);
    const rapt_range keys = {
        rapt_reach(p, rapt_has_tree(p, s), start, s->k_len, highest, highest).begin,
        rapt_reach(p, rapt_has_tree(p, s), start, s->k_len, start + first, start + first).end};
    return keys;
}

/* The tree's keys that any of the queries `first` to `last` sees, as bits. */
RAPT_SHARED uint64_t rapt_tree_bits(const rapt_attention *p, const rapt_sequence *s, int first, int last) {
    const bool has_window = p->mask.left < RAPT_MAX_SIZE || p->mask.right < RAPT_MAX_SIZE || p->mask.chunk;
    uint64_t bits = 0;
    for (int i = first; rapt_has_tree(p, s) && i <= last; i++) {
        const uint64_t own = (uint64_t)rapt_index(&p->tree, s->index, s->q_start + i);
        if (!rapt_places_trees(p) || !has_window) {
            bits |= own;
            continue;
        }
        const int q_pos = rapt_tree_position(p, s, i);
        RAPT_ROLLED
        for (uint64_t left = own & ~bits & UINT64_MAX >> (-s->q_len & 63); left; left &= left - 1)
            if (rapt_is_in_window(p->mask, q_pos,
                                  rapt_tree_position(p, s, rapt_count_bits(~left & (left - 1)))))
                bits |= left & ~(left - 1);
    }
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
