#ifndef RAPT_CPU_LIGHTNING_H
#define RAPT_CPU_LIGHTNING_H

#include "cpu/simd/simd.h"

/* Tokens at a time, a multiple of the panel width. The work inside a chunk grows with it. */
enum { RAPT_CPU_CHUNK = 16 };

rapt_status rapt_cpu_lightning(const rapt_lightning_problem *p, const rapt_simd *simd, const rapt_exec *exec);

#endif
