// The delta rule for a batch of one token each, on a pool whose rows are contiguous. A block takes some columns
// of one head's state, and a thread a quad of them in ROWS rows.
//
// The new state is D S + k added^T, so the output is q D S + (q.k) added, and one pass over the rows gives
// both.
#include "cuda/recurrent/delta.cuh"

constexpr int THREADS = RAPT_DELTA_STEP_THREADS, WARPS = THREADS / 32, CHECKERS = THREADS / 2;
static_assert(THREADS >= RAPT_MAX_STATE_SIZE);

struct step_memory {
    float4 of_row[THREADS]; // q, k and the decay
    float4 products[WARPS]; // of each warp's channels: q.q, k.k and q.k
    float4 known[WARPS][32], seen[WARPS][32];
    float v[THREADS], beta;
    int destination;
};

DEVICE float4 quad_of_lane(float4 x, int distance) {
    return {__shfl_xor_sync(FULL_WARP, x.x, distance), __shfl_xor_sync(FULL_WARP, x.y, distance),
            __shfl_xor_sync(FULL_WARP, x.z, distance), __shfl_xor_sync(FULL_WARP, x.w, distance)};
}

DEVICE float4 sum_of_warps(const float4 *first, int stride) {
    float4 sum = *first;
#pragma unroll
    for (int warp = 1; warp < WARPS; warp++)
        add_weighted(sum, 1, first[warp * stride]);
    return sum;
}

DEVICE void stage_token(const rapt_recurrent &p, const raw_token &x, step_memory &to) {
    const float q = x.q.value(p.q.dtype), k = x.k.value(p.q.dtype);
    to.of_row[threadIdx.x] = {q, k, expf(x.log_decay(p))}, to.v[threadIdx.x] = x.v.value(p.q.dtype);
    float4 products = {q * q, k * k, q * k};
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const float4 other = quad_of_lane(products, distance);
        products = {products.x + other.x, products.y + other.y, products.z + other.z};
    }
    if (lane_id() == 0)
        to.products[threadIdx.x / 32] = products;
    if (threadIdx.x == 0)
        to.beta = beta_of(p, x.beta);
}

// By a checker: a request that shares a slot with this one, or this one if it is bad in itself; otherwise -1.
DEVICE int clash_of(const recurrent_params &a, int b, int &destination) {
    const rapt_recurrent &p = a.p;
    rapt_request r;
    rapt_fault unused;
    if (!rapt_resolve_request(&p, b, &r, &unused) || verdict_of(a, b) >= FAULTED)
        return b;
    if (threadIdx.x == THREADS - 1)
        destination = r.destination;
    const int clash = rapt_find_clash(&p, &r, (int)threadIdx.x % CHECKERS, CHECKERS, a.compared);
    return clash == b ? -1 : clash;
}

// A thread's part of the work. It is found twice, which takes fewer registers than keeping it.
struct patch {
    int b, head, first_column, thread, lanes, quad, column, first_row, rows;
    char *first; // in slot 0
};

template <int STATE, int ROWS>
DEVICE patch patch_of(const recurrent_params &a, int block, int thread) {
    const rapt_recurrent &p = a.p;
    const auto [b, head, key_head, first_column] = rapt_state_tile_of(&p, &a.tiling, block);
    const int lanes = 1 << a.tiling.lanes_log2, quad = thread & (lanes - 1),
              column = first_column + quad * QUAD;
    const int first_row = (thread >> a.tiling.lanes_log2) * ROWS;
    return {b,
            head,
            first_column,
            thread,
            lanes,
            quad,
            column,
            first_row,
            column < p.dim_v ? p.dim - first_row : 0,
            rapt_at(&p.pool.state, 0, first_row, head) + column * rapt_dtype_bytes(STATE)};
}

// The state is on its way while the first warps stage the token, and the last ones check the request. Returns
// whether that is legal.
template <int STATE, int ROWS>
DEVICE bool begin(const recurrent_params &a, step_memory &shared, float4 (&s)[ROWS]) {
    const rapt_recurrent &p = a.p;
    const patch at = patch_of<STATE, ROWS>(a, (int)blockIdx.x, (int)threadIdx.x);
    const bool stages = warp_id() * 32 < rapt_max(p.dim, at.lanes * QUAD);
    pdl_wait_and_launch_dependents();
    int source = -1, unused = 0;
    load_words(source, unused, p.pool.sources.data + at.b * p.pool.sources.row, 4);
    raw_token token = {};
    if (stages)
        token.load(p, {at.b, at.head, rapt_divide(at.head, a.tiling.by_group), at.first_column}, 0, at.thread,
                   true);
    const char *from = at.first + source * p.pool.state.outer;
    const int rows = (unsigned)source < (unsigned)p.pool.slots ? at.rows : 0;
#pragma unroll
    for (int i = 0; i < ROWS; i++, from += p.pool.state.token)
        if (i < rows)
            s[i] = load_quad<STATE>(from);
    if (stages)
        stage_token(p, token, shared);
    else
        shared.of_row[at.thread] = {};
    if (!stages && lane_id() == 0)
        shared.products[at.thread / 32] = {};
    const bool is_bad = at.thread >= THREADS - CHECKERS && clash_of(a, at.b, shared.destination) >= 0;
    return !__syncthreads_or(is_bad); // all also wait for the token
}

template <int STATE, int ROWS>
static __global__ void __launch_bounds__(THREADS, 2)
    rapt_delta_step_kernel(const __grid_constant__ recurrent_params a) {
    __shared__ step_memory shared;
    const rapt_recurrent &p = a.p;
    float4 s[ROWS] = {};
    const bool is_legal = begin<STATE>(a, shared, s);
    const auto [b, head, first_column, thread, lanes, quad, column, first_row, rows, first] =
        patch_of<STATE, ROWS>(a, recomputed((int)blockIdx.x), thread_id());

    const float4 products = sum_of_warps(shared.products, 1), v = ((const float4 *)shared.v)[quad];
    const auto norm_factor = [&](float squares) {
        return p.gates.normalizes ? rsqrtf(squares + RAPT_NORM_EPSILON) : 1;
    };
    const float k_factor = norm_factor(products.y);
    const float4 *of_row = shared.of_row + first_row;
    float4 known = {}, seen = {};
#pragma unroll
    for (int i = 0; i < ROWS; i++) {
        const float4 x = of_row[i];
        s[i] = {s[i].x * x.z, s[i].y * x.z, s[i].z * x.z, s[i].w * x.z};
        add_weighted(seen, x.x, s[i]), add_weighted(known, x.y, s[i]);
    }
#pragma unroll 1
    for (int distance = lanes; distance < 32; distance *= 2)
        add_weighted(known, 1, quad_of_lane(known, distance)),
            add_weighted(seen, 1, quad_of_lane(seen, distance));
    shared.known[thread / 32][thread % 32] = known, shared.seen[thread / 32][thread % 32] = seen;
    __syncthreads(); // all wait for every row's share

    float4 added = v;
    add_weighted(added, -k_factor, sum_of_warps(&shared.known[0][quad], 32));
    const float by = k_factor * shared.beta;
    added = {added.x * by, added.y * by, added.z * by, added.w * by};
    const int destination = is_legal ? shared.destination : -1;
    char *to = first + destination * p.pool.state.outer;
    const int written_rows = destination >= 0 ? rows : 0;
#pragma unroll
    for (int i = 0; i < ROWS; i++, to += p.pool.state.token) {
        add_weighted(s[i], of_row[i].y, added);
        if (i < written_rows)
            store_quad<STATE>(to, s[i]);
    }
    // Four warps store a column of each quad.
    const int c = thread / 32;
    if (c < QUAD && thread % 32 < lanes && column < p.dim_v) {
        float out = products.z * (c == 0 ? added.x : c == 1 ? added.y : c == 2 ? added.z : added.w);
#pragma unroll
        for (const auto &of_warp : shared.seen)
            out += (&of_warp[quad].x)[c];
        rapt_store(rapt_at(&p.out, b, 0, head), p.out.dtype, column + c,
                   is_legal ? out * norm_factor(products.x) * (float)p.scale : NAN);
    }
    // Last, so that the code of a legal request lies in one piece.
    int unused;
    const int clash = !is_legal && thread >= THREADS - CHECKERS ? clash_of(a, b, unused) : -1;
    if (clash >= 0)
        report_request(a, b, head, clash);
}

cudaError_t launch_delta_step(const recurrent_params &a, const launch_site &site) {
    return for_type(a.p.pool.state.dtype, [&](auto state) {
        constexpr int ROWS = RAPT_DELTA_STEP_ROWS;
        return site.route.decode.rows == ROWS
                   ? launch_state_tiles<rapt_delta_step_kernel<state.DTYPE, ROWS>>(a, site, THREADS, 0)
                   : launch_state_tiles<rapt_delta_step_kernel<state.DTYPE, 2 * ROWS>>(a, site, THREADS, 0);
    });
}
