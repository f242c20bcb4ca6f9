/* How the recurrent operators share out a call: an item is some columns of one head's state for one request. */
#ifndef RAPT_CPU_COLUMNS_H
#define RAPT_CPU_COLUMNS_H

#include "cpu/simd/simd.h"

typedef struct rapt_cpu_columns {
    const rapt_recurrent *p;
    const rapt_simd *simd;
    void *scratch; /* the worker's */
    rapt_request r;
    int head, first, count;
} rapt_cpu_columns;

/* Clears the tokens of no request, and runs every item. */
rapt_status rapt_cpu_run_columns(const rapt_recurrent *p, const rapt_simd *simd, const rapt_exec *exec,
                                 size_t scratch_bytes, void (*run)(const rapt_cpu_columns *item));

#endif
