// As much of InfiniCore's C++ interface as the adapter uses, on the CPU. The other headers only name this.
#ifndef STAND_IN_INFINICORE_TENSOR_HPP
#define STAND_IN_INFINICORE_TENSOR_HPP

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace infinicore {

enum class DataType { F16, BF16, F32, F64, F8, I32, I64 };
std::string toString(DataType dtype);

struct Device {
    using Index = size_t;
    enum class Type { CPU, NVIDIA, ASCEND };
    static Device cpu() { return {}; }
    Type getType() const { return Type::CPU; }
    Index getIndex() const { return 0; }
};

struct Memory {
    std::vector<std::byte> bytes;
    std::byte *data() { return bytes.data(); }
};

class Tensor {
  public:
    Tensor(void *data, DataType dtype, std::vector<size_t> shape, std::vector<ptrdiff_t> strides);
    static Tensor empty(const std::vector<size_t> &shape, DataType dtype, Device device);
    const Tensor *operator->() const { return this; }
    std::byte *data() const { return data_; }
    DataType dtype() const { return dtype_; }
    Device device() const { return {}; }
    size_t ndim() const { return shape_.size(); }
    size_t size(size_t axis) const { return shape_.at(axis); }
    ptrdiff_t stride(size_t axis) const { return strides_.at(axis); }
    Tensor to(Device /*device*/) const { return *this; }
    void copy_from(const Tensor &source) const; // of contiguous float32

  private:
    std::byte *data_;
    DataType dtype_;
    std::vector<size_t> shape_;
    std::vector<ptrdiff_t> strides_;
    std::shared_ptr<Memory> memory_;
};

namespace context {
void setDevice(Device device);
void *getStream();
bool isGraphRecording();
std::shared_ptr<Memory> allocateMemory(size_t bytes);
} // namespace context

namespace op {

template <typename Function> struct Dispatcher {
    std::map<Device::Type, Function *> table;
    void registerDevice(Device::Type device, Function *function) { table[device] = function; }
};

template <typename... Arguments> struct Operator {
    static Dispatcher<void *(Arguments...)> &plan_dispatcher();
    static Dispatcher<void(void *)> &run_dispatcher();
    static Dispatcher<void(void **)> &cleanup_dispatcher();
};

using Out = Tensor;
using In = const Tensor &;
using Maybe = std::optional<Tensor>;
using MhaKVCache = Operator<Out, In, In, In, In, In, Maybe, float>;
using MultiheadAttentionVarlen = Operator<Out, In, In, In, In, In, Maybe, int, int, Maybe, float>;
using PagedCaching = Operator<Out, Out, In, In, In>;
using RecurrentGatedDeltaRule = Operator<Out, Out, Maybe, In, In, In, In, In, Maybe, Maybe, bool>;
using ChunkGatedDeltaRule = Operator<Out, Out, Maybe, In, In, In, In, In, Maybe, Maybe, Maybe, bool, size_t>;
using KimiDeltaAttention = Operator<Out, Out, Maybe, In, In, In, In, In, In, In, Maybe, Maybe, Maybe, float, float, bool>;

} // namespace op
} // namespace infinicore
#pragma GCC visibility pop

#endif
