// Loading that takes work: pages that are not a multiple of 8 keys, and codes that must be widened. Four warps
// take a quarter of each tile. The first two keep their own jobs beside.
#pragma once

#include "cuda/attention/prefill_sm90/loaders.cuh"
#include "cuda/attention/prefill_sm90/scheduler.cuh"
#include "cuda/cache/dequantise_tile.cuh"

// Follows the jobs and the stages, here and in expand.cuh.
template <typename S>
struct loading_warp {
    static constexpr int COUNT = S::KEYS / 4;
    // With a third stage, a tile is finished while the next one's copies are under way.
    static constexpr bool LAGS = S::STAGES > 2;

    const hopper_params &h;
    shared_memory<S> &shared;
    // Every ring's state in one register: the stage, its lap from bit 2, and the count of jobs from bit 3.
    unsigned counts = 0;

    METHOD pipeline_state<S::STAGES> at() const { return {(int)(counts % 4), counts / 4 % 2}; }
    METHOD void advance() { counts = counts % 4 == S::STAGES - 1 ? (counts & ~3u) ^ 4 : counts + 1; }
    METHOD pipeline_state<S::STAGES> stage_before() const {
        return {at().index ? at().index - 1 : S::STAGES - 1, at().lap ^ !at().index};
    }
    template <int SIZE>
    METHOD pipeline_state<SIZE> job_in() const {
        return {(int)(counts / 8 % SIZE), counts / 8 / SIZE % 2};
    }

    METHOD static int warp() { return fresh_warp(); }

    METHOD pipeline<S::STAGES> &stages(bool is_v) const { return is_v ? shared.v_pipeline : shared.k_pipeline; }
    METHOD uint32_t tile(bool is_v, int stage) const {
        return shared_address(is_v ? shared.stages[stage].v : shared.stages[stage].k);
    }

    template <typename LoadItem>
    METHOD void for_each_item(LoadItem load_item) {
#pragma unroll 1
        for (;; counts += 8) {
            if (warp() == 0)
                hand_out(h, shared, job_in<ITEM_SLOTS>());
            job_in<ITEM_SLOTS>().wait_until_full(shared.job_pipeline);
            job &j = shared.jobs[job_in<ITEM_SLOTS>().index];
            if (!__any_sync(FULL_WARP, j.splits))
                return;
            load_item(j);
            if (warp() == 0)
                draw_tile_index(h, shared);
            else
                job_in<ITEM_SLOTS>().release(shared.job_pipeline);
        }
    }

    // Once an item's first keys are on their way.
    METHOD void start_queries(const job &j, int t) const {
        if (t == 0 && warp() == 1)
            load_queries(h, shared, j, job_in<S::Q_STAGES>());
    }

    METHOD bool is_shown(const job &j, int key) const {
        return !S::SCORE_MOD || rapt_tree_shows(rapt_tree_start(&h.a.p, &j.s), j.tree, key);
    }
};

template <typename S>
struct gathering_warp : loading_warp<S> {
    using base = loading_warp<S>;
    using base::h, base::shared, base::at, base::stage_before, base::warp, base::stages, base::tile,
        base::COUNT, base::LAGS;
    static constexpr int PANEL_BYTES = S::KEYS * PANEL_ROW_BYTES;
    // Otherwise what is known of the job stays in shared memory. The general body has none for the next page
    // ids either.
    static constexpr bool HAS_REGISTERS = S::LOADER_REGISTERS > 40 && !S::SCORE_MOD;
    template <bool IS_V>
    static constexpr bool WIDENS = S::IS_QUANTISED && (IS_V || !S::MULTIPLIES_CODES);

    template <bool IS_V>
    METHOD void finish(pipeline_state<S::STAGES> stage) const {
        if constexpr (S::LOADERS_FENCE) {
            mbarrier_wait(&shared.landed[IS_V][stage.index], stage.lap);
            const int thread = thread_id(), row = thread / 32 % 4 * COUNT + thread % COUNT;
            if constexpr (WIDENS<IS_V>)
                widen_row<S, S::DIM, S::SCORE_MOD ? 0 : 2, 32 / COUNT>(
                    tile(IS_V, stage.index) + chunk_offset<S::KEYS>(row, 0), PANEL_BYTES);
            fence_async_proxy();
            publish(&stages(IS_V).full[stage.index]);
        }
    }

    // Codes move as 16-bit elements, and by TMA where all the warp's keys are there.
    template <bool IS_V>
    METHOD void load(int kv_head, cache_slot slot, bool is_whole) const {
        constexpr int COLUMNS = S::bytes(IS_V ? S::DV : S::DIM) / 2;
        const rapt_cache &c = h.a.p.cache;
        const uint32_t to = tile(IS_V, at().index) + (WIDENS<IS_V> ? LANDING_PANEL<S::DIM> * PANEL_BYTES : 0);
        uint64_t *landed = S::LOADERS_FENCE ? &shared.landed[IS_V][at().index] : &stages(IS_V).full[at().index];
        at().wait_until_empty(stages(IS_V));
        if (is_whole) {
            const uint32_t rows = to + warp() * COUNT * PANEL_ROW_BYTES;
            if (elect_one())
                mbarrier_expect_tx(landed, TILE_BYTES<COUNT, COLUMNS>);
#pragma unroll 1
            for (int row = 0; row < COUNT; row += h.box_keys) {
                const int page = __shfl_sync(FULL_WARP, slot.page, row),
                          key = __shfl_sync(FULL_WARP, slot.offset, row);
#pragma unroll
                for (int panel = 0; panel < PANELS<COLUMNS>; panel++)
                    if (elect_one())
                        tma_load(rows + panel * PANEL_BYTES + row * PANEL_ROW_BYTES, IS_V ? &h.v : &h.k, landed,
                                 panel * PANEL_COLUMNS, key, kv_head, page);
            }
        } else {
            gather_rows<S::KEYS, COLUMNS, COUNT>(to, thread_id() / 32 % 4 * COUNT,
                                                 slot_address(IS_V ? c.v : c.k, slot, kv_head),
                                                 S::bytes(IS_V ? c.dim_v : c.dim) / 2);
            cp_async_mbarrier_arrive(landed);
        }
        publish(landed);
    }

    METHOD static decltype(auto) held(const int &x) {
        if constexpr (HAS_REGISTERS)
            return recomputed_uniform(x);
        else
            return (x);
    }

    METHOD void load_item(job &j) {
        const int &tiles = held(j.item.tiles), &kv_head = held(j.item.kv_head),
                  &begin = held(j.item.keys.begin), &end = held(j.item.keys.end),
                  &first_key = held(j.item.first_key), &row = held(j.s.row), &k_start = held(j.s.k_start);
        const auto find = [&](int t) {
            const int thread = thread_id(),
                      key = first_key + t * S::KEYS + thread / 32 % 4 * COUNT + thread % 32;
            const bool is_inside = (thread % 32 < COUNT) & (t < tiles) & (key >= begin) & (key < end);
            return find_slot(h.a, row, k_start + key, is_inside && this->is_shown(j, key));
        };
        cache_slot next = S::SCORE_MOD ? cache_slot{} : find(0);
#pragma unroll 1
        for (int t = 0; __any_sync(FULL_WARP, t < tiles); t++, this->advance()) {
            cache_slot slot = S::SCORE_MOD ? find(t) : next;
            check_page(h.a, j, slot, true);
            const int lane = fresh_lane();
            const int misplaced = h.a.p.table.width ? (slot.offset ^ lane) & (h.box_keys - 1) : 0;
            const bool is_whole = S::IS_QUANTISED && h.box_keys &&
                                  __all_sync(FULL_WARP, (lane >= COUNT) | ((slot.offset >= 0) & !misplaced));
            load<false>(kv_head, slot, is_whole);
            next = find(t + 1);
            this->start_queries(j, t);
            if constexpr (!LAGS)
                finish<false>(at());
            load<true>(kv_head, slot, is_whole);
            if constexpr (LAGS) // V's stage is free late, and this K is the next to be needed
                finish<false>(at());
            if (t > 0 || !LAGS)
                finish<true>(LAGS ? stage_before() : at());
        }
        if constexpr (LAGS)
            finish<true>(stage_before());
    }

    METHOD void run() {
        this->for_each_item([&](job &j) { load_item(j); });
    }
};
