// Writing new rows into the cache, rotated and quantised, for any kernel. A thread takes eight elements of a
// row.
#pragma once

#include "cuda/cache/formats.cuh"
#include "cuda/cache/pages.cuh"
#include "cuda/cache/rope.cuh"
#include "plan/schedule/append.h"

DEVICE octet moved_octet(const rapt_row_move &m, int index, uint4 bits) {
    const bool is_bfloat = m.from_dtype == RAPT_BFLOAT16;
    return m.rotary && is_rotated(*m.rotary, index)
               ? rope_octet(*m.rotary, m.position, (const uint4 *)m.from, index, bits, is_bfloat)
               : widen_octet(bits, is_bfloat);
}

// rapt_group_divisor() by vectors. Each of a group's threads reads all of it.
DEVICE float divisor_of_group(const rapt_row_move &m, int index) {
    const int octets = m.scaled->scales.width / 8,
              first = rapt_divide(8 * index, m.scaled->scales.by_width) * octets;
    float largest = 0;
#pragma unroll 2
    for (int i = first; i < first + octets; i++)
        for (const float x : moved_octet(m, i, ((const uint4 *)m.from)[i]).x)
            largest = fmaxf(largest, fabsf(x));
    return rapt_quantise_group(m.scaled, m.to_scales, 8 * index, index == first, largest);
}

// rapt_move_elements() for eight elements. locate(m) fills in where they go, or null; it comes late, so that
// the load of a page id shares its round trip with those of the values.
template <typename Locate>
DEVICE void move_octet(rapt_row_move m, int index, bool vectors, Locate locate) {
    if (8 * index >= m.dim)
        return;
    if (!vectors) {
        locate(m);
        return m.to ? rapt_move_elements(&m, 8 * index, rapt_min(8 * index + 8, m.dim)) : void();
    }
    const uint4 bits = ((const uint4 *)m.from)[index];
    const octet x = moved_octet(m, index, bits);
    locate(m);
    if (m.to && m.to_dtype != m.from_dtype) {
        encode_octet(m.to, m.to_dtype, index, x, m.scaled ? divisor_of_group(m, index) : m.descale);
    } else if (m.to) {
        ((uint4 *)m.to)[index] =
            m.rotary && is_rotated(*m.rotary, index) ? narrow_octet(x, m.from_dtype == RAPT_BFLOAT16) : bits;
    }
}

DEVICE void locate_in_cache(rapt_row_move &m, const rapt_kv &kv, cache_slot slot, int head) {
    m.to = slot_address(kv, slot, head);
    m.to_scales = m.scaled ? slot_address(m.scaled->scales.rows, slot, head) : nullptr;
}

// Appends some rows of a sequence's i-th new token. With `is_query` it instead rotates rows of its i-th query,
// into the same rows of `out`.
DEVICE void append_rows(const attention_params &a, const rapt_sequence &s, int i, bool is_query,
                        rapt_thread_rows at, bool vectors) {
    const rapt_attention &p = a.p;
    const int heads = is_query ? p.heads : p.cache.kv_heads, token = (is_query ? s.q_start : s.new_start) + i;
    cache_slot slot = find_slot(a, s.row, s.new_position + i, !is_query);
    const int position = is_query ? rapt_query_rope_position(&p, &s, i) : rapt_key_rope_position(&p, &s, i);
#pragma unroll 1
    for (int row = at.first; row < at.end; row += at.step) {
        const bool is_v = row >= heads;
        const int head = is_v ? row - heads : row;
        rapt_row_move move = is_query ? rapt_move_query(&p, s.index, token, head)
                                      : rapt_move_to_cache(&p.cache, is_v, 0, 0, is_v ? &p.new_v : &p.new_k,
                                                           s.index, token, head, s.index);
        move.rotary = is_v ? nullptr : &p.rotary, move.position = position;
        move_octet(move, at.octet, vectors, [&](rapt_row_move &m) {
            check_slot(a, s.index, slot);
            if (!is_query)
                locate_in_cache(m, is_v ? p.cache.v : p.cache.k, slot, head);
        });
    }
}
