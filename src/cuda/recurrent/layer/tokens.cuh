// Bringing a chunk into the block's memory.
#pragma once

#include "cuda/recurrent/layer/rows.cuh"

template <typename F>
struct chunk_loader : row_maker<F> {
    using base = layer_block<F>;
    using base::p, base::l, base::c, base::warp, base::lane, base::dtype, base::element_bytes, base::warps,
        base::row, base::input;

    METHOD static void start_copy(char *to, const char *from) {
        if constexpr (F::IS_LEAN)
            cp_async<true>(shared_address(to), from, true);
        else
            *(uint4 *)to = *(const uint4 *)from;
    }

    // By a warp, from a record.
    METHOD void copy_run(char *to, const char *from, int bytes) const {
#pragma unroll 1
        for (int at = 16 * lane; at < bytes; at += 16 * 32)
            start_copy(to + at, from + at);
    }

    METHOD rapt_part part_at(int offset) const {
        return (rapt_part)((offset >= l.key_bytes) + (offset >= 2 * l.key_bytes));
    }

    // By a warp, element by element.
    METHOD void gather_input(int token) const {
#pragma unroll 4
        for (int at = element_bytes() * lane; at < l.input_bytes; at += element_bytes() * 32) {
            const rapt_part part = part_at(at);
            const int index = (int)((unsigned)(at - part * l.key_bytes) / element_bytes());
            const rapt_strided from =
                F::IS_LEAN || token < 0
                    ? rapt_pooled_history(&p.conv, c.x.r.source, rapt_first_channel(&p, c.head, part),
                                          -1 - token)
                    : rapt_strided{(char *)rapt_part_at(&p, &c.x.r, token, c.head, part), element_bytes()};
            raw_element x;
            x.load(from.data + index * from.step, dtype(), 0, from.data && index < rapt_part_size(&p, part));
            x.store(input(token) + at, dtype());
        }
    }

    METHOD void copy_input(int token, const char *record) const {
        if (token < 0 && c.x.past.has_record) {
            copy_run(input(token), rapt_recorded_history(&l, (char *)record, &c.x.past, -1 - token),
                     l.input_bytes);
        } else if (token < 0 || !F::IS_LEAN) {
            gather_input(token);
        } else {
#pragma unroll 1
            for (int at = 16 * lane; at < l.input_bytes; at += 16 * 32)
                start_copy(input(token) + at, rapt_part_at(&p, &c.x.r, token, c.head, part_at(at)) +
                                                  (at - part_at(at) * l.key_bytes));
        }
    }

    // The source's history is copied once, with the first chunk, since a checkpoint may overwrite it.
    METHOD void start_copies() const {
        const rapt_chunk &w = c.chunk;
        const char *record = rapt_record_at(&p, c.x.r.source, c.head.of_values);
        const int ages = rapt_max(p.conv.width - 1, 0),
                  first = w.first ? rapt_max(w.tokens.begin - ages, 0) : -ages;
#pragma unroll 1
        for (int token = first + this->warp_from_end(); token < w.tokens.end; token += warps())
            copy_input(token, record);
#pragma unroll 1
        for (int i = warp; i < w.stored; i += warps())
            copy_run(row(i), record + l.rows_at + rapt_nth_bit(c.x.past.rows, w.first + i) * l.row_bytes,
                     l.row_bytes);
    }

    // By the block, which must then wait. Of four warps, three take a part each and one the gates.
    METHOD void load_chunk() const {
        const rapt_range tokens = c.chunk.tokens;
        const rapt_part part = (rapt_part)(warp % 4);
        const int count = tokens.end - tokens.begin;
        const bool has_part = part < RAPT_TOKEN_PARTS && warp / 4 < count;
        start_copies();
        if (part == RAPT_TOKEN_PARTS && count)
            this->take_gates(c.x.r.index, c.x.r.start + tokens.begin, count, c.head.of_values, c.chunk.stored);
        const int size = !has_part ? 0 : part == RAPT_VALUE_PART ? p.dim_v : F::DIM;
#pragma unroll 1
        for (int first = 0; first < rapt_max(size, 1); first += 128) {
            const int channel = first + QUAD * lane;
            filter<F::DTYPE> f = {};
            if (has_part && p.conv.width)
                f.load(p.conv, rapt_first_channel(&p, c.head, part) + channel,
                       rapt_part_size(&p, part) - channel);
            if (!first) {
                cp_async_commit(), cp_async_wait<0>();
                __syncthreads(); // all wait for every warp's copies
            }
#pragma unroll 1
            for (int i = warp / 4; has_part && i < count; i += warps() / 4) {
                float4 x[RAPT_MAX_CONV_WIDTH] = {};
#pragma unroll
                for (int age = 0, at = tokens.begin + i; age < RAPT_MAX_CONV_WIDTH;
                     age++, at = rapt_token_before(c.x.tree, at))
                    if (this->has_element(part, channel) && age < rapt_max(p.conv.width, 1))
                        x[age] = quad_at(input(at) + part * l.key_bytes, dtype(), channel);
                this->take_part(i, c.chunk.stored + i, part, first, f, x);
            }
        }
    }
};
