// How a warp finishes its 16 rows by 256 columns of a job. The lanes of a quad work out its two rows in turn.
#pragma once

#include "cuda/attention/compressed_sm90/layout.cuh"
#include "cuda/ptx/mma.cuh"

using outputs = float[COLUMNS / 8][4];

struct row_writer {
    const compressed_params &w;
    const int warp;
    const uint32_t room; // for 16 rows of half the columns

    METHOD int group() const { return warp / 4; }
    METHOD int own_row() const { return warp % 4 * 16 + fresh_lane() / 4 + fresh_lane() % 2 * 8; }
    METHOD static float of_half(float x, int half) { return __shfl_sync(FULL_WARP, x, half, 4); }

    METHOD raw_element load_sink(const key_tile &tile) const {
        const rapt_attention &p = w.a.p;
        const unsigned head = tile.first_head + own_row();
        raw_element sink;
        sink.load(rapt_at(&p.sinks, 0, 0, head), p.sinks.dtype, 0, p.sinks.data && head < p.heads);
        return sink;
    }

    // The work tile has so many `rows`, which lie `step` apart.
    template <typename T>
    METHOD void store(const outputs &o, float by, char *to, unsigned step, int rows) const {
        constexpr int PART = COLUMNS / 2;
        const int lane = fresh_lane(), first = warp % 4 * 16 + lane / 16;
        const float factors[2] = {of_half(by, 0), of_half(by, 1)};
        const tile_cursor<16> staged(room, lane % 16, lane / 16);
        const uint32_t read = room + chunk_offset<16>(lane / 16, lane % 16);
        to += (uint64_t)first * step + (2 * COLUMNS * group() + lane % 16 * 16), rows -= first;
#pragma unroll
        for (int part = 0; part < 2; part++) {
#pragma unroll
            for (int n = 0; n < PART / 8; n += 2) {
                uint32_t pairs[4];
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    const float *x = o[part * PART / 8 + n + i / 2] + i % 2 * 2;
                    pairs[i] = pack<T>(x[0] * factors[i % 2], x[1] * factors[i % 2]);
                }
                stmatrix(staged.at(0, n), pairs);
            }
            __syncwarp(); // all wait for the rows
            uint4 x[8];
#pragma unroll
            for (int i = 0; i < 8; i++)
                x[i] = load_shared((read ^ i % 4 * 32) + 2 * i * PANEL_ROW_BYTES);
#pragma unroll
            for (int i = 0; i < 8; i++)
                store_global(to + (uint64_t)step * (2 * i) + 2 * PART * part, x[i], 2 * i < rows);
            __syncwarp(); // and the room's next writers for its readers
        }
    }

    // Calls change(a pair of the output, the same of one of `rows`, its half). The registers take turns at the
    // front, since unrolled this would be slow to fetch.
    template <int TURN, typename Change>
    METHOD void change_pairs(outputs &o, const char *own_row, int dtype, Change change) const {
        constexpr int N = COLUMNS / 8;
        const char *rows[2] = {pointer_of_lane(own_row, 0, 4), pointer_of_lane(own_row, 1, 4)};
#pragma unroll 1
        for (int first = COLUMNS * group() + fresh_lane() % 4 * 2, turn = 0; turn < N / TURN;
             turn++, first += 8 * TURN) {
            float2 front[2 * TURN];
#pragma unroll
            for (int i = 0; i < 2 * TURN; i++)
                front[i] = load_pair(rows[i % 2], dtype, first + i / 2 * 8, rows[i % 2]);
#pragma unroll
            for (int i = 0; i < 2 * TURN; i++)
                front[i] = {change(o[i / 2][i % 2 * 2], front[i].x, i % 2),
                            change(o[i / 2][i % 2 * 2 + 1], front[i].y, i % 2)};
#pragma unroll
            for (int i = 0; i < 2 * N; i++) {
                const int from = i + 2 * TURN;
                o[i / 2][i % 2 * 2] = from < 2 * N ? o[from / 2][i % 2 * 2] : front[from - 2 * N].x;
                o[i / 2][i % 2 * 2 + 1] = from < 2 * N ? o[from / 2][i % 2 * 2 + 1] : front[from - 2 * N].y;
            }
        }
    }

    // Leaves `by` at 1.
    METHOD void add_prior(outputs &o, const row_target &target, float &by, float &lse) const {
        const rapt_view &prior = w.a.p.prior_out;
        const rapt_prior_shares shares = rapt_share_with_prior(&lse, target.prior.lse);
        const float own[2] = {of_half(by * shares.own, 0), of_half(by * shares.own, 1)},
                    other[2] = {of_half(shares.prior, 0), of_half(shares.prior, 1)};
        const char *row = shares.prior != 0 ? numbered_row(w.a.p, prior, target.prior.row) : nullptr;
        const auto add = [&](float x, float given, int half) {
            return with_prior(x, own[half], given, other[half]);
        };
        prior.dtype == RAPT_BFLOAT16 ? change_pairs<4>(o, row, RAPT_BFLOAT16, add)
                                     : change_pairs<2>(o, row, prior.dtype, add);
        by = 1;
        bar_sync(BOTH_HAVE_PRIORS, MATH_THREADS); // the writers wait for the readers, since it may be in place
    }

    METHOD void add_prior_and_gate(const key_tile &tile, outputs &o, float &by, float &lse) const {
        const rapt_attention &p = w.a.p;
        const job_place at = place_of(w, tile.job);
        const row_target target =
            target_of(p, at.outer, at.token, rapt_min(at.first_head + own_row(), p.heads - 1));
        const char *gate = has_prior(p) ? numbered_row(p, p.gate, target.prior.row) : target.gate;
        if (has_prior(p))
            add_prior(o, target, by, lse);
        if (p.gate.dtype)
            change_pairs<4>(o, gate, RAPT_BFLOAT16,
                            [](float x, float given, int) { return rapt_gated(x, given); });
    }

    // A scheduler writes the targets of a partial result.
    template <bool GENERAL>
    METHOD void finish(const key_tile &tile, outputs &o, const online_softmax &state, bool is_poisoned,
                       raw_element sink) const {
        const rapt_attention &p = w.a.p;
        const int rows = p.heads - tile.first_head;
        const bool is_second = fresh_lane() % 2, exists = own_row() < rows && fresh_lane() % 4 < 2;
        const float sums[2] = {quad_sum(state.row_sum[0]), quad_sum(state.row_sum[1])},
                    row_max = is_second ? state.row_max[1] : state.row_max[0];
        float sum = is_poisoned ? NAN : is_second ? sums[1] : sums[0];
        if (__any_sync(FULL_WARP, tile.is_split)) {
            constexpr int STEP = RAPT_NARROW_ROW_BYTES(DIM);
            const float largest[2] = {row_magnitude(o, 0), row_magnitude(o, 1)};
            const int shift = shift_into_half(__float_as_uint(is_second ? largest[1] : largest[0]) >> 16);
            narrow_head *head = (narrow_head *)(tile.out + own_row() * STEP);
            if (exists)
                head->scales[group()] = sum == 0 ? 0 : __fdividef(1, sum) * power_of_two(-shift);
            if (exists && !group())
                head->head.max_and_sum = {row_max, sum};
            return store<__half>(o, power_of_two(shift), tile.out + sizeof(narrow_head), STEP, rows);
        }
        float lse = finish_row(w.a, w.a.factor, row_max, sum, sink.value(p.sinks.dtype)),
              by = sum == 0 ? 0 : __fdividef(1, sum);
        if (GENERAL && (has_prior(p) || p.gate.dtype))
            add_prior_and_gate(tile, o, by, lse);
        if (exists && !group() && tile.lse)
            *(float *)((char *)tile.lse + (unsigned)own_row() * p.lse.head) = lse;
        store<bfloat>(o, by, tile.out, (unsigned)p.out.head, rows);
    }
};
