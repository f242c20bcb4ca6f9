#include "plan/arguments.h"

#include "plan/bias.h"
#include "plan/combine.h"

static void fold_scale(rapt_gpu_attention *a) {
    const rapt_attention *p = &a->p;
    a->score_mod = p->softcap > 0 || p->slopes.data || p->tree.width || rapt_has_bias(p) ||
                   p->scale < RAPT_MIN_FOLDED_SCALE;
    a->factor = a->score_mod ? RAPT_LOG2_E : (float)(p->scale * RAPT_LOG2_E);
    a->headroom = RAPT_HEADROOM_LOG2 / a->factor;
}

/* Each head lies before its columns. */
static rapt_partial_layout decode_partials(int dim_v, const rapt_launch *decode) {
    const uint32_t step = rapt_partial_row_bytes(decode, dim_v);
    return (rapt_partial_layout){0, step, rapt_partial_row_bytes(decode, 0), step};
}

/* One multiprocessor merges all the splits of an item, so their columns lie apart from the heads, in whole
 * lines. */
static rapt_partial_layout prefill_partials(int dim_v, const rapt_route *r) {
    const int first = RAPT_PANEL_BYTES(r->decode_bytes + r->prefix_bytes), step = dim_v * (int)sizeof(float);
    const int rows = (RAPT_PARTIAL_BYTES - first) / RAPT_PARTIAL_ROW_BYTES(dim_v);
    return (rapt_partial_layout){first + rows * step, RAPT_PARTIAL_ROW_BYTES(0), first, step};
}

rapt_gpu_attention rapt_gpu_attention_of(const rapt_attention *p, const rapt_route *r) {
    const int dim_v = rapt_out_dim(p);
    const int narrow_columns = r->decode.kernel == RAPT_SM90_DECODE ? r->decode.dim : r->decode.dim / 128 * 64;
    rapt_gpu_attention a = {
        .p = r->decode.kernel && (rapt_gathers_keys(p) || r->takes_window) ? rapt_as_sparse(p) : *p,
        .page_size = rapt_divisor_of(rapt_max(p->cache.page_size, 1)),
        .group = rapt_divisor_of(p->group),
        .octets = rapt_divisor_of(rapt_ceil_div(dim_v, 8)),
        .short_len = r->short_len,
        .side_by_side = r->side_by_side_percent,
        .scale = (float)p->scale,
        .softcap = (float)p->softcap,
        .value_columns = p->cache.dim_v,
        .qv_descale = p->cache.v.descale,
        .partials = decode_partials(dim_v, &r->decode),
        .narrow_quads = rapt_is_narrow(&r->decode) ? narrow_columns / 4 : 0};
    if (r->takes_window)
        a.p.prior_out.dtype = RAPT_ABSENT;
    fold_scale(&a);
    return a;
}

/* Cuts the queries and the keys of a latent cache in two, so that the kernels need know only qv. */
static void see_as_qv(rapt_gpu_attention *a, int columns) {
    rapt_attention *p = &a->p;
    a->value_columns = a->first_k_channel = rapt_min(p->cache.dim, columns);
    a->qv_descale = p->cache.k.descale;
    p->qv = p->q;
    p->q.data += a->value_columns * rapt_dtype_bytes(p->q.dtype);
    p->cache.k.rows.data += rapt_row_bytes(&p->cache.k, a->value_columns);
    p->cache.dim -= a->value_columns;
}

void rapt_fit_to_launch(rapt_gpu_attention *a, const rapt_route *r, const rapt_launch *l) {
    /* See rapt_prefill_features(). */
    if (l == &r->prefill && r->decode.kernel && r->features & RAPT_TRAIT_PLACED_TREE) {
        a->p.tree = (rapt_indices){0}, a->p.mask.right = 0;
        fold_scale(a);
    }
    if (l == &r->prefill)
        a->partials = prefill_partials(a->p.cache.dim_v, r);
    if (r->features & RAPT_TRAIT_LATENT && !a->p.qv.dtype && l->kernel != RAPT_FALLBACK &&
        l->kernel != RAPT_SM90_COMPRESSED && !rapt_is_small_decode(l))
        see_as_qv(a, l->dim - RAPT_LATENT_ROPE_DIM);
}

/* A block wants enough threads for one pass over its items, with two splits for each. But its time is a few
 * round trips, which a second wave would pay again, so all blocks must be resident. */
rapt_combining rapt_combining_of(const rapt_gpu_attention *a, const rapt_route *r, const rapt_gpu *gpu) {
    enum {
        MOST_PARTS_LOG2 = 3,
        WARP = 32,
        MOST_WARPS = 16,
        THREAD_COLUMNS = 16,
        SCHEDULERS = 4,
        SCHEDULER_REGISTERS = 16384
    };
    const bool is_wide = r->decode.kernel == RAPT_SM90_WIDE;
    const rapt_decode_schedule *d = is_wide ? &r->wide_schedule : &r->schedule;
    const int rows = r->prefix_bytes ? INT32_MAX : rapt_min(a->p.max_q_len, d->short_len) * a->p.group;
    const int wanted = rapt_min(rows, 1 << d->rows_log2) * a->p.cache.dim_v / THREAD_COLUMNS / WARP + 1,
              warps = rapt_min(wanted, MOST_WARPS),
              room = SCHEDULERS * (SCHEDULER_REGISTERS / (WARP * RAPT_COMBINING_REGISTERS(a->narrow_quads)));
    const int writers = is_wide ? r->wide_blocks : d->workers * d->worker_blocks,
              own = is_wide ? 2 : rapt_block_records(d);
    rapt_combining c = {.records = own * writers, .each = 1};
    if (!c.records)
        return c;
    if (gpu->usable < gpu->multiprocessors)
        c.each = rapt_ceil_div(c.records, gpu->usable);
    else if (rapt_ceil_div(c.records, gpu->usable) * warps > room) /* one of a writer's two is often empty */
        c.each = own;
    while (a->narrow_quads && c.parts_log2 < MOST_PARTS_LOG2 &&
           c.records << (c.parts_log2 + 1) <= gpu->usable - writers)
        c.parts_log2++;
    c.blocks = rapt_ceil_div(c.records, c.each) << c.parts_log2;
    c.threads = WARP * rapt_max(rapt_min(warps, room / rapt_ceil_div(c.blocks, gpu->usable)), 1);
    return c;
}

static int group_of(const rapt_scales *scales, int first_channel, int dim, int column) {
    return scales->width && dim ? (first_channel + rapt_min(column, dim - 1)) / scales->width : 0;
}

rapt_scale_layout rapt_scale_layout_of(const rapt_scales *scales, int first_channel, int dim) {
    const int first = group_of(scales, first_channel, dim, 0);
    rapt_scale_layout layout = {group_of(scales, first_channel, dim, dim) - first + 1, first * scales->step};
    for (int step = 0; step < RAPT_LATENT_DIM_V / RAPT_SCALE_STEP; step++)
        layout.of_step |= (uint64_t)(group_of(scales, first_channel, dim, RAPT_SCALE_STEP * step) - first)
                          << 4 * step;
    return layout;
}
