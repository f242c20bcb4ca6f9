// The host's side of the kernels: their arguments, the workspace's layout, and the launchers.
#pragma once

#include "base/census.h"
#include "base/device.h"
#include "cuda/context.cuh"
#include "plan/divide.h"

#include <pthread.h>
#include <string.h>

constexpr int MAX_BLOCKS = 256; // of a persistent kernel

constexpr int MAX_MATH_WARPS = 12;

// The tensor-core kernels' largest head sizes. Beyond the first only decode has one, for V inside K.
constexpr int MAX_TUNED_DIM = 256, LATENT_DIM = 576, LATENT_DIM_V = 512;

constexpr int MAX_FUSED_TOKENS = 256; // that the decode kernel appends itself

// Every counter is 0 between calls.
struct workspace_counters {
    unsigned long long tickets;
    unsigned decode[MAX_BLOCKS];
    unsigned prefill[MAX_BLOCKS][MAX_MATH_WARPS];
};

// The Hopper kernel's partial results follow the decode kernel's, which has them all where that one makes none.
constexpr int DECODE_PARTIAL_BYTES = 9 << 19, PREFILL_PARTIAL_BYTES = 11 << 20;
constexpr int PARTIAL_BYTES = DECODE_PARTIAL_BYTES + PREFILL_PARTIAL_BYTES;
constexpr int LIGHTNING_STATE_BYTES = 15 << 20;

struct workspace {
    workspace_counters counters;
    union {
        alignas(16) char partials[PARTIAL_BYTES];
        alignas(16) char lightning_states[LIGHTNING_STATE_BYTES];
    };
};
static_assert(sizeof(workspace) <= RAPT_CUDA_WORKSPACE_BYTES);

struct attention_params {
    rapt_attention p;
    fault_sink faults;
    workspace *scratch;
    rapt_divisor page_size, group;

    int short_len;     // sequences with at most this many queries are the decode kernel's
    bool sweeps;       // this is the call's first attention kernel; see sweep.cuh
    bool appends;      // the decode kernel stores and turns the new tokens, and turns the queries
    bool side_by_side; // the decode kernel leaves multiprocessors to the Hopper kernel, and both run at once

    // A weight is exp2(factor * (s - max s)). The scale is folded into `factor` unless the scores are `shaped`:
    // scaled first, for softcap, ALiBi, a tree mask, or a scale that is not positive.
    bool shaped;
    float factor, scale, softcap;
};

struct launch_site {
    const device_context *device;
    cudaStream_t stream;
    int multiprocessors; // that a persistent kernel may take
    int shared_bytes;    // that a kernel which can do with less may take
    int cluster = 1;     // blocks
};

cudaError_t launch_append(const attention_params &a, bool turn_queries, const launch_site &site);
cudaError_t launch_decode(const attention_params &a, const launch_site &site);
cudaError_t launch_cluster(const attention_params &a, const launch_site &site);
cudaError_t launch_prefill(const attention_params &a, const launch_site &site);
cudaError_t launch_hopper(const attention_params &a, const launch_site &site);
cudaError_t launch_plain(const attention_params &a, const launch_site &site);
cudaError_t launch_merge(const rapt_merging &p, const launch_site &site);
cudaError_t launch_write(const rapt_writing &p, const launch_site &site);

// The blocks that the cluster kernel would give to each KV head of a sequence; 0 if it does not suit.
int cluster_size_for(const rapt_attention &p, int multiprocessors);

constexpr int STATIC_SHARED_BYTES = 2 << 10; // left over for a kernel's own variables

// Any kernel that can be launched joins the census when the library loads, under the compiler's name for it.
template <auto KERNEL>
static rapt_kernel *list_kernel() noexcept {
    static rapt_kernel kernel;
    const char *name = strstr(strstr(__PRETTY_FUNCTION__, "KERNEL = "), "rapt_");
    rapt_list_kernel(&kernel, "cuda", "%.*s", (int)strcspn(name, ";]"), name);
    return &kernel;
}

template <auto KERNEL>
static rapt_kernel *const CENSUS_ENTRY = list_kernel<KERNEL>();

template <auto KERNEL, typename... Arguments>
static cudaError_t launch(const launch_site &site, int64_t blocks, int threads, int shared_bytes,
                          const Arguments &...arguments) {
    static int allowed[MAX_DEVICES]; // it only grows, so that no thread takes back what another needs
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    int *limit = &allowed[site.device->index];
    if (shared_bytes > __atomic_load_n(limit, __ATOMIC_ACQUIRE)) {
        pthread_mutex_lock(&lock);
        const int bytes = rapt_max(*limit, shared_bytes);
        const cudaError_t error =
            cudaFuncSetAttribute(KERNEL, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
        if (!error)
            __atomic_store_n(limit, bytes, __ATOMIC_RELEASE);
        pthread_mutex_unlock(&lock);
        if (error)
            return error;
    }
    if (blocks > INT32_MAX)
        return cudaErrorInvalidConfiguration;
    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {(unsigned)site.cluster, 1, 1};
    const cudaLaunchConfig_t config = {dim3((unsigned)blocks),
                                       dim3((unsigned)threads),
                                       (size_t)shared_bytes,
                                       site.stream,
                                       attributes,
                                       site.device->early_launch ? 1u + (site.cluster > 1) : 0u};
    rapt_count_launch(CENSUS_ENTRY<KERNEL>);
    return cudaLaunchKernelEx(&config, KERNEL, arguments...);
}

// For kernels in which each warp takes rows in a grid-stride loop.
constexpr int ROW_WARPS = 4;

template <auto KERNEL, typename... Arguments>
static cudaError_t launch_rows(const launch_site &site, int64_t rows, const Arguments &...arguments) {
    const int64_t blocks = rows / ROW_WARPS + 1, most = 64 * (int64_t)site.multiprocessors;
    return launch<KERNEL>(site, blocks < most ? blocks : most, 32 * ROW_WARPS, 0, arguments...);
}

DEVICE int first_row_of_warp() {
    return (int)blockIdx.x * ROW_WARPS + warp_id();
}
DEVICE int row_stride() {
    return (int)gridDim.x * ROW_WARPS;
}

// Calls Launcher<T, D>::run for a 16-bit type and the first of the head sizes that holds `dim`.
template <template <typename, int> class Launcher, int D, int... LARGER, typename Params>
static cudaError_t specialise(int dtype, int dim, const Params &a, const launch_site &site) {
    if constexpr (sizeof...(LARGER) > 0) {
        if (dim > D)
            return specialise<Launcher, LARGER...>(dtype, dim, a, site);
    }
    return dtype == RAPT_FLOAT16 ? Launcher<__half, D>::run(a, site) : Launcher<__nv_bfloat16, D>::run(a, site);
}

static inline int widest(const rapt_cache &cache) {
    return rapt_max(cache.dim, cache.dim_v);
}

static inline bool is_aligned(const rapt_view &view, int bytes = 16) {
    return ((uintptr_t)view.data | (uint64_t)(view.outer | view.token | view.head)) % bytes == 0;
}
