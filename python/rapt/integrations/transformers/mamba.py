"""Mamba-2's layers, which all hand their recurrence to a function of one name in their own module."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.integrations.transformers.attention import NAME
from rapt.integrations.transformers.features import takes_more

_FUNCTION = "mamba2_scan_forward"


def _scan(layer: Any, x: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: Any) -> Any:
    """The cache's states are [B, H, P, N]. As in Transformers, a decode step does not clamp dt."""
    (batch, tokens, _), sizes = x.shape, (layer.num_heads, layer.head_dim, layer.ssm_state_size)
    earlier = None if cache is None else cache.get_recurrent_state(layer.layer_idx, state_idx=0)
    state = x.new_zeros(batch, *sizes, dtype=torch.float32) if earlier is None else earlier
    x, B, C = (y.contiguous().unflatten(2, (-1, size)) for y, size in ((x, sizes[1]), (B, sizes[2]), (C, sizes[2])))
    slots = torch.arange(batch, device=x.device)
    out = rapt.mamba2(
        x, dt.float(), -layer.A_log.float().exp(), B, C, state.mT, slots, slots, D=layer.D.float(),
        dt_bias=layer.dt_bias.float(), dt_softplus=True,
        dt_limit=None if earlier is not None and tokens == 1 else layer.time_step_limit,
    )  # fmt: skip
    if cache is not None and earlier is None:
        cache.update_recurrent_state(state, layer.layer_idx)
    return out.flatten(2)


def _switchable(stock: Callable[..., Any]) -> Callable[..., Any]:
    def scan(layer: Any, x: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: Any, **keywords: Any) -> Any:
        is_taken = (
            hasattr(layer, "rapt_scan_config")
            and layer.rapt_scan_config._attn_implementation == NAME
            and not layer.training
            and keywords.get("seq_idx") is None
            and (cache is None or not cache.is_recording_past(layer.layer_idx))
            and takes_more(
                x.device, x.dtype, layer.ssm_state_size, "mamba2", ("transposed_state",), value_size=layer.head_dim
            )
        )
        return _scan(layer, x, B, C, dt, cache) if is_taken else stock(layer, x, B, C, dt, cache, **keywords)

    scan.takes_rapt = True  # type: ignore[attr-defined]
    return scan


@functools.cache
def _make_switchable(kind: Any) -> bool:
    """Whether layers of this class call the function."""
    code, module = getattr(inspect.unwrap(kind.forward), "__code__", None), sys.modules.get(kind.__module__)
    if not code or _FUNCTION not in code.co_names or not hasattr(module, _FUNCTION):
        return False
    if not hasattr(stock := getattr(module, _FUNCTION), "takes_rapt"):
        setattr(module, _FUNCTION, _switchable(stock))
    return True


def adopt_mamba_layers(model: Any) -> None:
    """They then run on Rapt while the config of the innermost model that has them names Rapt."""
    for layer in model.modules():
        if not hasattr(layer, "rapt_scan_config") and _make_switchable(layer.__class__):
            layer.rapt_scan_config = model.config
