// What the delta rule's kernels share. They run lightning attention too, where its own lack a feature.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/recurrent/pool.cuh"

cudaError_t launch_checkpoint_check(const recurrent_params &a, const launch_site &site);
cudaError_t launch_delta_step(const recurrent_params &a, const launch_site &site);
cudaError_t launch_delta_recurrent(const recurrent_params &a, const launch_site &site);
cudaError_t launch_delta_chunked(const recurrent_params &a, const launch_site &site);

// What that check leaves in the workspace's metadata, for each request.
enum verdict : char { ALONE, WRITES_A_SLOT_TWICE, FAULTED };
static_assert(RAPT_MAX_CHECKPOINT_BATCH <= sizeof(workspace::metadata));

DEVICE verdict verdict_of(const recurrent_params &a, int b) {
    return a.p.pool.checkpoints.width ? (verdict)a.scratch->metadata[b] : ALONE;
}

// An element of any type, or 0. Loading it does not wait for it, so several can be under way at once.
struct raw_element {
    uint32_t bits;

    METHOD void load(const char *row, int dtype, int i, bool wanted) {
        const int bytes = dtype == RAPT_FLOAT32 ? 4 : 2;
        bits = 0;
        load_element(bits, row + i * bytes, wanted ? bytes : 0);
    }

    METHOD float value(int dtype) const {
        return dtype == RAPT_FLOAT16 ? unpack<__half>(bits).x
                                     : __uint_as_float(dtype == RAPT_FLOAT32 ? bits : bits << 16);
    }
};

// The launcher gives lightning's slopes as g.
DEVICE float log_decay_of(const rapt_recurrent &p, raw_element g, float rate, float bias) {
    const float given = g.value(p.gates.g.dtype);
    return rapt_log_decay(&p.gates, p.slopes.data ? -given : given, rate, bias);
}

DEVICE float beta_of(const rapt_recurrent &p, raw_element beta) {
    return rapt_erases(&p) ? rapt_beta(&p.gates, beta.value(p.gates.beta.dtype)) : 1;
}

// One channel and one column of a token.
struct raw_token {
    raw_element q, k, v, g, beta, a_log, bias;

    METHOD void load(const rapt_recurrent &p, const rapt_state_tile &at, int token, int i, bool exists) {
        q.load(rapt_at(&p.q, at.request, token, at.key_head), p.q.dtype, i, exists && i < p.dim);
        k.load(rapt_at(&p.k, at.request, token, at.key_head), p.q.dtype, i, exists && i < p.dim);
        v.load(rapt_at(&p.v, at.request, token, at.head), p.q.dtype, at.first_column + i,
               exists && at.first_column + i < p.dim_v);
        const rapt_gates &gates = p.gates;
        const int channel = gates.per_channel ? i : 0;
        g.load(rapt_at(&gates.g, at.request, token, at.head), gates.g.dtype, channel,
               exists && i < p.dim && gates.g.data);
        beta.load(rapt_at(&gates.beta, at.request, token, at.head), gates.beta.dtype, 0,
                  exists && gates.beta.data);
        a_log.load(rapt_at(&gates.a_log, 0, 0, at.head), RAPT_FLOAT32, 0, gates.a_log.data);
        bias.load(rapt_at(&gates.dt_bias, 0, 0, at.head), RAPT_FLOAT32, channel,
                  i < p.dim && gates.dt_bias.data);
    }

    METHOD float log_decay(const rapt_recurrent &p) const {
        const float own = a_log.value(RAPT_FLOAT32);
        return log_decay_of(p, g, rapt_gate_rate(&p.gates, own),
                            bias.value(RAPT_FLOAT32) + rapt_gate_shift(&p.gates, own));
    }
};
