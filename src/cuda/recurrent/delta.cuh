// What the delta rule's kernels share. They run lightning attention too, where its own lack a feature.
#pragma once

#include "cuda/recurrent/elements.cuh"
#include "cuda/recurrent/pool.cuh"

cudaError_t launch_delta_step(const recurrent_params &a, const launch_site &site);
cudaError_t launch_delta_recurrent(const recurrent_params &a, const launch_site &site);
cudaError_t launch_delta_chunked(const recurrent_params &a, const launch_site &site);
cudaError_t launch_delta_chunked_sm90(const recurrent_params &a, const launch_site &site);
cudaError_t launch_layer(const recurrent_params &a, const rapt_launch &l, const launch_site &site);
cudaError_t launch_ordered_layer(const recurrent_params &a, const rapt_launch &l, const launch_site &site);
cudaError_t launch_history(const recurrent_params &a, const launch_site &site);
cudaError_t launch_gated_norm(const recurrent_params &a, bool follows_history, const launch_site &site);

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
