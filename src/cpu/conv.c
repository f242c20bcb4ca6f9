/* The recurrent layers' convolution. By itself, an item is some channels of some tokens of a request. */
#include "cpu/conv.h"

#include "cpu/operators.h"
#include "cpu/prefetch.h"
#include "cpu/threads.h"
#include "plan/host_layer.h"
#include "plan/host_rows.h"
#include "plan/schedule/row_tiles.h"

enum { TOKENS = 128, CHANNELS = RAPT_MAX_STATE_SIZE, TOKENS_AHEAD = 4 };

static void pad(const rapt_simd *simd, float *x, int count) {
    memset(x + count, 0, (size_t)(-count & (simd->panel - 1)) * sizeof *x);
}

void rapt_widen_vector(const rapt_simd *simd, float *to, const void *from, int dtype, int count) {
    simd->widen(to, from, dtype, count);
    pad(simd, to, count);
}

static void widen_strided(const rapt_simd *simd, float *to, rapt_strided from, int dtype, int count) {
    if (!from.data)
        memset(to, 0, (size_t)count * sizeof *to);
    else if (from.step == rapt_dtype_bytes(dtype))
        simd->widen(to, from.data, dtype, count);
    else
        for (int i = 0; i < count; i++)
            to[i] = rapt_load(from.data + i * from.step, dtype, 0);
    pad(simd, to, count);
}

void rapt_load_filter(const rapt_simd *simd, rapt_filter *to, const rapt_conv *conv, int channel, int count) {
    const rapt_view *weights = &conv->weights;
    widen_strided(simd, to->bias,
                  (rapt_strided){conv->bias.data ? rapt_at(&conv->bias, 0, 0, channel) : NULL, conv->bias.head},
                  conv->bias.dtype, count);
    if (!conv->has_quads) {
        for (int age = 0; age < conv->width; age++)
            widen_strided(simd, to->taps[age],
                          (rapt_strided){rapt_at(weights, 0, conv->width - 1 - age, channel), weights->head},
                          weights->dtype, count);
        return;
    }
    float quads[CHANNELS][4];
    simd->widen(quads[0], rapt_at(weights, 0, 0, channel), weights->dtype, 4 * count);
    for (int i = 0; i < count; i++)
        unrolled_for (int age = 0; age < 4; age++)
            to->taps[age][i] = quads[i][3 - age];
    for (int age = 0; age < 4; age++)
        pad(simd, to->taps[age], count);
}

static void store_history(const void *p, int64_t b, int worker) {
    (void)worker;
    rapt_store_history(p, (int)b);
}

void rapt_cpu_store_histories(const rapt_recurrent *p, const rapt_exec *exec) {
    if (p->conv.width && !rapt_has_recent(p))
        rapt_run_tasks(exec, rapt_worker_count(exec), p->batch, store_history, p);
}

typedef struct job {
    const rapt_recurrent *p;
    const rapt_simd *simd;
    int strips; /* of channels */
} job;

static void run_item(const void *data, int64_t item, int worker) {
    (void)worker;
    const job *j = data;
    const rapt_recurrent *p = j->p;
    const int64_t tile = item / j->strips;
    const rapt_request r = rapt_request_at(p, rapt_tile_owner(&p->tokens, p->batch, 1, tile, TOKENS));
    const int first = (int)(tile - rapt_first_tile(&p->tokens, 1, r.index, TOKENS)) * TOKENS,
              channel = (int)(item % j->strips) * CHANNELS, count = rapt_min(CHANNELS, p->dim_v - channel),
              end = rapt_min(first + TOKENS, r.length), bytes = rapt_dtype_bytes(p->v.dtype);
    if (first < 0 || first >= end)
        return;
    rapt_filter filter;
    rapt_vector ring[RAPT_MAX_CONV_WIDTH], out;
    rapt_load_filter(j->simd, &filter, &p->conv, channel, count);
    for (int t = first + 1 - p->conv.width; t < end; t++) {
        const int64_t offset = (int64_t)channel * bytes;
        const rapt_strided from = t < 0
                                      ? rapt_pooled_history(&p->conv, r.source, channel, -1 - t)
                                      : (rapt_strided){rapt_at(&p->v, r.index, r.start + t, 0) + offset, bytes};
        widen_strided(j->simd, ring[t & 3], from, p->v.dtype, count);
        if (t >= 0 && t + TOKENS_AHEAD < end)
            rapt_prefetch_row(from.data + TOKENS_AHEAD * p->v.token, count * bytes);
        if (t < first)
            continue;
        const float *inputs[] = {ring[t & 3], ring[(t - 1) & 3], ring[(t - 2) & 3], ring[(t - 3) & 3]};
        j->simd->convolve(out, &filter, inputs, &p->conv, count);
        j->simd->narrow(rapt_at(&p->out, r.index, r.start + t, 0) + offset, out, p->out.dtype, count);
    }
}

rapt_status rapt_cpu_causal_conv(const rapt_problem *problem, const rapt_isa *isa, const rapt_exec *exec) {
    const rapt_recurrent *p = &problem->recurrent;
    const job j = {p, isa->simd, rapt_ceil_div(p->dim_v, CHANNELS)};
    rapt_count_launch(&isa->kernels->causal_conv);
    rapt_clear_unowned_tokens(p);
    rapt_run_tasks(exec, rapt_worker_count(exec), rapt_tile_count(&p->tokens, p->batch, 1, TOKENS) * j.strips,
                   run_item, &j);
    rapt_cpu_store_histories(p, exec);
    return RAPT_OK;
}
