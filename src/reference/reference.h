#ifndef RAPT_REFERENCE_REFERENCE_H
#define RAPT_REFERENCE_REFERENCE_H

#include "plan/problem.h"

#define RAPT_DECLARE_REFERENCE(name, FEATURE) rapt_status rapt_reference_##name(const rapt_problem *problem);
RAPT_OPERATORS(RAPT_DECLARE_REFERENCE)

/* A whole recurrent layer of any rule. */
rapt_status rapt_reference_layer(const rapt_recurrent *p);

#endif
