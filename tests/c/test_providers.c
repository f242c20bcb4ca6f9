/* Random calls, some with a bad index value, on every kernel family of a device against `reference`. This is
 * what the sanitizers run; the Python tests hold the accuracy rule. Usage: test_providers [calls] */
#include "buffer.h"
#include "check.h"

enum { SKIPPED = 77, CALLS = 60 };

static int32_t *ints(const rapt_tensor *t) {
    return t->data;
}

static rapt_tensor random_offsets(int batch, int longest) {
    const rapt_tensor t = new_tensor(RAPT_INT32, SHAPE(batch + 1));
    for (int b = 0; b < batch; b++)
        ints(&t)[b + 1] = ints(&t)[b] + random_int(0, ONE_OF(2, longest, longest));
    return t;
}

static rapt_kvcache_args random_call(int dtype) {
    const int batch = random_int(1, 4), kv_heads = ONE_OF(1, 2), heads = kv_heads * random_int(1, 8);
    const int dim = ONE_OF(64, 96, 128, 128, 192, 256, 40, 7, 320), page = ONE_OF(0, 1, 5, 16, 256);
    const int longest = ONE_OF(1, 20, 150), capacity = longest == 20 ? 1300 : 400, appended = ONE_OF(0, 3);
    const int columns = page ? rapt_ceil_div(capacity, page) : 1, pages = batch * columns;
    rapt_kvcache_args a = {.size = sizeof a, .max_seqlen_q = longest + 2};
    a.cu_seqlens_q = random_offsets(batch, longest);
    const int tokens = ints(&a.cu_seqlens_q)[batch] + ONE_OF(0, 0, 2);
    a.q = new_tensor(dtype, SHAPE(tokens, heads, dim));
    a.out = new_tensor(dtype, SHAPE(tokens, heads, dim));
    a.softmax_lse = new_tensor(RAPT_FLOAT32, SHAPE(heads, tokens));
    const int cache_dtype = dtype == RAPT_FLOAT32 ? dtype : ONE_OF(dtype, dtype, dtype, RAPT_FLOAT8_E4M3);
    a.k_cache = new_tensor(cache_dtype, SHAPE(pages, page ? page : capacity, kv_heads, dim));
    a.v_cache = new_tensor(cache_dtype, SHAPE(pages, page ? page : capacity, kv_heads, dim));
    a.cache_seqlens = new_tensor(RAPT_INT32, SHAPE(batch));
    a.cache_leftpad = new_tensor(RAPT_INT32, SHAPE(batch));
    for (int b = 0; b < batch; b++) {
        ints(&a.cache_seqlens)[b] = ONE_OF(capacity - appended, random_int(-1, capacity - appended));
        ints(&a.cache_leftpad)[b] = ONE_OF(0, ints(&a.cache_seqlens)[b] / 3);
    }
    if (page) {
        a.block_table = new_tensor(RAPT_INT32, SHAPE(batch, columns));
        for (int i = 0; i < pages; i++)
            ints(&a.block_table)[i] = pages - 1 - i;
    }
    if (appended) {
        a.k = new_tensor(dtype, SHAPE(batch, appended, kv_heads, dim));
        a.v = new_tensor(dtype, SHAPE(batch, appended, kv_heads, dim));
        a.rotary_cos = a.rotary_sin = new_tensor(dtype, SHAPE(capacity + longest + 2, dim / 4));
    }
    return a;
}

static void spoil(const rapt_kvcache_args *a) {
    const rapt_tensor *victims[] = {&a->cu_seqlens_q, &a->cache_seqlens, &a->cache_leftpad, &a->block_table};
    const rapt_tensor *t = victims[random_int(0, a->block_table.dtype ? 3 : 2)];
    ints(t)[random_int(0, (int)element_count(t) - 1)] = ONE_OF(-1, INT32_MIN, INT32_MAX, 100000);
}

static rapt_kvcache_args moved(rapt_kvcache_args a, rapt_tensor (*move)(const rapt_tensor *)) {
    rapt_tensor *all[] = {
        &a.q,           &a.k_cache,       &a.v_cache, &a.out, &a.softmax_lse, &a.cache_seqlens,
        &a.block_table, &a.cache_leftpad, &a.k,       &a.v,   &a.rotary_cos,  &a.rotary_sin,
        &a.cu_seqlens_q};
    for (size_t i = 0; i < sizeof all / sizeof all[0]; i++)
        *all[i] = move(all[i]);
    return a;
}

static void check_close(const rapt_tensor *got, const rapt_tensor *wanted, float tolerance) {
    const rapt_tensor host = got->device.type == RAPT_CPU ? *got : to_host(got);
    for (int i = 0; i < element_count(&host); i++) {
        const float x = rapt_decode(host.data, (int)host.dtype, i),
                    y = rapt_decode(wanted->data, (int)host.dtype, i);
        CHECK(x == y || fabsf(x - y) <= tolerance);
    }
}

/* Works out the cache after the append, in place, without the library's ways of finding a slot. */
static void append_by_hand(const rapt_kvcache_args *a) {
    const int64_t *shape = a->k.shape, page = a->k_cache.shape[1], pairs = a->rotary_cos.shape[1];
    const int dtype = (int)a->q.dtype;
    for (int i = 0; a->k.dtype && i < element_count(&a->k); i++) {
        const int64_t token_elements = shape[2] * shape[3], d = i % shape[3], b = i / token_elements / shape[1];
        const int64_t position = ints(&a->cache_seqlens)[b] + i / token_elements % shape[1];
        if (ints(&a->cache_seqlens)[b] < 0)
            continue;
        const int64_t row =
            a->block_table.dtype ? ints(&a->block_table)[b * a->block_table.shape[1] + position / page] : b;
        const int to = (int)((row * page + position % page) * token_elements + i % token_elements);
        float k = rapt_decode(a->k.data, dtype, i);
        if (d < 2 * pairs) { /* the two tables are the same */
            const float factor = rapt_decode(a->rotary_cos.data, dtype, (int)(position * pairs + d % pairs));
            const float partner = rapt_decode(a->k.data, dtype, (int)(d < pairs ? i + pairs : i - pairs));
            k = k * factor + (d < pairs ? -partner : partner) * factor;
        }
        rapt_encode(a->k_cache.data, (int)a->k_cache.dtype, to, k);
        rapt_encode(a->v_cache.data, (int)a->v_cache.dtype, to, rapt_decode(a->v.data, dtype, i));
    }
}

static void check_lightning(const rapt_exec *exec) {
    const int tokens = ONE_OF(1, 3, 40), dim = ONE_OF(5, 32), dim_v = ONE_OF(7, 48);
    rapt_lightning_args wanted = {.size = sizeof wanted, .has_scale = 1, .scale = 0.01};
    wanted.q = new_tensor(RAPT_FLOAT32, SHAPE(1, tokens, 1, dim));
    wanted.k = new_tensor(RAPT_FLOAT32, SHAPE(1, tokens, 1, dim));
    wanted.v = new_tensor(RAPT_FLOAT32, SHAPE(1, tokens, 1, dim_v));
    wanted.out = new_tensor(RAPT_FLOAT32, SHAPE(1, tokens, 1, dim_v));
    wanted.state = new_tensor(RAPT_FLOAT32, SHAPE(1, 1, dim, dim_v));
    wanted.slope = new_tensor(RAPT_FLOAT32, SHAPE(1));
    *(float *)wanted.slope.data = 0.25f;
    wanted.initial_state_indices = wanted.final_state_indices = new_tensor(RAPT_INT32, SHAPE(1));
    rapt_lightning_args got = wanted;
    rapt_tensor *all[] = {&got.q,
                          &got.k,
                          &got.v,
                          &got.out,
                          &got.state,
                          &got.slope,
                          &got.initial_state_indices,
                          &got.final_state_indices};
    for (size_t i = 0; i < sizeof all / sizeof all[0]; i++)
        *all[i] = to_device(all[i]);
    CHECK(rapt_lightning(&wanted, &(rapt_exec){.size = sizeof(rapt_exec), .provider = "reference"}) == RAPT_OK);
    CHECK(rapt_lightning(&got, exec) == RAPT_OK);
    check_close(&got.out, &wanted.out, 2e-5f);
    check_close(&got.state, &wanted.state, 2e-5f);
}

/* Two requests, of which the first may have a checkpoint. */
static void check_delta_rule(const rapt_exec *exec, int dtype) {
    const int tokens = ONE_OF(2, 7, 60, 150), dim = ONE_OF(5, 32, 96, 136), dim_v = ONE_OF(7, 48, 72);
    rapt_gated_delta_rule_args wanted = {.size = sizeof wanted, .normalize_qk = 1, .beta_sigmoid = 1};
    wanted.q = new_tensor(dtype, SHAPE(tokens, 1, dim)), wanted.k = new_tensor(dtype, SHAPE(tokens, 1, dim));
    wanted.v = new_tensor(dtype, SHAPE(tokens, 2, dim_v)),
    wanted.out = new_tensor(dtype, SHAPE(tokens, 2, dim_v));
    wanted.g = random_int(0, 1) ? new_tensor(dtype, SHAPE(tokens, 2, dim))
                                : new_tensor(RAPT_FLOAT32, SHAPE(tokens, 2));
    wanted.beta = new_tensor(dtype, SHAPE(tokens, 2)), wanted.A_log = new_tensor(RAPT_FLOAT32, SHAPE(2));
    wanted.state = new_tensor(RAPT_FLOAT32, SHAPE(3, 2, dim, dim_v));
    if (random_int(0, 1))
        wanted.state.strides[2] = 1, wanted.state.strides[3] = dim;
    wanted.initial_state_indices = wanted.final_state_indices = new_tensor(RAPT_INT32, SHAPE(2));
    wanted.cu_seqlens = new_tensor(RAPT_INT32, SHAPE(3)),
    wanted.checkpoint_indices = new_tensor(RAPT_INT32, SHAPE(tokens));
    ints(&wanted.final_state_indices)[1] = 1;
    ints(&wanted.cu_seqlens)[1] = tokens - 1, ints(&wanted.cu_seqlens)[2] = tokens;
    memset(wanted.checkpoint_indices.data, 0xff, sizeof(int32_t) * tokens);
    ints(&wanted.checkpoint_indices)[random_int(0, tokens - 2)] = ONE_OF(-1, 0, 2);
    rapt_gated_delta_rule_args got = wanted;
    rapt_tensor *all[] = {&got.q,
                          &got.k,
                          &got.v,
                          &got.out,
                          &got.g,
                          &got.beta,
                          &got.A_log,
                          &got.state,
                          &got.initial_state_indices,
                          &got.final_state_indices,
                          &got.cu_seqlens,
                          &got.checkpoint_indices};
    for (size_t i = 0; i < sizeof all / sizeof all[0]; i++)
        *all[i] = to_device(all[i]);
    CHECK(rapt_gated_delta_rule(&wanted, &(rapt_exec){.size = sizeof(rapt_exec), .provider = "reference"}) ==
          RAPT_OK);
    CHECK(rapt_gated_delta_rule(&got, exec) == RAPT_OK);
    const float tolerance = dtype == RAPT_FLOAT32 ? 2e-5f : dtype == RAPT_FLOAT16 ? 2e-3f : 1.6e-2f;
    check_close(&got.out, &wanted.out, tolerance);
    check_close(&got.state, &wanted.state, tolerance);
}

int main(int argc, char **argv) {
    const bool on_gpu = test_device.type == RAPT_CUDA;
    const char *const cpu[] = {"cpu:portable",   "cpu:neon", "cpu:avx2", "cpu:avx512",
                               "cpu:avx512bf16", "cpu:amx",  NULL};
    const char *const gpu[] = {"cuda", "cuda:mma", NULL};
    const rapt_needs any = {.size = sizeof any, .device = test_device, .dtype = RAPT_BFLOAT16, .head_size = 64};
    if (!test_device_exists())
        return SKIPPED;
    const long calls = argc > 1 ? strtol(argv[1], NULL, 10) : CALLS;
    for (int call = 0; call < calls; call++) {
        const int dtype = ONE_OF(RAPT_FLOAT16, RAPT_BFLOAT16, RAPT_FLOAT16, RAPT_BFLOAT16, RAPT_FLOAT32);
        const rapt_kvcache_args original = random_call(dtype);
        if (call % 4 == 3)
            spoil(&original);
        const int windowed = ONE_OF(0, 0, 1);
        const rapt_softmax softmax = {.size = sizeof softmax,
                                      .causal = ONE_OF(0, 1),
                                      .has_window = windowed,
                                      .window_left = windowed * random_int(0, 200),
                                      .window_right = windowed ? 9 : 0,
                                      .softcap = ONE_OF(0, 0, 3)};
        const rapt_kvcache_args wanted = moved(original, to_host);
        const rapt_status verdict =
            rapt_kvcache(&wanted, &softmax, &(rapt_exec){.size = sizeof(rapt_exec), .provider = "reference"});
        CHECK(verdict == RAPT_OK || (call % 4 == 3 && verdict == RAPT_ERROR_VALUE));

        const rapt_kvcache_args appended = moved(original, to_host);
        if (!verdict)
            append_by_hand(&appended);
        check_close(&wanted.k_cache, &appended.k_cache, 0);

        /* The workspace starts as garbage, and the second family finds it as the first left it. */
        rapt_exec exec = {.size = sizeof exec, .max_workers = ONE_OF(0, 0, 1, 5)};
        CHECK(rapt_workspace_size(test_device, &exec.workspace_bytes) == RAPT_OK);
        const rapt_tensor garbage = new_tensor(RAPT_INT32, SHAPE(exec.workspace_bytes / 4));
        memset(garbage.data, 0xff, (size_t)exec.workspace_bytes);
        exec.workspace = to_device(&garbage).data;
        for (const char *const *provider = on_gpu ? gpu : cpu; *provider;
             provider++, exec.workspace_ready = 1) {
            if (!on_gpu && rapt_supports(&any, *provider, NULL) == RAPT_ERROR_UNSUPPORTED)
                continue;
            const rapt_kvcache_args got = moved(original, to_device);
            exec.provider = *provider;
            CHECK(rapt_kvcache(&got, &softmax, &exec) == (on_gpu ? RAPT_OK : verdict));
            CHECK(rapt_check(test_device, 1) == (on_gpu ? verdict : RAPT_OK));
            if (verdict && on_gpu)
                continue;
            check_close(&got.out, &wanted.out,
                        dtype == RAPT_FLOAT32   ? 2e-5f
                        : dtype == RAPT_FLOAT16 ? 2e-3f
                                                : 1.6e-2f);
            check_close(&got.softmax_lse, &wanted.softmax_lse, 1e-3f);
            check_close(&got.k_cache, &appended.k_cache, 0);
            check_close(&got.v_cache, &appended.v_cache, 0);
            check_lightning(&exec);
            check_delta_rule(&exec, dtype);
        }
        free_tensors();
    }
    rapt_plan best = {.size = sizeof best};
    CHECK(rapt_supports(&any, NULL, &best) == RAPT_OK);
    printf("%ld calls agree with reference, on kernels up to %s\n", calls, best.kernel);
    return 0;
}
