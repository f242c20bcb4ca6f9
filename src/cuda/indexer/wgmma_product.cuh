// The product of weighted_heads.cuh, with wgmma.
#pragma once

#include "cuda/indexer/weighted_heads.cuh"
#include "cuda/ptx/wgmma.cuh"

template <typename T, int DIM>
struct wgmma_product : product_shape<sizeof(T), DIM> {
    static constexpr int SLICES = product_shape<sizeof(T), DIM>::SLICES;
    using operand = typename product_shape<sizeof(T), DIM>::operand;

    DEVICE void publish() { fence_async_proxy(); }

    template <bool ADD>
    DEVICE void multiply(float (*s)[4], const uint32_t (&keys)[4], uint64_t columns) {
        if constexpr (sizeof(T) == 1)
            wgmma_fp8<STEP_COLUMNS, ADD>(s, keys, columns);
        else
            wgmma<T, STEP_COLUMNS, ADD, false>(s, keys, columns);
    }

    DEVICE void start(step_sums &s, operand &keys, uint32_t tile) {
        const smem_descriptor columns(tile);
        pin(keys[0]), pin(keys[1]);
        wgmma_fence();
#pragma unroll
        for (int half = 0; half < 2; half++) {
            multiply<false>(s[half], keys[half][0], columns.at(0));
#pragma unroll
            for (int i = 1; i < SLICES; i++)
                multiply<true>(s[half], keys[half][i],
                               columns.at(i / 4 * STEP_COLUMNS * PANEL_ROW_BYTES + i % 4 * 32));
            wgmma_commit();
        }
    }

    template <int HALF>
    DEVICE void finish(step_sums &s, operand &keys, uint32_t) {
        wgmma_wait<1 - HALF>();
        pin(s[HALF]), pin(keys[HALF]);
    }
};
