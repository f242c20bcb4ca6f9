// From a token to its query and sequence, quickly where a call has no more than lengths and offsets of queries.
//
// It finds what rapt_find_query() and rapt_visible() do, and leaves reporting a fault to others. A small call's
// time is this chain of instructions and loads: it has no branch, and one round trip if all sequences have
// equally many queries.
#pragma once

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"
#include "plan/mask.h"

// A token of no sequence, or of one that is padding or has a fault, has no keys.
struct found_query {
    int sequence, token; // by which tensors name it
    int query, q_len;
    int stored, seen; // in tokens
};

// A kernel waits for each 64 bytes of its arguments that it reads, so these lie together.
struct query_finder {
    rapt_indices offsets, lengths;
    rapt_divisor by_share, by_ratio;
    int32_t batch, count, max_q_len, length, most_tokens;
    bool is_causal, is_enough; // the call has nothing else that a sequence depends on

    static query_finder of(const rapt_attention &p) {
        const int share = p.queries.count / (p.queries.offsets.width ? rapt_max(p.batch, 1) : 1);
        query_finder f = {p.queries.offsets,
                          p.lengths,
                          rapt_divisor_of(rapt_max(share, 1)),
                          rapt_divisor_of(rapt_max(p.key_ratio, 1)),
                          p.batch,
                          p.queries.count,
                          p.max_q_len,
                          p.length,
                          rapt_most_tokens(&p),
                          !p.mask.right,
                          !p.append && !p.row_of.width && !p.leftpad.width && !p.key_offsets.width};
        if (!p.batch)
            f.lengths.width = f.offsets.width = f.count = 0;
        return f;
    }

    struct sequence {
        int start, end, stored;
        bool has_queries; // unless its offsets are bad
        bool has_keys;    // unless it is padding or has any fault
    };

    // Its loads pass L1, so it needs no see_finished_kernels().
    METHOD sequence read(int b) const {
        const char *first = offsets.data + (unsigned)b * offsets.row;
        int start = 0, end = count, stored = length, uppers[3] = {};
        load_words<true>(start, uppers[0], first, offsets.width);
        load_words<true>(end, uppers[1], first + offsets.row, offsets.width);
        load_words<true>(stored, uppers[2], lengths.data + (unsigned)b * lengths.row, lengths.width);
        const bool has_queries = !(uppers[0] | uppers[1]) & ((unsigned)start <= end) & ((unsigned)end <= count),
                   has_keys = has_queries & ((unsigned)end - start <= max_q_len) & !uppers[2] &
                              ((unsigned)stored <= most_tokens);
        return {start, end, stored, has_queries, has_keys};
    }

    METHOD found_query try_sequence(int b, int token) const {
        const sequence s = read(b);
        const bool is_own = s.has_queries & (s.start <= token) & (token < s.end),
                   has_keys = is_own & s.has_keys;
        const int stored = has_keys ? s.stored : 0;
        return {b,
                token,
                is_own ? token - s.start : 0,
                is_own ? s.end - s.start : 0,
                stored,
                has_keys & is_causal ? rapt_max(stored - (s.end - 1 - token), 0) : stored};
    }

    // Of the index-th of the batch's tokens. It may be wrong only in finding no query.
    METHOD found_query guess(int index) const {
        const int b = rapt_max(rapt_min(rapt_divide(index, by_share), batch - 1), 0);
        return try_sequence(b, offsets.width ? index : index - b * count);
    }

    // rapt_find_query() for any call.
    METHOD bool find(const rapt_attention &p, int index, rapt_sequence &s, int &query) const {
        const found_query x = is_enough ? guess(index) : found_query{};
        s = {x.sequence, x.token - x.query, x.q_len, x.sequence, 0, rapt_divide(x.stored, by_ratio), 0,
             0,          x.stored};
        query = x.query;
        return s.k_len || rapt_find_query(&p, index, &s, &query);
    }

    METHOD found_query find(int index) const {
        const found_query found = guess(index);
        if (found.q_len || !offsets.width)
            return found;
        see_finished_kernels();
        return try_sequence(rapt_owner_of(&offsets, batch, index), index);
    }
};
