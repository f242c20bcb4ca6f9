// Attention on Hopper for 64 rows at a time, where one warpgroup cannot hold their output: latent attention,
// and heads past 256. docs/internals/wide.md has the reasons.
//
// One warpgroup loads, one computes the weights, and two multiply those by half of the values' columns each.
#include "cuda/attention/empty_rows.cuh"
#include "cuda/attention/output.cuh"
#include "cuda/attention/wide_sm90/loader.cuh"
#include "cuda/attention/wide_sm90/scores.cuh"
#include "cuda/ptx/tensor_map.cuh"

#include <stdlib.h>

// Gives the power of two that brings a row of a split's result into half's range, and stores what undoes it.
template <int N>
DEVICE float scale_partial(char *out, int group, const float (&o)[N][4], int half, float factor) {
    const int shift = shift_into_half(__float_as_uint(row_magnitude(o, half)) >> 16);
    if (out && lane_column() == 0)
        ((narrow_head *)out)[-1].scales[group] = factor * power_of_two(-shift);
    return power_of_two(shift);
}

// Where two rows that gated_row() may have named lie in a view; another row is `kept` as it is, or is null.
DEVICE void find_rows(const rapt_attention &p, const rapt_view &view, bool kept, char *(&rows)[2]) {
#pragma unroll 1
    for (int half = 0; half < 2; half++) {
        const bool is_named = (uintptr_t)rows[0] & 1;
        char *named = address_of_gated_row(p, view, is_named ? rows[0] : nullptr), *row = is_named ? named
                                                                                          : kept   ? rows[0]
                                                                                                   : nullptr;
        rows[0] = rows[1], rows[1] = row;
    }
}

// Multiplies the lane's rows by their factors and gates. The registers take turns at the front, since unrolled
// this would crowd every call's instruction cache.
template <int N>
DEVICE void gate_rows(const rapt_attention &p, int first_column, float (&o)[N][4], char *const (&gates)[2],
                      const float2 &factors) {
    constexpr int TURN = 2;
#pragma unroll 1
    for (int column = first_column; column < first_column + 8 * N; column += 8 * TURN) {
        float front[TURN][4];
#pragma unroll
        for (int i = 0; i < 2 * TURN; i++) {
            const int half = i % 2, at = column + i / 2 * 8 + fresh_lane() % 4 * 2;
            const float by = ((const volatile float *)&factors)[half];
            float &low = front[i / 2][2 * half], &high = front[i / 2][2 * half + 1];
            low = __fmul_rn(o[i / 2][2 * half], by), high = __fmul_rn(o[i / 2][2 * half + 1], by);
            uint32_t pair = 0;
            load_element(pair, gates[half] + 2 * at, gates[half] && at < p.cache.dim_v ? 4 : 0);
            gate_pair(low, high, pair, p.out.dtype);
        }
#pragma unroll
        for (int i = 0; i < 4 * N; i++)
            o[i / 4][i % 4] = i / 4 + TURN < N ? o[(i / 4 + TURN) % N][i % 4] : front[i / 4 % TURN][i % 4];
    }
}

template <typename F>
DEVICE void multiply_values(const wide_params &w, shared_memory<F> &shared, int group) {
    constexpr int WIDTH = F::COLUMNS / 2, STEP = 128;
    const int own = thread_id() % WARPGROUP;
    float o[WIDTH / 8][4];
    clear(o);
#pragma unroll 1
    for (pipeline_state<WEIGHT_STAGES> at;; warp_releases(w, at, shared.weight_pipeline)) {
        mbarrier_wait(F::STAGGERS && group ? &shared.late_weights[at.index]
                                           : &shared.weight_pipeline.full[at.index],
                      at.lap);
        const handover &handed = shared.handovers[at.index];
        const int slots = recomputed_uniform(handed.slots);
        const float2 factors = handed.factors[own / 4];
        if (slots == handover::ENDS_ALL)
            return;
        if (slots < 0) {
            const bool is_split = slots == handover::ENDS_SPLIT;
            const auto row_of_lane = [] { return thread_id() % WARPGROUP / 32 * 16 + fresh_lane() / 4; };
            char *out[2] = {shared.out[row_of_lane()], shared.out[row_of_lane() + 8]};
            const bool is_gated =
                w.a.p.gate.dtype && __any_sync(FULL_WARP, ((uintptr_t)out[0] | (uintptr_t)out[1]) & 1);
            if (is_gated) {
                find_rows(w.a.p, w.a.p.gate, false, out);
                gate_rows(w.a.p, group * WIDTH, o, out, handed.factors[own / 4]);
                out[0] = shared.out[row_of_lane()], out[1] = shared.out[row_of_lane() + 8];
                find_rows(w.a.p, w.a.p.out, true, out);
            }
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const float factor = ((const volatile float *)&handed.factors[own / 4])[half];
                store_row<__half, F::IS_QUANTISED || !is_half<typename F::operand>>(
                    is_split ? RAPT_FLOAT16 : w.a.p.out.dtype, out[half] + group * 2 * WIDTH,
                    out[half] ? w.a.p.cache.dim_v - group * WIDTH : 0, o, half,
                    is_split   ? scale_partial(out[half], group, o, half, factor)
                    : is_gated ? 1
                               : factor,
                    factor == 0);
            }
            clear(o);
            continue;
        }
        if (__any_sync(FULL_WARP, factors.x != 1 || factors.y != 1))
            scale_rows(o, 0, factors.x), scale_rows(o, 1, factors.y);
        const int slot = F::PARTS > 1 && group ? next_in_ring<F::SLOTS>(slots & 255) : slots & 255;
        const smem_descriptor weights(shared_address(shared.ropes[slots >> 8])),
            values(shared_address(shared.slots[slot]) + (F::PARTS > 1 ? 0 : group * TILE_BYTES<8, WIDTH>),
                   F::GROUP_BYTES, PANEL_BYTES);
        pin(o);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < KEYS / 16; k++)
#pragma unroll
            for (int column = 0; column < WIDTH; column += STEP)
                wgmma<typename F::operand, STEP, true, true>(
                    o + column / 8, weights.at(32 * k),
                    values.at(2 * k * F::GROUP_BYTES + column / PANEL_COLUMNS * PANEL_BYTES));
        wgmma_commit();
        wgmma_wait<0>();
        pin(o);
        release_slot<F::PARTS>(w, &shared.slot_pipeline.empty[slot], own % 32);
    }
}

template <typename F>
static __global__ void __launch_bounds__(32 * WARPS, 1)
    rapt_sm90_wide_kernel(const __grid_constant__ wide_params w) {
    extern __shared__ __align__(1024) char memory[];
    shared_memory<F> &shared = *(shared_memory<F> *)memory;
    if (threadIdx.x == 32 * WARPS - 1) {
        const int warp = w.every_lane_arrives ? 32 : 1;
        shared.slot_pipeline.init(4 * warp, 8 * warp * w.schedule.worker_blocks);
        shared.weight_pipeline.init(4 * warp, 8 * warp);
        shared.job_pipeline.init(warp, 8 * warp);
        for (uint64_t &barrier : shared.late_weights)
            mbarrier_init(&barrier, 4 * warp);
        for (uint64_t &barrier : shared.landed)
            mbarrier_init(&barrier, warp);
        shared.jobs[0] = warm_up_job();
#pragma unroll 1
        for (int i = 0; i < warp; i++)
            mbarrier_arrive(&shared.job_pipeline.full[0]);
        fence_async_proxy();
        if (w.has_maps)
            prefetch_tensor_map(&w.k), prefetch_tensor_map(&w.v);
    }
    if (w.schedule.worker_blocks > 1)
        cluster_sync(); // each block waits for the other's barriers
    pdl_wait_and_launch_dependents();
    prefetch_table(w.a.p, (int)blockIdx.x, (int)threadIdx.x);
    if constexpr (!F::SPARSE)
        add_up_stretch(w, shared.costs);
    else if (threadIdx.x == 0)
        shared.cursor = {};
    __syncthreads(); // all wait for the barriers, and the scheduler for the costs

    const int warp = warp_id();
    // The compiler lays these out in reverse, and a launch prefetches the first 64 KB: the loader must come
    // last.
    if (warp >= 8) {
        setmaxnreg_inc<F::VALUE_REGISTERS>();
        fill_empty_rows(w.a, (warp - 8) * (int)gridDim.x + (int)blockIdx.x, 8 * (int)gridDim.x);
        multiply_values(w, shared, warp / 4 - 2);
    } else if (warp >= 4) {
        setmaxnreg_inc<F::SCORE_REGISTERS>();
        score_warp<F>(w, shared).run();
    } else {
        setmaxnreg_dec<F::LOADER_REGISTERS>();
        if (!F::SPARSE && warp == 0)
            start_cursor(w, shared.costs, shared.cursor);
        loader_warp<F>{w, shared, fresh_warp()}.run();
    }
}

// In boxes of 8 keys by all the panels that a slot or a rope panel takes.
static bool describe_boxes(CUtensorMap *map, const rapt_cache &c, const launch_site &site, const rapt_kv &kv,
                           int dim, int columns) {
    const int bytes = rapt_row_bytes(&kv, dim),
              panels = rapt_ceil_div(rapt_row_bytes(&kv, columns), PANEL_ROW_BYTES);
    return (bytes < PANEL_ROW_BYTES || bytes % PANEL_ROW_BYTES == 0) &&
           describe(map, site, kv.rows.data, rapt_min(bytes, PANEL_ROW_BYTES) / 2,
                    {{c.page_size, kv.rows.token, 8},
                     {rapt_ceil_div(bytes, PANEL_ROW_BYTES), PANEL_ROW_BYTES, panels},
                     {c.kv_heads, kv.rows.head, 1},
                     {c.pages, kv.rows.outer, 1}});
}

template <typename F>
static cudaError_t launch_form(const attention_params &a, const launch_site &site) {
    static_assert(sizeof(shared_memory<F>) <= RAPT_SM90_BYTES);
    const rapt_attention &p = a.p;
    const rapt_route &r = site.route;
    wide_params w = {};
    w.a = a;
    static const bool is_checked = getenv("RAPT_RACECHECK");
    w.every_lane_arrives = is_checked;
    w.takes_long = r.prefill.kernel == RAPT_SM90_WIDE;
    w.schedule = r.wide_schedule, w.clusters = r.wide_blocks / w.schedule.worker_blocks;
    w.most_iterations = (1 << 29) / rapt_max(p.batch, 1);
    w.prefix = prefix_memory_of(a, r);
    w.stretch = rapt_round_up(
        rapt_ceil_div(p.batch + (w.prefix.plan ? rapt_min(p.batch, RAPT_MAX_PREFIX_BATCH) / 2 : 0), WARPS), 32);
    w.has_maps =
        !F::SPARSE && !(r.features & RAPT_TRAIT_NO_TMA) && (!p.table.width || p.cache.page_size % 8 == 0) &&
        describe_boxes(&w.v, p.cache, site, p.cache.v, a.value_columns, F::PART_COLUMNS) &&
        describe_boxes(&w.k, p.cache, site, p.cache.dim ? p.cache.k : p.cache.v,
                       p.cache.dim ? p.cache.dim : PANEL_COLUMNS, F::LATENT ? PANEL_COLUMNS : F::PART_COLUMNS);
    launch_site own = site;
    own.cluster_size = w.schedule.worker_blocks;
    return launch<rapt_sm90_wide_kernel<F>>(own, r.wide_blocks, 32 * WARPS, sizeof(shared_memory<F>), w);
}

// As in the route, codes have no narrow form.
template <typename Format, int D>
struct wide_launcher {
    static constexpr int DIM = Format::IS_QUANTISED && D < 512 ? RAPT_LATENT_DIM : D;

    static cudaError_t run(const attention_params &a, const launch_site &site) {
        return a.p.chosen.block ? launch_form<form<Format, DIM, DIM == RAPT_LATENT_DIM>>(a, site)
                                : launch_form<form<Format, DIM, false>>(a, site);
    }
};

cudaError_t launch_wide_sm90(const attention_params &a, const launch_site &site) {
    const rapt_route &r = site.route;
    return specialise<wide_launcher, 320, 512, RAPT_LATENT_DIM>(
        a.p.cache.v.rows.dtype, (r.prefill.kernel ? r.prefill : r.decode).dim, a, site);
}
