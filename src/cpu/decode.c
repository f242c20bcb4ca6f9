/* A few rows for each of several KV heads: decode.
 *
 * K and V are read once, where they lie. A token's heads are neighbours in the usual cache, so all heads take a
 * tile of K, and then all take its V. Meanwhile the next of the two is prefetched in the order of memory. */
#include "cpu/decode.h"

#include "cpu/prefetch.h"
#include "cpu/rows.h"

#include <stdlib.h>

enum { KEYS = RAPT_STREAM_KEYS };

/* K or V. */
typedef struct kv_reader {
    const rapt_view *view;
    int dim, padded_dim, bytes;
    const rapt_scales *scales;
    float *spare;   /* for rows that must be copied, to be padded or scaled */
    bool is_copied; /* otherwise a token's one scale, if any, goes to its score or weight */
    bool in_integers;
    char *tile_scales[2][KEYS]; /* as `tile`, if there are any */
    const char *tile[2][KEYS];  /* this tile's tokens and the next one's, at the item's first head */
    const char *ahead[RAPT_CPU_STREAM_HEADS * KEYS];
} kv_reader;

/* Bit j of `read` says that the j-th of `keys` is to be read. */
typedef struct tile {
    int keys[KEYS];
    uint32_t read;
} tile;

static void locate_scales(const rapt_attention *p, const rapt_cpu_item *item, kv_reader *x, const tile *t,
                          char **scales) {
    const rapt_sequence *s = &item->sequence;
    const rapt_view *rows = &x->scales->rows;
    for (int j = 0, left = 0; x->scales->width && j < KEYS; j++, left--) {
        if (t->keys[j] < 0) {
            scales[j] = NULL, left = 0;
        } else if (left > 0 && t->keys[j] == t->keys[j - 1] + 1) {
            scales[j] = scales[j - 1] + rows->token;
        } else {
            const rapt_host_slot slot = rapt_host_slot_of(p, s, s->k_start + t->keys[j]);
            scales[j] = rapt_at(rows, slot.page, slot.offset, item->kv_heads.begin);
            left = p->cache.page_size - slot.offset;
            for (int h = 0; h < rapt_length(item->kv_heads); h++)
                rapt_prefetch_row(scales[j] + h * rows->head, 1);
        }
    }
}

static void locate(const rapt_attention *p, const rapt_cpu_item *item, tile *t, kv_reader *k, kv_reader *v,
                   int which, int index) {
    const rapt_sequence *s = &item->sequence;
    t->read = 0;
    for (int j = 0, left = 0; j < KEYS; j++, left--) { /* the page has `left` keys from this one on */
        const int key = t->keys[j] = rapt_cpu_key(p, item, index + j);
        t->read |= (uint32_t)(key >= 0) << j;
        if (key < 0) {
            k->tile[which][j] = k->view->data, v->tile[which][j] = v->view->data;
            left = 0;
        } else if (left > 0 && key == t->keys[j - 1] + 1) {
            k->tile[which][j] = k->tile[which][j - 1] + k->view->token;
            v->tile[which][j] = v->tile[which][j - 1] + v->view->token;
        } else {
            const rapt_host_slot slot = rapt_host_slot_of(p, s, s->k_start + key);
            k->tile[which][j] = rapt_at(k->view, slot.page, slot.offset, item->kv_heads.begin);
            v->tile[which][j] = rapt_at(v->view, slot.page, slot.offset, item->kv_heads.begin);
            left = p->cache.page_size - slot.offset;
        }
    }
    rapt_cpu_touch_rows(k->tile[which], v->tile[which], KEYS);
    locate_scales(p, item, k, t, k->tile_scales[which]);
    locate_scales(p, item, v, t, v->tile_scales[which]);
}

static void order_prefetches(kv_reader *x, int which, int heads) {
    const bool head_major = llabs(x->view->head) > llabs(x->view->token);
    const int per_key = head_major ? 1 : heads, per_head = head_major ? KEYS : 1;
    for (int j = 0; j < KEYS; j++)
        for (int h = 0; h < heads; h++)
            x->ahead[j * per_key + h * per_head] = x->tile[which][j] + h * x->view->head;
}

/* One head of the tile. Rows that are not to be read are zeros. */
static void open_stream(const rapt_simd *simd, const kv_reader *x, const kv_reader *other, int which, int h,
                        uint32_t read, rapt_stream *stream) {
    const bool padded = x->is_copied;
    stream->ahead = other->ahead + h * KEYS;
    stream->ahead_bytes = other->bytes;
    stream->dtype = padded ? RAPT_FLOAT32 : x->view->dtype;
    stream->dim = x->padded_dim;
    for (int j = 0; j < KEYS; j++)
        stream->rows[j] = read >> j & 1 ? x->tile[which][j] + h * x->view->head : rapt_cpu_zeros();
    for (int j = 0; padded && j < KEYS; j++) {
        float *copy = x->spare + j * x->padded_dim;
        simd->widen(copy, stream->rows[j], x->view->dtype, x->dim);
        memset(copy + x->dim, 0, (size_t)(x->padded_dim - x->dim) * sizeof(float));
        if (x->scales->width && x->tile_scales[which][j])
            rapt_cpu_scale_row(simd, copy, x->dim, x->scales,
                               x->tile_scales[which][j] + h * x->scales->rows.head);
        stream->rows[j] = (const char *)copy;
    }
}

/* Multiplies the scores or the weights of one head of the tile by their tokens' scales, unless the rows have
 * them. */
static void apply_scales(const kv_reader *x, int which, int h, float *s, int rows) {
    if (x->is_copied || !x->scales->width)
        return;
    const ptrdiff_t head = h * x->scales->rows.head;
    const int dtype = x->scales->rows.dtype;
    float by[KEYS];
    for (int j = 0; j < KEYS; j++) {
        const char *at = x->tile_scales[which][j];
        by[j] = !at                                          ? 0
                : __builtin_expect(dtype == RAPT_FLOAT32, 1) ? *(const float *)(at + head)
                                                             : rapt_decode_scale(at + head, dtype);
    }
    for (int r = 0; r < rows; r++)
        for (int j = 0; j < KEYS; j++)
            s[r * KEYS + j] *= by[j];
}

static void init_reader(const rapt_attention *p, const rapt_simd *simd, kv_reader *x, const rapt_kv *kv,
                        int dim, float *spare) {
    x->scales = &kv->scales;
    x->view = &kv->rows;
    x->dim = dim;
    x->padded_dim = rapt_round_up(dim, RAPT_STREAM_STEP);
    x->bytes = rapt_row_bytes(kv, dim);
    x->is_copied = dim != x->padded_dim || (kv->scales.width && kv->scales.width < dim);
    x->in_integers = simd->round_query && kv->format.rotation && !x->is_copied &&
                     dim % (2 * simd->panel) == 0 && p->q.dtype != RAPT_FLOAT32;
    x->spare = spare;
}

static void score(const rapt_simd *simd, const kv_reader *x, const kv_reader *ahead, int which, int h,
                  uint32_t read, float *s, const float *q, int rows) {
    rapt_stream stream;
    open_stream(simd, x, ahead, which, h, read, &stream);
    (x->in_integers ? simd->stream_integer_scores : simd->stream_scores)(s, q + h * rows * x->padded_dim, rows,
                                                                         &stream);
    apply_scales(x, which, h, s, rows);
}

const rapt_cpu_item *rapt_cpu_decode(const rapt_attention *p, const rapt_isa *isa, const rapt_cpu_item *item,
                                     const rapt_cpu_scratch *scratch, rapt_cpu_queue *queue) {
    const rapt_simd *simd = isa->simd;
    const rapt_sequence *s = &item->sequence;
    const int rows = rapt_length(item->rows), heads = rapt_length(item->kv_heads), first = item->kv_heads.begin;
    kv_reader k, v;
    tile tiles[2];
    init_reader(p, simd, &k, &p->cache.k, p->cache.dim, scratch->k);
    init_reader(p, simd, &v, &p->cache.v, p->cache.dim_v, scratch->v);
    const int qv_dim = p->qv.dtype ? v.padded_dim : 0;
    float *qv = scratch->q + heads * rows * k.padded_dim, *qv_scores = scratch->weights + RAPT_CPU_ROWS * KEYS;
    float row_max[RAPT_CPU_ROWS], row_sum[RAPT_CPU_ROWS] = {0}, keep[RAPT_CPU_ROWS];

    memset(scratch->q, 0, (size_t)(heads * rows * (k.padded_dim + qv_dim)) * sizeof(float));
    memset(scratch->o, 0, (size_t)(heads * rows * v.padded_dim) * sizeof(float));
    for (int r = 0; r < RAPT_CPU_ROWS; r++)
        row_max[r] = -INFINITY;
    const rapt_cpu_item *next = NULL;
    if (item->keys.begin < item->keys.end) {
        for (int r = 0; r < heads * rows; r++)
            rapt_cpu_load_query(p, simd, s, first + r / rows, item->rows.begin + r % rows,
                                scratch->q + r * k.padded_dim, qv + r * qv_dim, true);
        for (int r = 0; k.in_integers && r < heads * rows; r++)
            simd->round_query(scratch->q + r * k.dim, k.dim, p->cache.k.format.bits);
        for (int r = 0; v.in_integers && qv_dim && r < heads * rows; r++)
            simd->round_query(qv + r * v.dim, v.dim, p->cache.v.format.bits);
        locate(p, item, tiles, &k, &v, 0, item->keys.begin);
    } else {
        next = rapt_cpu_take(queue);
    }

    /* Only tiles that reach outside the keys that every row sees need the mask. */
    const rapt_range common = rapt_common_keys(p, s, 0, s->q_len - 1);
    for (int key = item->keys.begin, which = 0; key < item->keys.end; key += KEYS, which ^= 1) {
        const int count = rapt_min(KEYS, item->keys.end - key);
        const uint32_t read = tiles[which].read;
        const bool masked =
            p->slopes.data ||
            (p->chosen.block ? read != UINT32_MAX
                             : key < common.begin || key + count > rapt_min(common.end, item->tree_start));
        if (key + count == item->keys.end)
            next = rapt_cpu_take(queue);
        /* What is prefetched after this tile is the first of the item that follows, or this one's next. */
        const bool moves_on = next && rapt_length(next->kv_heads) == heads;
        locate(p, moves_on ? next : item, &tiles[!which], &k, &v, !which,
               moves_on ? next->keys.begin : key + count);
        order_prefetches(&v, which, heads);
        order_prefetches(&k, !which, heads);
        for (int h = 0; h < heads; h++) {
            float *weights = scratch->weights + h * rows * KEYS;
            score(simd, &k, &v, which, h, read, weights, scratch->q, rows);
            if (qv_dim) {
                score(simd, &v, &v, which, h, read, qv_scores, qv, rows);
                for (int i = 0; i < rows * KEYS; i++)
                    weights[i] += qv_scores[i];
            }
            if (p->softcap > 0)
                simd->softcap(weights, rows * KEYS, (float)p->softcap);
            for (int r = 0; r < rows; r++) {
                if (masked)
                    rapt_cpu_mask(p, s, first + h, item->rows.begin + r, (rapt_range){key, key + count},
                                  tiles[which].keys, weights + r * KEYS, 1);
                if (rapt_has_bias(p))
                    rapt_cpu_add_bias(p, rapt_cpu_bias_row(p, s, first + h, item->rows.begin + r), count,
                                      tiles[which].keys, weights + r * KEYS, 1);
                for (int j = count; j < KEYS; j++)
                    weights[r * KEYS + j] = -INFINITY;
            }
            simd->softmax_rows(weights, rows, row_max + h * rows, row_sum + h * rows, keep + h * rows);
        }
        for (int h = 0; h < heads; h++) {
            rapt_stream stream;
            open_stream(simd, &v, &k, which, h, read, &stream);
            apply_scales(&v, which, h, scratch->weights + h * rows * KEYS, rows);
            (v.in_integers ? simd->stream_integer_values : simd->stream_values)(
                scratch->o + h * rows * v.padded_dim, scratch->weights + h * rows * KEYS, keep + h * rows, rows,
                &stream);
        }
    }
    for (int r = 0; r < heads * rows; r++)
        rapt_cpu_emit(p, simd, item, first + r / rows, item->rows.begin + r % rows,
                      scratch->o + r * v.padded_dim, row_max[r], row_sum[r]);
    return next;
}
