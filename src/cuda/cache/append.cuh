// Writing new rows into the cache, normed, rotated and quantised, by a warp.
#pragma once

#include "cuda/cache/formats.cuh"
#include "cuda/cache/pages.cuh"
#include "cuda/cache/quantise.cuh"
#include "cuda/cache/rope.cuh"
#include "plan/schedule/append.h"

// Where a token's rows come from and go to. A `slot` that is empty writes nothing.
struct token_move {
    int outer, token; // in `from`
    int descale_row, position;
    cache_slot slot;
};

// With SCALES there is the code for a cache that has them, and with CHANGES that for the norm and rotary.
template <bool SCALES, bool CHANGES>
struct row_mover {
    const rapt_rows_move &m;
    const rapt_thread_rows at;
    token_move t;

    METHOD bool is_scaled() const { return SCALES && m.to.scales.width; }
    METHOD const char *source(int head) const { return rapt_at(&m.from, t.outer, t.token, (unsigned)head); }

    METHOD static float *row_of_warp() {
        __shared__ __align__(16) float rows[SCALES ? RAPT_APPEND_WARPS : 1][SCALES ? RAPT_MAX_HEAD_SIZE : 4];
        return rows[threadIdx.x / 32];
    }

    METHOD void quantise(int head) const {
        quantise_row(m.to, row_of_warp(), m.dim, rapt_descale(&m.to.descale, t.descale_row, head),
                     slot_address(m.to, t.slot, head), slot_address(m.to.scales.rows, t.slot, head));
        __syncwarp(); // the next row's writers wait for this one's readers
    }

    // For rows of any type and alignment.
    METHOD void move_elements_of(int head) const {
        rapt_row_move row = {slot_address(m.to, t.slot, head),
                             source(head),
                             m.to.rows.dtype,
                             m.from.dtype,
                             m.dim,
                             rapt_descale(&m.to.descale, t.descale_row, head),
                             CHANGES ? &m.rotary : nullptr,
                             t.position};
        if constexpr (CHANGES)
            rapt_set_norm(&row, &m.norm);
#pragma unroll 1
        for (int i = lane_id(); is_scaled() && i < m.dim; i += 32)
            row_of_warp()[i] = rapt_moved_element(&row, i);
#pragma unroll 1
        for (int first = 8 * at.octet; !is_scaled() && first < m.dim; first += 8 << m.grid.lanes_log2)
            rapt_move_elements(&row, first, rapt_min(first + 8, m.dim));
    }

    // The index-th eight elements of a row. They keep their `bits` unless they are changed or quantised.
    METHOD void put_octet(char *to, int head, int index, const octet &x, uint4 bits, bool is_changed) const {
        if (is_scaled()) {
            ((float4 *)row_of_warp())[2 * index] = {x.x[0], x.x[1], x.x[2], x.x[3]};
            ((float4 *)row_of_warp())[2 * index + 1] = {x.x[4], x.x[5], x.x[6], x.x[7]};
        } else if (m.to.format.is_quantised) {
            encode_octet(to, index, x, rapt_descale(&m.to.descale, t.descale_row, head));
        } else {
            ((uint4 *)to)[index] = is_changed ? narrow_octet(x, m.from.dtype == RAPT_BFLOAT16) : bits;
        }
    }

    // put(bits, head, from, to) takes the lane's first eight elements of each of its rows. `bits` are the
    // first's.
    template <typename Put>
    METHOD void for_each_row(uint4 bits, bool reads, Put put) const {
        constexpr int AHEAD = 4; // passes that L2 is asked for
        const int64_t from_step = at.step * m.from.head, to_step = at.step * m.to.rows.head;
        const char *from = source(at.first) + 16 * at.octet;
        char *to = slot_address(m.to, t.slot, at.first);
        const int end = reads ? at.end : 0;
#pragma unroll 1
        for (int head = at.first, left = m.grid.passes; left;
             left--, head += at.step, from += from_step, to += to_step) {
            const uint4 next = load_vector(from + from_step, head + at.step < end);
            prefetch_line(from + AHEAD * from_step, head + AHEAD * at.step < end);
            put(bits, head, from, to);
            bits = next;
        }
    }

    // Instructions bound a prompt's append, so rows that stay in 16 bits have a loop of their own.
    template <bool IS_BFLOAT>
    METHOD void move_plainly(uint4 first, bool reads, bool changes, const octet_changer &changer) const {
        const bool narrows = changes && (m.norm.weights || changer.is_rotated());
        for_each_row(first, reads, [&](uint4 bits, int head, const char *, char *to) {
            if (changes) {
                const uint4 changed = narrow_octet(changer.changed(widen_octet(bits, IS_BFLOAT)), IS_BFLOAT);
                bits = narrows ? changed : bits;
            }
            if (reads && head < at.end)
                ((uint4 *)to)[at.octet] = bits;
        });
    }

    // locate(t) fills in the token's position and slot, and check(t) checks that. They come late, so that their
    // loads share round trips with those of the rows and the tables.
    template <typename Locate, typename Check>
    METHOD void run(Locate locate, Check check) {
        const bool reads = m.vectors && 8 * at.octet < m.dim, is_bfloat = m.from.dtype == RAPT_BFLOAT16;
        const uint4 first = load_vector(source(at.first) + 16 * at.octet, reads && at.first < at.end);
#pragma unroll
        for (int i = 1; i < 4; i++)
            prefetch_line(source(at.first + i * at.step) + 16 * at.octet,
                          reads && at.first + i * at.step < at.end);
        if (!locate(t))
            return;
        octet_changer changer = {m.norm, m.rotary, at.octet, m.grid.lanes_log2};
        const bool changes = CHANGES && m.vectors && (m.norm.weights || m.rotary.pairs);
        if (changes)
            changer.load(m.dim, t.position);
        if (!check(t))
            return;
        if (m.vectors && !m.to.format.is_quantised && m.dim <= 8 * 32)
            return is_bfloat ? move_plainly<true>(first, reads, changes, changer)
                             : move_plainly<false>(first, reads, changes, changer);
        for_each_row(first, reads, [&](uint4 bits, int head, const char *from, char *to) {
            octet x = widen_octet(bits, is_bfloat);
            if (changes)
                x = changer.changed(x);
            if (head >= at.end)
                return;
            if (reads)
                put_octet(to, head, at.octet, x, bits, changes && (m.norm.weights || changer.is_rotated()));
#pragma unroll 1
            for (int index = at.octet + 32; m.vectors && 8 * index < m.dim; index += 32) {
                const uint4 more = *(const uint4 *)(from + 16 * (index - at.octet));
                put_octet(to, head, index, widen_octet(more, is_bfloat), more, false);
            }
            if (!m.vectors)
                move_elements_of(head);
            if (is_scaled())
                quantise(head);
        });
    }
};
