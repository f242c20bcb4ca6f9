#ifndef RAPT_CPU_DECODE_H
#define RAPT_CPU_DECODE_H

#include "cpu/item.h"

/* Returns the worker's next item, which it takes from the queue in time to prefetch for it. */
const rapt_cpu_item *rapt_cpu_decode(const rapt_attention *p, const rapt_isa *isa, const rapt_cpu_item *item,
                                     const rapt_cpu_scratch *scratch, rapt_cpu_queue *queue);

#endif
