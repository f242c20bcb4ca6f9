// The `cuda` provider: chooses the kernels for a problem and launches them in order.
#include "base/provider.h"

#include "base/error.h"
#include "cuda/lightning/common.cuh"
#include "cuda/pages.cuh"
#include "cuda/softmax.cuh"

#include <inttypes.h>

enum family { BEST, MMA, PLAIN };
static const char *const families[] = {"", "mma", "plain", nullptr};

// Up to this many rows for each KV head, a sequence goes to the decode kernel. The mma.sync prefill kernel
// cannot split keys, nor can the Hopper kernel under batch invariance, so then the decode kernel takes more.
constexpr int SHORT_ROWS = 64, HOPPER_SHORT_ROWS = 16;

// Up to this many tokens, lightning attention runs them one by one.
constexpr int SHORT_TOKENS = 4, MAX_CHUNKED_DIM = 128;

// The `mma` family runs as on the GPUs with the least shared memory, so that any GPU can test their code.
constexpr int LEAST_SHARED_BYTES = 99 << 10;

constexpr int64_t MAX_TMA_STRIDE = (INT64_C(1) << 40) - 1;

struct route {
    bool plain, decode, prefill;
    bool hopper;  // which prefill kernel
    bool appends; // the decode kernel does that too
    bool step;    // which decode kernel of lightning attention
    int cluster;  // its size, if the cluster kernel decodes
    int short_len;
};

static bool suits_tma(const rapt_view &view) {
    return view.data && (uint64_t)(view.outer | view.token | view.head) <= MAX_TMA_STRIDE;
}

static bool suits_tensor_cores(const rapt_attention &p) {
    const rapt_cache &cache = p.cache;
    const int step = 16 / rapt_dtype_bytes(cache.dtype);
    // Turned queries may have to pass through `out`.
    return p.dtype != RAPT_FLOAT32 && cache.dim % step == 0 && cache.dim_v % step == 0 &&
           (widest(cache) <= MAX_TUNED_DIM || (cache.latent && cache.dim_v <= LATENT_DIM_V)) &&
           (!p.rotary.pairs || cache.dim == cache.dim_v) && is_aligned(p.q) && is_aligned(p.out) &&
           is_aligned(cache.k) && is_aligned(cache.v);
}

static bool decode_can_append(const rapt_attention &p) {
    return p.append && p.batch && total_tokens(p.appended, p.batch) <= MAX_FUSED_TOKENS &&
           (int64_t)p.cache.pages * p.cache.page_size <= UINT32_MAX && is_aligned(p.new_k) &&
           is_aligned(p.new_v) && p.rotary.pairs % 8 == 0 && is_aligned(p.rotary.cos) &&
           is_aligned(p.rotary.sin);
}

static route route_of(const rapt_attention &p, int family, const launch_site &site) {
    const device_context &device = *site.device;
    route r = {};
    r.plain = family == PLAIN || !suits_tensor_cores(p);
    if (r.plain)
        return r;
    r.hopper = RAPT_HOPPER && device.capability == 90 && family != MMA && p.cache.dtype == p.dtype &&
               suits_tma(p.q) && suits_tma(p.out) && suits_tma(p.cache.k) && suits_tma(p.cache.v);
    const int short_rows = r.hopper && !p.batch_invariant ? HOPPER_SHORT_ROWS : SHORT_ROWS;
    const int short_len = widest(p.cache) > MAX_TUNED_DIM ? RAPT_MAX_SIZE : rapt_max(short_rows / p.group, 1);
    // The lengths are on the device, so a batch that may be mixed gets both kernels, and each skips the other's
    // sequences. The prefill kernel alone would be right too, but with other bits.
    const bool ragged =
        p.queries.offsets.width &&
        (p.batch_invariant || (p.batch > 1 && (int64_t)p.batch * p.max_q_len > p.queries.count));
    r.prefill = p.batch && p.max_q_len > short_len;
    r.decode = !r.prefill || ragged;
    r.short_len = r.decode ? short_len : 0;
    r.appends = !r.prefill && decode_can_append(p);
    if (family == BEST && device.early_launch && !r.prefill && r.appends == p.append)
        r.cluster = cluster_size_for(p, site.multiprocessors);
    return r;
}

static route route_of(const rapt_lightning_problem &p, int family) {
    route r = {};
    const bool chunks = family != PLAIN && p.dtype != RAPT_FLOAT32 && p.dim <= MAX_CHUNKED_DIM &&
                        p.dim % 8 == 0 && p.dim_v % 8 == 0 && is_aligned(p.q) && is_aligned(p.k) &&
                        is_aligned(p.v) && is_aligned(p.out);
    r.prefill = chunks && p.batch && p.tokens.count > SHORT_TOKENS;
    r.decode = !r.prefill || p.tokens.offsets.width;
    r.step = family != PLAIN && p.batch && (r.prefill || p.tokens.count <= 1) && p.dim_v % QUAD == 0 &&
             is_aligned(p.state, QUAD * rapt_dtype_bytes(p.state_dtype));
    r.plain = !chunks && p.tokens.count > SHORT_TOKENS;
    r.short_len = r.step ? 1 : r.prefill ? SHORT_TOKENS : RAPT_MAX_SIZE;
    return r;
}

static launch_site site_of(const rapt_call &call, const device_context &device) {
    const rapt_exec &exec = call.exec;
    launch_site site = {&device, (cudaStream_t)exec.stream, rapt_min(device.multiprocessors, MAX_BLOCKS),
                        call.family == MMA ? LEAST_SHARED_BYTES : device.shared_bytes};
    if (exec.max_workers && exec.max_workers < site.multiprocessors)
        site.multiprocessors = (int)exec.max_workers;
    if (exec.sm_margin > device.multiprocessors - site.multiprocessors)
        site.multiprocessors =
            exec.sm_margin < device.multiprocessors ? device.multiprocessors - (int)exec.sm_margin : 1;
    return site;
}

static rapt_status supports(const rapt_call *call, rapt_plan *plan) {
    const device_scope scope(call->problem->device.index);
    if (scope.status)
        return scope.status;
    plan->tuned = 1;
    if (call->problem->op == RAPT_OP_LIGHTNING) {
        const route r = route_of(call->problem->lightning, call->family);
        const char *with_decode[2][2] = {{"recurrent", "recurrent+chunked"}, {"step", "step+chunked"}};
        plan->kernel = r.decode ? with_decode[r.step][r.prefill] : "chunked";
        plan->tuned = !r.plain;
        return RAPT_OK;
    }
    if (call->problem->op != RAPT_OP_ATTENTION) {
        plan->kernel = call->problem->op == RAPT_OP_MERGE ? "merge" : "write";
        return RAPT_OK;
    }
    const route r = route_of(call->problem->attention, call->family, site_of(*call, *scope.context));
    const char *with_prefill[2][2] = {{"prefill", "decode+prefill"}, {"hopper", "decode+hopper"}};
    plan->kernel = r.plain     ? "plain"
                   : r.prefill ? with_prefill[r.hopper][r.decode]
                   : r.cluster ? "cluster"
                               : "decode";
    const rapt_attention &p = call->problem->attention;
    plan->tuned = !r.plain && (widest(p.cache) <= MAX_TUNED_DIM || p.max_q_len * p.group <= SHORT_ROWS);
    return RAPT_OK;
}

static attention_params params_of(const rapt_attention &p, const rapt_exec &exec,
                                  const device_context &device) {
    attention_params a = {};
    a.p = p;
    a.faults = device.faults;
    a.scratch = (workspace *)exec.workspace;
    a.page_size = rapt_divisor_of(rapt_max(p.cache.page_size, 1));
    a.group = rapt_divisor_of(p.group);
    a.sweeps = true;
    a.scale = (float)p.scale;
    a.softcap = (float)p.softcap;
    a.shaped = p.softcap > 0 || p.slopes.data || p.tree.width || p.scale < RAPT_MIN_FOLDED_SCALE;
    a.factor = a.shaped ? LOG2_E : (float)(p.scale * LOG2_E);
    return a;
}

static cudaError_t attend(attention_params a, route r, launch_site site) {
    cudaError_t error = cudaSuccess;
    const bool turn_queries = a.p.rotary.pairs && !r.plain && !r.appends;
    a.appends = r.appends;
    if (a.p.append && a.p.batch && !r.appends)
        error = launch_append(a, turn_queries, site);
    if (turn_queries)
        a.p.q = a.p.out;
    a.short_len = r.short_len;
    a.side_by_side = r.decode && r.prefill && r.hopper && site.multiprocessors == site.device->multiprocessors;
    if (!error && r.plain)
        error = launch_plain(a, site);
    site.cluster = rapt_max(r.cluster, 1);
    if (!error && r.decode)
        error = (r.cluster ? launch_cluster : launch_decode)(a, site);
    a.sweeps = !r.decode;
    if (error || !r.prefill)
        return error;
    if constexpr (RAPT_HOPPER) {
        if (r.hopper)
            return launch_hopper(a, site);
    }
    return launch_prefill(a, site);
}

static cudaError_t recur(const rapt_lightning_problem &p, const rapt_call &call, const launch_site &site) {
    const route r = route_of(p, call.family);
    const lightning_params a = {p, site.device->faults, (workspace *)call.exec.workspace, r.short_len};
    const cudaError_t error = r.decode ? (r.step ? launch_step : launch_recurrent)(a, site) : cudaSuccess;
    return error || !r.prefill ? error : launch_chunked(a, site);
}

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

static rapt_status run(const rapt_call *call) {
    const rapt_problem &problem = *call->problem;
    const rapt_exec &exec = call->exec;
    const device_scope scope(problem.device.index);
    if (scope.status)
        return scope.status;
    const launch_site site = site_of(*call, *scope.context);
    switch (problem.op) {
    case RAPT_OP_MERGE:
        return cuda_status(launch_merge(problem.merging, site), "launching the merge");
    case RAPT_OP_WRITE:
        return cuda_status(launch_write(problem.writing, site), "launching the cache write");
    case RAPT_OP_ATTENTION:
    case RAPT_OP_LIGHTNING:
        break;
    }
    const rapt_status status = clear_counters(exec, !exec.workspace_ready);
    if (status)
        return status;
    if (problem.op == RAPT_OP_LIGHTNING)
        return cuda_status(recur(problem.lightning, *call, site), "launching lightning attention");
    const rapt_attention &p = problem.attention;
    return cuda_status(attend(params_of(p, exec, *scope.context), route_of(p, call->family, site), site),
                       "launching attention");
}

const rapt_provider rapt_cuda_provider = {RAPT_CUDA_INFO(nullptr), families, supports, run, nullptr};
