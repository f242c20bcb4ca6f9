"""MiniMax's lightning layers, which do not go through Transformers' attention interface."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.models.minimax.modeling_minimax import MiniMaxLightningAttention

import rapt
from rapt.integrations.transformers.attention import NAME
from rapt.integrations.transformers.packing import packed_requests


def run_layer(layer: Any, hidden_states: Tensor, recur: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]) -> Tensor:
    """recur(q, k, v, slope) is the attention itself, on packed tokens."""
    projected = layer.act_fn(layer.qkv_proj(hidden_states))
    q, k, v = projected.view(-1, layer.num_attention_heads, 3, layer.head_dim).unbind(2)
    mixed = recur(q, k, v, layer.slope_rate.float().flatten()).view(*hidden_states.shape[:2], -1)
    return layer.out_proj(torch.sigmoid(layer.output_gate(hidden_states)) * layer.norm(mixed))  # type: ignore[no-any-return]


def _forward(
    layer: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Tensor | None, **keywords: Any
) -> tuple[Tensor, Tensor]:
    batch, tokens, _ = hidden_states.shape
    cache = keywords.get("cache", keywords.get("past_key_values"))  # Transformers renamed it within version 5
    sources = destinations = torch.arange(batch, device=hidden_states.device)
    offsets = torch.arange(batch + 1, device=hidden_states.device) * tokens
    if (starts := keywords.get("rapt_starts")) is not None:
        offsets, sources, destinations = packed_requests(starts)
    earlier = None if cache is None else cache.get_linear_cache(layer.layer_idx)
    shape = (batch, layer.num_attention_heads, layer.head_dim, layer.head_dim)
    state = earlier.float() if isinstance(earlier, Tensor) else hidden_states.new_zeros(shape, dtype=torch.float32)

    def recur(q: Tensor, k: Tensor, v: Tensor, slope: Tensor) -> Any:
        if attention_mask is not None:
            padding = (attention_mask[:, -tokens:] == 0).reshape(-1, 1, 1)
            q, k, v = (x.masked_fill(padding, 0) for x in (q, k, v))
        return rapt.lightning_attn(q, k, v, slope, state, sources, destinations, cu_seqlens=offsets)

    out = run_layer(layer, hidden_states, recur)
    if cache is not None:
        cache.set_linear_cache(layer.layer_idx, state)
        if layer.layer_idx == 0:
            # Transformers takes masks and positions from the first layer's keys, and without any they are wrong.
            cache.update(*hidden_states.new_zeros(2, batch, 1, tokens, 1), 0)
    return out, state


def replace_lightning_layers() -> None:
    """A layer made from now on keeps its config, and runs on Rapt while that names Rapt."""
    stock: Any = MiniMaxLightningAttention
    stock_init, stock_forward = stock.__init__, stock.forward

    @functools.wraps(stock_init)
    def init(layer: Any, config: Any, *args: Any, **keywords: Any) -> None:
        stock_init(layer, config, *args, **keywords)
        layer.rapt_config = config

    @functools.wraps(stock_forward)
    def forward(layer: Any, *args: Any, **keywords: Any) -> Any:
        on_rapt = hasattr(layer, "rapt_config") and layer.rapt_config._attn_implementation == NAME
        return (_forward if on_rapt else stock_forward)(layer, *args, **keywords)

    stock.__init__, stock.forward = init, forward
