// InfiniCore's three operators of the delta rule: a step, a prefill, and Kimi's with a gate for each channel.
#include <algorithm>
#include <numeric>
#include <stdexcept>
#include <string>

#include <infinicore/ops/chunk_gated_delta_rule.hpp>
#include <infinicore/ops/kimi_delta_attention.hpp>
#include <infinicore/ops/recurrent_gated_delta_rule.hpp>

#include "operator.h"

namespace rapt::infini {
namespace {

struct Tokens {
    Tensor out, q, k, v, g, beta;
    OptionalTensor cu_seqlens; // the others are then [1, total, ...]
};

// Each is [slots, H, Dv, Dk]. With `destinations` they are slots of `initial`, and otherwise request b ends in
// final[b].
struct States {
    Tensor initial;
    OptionalTensor final, sources, destinations;
};

rapt_tensor describe_tokens(const char *name, const Tensor &tensor, bool is_packed) {
    rapt_tensor result = describe(name, tensor);
    if (!is_packed)
        return result;
    if (result.ndim == 0 || result.shape[0] != 1)
        throw std::runtime_error(std::string(name) + " must be [1, total_tokens, ...] with cu_seqlens");
    std::copy_n(result.shape + 1, RAPT_MAX_DIMS - 1, result.shape);
    std::copy_n(result.strides + 1, RAPT_MAX_DIMS - 1, result.strides);
    result.ndim--;
    return result;
}

Tensor count_up(size_t count, const infinicore::Device &device) {
    Tensor numbers = Tensor::empty({count}, infinicore::DataType::I32, infinicore::Device::cpu());
    std::iota(reinterpret_cast<int32_t *>(numbers->data()),
              reinterpret_cast<int32_t *>(numbers->data()) + count, 0);
    return numbers->to(device);
}

// `args` has the rule's options.
Plan plan(const char *name, rapt_gated_delta_rule_args args, const Tokens &tokens, States states) {
    const bool is_packed = tokens.cu_seqlens.has_value();
    const infinicore::Device device = tokens.out->device();
    args.size = sizeof args;
    args.q = describe_tokens("q", tokens.q, is_packed);
    args.k = describe_tokens("k", tokens.k, is_packed);
    args.v = describe_tokens("v", tokens.v, is_packed);
    args.out = describe_tokens("out", tokens.out, is_packed);
    args.g = describe_tokens("g", tokens.g, is_packed);
    args.beta = describe_tokens("beta", tokens.beta, is_packed);
    args.cu_seqlens = describe("cu_seqlens", tokens.cu_seqlens);

    if (states.final.has_value() == states.destinations.has_value() || (states.final && states.sources))
        throw std::runtime_error(std::string(name) +
                                 " on Rapt takes final_state_indices, or else final_state and no indices");
    if (states.final)
        (*states.final)->copy_from(states.initial); // a graph records this too
    const Tensor pool = states.final.value_or(states.initial);
    const Tensor sources =
        states.sources ? *states.sources : count_up(states.destinations.value_or(pool)->size(0), device);
    args.state = transposed(describe("initial_state", pool), 2, 3);
    args.initial_state_indices = describe("initial_state_indices", sources);
    args.final_state_indices = describe("final_state_indices", states.destinations.value_or(sources));
    const OptionalTensor kept_alive = states.sources ? OptionalTensor() : sources;
    return plan_call(name, device,
                     [args, kept_alive](const rapt_exec *exec) { return rapt_gated_delta_rule(&args, exec); });
}

Plan plan_step(const Tensor &out, const Tensor &initial, const OptionalTensor &final, const Tensor &q,
               const Tensor &k, const Tensor &v, const Tensor &g, const Tensor &beta,
               const OptionalTensor &sources, const OptionalTensor &destinations, bool normalize_qk) {
    rapt_gated_delta_rule_args args{};
    args.normalize_qk = normalize_qk;
    return plan("recurrent_gated_delta_rule", args, {out, q, k, v, g, beta, std::nullopt},
                {initial, final, sources, destinations});
}

Plan plan_chunks(const Tensor &out, const Tensor &initial, const OptionalTensor &final, const Tensor &q,
                 const Tensor &k, const Tensor &v, const Tensor &g, const Tensor &beta,
                 const OptionalTensor &cu_seqlens, const OptionalTensor &sources,
                 const OptionalTensor &destinations, bool normalize_qk, size_t /*chunk_size*/) {
    rapt_gated_delta_rule_args args{};
    args.normalize_qk = normalize_qk;
    return plan("chunk_gated_delta_rule", args, {out, q, k, v, g, beta, cu_seqlens},
                {initial, final, sources, destinations});
}

Plan plan_kimi(const Tensor &out, const Tensor &initial, const OptionalTensor &final, const Tensor &q,
               const Tensor &k, const Tensor &v, const Tensor &g, const Tensor &beta, const Tensor &a_log,
               const Tensor &dt_bias, const OptionalTensor &cu_seqlens, const OptionalTensor &sources,
               const OptionalTensor &destinations, float scale, float lower_bound, bool normalize_qk) {
    // To Rapt, 0 would mean the gate without a bound.
    if (!(lower_bound < 0))
        throw std::runtime_error("kimi_delta_attention on Rapt takes a negative lower_bound");
    rapt_gated_delta_rule_args args{};
    args.normalize_qk = normalize_qk;
    args.has_scale = args.beta_sigmoid = 1;
    args.scale = scale;
    args.A_log = describe("A_log", a_log);
    args.dt_bias = describe("dt_bias", dt_bias);
    args.lower_bound = lower_bound;
    return plan("kimi_delta_attention", args, {out, q, k, v, g, beta, cu_seqlens},
                {initial, final, sources, destinations});
}

const bool registered = take_over<infinicore::op::RecurrentGatedDeltaRule, plan_step>() &&
                        take_over<infinicore::op::ChunkGatedDeltaRule, plan_chunks>() &&
                        take_over<infinicore::op::KimiDeltaAttention, plan_kimi>();

} // namespace
} // namespace rapt::infini
