/* Intel's matrix unit. Tiles 0 to 3 are sums, 4 and 5 the left operand, and 6 and 7 the two halves of a panel.
 */
#include "cpu/simd/pairs.h"

enum { PANEL_BYTES = 4 * PANEL, TILE_BYTES = 64 };

static void acquire(void) {
    static const struct {
        _Alignas(64) uint8_t palette[16];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {
        {1},
        {TILE_BYTES, TILE_BYTES, TILE_BYTES, TILE_BYTES, TILE_BYTES, TILE_BYTES, TILE_BYTES, TILE_BYTES},
        {LANES, LANES, LANES, LANES, LANES, LANES, LANES, LANES}};
    _tile_loadconfig(&shapes);
}

static void release(void) {
    _tile_release();
}

static void product(float *c, const float *a, ptrdiff_t a_row, int rows, const float *b, int depth, bool adds,
                    int halves) {
    const ptrdiff_t a_bytes = a_row * (ptrdiff_t)sizeof *a;
    __asm__ volatile("" ::: "memory"); /* GCC does not know that a tile load reads memory */
    for (int i = 0; i < rows; i += 2 * LANES, a += 2 * LANES * a_row, c += 2 * LANES * PANEL) {
        float *lower = c + LANES * PANEL;
        if (adds) {
            _tile_loadd(0, c, PANEL_BYTES);
            _tile_loadd(2, lower, PANEL_BYTES);
        } else {
            _tile_zero(0);
            _tile_zero(2);
        }
        if (adds && halves == 2) {
            _tile_loadd(1, c + LANES, PANEL_BYTES);
            _tile_loadd(3, lower + LANES, PANEL_BYTES);
        } else {
            _tile_zero(1);
            _tile_zero(3);
        }
        for (int k = 0; k < depth && halves == 1; k += LANES) {
            _tile_stream_loadd(4, a + k, a_bytes);
            _tile_loadd(6, b + k * PANEL, PANEL_BYTES);
            _tile_dpbf16ps(0, 4, 6);
            _tile_stream_loadd(5, a + LANES * a_row + k, a_bytes);
            _tile_dpbf16ps(2, 5, 6);
        }
        for (int k = 0; k < depth && halves == 2; k += LANES) {
            _tile_stream_loadd(4, a + k, a_bytes);
            _tile_loadd(6, b + k * PANEL, PANEL_BYTES);
            _tile_dpbf16ps(0, 4, 6);
            _tile_loadd(7, b + k * PANEL + LANES, PANEL_BYTES);
            _tile_dpbf16ps(1, 4, 7);
            _tile_stream_loadd(5, a + LANES * a_row + k, a_bytes);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
        _tile_stored(0, c, PANEL_BYTES);
        _tile_stored(2, lower, PANEL_BYTES);
        if (halves == 2 || !adds) {
            _tile_stored(1, c + LANES, PANEL_BYTES);
            _tile_stored(3, lower + LANES, PANEL_BYTES);
        }
    }
}

const rapt_matrix_unit rapt_matrix_amx = {acquire, release, product, pair_rows, softmax};
