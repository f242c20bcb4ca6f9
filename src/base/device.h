/* What the public device functions need from the CUDA runtime. */
#ifndef RAPT_BASE_DEVICE_H
#define RAPT_BASE_DEVICE_H

#include "plan/problem.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { RAPT_CUDA_WORKSPACE_BYTES = 16 << 20 };

rapt_status rapt_cuda_workspace_init(int64_t index, const rapt_exec *exec);
rapt_status rapt_cuda_capture_id(int64_t index, void *stream, uint64_t *id);
/* An index of -1 covers every device that Rapt has used. */
rapt_status rapt_cuda_fault(int64_t index, bool wait, bool forget);

#ifdef __cplusplus
}
#endif

#endif
