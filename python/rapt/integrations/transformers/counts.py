"""Sparse models count valid tokens in place of a mask, and their indexers' caches hold no padding.

`counts` has the valid tokens up to each place, the newest last, and begins with minus a static cache's free slots.
"""

from typing import Any

import torch
from torch import Tensor

import rapt


class Queries:
    """A step's queries as Rapt's causal mask expects them: each row's valid ones last."""

    def __init__(self, counts: Tensor, length: int) -> None:
        self.counts, self.is_valid = counts, counts[:, -length - 1 :].diff() > 0
        self.order = self.is_valid.byte().argsort(stable=True)

    def sorted(self, x: Tensor) -> Tensor:
        return x.take_along_dim(self.order.view(*self.order.shape, *[1] * (x.ndim - 2)), 1)

    def unsorted(self, x: Tensor, padding: float) -> Tensor:
        axes = (*self.order.shape, *[1] * (x.ndim - 2))
        return x.take_along_dim(self.order.argsort(1).view(axes), 1).masked_fill(~self.is_valid.view(axes), padding)

    def select(self, q: Tensor, weights: Tensor, k: Tensor, count: int, **options: Any) -> Tensor:
        """[B, T, count] of the keys [B, capacity, D]."""
        q, weights = self.sorted(q.to(k.dtype)), self.sorted(weights.float())
        chosen = rapt.select_keys(q, weights, k[:, :, None], count, cache_seqlens=self.counts[:, -1], **options)
        return self.unsorted(chosen[:, :, 0], -1)

    def places(self, ranks: Tensor) -> Tensor:
        """In the padded cache, of valid tokens. One that its query does not see gets -1."""
        places = torch.searchsorted(self.counts, ranks.flatten(1) + 1, out_int32=True).view_as(ranks)
        is_hidden = (ranks < 0) | (ranks >= self.counts[:, -ranks.shape[1] :, None])
        return (places + self.counts[0, 0] - 1).masked_fill(is_hidden, -1)
