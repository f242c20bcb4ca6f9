#include "core/dispatch.h"

#include "core/error.h"
#include "core/provider.h"
#include "core/values.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A device's default comes first. */
static const rapt_provider *const providers[] = {&rapt_cpu_provider, &rapt_cuda_provider,
                                                 &rapt_reference_provider};
enum { PROVIDER_COUNT = sizeof providers / sizeof providers[0] };

static bool is_named(const rapt_provider *provider, const char *choice, size_t length, int64_t device_type) {
    if (strspn(choice, "0123456789") == length && length > 0)
        return provider->device_type == device_type && strtol(choice, NULL, 10) == provider->slot;
    return strlen(provider->name) == length && strncmp(provider->name, choice, length) == 0;
}

static rapt_status choose_family(const rapt_provider *provider, const char *name, rapt_call *call) {
    for (call->family = 1; provider->families[call->family]; call->family++)
        if (strcmp(provider->families[call->family], name) == 0)
            return RAPT_OK;
    rapt_fail(RAPT_ERROR_VALUE, "provider is '%.40s', expected '%s'", call->exec.provider, provider->name);
    for (int i = 1; provider->families[i]; i++)
        rapt_fail_more(" or '%s:%s'", provider->name, provider->families[i]);
    return RAPT_ERROR_VALUE;
}

/* Null, with the status and the message set, if the call names no provider. */
static const rapt_provider *choose(rapt_call *call, rapt_status *status) {
    const char *choice = call->exec.provider;
    const rapt_device device = call->problem->device;
    const size_t length = choice ? strcspn(choice, ":") : 0;
    for (int i = 0; i < PROVIDER_COUNT; i++) {
        if (choice ? !is_named(providers[i], choice, length, device.type)
                   : providers[i]->device_type != device.type)
            continue;
        *status = choice && choice[length] ? choose_family(providers[i], choice + length + 1, call) : RAPT_OK;
        return *status ? NULL : providers[i];
    }
    if (!choice) {
        *status = rapt_fail(RAPT_ERROR_UNSUPPORTED, "no provider runs on %s", rapt_name_device(device).text);
        return NULL;
    }
    *status = rapt_fail(RAPT_ERROR_VALUE, "provider is '%.40s', expected a name or slot for %s:", choice,
                        rapt_name_device(device).text);
    for (int i = 0; i < PROVIDER_COUNT; i++)
        if (providers[i]->device_type == device.type)
            rapt_fail_more(" %s (%d)", providers[i]->name, providers[i]->slot);
    return NULL;
}

static rapt_status ask(const rapt_provider *provider, const rapt_call *call, rapt_plan *plan) {
    if (provider->device_type != call->problem->device.type)
        return rapt_fail(RAPT_ERROR_UNSUPPORTED, "the tensors are on %s",
                         rapt_name_device(call->problem->device).text);
    plan->provider = provider->name;
    return provider->supports(call, plan);
}

static rapt_status explain_refusal(const rapt_provider *refuser, rapt_call call) {
    char reason[400], others[200] = "";
    snprintf(reason, sizeof reason, "%s", rapt_last_error());
    call.family = 0;
    for (int i = 0; i < PROVIDER_COUNT; i++) {
        rapt_plan plan;
        const size_t used = strlen(others);
        if (ask(providers[i], &call, &plan) == RAPT_OK)
            snprintf(others + used, sizeof others - used, "%s%s", used ? ", " : "", providers[i]->name);
    }
    return rapt_fail(
        RAPT_ERROR_UNSUPPORTED, "provider '%.40s' refuses this call: %s. Providers that accept it: %s",
        call.exec.provider ? call.exec.provider : refuser->name, reason, *others ? others : "none");
}

static rapt_status answer(rapt_checker *c, rapt_plan *query, rapt_plan plan) {
    plan.size = query->size;
    if (rapt_require(c, plan.size >= sizeof plan.size,
                     "exec.query->size is %" PRIu64 ", expected the size of the struct", plan.size))
        memcpy(query, &plan, plan.size < sizeof plan ? plan.size : sizeof plan);
    return c->status;
}

rapt_status rapt_dispatch(rapt_checker *c, rapt_problem *problem, const rapt_exec *exec) {
    rapt_call call = {.problem = problem};
    rapt_expect_apart(c);
    rapt_take_struct(c, "exec", &call.exec, sizeof call.exec, exec);
    rapt_require(c, call.exec.max_workers >= 0, "exec.max_workers is %" PRId64 ", expected 0 or more",
                 call.exec.max_workers);
    if (!rapt_require(c, !call.exec.parallel_for || call.exec.max_workers,
                      "exec.parallel_for is given without exec.max_workers, the size of the pool"))
        return c->status;
    problem->device = c->device;

    rapt_status status = RAPT_OK;
    const rapt_provider *provider = choose(&call, &status);
    if (!provider)
        return status;
    rapt_plan plan = {0};
    status = ask(provider, &call, &plan);
    if (status)
        return status == RAPT_ERROR_UNSUPPORTED ? explain_refusal(provider, call) : status;
    if (call.exec.query)
        return answer(c, call.exec.query, plan);
    status = problem->device.type == RAPT_CPU ? rapt_check_values(problem) : RAPT_OK;
    if (status)
        return status;
    return provider->run(&call);
}
