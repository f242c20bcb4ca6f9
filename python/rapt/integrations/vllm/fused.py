"""Qwen3's and Qwen3.5's layers as one call between their projections. vLLM's own fusion runs only on ROCm."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.model_executor.layers.rotary_embedding import mrope
from vllm.utils.torch_utils import direct_register_custom_op

from rapt.integrations.vllm import FUSED_LAYERS
from rapt.integrations.vllm.passes import once

_WEIGHT_OFFSETS = {"RMSNorm": 0, "GemmaRMSNorm": 1}
_TABLES = ("RotaryEmbedding", "YaRNScalingRotaryEmbedding", "MRotaryEmbedding")  # which only look up a row
_OPERATOR = "rapt_layer"


def _token_rows(table: Tensor, positions: Tensor, sections: list[int], interleaves: bool) -> Tensor:
    """Multimodal rotary takes each pair's angle from one of three positions."""
    rows = table[positions].unflatten(-1, (2, -1))
    if interleaves:
        return mrope.apply_interleaved_rope(rows, sections).flatten(1)  # type: ignore[no-any-return]
    return torch.cat([part[axis] for axis, part in enumerate(rows.split(sections, -1))], -1).flatten(1)


def _run(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, q_norm: Tensor, k_norm: Tensor, eps: float, table: Tensor,
    is_neox: bool, positions: Tensor, sections: list[int], interleaves: bool, out: Tensor, layer_name: str,
) -> None:  # fmt: skip
    step, layer, cache, slots = get_attention_context(layer_name)
    if step is None or slots is None:  # vLLM is measuring its memory
        out.zero_()
        return
    if positions.ndim == 2:
        table = once(("rows", id(table)), functools.partial(_token_rows, table, positions, sections, interleaves))
        positions = once(("positions", len(q)), lambda: torch.arange(len(q), device=q.device))
    cos, sin = table.chunk(2, -1)
    layer.impl.layer.run(
        q, cache, out, step, (layer._k_scale, layer._v_scale), k=k, v=v, q_norm=q_norm, k_norm=k_norm, norm_eps=eps,
        cache_seqlens=once(id(step), step.stored_lengths), rotary_cos=cos, rotary_sin=sin,
        rotary_interleaved=not is_neox, rotary_positions=positions, out_gate=gate,
    )  # fmt: skip


def _forward(stock: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Any, positions: Tensor, hidden_states: Any) -> Any:
        rope, sections = self.rotary_emb, list(getattr(self.rotary_emb, "mrope_section", None) or ())
        weight_offset = _WEIGHT_OFFSETS.get(type(getattr(self, "q_norm", None)).__name__)
        is_known = weight_offset is not None and type(rope).__name__ in _TABLES and (positions.ndim == 1 or sections)
        if not is_known or not getattr(self.attn.impl, "may_append", False):
            return stock(self, positions, hidden_states)
        qkv, _ = self.qkv_proj(hidden_states)
        q, k, v = qkv.tensor_split([-2 * self.kv_size, -self.kv_size], -1)
        q, k, v = q.unflatten(-1, (self.num_heads, -1)), *(x.unflatten(-1, (self.num_kv_heads, -1)) for x in (k, v))
        q, gate = q.chunk(2, -1) if getattr(self, "attn_output_gate", False) else (q, None)
        q_norm, k_norm = self.q_norm.weight, self.k_norm.weight
        if weight_offset:  # in every step, since weights may be loaded anew
            q_norm, k_norm = (torch.stack([q_norm, k_norm]).float() + weight_offset).unbind()
        out = q.new_empty(q.shape)
        torch.ops.vllm.rapt_layer(
            q, k, v, gate, q_norm, k_norm, self.q_norm.variance_epsilon, rope.cos_sin_cache, rope.is_neox_style,
            positions, sections, getattr(rope, "mrope_interleaved", False), out, self.attn.layer_name,
        )  # fmt: skip
        return self.o_proj(out.flatten(1))[0]

    forward.is_rapts = True  # type: ignore[attr-defined]
    return forward


direct_register_custom_op(
    _OPERATOR, eager_break_during_capture(maybe_transfer_kv_layer(_run)), ["out"], fake_impl=lambda *_, **__: None
)


def adopt(vllm_config: Any) -> None:
    """After the model is built, and before it is compiled."""
    splits = vllm_config.compilation_config.splitting_ops or []
    if "vllm::unified_attention_with_output" in splits and f"vllm::{_OPERATOR}" not in splits:
        splits.append(f"vllm::{_OPERATOR}")
    for module, name in FUSED_LAYERS.items():
        layer = getattr(sys.modules.get(f"vllm.model_executor.models.{module}"), name, None)
        if layer and not hasattr(layer.forward, "is_rapts"):
            layer.forward = _forward(layer.forward)
