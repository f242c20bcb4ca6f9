"""The delta rule's layers on a slot of SGLang's that is larger than its state. It does not import SGLang.

Behind the state lie `recent`, and in the last 8 bytes `kept`. So whatever copies a slot copies a provisional one whole.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.integrations.sglang.step import heads_of


@dataclass(frozen=True)
class Slots:
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype  # the model's
    conv_width: int
    drafts: int

    @functools.cached_property
    def recent_bytes(self) -> int:
        sizes = self.heads, self.key_heads, self.key_size, self.value_size
        return rapt.recent_bytes(*sizes, self.dtype, conv_width=self.conv_width, drafts=self.drafts)

    def shape(self, state_type: torch.dtype) -> tuple[int, int, int]:
        row = self.heads * self.key_size * state_type.itemsize
        return self.heads, self.value_size - (self.recent_bytes + 8) // -row, self.key_size

    def run(
        self, layer: Any, x: Tensor, a: Tensor, b: Tensor, pool: Tensor, sources: Tensor, slots: Tensor,
        out: Tensor | None = None, **options: Any,
    ) -> Tensor:  # fmt: skip
        for gate in (layer.A_log, layer.dt_bias):  # once, before any graph
            if gate.dtype != torch.float32:
                gate.data = gate.data.float()
        size = self.heads * self.value_size * self.key_size
        state, rest = pool.flatten(1).tensor_split([size], 1)
        q, k, v = x.split([layer.q_dim, layer.k_dim, layer.v_dim], -1)
        q, k, v = *(y.unflatten(-1, (self.key_heads, -1)) for y in (q, k)), v.unflatten(-1, (self.heads, -1))
        result: Tensor = rapt.gated_delta_rule(
            q, k, v, a, b, state.unflatten(1, (self.heads, -1, self.key_size)).mT,
            sources, slots, normalize_qk=True, beta_sigmoid=True, out=heads_of(out, v),
            A_log=layer.A_log.data, dt_bias=layer.dt_bias.data, conv_weight=layer.conv_weights,
            conv_bias=layer.bias, recent=rest.view(torch.uint8)[:, : self.recent_bytes], drafts=self.drafts, **options,
        )  # fmt: skip
        return result.view(1, -1, *result.shape[-2:])


def kept_of(pool: Tensor) -> Tensor:
    """For each slot. That of a model's first layer counts for all."""
    return pool.flatten(1).view(torch.int64)[:, -1]


def keep(pool: Tensor, slots: Tensor, trees: Tensor, last: Tensor) -> None:
    """Each request keeps the path to its `last` token, unless that is -1. Slot 0 is padding's."""
    kept_of(pool)[slots.where(last >= 0, 0).clamp(min=0)] = trees.gather(1, last.clamp(min=0).long()[:, None])[:, 0]
