// The delta rule token by token, with the state in registers: decode, drafts, and every input that the chunked
// kernel does not take. A warp has whole columns, so a token needs no barrier.
//
// A lane has BLOCKS blocks of 4 rows by 4 columns, which it moves as quads whichever way round the pool is.
#include "cuda/recurrent/delta.cuh"

constexpr int THREADS = RAPT_DELTA_THREADS, STAGED = RAPT_DELTA_SHORT_TOKENS;

template <int STATE>
constexpr int BLOCKS = RAPT_DELTA_LANE_QUADS(STATE == RAPT_ABSENT);

// The general form takes any pool and any length. It keeps the state in double, so that no rounding adds up.
template <int STATE>
struct precision {
    using real = float;
};
template <>
struct precision<RAPT_ABSENT> {
    using real = double;
};

template <typename Real>
struct alignas(16) quad_of {
    Real x[QUAD];
};

template <typename Real>
struct alignas(16) staged_token {
    float q[RAPT_MAX_STATE_SIZE], k[RAPT_MAX_STATE_SIZE], v[THREADS];
    Real decay[RAPT_MAX_STATE_SIZE];
    float beta;
    int checkpoint;
};

struct raw_token_and_slot : raw_token {
    int checkpoint, upper;

    METHOD void fetch(const rapt_recurrent &p, const rapt_state_tile &at, int token, int i, bool exists) {
        const rapt_indices &slots = p.pool.checkpoints;
        load(p, at, token, i, exists);
        checkpoint = upper = -1;
        load_words(checkpoint, upper, slots.data + at.request * slots.row + token * slots.column,
                   exists ? slots.width : 0);
    }

    template <typename Real>
    METHOD void stage(const rapt_recurrent &p, int i, staged_token<Real> &to) const {
        to.q[i] = q.value(p.q.dtype), to.k[i] = k.value(p.q.dtype);
        to.decay[i] = exp((Real)log_decay(p));
        if (i < THREADS)
            to.v[i] = v.value(p.q.dtype);
        if (i == 0)
            to.beta = beta_of(p, beta), to.checkpoint = checkpoint;
    }
};

template <int STATE, bool TRANSPOSED>
struct patch {
    using real = typename precision<STATE>::real;
    const rapt_recurrent &p;
    const int row_lanes_log2, head;    // the warp's other lanes have other columns
    int row, column;                   // of the first block
    real s[BLOCKS<STATE>][QUAD][QUAD]; // [block][row][column]

    // Neighbouring lanes lie along the pool's contiguous axis.
    __device__ patch(const recurrent_params &a, const rapt_state_tile &at)
        : p(a.p), row_lanes_log2(a.tiling.lanes_log2), head(at.head), s() {
        const int lane = lane_id(), column_lanes_log2 = 5 - row_lanes_log2;
        row = QUAD * (TRANSPOSED ? lane & ((1 << row_lanes_log2) - 1) : lane >> column_lanes_log2);
        column = at.first_column +
                 QUAD * ((int)(threadIdx.x / 32 << column_lanes_log2) +
                         (TRANSPOSED ? lane >> row_lanes_log2 : lane & ((1 << column_lanes_log2) - 1)));
    }

    METHOD int row_step() const { return QUAD << row_lanes_log2; }

    // Calls visit(its address, block, quad) for each quad of the pool that exists.
    template <typename Visit>
    METHOD void for_each_quad(int slot, Visit visit) const {
        const int64_t quad_step = TRANSPOSED ? p.pool.column : p.pool.state.token;
        const int own_row = recomputed(row), quads = TRANSPOSED         ? p.dim_v - column
                                                     : column < p.dim_v ? QUAD
                                                                        : 0;
        char *first = rapt_state_at(&p.pool, slot, head, own_row, column);
#pragma unroll
        for (int i = 0; i < BLOCKS<STATE>; i++, first += row_step() * p.pool.state.token) {
            const int left = p.dim - own_row - i * row_step(),
                      count = TRANSPOSED ? (left > 0 ? quads : 0) : rapt_min(quads, left);
            char *at = first;
#pragma unroll
            for (int quad = 0; quad < QUAD; quad++, at += quad_step)
                if (quad < count)
                    visit(at, i, quad);
        }
    }

    // The same for elements.
    template <typename Visit>
    METHOD void for_each_element(int slot, Visit visit) {
#pragma unroll
        for (int i = 0; i < BLOCKS<STATE> * QUAD * QUAD; i++) {
            const int down = row + i / 16 * row_step() + i / QUAD % QUAD, across = column + i % QUAD;
            if (down < p.dim && across < p.dim_v)
                visit(rapt_state_at(&p.pool, slot, head, down, across), p.pool.state.dtype,
                      s[i / 16][i / QUAD % QUAD][i % QUAD]);
        }
    }

    METHOD real &in_quad(int block, int quad, int i) {
        return TRANSPOSED ? s[block][i][quad] : s[block][quad][i];
    }
    METHOD void load(int slot) {
        if constexpr (STATE == RAPT_ABSENT)
            for_each_element(slot, [](const char *from, int dtype, real &x) { x = rapt_load(from, dtype, 0); });
        else
            for_each_quad(slot, [&](const char *from, int i, int quad) {
                const float4 x = load_quad<STATE>(from);
                in_quad(i, quad, 0) = x.x, in_quad(i, quad, 1) = x.y, in_quad(i, quad, 2) = x.z,
                                 in_quad(i, quad, 3) = x.w;
            });
    }

    METHOD void store(int slot) {
        if constexpr (STATE == RAPT_ABSENT)
            for_each_element(slot, [](char *to, int dtype, real x) { rapt_store(to, dtype, 0, (float)x); });
        else
            for_each_quad(slot, [&](char *to, int i, int quad) {
                store_quad<STATE>(
                    to, {in_quad(i, quad, 0), in_quad(i, quad, 1), in_quad(i, quad, 2), in_quad(i, quad, 3)});
            });
    }

    // Over the lanes that share the columns: a sum for each, and one of squares.
    METHOD void add_lanes(real (&sums)[QUAD + 1]) const {
#pragma unroll 1
        for (int distance = TRANSPOSED ? 1 : 32 >> row_lanes_log2, i = 0; i < row_lanes_log2;
             i++, distance *= 2)
#pragma unroll
            for (real &sum : sums)
                sum += __shfl_xor_sync(FULL_WARP, sum, distance);
    }

    METHOD real norm_factor(real squares) const {
        return p.gates.normalizes ? rsqrt(squares + RAPT_NORM_EPSILON) : 1;
    }

    template <typename Element>
    METHOD quad_of<Element> rows_of(const Element *x, int block) const {
        return *(const quad_of<Element> *)(x + row + block * row_step());
    }

    METHOD void advance(const staged_token<real> &x, int first_column, char *out) {
        real known[QUAD + 1] = {}, added[QUAD], sums[QUAD + 1] = {};
#pragma unroll
        for (int i = 0; i < BLOCKS<STATE>; i++) {
            const auto k = rows_of(x.k, i);
            const auto decay = rows_of(x.decay, i);
#pragma unroll
            for (int e = 0; e < QUAD * QUAD; e++)
                known[e % QUAD] += k.x[e / QUAD] * (s[i][e / QUAD][e % QUAD] *= decay.x[e / QUAD]);
            for (const real each : k.x)
                known[QUAD] += each * each;
        }
        add_lanes(known);
        const real k_factor = norm_factor(known[QUAD]);
        const auto v = *(const quad_of<float> *)(x.v + column - first_column);
#pragma unroll
        for (int c = 0; c < QUAD; c++)
            added[c] = k_factor * x.beta * (v.x[c] - (rapt_erases(&p) ? k_factor * known[c] : 0));
        asm volatile("" ::: "memory"); // k is read again, rather than kept
#pragma unroll
        for (int i = 0; i < BLOCKS<STATE>; i++) {
            const auto k = rows_of(x.k, i), q = rows_of(x.q, i);
#pragma unroll
            for (int e = 0; e < QUAD * QUAD; e++)
                sums[e % QUAD] += q.x[e / QUAD] * (s[i][e / QUAD][e % QUAD] += k.x[e / QUAD] * added[e % QUAD]);
            for (const real each : q.x)
                sums[QUAD] += each * each;
        }
        add_lanes(sums);
        const int c = row / QUAD; // the first four of the lanes store one each
        const real sum = c == 0 ? sums[0] : c == 1 ? sums[1] : c == 2 ? sums[2] : sums[3];
        if (c < QUAD && column + c < p.dim_v)
            rapt_store(out, p.out.dtype, column + c, (float)(sum * norm_factor(sums[QUAD]) * (real)p.scale));
    }
};

// By the block: asks L2 for its part of a state.
DEVICE void prefetch_state(const recurrent_params &a, const rapt_state_tile &at, int slot, int element_bytes) {
    const rapt_recurrent &p = a.p;
    const int columns = rapt_min(a.tiling.columns, p.dim_v - at.first_column);
    const bool transposed = p.pool.transposed;
#pragma unroll 1
    for (int i = (int)threadIdx.x; i < (transposed ? columns : p.dim); i += THREADS)
        prefetch_row(rapt_state_at(&p.pool, slot, at.head, i * !transposed, at.first_column + i * transposed),
                     element_bytes * (transposed ? p.dim : columns));
}

template <int STATE, bool TRANSPOSED>
static __global__ void __maxnreg__(STATE == RAPT_ABSENT ? 255 : 128)
    rapt_delta_recurrent_kernel(const __grid_constant__ recurrent_params a) {
    using token = staged_token<typename precision<STATE>::real>;
    extern __shared__ __align__(16) char memory[];
    token *tokens = (token *)memory;
    const rapt_recurrent &p = a.p;
    const rapt_state_tile at = rapt_state_tile_of(&p, &a.tiling, (int)blockIdx.x);
    const int b = at.request, head = at.head;
    const int thread = (int)threadIdx.x;
    patch<STATE, TRANSPOSED> own(a, at);
    pdl_wait_and_launch_dependents();
    clear_unowned(p, b, head, at.first_column, a.tiling.columns);
    if (!p.batch)
        return;

    rapt_request r;
    rapt_fault unused;
    raw_token_and_slot next;
    if (!p.tokens.offsets.width) // no index is needed to find it
        next.fetch(p, at, 0, thread, p.tokens.count);
    const bool resolved = rapt_resolve_request(&p, b, &r, &unused);
    if (r.length > a.short_len)
        return;
    if (p.tokens.offsets.width)
        next.fetch(p, at, r.start, thread, r.length);
    // The state is on its way to L2 while the request is checked against the others.
    if (r.source >= 0)
        prefetch_state(a, at, r.source, rapt_dtype_bytes(p.pool.state.dtype));
    next.stage(p, thread, tokens[0]);

    const auto stage = [&](int first, int passed) {
#pragma unroll 1
        for (int t = 0; t < rapt_min(r.length - first, STAGED); t++) {
#pragma unroll 1
            for (int i = thread + (t ? 0 : passed); i < rapt_max(BLOCKS<STATE> * own.row_step(), THREADS);
                 i += THREADS) {
                next.fetch(p, at, r.start + first + t, i, true);
                next.stage(p, i, tokens[t]);
            }
        }
    };
    stage(0, THREADS);
    float slope;
    if (!request_is_legal(a, r, head, resolved,
                          &slope)) // all also wait for the tokens
        return fill_output(p, b, {r.start, r.start + r.length}, head, at.first_column, a.tiling.columns, NAN);
    if (r.source >= 0)
        own.load(r.source);

    // The last round only stores the destination.
#pragma unroll 1
    for (int t = 0; t <= r.length; t++) {
        const token &x = tokens[t % STAGED];
        if (STATE == RAPT_ABSENT && t % STAGED == 0 && t > 0 && t < r.length) {
            __syncthreads(); // the next tokens wait for the readers of the last ones
            stage(t, 0);
            __syncthreads(); // and all for them
        }
        if (t < r.length)
            own.advance(x, at.first_column, rapt_at(&p.out, b, r.start + t, head));
        const int slot = t < r.length ? x.checkpoint : r.destination;
        if (slot >= 0)
            own.store(slot);
    }
}

template <int STATE, bool TRANSPOSED>
static cudaError_t launch_form(const recurrent_params &a, const launch_site &site) {
    constexpr int BYTES = sizeof(staged_token<typename precision<STATE>::real>);
    return launch_state_tiles<rapt_delta_recurrent_kernel<STATE, TRANSPOSED>>(
        a, site, THREADS, rapt_min(rapt_max(a.p.tokens.count, 1), STAGED) * BYTES);
}

cudaError_t launch_delta_recurrent(const recurrent_params &a, const launch_site &site) {
    if (site.route.decode.kernel == RAPT_DELTA_GENERAL)
        return launch_form<RAPT_ABSENT, false>(a, site);
    return for_type(a.p.pool.state.dtype, [&](auto state) {
        return a.p.pool.transposed ? launch_form<state.DTYPE, true>(a, site)
                                   : launch_form<state.DTYPE, false>(a, site);
    });
}
