#ifndef RAPT_CORE_DISPATCH_H
#define RAPT_CORE_DISPATCH_H

#include "core/checker.h"

/* Ends the checks, chooses a provider, and runs the problem or answers the caller's query. */
rapt_status rapt_dispatch(rapt_checker *c, rapt_problem *problem, const rapt_exec *exec);

#endif
