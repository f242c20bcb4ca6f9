/* The list of providers. It only grows, and is read without a lock. */
#ifndef RAPT_CORE_REGISTRY_H
#define RAPT_CORE_REGISTRY_H

#include "base/provider.h"

/* Null past the end. */
const rapt_provider *rapt_listed(int index);

/* Lists something that failed to become a provider, with the thread's message as the reason, and returns the
 * status. `declared` may be null. */
rapt_status rapt_list_absent(rapt_status status, const char *name, const rapt_provider_info *declared);

/* rapt_add_provider(), where `origin` names the plug-in until its declaration can be read. */
rapt_status rapt_list_plugin(const rapt_plugin *plugin, const char *origin);

#endif
