#include "operators.h"

#define ARG(field, kind) {#field, #field, kind, offsetof(ARGS, field)}
#define LSE {"lse", "softmax_lse", MAYBE_OUTPUT, offsetof(ARGS, softmax_lse)}
#define LENGTH {"cache_seqlen", "cache_seqlens", MAYBE_INTEGER, offsetof(ARGS, cache_seqlen)}
#define WINDOW(field) {"window_" #field, "window_cache's " #field, MAYBE_INPUT, offsetof(ARGS, window_##field)}
#define LABELLED(name, label, field, kind) {name, label, kind, offsetof(operands, softmax.field)}
#define OPTION(field, kind) LABELLED(#field, #field, field, kind)

/* The usual call stops before `sinks`. */
#define SOFTMAX                                                                                                \
    LABELLED("scale", "softmax_scale", scale, MAYBE_REAL), OPTION(causal, FLAG),                               \
        LABELLED("left", "window_size[0]", window_left, INTEGER),                                              \
        LABELLED("right", "window_size[1]", window_right, INTEGER), OPTION(softcap, REAL),                     \
        OPTION(alibi_slopes, MAYBE_INPUT), OPTION(sinks, MAYBE_INPUT), OPTION(k_descale, MAYBE_INPUT),         \
        OPTION(v_descale, MAYBE_INPUT), OPTION(attention_chunk, INTEGER), OPTION(tree_mask, MAYBE_INPUT),      \
        OPTION(batch_invariant, FLAG), OPTION(shared_prefix, FLAG), OPTION(q_descale, MAYBE_INPUT),            \
        OPTION(qv, MAYBE_INPUT), OPTION(k_scales, MAYBE_CACHE), OPTION(v_scales, MAYBE_CACHE),                 \
        OPTION(key_indices, MAYBE_INPUT), OPTION(key_block, INTEGER), OPTION(bias, MAYBE_INPUT)

#define PRIOR                                                                                                  \
    LABELLED("prior_out", "prior[0]", prior_out, MAYBE_INPUT),                                                 \
        LABELLED("prior_lse", "prior[1]", prior_lse, MAYBE_INPUT)

#define REQUESTS                                                                                               \
    ARG(initial_state_indices, INPUT), ARG(final_state_indices, INPUT), ARG(cu_seqlens, MAYBE_INPUT),          \
        ARG(checkpoint_indices, MAYBE_INPUT)
#define LAYER                                                                                                  \
    ARG(conv_weight, MAYBE_INPUT), ARG(conv_bias, MAYBE_INPUT), ARG(conv_state, MAYBE_OUTPUT),                 \
        ARG(recent, MAYBE_OUTPUT), ARG(drafts, INTEGER), ARG(provisional, MAYBE_INPUT),                        \
        ARG(kept, MAYBE_INPUT), ARG(tree_mask, MAYBE_INPUT), ARG(batch_invariant, FLAG)

#define OPERATOR(name, call, ...)                                                                              \
    _Static_assert(sizeof(ARGS) <= offsetof(operands, softmax), "operands has room");                          \
    static const parameter name##_parameters[] = {__VA_ARGS__, {0}};                                           \
    static rapt_status run_##name(const operands *given, const rapt_exec *exec) {                              \
        const ARGS *args = (const ARGS *)given->args;                                                          \
        return call;                                                                                           \
    }

/* clang-format off */
#define ARGS rapt_kvcache_args
OPERATOR(kvcache, rapt_kvcache(args, &given->softmax, exec),
    ARG(q, INPUT), ARG(k_cache, CACHE), ARG(v_cache, CACHE), ARG(out, OUTPUT), LSE,
    ARG(k, MAYBE_INPUT), ARG(v, MAYBE_INPUT), ARG(rotary_cos, MAYBE_INPUT), ARG(rotary_sin, MAYBE_INPUT),
    ARG(rotary_interleaved, FLAG), ARG(cache_seqlens, MAYBE_INPUT), LENGTH,
    ARG(cache_batch_idx, MAYBE_INPUT), ARG(cache_leftpad, MAYBE_INPUT), ARG(block_table, MAYBE_INPUT),
    ARG(cu_seqlens_q, MAYBE_INPUT), ARG(cu_seqlens_k_new, MAYBE_INPUT), ARG(max_seqlen_q, BOUND), SOFTMAX,
    ARG(q_norm, MAYBE_INPUT), ARG(k_norm, MAYBE_INPUT), ARG(norm_eps, REAL), ARG(rotary_positions, MAYBE_INPUT),
    ARG(out_gate, MAYBE_INPUT), PRIOR, ARG(key_ratio, INTEGER), ARG(rope_cache, MAYBE_CACHE),
    WINDOW(k_cache), WINDOW(k_scales), WINDOW(rope_cache), WINDOW(block_table), WINDOW(cache_seqlens))
OPERATOR(step, rapt_kvcache(args, &given->softmax, exec),
    ARG(q, INPUT), ARG(k_cache, CACHE), ARG(v_cache, CACHE), ARG(out, OUTPUT), ARG(cache_seqlens, INPUT),
    ARG(block_table, INPUT), LABELLED("scale", "softmax_scale", scale, MAYBE_REAL), OPTION(causal, FLAG),
    ARG(cu_seqlens_q, MAYBE_INPUT), ARG(max_seqlen_q, BOUND))
#undef ARGS

#define ARGS rapt_varlen_args
OPERATOR(varlen, rapt_varlen(args, &given->softmax, exec),
    ARG(q, INPUT), ARG(k, INPUT), ARG(v, INPUT), ARG(out, OUTPUT), LSE,
    ARG(cu_seqlens_q, INPUT), ARG(cu_seqlens_k, MAYBE_INPUT), ARG(max_seqlen_q, INTEGER),
    ARG(seqused_k, MAYBE_INPUT), ARG(block_table, MAYBE_INPUT), SOFTMAX, PRIOR)
#undef ARGS

#define ARGS rapt_dense_args
OPERATOR(dense, rapt_dense(args, &given->softmax, exec),
    ARG(q, INPUT), ARG(k, INPUT), ARG(v, INPUT), ARG(out, OUTPUT), LSE, SOFTMAX, PRIOR)
#undef ARGS

#define ARGS rapt_merge_args
OPERATOR(merge, rapt_merge(args, exec),
    ARG(out_a, INPUT), ARG(lse_a, INPUT), ARG(out_b, INPUT), ARG(lse_b, INPUT), ARG(out, OUTPUT),
    ARG(lse, MAYBE_OUTPUT))
#undef ARGS

#define ARGS rapt_write_cache_args
OPERATOR(write_cache, rapt_write_cache(args, exec),
    ARG(k_cache, OUTPUT), ARG(v_cache, OUTPUT), ARG(k, INPUT), ARG(v, INPUT), ARG(slots, INPUT),
    ARG(k_descale, MAYBE_INPUT), ARG(v_descale, MAYBE_INPUT), ARG(k_scales, MAYBE_OUTPUT), ARG(v_scales, MAYBE_OUTPUT))
#undef ARGS

#define ARGS rapt_copy_slots_args
OPERATOR(copy_slots, rapt_copy_slots(args, exec),
    ARG(k_cache, OUTPUT), ARG(v_cache, OUTPUT), ARG(sources, INPUT), ARG(destinations, INPUT),
    ARG(k_scales, MAYBE_OUTPUT), ARG(v_scales, MAYBE_OUTPUT))
#undef ARGS

#define ARGS rapt_read_cache_args
OPERATOR(read_cache, rapt_read_cache(args, exec),
    ARG(k_cache, INPUT), ARG(v_cache, INPUT), ARG(k, OUTPUT), ARG(v, OUTPUT), ARG(slots, INPUT),
    ARG(k_descale, MAYBE_INPUT), ARG(v_descale, MAYBE_INPUT), ARG(k_scales, MAYBE_INPUT), ARG(v_scales, MAYBE_INPUT))
#undef ARGS

#define ARGS rapt_lightning_args
OPERATOR(lightning, rapt_lightning(args, exec),
    ARG(q, INPUT), ARG(k, INPUT), ARG(v, INPUT), ARG(out, OUTPUT), ARG(slope, INPUT), ARG(state, OUTPUT),
    ARG(initial_state_indices, INPUT), ARG(final_state_indices, INPUT), ARG(cu_seqlens, MAYBE_INPUT),
    ARG(scale, MAYBE_REAL), ARG(checkpoint_indices, MAYBE_INPUT))
#undef ARGS

#define ARGS rapt_gated_delta_rule_args
OPERATOR(gated_delta_rule, rapt_gated_delta_rule(args, exec),
    ARG(q, INPUT), ARG(k, INPUT), ARG(v, INPUT), ARG(out, OUTPUT), ARG(g, MAYBE_INPUT), ARG(beta, INPUT),
    ARG(state, OUTPUT), ARG(initial_state_indices, INPUT), ARG(final_state_indices, INPUT),
    ARG(cu_seqlens, MAYBE_INPUT), ARG(scale, MAYBE_REAL), ARG(normalize_qk, FLAG), ARG(beta_sigmoid, FLAG),
    ARG(A_log, MAYBE_INPUT), ARG(dt_bias, MAYBE_INPUT), ARG(lower_bound, REAL), ARG(checkpoint_indices, MAYBE_INPUT),
    LAYER, ARG(norm_weight, MAYBE_INPUT), ARG(norm_gate, MAYBE_INPUT), ARG(norm_eps, REAL), ARG(norm_sigmoid, FLAG))
#undef ARGS

#define ARGS rapt_mamba2_args
OPERATOR(mamba2, rapt_mamba2(args, exec),
    ARG(x, INPUT), ARG(dt, INPUT), ARG(A, INPUT), ARG(B, INPUT), ARG(C, INPUT), ARG(out, OUTPUT), ARG(state, OUTPUT),
    REQUESTS, ARG(D, MAYBE_INPUT), ARG(dt_bias, MAYBE_INPUT), ARG(dt_softplus, FLAG), ARG(dt_min, REAL),
    ARG(dt_max, REAL), LAYER)
#undef ARGS

#define ARGS rapt_causal_conv_args
OPERATOR(causal_conv, rapt_causal_conv(args, exec),
    ARG(x, INPUT), ARG(weight, INPUT), ARG(out, OUTPUT), ARG(state, OUTPUT), REQUESTS, ARG(bias, MAYBE_INPUT),
    ARG(linear, FLAG))
#undef ARGS

#define ARGS rapt_settle_states_args
OPERATOR(settle_states, rapt_settle_states(args, exec),
    ARG(state, OUTPUT), ARG(recent, OUTPUT), ARG(slots, INPUT), ARG(kept, MAYBE_INPUT), ARG(conv_state, MAYBE_OUTPUT))
#undef ARGS

#define ARGS rapt_select_keys_args
OPERATOR(select_keys, rapt_select_keys(args, exec),
    ARG(q, INPUT), ARG(weights, MAYBE_INPUT), ARG(k_cache, INPUT), ARG(out, OUTPUT), ARG(count, INTEGER), ARG(causal, FLAG),
    ARG(cache_seqlens, MAYBE_INPUT), LENGTH, ARG(block_table, MAYBE_INPUT), ARG(cu_seqlens_q, MAYBE_INPUT),
    ARG(max_seqlen_q, BOUND), ARG(k_scales, MAYBE_INPUT), ARG(fast_accum, FLAG), ARG(key_ratio, INTEGER),
    ARG(open_group, FLAG), ARG(key_block, INTEGER), ARG(keep_last, INTEGER))
#undef ARGS

#define ARGS rapt_compress_keys_args
OPERATOR(compress_keys, rapt_compress_keys(args, exec),
    ARG(x, INPUT), ARG(gates, MAYBE_INPUT), ARG(k_cache, OUTPUT), ARG(key_ratio, INTEGER), ARG(bias, MAYBE_INPUT),
    ARG(cu_seqlens, MAYBE_INPUT), ARG(state, MAYBE_OUTPUT), ARG(state_indices, MAYBE_INPUT),
    ARG(cache_seqlens, MAYBE_INPUT), ARG(block_table, MAYBE_INPUT), ARG(k_scales, MAYBE_OUTPUT),
    ARG(k_descale, MAYBE_INPUT), ARG(rope_cache, MAYBE_OUTPUT), ARG(k_norm, MAYBE_INPUT), ARG(norm_eps, REAL),
    ARG(rotary_cos, MAYBE_INPUT), ARG(rotary_sin, MAYBE_INPUT), ARG(rotary_interleaved, FLAG),
    ARG(rotary_offset, INTEGER), ARG(rotary_positions, MAYBE_INPUT))
#undef ARGS

#define ROW(name, FEATURE) {#name, run_##name, sizeof(rapt_##name##_args), name##_parameters, RAPT_FEATURE_##FEATURE}
const operator_row operators[] = {
    ROW(kvcache, SOFTMAX), ROW(varlen, SOFTMAX), ROW(dense, SOFTMAX), ROW(merge, MERGE), ROW(write_cache, WRITE_CACHE),
    ROW(lightning, LIGHTNING), ROW(gated_delta_rule, GATED_DELTA_RULE), ROW(select_keys, SELECT_KEYS),
    ROW(copy_slots, COPY_SLOTS), ROW(read_cache, READ_CACHE), ROW(mamba2, MAMBA2), ROW(causal_conv, CAUSAL_CONV),
    ROW(settle_states, SETTLE_STATES), ROW(compress_keys, COMPRESS_KEYS), {0}};
const operator_row paged_step = {"kvcache", run_step, sizeof(rapt_kvcache_args), step_parameters, RAPT_FEATURE_SOFTMAX};
/* clang-format on */
