#ifndef RAPT_CPU_LIGHTNING_H
#define RAPT_CPU_LIGHTNING_H

#include "cpu/isa.h"

rapt_status rapt_cpu_lightning(const rapt_lightning_problem *p, const rapt_isa *isa, const rapt_exec *exec);

#endif
