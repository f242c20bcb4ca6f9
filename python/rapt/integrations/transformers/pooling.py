"""Pools the groups of tokens that Transformers gathers for a step. Its cache keeps the open ones."""

import sys
from typing import Any

import torch
from torch import Tensor

import rapt


class Groups:
    """`tokens` is [B, groups, their tokens, C]. With `overlaps`, each group comes after the one before it."""

    def __init__(
        self,
        module: Any,
        states: Tensor,
        counts: Tensor,
        cache: Any,
        ratio: int,
        name: str = "indexer",
        overlaps: bool = False,
    ) -> None:
        self.module, self.counts, self.cache, self.ratio, self.name, self.length = (
            module,
            counts,
            cache,
            ratio,
            name,
            states.shape[1],
        )
        tail = None if cache is None else cache.get_compression_tail(module.layer_idx, name=name)
        gather = sys.modules[type(module).__module__].prepare_compression_groups
        self.tokens, self.tail = gather(
            states, counts, group_size=ratio, tail=tail, **({"overlap_groups": 1} if overlaps else {})
        )
        self.before = counts[:, -self.length - 1, None] // ratio

    def keys(
        self, x: Tensor, gates: Tensor | None, tables: tuple[Tensor, Tensor] | None = None, **options: Any
    ) -> Tensor:
        """All keys so far, [B, capacity, D]. `x` and `gates` are parts of `tokens`. Rotary tables are by group."""
        (batch, count, span, channels), ratio = x.shape, self.ratio
        earlier = span // ratio - 1

        def in_a_row(part: Tensor) -> Tensor:
            return torch.cat([part[:, 0, :-ratio], part[:, :, -ratio:].flatten(1, 2)], 1)

        x, gates = in_a_row(x), None if gates is None else in_a_row(gates)
        if earlier and gates is not None:
            gates[:, :ratio].masked_fill_(self.before[..., None] == 0, -torch.inf)
        if tables:
            rows = torch.arange(batch * count, device=x.device).view(batch, count)
            options["rotary_positions"] = torch.cat([rows[:, :earlier], rows], 1).repeat_interleave(ratio, 1)
            options["rotary_cos"], options["rotary_sin"] = (t.flatten(0, 1).float().contiguous() for t in tables)
        keys = x.new_empty(batch, earlier + count, 1, channels // (1 + earlier))
        rapt.compress_keys(x, gates, keys, ratio, **options)
        keys = keys[:, earlier:, 0]
        if self.cache is None:
            return keys
        held: Tensor = self.cache.update_compressed_states(
            keys, self.module.layer_idx, self.counts, self.length, group_size=ratio, name=self.name, tail=self.tail,
            groups=self.tokens,
        )  # fmt: skip
        return held
