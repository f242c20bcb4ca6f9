/* Shared prefixes. The queries of each group attend to its prefix as one sequence of a second problem, and
 * rapt_cpu_emit() merges that result with each member's own. */
#ifndef RAPT_CPU_PREFIX_H
#define RAPT_CPU_PREFIX_H

#include "cpu/item.h"

typedef struct rapt_cpu_prefixes {
    rapt_attention problem;     /* its batch is 0 if nothing is shared */
    rapt_cpu_prefix *sequences; /* one for each of the first problem's, or null */
    void *indices, *rows;
} rapt_cpu_prefixes;

/* Fills in a zeroed struct, which the caller frees in any case. False if memory ran out. */
bool rapt_cpu_find_prefixes(const rapt_attention *p, const rapt_simd *simd, rapt_cpu_prefixes *found);
void rapt_cpu_free_prefixes(rapt_cpu_prefixes *found);

#endif
