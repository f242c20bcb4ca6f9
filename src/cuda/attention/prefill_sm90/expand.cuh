// Loading a small cache. K and V each have four warps, and a warp copies and expands a quarter of each tile.
// They run on the consumers' schedulers, so a usual tile's copies take as few instructions as they can.
//
// The blocks of a pair take the tiles in turn, and send each other what they have expanded.
#pragma once

#include "cuda/attention/prefill_sm90/gather.cuh"

template <typename S>
struct expanding_warp : loading_warp<S> {
    using base = loading_warp<S>;
    using base::h, base::at, base::stages, base::tile, base::COUNT, base::LAGS;
    static constexpr int PART_BYTES = COUNT * PANEL_ROW_BYTES; // of the warp's rows in a panel

    // The warp's rows start at `first`.
    template <typename Rows, bool IS_V>
    METHOD void finish(int stage, int first, bool is_own) const {
        uint64_t *full = &stages(IS_V).full[stage];
        if (is_own) {
            __syncwarp();          // a row's lane waits for the others' copies
            if (lane_id() < COUNT) // a scale's rounding would grow with a key's score
                Rows::template expand<!IS_V>(tile(IS_V, stage) + chunk_offset<S::KEYS>(first + lane_id(), 0));
            fence_async_proxy();
        }
        __syncwarp(); // the arrival and the other block's copy wait for every lane
        if (!elect_one())
            return;
        mbarrier_arrive_expect_tx(full, is_own ? 0 : PANELS<S::DIM> * PART_BYTES);
#pragma unroll
        for (int panel = 0; panel < PANELS<S::DIM> && is_own && is_paired<S>(h); panel++)
            copy_to_block(rank_in_pair() ^ 1, tile(IS_V, stage) + (panel * S::KEYS + first) * PANEL_ROW_BYTES,
                          PART_BYTES, full);
    }

    // With every other tile, a warp has the time to wait for its copies. Each block checks all of K's pages.
    template <typename Rows, bool IS_V>
    METHOD void load_item(job &j) {
        const rapt_kv &kv = IS_V ? h.a.p.cache.v : h.a.p.cache.k;
        const bool lags = LAGS && !is_paired<S>(h);
        const int lane = lane_id(), first = thread_id() / 32 % 4 * COUNT;
        const int tiles = recomputed_uniform(j.item.tiles), kv_head = recomputed_uniform(j.item.kv_head);
        const auto find = [&](int key) {
            const bool is_inside = (lane < COUNT) & (key >= j.item.keys.begin) & (key < j.item.keys.end);
            return find_slot(h.a, j.s.row, j.s.k_start + key, is_inside && this->is_shown(j, key));
        };
        const auto copy = [&](cache_slot slot, bool is_own) {
            const bool is_placed = !h.a.p.table.width | !((slot.offset ^ lane) & 7),
                       is_usual = h.has_runs & (slot.offset >= 0) & !is_bad(h.a, slot) & is_placed;
            if (__all_sync(FULL_WARP, (lane >= COUNT) | is_usual)) {
                if (is_own && lane < COUNT)
                    Rows::copy_run(tile(IS_V, at().index), first + lane, kv, slot, kv_head);
            } else {
                check_page(h.a, j, slot, !IS_V);
                if (is_own)
                    Rows::template gather<COUNT>(tile(IS_V, at().index), first, kv, slot, kv_head);
            }
        };
        int key = j.item.first_key + first + lane;
        cache_slot slot = find(key);
#pragma unroll 1
        for (int t = 0; t < tiles + lags; t++) {
            const int stage = (lags ? this->stage_before() : at()).index;
            const bool is_own = !is_paired<S>(h) || (t + IS_V) % 2 == rank_in_pair();
            if (t < tiles) {
                at().wait_until_empty(stages(IS_V));
                if (is_own || !IS_V)
                    copy(slot, is_own);
                this->advance(), key += S::KEYS;
                if (!IS_V || !is_own || !is_paired<S>(h))
                    slot = find(key);
            }
            cp_async_commit();
            if constexpr (!IS_V)
                this->start_queries(j, t);
            lags ? cp_async_wait<1>() : cp_async_wait<0>();
            if (t >= lags)
                finish<Rows, IS_V>(stage, first, is_own);
        }
    }

    METHOD void run() {
        this->for_each_item([&](job &j) {
            const bool is_v = this->warp() >= 4;
            with_unpacker<true>(is_v ? h.a.p.cache.v.rows.dtype : h.a.p.cache.k.rows.dtype, false,
                                [&](auto as) {
                                    using rows = small_tile<decltype(as), S::KEYS, S::DIM>;
                                    is_v ? load_item<rows, true>(j) : load_item<rows, false>(j);
                                });
        });
    }
};
