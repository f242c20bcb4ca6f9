// The part of torch_mlu's header that the adapter uses.
#pragma once

#include <c10/core/Stream.h>

using cnrtQueue_t = struct cnrtQueue *;

namespace torch_mlu {

struct MLUStream {
    c10::Stream stream;
    c10::Stream unwrap() const { return stream; }
};

MLUStream getStreamFromExternal(cnrtQueue_t queue, c10::DeviceIndex device);

} // namespace torch_mlu
