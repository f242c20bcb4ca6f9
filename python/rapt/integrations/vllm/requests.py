"""vLLM's requests as calls on a state pool. It does not import vLLM, and never waits for a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def real(slots: Tensor) -> Tensor:
    """vLLM gives padding its null block, which is 0."""
    return torch.threshold(slots, 0, -1)


@dataclass
class Requests:
    sources: Tensor
    destinations: Tensor
    offsets: Tensor | None = None  # without them each has one token
    checkpoints: Tensor | None = None

    def run(
        self,
        operator: Callable[..., Any],
        tokens: list[Tensor],
        *rest: Tensor,
        out: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """`tokens` are the operator's first arguments, which are packed. The last of `rest` is the pool."""
        if self.offsets is None:
            tokens, out = [x[:, None] for x in tokens], None if out is None else out[:, None]
        return operator(
            *tokens, *rest, self.sources, self.destinations, cu_seqlens=self.offsets,
            checkpoint_indices=self.checkpoints, out=out, **options,
        ).flatten(0, -3)  # fmt: skip


def _checkpoints(count: int, tokens: Tensor, slots: Tensor, wanted: Tensor) -> Tensor:
    """Those that are not wanted go to a place past the last token."""
    return slots.new_full((count + 1,), -1).index_put_((tokens.where(wanted, count),), slots)[:count]


def drafts(count: int, offsets: Tensor, slots: Tensor, accepted: Tensor) -> Requests:
    """A request resumes from its last accepted token's slot, and stores the state after its t-th in column t."""
    sources = slots.gather(1, accepted[:, None].long() - 1)[:, 0]
    tokens = offsets[:-1, None] + torch.arange(slots.shape[1], device=slots.device)
    checkpoints = _checkpoints(count, tokens, slots, tokens < offsets[1:, None])
    return Requests(sources, torch.full_like(sources, -1), offsets, checkpoints)


def prompts(count: int, offsets: Tensor, slots: Tensor, lengths: Tensor | None, copies: Tensor | None) -> Requests:
    """A request with a length also stores its state after that many tokens, in its slot of `copies`."""
    if lengths is None or copies is None:
        return Requests(slots, slots, offsets)
    return Requests(slots, slots, offsets, _checkpoints(count, offsets[:-1] + lengths - 1, copies, lengths > 0))
