"""The inputs and contenders of DeepSeek-V4's layer, from pooling to output."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

import rapt
from rapt.bench.floors import Call, floors
from rapt.bench.inputs import require_close
from rapt.bench.workloads import CompressedWorkload

ROTATED = 64


class Stream:
    """What one compressor has: a step's tokens, those before them, and a dense cache."""

    def __init__(self, w: CompressedWorkload, dim: int, randn: Callable[..., Tensor]) -> None:
        channels, self.ratio, self.before = dim * w.span // w.ratio, w.ratio, w.context - w.tokens
        self.x, self.gates = randn(2, w.batch, w.tokens, channels)
        self.bias, self.norm = randn(w.ratio, channels), randn(dim)
        self.cache = randn(w.batch, w.context // w.ratio, 1, dim)
        self.state = randn(w.batch, w.span + w.tokens, 2 * channels)  # so that a step can be repeated
        self.angles = randn(w.context, ROTATED // 2).float()

    def on_rapt(self, provider: str | None) -> Callable[[], None]:
        slots = torch.arange(len(self.x), device=self.x.device)
        return functools.partial(
            rapt.compress_keys, self.x, self.gates, self.cache, self.ratio, bias=self.bias, state=self.state,
            state_indices=slots, cache_seqlens=slots * 0 + self.before, k_norm=self.norm, rotary_cos=self.angles.cos(),
            rotary_sin=self.angles.sin(), rotary_offset=len(self.norm) - ROTATED, provider=provider,
        )  # fmt: skip

    def on_torch(self, cache: Tensor) -> Tensor:
        """Writes the step's keys to a cache, and gives it as [B, keys, D]."""
        ratio, dim = self.ratio, len(self.norm)
        first, end, span = self.before // ratio, cache.shape[1], ratio * self.x.shape[2] // dim
        if first < end:
            kept = torch.arange(first * ratio + ratio - span, self.before, device=cache.device)
            tokens = torch.cat([self.state[:, kept % self.state.shape[1]], torch.cat([self.x, self.gates], 2)], 1)
            tokens[:, : int((kept < 0).sum()), self.x.shape[2] :] = -torch.inf
            x, gates = tokens.unfold(1, span, ratio).mT.float().chunk(2, 3)
            gates = gates + self.bias.repeat(span // ratio, 1)
            if span > ratio:
                x, gates = (torch.cat([t[:, :, :ratio, :dim], t[:, :, ratio:, dim:]], 2) for t in (x, gates))
            keys = torch.nn.functional.rms_norm((x * gates.softmax(2)).sum(2), [dim], self.norm.float(), 1e-6)
            angles = self.angles[first * ratio : end * ratio : ratio]
            torch.view_as_complex(keys[..., -ROTATED:].unflatten(2, (-1, 2))).mul_(torch.polar(angles**0, angles))
            cache[:, first:, 0] = keys
        return cache[:, :, 0]


class Inputs:
    def __init__(self, workload: CompressedWorkload, seed: int) -> None:
        self.workload = w = workload
        random = torch.Generator(w.device).manual_seed(seed)
        randn = functools.partial(torch.randn, device=w.device, generator=random, dtype=getattr(torch, w.dtype))
        self.q, self.sinks = randn(w.batch, w.tokens, w.heads, w.dim), randn(w.heads)
        self.near = randn(w.batch, min(w.window + w.tokens - 1, w.context), 1, w.dim)
        self.far, self.index = Stream(w, w.dim, randn), Stream(w, w.indexer_dim, randn)
        self.index_q = randn(w.batch, w.tokens, w.indexer_heads, w.indexer_dim)
        self.weights = randn(w.batch, w.tokens, w.indexer_heads).float()

    def formula(self, far: Tensor, index: Tensor, count: int) -> Tensor:
        """For the last `count` queries, on caches like the streams'. One query gathers its keys, and more mask them."""
        w, q, keys = self.workload, self.q[:, -count:], self.far.on_torch(far)
        later, near = torch.arange(count - 1, -1, -1, device=q.device)[:, None], self.near[:, :, 0]
        is_seen = (torch.arange(keys.shape[1], device=q.device) < (w.context - later) // w.ratio).repeat(len(q), 1, 1)
        if w.chosen:
            products = self.index_q[:, -count:].flatten(1, 2).float() @ self.index.on_torch(index).float().mT
            scores = (self.weights[:, -count:, None] @ products.relu_().unflatten(1, (count, -1)))[:, :, 0]
            best = scores.masked_fill(~is_seen, -torch.inf).topk(min(w.chosen, keys.shape[1])).indices
            if count == 1:
                keys, is_seen = keys.take_along_dim(best.mT, 1), is_seen.gather(2, best)
            else:
                is_seen &= torch.zeros_like(is_seen).scatter_(2, best, True)
        age = torch.arange(near.shape[1] - 1, -1, -1, device=q.device) - later
        is_seen = torch.cat([((age >= 0) & (age < w.window)).expand(len(q), -1, -1), is_seen], 2)
        keys = torch.cat([near, keys], 1).float()
        scores = (q.flatten(1, 2).float() @ keys.mT * w.dim**-0.5).unflatten(1, (count, -1))
        scores = torch.cat(
            [scores.masked_fill_(~is_seen[:, :, None], -torch.inf), self.sinks[:, None].expand(*q.shape[:3], 1)], 3
        )
        return (scores.softmax(3)[..., :-1].flatten(1, 2) @ keys).view_as(q)

    def check(self, contender: str, out: Tensor) -> None:
        """Each sequence's last query."""
        wanted = self.formula(self.far.cache.clone(), self.index.cache.clone(), 1)
        require_close(contender, self.workload, "the last queries", out[:, -1:], wanted)


def rapt_call(x: Inputs, provider: str | None) -> Call:
    w, steps = x.workload, [stream.on_rapt(provider) for stream in (x.far, x.index)[: 1 + bool(x.workload.chosen)]]
    attend = functools.partial(rapt.flash_attn_with_kvcache, x.q, causal=True, provider=provider)

    def call() -> Tensor:
        for compress in steps:
            compress()
        chosen = None
        if w.chosen:
            chosen = rapt.select_keys(
                x.index_q, x.weights, x.index.cache, w.chosen, cache_seqlens=w.context, key_ratio=w.ratio,
                provider=provider,
            )  # fmt: skip
        near = attend(x.near, x.near, window_size=(w.window - 1, 0), sinks=x.sinks, return_softmax_lse=True)
        out: Tensor = attend(
            x.far.cache,
            x.far.cache,
            cache_seqlens=w.context,
            key_ratio=w.ratio,
            key_indices=chosen,
            prior=near,
            out=near[0],
        )
        return out

    return call


def _torch(x: Inputs) -> Call:
    return functools.partial(x.formula, x.far.cache.clone(), x.index.cache.clone(), x.workload.tokens)


def installed_peers(device: str) -> dict[str, Callable[[Inputs], Call | None]]:
    return {**floors(device), "torch": _torch}
