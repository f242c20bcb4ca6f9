/* How a cache stores its elements: the table of quantised formats, the quantiser and the dequantiser.
 * Validation, routes and kernels ask a rapt_kv's format, and name none. */
#ifndef RAPT_PLAN_FORMAT_H
#define RAPT_PLAN_FORMAT_H

#include "plan/element.h"

/* X(name, dtype, bits, the largest code, the feature of a cache in it). A row stands for rapt_decode_<name> and
 * rapt_encode_<name> below, for load_<name> in cpu/simd/elements.h, and for a type in cuda/cache/formats.cuh.
 */
#define RAPT_FORMATS(X) X(e4m3, RAPT_FLOAT8_E4M3, 8, 448, RAPT_FEATURE_FP8_CACHE)

#define RAPT_FORMAT_TYPE(name, DTYPE, ...) | RAPT_TYPE(DTYPE)
#define RAPT_FORMAT_FEATURE(name, DTYPE, bits, largest, FEATURE) | (FEATURE)
#define RAPT_QUANTISED_TYPES (0 RAPT_FORMATS(RAPT_FORMAT_TYPE))
#define RAPT_QUANTISED_FEATURES (0 RAPT_FORMATS(RAPT_FORMAT_FEATURE))
#define RAPT_CACHE_TYPES (RAPT_FLOAT_TYPES | RAPT_QUANTISED_TYPES)

/* Queries may have this one of the formats too. Their cache then has it as well. */
#define RAPT_QUANTISED_QUERIES RAPT_FLOAT8_E4M3

enum { RAPT_DTYPES = RAPT_BOOL + 1 };

/* ---- Each format's codes ---- */

/* FP8's bits are those of a half with one exponent bit less. */
RAPT_SHARED float rapt_decode_e4m3(const void *row, int i) {
    const uint8_t bits = ((const uint8_t *)row)[i];
    return (bits & 0x7f) == 0x7f ? NAN
                                 : 256 * rapt_widen_half((uint16_t)((bits & 0x80) << 8 | (bits & 0x7f) << 7));
}

/* Rounds to nearest even, and saturates. */
RAPT_SHARED void rapt_encode_e4m3(void *row, int i, float x) {
    const uint32_t sign = (rapt_to_bits(x) >> 24) & 0x80, size = rapt_to_bits(x) & 0x7fffffff;
    uint32_t code = (size - (120u << 23) + 0x7ffff + ((size >> 20) & 1)) >> 20;
    if (size >= 0x43e00000)
        code = size > 0x7f800000 ? 0x7f : 0x7e;
    else if (size < 0x3c800000) /* subnormal: the floats next to 2^14 have its spacing, 2^-9 */
        code = rapt_to_bits(fabsf(x) + 0x1p14f) - rapt_to_bits(0x1p14f);
    ((uint8_t *)row)[i] = (uint8_t)(sign | code);
}

/* ---- The description ---- */

/* Without a descale or scales. */
static inline rapt_kv rapt_kv_of(rapt_view rows) {
    rapt_kv kv = {rows, {8 * rapt_dtype_bytes(rows.dtype)}};
#define RAPT_DESCRIBE(name, DTYPE, BITS, LARGEST, FEATURE)                                                     \
    if (rows.dtype == (DTYPE))                                                                                 \
        kv.format.bits = (BITS), kv.format.largest = (LARGEST), kv.format.is_quantised = true;
    RAPT_FORMATS(RAPT_DESCRIBE)
    return kv;
}

/* 0 unless the type is quantised. */
static inline uint64_t rapt_format_feature(int dtype) {
#define RAPT_FEATURE_IF(name, DTYPE, bits, largest, FEATURE) | (dtype == (DTYPE) ? (uint64_t)(FEATURE) : 0)
    return 0 RAPT_FORMATS(RAPT_FEATURE_IF);
}

/* The first type that has one of these features, or `otherwise`. */
static inline int rapt_type_with(uint64_t features, int otherwise) {
#define RAPT_TYPE_IF(name, DTYPE, bits, largest, FEATURE) features &(FEATURE) ? (DTYPE):
    return RAPT_FORMATS(RAPT_TYPE_IF) otherwise;
}

/* Of queries or new rows. */
RAPT_SHARED bool rapt_is_quantised(const rapt_view *view) {
    return view->dtype == RAPT_QUANTISED_QUERIES;
}

RAPT_SHARED int rapt_row_bytes(const rapt_kv *kv, int channels) {
    return channels * kv->format.bits >> 3;
}

/* ---- Reading ---- */

/* Element i of a row of any type, before any scale. */
RAPT_SHARED float rapt_decode(const void *row, int dtype, int i) {
#define RAPT_DECODE_AS(name, DTYPE, ...)                                                                       \
    if (dtype == (DTYPE))                                                                                      \
        return rapt_decode_##name(row, i);
    RAPT_FORMATS(RAPT_DECODE_AS)
    return rapt_load(row, dtype, i);
}

/* The scale of a channel, among those of a token and head at `row`. */
RAPT_SHARED float *rapt_scale_at(const rapt_scales *scales, char *row, int channel) {
    return (float *)(row + rapt_divide(channel, scales->by_width) * scales->step);
}

/* Channel i of a token and head, whose scales are at `scales`. The descale is the caller's to apply, once. */
RAPT_SHARED float rapt_dequantise(const rapt_kv *kv, const void *row, char *scales, int i) {
    return rapt_decode(row, kv->rows.dtype, i) *
           (kv->scales.width ? *rapt_scale_at(&kv->scales, scales, i) : 1);
}

/* ---- Writing ---- */

RAPT_SHARED void rapt_encode(void *row, int dtype, int i, float x) {
#define RAPT_ENCODE_AS(name, DTYPE, ...)                                                                       \
    if (dtype == (DTYPE))                                                                                      \
        rapt_encode_##name(row, i, x);                                                                         \
    else
    RAPT_FORMATS(RAPT_ENCODE_AS) rapt_store(row, dtype, i, x);
}

/* What a group's elements are divided by before they are encoded, given their largest magnitude. The caller
 * with the group's first channel stores its scale, among those at `scales`. */
RAPT_SHARED float rapt_quantise_group(const rapt_kv *kv, char *scales, int channel, bool is_first,
                                      float largest) {
    const float scale = largest / kv->format.largest;
    if (is_first)
        *rapt_scale_at(&kv->scales, scales, channel) = scale;
    return scale > 0 ? scale : 1;
}

#endif
