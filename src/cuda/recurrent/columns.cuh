// 16 columns of a head's state in a warp's registers, transposed, as the accumulators of a product.
#pragma once

#include "cuda/recurrent/elements.cuh"
#include "cuda/recurrent/pool.cuh"

// Calls visit(its address, the element) for each that exists. Unless the rows are EIGHTS they may be any
// number.
template <bool EIGHTS, int N, typename Visit>
DEVICE void for_each_element(const rapt_recurrent &p, int slot, int head, int first_column, float (&s)[N][4],
                             Visit visit) {
    const int lane = fresh_lane(), column = first_column + lane / 4;
    char *row = rapt_state_at(&p.pool, slot, head, lane % 4 * 2, column);
#pragma unroll
    for (int n = 0; n < N; n++, row += 8 * p.pool.state.token)
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (8 * n + (EIGHTS ? 0 : lane % 4 * 2 + i % 2) < p.dim && column + i / 2 * 8 < p.dim_v)
                visit(row + i % 2 * p.pool.state.token + i / 2 * 8 * p.pool.column, s[n][i]);
}

// Takes the columns through the rows that a record keeps, by the recurrence. That is seldom needed, so the
// registers take turns at the front of a short loop.
template <int N>
DEVICE void add_recorded_rows(float (&s)[N][4], const rapt_record_layout &l, int dtype, const char *record,
                              uint32_t rows, int first_column) {
    constexpr int TURN = 4;
    static_assert(N % TURN == 0);
#pragma unroll 1
    for (; rows; rows &= rows - 1) {
        const char *row = record + l.rows_at + (__ffs((int)rows) - 1) * l.row_bytes;
        const rapt_row_gates gates = *(const rapt_row_gates *)row;
        float added[2] = {}, known[2] = {};
#pragma unroll 1
        for (int turn = 0; turn < 2 * N; turn += TURN) { // round twice: to decay and read them, and to add
            const bool adds = turn >= N;
            const int lane = fresh_lane();
#pragma unroll
            for (int half = 0; half < 2 && turn == N; half++) {
                const int column = first_column + lane / 4 + 8 * half;
                const float v = column < l.sizes.dim_v
                                    ? rapt_load(row + rapt_in_row(&l, RAPT_VALUE_PART), dtype, column)
                                    : 0;
                known[half] += __shfl_xor_sync(FULL_WARP, known[half], 1);
                known[half] += __shfl_xor_sync(FULL_WARP, known[half], 2);
                added[half] = gates.beta * (l.sizes.rule == RAPT_NO_ERASING ? v : v - known[half]);
            }
            float front[TURN][4];
#pragma unroll
            for (int i = 0; i < 2 * TURN; i++) {
                const int d = 8 * (turn - adds * N + i / 2) + lane % 4 * 2 + i % 2;
                const bool has_own = l.sizes.rule == RAPT_CHANNEL_GATES && d < l.sizes.dim;
                raw_element k, own;
                k.load(row + rapt_in_row(&l, RAPT_KEY_PART), dtype, d, d < l.sizes.dim);
                own.load(row + rapt_in_row(&l, RAPT_TOKEN_PARTS), RAPT_FLOAT32, d, has_own);
                const float key = k.value(dtype) * gates.key_factor,
                            decay =
                                adds ? 1 : rapt_quick_exp(has_own ? own.value(RAPT_FLOAT32) : gates.log_decay);
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    float &x = front[i / 2][2 * half + i % 2];
                    x = fmaf(key, added[half], s[i / 2][2 * half + i % 2] * decay);
                    known[half] = fmaf(key, x, known[half]);
                }
            }
#pragma unroll
            for (int i = 0; i < 4 * N; i++)
                s[i / 4][i % 4] = i / 4 + TURN < N ? s[(i / 4 + TURN) % N][i % 4] : front[i / 4 % TURN][i % 4];
        }
    }
}
