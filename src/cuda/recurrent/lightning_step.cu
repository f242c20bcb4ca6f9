// Lightning attention for requests of one token, or none: the state streams from its source to its destination.
// A block takes whole rows of one head's state where there are enough heads, and a tile of columns otherwise.
#include "cuda/recurrent/lightning.cuh"
#include "plan/features.h"

constexpr int THREADS = 256, BLOCKS_PER_MULTIPROCESSOR = 2;
constexpr int BATCH = 16;                             // rows that a thread loads at once
constexpr int MIN_LANES_LOG2 = 3, MAX_LANES_LOG2 = 5; // that share a row, with QUAD columns each
constexpr int FULL_WAVES = 2; // narrower tiles are used until the grid is this many times the GPU
static_assert(THREADS >= RAPT_MAX_STATE_SIZE);

template <int STATE>
DEVICE void load_rows(float4 (&s)[BATCH], const char *from, int64_t stride, int count) {
#pragma unroll
    for (int i = 0; i < BATCH; i++, from += stride)
        s[i] = i < count ? load_quad<STATE>(from) : float4{};
}

template <int STATE>
static __global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR)
    rapt_lightning_step_kernel(const __grid_constant__ recurrent_params a, int lanes_log2, int column_tiles) {
    __shared__ float2 q_and_k[RAPT_MAX_STATE_SIZE];
    __shared__ float4 sums[THREADS];
    const rapt_recurrent &p = a.p;
    const int thread = (int)threadIdx.x, lanes = 1 << lanes_log2, row_step = THREADS >> lanes_log2;
    const int head = (int)blockIdx.x / column_tiles % p.heads, b = (int)blockIdx.x / column_tiles / p.heads;
    const int first_column = (int)blockIdx.x % column_tiles * lanes * QUAD,
              column = first_column + (thread & (lanes - 1)) * QUAD;
    pdl_wait_and_launch_dependents();
    clear_unowned(p, b, head, first_column, lanes * QUAD);

    rapt_request r;
    rapt_fault unused;
    const bool resolved = rapt_resolve_request(&p, b, &r, &unused);
    if (r.length > 1)
        return;
    // The first loads start before the request is checked against the others; only the stores must wait for
    // that.
    int row = thread >> lanes_log2;
    int left = column < p.dim_v ? (p.dim - row + row_step - 1) >> (8 - lanes_log2) : 0; // this thread's rows
    static_assert(THREADS == 1 << 8);
    const int64_t stride = row_step * p.pool.state.token;
    const char *from = rapt_at(&p.pool.state, r.source, row, head) + column * rapt_dtype_bytes(STATE);
    float4 s[BATCH];
    load_rows<STATE>(s, from, stride, r.source < 0 ? 0 : left);
    float v[QUAD] = {}, slope;
    float2 mine = {};
    if (r.length && thread < p.dim)
        mine = {rapt_load(rapt_at(&p.q, b, r.start, head), p.q.dtype, thread),
                rapt_load(rapt_at(&p.k, b, r.start, head), p.k.dtype, thread)};
#pragma unroll
    for (int c = 0; c < QUAD; c++)
        v[c] = r.length && column < p.dim_v ? rapt_load(rapt_at(&p.v, b, r.start, head), p.v.dtype, column + c)
                                            : 0;
    q_and_k[thread] = mine;
    if (!request_is_legal(a, r, head, resolved, &slope)) // at its barrier, all also wait for q and k
        return fill_output(p, b, {r.start, r.start + r.length}, head, first_column, lanes * QUAD, NAN);

    const rapt_decay decay = rapt_decay_of(slope);
    const auto advance = [&](float old, float added) {
        return fmaf(decay.whole, old, fmaf(decay.rest, old, added));
    };
    char *to = rapt_at(&p.pool.state, r.destination, row, head) + column * rapt_dtype_bytes(STATE);
    float4 sum = {};
#pragma unroll 1
    while (left > 0) {
#pragma unroll
        for (int i = 0; i < BATCH; i++, row += row_step, to += stride) {
            if (i >= left)
                break;
            const float q = q_and_k[row].x, k = q_and_k[row].y;
            float4 x = s[i];
            if (r.length)
                x = {advance(x.x, k * v[0]), advance(x.y, k * v[1]), advance(x.z, k * v[2]),
                     advance(x.w, k * v[3])};
            sum = {sum.x + q * x.x, sum.y + q * x.y, sum.z + q * x.z, sum.w + q * x.w};
            if (r.destination >= 0)
                store_quad<STATE>(to, x);
        }
        left -= BATCH;
        from += BATCH * stride;
        load_rows<STATE>(s, from, stride, r.source < 0 ? 0 : left);
    }
    sums[thread] = sum;
    __syncthreads(); // the writers of the output wait for every row's share
    if (!r.length || thread >= lanes * QUAD || first_column + thread >= p.dim_v)
        return;
    float out = 0;
#pragma unroll 8
    for (int i = 0; i < row_step; i++)
        out += ((const float *)sums)[i * lanes * QUAD + thread];
    rapt_store(rapt_at(&p.out, b, r.start, head), p.out.dtype, first_column + thread, (float)p.scale * out);
}

cudaError_t launch_step(const recurrent_params &a, const launch_site &site) {
    const int64_t heads = (int64_t)a.p.batch * a.p.heads;
    const auto column_tiles = [&](int lanes_log2) { return rapt_ceil_div(a.p.dim_v, QUAD << lanes_log2); };
    int lanes_log2 = MAX_LANES_LOG2;
    while (lanes_log2 > MIN_LANES_LOG2 &&
           (column_tiles(lanes_log2 - 1) == 1 ||
            heads * column_tiles(lanes_log2) < FULL_WAVES * BLOCKS_PER_MULTIPROCESSOR * site.gpu.usable))
        lanes_log2--;
    const int count = column_tiles(lanes_log2);
    if (a.p.pool.state.dtype == RAPT_FLOAT32)
        return launch<rapt_lightning_step_kernel<RAPT_FLOAT32>>(site, heads * count, THREADS, 0, a, lanes_log2,
                                                                count);
    if (a.p.pool.state.dtype == RAPT_FLOAT16)
        return launch<rapt_lightning_step_kernel<RAPT_FLOAT16>>(site, heads * count, THREADS, 0, a, lanes_log2,
                                                                count);
    return launch<rapt_lightning_step_kernel<RAPT_BFLOAT16>>(site, heads * count, THREADS, 0, a, lanes_log2,
                                                             count);
}

cudaError_t rapt_cuda_lightning(const rapt_problem &problem, workspace *scratch, launch_site &site, bool runs) {
    if (rapt_recurrent_features(&problem.recurrent) & RAPT_POOL_OPTIONS)
        return rapt_cuda_gated_delta_rule(problem, scratch, site, runs);
    const rapt_route &r = site.route = rapt_route_lightning(&problem.recurrent, &site.gpu);
    const recurrent_params a = {problem.recurrent, site.device->faults, scratch, r.short_len};
    cudaError_t error = cudaSuccess;
    if (runs && r.decode.kernel)
        error = (r.decode.kernel == RAPT_LIGHTNING_STEP ? launch_step : launch_recurrent)(a, site);
    return runs && !error && r.prefill.kernel ? launch_chunked(a, site) : error;
}
