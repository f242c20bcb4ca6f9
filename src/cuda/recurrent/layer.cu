// A whole recurrent layer of any rule, in the chunks of plan/chunks.h: decodes, drafts and trees, and prompts
// that the chunked kernel does not take. A block has one head of a request.
//
// A warp pulls a query back through the chunk's rows, and the block multiplies the result by the state with
// which the chunk began. To fold the chunk into the state, the keys go the same way.
#include "cuda/recurrent/layer/saves.cuh"
#include "cuda/recurrent/layer/step.cuh"
#include "cuda/recurrent/layer/tokens.cuh"

constexpr int LEAN_BLOCKS = 2; // of the largest size, to a multiprocessor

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
        const chunk_products<F> own = {block.afresh(), first_column};
        const int folded = rapt_folded_rows(&p, &x, &w), tokens = w.rows - w.stored,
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

// By a warp. Without `recent` a checkpoint ends it.
DEVICE rapt_chunk find_chunk(const rapt_recurrent &p, const rapt_layer_request &x, int first) {
    const int token = first + fresh_lane();
    const bool ends =
        !rapt_has_recent(&p) && token < x.r.length && rapt_checkpoint(&p, x.r.index, x.r.start + token) >= 0;
    const unsigned all = __ballot_sync(FULL_WARP, ends);
    return rapt_chunk_at(&x, first, all ? first + __ffs((int)all) : x.r.length);
}

// By a warp: asks L2 for a chunk's inputs, so that the block need not wait for memory.
template <typename F>
DEVICE void prefetch_tokens(const layer_block<F> &block, int first) {
    const rapt_recurrent &p = block.p;
    const rapt_request &r = block.c.x.r;
    const int token = first + block.lane / 2, line = 128 * (block.lane % 2), kind = block.warp % 4;
    const rapt_view &view = kind < RAPT_TOKEN_PARTS ? *rapt_part_view(&p, (rapt_part)kind)
                            : block.warp < 4        ? p.gates.g
                                                    : p.gated_norm.gate;
    prefetch_line(rapt_at(&view, r.index, r.start + token,
                          rapt_part_head(block.c.head, (rapt_part)rapt_min(kind, RAPT_VALUE_PART))) +
                      line,
                  token < r.length && view.data &&
                      line < (&view == &p.gates.g ? 1 : 2 * rapt_min(p.dim, p.dim_v)));
}

// Whether the request is this kernel's, and legal.
template <typename F>
DEVICE bool begin_head(const layer_params &d, layer_control<F> &c, int item) {
    const recurrent_params &a = d.a;
    const rapt_recurrent &p = a.p;
    const rapt_state_tile at = rapt_state_tile_of(&p, &a.tiling, item);
    const rapt_head head = {at.head, at.key_head};
    rapt_layer_request x;
    rapt_fault unused;
    bool is_sound = rapt_resolve_request(&p, at.request, &x.r, &unused);
    if (x.r.length > a.short_len || (is_sound && !x.r.length && x.r.source < 0 && x.r.destination < 0))
        return false;
    int clash = at.request;
    if (warp_id() == 0) {
        is_sound = read_layer_request(a, p.recent.layout, at.head, x) && is_sound;
        const rapt_chunk first = find_chunk(p, x, 0);
        if (threadIdx.x == 0)
            c.x = x, c.head = head, c.chunk = first;
    } else {
        clash = rapt_find_clash(&p, &x.r, (int)threadIdx.x - 32, (int)blockDim.x - 32, a.compared);
        is_sound &= verdict_of(a, at.request) < FAULTED;
    }
    if (!__syncthreads_or(!is_sound || clash != at.request)) // all also wait for the request
        return true;
    if (clash != at.request || threadIdx.x == 0)
        report_request(a, at.request, at.head, clash);
    fill_output(p, at.request, {x.r.start, x.r.start + x.r.length}, at.head, 0, p.dim_v, NAN);
    return false;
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
            state.load(c.x.r.source, c.head.of_values, first_column);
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
        is_done = is_done || (d.has_steps && usual_step<F>{block}.run());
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

static layer_params layer_params_of(const recurrent_params &a, const launch_site &site) {
    const rapt_recurrent &p = a.p;
    const rapt_launch &l = site.route.decode;
    return {rapt_layer_memory_of(&p, &l),
            rapt_layer_columns(&l),
            l.warps,
            site.gpu.multiprocessors * LEAN_BLOCKS * RAPT_LAYER_WARPS / l.warps,
            (float)p.scale,
            p.gated_norm.norm.weights && !a.norms_apart,
            rapt_has_recent(&p) && p.dim_v <= rapt_layer_columns(&l) && (!p.conv.width || p.conv.has_quads),
            !l.shared_bytes,
            a};
}

cudaError_t launch_layer(const recurrent_params &a, const launch_site &site) {
    const rapt_launch &l = site.route.decode;
    const layer_params d = layer_params_of(a, site);
    const int heads = rapt_max(a.p.batch, 1) * a.p.heads;
    const auto run = l.kernel == RAPT_LAYER
                         ? (l.dim > 128 ? launch<rapt_layer_kernel<layer_form<RAPT_ABSENT, 256>>, layer_params>
                                        : launch<rapt_layer_kernel<layer_form<RAPT_ABSENT, 128>>, layer_params>)
                     : a.p.q.dtype == RAPT_FLOAT16
                         ? launch<rapt_layer_kernel<layer_form<RAPT_FLOAT16, 128>>, layer_params>
                         : launch<rapt_layer_kernel<layer_form<RAPT_BFLOAT16, 128>>, layer_params>;
    return run(site, d.in_workspace ? rapt_min(heads, RAPT_PARTIAL_BYTES / d.memory.bytes) : heads,
               32 * l.warps, l.shared_bytes, d);
}
