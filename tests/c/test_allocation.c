/* Fails each of a call's allocations in turn. The library's objects are linked in, with their allocators
 * wrapped. */
#include "check.h"

#include <rapt/rapt.h>
#include <string.h>

static int successes_left = -1; /* none fails before main(), where the CUDA runtime allocates */

/* NOLINTBEGIN(bugprone-reserved-identifier): the linker's names */
void *__real_malloc(size_t bytes);
void *__real_aligned_alloc(size_t alignment, size_t bytes);

void *__wrap_malloc(size_t bytes) {
    return successes_left-- ? __real_malloc(bytes) : NULL;
}

void *__wrap_aligned_alloc(size_t alignment, size_t bytes) {
    return successes_left-- ? __real_aligned_alloc(alignment, bytes) : NULL;
}
/* NOLINTEND(bugprone-reserved-identifier) */

static float one = 1, out, k_cache, v_cache, state;

static rapt_tensor single(void *data, rapt_dtype dtype, int ndim) {
    return rapt_contiguous(data, dtype, (rapt_device){RAPT_CPU, 0}, ndim, (int64_t[]){1, 1, 1, 1});
}

static rapt_status attend(void) {
    rapt_kvcache_args a = {.size = sizeof a, .has_cache_seqlen = 1, .out = single(&out, RAPT_FLOAT32, 4)};
    a.q = a.k = a.v = single(&one, RAPT_FLOAT32, 4);
    a.k_cache = single(&k_cache, RAPT_FLOAT32, 4), a.v_cache = single(&v_cache, RAPT_FLOAT32, 4);
    return rapt_kvcache(&a, NULL, NULL);
}

static rapt_status recur(void) {
    int32_t slot = 0;
    rapt_lightning_args a = {.size = sizeof a, .out = single(&out, RAPT_FLOAT32, 4)};
    a.q = a.k = a.v = single(&one, RAPT_FLOAT32, 4);
    a.slope = single(&one, RAPT_FLOAT32, 1), a.state = single(&state, RAPT_FLOAT32, 4);
    a.initial_state_indices = a.final_state_indices = single(&slot, RAPT_INT32, 1);
    return rapt_lightning(&a, NULL);
}

static void fail_each(rapt_status (*call)(void)) {
    out = k_cache = v_cache = state = 0;
    int failures = 0;
    for (rapt_status status; successes_left = failures, (status = call()) != RAPT_OK; failures++) {
        CHECK(status == RAPT_ERROR_RUNTIME && strstr(rapt_last_error(), "could not allocate"));
        CHECK(out == 0 && k_cache == 0 && v_cache == 0 && state == 0);
    }
    CHECK(failures > 0 && successes_left == 0 && out == 1);
}

int main(void) {
    fail_each(attend);
    fail_each(recur);
    return 0;
}
