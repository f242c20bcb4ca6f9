/* The instruction sets, and which of them this processor runs. */
#ifndef RAPT_CPU_ISA_H
#define RAPT_CPU_ISA_H

#include "base/census.h"
#include "cpu/simd/simd.h"
#include "plan/format.h"

/* The bodies of the drivers on one set of vectors, by the cache's type. */
typedef struct rapt_cpu_kernels {
    rapt_kernel decode[RAPT_DTYPES][RAPT_STREAM_ROWS], prefill[RAPT_DTYPES];
    rapt_kernel lightning_step, lightning_chunked, delta_step, delta_panels, layer, causal_conv, select_keys,
        compress_keys;
} rapt_cpu_kernels;

typedef struct rapt_isa {
    const char *name;
    const rapt_simd *simd;
    const rapt_matrix_unit *matrix; /* or null */
    rapt_cpu_kernels *kernels;
    rapt_kernel *matrix_prefill;
} rapt_isa;

/* Those that no instruction set has a version of. */
extern rapt_kernel rapt_cpu_append_kernel, rapt_cpu_combine_kernel, rapt_cpu_merge_kernel,
    rapt_cpu_write_kernel, rapt_cpu_read_kernel, rapt_cpu_copy_kernel;

/* The `cpu` provider's kernel families. 0 is the best that RAPT_CPU_ISA allows, and a later one is faster. */
enum {
    RAPT_ISA_BEST,
    RAPT_ISA_PORTABLE,
    RAPT_ISA_NEON,
    RAPT_ISA_AVX2,
    RAPT_ISA_AVX512,
    RAPT_ISA_AVX512BF16,
    RAPT_ISA_AMX,
    RAPT_ISA_COUNT
};
extern const char *const rapt_isa_names[RAPT_ISA_COUNT + 1];

/* Finds the instruction sets and lists their kernels, once. */
void rapt_detect_isas(void);

/* Null, with the message and the status set, if it cannot run here. */
const rapt_isa *rapt_choose_isa(int family, rapt_status *status);

#endif
