// One of InfiniCore's operators as a call of Rapt's. InfiniCore plans a call once, and then runs it at once, or
// at each replay of a graph. The tensors' memory stays where it is between the two.
#ifndef RAPT_PROVIDERS_INFINICORE_OPERATOR_H
#define RAPT_PROVIDERS_INFINICORE_OPERATOR_H

#include <exception>
#include <functional>
#include <optional>
#include <utility>

#include <infinicore/tensor.hpp>
#include <rapt/rapt.h>

namespace rapt::infini {

using infinicore::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Call = std::function<rapt_status(const rapt_exec *)>;

// `name` is for the error, if Rapt has no such tensors.
rapt_tensor describe(const char *name, const Tensor &tensor);
rapt_tensor describe(const char *name, const OptionalTensor &tensor);

inline rapt_tensor transposed(rapt_tensor tensor, int a, int b) {
    std::swap(tensor.shape[a], tensor.shape[b]);
    std::swap(tensor.strides[a], tensor.strides[b]);
    return tensor;
}

using Plan = std::function<void()>;

// `name` is the operator's, for errors.
Plan plan_call(const char *name, const infinicore::Device &device, Call call);

// An error waits for the run: InfiniCore's operators do not survive one from their planner.
template <auto PLANNER, typename... Arguments>
void *new_plan(Arguments... arguments) { // NOLINT(performance-unnecessary-value-param)
    try {
        return new Plan(PLANNER(arguments...));
    } catch (...) {
        return new Plan([error = std::current_exception()] { std::rethrow_exception(error); });
    }
}

// Takes the operator over on the CPU and on NVIDIA's GPUs.
template <typename Operator, auto PLANNER>
bool take_over() noexcept {
    for (const auto device : {infinicore::Device::Type::CPU, infinicore::Device::Type::NVIDIA}) {
        Operator::plan_dispatcher().registerDevice(device, new_plan<PLANNER>);
        Operator::run_dispatcher().registerDevice(device, [](void *plan) { (*static_cast<Plan *>(plan))(); });
        Operator::cleanup_dispatcher().registerDevice(
            device, [](void **plan) { delete static_cast<Plan *>(std::exchange(*plan, nullptr)); });
    }
    return true;
}

} // namespace rapt::infini

#endif
