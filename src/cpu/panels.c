/* Many rows of one KV head: prefill.
 *
 * Everything on the query side is kept transposed, in panels with one row in each lane. Scores are then K times
 * a panel and the output V transposed times a panel, so one product kernel serves both, K and V are only
 * widened, never transposed, and softmax needs no sum across lanes. A widened tile serves every panel of the
 * item. */
#include "cpu/attention.h"

typedef struct panels {
    const rapt_attention *p;
    const rapt_simd *simd;
    const rapt_cpu_item *item;
    const rapt_cpu_scratch *scratch;
    int k_stride, v_stride; /* of the tile's rows */
    int even_dim_v;
    float row_max[RAPT_CPU_ROWS], row_sum[RAPT_CPU_ROWS];
} panels;

static void widen_tile(const panels *w, rapt_range tile) {
    enum { AHEAD = 8 };
    const rapt_attention *p = w->p;
    const rapt_sequence *s = &w->item->sequence;
    const int count = rapt_length(tile), head = w->item->kv_heads.begin, dtype = p->cache.dtype,
              bytes = rapt_dtype_bytes(dtype);
    const char *k[RAPT_CPU_TILE_KEYS], *v[RAPT_CPU_TILE_KEYS];
    for (int j = 0; j < count + AHEAD; j++) {
        if (j < count && !rapt_tree_shows(w->item->tree_start, w->item->tree, tile.begin + j)) {
            k[j] = v[j] = rapt_cpu_zeros();
        } else if (j < count) {
            k[j] = rapt_cached(p, &p->cache.k, s, s->k_start + tile.begin + j, head);
            v[j] = rapt_cached(p, &p->cache.v, s, s->k_start + tile.begin + j, head);
            rapt_prefetch_row(k[j], p->cache.dim * bytes);
            rapt_prefetch_row(v[j], p->cache.dim_v * bytes);
        }
        if (j >= AHEAD) {
            const int i = j - AHEAD;
            w->simd->widen(w->scratch->k + i * w->k_stride, k[i], dtype, p->cache.dim);
            w->simd->widen(w->scratch->v + i * w->v_stride, v[i], dtype, p->cache.dim_v);
            /* The product takes rows in pairs; what it computes from these zeros is never read. */
            w->scratch->v[i * w->v_stride + p->cache.dim_v] = 0;
        }
    }
    if (count % 2)
        memset(w->scratch->k + count * w->k_stride, 0, (size_t)p->cache.dim * sizeof(float));
}

/* The panel that starts at row `first` of the item. */
static void attend_panel(panels *w, int first, rapt_range tile) {
    const rapt_attention *p = w->p;
    const rapt_simd *simd = w->simd;
    const rapt_sequence *s = &w->item->sequence;
    const int row = w->item->rows.begin + first, rows = rapt_min(simd->panel, w->item->rows.end - row);
    const int top = row / p->group, bottom = (row + rows - 1) / p->group;
    const rapt_range seen = rapt_visible(p, s, top, bottom);
    const rapt_range keys = {rapt_max(seen.begin, tile.begin), rapt_min(seen.end, tile.end)};
    const int count = rapt_length(keys), skipped = keys.begin - tile.begin;
    if (count <= 0)
        return;

    /* Scores start from an even key, so that the last pair lies inside the tile. */
    float *weights = w->scratch->weights, keep[RAPT_MAX_PANEL];
    simd->product(weights, w->scratch->k + (skipped - skipped % 2) * w->k_stride, w->k_stride, 1,
                  rapt_round_up(count + skipped % 2, 2), w->scratch->q + first * p->cache.dim, p->cache.dim,
                  NULL);
    weights += skipped % 2 * simd->panel;
    if (p->softcap > 0)
        simd->softcap(weights, count * simd->panel, (float)p->softcap);
    if (p->slopes.data || keys.end > w->item->tree_start ||
        rapt_visible(p, s, bottom, bottom).begin > keys.begin || rapt_visible(p, s, top, top).end < keys.end)
        for (int r = 0; r < rows; r++)
            rapt_cpu_mask(p, s, w->item->kv_heads.begin, row + r, keys, weights + r, simd->panel);
    simd->softmax_panel(weights, count, w->row_max + first, w->row_sum + first, keep);
    simd->product(w->scratch->o + first * w->even_dim_v, w->scratch->v + skipped * w->v_stride, 1, w->v_stride,
                  w->even_dim_v, weights, count, keep);
}

void rapt_cpu_panels(const rapt_attention *p, const rapt_simd *simd, const rapt_cpu_item *item,
                     const rapt_cpu_scratch *scratch) {
    panels w = {.p = p,
                .simd = simd,
                .item = item,
                .scratch = scratch,
                .k_stride = rapt_round_up(p->cache.dim, RAPT_MAX_PANEL) + RAPT_CPU_TILE_SKEW,
                .v_stride = rapt_round_up(p->cache.dim_v, RAPT_MAX_PANEL) + RAPT_CPU_TILE_SKEW,
                .even_dim_v = rapt_round_up(p->cache.dim_v, 2)};
    const int rows = rapt_length(item->rows), width = simd->panel, lanes = rapt_round_up(rows, width);
    const int head = item->kv_heads.begin, dim = p->cache.dim;

    memset(scratch->q + (lanes - width) * dim, 0, (size_t)(width * dim) * sizeof(float));
    memset(scratch->o, 0, (size_t)(lanes * w.even_dim_v) * sizeof(float));
    for (int r = 0; r < lanes; r++)
        w.row_max[r] = -INFINITY;
    for (int r = 0; r < rows && item->keys.begin < item->keys.end; r++)
        rapt_cpu_load_query(p, simd, &item->sequence, head, item->rows.begin + r,
                            scratch->q + (r - r % width) * dim + r % width, width);

    for (int key = item->keys.begin; key < item->keys.end; key += RAPT_CPU_TILE_KEYS) {
        const rapt_range tile = {key, rapt_min(key + RAPT_CPU_TILE_KEYS, item->keys.end)};
        widen_tile(&w, tile);
        for (int first = 0; first < rows; first += width)
            attend_panel(&w, first, tile);
    }
    for (int r = 0; r < rows; r++)
        rapt_cpu_emit(p, item, head, item->rows.begin + r,
                      scratch->o + (r - r % width) * w.even_dim_v + r % width, width, w.row_max[r],
                      w.row_sum[r]);
}
