// What Rapt keeps for each device.
#pragma once

#include "cuda/runtime/fault.cuh"
#include "plan/route.h"

#include <cuda.h>

constexpr int MAX_DEVICES = 64;

// Rapt does not link to the driver.
struct driver_functions {
    decltype(&cuCtxGetCurrent) get_context;
    decltype(&cuCtxSetCurrent) set_context;
    decltype(&cuLaunchKernelEx) launch;
    decltype(&cuTensorMapEncodeTiled) encode_tensor_map;
};

struct device_context {
    int index;
    rapt_gpu gpu;
    bool is_racechecked; // some kernels then synchronise in ways that compute-sanitizer can follow
    bool has_pdl;        // the loaded kernels wait for their predecessors themselves
    fault_sink faults;   // with the device's addresses
    fault_record *record;
    const driver_functions *driver;
};

// Makes a device current for a scope, setting up its context on first use.
struct device_scope {
    explicit device_scope(int64_t index) { status = enter(index); }
    ~device_scope();
    device_scope(const device_scope &) = delete;
    device_scope &operator=(const device_scope &) = delete;

    rapt_status status;
    const device_context *context = nullptr;

  private:
    rapt_status enter(int64_t index);
    bool switched = false;
    CUcontext previous = nullptr;
};

// Null if it cannot be set up, with the status and the message. The device need not be current.
const device_context *context_of(int64_t index, rapt_status &status);

// Turns a CUDA error into a status and a message.
rapt_status cuda_status(cudaError_t error, const char *doing);
