// Stands in for libinfinicore_cpp_api, and lets a test plan and run its operators.
#include <cstring>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <tuple>
#include <type_traits>
#include <utility>

#include <infinicore/tensor.hpp>

namespace infinicore {

std::string toString(DataType dtype) {
    return dtype == DataType::F64 ? "F64" : "a known type";
}

Tensor::Tensor(void *data, DataType dtype, std::vector<size_t> shape, std::vector<ptrdiff_t> strides)
    : data_(static_cast<std::byte *>(data)), dtype_(dtype), shape_(std::move(shape)),
      strides_(std::move(strides)) {}

Tensor Tensor::empty(const std::vector<size_t> &shape, DataType dtype, Device /*device*/) {
    const auto memory = context::allocateMemory(shape.at(0) * sizeof(int64_t));
    Tensor vector(memory->data(), dtype, {shape[0]}, {1});
    vector.memory_ = memory;
    return vector;
}

void Tensor::copy_from(const Tensor &source) const {
    std::memcpy(data_, source.data_,
                std::accumulate(shape_.begin(), shape_.end(), sizeof(float), std::multiplies()));
}

extern "C" {
bool is_recording = false;
}
bool context::isGraphRecording() {
    return is_recording;
}
void context::setDevice(Device /*device*/) {}
void *context::getStream() {
    return nullptr;
}
std::shared_ptr<Memory> context::allocateMemory(size_t bytes) {
    return std::make_shared<Memory>(Memory{std::vector<std::byte>(bytes)});
}

namespace op {

template <typename... Arguments>
Dispatcher<void *(Arguments...)> &Operator<Arguments...>::plan_dispatcher() {
    static Dispatcher<void *(Arguments...)> dispatcher;
    return dispatcher;
}
template <typename... Arguments>
Dispatcher<void(void *)> &Operator<Arguments...>::run_dispatcher() {
    static Dispatcher<void(void *)> dispatcher;
    return dispatcher;
}
template <typename... Arguments>
Dispatcher<void(void **)> &Operator<Arguments...>::cleanup_dispatcher() {
    static Dispatcher<void(void **)> dispatcher;
    return dispatcher;
}

namespace {

// A tensor, or with an `ndim` of -1 a number or nothing.
struct Argument {
    void *data;
    int64_t dtype, ndim, shape[5], strides[5];
    double number;
};

template <typename Type>
Type convert(const Argument &a) {
    if constexpr (std::is_arithmetic_v<Type>)
        return static_cast<Type>(a.number);
    else if constexpr (std::is_same_v<Type, Maybe>)
        return a.ndim < 0 ? Maybe() : convert<Tensor>(a);
    else
        return {a.data,
                static_cast<DataType>(a.dtype),
                {a.shape, a.shape + a.ndim},
                {a.strides, a.strides + a.ndim}};
}

// As in InfiniCore, an exception from the planner is fatal.
template <typename... Arguments>
void *plan(Operator<Arguments...> op, const Argument *next) noexcept { // NOLINT
    const std::tuple<std::decay_t<Arguments>...> arguments{convert<std::decay_t<Arguments>>(*next++)...};
    return std::apply(op.plan_dispatcher().table.at(Device::Type::CPU), arguments);
}

template <typename Op>
const char *execute(const Argument *arguments, void (*before_run)()) {
    static std::string error;
    error.clear();
    void *planned = plan(Op(), arguments);
    before_run();
    try {
        Op::run_dispatcher().table.at(Device::Type::CPU)(planned);
    } catch (const std::runtime_error &thrown) {
        error = thrown.what();
    }
    Op::cleanup_dispatcher().table.at(Device::Type::CPU)(&planned);
    return error.c_str();
}

} // namespace

// Gives the error's message, which is empty if there is none.
#define EXPORT(NAME)                                                                                           \
    extern "C" const char *execute_##NAME(const void *arguments, void (*before_run)()) {                       \
        return execute<NAME>(static_cast<const Argument *>(arguments), before_run);                            \
    }
EXPORT(MhaKVCache)
EXPORT(MultiheadAttentionVarlen)
EXPORT(PagedCaching)
EXPORT(RecurrentGatedDeltaRule)
EXPORT(ChunkGatedDeltaRule)
EXPORT(KimiDeltaAttention)

} // namespace op
} // namespace infinicore
