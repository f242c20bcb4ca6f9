/* The `cpu` provider: picks the instruction set and the driver. */
#include "base/provider.h"

#include "cpu/operators.h"

static const rapt_isa *isa_of(const rapt_call *call, rapt_status *status) {
    const rapt_isa *isa = rapt_choose_isa(call->family, status);
    const bool is_too_wide = isa && call->problem->op == RAPT_OP_LIGHTNING && isa->simd->panel > RAPT_CPU_CHUNK;
    return is_too_wide ? rapt_choose_isa(RAPT_ISA_AVX2, status) : isa;
}

static rapt_status supports(rapt_call *call, rapt_plan *plan) {
    rapt_status status;
    const rapt_isa *isa = isa_of(call, &status);
    if (isa) {
        plan->kernel = isa->name;
        plan->tuned = isa->simd != &rapt_simd_portable;
    }
    return status;
}

static rapt_status run(const rapt_call *call) {
#define DRIVER(name, FEATURE) rapt_cpu_##name,
    static rapt_status (*const drivers[])(const rapt_problem *, const rapt_isa *,
                                          const rapt_exec *) = {RAPT_OPERATORS(DRIVER)};
    rapt_status status;
    const rapt_isa *isa = isa_of(call, &status);
    return isa ? drivers[call->problem->op](call->problem, isa, &call->exec) : status;
}

const rapt_provider rapt_cpu_provider = {.info = {.name = "cpu",
                                                  .device_type = RAPT_CPU,
                                                  .is_default = 1,
                                                  .dtypes = RAPT_FLOAT_TYPES,
                                                  .max_head_size = RAPT_MAX_HEAD_SIZE,
                                                  .features = RAPT_OWN_FEATURES,
                                                  .tested_on = "x86-64; Arm only under qemu"},
                                         .families = rapt_isa_names,
                                         .supports = supports,
                                         .run = run,
                                         .list_kernels = rapt_detect_isas};
