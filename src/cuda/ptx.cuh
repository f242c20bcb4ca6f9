// All inline PTX. A shared-memory address is a 32-bit offset in that window.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <stdint.h>

#define METHOD __device__ __forceinline__
#define DEVICE static METHOD

constexpr unsigned FULL_WARP = 0xffffffffu;

template <typename T>
constexpr bool is_half = false;
template <>
inline constexpr bool is_half<__half> = true;

// A kernel with many short phases in one loop defines the macro. The compiler then works out each phase's
// addresses when they are needed, and does not hold them all in registers.
DEVICE int lane_id() {
#ifdef RAPT_OPAQUE_LANES
    unsigned thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return (int)(thread % 32);
#else
    return (int)threadIdx.x % 32;
#endif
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

// The same for a value that the whole warp shares.
DEVICE int recomputed_uniform(int x) {
    return __shfl_sync(FULL_WARP, x, 0);
}

// The sum over this lane and the lower ones.
template <typename Integer>
DEVICE Integer running_sum(Integer x) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const Integer other = __shfl_up_sync(FULL_WARP, x, distance);
        x += lane_id() >= distance ? other : 0;
    }
    return x;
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

template <typename T>
DEVICE float2 unpack(uint32_t pair) {
    if constexpr (is_half<T>)
        return {__half2float(__ushort_as_half(pair & 0xffff)), __half2float(__ushort_as_half(pair >> 16))};
    else
        return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

// The lower two bytes, as two halves.
DEVICE uint32_t widen_fp8(uint32_t bytes) {
    const __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2((__nv_fp8x2_storage_t)bytes, __NV_E4M3);
    uint32_t bits;
    memcpy(&bits, &pair, sizeof bits);
    return bits;
}

DEVICE uint32_t pack_fp8(float low, float high) {
    return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}

// Loads 4 bytes into `low`, 8 into both, or nothing, without a branch and without using the result.
DEVICE void load_words(int &low, int &high, const void *from, int bytes) {
#ifdef RAPT_INDICES_BYPASS_L1
#define RAPT_LOAD "ld.global.cg.b32"
#else
#define RAPT_LOAD "ld.global.b32"
#endif
    asm volatile("{\n.reg .pred any, both;\nsetp.ne.s32 any, %3, 0;\nsetp.eq.s32 both, %3, 8;\n"
                 "@any " RAPT_LOAD " %0, [%2];\n@both " RAPT_LOAD " %1, [%2 + 4];\n}"
                 : "+r"(low), "+r"(high)
                 : "l"(from), "r"(bytes)
                 : "memory");
#undef RAPT_LOAD
}

DEVICE int64_t join_words(int low, int high, int bytes) {
    return bytes == 8 ? (int64_t)((uint64_t)high << 32 | (unsigned)low) : low;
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

// Counts `count` of `expected` arrivals. The last one gets true, sees what the others wrote before they
// arrived, and leaves the counter at 0.
DEVICE bool arrive_last(unsigned *counter, int count, int expected) {
    unsigned before;
    asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(counter), "r"(count)
                 : "memory");
    if (before + count != (unsigned)expected)
        return false;
    *counter = 0;
    return true;
}

// ---- Asynchronous copies ----

// 16 bytes; or 16 zeros, without touching `from`.
DEVICE void copy_async(uint32_t to, const void *from, bool read) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(read ? 16 : 0)
                 : "memory");
}

DEVICE void copy_async_unless(bool skip, uint32_t to, const void *from, bool read) {
    asm volatile("{\n.reg .pred go;\nsetp.eq.u32 go, %3, 0;\n@go cp.async.cg.shared.global.L2::128B [%0], "
                 "[%1], 16, %2;\n}" ::"r"(to),
                 "l"(from), "r"(read ? 16 : 0), "r"((int)skip)
                 : "memory");
}

// The same as copy_async() for 8 bytes.
DEVICE void copy_async_half(uint32_t to, const void *from, bool read) {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(read ? 8 : 0)
                 : "memory");
}

DEVICE void copy_word_async(uint32_t to, const void *from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(from) : "memory");
}

// Into L2.
DEVICE void prefetch_row(const void *row, int bytes) {
#pragma unroll 1
    for (int at = 0; at < bytes; at += 128)
        asm volatile("prefetch.global.L2 [%0];" ::"l"((const char *)row + at));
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

// An 8x8 matrix of which lane l holds columns 2 (l % 4) and the next of row l / 4.
DEVICE uint32_t transpose_matrix(uint32_t pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

DEVICE void store_shared(uint32_t address, uint32_t value) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

DEVICE void store_shared(uint32_t address, uint2 x) {
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(x.x), "r"(x.y) : "memory");
}

DEVICE void store_shared(uint32_t address, uint4 x) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x.x), "r"(x.y), "r"(x.z),
                 "r"(x.w)
                 : "memory");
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

// ---- Hopper: barriers in shared memory ----

DEVICE void init_barrier(uint64_t *barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
                 : "memory");
}

DEVICE void arrive(uint64_t *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// The phase also waits for this many bytes of bulk copies.
DEVICE void arrive_expecting(uint64_t *barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
                 "r"(bytes)
                 : "memory");
}

// The phase also waits for this thread's copy_async() calls so far.
DEVICE void expect_copies(uint64_t *barrier) {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Until the phase of this parity has ended. On a new barrier, parity 1 passes at once.
DEVICE void wait(uint64_t *barrier, unsigned parity) {
    asm volatile("{\n.reg .pred done;\nagain:\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again;\n}" ::"r"(shared_address(barrier)),
                 "r"(parity)
                 : "memory");
}

// Numbered barriers, for some of a block's warps; 0 is __syncthreads().
DEVICE void sync_named(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE bool sync_named_or(int id, int threads, bool mine) {
    int any;
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.s32 p, %3, 0;\nbar.red.or.pred p, %1, %2, p;\nselp.s32 %0, 1, 0, p;\n}"
        : "=r"(any)
        : "r"(id), "r"(threads), "r"((int)mine)
        : "memory");
    return any;
}
DEVICE void arrive_named(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Orders the ordinary accesses to shared memory that this thread made or waited for before later ones by TMA or
// wgmma.
DEVICE void fence_async_proxy() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <int COUNT>
DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// ---- Hopper: clusters ----

// The cluster's barrier, in two halves. Those who wait see this thread's init_barrier(), and no other write.
DEVICE void arrive_in_cluster() {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

DEVICE void wait_for_cluster() {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// Stores to the same place in the shared memory of the cluster's block `rank`, and counts the bytes on that
// block's barrier.
DEVICE void send_to_block(unsigned rank, float4 *place, float4 x, uint64_t *barrier) {
#if __CUDA_ARCH__ >= 900
    asm volatile("{\n.reg .b32 to, count;\nmapa.shared::cluster.u32 to, %0, %2;\n"
                 "mapa.shared::cluster.u32 count, %1, %2;\n"
                 "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, "
                 "[count];\n}" ::"r"(shared_address(place)),
                 "r"(shared_address(barrier)), "r"(rank), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
                 : "memory");
#endif
}

// Waits for `bytes` from send_to_block(), on a new barrier for one arrival. The block's thread 0 must take
// part.
DEVICE void receive(uint64_t *barrier, int bytes) {
#if __CUDA_ARCH__ >= 900
    if (threadIdx.x == 0)
        arrive_expecting(barrier, bytes);
    asm volatile("{\n.reg .pred done;\nagain:\n"
                 "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], 0;\n"
                 "@!done bra again;\n}" ::"r"(shared_address(barrier))
                 : "memory");
#endif
}

// ---- Hopper: TMA ----

DEVICE void prefetch_tensor_map(const void *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// One box of a tensor of four dimensions, innermost first. What lies outside the tensor arrives as zeros.
DEVICE void copy_box(uint32_t to, const void *map, uint64_t *barrier, int x, int y, int z, int w) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, "
                 "%4, %5, %6}], [%2];" ::"r"(to),
                 "l"(map), "r"(shared_address(barrier)), "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
}

// The same for five dimensions, from the start of the first three.
DEVICE void copy_box(uint32_t to, const void *map, uint64_t *barrier, int fourth, int fifth) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, "
                 "0, 0, %3, %4}], [%2];" ::"r"(to),
                 "l"(map), "r"(shared_address(barrier)), "r"(fourth), "r"(fifth)
                 : "memory");
}

// ---- Hopper: tensor cores, one warpgroup ----

// An operand made of 1024-aligned blocks of 8 rows by one panel, swizzled as in tile.cuh. The blocks are
// `group_bytes` apart downwards, and `panel_bytes` across, which matters only to a transposed operand.
struct matrix {
    uint32_t low, high;

    __device__ matrix(uint32_t address, int group_bytes = 1024, int panel_bytes = 0)
        : low((address & 0x3ffff) >> 4 | (uint32_t)panel_bytes << 12),
          high(1u << 30 | (uint32_t)group_bytes >> 4) {}

    __device__ uint64_t at(uint32_t bytes) const { return (uint64_t)high << 32 | (low + (bytes >> 4)); }
};

DEVICE void begin_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
DEVICE void commit_products() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int PENDING>
DEVICE void wait_for_products() {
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
#define RAPT_C16(n) RAPT_C8(n), RAPT_C8((n) + 1)
#define RAPT_C64 RAPT_C16(0), RAPT_C16(2), RAPT_C16(4), RAPT_C16(6)
#define RAPT_C80 RAPT_C64, RAPT_C16(8)
#define RAPT_C128 RAPT_C80, RAPT_C16(10), RAPT_C16(12), RAPT_C16(14)
#define RAPT_R64 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                 "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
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
template <typename T, int N, bool ADD>
DEVICE void wgmma(float (*c)[4], uint64_t a, uint64_t b) {
    static_assert(N == 64 || N == 80 || N == 128);
    RAPT_WGMMA(64, "%32, %33, %34, 1, 1, 0, 0", "l"(a), "l"(b), "n"((int)ADD));
    RAPT_WGMMA(80, "%40, %41, %42, 1, 1, 0, 0", "l"(a), "l"(b), "n"((int)ADD));
    RAPT_WGMMA(128, "%64, %65, %66, 1, 1, 0, 0", "l"(a), "l"(b), "n"((int)ADD));
}

// The same with a in registers. If TRANSPOSED, b is stored as [16 x N].
template <typename T, int N, bool ADD, bool TRANSPOSED>
DEVICE void wgmma(float (*c)[4], const uint32_t (&a)[4], uint64_t b) {
    static_assert(N == 64 || N == 128);
#define RAPT_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)ADD), "n"((int)TRANSPOSED)
    RAPT_WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", RAPT_INPUTS);
    RAPT_WGMMA(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", RAPT_INPUTS);
}
// clang-format on
