// A math warp's copies of K and V. In a step each crew takes one tile of a piece, if there is one left for it.
// The copies run a step ahead of the arithmetic, across pieces, and the page ids two steps ahead of the copies.
// The ids too come by asynchronous copies: the compiler would have the warp wait for a load long before its
// use.
#pragma once

#include "cuda/decode/append.cuh"
#include "cuda/decode/tiles.cuh"

// What a lane copies in a step.
struct alignas(16) step_row {
    cache_slot slot;
    int kv_head; // negative: the crew has no tile in this step
};

template <typename F>
struct key_loader {
    static constexpr int KEYS = F::KEYS, OWN_KEYS = KEYS / F::CREW;

    const decode_params &d;
    const control &c;
    step_row *steps;           // [STAGES][OWN_KEYS], in shared memory
    const int crew, first_row; // lane l finds row first_row + l of each tile
    rapt_piece piece = {};
    // Of the last step's tile and of its piece's end. The crew has no tile if the first is not below the
    // second.
    int position = 0, end = 0;
    int row = 0, kv_head = 0;
    bool is_done = false;
    unsigned works = 0; // a byte for each stage's step: its index in the window

    METHOD key_loader(const decode_params &params, const control &shared, char *memory, int warp)
        : d(params), c(shared), steps((step_row *)(memory + warp * F::STEP_BYTES)), crew(warp / F::CREW),
          first_row(warp % F::CREW * OWN_KEYS) {}

    // Lanes without a row of their own mirror another's.
    METHOD int own_row() const { return lane_id() % OWN_KEYS; }
    METHOD int own_position() const { return position + first_row + own_row(); }
    METHOD step_row &step(int stage) const { return steps[stage * OWN_KEYS + own_row()]; }

    METHOD void enter_piece() {
        position = end = 0;
        is_done = is_done || !next_piece(d, c, piece);
        if (is_done)
            return;
        const rapt_decode_work &w = c.works[piece.work];
        position = w.s.k_start + w.keys.begin + (piece.begin + crew) * KEYS;
        end = w.s.k_start + rapt_min(w.keys.begin + piece.end * KEYS, w.keys.end);
        row = w.s.row;
        kv_head = rows_of(d, w, piece.unit).kv_head;
    }

    // Moves on a step, which will go to `stage`. Returns whether this lane's key is to be read.
    METHOD bool advance(int stage) {
        position += d.step_keys;
        if (position - crew * KEYS >= end)
            enter_piece();
        works = __byte_perm(works, piece.work, stage ? 0x40 : 0x14);
        bool wanted = own_position() < end;
        if (d.a.p.tree.width && position < end) {
            const rapt_sequence &s = c.works[piece.work].s;
            const int start = s.k_start + rapt_tree_start(&d.a.p, &s);
            if (position + KEYS > start)
                wanted &= rapt_tree_shows(start, tree_of_sequence(d.a.p, s), own_position());
        }
        return wanted;
    }

    // Finds the first two steps. An early pass leaves it to a later one to report a bad page.
    METHOD void begin(rapt_piece start, sighting (&seen)[STAGES], bool is_early) {
        struct {
            int row, position, kv_head;
            bool wanted;
        } found[STAGES] = {};
        piece = start;
#pragma unroll 1
        for (int stage = 0; stage < STAGES; stage++) {
            const bool wanted = advance(stage);
            found[0] = found[1];
            found[1] = {row, own_position(), position < end ? kv_head : -1, wanted};
        }
#pragma unroll
        for (int stage = 0; stage < STAGES; stage++) {
            const auto &x = found[stage];
            seen[stage] = {find_slot(d.a, x.row, x.position, x.wanted), x.row, x.position};
        }
#pragma unroll
        for (int stage = 0; stage < STAGES; stage++)
            if (lane_id() < OWN_KEYS)
                step(stage) = {is_early && is_bad(d.a, seen[stage].slot) ? cache_slot{0, 0, -1}
                                                                         : seen[stage].slot,
                               found[stage].kv_head};
        __syncwarp(); // the mirroring lanes wait for the rows
    }

    // Starts to find the step after next.
    METHOD void find(int stage) {
        const rapt_indices &table = d.a.p.table;
        const bool wanted = !is_done && advance(stage);
        const int column = rapt_divide(own_position(), d.a.page_size);
        step_row &x = step(stage);
        __syncwarp(); // a row's writer waits for the lane that mirrors it
        if (lane_id() >= OWN_KEYS)
            return;
        *(int2 *)&x.slot.offset = {wanted ? own_position() - column * d.a.p.cache.page_size : -1,
                                   position < end ? kv_head : -1};
        if (!wanted)
            return;
        const char *entry = table_entry(table, row, column);
        if (table.width)
            copy_word_async(shared_address(&x.slot.page), entry);
        else
            x.slot.page = row;
        if (table.width == 8)
            copy_word_async(shared_address(&x.slot.upper), entry + 4);
        else
            x.slot.upper = 0;
    }

    // Only asks L2 for the step's rows, and so is harmless if the indices are out of date.
    METHOD void prefetch(int stage) const {
        const rapt_cache &cache = d.a.p.cache;
        const step_row x = step(stage);
        if (x.slot.offset < 0 || lane_id() >= OWN_KEYS)
            return;
        prefetch_row(slot_address(cache.k, x.slot, x.kv_head), cache.dim * F::ELEMENT_BYTES);
        if (!cache.latent)
            prefetch_row(slot_address(cache.v, x.slot, x.kv_head), cache.dim_v * F::ELEMENT_BYTES);
    }

    METHOD bool load_with_care(uint32_t tile, step_row x, int work, int token) const {
        const bool legal = __all_sync(FULL_WARP, check_slot(d.a, c.first_sequence + work, x.slot));
        const bool is_new = token >= 0 && x.slot.offset >= 0, is_as_given = !F::IS_FP8 && !d.a.p.rotary.pairs;
        const unsigned new_rows = is_as_given ? 0 : __ballot_sync(FULL_WARP, is_new && lane_id() < OWN_KEYS);
        // Before the copies, or these loads would queue behind them.
#pragma unroll 1
        for (unsigned left = new_rows; left; left &= left - 1) {
            const int r = __ffs((int)left) - 1;
            make_new_row<F>(d.a.p, c.new_tokens, __shfl_sync(FULL_WARP, token, r), x.kv_head,
                            [&](bool is_value, int index, auto bits) {
                                const int at = index * (int)sizeof bits + (is_value ? 16 * F::K_CHUNKS : 0);
                                store_shared(tile + chunk_offset<KEYS>(first_row + r, at / 16) + at % 16, bits);
                            });
        }
        const auto source = [&](const rapt_view &side, bool is_value) {
            return is_new ? given_row(d.a.p, c.new_tokens, token, x.kv_head, is_value)
                          : slot_address(side, x.slot, x.kv_head);
        };
        copy_rows<F, false>(d.a.p.cache, tile, first_row, source(d.a.p.cache.k, false),
                            source(d.a.p.cache.v, true), new_rows);
        return legal;
    }

    // Starts a step's copies, as one group even if there are none. The stage's last group must have landed.
    // Returns false if one of the pages is bad.
    METHOD bool load(uint32_t ring, int stage) {
        const uint32_t tile = ring + stage * F::STAGE_BYTES;
        const step_row x = step(stage);
        bool legal = true;
        if (x.kv_head >= 0) {
            const int token = d.fused_tokens && x.slot.offset >= 0 ? token_in(c, slot_number(d.a, x.slot)) : -1;
            if (__all_sync(FULL_WARP, x.slot.offset >= 0 && token < 0 && !is_bad(d.a, x.slot)) && d.fills_rows)
                copy_rows<F, true>(d.a.p.cache, tile, first_row, slot_address(d.a.p.cache.k, x.slot, x.kv_head),
                                   slot_address(d.a.p.cache.v, x.slot, x.kv_head));
            else
                legal = load_with_care(tile, x, works >> 8 * stage & 0xff, token);
        }
        find(stage);
        commit_copies();
        return legal;
    }
};
