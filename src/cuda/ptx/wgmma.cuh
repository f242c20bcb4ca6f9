// Hopper's tensor cores, for one warpgroup.
#pragma once

#include "cuda/ptx/warp.cuh"

// For a kernel that is built for other GPUs too.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool HAS_WGMMA = true;
#else
constexpr bool HAS_WGMMA = false;
#endif

template <int COUNT>
DEVICE void setmaxnreg_dec() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void setmaxnreg_inc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// An operand made of 1024-aligned blocks of 8 rows by one panel, swizzled as in tile.cuh. The blocks are
// `group_bytes` apart downwards, and `panel_bytes` across, which matters only to a transposed operand.
struct smem_descriptor {
    uint32_t low, high;

    __device__ smem_descriptor(uint32_t address, int group_bytes = 1024, int panel_bytes = 0)
        : low((address & 0x3ffff) >> 4 | (uint32_t)panel_bytes << 12),
          high(1u << 30 | (uint32_t)group_bytes >> 4) {}

    __device__ uint64_t at(uint32_t bytes) const { return (uint64_t)high << 32 | (low + (bytes >> 4)); }
};

DEVICE void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
DEVICE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler does not know that wgmma uses its registers until the wait. This keeps it from moving their
// other uses across this point.
template <int N>
DEVICE void pin(float (&x)[N][4]) {
#pragma unroll
    for (int i = 0; i < 4 * N; i++)
        asm volatile("" : "+f"(x[i / 4][i % 4])::"memory");
}

template <int N>
DEVICE void pin(uint32_t (&x)[N][4]) {
#pragma unroll
    for (int i = 0; i < 4 * N; i++)
        asm volatile("" : "+r"(x[i / 4][i % 4])::"memory");
}

// clang-format off
#define RAPT_C8(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])
#define RAPT_C8_TWICE(n) RAPT_C8(n), RAPT_C8((n) + 1)
#define RAPT_C16 RAPT_C8_TWICE(0)
#define RAPT_C32 RAPT_C16, RAPT_C8_TWICE(2)
#define RAPT_C64 RAPT_C32, RAPT_C8_TWICE(4), RAPT_C8_TWICE(6)
#define RAPT_C80 RAPT_C64, RAPT_C8_TWICE(8)
#define RAPT_C128 RAPT_C80, RAPT_C8_TWICE(10), RAPT_C8_TWICE(12), RAPT_C8_TWICE(14)
#define RAPT_R16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define RAPT_R32 RAPT_R16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define RAPT_R64 RAPT_R32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define RAPT_R80 RAPT_R64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define RAPT_R128 RAPT_R80 ", %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, " \
                  "%52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define RAPT_WGMMA_AS(type, n, operands, ...)                                                            \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" RAPT_R##n "}, " operands ";" \
                 : RAPT_C##n : __VA_ARGS__)
#define RAPT_WGMMA(n, ...)                                                                               \
    if constexpr (N == (n) && is_half<T>) RAPT_WGMMA_AS("f16", n, __VA_ARGS__);                          \
    if constexpr (N == (n) && !is_half<T>) RAPT_WGMMA_AS("bf16", n, __VA_ARGS__)

// c[64 x N] = a[64 x 16] b[N x 16]^T, plus c if ADD. Each warp holds 16 rows of c, as mma() lays them out.
// If TRANSPOSED, b is stored as [16 x N].
template <typename T, int N, bool ADD, bool TRANSPOSED = false>
DEVICE void wgmma(float (*c)[4], uint64_t a, uint64_t b) {
    static_assert(N == 32 || N == 64 || N == 80 || N == 128);
#define RAPT_DESCRIPTORS "l"(a), "l"(b), "n"((int)ADD), "n"((int)TRANSPOSED)
    RAPT_WGMMA(32, "%16, %17, %18, 1, 1, 0, %19", RAPT_DESCRIPTORS);
    RAPT_WGMMA(64, "%32, %33, %34, 1, 1, 0, %35", RAPT_DESCRIPTORS);
    RAPT_WGMMA(80, "%40, %41, %42, 1, 1, 0, %43", RAPT_DESCRIPTORS);
    RAPT_WGMMA(128, "%64, %65, %66, 1, 1, 0, %67", RAPT_DESCRIPTORS);
}

// The same with a in registers.
template <typename T, int N, bool ADD, bool TRANSPOSED>
DEVICE void wgmma(float (*c)[4], const uint32_t (&a)[4], uint64_t b) {
    static_assert(N == 16 || N == 64 || N == 128);
#define RAPT_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)ADD), "n"((int)TRANSPOSED)
    RAPT_WGMMA(16, "{%8, %9, %10, %11}, %12, %13, 1, 1, %14", RAPT_INPUTS);
    RAPT_WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", RAPT_INPUTS);
    RAPT_WGMMA(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", RAPT_INPUTS);
}

// c[64 x N] = a[64 x 32] b[N x 32]^T in FP8, plus c if ADD. Its sums keep about 14 bits.
template <int N, bool ADD>
DEVICE void wgmma_fp8(float (*c)[4], const uint32_t (&a)[4], uint64_t b) {
    static_assert(N == 64 || N == 128);
#define RAPT_WGMMA_FP8(n, operands)                                                                      \
    if constexpr (N == (n))                                                                              \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" RAPT_R##n "}, " operands ", 1, 1;" \
                     : RAPT_C##n : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)ADD))
    RAPT_WGMMA_FP8(64, "{%32, %33, %34, %35}, %36, %37");
    RAPT_WGMMA_FP8(128, "{%64, %65, %66, %67}, %68, %69");
}

// The same with a in shared memory.
template <int N, bool ADD>
DEVICE void wgmma_fp8(float (*c)[4], uint64_t a, uint64_t b) {
    static_assert(N == 64 || N == 128);
#define RAPT_WGMMA_FP8_SHARED(n, operands)                                                               \
    if constexpr (N == (n))                                                                              \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" RAPT_R##n "}, " operands ", 1, 1;" \
                     : RAPT_C##n : "l"(a), "l"(b), "n"((int)ADD))
    RAPT_WGMMA_FP8_SHARED(64, "%32, %33, %34");
    RAPT_WGMMA_FP8_SHARED(128, "%64, %65, %66");
}
// clang-format on
