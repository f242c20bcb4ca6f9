// Storing a chunk's checkpoints and the request's destination.
#pragma once

#include "cuda/recurrent/layer/layout.cuh"

template <typename F>
struct chunk_saver : layer_block<F> {
    using base = layer_block<F>;
    using base::p, base::l, base::c, base::lane, base::warps;

    METHOD void store_run(char *to, const char *from, int bytes) const {
#pragma unroll 1
        for (int at = 16 * lane; at < bytes; at += 16 * 32)
            *(uint4 *)(to + at) = *(const uint4 *)(from + at);
    }

    // Each byte of a record has one writer, so of two saves to one slot the later stays.
    METHOD void save_record(int slot, const rapt_save &save) const {
        const rapt_layer_request &x = c.x;
        char *record = rapt_record_at(&p, slot, c.head.of_values);
        const bool is_in_place = rapt_is_in_place(&p, &x, slot);
        const int unmoved = is_in_place ? rapt_unmoved_rows(&x, &c.chunk) : 0, turn = this->warp_from_end();
#pragma unroll 1
        for (int i = unmoved + turn; i < rapt_count_bits(save.rows); i += warps())
            store_run(record + l.rows_at + i * l.row_bytes, this->row(rapt_nth_bit(save.rows, i)), l.row_bytes);
#pragma unroll 1
        for (int i = (turn + 1) & (warps() - 1); i < rapt_saved_inputs(&p, &save); i += warps()) {
            const int token = rapt_saved_input(&p, &x, &save, i), in_ring = rapt_in_ring(&l, x.past.oldest + i);
            if (!is_in_place || !rapt_input_is_unmoved(&x, token, in_ring))
                store_run(rapt_ring_input(&l, record, in_ring), this->input(token), l.input_bytes);
        }
        if (turn == 1 && lane == 0)
            *(rapt_record_header *)record = rapt_header_of(&l, &x, &save);
    }

    // Records are stored with the last columns, when nothing reads the source's any more.
    template <typename State>
    METHOD void save_slots(State &state, int first_column, bool has_folded) const {
        const rapt_chunk &w = c.chunk;
        const rapt_request &r = c.x.r;
        const int count = w.tokens.end - w.tokens.begin;
        const int own = lane < count ? (int)rapt_checkpoint(&p, r.index, r.start + w.tokens.begin + lane)
                        : lane == count && w.is_last ? r.destination
                                                     : -1;
#pragma unroll 1
        for (unsigned left = __ballot_sync(FULL_WARP, own >= 0); left; left &= left - 1) {
            const int index = __ffs((int)left) - 1, slot = __shfl_sync(FULL_WARP, own, index),
                      token = w.tokens.begin + index;
            if (has_folded || slot != r.source)
                state.store(slot, c.head.of_values, first_column);
            if (rapt_has_recent(&p) && first_column + this->d.columns >= p.dim_v)
                save_record(slot,
                            token < w.tokens.end ? rapt_save_after(&c.x, &w, token) : rapt_last_save(&c.x, &w));
        }
    }
};
