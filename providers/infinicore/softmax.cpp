// InfiniCore's attention over a paged cache, which is always causal, and the cache's update.
#include <infinicore/ops/mha_kvcache.hpp>
#include <infinicore/ops/mha_varlen.hpp>
#include <infinicore/ops/paged_caching.hpp>

#include "operator.h"

namespace rapt::infini {
namespace {

rapt_softmax causal(const OptionalTensor &alibi_slopes, float scale) {
    rapt_softmax softmax{};
    softmax.size = sizeof softmax;
    softmax.causal = softmax.has_scale = 1;
    softmax.scale = scale;
    softmax.alibi_slopes = describe("alibi_slopes", alibi_slopes);
    return softmax;
}

Plan plan_kvcache(const Tensor &out, const Tensor &q, const Tensor &k_cache, const Tensor &v_cache,
                  const Tensor &seqlens_k, const Tensor &block_table, const OptionalTensor &alibi_slopes,
                  float scale) {
    rapt_kvcache_args args{};
    args.size = sizeof args;
    args.q = describe("q", q);
    args.k_cache = describe("k_cache", k_cache);
    args.v_cache = describe("v_cache", v_cache);
    args.out = describe("out", out);
    args.cache_seqlens = describe("seqlens_k", seqlens_k);
    args.block_table = describe("block_table", block_table);
    const rapt_softmax softmax = causal(alibi_slopes, scale);
    return plan_call("mha_kvcache", out->device(),
                     [=](const rapt_exec *exec) { return rapt_kvcache(&args, &softmax, exec); });
}

Plan plan_varlen(const Tensor &out, const Tensor &q, const Tensor &k, const Tensor &v,
                 const Tensor &cu_seqlens_q, const Tensor &cu_seqlens_k, const OptionalTensor &block_table,
                 int max_seqlen_q, int /*max_seqlen_k*/, const OptionalTensor &alibi_slopes, float scale) {
    rapt_varlen_args args{};
    args.size = sizeof args;
    args.q = describe("q", q);
    args.k = describe("k", k);
    args.v = describe("v", v);
    args.out = describe("out", out);
    args.cu_seqlens_q = describe("cu_seqlens_q", cu_seqlens_q);
    args.cu_seqlens_k = describe("cu_seqlens_k", cu_seqlens_k);
    args.max_seqlen_q = max_seqlen_q;
    args.block_table = describe("block_table", block_table);
    const rapt_softmax softmax = causal(alibi_slopes, scale);
    return plan_call("mha_varlen", out->device(),
                     [=](const rapt_exec *exec) { return rapt_varlen(&args, &softmax, exec); });
}

// The caches come as [pages, Hk, page, D].
Plan plan_caching(const Tensor &k_cache, const Tensor &v_cache, const Tensor &k, const Tensor &v,
                  const Tensor &slot_mapping) {
    rapt_write_cache_args args{};
    args.size = sizeof args;
    args.k_cache = transposed(describe("k_cache", k_cache), 1, 2);
    args.v_cache = transposed(describe("v_cache", v_cache), 1, 2);
    args.k = describe("k", k);
    args.v = describe("v", v);
    args.slots = describe("slot_mapping", slot_mapping);
    return plan_call("paged_caching", k->device(),
                     [=](const rapt_exec *exec) { return rapt_write_cache(&args, exec); });
}

const bool registered = take_over<infinicore::op::MhaKVCache, plan_kvcache>() &&
                        take_over<infinicore::op::MultiheadAttentionVarlen, plan_varlen>() &&
                        take_over<infinicore::op::PagedCaching, plan_caching>();

} // namespace
} // namespace rapt::infini
