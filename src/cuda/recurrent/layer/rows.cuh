// Turning a token's inputs into its row and its query.
#pragma once

#include "cuda/recurrent/layer/layout.cuh"

// A lane's token's, and its head's.
template <typename F>
struct raw_gates {
    raw_element g, beta, rate, bias;

    METHOD void load(const rapt_recurrent &p, int request, int token, int head, bool exists) {
        const rapt_view &rates = *rapt_head_rates(&p), &biases = *rapt_head_biases(&p);
        g.load(address_in<F>(p.gates.g, request, token, head), p.gates.g.dtype, 0, exists && p.gates.g.data);
        beta.load(address_in<F>(p.gates.beta, request, token, head), p.gates.beta.dtype, 0,
                  exists && p.gates.beta.data);
        rate.load(address_in<F>(rates, 0, 0, head), rates.dtype, 0, rates.data);
        bias.load(address_in<F>(biases, 0, 0, head), biases.dtype, 0, biases.data);
    }

    METHOD float given_rate(const rapt_recurrent &p) const {
        return rate.value(type_in<F::DTYPE>(rapt_head_rates(&p)->dtype));
    }

    METHOD rapt_head_gates of_head(const rapt_recurrent &p) const {
        return rapt_head_gates_from(&p, given_rate(p),
                                    bias.value(type_in<F::DTYPE>(rapt_head_biases(&p)->dtype)));
    }

    METHOD void store(const rapt_recurrent &p, rapt_head_gates head, rapt_row_gates &to) const {
        const rapt_token_gates own = rapt_token_gates_of(&p, head, g.value(type_in<F::DTYPE>(p.gates.g.dtype)),
                                                         beta.value(type_in<F::DTYPE>(p.gates.beta.dtype)));
        to.log_decay = p.gates.per_channel ? 0 : own.log_decay, to.beta = own.beta, to.unused = 0;
    }
};

template <typename F>
struct row_maker : layer_block<F> {
    using base = layer_block<F>;
    using base::p, base::l, base::c, base::lane, base::dtype, base::row;

    // By every fourth warp, for `count` tokens from `start`, whose rows begin at `first_row`. Returns the
    // head's rate as it was given.
    METHOD float take_gates(int request, int start, int count, int head, int first_row) const {
        const rapt_gates &gates = p.gates;
        const int type = type_in<F::DTYPE>(gates.g.dtype);
        const bool has_own = this->warp < 4 && lane < count;
        raw_gates<F> raw;
        raw.load(p, request, start + lane, head, has_own);
#pragma unroll 1
        for (int channel = QUAD * lane; gates.per_channel && channel < p.dim; channel += QUAD * 32) {
            raw_quad<false> biases;
            biases.load_from(address_in<F>(gates.dt_bias, 0, 0, head), RAPT_FLOAT32, channel,
                             gates.dt_bias.data ? p.dim : 0);
#pragma unroll 1
            for (int i = this->warp_from_end() / 4; i < count; i += this->warps() / 4) {
                raw_quad<F::IS_LEAN> g;
                g.load_from(address_in<F>(gates.g, request, start + i, head), type, channel, p.dim);
                const rapt_head_gates of_head = raw.of_head(p);
                float4 logs = each_of(g.value(type), biases.value(RAPT_FLOAT32), [&](float x, float bias) {
                    return rapt_log_decay(&gates, x, of_head.rate, __fadd_rn(bias, of_head.bias));
                });
#pragma unroll
                for (int j = 1; j < QUAD && !F::IS_LEAN; j++)
                    (&logs.x)[j] = channel + j < p.dim ? (&logs.x)[j] : 0;
                set_quad(row(first_row + i) + rapt_in_row(&l, RAPT_TOKEN_PARTS), RAPT_FLOAT32, channel, logs);
            }
        }
        if (has_own)
            raw.store(p, raw.of_head(p), this->gates_of(first_row + lane));
        return raw.given_rate(p);
    }

    // By a warp, for 128 channels from `first` of the chunk's index-th token. The sum of squares is kept where
    // its factor goes, until it is whole.
    METHOD void take_part(int index, int row_index, rapt_part part, int first, const filter<F::DTYPE> &f,
                          const float4 (&x)[RAPT_MAX_CONV_WIDTH]) const {
        const int channel = first + QUAD * lane;
        float4 y = p.conv.width ? f.apply(x) : x[0];
        const uint2 pairs = narrow_quad(y, dtype());
        y = dtype() == RAPT_FLOAT32 ? y : widen_quad(pairs, dtype());
        char *to = row(row_index) + rapt_in_row(&l, part) + channel * this->element_bytes();
        if (part == RAPT_QUERY_PART)
            *(float4 *)(this->query(index) + channel) = y;
        else if (this->has_element(part, channel) && dtype() == RAPT_FLOAT32)
            *(float4 *)to = y;
        else if (this->has_element(part, channel))
            *(uint2 *)to = pairs;
        if (part == RAPT_VALUE_PART)
            return;
        const float squares = warp_total(dot(y, y));
        float &factor = part == RAPT_QUERY_PART ? c.query_factors[index] : this->gates_of(row_index).key_factor;
        if (lane == 0) {
            const float all = first ? __fadd_rn(factor, squares) : squares;
            factor = first + 128 < F::DIM ? all
                     : p.gates.normalizes ? quick_rsqrt(__fadd_rn(all, RAPT_NORM_EPSILON))
                                          : 1;
        }
    }
};
