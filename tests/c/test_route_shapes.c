/* Shapes of real models, each with the kernels that it gets. A change of a route shows here as a row to decide
 * on. */
#include "check.h"
#include "plan/route.h"

#include <string.h>

static const rapt_gpu A100 = {80, 108, 163 * RAPT_KIB, true, 108}, L40S = {89, 142, 99 * RAPT_KIB, true, 142},
                      H100 = {90, 132, 227 * RAPT_KIB, true, 132}, H20 = {90, 78, 227 * RAPT_KIB, true, 78},
                      RTX5090 = {120, 170, 99 * RAPT_KIB, true, 170};

enum {
    RAGGED = 1,
    FP8 = 2,
    FP8_QUERIES = 4,
    SCALES = 8,
    SOFTCAP = 16,
    INVARIANT = 32,
    PREFIX = 64,
    BIAS = 128,
    FP32 = 256,
    CHOSEN = 512,
    INT4 = 1024,
    NVFP4 = 2048,
    FP16 = 4096,
    CONV = 8192,
    UNERASED = 16384,
    CHANNELS = 32768,
    BLOCKS = 65536
};

typedef struct shape {
    const rapt_gpu *gpu;
    int batch, queries, keys, heads, kv_heads, dim, options;
    const char
        *route; /* `explain`'s name, the head size that the kernels are built for, and decode's schedule */
} shape;

static const shape shapes[] = {
    /* Llama 3 and Qwen3 */
    {&H100, 1, 1, 512, 32, 8, 128, 0, "decode 128 lean, split by 8 in a cluster"},
    {&A100, 1, 1, 512, 32, 8, 128, 0, "decode 128 lean, split by 13"},
    {&H100, 1, 1, 32768, 32, 8, 128, 0, "decode 128 lean, split by 16"},
    {&H100, 64, 1, 4096, 32, 8, 128, 0, "decode 128 lean, stream-K"},
    {&H100, 256, 1, 131072, 32, 8, 128, 0, "decode 128 lean, stream-K"},
    {&H100, 32, 4, 4096, 32, 8, 128, 0, "decode 128 lean, stream-K"},
    {&H100, 8, 7, 450, 64, 4, 128, 0, "decode 128 lean, split by 1"},
    {&H100, 17, 7, 800, 64, 4, 128, 0, "hopper 128 lean"},
    {&H100, 1, 8192, 8192, 32, 8, 128, 0, "hopper 128 lean"},
    {&H100, 64, 2048, 8192, 32, 8, 128, RAGGED, "decode+hopper 128 lean, stream-K"},
    {&H100, 64, 1, 8192, 32, 8, 128, PREFIX, "decode 128 tall, stream-K, shares"},
    {&H100, 64, 1, 2048, 32, 8, 128, PREFIX, "decode 128 lean, stream-K, shares"},
    {&H100, 153, 7, 259, 8, 1, 128, 0, "decode 128 tall, split by 1"},
    {&H100, 153, 7, 259, 8, 1, 256, 0, "decode 256 tall, split by 1"},
    {&H100, 4, 1, 576, 32, 8, 128, PREFIX, "decode 128 lean, split by 2 in a cluster"},
    {&H100, 1, 1, 2048, 32, 8, 128, INVARIANT, "decode 128 ordered, split by 4 in a cluster"},
    {&H100, 1, 1, 32768, 32, 8, 128, INVARIANT, "decode 128 ordered, split by 16"},
    {&H100, 64, 1, 32768, 16, 2, 256, INVARIANT, "hopper 256 lean"},
    {&H100, 64, 1, 32768, 32, 8, 128, INVARIANT, "decode 128 ordered, stream-K"},
    {&H100, 8, 4, 4096, 64, 8, 128, INVARIANT, "hopper 128 lean"},
    {&H100, 64, 1, 4096, 32, 8, 128, FP8, "decode 128 lean, split by 1"},
    {&H100, 1, 8192, 8192, 32, 8, 128, FP8, "hopper 128 lean"},
    {&H100, 1, 8192, 8192, 32, 8, 128, FP8 | FP8_QUERIES, "hopper 128 in FP8"},
    {&H100, 1, 8192, 8192, 16, 2, 256, FP8 | FP8_QUERIES, "hopper 256 in FP8"},
    {&H100, 1, 8192, 8192, 32, 8, 128, FP8 | SCALES, "decode 128, split by 1, untuned"},
    {&H100, 1, 8192, 8192, 32, 8, 128, FP32, "plain 256, untuned"},
    {&H20, 64, 1, 4096, 32, 8, 128, 0, "decode 128 lean, stream-K"},
    {&H20, 1, 8192, 8192, 32, 8, 128, 0, "hopper 128 lean"},
    {&A100, 1, 1, 32768, 32, 8, 128, 0, "decode 128 lean, split by 13"},
    {&A100, 64, 2048, 8192, 32, 8, 128, RAGGED, "decode+prefill 128 lean, stream-K"},
    {&L40S, 64, 1, 4096, 32, 8, 128, FP8, "decode 128 lean, stream-K"},
    {&RTX5090, 1, 8192, 8192, 32, 8, 128, 0, "prefill 128"},
    /* gpt-oss, Phi-3, Gemma 2, Gemma 4 and T5 */
    {&H100, 1, 8192, 8192, 64, 8, 64, 0, "hopper 64 lean"},
    {&H100, 1, 4096, 4096, 32, 32, 96, 0, "hopper 128 lean"},
    {&A100, 1, 4096, 4096, 32, 32, 96, 0, "prefill 96"},
    {&H100, 1, 4096, 4096, 16, 8, 256, SOFTCAP, "hopper 256"},
    {&H100, 64, 1, 4096, 16, 2, 512, 0, "wide 512, stream-K"},
    {&H100, 1, 4096, 4096, 16, 2, 512, 0, "wide 512, stream-K"},
    {&A100, 1, 4096, 4096, 16, 2, 512, 0, "decode 512 lean, split by 1, untuned"},
    {&H100, 8, 512, 512, 12, 12, 64, BIAS, "biased 64"},
    /* Small caches */
    {&H100, 1, 1, 2048, 32, 8, 128, INT4, "decode 128 lean, split by 8 in a cluster"},
    {&H100, 64, 1, 4096, 32, 8, 128, INT4, "decode 128 lean, stream-K"},
    {&H100, 256, 1, 131072, 32, 8, 128, NVFP4, "decode 128 lean, stream-K"},
    {&H100, 64, 1, 4096, 64, 8, 64, INT4 | FP16, "decode 64 lean, split by 1"},
    {&H100, 64, 1, 4096, 32, 32, 96, INT4, "decode 128, stream-K"},
    {&H100, 64, 1, 4096, 16, 2, 512, NVFP4, "decode 576, stream-K"},
    {&H100, 64, 2048, 8192, 32, 8, 128, INT4 | RAGGED, "decode+hopper 128 lean, stream-K"},
    {&H100, 1, 4096, 4096, 16, 8, 256, NVFP4 | SOFTCAP, "hopper 256"},
    {&H100, 1, 8192, 8192, 32, 8, 128, INT4 | FP16, "decode 128 lean, split by 1, untuned"},
    {&A100, 1, 8192, 8192, 32, 8, 128, INT4, "decode 128 lean, split by 1, untuned"},
    {&L40S, 64, 1, 4096, 32, 8, 128, NVFP4, "decode 128 lean, split by 1"},
    {&RTX5090, 64, 1, 4096, 128, 1, 576, NVFP4, "decode 576 lean, stream-K"},
    {&H100, 64, 1, 32768, 16, 1, 576, NVFP4 | CHOSEN, "sparse 576, split by 4"},
    /* DeepSeek-V3 and V3.2 */
    {&H100, 1, 1, 2048, 16, 1, 576, 0, "decode 576 lean, split by 8 in a cluster"},
    {&H100, 1, 1, 2048, 128, 1, 576, 0, "decode 576 lean, split by 8 in a cluster"},
    {&H100, 1, 1, 32768, 128, 1, 576, 0, "wide 576, stream-K"},
    {&H100, 64, 1, 4096, 16, 1, 576, 0, "decode 576 lean, stream-K"},
    {&H100, 64, 1, 4096, 16, 1, 576, SOFTCAP, "wide 576, stream-K"},
    {&H100, 64, 1, 4096, 16, 1, 576, FP8, "decode 576, split by 2"},
    {&H100, 64, 1, 4096, 128, 1, 576, 0, "wide 576, stream-K"},
    {&H100, 64, 512, 4096, 128, 1, 576, RAGGED | INVARIANT, "wide 576"},
    {&L40S, 64, 1, 4096, 16, 1, 576, 0, "decode 576 lean, stream-K"},
    {&H100, 64, 1, 32768, 16, 1, 576, CHOSEN, "sparse 576, split by 4"},
    {&H100, 64, 1, 32768, 128, 1, 576, CHOSEN | FP8 | SCALES, "sparse_hopper 576, split by 1"},
    {&H100, 1, 1, 32768, 128, 1, 576, CHOSEN, "sparse 576, split by 32"},
    {&A100, 64, 1, 32768, 128, 1, 576, CHOSEN, "sparse 576, split by 1"},
    /* MiniMax-M3 */
    {&H100, 1, 1, 32768, 64, 4, 128, BLOCKS | FP8, "sparse_blocks 128, split by 8"},
    {&H100, 8, 1, 32768, 64, 4, 128, BLOCKS | FP8, "sparse_blocks 128, split by 4"},
    {&H100, 1, 2048, 32768, 64, 4, 128, BLOCKS, "sparse_blocks 128, split by 1"},
    {&H100, 64, 1, 32768, 64, 4, 128, BLOCKS | INVARIANT, "sparse 128, split by 1"},
    {&A100, 1, 2048, 32768, 64, 4, 128, BLOCKS, "sparse 128, split by 1"},
};

/* The same for recurrent prompts, with states of 128 x 128. */
typedef struct prompts {
    const rapt_gpu *gpu;
    int batch, tokens, heads, options;
    rapt_kernel_id kernel;
    int segments;
} prompts;

static const prompts recurrent_shapes[] = {
    {&H100, 64, 32, 32, 0, RAPT_DELTA_CHUNKED, 1},
    {&H100, 1, 2048, 32, 0, RAPT_SM90_DELTA_CHUNKED, 1},
    {&H100, 1, 32768, 32, 0, RAPT_SM90_DELTA_CHUNKED, 3},
    {&H100, 8, 4096, 32, 0, RAPT_SM90_DELTA_CHUNKED, 1},
    {&H100, 1, 32768, 8, 0, RAPT_SM90_DELTA_CHUNKED, 9},
    {&H100, 1, 32768, 8, FP16, RAPT_DELTA_CHUNKED, 9},
    {&H100, 1, 8192, 64, CHANNELS, RAPT_DELTA_CHUNKED, 1},
    {&H100, 1, 128, 32, CONV, RAPT_DELTA_CHUNKED, 1},
    {&H100, 1, 32768, 32, CONV | RAGGED, RAPT_SM90_DELTA_CHUNKED, 3},
    {&H100, 1, 8192, 128, CONV | UNERASED, RAPT_SM90_DELTA_CHUNKED, 1},
    {&A100, 1, 32768, 8, 0, RAPT_DELTA_CHUNKED, 7},
};

static bool has_its_route(const prompts *s) {
    static _Alignas(16) char memory[16];
    const rapt_view rows = {memory, RAPT_MIB, 4096, 1024, s->options & FP16 ? RAPT_FLOAT16 : RAPT_BFLOAT16},
                    floats = {memory, RAPT_MIB, 4096, 1024, RAPT_FLOAT32};
    rapt_recurrent p = {s->batch, s->heads, 128,
                        128,      rows,     rows,
                        rows,     rows,     {{.width = s->options & RAGGED ? 4 : 0}, s->tokens},
                        {floats}};
    p.gates =
        (rapt_gates){floats, floats, .per_channel = s->options & CHANNELS, .erases = !(s->options & UNERASED)};
    p.gates.normalizes = p.gates.beta_sigmoid = p.gates.erases;
    p.conv.width = s->options & CONV ? RAPT_MAX_CONV_WIDTH : 0;
    const rapt_route r = rapt_route_delta(&p, s->gpu);
    return r.prefill.kernel == s->kernel && rapt_ceil_div(s->tokens, r.segment_tokens) == s->segments;
}

static rapt_attention problem_of(const shape *s) {
    static _Alignas(16) char memory[16];
    const rapt_indices indices = {.width = 4}, none = {0};
    const rapt_view out = {memory, RAPT_MIB, 4096, 1024,
                           s->options & FP32   ? RAPT_FLOAT32
                           : s->options & FP16 ? RAPT_FLOAT16
                                               : RAPT_BFLOAT16};
    rapt_view fp8 = out;
    fp8.dtype = RAPT_FLOAT8_E4M3;
    rapt_kv cached = rapt_kv_of(s->options & FP8 ? fp8 : out);
    cached.scales = (rapt_scales){.width = s->options & SCALES ? 128 : 0};
    if (s->options & (INT4 | NVFP4)) {
        const bool is_int4 = s->options & INT4;
        rapt_view codes = out, scales = out;
        codes.dtype = is_int4 ? RAPT_UINT8 : RAPT_FLOAT4_E2M1X2,
        scales.dtype = is_int4 ? RAPT_FLOAT32 : RAPT_FLOAT8_E4M3;
        cached = rapt_kv_of(codes), cached.scales = (rapt_scales){scales, !is_int4, is_int4 ? s->dim : 16};
        cached.format.rotation = (int16_t)(is_int4 ? s->dim & -s->dim : 0);
    }
    const bool is_latent = s->dim == RAPT_LATENT_DIM;
    const int block = s->options & BLOCKS ? 128 : s->options & CHOSEN ? 1 : 0;
    return (rapt_attention){.batch = s->batch,
                            .heads = s->heads,
                            .group = s->heads / s->kv_heads,
                            .q = s->options & FP8_QUERIES ? fp8 : out,
                            .out = out,
                            .queries = {s->options & RAGGED ? indices : none,
                                        s->queries + (s->options & RAGGED ? s->batch - 1 : 0)},
                            .max_q_len = s->queries,
                            .cache = {cached, cached, .pages = 1000, .page_size = rapt_max(block, 16),
                                      .kv_heads = s->kv_heads, .dim = s->dim,
                                      .dim_v = is_latent ? RAPT_LATENT_DIM_V : s->dim, .latent = is_latent},
                            .table = indices,
                            .capacity = s->keys,
                            .mask = {RAPT_MAX_SIZE, 0},
                            .scale = 1,
                            .softcap = s->options & SOFTCAP ? 50 : 0,
                            .batch_invariant = s->options & INVARIANT,
                            .shared_prefix = s->options & PREFIX,
                            .chosen = {.count = 2048 / rapt_max(block, 1), .block = block},
                            .bias.rows.dtype = s->options & BIAS ? RAPT_BOOL : RAPT_ABSENT};
}

static void describe(char *text, size_t size, const rapt_route *r) {
    const char *body = r->prefill.kernel == RAPT_SM90_PREFILL_FP8 ? " in FP8"
                       : r->decode.kernel == RAPT_SM90_DECODE     ? " tall"
                       : r->decode.kernel == RAPT_DECODE_ORDERED  ? " ordered"
                       : r->prefill.kernel == RAPT_SM90_PREFILL_LEAN || r->decode.kernel == RAPT_DECODE_LEAN ||
                               r->decode.kernel == RAPT_SMALL_DECODE_LEAN
                           ? " lean"
                           : "";
    char schedule[40] = "";
    if (r->decode.kernel && r->schedule.splits)
        snprintf(schedule, sizeof schedule, ", split by %d%s", r->schedule.splits,
                 r->schedule.merger == RAPT_OWN_CLUSTER ? " in a cluster" : "");
    else if (r->decode.kernel)
        snprintf(schedule, sizeof schedule, ", stream-K");
    snprintf(text, size, "%s %d%s%s%s%s", r->name, rapt_max(r->decode.dim, r->prefill.dim), body, schedule,
             r->prefix_bytes ? ", shares" : "", r->untuned ? ", untuned" : "");
}

int main(void) {
    int changed = 0;
    for (size_t i = 0; i < sizeof shapes / sizeof shapes[0]; i++) {
        const rapt_attention p = problem_of(&shapes[i]);
        const rapt_route r = rapt_route_softmax(&p, shapes[i].gpu);
        char found[100];
        describe(found, sizeof found, &r);
        if (strcmp(found, shapes[i].route) != 0)
            changed += fprintf(stderr, "row %zu gets \"%s\", expected \"%s\"\n", i, found, shapes[i].route) > 0;
    }
    for (size_t i = 0; i < sizeof recurrent_shapes / sizeof recurrent_shapes[0]; i++)
        if (!has_its_route(&recurrent_shapes[i]))
            changed += fprintf(stderr, "recurrent row %zu has another route\n", i) > 0;
    CHECK(!changed);
    return 0;
}
