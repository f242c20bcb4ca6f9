"""A workload's random data, and the check of a result."""

import functools
import itertools

import torch
from torch import Tensor

import rapt
from rapt.bench.workloads import LATENT_GROUP, Named, Workload

# Relative error by norm; a wrong mask or page is off by far more.
TOLERANCE = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-4, "float8": 4e-2}
FP8_DESCALE = 2.0**-6
NORM_EPS = 1e-6
COMMON_WEIGHT = 4  # of what all queries think of a key: two then share about 70% of 2048 keys in 32k


def require_close(contender: str, w: Named, where: str, out: Tensor, exact: Tensor) -> None:
    error = float((out - exact).norm() / exact.norm())
    rounds_weights = getattr(w, "fp8", None) == "all" or (
        getattr(w, "fp8", None) and contender.startswith(("fa3", "fa4"))
    )
    if not error < TOLERANCE["float8" if rounds_weights else w.dtype]:
        raise ValueError(f"{contender} is wrong on {w.suite}/{w.name}, {where}: relative error {error:.2g}")


def _rounded_to_fp8(x: Tensor) -> Tensor:
    return (x / FP8_DESCALE).clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype) * FP8_DESCALE


def to_fp8(x: Tensor) -> Tensor:
    return (x / FP8_DESCALE).clamp(-448, 448).to(torch.float8_e4m3fn)


def ancestors(query: int) -> list[int]:
    """In a binary tree, the query itself included."""
    return [query, *(ancestors((query - 1) // 2) if query else [])]


class Inputs:
    """Packed, unpaged q, k and v, as attention sees them: turned, and with FP8 rounded to it."""

    def __init__(self, workload: Workload, seed: int) -> None:
        self.workload = w = workload
        self.random = torch.Generator(w.device).manual_seed(seed)
        self.q_lens, self.k_lens = zip(*w.lengths, strict=True)
        self.q_offsets, self.k_offsets = ([0, *itertools.accumulate(n)] for n in (self.q_lens, self.k_lens))
        self.q = self._randn(sum(self.q_lens), w.heads[0], w.dim)
        self.k = self._randn(sum(self.k_lens), w.heads[1], w.dim)
        self.v = self.k[..., : w.dim_v] if w.latent else self._randn(sum(self.k_lens), w.heads[1], w.value_size)
        self.sinks = self._randn(w.heads[0]) + 6 if w.sinks else None
        self.unturned_q = self.q
        if w.groups:  # each sequence's first one in its group, in shuffled order
            order = torch.randperm(len(self.q_lens), device=w.device, generator=self.random)
            self.leaders = order[order.argsort() // w.groups[1] * w.groups[1]]
            for x in self.batched()[1:]:
                x[:, : w.groups[2]] = x[self.leaders, : w.groups[2]]
        if w.rotary:
            self._turn()
        for x in (self.k, self.v, self.q)[: 3 if w.fp8 == "all" else 2] if w.fp8 else ():
            x.copy_(_rounded_to_fp8(x))

    def _randn(self, *shape: int) -> Tensor:
        w = self.workload
        return torch.randn(shape, dtype=getattr(torch, w.dtype), device=w.device, generator=self.random)

    def _turn(self) -> None:
        """Each query's own token is the one to append."""
        spans = [range(k_len - q_len, k_len) for q_len, k_len in self.workload.lengths]
        positions = self.integers([position for span in spans for position in span])
        rows = self.integers([self.k_offsets[b] + position for b, span in enumerate(spans) for position in span])
        angles = self._randn(max(self.k_lens), self.workload.dim // 2)
        self.cos, self.sin, self.new_k, self.new_v = angles.cos(), angles.sin(), self.k[rows], self.v[rows]
        cos, sin = (table[positions, None].float() for table in (self.cos, self.sin))

        self.positions, self.norm = positions, 1 + self._randn(self.workload.dim) / 8

        def turned(x: Tensor) -> Tensor:
            if self.workload.norms:
                x = torch.nn.functional.rms_norm(x.float(), x.shape[-1:], self.norm.float(), NORM_EPS)
            a, b = x.chunk(2, -1)
            return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

        keys = turned(self.new_k)
        self.q = turned(self.q).to(self.q.dtype)
        self.k[rows] = (_rounded_to_fp8(keys) if self.workload.fp8 else keys).to(self.k.dtype)

    def integers(self, values: list[int] | tuple[int, ...]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.workload.device)

    @functools.cached_property
    def key_indices(self) -> Tensor:
        """[total_q, Hk, chosen]: drawn from the blocks that a query sees whole, in ascending order."""
        w, parts = self.workload, []
        for q_len, k_len in w.lengths:
            blocks = torch.arange(max(k_len // w.block, w.chosen), device=w.device)
            draws = torch.randn(q_len, w.heads[1], len(blocks), device=w.device, generator=self.random)
            seen = (k_len - w.causal * torch.arange(q_len, device=w.device).flip(0))[:, None, None] // w.block
            draws = draws + w.overlap * COMMON_WEIGHT * torch.randn(
                draws.shape[1:], device=w.device, generator=self.random
            )
            best = draws.masked_fill(blocks >= seen, -torch.inf).topk(w.chosen).indices.sort().values
            parts.append(best.masked_fill(best >= seen, -1).int())
        return torch.cat(parts)

    @functools.cached_property
    def bias(self) -> Tensor:
        """[H or 1, Lq, Lk]."""
        w, (q_len, k_len) = self.workload, self.workload.lengths[0]
        ranges = self.integers(
            [end for i in range(q_len) for r in [w.visible(i, q_len, k_len)] for end in (r.start, r.stop)]
        )
        keys = torch.arange(k_len, device=w.device)
        seen = ((keys >= ranges[0::2, None]) & (keys < ranges[1::2, None]))[None]
        return seen if w.bias == "mask" else self._randn(w.heads[0], q_len, k_len).masked_fill_(~seen, -torch.inf)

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
        columns, lengths = torch.arange(table.shape[1], device=w.device), self.integers(self.k_lens)
        table[: len(counts)][columns < self.integers(counts)[:, None]] = order
        if w.groups:
            table[: len(counts), : w.groups[2] // w.page] = table[self.leaders, : w.groups[2] // w.page]
        rows = torch.repeat_interleave(lengths, output_size=len(self.k))
        positions = torch.arange(len(self.k), device=w.device) - self.integers(self.k_offsets)[rows]
        slots = table[rows, positions // w.page] * w.page + positions % w.page

        def pool(x: Tensor) -> Tensor:
            x = x.new_zeros(len(order) * w.page, *x.shape[1:]).index_copy_(0, slots, x)
            return torch.unflatten(to_fp8(x) if w.fp8 else x, 0, (-1, w.page))

        if w.cache:
            return *self._small_cache(len(order), slots), table
        k = pool(self.k)
        return k, k[..., : w.dim_v] if w.latent else pool(self.v), table

    def _small_cache(self, pages: int, slots: Tensor) -> tuple[Tensor, Tensor]:
        """K and V become what it reads as."""
        w = self.workload
        self.scales = rapt.allocate_cache(
            pages, w.page, w.heads[1], w.dim, w.cache, value_size=w.value_size, like=self.q
        )
        k, v = self.scales.pop("k_cache"), self.scales.pop("v_cache")
        if w.latent:
            v = k[..., : v.shape[-1]]
            groups = (
                self.scales["k_scales"]
                if w.cache == "nvfp4"
                else k.new_empty(*k.shape[:3], w.dim // LATENT_GROUP, dtype=torch.float32)
            )
            self.scales = {"k_scales": groups}
        rapt.write_cache(k, v, self.k, self.v, slots, **self.scales)
        self._read = functools.partial(rapt.read_cache, k, v, slots, dtype=self.k.dtype, **self.scales)
        self.k, self.v = self._read()
        return k, v

    def check(self, contender: str, out: Tensor) -> None:
        """Compares some rows of the first, middle and last sequence with the formula in float64."""
        w, batch = self.workload, len(self.q_lens)
        out = out.reshape(-1, w.heads[0], w.value_size)
        if w.rotary and hasattr(self, "_read"):  # an append rounds its keys only once, so some codes differ
            self.k, self.v = self._read()
        for b in {0, batch // 2, batch - 1}:
            for i in {0, self.q_lens[b] // 3, self.q_lens[b] - 1}:
                seen = w.visible(i, self.q_lens[b], self.k_lens[b])
                k, v = (x[self.k_offsets[b] :][seen.start : seen.stop].double() for x in (self.k, self.v))
                q = self.q[self.q_offsets[b] + i].double().unflatten(0, (w.heads[1], -1))
                scores = torch.einsum("hgd,lhd->hgl", q, k) * w.dim**-0.5
                if w.bias == "heads":
                    scores += self.bias[:, i, seen.start : seen.stop].view_as(scores)
                if w.is_tree(self.q_lens[b]):
                    scores[..., [t - i - 1 for t in range(i) if t not in ancestors(i)]] = -torch.inf
                if w.chosen:
                    blocks = torch.arange(len(k), device=w.device) // w.block
                    named = torch.stack([torch.isin(blocks, x) for x in self.key_indices[self.q_offsets[b] + i]])
                    if not named.any():
                        continue
                    scores.masked_fill_(~named[:, None], -torch.inf)
                total = scores.logsumexp(-1)
                if self.sinks is not None:
                    total = total.logaddexp(self.sinks.double().view_as(total))
                weights = (scores - total[..., None]).exp()
                exact = torch.einsum("hgl,lhd->hgd", weights, v).flatten(0, 1)
                require_close(contender, w, f"sequence {b}, query {i}", out[self.q_offsets[b] + i], exact)
