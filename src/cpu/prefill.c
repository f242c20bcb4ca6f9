/* Many rows of one KV head: prefill.
 *
 * Everything on the query side is kept transposed, in panels with one row in each lane. Scores are then K times
 * a panel and the output V transposed times a panel, so one product kernel serves both, and softmax needs no
 * sum across lanes. A tile of K and V is packed once, and serves every panel of the item.
 *
 * For vectors, packing only widens. A matrix unit takes bfloat16 as it is, in pairs along each sum, and needs V
 * transposed. */
#include "cpu/prefill.h"

#include "cpu/rows.h"

enum { STEP = RAPT_MATRIX_STEP, NEAR_KEYS = 8 };

/* Between few panels the next tile's prefetches would be a burst, so they follow each PACED_ROWS of the output.
 */
enum { FEW_PANELS = 2, PACED_ROWS = 24 };

/* Where a tile's rows lie in the cache. */
typedef struct tile {
    rapt_range keys;
    const char *k[RAPT_CPU_MATRIX_KEYS], *v[RAPT_CPU_MATRIX_KEYS];
    int found[RAPT_CPU_MATRIX_KEYS]; /* by rapt_cpu_key() */
    bool has_holes;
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
    const tile *tile, *next; /* that is packed; and the one to prefetch in the products, or null */
    float row_max[RAPT_CPU_MOST_ROWS], row_sum[RAPT_CPU_MOST_ROWS];
} panels;

static void locate(const panels *w, tile *t, int key) {
    const rapt_attention *p = w->p;
    const rapt_sequence *s = &w->item->sequence;
    const int most = w->matrix ? RAPT_CPU_MATRIX_KEYS : RAPT_CPU_TILE_KEYS, head = w->item->kv_heads.begin;
    t->keys = (rapt_range){key, rapt_min(key + most, w->item->keys.end)};
    t->has_holes = false;
    for (int j = 0, left = 0; j < most; j++, left--) { /* the page has `left` keys from this one on */
        t->found[j] = rapt_cpu_key(p, w->item, key + j);
        const int position = s->k_start + t->found[j];
        if (t->found[j] < 0) {
            t->k[j] = t->v[j] = rapt_cpu_zeros();
            t->has_holes |= key + j < t->keys.end;
            left = 0;
        } else if (left > 0 && t->found[j] == t->found[j - 1] + 1) {
            t->k[j] = t->k[j - 1] + p->cache.k.token, t->v[j] = t->v[j - 1] + p->cache.v.token;
        } else {
            t->k[j] = rapt_cached(p, &p->cache.k, s, position, head),
            t->v[j] = rapt_cached(p, &p->cache.v, s, position, head);
            left = p->cache.page_size - position % p->cache.page_size;
        }
    }
}

static void prefetch_key(const rapt_cache *cache, const tile *t, int j) {
    rapt_prefetch_row(t->k[j], cache->dim * rapt_dtype_bytes(cache->k.dtype));
    if (t->v[j] != t->k[j])
        rapt_prefetch_row(t->v[j], cache->dim_v * rapt_dtype_bytes(cache->v.dtype));
}

/* The tile's part `index` of `parts`. */
static void prefetch(const panels *w, const tile *t, int index, int parts) {
    const int count = rapt_length(t->keys);
    for (int j = count * index / parts; j < count * (index + 1) / parts; j++)
        prefetch_key(&w->p->cache, t, j);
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

static void widen_tile(const panels *w, const tile *t) {
    const rapt_cache *cache = &w->p->cache;
    const bool widens_v = w->p->qv.dtype || !rapt_keys_hold_values(cache);
    /* The product takes rows in pairs; what it computes from the extra zeros is never read. */
    for (int j = 0; j < rapt_round_up(rapt_length(t->keys), 2); j++) {
        float *k = w->scratch->k + j * w->k_stride, *v = w->values + j * w->v_stride;
        if (j + NEAR_KEYS < rapt_length(t->keys)) /* Zen drops most of a burst of prefetches */
            prefetch_key(cache, t, j + NEAR_KEYS);
        if (widens_v) {
            w->simd->widen(v, t->v[j], cache->v.dtype, cache->dim_v);
            if (cache->v_scales.width && t->found[j] >= 0)
                scale_row(w, v, cache->dim_v, &cache->v_scales, t->found[j]);
            v[cache->dim_v] = 0;
        }
        w->simd->widen(k, t->k[j], cache->k.dtype, cache->dim);
        if (cache->k_scales.width && t->found[j] >= 0)
            scale_row(w, k, cache->dim, &cache->k_scales, t->found[j]);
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

static void pair_tile(const panels *w, const tile *t) {
    const rapt_cache *cache = &w->p->cache;
    for (int first = 0; first < rapt_length(t->keys); first += STEP) {
        for (int j = first; j < first + STEP; j++)
            copy_padded(w->p, w->scratch->k + j * w->k_stride, t->k[j], t->v[j]);
        for (int j = 0; j < STEP; j += 2)
            w->matrix->pair_rows(w->scratch->rows + j / 2 * w->dim_v, t->v[first + j], t->v[first + j + 1],
                                 cache->dim_v);
        w->simd->transpose(w->scratch->v + first / 2, w->v_stride, w->scratch->rows, w->dim_v, STEP / 2,
                           w->dim_v);
    }
}

/* Scale, softcap, ALiBi and the mask, for the panel that starts at row `first` of the item. */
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
    if (p->slopes.data || (p->chosen.block ? w->tile->has_holes
                                           : keys.end > w->item->tree_start || common.begin > keys.begin ||
                                                 common.end < keys.end))
        for (int r = 0; r < rows; r++)
            rapt_cpu_mask(p, s, w->item->kv_heads.begin, row + r, keys,
                          w->tile->found + keys.begin - w->tile->keys.begin, scores + r, width);
}

/* `skipped` of the tile's keys come before `keys`. */
static void attend_with_vectors(panels *w, int first, rapt_range keys, int skipped) {
    const rapt_simd *simd = w->simd;
    const int count = rapt_length(keys);
    /* Scores start from an even key, so that the last pair lies inside the tile. */
    float *weights = w->scratch->weights, keep[RAPT_MAX_PANEL];
    simd->product(weights, w->scratch->k + (skipped - skipped % 2) * w->k_stride, w->k_stride, 1,
                  rapt_round_up(count + skipped % 2, 2), w->scratch->q + first * w->depth, rapt_cpu_depth(w->p),
                  NULL);
    weights += skipped % 2 * simd->panel;
    finish_scores(w, first, keys, weights);
    simd->softmax_panel(weights, count, w->row_max + first, w->row_sum + first, keep);
    const int rows = rapt_round_up(w->p->cache.dim_v, 2), step = w->next ? PACED_ROWS : rows,
              steps = rapt_ceil_div(rows, step),
              all = steps * rapt_ceil_div(rapt_length(w->item->rows), simd->panel);
    for (int i = 0; i < steps; i++) {
        if (w->next)
            prefetch(w, w->next, first / simd->panel * steps + i, all);
        simd->product(w->scratch->o + first * w->dim_v + i * step * simd->panel,
                      w->values + skipped * w->v_stride + i * step, 1, w->v_stride,
                      rapt_min(step, rows - i * step), weights, count, keep);
    }
}

static void attend_with_matrices(panels *w, int first, rapt_range keys, int skipped) {
    const int before = skipped % STEP, start = skipped - before, end = before + rapt_length(keys);
    const int count = rapt_round_up(end, STEP);
    float *weights = w->scratch->weights, *o = w->scratch->o + first * w->dim_v;
    w->matrix->product(weights, w->scratch->k + start * w->k_stride, w->k_stride, count,
                       w->scratch->q + first * w->depth, w->depth, false);
    finish_scores(w, first, keys, weights + before * STEP);
    for (int i = 0; i < before * STEP; i++)
        weights[i] = -INFINITY;
    for (int i = end * STEP; i < count * STEP; i++)
        weights[i] = -INFINITY;
    w->matrix->softmax(weights, count, w->late_scale, w->row_max + first, w->row_sum + first, o, w->dim_v);
    w->matrix->product(o, w->scratch->v + start / 2, w->v_stride, w->dim_v, weights, count / 2, true);
}

static void attend_panel(panels *w, int first, rapt_range tile_keys) {
    const int row = w->item->rows.begin + first, last = rapt_min(row + w->simd->panel, w->item->rows.end) - 1;
    const rapt_range seen = w->p->chosen.block
                                ? tile_keys
                                : rapt_visible(w->p, &w->item->sequence, row / w->p->group, last / w->p->group);
    const rapt_range keys = {rapt_max(seen.begin, tile_keys.begin), rapt_min(seen.end, tile_keys.end)};
    if (keys.begin < keys.end)
        (w->matrix ? attend_with_matrices : attend_with_vectors)(w, first, keys, keys.begin - tile_keys.begin);
}

static void load_panel(const panels *w, int first) {
    const rapt_attention *p = w->p;
    const int width = w->simd->panel, rows = rapt_min(width, rapt_length(w->item->rows) - first);
    if (rows < width || rapt_cpu_depth(p) % RAPT_MAX_PANEL)
        memset(w->scratch->rows, 0, (size_t)(width * w->depth) * sizeof(float));
    for (int r = 0; r < rows; r++) {
        float wide[2 * RAPT_MAX_HEAD_SIZE], *row = w->scratch->rows + r * w->depth,
                                            *to = w->matrix ? wide : row;
        if (w->matrix && !p->rotary.pairs) {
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
              dim_v = rapt_round_up(p->cache.dim_v, RAPT_MAX_PANEL);
    const rapt_matrix_unit *matrix = rapt_cpu_matrix_unit(p, isa);
    /* Queries that stay in bfloat16 cannot carry the scale. It then goes into the exponent, if nothing comes
     * between. */
    const bool scales_late = matrix && p->softcap == 0 && !p->slopes.data && p->scale >= RAPT_MIN_FOLDED_SCALE;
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
    const int width = w.simd->panel, count = rapt_ceil_div(rapt_length(item->rows), width);
    w.values = scratch->v;
    if (!matrix && (p->qv.dtype || rapt_keys_hold_values(&p->cache)))
        w.values = scratch->k + (p->qv.dtype ? p->cache.dim : 0), w.v_stride = w.k_stride;
    tile tiles[2];
    prefetch_panel(&w, &p->q, p->cache.dim, 0);
    locate(&w, &tiles[0], item->keys.begin);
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
        (matrix ? pair_tile : widen_tile)(&w, w.tile = &tiles[which]);
        locate(&w, &tiles[!which], tiles[which].keys.end);
        w.next = !matrix && count <= FEW_PANELS ? &tiles[!which] : NULL;
        for (int i = 0; i < count; i++) {
            if (!w.next)
                prefetch(&w, &tiles[!which], i, count);
            if (tiles[which].keys.end == item->keys.end && !item->partial)
                prefetch_panel(&w, &p->out, p->cache.dim_v, i * width);
            attend_panel(&w, i * width, tiles[which].keys);
        }
    }
    if (matrix)
        matrix->release();
    for (int i = 0; i < count; i++)
        emit_panel(&w, i * width);
}
