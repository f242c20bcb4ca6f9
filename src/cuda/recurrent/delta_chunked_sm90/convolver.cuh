// In a whole layer with one preparer, two warps convolve the keys ahead of it. Each has a panel, and a lane two
// channels, whose filter stays in its registers through an item.
#pragma once

#include "cuda/recurrent/chunked/convolve.cuh"
#include "cuda/recurrent/delta_chunked_sm90/layout.cuh"

struct convolver {
    const rapt_recurrent &p;
    shared_memory &shared;
    // By age. The filter is times -log2(e), and the taps that it lacks are 0.
    float2 taps[RAPT_MAX_CONV_WIDTH], bias, window[RAPT_MAX_AGES];

    METHOD static int panel() { return fresh_warp() - CONVOLVER_WARP; }
    METHOD static int own_channel() { return PANEL_COLUMNS * panel() + 2 * fresh_lane(); }

    METHOD static float2 load_pair(const char *from, int64_t step, int dtype, bool wanted, float by) {
        raw_element low, high;
        low.load(from, dtype, 0, wanted), high.load(from + step, dtype, 0, wanted);
        return {by * low.value(type_in<RAPT_BFLOAT16>(dtype)), by * high.value(type_in<RAPT_BFLOAT16>(dtype))};
    }

    METHOD void load_filter(const item &w) {
        const rapt_conv &conv = p.conv;
        const int own = own_channel(),
                  channel = rapt_first_channel(&p, {w.head, w.inputs.key_head}, RAPT_KEY_PART) + own;
#pragma unroll
        for (int age = 0; age < RAPT_MAX_CONV_WIDTH; age++)
            taps[age] = load_pair(rapt_at(&conv.weights, 0, conv.width - 1 - age, channel), conv.weights.head,
                                  conv.weights.dtype, own < p.dim && age < conv.width, -RAPT_LOG2_E);
        bias = load_pair(rapt_at(&conv.bias, 0, 0, channel), conv.bias.head, conv.bias.dtype,
                         own < p.dim && conv.bias.data, -RAPT_LOG2_E);
    }

    // The inputs before a token, which counts from the request's first.
    METHOD void load_window(const item &w, int token) {
        const int channel = own_channel();
        const char *row = w.inputs.k + (unsigned)(w.r.start + token) * p.k.token + 2 * channel;
#pragma unroll
        for (int age = 0; age < RAPT_MAX_AGES; age++) {
            uint32_t pair = 0;
            load_element(pair, row -= p.k.token, channel < p.dim && age < token ? 4 : 0);
            window[age] = unpack<bfloat>(pair);
        }
#pragma unroll 1
        for (int age = token; age < RAPT_MAX_AGES; age++) {
            const rapt_strided from = rapt_history_of(&p, w.r.source, &w.past, {w.head, w.inputs.key_head},
                                                      RAPT_KEY_PART, age - token);
            const float2 stored = load_pair(from.data + channel * from.step, from.step, RAPT_BFLOAT16,
                                            channel < p.dim && from.data, 1);
#pragma unroll
            for (int i = 0; i < RAPT_MAX_AGES; i++)
                window[i] = i == age ? stored : window[i];
        }
    }

    METHOD uint32_t next(uint32_t pair) {
        const float2 latest = unpack<bfloat>(pair);
        float2 sum = bias;
#pragma unroll
        for (int age = RAPT_MAX_AGES; age >= 0; age--) {
            const float2 x = age ? window[age - 1] : latest;
            sum = {fmaf(taps[age].x, x.x, sum.x), fmaf(taps[age].y, x.y, sum.y)};
        }
        window[2] = window[1], window[1] = window[0], window[0] = latest;
        return pack<bfloat>(silu_of_exponent(sum.x), silu_of_exponent(sum.y));
    }

    // Its rows past the chunk's end too, which the preparer then clears.
    METHOD void convolve(const char *tile) {
        constexpr int TURN = 8;
        const uint32_t first = shared_address(tile) + panel() * PANEL_BYTES + 4 * fresh_lane();
#pragma unroll 1
        for (uint32_t rows = first; rows < first + PANEL_BYTES; rows += TURN * PANEL_ROW_BYTES) {
            const auto address = [&](int i) { return (rows ^ 16 * i) + i * PANEL_ROW_BYTES; };
            uint32_t x[TURN];
#pragma unroll
            for (int i = 0; i < TURN; i++)
                x[i] = load_shared_word(address(i));
#pragma unroll
            for (uint32_t &pair : x)
                pair = next(pair);
#pragma unroll
            for (int i = 0; i < TURN; i++)
                store_shared(address(i), x[i]);
        }
        fence_async_proxy();
    }

    METHOD void run() {
#pragma unroll 1
        for (unsigned n = 0;; n++) {
            const chunk_tokens &t = shared.tokens[n % STAGES];
            mbarrier_wait(&shared.stage_pipeline.full[n % STAGES], n / STAGES % 2);
            const int count = recomputed_uniform(t.info.count);
            if (count == ENDS_PREPARER)
                return;
            if (count != HOLDS_TRANSITION) {
                if (__any_sync(FULL_WARP, t.info.start == t.w->start))
                    load_filter(*t.w);
                load_window(*t.w, t.info.start - t.w->r.start);
                convolve(shared.tiles[n % STAGES].k);
            }
            mbarrier_arrive(&shared.is_convolved[n % STAGES]);
        }
    }
};
