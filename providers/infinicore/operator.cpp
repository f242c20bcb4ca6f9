#include "operator.h"

#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>

#include <infinicore/context/context.hpp>

namespace rapt::infini {
namespace {

using infinicore::DataType;
using infinicore::Device;

void check(const char *name, rapt_status status) {
    if (status != RAPT_OK)
        throw std::runtime_error(std::string(name) + " on Rapt: " + rapt_last_error());
}

rapt_device device_of(const Device &device) {
    const auto index = static_cast<int64_t>(device.getIndex());
    switch (device.getType()) {
    case Device::Type::CPU:
        return {RAPT_CPU, 0};
    case Device::Type::NVIDIA:
        return {RAPT_CUDA, index};
    default:
        return {RAPT_OTHER_DEVICE, index};
    }
}

rapt_dtype dtype_of(const char *name, DataType dtype) {
    switch (dtype) {
    case DataType::F16:
        return RAPT_FLOAT16;
    case DataType::BF16:
        return RAPT_BFLOAT16;
    case DataType::F32:
        return RAPT_FLOAT32;
    case DataType::F8:
        return RAPT_FLOAT8_E4M3;
    case DataType::I32:
        return RAPT_INT32;
    case DataType::I64:
        return RAPT_INT64;
    default:
        throw std::runtime_error(std::string(name) + " is " + toString(dtype) + ", which Rapt does not take");
    }
}

// InfiniCore has one stream for each GPU, which replays its graphs too, so one workspace serves all calls.
rapt_exec exec_on(const char *name, const Device &device) {
    struct Stream {
        rapt_exec exec;
        std::shared_ptr<infinicore::Memory> workspace;
    };
    static std::mutex mutex;
    static auto &streams = *new std::map<Device::Index, Stream>; // outlives InfiniCore's allocator at exit

    rapt_exec exec{};
    exec.size = sizeof exec;
    if (device.getType() == Device::Type::CPU)
        return exec;
    const std::lock_guard lock(mutex);
    if (const auto known = streams.find(device.getIndex()); known != streams.end())
        return known->second.exec;
    infinicore::context::setDevice(device);
    check(name, rapt_workspace_size(device_of(device), &exec.workspace_bytes));
    const auto workspace = infinicore::context::allocateMemory(static_cast<size_t>(exec.workspace_bytes));
    exec.stream = infinicore::context::getStream();
    exec.workspace = workspace->data();
    check(name, rapt_workspace_init(device_of(device), &exec));
    exec.workspace_ready = 1;
    streams[device.getIndex()] = {exec, workspace};
    return exec;
}

} // namespace

rapt_tensor describe(const char *name, const Tensor &tensor) {
    if (tensor->ndim() > RAPT_MAX_DIMS)
        throw std::runtime_error(std::string(name) + " has " + std::to_string(tensor->ndim()) +
                                 " axes, which is more than Rapt takes");
    rapt_tensor result{};
    result.data = const_cast<std::byte *>(tensor->data());
    result.dtype = dtype_of(name, tensor->dtype());
    result.device = device_of(tensor->device());
    result.ndim = static_cast<int64_t>(tensor->ndim());
    for (size_t axis = 0; axis < tensor->ndim(); axis++) {
        result.shape[axis] = static_cast<int64_t>(tensor->size(axis));
        result.strides[axis] = tensor->stride(axis);
    }
    return result;
}

rapt_tensor describe(const char *name, const OptionalTensor &tensor) {
    return tensor ? describe(name, *tensor) : rapt_tensor{};
}

Plan plan_call(const char *name, const Device &device, Call call) {
    if (device.getType() == Device::Type::CPU && infinicore::context::isGraphRecording())
        throw std::runtime_error(std::string(name) + " on Rapt: on a CPU, InfiniCore frees the tensors of a "
                                                     "graph before it replays them; turn graphs off");
    return [name, where = device_of(device), exec = exec_on(name, device), call = std::move(call)] {
        if (where.type == RAPT_CUDA)
            check("an earlier call", rapt_check(where, 0));
        check(name, call(&exec));
    };
}

} // namespace rapt::infini
