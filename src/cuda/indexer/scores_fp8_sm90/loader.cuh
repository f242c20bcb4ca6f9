// The warpgroup that copies queries and keys. A lane follows one key of each tile.
#pragma once

#include "cuda/indexer/scores_fp8_sm90/schedule.cuh"

template <bool BY_HEAD>
struct key_loader : block_role {
    stage_cursor next;

    METHOD static int own_key() { return thread_id() % WARPGROUP; }

    // A warp takes half a step at a time.
    METHOD void copy_queries(const work_item &w, const pass_row &last) const {
        const rapt_attention &p = d.a.p;
        const column_layout layout = layout_of(d, sharing_log2(w.queries));
        const int first_token =
                      p.queries.offsets.width ? d.first_token + w.first_row : last.query + 1 - w.queries,
                  steps = BY_HEAD ? rapt_ceil_div(w.queries << d.heads_log2, STEP_COLUMNS)
                                  : layout.steps(w.queries),
                  warp = fresh_warp() % 4, column = own_key() % STEP_COLUMNS, lane = column / 2 % 4,
                  index = column / 8 * 2 + column % 2;
        mbarrier_wait(&shared.queries.empty[w.buffer], w.lap ^ 1);
#pragma unroll 1
        for (int step = warp / 2, group = 0, head_step = step; step < steps; step += 2, head_step += 2) {
            for (int i = 0; i < 2 && head_step >= layout.head_steps; i++)
                head_step -= layout.head_steps, group++;
            const int flat = step * STEP_COLUMNS + column,
                      query = BY_HEAD ? flat >> d.heads_log2 : layout.query_of(group, lane),
                      head =
                          BY_HEAD ? flat - (query << d.heads_log2) : layout.first_head(head_step, lane) + index;
            const bool exists = query < w.queries && head < p.heads;
            gather_rows<STEP_COLUMNS, PANEL_COLUMNS, 32>(
                queries_at(w.buffer) + step * STEP_BYTES, warp % 2 * 32,
                exists ? rapt_at(&p.q, (unsigned)last.sequence, (unsigned)(first_token + query), (unsigned)head)
                       : nullptr,
                p.cache.dim / 2);
            if constexpr (!BY_HEAD)
                cp_async_4(shared_address(&shared.weights[w.buffer][step][index / 4][lane].x + index % 4),
                           rapt_float_at(&d.weights, (unsigned)last.sequence, (unsigned)(first_token + query),
                                         (unsigned)head),
                           exists);
        }
        arrive_after_copies(&shared.queries.full[w.buffer]);
    }

    METHOD static void arrive_after_copies(uint64_t *barrier) {
        cp_async_mbarrier_arrive(barrier), mbarrier_arrive(barrier);
    }

    // For weighted sums, row 8 r + g of a warp's 32 is its key 4 g + r, which gives a quad neighbouring keys.
    METHOD void copy_keys(int sequence, cache_slot slot) {
        const rapt_cache &c = d.a.p.cache;
        const int lane = fresh_lane();
        const unsigned bad = __ballot_sync(FULL_WARP, !check_slot(d.a, sequence, slot));
        const char *row = slot_address(c.k, slot, 0);
        tile_notes &notes = shared.notes[next.index];
        row = BY_HEAD ? row : pointer_of_lane(row, lane % 8 * 4 + lane / 8);
        mbarrier_wait(&shared.keys.empty[next.index], next.lap ^ 1);
        gather_rows<TILE_KEYS, PANEL_COLUMNS, 32>(keys_at(next.index), own_key() - lane, row, c.dim / 2,
                                                  [&](uint32_t to, const char *from, unsigned read) {
                                                      cp_async_under(l2_policy(d.tiling.reads_once), to, from,
                                                                     read);
                                                  });
        if (c.k.scales.width)
            cp_async_4(shared_address(notes.scales + own_key()), slot_address(c.k.scales.rows, slot, 0),
                       slot.offset >= 0);
        if (lane == 0)
            notes.bad[own_key() / 32] = bad;
        arrive_after_copies(&shared.keys.full[next.index]);
        next.advance(1, stages);
    }

    // A segment is some of a warp's keys in one page. Each lane finds the page of one, so with segments of n
    // keys a load serves n tiles.
    METHOD void take(const work_item &w) {
        const rapt_attention &p = d.a.p;
        const pass_row last = shared.rows[w.first_row + w.queries - 1];
        const int segment_log2 = p.table.width ? __ffs(p.cache.page_size | 32) - 1 : 5,
                  lanes_log2 = 5 - segment_log2;
#pragma unroll 1
        for (int first = w.tiles.begin; first < w.tiles.end; first += 1 << segment_log2) {
            const int lane = fresh_lane(), ahead = lane >> lanes_log2,
                      key = (first + ahead) * TILE_KEYS + own_key() - lane + (lane << segment_log2) % 32;
            const cache_slot found = find_slot(d.a, last.sequence, d.first_key * d.block + key,
                                               first + ahead < w.tiles.end && key < last.reach);
            if (first == w.tiles.begin)
                copy_queries(w, last);
#pragma unroll 1
            for (int tile = first; tile < rapt_min(first + (1 << segment_log2), w.tiles.end); tile++) {
                const int from = ((tile - first) << lanes_log2) + (lane >> segment_log2),
                          offset =
                              __shfl_sync(FULL_WARP, found.offset, from) + (lane & ((1 << segment_log2) - 1));
                copy_keys(last.sequence,
                          {__shfl_sync(FULL_WARP, found.page, from), __shfl_sync(FULL_WARP, found.upper, from),
                           tile * TILE_KEYS + own_key() < last.reach ? offset : -1});
            }
        }
    }
};
