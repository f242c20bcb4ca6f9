#ifndef RAPT_CPU_CONV_H
#define RAPT_CPU_CONV_H

#include "cpu/simd/simd.h"

/* With zeros up to a whole panel. */
void rapt_widen_vector(const rapt_simd *simd, float *to, const void *from, int dtype, int count);

/* That of up to RAPT_MAX_STATE_SIZE channels. */
void rapt_load_filter(const rapt_simd *simd, rapt_filter *to, const rapt_conv *conv, int channel, int count);

/* rapt_store_history() for every request. */
void rapt_cpu_store_histories(const rapt_recurrent *p, const rapt_exec *exec);

#endif
