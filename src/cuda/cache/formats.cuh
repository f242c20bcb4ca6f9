// The formats of plan/format.h as types, on which kernels are specialised. A kernel asks one how many bytes its
// elements take, and has it widen them to the operands of a product.
#pragma once

#include "cuda/runtime/launch.cuh"

#include <cuda_fp8.h>

template <typename Operand, int TYPE, int ELEMENT_BITS>
struct format {
    using operand = Operand;
    static constexpr int DTYPE = TYPE, BITS = ELEMENT_BITS;
    static constexpr bool IS_QUANTISED = BITS < 16;
    static constexpr uint32_t SIGNS = 0x80008000; // in a word of elements

    static constexpr __host__ METHOD int bytes(int elements) { return elements * BITS / 8; }

    // Whether some rows hold this format's codes. Queries and a latent K may not, though V does.
    DEVICE bool has_codes(const rapt_view &rows) { return IS_QUANTISED && rows.dtype == DTYPE; }
    DEVICE bool has_codes(const rapt_kv &kv) { return IS_QUANTISED && kv.format.is_quantised; }

    // The lower or the upper two codes of a word, exactly, as a pair of operands.
    DEVICE uint32_t widen(uint32_t word, bool = false) { return word; }
};

struct f16 : format<__half, RAPT_FLOAT16, 16> {};
struct bf16 : format<__nv_bfloat16, RAPT_BFLOAT16, 16> {};

struct e4m3 : format<__half, RAPT_FLOAT8_E4M3, 8> {
    static constexpr float MAX_FACTOR = 128; // times any code is within half's range
    static constexpr uint32_t SIGNS = 0x80808080;

    DEVICE uint32_t widen(uint32_t word, bool upper = false) {
        __nv_fp8x2_storage_t low, high; // unlike a shift, this way of picking them is free
        asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
        const __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(upper ? high : low, __NV_E4M3);
        uint32_t bits;
        memcpy(&bits, &pair, sizeof bits);
        return bits;
    }

    // Two codes, as rapt_encode() gives them.
    DEVICE uint32_t narrow(float low, float high) {
        return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
    }

    DEVICE bool are_zeros(uint4 codes) { return !((codes.x | codes.y | codes.z | codes.w) & ~SIGNS); }
};

using quantised_queries = e4m3;
static_assert(quantised_queries::DTYPE == RAPT_QUANTISED_QUERIES);

// rapt_encode() for four elements of a row without scales, which are divided by `scale`.
DEVICE uint32_t encode_quad(float4 x, float scale) {
    return e4m3::narrow(x.x / scale, x.y / scale) | e4m3::narrow(x.z / scale, x.w / scale) << 16;
}

// The same for its index-th eight.
DEVICE void encode_octet(char *row, int index, const octet &x, float scale) {
    ((uint2 *)row)[index] = {encode_quad({x.x[0], x.x[1], x.x[2], x.x[3]}, scale),
                             encode_quad({x.x[4], x.x[5], x.x[6], x.x[7]}, scale)};
}

// Calls Launcher<F, D>::run, for the format of this type and the first of the head sizes that holds `dim`.
template <template <typename, int> class Launcher, int D, int... LARGER, typename Params>
static cudaError_t specialise(int dtype, int dim, const Params &a, const launch_site &site) {
    if constexpr (sizeof...(LARGER) > 0) {
        if (dim > D)
            return specialise<Launcher, LARGER...>(dtype, dim, a, site);
    }
#define RAPT_RUN_IF(name, ...) dtype == name::DTYPE ? Launcher<name, D>::run(a, site):
    return RAPT_RUN_IF(e4m3, ) RAPT_RUN_IF(f16, ) Launcher<bf16, D>::run(a, site);
}
