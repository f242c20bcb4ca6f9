// A strided view of device memory, and views of that.
#pragma once

#include "common/plugin.h"

#include <initializer_list>
#include <utility>

struct view : rapt_tensor {
    view(const rapt_tensor &t) : rapt_tensor(t) {}

    // Contiguous.
    view(void *memory, int64_t type, const std::vector<int64_t> &sizes) : rapt_tensor() {
        data = memory;
        dtype = type;
        ndim = static_cast<int64_t>(sizes.size());
        for (int64_t i = ndim - 1, stride = 1; i >= 0; stride *= sizes[i--]) {
            shape[i] = sizes[i];
            strides[i] = stride;
        }
    }

    std::vector<int64_t> sizes() const { return {shape, shape + ndim}; }

    int64_t count() const {
        int64_t product = 1;
        for (const int64_t size : sizes())
            product *= size;
        return product;
    }

    // And aligned, as the attention operator wants its operands.
    bool is_contiguous() const {
        const view packed(data, dtype, sizes());
        for (int i = 0; i < ndim; i++)
            if (shape[i] > 1 && strides[i] != packed.strides[i])
                return false;
        return reinterpret_cast<uintptr_t>(data) % 32 == 0;
    }

    // Of a contiguous view.
    view reshaped(const std::vector<int64_t> &to) const { return {data, dtype, to}; }

    view slice(int dim, int64_t first, int64_t length) const {
        view part = *this;
        part.data = static_cast<char *>(data) + first * strides[dim] * element_bytes(dtype);
        part.shape[dim] = length;
        return part;
    }

    // Drops the first dimension.
    view operator[](int64_t index) const {
        view part = slice(0, index, 1);
        for (int i = 0; i + 1 < ndim; i++) {
            part.shape[i] = shape[i + 1];
            part.strides[i] = strides[i + 1];
        }
        part.ndim--;
        return part;
    }

    view transposed(int a, int b) const {
        view turned = *this;
        std::swap(turned.shape[a], turned.shape[b]);
        std::swap(turned.strides[a], turned.strides[b]);
        return turned;
    }
};
