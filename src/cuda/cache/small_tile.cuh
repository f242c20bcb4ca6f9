// Tiles of a small cache in bfloat16, for products that read them from shared memory.
//
// A key's codes land at the end of its row of the tile, and its scales at the start. One lane then expands the
// row in place. Each eight columns stay in the order of unpack(), and the queries and the output are made to
// match.
#pragma once

#include "cuda/cache/hadamard.cuh"
#include "cuda/cache/pages.cuh"
#include "cuda/cache/unpack.cuh"
#include "cuda/ptx/tile.cuh"
#include "plan/records.h"

// As a kernel's format: any of allocate_cache's pairs with scales, with heads of exactly its size.
struct small_cache : bf16 {};

template <typename U, int ROWS, int D>
struct small_tile {
    static constexpr int CHUNKS = U::bytes(D) / 16, FIRST_CHUNK = D / 8 - CHUNKS,
                         SCALE_WORDS = U::HOLDS_SCALES ? D / RAPT_HELD_SCALE_WIDTH / 4 : 1;

    DEVICE void copy_scales(uint32_t tile, int row, const char *scales, bool is_read) {
#pragma unroll
        for (int word = 0; word < SCALE_WORDS; word++)
            cp_async_4(tile + chunk_offset<ROWS>(row, 0) + 4 * word, scales + 4 * word, is_read);
    }

    // By eight lanes, whose slots are neighbours in a cache that has runs. No lane then need ask another.
    DEVICE void copy_run(uint32_t tile, unsigned row, const rapt_kv &kv, cache_slot slot, int kv_head) {
        const unsigned own_row = row % 8 / CHUNKS, own_chunk = row % 8 % CHUNKS;
        const char *from =
            near_row(kv.rows, slot.page, slot.offset - row % 8 + own_row, kv_head) + 16 * own_chunk;
        const uint32_t to = tile + chunk_offset<ROWS>(row / 8 * 8 + own_row, FIRST_CHUNK + own_chunk);
        copy_scales(tile, row, near_row(kv.scales.rows, slot.page, slot.offset, kv_head), true);
#pragma unroll
        for (unsigned i = 0; i < CHUNKS; i++) {
            const unsigned down = 8 * i / CHUNKS, across = 8 * i % CHUNKS;
            cp_async((to ^ 16 * down) + (down + across / 8 * ROWS) * PANEL_ROW_BYTES,
                     from + (uint64_t)down * (unsigned)kv.rows.token + 16 * across, true);
        }
    }

    // By a warp, for COUNT rows from `first` on. Lane l has row l's slot, and an empty one gives zeros.
    template <int COUNT>
    DEVICE void gather(uint32_t tile, int first, const rapt_kv &kv, cache_slot slot, int kv_head) {
        constexpr int LANES = CHUNKS < 8 ? CHUNKS : 8;
        const int lane = fresh_lane();
        const char *codes = slot_address(kv, slot, kv_head);
        if (lane < COUNT)
            copy_scales(tile, first + lane, slot_address(kv.scales.rows, slot, kv_head), codes);
#pragma unroll 4
        for (int row = lane / LANES; row < COUNT; row += 32 / LANES) {
            const char *from = pointer_of_lane(codes, row);
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk += LANES)
                cp_async(tile + chunk_offset<ROWS>(first + row, FIRST_CHUNK + chunk + lane % LANES),
                         from + 16 * (chunk + lane % LANES), from != nullptr);
        }
    }

    // `first` is the address of the row's chunk 0. One bfloat16 holds a scale only to 8 bits, so where they
    // need to be EXACT a second holds the rest.
    template <bool EXACT>
    DEVICE void expand(uint32_t first) {
        const auto at = [&](int chunk) {
            return (first ^ chunk % 8 * 16) + chunk / 8 * ROWS * PANEL_ROW_BYTES;
        };
        const uint4 held = load_shared(first);
        const uint32_t scales[4] = {held.x, held.y, held.z, held.w};
        uint32_t high, low;
        const float scale = CODE_UNIT * __uint_as_float(held.x);
        split_pair<__nv_bfloat16>(high, low, scale, scale);
        uint4 next = load_shared(at(FIRST_CHUNK));
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            const uint32_t words[4] = {next.x, next.y, next.z, next.w};
            const uint32_t both = U::HOLDS_SCALES ? operand_scales(scales[chunk / 2 % 4] >> chunk % 2 * 16) : 0;
            if (chunk + 1 < CHUNKS)
                next = load_shared(at(FIRST_CHUNK + chunk + 1));
#pragma unroll
            for (int i = 0; i < 16 / U::BITS; i++) {
                uint32_t x[4];
                U::unpack(x, words + i * U::BITS / 4, __byte_perm(both, 0, i < 2 ? 0x1010 : 0x3232));
#pragma unroll
                for (uint32_t &pair : x)
                    pair = U::HOLDS_SCALES ? pair
                           : EXACT         ? fma_bfloats(pair, high, multiply_pairs<__nv_bfloat16>(pair, low))
                                           : multiply_pairs<__nv_bfloat16>(pair, high);
                store_shared(at(16 / U::BITS * chunk + i), uint4{x[0], x[1], x[2], x[3]});
            }
        }
    }
};

// What a tile's products are still to be multiplied by.
DEVICE float unit_of_tile(const rapt_kv &kv) {
    return kv.format.rotation ? 1 : CODE_UNIT;
}

// Takes one of a lane's two rows of a fragment to the coordinates and the order of a tile's columns, or BACK.
template <int COLUMNS, bool BACK, typename Row>
DEVICE void match_tile(const rapt_kv &kv, Row x) {
    if (!BACK && kv.format.rotation)
        rotate_fragment_row<COLUMNS, false>(x);
    const int lane = fresh_lane();
#pragma unroll 1
    for (int step = 0, steps = 8 / kv.format.bits; step < steps; step++) {
#pragma unroll
        for (int i = 0; i < COLUMNS / 4; i += 2)
            exchange(x(i), x(i + 1), BACK ? steps - step : 1 + step, lane);
    }
    if (BACK && kv.format.rotation)
        rotate_fragment_row<COLUMNS, true>(x);
}
