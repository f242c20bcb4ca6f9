#ifndef RAPT_REFERENCE_REFERENCE_H
#define RAPT_REFERENCE_REFERENCE_H

#include "plan/problem.h"

void rapt_reference_lightning(const rapt_lightning_problem *p);

#endif
