#pragma once

#include <framework/core/MLUStream.h>

constexpr c10::DeviceType TORCH_DEVICE = c10::DeviceType::PrivateUse1;

inline c10::Stream torch_stream(void *stream, c10::DeviceIndex device) {
    return torch_mlu::getStreamFromExternal(static_cast<cnrtQueue_t>(stream), device).unwrap();
}
