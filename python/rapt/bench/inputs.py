"""A workload's random data, and the check of a result."""

import functools
import itertools

import torch
from torch import Tensor

from rapt.bench.workloads import Named, Workload

# Relative error by norm; a wrong mask or page is off by far more.
TOLERANCE = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-4}


def require_close(contender: str, w: Named, where: str, out: Tensor, exact: Tensor) -> None:
    error = float((out - exact).norm() / exact.norm())
    if not error < TOLERANCE[w.dtype]:
        raise ValueError(f"{contender} is wrong on {w.suite}/{w.name}, {where}: relative error {error:.2g}")


class Inputs:
    """Packed, unpaged q, k and v."""

    def __init__(self, workload: Workload, seed: int) -> None:
        self.workload = w = workload
        self.random = torch.Generator(w.device).manual_seed(seed)
        self.q_lens, self.k_lens = zip(*w.lengths, strict=True)
        self.q_offsets, self.k_offsets = ([0, *itertools.accumulate(n)] for n in (self.q_lens, self.k_lens))
        self.q = self._randn(sum(self.q_lens), w.heads[0])
        self.k, self.v = (self._randn(sum(self.k_lens), w.heads[1]) for _ in range(2))

    def _randn(self, tokens: int, heads: int) -> Tensor:
        w = self.workload
        return torch.randn(tokens, heads, w.dim, dtype=getattr(torch, w.dtype), device=w.device, generator=self.random)

    def integers(self, values: list[int] | tuple[int, ...]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.workload.device)

    def batched(self) -> list[Tensor]:
        """[B, L, heads, D] views, for equal lengths."""
        return [x.unflatten(0, (len(self.q_lens), -1)) for x in (self.q, self.k, self.v)]

    @functools.cached_property
    def paged(self) -> tuple[Tensor, Tensor, Tensor]:
        """K, V and the block table, with the pages in shuffled order."""
        w = self.workload
        counts = [-(-n // w.page) for n in self.k_lens]
        order = torch.randperm(sum(counts), dtype=torch.int32, device=w.device, generator=self.random)
        table = order.new_full((len(counts) + w.padding, max(*counts, -(-w.capacity // w.page))), -1)
        slots = []
        for b, pages in enumerate(order.split(counts)):
            table[b, : len(pages)] = pages
            slots.append((pages[:, None] * w.page + torch.arange(w.page, device=w.device)).flatten()[: self.k_lens[b]])
        k, v = (
            x.new_zeros(len(order) * w.page, *x.shape[1:]).index_copy_(0, torch.cat(slots), x) for x in (self.k, self.v)
        )
        return k.unflatten(0, (-1, w.page)), v.unflatten(0, (-1, w.page)), table

    def check(self, contender: str, out: Tensor) -> None:
        """Compares some rows of the first, middle and last sequence with the formula in float64."""
        w, batch = self.workload, len(self.q_lens)
        out = out.reshape(-1, *self.q.shape[1:])
        for b in {0, batch // 2, batch - 1}:
            for i in {0, self.q_lens[b] // 3, self.q_lens[b] - 1}:
                seen = w.visible(i, self.q_lens[b], self.k_lens[b])
                k, v = (x[self.k_offsets[b] :][seen.start : seen.stop].double() for x in (self.k, self.v))
                q = self.q[self.q_offsets[b] + i].double().unflatten(0, (w.heads[1], -1))
                weights = (torch.einsum("hgd,lhd->hgl", q, k) * w.dim**-0.5).softmax(-1)
                exact = torch.einsum("hgl,lhd->hgd", weights, v).flatten(0, 1)
                require_close(contender, w, f"sequence {b}, query {i}", out[self.q_offsets[b] + i], exact)
