// Tiles of 16-bit rows in shared memory, and moving them from and to global memory.
//
// A tile of ROWS rows is a series of panels, each 64 columns (128 bytes) wide. Within a panel, the 16-byte
// chunk c of row r is stored in place c ^ (r % 8), so that eight rows of one column fall in different banks.
#pragma once

#include "cuda/ptx/copy.cuh"

constexpr int PANEL_COLUMNS = 64, PANEL_ROW_BYTES = 128;

template <int D>
constexpr int PANELS = (D + PANEL_COLUMNS - 1) / PANEL_COLUMNS;

template <int ROWS, int D>
constexpr int TILE_BYTES = ROWS * PANELS<D> * PANEL_ROW_BYTES;

template <int ROWS>
DEVICE uint32_t chunk_offset(int row, int chunk) {
    return chunk / 8 * (ROWS * PANEL_ROW_BYTES) + row * PANEL_ROW_BYTES + ((chunk % 8) ^ (row % 8)) * 16;
}

// A lane's address in a tile, from which others at whole groups of 8 rows and pairs of chunks follow by
// constants.
template <int ROWS>
struct tile_cursor {
    uint32_t address;

    // `tile` is a multiple of 128, `row` is below ROWS, and `chunk` is 0 or 1.
    __device__ tile_cursor(uint32_t tile, int row, int chunk)
        : address(tile + chunk_offset<ROWS>(row, chunk)) {}

    __device__ uint32_t at(int rows_down, int chunks_right) const {
        return (address ^ (chunks_right % 8 * 16)) + chunks_right / 8 * (ROWS * PANEL_ROW_BYTES) +
               rows_down * PANEL_ROW_BYTES;
    }
};

// `lane` counts within each group of `width`.
template <typename Pointer>
DEVICE Pointer pointer_of_lane(Pointer pointer, int lane, int width = 32) {
    return (Pointer)__shfl_sync(FULL_WARP, (unsigned long long)pointer, lane, width);
}

// A warp starts copying COUNT rows into the tile, from its row `first`, a multiple of 4. Lane l gives the
// address of row l. A null row, and the columns from `dim` on, become zeros. Elements of one byte fill half of
// each chunk. A loader is bound by its count of instructions, so every offset in the loop is a constant.
template <int ROWS, int D, int COUNT, int SIZE = 2, int GROUP_BYTES = 8 * PANEL_ROW_BYTES, typename Copy>
DEVICE void gather_rows(uint32_t tile, int first, const char *mine, int dim, Copy copy) {
    const int lane = fresh_lane(), chunk = lane % 8;
    const unsigned rows = __ballot_sync(FULL_WARP, mine != nullptr) >> lane / 8;
    const uint32_t even = tile + chunk_offset<ROWS>(first + lane / 8, chunk),
                   to[2] = {even, (even ^ 64) + 4 * PANEL_ROW_BYTES};
    unsigned reads[PANELS<D>];
#pragma unroll
    for (int panel = 0; panel < PANELS<D>; panel++)
        reads[panel] = panel * PANEL_COLUMNS + chunk * 8 < dim ? rows : 0;
#pragma unroll
    for (int i = 0; i < COUNT; i += 4) {
        const char *from = pointer_of_lane(mine, i + lane / 8) + chunk * 8 * SIZE;
#pragma unroll
        for (int panel = 0; panel < PANELS<D>; panel++)
            copy(to[i / 4 % 2] + i / 8 * GROUP_BYTES + panel * ROWS * PANEL_ROW_BYTES,
                 from + panel * PANEL_COLUMNS * SIZE, reads[panel] & 1u << i);
    }
}

template <int ROWS, int D, int COUNT, int SIZE = 2, int GROUP_BYTES = 8 * PANEL_ROW_BYTES>
DEVICE void gather_rows(uint32_t tile, int first, const char *mine, int dim) {
    gather_rows<ROWS, D, COUNT, SIZE, GROUP_BYTES>(
        tile, first, mine, dim, [](uint32_t to, const char *from, unsigned read) {
            (SIZE == 1 ? cp_async_8 : cp_async<true>)(to, from, read);
        });
}

// The reverse of gather_rows(), at once; null rows are skipped.
template <int ROWS, int D, int COUNT>
DEVICE void scatter_rows(uint32_t tile, int first, char *mine, int dim) {
    const int chunk = lane_id() % 8;
#pragma unroll
    for (int i = 0; i < COUNT; i += 4) {
        const int row = i + lane_id() / 8;
        char *to = pointer_of_lane(mine, row);
        const uint32_t from = tile + first * PANEL_ROW_BYTES + chunk_offset<ROWS>(row, chunk);
#pragma unroll
        for (int panel = 0; panel < PANELS<D>; panel++) {
            const uint4 data = load_shared(from + panel * ROWS * PANEL_ROW_BYTES);
            if (to && panel * PANEL_COLUMNS + chunk * 8 < dim)
                __stwb((uint4 *)(to + panel * PANEL_ROW_BYTES + chunk * 16), data);
        }
    }
}
