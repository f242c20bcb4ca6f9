/* Writing a row that has scales, and reading any row back. */
#ifndef RAPT_PLAN_QUANTISE_H
#define RAPT_PLAN_QUANTISE_H

#include "plan/format.h"
#include "plan/hadamard.h"

/* The channels of a group that one lane takes. The group's `lanes` are neighbours. */
typedef struct rapt_group_part {
    float *x;
    int32_t first, step, end, lanes;
} rapt_group_part;

/* NaN if any is NaN or infinite. Such magnitudes compare as integers. */
RAPT_SHARED float rapt_group_magnitude(rapt_group_part g) {
    int largest = 0;
    for (int i = g.first; i < g.end; i += g.step)
        largest = rapt_max(largest, (int)rapt_to_bits(fabsf(g.x[i])));
    for (int distance = 1; distance < g.lanes; distance *= 2)
        largest = rapt_max(largest, RAPT_OF_LANE(largest, distance));
    return largest < 0x7f800000 ? rapt_from_bits((uint32_t)largest) : NAN;
}

/* What a group is divided by before it is rounded to codes, and what those are multiplied by when read. */
typedef struct rapt_group_scale {
    float divisor, scale;
} rapt_group_scale;

/* The size of the int4 code for a size from 0 to 1, where 1 would be `reach`. */
RAPT_SHARED float rapt_half_step(float size, float reach) {
    const float below = size * reach - 0.5f;
    return ((below < 7 ? below : 7) + 0x1.8p23f) - 0x1.8p23f + 0.5f;
}

/* For int4. Of some reaches, takes the one whose codes point most nearly along the group, and leaves their
 * values in its place. The scale then keeps the group's product with itself, since one that shrinks the keys
 * flattens the softmax. */
RAPT_SHARED float rapt_fit_scale(rapt_group_part g, float largest) {
    enum { TRIALS = 4 };
    const float first_reach = 7.6f, reach_step = 0.6f, unit = largest > 0 ? largest : 1;
    float along[TRIALS] = {0}, length[TRIALS] = {0}, own = 0;
    for (int i = g.first; i < g.end; i += g.step) {
        const float x = fabsf(g.x[i] /= unit);
        own += x * x;
        for (int t = 0; t < TRIALS; t++) {
            const float code = rapt_half_step(x, first_reach + (float)t * reach_step);
            along[t] += x * code, length[t] += code * code;
        }
    }
    RAPT_ROLLED
    for (int distance = 1; distance < g.lanes; distance *= 2) {
        own += RAPT_OF_LANE(own, distance);
        for (int t = 0; t < TRIALS; t++)
            along[t] += RAPT_OF_LANE(along[t], distance), length[t] += RAPT_OF_LANE(length[t], distance);
    }
    float best_along = 0, best_length = 1, reach = first_reach;
    for (int t = 0; t < TRIALS; t++)
        if (along[t] * along[t] * best_length > best_along * best_along * length[t])
            best_along = along[t], best_length = length[t], reach = first_reach + (float)t * reach_step;
    for (int i = g.first; i < g.end; i += g.step) {
        const float code = rapt_half_step(fabsf(g.x[i]), reach);
        g.x[i] = g.x[i] < 0 ? -code : code;
    }
    return largest > 0 ? largest * (own / best_along) : largest;
}

/* The least power of two that, times `top`, reaches `largest`. */
RAPT_SHARED unsigned rapt_code_e8m0(float largest, float top) {
    const unsigned below = rapt_to_bits(largest / top) >> 23 & 0xff;
    return below >= 0xfe ? below : below + (rapt_decode_e8m0(below) * top < largest);
}

/* Leaves each element's code in its bits, and stores the group's scale unless `scale_at` is null. */
RAPT_SHARED void rapt_quantise_group(const rapt_kv *kv, rapt_group_part g, float descale, char *scale_at) {
    const int dtype = kv->rows.dtype, scale_type = kv->scales.rows.dtype;
    const float largest = rapt_group_magnitude(g);
    rapt_group_scale s = {largest / kv->format.largest, largest / kv->format.largest};
    const bool is_fitted = rapt_format_has(dtype, RAPT_FITS_SCALES);
    if (is_fitted)
        s.scale = rapt_fit_scale(g, largest);
    if (scale_type != RAPT_FLOAT32) {
        const uint8_t byte = (uint8_t)(scale_type == RAPT_FLOAT8_E8M0
                                           ? rapt_code_e8m0(fabsf(largest / descale), kv->format.largest)
                                           : rapt_code_e4m3(fabsf(s.scale / descale)));
        s.divisor = rapt_decode_scale(&byte, scale_type) * descale;
        if (scale_at)
            *(uint8_t *)scale_at = byte;
    } else if (scale_at) {
        *(float *)scale_at = s.scale;
    }
#define RAPT_ROUND_AS(name, DTYPE, ...)                                                                        \
    for (int i = g.first; i < g.end && dtype == (DTYPE); i += g.step)                                          \
        g.x[i] = rapt_from_bits(rapt_code_##name(g.x[i]));
    for (int i = g.first; i < g.end && !is_fitted; i += g.step)
        g.x[i] = fabsf(s.divisor) > 0 ? g.x[i] / s.divisor : 0;
    RAPT_FORMATS(RAPT_ROUND_AS)
}

/* By a team. `x` has the row in the cache's coordinates, and is lost. */
RAPT_SHARED void rapt_quantise_row(const rapt_kv *kv, float *x, int dim, float descale, char *to,
                                   char *scales) {
    const int width = kv->scales.width, groups = rapt_divide(dim, kv->scales.by_width);
    const int lanes_log2 = rapt_max(rapt_ceil_log2(RAPT_LANES) - rapt_ceil_log2(groups), 0),
              within = RAPT_LANE & ((1 << lanes_log2) - 1);
    for (int first = 0; first < groups; first += RAPT_LANES >> lanes_log2) {
        const int group = first + (RAPT_LANE >> lanes_log2);
        const rapt_group_part g = {x, group * width + within, 1 << lanes_log2,
                                   rapt_min((group + 1) * width, dim), 1 << lanes_log2};
        rapt_quantise_group(kv, g, descale,
                            group < groups && !within ? scales + group * kv->scales.step : NULL);
    }
    RAPT_SYNC_LANES();
    for (int i = RAPT_LANE; i < rapt_row_bytes(kv, dim); i += RAPT_LANES)
        ((uint8_t *)to)[i] =
            (uint8_t)(kv->format.bits == 4 ? rapt_to_bits(x[2 * i]) | rapt_to_bits(x[2 * i + 1]) << 4
                                           : rapt_to_bits(x[i]));
    RAPT_SYNC_LANES();
}

/* By a team, through `x`: one head of a token of read_cache, whose slot is legal or makes the row NaN. */
RAPT_SHARED void rapt_read_row(const rapt_writing *p, int token, int head, bool is_v, bool is_legal, float *x) {
    const rapt_kv *kv = is_v ? &p->cache.v : &p->cache.k;
    const rapt_view *out = is_v ? &p->v : &p->k;
    const int64_t slot = is_legal ? rapt_index(&p->slots, token, 0) : -1,
                  size = rapt_max(p->cache.page_size, 1);
    const int dim = is_v ? p->cache.dim_v : p->cache.dim;
    char *to = rapt_at(out, 0, token, head);
    if (slot < 0) {
        for (int i = RAPT_LANE; i < dim; i += RAPT_LANES)
            rapt_store(to, out->dtype, i, is_legal ? 0 : NAN);
        return;
    }
    char *row = rapt_at(&kv->rows, slot / size, slot % size, head),
         *scales = kv->scales.width ? rapt_at(&kv->scales.rows, slot / size, slot % size, head) : NULL;
    const float descale = rapt_descale(&kv->descale, token, head);
    for (int i = RAPT_LANE; i < dim; i += RAPT_LANES)
        x[i] = rapt_dequantise(kv, row, scales, i) * descale;
    rapt_rotate_row(x, dim, kv->format.rotation, true);
    for (int i = RAPT_LANE; i < dim; i += RAPT_LANES)
        rapt_store(to, out->dtype, i, x[i]);
}

#endif
