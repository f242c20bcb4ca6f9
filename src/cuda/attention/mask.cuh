// Everything between the product of Q and K and the softmax, for the tensor-core kernels.
#pragma once

#include "cuda/attention/softmax.cuh"
#include "plan/bias.h"

// `inner` is the scale over the cap.
template <int N>
DEVICE void cap_scores(float (&s)[N][4], int half, float cap, float inner) {
#pragma unroll
    for (int i = 0; i < 2 * N; i++)
        s[i / 2][2 * half + i % 2] = cap * tanhf(s[i / 2][2 * half + i % 2] * inner);
}

DEVICE float slope_of(const attention_params &a, int sequence, int head) {
    return a.p.slopes.data ? *rapt_float_at(&a.p.slopes, sequence, 0, head) : 0;
}

// Scale, softcap and ALiBi for one half. `distance` is the query's position, less the tile's first key.
template <int N>
DEVICE void modify_scores(float (&s)[N][4], int half, const attention_params &a, int sequence, int head,
                          int distance) {
    if (a.softcap > 0)
        cap_scores(s, half, a.softcap, a.scale / a.softcap);
    const float scale = a.softcap > 0 ? 1 : a.scale, slope = slope_of(a, sequence, head);
    const float from_lane = (float)(distance - lane_column());
#pragma unroll
    for (int i = 0; i < 2 * N; i++) {
        float &x = s[i / 2][2 * half + i % 2];
        const int column = i / 2 * 8 + i % 2;
        x = fmaf(-slope, fabsf(from_lane - (float)column), __fmul_rn(x, scale));
    }
}

// Hide the tile's columns before `begin`, or from `end` on. They select, so that NaN in a hidden key is lost.
template <int N>
DEVICE void mask_before(float (&s)[N][4], int half, int begin) {
    begin -= lane_column();
#pragma unroll
    for (int i = 0; i < 2 * N; i++)
        s[i / 2][2 * half + i % 2] = i / 2 * 8 + i % 2 < begin ? -INFINITY : s[i / 2][2 * half + i % 2];
}

template <int N>
DEVICE void mask_from(float (&s)[N][4], int half, int end) {
    end -= lane_column();
#pragma unroll
    for (int i = 0; i < 2 * N; i++)
        s[i / 2][2 * half + i % 2] = i / 2 * 8 + i % 2 >= end ? -INFINITY : s[i / 2][2 * half + i % 2];
}

template <int N>
DEVICE void mask_by_tree(float (&s)[N][4], int half, const rapt_indices &tree, rapt_score_row row,
                         int first_key) {
    const int start = row.tree_start - first_key - lane_column();
    if (start >= 8 * N || row.token < 0)
        return;
    const uint64_t hidden = ~(uint64_t)rapt_index(&tree, row.sequence, row.token);
#pragma unroll
    for (int word = 0; 32 * word < 8 * N; word++) {
        // Keys more than 64 past the start are past the sequence's end, which hides them.
        const int past = 32 * word - start;
        const uint32_t bits = (uint32_t)(past >= 0 ? hidden >> (past & 63) : hidden << rapt_min(-past, 32));
#pragma unroll
        for (int i = 8 * word; i < 8 * word + 8 && i < 2 * N; i++)
            if (bits >> ((i / 2 * 8 + i % 2) % 32) & 1)
                s[i / 2][2 * half + i % 2] = -INFINITY;
    }
}

// To a lane's at-th score, for a loop that is not unrolled.
template <int N>
DEVICE void add_bias_at(float (&s)[N][4], int at, float bias) {
#pragma unroll
    for (int i = 0; i < 4 * N; i++)
        s[i / 4][i % 4] = i == at ? rapt_add_bias(s[i / 4][i % 4], bias) : s[i / 4][i % 4];
}

// How much nearer to a query a key's position is than its index.
DEVICE float nearer_by(int q_pos, int key, int k_pos) {
    return (float)(abs(q_pos - key) - abs(q_pos - k_pos));
}

// After mask_scores(), which takes a tree's keys to stand at their indices: moves them to their positions, for
// the window and ALiBi.
template <int N, typename RowOf>
DEVICE void place_tree_keys(float (&s)[N][4], const attention_params &a, const rapt_sequence &sequence,
                            int first_key, RowOf row_of) {
    const int start = rapt_tree_start(&a.p, &sequence);
    if (first_key + 8 * N <= start)
        return;
#pragma unroll 1
    for (int at = 0; at < 4 * N; at++) {
        const int key = first_key + lane_column() + at / 4 * 8 + at % 2;
        if (key < start || key >= sequence.k_len)
            continue;
        const rapt_score_row row = row_of(at % 4 / 2);
        const int k_pos = rapt_tree_position(&a.p, &sequence, key - start);
        add_bias_at(s, at,
                    rapt_is_in_window(a.p.mask, row.q_pos, k_pos)
                        ? slope_of(a, row.sequence, row.head) * nearer_by(row.q_pos, key, k_pos)
                        : -INFINITY);
    }
}

DEVICE uint64_t or_of_lanes(uint64_t x) {
    return (uint64_t)__reduce_or_sync(FULL_WARP, (unsigned)(x >> 32)) << 32 |
           __reduce_or_sync(FULL_WARP, (unsigned)x);
}

// By a warp: the tree mask of all of a sequence's queries together. What it hides must not be read.
DEVICE uint64_t tree_of_sequence(const rapt_attention &p, const rapt_sequence &s) {
    return or_of_lanes(rapt_tree_bits(&p, &s, 2 * lane_id(), rapt_min(2 * lane_id() + 1, s.q_len - 1)));
}

// By a warp, for its 16 rows; row_of(half) gives a rapt_score_row. Most tiles lie inside the keys that are
// `common` to all the rows, and need no mask.
template <int N, typename RowOf>
DEVICE void mask_scores(float (&s)[N][4], const attention_params &a, bool score_mod, const rapt_range &common,
                        const int &end_key, int first_key, RowOf row_of) {
    const bool before = first_key<common.begin, after = first_key + 8 * N> common.end;
    if (!score_mod && !__any_sync(FULL_WARP, before || after))
        return;
    if (score_mod) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const rapt_score_row row = row_of(half);
            modify_scores(s, half, a, row.sequence, row.head, row.q_pos - first_key);
        }
        // The tree comes last: softcap would make a hidden score finite.
        if (a.p.tree.width) {
            mask_by_tree(s, 0, a.p.tree, row_of(0), first_key);
            mask_by_tree(s, 1, a.p.tree, row_of(1), first_key);
        }
    }
    rapt_range keys[2];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const rapt_score_row row = row_of(half);
        keys[half] = rapt_reach(&a.p, row.token >= 0, row.tree_start, end_key, row.q_pos, row.q_pos);
    }
    if (__any_sync(FULL_WARP, before)) {
        mask_before(s, 0, keys[0].begin - first_key);
        mask_before(s, 1, keys[1].begin - first_key);
    }
    if (__any_sync(FULL_WARP, after)) {
        mask_from(s, 0, rapt_min(keys[0].end, end_key) - first_key);
        mask_from(s, 1, rapt_min(keys[1].end, end_key) - first_key);
    }
}
