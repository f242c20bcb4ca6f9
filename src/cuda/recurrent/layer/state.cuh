// The block's columns of the state, in registers. A warp has whole columns, so a product needs no barrier, and
// a lane has blocks of 4 rows by 4 columns, which it moves as quads whichever way round the pool is.
#pragma once

#include "cuda/recurrent/layer/layout.cuh"

template <typename F>
struct held_state {
    static constexpr int BLOCKS = 4, ROW_LANES = F::DIM / (BLOCKS * QUAD), COLUMN_LANES = 32 / ROW_LANES;
    const rapt_recurrent &p;
    int row_lane, column;   // the second among the block's
    float4 s[BLOCKS][QUAD]; // a quad lies along the pool's contiguous axis, as neighbouring lanes do

    METHOD void locate(int warp, unsigned lane) {
        row_lane = (int)(p.pool.transposed ? lane % ROW_LANES : lane / COLUMN_LANES);
        column =
            warp * F::WARP_COLUMNS + QUAD * (int)(p.pool.transposed ? lane / ROW_LANES : lane % COLUMN_LANES);
    }

    METHOD int row(int block) const { return QUAD * (row_lane + block * ROW_LANES); }

    // Calls visit(its address, whether it exists, the quad) for each. A lean form's strides within a head fit
    // 32 bits.
    template <typename Visit>
    METHOD void for_each_quad(int slot, int head, int first_column, Visit visit) {
        const unsigned row_step = (unsigned)p.pool.state.token, column_step = (unsigned)p.pool.column,
                       quad_step = p.pool.transposed ? column_step : row_step;
        const int rows = slot >= 0 && first_column + column < p.dim_v ? p.dim - row(0) : 0;
        char *first = address_in<F>(p.pool.state, slot, row(0), head) + (first_column + column) * column_step;
#pragma unroll
        for (int i = 0; i < BLOCKS; i++, first += QUAD * ROW_LANES * row_step) {
            char *at = first;
#pragma unroll
            for (int quad = 0; quad < QUAD; quad++, at += quad_step)
                visit(at, i * QUAD * ROW_LANES < rows, s[i][quad]);
        }
    }

    // Quad by quad through the front of the registers, which keeps the general form short.
    template <typename Visit>
    METHOD void for_each_in_turn(int slot, int head, int first_column, Visit visit) {
        const bool transposed = p.pool.transposed;
        const int columns = slot < 0 ? 0 : p.dim_v - first_column - column;
#pragma unroll 1
        for (int i = 0; i < BLOCKS; i++) {
            const int rows = p.dim - row(i);
            float4 front[QUAD];
#pragma unroll
            for (int quad = 0; quad < QUAD; quad++) {
                front[quad] = s[0][quad];
                visit(rapt_state_at(&p.pool, slot, head, row(i) + quad * !transposed,
                                    first_column + column + quad * transposed),
                      quad < (transposed ? columns : rows) ? (transposed ? rows : columns) : 0, front[quad]);
            }
#pragma unroll
            for (int j = 0; j < BLOCKS * QUAD; j++)
                s[j / QUAD][j % QUAD] =
                    j / QUAD + 1 < BLOCKS ? s[(j / QUAD + 1) % BLOCKS][j % QUAD] : front[j % QUAD];
        }
    }

    // widen() ends it.
    METHOD void start_load(int slot, int head, int first_column) {
        const int dtype = p.pool.state.dtype;
        if constexpr (!F::IS_LEAN) {
            for_each_in_turn(slot, head, first_column, [&](const char *from, int count, float4 &to) {
                raw_quad<false> x;
                x.load_from(from, dtype, 0, count), to = x.value(dtype);
            });
        } else if (!F::STAYS_PACKED && dtype == RAPT_FLOAT32) {
            for_each_quad(slot, head, first_column, [](const char *from, bool exists, float4 &to) {
                to = exists ? __ldcs((const float4 *)from) : float4{}; // L2 then keeps the records and the code
            });
        } else {
            for_each_quad(slot, head, first_column, [](const char *from, bool exists, float4 &to) {
                if constexpr (F::STAYS_PACKED) {
                    const float2 packed = exists ? __ldcs((const float2 *)from) : float2{};
                    to = {packed.x, packed.y};
                } else
                    to = exists ? load_quad<F::DTYPE>(from) : float4{};
            });
        }
    }

    METHOD void widen() {
        if constexpr (F::STAYS_PACKED) {
#pragma unroll
            for (int i = 0; i < BLOCKS * QUAD; i++) {
                float4 &x = s[i / QUAD][i % QUAD];
                x = widen_quad({__float_as_uint(x.x), __float_as_uint(x.y)}, F::DTYPE);
            }
        }
    }

    METHOD void store(int slot, int head, int first_column) {
        const int dtype = p.pool.state.dtype;
        if constexpr (!F::IS_LEAN)
            for_each_in_turn(slot, head, first_column,
                             [&](char *to, int count, float4 x) { store_to<false>(to, dtype, 0, count, x); });
        else
            for_each_quad(slot, head, first_column, [&](char *to, bool exists, float4 x) {
                if (exists)
                    dtype == RAPT_FLOAT32 && !F::STAYS_PACKED ? store_quad<RAPT_FLOAT32>(to, x)
                                                              : store_quad<F::DTYPE>(to, x);
            });
    }

    // y[i] += x[i] @ S. The lanes that share columns each end with one.
    METHOD void apply(float *y, int y_step, const float *x, int count) const {
        const int lane = row_lane, apart = p.pool.transposed ? 1 : COLUMN_LANES;
        y += column + lane % 2 * 2 + lane / 2 % 2, x += row(0);
#pragma unroll 1
        for (int i = 0; i < count; i++, y += y_step, x += F::DIM) {
            float4 sums = {};
            if (p.pool.transposed) {
#pragma unroll
                for (int block = 0; block < BLOCKS; block++) {
                    const float4 by = *(const float4 *)(x + block * QUAD * ROW_LANES);
                    sums = {dot(by, s[block][0], sums.x), dot(by, s[block][1], sums.y),
                            dot(by, s[block][2], sums.z), dot(by, s[block][3], sums.w)};
                }
            } else {
#pragma unroll
                for (int block = 0; block < BLOCKS; block++) {
                    const float4 by = *(const float4 *)(x + block * QUAD * ROW_LANES);
#pragma unroll
                    for (int quad = 0; quad < QUAD; quad++)
                        add_weighted(sums, (&by.x)[quad], s[block][quad]);
                }
            }
            exchange(sums.x, sums.z, apart, lane * apart), exchange(sums.y, sums.w, apart, lane * apart);
            float low = __fadd_rn(sums.x, sums.z), high = __fadd_rn(sums.y, sums.w);
            exchange(low, high, 2 * apart, lane * apart);
            float total = __fadd_rn(low, high);
#pragma unroll
            for (int distance = QUAD; distance < ROW_LANES; distance *= 2)
                total = __fadd_rn(total, __shfl_xor_sync(FULL_WARP, total, distance * apart));
            if (lane < QUAD)
                *y = __fadd_rn(*y, total);
        }
    }

    // S = (whole + rest) * S + the sum of outer(keys[i], added[i]).
    template <bool TRANSPOSED>
    METHOD void add_tokens(const layer_control<F> &c, const float *keys, const float *added, int added_step,
                           int count) {
#pragma unroll
        for (int block = 0; block < BLOCKS; block++) {
            const float4 whole = *(const float4 *)(c.whole + row(block)),
                         rest = *(const float4 *)(c.rest + row(block));
#pragma unroll
            for (int i = 0; i < QUAD * QUAD; i++) {
                const int own = TRANSPOSED ? i % QUAD : i / QUAD;
                float &x = (&s[block][i / QUAD].x)[i % QUAD];
                x = fmaf((&whole.x)[own], x, __fmul_rn((&rest.x)[own], x));
            }
        }
        keys += row(0), added += column;
#pragma unroll 1
        for (int i = 0; i < count; i++, keys += F::DIM, added += added_step) {
            const float4 u = *(const float4 *)added;
#pragma unroll
            for (int block = 0; block < BLOCKS; block++) {
                const float4 k = *(const float4 *)(keys + block * QUAD * ROW_LANES);
#pragma unroll
                for (int quad = 0; quad < QUAD; quad++)
                    TRANSPOSED ? add_weighted(s[block][quad], (&u.x)[quad], k)
                               : add_weighted(s[block][quad], (&k.x)[quad], u);
            }
        }
    }
};
