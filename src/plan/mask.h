/* Which keys and queries belong together. */
#ifndef RAPT_PLAN_MASK_H
#define RAPT_PLAN_MASK_H

#include "plan/sequence.h"

/* [begin, end); never of negative length. */
typedef struct rapt_range {
    int32_t begin, end;
} rapt_range;

/* Where query i stands among the keys. Negative if there are more queries than keys. */
RAPT_SHARED int rapt_standing(const rapt_sequence *s, int i) {
    return i + s->k_len - s->q_len;
}

/* The keys that a query standing anywhere from `first` to `last` sees. They have no gaps. */
RAPT_SHARED rapt_range rapt_window(rapt_mask mask, int k_len, int first, int last) {
    rapt_range keys;
    keys.begin = rapt_max(first - mask.left, 0);
    keys.end = rapt_max(rapt_min(last + mask.right + 1, k_len), keys.begin);
    return keys;
}

/* The keys that any of the queries `first` to `last` sees. */
RAPT_SHARED rapt_range rapt_visible(const rapt_attention *p, const rapt_sequence *s, int first, int last) {
    return rapt_window(p->mask, s->k_len, rapt_standing(s, first), rapt_standing(s, last));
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
