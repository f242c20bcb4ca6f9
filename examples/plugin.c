/* The smallest plug-in: a provider for the CPU that only writes to the cache.
 *     cc -shared -fPIC -Iinclude examples/plugin.c -o example.so && RAPT_PLUGINS=example.so rapt info */
#include <rapt/provider.h>
#include <string.h>

static rapt_status supports(const rapt_needs *needs, rapt_plan *plan, rapt_reason *why) {
    (void)needs, (void)why;
    plan->kernel = "memcpy";
    return RAPT_OK;
}

static rapt_status fetch(void *stream, const rapt_tensor *from, void *to, rapt_reason *why) {
    (void)stream, (void)why;
    memcpy(to, from->data, (size_t)from->shape[0] * (from->dtype == RAPT_INT64 ? 8 : 4));
    return RAPT_OK;
}

static float *row(const rapt_tensor *t, int64_t outer, int64_t token, int64_t head) {
    return (float *)t->data + outer * t->strides[0] + token * t->strides[1] + head * t->strides[2];
}

static void store(const rapt_move *move, const rapt_tensor *cache, const rapt_tensor *rows) {
    for (int64_t t = 0; rows->dtype && t < move->count; t++)
        for (int64_t head = 0; head < cache->shape[2]; head++)
            memcpy(row(cache, move->page, move->offset + t, head),
                   row(rows, move->outer, move->token + t, head), (size_t)cache->shape[3] * sizeof(float));
}

static rapt_status run(const rapt_job *job, rapt_reason *why) {
    (void)why;
    for (int64_t i = 0; i < job->move_count; i++) {
        store(&job->moves[i], &job->k, &job->new_k);
        store(&job->moves[i], &job->v, &job->new_v);
    }
    return RAPT_OK;
}

const rapt_plugin *rapt_plugin_entry(void) {
    static const rapt_provider_info info = {.size = sizeof info,
                                            .name = "example",
                                            .device_type = RAPT_CPU,
                                            .slot = 16,
                                            .dtypes = 1 << RAPT_FLOAT32,
                                            .max_head_size = RAPT_MAX_HEAD_SIZE,
                                            .features = RAPT_FEATURE_WRITE_CACHE,
                                            .tested_on = "x86-64"};
    static const rapt_plugin plugin = {RAPT_PROVIDER_VERSION, &info, NULL, supports, fetch, run};
    return &plugin;
}
