"""MiniMax's lightning layers, which do not go through Transformers' attention interface."""

import functools
from typing import Any

import torch
from torch import Tensor


def _forward(layer: Any, hidden_states: Tensor, *args: Any, rapt_runner: Any = None, **keywords: Any) -> Any:
    if rapt_runner is None:
        return type(layer).forward(layer, hidden_states, *args, **keywords)
    projected = layer.act_fn(layer.qkv_proj(hidden_states[0]))
    q, k, v = projected.view(-1, layer.num_attention_heads, 3, layer.head_dim).unbind(2)
    mixed = rapt_runner.recur(layer.layer_idx, q, k, v, layer.slope_rate.float().flatten())
    gate = torch.sigmoid(layer.output_gate(hidden_states))
    return layer.out_proj(gate * layer.norm(mixed.flatten(1)[None])), None


def route_lightning_layers(model: Any) -> None:
    """Steps that bring a `rapt_runner` then run on Rapt; others stay stock."""
    for layer in model.modules():
        if type(layer).__name__ == "MiniMaxLightningAttention":
            layer.forward = functools.partial(_forward, layer)
