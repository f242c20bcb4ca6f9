// The warps that fill 16 rows each of every tile. Eight lanes copy 128 bytes of a row, since shorter or
// scattered pieces are several times slower. Codes land in the first of the panels that they become, and four
// lanes then turn them into bfloat16 in place.
#pragma once

#include "cuda/attention/compressed_sm90/layout.cuh"
#include "cuda/cache/unpack.cuh"

struct tile_loader {
    static constexpr int PANELS = DIM / PANEL_COLUMNS, SECOND_ROW = 8 * PANEL_ROW_BYTES;
    const compressed_params &w;
    shared_memory &shared;
    // Of the two rows that the lane expands. In FP8 it has the scales of two panels, and in FP4 of eight
    // groups.
    uint32_t scales[2][2];

    METHOD static int first_row() { return thread_id() % WARPGROUP / 32 * 16; }
    METHOD static int expanded_row() { return first_row() + fresh_lane() / 4; }
    METHOD static int piece() { return thread_id() % 4; }

    // Calls copy(the row's number, the lane's place in it, the same in bytes of global memory).
    template <typename Copy>
    METHOD static void for_each_row(uint32_t tile, Copy copy) {
        const int lane = fresh_lane(), first = first_row() + lane / 8;
        tile += chunk_offset<KEYS>(first, lane % 8);
#pragma unroll
        for (int i = 0; i < 16; i += 4)
            copy(first + i, (tile ^ i % 8 * 16) + i * PANEL_ROW_BYTES, lane % 8 * 16);
    }

    // COUNT times 128 bytes, or zeros, to every STEP-th panel.
    template <int COUNT, int STEP = 1>
    METHOD static void copy_lines(uint32_t to, const char *from, bool exists) {
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            cp_async<true>(to + STEP * i * PANEL_BYTES, from + i * PANEL_ROW_BYTES, exists);
    }

    METHOD static void copy_tail(uint32_t to, const char *from, bool exists) {
        copy_lines<1>(to + (PANELS - 1) * PANEL_BYTES, from, exists);
    }

    METHOD void copy_queries(int job, uint64_t *full) const {
        const job_place at = place_of(w, job);
        mbarrier_expect_tx(full, sizeof shared.queries);
#pragma unroll
        for (int i = 0; i < PANELS; i++)
            tma_load(shared_address(shared.queries) + i * PANEL_BYTES,
                     i < PANELS - 1 ? &w.query_map : &w.tail_map, full, i < PANELS - 1 ? i * PANEL_COLUMNS : 0,
                     at.first_head, at.token, at.outer);
    }

    METHOD void load_scales(const key_source &from, const int2 *slots) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int2 slot = slots[expanded_row() + 8 * half];
            const char *first = from.scales.at(slot) + piece() * from.scale_step;
#pragma unroll
            for (int i = 0; i < 2; i++)
                scales[half][i] = from.kind == row_kind::FP4
                                      ? load_word(first + 16 * i, slot.y >= 0)
                                      : load_byte(first + 4 * i * from.scale_step,
                                                  slot.y >= 0 && (4 * i + piece() < PANELS - 1 ||
                                                                  from.kind == row_kind::FP8));
        }
    }

    METHOD void copy_keys(uint32_t tile, const key_source &from, const int2 *slots) {
        const auto for_each_key = [&](auto copy) {
            for_each_row(tile, [&](int index, uint32_t to, int byte) {
                const int2 slot = slots[index];
                copy(to, from.codes.at(slot) + byte, from.tails.at(slot) + byte, slot.y >= 0);
            });
        };
        if (from.kind == row_kind::BFLOAT16)
            return for_each_key([](uint32_t to, const char *codes, const char *tail, bool exists) {
                copy_lines<PANELS - 1>(to, codes, exists), copy_tail(to, tail, exists);
            });
        const bool has_tail = from.kind == row_kind::FP8_WITH_TAIL;
        if (from.kind == row_kind::FP4)
            for_each_key([](uint32_t to, const char *codes, const char *, bool exists) {
                copy_lines<2, 4>(to, codes, exists);
            });
        else
            for_each_key([&](uint32_t to, const char *codes, const char *tail, bool exists) {
                copy_lines<3, 2>(to, codes, exists);
                copy_lines<1>(to + 6 * PANEL_BYTES, codes + 3 * PANEL_ROW_BYTES,
                              exists && (!has_tail || fresh_lane() % 8 < 4));
                if (has_tail)
                    copy_tail(to, tail, exists);
            });
        load_scales(from, slots);
    }

    // Calls expand(the lane's 32 bytes of a line of codes, which of its rows, which line). Two of a row's lanes
    // have their vectors the other way round, to spread the banks.
    template <int LINES, typename Expand>
    METHOD static void for_each_line(uint32_t tile, Expand expand) {
        constexpr int STEP = PANELS / LINES * PANEL_BYTES;
        uint32_t from = tile + chunk_offset<KEYS>(expanded_row(), 2 * piece() + piece() / 2);
        __syncwarp(); // all wait for every lane's copies
#pragma unroll 1
        for (int line = 0; line < LINES; line++, from += STEP) {
            const uint4 x[2][2] = {{load_shared(from), load_shared(from ^ 16)},
                                   {load_shared(from + SECOND_ROW), load_shared((from ^ 16) + SECOND_ROW)}};
            __syncwarp(); // and the stores for the others' loads
            expand(x[0], 0, line), expand(x[1], 1, line);
        }
    }

    METHOD void expand_fp8(uint32_t tile, bool has_tail) {
        const uint32_t first = tile + chunk_offset<KEYS>(expanded_row(), 4 * piece() + (piece() & 2));
        const int second = piece() / 2, lines = PANELS / 2 - (has_tail && second);
#pragma unroll
        for (int i = 0; i < 4; i++)
            scales[i / 2][i % 2] = power_pair(scales[i / 2][i % 2]);
        for_each_line<PANELS / 2>(tile, [&](const uint4(&x)[2], int half, int line) {
            const uint32_t by =
                __shfl_sync(FULL_WARP, line < 2 ? scales[half][0] : scales[half][1], 2 * line + second, 4);
#pragma unroll
            for (int chunk = 0; chunk < 4; chunk++)
                store_shared(((first + 2 * line * PANEL_BYTES) ^ 16 * chunk) + half * SECOND_ROW,
                             scaled_octet(&x[chunk / 2].x + chunk % 2 * 2, by), line < lines);
        });
    }

    // Every other lane swaps the halves of its vectors too.
    METHOD void expand_fp4(uint32_t tile) const {
        const uint32_t first = tile + chunk_offset<KEYS>(expanded_row(), 10 * piece()), swaps = piece() % 2,
                       order = 0x3210 ^ 0x1111 * piece();
        for_each_line<2>(tile, [&](const uint4(&x)[2], int half, int line) {
            const uint32_t four = __byte_perm(line ? scales[half][1] : scales[half][0], 0, order);
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const uint32_t by = operand_scales(four >> 16 * i),
                               words[4] = {swaps ? x[i].z : x[i].x, swaps ? x[i].w : x[i].y,
                                           swaps ? x[i].x : x[i].z, swaps ? x[i].y : x[i].w};
#pragma unroll
                for (int chunk = 0; chunk < 4; chunk++)
                    store_shared(
                        ((first + 4 * line * PANEL_BYTES) ^ 16 * (4 * i + chunk)) + half * SECOND_ROW,
                        scaled_octet<true>(words[chunk], __byte_perm(by, 0, chunk < 2 ? 0x1010 : 0x3232)));
            }
        });
    }

    METHOD void run() {
        unsigned jobs = 0;
#pragma unroll 1
        for (unsigned n = 0;; n++) {
            const key_tile &tile = shared.tiles[n % SCHEDULERS];
            mbarrier_wait(&shared.tile_pipeline.full[n % SCHEDULERS], n / SCHEDULERS % 2);
            const int source = recomputed_uniform(tile.source);
            if (source < 0)
                break;
            const key_source &from = w.sources[source];
            const uint32_t to = shared_address(shared.keys[n % 2]);
            mbarrier_wait(&shared.key_pipeline.empty[n % 2], ~(n / 2) % 2);
            copy_keys(to, from, tile.slots);
            cp_async_commit();
            if (__any_sync(FULL_WARP, first_row() == 0 && tile.is_first)) {
                mbarrier_wait(&shared.queries_are_read, ++jobs % 2);
                if (const int job = recomputed_uniform(tile.job); elect_one())
                    copy_queries(job, &shared.key_pipeline.full[n % 2]);
            }
            cp_async_wait<0>();
            if (from.kind == row_kind::FP4)
                expand_fp4(to);
            else if (from.kind != row_kind::BFLOAT16)
                expand_fp8(to, from.kind == row_kind::FP8_WITH_TAIL);
            fence_async_proxy();
            mbarrier_arrive(&shared.key_pipeline.full[n % 2]);
        }
    }
};
