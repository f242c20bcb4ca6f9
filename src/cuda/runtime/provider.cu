// The `cuda` provider: finds a call's route on this GPU, and has its operator launch the kernels.
#include "base/provider.h"

#include "base/error.h"
#include "cuda/runtime/launch.cuh"

#include <inttypes.h>

static const char *const families[] = {"", "mma", "plain", nullptr}; // as rapt_family

static rapt_status clear_counters(const rapt_exec &exec, bool needed) {
    if (!exec.workspace || (uintptr_t)exec.workspace % 16 || exec.workspace_bytes < RAPT_CUDA_WORKSPACE_BYTES)
        return rapt_fail(RAPT_ERROR_VALUE,
                         "exec.workspace is %" PRId64 " bytes at %p, expected %d bytes at a multiple of 16",
                         exec.workspace_bytes, exec.workspace, RAPT_CUDA_WORKSPACE_BYTES);
    if (!needed)
        return RAPT_OK;
    return cuda_status(
        cudaMemsetAsync(exec.workspace, 0, sizeof(workspace_counters), (cudaStream_t)exec.stream),
        "clearing the workspace");
}

rapt_status rapt_cuda_workspace_init(int64_t index, const rapt_exec *exec) {
    const device_scope scope(index);
    return scope.status ? scope.status : clear_counters(*exec, true);
}

static rapt_gpu gpu_for(const rapt_call &call, rapt_gpu gpu) {
    const rapt_exec &exec = call.exec;
    gpu.family = (rapt_family)call.family;
    gpu.usable = rapt_min(gpu.multiprocessors, RAPT_MAX_BLOCKS);
    if (exec.max_workers && exec.max_workers < gpu.usable)
        gpu.usable = (int)exec.max_workers;
    if (exec.sm_margin > gpu.multiprocessors - gpu.usable)
        gpu.usable = exec.sm_margin < gpu.multiprocessors ? gpu.multiprocessors - (int)exec.sm_margin : 1;
    return gpu;
}

static rapt_status supports(rapt_call *call, rapt_plan *plan) {
    rapt_status status;
    const device_context *context = context_of(call->problem->device.index, status);
    if (!context)
        return status;
    const rapt_gpu gpu = gpu_for(*call, context->gpu);
    const rapt_route &r = call->route = rapt_route_of(call->problem, &gpu);
    plan->kernel = r.name, plan->tuned = !r.untuned, plan->reason = r.untuned;
    return r.name ? RAPT_OK : rapt_fail(RAPT_ERROR_UNSUPPORTED, "no kernel has all of its features");
}

static rapt_status run(const rapt_call *call) {
#define OPERATOR(name, FEATURE) rapt_cuda_##name,
    static constexpr decltype(&rapt_cuda_softmax) operators[] = {RAPT_OPERATORS(OPERATOR)};
    const rapt_problem &problem = *call->problem;
    const rapt_exec &exec = call->exec;
    const device_scope scope(problem.device.index);
    rapt_status status = scope.status;
    if (!status && problem.op != RAPT_OP_MERGE && problem.op != RAPT_OP_WRITE_CACHE &&
        problem.op != RAPT_OP_READ_CACHE && problem.op != RAPT_OP_COMPRESS_KEYS)
        status = clear_counters(exec, !exec.workspace_ready);
    if (status)
        return status;
    const launch_site site = {scope.context, (cudaStream_t)exec.stream, gpu_for(*call, scope.context->gpu),
                              call->route};
    return cuda_status(operators[problem.op](problem, (workspace *)exec.workspace, site), "launching a kernel");
}

const rapt_provider rapt_cuda_provider = {RAPT_CUDA_INFO(nullptr), families, supports, run};
