/* The instruction sets, and which of them this processor runs. */
#ifndef RAPT_CPU_ISA_H
#define RAPT_CPU_ISA_H

#include "cpu/simd/simd.h"

typedef struct rapt_isa {
    const char *name;
    const rapt_simd *simd;
    const rapt_matrix_unit *matrix; /* or null */
} rapt_isa;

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

/* Null, with the message and the status set, if it cannot run here. */
const rapt_isa *rapt_choose_isa(int family, rapt_status *status);

#endif
