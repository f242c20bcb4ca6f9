// The host's description of Q, K and V for TMA.
#pragma once

#include "cuda/attention/prefill_sm90/layout.cuh"
#include "cuda/ptx/tensor_map.cuh"

static inline bool describe_queries(hopper_params &h, const launch_site &site) {
    const rapt_attention &p = h.a.p;
    return describe(&h.q, site, p.q.data, p.cache.dim * rapt_dtype_bytes(p.q.dtype) / 2,
                    {{p.heads, p.q.head, h.tiling.pack_heads},
                     {p.queries.count, p.q.token, h.subtile_queries},
                     {p.queries.offsets.width ? 1 : p.batch, p.q.outer, 1}});
}

// A map has five axes at most, so for whole rows the pages and heads share one. False if it would be too long.
static inline bool describe_whole_rows(CUtensorMap *map, rapt_joint_axis *axis, const hopper_params &h,
                                       const launch_site &site, const rapt_view &rows, int panels) {
    const rapt_cache &cache = h.a.p.cache;
    *axis = rapt_joint_axis_of(&cache, &rows);
    return axis->size <= INT32_MAX && describe(map, site, rows.data, PANEL_COLUMNS,
                                               {{8, rows.token, 8},
                                                {cache.dim / PANEL_COLUMNS, PANEL_ROW_BYTES, panels},
                                                {cache.page_size / 8, 8 * rows.token, h.box_keys / 8},
                                                {axis->size, axis->stride, 1}});
}

// Also chooses the layout of their tiles.
template <typename S>
static bool describe_keys(hopper_params &h, const launch_site &site) {
    const rapt_cache &cache = h.a.p.cache;
    h.whole_rows = S::MAY_COPY_WHOLE_ROWS && h.box_keys && h.box_keys < S::KEYS && cache.dim == S::DIM &&
                   cache.dim_v == S::DIM &&
                   describe_whole_rows(&h.k, &h.k_steps, h, site, cache.k.rows, PANELS<S::DIM>) &&
                   describe_whole_rows(&h.v, &h.v_steps, h, site, cache.v.rows, PANELS<S::DIM>);
    h.group_bytes = 8 * PANEL_ROW_BYTES * (h.whole_rows ? PANELS<S::DIM> : 1);
    h.panel_bytes = PANEL_ROW_BYTES * (h.whole_rows ? 8 : S::KEYS);
    const auto by_panels = [&](CUtensorMap *map, const rapt_kv &kv, int dim) {
        return describe(map, site, kv.rows.data, rapt_row_bytes(&kv, dim) / 2,
                        {{cache.page_size, kv.rows.token, h.box_keys},
                         {cache.kv_heads, kv.rows.head, 1},
                         {cache.pages, kv.rows.outer, 1}});
    };
    return h.whole_rows || !h.box_keys ||
           (by_panels(&h.k, cache.k, cache.dim) && by_panels(&h.v, cache.v, cache.dim_v));
}
