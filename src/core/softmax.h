#ifndef RAPT_CORE_SOFTMAX_H
#define RAPT_CORE_SOFTMAX_H

#include "core/checker.h"

/* After the queries, the cache and the rotary tables. */
void rapt_lower_softmax(rapt_checker *c, rapt_attention *p, const rapt_softmax *softmax);

#endif
