// The four loader warps. Each fills 16 rows of every slot, and the first is the scheduler too.
#pragma once

#include "cuda/attention/wide_sm90/scheduler.cuh"
#include "cuda/cache/dequantise_tile.cuh"
#include "cuda/cache/pages.cuh"
#include "cuda/cache/token_scales.cuh"

// A token's largest scale becomes at most its format's MAX_FACTOR. One that is so many times smaller still
// loses no bits.
constexpr float BENIGN_SPREAD = 256;

// In which a token with this largest scale is widened.
template <typename F>
DEVICE float unit_for(float largest) {
    return key_units::round_up(fminf(fmaxf(largest, LEAST_SCALE), FLT_MAX) / F::MAX_FACTOR);
}

// Only a group of zeros has a scale that is too large for its token's unit.
template <typename F>
DEVICE float factor_for(float scale, float inverse_unit) {
    return scale * (fabsf(scale * inverse_unit) > F::MAX_FACTOR ? 0 : inverse_unit);
}

template <typename F>
struct loader_warp {
    static constexpr int SPAN = 128; // channels, of which the usual groups are a multiple

    const wide_params &w;
    shared_memory<F> &shared;
    const int warp;
    pipeline_state<F::SLOTS> at;
    int rope = 0;

    unsigned landings = 0;

    // The warp's two groups of rows in a slot, or in a rope panel.
    template <int COLUMNS>
    METHOD uint32_t rows_in(int slot) const {
        return shared_address(COLUMNS == PANEL_COLUMNS ? shared.ropes[rope] : shared.slots[slot]) +
               warp * 2 * TILE_BYTES<8, COLUMNS>;
    }

    // Lane l gives the address of row l % 16, or null. The rest of a row has `bytes`.
    template <typename Format, int COLUMNS>
    METHOD void gather(const char *row, int bytes) const {
        const uint32_t to =
            rows_in<COLUMNS>(at.index) + Format::IS_QUANTISED * LANDING_PANEL<COLUMNS> * PANEL_BYTES;
        gather_rows<8, Format::bytes(COLUMNS) / 2, 16, 2, TILE_BYTES<8, COLUMNS>>(to, 0, row, bytes / 2);
    }

    template <typename Format>
    METHOD void gather_part(const char *row, int dim, int part) const {
        constexpr int BYTES = Format::bytes(F::PART_COLUMNS);
        gather<Format, F::PART_COLUMNS>(row ? row + part * BYTES : nullptr, Format::bytes(dim) - part * BYTES);
    }

    // The barrier of a slot's copies. For codes that is the warp's own.
    METHOD uint64_t *landed(bool has_codes) const {
        return has_codes ? &shared.landed[warp] : &shared.slot_pipeline.full[at.index];
    }

    // Some channels of a token's row, and their scales.
    struct scaled_row {
        const rapt_scales &scales;
        char *row; // or null
        int first_channel, channels;

        METHOD float of_step(int step) const {
            return row && RAPT_SCALE_STEP * step < channels
                       ? *(const float *)rapt_scale_at(&scales, row, first_channel + RAPT_SCALE_STEP * step)
                       : 0;
        }
    };

    // What a lane reads of its token before the tile's copies start, so as not to wait behind them: the scales
    // of the two spans of its part, and the first elements.
    struct token_preview {
        uint32_t scales[F::PART_COLUMNS / SPAN], elements;
    };

    METHOD token_preview preview(int kv_head, cache_slot slot, bool is_v) const {
        const rapt_cache &c = w.a.p.cache;
        const rapt_scales &scales = is_v ? c.v.scales : c.k.scales;
        token_preview x = {};
        if (!F::IS_QUANTISED || !scales.width)
            return x;
        char *row = rapt_at(&scales.rows, slot.page, slot.offset, kv_head);
#pragma unroll
        for (int i = 0; i < F::PART_COLUMNS / SPAN; i++) {
            const int column = thread_id() / 16 % 2 * F::PART_COLUMNS + i * SPAN;
            load_element(x.scales[i], rapt_scale_at(&scales, row, column),
                         slot.offset >= 0 && column < (is_v ? w.a.value_columns : c.dim) ? 4 : 0);
        }
        load_element(x.elements, rapt_at(is_v ? &c.v.rows : &c.k.rows, slot.page, slot.offset, kv_head),
                     slot.offset >= 0 ? 4 : 0);
        return x;
    }

    // Of the lane's token, whose other part the lane 16 away has. Both blocks of a cluster must agree, and each
    // may hold only a part, so any search for zeros reads the cache itself.
    template <typename Data>
    METHOD static float unit_of_token(const token_preview &x, const scaled_row &own, int dim, Data data) {
        float least = INFINITY, most = 0;
        const auto see = [&](float scale) {
            most = fmaxf(most, fabsf(scale)), least = scale != 0 ? fminf(least, fabsf(scale)) : least;
        };
        for (const uint32_t bits : x.scales)
            see(__uint_as_float(bits));
#pragma unroll 2
        for (int step = 0; own.scales.width % SPAN && step < F::PART_COLUMNS / RAPT_SCALE_STEP; step++)
            see(own.of_step(step));
        most = fmaxf(most, __shfl_xor_sync(FULL_WARP, most, 16));
        least = fminf(least, __shfl_xor_sync(FULL_WARP, least, 16));
        if (most > 0 && (F::are_zeros({x.elements}) || most > BENIGN_SPREAD * least))
            most = largest_used_scale<F>(
                dim, own.scales.width,
                [&](int group) { return *(const float *)(own.row + group * own.scales.step); },
                [&](int chunk) { return ((const uint4 *)data())[chunk]; });
        return unit_for<F>(most);
    }

    // In a cluster of the sparse form, each block gathers and widens one part of the keys, for both.
    METHOD bool shares_keys() const { return F::SPARSE && F::IS_QUANTISED && w.schedule.worker_blocks > 1; }

    template <int LANES>
    METHOD static void widen_part(uint32_t row, const scaled_row &own, const token_preview &x, bool has_scales,
                                  float unit) {
        const float by = key_units::inverse(unit);
        if (!has_scales)
            widen_row<F, F::PART_COLUMNS, 1, LANES>(row, PANEL_BYTES);
        else if (own.scales.width % SPAN)
            widen_row<F, F::PART_COLUMNS, RAPT_SCALE_STEP, LANES>(
                row, PANEL_BYTES, [&](int at) { return factor_for<F>(own.of_step(at / RAPT_SCALE_STEP), by); });
        else
            widen_row<F, F::PART_COLUMNS, SPAN, LANES>(row, PANEL_BYTES, [&](int at) {
                return factor_for<F>(__uint_as_float(at ? x.scales[1] : x.scales[0]), by);
            });
        fence_async_proxy();
    }

    // Sends the warp's rows of one slot to the other block, and lets the other slot wait for that block's.
    METHOD void exchange_parts(int sent, int received) const {
        __syncwarp(); // the copy waits for every lane's rows
        if (elect_one()) {
            copy_to_block(rank_in_cluster(w) ^ 1, rows_in<F::PART_COLUMNS>(sent), 2 * F::GROUP_BYTES,
                          &shared.slot_pipeline.full[sent]);
            mbarrier_expect_tx(&shared.slot_pipeline.full[received], 2 * F::GROUP_BYTES);
        }
    }

    // Widens the tile that begins at slot `first`, and its rope panel, and hands them over. A lane takes one
    // part of a row, or half of it if the blocks share.
    METHOD void dequantise(int first, const job &j, cache_slot slot, token_preview early, bool is_v,
                           bool is_cache) {
        const rapt_cache &c = w.a.p.cache;
        const rapt_scales &scales = is_v ? c.v.scales : c.k.scales;
        const int part = thread_id() / 16 % 2, second = next_in_ring<F::SLOTS>(first);
        const auto own_row = [&](uint32_t rows, int group_bytes) {
            return rows + thread_id() / 8 % 2 * group_bytes + chunk_offset<8>(thread_id() % 8, 0);
        };
        const int key = 16 * warp + thread_id() % 16, dim = is_v ? w.a.value_columns : c.dim;
        const bool has_scales = is_cache && scales.width, widens_rope = F::LATENT && c.k.format.is_quantised,
                   scales_rope = widens_rope && is_cache && c.k.scales.width;
        float rope_factor = 1, unit = 1;
        if (scales_rope)
            rope_factor = scaled_row{c.k.scales, slot_address(c.k.scales.rows, slot, j.kv_head),
                                     w.a.first_k_channel, c.dim}
                              .of_step(part);
        const auto scales_of = [&, row = slot_address(scales.rows, slot, j.kv_head)](int index) {
            return scaled_row{scales, row, index * F::PART_COLUMNS, dim - index * F::PART_COLUMNS};
        };
        if (has_scales) {
            unit = unit_of_token(early, scales_of(part), dim,
                                 [&] { return slot_address(is_v ? c.v : c.k, slot, j.kv_head); });
            if (!part)
                shared.units[F::LATENT ? rope : first].set(key, unit);
        }
        mbarrier_wait(&shared.landed[warp], landings++ % 2);
        if (widens_rope) {
            const uint32_t row = own_row(rows_in<PANEL_COLUMNS>(0), PANEL_BYTES);
            const uint4 x[2] = {load_codes<PANEL_COLUMNS>(row, 0, 2 * part),
                                load_codes<PANEL_COLUMNS>(row, 0, 2 * part + 1)};
            __syncwarp(); // the stores wait for the other part's loads
            if (scales_rope) {
                // The other columns' scores are divided by the rope panel's unit, and must not overflow.
                const float used = fmaxf(F::are_zeros(x[0]) && F::are_zeros(x[1]) ? 0 : fabsf(rope_factor),
                                         unit * 0x1p-40f),
                            rope_unit = unit_for<F>(fmaxf(used, __shfl_xor_sync(FULL_WARP, used, 16)));
                rope_factor = factor_for<F>(rope_factor, key_units::inverse(rope_unit));
                if (!part)
                    shared.rope_units[rope].set(key, rope_unit);
            }
#pragma unroll
            for (int i = 0; i < 2; i++)
                store_widened<F, true>(row, 0, 2 * part + i, x[i], rope_factor);
        }
        const auto row_in_part = [&](int index) {
            return own_row(rows_in<F::PART_COLUMNS>(index ? second : first), F::GROUP_BYTES);
        };
        if (is_cache && shares_keys()) {
            const int rank = rank_in_cluster(w);
            for (uint32_t &bits : early.scales)
                bits = __shfl_sync(FULL_WARP, bits, 16 * rank + thread_id() % 16);
            widen_part<2>(row_in_part(rank), scales_of(rank), early, has_scales, unit);
            exchange_parts(rank ? second : first, rank ? first : second);
        } else {
            widen_part<1>(row_in_part(part), scales_of(part), early, has_scales, unit);
        }
        warp_arrives(w, &shared.slot_pipeline.full[first]), warp_arrives(w, &shared.slot_pipeline.full[second]);
    }

    // Fills a tile's slots: load(part) starts the copies, of the rope panel too, and says whether it gathered.
    // Codes are then still to be finished.
    template <typename Load>
    METHOD void fill(bool has_codes, Load load) {
        rope = F::LATENT ? next_in_ring<F::ROPES>(rope) : 0;
#pragma unroll 1
        for (int part = 0; part < F::PARTS; part++, at.advance()) {
            at.wait_until_empty(shared.slot_pipeline);
            if (load(part))
                cp_async_mbarrier_arrive(landed(has_codes));
            if (!has_codes || part)
                warp_arrives(w, landed(has_codes));
        }
    }

    // Into L2, while the slots are still taken.
    METHOD void prefetch_queries(const job &j) const {
        const int index = 16 * warp + fresh_lane() % 16;
        const char *row = rapt_row_in(&w.a.p.qv, row_of(w, j, index));
        const int bytes = w.a.value_columns * rapt_dtype_bytes(w.a.p.qv.dtype), first = fresh_lane() / 16 * 128;
#pragma unroll
        for (int byte = 0; byte < 2 * F::COLUMNS; byte += 256)
            prefetch_line(row + first + byte, first + byte < bytes);
    }

    METHOD void load_queries(const job &j) {
        const rapt_attention &p = w.a.p;
        const int index = 16 * warp + fresh_lane() % 16, first = at.index;
        const rapt_entry_row row = row_of(w, j, index);
        const bool exists = index < j.rows && row.query < row.s.q_len, has_codes = F::has_codes(p.q);
        const char *q = exists ? rapt_row_in(&p.q, row) : nullptr, *main = !F::LATENT ? q
                                                                           : exists   ? rapt_row_in(&p.qv, row)
                                                                                      : nullptr;
        const int dim = F::LATENT ? w.a.value_columns : p.cache.dim;
        fill(has_codes, [&](int part) {
            has_codes ? gather_part<F>(main, dim, part) : gather_part<f16>(main, dim, part);
            if (F::LATENT && part == 0)
                gather<f16, PANEL_COLUMNS>(q, has_codes ? F::bytes(p.cache.dim) : 2 * p.cache.dim);
            return true;
        });
        if constexpr (F::IS_QUANTISED) {
            if (has_codes)
                dequantise(first, j, {}, {}, false, false);
        }
    }

    // In a cluster each block asks for 8 of the warp's keys, for both. Lanes `first` and `first + 1` know where
    // they are.
    METHOD void tma_load_keys(int kv_head, cache_slot boxes, int first, bool is_v, int part) const {
        constexpr int BOX_PANELS = PANELS<F::bytes(F::PART_COLUMNS) / 2>,
                      LANDING = F::IS_QUANTISED ? LANDING_PANEL<F::PART_COLUMNS> * PANEL_BYTES : 0;
        const bool has_rope = F::LATENT && part == 0,
                   multicasts = !F::IS_QUANTISED && w.schedule.worker_blocks > 1;
        uint64_t *barrier = landed(F::IS_QUANTISED);
        if (elect_one())
            mbarrier_expect_tx(barrier, 2 * (BOX_PANELS + has_rope) * PANEL_BYTES);
#pragma unroll
        for (int i = 0; i < 2 - multicasts; i++) {
            const int group = multicasts ? rank_in_cluster(w) : i;
            const int page = __shfl_sync(FULL_WARP, boxes.page, first + group),
                      key = __shfl_sync(FULL_WARP, boxes.offset, first + group);
            if (elect_one())
                tma_load_rows(multicasts, rows_in<F::PART_COLUMNS>(at.index) + group * F::GROUP_BYTES + LANDING,
                              is_v ? &w.v : &w.k, barrier, key, part * BOX_PANELS, kv_head, page);
            if (has_rope && elect_one()) // without a K, from past the map's end: zeros
                tma_load_rows(multicasts, rows_in<PANEL_COLUMNS>(0) + group * PANEL_BYTES, &w.k, barrier, key,
                              !w.a.p.cache.dim, kv_head, page);
        }
    }

    METHOD void gather_keys(int kv_head, cache_slot slot, bool is_v, int part) const {
        const rapt_cache &c = w.a.p.cache;
        if (!shares_keys() || part == rank_in_cluster(w))
            gather_part<F>(slot_address(is_v ? c.v : c.k, slot, kv_head), is_v ? w.a.value_columns : c.dim,
                           part);
        if (F::LATENT && part == 0)
            gather<f16, PANEL_COLUMNS>(slot_address(c.k, slot, kv_head), rapt_row_bytes(&c.k, c.dim));
    }

    // Into L2.
    METHOD void prefetch(const job &j, cache_slot slot) const {
        const rapt_cache &c = w.a.p.cache;
        const bool is_v = thread_id() & 16;
        const rapt_scales &scales = is_v ? c.v.scales : c.k.scales;
        const bool exists = (slot.offset >= 0) & !is_bad(w.a, slot);
        const char *row = slot_address(is_v ? c.v : c.k, slot, j.kv_head);
        const int bytes = is_v ? F::bytes(w.a.value_columns) : rapt_row_bytes(&c.k, c.dim);
#pragma unroll
        for (int byte = 0; byte < F::bytes(F::COLUMNS); byte += 128)
            prefetch_line(row + byte, exists & (byte < bytes));
        if constexpr (F::IS_QUANTISED)
            prefetch_line(slot_address(scales.rows, slot, j.kv_head), exists & (scales.width != 0));
    }

    // Lane l's is the warp's key l % 16.
    METHOD cache_slot find(const job &j, int tile) const {
        const int key = rapt_key_past_hole(&j.e, j.first_key + tile * KEYS) + 16 * warp + thread_id() % 16;
        const uint64_t tree = w.a.p.tree.width ? tree_of_sequence(w.a.p, j.e.s) : 0;
        return find_slot(w.a, j.e.s.row, j.e.s.k_start + key,
                         tile < j.tiles && rapt_is_read(&w.a.p, &j.e, tree, key));
    }

    // Lane l's is the warp's box l % 2 in the (l / 2)-th tile from this one on. It is empty unless TMA can
    // bring it.
    METHOD cache_slot find_boxes(const job &j, int tile) const {
        const rapt_attention &p = w.a.p;
        tile += fresh_lane() / 2;
        const int key = rapt_key_past_hole(&j.e, j.first_key + tile * KEYS) + 16 * warp + thread_id() % 2 * 8;
        const int end = j.e.group.members ? j.e.keys.end : rapt_min(j.e.keys.end, rapt_tree_start(&p, &j.e.s));
        return find_slot(w.a, j.e.s.row, j.e.s.k_start + key,
                         w.has_maps && tile < j.tiles && key >= j.e.keys.begin && key + 8 <= end &&
                             (!p.table.width || j.e.s.k_start % 8 == 0));
    }

    // What find() would give, for a tile whose two boxes are there.
    METHOD static cache_slot key_in(cache_slot boxes, unsigned tile) {
        const unsigned thread = thread_id(), from = tile % 16 * 2 + thread / 8 % 2;
        return {__shfl_sync(FULL_WARP, boxes.page, from), 0,
                __shfl_sync(FULL_WARP, boxes.offset, from) + (int)(thread % 8)};
    }

    METHOD void load_chosen(job &j) {
        const attention_params &a = w.a;
        const auto index_in = [&](int tile) {
            return j.first_key + tile * KEYS + 16 * warp + thread_id() % 16;
        };
        pending_entry entry = find_entry(a.p, j.choice, index_in(0), true);
        prefetch_queries(j);
        cache_slot next = {};
#pragma unroll 1
        for (int tile = -1; __any_sync(FULL_WARP, tile < j.tiles); tile++) {
            cache_slot slot = next;
            const int key =
                check_entry(a, j.e.s.index, j.choice, entry, index_in(tile + 1), [&] { j.poisoned = 1; });
            next = find_slot(a, j.e.s.row, j.e.s.k_start + key, key >= 0);
            entry = find_entry(a.p, j.choice, index_in(tile + 2), tile + 2 < j.tiles);
            const int first = at.index;
            if (tile < 0) {
                load_queries(j);
                prefetch(j, next);
                continue;
            }
            if (!check_slot(a, j.e.s.index, slot))
                j.poisoned = 1;
            const token_preview early = preview(j.kv_head, slot, true);
            fill(F::IS_QUANTISED, [&](int part) {
                const unsigned holes = __ballot_sync(FULL_WARP, slot.offset < 0);
                if (part == 0 && elect_one())
                    shared.holes[first][warp] = (uint16_t)holes;
                return gather_keys(j.kv_head, slot, true, part), true;
            });
            if constexpr (F::IS_QUANTISED) {
                prefetch(j, next);
                dequantise(first, j, slot, early, true, true);
            }
        }
    }

    METHOD void load(job &j) {
        const int tiles = recomputed_uniform(j.tiles), kv_head = recomputed_uniform(j.kv_head);
        cache_slot boxes = find_boxes(j, 0);
        prefetch(j, find(j, 0));
        load_queries(j);
        const auto vote = [&] { return __ballot_sync(FULL_WARP, boxes.offset >= 0 && !is_bad(w.a, boxes)); };
        unsigned whole = vote(); // a bit for each box
#pragma unroll 1
        for (int tile = 0; tile < tiles; tile++, whole >>= 2) {
            if (tile && tile % 16 == 0)
                boxes = find_boxes(j, tile), whole = vote();
            const bool is_whole = whole % 4 == 3;
            cache_slot slot = F::IS_QUANTISED ? key_in(boxes, tile) : cache_slot{};
            if (!is_whole) {
                slot = find(j, tile);
                if (!check_slot(w.a, j.e.s.index, slot))
                    j.poisoned = 1;
            }
#pragma unroll 1
            for (int is_v = F::LATENT; is_v < 2; is_v++) {
                const int first = at.index;
                const token_preview early = preview(kv_head, slot, is_v);
                if (is_whole)
                    fill(F::IS_QUANTISED, [&](int part) {
                        return tma_load_keys(kv_head, boxes, tile % 16 * 2, is_v, part), false;
                    });
                else
                    fill(F::IS_QUANTISED,
                         [&](int part) { return gather_keys(kv_head, slot, is_v, part), true; });
                if constexpr (F::IS_QUANTISED) {
                    // Codes hold their slots until their last product, so the copy should come from L2.
                    if (is_v == F::LATENT)
                        prefetch(j,
                                 F::LATENT && whole / 4 % 4 == 3 ? key_in(boxes, tile + 1) : find(j, tile + 1));
                    dequantise(first, j, slot, early, is_v, true);
                }
            }
        }
    }

    METHOD void run() {
#pragma unroll 1
        for (int tile = 0; tile < 3 - F::LATENT && F::WARMS_UP; tile++) // the warm-up job's, as they are
            fill(false, [](int) { return false; });
        pipeline_state<JOB_SLOTS> job_at;
        if (F::WARMS_UP)
            warp_releases(w, job_at, shared.job_pipeline);
#pragma unroll 1
        for (;; warp_releases(w, job_at, shared.job_pipeline)) {
            job &j = shared.jobs[job_at.index];
            if (warp == 0) {
                job_at.wait_until_empty(shared.job_pipeline);
                next_job<F::SPARSE>(w, shared.costs, shared.cursor, j);
                warp_arrives(w, &shared.job_pipeline.full[job_at.index]);
            }
            job_at.wait_until_full(shared.job_pipeline);
            if (!__any_sync(FULL_WARP, j.tiles))
                break;
            F::SPARSE ? load_chosen(j) : load(j);
        }
        // A block must outlive the arrivals that the other one makes at its barriers.
#pragma unroll 1
        for (int i = 0; i < F::SLOTS && w.schedule.worker_blocks > 1; i++, at.advance())
            at.wait_until_empty(shared.slot_pipeline);
    }
};
