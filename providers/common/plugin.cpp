// The entry point. No exception passes it.
#include "common/plugin.h"

#include "declaration.h"

#include <cstdio>

template <typename Work>
static rapt_status guarded(rapt_reason *why, Work work) {
    const auto fail = [why](rapt_status status, const char *reason) {
        snprintf(why->text, sizeof why->text, "%s%s", status == RAPT_ERROR_RUNTIME ? RAPT_PLUGIN_NAME ": " : "",
                 reason);
        return status;
    };
    try {
        work();
        return RAPT_OK;
    } catch (const refusal &error) {
        return fail(RAPT_ERROR_UNSUPPORTED, error.what());
    } catch (const std::exception &error) {
        return fail(RAPT_ERROR_RUNTIME, error.what());
    } catch (...) {
        return fail(RAPT_ERROR_RUNTIME, "the vendor's library threw an exception of its own type");
    }
}

const rapt_plugin *rapt_plugin_entry() {
    static const rapt_provider_info info = {sizeof info, RAPT_PLUGIN_NAME, RAPT_PLUGIN_DECLARATION, nullptr};
    static const rapt_plugin plugin = {
        RAPT_PROVIDER_VERSION,
        &info,
        [](rapt_reason *why) { return guarded(why, vendor::open); },
        [](const rapt_needs *needs, rapt_plan *plan, rapt_reason *why) {
            return guarded(why, [&] { vendor::supports(*needs, *plan); });
        },
        [](void *stream, const rapt_tensor *from, void *to, rapt_reason *why) {
            return guarded(why, [&] { vendor::fetch(stream, *from, to); });
        },
        [](const rapt_job *job, rapt_reason *why) { return guarded(why, [&] { vendor::run(*job); }); }};
    return &plugin;
}
