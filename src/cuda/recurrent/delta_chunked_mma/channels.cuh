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

    // A row of a panel is one matrix of ldmatrix(), so four move at once. The lane gives a part of the row that
    // lies `further` than the first; the two numbers have no bit in common.
    METHOD uint32_t address(const char *panel, int first, unsigned further) const {
        return shared_address(panel) + (chunk_offset<CHUNK>(further, lane & 7) ^ first % 8 * 16) +
               first * PANEL_ROW_BYTES;
    }

    template <int COUNT>
    METHOD void load_rows(uint32_t (&x)[COUNT], const char *panel, int first = 0) const {
#pragma unroll
        for (int t = 0; t < COUNT; t += 4)
            ldmatrix(*(uint32_t (*)[4])(x + t), address(panel, first + t, lane >> 3));
    }

    // Stores pair_of(i) to COUNT rows from the first on.
    template <int COUNT, typename PairOf>
    METHOD void store_rows(char *panel, int first, PairOf pair_of) const {
#pragma unroll
        for (int t = 0; t < COUNT; t += 4) {
            const uint32_t x[4] = {pair_of(t), pair_of(t + 1), pair_of(t + 2), pair_of(t + 3)};
            if constexpr (FROM_HOPPER_ON)
                stmatrix(address(panel, first + t, lane >> 3), x);
#pragma unroll
            for (int i = 0; i < 4 && !FROM_HOPPER_ON; i++)
                store_shared(
                    shared_address(panel) + chunk_offset<CHUNK>(first + t + i, lane / 4) + lane % 4 * 4, x[i]);
        }
    }

    // Those in 16 bits have come with the tiles, and lie in the one that is still to be made.
    METHOD void load_gates(const char *from, int count, int panel) {
        if (p.gates.g.dtype == RAPT_FLOAT32) {
#pragma unroll
            for (int t = 0; t < CHUNK; t++, from += p.gates.g.token)
                since[t] = t < count ? __ldg((const float2 *)from) : float2{};
        } else {
            uint32_t pairs[CHUNK];
            load_rows(pairs, to.k_to_end + panel * PANEL_BYTES);
#pragma unroll
            for (int t = 0; t < CHUNK; t++)
                since[t] = unpack<T>(pairs[t]);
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
        if (__any_sync(FULL_WARP, count < CHUNK)) {
#pragma unroll
            for (int t = 0; t < CHUNK; t++)
                since[t] = t < count ? since[t] : float2{};
            __syncwarp(); // orders nothing: it keeps this a branch
        }
#pragma unroll
        for (int t = 0; t < CHUNK; t++) {
            const float2 g = since[t];
            sum = {sum.x + g.x, sum.y + g.y};
            since[t] = {rapt_quick_exp2(g.x * RAPT_LOG2_E), rapt_quick_exp2(g.y * RAPT_LOG2_E)},
            until[t] = {1, 1};
        }
        load_rows(k, to.k + panel * PANEL_BYTES);
        *(float2 *)&to.decay[panel * PANEL_COLUMNS + lane / 8 * 16 + lane % 4 * 4 + lane / 4 % 2 * 2] = {
            careful_exp(sum.x), careful_exp(sum.y)};
    }

    METHOD static uint32_t times(uint32_t pair, float2 by) {
        return multiply_pairs<T>(pair, pack<T>(by.x, by.y));
    }

    // sums += [the later k; the later q] [the earlier k]^T. Then the blocks double.
    METHOD void relate(int level, int at, float (&sums)[4]) {
        char *keys = to.k_to_end + at, *queries = to.k_to_end + F::TILE + spare;
        const int size = 1 << level;
        const auto later_token = [&](int i) { return earlier_token(level, i) + size; };
        uint32_t q[HALF_CHUNK];
#pragma unroll
        for (int first = 0; first < HALF_CHUNK; first += 4)
            ldmatrix(*(uint32_t (*)[4])(q + first),
                     address(to.q + at, later_token(first),
                             level > 1 ? lane >> 3 : earlier_token(level, lane >> 3)));
        store_rows<HALF_CHUNK>(keys, 0, [&](int i) { return times(k[later_token(i)], since[later_token(i)]); });
        store_rows<HALF_CHUNK>(keys, HALF_CHUNK, [&](int i) {
            const int early = earlier_token(level, i);
            return level ? times(k[early], until[early]) : k[early];
        });
        store_rows<HALF_CHUNK>(queries, 0, [&](int i) { return times(q[i], since[later_token(i)]); });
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
        // And the next rows for the products. This is a loop, or ptxas would start on later levels, and spill.
        do
            __syncwarp();
        while (__any_sync(FULL_WARP, p.dim < 0));
#pragma unroll
        for (int i = 0; i < HALF_CHUNK; i++) {
            const int t = earlier_token(level, i), middle = t | (size - 1);
            const float2 early = since[middle], late = since[middle + size]; // which changes last
            until[t] = {until[t].x * late.x, until[t].y * late.y};
            since[t + size] = {since[t + size].x * early.x, since[t + size].y * early.y};
        }
    }

    // Gives half of the tokens' q and k their decays since the chunk's start.
    METHOD void decay_half(int at, int first) const {
        uint32_t q[HALF_CHUNK];
        load_rows(q, to.q + at, first);
        store_rows<HALF_CHUNK>(to.k + at, first, [&](int i) { return times(k[first + i], since[first + i]); });
        store_rows<HALF_CHUNK>(to.q + at, first, [&](int i) { return times(q[i], since[first + i]); });
    }

    // From the log decays in `since`: makes a panel of the stage's three tiles and of its decays.
    METHOD void take_panel(int count, int panel, float (&sums)[LEVELS][4]) {
        const int at = panel * PANEL_BYTES;
        begin_panel(count, panel);
#pragma unroll
        for (int level = 0; level < LEVELS - 1; level++)
            relate(level, at, sums[level]);
        decay_half(at, 0); // which frees registers
        relate(LEVELS - 1, at, sums[LEVELS - 1]);
        store_rows<CHUNK>(to.k_to_end + at, 0, [&](int t) { return times(k[t], until[t]); });
        decay_half(at, HALF_CHUNK);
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
