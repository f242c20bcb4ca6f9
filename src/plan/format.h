/* How a cache stores its elements: the table of quantised formats, the quantiser and the dequantiser.
 * Validation, routes and kernels ask a rapt_kv's format, and name none. */
#ifndef RAPT_PLAN_FORMAT_H
#define RAPT_PLAN_FORMAT_H

#include "plan/element.h"

#define RAPT_BYTE_SCALES (RAPT_TYPE(RAPT_FLOAT8_E4M3) | RAPT_TYPE(RAPT_FLOAT8_E8M0))

/* X(name, dtype, bits, the largest code, the feature of a cache in it, the types of its scales, its rules). A
 * row stands for rapt_decode_<name> and rapt_code_<name> below, for load_<name> in cpu/simd/elements.h, and for
 * a type in cuda/cache/unpack.cuh. */
#define RAPT_FORMATS(X)                                                                                        \
    X(e4m3, RAPT_FLOAT8_E4M3, 8, 448, RAPT_FEATURE_FP8_CACHE,                                                  \
      RAPT_TYPE(RAPT_FLOAT32) | RAPT_TYPE(RAPT_FLOAT8_E8M0), RAPT_MAY_DESCALE)                                 \
    X(int8, RAPT_INT8, 8, 127, RAPT_FEATURE_INT8_CACHE, RAPT_TYPE(RAPT_FLOAT32),                               \
      RAPT_NEEDS_SCALES | RAPT_ROTATED)                                                                        \
    X(int4b, RAPT_UINT8, 4, 7.5f, RAPT_FEATURE_INT4_CACHE, RAPT_TYPE(RAPT_FLOAT32),                            \
      RAPT_NEEDS_SCALES | RAPT_ROTATED | RAPT_FITS_SCALES)                                                     \
    X(e2m1, RAPT_FLOAT4_E2M1X2, 4, 6, RAPT_FEATURE_FP4_CACHE, RAPT_BYTE_SCALES,                                \
      RAPT_NEEDS_SCALES | RAPT_MAY_DESCALE)

enum {
    RAPT_NEEDS_SCALES = 1,
    RAPT_MAY_DESCALE = 2, /* in place of scales, or beside those that it needs */
    RAPT_ROTATED = 4,
    RAPT_FITS_SCALES = 8 /* the writer tries several; see quantise.h */
};

#define RAPT_FORMAT_TYPE(name, DTYPE, ...) | RAPT_TYPE(DTYPE)
#define RAPT_FORMAT_FEATURE(name, DTYPE, bits, largest, FEATURE, ...) | (FEATURE)
#define RAPT_QUANTISED_TYPES (0 RAPT_FORMATS(RAPT_FORMAT_TYPE))
#define RAPT_UNROTATED_TYPE(name, DTYPE, bits, largest, feature, scales, RULES)                                \
    | ((RULES) & RAPT_ROTATED ? 0 : RAPT_TYPE(DTYPE))
#define RAPT_UNROTATED_TYPES (0 RAPT_FORMATS(RAPT_UNROTATED_TYPE))
#define RAPT_QUANTISED_FEATURES (0 RAPT_FORMATS(RAPT_FORMAT_FEATURE))
/* All but FP8 with float32 scales or none. */
#define RAPT_SMALL_CACHES                                                                                      \
    ((RAPT_QUANTISED_FEATURES & ~(uint64_t)RAPT_FEATURE_FP8_CACHE) | RAPT_FEATURE_BYTE_SCALES)
#define RAPT_CACHE_TYPES (RAPT_FLOAT_TYPES | RAPT_QUANTISED_TYPES)

/* Queries may have this one of the formats too. Their cache then has it as well. */
#define RAPT_QUANTISED_QUERIES RAPT_FLOAT8_E4M3

enum { RAPT_DTYPES = RAPT_FLOAT8_E8M0 + 1 };

/* ---- Each format's codes ---- */

/* FP8's bits are those of a half with one exponent bit less. */
RAPT_SHARED float rapt_decode_e4m3(const void *row, int i) {
    const uint8_t bits = ((const uint8_t *)row)[i];
    return (bits & 0x7f) == 0x7f ? NAN
                                 : 256 * rapt_widen_half((uint16_t)((bits & 0x80) << 8 | (bits & 0x7f) << 7));
}

/* The nearest code; of two the even one. They all saturate, and only this one has a NaN. */
RAPT_SHARED unsigned rapt_code_e4m3(float x) {
    const uint32_t sign = (rapt_to_bits(x) >> 24) & 0x80, size = rapt_to_bits(x) & 0x7fffffff;
    uint32_t code = (size - (120u << 23) + 0x7ffff + ((size >> 20) & 1)) >> 20;
    if (size >= 0x43e00000)
        code = size > 0x7f800000 ? 0x7f : 0x7e;
    else if (size < 0x3c800000) /* subnormal: the floats next to 2^14 have its spacing, 2^-9 */
        code = rapt_to_bits(fabsf(x) + 0x1p14f) - rapt_to_bits(0x1p14f);
    return sign | code;
}

/* For a magnitude below 2^22. */
RAPT_SHARED int rapt_nearest(float x) {
    return (int)(rapt_to_bits(x + 0x1.8p23f) - rapt_to_bits(0x1.8p23f));
}

/* NaN gives `low`. */
RAPT_SHARED float rapt_clamp(float x, float low, float high) {
    x = x > low ? x : low;
    return x < high ? x : high;
}

RAPT_SHARED unsigned rapt_nibble(const void *row, int i) {
    return ((const uint8_t *)row)[i >> 1] >> 4 * (i & 1) & 15;
}

RAPT_SHARED float rapt_decode_int8(const void *row, int i) {
    return ((const int8_t *)row)[i];
}

RAPT_SHARED unsigned rapt_code_int8(float x) {
    return (unsigned)rapt_nearest(rapt_clamp(x, -127, 127)) & 0xff;
}

RAPT_SHARED float rapt_decode_int4b(const void *row, int i) {
    return (float)rapt_nibble(row, i) - 7.5f;
}

RAPT_SHARED unsigned rapt_code_int4b(float x) {
    return (unsigned)rapt_nearest(rapt_clamp(x + 7.5f, 0, 15));
}

/* Its bits too are those of a half with fewer exponent bits. */
RAPT_SHARED float rapt_decode_e2m1(const void *row, int i) {
    const unsigned bits = rapt_nibble(row, i);
    return 0x1p14f * rapt_widen_half((uint16_t)((bits & 8) << 12 | (bits & 7) << 9));
}

RAPT_SHARED unsigned rapt_code_e2m1(float x) {
    const float size = rapt_clamp(fabsf(x), 0, 6);
    const int code = size < 2   ? rapt_nearest(2 * size)
                     : size < 4 ? rapt_nearest(size) + 2
                                : rapt_nearest(size / 2) + 4;
    return (rapt_to_bits(x) >> 28 & 8) | (unsigned)code;
}

RAPT_SHARED float rapt_decode_e8m0(uint32_t bits) {
    return rapt_from_bits(bits == 0xff ? 0x7fc00000 : bits ? bits << 23 : 0x00400000);
}

/* ---- The description ---- */

/* Without a descale or scales. */
RAPT_SHARED rapt_kv rapt_kv_of(rapt_view rows) {
    rapt_kv kv = {rows, {8 * rapt_dtype_bytes(rows.dtype)}};
#define RAPT_DESCRIBE(name, DTYPE, BITS, LARGEST, ...)                                                         \
    if (rows.dtype == (DTYPE))                                                                                 \
        kv.format.bits = (BITS), kv.format.largest = (LARGEST), kv.format.is_quantised = true;
    RAPT_FORMATS(RAPT_DESCRIBE)
    return kv;
}

/* 0 unless the type is quantised. */
static inline uint64_t rapt_format_feature(int dtype) {
#define RAPT_FEATURE_IF(name, DTYPE, bits, largest, FEATURE, ...) | (dtype == (DTYPE) ? (uint64_t)(FEATURE) : 0)
    return 0 RAPT_FORMATS(RAPT_FEATURE_IF);
}

RAPT_SHARED bool rapt_format_has(int64_t dtype, int rule) {
#define RAPT_RULES_IF(name, DTYPE, bits, largest, feature, scales, RULES) | (dtype == (DTYPE) ? (RULES) : 0)
    return (0 RAPT_FORMATS(RAPT_RULES_IF)) & rule;
}

static inline unsigned rapt_scale_types(int dtype) {
#define RAPT_SCALES_IF(name, DTYPE, bits, largest, feature, SCALES, ...) | (dtype == (DTYPE) ? (SCALES) : 0)
    return 0 RAPT_FORMATS(RAPT_SCALES_IF);
}

/* In an element of a tensor of that type. */
static inline int rapt_channels_in(int64_t dtype) {
#define RAPT_CHANNELS_IF(name, DTYPE, BITS, ...) | (dtype == (DTYPE) && (BITS) < 8 ? 8 / (BITS) : 0)
    const int channels = 0 RAPT_FORMATS(RAPT_CHANNELS_IF);
    return channels ? channels : 1;
}

/* The first type that has one of these features, or `otherwise`. */
static inline int rapt_type_with(uint64_t features, int otherwise) {
#define RAPT_TYPE_IF(name, DTYPE, bits, largest, FEATURE, ...) features &(FEATURE) ? (DTYPE):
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

/* Where the scale of a channel is, among those of a token and head at `row`. */
RAPT_SHARED void *rapt_scale_at(const rapt_scales *scales, char *row, int channel) {
    return row + rapt_divide(channel, scales->by_width) * scales->step;
}

RAPT_SHARED float rapt_decode_scale(const void *at, int dtype) {
    return dtype == RAPT_FLOAT32       ? *(const float *)at
           : dtype == RAPT_FLOAT8_E8M0 ? rapt_decode_e8m0(*(const uint8_t *)at)
                                       : rapt_decode_e4m3(at, 0);
}

RAPT_SHARED float rapt_scale_of(const rapt_scales *scales, char *row, int channel) {
    return scales->width ? rapt_decode_scale(rapt_scale_at(scales, row, channel), scales->rows.dtype) : 1;
}

/* Channel i of a token and head, as it is rotated, whose scales are at `scales`. The descale is the caller's to
 * apply, once. */
RAPT_SHARED float rapt_dequantise(const rapt_kv *kv, const void *row, char *scales, int i) {
    return rapt_decode(row, kv->rows.dtype, i) * rapt_scale_of(&kv->scales, scales, i);
}

/* ---- Writing ---- */

RAPT_SHARED unsigned rapt_code(int dtype, float x) {
#define RAPT_CODE_IF(name, DTYPE, ...) dtype == (DTYPE) ? rapt_code_##name(x):
    return RAPT_FORMATS(RAPT_CODE_IF) 0;
}

/* For the types that need no scales. */
RAPT_SHARED void rapt_encode(void *row, int dtype, int i, float x) {
    if (dtype == RAPT_QUANTISED_QUERIES)
        ((uint8_t *)row)[i] = (uint8_t)rapt_code(RAPT_QUANTISED_QUERIES, x);
    else
        rapt_store(row, dtype, i, x);
}

/* The same for reading. */
RAPT_SHARED float rapt_decode_unscaled(const void *row, int dtype, int i) {
    return dtype == RAPT_QUANTISED_QUERIES ? rapt_decode(row, RAPT_QUANTISED_QUERIES, i)
                                           : rapt_load(row, dtype, i);
}

#endif
