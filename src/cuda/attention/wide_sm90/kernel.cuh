// Attention on Hopper for 64 rows at a time, where one warpgroup cannot hold their output: latent attention,
// and heads past 256. docs/internals/wide.md has the reasons.
//
// One warpgroup loads, one computes the weights, and two multiply those by half of the values' columns each.
#pragma once

#include "cuda/attention/empty_rows.cuh"
#include "cuda/attention/wide_sm90/loader.cuh"
#include "cuda/attention/wide_sm90/scores.cuh"
#include "cuda/attention/wide_sm90/values.cuh"
#include "cuda/ptx/tensor_map.cuh"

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
        if (F::WARMS_UP)
            shared.jobs[0] = warm_up_job();
#pragma unroll 1
        for (int i = 0; i < warp && F::WARMS_UP; i++)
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

static bool is_usual_output(const rapt_attention &p, const rapt_view &view) {
    const int64_t row = RAPT_HALF_BYTES * p.cache.dim_v, token = row * p.heads;
    return view.dtype == RAPT_BFLOAT16 && (p.heads < 2 || view.head == row) &&
           (p.queries.count < 2 || view.token == token) &&
           (p.batch < 2 || p.queries.offsets.width || view.outer == token * p.queries.count);
}

template <typename F>
static cudaError_t launch_form(const attention_params &a, const launch_site &site) {
    static_assert(sizeof(shared_memory<F>) <= RAPT_SM90_BYTES);
    const rapt_attention &p = a.p;
    const rapt_route &r = site.route;
    wide_params w = {};
    w.a = a;
    w.every_lane_arrives = site.device->is_racechecked;
    w.has_usual_prior = !p.gate.dtype && is_usual_output(p, p.out) && is_usual_output(p, p.prior_out);
    w.takes_long = r.prefill.kernel == RAPT_SM90_WIDE;
    w.schedule = r.wide_schedule, w.clusters = r.wide_blocks / w.schedule.worker_blocks;
    w.most_iterations = (1 << 29) / rapt_max(p.batch, 1);
    w.prefix = prefix_memory_of(a, r);
    w.stretch = rapt_round_up(
        rapt_ceil_div(p.batch + (w.prefix.plan ? rapt_min(p.batch, RAPT_MAX_PREFIX_BATCH) / 2 : 0), WARPS), 32);
    if (F::SPARSE)
        w.grid = rapt_work_tile_grid(&p, &r), w.finder = query_finder::of(p);
    w.has_maps =
        !F::SPARSE && !(r.features & RAPT_TRAIT_NO_TMA) && (!p.table.width || p.cache.page_size % 8 == 0) &&
        describe_boxes(&w.v, p.cache, site, p.cache.v, a.value_columns, F::PART_COLUMNS) &&
        describe_boxes(&w.k, p.cache, site, p.cache.dim ? p.cache.k : p.cache.v,
                       p.cache.dim ? p.cache.dim : PANEL_COLUMNS, F::LATENT ? PANEL_COLUMNS : F::PART_COLUMNS);
    launch_site own = site;
    own.cluster_size = w.schedule.worker_blocks;
    return launch<rapt_sm90_wide_kernel<F>>(own, r.wide_blocks, 32 * WARPS, sizeof(shared_memory<F>), w);
}
