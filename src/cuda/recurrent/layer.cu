// A whole recurrent layer of any rule, in the chunks of plan/chunks.h: decodes, drafts and trees, and prompts
// that the chunked kernel does not take. A block has one head of a request.
//
// A warp pulls a query back through the chunk's rows, and the block multiplies the result by the state with
// which the chunk began. To fold the chunk into the state, the keys go the same way.
#include "cuda/recurrent/layer/products.cuh"
#include "cuda/recurrent/layer/request.cuh"
#include "cuda/recurrent/layer/saves.cuh"
#include "cuda/recurrent/layer/step.cuh"
#include "cuda/recurrent/layer/tokens.cuh"

template <typename F>
DEVICE void fold_stored_rows(const chunk_products<F> &own, held_state<F> &state) {
    state.widen();
    __syncthreads(); // the keys wait for the readers of the inputs
    own.template pull_back_all<2>({0, RAPT_FOLDED_TOKENS}, true, 0, [&](int i) { return own.rows_of_key(i); });
    state.locate(fresh_warp(), fresh_lane());
    __syncthreads(); // the products wait for the pull-backs
    if (rapt_erases(&own.p))
        state.apply(own.sum(0), own.d.columns, own.key(0), RAPT_FOLDED_TOKENS);
    __syncthreads(); // and all for the products
    own.add_rows(state, RAPT_FOLDED_TOKENS);
    state.store(own.c.x.r.destination, own.c.head.of_values, 0);
    __syncthreads(); // the queries' sums wait for the readers of the keys'
}

template <typename F>
DEVICE void attend_step(chunk_products<F> own, held_state<F> &state) {
    const rapt_recurrent &p = own.p;
    const rapt_layer_request &x = own.c.x;
    const int &head = own.c.head.of_values, count = x.r.length, stored = x.past.count % RAPT_FOLDED_TOKENS;
    own.rows_at = (x.past.count - stored) * own.l.row_bytes;
    own.template pull_back_all<1>({0, count}, false, own.c.skip, [&](int token) {
        return rapt_first_bits(stored) | rapt_path_to(x.tree, token) << stored;
    });
    // The outputs are the later warps', which may wait for their gates while the first pull back.
    int token = own.warp_from_end();
    raw_norm<F> norm = token < count ? own.load_norm(x.r.index, x.r.start + token, head) : raw_norm<F>{};
    state.locate(own.warp, own.lane);
    __syncthreads(); // the products wait for the pull-backs
    if (!(x.past.count & RAPT_FOLDED_TOKENS))
        state.widen();
    state.apply(own.sum(0), own.d.columns, own.query(0), count);
    __syncthreads(); // and the outputs for the products
#pragma unroll 1
    while (token < count) {
        own.write_output(address_in<F>(p.out, x.r.index, x.r.start + token, head), token, norm);
        token += own.warps();
        if (token < count)
            norm = own.load_norm(x.r.index, x.r.start + token, head);
    }
}

template <typename F>
DEVICE bool run_step(const layer_block<F> &block) {
    usual_step<F> step = {block};
    if (!step.begin())
        return false;
    held_state<F> state = {block.p};
    state.locate(block.warp, block.lane);
    state.start_load(step.x.r.source, step.head.of_values, 0);
    if (!step.commit())
        return false;
    if (block.c.x.past.count & RAPT_FOLDED_TOKENS)
        fold_stored_rows<F>({{block.afresh()}}, state);
    attend_step<F>({{block.afresh()}}, state);
    return true;
}

// The outputs before the fold, the fold, and the outputs after it.
template <typename F>
DEVICE void run_chunk(const layer_block<F> &block, int first_column, held_state<F> &state) {
    enum { BEFORE, FOLD, AFTER };
    const rapt_recurrent &p = block.p;
    const rapt_layer_request &x = block.c.x;
    const rapt_chunk &w = block.c.chunk;
    const int &head = block.c.head.of_values;
#pragma unroll 1
    for (int step = BEFORE; step <= AFTER; step++) {
        const chunk_products<F> own = {{block.afresh()}, first_column};
        const int folded = rapt_folded_rows(&p, &x, &w), tokens = recomputed_uniform(w.rows - w.stored),
                  middle = folded ? folded - w.stored : tokens;
        const rapt_range vectors = {step == AFTER ? middle : 0, step == BEFORE ? middle
                                                                : step == FOLD ? folded
                                                                               : tokens};
        own.template pull_back_all<2>(
            vectors, step == FOLD, step == FOLD ? 0 : rapt_of_head(&p.steps.skips, head), [&](int i) {
                return step == FOLD ? own.rows_of_key(i)
                                    : rapt_rows_to(&x, &w, w.tokens.begin + i) &
                                          ~rapt_first_bits(step == AFTER ? folded : 0);
            });
        state.locate(fresh_warp(), fresh_lane());
        if (step == (rapt_has_recent(&p) ? BEFORE : AFTER))
            chunk_saver<F>{own}.save_slots(state, own.first_column, w.first || (step == AFTER && folded));
        if (vectors.begin < vectors.end) {
            __syncthreads(); // the products wait for the pull-backs
            if (step != FOLD || rapt_erases(&p))
                state.apply(own.sum(vectors.begin), own.d.columns,
                            step == FOLD ? own.key(0) : own.query(vectors.begin), vectors.end - vectors.begin);
            __syncthreads(); // and all for the products
            if (step == FOLD)
                own.add_rows(state, folded);
#pragma unroll 1
            for (int i = vectors.begin + own.warp; step != FOLD && i < vectors.end; i += own.warps()) {
                const int token = x.r.start + w.tokens.begin + i;
                own.write_output(rapt_at(&p.out, x.r.index, token, head), i,
                                 own.load_norm(x.r.index, token, head));
            }
        }
        if (!folded && rapt_has_recent(&p))
            return;
        __syncthreads(); // the next step's vectors wait for the readers of these
    }
}

template <typename F>
DEVICE void run_head(const layer_block<F> &block) {
    const rapt_recurrent &p = block.p;
    layer_control<F> &c = block.c;
    held_state<F> state = {p};
#pragma unroll 1
    for (int first_column = 0;;) {
        chunk_loader<F>{{block.afresh()}}.load_chunk();
        prefetch_tokens(block.afresh(), c.chunk.tokens.end);
        state.locate(fresh_warp(), fresh_lane());
        if (!c.chunk.first)
            state.start_load(c.x.r.source, c.head.of_values, first_column), state.widen();
        __syncthreads(); // the pull-backs wait for the rows
        run_chunk<F>(block, first_column, state);
        const int first = c.chunk.is_last ? 0 : c.chunk.first + c.chunk.rows;
        first_column += first ? 0 : block.d.columns;
        if (first_column >= p.dim_v)
            return;
        __syncthreads(); // the next chunk waits for the readers of this one
        const rapt_chunk next = find_chunk(p, c.x, first);
        if (thread_id() == 0)
            c.chunk = next;
        __syncthreads(); // and all for it
    }
}

template <typename F>
static __global__ void __launch_bounds__(32 * RAPT_LAYER_WARPS, F::IS_LEAN ? LEAN_BLOCKS : 1)
    rapt_layer_kernel(const __grid_constant__ layer_params d) {
    extern __shared__ __align__(16) char shared[];
    __shared__ layer_control<F> c;
    static_assert(sizeof c <= RAPT_LAYER_STATIC_BYTES);
    const rapt_recurrent &p = d.a.p;
    char *memory = F::IS_LEAN       ? kept_in_register(shared)
                   : d.in_workspace ? d.a.scratch->partials + blockIdx.x * d.memory.bytes
                                    : shared;
    const layer_block<F> block = {d, p, p.recent.layout, *kept_in_register(&c), memory, warp_id(), lane_id()};
    pdl_wait_and_launch_dependents();
    bool is_done = !p.batch;
    if constexpr (F::IS_LEAN)
        is_done = is_done || (d.has_steps && run_step(block));
#pragma unroll 1
    for (int item = (int)blockIdx.x; item < rapt_max(p.batch, 1) * p.heads; item += (int)gridDim.x) {
        if (!is_done && begin_head<F>(d, c, item))
            run_head<F>(block);
        const rapt_state_tile at =
            rapt_state_tile_of(&p, &d.a.tiling, F::IS_LEAN ? recomputed_uniform((int)blockIdx.x) : item);
        clear_unowned(p, at.request, at.head, 0, p.dim_v);
        if (F::IS_LEAN)
            return;
        __syncthreads(); // the next head waits for the readers of this one
    }
}

cudaError_t launch_layer(const recurrent_params &a, const rapt_launch &l, const launch_site &site) {
    const layer_params d = layer_params_of(a, site, l);
    const int heads = rapt_max(a.p.batch, 1) * a.p.heads;
    const auto run = l.kernel == RAPT_LAYER
                         ? (l.dim > 128 ? launch<rapt_layer_kernel<layer_form<RAPT_ABSENT, 256>>, layer_params>
                                        : launch<rapt_layer_kernel<layer_form<RAPT_ABSENT, 128>>, layer_params>)
                     : a.p.q.dtype == RAPT_FLOAT16
                         ? launch<rapt_layer_kernel<layer_form<RAPT_FLOAT16, 128>>, layer_params>
                     : a.p.pool.state.dtype == RAPT_BFLOAT16
                         ? launch<rapt_layer_kernel<layer_form<RAPT_BFLOAT16, 128, true>>, layer_params>
                         : launch<rapt_layer_kernel<layer_form<RAPT_BFLOAT16, 128>>, layer_params>;
    return run(site, d.in_workspace ? rapt_min(heads, RAPT_PARTIAL_BYTES / d.memory.bytes) : heads,
               32 * l.warps, l.shared_bytes, d);
}
