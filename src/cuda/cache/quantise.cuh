// Rotating and quantising a row that a warp has in shared memory. The usual rows go through registers, where a
// decode step's append waits less.
#pragma once

#include "cuda/cache/hadamard.cuh"
#include "plan/quantise.h"

// The lane has channels `first` to first + 3 of each of QUADS times 128, which must hold whole groups.
template <int QUADS>
DEVICE void quantise_quads(const rapt_kv &kv, const float4 *quads, int first, int dim, float descale, char *to,
                           char *scales) {
    const int lanes = rapt_min(kv.scales.width / 4, 32), bits = kv.format.bits;
    float x[4 * QUADS];
    memcpy(x, quads, sizeof x);
    const bool stores = first < dim && !(first >> 2 & (lanes - 1));
    rapt_quantise_group(&kv, {x, 0, 1, 4 * QUADS, lanes}, descale,
                        stores ? (char *)rapt_scale_at(&kv.scales, scales, first) : nullptr);
#pragma unroll
    for (int i = 0; i < QUADS && first < dim; i++) {
        uint8_t *at = (uint8_t *)to + ((first + 128 * i) * bits >> 3);
        uint32_t codes = 0;
#pragma unroll
        for (int e = 0; e < 4; e++)
            codes |= __float_as_uint(x[4 * i + e]) << e * bits;
#pragma unroll
        for (int byte = 0; byte < 4; byte++)
            if (2 * byte < bits)
                at[byte] = (uint8_t)(codes >> 8 * byte);
    }
}

// Takes 128 QUADS channels at a time, which must hold whole blocks of the rotation too.
template <int QUADS>
DEVICE void quantise_in_registers(const rapt_kv &kv, const float *row, int dim, float descale, char *to,
                                  char *scales) {
#pragma unroll 1
    for (int first = 4 * lane_id(); first - 4 * lane_id() < dim; first += 128 * QUADS) {
        float4 quads[QUADS];
#pragma unroll
        for (int i = 0; i < QUADS; i++)
            quads[i] = first < dim ? *(const float4 *)(row + first + 128 * i) : float4{};
        if (kv.format.rotation)
            rotate_quads(quads, kv.format.rotation, false);
        quantise_quads<QUADS>(kv, quads, first, dim, descale, to, scales);
    }
}

// Whether each 128 channels hold whole groups and whole blocks of the rotation.
RAPT_SHARED bool quantises_by_quads(const rapt_kv &kv) {
    const int width = kv.scales.width;
    return width >= 4 && !(width & (width - 1)) && rapt_max(width, kv.format.rotation) <= 128;
}

// Which way a row takes depends on its sizes alone, so that a token's bytes do too.
DEVICE void quantise_row(const rapt_kv &kv, float *row, int dim, float descale, char *to, char *scales) {
    __syncwarp(); // the readers wait for the row's writers
    if (quantises_by_quads(kv)) {
        quantise_in_registers<1>(kv, row, dim, descale, to, scales);
    } else if (kv.scales.width == 256 && kv.format.rotation <= 256) {
        quantise_in_registers<2>(kv, row, dim, descale, to, scales);
    } else {
        rapt_rotate_row(row, dim, kv.format.rotation, false);
        rapt_quantise_row(&kv, row, dim, descale, to, scales);
    }
}
