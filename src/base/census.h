/* The list of every kernel, with how often each has run. The tests drive every entry. */
#ifndef RAPT_BASE_CENSUS_H
#define RAPT_BASE_CENSUS_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct rapt_kernel {
    const char *provider;
    char name[96];
    uint64_t launches;
    struct rapt_kernel *next;
} rapt_kernel;

/* Names a kernel and puts it at the end of the list, where it stays. One thread at a time may do so. */
void rapt_list_kernel(rapt_kernel *kernel, const char *provider, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

const rapt_kernel *rapt_first_kernel(void);

static inline void rapt_count_launch(rapt_kernel *kernel) {
    __atomic_fetch_add(&kernel->launches, 1, __ATOMIC_RELAXED);
}

#ifdef __cplusplus
}
#endif

#endif
