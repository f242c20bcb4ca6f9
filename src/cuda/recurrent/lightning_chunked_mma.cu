// Lightning attention in chunks of 64 tokens, on the tensor cores. With decay d and A = (Q K^T) * d^(i - j),
//
//     O^T = S^T Q^T * d^(i + 1) + V^T A^T          S^T = d^n S^T + (V * d^(n - 1 - j))^T K
//
// Transposed like this, the state is an accumulator of one product and the left operand of another, and never
// leaves the registers. A block has 64 columns of one head's state, 16 in each of four state warps. Four helper
// warps load the chunks, compute A one chunk ahead, and store the output.
//
// With too few heads to fill the GPU, a request is cut into segments. A first pass, without Q or output, leaves
// each segment's own share of the state in the workspace; in the second, each sums those before it to begin.
#include "cuda/attention/products.cuh"
#include "cuda/recurrent/lightning.cuh"

constexpr int CHUNK = RAPT_LIGHTNING_CHUNK, COLUMNS = CHUNK, STATE_WARPS = 4, THREADS = 64 * STATE_WARPS;
constexpr int SQUARE_BYTES = TILE_BYTES<CHUNK, COLUMNS>; // V, which the output replaces, and A

template <int D>
constexpr int STAGE_BYTES = 2 * TILE_BYTES<CHUNK, D> + SQUARE_BYTES;

// For each token of a chunk.
struct token_factors {
    float to_end[CHUNK];               // its decay to the end of the chunk
    float before[CHUNK], after[CHUNK]; // for its output, before and after V^T A^T is added
};

template <int D>
struct saved_state {
    float4 s[D / 8][32 * STATE_WARPS];
};

struct segment : rapt_lightning_segment {
    float decay_log2;
};

template <int D>
struct chunk_tiles {
    uint32_t q, k, v, a;

    __device__ chunk_tiles(uint32_t memory, int stage, int chunk)
        : q(memory + 2 * SQUARE_BYTES + stage * STAGE_BYTES<D>), k(q + TILE_BYTES<CHUNK, D>),
          v(k + TILE_BYTES<CHUNK, D>), a(memory + chunk % 2 * SQUARE_BYTES) {}
};

DEVICE float decay_over(const segment &g, int tokens) {
    return exp2f(g.decay_log2 * (float)tokens);
}
DEVICE int chunk_length(const segment &g, int chunk) {
    return rapt_min(g.length - chunk * CHUNK, CHUNK);
}

// ---- Helper warps: `warp` has tokens 16 warp to 16 warp + 15 of each chunk ----

// The row of this lane's token; null past the end.
DEVICE char *token_address(const rapt_view &view, const segment &g, int chunk, int warp, int column) {
    const int t = chunk * CHUNK + 16 * warp + lane_id();
    return t < g.length ? rapt_at(&view, g.r.index, g.start + t, g.head) + 2 * column : nullptr;
}

template <int D>
DEVICE void load_chunk(const rapt_recurrent &p, const segment &g, int chunk, int warp, chunk_tiles<D> to) {
    if (chunk * CHUNK < g.length) {
        if (!g.only_state)
            gather_rows<CHUNK, D, 16>(to.q, 16 * warp, token_address(p.q, g, chunk, warp, 0), p.dim);
        gather_rows<CHUNK, D, 16>(to.k, 16 * warp, token_address(p.k, g, chunk, warp, 0), p.dim);
        gather_rows<CHUNK, COLUMNS, 16>(to.v, 16 * warp, token_address(p.v, g, chunk, warp, g.first_column),
                                        p.dim_v - g.first_column);
    }
    cp_async_commit();
}

template <typename T, int D>
DEVICE void relate_tokens(const segment &g, float scale, int warp, const float (&decays)[CHUNK / 8][4],
                          chunk_tiles<D> tiles, token_factors &factors) {
    float a[1][CHUNK / 8][4];
    clear(a[0]);
    const tile_cursor<CHUNK> rows(tiles.q, 16 * warp + lane_id() % 16, lane_id() / 16);
#pragma unroll
    for (int step = 0; step < D / 16; step++) {
        uint32_t q[1][4];
        ldmatrix(q[0], rows.at(0, 2 * step));
        add_scores<T>(a, q, tiles.k, step, 0, 2 * warp + 2);
    }
#pragma unroll
    for (int i = 0; i < CHUNK / 2; i++)
        a[0][i / 4][i % 4] = decays[i / 4][i % 4] == 0 ? 0 : a[0][i / 4][i % 4] * decays[i / 4][i % 4];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int token = 16 * warp + lane_row(half);
        const float fit = is_half<T> ? fminf(fitting_factor(row_magnitude(a[0], half), 14, 109), 1) : 1;
#pragma unroll
        for (int n = 0; n < CHUNK / 8; n++)
            store_shared(tiles.a + chunk_offset<CHUNK>(token, n) + 2 * lane_column(),
                         pack<T>(a[0][n][2 * half] * fit, a[0][n][2 * half + 1] * fit));
        if (lane_column() == 0) {
            factors.before[token] = decay_over(g, token + 1) * fit;
            factors.after[token] = __fdividef(scale, fit);
        }
    }
}

template <typename T, int D>
DEVICE void help(const rapt_recurrent &p, const segment &g, uint32_t memory, int stages,
                 token_factors (&factors)[2]) {
    const int warp = warp_id() - STATE_WARPS, chunks = rapt_ceil_div(g.length, CHUNK);
    float decays[CHUNK / 8][4];
#pragma unroll
    for (int i = 0; i < CHUNK / 2; i++) {
        const int distance = 16 * warp + lane_row(i % 4 / 2) - (i / 4 * 8 + lane_column() + i % 2);
        decays[i / 4][i % 4] = distance < 0 ? 0 : decay_over(g, distance);
    }
    for (int chunk = 0; chunk < stages - 1; chunk++)
        load_chunk(p, g, chunk, warp, chunk_tiles<D>(memory, chunk, 0));

    // While the state warps are on `chunk`, the stage before theirs is emptied and refilled, and the one after
    // it is prepared.
    for (int chunk = -1, stage = stages - 1; chunk <= chunks; chunk++) {
        const chunk_tiles<D> spent(memory, stage ? stage - 1 : stages - 1, 0);
        stage = stage + 1 == stages ? 0 : stage + 1;
        if (chunk > 0 && !g.only_state)
            scatter_rows<CHUNK, COLUMNS, 16>(spent.v, 16 * warp,
                                             token_address(p.out, g, chunk - 1, warp, g.first_column),
                                             p.dim_v - g.first_column);
        if (chunk == chunks)
            break;
        __syncwarp(); // the copies wait for every lane's reads of the output
        if (chunk >= 0)
            load_chunk(p, g, chunk + stages - 1, warp, spent);
        if (chunk + 1 < chunks) {
            if (stages == 4)
                cp_async_wait<2>();
            else if (stages == 3)
                cp_async_wait<1>();
            else
                cp_async_wait<0>();
            bar_sync(1, 32 * STATE_WARPS); // the helpers wait for each other's rows of the next chunk
            token_factors &next = factors[(chunk + 1) % 2];
            const int token = 16 * warp + lane_id();
            if (lane_id() < 16)
                next.to_end[token] = decay_over(g, rapt_max(chunk_length(g, chunk + 1) - 1 - token, 0));
            if (!g.only_state)
                relate_tokens<T>(g, (float)p.scale, warp, decays, chunk_tiles<D>(memory, stage, chunk + 1),
                                 next);
        }
        // The state warps wait for the next chunk, and the helpers for this one's output. Each role comes here
        // chunks + 1 times, so A and the factors of a chunk are written before one barrier, read after it, and
        // written again only after the next. By the PTX manual, barrier.sync orders the earlier accesses of all
        // its threads before their later ones. Racecheck now and then reports such a write and read all the
        // same, and it does so too with one __syncthreads() for both roles.
        block_sync();
    }
}

// ---- State warps: s is the transpose of columns 16 warp to 16 warp + 15 of the block's state ----

// Calls visit(address of the state's row, column, element) for each element that exists.
template <int D, typename Visit>
DEVICE void for_each_element(const rapt_recurrent &p, const segment &g, int slot, float (&s)[D / 8][4],
                             Visit visit) {
    const int first = g.first_column + 16 * warp_id();
    char *row = rapt_at(&p.pool.state, slot, lane_column(), g.head);
#pragma unroll
    for (int i = 0; i < D / 2; i++) {
        const int down = i / 4 * 8 + i % 2, column = first + lane_row(i % 4 / 2);
        if (i / 4 * 8 < p.dim && column < p.dim_v)
            visit(row + down * p.pool.state.token, column, s[i / 4][i % 4]);
    }
}

template <typename T, int D>
DEVICE void load_state(const rapt_recurrent &p, const segment &g, float (&s)[D / 8][4]) {
    if (g.r.source >= 0 && p.pool.state.dtype == RAPT_FLOAT32)
        for_each_element<D>(p, g, g.r.source, s,
                            [](char *row, int column, float &x) { x = ((float *)row)[column]; });
    else if (g.r.source >= 0)
        for_each_element<D>(p, g, g.r.source, s,
                            [](char *row, int column, float &x) { x = (float)((T *)row)[column]; });
}

template <typename T, int D>
DEVICE void store_state(const rapt_recurrent &p, const segment &g, float (&s)[D / 8][4]) {
    if (g.r.destination >= 0 && p.pool.state.dtype == RAPT_FLOAT32)
        for_each_element<D>(p, g, g.r.destination, s,
                            [](char *row, int column, float &x) { ((float *)row)[column] = x; });
    else if (g.r.destination >= 0)
        for_each_element<D>(p, g, g.r.destination, s,
                            [](char *row, int column, float &x) { ((T *)row)[column] = (T)x; });
}

template <typename T, int D>
DEVICE void write_chunk_output(const float (&s)[D / 8][4], const uint32_t (&v)[CHUNK / 16][1][4],
                               chunk_tiles<D> tiles, const token_factors &factors) {
    float fit[2] = {1, 1}, o[1][CHUNK / 8][4];
    if constexpr (is_half<T>) {
        fit[0] = fitting_factor(row_magnitude(s, 0), 14, 109);
        fit[1] = fitting_factor(row_magnitude(s, 1), 14, 109);
    }
    clear(o[0]);
#pragma unroll
    for (int step = 0; step < D / 16; step++) {
        uint32_t state[1][4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float *pair = &s[2 * step + i / 2][2 * (i % 2)];
            state[0][i] = pack<T>(pair[0] * fit[i % 2], pair[1] * fit[i % 2]);
        }
        add_scores<T>(o, state, tiles.q, step);
    }
    const float unfit[2] = {1 / fit[0], 1 / fit[1]};
#pragma unroll
    for (int n = 0; n < CHUNK / 8; n++) {
        const float2 by = *(const float2 *)&factors.before[8 * n + lane_column()];
#pragma unroll
        for (int i = 0; i < 4; i++)
            o[0][n][i] = o[0][n][i] * unfit[i / 2] * (i % 2 ? by.y : by.x);
    }
#pragma unroll
    for (int step = 0; step < CHUNK / 16; step++)
        add_scores<T>(o, v[step], tiles.a, step, 2 * step);
    __syncwarp(); // the output waits for every lane's reads of V
    const int warp = warp_id();
#pragma unroll
    for (int n = 0; n < CHUNK / 8; n++) {
        const float2 by = *(const float2 *)&factors.after[8 * n + lane_column()];
#pragma unroll
        for (int half = 0; half < 2; half++)
            store_shared(tiles.v + 8 * n * PANEL_ROW_BYTES + chunk_offset<CHUNK>(lane_row(0), 2 * warp + half) +
                             2 * lane_column(),
                         movmatrix_trans(pack<T>(o[0][n][2 * half] * by.x, o[0][n][2 * half + 1] * by.y)));
    }
}

template <typename T, int D>
DEVICE void advance_state(const segment &g, int chunk, float (&s)[1][D / 8][4], chunk_tiles<D> tiles,
                          const token_factors &factors) {
    uint32_t v[CHUNK / 16][1][4];
    const uint32_t mine =
        tiles.v + chunk_offset<CHUNK>(lane_id() % 8 + lane_id() / 16 * 8, 2 * warp_id() + lane_id() / 8 % 2);
#pragma unroll
    for (int step = 0; step < CHUNK / 16; step++)
        ldmatrix_trans(v[step][0], mine + 16 * step * PANEL_ROW_BYTES);
    if (!g.only_state)
        write_chunk_output<T>(s[0], v, tiles, factors);
    const float decay = decay_over(g, chunk_length(g, chunk));
    scale_rows(s[0], 0, decay);
    scale_rows(s[0], 1, decay);
#pragma unroll
    for (int step = 0; step < CHUNK / 16; step++) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float2 by = *(const float2 *)&factors.to_end[16 * step + i / 2 * 8 + lane_column()],
                         x = unpack<T>(v[step][0][i]);
            v[step][0][i] = pack<T>(x.x * by.x, x.y * by.y);
        }
        add_value_step<T, CHUNK>(s, v[step], tiles.k, step);
    }
}

// A request's saved state 0 is a copy of its source, which its last segment may overwrite; state i + 1 is the
// share of segment i. The last number of one request can be the first of the next, hence two for each.
template <int D>
DEVICE saved_state<D> &saved(const recurrent_params &a, const segment &g, int i, int tiles_of_heads) {
    return ((saved_state<D> *)a.scratch->partials)[(2 * (g.first_saved + i) + (i == 0)) * tiles_of_heads +
                                                   blockIdx.x % tiles_of_heads];
}

template <typename T, int D>
DEVICE void carry_state(const recurrent_params &a, const segment &g, int tiles_of_heads, uint32_t memory,
                        int stages, const token_factors (&factors)[2]) {
    float s[1][D / 8][4];
    clear(s[0]);
    const bool is_last = g.index == g.count - 1;
    if (g.count == 1 || (g.only_state && is_last))
        load_state<T, D>(a.p, g, s[0]);
    for (int i = 0; g.count > 1 && !g.only_state && i <= g.index; i++) {
        const float decay = decay_over(g, (g.index - i) * a.segment_tokens);
#pragma unroll
        for (int n = 0; n < D / 8; n++) {
            const float4 x = saved<D>(a, g, i, tiles_of_heads).s[n][threadIdx.x];
            s[0][n][0] += decay * x.x, s[0][n][1] += decay * x.y, s[0][n][2] += decay * x.z,
                s[0][n][3] += decay * x.w;
        }
    }
    block_sync(); // for the first chunk
    for (int chunk = 0, stage = 0; chunk * CHUNK < g.length;
         chunk++, stage = stage + 1 == stages ? 0 : stage + 1) {
        advance_state<T>(g, chunk, s, chunk_tiles<D>(memory, stage, chunk), factors[chunk % 2]);
        block_sync(); // see help()
    }
    if (g.only_state) {
#pragma unroll
        for (int n = 0; n < D / 8; n++)
            saved<D>(a, g, is_last ? 0 : g.index + 1, tiles_of_heads).s[n][threadIdx.x] = {
                s[0][n][0], s[0][n][1], s[0][n][2], s[0][n][3]};
    } else if (is_last) {
        store_state<T, D>(a.p, g, s[0]);
    }
}

template <typename T, int D>
static __global__ void __launch_bounds__(THREADS, 1)
    rapt_lightning_chunked_kernel(const __grid_constant__ recurrent_params a, int stages, bool only_state) {
    extern __shared__ __align__(128) char memory[]; // two of A, then the stages
    __shared__ __align__(8) token_factors factors[2];
    const rapt_recurrent &p = a.p;
    const int tiles_of_heads = p.heads * rapt_ceil_div(p.dim_v, COLUMNS);
    pdl_wait_and_launch_dependents();
    segment g;
    if (!rapt_find_segment(&p, (int)blockIdx.x, a.segment_tokens, only_state, &g) || g.r.length <= a.short_len)
        return;
    float slope;
    if (!request_is_legal(a, g.r, g.head, g.resolved, &slope))
        return fill_output(p, g.r.index, {g.start, g.start + g.length}, g.head, g.first_column, COLUMNS, NAN);
    g.decay_log2 = -slope * RAPT_LOG2_E;

    if (warp_id() < STATE_WARPS)
        carry_state<T, D>(a, g, tiles_of_heads, shared_address(memory), stages, factors);
    else
        help<T, D>(p, g, shared_address(memory), stages, factors);
}

template <typename Format, int D>
struct chunked_launcher {
    using T = typename Format::operand;

    static cudaError_t run(const recurrent_params &a, const launch_site &site) {
        const rapt_recurrent &p = a.p;
        const int tiles_of_heads = p.heads * rapt_ceil_div(p.dim_v, COLUMNS);
        const int64_t blocks = rapt_tile_count(&p.tokens, p.batch, 1, a.segment_tokens) * tiles_of_heads;
        const int stages = site.route.prefill.stages, bytes = site.route.prefill.shared_bytes;
        static_assert(RAPT_CHUNKED_BYTES(D, 2) == 2 * SQUARE_BYTES + 2 * STAGE_BYTES<D>);
        cudaError_t error = cudaSuccess;
        if (p.tokens.count > a.segment_tokens)
            error = launch<rapt_lightning_chunked_kernel<T, D>>(site, blocks, THREADS, bytes, a, stages, true);
        return error ? error
                     : launch<rapt_lightning_chunked_kernel<T, D>>(site, blocks, THREADS, bytes, a, stages,
                                                                   false);
    }
};

cudaError_t launch_chunked(const recurrent_params &a, const launch_site &site) {
    return specialise<chunked_launcher, 64, 96, 128>(a.p.q.dtype, a.p.dim, a, site);
}
