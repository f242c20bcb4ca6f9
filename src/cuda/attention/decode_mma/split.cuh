// One split, from its tiles to its result.
#pragma once

#include "cuda/attention/decode_mma/ring.cuh"

template <typename F>
struct split : split_ring<F> {
    using base = split_ring<F>;
    using base::d, base::e, base::j, base::memory, base::warp, base::slots, base::KEYS, base::tile_rows,
        base::step_keys, base::stage_bytes;
    using typename base::role, typename base::queries, typename base::outputs;

    // Where a column of a warp's output lies in the ring, spread over the banks; and a row's maximum and sum.
    METHOD int staged(unsigned of_warp, unsigned row, unsigned column) const {
        return 4 * ((16 * of_warp + row) * F::COLUMNS + (column ^ ((row & 7) * 8)));
    }
    METHOD int staged_sums(int of_warp, int row) const {
        return this->stages() * stage_bytes() + 8 * (16 * of_warp + row);
    }

    METHOD void stage_output(const outputs &o, const online_softmax &state, role me, bool is_poisoned) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = lane_row(half);
            const float sum = quad_sum(state.row_sum[half]);
            if (16 * me.row_tile + row >= j.rows)
                continue;
            if (lane_column() == 0)
                *(float2 *)(memory + staged_sums(warp, row)) = {state.row_max[half], is_poisoned ? NAN : sum};
            const int first = staged(warp, row, (F::IS_QUANTISED ? 2 : 1) * lane_column());
            const auto column = [&](int n) { return memory + (first ^ n % 8 * 32) + n / 8 * 256; };
#pragma unroll
            for (int n = 0; n < F::COLUMNS / 8; n += 2) {
                const float *even = o[0][n] + 2 * half, *odd = o[0][n + 1] + 2 * half;
                if constexpr (F::IS_QUANTISED) {
                    *(float4 *)column(n) = {even[0], odd[0], even[1], odd[1]};
                } else {
                    *(float2 *)column(n) = {even[0], even[1]};
                    *(float2 *)column(n + 1) = {odd[0], odd[1]};
                }
            }
        }
    }

    // Combines the warp groups' results, into the output or into a partial result. Eight lanes take a row.
    METHOD void finish(role me, int partial_at) const {
        constexpr int WARP_QUADS = F::COLUMNS / 32, QUADS = F::HALVES * WARP_QUADS;
        const int warp_groups = rapt_min(me.warp_groups, (int)((unsigned)rapt_min(j.keys, step_keys()) /
                                                               RAPT_DECODE_TILE_KEYS(F::DIM, F::BITS))),
                  lane = lane_id() % 8;
#pragma unroll 1
        for (int first = 4 * warp; first < j.rows; first += (int)(blockDim.x / 8)) {
            const unsigned wanted = first + lane_id() / 8, r = rapt_min(wanted, j.rows - 1),
                           from = r / 16 * F::HALVES;
            const float2 own =
                lane < warp_groups
                    ? *(float2 *)(memory + staged_sums((lane << me.warp_group_log2) + from, r % 16))
                    : float2{-INFINITY, 0};
            const row_target target = tile_rows()[r].target;
            partial<QUADS> x = {{}, max_of_lanes(own.x, 1, 8)};
            const float weight = rapt_split_weight(own.x, x.row_max, d.a.factor),
                        sum = __fmul_rn(weight, own.y);
            int at = staged(from, r % 16, 4 * lane);
#pragma unroll 1
            for (int warp_group = 0; warp_group < warp_groups;
                 warp_group++, at += 64 * F::COLUMNS << me.warp_group_log2) {
                const float by = __shfl_sync(FULL_WARP, weight, warp_group, 8);
                x.row_sum = __fadd_rn(x.row_sum, __shfl_sync(FULL_WARP, sum, warp_group, 8));
#pragma unroll
                for (int i = 0; i < QUADS; i++)
                    add_weighted(x.o[i], by,
                                 *(float4 *)(memory + (at ^ i % 2 * 128) + i % WARP_QUADS / 2 * 256 +
                                             i / WARP_QUADS * 64 * F::COLUMNS));
            }
            const int shift = F::IS_TALL ? narrowing_shift(x, 8) : 0;
            if (wanted != r)
                continue;
            if (partial_at < 0)
                write_quads<!F::APPENDS>(d.a, target, lane, 8, x, d.a.factor);
            else if constexpr (F::IS_TALL)
                write_narrow_partial(d.a, partial_at + r, target, lane, 8, x, shift);
            else
                write_partial(d.a, partial_at + r, target, lane, 8, x);
        }
    }

    METHOD void end(const outputs &o, const online_softmax &state, role me, const int &partial_at) const {
        // The output waits for the ring's readers, and all learn of any warp's bad page.
        const bool is_poisoned = __syncthreads_or(slots.bad.offset >= 0);
        stage_output(o, state, me, is_poisoned);
        __syncthreads(); // all wait for every warp group's output
        finish(me, partial_at);
        if (is_poisoned)
            check_slot(d.a, e.s.index, slots.bad);
    }

    METHOD void run(const int &partial_at) const {
        this->change_rows_once_loaded();
        const role me = this->role_of_warp();
        const bool has_rows = 16 * me.row_tile < j.rows;
        online_softmax state = online_softmax::empty();
        output_units units = {};
        queries q;
        outputs o;
        clear(o[0]);
        this->for_each_step([&](int step, int stage) {
            if constexpr (F::Q_IN_REGISTERS) {
                if (step == 0 && has_rows) {
#pragma unroll
                    for (int i = 0; i < F::DIM / 16; i++)
                        ldmatrix(q[i][0], this->q_cursor(me).at(0, 2 * i));
                }
            }
            const int first = step * step_keys(), end = has_rows ? rapt_min(step_keys(), j.keys - first) : 0;
            const int span = F::TAKES_PAIRS && me.warp_group_log2 ? 2 * KEYS : KEYS;
#pragma unroll 1
            for (int offset = me.warp_group * span; offset < end; offset += me.warp_groups * span) {
                const uint32_t tile = shared_address(memory) + stage * stage_bytes() + offset * F::KEY_BYTES;
                if (span > KEYS && offset + KEYS < end)
                    this->template compute<F::TAKES_PAIRS ? 2 : 1>(o, state, units, q, me, tile,
                                                                   first + offset);
                else
                    this->template compute<1>(o, state, units, q, me, tile, first + offset);
            }
        });
        if constexpr (F::IS_SCALED)
            scale_rows(o[0], 0, units.from_units(0)), scale_rows(o[0], 1, units.from_units(1));
        this->end(o, state, me, partial_at);
    }
};
