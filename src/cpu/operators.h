#ifndef RAPT_CPU_OPERATORS_H
#define RAPT_CPU_OPERATORS_H

#include "cpu/isa.h"

#define RAPT_DECLARE_CPU(name, FEATURE)                                                                        \
    rapt_status rapt_cpu_##name(const rapt_problem *problem, const rapt_isa *isa, const rapt_exec *exec);
RAPT_OPERATORS(RAPT_DECLARE_CPU)

/* The first step of rapt_cpu_softmax(). */
void rapt_cpu_append(const rapt_attention *p, const rapt_exec *exec);

/* A whole recurrent layer of any rule. */
rapt_status rapt_cpu_layer(const rapt_recurrent *p, const rapt_isa *isa, const rapt_exec *exec);

#endif
