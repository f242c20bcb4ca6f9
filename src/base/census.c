#include "base/census.h"

#include <stdarg.h>
#include <stdio.h>

static rapt_kernel *first, **end = &first;

void rapt_list_kernel(rapt_kernel *kernel, const char *provider, const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(kernel->name, sizeof kernel->name, format, args);
    va_end(args);
    kernel->provider = provider;
    *end = kernel;
    end = &kernel->next;
}

const rapt_kernel *rapt_first_kernel(void) {
    return first;
}
