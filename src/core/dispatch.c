/* Chooses a provider, asks it, and runs it. */
#include "core/dispatch.h"

#include "base/device.h"
#include "base/error.h"
#include "core/plugins.h"
#include "core/registry.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char preferred[64]; /* RAPT_PROVIDER */

static void read_environment(void) {
    const char *value = getenv("RAPT_PROVIDER");
    snprintf(preferred, sizeof preferred, "%s", value ? value : "");
}

static bool runs_on(const rapt_provider_info *info, int64_t device_type) {
    return !info->device_type || info->device_type == device_type;
}

/* Ascend's and Cambricon's own providers are plug-ins, and their absence should not go unnoticed. */
static const char *plugin_for(int64_t device_type) {
    return device_type == RAPT_NPU ? "ascend" : device_type == RAPT_MLU ? "cambricon" : NULL;
}

static bool is_chosen(const rapt_provider_info *info, const char *choice, int64_t device_type) {
    if (!choice && !info->device_type)
        return info->is_default && (device_type == RAPT_MUSA || device_type == RAPT_OTHER_DEVICE);
    if (!choice)
        return info->is_default && info->device_type == device_type;
    const size_t length = strcspn(choice, ":");
    if (length && strspn(choice, "0123456789") == length)
        return runs_on(info, device_type) && strtol(choice, NULL, 10) == info->slot;
    return strncmp(info->name, choice, length) == 0 && !info->name[length];
}

/* Of several, the last one; but one that is absent never hides one that works. */
static const rapt_provider *find(const char *choice, int64_t device_type) {
    const rapt_provider *found = NULL, *provider;
    for (int i = 0; (provider = rapt_listed(i)) != NULL; i++)
        if (is_chosen(&provider->info, choice, device_type) &&
            (!found || found->info.absent || !provider->info.absent))
            found = provider;
    return found;
}

static rapt_status explain_unknown(const rapt_call *call) {
    const rapt_device device = call->needs.device;
    const char *choice = call->exec.provider;
    const rapt_status status = choice ? RAPT_ERROR_VALUE : RAPT_ERROR_UNSUPPORTED;
    if (choice)
        rapt_fail(status, "%s is '%.40s', expected a name or slot for %s:",
                  choice == preferred ? "RAPT_PROVIDER" : "provider", choice, rapt_name_device(device).text);
    else if (plugin_for(device.type))
        rapt_fail(status,
                  "the provider for %s is not installed; build it with `rapt plugin %s`, or choose one of:",
                  rapt_name_device(device).text, plugin_for(device.type));
    else
        rapt_fail(status, "no provider runs on %s by default; there are:", rapt_name_device(device).text);
    for (int i = 0; rapt_listed(i); i++)
        if (runs_on(&rapt_listed(i)->info, device.type))
            rapt_fail_more(" %s (%" PRId64 ")", rapt_listed(i)->info.name, rapt_listed(i)->info.slot);
    for (int i = 0; rapt_listed(i); i++)
        if (rapt_listed(i)->info.device_type == -1)
            rapt_fail_more(". Note that %s", rapt_listed(i)->info.absent);
    return status;
}

static rapt_status choose_family(const rapt_provider *provider, const char *name, rapt_call *call) {
    const char *const *families = provider->families;
    for (call->family = 1; families && families[call->family]; call->family++)
        if (strcmp(families[call->family], name) == 0)
            return RAPT_OK;
    rapt_fail(RAPT_ERROR_VALUE, "provider is '%.40s', expected '%s'", call->exec.provider, provider->info.name);
    for (int i = 1; families && families[i]; i++)
        rapt_fail_more(" or '%s:%s'", provider->info.name, families[i]);
    return RAPT_ERROR_VALUE;
}

/* Refuses, by name, whatever lies outside a provider's declaration. */
static rapt_status hold_against(const rapt_needs *needs, const rapt_provider_info *info) {
    if (info->device_type && info->device_type != needs->device.type && info->device_type != -1)
        return rapt_fail(RAPT_ERROR_UNSUPPORTED, "the tensors are on %s", rapt_name_device(needs->device).text);
    if (info->absent)
        return rapt_fail(RAPT_ERROR_UNSUPPORTED, "%s", info->absent);
    const uint64_t missing = needs->features & ~(info->features | RAPT_FEATURE_SHARED_PREFIX);
    if (missing) {
        rapt_fail(RAPT_ERROR_UNSUPPORTED, "it lacks ");
        for (uint64_t left = missing; left; left &= left - 1) {
            const char *name = rapt_feature_name(left & -left);
            rapt_fail_more("%s%s", left == missing ? "" : ", ",
                           name ? name : "a feature that Rapt " RAPT_VERSION " does not have yet");
        }
        return RAPT_ERROR_UNSUPPORTED;
    }
    if (!(info->dtypes & RAPT_TYPE(needs->dtype)))
        return rapt_fail(RAPT_ERROR_UNSUPPORTED, "it lacks %s", rapt_dtype_name(needs->dtype));
    const int64_t size = needs->head_size > needs->value_size ? needs->head_size : needs->value_size;
    if (size > info->max_head_size && needs->features & RAPT_OPERATOR_FEATURES &
                                          ~(RAPT_FEATURE_MERGE | RAPT_FEATURE_WRITE_CACHE |
                                            RAPT_FEATURE_READ_CACHE | RAPT_FEATURE_COPY_SLOTS))
        return rapt_fail(RAPT_ERROR_UNSUPPORTED, "the head size is %" PRId64 ", and its limit is %" PRId64,
                         size, info->max_head_size);
    return RAPT_OK;
}

static rapt_status ask(const rapt_provider *provider, rapt_call *call, rapt_plan *plan) {
    rapt_status status = hold_against(&call->needs, &provider->info);
    if (status)
        return status;
    *plan = (rapt_plan){.size = sizeof *plan, .kernel = ""};
    if (provider->plugin) {
        rapt_reason why;
        why.text[0] = 0;
        rapt_needs needs = call->needs;
        needs.features &= provider->info.features;
        status = rapt_fail_reason(provider->plugin->supports(&needs, plan, &why), &why);
    } else {
        status = provider->supports(call, plan);
    }
    plan->provider = provider->info.name;
    plan->capturable = (provider->info.features & RAPT_FEATURE_GRAPH) != 0;
    return status;
}

static rapt_status explain_refusal(const rapt_provider *refuser, rapt_call call) {
    char reason[450], others[200] = "";
    snprintf(reason, sizeof reason, "%s", rapt_last_error());
    call.family = 0;
    for (int i = 0; rapt_listed(i); i++) {
        rapt_plan plan;
        const size_t used = strlen(others);
        if (ask(rapt_listed(i), &call, &plan) == RAPT_OK)
            snprintf(others + used, sizeof others - used, "%s%s", used ? ", " : "", plan.provider);
    }
    return rapt_fail(RAPT_ERROR_UNSUPPORTED,
                     "provider '%.40s'%s refuses this call: %s. Providers that accept it: %s",
                     call.exec.provider ? call.exec.provider : refuser->info.name,
                     call.exec.provider == preferred ? ", which RAPT_PROVIDER names," : "", reason,
                     *others ? others : "none");
}

const rapt_provider *rapt_choose(rapt_call *call, rapt_plan *plan, rapt_status *status) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const int64_t device_type = call->needs.device.type;
    pthread_once(&once, read_environment);
    if (!call->exec.provider && *preferred)
        call->exec.provider = preferred;
    const char *choice = call->exec.provider, *family = choice ? strchr(choice, ':') : NULL;
    const rapt_provider *provider = device_type == RAPT_CPU ? find(choice, device_type) : NULL;
    if (!provider) {
        rapt_load_installed();
        provider = find(choice, device_type);
    }
    *status = !provider ? explain_unknown(call) : family ? choose_family(provider, family + 1, call) : RAPT_OK;
    if (!provider || *status)
        return NULL;
    *status = ask(provider, call, plan);
    if (!*status)
        call->needs.features &= provider->info.features; /* a plug-in never sees a hint that it lacks */
    if (*status == RAPT_ERROR_UNSUPPORTED)
        explain_refusal(provider, *call);
    return *status ? NULL : provider;
}

/* A wait would spoil the capture, with a message that does not say why. */
static bool is_being_captured(const rapt_call *call) {
    uint64_t capture = 0;
    const rapt_device device = call->needs.device;
    return device.type == RAPT_CUDA && !rapt_cuda_capture_id(device.index, call->exec.stream, &capture) &&
           capture;
}

static rapt_status check_values(const rapt_operator *op, const rapt_problem *problem) {
    const rapt_status status = problem->window ? op->check_values(problem->window) : RAPT_OK;
    return status || !op->check_values ? status : op->check_values(problem);
}

/* A plug-in gets a job, in which every index is checked and resolved on the host. */
static rapt_status run_plugin(const rapt_operator *op, const rapt_plugin *plugin, const rapt_call *call) {
    rapt_job_builder b = {
        RAPT_OK, plugin, call->problem, *call->problem, {sizeof b.job, &call->needs, call->exec.stream}};
    rapt_reason why = {""};
    if (op->fetch && b.problem.device.type != RAPT_CPU)
        op->fetch(&b);
    if (!b.status)
        b.status = check_values(op, &b.problem);
    if (!b.status)
        op->describe(&b);
    if (!b.status)
        b.status = rapt_fail_reason(plugin->run(&b.job, &why), &why);
    while (b.array_count)
        free(b.arrays[--b.array_count]);
    return b.status;
}

/* The call over a window cache, where the provider has no kernel for both. The plan becomes the slower one. */
static rapt_status plan_window(const rapt_operator *op, const rapt_provider *provider, const rapt_call *whole,
                               rapt_call *window, rapt_plan *plan) {
    rapt_plan own;
    *window =
        (rapt_call){whole->problem->window, op->needs_of(whole->problem->window), whole->exec, whole->family};
    window->needs.device = whole->needs.device;
    const rapt_status status = ask(provider, window, &own);
    if (!status && plan->tuned && !own.tuned)
        *plan = own;
    return status;
}

rapt_status rapt_dispatch(rapt_checker *c, const rapt_operator *op, rapt_problem *problem,
                          const rapt_exec *exec) {
    rapt_call call = {.problem = problem};
    rapt_expect_apart(c);
    rapt_take_struct(c, "exec", &call.exec, sizeof call.exec, exec);
    rapt_require(c, call.exec.max_workers >= 0, "exec.max_workers is %" PRId64 ", expected 0 or more",
                 call.exec.max_workers);
    rapt_require(c, call.exec.sm_margin >= 0, "sm_margin is %" PRId64 ", expected 0 or more",
                 call.exec.sm_margin);
    if (!rapt_require(c, !call.exec.parallel_for || call.exec.max_workers,
                      "exec.parallel_for is given without exec.max_workers, the size of the pool"))
        return c->status;
    call.needs = op->needs_of(problem);
    problem->device = call.needs.device = c->device;

    rapt_plan plan;
    const rapt_provider *provider = rapt_choose(&call, &plan, &c->status);
    if (provider && !plan.capturable && !call.exec.query && is_being_captured(&call)) {
        call.needs.features |= RAPT_FEATURE_GRAPH;
        provider = rapt_choose(&call, &plan, &c->status);
    }
    rapt_call window;
    const bool has_two_calls = problem->window && !call.route.takes_window;
    if (provider && has_two_calls)
        c->status = plan_window(op, provider, &call, &window, &plan);
    if (!provider || c->status)
        return c->status;
    if (call.exec.query) {
        rapt_give_struct(c, "exec.query", &plan, sizeof plan, call.exec.query);
        return c->status;
    }
    if (call.exec.chosen && !rapt_give_struct(c, "exec.chosen", &plan, sizeof plan, call.exec.chosen))
        return c->status;
    if (provider->plugin)
        return run_plugin(op, provider->plugin, &call);
    rapt_status status = problem->device.type == RAPT_CPU ? check_values(op, problem) : RAPT_OK;
    if (!status && has_two_calls)
        status = provider->run(&window);
    return status ? status : provider->run(&call);
}
