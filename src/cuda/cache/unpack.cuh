// From any format to operands in bfloat16, exactly, in registers.
//
// A code's bits are masked into the bottom of an operand, where they are a subnormal number, and one
// multiply-add brings that to the code over CODE_UNIT. Since bfloat16 has float's range, weights can then carry
// any scale.
//
// unpack() takes BITS / 4 words, and gives four pairs. A pair has one element from each half of a word: the
// words' elements in order, as they lie in their halves.
#pragma once

#include "cuda/cache/formats.cuh"

constexpr float CODE_UNIT = 256;

constexpr __host__ METHOD uint32_t bfloat_powers(int exponent) {
    return (uint32_t)(127 + exponent) * 0x00800080u;
}

DEVICE uint32_t fma_bfloats(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

template <int TYPE, int ELEMENT_BITS, typename Operand = __nv_bfloat16>
struct unpacker : format<Operand, TYPE, ELEMENT_BITS> {
    // Whether the operands take in the scales, one for each 16 channels; `by` is then operand_scales() of each
    // half's.
    static constexpr bool HOLDS_SCALES = false;
    static constexpr int SCALE_DTYPE = RAPT_FLOAT32;

    DEVICE void unpack(uint32_t (&pairs)[4], const uint32_t *words, uint32_t) {
        memcpy(pairs, words, sizeof pairs);
    }

    // Marks the NaNs of the word that unpack() loses, for has_lost_nans().
    DEVICE uint32_t lost_nans(uint32_t) { return 0; }
};

struct from_f16 : unpacker<RAPT_FLOAT16, 16, __half> {};
struct from_bf16 : unpacker<RAPT_BFLOAT16, 16> {};

struct from_int4b : unpacker<RAPT_UINT8, 4> {
    static constexpr uint32_t OFFSETS = 0xbcf0bcf0; // -7.5 / CODE_UNIT

    DEVICE void unpack(uint32_t (&pairs)[4], const uint32_t *words, uint32_t) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = fma_bfloats(words[0] >> i / 2 * 8 & 0x000f000fu << i % 2 * 4,
                                   bfloat_powers(125 - i % 2 * 4), OFFSETS);
    }
};

struct from_int8 : unpacker<RAPT_INT8, 8> {
    static constexpr uint32_t OFFSETS = 0xbf00bf00; // -128 / CODE_UNIT

    DEVICE void unpack(uint32_t (&pairs)[4], const uint32_t *words, uint32_t) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t biased; // (word & mask) ^ signs, which the compiler would make two instructions
            asm("lop3.b32 %0, %1, 0x00ff00ff, 0x00800080, 0x6a;"
                : "=r"(biased)
                : "r"(words[i / 2] >> i % 2 * 8));
            pairs[i] = fma_bfloats(biased, bfloat_powers(125), OFFSETS);
        }
    }
};

struct from_e4m3 : unpacker<RAPT_FLOAT8_E4M3, 8> {
    DEVICE void unpack(uint32_t (&pairs)[4], const uint32_t *words, uint32_t) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            uint32_t extended; // with its sign, to 16 bits
            asm("prmt.b32 %0, %1, 0, %2;" : "=r"(extended) : "r"(words[i / 2]), "r"(i % 2 ? 0xb391 : 0xa280));
            pairs[i] = multiply_pairs<__nv_bfloat16>(extended << 4 & 0x87f087f0, bfloat_powers(112));
        }
    }

    DEVICE uint32_t lost_nans(uint32_t word) { return (word & ~e4m3::SIGNS) + 0x01010101; }
};

template <bool WITH_SCALES>
struct from_fp4 : unpacker<RAPT_FLOAT4_E2M1X2, 4> {
    static constexpr bool HOLDS_SCALES = WITH_SCALES;
    static constexpr int SCALE_DTYPE = RAPT_FLOAT8_E4M3;

    // One product copies a code to where its sign belongs, and to where the rest does.
    DEVICE void unpack(uint32_t (&pairs)[4], const uint32_t *words, uint32_t by) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t spread = (words[0] >> i / 2 * 8 & 0x000f000fu << i % 2 * 4) * (0x1040 >> i % 2 * 4);
            pairs[i] =
                multiply_pairs<__nv_bfloat16>(spread & 0x81c081c0, WITH_SCALES ? by : bfloat_powers(118));
        }
    }
};
using from_e2m1 = from_fp4<false>;
using from_nvfp4 = from_fp4<true>;

DEVICE bool has_lost_nans(uint32_t marks) {
    return marks & e4m3::SIGNS;
}

DEVICE float byte_scale(int dtype, uint8_t bits) {
    return dtype == RAPT_FLOAT8_E8M0 ? rapt_decode_e8m0(bits) : unpack<__half>(e4m3::widen(bits)).x;
}

// From two scales in E4M3.
DEVICE uint32_t operand_scales(uint32_t bytes) {
    const float2 scales = unpack<__half>(e4m3::widen(bytes));
    return multiply_pairs<__nv_bfloat16>(pack<__nv_bfloat16>(scales.x, scales.y), bfloat_powers(118));
}

// ---- Eight codes in the order of their channels ----

// A scale in E8M0, twice.
DEVICE uint32_t power_pair(uint32_t byte) {
    return pack<__nv_bfloat16>(rapt_decode_e8m0(byte), rapt_decode_e8m0(byte));
}

// Two words of FP8, times a pair.
DEVICE uint4 scaled_octet(const uint32_t *words, uint32_t by) {
    const auto pair = [&](int i) {
        const float2 wide = unpack<__half>(e4m3::widen(words[i / 2], i % 2));
        return multiply_pairs<__nv_bfloat16>(pack<__nv_bfloat16>(wide.x, wide.y), by);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
}

// A word of FP4 over CODE_UNIT, times a pair: of operand_scales() if the operands HOLD those.
template <bool HOLD>
DEVICE uint4 scaled_octet(uint32_t word, uint32_t by) {
    const uint32_t swapped = (word ^ word >> 4) & 0x00f000f0,
                   evens_first = __byte_perm(word ^ swapped ^ swapped << 4, 0, 0x3120);
    uint32_t pairs[4];
    from_fp4<HOLD>::unpack(pairs, &evens_first, by);
    for (uint32_t &pair : pairs)
        pair = HOLD ? pair : multiply_pairs<__nv_bfloat16>(pair, by);
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// Calls use(an unpacker) for a type. With USUAL it is one of those that allocate_cache gives scales.
template <bool USUAL, typename Use>
DEVICE void with_unpacker(int dtype, bool holds_scales, Use use) {
    if (dtype == from_int4b::DTYPE)
        use(from_int4b{});
    else if (dtype == from_int8::DTYPE)
        use(from_int8{});
    else if (USUAL || holds_scales)
        use(from_nvfp4{});
    else if (dtype == from_e2m1::DTYPE)
        use(from_e2m1{});
    else if (dtype == from_e4m3::DTYPE)
        use(from_e4m3{});
    else if (dtype == from_bf16::DTYPE)
        use(from_bf16{});
    else
        use(from_f16{});
}
