#ifndef RAPT_CORE_DISPATCH_H
#define RAPT_CORE_DISPATCH_H

#include "core/checker.h"
#include "core/operator.h"

/* Null, with the status and the message set, unless the chosen provider accepts the call. */
const rapt_provider *rapt_choose(rapt_call *call, rapt_plan *plan, rapt_status *status);

/* Ends the checks, chooses a provider, and runs the problem or answers the caller's query. */
rapt_status rapt_dispatch(rapt_checker *c, const rapt_operator *op, rapt_problem *problem,
                          const rapt_exec *exec);

#endif
