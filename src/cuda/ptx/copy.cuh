// Loads, stores and asynchronous copies.
#pragma once

#include "cuda/ptx/warp.cuh"

// Loads 4 bytes into `low`, 8 into both, or nothing, without a branch and without using the result.
template <bool PAST_L1 = false>
DEVICE void load_words(int &low, int &high, const void *from, int bytes) {
#define RAPT_LOAD_WORDS(load)                                                                                  \
    asm volatile("{\n.reg .pred any, both;\nsetp.ne.s32 any, %3, 0;\nsetp.eq.s32 both, %3, 8;\n"               \
                 "@any " load " %0, [%2];\n@both " load " %1, [%2 + 4];\n}"                                    \
                 : "+r"(low), "+r"(high)                                                                       \
                 : "l"(from), "r"(bytes)                                                                       \
                 : "memory")
    if constexpr (PAST_L1)
        RAPT_LOAD_WORDS("ld.global.cg.b32");
    else
        RAPT_LOAD_WORDS("ld.global.b32");
}

// Likewise 16 bytes, past L1; or gives zeros.
DEVICE uint4 load_vector(const void *from, bool wanted) {
    uint4 x = {};
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %5, 0;\n"
                 "@wanted ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];\n}"
                 : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
                 : "l"(from), "r"((int)wanted)
                 : "memory");
    return x;
}

// The same for 8 bytes, through L1.
DEVICE uint2 load_pairs(const void *from, bool wanted) {
    uint2 x = {};
    asm volatile(
        "{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %3, 0;\n@wanted ld.global.v2.b32 {%0, %1}, [%2];\n}"
        : "+r"(x.x), "+r"(x.y)
        : "l"(from), "r"((int)wanted)
        : "memory");
    return x;
}

// And for 8 or 16.
DEVICE uint4 load_pairs_or_words(const void *from, int bytes) {
    uint4 x = {};
    asm volatile("{\n.reg .pred pairs, words;\nsetp.eq.s32 pairs, %5, 8;\nsetp.eq.s32 words, %5, 16;\n"
                 "@pairs ld.global.v2.b32 {%0, %1}, [%4];\n@words ld.global.v4.b32 {%0, %1, %2, %3}, [%4];\n}"
                 : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)
                 : "l"(from), "r"(bytes)
                 : "memory");
    return x;
}

// The same for 2 or 4 bytes, or none.
DEVICE void load_element(uint32_t &bits, const void *from, int bytes) {
    asm volatile("{\n.reg .pred half, word;\nsetp.eq.s32 half, %2, 2;\nsetp.eq.s32 word, %2, 4;\n"
                 "@half ld.global.u16 %0, [%1];\n@word ld.global.b32 %0, [%1];\n}"
                 : "+r"(bits)
                 : "l"(from), "r"(bytes)
                 : "memory");
}

// Or 0.
DEVICE uint32_t load_byte(const void *from, bool wanted) {
    uint32_t bits = 0;
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %2, 0;\n@wanted ld.global.u8 %0, [%1];\n}"
                 : "+r"(bits)
                 : "l"(from), "r"((int)wanted)
                 : "memory");
    return bits;
}

DEVICE uint32_t load_word(const void *from, bool wanted) {
    uint32_t bits = 0;
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %2, 0;\n@wanted ld.global.b32 %0, [%1];\n}"
                 : "+r"(bits)
                 : "l"(from), "r"((int)wanted)
                 : "memory");
    return bits;
}

DEVICE int64_t join_words(int low, int high, int bytes) {
    return bytes == 8 ? (int64_t)((uint64_t)high << 32 | (unsigned)low) : low;
}

// Without a branch.
DEVICE void store_global(void *to, uint2 x, bool wanted) {
    asm volatile(
        "{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %3, 0;\n@wanted st.global.v2.b32 [%0], {%1, %2};\n}" ::"l"(
            to),
        "r"(x.x), "r"(x.y), "r"((int)wanted)
        : "memory");
}

DEVICE void store_global(void *to, uint4 x, bool wanted) {
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %5, 0;\n@wanted st.global.v4.b32 [%0], {%1, %2, "
                 "%3, %4};\n}" ::"l"(to),
                 "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"((int)wanted)
                 : "memory");
}

DEVICE void store_shared(uint32_t address, uint32_t value) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

DEVICE void store_shared(uint32_t address, uint2 x) {
    asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(x.x), "r"(x.y) : "memory");
}

// Without a branch.
DEVICE void store_shared(uint32_t address, uint2 x, bool wanted) {
    asm volatile(
        "{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %3, 0;\n@wanted st.shared.v2.b32 [%0], {%1, %2};\n}" ::"r"(
            address),
        "r"(x.x), "r"(x.y), "r"((int)wanted)
        : "memory");
}

DEVICE void store_shared(uint32_t address, uint4 x) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x.x), "r"(x.y), "r"(x.z),
                 "r"(x.w)
                 : "memory");
}

DEVICE void store_shared(uint32_t address, uint4 x, bool wanted) {
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %5, 0;\n@wanted st.shared.v4.b32 [%0], {%1, %2, "
                 "%3, %4};\n}" ::"r"(address),
                 "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w), "r"((int)wanted)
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

DEVICE uint32_t load_shared_word(uint32_t address) {
    uint32_t x;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(x) : "r"(address) : "memory");
    return x;
}

DEVICE uint32_t load_shared_pair_of_bytes(uint32_t address) {
    uint32_t x;
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(x) : "r"(address) : "memory");
    return x;
}

DEVICE float2 load_shared_floats(uint32_t address) {
    float2 x;
    asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(x.x), "=f"(x.y) : "r"(address) : "memory");
    return x;
}

// 16 bytes; or 16 zeros, without touching `from`. With EXACTLY a warp asks for all that it needs of a line, so
// L2 is not told to fetch the rest.
template <bool EXACTLY = false>
DEVICE void cp_async(uint32_t to, const void *from, unsigned read) {
#define RAPT_CP_ASYNC(hint)                                                                                    \
    asm volatile("{\n.reg .pred zeros;\nsetp.eq.u32 zeros, %2, 0;\ncp.async.cg.shared.global" hint             \
                 " [%0], [%1], 16, zeros;\n}" ::"r"(to),                                                       \
                 "l"(from), "r"(read)                                                                          \
                 : "memory")
    if constexpr (EXACTLY)
        RAPT_CP_ASYNC("");
    else
        RAPT_CP_ASYNC(".L2::128B");
}

// The same EXACTLY. L2 drops these lines before others if the policy says so.
DEVICE void cp_async_under(uint64_t policy, uint32_t to, const void *from, unsigned read) {
    asm volatile("{\n.reg .pred zeros;\nsetp.eq.u32 zeros, %2, 0;\n"
                 "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, zeros, %3;\n}" ::"r"(to),
                 "l"(from), "r"(read), "l"(policy)
                 : "memory");
}

DEVICE uint64_t l2_policy(bool is_read_once) {
    uint64_t first, normal;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
    return is_read_once ? first : normal;
}

// The same as cp_async() for 8 bytes.
DEVICE void cp_async_8(uint32_t to, const void *from, unsigned read) {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 8, %2;" ::"r"(to), "l"(from), "r"(read ? 8 : 0)
                 : "memory");
}

// For 4 bytes; L2 fetches the rest of the line if the NEIGHBOURS will be wanted.
template <bool NEIGHBOURS = false>
DEVICE void cp_async_4(uint32_t to, const void *from, bool read) {
#define RAPT_CP_ASYNC_4(hint)                                                                                  \
    asm volatile("cp.async.ca.shared.global" hint " [%0], [%1], 4, %2;" ::"r"(to), "l"(from),                  \
                 "r"(read ? 4 : 0)                                                                             \
                 : "memory")
    if constexpr (NEIGHBOURS)
        RAPT_CP_ASYNC_4(".L2::128B");
    else
        RAPT_CP_ASYNC_4("");
}

// Into L2.
DEVICE void prefetch_row(const void *row, int bytes) {
#pragma unroll 1
    for (int at = 0; at < bytes; at += 128)
        asm volatile("prefetch.global.L2 [%0];" ::"l"((const char *)row + at));
}

// The same by one instruction where the GPU has it. The address and the size are multiples of 16.
DEVICE void prefetch_run(const void *run, int bytes) {
#if __CUDA_ARCH__ >= 900
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(run), "r"(bytes));
#else
    prefetch_row(run, bytes);
#endif
}

DEVICE void prefetch_line(const void *line, bool wanted) {
    asm volatile(
        "{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %1, 0;\n@wanted prefetch.global.L2 [%0];\n}" ::"l"(line),
        "r"((int)wanted));
}

DEVICE void cp_async_commit() {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int PENDING>
DEVICE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// ---- Hopper: TMA ----

DEVICE void prefetch_tensor_map(const void *map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

// One box of a tensor of four dimensions, innermost first. What lies outside the tensor arrives as zeros.
DEVICE void tma_load(uint32_t to, const void *map, uint64_t *barrier, int x, int y, int z, int w) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, "
                 "%4, %5, %6}], [%2];" ::"r"(to),
                 "l"(map), "r"(shared_address(barrier)), "r"(x), "r"(y), "r"(z), "r"(w)
                 : "memory");
}

// The same for [page, head, panel, key, column]. A multicast box and its bytes come to the same places in both
// blocks of a cluster.
DEVICE void tma_load_rows(bool multicasts, uint32_t to, const void *map, uint64_t *barrier, int key, int panel,
                          int head, int page) {
#define RAPT_TMA(modifier, mask)                                                                               \
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" modifier        \
                 " [%0], [%1, {0, %3, %4, %5, %6}], [%2]" mask ";" ::"r"(to),                                  \
                 "l"(map), "r"(shared_address(barrier)), "r"(key), "r"(panel), "r"(head), "r"(page),           \
                 "h"((uint16_t)3)                                                                              \
                 : "memory")
    if (multicasts)
        RAPT_TMA(".multicast::cluster", ", %7");
    else
        RAPT_TMA("", "");
#undef RAPT_TMA
}

// A box of tma_load()'s, into L2.
DEVICE void tma_prefetch(const void *map, int x, int y, int z, int w) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map), "r"(x),
                 "r"(y), "r"(z), "r"(w)
                 : "memory");
}

// A run of whole, aligned vectors of 16 bytes.
DEVICE void tma_load_run(uint32_t to, const void *from, int bytes, uint64_t *barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
        "l"(from), "r"(bytes), "r"(shared_address(barrier))
        : "memory");
}

// To the same place in one of the cluster's blocks, whose barrier counts the bytes.
DEVICE void copy_to_block(int rank, uint32_t at, int bytes, uint64_t *barrier) {
    asm volatile(
        "{\n.reg .b32 to, there;\nmapa.shared::cluster.u32 to, %1, %0;\n"
        "mapa.shared::cluster.u32 there, %3, %0;\n"
        "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [to], [%1], %2, [there];\n}" ::
            "r"(rank),
        "r"(at), "r"(bytes), "r"(shared_address(barrier))
        : "memory");
}

// The same for one number, from a register.
DEVICE void store_in_block(int rank, int64_t *at, int64_t value, uint64_t *barrier) {
    asm volatile("{\n.reg .b32 to, there;\nmapa.shared::cluster.u32 to, %1, %0;\n"
                 "mapa.shared::cluster.u32 there, %3, %0;\n"
                 "st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [to], %2, [there];\n}" ::"r"(rank),
                 "r"(shared_address(at)), "l"(value), "r"(shared_address(barrier))
                 : "memory");
}

// Ordinary stores there.
DEVICE void store_in_block(int rank, uint32_t at, float x) {
    asm volatile(
        "{\n.reg .b32 to;\nmapa.shared::cluster.u32 to, %1, %0;\nst.shared::cluster.f32 [to], %2;\n}" ::"r"(
            rank),
        "r"(at), "f"(x)
        : "memory");
}
DEVICE void store_in_block(int rank, uint32_t at, uint4 x) {
    asm volatile("{\n.reg .b32 to;\nmapa.shared::cluster.u32 to, %1, %0;\n"
                 "st.shared::cluster.v4.b32 [to], {%2, %3, %4, %5};\n}" ::"r"(rank),
                 "r"(at), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
                 : "memory");
}

// As the first tma_load(), for five dimensions, from the start of the first three.
DEVICE void tma_load(uint32_t to, const void *map, uint64_t *barrier, int fourth, int fifth) {
    asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, "
                 "0, 0, %3, %4}], [%2];" ::"r"(to),
                 "l"(map), "r"(shared_address(barrier)), "r"(fourth), "r"(fifth)
                 : "memory");
}
