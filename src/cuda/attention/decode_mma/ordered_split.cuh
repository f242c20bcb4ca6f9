// A split with the bits of Hopper's prefill kernel, for batch invariance; mma.sync and wgmma sum alike.
//
// A step is one of that kernel's tiles. The warps share out its keys for the weights, and its columns for the
// values. Each adds up all the weights, since their order counts.
#pragma once

#include "cuda/attention/decode_mma/ring.cuh"

template <typename F>
struct ordered_split : split_ring<F> {
    using base = split_ring<F>;
    using base::d, base::e, base::j, base::memory, base::warp, base::slots, base::KEYS, base::TILE,
        base::tile_rows;
    static constexpr int STEP_KEYS = RAPT_SM90_TILE_KEYS(F::DIM), WARPS = STEP_KEYS / KEYS;
    // With a fifth warp, the first four have the columns.
    static constexpr int COLUMNS = F::DIM / (WARPS / 4 * 4);
    using outputs = float[COLUMNS / 8][4];
    using results = partial<COLUMNS / 16>[2]; // of the lane's rows

    // What the warps exchange: for each of a lane's rows its weights of each 16 keys, and each warp's maxima.
    METHOD float4 *weights(int half) const {
        return (float4 *)(tile_rows() + 16) + half * 2 * STEP_KEYS + lane_id();
    }
    METHOD float2 *maxima() const {
        return (float2 *)((float *)(tile_rows() + 16) + 16 * STEP_KEYS) + lane_id() / 4 * 8;
    }

    METHOD void find_scores(float (&s)[1][KEYS / 8][4], uint32_t step_tiles, int first_key) const {
#pragma unroll
        for (int step = 0; step < F::DIM / 16; step++) {
            uint32_t q[1][4];
            ldmatrix(q[0], this->q_cursor({}).at(0, 2 * step));
            add_scores<typename F::operand>(s, q, step_tiles + warp * TILE, step);
        }
        mask_scores(s[0], d.a, false, j.common, e.keys.end, first_key + warp * KEYS,
                    [&](int half) { return tile_rows()[lane_row(half)].scores; });
    }

    METHOD void share_weights(outputs &o, online_softmax &state, float (&s)[KEYS / 8][4]) const {
        const int lane = lane_id() % 4;
        const float2 own = {tile_max(s, 0), tile_max(s, 1)};
        if (lane == 0)
            maxima()[warp] = own;
        __syncthreads(); // all wait for every warp's maxima
        const float2 low = maxima()[lane], high = maxima()[rapt_min(lane + 4, WARPS - 1)];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float largest = quad_max(half ? fmaxf(low.y, high.y) : fmaxf(low.x, high.x));
            scale_rows(o, half, state.update_max(half, largest, {d.a.factor, d.a.headroom}));
            state.fold(s, half, d.a.factor);
#pragma unroll
            for (int n = 0; n < KEYS / 8; n += 2)
                weights(half)[2 * warp * KEYS + 16 * n] = {s[n][2 * half], s[n][2 * half + 1],
                                                           s[n + 1][2 * half], s[n + 1][2 * half + 1]};
        }
    }

    // The tiles past `keys` have not been loaded.
    METHOD void add_step(outputs &o, online_softmax &state, uint32_t step_tiles, int keys) const {
        using T = typename F::operand;
        const int chunk = F::K_CHUNKS + warp * COLUMNS / 8 + lane_id() / 16;
        const bool has_second_rows = j.rows > 8;
#pragma unroll
        for (int k = 0; k < STEP_KEYS / 16; k++) {
            uint32_t p[4], v[4];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const float4 x = !half || has_second_rows ? weights(half)[32 * k] : float4{};
                state.row_sum[half] = state.row_sum[half] + x.x + x.y + x.z + x.w;
                p[half] = pack<T>(x.x, x.y), p[2 + half] = pack<T>(x.z, x.w);
            }
#pragma unroll
            for (int n = 0; n < COLUMNS / 8; n += 2) {
                ldmatrix_trans(v, step_tiles + 16 * k / KEYS * TILE +
                                      chunk_offset<KEYS>(16 * k % KEYS + lane_id() % 16, chunk + n));
#pragma unroll
                for (uint32_t &pair : v)
                    pair = 16 * k < keys ? pair : 0;
                mma<T>(o[n], p, v[0], v[1]), mma<T>(o[n + 1], p, v[2], v[3]);
            }
        }
    }

    // To the output, or from a row of the partial results on.
    METHOD void write(const results &x, int partial_at) const {
        const int first = warp * COLUMNS / 4 + first_quad(false);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = lane_row(half);
            if (row < j.rows && partial_at < 0)
                write_quads(d.a, tile_rows()[row].target, first, 4, x[half], d.a.factor);
            else if (row < j.rows)
                write_partial(d.a, partial_at + row, tile_rows()[row].target, first, 4, x[half]);
        }
        __syncwarp(); // orders nothing: it tells the compiler that the warp is whole again
    }

    // A block that has all of a work tile's chunks merges them as it goes. Otherwise each is a partial result.
    METHOD void run(const int &partial_at) const {
        this->change_rows_once_loaded();
        const bool has_columns = warp * COLUMNS < F::DIM;
        const int first_tile = j.first_key / STEP_KEYS, first_chunk = rapt_chunk_of_tile(first_tile);
        online_softmax state = online_softmax::empty();
        results total = {{{}, -INFINITY, 0}, {{}, -INFINITY, 0}};
        outputs o;
        clear(o);
        this->for_each_step([&](int step, int stage) {
            const uint32_t tiles = shared_address(memory) + stage * this->stage_bytes();
            const int left = j.keys - step * STEP_KEYS, chunk = rapt_chunk_of_tile(first_tile + step);
            float s[1][KEYS / 8][4] = {};
            find_scores(s, tiles, j.first_key + step * STEP_KEYS);
            share_weights(o, state, s[0]);
            const bool is_poisoned = __syncthreads_or(slots.bad.offset >= 0); // all wait for the weights
            if (has_columns)
                add_step(o, state, tiles, left);
            if (left > STEP_KEYS && rapt_chunk_of_tile(first_tile + step + 1) == chunk)
                return;
            const bool merges = recomputed_uniform(partial_at) < 0;
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const auto own = partial_of<false>(o, half, state.row_max[half],
                                                   is_poisoned ? NAN : quad_sum(state.row_sum[half]));
                total[half] = merges ? followed_by(total[half], own, d.a.factor) : own;
            }
            if (has_columns && (!merges || left <= STEP_KEYS))
                write(total, merges ? -1 : partial_at + (chunk - first_chunk) * d.schedule.chunk_rows);
            state = online_softmax::empty(), clear(o);
        });
        check_slot(d.a, e.s.index, slots.bad);
    }
};
