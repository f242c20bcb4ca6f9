// Attention on Hopper to rows of 512 that are both key and value, in one cache or in two: DeepSeek-V4's window
// and its compressed keys. docs/internals/compressed.md has the reasons.
#include "cuda/attention/compressed_sm90/loader.cuh"
#include "cuda/attention/compressed_sm90/products.cuh"
#include "cuda/attention/compressed_sm90/scheduler.cuh"
#include "cuda/ptx/tensor_map.cuh"

constexpr int MATH_REGISTERS = 200, OTHER_REGISTERS = 56;

// Only the GENERAL form has a prior, a gate, or more to say of which keys a query sees than the sources do.
template <bool GENERAL>
static __global__ void __launch_bounds__(THREADS, 1)
    rapt_sm90_compressed_kernel(const __grid_constant__ compressed_params w) {
    extern __shared__ __align__(1024) char memory[];
    shared_memory &shared = *(shared_memory *)memory;
    const int warp = warp_id();
    if (threadIdx.x == 0) {
        shared.tile_pipeline.init(32, MATH_THREADS), shared.key_pipeline.init(WARPGROUP, MATH_THREADS);
        mbarrier_init(&shared.queries_are_read, MATH_THREADS);
    }
    __syncthreads(); // all wait for the barriers
    if (warp < 8) {
        setmaxnreg_inc<MATH_REGISTERS>();
        math_warp<GENERAL>{w, shared, warp, warp / 4}.run();
    } else if (warp < 12) {
        setmaxnreg_dec<OTHER_REGISTERS>();
        tile_loader{w, shared}.run();
    } else {
        setmaxnreg_dec<OTHER_REGISTERS>();
        scheduler<GENERAL>{w, shared, warp % 4}.run();
    }
}

static plane plane_of(const rapt_view &rows) {
    return {rows.data, (uint32_t)rows.outer, (uint32_t)rows.token};
}

static rapt_view tails_of(rapt_view rows) {
    rows.data += rows.data ? TAIL_AT : 0;
    return rows;
}

static key_source source_of(const rapt_attention &p) {
    const rapt_cache &c = p.cache;
    const row_kind kind = !c.v.format.is_quantised ? row_kind::BFLOAT16
                          : c.v.format.bits == 4   ? row_kind::FP4
                          : p.keys_are_values      ? row_kind::FP8_WITH_TAIL
                                                   : row_kind::FP8;
    return {plane_of(c.v.rows),
            plane_of(p.keys_are_values ? c.k.rows : tails_of(c.v.rows)),
            plane_of(c.v.scales.rows),
            kind,
            kind == row_kind::FP4 ? (int)sizeof(uint32_t) : (int)c.v.scales.step,
            rapt_divisor_of(rapt_max(c.page_size, 1)),
            rapt_divisor_of(rapt_max(p.key_ratio, 1)),
            p.lengths,
            p.table,
            p.length,
            p.rows,
            p.capacity,
            p.key_ratio,
            rapt_most_tokens(&p),
            p.mask.left,
            p.mask.right,
            c.pages,
            c.page_size};
}

cudaError_t launch_compressed_sm90(const attention_params &a, const rapt_problem *window,
                                   const launch_site &site) {
    static_assert(sizeof(shared_memory) <= RAPT_SM90_BYTES);
    const rapt_attention &p = a.p;
    const rapt_decode_schedule &d = site.route.schedule;
    const int row_tiles = rapt_ceil_div(p.heads, ROWS);
    compressed_params w = {{},
                           {},
                           {source_of(p), window ? source_of(window->attention) : key_source{}},
                           p.keys_are_values ? p.qv : p.q,
                           d.workers,
                           d.splits,
                           row_tiles,
                           rapt_divisor_of(d.splits),
                           rapt_divisor_of(row_tiles),
                           rapt_divisor_of(rapt_max(p.queries.count, 1)),
                           a};
    const auto describe_queries = [&](CUtensorMap *map, const rapt_view &rows, int dim) {
        return describe(map, site, rows.data, dim,
                        {{p.heads, rows.head, ROWS},
                         {p.queries.count, rows.token, 1},
                         {p.queries.offsets.width ? 1 : p.batch, rows.outer, 1}});
    };
    if (w.jobs && (!describe_queries(&w.query_map, w.queries, DIM - PANEL_COLUMNS) ||
                   !describe_queries(&w.tail_map, p.keys_are_values ? p.q : tails_of(p.q), PANEL_COLUMNS)))
        return cudaErrorInvalidValue;
    const bool is_general = p.append || p.leftpad.width || p.key_offsets.width || p.mask.chunk ||
                            p.chosen.block > 1 || p.prior_out.dtype || p.gate.dtype;
    return (is_general
                ? launch<rapt_sm90_compressed_kernel<true>, compressed_params>
                : launch<rapt_sm90_compressed_kernel<false>, compressed_params>)(site, site.route.wide_blocks,
                                                                                 THREADS, sizeof(shared_memory),
                                                                                 w);
}
