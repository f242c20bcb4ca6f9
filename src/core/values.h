#ifndef RAPT_CORE_VALUES_H
#define RAPT_CORE_VALUES_H

#include "plan/fault.h"

/* Checks every index value that a problem in host memory will use. */
bool rapt_values_are_legal(const rapt_problem *problem, rapt_fault *fault);

#endif
