// A math warp's copies of K and V. They run one step ahead of its arithmetic, across pieces, and the page ids
// one more. In a step each crew takes one tile of the piece, if there is one left for it.
#pragma once

#include "cuda/decode/append.cuh"

template <typename F>
struct key_loader {
    static constexpr int KEYS = F::KEYS, OWN_KEYS = KEYS / F::CREW;

    const decode_params &d;
    const control &c;
    const int crew, first_row; // lane l finds row first_row + l of each tile
    rapt_piece piece;
    int tile = RAPT_MAX_SIZE, kv_head = 0; // the tile is past the piece's end where there is none for this crew
    cache_slot slot = {0, -1};

    // The first step is found by advance().
    METHOD key_loader(const decode_params &params, const control &shared, int warp, rapt_piece start)
        : d(params), c(shared), crew(warp / F::CREW), first_row(warp % F::CREW * OWN_KEYS), piece(start) {}

    // False after the last step.
    METHOD bool advance() {
        tile += math_warps() / F::CREW;
        if (tile - crew >= piece.end) {
            tile = RAPT_MAX_SIZE;
            if (!next_piece(d, c, piece))
                return false;
            tile = piece.begin + crew;
            kv_head = rows_of(d, c.works[piece.work], piece.unit).kv_head;
        }
        find();
        return true;
    }

    METHOD void find() {
        const rapt_decode_work &w = c.works[piece.work];
        const int first_key = w.keys.begin + tile * KEYS, key = first_key + first_row + lane_id();
        bool wanted = tile < piece.end && lane_id() < OWN_KEYS && key < w.keys.end;
        if (d.a.p.tree.width && first_key + KEYS > w.s.k_len - w.s.q_len)
            wanted &= rapt_tree_shows(w.s.k_len - w.s.q_len, tree_of_sequence(d.a.p, w.s), key);
        slot = find_slot(d.a, w.s.row, w.s.k_start + key, wanted);
    }

    // Only asks L2 for the step's rows, and so is harmless if the indices are out of date.
    METHOD void prefetch() const {
        const rapt_cache &cache = d.a.p.cache;
        if (slot.offset < 0 || slot.page < 0 || slot.page >= cache.pages)
            return;
        prefetch_row(slot_address(cache.k, slot, kv_head), cache.dim * F::ELEMENT_BYTES, d.knob & 3);
        if (!cache.latent)
            prefetch_row(slot_address(cache.v, slot, kv_head), cache.dim_v * F::ELEMENT_BYTES, d.knob & 3);
    }

    // Rows without an address become zeros, and those in `skipped` are left alone.
    METHOD void copy_rows(uint32_t stage, unsigned skipped) const {
        const rapt_cache &cache = d.a.p.cache;
        const char *my_k = slot_address(cache.k, slot, kv_head), *my_v = slot_address(cache.v, slot, kv_head);
        const int k_bytes = cache.dim * F::ELEMENT_BYTES, v_bytes = cache.dim_v * F::ELEMENT_BYTES;
#pragma unroll
        for (int i = 0; i < OWN_KEYS; i += 4) {
            const int row = i + lane_id() / 8;
            const char *k = pointer_of_lane(my_k, row), *v = F::LATENT ? nullptr : pointer_of_lane(my_v, row);
            const uint32_t to = stage + first_row * PANEL_ROW_BYTES + chunk_offset<KEYS>(row, lane_id() % 8);
#pragma unroll
            for (int first = 0; first < F::CHUNKS; first += 8) {
                const int chunk = first + lane_id() % 8;
                const bool is_value = !F::LATENT && first + 8 > F::K_CHUNKS && chunk >= F::K_CHUNKS;
                const int at = 16 * (chunk - (is_value ? F::K_CHUNKS : 0));
                copy_async_unless(skipped >> row & 1, to + first / 8 * KEYS * PANEL_ROW_BYTES,
                                  (is_value ? v : k) + at, k && at < (is_value ? v_bytes : k_bytes));
            }
        }
    }

    METHOD void take_new_row(uint32_t stage, int row, new_token t) const {
        make_new_row<F>(d.a.p, t, kv_head, [&](bool is_value, int index, auto bits) {
            const int at = index * (int)sizeof bits + (is_value ? 16 * F::K_CHUNKS : 0);
            store_shared(stage + chunk_offset<KEYS>(row, at / 16) + at % 16, bits);
        });
    }

    // Starts the step's copies, as one group even if there are none. Returns false if one of their pages is
    // bad.
    METHOD bool load(uint32_t stage) {
        bool legal = true;
        if (tile < piece.end) {
            legal = __all_sync(FULL_WARP, check_slot(d.a, c.first_sequence + piece.work, slot));
            const int token = d.fused_tokens && slot.offset >= 0 ? token_in(c, slot_number(d.a, slot)) : -1;
            unsigned new_rows = __ballot_sync(FULL_WARP, token >= 0);
            copy_rows(stage, new_rows);
#pragma unroll 1
            for (; new_rows; new_rows &= new_rows - 1) {
                const int row = __ffs((int)new_rows) - 1;
                take_new_row(stage, first_row + row, c.new_tokens[__shfl_sync(FULL_WARP, token, row)]);
            }
        }
        commit_copies();
        advance();
        return legal;
    }
};
