// How a warp turns a chunk's tiles and gates into its two squares. Lanes l and l + 16 have token l.
#pragma once

#include "cuda/recurrent/delta_chunked_mma/layout.cuh"

template <typename F>
struct chunk_solver {
    using T = typename F::operand;
    const rapt_recurrent &p;

    METHOD static int token() { return F::lane() % CHUNK; }

    // With a gate for each head.
    METHOD static void take_decays(stage<F> &to, float log_decay) {
        if (lane_id() < CHUNK)
            to.token_decays[token()] = rapt_quick_exp2(log_decay * RAPT_LOG2_E);
#pragma unroll
        for (int distance = 1; distance < CHUNK; distance *= 2)
            log_decay += __shfl_xor_sync(FULL_WARP, log_decay, distance);
        if (lane_id() == 0)
            to.decay[0] = careful_exp(log_decay);
    }

    // K K^T if KEYS; Q K^T and Q Q^T if QUERIES.
    template <bool KEYS = true, bool QUERIES = true>
    METHOD static void multiply_tokens(stage<F> &to) {
        float sums[3][2][4] = {};
        const int lane = fresh_lane(), row = F::lane() / 4, column = F::lane() % 4 * 2;
#pragma unroll
        for (int step = 0; step < F::DIM / 16; step++) {
            uint32_t k[4], q[4];
            ldmatrix(k, as_left(to.k, lane, step));
            if constexpr (QUERIES)
                ldmatrix(q, as_left(to.q, lane, step));
#pragma unroll
            for (int n = 0; n < 2; n++) { // eight rows of a left operand are a right one
                if constexpr (KEYS)
                    mma<T>(sums[0][n], k, k[n], k[n + 2]);
                if constexpr (QUERIES)
                    mma<T>(sums[1][n], q, k[n], k[n + 2]), mma<T>(sums[2][n], q, q[n], q[n + 2]);
            }
        }
#pragma unroll
        for (int i = KEYS ? 0 : 4; i < (QUERIES ? 8 : 4); i++) {
            const float *pair = sums[i / 4][i / 2 % 2] + i % 2 * 2;
            *(float2 *)&to.products[i / 4 * CHUNK + row + i % 2 * 8][i / 2 % 2 * 8 + column] = {pair[0],
                                                                                                pair[1]};
        }
        // Q Q^T's diagonal goes beside Q K^T.
#pragma unroll
        for (int half = 0; half < 2 && QUERIES; half++)
            if (row / 2 == lane % 4)
                to.products[CHUNK + row + 8 * half][CHUNK] =
                    row % 2 ? sums[2][half][2 * half + 1] : sums[2][half][2 * half];
    }

    // For two warps.
    METHOD static void multiply_half(stage<F> &to, bool is_second) {
        is_second ? multiply_tokens<false, true>(to) : multiply_tokens<true, false>(to);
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
    template <int TOKENS>
    METHOD static float2 decay_row(float (&x)[CHUNK], const stage<F> &from) {
        const int own = token();
        float decays[CHUNK], since = 0, until = 1;
        load_row(decays, from.token_decays, TOKENS);
#pragma unroll
        for (int j = TOKENS - 1; j >= 0; j--) {
            since = j == own ? 1 : since;
            x[j] *= since;
            since *= decays[j], until *= j > own ? decays[j] : 1;
        }
        return {since, until};
    }

    // From a row of the tile to the one that it stands for.
    METHOD float row_factor(float squares, float unit) const {
        return p.gates.normalizes ? unit * rsqrtf(fmaf(squares * unit, unit, RAPT_NORM_EPSILON)) : unit;
    }

    // Takes in A's rows from END down to BEGIN. Those after the lane's token change nothing, unless they are
    // NaN.
    template <int BEGIN, int END>
    METHOD static void substitute(float (&x)[CHUNK], const stage<F> &from, int own) {
#pragma unroll
        for (int i = END - 1; i >= BEGIN; i--) {
            float row[CHUNK];
            load_row(row, from.products[i], i);
#pragma unroll
            for (int j = i - 1; j >= 0; j--)
                if (!F::IS_ORDERED || i <= own)
                    x[j] = fmaf(-x[i], row[j], x[j]);
        }
    }

    // With A the products of the keys below the diagonal, times `erase`: x (1 + A)^-1 by substitution. For the
    // first 16 lanes x is the decay to the chunk's end, as a diagonal, and for the others Q K^T.
    // A chunk of at most TOKENS has zeros in the later columns. Unless it `folds`, only `attends` is used.
    template <int TOKENS = CHUNK>
    METHOD void solve(stage<F> &to, float beta, float k_unit, float q_unit, int count = CHUNK,
                      bool folds = true) const {
        const int lane = fresh_lane(), own = token();
        float x[CHUNK] = {};
        load_row(x, to.products[lane], TOKENS);
        const float k_factor = row_factor(to.products[own][own], k_unit),
                    q_factor = row_factor(to.products[CHUNK + own][CHUNK], q_unit);
        const float erase = rapt_erases(&p) ? beta * k_factor * k_factor : 0;
        const float2 decay = F::CHANNELS ? float2{1, 1} : decay_row<TOKENS>(x, to);
        __syncwarp(); // A waits for the readers of the products
        if (lane < CHUNK) {
            to.beta_and_erase[own] = {beta * k_factor, erase * decay.x};
            to.before_and_after[own] = {decay.x, (float)p.scale * q_factor};
#pragma unroll
            for (int j = 0; j < TOKENS; j += 4)
                *(float4 *)&to.products[own][j] = {erase * x[j], erase * x[j + 1], erase * x[j + 2],
                                                   erase * x[j + 3]};
        }
#pragma unroll
        for (int j = 0; j < TOKENS; j++)
            x[j] = lane < CHUNK ? (j == own ? decay.y : 0) : j <= own ? x[j] : 0;
        __syncwarp(); // all wait for A
        if (F::CHANNELS || !F::IS_ORDERED || rapt_erases(&p)) {
            if (TOKENS > 12 && (!F::IS_ORDERED || count > 12))
                substitute<12, CHUNK>(x, to, own);
            if (TOKENS > 8)
                substitute<8, 12>(x, to, own);
            substitute<1, 8>(x, to, own);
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
            if (folds && lane < CHUNK)
                store_shared(row + 2 * SQUARE_BYTES, uint4{low[0], low[1], low[2], low[3]});
        }
    }
};
