// Cards whose tensors say `cuda`.
#pragma once

#include <c10/cuda/CUDAStream.h>

constexpr c10::DeviceType TORCH_DEVICE = c10::DeviceType::CUDA;

inline c10::Stream torch_stream(void *stream, c10::DeviceIndex device) {
    return (stream ? c10::cuda::getStreamFromExternal(static_cast<cudaStream_t>(stream), device)
                   : c10::cuda::getDefaultCUDAStream(device))
        .unwrap();
}
