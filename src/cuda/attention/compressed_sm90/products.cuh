// The two warpgroups that attend. Each has half of the columns, of the queries and keys as of the output. They
// exchange their parts of the scores, and then both find the same weights.
#pragma once

#include "cuda/attention/compressed_sm90/epilogue.cuh"
#include "cuda/ptx/wgmma.cuh"

template <bool GENERAL>
struct math_warp {
    using scores = float[KEYS / 8][4];
    const compressed_params &w;
    shared_memory &shared;
    const int warp, group;
    outputs o;
    online_softmax state;

    METHOD uint32_t own_keys(unsigned n) const {
        return shared_address(shared.keys[n % 2]) + group * HALF_BYTES;
    }
    METHOD uint32_t room_of(int index) const { return shared_address(shared.scores[index]); }

    METHOD void multiply_keys(scores &s, unsigned n) const {
        const smem_descriptor queries(shared_address(shared.queries) + group * HALF_BYTES), keys(own_keys(n));
        mbarrier_wait(&shared.key_pipeline.full[n % 2], n / 2 % 2);
        wgmma_fence();
        wgmma<bfloat, KEYS, false>(s, queries.at(0), keys.at(0));
#pragma unroll
        for (int step = 1; step < COLUMNS / 16; step++) {
            const int at = step / 4 * PANEL_BYTES + step % 4 * 32;
            wgmma<bfloat, KEYS, true>(s, queries.at(at), keys.at(at));
        }
        wgmma_commit(), wgmma_wait<0>(), pin(s);
    }

    METHOD void add_other_half(scores &s) const {
        const uint32_t to = room_of(warp) + 16 * lane_id(), from = room_of(warp ^ 4) + 16 * lane_id();
#pragma unroll
        for (int i = 0; i < KEYS / 8; i++)
            store_shared(to + 16 * 32 * i, uint4{__float_as_uint(s[i][0]), __float_as_uint(s[i][1]),
                                                 __float_as_uint(s[i][2]), __float_as_uint(s[i][3])});
        bar_sync(SCORES_ARE_STORED, MATH_THREADS); // each waits for the other's
#pragma unroll
        for (int i = 0; i < KEYS / 8; i++) {
            const uint4 x = load_shared(from + 16 * 32 * i);
#pragma unroll
            for (int j = 0; j < 4; j++)
                s[i][j] += __uint_as_float((&x.x)[j]);
        }
        pin(s);
        bar_arrive(SCORES_ARE_READ + !group, MATH_THREADS);
    }

    METHOD void find_weights(scores &s, const key_tile &tile, bool is_first) {
        const bool has_units = __any_sync(FULL_WARP, tile.has_units);
        if (has_units)
            scale_rows(s, 0, tile.units.x), scale_rows(s, 1, tile.units.x);
        mask_holes(s, tile.holes);
        state.step(s, {w.a.factor, w.a.headroom}, [&](int half, float by) {
            if (!is_first)
                scale_rows(o, half, by);
        });
        if (has_units)
            scale_rows(s, 0, tile.units.y), scale_rows(s, 1, tile.units.y);
    }

    METHOD void multiply_values(const scores &s, unsigned n) {
        constexpr int STEP = 128;
        const smem_descriptor values(own_keys(n), 8 * PANEL_ROW_BYTES, PANEL_BYTES);
        uint32_t weights[KEYS / 16][4];
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++)
            pack_weights<bfloat>(weights[k], s, k);
        pin(o), pin(weights), wgmma_fence();
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++)
#pragma unroll
            for (int column = 0; column < COLUMNS; column += STEP)
                wgmma<bfloat, STEP, true, true>(
                    o + column / 8, weights[k],
                    values.at(16 * k * PANEL_ROW_BYTES + column / PANEL_COLUMNS * PANEL_BYTES));
        wgmma_commit();
        bar_sync(SCORES_ARE_READ + group, MATH_THREADS); // the room's writers wait for its readers
        wgmma_wait<0>(), pin(o), pin(weights);
    }

    METHOD const key_tile &wait_for_tile(unsigned n) const {
        mbarrier_wait(&shared.tile_pipeline.full[n % SCHEDULERS], n / SCHEDULERS % 2);
        return shared.tiles[n % SCHEDULERS];
    }

    // From tile n on, which it leaves at the job's last.
    METHOD void take_job(unsigned &n) {
        const row_writer writer = {w, warp, room_of(warp)};
        const raw_element sink = writer.load_sink(shared.tiles[n % SCHEDULERS]);
        bool is_poisoned = false;
        clear(o), state = online_softmax::empty();
#pragma unroll 1
        for (const unsigned first = n;; mbarrier_arrive(&shared.tile_pipeline.empty[n++ % SCHEDULERS])) {
            const key_tile &tile = wait_for_tile(n);
            const bool is_last = __any_sync(FULL_WARP, tile.is_last);
            scores s;
            multiply_keys(s, n);
            if (is_last)
                mbarrier_arrive(&shared.queries_are_read);
            add_other_half(s);
            find_weights(s, tile, n == first);
            multiply_values(s, n);
            mbarrier_arrive(&shared.key_pipeline.empty[n % 2]);
            is_poisoned |= tile.is_poisoned;
            if (is_last)
                break;
        }
        writer.finish<GENERAL>(shared.tiles[n % SCHEDULERS], o, state, is_poisoned, sink);
    }

    METHOD void run() {
#pragma unroll 1
        for (unsigned n = 0; __any_sync(FULL_WARP, wait_for_tile(n).source >= 0);
             mbarrier_arrive(&shared.tile_pipeline.empty[n++ % SCHEDULERS]))
            take_job(n);
    }
};
