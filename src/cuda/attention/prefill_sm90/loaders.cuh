// The three warps that load by TMA: one each for Q, K and V, so that none waits for another's buffers.
#pragma once

#include "cuda/attention/mask.cuh"
#include "cuda/attention/prefill_sm90/layout.cuh"
#include "cuda/cache/pages.cuh"

// The next tile index is drawn when K's loader has this many tiles left to start. Any earlier, and blocks would
// take items before it is known which of them will be free first.
constexpr int TICKET_LEAD = 2;

template <typename S, typename Load>
DEVICE void for_each_job(shared_memory<S> &shared, Load load) {
    for (pipeline_state<ITEM_SLOTS> at;; at.release(shared.job_pipeline)) {
        at.wait_until_full(shared.job_pipeline);
        job &j = shared.jobs[at.index];
        if (!j.splits)
            return;
        load(j);
    }
}

// Rows past the sequence get its neighbour's queries, or zeros; their results are dropped.
template <typename S>
DEVICE void load_queries(const hopper_params &h, shared_memory<S> &shared, const job &j,
                         pipeline_state<S::Q_STAGES> at) {
    const int panels = S::has_codes(h.a.p.q) ? PANELS<S::bytes(S::DIM) / 2> : PANELS<S::DIM>;
#pragma unroll 1
    for (int group = 0; group < S::GROUPS; group++) {
        at.wait_until_empty(shared.q_pipeline[group]);
        if (lane_id() == 0) {
            uint64_t *full = &shared.q_pipeline[group].full[at.index];
            mbarrier_arrive_expect_tx(full, h.subtile_queries * h.tiling.pack_heads * panels * PANEL_ROW_BYTES);
#pragma unroll
            for (int panel = 0; panel < panels; panel++)
                tma_load(shared_address(shared.q[at.index][group]) + panel * SUBTILE_ROWS * PANEL_ROW_BYTES,
                         &h.q, full, panel * PANEL_COLUMNS, j.item.first_head,
                         j.s.q_start + j.item.first_query + group * h.subtile_queries,
                         h.a.p.queries.offsets.width ? 0 : j.s.index);
        }
        __syncwarp(); // orders nothing: it tells the compiler that the warp is whole again
    }
}

// K's loader reports a bad page for both.
DEVICE void check_page(const attention_params &a, job &j, cache_slot &slot, bool is_k) {
    if (!is_k)
        slot.offset = is_bad(a, slot) ? -1 : slot.offset;
    else if (__any_sync(FULL_WARP, !check_slot(a, j.s.index, slot)) && lane_id() == 0)
        j.poisoned = 1;
}

// A weight of 0 does not hide a NaN, so rows of V that no query of the sequence sees must be zeros.
template <int D>
DEVICE void clear_rows(const hopper_params &h, char *tile, int begin, int end) {
#pragma unroll 1
    for (int i = 8 * begin + lane_id(); i < 8 * end; i += 32)
#pragma unroll
        for (int panel = 0; panel < PANELS<D>; panel++)
            ((uint4 *)(tile + i / 64 * h.group_bytes + panel * h.panel_bytes))[i % 64] = {};
}

// Only with SCORE_MOD can there be a tree mask.
template <typename S>
struct key_loader {
    const hopper_params &h;
    shared_memory<S> &shared;
    const bool is_k;
    pipeline_state<S::STAGES> at;
    unsigned landed_parity = 0;

    METHOD pipeline<S::STAGES> &stages() const { return is_k ? shared.k_pipeline : shared.v_pipeline; }
    METHOD char *tile() const { return is_k ? shared.stages[at.index].k : shared.stages[at.index].v; }

    METHOD bool shows_any(const job &j, int begin, int end) const {
        return !S::SCORE_MOD ||
               rapt_tree_shows_any(rapt_tree_start(&h.a.p, &j.s), j.tree, begin, rapt_min(end, j.s.k_len));
    }

    METHOD void clear_unseen_rows(const job &j, int first_key, rapt_range seen) const {
        clear_rows<S::DV>(h, tile(), 0, rapt_max(seen.begin - first_key, 0));
        clear_rows<S::DV>(h, tile(), rapt_min(seen.end - first_key, S::KEYS), S::KEYS);
        if constexpr (S::SCORE_MOD) {
#pragma unroll 1
            for (int row = rapt_max(rapt_tree_start(&h.a.p, &j.s) - first_key, 0);
                 row < rapt_min(seen.end - first_key, S::KEYS); row++)
                if (!shows_any(j, first_key + row, first_key + row + 1))
                    clear_rows<S::DV>(h, tile(), row, row + 1);
        }
    }

    // Lane i copies the tile's i-th box. One that the item does not see is asked of page -1, and so is zeros.
    METHOD void tma_load_tile(job &j, int first_key) {
        const int key = first_key + lane_id() * h.box_keys;
        const bool exists = lane_id() * h.box_keys < S::KEYS;
        cache_slot slot = find_slot(h.a, j.s.row, j.s.k_start + key,
                                    exists && key < j.item.keys.end && key + h.box_keys > j.item.keys.begin &&
                                        shows_any(j, key, key + h.box_keys));
        check_page(h.a, j, slot, is_k);
        const rapt_range seen = rapt_visible(&h.a.p, &j.s, 0, j.s.q_len - 1);
        const int clean_end = S::SCORE_MOD ? rapt_min(seen.end, rapt_tree_start(&h.a.p, &j.s)) : seen.end;
        const bool dirty = __any_sync(FULL_WARP, !is_k && slot.offset >= 0 &&
                                                     (key < seen.begin || key + h.box_keys > clean_end));

        at.wait_until_empty(stages());
        uint64_t *full = &stages().full[at.index], *landed = dirty ? &shared.v_landed : full;
        if (lane_id() == 0)
            mbarrier_arrive_expect_tx(landed, is_k ? S::K_BYTES : S::V_BYTES);
        __syncwarp(); // the copies wait until their bytes are expected
        if (exists && S::MAY_COPY_WHOLE_ROWS && h.whole_rows) {
            const auto &steps = is_k ? h.k_steps : h.v_steps;
            tma_load(shared_address(tile()) + lane_id() * h.box_keys * PANELS<S::DIM> * PANEL_ROW_BYTES,
                     is_k ? &h.k : &h.v, landed, rapt_max(slot.offset, 0) / 8,
                     slot.offset < 0 ? -1 : slot.page * steps.page + j.item.kv_head * steps.head);
        } else if (exists) {
#pragma unroll
            for (int panel = 0; panel < PANELS<S::DIM>; panel++)
                if (is_k || panel < PANELS<S::DV>)
                    tma_load(shared_address(tile()) +
                                 (panel * S::KEYS + lane_id() * h.box_keys) * PANEL_ROW_BYTES,
                             is_k ? &h.k : &h.v, landed, panel * PANEL_COLUMNS, rapt_max(slot.offset, 0),
                             j.item.kv_head, slot.offset < 0 ? -1 : slot.page);
        }
        if (dirty) {
            mbarrier_wait(landed, landed_parity);
            landed_parity ^= 1;
            clear_unseen_rows(j, first_key, seen);
            fence_async_proxy();
            publish(full);
        }
    }

    METHOD void run() {
        for_each_job(shared, [&](job &j) {
#pragma unroll 1
            for (int t = 0; t < j.item.tiles; t++, at.advance()) {
                if (is_k && lane_id() == 0 && t == rapt_max(j.item.tiles - TICKET_LEAD, 0))
                    mbarrier_arrive(&shared.job_wanted);
                tma_load_tile(j, j.item.first_key + t * S::KEYS);
            }
        });
    }
};
