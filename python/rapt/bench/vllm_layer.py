"""The kernels with which vLLM runs a step of a recurrent layer, at its default settings."""

import functools
import importlib
import importlib.util
import itertools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import fused_mtp_decode_impl
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from vllm.model_executor.layers.mamba.ops.gdn_prefill_conv import gdn_prefill_conv
from vllm.model_executor.layers.mamba.ops.mamba_ssm import selective_state_update
from vllm.model_executor.layers.mamba.ops.ssd_combined import mamba_chunk_scan_combined_varlen
from vllm.third_party.flash_linear_attention.ops import fused_recurrent_gated_delta_rule_packed_decode
from vllm.third_party.flash_linear_attention.ops.layernorm_guard import layer_norm_fwd
from vllm.v1.attention.backends.utils import compute_causal_conv1d_metadata

from rapt.bench.delta import LOWER_BOUND, flashinfer_rule
from rapt.bench.floors import Call
from rapt.bench.layer import EPS, KEPT_TOKENS, MAMBA_CHUNK, Inputs

_FUSED_KDA_HEADS = (12, 24, 48, 96)
_MOST_VERIFIED, _REPLAY_WINDOW = 8, 16
_REPLAY = "vllm.model_executor.layers.mamba.ops.gdn_replayssm"


def _convolution(x: Inputs, history: Tensor, slots: Tensor, **drafts: Any) -> Call:
    rows = x.x.flatten(0, 1)
    return functools.partial(
        causal_conv1d_update, rows, history, x.weight, None, "silu", slots, out=torch.empty_like(rows), **drafts
    )


def _offsets(x: Inputs) -> Tensor:
    return torch.arange(x.workload.batch + 1).to(x.slots) * x.workload.tokens


def _normed(x: Inputs, out: Tensor) -> Tensor:
    rows = out.view(-1, out.shape[-1])
    layer_norm_fwd(rows, x.norm, None, EPS, z=x.z.view_as(rows), out=rows, norm_before_gate=True, is_rms_norm=True)
    return out


def _delta_rule(x: Inputs) -> Call:
    convolve, states, out = _convolution(x, x.history.clone(), x.slots), x.states.mT.clone(), torch.empty_like(x.z)

    def call() -> Tensor:
        fused_recurrent_gated_delta_rule_packed_decode(
            mixed_qkv=convolve(), a=x.g[:, 0], b=x.beta[:, 0], A_log=x.A_log, dt_bias=x.dt_bias,
            scale=x.workload.dim**-0.5, initial_state=states, out=out, ssm_state_indices=x.slots,
            use_qk_l2norm_in_kernel=True,
        )  # fmt: skip
        return _normed(x, out)

    return call


def _prompts(x: Inputs) -> Call:
    w, rule = x.workload, flashinfer_rule(x.states[x.slots], x.workload.tokens)
    prepare = functools.partial(
        gdn_prefill_conv, x.x.flatten(0, 1), x.weight, x.history.clone(), _offsets(x), x.slots, x.slots > 0,
        x.g.flatten(0, 1), x.beta.flatten(0, 1), x.A_log, x.dt_bias, w.heads[0], w.dim, output_g_exp=True,
    )  # fmt: skip
    return lambda: _normed(x, rule(*prepare()))


def _convolution_of_drafts(x: Inputs, accepted: Tensor) -> Call:
    w = x.workload
    history = x.history.new_zeros(w.batch + 1, x.history.shape[2] + w.drafts, x.history.shape[1]).mT
    history[..., KEPT_TOKENS - 1 :][..., : x.history.shape[2]] = x.history
    return _convolution(
        x, history, x.slots, num_accepted_tokens=accepted, query_start_loc=_offsets(x), max_query_len=w.tokens
    )


def _drafts(x: Inputs) -> Call:
    """It stores a state for each token, and resumes from that of the last one accepted."""
    w, out = x.workload, torch.empty_like(x.z.flatten(0, 1))
    slots = x.slots[:, None] * w.tokens + torch.arange(w.tokens).to(x.slots)
    offsets, accepted = _offsets(x), torch.full_like(x.slots, KEPT_TOKENS)
    convolve = _convolution_of_drafts(x, accepted)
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


def replay(x: Inputs) -> Call | None:
    """Drafts with ReplaySSM, whose verifying kernel came with vLLM 0.36. Moving its counts on is not timed."""
    w = x.workload
    if not _verifies_chain(x) or not importlib.util.find_spec(_REPLAY):
        return None
    verify, out = importlib.import_module(_REPLAY).gdn_replayssm_verify, torch.empty_like(x.z.flatten(0, 1))
    convolve, states = _convolution_of_drafts(x, torch.full_like(x.slots, KEPT_TOKENS)), x.states.mT.clone()
    rows, offsets = _REPLAY_WINDOW + 1 + w.tokens, _offsets(x)
    rings = [
        states.new_zeros(len(states), h, rows, *size)
        for h, size in ((w.heads[1], [w.dim_v]), (w.heads[0], [w.dim]), (w.heads[1], []))
    ]
    kept = range(0, _REPLAY_WINDOW - w.tokens + KEPT_TOKENS + 1, KEPT_TOKENS)  # the last is folded
    zeros, *others = (x.slots.new_full((len(states),), count) for count in kept)
    counts = itertools.chain([zeros], itertools.cycle(others))

    def call() -> Tensor:
        verify(
            convolve(), x.g.flatten(0, 1), x.beta.flatten(0, 1), x.A_log, x.dt_bias, states, *rings, zeros,
            next(counts), x.slots, offsets, out, max_query_len=w.tokens, logical_window=_REPLAY_WINDOW,
            scale=w.dim**-0.5,
        )  # fmt: skip
        return _normed(x, out)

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


def _mamba2_prompts(x: Inputs) -> Call:
    """On states that are already gathered. Its tables of chunks are not timed."""
    w, offsets, out = x.workload, _offsets(x), torch.empty_like(x.z.flatten(0, 1))
    sizes, owners, chunk_offsets = compute_causal_conv1d_metadata(offsets.cpu(), device=x.x.device)
    convolve = functools.partial(
        causal_conv1d_fn, x.x.flatten(0, 1).T, x.weight, None, x.history.clone(), offsets, x.slots, x.slots > 0,
        metadata=SimpleNamespace(nums_dict=sizes, batch_ptr=owners, token_chunk_offset_ptr=chunk_offsets),
    )  # fmt: skip
    starts = offsets[:-1, None] + torch.arange(0, w.tokens, MAMBA_CHUNK).to(offsets)
    requests, chunks = torch.arange(w.batch).to(offsets), starts.shape[1]
    scan = functools.partial(
        mamba_chunk_scan_combined_varlen, dt=x.g.flatten(0, 1), A=-x.A_log.exp(), chunk_size=MAMBA_CHUNK,
        cu_seqlens=offsets, cu_chunk_seqlens=torch.cat([starts.flatten(), offsets[-1:]]),
        last_chunk_indices=(requests + 1) * chunks - 1, seq_idx=requests.repeat_interleave(chunks), out=out, D=x.skip,
        dt_bias=x.dt_bias, initial_states=x.states[x.slots].mT.contiguous(), dt_softplus=True,
        state_dtype=torch.float32,
    )  # fmt: skip

    def call() -> Tensor:
        q, k, v = x.parts(convolve().T)
        scan(v, B=k, C=q)
        return out

    return call


def _is_usual(x: Inputs) -> bool:
    return (x.workload.dim, x.workload.dim_v, x.workload.dtype) == (128, 128, "bfloat16")


def _verifies_chain(x: Inputs) -> bool:
    w = x.workload
    return w.rule == "head" and _is_usual(x) and KEPT_TOKENS <= w.tokens <= _MOST_VERIFIED and not w.tree


def chain(x: Inputs) -> Call | None:
    w, is_usual = x.workload, _is_usual(x)
    if w.drafts:
        return _drafts(x) if _verifies_chain(x) else None
    if w.tokens > 1 and w.rule == "mamba2":
        return _mamba2_prompts(x)
    if w.tokens > 1:
        return _prompts(x) if w.rule == "head" and is_usual and importlib.util.find_spec("flashinfer") else None
    if w.rule == "channel":
        return _fused_kda(x) if is_usual and w.heads[0] == w.heads[1] and w.heads[0] in _FUSED_KDA_HEADS else None
    return {"head": _delta_rule, "mamba2": _mamba2}[w.rule](x) if w.rule != "conv" else None
