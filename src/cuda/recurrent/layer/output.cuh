// How a warp finishes a token's output.
#pragma once

#include "cuda/recurrent/gated_norm.cuh"
#include "cuda/recurrent/layer/layout.cuh"

template <typename F>
struct raw_norm {
    raw_quad<F::IS_LEAN> weights, gates;
};

template <typename F>
struct output_writer : layer_block<F> {
    using base = layer_block<F>;
    using base::d, base::p, base::lane, base::dtype;

    METHOD raw_norm<F> load_norm(int request, int token, int head) const {
        const rapt_gated_norm &n = p.gated_norm;
        const int size = d.norms ? p.dim_v : 0;
        raw_norm<F> raw;
        raw.weights.load_from(n.norm.weights, type_in<F::DTYPE>(n.norm.dtype), QUAD * lane, size);
        raw.gates.load_from(address_in<F>(n.gate, request, token, head), dtype(), QUAD * lane, size);
        return raw;
    }

    METHOD void store_output(char *out, int first_column, float4 o, const raw_norm<F> &raw) const {
        const rapt_gated_norm &n = p.gated_norm;
        if (d.norms)
            o = gated(n, o, norm_factor(n.norm, warp_total(dot(o, o))),
                      raw.weights.value(type_in<F::DTYPE>(n.norm.dtype)), raw.gates.value(dtype()));
        store_to<F::IS_LEAN>(out, output_type(d.a, dtype()), first_column + QUAD * lane,
                             rapt_min(p.dim_v, first_column + d.columns), o);
    }
};
