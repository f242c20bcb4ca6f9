/* The calling thread's error message. */
#ifndef RAPT_BASE_ERROR_H
#define RAPT_BASE_ERROR_H

#include "plan/fault.h"

#include <rapt/provider.h>
#include <stdarg.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Each sets the message and returns the status. */
rapt_status rapt_fail(rapt_status status, const char *format, ...) __attribute__((format(printf, 2, 3)));
rapt_status rapt_vfail(rapt_status status, const char *format, va_list args);
rapt_status rapt_fail_fault(const rapt_fault *fault);

/* For what a plug-in's function returned, which may be RAPT_OK. */
rapt_status rapt_fail_reason(rapt_status status, const rapt_reason *why);

const char *rapt_dtype_name(int64_t dtype);

/* Adds to the message. */
void rapt_fail_more(const char *format, ...) __attribute__((format(printf, 1, 2)));

#ifdef __cplusplus
}
#endif

#endif
