// What flash_exports.cpp hands to the stand-in for flash-attn, whatever the signature.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

struct flash_call {
    at::Tensor &q;
    at::Tensor k, v;
    at::Tensor cu_seqlens_q, cu_seqlens_k; // of mha_varlen_fwd
    at::Tensor seqlens_k, cache_batch_idx; // of mha_fwd_kvcache
    at::Tensor block_table, alibi_slopes, out;
    int max_seqlen_q, max_seqlen_k;
    float scale, softcap;
    bool causal;
    int left, right;
    bool uses_more; // than the stand-in computes: dropout, append, rotary, left padding, sinks, ...
};

// How mha_varlen_fwd returns its results.
enum flash_results { FOUR, EIGHT, PADDED_LSE };

std::vector<at::Tensor> flash_varlen(flash_call call, flash_results results);
std::vector<at::Tensor> flash_kvcache(flash_call call);
