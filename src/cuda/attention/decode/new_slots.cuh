// The slots that a call appends to, where the decode kernel does that itself and sequences may share pages.
//
// No block may wait for another. So each keeps a hash table of all the batch's new slots, and looks up the keys
// that it reads. If one is another sequence's to write, the block appends that sequence's keys too, which gives
// the same bytes, and starts its split again. Of several tokens for one slot, only the last is stored.
#pragma once

#include "cuda/attention/decode/params.cuh"
#include "cuda/cache/pages.cuh"

struct new_slots {
    const decode_params &d;
    char *memory;

    // The slot's number plus 1, or 0 if there is none; and its writer: a sequence times max_q_len, plus a
    // token.
    METHOD uint2 *table() const { return (uint2 *)(memory + d.new_slots_at); }
    METHOD unsigned tag_of(cache_slot slot) const {
        return slot.page * d.a.p.cache.page_size + slot.offset + 1;
    }
    METHOD unsigned first_probe(unsigned tag) const { return tag * 0x9e3779b1u >> (32 - d.new_slots_log2); }
    METHOD unsigned next_probe(unsigned at) const { return (at + 1) & ((1 << d.new_slots_log2) - 1); }

    // Behind the table, 16 bits for each entry. A page whose bit is clear has no new slot, and most have none.
    METHOD uint16_t *page_bits() const { return (uint16_t *)(table() + (1 << d.new_slots_log2)); }
    METHOD unsigned bit_of(cache_slot slot) const { return slot.page * 0x9e3779b1u >> (28 - d.new_slots_log2); }

    // By the block.
    METHOD void clear() const {
#pragma unroll 1
        for (int i = (int)threadIdx.x; i < 1 << d.new_slots_log2; i += (int)blockDim.x)
            table()[i] = {}, page_bits()[i] = 0;
        __syncthreads(); // the writers wait for that
    }

    METHOD void prefetch() const {
        const rapt_attention &p = d.a.p;
        const bool exists = (int)threadIdx.x < p.batch;
        prefetch_line(p.lengths.data + threadIdx.x * p.lengths.row, exists && p.lengths.width);
        prefetch_line(p.queries.offsets.data + threadIdx.x * p.queries.offsets.row,
                      exists && p.queries.offsets.width);
    }

    // By the block, but for the scheduler's warp if there is another. Bad values are the scheduler's to find.
    // The votes keep each warp whole.
    METHOD void fill() const {
        const rapt_attention &p = d.a.p;
        const int step = rapt_max((int)blockDim.x - 32, 32), own = 32 * fresh_warp();
#pragma unroll 1
        for (int first = own; own < step && first < p.batch * p.max_q_len; first += step) {
            const int writer = rapt_min(first + lane_id(), p.batch * p.max_q_len - 1);
            const int b = rapt_divide(writer, d.by_tokens), token = writer - b * p.max_q_len;
            const rapt_indices &offsets = p.queries.offsets;
            int stored = p.length, upper = 0, begin = 0, end = p.max_q_len, unused = 0;
            load_words(stored, upper, p.lengths.data + b * p.lengths.row, p.lengths.width);
            load_words(begin, unused, offsets.data + b * offsets.row, rapt_min(offsets.width, 4));
            load_words(end, unused, offsets.data + (b + 1) * offsets.row, rapt_min(offsets.width, 4));
            const bool is_new = (writer == first + lane_id()) & !upper & (stored >= 0) &
                                (stored < p.capacity - token) & (token < end - begin);
            const cache_slot slot = find_slot(d.a, b, stored + token, is_new);
            const unsigned tag = tag_of(slot);
            bool is_left = is_new && !is_bad(d.a, slot);
            if (is_left)
                atomicOr((unsigned *)page_bits() + bit_of(slot) / 32, 1u << bit_of(slot) % 32);
#pragma unroll 1
            for (unsigned at = first_probe(tag); __any_sync(FULL_WARP, is_left); at = next_probe(at)) {
                const unsigned held = is_left ? atomicCAS(&table()[at].x, 0, tag) : ~0u;
                if (!held || (is_left && held == tag))
                    atomicMax(&table()[at].y, writer), is_left = false;
            }
        }
    }

    // The slot's writer, if it has one and that is not the sequence's own `token`; otherwise -1.
    METHOD int other_writer(cache_slot slot, int sequence, int token) const {
        const unsigned tag = tag_of(slot);
        uint2 entry;
#pragma unroll 1
        for (unsigned at = first_probe(tag); entry = table()[at], entry.x && entry.x != tag;)
            at = next_probe(at);
        const bool is_own = token >= 0 && (int)entry.y == sequence * d.a.p.max_q_len + token;
        return slot.offset >= 0 && entry.x && !is_own ? (int)entry.y : -1;
    }

    // By a warp, for keys of the sequence that it reads. Widens `needed` to the sequences that write them in
    // its place.
    METHOD void note_writers(rapt_range *needed, cache_slot slot, const rapt_sequence &s, int key) const {
        if (!d.new_slots_at || !needed ||
            !__any_sync(FULL_WARP, page_bits()[bit_of(slot) / 16] >> bit_of(slot) % 16 & 1))
            return;
        const int writer = other_writer(slot, s.index, key - s.new_position),
                  sequence = rapt_divide(writer, d.by_tokens);
        if (writer >= 0)
            atomicMin(&needed->begin, sequence), atomicMax(&needed->end, sequence + 1);
        __syncwarp(); // orders nothing: it tells the compiler that the warp is whole again
    }
};
