"""vLLM's requests as calls on a state pool. It does not import vLLM, and never waits for a GPU."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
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
    options: dict[str, Tensor] = field(default_factory=dict)  # more keywords with an entry for each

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
            checkpoint_indices=self.checkpoints, out=out, **self.options, **options,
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


def provisional_drafts(count: int, offsets: Tensor, slots: Tensor, accepted: Tensor, copied: Tensor | None) -> Requests:
    """With `recent`, a request stays in its first slot. vLLM's prefix cache may copy a state from column t as that
    after the t-th token, so the `copied` requests store those too; whoever reads the first column keeps one token."""
    own, kept = slots[:, 0], {"kept": 2**accepted - 1}
    if copied is None:
        return Requests(own, own, offsets, options=kept)
    tokens = offsets[:-1, None] + torch.arange(1, slots.shape[1], device=slots.device)
    wanted = (tokens < offsets[1:, None]) & copied[:, None]
    return Requests(own, own, offsets, _checkpoints(count, tokens, slots[:, 1:], wanted), kept)


def beside_drafts(requests: Requests) -> Requests:
    """Tokens that are no drafts are final. vLLM reports one accepted token after them, however many they are."""
    kept = torch.ones_like(requests.sources)
    return replace(requests, options={"kept": kept, "provisional": torch.zeros_like(kept, dtype=torch.bool)})


def near_page_end(lengths: Tensor, page: int, most: int) -> Tensor:
    """Whether a page ends in this step or the next, of at most so many tokens each. `lengths` include this step's."""
    return (lengths + most) // page != (lengths - most - 1) // page


def prompts(count: int, offsets: Tensor, slots: Tensor, lengths: Tensor | None, copies: Tensor | None) -> Requests:
    """A request with a length also stores its state after that many tokens, in its slot of `copies`."""
    if lengths is None or copies is None:
        return Requests(slots, slots, offsets)
    return Requests(slots, slots, offsets, _checkpoints(count, offsets[:-1] + lengths - 1, copies, lengths > 0))
