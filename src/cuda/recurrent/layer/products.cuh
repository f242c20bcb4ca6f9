// A chunk's arithmetic, once its rows are in the block's memory. docs/internals/recurrent-layer.md has the
// formulas.
#pragma once

#include "cuda/recurrent/layer/output.cuh"
#include "cuda/recurrent/layer/state.cuh"

template <typename F>
struct chunk_products : output_writer<F> {
    using base = layer_block<F>;
    using base::d, base::p, base::l, base::c, base::warp, base::lane, base::dtype, base::warps, base::row,
        base::key, base::sum;
    int first_column;
    int rows_at; // of the first that pull-backs count

    // A lane's four elements of k or v.
    METHOD raw_quad<true> part_of(int index, rapt_part part, int first) const {
        const char *from = row(index) + rows_at + rapt_in_row(&l, part) + first * this->element_bytes();
        uint4 bits = {};
        if (this->has_element(part, first) && dtype() == RAPT_FLOAT32)
            bits = *(const uint4 *)from;
        else if (this->has_element(part, first))
            bits = {((const uint2 *)from)->x, ((const uint2 *)from)->y};
        return {{{bits.x}, {bits.y}, {bits.z}, {bits.w}}};
    }

    // By a warp, for N vectors from the `first`, each through its own rows, if it has any. With S the state
    // after those and S0 that before them, x @ S + y becomes x @ S0 + y. For keys, x and y begin as zeros, and
    // end so that the sum is what the last row adds. `skip` is Mamba-2's D.
    template <int N>
    METHOD void pull_back(int first, const uint32_t (&rows)[N], bool are_keys, float skip) const {
        float4 *to_x = (float4 *)(are_keys ? key(first) : this->query(first)) + lane, x[N][F::QUADS] = {},
               y[N] = {};
#pragma unroll
        for (int i = 0; i < N * F::QUADS; i++)
            if (!are_keys && rows[i / F::QUADS])
                x[i / F::QUADS][i % F::QUADS] = to_x[32 * i];
        uint32_t left = rows[0] | rows[N - 1];
        int index = rapt_last_bit(left);
        float4 next_keys[F::QUADS];
#pragma unroll
        for (int i = 0; i < F::QUADS; i++)
            next_keys[i] = part_of(index, RAPT_KEY_PART, 128 * i + QUAD * lane).value(dtype());
#pragma unroll 1
        while (left) {
            float4 k[F::QUADS], decays[F::QUADS];
            float seen[N] = {};
#pragma unroll
            for (int i = 0; i < N * F::QUADS; i++)
                k[i / N] = next_keys[i / N], seen[i % N] = dot(k[i / N], x[i % N][i / N], seen[i % N]);
#pragma unroll
            for (int n = 0; n < N; n++)
                seen[n] = __fadd_rn(seen[n], __shfl_xor_sync(FULL_WARP, seen[n], 1));
            // All this is done while the other shuffles are under way.
            left ^= 1u << index;
            const int next_index = rapt_last_bit(left | 1);
            const char *from = row(index) + rows_at;
            const rapt_row_gates gates = *(const rapt_row_gates *)from;
            const float4 v = part_of(index, RAPT_VALUE_PART, first_column + QUAD * lane).value(dtype());
#pragma unroll
            for (int i = 0, channel = QUAD * lane; i < F::QUADS; i++, channel += 128) {
                next_keys[i] = part_of(next_index, RAPT_KEY_PART, channel).value(dtype());
                float4 logs = {gates.log_decay, gates.log_decay, gates.log_decay, gates.log_decay};
                if (p.gates.per_channel && channel < p.dim)
                    logs = quad_at(from + rapt_in_row(&l, RAPT_TOKEN_PARTS), RAPT_FLOAT32, channel);
                decays[i] = {rapt_quick_exp(logs.x), rapt_quick_exp(logs.y), rapt_quick_exp(logs.z),
                             rapt_quick_exp(logs.w)};
            }
#pragma unroll
            for (int i = N; i < 5 * N; i++)
                seen[i % N] = __fadd_rn(seen[i % N], __shfl_xor_sync(FULL_WARP, seen[i % N], 1 << i / N));
#pragma unroll
            for (int n = 0; n < N; n++) {
                const bool is_own = rows[n] >> index == 1, follows = N == 1 || rows[n] >> index & 1;
                const float written = are_keys && is_own
                                          ? gates.beta
                                          : __fmul_rn(seen[n], __fmul_rn(gates.beta, gates.key_factor));
                const float erased = __fmul_rn(written, rapt_erases(&p) ? -gates.key_factor : 0);
                if (follows)
                    add_weighted(y[n], __fadd_rn(written, is_own ? skip : 0), v);
#pragma unroll
                for (int i = 0; i < F::QUADS && follows; i++)
                    add_weighted(x[n][i], erased, k[i]), x[n][i] = times(x[n][i], decays[i]);
            }
            index = next_index;
        }
#pragma unroll
        for (int n = 0; n < N; n++) {
#pragma unroll
            for (int i = 0; i < F::QUADS && rows[n]; i++)
                to_x[32 * (n * F::QUADS + i)] = x[n][i];
            if (rows[n] && QUAD * lane < d.columns)
                ((float4 *)sum(first + n))[lane] = y[n];
        }
    }

    // By the block, N to a warp. rows_of(vector) gives its rows.
    template <int N, typename RowsOf>
    METHOD void pull_back_all(rapt_range vectors, bool are_keys, float skip, RowsOf rows_of) const {
#pragma unroll 1
        for (int first = vectors.begin + N * warp; first < vectors.end; first += N * warps()) {
            uint32_t rows[N];
#pragma unroll
            for (int n = 0; n < N; n++)
                rows[n] = first + n < vectors.end ? rows_of(first + n) : 0;
            pull_back(first, rows, are_keys, skip);
        }
    }

    METHOD uint32_t rows_of_key(int index) const {
        return rapt_erases(&p) ? rapt_first_bits(index + 1) : 1u << index;
    }

    // A thread takes a channel: the keys as they stand at the end of the rows, and the decay over all of them.
    METHOD void decay_keys(int rows) const {
#pragma unroll 1
        for (int channel = 32 * warp + lane; channel < F::DIM; channel += 32 * warps()) {
            const bool exists = channel < p.dim;
            const int gate_at =
                p.gates.per_channel && exists ? rapt_in_row(&l, RAPT_TOKEN_PARTS) + 4 * channel : 0;
            float log = 0;
#pragma unroll 1
            for (int end = rows; end > 0; end -= QUAD) {
                float k[QUAD], factors[QUAD], logs[QUAD];
#pragma unroll
                for (int i = 0; i < QUAD; i++) {
                    const char *from = row(rapt_max(end - 1 - i, 0));
                    k[i] = exists ? rapt_load(from + rapt_in_row(&l, RAPT_KEY_PART), dtype(), channel) : 0;
                    factors[i] = ((const rapt_row_gates *)from)->key_factor,
                    logs[i] = *(const float *)(from + gate_at);
                }
#pragma unroll
                for (int i = 0; i < QUAD && i < end; i++) {
                    key(end - 1 - i)[channel] = __fmul_rn(k[i], __fmul_rn(factors[i], rapt_quick_exp(log)));
                    log = __fadd_rn(log, logs[i]);
                }
            }
            const rapt_decay decay = rapt_decay_of(-log);
            c.whole[channel] = decay.whole, c.rest[channel] = decay.rest;
        }
    }

    // By the block, once sum() has what each row adds.
    METHOD void add_rows(held_state<F> &state, int rows) const {
        decay_keys(rows);
        __syncthreads(); // all wait for the keys
        if (p.pool.transposed)
            state.template add_tokens<true>(c, key(0), sum(0), d.columns, rows);
        else
            state.template add_tokens<false>(c, key(0), sum(0), d.columns, rows);
    }

    // By a warp, for the chunk's index-th token.
    METHOD void write_output(char *out, int index, const raw_norm<F> &raw) const {
        const float4 o = QUAD * lane < d.columns ? ((const float4 *)sum(index))[lane] : float4{};
        this->store_output(out, first_column, times(o, __fmul_rn(c.query_factors[index], d.scale)), raw);
    }
};
