/* Between a problem and what it asks of a provider. */
#ifndef RAPT_CORE_NEEDS_H
#define RAPT_CORE_NEEDS_H

#include "core/checker.h"

rapt_needs rapt_needs_of(const rapt_problem *problem);

/* Checks a caller's needs, and fills in the defaults and the implied features. */
bool rapt_complete_needs(rapt_checker *c, rapt_needs *needs);

/* A decode step with these needs. It points to no memory, and serves only to choose a kernel. */
rapt_problem rapt_example_of(const rapt_needs *needs);

/* Refuses, by name, whatever lies outside a provider's declaration. */
rapt_status rapt_hold_against(const rapt_needs *needs, const rapt_provider_info *info);

#endif
