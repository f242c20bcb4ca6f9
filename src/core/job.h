#ifndef RAPT_CORE_JOB_H
#define RAPT_CORE_JOB_H

#include "base/provider.h"

/* Checks the call's index values on the host, resolves it to a rapt_job, and runs that. */
rapt_status rapt_run_plugin(const rapt_plugin *plugin, const rapt_call *call);

#endif
