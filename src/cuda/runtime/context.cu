#include "cuda/runtime/context.cuh"

#include "base/device.h"
#include "base/error.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

constexpr int MIN_CAPABILITY = 80;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // for setting up contexts and forgetting faults
static device_context contexts[MAX_DEVICES];
static bool ready[MAX_DEVICES];
static driver_functions driver;
static bool driver_ready;

// A page each, since pinning works on pages.
static struct alignas(4096) {
    fault_record record;
} records[MAX_DEVICES];

static __device__ unsigned claimed_faults;

// Its attributes tell which architecture's code the driver loads.
static __global__ void probe_kernel() {}

rapt_status cuda_status(cudaError_t error, const char *doing) {
    if (error == cudaSuccess)
        return RAPT_OK;
    rapt_fail(RAPT_ERROR_RUNTIME, "CUDA failed while %s: %s", doing, cudaGetErrorString(error));
    if (error == cudaErrorInsufficientDriver || error == cudaErrorCallRequiresNewerDriver ||
        error == cudaErrorUnsupportedPtxVersion) {
        int driver_version = 0;
        cudaDriverGetVersion(&driver_version);
        if (driver_version)
            rapt_fail_more(". The NVIDIA driver, for CUDA %d.%d, is too old", driver_version / 1000,
                           driver_version % 1000 / 10);
        rapt_fail_more(". This build needs an NVIDIA driver for CUDA %d.%d or later; install one, or build "
                       "Rapt with an older toolkit",
                       CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    }
    if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorInvalidDeviceFunction)
        rapt_fail_more(". Rapt was built for " RAPT_CUDA_ARCHITECTURES "; build it again on this machine");
    return RAPT_ERROR_RUNTIME;
}

template <typename Function>
static cudaError_t find_in_driver(const char *name, Function *function) {
    const cudaError_t error =
        cudaGetDriverEntryPointByVersion(name, (void **)function, 12000, cudaEnableDefault);
    return error == cudaSuccess && !*function ? cudaErrorInsufficientDriver : error;
}

static rapt_status load_driver(int64_t) {
    cudaError_t error = find_in_driver("cuCtxGetCurrent", &driver.get_context);
    if (!error)
        error = find_in_driver("cuCtxSetCurrent", &driver.set_context);
    if (!error)
        error = find_in_driver("cuLaunchKernelEx", &driver.launch);
    if (!error)
        error = find_in_driver("cuTensorMapEncodeTiled", &driver.encode_tensor_map);
    return cuda_status(error, "loading the driver");
}

static rapt_status create_context(int64_t index) {
    device_context &c = contexts[index];
    c.index = (int)index;
    c.driver = &driver;
    c.record = &records[index].record;
    int major = 0, minor = 0;
    cudaError_t error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, c.index);
    if (!error)
        error = cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, c.index);
    c.gpu.capability = 10 * major + minor;
    if (!error && c.gpu.capability < MIN_CAPABILITY)
        return rapt_fail(RAPT_ERROR_UNSUPPORTED, "cuda:%d is sm_%d, expected sm_%d or later", c.index,
                         c.gpu.capability, MIN_CAPABILITY);
    cudaFuncAttributes loaded = {};
    if (!error)
        error = cudaFuncGetAttributes(&loaded, probe_kernel);
    c.is_racechecked = getenv("RAPT_RACECHECK");
    c.has_pdl = loaded.ptxVersion >= 90;
    c.gpu.has_sm90_code = RAPT_HOPPER;
    if (!error)
        error = cudaDeviceGetAttribute(&c.gpu.multiprocessors, cudaDevAttrMultiProcessorCount, c.index);
    if (!error)
        error = cudaDeviceGetAttribute(&c.gpu.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, c.index);
    if (!error)
        error = cudaGetSymbolAddress((void **)&c.faults.claimed, claimed_faults);
    if (!error)
        error = cudaHostRegister(c.record, sizeof records[0], cudaHostRegisterMapped);
    if (!error)
        error = cudaHostGetDevicePointer((void **)&c.faults.record, c.record, 0);
    return cuda_status(error, "setting up the device");
}

static bool is_set(const bool *flag) {
    return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}

// The first call may come during a graph capture, which by default forbids calls that pin or allocate.
static rapt_status once(bool *done, rapt_status (*set_up)(int64_t), int64_t index) {
    if (is_set(done))
        return RAPT_OK;
    pthread_mutex_lock(&lock);
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    const rapt_status status = *done ? RAPT_OK : set_up(index);
    cudaThreadExchangeStreamCaptureMode(&mode);
    __atomic_store_n(done, status == RAPT_OK, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&lock);
    return status;
}

static rapt_status check_index(int64_t index) {
    if (index >= 0 && index < MAX_DEVICES)
        return RAPT_OK;
    return rapt_fail(RAPT_ERROR_VALUE, "device is cuda:%" PRId64 ", expected an index from 0 to %d", index,
                     MAX_DEVICES - 1);
}

rapt_status device_scope::enter(int64_t index) {
    rapt_status result = check_index(index);
    if (!result)
        result = once(&driver_ready, load_driver, index);
    if (result)
        return result;
    // The thread's driver context is what gets restored: going back to "device 0" would create a context there.
    int current = -1;
    driver.get_context(&previous);
    if (!previous || cudaGetDevice(&current) != cudaSuccess || current != index) {
        switched = true;
        result = cuda_status(cudaSetDevice((int)index), "choosing the device");
    }
    context = &contexts[index];
    return result ? result : once(&ready[index], create_context, index);
}

device_scope::~device_scope() {
    if (switched)
        driver.set_context(previous);
}

const device_context *context_of(int64_t index, rapt_status &status) {
    status = !check_index(index) && is_set(&ready[index]) ? RAPT_OK : device_scope(index).status;
    return status ? nullptr : &contexts[index];
}

rapt_status rapt_cuda_capture_id(int64_t index, void *stream, uint64_t *id) {
    *id = 0;
    if (!stream && !check_index(index) && is_set(&ready[index])) // the legacy stream cannot be captured
        return RAPT_OK;
    const device_scope scope(index);
    if (scope.status)
        return scope.status;
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    unsigned long long number = 0;
    const cudaError_t error = cudaStreamGetCaptureInfo((cudaStream_t)stream, &capture, &number);
    *id = capture == cudaStreamCaptureStatusNone ? 0 : number + 1;
    return cuda_status(error, "asking about the stream's capture");
}

static rapt_status read_fault(fault_record *record, bool forget) {
    if (__atomic_load_n(&record->published, __ATOMIC_ACQUIRE) ==
        __atomic_load_n(&record->forgotten, __ATOMIC_RELAXED))
        return RAPT_OK;
    rapt_status status = RAPT_OK;
    pthread_mutex_lock(&lock);
    const unsigned published = __atomic_load_n(&record->published, __ATOMIC_ACQUIRE);
    if (published != record->forgotten)
        status = rapt_fail_fault(&record->fault);
    if (forget)
        __atomic_store_n(&record->forgotten, published, __ATOMIC_RELEASE);
    pthread_mutex_unlock(&lock);
    return status;
}

static rapt_status device_fault(int64_t index, bool wait, bool forget) {
    if (!is_set(&ready[index]))
        return RAPT_OK;
    if (wait) {
        const device_scope scope(index);
        const rapt_status status =
            scope.status ? scope.status : cuda_status(cudaDeviceSynchronize(), "waiting");
        if (status)
            return status;
    }
    const rapt_status status = read_fault(contexts[index].record, forget);
    if (status)
        rapt_fail_more(" (found by a kernel on cuda:%" PRId64 ")", index);
    return status;
}

rapt_status rapt_cuda_fault(int64_t index, bool wait, bool forget) {
    if (index != -1)
        return check_index(index) ? RAPT_ERROR_VALUE : device_fault(index, wait, forget);
    rapt_status status = RAPT_OK;
    for (int i = 0; i < MAX_DEVICES && !status; i++)
        status = device_fault(i, wait, forget);
    return status;
}
