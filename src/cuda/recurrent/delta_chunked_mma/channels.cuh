// A chunk's decays where each channel has its own, by the warp that prepares it.
//
// They do not factor out of K K^T, and may be 0, so nothing is divided by them. A pair of tokens is instead
// related at the level where their numbers part: the later one carries the decay from the middle of their
// common block, and the earlier one that up to it.
#pragma once

#include "cuda/recurrent/delta_chunked_mma/layout.cuh"

constexpr int LEVELS = 4, HALF_CHUNK = CHUNK / 2;
static_assert(CHUNK == 1 << LEVELS);

// The i-th of the tokens that are in the earlier half of their block.
DEVICE int earlier_token(int level, int i) {
    return (i >> level << (level + 1)) + (i & ((1 << level) - 1));
}

// A lane has two channels of all the tokens, of one panel at a time.
template <typename F>
struct channel_decays {
    using T = typename F::operand;
    const rapt_recurrent &p;
    stage<F> &to;
    const int lane;
    const int spare; // where a second warp has its own rows beside the tiles, from those of the first
    float2 since[CHUNK],
        until[CHUNK]; // the decay from the start of a token's block, its own included; and to the end
    uint32_t k[CHUNK];

    METHOD uint32_t address(const char *panel, int row) const {
        return shared_address(panel) + row * PANEL_ROW_BYTES + (4 * lane ^ row % 8 * 16);
    }

    // Those in 16 bits have come with the tiles, and lie in the one that is still to be made.
    METHOD void load_gates(const char *from, int count, int panel) {
        if (p.gates.g.dtype == RAPT_FLOAT32) {
#pragma unroll
            for (int t = 0; t < CHUNK; t++, from += p.gates.g.token)
                since[t] = t < count ? __ldg((const float2 *)from) : float2{};
        } else {
#pragma unroll
            for (int t = 0; t < CHUNK; t++)
                since[t] = unpack<T>(load_shared_word(address(to.k_to_end + panel * PANEL_BYTES, t)));
        }
    }

    template <typename Activate>
    METHOD void activate_gates(float2 bias, Activate activate) {
#pragma unroll
        for (float2 &g : since)
            g = {activate(g.x + bias.x), activate(g.y + bias.y)};
    }

    // Leaves the log decays in `since`.
    METHOD void find_logs(const item &w, int start, int count, int panel) {
        const float rate = w.inputs.gates.rate;
        const rapt_gates &gates = p.gates;
        const int channel = panel * PANEL_COLUMNS + 2 * lane;
        const bool exists = channel < p.dim;
        const float2 bias = exists ? float2{w.inputs.gates.bias + rapt_dt_bias(&gates, w.head, channel),
                                            w.inputs.gates.bias + rapt_dt_bias(&gates, w.head, channel + 1)}
                                   : float2{};
        load_gates(w.inputs.g + start * gates.g.token + 4 * channel, exists ? count : 0, panel);
        if (gates.lower_bound < 0)
            activate_gates(bias, [&](float x) { return gates.lower_bound * rapt_sigmoid(rate * x); });
        else if (gates.a_log.data)
            activate_gates(bias, [&](float x) { return -rate * rapt_softplus(x); });
    }

    METHOD void begin_panel(int count, int panel) {
        float2 sum = {};
#pragma unroll
        for (int t = 0; t < CHUNK; t++) {
            const float2 g = t < count ? since[t] : float2{};
            sum = {sum.x + g.x, sum.y + g.y};
            since[t] = {fast_exp2(g.x * RAPT_LOG2_E), fast_exp2(g.y * RAPT_LOG2_E)}, until[t] = {1, 1};
            k[t] = load_shared_word(address(to.k + panel * PANEL_BYTES, t));
        }
        *(float2 *)&to.decay[panel * PANEL_COLUMNS + lane / 8 * 16 + lane % 4 * 4 + lane / 4 % 2 * 2] = {
            careful_exp(sum.x), careful_exp(sum.y)};
    }

    METHOD static uint32_t times(uint32_t pair, float2 by) {
        return multiply_pairs<T>(pair, pack<T>(by.x, by.y));
    }

    // sums += [the later k; the later q] [the earlier k]^T. Then the blocks double.
    METHOD void relate(int level, int at, float (&sums)[4]) {
        char *keys = to.k_to_end + at, *queries = to.k_to_end + F::TILE + spare;
        uint32_t q[HALF_CHUNK];
#pragma unroll
        for (int i = 0; i < HALF_CHUNK; i++)
            q[i] = load_shared_word(address(to.q + at, earlier_token(level, i) + (1 << level)));
        const int size = 1 << level;
#pragma unroll
        for (int i = 0; i < HALF_CHUNK; i++) {
            const int early = earlier_token(level, i), late = early + size;
            store_shared(address(keys, i), times(k[late], since[late]));
            store_shared(address(queries, i), times(q[i], since[late]));
            store_shared(address(keys, HALF_CHUNK + i), level ? times(k[early], until[early]) : k[early]);
        }
        __syncwarp(); // the products wait for every lane's channels
        const tile_cursor<CHUNK> later(shared_address(lane & 8 ? queries : keys), lane % 8, lane / 16);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t left[4], right[4];
            ldmatrix(right,
                     shared_address(keys) + chunk_offset<CHUNK>(HALF_CHUNK + lane % 8, 4 * half + lane / 8));
#pragma unroll
            for (int step = 0; step < 2; step++) {
                ldmatrix(left, later.at(0, 4 * half + 2 * step));
                mma<T>(sums, left, right[2 * step], right[2 * step + 1]);
            }
        }
        __syncwarp(); // and the next rows for the products
#pragma unroll
        for (int i = 0; i < HALF_CHUNK; i++) {
            const int t = earlier_token(level, i), middle = t | (size - 1);
            const float2 early = since[middle], late = since[middle + size]; // which changes last
            until[t] = {until[t].x * late.x, until[t].y * late.y};
            since[t + size] = {since[t + size].x * early.x, since[t + size].y * early.y};
        }
    }

    // From the log decays in `since`: makes a panel of the stage's three tiles and of its decays.
    METHOD void take_panel(int count, int panel, float (&sums)[LEVELS][4]) {
        const int at = panel * PANEL_BYTES;
        begin_panel(count, panel);
#pragma unroll
        for (int level = 0; level < LEVELS; level++)
            relate(level, at, sums[level]);
        uint32_t q[CHUNK];
#pragma unroll
        for (int t = 0; t < CHUNK; t++)
            q[t] = load_shared_word(address(to.q + at, t));
#pragma unroll
        for (int t = 0; t < CHUNK; t++) {
            store_shared(address(to.q + at, t), times(q[t], since[t]));
            store_shared(address(to.k + at, t), times(k[t], since[t]));
            store_shared(address(to.k_to_end + at, t), times(k[t], until[t]));
        }
    }

    // Replaces the stage's products below the diagonal, or adds to them.
    METHOD void put_products(const float (&sums)[LEVELS][4], bool adds) const {
#pragma unroll
        for (int i = 0; i < 4 * LEVELS; i++) {
            const int level = i / 4, late = lane / 4, early = lane % 4 * 2 + i % 2;
            float &product = to.products[i % 4 / 2 * CHUNK + earlier_token(level, late) + (1 << level)]
                                        [earlier_token(level, early)];
            if (late >> level == early >> level)
                product = adds ? product + sums[level][i % 4] : sums[level][i % 4];
        }
    }

    // An ordered form sums each panel by itself, since a step gives them to two warps.
    METHOD void run(const item &w, int start, int count) {
        float sums[LEVELS][4] = {};
#pragma unroll 1
        for (int panel = 0; panel < PANELS<F::DIM>; panel++) {
            find_logs(w, start, count, panel);
            take_panel(count, panel, sums);
            if constexpr (F::IS_ORDERED)
                put_products(sums, panel), clear(sums);
        }
        if constexpr (!F::IS_ORDERED)
            put_products(sums, false);
    }
};
