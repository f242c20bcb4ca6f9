/* Many rows of one KV head: prefill.
 *
 * Everything on the query side is kept transposed, in panels with one row in each lane. Scores are then K times
 * a panel and the output V transposed times a panel, so one product kernel serves both, and softmax needs no
 * sum across lanes. A tile of K and V is packed once, and serves every panel of the item.
 *
 * For vectors, packing only widens. A matrix unit takes bfloat16 as it is, in pairs along each sum, and needs V
 * transposed. */
#include "cpu/prefill.h"

#include "cpu/prefetch.h"
#include "cpu/rows.h"
#include "plan/append.h"

enum { STEP = RAPT_MATRIX_STEP, NEAR_KEYS = 8 };

/* Between few panels the next tile's prefetches would be a burst. They are then spread evenly over the packing
 * and the two products, which take PACED_ROWS rows at a time. */
enum { FEW_PANELS = 2, PACED_ROWS = 24 };

/* Where a tile's rows lie in the cache. */
typedef struct tile {
    rapt_range keys;
    const char *k[RAPT_CPU_MATRIX_KEYS], *v[RAPT_CPU_MATRIX_KEYS];
    int found[RAPT_CPU_MATRIX_KEYS]; /* by rapt_cpu_key() */
    int holes;
} tile;

typedef struct panels {
    const rapt_attention *p;
    const rapt_simd *simd;
    const rapt_matrix_unit *matrix;
    const rapt_cpu_item *item;
    const rapt_cpu_scratch *scratch;
    int k_stride, v_stride;  /* of the packed tile's rows */
    int depth, dim_v;        /* rows of a panel of queries, and of outputs */
    float late_scale;        /* by which the scores, and the rows' maxima, are still to be multiplied */
    float *values;           /* widened: a tile of their own, or columns of the keys' */
    const tile *tile, *next; /* that is packed; and the one to prefetch at a pace, or null */
    float due;               /* keys of that one */
    int fetched;
    float row_max[RAPT_CPU_MOST_ROWS], row_sum[RAPT_CPU_MOST_ROWS];
} panels;

static int tile_keys(const panels *w) {
    return w->matrix ? RAPT_CPU_MATRIX_KEYS : RAPT_CPU_TILE_KEYS;
}

static void locate(const panels *w, tile *t, int key) {
    const rapt_attention *p = w->p;
    const rapt_sequence *s = &w->item->sequence;
    const int most = tile_keys(w), head = w->item->kv_heads.begin;
    t->keys = (rapt_range){key, rapt_min(key + most, w->item->keys.end)};
    t->holes = 0;
    if (rapt_length(t->keys) && rapt_cpu_bias_hides(p, s, head, w->item->rows, t->keys)) {
        t->holes = rapt_length(t->keys);
        return;
    }
    for (int j = 0, left = 0; j < most; j++, left--) { /* the page has `left` keys from this one on */
        t->found[j] = rapt_cpu_key(p, w->item, key + j);
        if (t->found[j] < 0) {
            t->k[j] = t->v[j] = rapt_cpu_zeros();
            t->holes += key + j < t->keys.end;
            left = 0;
        } else if (left > 0 && t->found[j] == t->found[j - 1] + 1) {
            t->k[j] = t->k[j - 1] + p->cache.k.rows.token, t->v[j] = t->v[j - 1] + p->cache.v.rows.token;
        } else {
            const rapt_host_slot slot = rapt_host_slot_of(p, s, s->k_start + t->found[j]);
            t->k[j] = rapt_at(&p->cache.k.rows, slot.page, slot.offset, head);
            t->v[j] = rapt_at(&p->cache.v.rows, slot.page, slot.offset, head);
            left = p->cache.page_size - slot.offset;
        }
    }
    if (p->chosen.block && p->cache.kv_heads == 1) /* with an item for each of several heads, it loses */
        rapt_cpu_touch_rows(t->k, t->v, rapt_length(t->keys));
}

/* A tile of holes is skipped, and may have no addresses. */
static int keys_to_read(const tile *t) {
    return t->holes < rapt_length(t->keys) ? rapt_length(t->keys) : 0;
}

static void prefetch_key(const rapt_cache *cache, const tile *t, int j) {
    rapt_prefetch_row(t->k[j], rapt_row_bytes(&cache->k, cache->dim));
    if (t->v[j] != t->k[j])
        rapt_prefetch_row(t->v[j], rapt_row_bytes(&cache->v, cache->dim_v));
}

/* The tile's part `index` of `parts`. */
static void prefetch(const panels *w, const tile *t, int index, int parts) {
    const int count = keys_to_read(t);
    for (int j = count * index / parts; j < count * (index + 1) / parts; j++)
        prefetch_key(&w->p->cache, t, j);
}

/* Before `part` of the `whole` of one of a tile's three stages. */
static void keep_pace(panels *w, int part, int whole) {
    if (!w->next)
        return;
    w->due += (float)(part * keys_to_read(w->next)) / (float)(3 * whole);
    for (; (float)w->fetched < w->due && w->fetched < keys_to_read(w->next); w->fetched++)
        prefetch_key(&w->p->cache, w->next, w->fetched);
}

static int panel_count(const panels *w) {
    return rapt_ceil_div(rapt_length(w->item->rows), w->simd->panel);
}

/* Of the panel that starts at row `first` of the item, those that have rows. */
static int halves_of(const panels *w, int first) {
    return 2 * (rapt_length(w->item->rows) - first) > w->simd->panel ? 2 : 1;
}

static char *row_in(const panels *w, const rapt_view *view, int r) {
    const rapt_sequence *s = &w->item->sequence;
    const int row = w->item->rows.begin + r, group = w->p->group;
    return rapt_at(view, s->index, s->q_start + row / group, w->item->kv_heads.begin * group + row % group);
}

/* A panel's rows of q or of the output. */
static void prefetch_panel(const panels *w, const rapt_view *view, int dim, int first) {
    for (int r = first; r < rapt_min(first + w->simd->panel, rapt_length(w->item->rows)); r++)
        rapt_prefetch_row(row_in(w, view, r), dim * rapt_dtype_bytes(view->dtype));
}

static void scale_row(const panels *w, float *x, int dim, const rapt_scales *scales, int key) {
    const rapt_sequence *s = &w->item->sequence;
    rapt_cpu_scale_row(w->simd, x, dim, scales,
                       rapt_cached_scales(w->p, scales, s, s->k_start + key, w->item->kv_heads.begin));
}

static void widen_tile(panels *w, const tile *t) {
    const rapt_cache *cache = &w->p->cache;
    const bool widens_v = w->p->qv.dtype || !rapt_keys_hold_values(cache);
    /* The product takes rows in pairs; what it computes from the extra zeros is never read. */
    for (int j = 0; j < rapt_round_up(rapt_length(t->keys), 2); j++) {
        float *k = w->scratch->k + j * w->k_stride,
              *v = w->p->qv.dtype ? k + cache->dim : w->values + j * w->v_stride;
        keep_pace(w, 1, rapt_length(t->keys));
        if (!w->next && j + NEAR_KEYS < rapt_length(t->keys)) /* Zen drops most of a burst of prefetches */
            prefetch_key(cache, t, j + NEAR_KEYS);
        if (widens_v) {
            w->simd->widen(v, t->v[j], cache->v.rows.dtype, cache->dim_v);
            if (cache->v.scales.width && t->found[j] >= 0)
                scale_row(w, v, cache->dim_v, &cache->v.scales, t->found[j]);
            v[cache->dim_v] = 0;
        }
        w->simd->widen(k, t->k[j], cache->k.rows.dtype, cache->dim);
        if (cache->k.scales.width && t->found[j] >= 0)
            scale_row(w, k, cache->dim, &cache->k.scales, t->found[j]);
    }
}

/* A query or a key in bfloat16, from its two parts. */
static void copy_padded(const rapt_attention *p, float *to, const void *first, const void *second) {
    const int dim = p->cache.dim, count = rapt_cpu_depth(p);
    memcpy(to, first, sizeof(uint16_t) * (size_t)dim);
    if (count > dim)
        memcpy((uint16_t *)to + dim, second, sizeof(uint16_t) * (size_t)(count - dim));
    if (count % STEP)
        memset((uint16_t *)to + count, 0, sizeof(uint16_t) * (size_t)(STEP - count % STEP));
}

static void pair_tile(panels *w, const tile *t) {
    const rapt_cache *cache = &w->p->cache;
    for (int first = 0; first < rapt_length(t->keys); first += STEP) {
        for (int j = first; j < first + STEP; j++) {
            keep_pace(w, 1, rapt_length(t->keys));
            copy_padded(w->p, w->scratch->k + j * w->k_stride, t->k[j], t->v[j]);
        }
        for (int j = 0; j < STEP; j += 2)
            w->matrix->pair_rows(w->scratch->rows + j / 2 * w->dim_v, t->v[first + j], t->v[first + j + 1],
                                 cache->dim_v);
        w->simd->transpose(w->scratch->v + first / 2, w->v_stride, w->scratch->rows, w->dim_v, STEP / 2,
                           w->dim_v);
    }
}

static void add_biases(const panels *w, rapt_range rows, rapt_range keys, const int *found, float *scores) {
    const rapt_attention *p = w->p;
    const char *of_rows[RAPT_MAX_PANEL];
    for (int r = 0; r < w->simd->panel; r++) {
        of_rows[r] = rapt_cpu_bias_row(p, &w->item->sequence, w->item->kv_heads.begin,
                                       rapt_min(rows.begin + r, rows.end - 1));
        if (rapt_cpu_has_bias_vectors(p))
            of_rows[r] += keys.begin * p->bias.step;
        else if (r < rapt_length(rows))
            rapt_cpu_add_bias(p, of_rows[r], rapt_length(keys), found, scores + r, w->simd->panel);
    }
    if (rapt_cpu_has_bias_vectors(p))
        w->simd->add_biases(scores, of_rows, p->bias.rows.dtype, rapt_length(keys));
}

/* Scale, softcap, ALiBi, the bias and the mask, for the panel that starts at row `first` of the item. */
static void finish_scores(const panels *w, int first, rapt_range keys, float *scores) {
    const rapt_attention *p = w->p;
    const rapt_sequence *s = &w->item->sequence;
    const int width = w->simd->panel, row = w->item->rows.begin + first,
              rows = rapt_min(width, w->item->rows.end - row);
    const rapt_range common = rapt_common_keys(p, s, row / p->group, (row + rows - 1) / p->group);
    if (w->matrix && w->late_scale != (float)p->scale)
        w->simd->scale(scores, (float)p->scale, rapt_length(keys) * width);
    if (p->softcap > 0)
        w->simd->softcap(scores, rapt_length(keys) * width, (float)p->softcap);
    const int *found = w->tile->found + (keys.begin - w->tile->keys.begin);
    if (rapt_has_bias(p))
        add_biases(w, (rapt_range){row, row + rows}, keys, found, scores);
    if (p->slopes.data || (p->chosen.block ? w->tile->holes > 0
                                           : keys.end > w->item->tree_start || common.begin > keys.begin ||
                                                 common.end < keys.end))
        for (int r = 0; r < rows; r++)
            rapt_cpu_mask(p, s, w->item->kv_heads.begin, row + r, keys, found, scores + r, width);
}

/* `skipped` of the tile's keys come before `keys`. */
static void attend_with_vectors(panels *w, int first, rapt_range keys, int skipped) {
    const rapt_simd *simd = w->simd;
    const int count = rapt_length(keys);
    /* Scores start from an even key, so that the last pair lies inside the tile. */
    float *weights = w->scratch->weights, keep[RAPT_MAX_PANEL];
    rapt_product *product = halves_of(w, first) == 2 ? simd->product : simd->half_product;
    const int even = rapt_round_up(count + skipped % 2, 2), rows = rapt_round_up(rapt_out_dim(w->p), 2);
    for (int j = 0, step = w->next ? PACED_ROWS : even; j < even; j += step) {
        keep_pace(w, step, even * panel_count(w));
        product(weights + j * simd->panel, w->scratch->k + (skipped - skipped % 2 + j) * w->k_stride,
                w->k_stride, 1, rapt_min(step, even - j), w->scratch->q + first * w->depth,
                rapt_cpu_depth(w->p), NULL);
    }
    weights += skipped % 2 * simd->panel;
    finish_scores(w, first, keys, weights);
    simd->softmax_panel(weights, count, w->row_max + first, w->row_sum + first, keep);
    for (int d = 0, step = w->next ? PACED_ROWS : rows; d < rows; d += step) {
        keep_pace(w, step, rows * panel_count(w));
        product(w->scratch->o + first * w->dim_v + d * simd->panel, w->values + skipped * w->v_stride + d, 1,
                w->v_stride, rapt_min(step, rows - d), weights, count, keep);
    }
}

static void attend_with_matrices(panels *w, int first, rapt_range keys, int skipped) {
    const int before = skipped % STEP, start = skipped - before, end = before + rapt_length(keys);
    const int count = rapt_round_up(end, STEP);
    float *weights = w->scratch->weights, *o = w->scratch->o + first * w->dim_v;
    const int halves = halves_of(w, first);
    for (int j = 0, step = w->next ? STEP : count; j < count; j += step) {
        keep_pace(w, step, count * panel_count(w));
        w->matrix->product(weights + j * STEP, w->scratch->k + (start + j) * w->k_stride, w->k_stride, step,
                           w->scratch->q + first * w->depth, w->depth, false, halves);
    }
    finish_scores(w, first, keys, weights + before * STEP);
    for (int i = 0; i < before * STEP; i++)
        weights[i] = -INFINITY;
    for (int i = end * STEP; i < count * STEP; i++)
        weights[i] = -INFINITY;
    w->matrix->softmax(weights, count, w->late_scale, w->row_max + first, w->row_sum + first, o, w->dim_v,
                       halves);
    for (int d = 0, step = w->next ? STEP : w->dim_v; d < w->dim_v; d += step) {
        keep_pace(w, step, w->dim_v * panel_count(w));
        w->matrix->product(o + d * STEP, w->scratch->v + d * w->v_stride + start / 2, w->v_stride, step,
                           weights, count / 2, true, halves);
    }
}

static void attend_panel(panels *w, int first, rapt_range all) {
    const int row = w->item->rows.begin + first, last = rapt_min(row + w->simd->panel, w->item->rows.end) - 1;
    const rapt_range seen = w->p->chosen.block
                                ? all
                                : rapt_visible(w->p, &w->item->sequence, row / w->p->group, last / w->p->group);
    const rapt_range keys = {rapt_max(seen.begin, all.begin), rapt_min(seen.end, all.end)};
    if (keys.begin < keys.end && !rapt_cpu_bias_hides(w->p, &w->item->sequence, w->item->kv_heads.begin,
                                                      (rapt_range){row, last + 1}, keys))
        (w->matrix ? attend_with_matrices : attend_with_vectors)(w, first, keys, keys.begin - all.begin);
}

static void load_panel(const panels *w, int first) {
    const rapt_attention *p = w->p;
    const int width = w->simd->panel, rows = rapt_min(width, rapt_length(w->item->rows) - first);
    if (rows < width || rapt_cpu_depth(p) % RAPT_MAX_PANEL)
        memset(w->scratch->rows, 0, (size_t)(width * w->depth) * sizeof(float));
    for (int r = 0; r < rows; r++) {
        float wide[2 * RAPT_MAX_HEAD_SIZE], *row = w->scratch->rows + r * w->depth,
                                            *to = w->matrix ? wide : row;
        if (w->matrix && !rapt_changes_queries(p)) {
            copy_padded(p, row, row_in(w, &p->q, first + r),
                        p->qv.dtype ? row_in(w, &p->qv, first + r) : rapt_cpu_zeros());
            continue;
        }
        rapt_cpu_load_query(p, w->simd, &w->item->sequence, w->item->kv_heads.begin,
                            w->item->rows.begin + first + r, to, to + p->cache.dim, !w->matrix);
        if (w->matrix)
            w->simd->narrow(row, wide, RAPT_BFLOAT16, rapt_cpu_depth(p));
    }
    w->simd->transpose(w->scratch->q + first * w->depth, width, w->scratch->rows, w->depth, width, w->depth);
}

static void emit_panel(const panels *w, int first) {
    const int width = w->simd->panel;
    w->simd->transpose(w->scratch->rows, w->dim_v, w->scratch->o + first * w->dim_v, width, w->dim_v, width);
    for (int r = first; r < rapt_min(first + width, rapt_length(w->item->rows)); r++)
        rapt_cpu_emit(w->p, w->simd, w->item, w->item->kv_heads.begin, w->item->rows.begin + r,
                      w->scratch->rows + (r - first) * w->dim_v, w->row_max[r] * w->late_scale, w->row_sum[r]);
}

void rapt_cpu_prefill(const rapt_attention *p, const rapt_isa *isa, const rapt_cpu_item *item,
                      const rapt_cpu_scratch *scratch) {
    const int dim = rapt_round_up(rapt_cpu_depth(p), RAPT_MAX_PANEL),
              dim_v = rapt_round_up(rapt_out_dim(p), RAPT_MAX_PANEL);
    const rapt_matrix_unit *matrix = rapt_cpu_matrix_unit(p, isa);
    /* Queries that stay in bfloat16 cannot carry the scale. It then goes into the exponent, if nothing comes
     * between. */
    const bool scales_late =
        matrix && p->softcap == 0 && !p->slopes.data && !rapt_has_bias(p) && p->scale >= RAPT_MIN_FOLDED_SCALE;
    panels w = {.p = p,
                .simd = isa->simd,
                .matrix = matrix,
                .item = item,
                .scratch = scratch,
                .k_stride = (matrix ? dim / 2 : dim) + RAPT_CPU_TILE_SKEW,
                .v_stride = (matrix ? RAPT_CPU_MATRIX_KEYS / 2 : dim_v) + RAPT_CPU_TILE_SKEW,
                .depth = matrix ? dim / 2 : dim,
                .dim_v = dim_v,
                .late_scale = scales_late ? (float)p->scale : 1};
    const int width = w.simd->panel, count = panel_count(&w);
    w.values = scratch->v;
    if (!matrix && (p->qv.dtype || rapt_keys_hold_values(&p->cache)))
        w.values = scratch->k + (p->qv.dtype && !p->keys_are_values ? p->cache.dim : 0),
        w.v_stride = w.k_stride;
    tile tiles[2];
    prefetch_panel(&w, &p->q, p->cache.dim, 0);
    /* Under batch invariance a key has the same place in its tile, whichever rows see it. */
    const int grid = !p->batch_invariant || !rapt_length(item->keys) ? 1 : tile_keys(&w);
    locate(&w, &tiles[0], item->keys.begin / grid * grid);
    memset(scratch->o, 0, (size_t)(count * width * dim_v) * sizeof(float));
    for (int r = 0; r < count * width; r++)
        w.row_max[r] = -INFINITY;
    for (int i = 0; i < count && item->keys.begin < item->keys.end; i++) {
        prefetch_panel(&w, &p->q, p->cache.dim, (i + 1) * width);
        prefetch(&w, &tiles[0], i, count);
        load_panel(&w, i * width);
    }

    if (matrix)
        matrix->acquire();
    for (int which = 0; rapt_length(tiles[which].keys) > 0; which ^= 1) {
        locate(&w, &tiles[!which], tiles[which].keys.end);
        if (!keys_to_read(&tiles[which]))
            continue;
        w.next = count <= FEW_PANELS ? &tiles[!which] : NULL, w.due = 0, w.fetched = 0;
        (matrix ? pair_tile : widen_tile)(&w, w.tile = &tiles[which]);
        for (int i = 0; i < count; i++) {
            if (!w.next)
                prefetch(&w, &tiles[!which], i, count);
            if (tiles[which].keys.end == item->keys.end && !item->partial)
                prefetch_panel(&w, &p->out, rapt_out_dim(p), i * width);
            attend_panel(&w, i * width, tiles[which].keys);
        }
    }
    if (matrix)
        matrix->release();
    for (int i = 0; i < count; i++)
        emit_panel(&w, i * width);
}
