/* The public functions that are not operators. */
#include "base/device.h"

#include "base/error.h"
#include "core/checker.h"

const char *rapt_version(void) {
    return RAPT_VERSION;
}

rapt_tensor rapt_contiguous(void *data, rapt_dtype dtype, rapt_device device, int64_t ndim,
                            const int64_t *shape) {
    rapt_tensor t = {.data = data, .dtype = dtype, .device = device, .ndim = shape ? ndim : 0};
    uint64_t stride = 1;
    for (int64_t i = t.ndim <= RAPT_MAX_DIMS ? t.ndim : 0; i > 0; i--) {
        t.shape[i - 1] = shape[i - 1];
        t.strides[i - 1] = (int64_t)stride;
        stride *= (uint64_t)shape[i - 1];
    }
    return t;
}

/* Devices other than CUDA's have no workspace, captures or late faults. */
static rapt_status unless_cuda(rapt_device device) {
    rapt_checker c = {0};
    rapt_expect_device(&c, device);
    return c.status;
}

rapt_status rapt_workspace_size(rapt_device device, int64_t *bytes) {
    if (!bytes)
        return rapt_fail(RAPT_ERROR_VALUE, "bytes is null, expected a place for the answer");
    *bytes = device.type == RAPT_CUDA ? RAPT_CUDA_WORKSPACE_BYTES : 0;
    return device.type == RAPT_CUDA ? RAPT_OK : unless_cuda(device);
}

rapt_status rapt_workspace_init(rapt_device device, const rapt_exec *exec) {
    rapt_checker c = {0};
    rapt_exec ours;
    if (!rapt_take_struct(&c, "exec", &ours, sizeof ours, exec))
        return c.status;
    return device.type == RAPT_CUDA ? rapt_cuda_workspace_init(device.index, &ours) : unless_cuda(device);
}

rapt_status rapt_capture_id(rapt_device device, void *stream, uint64_t *id) {
    if (!id)
        return rapt_fail(RAPT_ERROR_VALUE, "id is null, expected a place for the answer");
    *id = 0;
    return device.type == RAPT_CUDA ? rapt_cuda_capture_id(device.index, stream, id) : unless_cuda(device);
}

rapt_status rapt_check(rapt_device device, int wait) {
    return device.type == RAPT_CUDA ? rapt_cuda_fault(device.index, wait != 0, true) : unless_cuda(device);
}

rapt_status rapt_peek(rapt_device device) {
    return device.type == RAPT_CUDA ? rapt_cuda_fault(device.index, false, false) : unless_cuda(device);
}
