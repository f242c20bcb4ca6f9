"""Layers of the gated delta rule and KDA, which call their own module's functions and not the attention interface."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.activations import ACT2FN

from rapt import fla
from rapt.integrations.transformers import delta_layer
from rapt.integrations.transformers.attention import NAME

_FUNCTIONS = (
    "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule", "chunk_kimi_delta_attention",
    "recurrent_kimi_delta_attention",
)  # fmt: skip
_CONVOLUTION = "causal_conv1d_fn"
_KEYWORDS = ("initial_state", "output_final_state", "use_qk_l2norm_in_kernel")


def _switchable(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def function(*args: Any, on_rapt: bool = False, **keywords: Any) -> Any:
        if not on_rapt:
            return stock(*args, **keywords)
        options = {name: keywords[name] for name in ("g", "beta", *_KEYWORDS) if name in keywords}
        if (starts := keywords.get("rapt_starts")) is not None:  # a decay of 0 forgets the sequence before
            g = options["g"]
            options["g"] = g.masked_fill(starts.view(*starts.shape, *[1] * (g.ndim - 2)), -torch.inf)
        return fla.chunk_gated_delta_rule(*args, **options)

    function.takes_rapt = True  # type: ignore[attr-defined]
    return function


def _packable(stock: Callable[..., Any]) -> Callable[..., Any]:
    """The convolution of [B, C, T], where T may begin with tokens from the cache."""

    @functools.wraps(stock)
    def convolve(x: Tensor, weight: Tensor, bias: Any = None, *args: Any, **keywords: Any) -> Any:
        if (starts := keywords.get("rapt_starts")) is None or not keywords.get("on_rapt"):
            return stock(x, weight, bias, *args, **keywords)
        sequences = pad(starts, (x.shape[-1] - starts.shape[1], 0)).cumsum(1)[:, None]
        out = x.new_zeros((), dtype=torch.float32)
        for back, tap in enumerate(weight.float().flip(1).unbind(1)):
            earlier, its_sequence = (pad(y, (back, 0))[..., : x.shape[-1]] for y in (x, sequences))
            out = out + earlier.masked_fill(its_sequence != sequences, 0) * tap[:, None]
        out = out if bias is None else out + bias[:, None]
        return ACT2FN[keywords.get("activation") or "linear"](out.to(weight.dtype)).to(x.dtype)

    convolve.takes_rapt = True  # type: ignore[attr-defined]
    return convolve


def _held(cache: Any, index: int) -> Any:
    """A layer's part of a cache of Transformers' own."""
    layers = getattr(cache, "layers", ())
    return layers[index] if index < len(layers) and isinstance(getattr(layers[index], "conv_states", 0), dict) else None


def _whole_if_it_can(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Else the layer's own code runs, and hands its keywords on to those functions."""
    names = list(inspect.signature(stock).parameters)[1:]

    @functools.wraps(stock)
    def forward(layer: Any, *args: Any, **keywords: Any) -> Any:
        if not hasattr(layer, "rapt_config"):
            return stock(layer, *args, **keywords)
        given, on_rapt = dict(zip(names, args, strict=False)) | keywords, layer.rapt_config._attn_implementation == NAME
        x, cache, starts = given["hidden_states"], given.get("cache"), given.get("rapt_starts")
        held = _held(cache, layer.layer_idx)
        is_invariant = on_rapt and getattr(layer, "rapt_batch_invariant", False)
        is_plain = cache is None or (held is not None and not (held.has_previous_state[0] and starts is not None))
        is_plain = is_plain and not getattr(held, "record_past", False)
        is_whole = on_rapt and "cache" in names and "cache_params" not in given and is_plain
        is_whole = is_whole and delta_layer.is_whole(layer, x)
        if is_invariant and not is_whole:
            raise NotImplementedError(
                f"this call of {type(layer).__name__} does not run as a whole layer, which `set_batch_invariant` needs"
            )
        if held is not None and not is_invariant:
            delta_layer.settle(layer, held)
        if is_whole:
            return delta_layer.forward(layer, x, held, given.get("attention_mask"), starts)
        return stock(layer, *args, **keywords, **{"on_rapt": True} if on_rapt else {})

    forward.takes_rapt = True  # type: ignore[attr-defined]
    return forward


@functools.cache
def _make_switchable(kind: Any) -> bool:
    """Whether layers of this class call the functions."""
    code, module = getattr(inspect.unwrap(kind.forward), "__code__", None), sys.modules.get(kind.__module__)
    called = [name for name in _FUNCTIONS if code and name in code.co_names and code.co_flags & inspect.CO_VARKEYWORDS]
    for name in [*called, _CONVOLUTION] if called else ():
        if not hasattr(stock := getattr(module, name), "takes_rapt"):
            setattr(module, name, (_packable if name == _CONVOLUTION else _switchable)(stock))
    if called and not hasattr(kind.forward, "takes_rapt"):
        kind.forward = _whole_if_it_can(kind.forward)
    return bool(called)


def adopt_delta_layers(model: Any) -> None:
    """They then run on Rapt while the config of the innermost model that has them names Rapt."""
    for layer in model.modules():
        if not hasattr(layer, "rapt_config") and _make_switchable(layer.__class__):
            layer.rapt_config = model.config
