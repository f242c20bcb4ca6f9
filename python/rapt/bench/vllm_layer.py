"""The kernels with which vLLM runs a step of a recurrent layer, at its default settings."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import fused_mtp_decode_impl
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update
from vllm.model_executor.layers.mamba.ops.mamba_ssm import selective_state_update
from vllm.third_party.flash_linear_attention.ops import fused_recurrent_gated_delta_rule_packed_decode
from vllm.third_party.flash_linear_attention.ops.layernorm_guard import layer_norm_fwd

from rapt.bench.delta import LOWER_BOUND
from rapt.bench.floors import Call
from rapt.bench.layer import EPS, KEPT_TOKENS, Inputs

_FUSED_KDA_HEADS = (12, 24, 48, 96)


def _convolution(x: Inputs, history: Tensor, slots: Tensor, **drafts: Any) -> Call:
    rows = x.x.flatten(0, 1)
    return functools.partial(
        causal_conv1d_update, rows, history, x.weight, None, "silu", slots, out=torch.empty_like(rows), **drafts
    )


def _delta_rule(x: Inputs) -> Call:
    convolve, states, out = _convolution(x, x.history.clone(), x.slots), x.states.mT.clone(), torch.empty_like(x.z)
    rows, z = out.view(-1, out.shape[-1]), x.z.view(-1, out.shape[-1])

    def call() -> Tensor:
        fused_recurrent_gated_delta_rule_packed_decode(
            mixed_qkv=convolve(), a=x.g[:, 0], b=x.beta[:, 0], A_log=x.A_log, dt_bias=x.dt_bias,
            scale=x.workload.dim**-0.5, initial_state=states, out=out, ssm_state_indices=x.slots,
            use_qk_l2norm_in_kernel=True,
        )  # fmt: skip
        layer_norm_fwd(rows, x.norm, None, EPS, z=z, out=rows, norm_before_gate=True, is_rms_norm=True)
        return out

    return call


def _drafts(x: Inputs) -> Call:
    """It stores a state for each token, and resumes from that of the last one accepted."""
    w, out = x.workload, torch.empty_like(x.z.flatten(0, 1))
    slots = x.slots[:, None] * w.tokens + torch.arange(w.tokens).to(x.slots)
    offsets, accepted = torch.arange(w.batch + 1).to(slots) * w.tokens, torch.full_like(x.slots, KEPT_TOKENS)
    history = x.history.new_zeros(w.batch + 1, x.history.shape[2] + w.drafts, x.history.shape[1]).mT
    history[..., KEPT_TOKENS - 1 :][..., : x.history.shape[2]] = x.history
    convolve = _convolution(
        x, history, x.slots, num_accepted_tokens=accepted, query_start_loc=offsets, max_query_len=w.tokens
    )
    states = x.states.mT.repeat_interleave(w.tokens, 0)

    def call() -> Tensor:
        fused_mtp_decode_impl()(
            mixed_qkv=convolve(), a=x.g.flatten(0, 1), b=x.beta.flatten(0, 1), A_log=x.A_log, dt_bias=x.dt_bias,
            state_indices=slots, cu_seqlens=offsets, num_accepted_tokens=accepted, state=states,
            output_gate=x.z.flatten(0, 1), norm_weight=x.norm, out=out, scale=w.dim**-0.5, norm_eps=EPS,
            output_gate_activation="silu",
        )  # fmt: skip
        return out

    return call


def _fused_kda(x: Inputs) -> Call:
    weight = x.weight.float().unflatten(0, (3, -1)).mT.contiguous()
    return functools.partial(
        _custom_ops.fused_kda_decode, x.x[:, 0], weight, None, x.history.clone(), x.g.transpose(0, 1),
        x.beta.transpose(0, 1), x.A_log, x.dt_bias.flatten(), x.slots, x.states.mT.clone(), None, LOWER_BOUND,
        x.z[:, 0], x.norm.float(), EPS,
    )  # fmt: skip


def _mamba2(x: Inputs) -> Call:
    w, convolve, states = x.workload, _convolution(x, x.history.clone(), x.slots), x.states.mT.clone()
    rates, out = -x.A_log.exp()[:, None, None].expand(-1, w.dim_v, w.dim), torch.empty_like(x.z[:, 0])
    steps, skips, biases = (y[..., None].expand(*y.shape, w.dim_v) for y in (x.g[:, 0], x.skip, x.dt_bias))

    def call() -> Tensor:
        q, k, v = x.parts(convolve())
        selective_state_update(
            states, v, steps, rates, k, q, skips, dt_bias=biases, dt_softplus=True, state_batch_indices=x.slots, out=out
        )
        return out

    return call


def chain(x: Inputs) -> Call | None:
    w = x.workload
    is_usual = (w.dim, w.dim_v, w.dtype) == (128, 128, "bfloat16")
    if w.tokens > 1:
        return _drafts(x) if w.rule == "head" and is_usual and KEPT_TOKENS <= w.tokens <= 8 and not w.tree else None
    if w.rule == "channel":
        return _fused_kda(x) if is_usual and w.heads[0] == w.heads[1] and w.heads[0] in _FUSED_KDA_HEADS else None
    return {"head": _delta_rule, "mamba2": _mamba2}[w.rule](x) if w.rule != "conv" else None
