// The warp that finds the block's items, and the one that cuts them into chunks and loads those.
#pragma once

#include "cuda/recurrent/delta_chunked_sm90/layout.cuh"

// Below this a token's decay is 0 in float32. The limit keeps the sums' differences accurate.
constexpr float LEAST_LOG2_DECAY = -160;

// The next item is drawn when this many tokens are left to load. Any earlier, and blocks would take items
// before it is known which of them will be free first.
constexpr int DRAWING_LEAD = 2 * CHUNK;

template <typename F>
DEVICE void schedule(const chunked_params &c, shared_memory &shared) {
#pragma unroll 1
    for (unsigned n = 0;; n++) {
        item &w = shared.items[n % ITEM_SLOTS];
        mbarrier_wait(&shared.item_pipeline.empty[n % ITEM_SLOTS], ~(n / ITEM_SLOTS) % 2);
        next_item(c, shared.at, !n, F::IS_LAYER, w);
        __syncwarp(); // all wait for the item
        const bool is_last = !__any_sync(FULL_WARP, w.length);
        mbarrier_arrive(&shared.item_pipeline.full[n % ITEM_SLOTS]);
        if (is_last)
            return;
        mbarrier_wait(&shared.item_wanted, n % 2);
    }
}

// A gate as it lies in memory. With one register, the load of either size would wait for that of the other.
struct raw_gate {
    uint32_t low, high;

    METHOD void load(const char *from, int dtype, bool wanted) {
        low = high = 0;
        load_element(low, from, wanted ? 2 : 0);
        load_element(high, from + 2, wanted && dtype == RAPT_FLOAT32 ? 2 : 0);
    }

    METHOD float value(int dtype) const {
        return __uint_as_float(dtype == RAPT_FLOAT32 ? high << 16 | low : low << 16);
    }
};

// A lane has two tokens.
template <typename F>
struct loader_warp {
    const hopper_chunked_params &h;
    const rapt_recurrent &p;
    shared_memory &shared;
    pipeline_state<STAGES> at;

    struct raw_tokens {
        raw_gate g[2], beta[2];
        int checkpoint[2];
    };

    METHOD raw_tokens load_tokens(const item &w, int first) const {
        raw_tokens x;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int own = first + 2 * lane_id() + i;
            const int64_t token = w.start + own;
            const bool exists = own < w.length;
            const rapt_indices &checkpoints = p.pool.checkpoints;
            int unused = 0;
            x.g[i].load(w.inputs.g + token * p.gates.g.token, p.gates.g.dtype, exists && p.gates.g.data);
            x.beta[i].load(w.inputs.beta + token * p.gates.beta.token, p.gates.beta.dtype, F::ERASES && exists);
            x.checkpoint[i] = -1;
            load_words(x.checkpoint[i], unused,
                       checkpoints.data + w.r.index * checkpoints.row + token * checkpoints.column,
                       exists && w.has_output && checkpoints.width ? 4 : 0);
        }
        return x;
    }

    // The values only come as far as L2.
    METHOD void copy_tiles(const item &w, int first) const {
        uint64_t *full = &shared.stage_pipeline.full[at.index];
        const int start = recomputed_uniform(w.start + first), key_head = recomputed_uniform(w.inputs.key_head),
                  request = p.tokens.offsets.width ? 0 : recomputed_uniform(w.r.index),
                  head = recomputed_uniform(w.head), column = recomputed_uniform(w.first_column),
                  columns = recomputed_uniform(w.inputs.columns);
        const bool has_output = __any_sync(FULL_WARP, w.has_output);
        if (!elect_one())
            return;
        mbarrier_expect_tx(full, (1 + has_output) * TILE_BYTES<CHUNK, DIM>);
#pragma unroll
        for (int i = 0; i < PANELS<DIM>; i++) {
            const chunk_tiles &to = shared.tiles[at.index];
            tma_load(shared_address(to.k) + i * PANEL_BYTES, &h.k, full, i * PANEL_COLUMNS, key_head, start,
                     request);
            if (has_output)
                tma_load(shared_address(to.q) + i * PANEL_BYTES, &h.q, full, i * PANEL_COLUMNS, key_head, start,
                         request);
            if (i * PANEL_COLUMNS < columns)
                tma_prefetch(&h.v, column + i * PANEL_COLUMNS, head, start, request);
        }
    }

    // A stage that has no tokens.
    METHOD void hand_out(int count, const char *transition) {
        uint64_t *full = &shared.stage_pipeline.full[at.index];
        at.wait_until_empty(shared.stage_pipeline);
        if (lane_id() == 0)
            shared.tokens[at.index].info.count = count;
        if (lane_id() == 0 && transition) {
            mbarrier_expect_tx(full, sizeof(chunk_tiles));
            tma_load_run(shared_address(&shared.tiles[at.index]), transition, sizeof(chunk_tiles), full);
        }
        mbarrier_arrive(full);
        at.advance();
    }

    METHOD void load_item(const item &w) {
        raw_tokens raw = load_tokens(w, 0);
        float segment_log2 = 0;
#pragma unroll 1
        for (int part = 2; F::ERASES && __any_sync(FULL_WARP, w.has_output && part < 2 * w.index); part++)
            hand_out(HOLDS_TRANSITION,
                     segment_memory(h.c.a, w, DIM, part / 2) + part % 2 * sizeof(chunk_tiles));
#pragma unroll 1
        for (int first = 0; __any_sync(FULL_WARP, first < w.length);) {
            const int own = 2 * lane_id(), left = rapt_min(w.length - first, CHUNK);
            const int own_end = raw.checkpoint[0] >= 0 ? own + 1 : raw.checkpoint[1] >= 0 ? own + 2 : left;
            const int count = __reduce_min_sync(FULL_WARP, own_end),
                      checkpoint =
                          raw.checkpoint[0] >= 0 || count == own + 1 ? raw.checkpoint[0] : raw.checkpoint[1];
            float log2[2], beta[2];
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const rapt_token_gates gates = rapt_token_gates_of(
                    &p, w.inputs.gates, raw.g[i].value(p.gates.g.dtype), raw.beta[i].value(p.gates.beta.dtype));
                const float given = gates.log_decay * RAPT_LOG2_E;
                log2[i] = own + i >= count ? 0 : given < LEAST_LOG2_DECAY ? LEAST_LOG2_DECAY : given;
                beta[i] = own + i >= count ? 0 : gates.beta;
            }
            raw = load_tokens(w, first + count);
            if (w.length - first - count <= DRAWING_LEAD && (!first || w.length - first > DRAWING_LEAD))
                mbarrier_arrive(&shared.item_wanted);
            const float through = warp_scan(log2[0] + log2[1]), whole = __shfl_sync(FULL_WARP, through, 31),
                        before = __shfl_up_sync(FULL_WARP, through, 1);
            log2[0] += own ? before : 0, log2[1] = through;

            chunk_tokens &to = shared.tokens[at.index];
            at.wait_until_empty(shared.stage_pipeline);
            copy_tiles(w, first);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                to.log2_decay[own + i] = log2[i], to.beta[own + i] = beta[i];
                to.to_end[own + i] = rapt_quick_exp2(whole - log2[i]) * beta[i];
            }
            if (lane_id() == (count - 1) / 2)
                to.info = {w.start + first, count, checkpoint}, to.decay = careful_exp(whole * LN_2), to.w = &w;
            mbarrier_arrive(&shared.stage_pipeline.full[at.index]);
            at.advance();
            first += count, segment_log2 += whole;
        }
        if (!F::ERASES && !w.has_output && !w.first_column && lane_id() == 0)
            *(float *)segment_memory(h.c.a, w, DIM, w.index) = careful_exp(segment_log2 * LN_2);
    }

    METHOD void run() {
#pragma unroll 1
        for (pipeline_state<ITEM_SLOTS> item_at;; item_at.release(shared.item_pipeline)) {
            item_at.wait_until_full(shared.item_pipeline);
            const item &w = shared.items[recomputed_uniform(item_at.index)];
            if (!__any_sync(FULL_WARP, w.length))
                break;
            if (__any_sync(FULL_WARP, w.is_legal))
                load_item(w);
            else
                mbarrier_arrive(&shared.item_wanted);
        }
#pragma unroll 1
        for (int i = 0; i < preparers_of(shared); i++)
            hand_out(ENDS_PREPARER, nullptr);
    }
};
