"""Recurrent layers, on a runner."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

import rapt
from rapt.integrations.transformers import delta_layer
from rapt.integrations.transformers.minimax import run_layer


def lightning(layer: Any, hidden_states: Tensor, runner: Any, *_: Any, **__: Any) -> Any:
    recur = functools.partial(runner.recur, layer.layer_idx, rapt.lightning_attn)
    return run_layer(layer, hidden_states, recur), None


def _convolve(x: Tensor, weight: Tensor, earlier: Tensor, offsets: Tensor) -> Tensor:
    """Packed tokens, by a causal filter [C, taps]. Updates each request's last inputs, [B, taps - 1, C]."""
    kept, tokens = earlier.shape[1], torch.arange(len(x), device=x.device)
    rows = torch.cat([x, earlier.flatten(0, 1)])

    def before(ends: Tensor, requests: Tensor, count: int) -> Tensor:
        at, starts = ends[:, None] + torch.arange(-count, 0, device=x.device), offsets[requests, None]
        return rows[at.where(at >= starts, len(x) + (requests[:, None] + 1) * kept + at - starts)]

    result = (before(tokens + 1, torch.bucketize(tokens, offsets[1:], right=True), kept + 1).float() * weight.T).sum(1)
    earlier.copy_(before(offsets[1:], torch.arange(len(earlier), device=x.device), kept))
    return result.to(x.dtype)


def _whole(layer: Any, runner: Any, q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> Any:
    if (key := (layer.layer_idx, "recent")) not in runner.states:
        runner.states[key] = delta_layer.new_recent(len(runner.slots), q, v, keywords)
    rows, keywords = delta_layer.packed(q, k, v, keywords)
    return runner.recur(layer.layer_idx, rapt.gated_delta_rule, *rows, recent=runner.states[key], **keywords)


def gated_delta_net(layer: Any, hidden_states: Tensor, runner: Any, *_: Any, **__: Any) -> Any:
    """Qwen3.5's. On a vendor's device the convolution and the norm are PyTorch's."""
    if delta_layer.is_whole(layer, hidden_states, runner.provider):
        return delta_layer.run_layer(layer, hidden_states, functools.partial(_whole, layer, runner))
    x, weight = hidden_states[0], layer.conv1d.weight[:, 0]
    earlier = runner.state_of((layer.layer_idx, "convolution"), x, (weight.shape[1] - 1, len(weight)), x.dtype)
    mixed = ACT2FN[layer.activation](_convolve(layer.in_proj_qkv(x), weight, earlier, runner.step.offsets))
    q, k, v = mixed.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    out = runner.recur(
        layer.layer_idx, rapt.gated_delta_rule, q.unflatten(1, (-1, layer.head_k_dim)),
        k.unflatten(1, (-1, layer.head_k_dim)), v.unflatten(1, (-1, layer.head_v_dim)), layer.in_proj_a(x),
        layer.in_proj_b(x), normalize_qk=True, beta_sigmoid=True, A_log=layer.A_log.float(),
        dt_bias=layer.dt_bias.float(),
    )  # fmt: skip
    gated = layer.norm(out.flatten(0, 1), layer.in_proj_z(x).view(-1, layer.head_v_dim))
    return layer.out_proj(gated.view(1, len(x), -1))
