"""A recurrent layer between its projections as one call, on the states in Transformers' cache."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.integrations.transformers.features import takes_more
from rapt.integrations.transformers.packing import packed_requests

Projected = tuple[Tensor, dict[str, Any]]  # the convolution's channels, and keywords of the delta rule
_FEATURES = ("causal_conv", "gated_norm", "recent")


def _raw(layer: Any, a: Tensor, b: Tensor, gate: Tensor) -> dict[str, Any]:
    return {
        "g": a, "beta": b, "beta_sigmoid": True, "A_log": layer.A_log.float(), "dt_bias": layer.dt_bias.float(),
        "norm_gate": gate,
    }  # fmt: skip


def _joined(layer: Any, x: Tensor) -> Tensor:
    return torch.cat([layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], -1)


def _qwen3_5(layer: Any, x: Tensor) -> Projected:
    return layer.in_proj_qkv(x), _raw(layer, layer.in_proj_a(x), layer.in_proj_b(x), layer.in_proj_z(x))


def _qwen3_next(layer: Any, x: Tensor) -> Projected:
    *qkv, z, b, a = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(x), layer.in_proj_ba(x))
    return torch.cat([part.flatten(-2) for part in qkv], -1), _raw(layer, a, b, z.flatten(-2))


def _olmo(layer: Any, x: Tensor) -> Projected:
    beta = layer.b_proj(x).sigmoid() * (2 if layer.allow_neg_eigval else 1)
    return _joined(layer, x), _raw(layer, layer.a_proj(x), beta, layer.g_proj(x)) | {"beta_sigmoid": False}


def _kimi(layer: Any, x: Tensor) -> Projected:
    gates = {"g": layer.forget_gate(x), "beta": layer.b_proj(x), "norm_gate": layer.g_b_proj(layer.g_a_proj(x))}
    return _joined(layer, x), gates | {"beta_sigmoid": True}


_PROJECTIONS: dict[str, Callable[[Any, Tensor], Projected]] = {
    **{f"{name}GatedDeltaNet": _qwen3_5 for name in ("Qwen3_5", "Qwen3_5Moe", "Qwen4Text", "Qwen4MoeText")},
    "Qwen3NextGatedDeltaNet": _qwen3_next,
    "OlmoHybridGatedDeltaNet": _olmo,
    "KimiLinearDeltaAttention": _kimi,
    "Glm5NextTextLinearAttention": _kimi,
}


def _ends(layer: Any) -> tuple[Any, Any]:
    """The gated norm and the last projection."""
    return (layer.norm, layer.out_proj) if hasattr(layer, "norm") else (layer.o_norm, layer.o_proj)


def is_whole(layer: Any, x: Tensor, provider: str | None = None) -> bool:
    """Whether `run_layer` can stand for the layer, whose convolution and norm it reads and does not call."""
    if type(layer).__name__ not in _PROJECTIONS or torch.is_autocast_enabled(x.device.type):
        return False
    conv, norm = layer.conv1d, _ends(layer)[0]
    return (
        type(conv) is torch.nn.Conv1d
        and all(type(m.weight) is torch.nn.Parameter and m.weight.device == x.device for m in (conv, norm))
        and not (conv._forward_hooks or conv._forward_pre_hooks or norm._forward_hooks or norm._forward_pre_hooks)
        and layer.activation in ("silu", "swish")
        and norm.activation in ("silu", "sigmoid")
        and 2 <= conv.weight.shape[2] <= 4
        and takes_more(x.device, x.dtype, len(norm.weight), "gated_delta_rule", _FEATURES, provider=provider)
    )


def run_layer(layer: Any, x: Tensor, recur: Callable[..., Tensor]) -> Tensor:
    """x is [B, T, hidden]. recur(q, k, v, **keywords) adds the pools to a call of the delta rule."""
    (mixed, keywords), (norm, project) = _PROJECTIONS[type(layer).__name__](layer, x), _ends(layer)
    gate = keywords["norm_gate"].unflatten(-1, (-1, len(norm.weight)))
    values, size = gate.shape[2] * gate.shape[3], getattr(layer, "head_k_dim", gate.shape[3])
    q, k = mixed[..., :-values].unflatten(-1, (2, -1, size)).unbind(2)
    keywords.update(
        normalize_qk=True, conv_weight=layer.conv1d.weight[:, 0], conv_bias=layer.conv1d.bias, norm_gate=gate,
        norm_weight=norm.weight, norm_eps=norm.variance_epsilon, norm_activation=norm.activation,
    )  # fmt: skip
    out: Tensor = project(recur(q, k, mixed[..., -values:].view_as(gate), **keywords).view(*x.shape[:2], values))
    return out


def new_recent(slots: int, q: Tensor, v: Tensor, keywords: dict[str, Any]) -> Tensor:
    size = rapt.recent_bytes(
        v.shape[-2], q.shape[-2], q.shape[-1], v.shape[-1], q.dtype, channel_gates=keywords["g"].ndim == v.ndim,
        conv_width=keywords["conv_weight"].shape[1],
    )  # fmt: skip
    return q.new_zeros(slots, size, dtype=torch.uint8)


def packed(q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any]) -> tuple[list[Tensor], dict[str, Any]]:
    """The arguments that have a row for each token, with [B, T] as one dimension."""
    rows = [x.flatten(0, 1) for x in (q, k, v, keywords["g"], keywords["beta"])]
    others = {name: x for name, x in keywords.items() if name not in ("g", "beta")}
    return rows, others | {"norm_gate": keywords["norm_gate"].flatten(0, 1)}


def settle(layer: Any, held: Any) -> None:
    """Under `set_batch_invariant`, `recent` stands in a cache where the convolution's inputs did. This undoes that."""
    recent, state = held.conv_states[0], held.recurrent_states[0]
    if recent is not None and recent.dtype == torch.uint8:
        weight = layer.conv1d.weight
        inputs = held.conv_states[0] = recent.new_zeros(len(recent), *weight[:, 0].shape, dtype=held.dtype)
        rapt.settle_states(state, recent, torch.arange(len(state), device=state.device), conv_state=inputs[..., 1:])


def _pools(layer: Any, held: Any, q: Tensor, v: Tensor, keywords: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """Transformers keeps one more of the convolution's inputs than it reads."""
    (batch, tokens, heads, size), weight = v.shape, keywords["conv_weight"]
    if held is not None and held.is_recurrent_states_initialized[0]:
        state, inputs = held.recurrent_states[0], held.conv_states[0]
    else:
        state = v.new_zeros(batch, heads, q.shape[3], size, dtype=torch.float32)
        inputs = v.new_zeros(batch, *weight.shape)
        if held is not None:
            held.lazy_initialization(conv_states=inputs, recurrent_states=state)
            state, inputs = held.recurrent_states[0], held.conv_states[0]
    if held is not None:
        held.has_previous_state[0] = True
        held.cumulative_length_linear.add_(tokens)
    if not getattr(layer, "rapt_batch_invariant", False):
        return state, {"conv_state": inputs[..., 1:]}
    if inputs.dtype == torch.uint8:
        return state, {"recent": inputs, "batch_invariant": True}
    recent = new_recent(batch, q, v, keywords)
    if held is not None:
        held.conv_states[0] = recent
    return state, {"recent": recent, "batch_invariant": True, "conv_state": inputs[..., 1:]}


def _recur(layer: Any, held: Any, starts: Tensor | None, q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
    state, pools = _pools(layer, held, q, v, keywords)
    if starts is None:
        slots = torch.arange(len(q), device=q.device)
        return rapt.gated_delta_rule(
            q, k, v, state=state, initial_state_indices=slots, final_state_indices=slots, **keywords, **pools
        )
    ((q, k, v, g, beta), keywords), (offsets, sources, ends) = packed(q, k, v, keywords), packed_requests(starts)
    return rapt.gated_delta_rule(q, k, v, g, beta, state, sources, ends, cu_seqlens=offsets, **keywords, **pools)


def forward(layer: Any, x: Tensor, held: Any, mask: Tensor | None, starts: Tensor | None) -> Tensor:
    """`held` is the layer's part of the cache. `starts` is for a batch that continues nothing."""
    if mask is not None:
        is_token = mask[:, -x.shape[1] :] != 0
        x = x * is_token[..., None]
        is_first = held is None or not held.has_previous_state[0]
        if getattr(layer, "rapt_batch_invariant", False) and is_first and layer.conv1d.bias is None:
            firsts = is_token & (is_token.cumsum(1) == 1)  # padding before them would move the folds of `recent`
            starts = firsts if starts is None else starts | firsts
    return run_layer(layer, x, functools.partial(_recur, layer, held, starts))
