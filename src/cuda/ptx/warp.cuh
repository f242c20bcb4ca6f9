// Lanes, warps, and conversions between types. A shared-memory address is a 32-bit offset in that window.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <float.h>
#include <stdint.h>

#define METHOD __device__ __forceinline__
#define DEVICE static METHOD

constexpr unsigned FULL_WARP = 0xffffffffu;

// Whether the code that is being compiled may use clusters and stmatrix.
#if __CUDA_ARCH__ >= 900
constexpr bool FROM_HOPPER_ON = true;
#else
constexpr bool FROM_HOPPER_ON = false;
#endif

template <typename A, typename B>
constexpr bool is_same = false;
template <typename T>
inline constexpr bool is_same<T, T> = true;
template <typename T>
constexpr bool is_half = is_same<T, __half>;

DEVICE int lane_id() {
    return (int)(threadIdx.x % 32);
}

// Through a shuffle, which tells the compiler that the whole warp has the same value. So all lanes must call
// it.
DEVICE int warp_id() {
    return __shfl_sync(FULL_WARP, (int)(threadIdx.x / 32), 0);
}

// The same value, but the compiler cannot tell. What is derived from it is recomputed where it is used, and is
// not held in registers through a loop that has none to spare.
DEVICE int recomputed(int x) {
    return __shfl_sync(FULL_WARP, x, lane_id());
}

// threadIdx.x, read anew each time to that end.
DEVICE int thread_id() {
    unsigned id;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(id));
    return (int)(id & 1023);
}

// recomputed() for a value that the whole warp shares.
DEVICE int recomputed_uniform(int x) {
    return __shfl_sync(FULL_WARP, x, 0);
}

// The lane, read anew so that nothing derived from it is held in registers.
DEVICE int fresh_lane() {
    return thread_id() % 32;
}

DEVICE int fresh_warp() {
    return recomputed_uniform(thread_id() / 32);
}

// Swaps with the lane `apart` away: the lower lane keeps both a's, and the upper both b's.
template <typename Word>
DEVICE void exchange(Word &a, Word &b, int apart, int lane = lane_id()) {
    const bool upper = lane & apart;
    const Word other = __shfl_xor_sync(FULL_WARP, upper ? a : b, apart);
    a = upper ? other : a;
    b = upper ? b : other;
}

// The warp's largest magnitude.
DEVICE float largest_of_lanes(float x) {
    return __int_as_float(__reduce_max_sync(FULL_WARP, __float_as_int(fmaxf(fabsf(x), 0))));
}

// The sum over this lane and the lower ones.
template <typename Integer>
DEVICE Integer warp_scan(Integer x) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const Integer other = __shfl_up_sync(FULL_WARP, x, distance);
        x += lane_id() >= distance ? other : 0;
    }
    return x;
}

// Of numbers from 0 to 2^50.
DEVICE int64_t warp_sum(int64_t x) {
    return (int64_t)__reduce_add_sync(FULL_WARP, (unsigned)(x >> 24)) * (1 << 24) +
           __reduce_add_sync(FULL_WARP, (unsigned)x & 0xffffff);
}

// warp_scan() over a block, with a sum for each warp in shared memory. Every thread also gets the `total`, and
// whether `flag` is set in any.
template <typename Integer>
DEVICE Integer block_scan(Integer x, Integer *sums, Integer &total, bool &flag) {
    x = warp_scan(x);
    if (lane_id() == 31)
        sums[threadIdx.x / 32] = x;
    flag = __syncthreads_or(flag); // all wait for every warp's sum
    const Integer sum = lane_id() < (int)blockDim.x / 32 ? sums[lane_id()] : 0;
    total = (Integer)warp_sum(sum);
    return x + (Integer)warp_sum(lane_id() < (int)threadIdx.x / 32 ? sum : 0);
}

DEVICE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

DEVICE void add_weighted(float4 &to, float weight, float4 x) {
    to = {fmaf(weight, x.x, to.x), fmaf(weight, x.y, to.y), fmaf(weight, x.z, to.z), fmaf(weight, x.w, to.w)};
}

template <typename T>
DEVICE uint32_t pack(float low, float high) {
    uint32_t pair;
    if constexpr (is_half<T>)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <typename T>
DEVICE float2 unpack(uint32_t pair) {
    if constexpr (is_half<T>)
        return {__half2float(__ushort_as_half(pair & 0xffff)), __half2float(__ushort_as_half(pair >> 16))};
    else
        return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

// Two numbers as a pair, and what its rounding leaves as another.
template <typename T>
DEVICE void split_pair(uint32_t &high, uint32_t &low, float first, float second) {
    high = pack<T>(first, second);
    low = pack<T>(first - unpack<T>(high).x, second - unpack<T>(high).y);
}

template <typename T>
DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
    if constexpr (is_half<T>)
        asm("mul.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    else // before Hopper there is only the multiply-add
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(0x80008000u));
    return a;
}

DEVICE uint32_t fma_halves(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

DEVICE float power_of_two(int exponent) {
    return __int_as_float((127 + exponent) << 23);
}

// The power of two that brings a magnitude to about 2^top, as far as 2^±limit does.
DEVICE float fitting_factor(float largest, int top, int limit) {
    return power_of_two(min(max(top + 127 - (__float_as_int(largest) >> 23), -limit), limit));
}

// The exponent of the factor that brings a row of bfloat16, whose largest magnitude has these bits, to 2^14.
DEVICE int shift_into_half(unsigned largest) {
    constexpr int TOP = 127 + 14;
    return TOP - max((int)largest >> 7, TOP - 126);
}

// The elements of 16 bytes of a row.
struct octet {
    float x[8];
};

DEVICE octet widen_octet(uint4 bits, bool is_bfloat) {
    const uint32_t pairs[4] = {bits.x, bits.y, bits.z, bits.w};
    octet wide;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const float2 pair = is_bfloat ? unpack<__nv_bfloat16>(pairs[i]) : unpack<__half>(pairs[i]);
        wide.x[2 * i] = pair.x, wide.x[2 * i + 1] = pair.y;
    }
    return wide;
}

DEVICE uint4 narrow_octet(const octet &wide, bool is_bfloat) {
    const auto pair = [&](int i) {
        return is_bfloat ? pack<__nv_bfloat16>(wide.x[i], wide.x[i + 1])
                         : pack<__half>(wide.x[i], wide.x[i + 1]);
    };
    return {pair(0), pair(2), pair(4), pair(6)};
}
