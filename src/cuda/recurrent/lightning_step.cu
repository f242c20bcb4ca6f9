// Lightning attention for requests of one token, or none: the state streams from its source to its destination.
#include "cuda/recurrent/lightning.cuh"
#include "plan/features.h"

constexpr int THREADS = 256;
constexpr int BATCH = 16; // rows that a thread loads at once
static_assert(THREADS >= RAPT_MAX_STATE_SIZE);

template <int STATE>
DEVICE void load_rows(float4 (&s)[BATCH], const char *from, int64_t stride, int count) {
#pragma unroll
    for (int i = 0; i < BATCH; i++, from += stride)
        s[i] = i < count ? load_quad<STATE>(from) : float4{};
}

template <int STATE>
static __global__ void __launch_bounds__(THREADS, RAPT_LIGHTNING_STEP_BLOCKS)
    rapt_lightning_step_kernel(const __grid_constant__ recurrent_params a) {
    __shared__ float2 q_and_k[RAPT_MAX_STATE_SIZE];
    __shared__ float4 sums[THREADS];
    const rapt_recurrent &p = a.p;
    const int thread = (int)threadIdx.x, lanes_log2 = a.tiling.lanes_log2, lanes = 1 << lanes_log2;
    const rapt_state_tile at = rapt_state_tile_of(&p, &a.tiling, (int)blockIdx.x);
    const int b = at.request, head = at.head, first_column = at.first_column;
    const int row_step = THREADS >> lanes_log2, column = first_column + (thread & (lanes - 1)) * QUAD;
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

static cudaError_t launch_step(const recurrent_params &a, const launch_site &site) {
    return for_type(a.p.pool.state.dtype, [&](auto state) {
        return launch_state_tiles<rapt_lightning_step_kernel<state.DTYPE>>(a, site, THREADS, 0);
    });
}

cudaError_t rapt_cuda_lightning(const rapt_problem &problem, workspace *scratch, const launch_site &site) {
    if (rapt_takes_delta_kernels(&site.route))
        return rapt_cuda_gated_delta_rule(problem, scratch, site);
    const rapt_route &r = site.route;
    const recurrent_params a = params_of(problem.recurrent, scratch, site);
    cudaError_t error = launch_check(a, site);
    if (!error && r.decode.kernel)
        error = (r.decode.kernel == RAPT_LIGHTNING_STEP ? launch_step : launch_recurrent)(a, site);
    return !error && r.prefill.kernel ? launch_chunked(a, site) : error;
}
