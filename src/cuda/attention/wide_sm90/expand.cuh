// The loaders for rows that bfloat16 holds exactly: FP8 whose scales are powers of two, perhaps with a rope
// cache for its last panel, and NVFP4. The codes come through registers, so the other roles see a cache in
// bfloat16.
//
// A batch is one part of eight rows. Four lanes share a row, and each of their loads is 64 bytes of it.
#pragma once

#include "cuda/attention/wide_sm90/loader.cuh"
#include "cuda/cache/unpack.cuh"

template <typename F>
struct expanding_warp : loader_warp<F> {
    using base = loader_warp<F>;
    using base::w, base::shared, base::warp, base::at;
    using codes = typename F::codes;
    static constexpr int PART_BYTES = codes::bytes(F::PART_COLUMNS), VECTORS = PART_BYTES / 64,
                         CHUNKS = 16 / codes::BITS; // that a vector becomes
    static constexpr bool HAS_POWERS = codes::BITS == 8;

    // The batch that is on its way. Of powers, a lane has the scale of one vector; otherwise its own two of
    // each.
    uint4 x[VECTORS];
    uint32_t scales[HAS_POWERS ? 1 : VECTORS];

    METHOD bool has_tail() const { return HAS_POWERS && w.a.p.keys_are_values; }
    METHOD static int piece() { return fresh_lane() / 8; }

    // Lane l has the slot of the warp's key l % 16.
    METHOD static cache_slot slot_in(cache_slot slots, int batch) {
        const int from = batch % 2 * 8 + fresh_lane() % 8;
        return {__shfl_sync(FULL_WARP, slots.page, from), 0, __shfl_sync(FULL_WARP, slots.offset, from)};
    }

    METHOD void start_scales(cache_slot slot, int kv_head, int part) {
        const rapt_scales &of_rows = w.a.p.cache.v.scales;
        const char *row = slot_address(of_rows.rows, slot, kv_head);
        if constexpr (HAS_POWERS) {
            const int group = VECTORS * part + piece();
            scales[0] =
                load_byte(row + group * of_rows.step, row && RAPT_LATENT_GROUP * group < w.a.value_columns);
        } else {
#pragma unroll
            for (int i = 0; i < VECTORS; i++)
                scales[i] = 0, load_element(scales[i], row + 16 * part + 8 * i + 2 * piece(), row ? 2 : 0);
        }
    }

    // Where the lane's vectors of a batch begin, and how many of them there are.
    struct source {
        const char *first;
        int vectors;

        METHOD uint4 load(int i) const { return load_vector(first + 64 * i, i < vectors); }
    };

    METHOD source source_of(cache_slot slot, int kv_head, int part) const {
        return {slot_address(w.a.p.cache.v, slot, kv_head) + part * PART_BYTES + 16 * piece(),
                slot.offset < 0 ? 0 : VECTORS - (part && has_tail())};
    }

    // Stores the batch that has come, and in its place starts the next, which is in `slot`.
    METHOD void expand(int batch, cache_slot slot, int kv_head) {
        const int lane = fresh_lane(), next_part = (batch + 1) / 2 % 2;
        const uint32_t to = this->template rows_in<F::PART_COLUMNS>(at.index) + batch % 2 * F::GROUP_BYTES +
                            chunk_offset<8>(lane % 8, CHUNKS * (lane / 8));
        uint32_t by[VECTORS];
#pragma unroll
        for (int i = 0; i < VECTORS; i++)
            by[i] = HAS_POWERS ? __shfl_sync(FULL_WARP, power_pair(scales[0]), lane % 8 + 8 * i)
                               : operand_scales(scales[HAS_POWERS ? 0 : i]);
        start_scales(slot, kv_head, next_part);
        const source next = source_of(slot, kv_head, next_part);
#pragma unroll
        for (int i = 0; i < VECTORS; i++) {
            const uint32_t words[4] = {x[i].x, x[i].y, x[i].z, x[i].w};
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk++) {
                const uint4 pairs =
                    HAS_POWERS
                        ? scaled_octet(words + 2 * chunk % 4, by[i])
                        : scaled_octet<true>(words[chunk], __byte_perm(by[i], 0, chunk < 2 ? 0x1010 : 0x3232));
                if (i + 1 < VECTORS || batch < 2 || !has_tail())
                    store_shared((to ^ 16 * chunk) + i * (CHUNKS / 2) * PANEL_BYTES, pairs);
            }
            x[i] = next.load(i);
        }
    }

    // The last panel of the second part, from rows in 16 bits.
    METHOD void gather_tail(const char *row) const {
        gather_rows<8, PANEL_COLUMNS, 16, 2, F::GROUP_BYTES>(
            this->template rows_in<F::PART_COLUMNS>(at.index) + 3 * PANEL_BYTES, 0, row, PANEL_COLUMNS);
    }

    METHOD void load_queries(const job &j) {
        const rapt_attention &p = w.a.p;
        const int index = 16 * warp + fresh_lane() % 16;
        const rapt_entry_row row = row_of(w, j, index);
        const char *main = index < j.rows ? rapt_row_in(&p.qv, row) : nullptr;
        this->fill(false, [&](int part) {
            const char *own = main ? main + 2 * part * F::PART_COLUMNS : nullptr;
            gather_rows<8, F::PART_COLUMNS - PANEL_COLUMNS, 16, 2, F::GROUP_BYTES>(
                this->template rows_in<F::PART_COLUMNS>(at.index), 0, own, F::PART_COLUMNS);
            gather_tail(!own                 ? nullptr
                        : part && has_tail() ? rapt_row_in(&p.q, row)
                                             : own + 2 * (F::PART_COLUMNS - PANEL_COLUMNS));
            return true;
        });
    }

    // Into L2. The upper lanes take the second half of a row, and its tail.
    METHOD void prefetch(cache_slot slot, int kv_head) const {
        const rapt_cache &c = w.a.p.cache;
        const bool is_upper = thread_id() & 16, exists = slot.offset >= 0;
        const char *row = slot_address(c.v, slot, kv_head) + is_upper * PART_BYTES;
#pragma unroll
        for (int byte = 0; byte < PART_BYTES; byte += 128)
            prefetch_line(row + byte, exists);
        prefetch_line(slot_address(is_upper ? c.k.rows : c.v.scales.rows, slot, kv_head),
                      exists && (!is_upper || has_tail()));
    }

    // A tile's entries are read three tiles ahead, and its page ids two.
    struct lookahead {
        pending_entry entry;
        cache_slot pending, next;
    };

    METHOD int index_in(const job &j, int tile) const {
        return j.first_key + tile * KEYS + 16 * warp + thread_id() % 16;
    }

    // Before the tile's turn.
    METHOD void advance(job &j, lookahead &ahead, int tile) const {
        const attention_params &a = w.a;
        if (!check_slot(a, j.e.s.index, ahead.pending))
            j.poisoned = 1;
        ahead.next = settled(a, ahead.pending);
        const int key =
            check_entry(a, j.e.s.index, j.choice, ahead.entry, index_in(j, tile + 2), [&] { j.poisoned = 1; });
        ahead.pending = find_slot(a, j.e.s.row, j.e.s.k_start + key, key >= 0);
        ahead.entry = find_entry(a.p, j.choice, index_in(j, tile + 3), tile + 3 < j.tiles);
        prefetch(ahead.next, j.kv_head);
    }

    METHOD void load(job &j) {
        lookahead ahead = {find_entry(w.a.p, j.choice, index_in(j, 0), true), {0, 0, -1}};
        this->prefetch_queries(j);
        advance(j, ahead, -2);
        load_queries(j);
        advance(j, ahead, -1);
        const cache_slot slot = slot_in(ahead.next, 0);
        const source first = source_of(slot, j.kv_head, 0);
        start_scales(slot, j.kv_head, 0);
#pragma unroll
        for (int i = 0; i < VECTORS; i++)
            x[i] = first.load(i);
#pragma unroll 1
        for (int tile = 0; __any_sync(FULL_WARP, tile < j.tiles); tile++) {
            const cache_slot slots = ahead.next;
            advance(j, ahead, tile);
            load_tile(j, slots, ahead.next);
        }
    }

    METHOD void load_tile(const job &j, cache_slot slots, cache_slot next) {
        this->fill(false, [&](int part) {
            const unsigned holes = __ballot_sync(FULL_WARP, slots.offset < 0);
            if (part == 0 && elect_one())
                shared.holes[at.index][warp] = (uint16_t)holes;
            if (part && has_tail())
                gather_tail(slot_address(w.a.p.cache.k, slots, j.kv_head));
#pragma unroll 1
            for (int batch = 2 * part; batch < 2 * part + 2; batch++)
                expand(batch, slot_in(batch < 3 ? slots : next, batch + 1), j.kv_head);
            fence_async_proxy();
            return part && has_tail();
        });
    }

    METHOD void run() {
        this->for_each_job([&](job &j) { load(j); });
    }
};
