// All inline PTX. A shared-memory address is a 32-bit offset in that window.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

#define DEVICE static __device__ __forceinline__

constexpr unsigned FULL_WARP = 0xffffffffu;

template <typename T>
constexpr bool is_half = false;
template <>
inline constexpr bool is_half<__half> = true;

DEVICE int lane_id() {
    return (int)threadIdx.x % 32;
}

// Through a shuffle, which tells the compiler that the whole warp has the same value.
DEVICE int warp_id() {
    return __shfl_sync(FULL_WARP, (int)threadIdx.x / 32, 0);
}

// The same value, but the compiler cannot tell. What is derived from it is recomputed where it is used, and is
// not held in registers through a loop that has none to spare.
DEVICE int recomputed(int x) {
    return __shfl_sync(FULL_WARP, x, lane_id());
}

DEVICE uint32_t shared_address(const void *pointer) {
    return (uint32_t)__cvta_generic_to_shared(pointer);
}

DEVICE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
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

// ---- Order between kernels and between blocks ----

// A kernel may start before the one ahead of it in the stream has ended, and must touch no memory until here.
DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// How a kernel begins: it waits for the one ahead, then lets the one behind be placed on the GPU.
DEVICE void take_turn() {
    wait_for_previous_kernel();
    let_next_kernel_start();
}

// Counts one of `expected` arrivals. The last one gets true, sees what the others wrote before they arrived,
// and leaves the counter at 0.
DEVICE bool arrive_last(unsigned *counter, int expected) {
    unsigned before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(expected - 1)
                 : "memory");
    return before == (unsigned)expected - 1;
}

// ---- Asynchronous copies ----

// 16 bytes, or 16 zeros without touching `from`.
DEVICE void copy_async(uint32_t to, const void *from, bool read) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(read ? 16 : 0)
                 : "memory");
}

DEVICE void commit_copies() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING>
DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// ---- Tensor cores, one warp ----

// Four 8x8 matrices; lane l gives the address of row l % 8 of matrix l / 8.
DEVICE void load_matrices(uint32_t (&m)[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&m)[4], uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
}

DEVICE void store_shared(uint32_t address, uint32_t value) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

DEVICE uint4 load_shared(uint32_t address) {
    uint4 x;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(address)
                 : "memory");
    return x;
}

// c[16 x 8] += a[16 x 16] b[16 x 8]. Lane l holds c's columns 2 (l % 4) and the next, in row l / 4 (c[0], c[1])
// and in row l / 4 + 8 (c[2], c[3]).
template <typename T>
DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define RAPT_MMA(type)                                                                                         \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "     \
        "{%8, %9}, {%0, %1, %2, %3};"                                                                          \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (is_half<T>)
        RAPT_MMA("f16");
    else
        RAPT_MMA("bf16");
#undef RAPT_MMA
}
