// Lightning attention token by token, in fp32: a few tokens, and every input that the other kernels do not
// take. A block holds 32 columns of one head's state in registers, so the state is read once and written once.
#include "cuda/recurrent/lightning.cuh"

constexpr int COLUMNS = RAPT_LIGHTNING_COLUMNS, LANE_COLUMNS = QUAD, LANE_ROWS = 8;
constexpr int ROW_LANES = COLUMNS / LANE_COLUMNS, MAX_THREADS = RAPT_MAX_STATE_SIZE / LANE_ROWS * ROW_LANES;

// In fp32 what each sum rounds away is carried to the next token, or over a long request it would pass 1e-5.
template <int DTYPE>
constexpr bool COMPENSATES = DTYPE == RAPT_FLOAT32;

// The fewest without spills; more blocks keep more loads in flight.
template <int DTYPE>
constexpr int REGISTERS = COMPENSATES<DTYPE> ? 152 : 96;

// Zeros from `count` on.
template <int DTYPE, int N>
DEVICE void load_elements(float (&x)[N], const char *from, int count) {
#pragma unroll
    for (int i = 0; i < N; i++)
        x[i] = i < count ? rapt_load(from, DTYPE, i) : 0;
}

// A thread's patch of a state.
struct patch {
    int head, row, column;
    bool is_whole; // all of it exists, and its rows are aligned
};

template <int STATE>
DEVICE char *patch_address(const rapt_recurrent &p, int slot, patch at) {
    return rapt_at(&p.pool.state, slot, at.row, at.head) + at.column * rapt_dtype_bytes(STATE);
}

template <int STATE>
DEVICE void load_patch(float (&s)[LANE_ROWS][LANE_COLUMNS], const rapt_recurrent &p, int slot, patch at) {
    const char *from = patch_address<STATE>(p, slot, at);
    if (at.is_whole) {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++, from += p.pool.state.token) {
            const float4 x = load_quad<STATE>(from);
            s[r][0] = x.x, s[r][1] = x.y, s[r][2] = x.z, s[r][3] = x.w;
        }
    } else {
#pragma unroll
        for (int r = 0; r < LANE_ROWS; r++, from += p.pool.state.token)
            load_elements<STATE>(s[r], from, at.row + r < p.dim ? p.dim_v - at.column : 0);
    }
}

template <int STATE>
DEVICE void store_patch(const float (&s)[LANE_ROWS][LANE_COLUMNS], const rapt_recurrent &p, int slot,
                        patch at) {
    char *to = patch_address<STATE>(p, slot, at);
#pragma unroll
    for (int r = 0; r < LANE_ROWS; r++, to += p.pool.state.token) {
        if (at.is_whole) {
            store_quad<STATE>(to, {s[r][0], s[r][1], s[r][2], s[r][3]});
        } else {
#pragma unroll
            for (int c = 0; c < LANE_COLUMNS; c++)
                if (at.row + r < p.dim && at.column + c < p.dim_v)
                    rapt_store(to, STATE, c, s[r][c]);
        }
    }
}

struct token_patch {
    float q[LANE_ROWS], k[LANE_ROWS], v[LANE_COLUMNS];
};

template <int DTYPE>
DEVICE token_patch load_token(const rapt_recurrent &p, const rapt_request &r, int t, patch at) {
    token_patch x;
    const int bytes = rapt_dtype_bytes(DTYPE), token = r.start + t;
    const int rows = recomputed(p.dim - at.row), columns = p.dim_v - at.column;
    load_elements<DTYPE>(x.q, rapt_at(&p.q, r.index, token, at.head) + at.row * bytes, rows);
    load_elements<DTYPE>(x.k, rapt_at(&p.k, r.index, token, at.head) + at.row * bytes, rows);
    load_elements<DTYPE>(x.v, rapt_at(&p.v, r.index, token, at.head) + at.column * bytes, columns);
    return x;
}

template <int DTYPE, int STATE>
static __global__ void __maxnreg__(REGISTERS<DTYPE>)
    rapt_lightning_recurrent_kernel(const __grid_constant__ recurrent_params a, bool aligned) {
    __shared__ float sums[2][MAX_THREADS / 32][COLUMNS]; // alternating, so that a token needs one barrier
    const rapt_recurrent &p = a.p;
    const rapt_state_tile tile = rapt_state_tile_of(&p, &a.tiling, (int)blockIdx.x);
    const int b = tile.request, first_column = tile.first_column;
    patch at = {tile.head, (int)threadIdx.x / ROW_LANES * LANE_ROWS,
                first_column + (int)threadIdx.x % ROW_LANES * LANE_COLUMNS};
    at.is_whole = aligned && at.column + LANE_COLUMNS <= p.dim_v && at.row + LANE_ROWS <= p.dim;
    pdl_wait_and_launch_dependents();
    clear_unowned(p, b, at.head, first_column, COLUMNS);
    if (!p.batch)
        return;

    rapt_request r;
    rapt_fault unused;
    const bool resolved = rapt_resolve_request(&p, b, &r, &unused);
    if (r.length > a.short_len)
        return;
    // The loads start before the request is checked against the others; only the stores must wait for that.
    float s[LANE_ROWS][LANE_COLUMNS] = {}, slope;
    if (r.source >= 0)
        load_patch<STATE>(s, p, r.source, at);

    if (!request_is_legal(a, r, at.head, resolved, &slope))
        return fill_output(p, b, {r.start, r.start + r.length}, at.head, first_column, COLUMNS, NAN);

    const rapt_decay decay = rapt_decay_of(slope);
    float lost[LANE_ROWS][LANE_COLUMNS] = {};
#pragma unroll 1
    for (int t = 0; t < r.length; t++) {
        const token_patch x = load_token<DTYPE>(p, r, t, at);
#pragma unroll
        for (int c = 0; c < LANE_COLUMNS; c++) {
            float sum = 0;
#pragma unroll
            for (int i = 0; i < LANE_ROWS; i++) {
                const float old = s[i][c], added = fmaf(decay.rest, old, fmaf(x.k[i], x.v[c], lost[i][c]));
                s[i][c] = fmaf(decay.whole, old, added);
                if constexpr (COMPENSATES<DTYPE>)
                    lost[i][c] = decay.whole == 1 ? added - (s[i][c] - old) : 0;
                sum = fmaf(x.q[i], s[i][c], sum);
            }
            sum += __shfl_xor_sync(FULL_WARP, sum, ROW_LANES);
            sum += __shfl_xor_sync(FULL_WARP, sum, 2 * ROW_LANES);
            if (lane_id() < ROW_LANES)
                sums[t % 2][threadIdx.x / 32][lane_id() * LANE_COLUMNS + c] = sum;
        }

        __syncthreads(); // warp 0 waits for every warp's sums
        if (threadIdx.x < COLUMNS && first_column + (int)threadIdx.x < p.dim_v) {
            float sum = 0;
            for (int warp = 0; warp < (int)blockDim.x / 32; warp++)
                sum += sums[t % 2][warp][threadIdx.x];
            rapt_store(rapt_at(&p.out, b, r.start + t, at.head), DTYPE, first_column + (int)threadIdx.x,
                       (float)p.scale * sum);
        }
    }
    at.row = recomputed(at.row);
    if (r.destination >= 0)
        store_patch<STATE>(s, p, r.destination, at);
}

cudaError_t launch_recurrent(const recurrent_params &a, const launch_site &site) {
    const rapt_view &state = a.p.pool.state;
    const int threads = rapt_round_up(rapt_ceil_div(a.p.dim, LANE_ROWS) * ROW_LANES, 32);
    const bool aligned = rapt_is_aligned(&state, LANE_COLUMNS * rapt_dtype_bytes(state.dtype));
    return for_type(a.p.q.dtype, [&](auto x) {
        constexpr auto WIDE = rapt_lightning_recurrent_kernel<x.DTYPE, RAPT_FLOAT32>,
                       NARROW = rapt_lightning_recurrent_kernel<x.DTYPE, x.DTYPE>;
        return state.dtype == RAPT_FLOAT32 ? launch_state_tiles<WIDE>(a, site, threads, 0, aligned)
                                           : launch_state_tiles<NARROW>(a, site, threads, 0, aligned);
    });
}
