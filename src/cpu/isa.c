#define _DEFAULT_SOURCE /* NOLINT(bugprone-reserved-identifier): for syscall() */

#include "cpu/isa.h"

#include "base/error.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if RAPT_MATRIX_UNITS
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

const char *const rapt_isa_names[] = {"", "portable", "neon", "avx2", "avx512", "avx512bf16", "amx", NULL};

static rapt_isa found[RAPT_ISA_COUNT]; /* without a name where the processor or the build lacks one */
static char forced[32];                /* RAPT_CPU_ISA */
static int best;                       /* 0 if that names nothing that is found */

#if RAPT_MATRIX_UNITS
static bool may_use_amx(void) {
    enum { BF16_AND_TILES = 1 << 22 | 1 << 24, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    unsigned unused, features = 0;
    __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
    /* Linux gives a process the tiles only when it asks. */
    return (features & BF16_AND_TILES) == BF16_AND_TILES && __builtin_cpu_supports("avx512bf16") &&
           syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#endif

rapt_kernel rapt_cpu_append_kernel, rapt_cpu_combine_kernel, rapt_cpu_merge_kernel, rapt_cpu_write_kernel,
    rapt_cpu_read_kernel, rapt_cpu_copy_kernel;

static void list_kernels(rapt_cpu_kernels *kernels, const char *provider, const rapt_simd *simd) {
    for (int dtype = 0; dtype < RAPT_DTYPES; dtype++) {
        if (!(RAPT_TYPE(dtype) & RAPT_CACHE_TYPES))
            continue;
        const char *type = rapt_dtype_name(dtype);
        rapt_list_kernel(&kernels->prefill[dtype], provider, "prefill<%s>", type);
        for (int rows = 1; rows <= RAPT_STREAM_ROWS; rows++)
            rapt_list_kernel(&kernels->decode[dtype][rows - 1], provider, "decode<%s, %d>", type, rows);
    }
    rapt_list_kernel(&kernels->select_keys, provider, "select_keys");
    rapt_list_kernel(&kernels->compress_keys, provider, "compress_keys");
    rapt_list_kernel(&kernels->delta_step, provider, "delta_step");
    rapt_list_kernel(&kernels->delta_panels, provider, "delta_panels");
    rapt_list_kernel(&kernels->layer, provider, "recurrent_layer");
    rapt_list_kernel(&kernels->causal_conv, provider, "causal_conv");
    if (simd->panel <= RAPT_CPU_CHUNK) {
        rapt_list_kernel(&kernels->lightning_step, provider, "lightning_step");
        rapt_list_kernel(&kernels->lightning_chunked, provider, "lightning_chunked");
    }
}

/* A matrix unit comes with AVX-512's vectors. */
static void add(int family, const rapt_simd *simd, const rapt_matrix_unit *matrix) {
    static rapt_cpu_kernels kernels[RAPT_ISA_AVX512 + 1];
    static rapt_kernel prefills[RAPT_ISA_COUNT];
    static char providers[RAPT_ISA_COUNT][16];
    found[family] = (rapt_isa){rapt_isa_names[family], simd, matrix,
                               &kernels[rapt_min(family, RAPT_ISA_AVX512)], &prefills[family]};
    snprintf(providers[family], sizeof *providers, "cpu:%s", rapt_isa_names[family]);
    if (matrix)
        rapt_list_kernel(&prefills[family], providers[family], "prefill<bfloat16>");
    else
        list_kernels(found[family].kernels, providers[family], simd);
    if (!*forced || strcmp(forced, rapt_isa_names[family]) == 0)
        best = family;
}

static void detect(void) {
    const char *value = getenv("RAPT_CPU_ISA");
    snprintf(forced, sizeof forced, "%s", value ? value : "");
    rapt_list_kernel(&rapt_cpu_append_kernel, "cpu", "append");
    rapt_list_kernel(&rapt_cpu_combine_kernel, "cpu", "combine");
    rapt_list_kernel(&rapt_cpu_merge_kernel, "cpu", "merge");
    rapt_list_kernel(&rapt_cpu_write_kernel, "cpu", "write");
    rapt_list_kernel(&rapt_cpu_read_kernel, "cpu", "read");
    rapt_list_kernel(&rapt_cpu_copy_kernel, "cpu", "copy_slots");
    add(RAPT_ISA_PORTABLE, &rapt_simd_portable, NULL);
#ifdef __aarch64__
    add(RAPT_ISA_NEON, &rapt_simd_neon, NULL);
#endif
#ifdef __x86_64__
    /* Every processor with both of these has F16C too. */
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
        return;
    add(RAPT_ISA_AVX2, &rapt_simd_avx2, NULL);
    if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq") ||
        !__builtin_cpu_supports("avx512vl"))
        return;
    add(RAPT_ISA_AVX512, &rapt_simd_avx512, NULL);
#endif
#if RAPT_MATRIX_UNITS
    /* These are known to beat fp32 only on AMD's cores. */
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"))
        add(RAPT_ISA_AVX512BF16, &rapt_simd_avx512, &rapt_matrix_avx512bf16);
    if (may_use_amx())
        add(RAPT_ISA_AMX, &rapt_simd_avx512, &rapt_matrix_amx);
#endif
}

void rapt_detect_isas(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, detect);
}

const rapt_isa *rapt_choose_isa(int family, rapt_status *status) {
    rapt_detect_isas();
    *status = RAPT_OK;
    if (!best) {
        *status = rapt_fail(RAPT_ERROR_VALUE, "RAPT_CPU_ISA is '%s', expected one that runs here:", forced);
        for (int i = 0; i < RAPT_ISA_COUNT; i++)
            if (found[i].name)
                rapt_fail_more(" %s", found[i].name);
    } else if (family && !found[family].name) {
        *status = rapt_fail(RAPT_ERROR_UNSUPPORTED, "this processor, or this build, lacks %s",
                            rapt_isa_names[family]);
    } else if (family > best) {
        *status = rapt_fail(RAPT_ERROR_UNSUPPORTED, "RAPT_CPU_ISA is %s, which is below %s", forced,
                            rapt_isa_names[family]);
    }
    return *status ? NULL : &found[family ? family : best];
}
