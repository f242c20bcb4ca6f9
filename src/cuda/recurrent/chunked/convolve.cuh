// A layer's convolution, in place in a chunk's tiles.
#pragma once

#include "cuda/ptx/tile.cuh"
#include "cuda/recurrent/chunked/schedule.cuh"
#include "cuda/recurrent/conv.cuh"
#include "plan/combine.h"

// silu(x), from -x * log2(e).
DEVICE float silu_of_exponent(float exponent) {
    return rapt_quick_quotient(exponent, fmaf(rapt_quick_exp2(exponent), -RAPT_LOG2_E, -RAPT_LOG2_E));
}

// The inputs before a token, which counts from the request's first, for four channels.
template <int DTYPE>
struct earlier_inputs {
    raw_quad<true> raw[RAPT_MAX_AGES];

    METHOD void load(const char *token_row, int64_t step, int token) {
#pragma unroll
        for (int age = 0; age < RAPT_MAX_AGES; age++)
            raw[age].load(token_row -= step, 0, DTYPE, age < token);
    }

    // history(age) gives the source's.
    template <typename History>
    METHOD void widen(float4 (&window)[RAPT_MAX_CONV_WIDTH], int token, History history) const {
#pragma unroll
        for (int age = 0; age < RAPT_MAX_AGES; age++)
            window[age] = raw[age].value(DTYPE);
#pragma unroll 1
        for (int age = token; age < RAPT_MAX_AGES; age++) {
            const rapt_strided from = history(age - token);
            raw_quad<false> stored;
            stored.load(from.data, from.step, DTYPE, from.data ? QUAD : 0);
#pragma unroll
            for (int i = 0; i < RAPT_MAX_AGES; i++)
                window[i] = i == age ? stored.value(DTYPE) : window[i];
        }
    }
};

// Four of a tile's columns, from `index`, in some of its rows. The filter's missing taps are zeros: through
// them an input that is not finite reaches a token or two more, in a request that it spoils anyway.
// AS_A_STEP, it has the bits of the layer's kernel, and the rows are whole turns.
template <int DTYPE, int ROWS, bool AS_A_STEP = false>
DEVICE void convolve_rows(const rapt_recurrent &p, const item &w, rapt_part part, char *tile, unsigned index,
                          int first_token, rapt_range rows) {
    constexpr int TURN = 4;
    const bool is_v = part == RAPT_VALUE_PART;
    const rapt_head head = {w.head, w.inputs.key_head};
    const int channel = (is_v ? w.first_column : 0) + (int)index, token = first_token + rows.begin;
    const int64_t step = rapt_part_view(&p, part)->token;
    earlier_inputs<DTYPE> before;
    before.load((is_v                    ? w.inputs.v
                 : part == RAPT_KEY_PART ? w.inputs.k
                                         : w.inputs.q) +
                    (unsigned)(w.r.start + token) * step + 2 * index,
                step, token);
    filter<DTYPE> f = {}; // unset, its registers would be taken from the start of the kernel
    f.load(p.conv, rapt_first_channel(&p, head, part) + channel, QUAD);
    if constexpr (!AS_A_STEP)
        f.scale(-RAPT_LOG2_E);
    float4 window[RAPT_MAX_CONV_WIDTH];
    before.widen(window, token, [&](int age) {
        const rapt_strided all = rapt_history_of(&p, w.r.source, &w.past, head, part, age);
        return rapt_strided{all.data ? all.data + channel * all.step : nullptr, all.step};
    });
#pragma unroll 1
    for (int row = rows.begin; row < rows.end; row += TURN) {
        const uint32_t first = shared_address(tile) + chunk_offset<ROWS>(row, index / 8) + index % 8 * 2;
        const auto address = [&](int i) { return (first ^ 16 * i) + i * PANEL_ROW_BYTES; };
        float2 x[TURN];
        uint2 results[TURN];
#pragma unroll
        for (int i = 0; i < TURN; i++)
            x[i] = load_shared_floats(address(i));
#pragma unroll
        for (int i = 0; i < TURN; i++) {
            const float4 latest = widen_quad({__float_as_uint(x[i].x), __float_as_uint(x[i].y)}, DTYPE),
                         sums = f.slide(window, latest, RAPT_MAX_CONV_WIDTH, !AS_A_STEP);
            results[i] = narrow_quad(AS_A_STEP ? sums
                                               : float4{silu_of_exponent(sums.x), silu_of_exponent(sums.y),
                                                        silu_of_exponent(sums.z), silu_of_exponent(sums.w)},
                                     DTYPE);
        }
#pragma unroll
        for (int i = 0; i < TURN; i++)
            store_shared(address(i), results[i], AS_A_STEP || row + i < rows.end);
    }
}
