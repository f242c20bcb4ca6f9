// Order between kernels, blocks and warps.
#pragma once

#include "cuda/ptx/warp.cuh"

// A kernel may start before the one ahead of it in the stream has ended, and must touch no memory until here.
DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

DEVICE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// How a kernel begins: it waits for the one ahead, then lets the one behind be placed on the GPU.
DEVICE void pdl_wait_and_launch_dependents() {
    pdl_wait();
    pdl_launch_dependents();
}

// In place of the wait, for reading what kernels wrote that are known to have ended: L1 may hold older values.
DEVICE void see_finished_kernels() {
    __threadfence();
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

// ---- Barriers in shared memory. All but init, arrive and wait need Hopper. ----

DEVICE void mbarrier_init(uint64_t *barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
                 : "memory");
}

DEVICE void mbarrier_arrive(uint64_t *barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// The phase also waits for this many bytes of bulk copies.
DEVICE void mbarrier_arrive_expect_tx(uint64_t *barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
                 "r"(bytes)
                 : "memory");
}

// The same without arriving.
DEVICE void mbarrier_expect_tx(uint64_t *barrier, int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(bytes)
                 : "memory");
}

// At the same barrier of one of the cluster's blocks.
DEVICE void mbarrier_arrive_in(uint64_t *barrier, int rank) {
    asm volatile("{\n.reg .b32 there;\nmapa.shared::cluster.u32 there, %0, %1;\n"
                 "mbarrier.arrive.shared::cluster.b64 _, [there];\n}" ::"r"(shared_address(barrier)),
                 "r"(rank)
                 : "memory");
}

// The same, after this thread's stores to that block, which wgmma may then read.
DEVICE void mbarrier_release_to(uint64_t *barrier, int rank) {
    asm volatile("{\n.reg .b32 there;\nmapa.shared::cluster.u32 there, %0, %1;\n"
                 "fence.proxy.async.shared::cluster;\nmbarrier.arrive.release.cluster.shared::cluster.b64 _, "
                 "[there];\n}" ::"r"(shared_address(barrier)),
                 "r"(rank)
                 : "memory");
}

// True in one lane of the warp, and the compiler knows so.
DEVICE bool elect_one() {
    unsigned is_elected;
    asm volatile("{\n.reg .pred elected;\nelect.sync _|elected, 0xffffffff;\nselp.u32 %0, 1, 0, elected;\n}"
                 : "=r"(is_elected));
    return is_elected;
}

// For all of the cluster's threads that have not exited.
DEVICE void cluster_sync() {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
#endif
}

// Its two halves. Arriving does not publish this thread's stores unless it RELEASES.
template <bool RELEASES = true>
DEVICE void cluster_arrive() {
    if constexpr (RELEASES)
        asm volatile("barrier.cluster.arrive;" ::: "memory");
    else
        asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
DEVICE void cluster_wait() {
    asm volatile("barrier.cluster.wait;" ::: "memory");
}

// The phase also waits for this thread's cp_async() calls so far.
DEVICE void cp_async_mbarrier_arrive(uint64_t *barrier) {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Until the phase of this parity has ended. On a new barrier, parity 1 passes at once.
DEVICE void mbarrier_wait(uint64_t *barrier, unsigned parity) {
#if __CUDA_ARCH__ >= 900
#define RAPT_WAIT "try_wait"
#else
#define RAPT_WAIT "test_wait"
#endif
    asm volatile("{\n.reg .pred done;\nagain:\n"
                 "mbarrier." RAPT_WAIT ".parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again;\n}" ::"r"(shared_address(barrier)),
                 "r"(parity)
                 : "memory");
}

// __syncthreads() for roles that reach it by different instructions, which the aligned form does not allow.
DEVICE void block_sync() {
    asm volatile("barrier.sync 0;" ::: "memory");
}

// Numbered barriers, for some of a block's warps; 0 is __syncthreads().
DEVICE void bar_sync(int id, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE void bar_arrive(int id, int threads) {
    asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Orders the ordinary accesses to shared memory that this thread made or waited for before later ones by TMA or
// wgmma.
DEVICE void fence_async_proxy() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
