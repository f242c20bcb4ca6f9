// A whole recurrent layer under batch invariance, on the tensor cores. docs/internals/recurrent-layer.md has
// the reasons. A block has one head of a request.
//
// Every token is a row of a chunk of delta_chunked_mma.cu, and chunks lie on absolute positions. A decode works
// out its open chunk again. In a prompt, further warps prepare the whole chunks ahead of the state.
// With few heads a second block does that.
#include "cuda/recurrent/delta_chunked_mma/prepare.cuh"
#include "cuda/recurrent/layer/ordered.cuh"
#include "cuda/recurrent/layer/request.cuh"
#include "cuda/recurrent/layer/saves.cuh"
#include "cuda/recurrent/layer/step.cuh"
#include "cuda/recurrent/layer/tokens.cuh"

constexpr int MOST_THREADS = 32 * (RAPT_LAYER_WARPS + RAPT_DELTA_PREPARERS);

struct ordered_params : layer_params {
    int stages;       // of a launch for prompts, and otherwise 0
    int longest_step; // which that launch leaves out
    int most_paired;  // with up to so many prompts, a second block prepares the runs of each head
};

template <typename F>
struct ordered_control : layer_control<F> {
    control pipeline; // its first item is the block's
    unsigned laps;    // a bit for each stage
};

template <typename F>
DEVICE bool run_step(const layer_block<F> &block, ordered_control<F> &c) {
    usual_step<F> step = {block};
    if (!step.begin())
        return false;
    ordered_state<F> state = {{{block.d.a, c.pipeline.items[0]}}};
    // A load into registers would hold up the warps that prepare.
    if (const ordered_chunks<F> own = {{block}}; own.prepares())
        state.start_parking(own.room(), step.x.r.source, step.head.of_values);
    else
        state.load(step.x.r.source, step.head.of_values);
    cp_async_commit();
    if (!step.template commit<1>())
        return false;
    if (thread_id() == 0)
        c.pipeline.items[0].inputs.skip = c.skip;
#pragma unroll 1
    for (int first = 0;; first = CHUNK) {
        const ordered_rows rows = {c.x.past.count + c.x.r.length, c.x.past.count, 0, c.x.past.count >= CHUNK};
        ordered_chunks<F>{{block.afresh()}}.take_chunk(state, rows, first, !first);
        if (first || !rows.folds)
            return true;
        state.store(c.x.r.destination, c.head.of_values);
    }
}

// By the block.
template <typename F>
DEVICE void move_chunk(ordered_control<F> &c, const int &rows) {
    __syncthreads(); // the next chunk waits for the readers of this one
    if (thread_id() == 0)
        c.chunk = rapt_chunk_at(&c.x, c.chunk.first + rows, c.x.r.length);
    __syncthreads(); // and all for it
}

// By the block. A run is the whole chunks from this one on, before the request's last chunk and before any
// checkpoint. Makes it the item.
template <typename F>
DEVICE void find_run(const rapt_recurrent &p, ordered_control<F> &c) {
    const rapt_request &r = c.x.r;
    const int token = c.chunk.tokens.begin;
    item &w = c.pipeline.items[0];
    if (thread_id() == 0)
        w.start = r.start + token, w.length = (r.length - 1 - token) & -CHUNK;
    __syncthreads(); // all wait for the item, and the stages for the readers of the rows
#pragma unroll 1
    for (int first = token; p.pool.checkpoints.width && first < r.length; first += MOST_THREADS) {
        const int own = first + thread_id();
        const bool ends = own < r.length && rapt_checkpoint(&p, r.index, r.start + own) >= 0;
        if (ends)
            atomicMin(&w.length, (own - token) & -CHUNK);
        if (__syncthreads_or(ends)) // and for the first checkpoint
            return;
    }
}

// By both blocks of a pair: the helper gets the other's item.
template <typename F>
DEVICE void pass_on_item(control &pipeline) {
    const uint32_t at = shared_address((uint4 *)pipeline.items + thread_id());
    cluster_sync(); // the item waits until the helper is done with the last one
    if (!is_helper<F>(pipeline.pairs) && thread_id() < sizeof(item) / sizeof(uint4))
        store_in_block(1, at, load_shared(at));
    cluster_sync(); // and the helper for the item
}

template <typename F>
DEVICE preparer<F> preparer_of(const ordered_params &d, control &pipeline, char *memory, int stages) {
    return {{d.a.p}, pipeline.items[0], pipeline, (stage<F> *)memory, {d.columns / 16, stages, stages}};
}

// By the second block of a pair, up to an item of negative length. No stage is free until the first says so.
template <typename F>
DEVICE void help(const ordered_params &d, control &pipeline, char *memory) {
    unsigned laps = ~0u;
#pragma unroll 1
    while (pass_on_item<F>(pipeline), pipeline.items[0].length >= 0) {
        if (fresh_warp() < d.stages)
            preparer_of<F>(d, pipeline, memory, d.stages).run(fresh_warp(), laps);
        cluster_sync(); // see take_run()
    }
}

// By a warp of the first block, in place of the preparers: tells each when its stage is free.
[[maybe_unused]] DEVICE void relay(control &pipeline, int stages, unsigned laps) {
#pragma unroll 1
    for (int left = pipeline.items[0].length, index = 0; left; left -= CHUNK) {
        wait_until_free(pipeline, index, laps);
        mbarrier_arrive_in(&pipeline.empty[index], 1);
        laps ^= 1 << index, index = index + 1 == stages ? 0 : index + 1;
    }
}

// By the block, which moves on to the chunk after the run.
template <typename F>
DEVICE void take_run(const ordered_params &d, ordered_control<F> &c, char *memory, ordered_state<F> &state) {
    using C = typename F::chunks;
    const item &w = c.pipeline.items[0];
    // The state passes through local memory, or what ptxas spills of it elsewhere would be spilled in the run
    // too.
    volatile float kept[sizeof state.s / sizeof(float)];
    const auto put_away = [&] {
#pragma unroll
        for (int i = 0; i < C::DIM / 2; i++)
            kept[i] = state.s[i / 4][i % 4];
    };
    const auto take_out = [&] {
#pragma unroll
        for (int i = 0; i < C::DIM / 2; i++)
            state.s[i / 4][i % 4] = kept[i];
    };
    put_away();
    unsigned laps = c.laps;
    find_run(d.a.p, c);
    const bool pairs = C::MAY_PAIR && c.pipeline.pairs;
    const int stages = pairs ? d.stages : rapt_min(d.stages, RAPT_DELTA_PREPARERS);
    if constexpr (C::MAY_PAIR) {
        // Racecheck does not order another block's stores after cp_async(), but it does after these.
#pragma unroll 1
        for (int i = thread_id(); d.is_checked && i < stages * sizeof(stage<C>) / sizeof(uint4);
             i += MOST_THREADS)
            ((uint4 *)memory)[i] = {};
        if (pairs)
            pass_on_item<C>(c.pipeline);
        if (pairs && fresh_warp() == RAPT_LAYER_WARPS)
            relay(c.pipeline, stages, laps);
    }
    state.warp = fresh_warp();
    if (const int index = state.warp - RAPT_LAYER_WARPS; index >= 0) {
        if (!pairs && index < stages)
            preparer_of<C>(d, c.pipeline, memory, stages).run(index, laps);
    } else if (16 * state.warp < d.columns) {
        int left = w.length, next = 0;
        take_out();
        state.run_to_checkpoint(c.pipeline, (stage<C> *)memory, stages, state.find_output(), next, laps, left);
        put_away();
        if (thread_id() == 0)
            c.laps = laps;
    }
    if (C::MAY_PAIR && c.pipeline.pairs)
        cluster_sync(); // the rows that replace the stages wait for the helper's stores
    move_chunk(c, w.length);
    take_out();
}

// Describes the head as an item of the chunked kernel.
template <typename F>
DEVICE void begin_item(const rapt_recurrent &p, ordered_control<F> &c) {
    item &w = c.pipeline.items[0];
    w.r = c.x.r, w.past = c.x.past, w.head = c.head.of_values, w.first_column = 0;
    w.has_output = true, w.is_transition = false;
    w.inputs = rapt_inputs_of(&p, &w, WIDE_WARPS, true);
}

template <bool PROMPTS, typename F>
DEVICE void run_head(const ordered_params &d, const layer_block<F> &block, ordered_control<F> &c) {
    const rapt_recurrent &p = block.p;
    ordered_state<F> state = {{{d.a, c.pipeline.items[0]}}};
    if (thread_id() == 0)
        begin_item(p, c);
    state.load(c.x.r.source, c.head.of_values);
#pragma unroll 1
    for (;;) {
        // The convolution of a run may read the source's history only before anything is stored.
        if (PROMPTS && c.chunk.tokens.begin >= (c.chunk.first || c.chunk.stored ? RAPT_MAX_AGES : 0))
            take_run(d, c, block.memory, state);
        chunk_loader<F>{{block.afresh()}}.load_chunk();
        __syncthreads(); // and for its rows
        chunk_saver<F>{block.afresh()}.save_slots(state, 0, c.chunk.first);
#pragma unroll 1
        for (int row = 0; row < c.chunk.rows; row += CHUNK) {
            const rapt_chunk &w = c.chunk;
            const ordered_rows rows = {w.rows, w.stored, w.tokens.begin, rapt_folded_rows(&p, &c.x, &w) > 0};
            ordered_chunks<F>{{block.afresh()}}.take_chunk(state, rows, row, false);
            __syncthreads(); // the next tiles wait for the outputs' readers
        }
        if (c.chunk.is_last)
            return;
        move_chunk(c, c.chunk.rows);
    }
}

// By a warp: the index-th request that is longer than a step, or the batch's size.
DEVICE int find_prompt(const ordered_params &d, int index) {
    const rapt_recurrent &p = d.a.p;
#pragma unroll 1
    for (int first = 0; first < p.batch; first += 32) {
        rapt_fault unused;
        int start, length = 0;
        if (first + lane_id() < p.batch)
            rapt_read_tokens(&p.tokens, first + lane_id(), RAPT_FAULT_TOKEN_OFFSETS, &start, &length, &unused);
        const unsigned prompts = __ballot_sync(FULL_WARP, length > d.longest_step);
        if (index < __popc(prompts))
            return first + rapt_nth_bit(prompts, index);
        index -= __popc(prompts);
    }
    return p.batch;
}

template <typename F, bool PROMPTS>
static __global__ void __launch_bounds__(PROMPTS ? MOST_THREADS : 32 * RAPT_LAYER_WARPS,
                                         F::IS_LEAN && !PROMPTS ? LEAN_BLOCKS : 1)
    rapt_ordered_layer_kernel(const __grid_constant__ ordered_params d) {
    extern __shared__ __align__(1024) char shared[];
    __shared__ ordered_control<F> c;
    static_assert(sizeof c <= RAPT_LAYER_STATIC_BYTES);
    const rapt_recurrent &p = d.a.p;
    const layer_block<F> block = {
        d, p, p.recent.layout, *kept_in_register(&c), kept_in_register(shared), warp_id(), lane_id()};
    pdl_wait_and_launch_dependents();
    bool is_done = !p.batch;
    if constexpr (F::IS_LEAN && !PROMPTS)
        is_done = is_done || (d.has_steps && run_step(block, c));
    using C = typename F::chunks;
    const bool pairs = PROMPTS && C::MAY_PAIR && d.most_paired && find_prompt(d, d.most_paired) == p.batch;
    rapt_state_tile at = rapt_state_tile_of(&p, &d.a.tiling, recomputed_uniform((int)blockIdx.x) >> pairs);
    if constexpr (PROMPTS) {
        at.request = find_prompt(d, at.request);
        if (at.request == p.batch)
            return;
        if (thread_id() < MAX_STAGES)
            mbarrier_init(&c.pipeline.full[thread_id()], 32),
                mbarrier_init(&c.pipeline.empty[thread_id()], is_helper<C>(pairs) ? 32 : 2 * d.columns);
        if (thread_id() == 0)
            c.laps = 0, c.pipeline.pairs = pairs;
        __syncthreads(); // all wait for those
        if constexpr (C::MAY_PAIR) {
            if (is_helper<C>(c.pipeline.pairs))
                return help<C>(d, c.pipeline, block.memory);
        }
    } else {
        clear_unowned(p, at.request, at.head, 0, p.dim_v);
    }
    if (!is_done && begin_head<F>(d, c, at.request * p.heads + at.head))
        run_head<PROMPTS>(d, block, c);
    if constexpr (PROMPTS && C::MAY_PAIR) {
        if (thread_id() == 0)
            c.pipeline.items[0].length = -1;
        if (c.pipeline.pairs)
            pass_on_item<C>(c.pipeline);
    }
}

template <int KNOWN, bool PROMPTS>
static auto launcher_of(bool per_channel) {
    return per_channel ? launch<rapt_ordered_layer_kernel<ordered_form<KNOWN, true>, PROMPTS>, ordered_params>
                       : launch<rapt_ordered_layer_kernel<ordered_form<KNOWN, false>, PROMPTS>, ordered_params>;
}

cudaError_t launch_ordered_layer(const recurrent_params &a, const rapt_launch &l, const launch_site &site) {
    const rapt_recurrent &p = a.p;
    ordered_params d = {layer_params_of(a, site, l), l.stages, a.short_len};
    d.is_checked = site.device->is_racechecked;
    int requests = rapt_max(p.batch, 1);
    if (l.stages) {
        d.parts_trees = false, d.a.short_len = RAPT_MAX_SIZE;
        requests = p.tokens.offsets.width ? rapt_min(requests, p.tokens.count / (a.short_len + 1)) : requests;
    }
    launch_site own = site;
    if (l.stages > RAPT_DELTA_PREPARERS) {
        own.cluster_size = 2;
        d.most_paired = site.gpu.usable / 2 / rapt_max(p.heads, 1);
        requests = rapt_max(requests, 2 * rapt_min(requests, d.most_paired));
    }
    const auto run = l.kernel == RAPT_ORDERED_LAYER ? launcher_of<RAPT_ABSENT, false>(p.gates.per_channel)
                     : l.stages                     ? launcher_of<RAPT_BFLOAT16, true>(p.gates.per_channel)
                                                    : launcher_of<RAPT_BFLOAT16, false>(p.gates.per_channel);
    return run(own, ((int64_t)requests * p.heads + own.cluster_size - 1) & -own.cluster_size, 32 * l.warps,
               l.shared_bytes, d);
}
