"""Hands MiniMax's lightning layers to the runner, as the attention interface does the others."""

import functools
from typing import Any

from torch import Tensor

from rapt.integrations.transformers.minimax import run_layer


def _forward(layer: Any, hidden_states: Tensor, *args: Any, rapt_runner: Any = None, **keywords: Any) -> Any:
    if rapt_runner is None:
        return type(layer).forward(layer, hidden_states, *args, **keywords)
    return run_layer(layer, hidden_states, functools.partial(rapt_runner.recur, layer.layer_idx)), None


def route_lightning_layers(model: Any) -> None:
    """Steps that bring a `rapt_runner` then run on Rapt; others stay stock."""
    for layer in model.modules():
        if type(layer).__name__ == "MiniMaxLightningAttention":
            layer.forward = functools.partial(_forward, layer)
