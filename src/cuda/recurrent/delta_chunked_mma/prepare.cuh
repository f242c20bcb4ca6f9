// A warp that loads chunks, and works out all that does not depend on the state. Lanes l and l + 16 have token
// l.
#pragma once

#include "cuda/recurrent/chunked/convolve.cuh"
#include "cuda/recurrent/delta_chunked_mma/channels.cuh"

// Where a tile has columns for only half of the lanes, the others take its later rows.
template <typename F>
DEVICE void convolve_chunk(const rapt_recurrent &p, const item &w, stage<F> &to, int first_token, int count) {
#pragma unroll 1
    for (int part = w.has_output ? RAPT_QUERY_PART : RAPT_KEY_PART; part < RAPT_TOKEN_PARTS; part++) {
        const int columns = part == RAPT_VALUE_PART ? w.inputs.columns : p.dim, lane = fresh_lane();
        const bool is_narrow = columns <= PANEL_COLUMNS;
        const int first = is_narrow ? lane / 16 * (CHUNK / 2) : 0,
                  end = is_narrow ? rapt_min(first + CHUNK / 2, count) : count;
#pragma unroll 1
        for (int index = QUAD * (is_narrow ? lane % 16 : lane); index < columns && first < end;
             index += QUAD * 32)
            convolve_rows<is_half<typename F::operand> ? RAPT_FLOAT16 : RAPT_BFLOAT16, CHUNK>(
                p, w, (rapt_part)part,
                part == RAPT_VALUE_PART ? to.v
                : part == RAPT_KEY_PART ? to.k
                                        : to.q,
                index, first_token, {first, end});
    }
    __syncwarp(); // all wait for every lane's channels
}

template <typename F>
struct preparer {
    using T = typename F::operand;
    const rapt_recurrent &p;
    const item &w;
    control &shared;
    stage<F> *stages;
    const roles warps;

    METHOD static int token() { return lane_id() % CHUNK; }
    // Rows past `count`, and columns past `dim`, become zeros.
    template <int COLUMNS>
    METHOD static void copy_tile(char *tile, const char *first, int64_t stride, int start, int count, int dim) {
        const int lane = F::CHANNELS ? fresh_lane() : lane_id(), chunk = lane % 8;
        const char *from = first + (unsigned)(start + lane / 8) * stride + 16 * chunk;
#pragma unroll
        for (int i = 0; i < CHUNK; i += 4, from += 4 * stride)
#pragma unroll
            for (int panel = 0; panel < PANELS<COLUMNS>; panel++)
                cp_async(shared_address(tile) + chunk_offset<CHUNK>(i + lane / 8, chunk) + panel * PANEL_BYTES,
                         from + panel * PANEL_ROW_BYTES,
                         i + lane / 8 < count && panel * PANEL_COLUMNS + 8 * chunk < dim);
    }

    // Into L2. A row that is no line's multiple may leave one out.
    METHOD void prefetch(const rapt_item_inputs &in, int64_t t) const {
        const bool is_second = lane_id() >= CHUNK;
        const char *keys = is_second ? in.q + t * p.q.token : in.k + t * p.k.token,
                   *gates = in.g + t * p.gates.g.token;
#pragma unroll
        for (int line = 0; line < PANELS<F::DIM>; line++) {
            prefetch_line(keys + 128 * line, line * PANEL_COLUMNS < p.dim);
            if constexpr (F::CHANNELS)
                prefetch_line(gates + 128 * (2 * line + is_second),
                              128 * (2 * line + is_second) < p.dim * rapt_dtype_bytes(p.gates.g.dtype));
        }
        prefetch_line(in.v + t * p.v.token + 128 * is_second, PANEL_COLUMNS * is_second < in.columns);
        prefetch_line(is_second ? in.beta + t * p.gates.beta.token : gates,
                      is_second ? p.gates.beta.data : p.gates.g.data);
    }

    // Half's range is too small for products of any keys and decays. This brings the token's row near 1 by a
    // power of two, and returns what undoes that.
    METHOD static float fit_row(char *tile) {
        if constexpr (!is_half<T>)
            return 1;
        const auto address = [&](int i) {
            return shared_address(tile) + chunk_offset<CHUNK>(token(), 2 * i + lane_id() / CHUNK);
        };
        unsigned largest = 0;
#pragma unroll 4
        for (int i = 0; i < F::DIM / 16; i++) {
            const uint4 x = load_shared(address(i));
            for (const unsigned pair : {x.x, x.y, x.z, x.w})
                largest = __vmaxu2(largest, pair & 0x7fff7fff);
        }
        largest = __vmaxu2(largest, __shfl_xor_sync(FULL_WARP, largest, CHUNK));
        const int shift = rapt_max(12 - (int)(max(largest & 0xffff, largest >> 16) >> 10), -14);
        const uint32_t by = pack<__half>(power_of_two(shift), power_of_two(shift));
#pragma unroll 4
        for (int i = 0; i < F::DIM / 16; i++) {
            const uint4 x = load_shared(address(i));
            store_shared(address(i), uint4{multiply_pairs<T>(x.x, by), multiply_pairs<T>(x.y, by),
                                           multiply_pairs<T>(x.z, by), multiply_pairs<T>(x.w, by)});
        }
        __syncwarp(); // all wait for every row
        return power_of_two(-shift);
    }

    METHOD static void multiply_tokens(stage<F> &to) {
        float sums[3][2][4] = {}; // K K^T, Q K^T and Q Q^T
        const int lane = fresh_lane();
#pragma unroll
        for (int step = 0; step < F::DIM / 16; step++) {
            uint32_t k[4], q[4];
            ldmatrix(k, as_left(to.k, lane, step)), ldmatrix(q, as_left(to.q, lane, step));
#pragma unroll
            for (int n = 0; n < 2; n++) // eight rows of a left operand are a right one
                mma<T>(sums[0][n], k, k[n], k[n + 2]), mma<T>(sums[1][n], q, k[n], k[n + 2]),
                    mma<T>(sums[2][n], q, q[n], q[n + 2]);
        }
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float *pair = sums[i / 4][i / 2 % 2] + i % 2 * 2;
            *(float2 *)&to.products[i / 4 * CHUNK + lane_row(i % 2)][i / 2 % 2 * 8 + lane_column()] = {pair[0],
                                                                                                       pair[1]};
        }
        // Q Q^T's diagonal goes beside Q K^T.
#pragma unroll
        for (int half = 0; half < 2; half++)
            if (lane_row(0) / 2 == lane % 4)
                to.products[CHUNK + lane_row(half)][CHUNK] =
                    lane_row(0) % 2 ? sums[2][half][2 * half + 1] : sums[2][half][2 * half];
    }

    METHOD static void load_row(float (&x)[CHUNK], const float *from, int count = CHUNK) {
#pragma unroll
        for (int j = 0; j < count; j += 4) {
            const float4 quad = *(const float4 *)(from + j);
            x[j] = quad.x, x[j + 1] = quad.y, x[j + 2] = quad.z, x[j + 3] = quad.w;
        }
    }

    // Multiplies the lane's row of products by the decay from each earlier token. Returns the token's from the
    // chunk's start, and to its end.
    METHOD static float2 decay_row(float (&x)[CHUNK], const stage<F> &from) {
        float decays[CHUNK], since = 0, until = 1;
        load_row(decays, from.token_decays);
#pragma unroll
        for (int j = CHUNK - 1; j >= 0; j--) {
            since = j == token() ? 1 : since;
            x[j] *= since;
            since *= decays[j], until *= j > token() ? decays[j] : 1;
        }
        return {since, until};
    }

    // From a row of the tile to the one that it stands for.
    METHOD float row_factor(float squares, float unit) const {
        return p.gates.normalizes ? unit * rsqrtf(fmaf(squares * unit, unit, RAPT_NORM_EPSILON)) : unit;
    }

    // With A the products of the keys below the diagonal, times `erase`: x (1 + A)^-1 by substitution. For the
    // first 16 lanes x is the decay to the chunk's end, as a diagonal, and for the others Q K^T.
    METHOD void solve(stage<F> &to, float beta, float k_unit, float q_unit) const {
        const int lane = fresh_lane(), own = token();
        float x[CHUNK];
        load_row(x, to.products[lane]);
        const float k_factor = row_factor(to.products[own][own], k_unit),
                    q_factor = row_factor(to.products[CHUNK + own][CHUNK], q_unit);
        const float erase = rapt_erases(&p) ? beta * k_factor * k_factor : 0;
        const float2 decay = F::CHANNELS ? float2{1, 1} : decay_row(x, to);
        __syncwarp(); // A waits for the readers of the products
        if (lane < CHUNK) {
            to.beta_and_erase[own] = {beta * k_factor, erase * decay.x};
            to.before_and_after[own] = {decay.x, (float)p.scale * q_factor};
#pragma unroll
            for (int j = 0; j < CHUNK; j += 4)
                *(float4 *)&to.products[own][j] = {erase * x[j], erase * x[j + 1], erase * x[j + 2],
                                                   erase * x[j + 3]};
        }
#pragma unroll
        for (int j = 0; j < CHUNK; j++)
            x[j] = lane < CHUNK ? (j == own ? decay.y : 0) : j <= own ? x[j] : 0;
        __syncwarp(); // all wait for A
#pragma unroll
        for (int i = CHUNK - 1; i > 0; i--) {
            float row[CHUNK];
            load_row(row, to.products[i], i);
#pragma unroll
            for (int j = i - 1; j >= 0; j--)
                x[j] = fmaf(-x[i], row[j], x[j]);
        }
        __syncwarp(); // the squares wait for the readers of A
#pragma unroll
        for (int half = 0; half < 2; half++) {
            uint32_t high[4], low[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                split_pair<T>(high[i], low[i], x[8 * half + 2 * i], x[8 * half + 2 * i + 1]);
            const uint32_t row = shared_address(to.squares) + lane * SQUARE_ROW_BYTES + 16 * half;
            store_shared(row, uint4{high[0], high[1], high[2], high[3]});
            if (lane < CHUNK)
                store_shared(row + 2 * SQUARE_BYTES, uint4{low[0], low[1], low[2], low[3]});
        }
    }

    METHOD void prepare(stage<F> &to, int start, int count) const {
        const rapt_item_inputs in = w.inputs;
        const int64_t own = start + token();
        raw_element raw_g, raw_beta;
        raw_g.load(in.g + own * p.gates.g.token, p.gates.g.dtype, 0,
                   !F::CHANNELS && token() < count && p.gates.g.data);
        raw_beta.load(in.beta + own * p.gates.beta.token, p.gates.beta.dtype, 0,
                      token() < count && p.gates.beta.data);
        copy_tile<F::DIM>(to.k, in.k, p.k.token, start, count, p.dim);
        copy_tile<F::DIM>(to.q, in.q, p.q.token, start, count, p.dim);
        copy_tile<16 * NARROW_WARPS>(to.v, in.v, p.v.token, start, count, in.columns);
        if (!F::IS_LARGE && warps.state_warps == WIDE_WARPS)
            copy_tile<16 * NARROW_WARPS>(to.v + PANEL_BYTES, in.v + PANEL_ROW_BYTES, p.v.token, start, count,
                                         in.columns - PANEL_COLUMNS);
        if (F::CHANNELS && p.gates.g.dtype != RAPT_FLOAT32)
            copy_tile<F::DIM>(to.k_to_end, in.g, p.gates.g.token, start, count, p.dim);
        cp_async_commit();
        prefetch(in, rapt_min((int)own + warps.preparers * CHUNK, w.start + w.length - 1));
        const rapt_token_gates gates =
            F::CHANNELS ? rapt_token_gates{0, beta_of(p, raw_beta)}
            : !F::IS_LAYER
                ? rapt_token_gates{log_decay_of(p, raw_g, in.gates.rate, in.gates.bias), beta_of(p, raw_beta)}
                : rapt_token_gates_of(&p, in.gates, raw_g.value(p.gates.g.dtype),
                                      raw_beta.value(p.gates.beta.dtype));
        if constexpr (!F::CHANNELS) {
            float g = token() < count ? gates.log_decay : 0;
            if (lane_id() < CHUNK)
                to.token_decays[token()] = fast_exp2(g * RAPT_LOG2_E);
#pragma unroll
            for (int distance = 1; distance < CHUNK; distance *= 2)
                g += __shfl_xor_sync(FULL_WARP, g, distance);
            if (lane_id() == 0)
                to.decay[0] = careful_exp(g);
        }
        const float beta = token() < count ? gates.beta : 0;
        cp_async_wait<0>();
        __syncwarp(); // all wait for every lane's copies
        if (F::IS_LAYER && p.conv.width)
            convolve_chunk(p, w, to, start - w.r.start, count);
        const float k_unit = fit_row(to.k), q_unit = fit_row(to.q);
        multiply_tokens(to);
        __syncwarp(); // and for the products
        if constexpr (F::CHANNELS) {
            channel_decays<F>{p, to, fresh_lane()}.run(w, start, count);
            __syncwarp(); // and for their changes
        }
        solve(to, beta, k_unit, q_unit);
    }

    METHOD int checkpoint_of(int first) const {
        return w.has_output && lane_id() < rapt_min(w.length - first, CHUNK)
                   ? (int)rapt_checkpoint(&p, w.r.index, w.start + first + lane_id())
                   : -1;
    }

    // `laps` has a bit for each stage.
    METHOD void run(int index, unsigned &laps) const {
        int checkpoint = checkpoint_of(index * CHUNK);
#pragma unroll 1
        for (int first = index * CHUNK; first < w.length; first += warps.preparers * CHUNK) {
            const int count = rapt_min(w.length - first, CHUNK),
                      next = checkpoint_of(first + warps.preparers * CHUNK);
            unsigned ends = __ballot_sync(FULL_WARP, checkpoint >= 0 || lane_id() == count - 1);
#pragma unroll 1
            for (int begin = 0; ends; ends &= ends - 1, laps ^= 1 << index) {
                stage<F> &to = stages[index];
                const int end = __ffs((int)ends);
                mbarrier_wait(&shared.empty[index], ~laps >> index & 1);
                if (lane_id() == end - 1)
                    to.info = {w.start + first + begin, end - begin, checkpoint, end < count};
                prepare(to, w.start + first + begin, end - begin);
                mbarrier_arrive(&shared.full[index]);
                begin = end;
            }
            index += warps.preparers - (index + warps.preparers >= warps.stages ? warps.stages : 0);
            checkpoint = next;
        }
    }
};
