// The warpgroups that score. They take the block's tiles of keys in turn.
#pragma once

#include "cuda/indexer/scores_fp8_sm90/schedule.cuh"
#include "cuda/indexer/wgmma_product.cuh"
#include "cuda/ptx/mma.cuh"

template <bool BY_HEAD>
struct key_scorer : block_role {
    using product = wgmma_product<__nv_fp8_e4m3, RAPT_SELECT_DIM>;
    const int warp; // in its warpgroup
    int skipped;    // of the next item's tiles, by this warpgroup
    stage_cursor next;

    // Once the keys are in registers, their stage is free.
    METHOD void score_keys(const work_item &w, int tile) const {
        const tile_notes &notes = shared.notes[next.index];
        const int lane = lane_id(), quad = 32 * warp + lane / 4 * 4;
        const tile_cursor<TILE_KEYS> rows(keys_at(next.index), 32 * warp + lane % 16, lane / 16);
        product::operand keys;
#pragma unroll
        for (int i = 0; i < 2 * product::SLICES; i++)
            ldmatrix(keys[i % 2][i / 2], rows.at(i % 2 * 16, i / 2 * 2));
        const float4 given =
            d.a.p.cache.k.scales.width ? *(const float4 *)(notes.scales + quad) : float4{1, 1, 1, 1};
        const unsigned bad = notes.bad[warp] >> quad % 32;
        mbarrier_arrive(&shared.keys.empty[next.index]);
        if (__any_sync(FULL_WARP, fminf(fminf(given.x, given.y), fminf(given.z, given.w)) < 0)) {
#pragma unroll
            for (int i = 0; i < 8 * product::SLICES; i++)
                keys[i / 16][i / 4 % 4][i % 4] ^= (&given.x)[i / 16 * 2 + i % 2] < 0 ? e4m3::SIGNS : 0;
        }
        const weighted_heads<usual_select_form<quantised_queries>, product> heads = {
            d,
            layout_of(d, sharing_log2(w.queries)),
            shared.weights[w.buffer],
            queries_at(w.buffer),
            w.first_row,
            w.queries};
        heads.score_keys(keys, tile * TILE_KEYS + quad,
                         {fabsf(given.x), fabsf(given.y), fabsf(given.z), fabsf(given.w)}, bad);
    }

    using row_scores = float[TILE_KEYS / 8][4];

    // Lane l of a quad gets the largest score of the tile's l-th 32 keys.
    DEVICE float largest_of_part(const row_scores &s, int half) {
        float most[4];
#pragma unroll
        for (int part = 0; part < 4; part++)
            most[part] = lane_max((const float (&)[4][4])s[4 * part], half);
        exchange(most[0], most[1], 1), exchange(most[2], most[3], 1);
        most[0] = fmaxf(most[0], most[1]), most[2] = fmaxf(most[2], most[3]);
        exchange(most[0], most[2], 2);
        return fmaxf(most[0], most[2]);
    }

    // NaN ranks last, so it stands for a key that a query does not see.
    METHOD void finish_rows(row_scores &s, const work_item &w, int tile, int first_row) const {
        const tile_notes &notes = shared.notes[next.index];
        const int first_key = tile * TILE_KEYS, part = lane_id() % 4, part_key = first_key + 32 * part;
        int rows[2], reaches[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int flat = first_row + lane_row(half), query = flat >> d.heads_log2,
                      head = flat - (query << d.heads_log2);
            rows[half] = (w.first_row + query) * d.tiling.choosers + head;
            reaches[half] =
                query < w.queries && head < d.tiling.choosers ? shared.rows[w.first_row + query].reach : 0;
        }
        if (d.a.p.cache.k.scales.width) {
#pragma unroll
            for (int i = 0; i < TILE_KEYS / 2; i++)
                s[i / 4][i % 4] *= notes.scales[i / 4 * 8 + lane_column() + i % 2];
        }
        if (__any_sync(FULL_WARP, shared.rows[w.first_row].reach < first_key + TILE_KEYS)) {
#pragma unroll
            for (int i = 0; i < TILE_KEYS / 2; i++)
                s[i / 4][i % 4] =
                    i / 4 * 8 + i % 2 < reaches[i % 4 / 2] - first_key - lane_column() ? s[i / 4][i % 4] : NAN;
        }
        const unsigned bad = notes.bad[part];
        const int first_bad = bad ? part_key + __ffs((int)bad) - 1 : INT32_MAX,
                  block = rapt_divide(part_key, d.by_block);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t score = rapt_ordered_score(largest_of_part(s, half)),
                     *to = d.scores + (rows[half] * d.keys + block);
            score = first_bad < reaches[half] ? RAPT_SCORE_FAULT : score;
            if (d.raises) {
                if (part_key < reaches[half])
                    atomicMax(to, score);
                continue;
            }
            score = max(score, __shfl_xor_sync(FULL_WARP, score, d.block / 64 > 0));
            score = max(score, __shfl_xor_sync(FULL_WARP, score, d.block / 128 * 2));
            if (part_key < reaches[half] && !(part_key & (d.block - 1)))
                *to = score;
        }
    }

    // Here the queries' heads are the product's rows, so that a block's keys lie along a quad.
    METHOD void score_blocks(const work_item &w, int tile) const {
        const smem_descriptor keys(keys_at(next.index));
        fence_async_proxy();
#pragma unroll 1
        for (int first = 0; first < w.queries << d.heads_log2; first += STEP_COLUMNS) {
            const smem_descriptor queries(queries_at(w.buffer) + first * RAPT_SELECT_DIM);
            row_scores s;
            wgmma_fence();
            wgmma_fp8<TILE_KEYS, false>(s, queries.at(0), keys.at(0));
#pragma unroll
            for (int at = 32; at < RAPT_SELECT_DIM; at += 32)
                wgmma_fp8<TILE_KEYS, true>(s, queries.at(at), keys.at(at));
            wgmma_commit(), wgmma_wait<0>(), pin(s);
            if (first + 16 * warp < w.queries << d.heads_log2)
                finish_rows(s, w, tile, first + 16 * warp);
        }
        mbarrier_arrive(&shared.keys.empty[next.index]);
    }

    METHOD void take(const work_item &w) {
        mbarrier_wait(&shared.queries.full[w.buffer], w.lap);
        fence_async_proxy();
        int tile = w.tiles.begin + skipped;
#pragma unroll 1
        for (; tile < w.tiles.end; tile += GROUPS, next.advance(GROUPS, stages)) {
            mbarrier_wait(&shared.keys.full[next.index], next.lap);
            if constexpr (BY_HEAD)
                score_blocks(w, tile);
            else
                score_keys(w, tile);
        }
        skipped = tile - w.tiles.end;
        mbarrier_arrive(&shared.queries.empty[w.buffer]);
    }
};
