// Attention for sequences with few queries, where the time is that of reading K and V.
//
// A team of blocks takes an equal run of the batch's steps (plan/split.h), found from the lengths on the
// device. Its members walk the same keys for neighbouring KV heads, so that together they read whole tokens. In
// a step every warp takes its own keys through its own ring of copies, so the warps meet only at the ends of a
// unit. Where teams share a unit, the last to finish joins their results, always in the same order.
#include "cuda/pages.cuh"
#include "cuda/products.cuh"
#include "cuda/sweep.cuh"
#include "plan/split.h"

constexpr int STAGES = 2, MAX_WARPS = 8, ROWS = RAPT_DECODE_ROWS;
constexpr int MAX_TEAM_LOG2 = 3, MIN_TEAMS = 4;
constexpr int SIDE_BY_SIDE_PERCENT = 60; // of the blocks, which is enough to keep memory busy
constexpr int JOIN_BATCH = 16;           // partial results that a thread loads at once

template <int D>
constexpr int WARP_KEYS = D <= 64 ? 32 : 16;

// K's tile, then V's. Between units it holds the warp's output, as floats.
template <int D>
constexpr int STAGE_BYTES = 2 * TILE_BYTES<WARP_KEYS<D>, D>;

template <int D>
constexpr int Q_BYTES = TILE_BYTES<ROWS, D>;

template <int D>
struct partial_result {
    float4 o[ROWS][D / 4]; // not yet divided by the sum
    float2 top_and_sum[ROWS];
};

struct cursor {
    rapt_decode_work work;
    int unit, step;
};

struct run_plan {
    int64_t length; // of every run but the last
    int64_t first_step;
    int steps;
    int sequence, unit, step; // where it starts
};

DEVICE rapt_decode_work work_of(const attention_params &a, int b, int step_keys) {
    return rapt_decode_work_of(&a.p, b, a.short_len, step_keys, a.p.cache.kv_heads >> a.team_log2);
}

// There must be a next step.
DEVICE void advance(const attention_params &a, cursor &c, int steps, int step_keys) {
    c.step += steps;
    if (c.step < c.work.steps)
        return;
    c.step = 0;
    c.unit++;
    while (c.unit >= c.work.units) {
        c.work = work_of(a, c.work.s.index + 1, step_keys);
        c.unit = 0;
    }
}

// Each thread counts the steps of a stretch of sequences; the one whose stretch holds the run's start finds it.
DEVICE run_plan plan_run(const attention_params &a, int step_keys) {
    __shared__ int64_t warp_totals[MAX_WARPS];
    __shared__ int start[3];
    const int stretch = rapt_ceil_div(a.p.batch, (int)blockDim.x), first = (int)threadIdx.x * stretch;
    int64_t mine = 0;
    bool has_long = false;
    for (int b = first; b < rapt_min(first + stretch, a.p.batch); b++) {
        const rapt_decode_work w = work_of(a, b, step_keys);
        mine += (int64_t)w.units * w.steps;
        has_long |= w.s.k_len && w.s.q_len > a.short_len;
    }
    const int64_t through = running_sum(mine);
    if (lane_id() == 31)
        warp_totals[threadIdx.x / 32] = through;
    has_long = __syncthreads_or(has_long); // all wait for every warp's total
    int64_t total = 0, before = through - mine;
#pragma unroll
    for (int w = 0; w < MAX_WARPS; w++) {
        const int64_t steps = w < (int)blockDim.x / 32 ? warp_totals[w] : 0;
        total += steps;
        before += w < (int)threadIdx.x / 32 ? steps : 0;
    }

    run_plan run;
    const int blocks =
        has_long && a.side_by_side ? (int)gridDim.x * SIDE_BY_SIDE_PERCENT / 100 : (int)gridDim.x;
    const int teams = rapt_ceil_div(rapt_max(blocks, 1), 1 << a.team_log2);
    run.length = (total + teams - 1) / teams;
    run.first_step = run.length * (blockIdx.x >> a.team_log2);
    run.steps = (int)max(min(run.length, total - run.first_step), (int64_t)0);
    int64_t skip = run.first_step - before;
    for (int b = first; skip >= 0 && skip < mine; b++) {
        const rapt_decode_work w = work_of(a, b, step_keys);
        if (skip < (int64_t)w.units * w.steps) {
            start[0] = b;
            start[1] = (int)(skip / w.steps);
            start[2] = (int)(skip % w.steps);
        }
        skip -= (int64_t)w.units * w.steps;
    }
    __syncthreads(); // all wait for the thread that found the start
    run.sequence = start[0], run.unit = start[1], run.step = start[2];
    return run;
}

DEVICE int member(const attention_params &a) {
    return (int)blockIdx.x & ((1 << a.team_log2) - 1);
}

// A cursor's unit.
struct unit_rows {
    int kv_head, first, count;
};

DEVICE unit_rows rows_of(const attention_params &a, const cursor &c) {
    const int kv_head = c.work.row_tiles == 1 ? c.unit : c.unit / c.work.row_tiles;
    const int first = (c.unit - kv_head * c.work.row_tiles) * ROWS;
    return {(kv_head << a.team_log2) + member(a), first, rapt_min(c.work.s.q_len * a.p.group - first, ROWS)};
}

// Starts the copies of this warp's keys of a step. Returns false if one of their pages is bad.
template <int D>
DEVICE bool load_step(const attention_params &a, const cursor &c, cache_slot slot, uint32_t stage) {
    constexpr int KEYS = WARP_KEYS<D>;
    const int kv_head = rows_of(a, c).kv_head;
    const bool legal = __all_sync(FULL_WARP, check_slot(a, c.work.s.index, slot));
    gather_rows<KEYS, D, KEYS>(stage, 0, slot_address(a.p.cache.k, slot, kv_head), a.p.cache.dim);
    gather_rows<KEYS, D, KEYS>(stage + STAGE_BYTES<D> / 2, 0, slot_address(a.p.cache.v, slot, kv_head),
                               a.p.cache.dim);
    return legal;
}

// Starts the copies of this thread's share of a unit's queries.
template <int D>
DEVICE void load_queries(uint32_t tile, const attention_params &a, const rapt_sequence &s, unit_rows rows) {
    for (int i = (int)threadIdx.x; i < ROWS * (D / 8); i += (int)blockDim.x) {
        const int r = i / (D / 8), chunk = i % (D / 8);
        const query_row row = query_of_row(a, rows.kv_head, rows.first + r);
        copy_async(tile + chunk_offset<ROWS>(r, chunk),
                   rapt_at(&a.p.q, s.index, s.q_start + row.query, row.head) + 16 * chunk,
                   r < rows.count && 8 * chunk < a.p.cache.dim);
    }
}

// Four columns of one row, over some of the keys.
struct piece {
    float4 o = {0, 0, 0, 0};
    float top = -INFINITY, sum = 0;
};

template <int N>
DEVICE void join(piece &into, const piece (&more)[N], float factor) {
    float top = into.top;
#pragma unroll
    for (int i = 0; i < N; i++)
        top = fmaxf(top, more[i].top);
    piece joined;
    joined.top = top;
#pragma unroll
    for (int i = -1; i < N; i++) {
        const piece &x = i < 0 ? into : more[i];
        const float weight = fast_exp2((x.top - finite_top(top)) * factor);
        joined.o = {joined.o.x + weight * x.o.x, joined.o.y + weight * x.o.y, joined.o.z + weight * x.o.z,
                    joined.o.w + weight * x.o.w};
        joined.sum += weight * x.sum;
    }
    into = joined;
}

template <typename T>
DEVICE void write_piece(const attention_params &a, const rapt_sequence &s, unit_rows rows, int r, int quad,
                        const piece &x) {
    const query_row row = query_of_row(a, rows.kv_head, rows.first + r);
    if (4 * quad < a.p.cache.dim)
        ((uint2 *)rapt_at(&a.p.out, s.index, s.q_start + row.query, row.head))[quad] = {
            pack<T>(normalised(x.o.x, x.sum), normalised(x.o.y, x.sum)),
            pack<T>(normalised(x.o.z, x.sum), normalised(x.o.w, x.sum))};
    if (quad == 0 && a.p.lse.data)
        *rapt_float_at(&a.p.lse, s.index, s.q_start + row.query, row.head) =
            log_sum_exp(x.top, x.sum, a.factor);
}

// Where a column of a warp's output lies in its stage, spread over the banks.
template <int D>
DEVICE int staged_float(int row, int column) {
    return row * PANELS<D> * PANEL_COLUMNS + (column ^ (row % 8 * 8));
}

// `stages` is warp 0's copy of the stage that every warp has just used up.
template <typename T, int D>
DEVICE void finish_unit(const attention_params &a, const rapt_sequence &s, unit_rows rows, rapt_sharers sharers,
                        const float (&o)[D / 8][4], const softmax_state &state, char *stages) {
    __shared__ float2 top_and_sum[MAX_WARPS][ROWS];
    __shared__ bool is_last;
    const int warp = warp_id(), warps = (int)blockDim.x / 32;
    const auto staged = [stages](int w) { return (float *)(stages + w * STAGES * STAGE_BYTES<D>); };
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int r = lane_row(half);
        const float sum = quad_sum(state.sum[half]);
        if (r >= rows.count)
            continue;
        if (lane_column() == 0)
            top_and_sum[warp][r] = {state.top[half], sum};
#pragma unroll
        for (int n = 0; n < D / 8; n++)
            *(float2 *)&staged(warp)[staged_float<D>(r, 8 * n + lane_column())] = {o[n][2 * half],
                                                                                   o[n][2 * half + 1]};
    }
    __syncthreads(); // all wait for every warp's output

    partial_result<D> *partials = (partial_result<D> *)a.scratch->softmax.decode_partials + member(a);
    for (int i = (int)threadIdx.x; i < rows.count * (D / 4); i += (int)blockDim.x) {
        const int r = i / (D / 4), quad = i % (D / 4);
        piece x, of_warp[MAX_WARPS];
#pragma unroll
        for (int w = 0; w < MAX_WARPS; w++)
            if (w < warps)
                of_warp[w] = {*(float4 *)&staged(w)[staged_float<D>(r, 4 * quad)], top_and_sum[w][r].x,
                              top_and_sum[w][r].y};
        join(x, of_warp, a.factor);
        partial_result<D> &mine =
            partials[rapt_partial_slot(sharers, (int)blockIdx.x >> a.team_log2) << a.team_log2];
        if (sharers.count == 1) {
            write_piece<T>(a, s, rows, r, quad, x);
        } else {
            mine.o[r][quad] = x.o;
            if (quad == 0)
                mine.top_and_sum[r] = {x.top, x.sum};
        }
    }
    __syncthreads(); // the next copies wait for the readers of the stages, and thread 0 for the partial result
    if (sharers.count == 1)
        return;
    if (threadIdx.x == 0)
        is_last =
            arrive_last(&a.scratch->counters.decode[(sharers.first << a.team_log2) + member(a)], sharers.count);
    __syncthreads(); // all wait for thread 0's answer

    for (int i = (int)threadIdx.x; is_last && i < rows.count * (D / 4); i += (int)blockDim.x) {
        const int r = i / (D / 4), quad = i % (D / 4);
        piece x;
        for (int done = 0; done < sharers.count; done += JOIN_BATCH) {
            piece of_block[JOIN_BATCH];
#pragma unroll
            for (int j = 0; j < JOIN_BATCH; j++) {
                const partial_result<D> &from =
                    partials[rapt_partial_slot(sharers, sharers.first + done + j) << a.team_log2];
                if (done + j < sharers.count) {
                    const float2 stats = __ldcg(&from.top_and_sum[r]);
                    of_block[j] = {__ldcg(&from.o[r][quad]), stats.x, stats.y};
                }
            }
            join(x, of_block, a.factor);
        }
        write_piece<T>(a, s, rows, r, quad, x);
    }
}

template <typename T, int D>
static __global__ void __launch_bounds__(32 * MAX_WARPS, 1)
    rapt_decode_kernel(const __grid_constant__ attention_params a) {
    constexpr int KEYS = WARP_KEYS<D>;
    // A unit may have a single step, so Q needs as many buffers as K and V.
    extern __shared__ __align__(128) char q_tiles[];
    char *rings = q_tiles + STAGES * Q_BYTES<D>; // [warp][STAGES][STAGE_BYTES]
    const auto q_tile = [&](int unit) { return shared_address(q_tiles) + unit % STAGES * Q_BYTES<D>; };
    const int warp = warp_id(), warps = (int)blockDim.x / 32, step_keys = warps * KEYS;
    const uint32_t ring = shared_address(rings) + warp * STAGES * STAGE_BYTES<D>;
    const auto first_key = [&](const cursor &c, int step) {
        return c.work.keys.begin + step * step_keys + warp * KEYS;
    };

    take_turn();
    const run_plan run = plan_run(a, step_keys);
    cursor math = {};
    if (run.steps)
        math = {work_of(a, run.sequence, step_keys), run.unit, run.step};

    // The copies run STAGES - 1 steps ahead of the math, across units and sequences, and the page ids one more.
    cursor loader = math;
    int loaded = 0, units_loaded = 0;
    unsigned bad_pages = 0; // a bit for each stage
    const auto find_keys = [&] {
        const int key = first_key(loader, loader.step) + lane_id();
        return find_slot(a, loader.work.s.row, loader.work.s.k_start + key,
                         lane_id() < KEYS && key < loader.work.keys.end);
    };
    cache_slot slot = find_keys();
    const auto load_next = [&] {
        const int stage = loaded % STAGES;
        if (loaded < run.steps) {
            if (!loaded || !loader.step)
                load_queries<D>(q_tile(units_loaded++), a, loader.work.s, rows_of(a, loader));
            const bool legal = first_key(loader, loader.step) >= loader.work.keys.end ||
                               load_step<D>(a, loader, slot, ring + stage * STAGE_BYTES<D>);
            bad_pages = (bad_pages & ~(1u << stage)) | (unsigned)!legal << stage;
        }
        commit_copies();
        if (++loaded < run.steps) {
            advance(a, loader, 1, step_keys);
            slot = find_keys();
        }
    };
#pragma unroll 1
    for (int i = 0; i < STAGES - 1; i++)
        load_next();
    sweep(a, (warps - 1 - warp) * (int)gridDim.x + (int)(gridDim.x - 1 - blockIdx.x), warps * (int)gridDim.x);

    for (int done = 0, units_done = 0; done < run.steps; units_done++) {
        const unit_rows rows = rows_of(a, math);
        const int steps = rapt_min(math.work.steps - math.step, run.steps - done);
        const tile_cursor<ROWS> q_cursor(q_tile(units_done), lane_id() % 16, lane_id() / 16);
        const rapt_sharers sharers =
            rapt_sharers_of(run.first_step + done - math.step, math.work.steps, run.length);
        float o[1][D / 8][4];
        clear(o[0]);
        softmax_state state;

#pragma unroll 1
        for (int step = math.step; step < math.step + steps; step++, done++) {
            const uint32_t stage = ring + done % STAGES * STAGE_BYTES<D>;
            load_next();
            wait_for_copies<STAGES - 1>();
            __syncwarp(); // each lane waits for the others' copies
            if (step == math.step)
                __syncthreads(); // and each warp for the others' shares of Q
            if (first_key(math, step) >= math.work.keys.end)
                continue;
            float s[1][KEYS / 8][4];
            clear(s[0]);
#pragma unroll
            for (int i = 0; i < D / 16; i++) {
                uint32_t q[1][4];
                load_matrices(q[0], q_cursor.at(0, 2 * i));
                add_scores<T>(s, q, stage, i);
            }
            finish_scores(s[0], a, math.work.s, rows.kv_head, rows.first, first_key(math, step));
            softmax_step(s[0], o[0], state, a.factor);
            add_values<T>(o, s, stage + STAGE_BYTES<D> / 2);
            if (bad_pages >> (done % STAGES) & 1)
                state.sum[0] = state.sum[1] = NAN;
            __syncwarp(); // the stage's next writer waits for its readers
        }
        finish_unit<T, D>(a, math.work.s, rows, sharers, o[0], state,
                          rings + (done - 1) % STAGES * STAGE_BYTES<D>);
        if (done < run.steps)
            advance(a, math, steps, step_keys);
    }
}

template <typename T, int D>
struct decode_launcher {
    static cudaError_t run(attention_params a, const launch_site &site) {

        constexpr int RING_BYTES = STAGES * STAGE_BYTES<D>;
        constexpr int MOST = DECODE_PARTIAL_BYTES / (2 * sizeof(partial_result<D>));
        const int warps =
            rapt_min((site.shared_bytes - STATIC_SHARED_BYTES - STAGES * Q_BYTES<D>) / RING_BYTES, MAX_WARPS);
        const int blocks = rapt_min(site.multiprocessors, MOST);
        a.team_log2 = MAX_TEAM_LOG2;
        while (a.team_log2 && (a.p.cache.kv_heads % (1 << a.team_log2) || blocks >> a.team_log2 < MIN_TEAMS))
            a.team_log2--;
        return launch<rapt_decode_kernel<T, D>>(site, blocks >> a.team_log2 << a.team_log2, 32 * warps,
                                                STAGES * Q_BYTES<D> + warps * RING_BYTES, a);
    }
};

cudaError_t launch_decode(const attention_params &a, const launch_site &site) {
    return specialise<decode_launcher, 64, 96, 128, 192, 256>(a.p.dtype, a.p.cache.dim, a, site);
}
