#ifndef RAPT_CORE_VALUES_H
#define RAPT_CORE_VALUES_H

#include "plan/fault.h"

/* Checks every index value that a problem in host memory will use. */
rapt_status rapt_check_values(const rapt_problem *problem);

#endif
