#ifndef RAPT_CPU_PREFILL_H
#define RAPT_CPU_PREFILL_H

#include "cpu/item.h"

void rapt_cpu_prefill(const rapt_attention *p, const rapt_isa *isa, const rapt_cpu_item *item,
                      const rapt_cpu_scratch *scratch);

#endif
