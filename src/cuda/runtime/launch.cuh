// The host's side of the kernels: their arguments, the workspace's layout, and the launchers.
#pragma once

#include "base/census.h"
#include "base/device.h"
#include "cuda/ptx/barrier.cuh"
#include "cuda/runtime/context.cuh"
#include "plan/arguments.h"

#include <string.h>

// Every counter is 0 between calls.
struct workspace_counters {
    unsigned long long next_tile;
    unsigned prefix;
    unsigned splits[RAPT_MAX_SPLIT_ROWS / 4];        // of prefill, that have left their partial results
    unsigned work_tiles[2 * RAPT_MAX_DECODE_BLOCKS]; // the same for decode
};

struct workspace {
    workspace_counters counters;
    char to_next_line[128 - sizeof(workspace_counters) % 128];
    alignas(16) char metadata[RAPT_METADATA_BYTES]; // from one of a call's kernels to the next
    char partials[RAPT_PARTIAL_BYTES];
};
static_assert(offsetof(workspace, partials) + RAPT_PARTIAL_BYTES <= RAPT_CUDA_WORKSPACE_BYTES);

struct attention_params : rapt_gpu_attention {
    fault_sink faults;
    workspace *scratch;
};

struct launch_site {
    const device_context *device;
    cudaStream_t stream;
    rapt_gpu gpu;
    const rapt_route &route;
    int cluster_size = 1;
    bool starts_early = true;
    bool leaves_shared_memory = false; // rather than use it as L1, so that the next kernel can start beside it
};

// Each operator launches the kernels of its route.
#define RAPT_DECLARE_CUDA(name, FEATURE)                                                                       \
    cudaError_t rapt_cuda_##name(const rapt_problem &problem, workspace *scratch, const launch_site &site);
RAPT_OPERATORS(RAPT_DECLARE_CUDA)

static inline attention_params params_of(const rapt_attention &p, workspace *scratch, const launch_site &site) {
    return {rapt_gpu_attention_of(&p, &site.route), site.device->faults, scratch};
}

// The steps of softmax attention.
cudaError_t launch_prefix_search(const attention_params &a, const launch_site &site);
cudaError_t launch_append(const attention_params &a, bool changes_queries, const launch_site &site);
cudaError_t launch_decode(const attention_params &a, const launch_site &site);
cudaError_t launch_decode_sm90(const attention_params &a, const launch_site &site);
cudaError_t launch_small_decode(const attention_params &a, const launch_site &site);
cudaError_t launch_prefill_mma(const attention_params &a, const launch_site &site);
cudaError_t launch_prefill_sm90(const attention_params &a, const launch_site &site);
cudaError_t launch_wide_sm90(const attention_params &a, const launch_site &site);
cudaError_t launch_wide_sparse_sm90(const attention_params &a, const launch_site &site);
cudaError_t launch_compressed_sm90(const attention_params &a, const rapt_problem *window,
                                   const launch_site &site);
cudaError_t launch_sparse(const attention_params &a, const launch_site &site);
cudaError_t launch_sparse_blocks_sm90(const attention_params &a, const launch_site &site);
cudaError_t launch_plain(const attention_params &a, const launch_site &site);
cudaError_t launch_combine(const attention_params &a, const launch_site &site);
cudaError_t launch_combine_with_prior(const attention_params &a, const launch_site &site);
cudaError_t launch_prefix_merge(const attention_params &a, const launch_site &site);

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

// What the launches of one kernel keep.
struct kernel_state {
    cudaKernel_t handle;
    int shared_bytes[MAX_DEVICES]; // allowed so far; it only grows, so that no thread takes back what another
                                   // needs
};

cudaError_t launch_kernel(const void *kernel, kernel_state &state, const launch_site &site, int64_t blocks,
                          int threads, int shared_bytes, void **arguments);

// The arguments have exactly the types of the kernel's parameters.
template <auto KERNEL, typename... Arguments>
static cudaError_t launch(const launch_site &site, int64_t blocks, int threads, int shared_bytes,
                          const Arguments &...arguments) {
    static kernel_state state;
    void (*const kernel)(Arguments...) = KERNEL;
    void *addresses[] = {(void *)&arguments...};
    rapt_count_launch(CENSUS_ENTRY<KERNEL>);
    return launch_kernel((const void *)kernel, state, site, blocks, threads, shared_bytes, addresses);
}

// For kernels in which each warp takes rows in a grid-stride loop.
constexpr int ROW_WARPS = 4;

template <auto KERNEL, typename... Arguments>
static cudaError_t launch_rows(const launch_site &site, int64_t rows, const Arguments &...arguments) {
    const int64_t blocks = rows / ROW_WARPS + 1, most = 64 * (int64_t)site.gpu.usable;
    return launch<KERNEL>(site, blocks < most ? blocks : most, 32 * ROW_WARPS, 0, arguments...);
}

DEVICE int first_row_of_warp() {
    return (int)blockIdx.x * ROW_WARPS + warp_id();
}
DEVICE int row_stride() {
    return (int)gridDim.x * ROW_WARPS;
}
