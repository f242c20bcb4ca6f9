/* Two prompts are prefilled into a paged cache in one call, then each decodes three tokens.
 *
 *     cc examples/paged.c -Iinclude -Lbuild/c -lrapt -lm -Wl,-rpath,build/c -o paged && ./paged
 */
#include <math.h>
#include <rapt/rapt.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCH = 2, HEADS = 4, KV_HEADS = 2, DIM = 64, PAGE = 4, PAGES = 8, COLUMNS = 3, TOKENS = 9 };

static float k_cache[PAGES][PAGE][KV_HEADS][DIM], v_cache[PAGES][PAGE][KV_HEADS][DIM];
static float q[TOKENS][HEADS][DIM], k[TOKENS][KV_HEADS][DIM], v[TOKENS][KV_HEADS][DIM], out[TOKENS][HEADS][DIM];
static int32_t table[BATCH][COLUMNS] = {{5, 0, 2}, {7, 3, -1}}, lengths[BATCH];

static const rapt_device cpu = {RAPT_CPU, 0};
#define TENSOR(data, dtype, ndim, ...) rapt_contiguous(data, dtype, cpu, ndim, (int64_t[]){__VA_ARGS__})

/* One step of an engine: sequence b brings the new tokens offsets[b] to offsets[b + 1]. */
static void step(int32_t *offsets) {
    /* A model would compute q, k and v here. With q = 0, and v the token's position, each output is the mean of
     * the positions so far. */
    for (int b = 0; b < BATCH; b++)
        for (int t = offsets[b]; t < offsets[b + 1]; t++)
            v[t][0][0] = (float)(lengths[b] + t - offsets[b]);

    const int64_t tokens = offsets[BATCH];
    const rapt_kvcache_args args = {
        .size = sizeof args,
        .q = TENSOR(q, RAPT_FLOAT32, 3, tokens, HEADS, DIM),
        .k = TENSOR(k, RAPT_FLOAT32, 3, tokens, KV_HEADS, DIM),
        .v = TENSOR(v, RAPT_FLOAT32, 3, tokens, KV_HEADS, DIM),
        .out = TENSOR(out, RAPT_FLOAT32, 3, tokens, HEADS, DIM),
        .k_cache = TENSOR(k_cache, RAPT_FLOAT32, 4, PAGES, PAGE, KV_HEADS, DIM),
        .v_cache = TENSOR(v_cache, RAPT_FLOAT32, 4, PAGES, PAGE, KV_HEADS, DIM),
        .block_table = TENSOR(table, RAPT_INT32, 2, BATCH, COLUMNS),
        .cache_seqlens = TENSOR(lengths, RAPT_INT32, 1, BATCH),
        .cu_seqlens_q = TENSOR(offsets, RAPT_INT32, 1, BATCH + 1),
        .cu_seqlens_k_new = TENSOR(offsets, RAPT_INT32, 1, BATCH + 1),
        .max_seqlen_q = tokens,
    };
    const rapt_softmax softmax = {.size = sizeof softmax, .causal = 1};
    if (rapt_kvcache(&args, &softmax, NULL) != RAPT_OK) {
        fprintf(stderr, "%s\n", rapt_last_error());
        exit(EXIT_FAILURE);
    }

    for (int b = 0; b < BATCH; b++) {
        lengths[b] += offsets[b + 1] - offsets[b];
        const float mean = out[offsets[b + 1] - 1][0][0];
        printf("sequence %d: %d keys, mean position %.1f\n", b, lengths[b], mean);
        if (!(fabsf(mean - (float)(lengths[b] - 1) / 2) < 1e-5f))
            exit(EXIT_FAILURE);
    }
}

int main(void) {
    step((int32_t[]){0, 6, TOKENS});
    for (int i = 0; i < 3; i++)
        step((int32_t[]){0, 1, 2});
    return EXIT_SUCCESS;
}
