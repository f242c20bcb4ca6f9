"""Hands whole layers to the runner. The others reach it through Transformers' attention interface."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rapt.generate import recurrent


def _normed(
    layer: Any, hidden_states: Tensor, runner: Any, position_embeddings: tuple[Tensor, Tensor], *_: Any, **__: Any
) -> Any:
    """Qwen3's, and Qwen3.5's, which has a gate beside each query and keeps its norms' weights less 1."""
    x, size = hidden_states[0], layer.head_dim
    q = layer.q_proj(x).view(len(x), layer.config.num_attention_heads, -1)
    k, v = (project(x).view(len(x), -1, size) for project in (layer.k_proj, layer.v_proj))
    has_gate, norms = q.shape[2] > size, (layer.q_norm, layer.k_norm)
    if layer not in runner.norms:
        runner.norms[layer] = [norm.weight.detach().float() + has_gate for norm in norms]
    cos, sin = (table[0].chunk(2, -1)[0] for table in position_embeddings)
    out = runner.attend_packed(
        layer.layer_idx, q[..., :size], k, v, softmax_scale=layer.scaling, q_norm=runner.norms[layer][0],
        k_norm=runner.norms[layer][1], norm_eps=layer.config.rms_norm_eps, rotary_cos=cos, rotary_sin=sin,
        rotary_interleaved=False, rotary_positions=runner.step.rows, out_gate=q[..., size:] if has_gate else None,
        window=getattr(layer, "sliding_window", None),
    )  # fmt: skip
    return layer.o_proj(out.view(1, len(x), -1)), None


_RECURRENT: dict[str, Callable[..., Any]] = {
    "MiniMaxLightningAttention": recurrent.lightning,
    "Qwen3_5GatedDeltaNet": recurrent.gated_delta_net,
    "Qwen3_5MoeGatedDeltaNet": recurrent.gated_delta_net,
}
_NORMED = ("Qwen3Attention", "Qwen3MoeAttention", "Qwen3_5Attention", "Qwen3_5MoeAttention")


def _forward(layer: Any, run: Callable[..., Any], hidden_states: Tensor, *args: Any, **keywords: Any) -> Any:
    runner = keywords.get("rapt_runner")
    if runner is None or (run is _normed and not runner.has_whole_layers):
        return type(layer).forward(layer, hidden_states, *args, **keywords)
    return run(layer, hidden_states, runner, *args, **keywords)


def route_layers(model: Any) -> None:
    """Steps that bring a `rapt_runner` then run on Rapt; others stay stock."""
    for layer in model.modules():
        name = type(layer).__name__
        if run := _normed if name in _NORMED else _RECURRENT.get(name):
            layer.forward = functools.partial(_forward, layer, run)
