/* A problem whose index tensors have been copied to the host. */
#ifndef RAPT_CORE_MIRROR_H
#define RAPT_CORE_MIRROR_H

#include "base/provider.h"

enum { RAPT_MIRROR_BLOCKS = 16 };

/* The first failure sticks. */
typedef struct rapt_mirror {
    rapt_status status;
    rapt_problem problem;
    int block_count;
    void *blocks[RAPT_MIRROR_BLOCKS];
} rapt_mirror;

/* Also checks the values. Close it even if it failed. */
rapt_mirror rapt_open_mirror(const rapt_plugin *plugin, const rapt_call *call);
void rapt_close_mirror(rapt_mirror *mirror);

/* Zeros that last until the mirror is closed; null on failure. */
void *rapt_mirror_array(rapt_mirror *mirror, int64_t count, size_t size);

#endif
