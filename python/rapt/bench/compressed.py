"""The inputs and contenders of DeepSeek-V4's layer, from pooling to output."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.bench.floors import Call, floors
from rapt.bench.inputs import require_close
from rapt.bench.workloads import CompressedWorkload

ROTATED, PAGE = 64, 64
FP8 = torch.float8_e4m3fn
ROUNDING = {"": 0.01, "fp8": 0.05, "index": 0.05, "fp4": 0.15}  # of a stored key, relative
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


class Pages:
    """Each sequence's keys. A page has its rows and then their scales, as vLLM lays it out."""

    def __init__(self, keys: Tensor, rows: str) -> None:
        batch, self.count, dim = keys.shape
        self.rows, columns = rows, -(-self.count // PAGE)
        widths = {"fp8": (dim + ROTATED, dim // 64), "fp4": (dim // 2, dim // 16), "index": (dim, 4)}
        row, scale = widths.get(rows, (dim * keys.itemsize, 0))
        padded = keys.new_zeros(batch * columns, -(-PAGE * (row + scale) // row) * row, dtype=torch.uint8)
        self.pool = padded[:, : PAGE * (row + scale)].unflatten(1, (PAGE, -1))
        codes, scales = (
            x.unflatten(1, (PAGE, 1, n))
            for x, n in zip(self.pool.flatten(1).split([PAGE * row, PAGE * scale], 1), (row, scale), strict=True)
        )
        self.table = torch.arange(batch * columns, dtype=torch.int32, device=keys.device).view(batch, columns)
        self.planes: dict[str, Any] = {"k_cache": codes.view(keys.dtype)}
        if rows == "fp8":
            self.planes = {
                "k_cache": codes[..., : dim - ROTATED].view(FP8),
                "k_scales": scales[..., :-1].view(torch.float8_e8m0fnu),
                "rope_cache": codes[..., dim - ROTATED :].view(keys.dtype),
            }
        elif rows:
            types = (torch.float4_e2m1fn_x2, FP8) if rows == "fp4" else (FP8, torch.float32)
            self.planes = {"k_cache": codes.view(types[0]), "k_scales": scales.view(types[1])}
        self.keywords: dict[str, Any] = self.planes | {"block_table": self.table}
        rapt.compress_keys(keys, None, key_ratio=1, **self.keywords)

    def read(self, sequences: slice) -> Tensor:
        """As [B, keys, D] in float32."""
        planes = {
            name: x.view(torch.uint8)[self.table[sequences]].flatten(1, 3).view(x.dtype)[:, : self.count]
            for name, x in self.planes.items()
        }
        keys: Tensor = planes["k_cache"]
        if self.rows == "fp4":
            codes = torch.stack([keys.view(torch.uint8) & 15, keys.view(torch.uint8) >> 4], 3).flatten(2)
            keys = torch.tensor([*E2M1, *(-x for x in E2M1)], device=keys.device)[codes.int()]
        if self.rows:
            scales = planes["k_scales"].float()
            keys = (keys.float().unflatten(2, (scales.shape[2], -1)) * scales[..., None]).flatten(2)
        return torch.cat([keys.float(), planes.get("rope_cache", keys[..., :0]).float()], 2)


class Stream:
    """What one compressor has: a step's tokens, those before them, and a cache."""

    def __init__(self, w: CompressedWorkload, dim: int, rows: str, randn: Callable[..., Tensor]) -> None:
        channels, self.ratio, self.before = dim * w.span // w.ratio, w.ratio, w.context - w.tokens
        self.x, self.gates = randn(2, w.batch, w.tokens, channels)
        self.bias, self.norm = randn(w.ratio, channels), randn(dim)
        self.pages = Pages(randn(w.batch, w.context // w.ratio, dim), rows)
        ring = w.span + w.tokens * bool(self.before)  # so that a step can be repeated
        self.state = randn(w.batch, ring, 2 * channels)
        self.angles = randn(w.context, ROTATED // 2).float()

    def on_rapt(self, provider: str | None) -> Callable[[], None]:
        slots = torch.arange(len(self.x), device=self.x.device)
        return functools.partial(
            rapt.compress_keys, self.x, self.gates, key_ratio=self.ratio, bias=self.bias, state=self.state,
            state_indices=slots, cache_seqlens=slots * 0 + self.before, k_norm=self.norm, rotary_cos=self.angles.cos(),
            rotary_sin=self.angles.sin(), rotary_offset=len(self.norm) - ROTATED, provider=provider,
            **self.pages.keywords,
        )  # fmt: skip

    def on_torch(self, cache: Tensor) -> Tensor:
        """Writes the step's keys to the caches [B, keys, D] of the last sequences."""
        ratio, dim = self.ratio, len(self.norm)
        first, end, span = self.before // ratio, cache.shape[1], ratio * self.x.shape[2] // dim
        if first < end:
            kept = torch.arange(first * ratio + ratio - span, self.before, device=cache.device)
            tokens = torch.cat([self.state[:, kept % self.state.shape[1]], torch.cat([self.x, self.gates], 2)], 1)
            tokens[:, : int((kept < 0).sum()), self.x.shape[2] :] = -torch.inf
            x, gates = tokens[-len(cache) :].unfold(1, span, ratio).mT.float().chunk(2, 3)
            gates = gates + self.bias.repeat(span // ratio, 1)
            if span > ratio:
                x, gates = (torch.cat([t[:, :, :ratio, :dim], t[:, :, ratio:, dim:]], 2) for t in (x, gates))
            keys = torch.nn.functional.rms_norm((x * gates.softmax(2)).sum(2), [dim], self.norm.float(), 1e-6)
            angles = self.angles[first * ratio : end * ratio : ratio]
            torch.view_as_complex(keys[..., -ROTATED:].unflatten(2, (-1, 2))).mul_(torch.polar(angles**0, angles))
            cache[:, first:] = keys
        return cache

    def has_its_keys(self) -> bool:
        stored, first = self.pages.read(slice(-1, None)), self.before // self.ratio
        wanted = self.on_torch(stored.clone())
        return bool((stored - wanted).norm() <= ROUNDING[self.pages.rows] * wanted[:, first:].norm())


class Inputs:
    def __init__(self, workload: CompressedWorkload, seed: int) -> None:
        self.workload = w = workload
        random = torch.Generator(w.device).manual_seed(seed)
        randn = functools.partial(torch.randn, device=w.device, generator=random, dtype=getattr(torch, w.dtype))
        self.q, self.sinks = randn(w.batch, w.tokens, w.heads, w.dim), randn(w.heads).float()
        self.near = Pages(randn(w.batch, min(w.window + w.tokens - 1, w.context), w.dim), w.rows and "fp8")
        self.streams = [Stream(w, w.dim, w.rows, randn)]
        self.streams += [Stream(w, w.indexer_dim, w.rows and "index", randn)] if w.chosen else []
        self.index_q = randn(w.batch, w.tokens, w.indexer_heads, w.indexer_dim).to(FP8 if w.rows else self.q.dtype)
        self.weights = randn(w.batch, w.tokens, w.indexer_heads).float()
        self.chosen = self.q.new_zeros(w.batch, w.tokens, 1, w.chosen, dtype=torch.int32)  # every contender writes it

    def is_seen(self, count: int) -> Tensor:
        """Of the last queries, by the compressed keys."""
        w = self.workload
        ends = torch.arange(w.context - count + 1, w.context + 1, device=self.q.device)[:, None] // w.ratio
        return torch.arange(w.context // w.ratio, device=self.q.device) < ends

    def choose(self, index: Tensor, count: int) -> Tensor:
        """For the last `count` queries of the last sequences."""
        q, weights = self.index_q[-len(index) :, -count:].float(), self.weights[-len(index) :, -count:, None]
        scores = (weights @ (q.flatten(1, 2) @ index.mT).relu_().unflatten(1, (count, -1)))[:, :, 0]
        best = scores.masked_fill_(~self.is_seen(count), -torch.inf).topk(min(self.workload.chosen, index.shape[1]))
        return torch.where(best.values.isinf(), -1, best.indices)

    def attend(self, near: Tensor, keys: Tensor, chosen: Tensor | None, count: int) -> Tensor:
        """Likewise. One query gathers its keys, and more mask them."""
        w, q = self.workload, self.q[-len(keys) :, -count:]
        is_seen = self.is_seen(count).repeat(len(q), 1, 1)
        if chosen is not None and count == 1:
            keys, is_seen = keys.take_along_dim(chosen.clamp_min(0).mT, 1), chosen >= 0
        elif chosen is not None:
            is_seen &= torch.zeros_like(is_seen).scatter_(2, chosen.where(chosen >= 0, chosen[..., :1].clamp_min(0)), 1)
        age = (
            torch.arange(near.shape[1] - count, -count, -1, device=q.device) + torch.arange(count).to(q.device)[:, None]
        )
        is_seen = torch.cat([((age >= 0) & (age < w.window)).expand(len(q), -1, -1), is_seen], 2)
        keys = torch.cat([near, keys], 1)
        scores = (q.flatten(1, 2).float() @ keys.mT * w.dim**-0.5).unflatten(1, (count, -1))
        scores = torch.cat(
            [scores.masked_fill_(~is_seen[:, :, None], -torch.inf), self.sinks[:, None].expand(*q.shape[:3], 1)], 3
        )
        return (scores.softmax(3)[..., :-1].flatten(1, 2) @ keys).view_as(q)

    def check(self, contender: str, out: Tensor) -> None:
        """The last sequence's new keys, and its last query. A few of that one's choices may be near ties."""
        w, last, chosen = self.workload, slice(-1, None), None
        is_right = contender == "torch" or all(stream.has_its_keys() for stream in self.streams)
        if w.chosen:
            chosen, best = self.chosen[-1:, -1:, 0].long(), self.choose(self.streams[1].pages.read(last), 1)
            is_right &= bool(torch.isin(best, chosen).float().mean() > 0.98)
        if not is_right:
            raise ValueError(f"{contender} pools or chooses wrongly on {w.suite}/{w.name}")
        wanted = self.attend(self.near.read(last), self.streams[0].pages.read(last), chosen, 1)
        require_close(contender, w, "the last query", out[-1:, -1:], wanted)


def rapt_call(x: Inputs, provider: str | None, fast_accum: bool = False) -> Call:
    w, steps, far = x.workload, [stream.on_rapt(provider) for stream in x.streams], x.streams[0].pages
    lengths, near_lengths = (x.chosen.new_full([w.batch], n) for n in (w.context, x.near.count))

    window = x.near.keywords | {"cache_seqlens": near_lengths}

    def call() -> Any:
        for compress in steps:
            compress()
        if w.chosen:
            rapt.select_keys(
                x.index_q, x.weights, count=w.chosen, cache_seqlens=lengths, key_ratio=w.ratio, out=x.chosen,
                fast_accum=fast_accum, provider=provider, **x.streams[1].pages.keywords,
            )  # fmt: skip
        return rapt.flash_attn_with_kvcache(
            x.q, v_cache=far.planes["k_cache"], cache_seqlens=lengths, causal=True, key_ratio=w.ratio,
            key_indices=x.chosen if w.chosen else None, window_cache=window, window_size=(w.window - 1, 0),
            sinks=x.sinks, provider=provider, **far.keywords,
        )  # fmt: skip

    return call


def _torch(x: Inputs) -> Call:
    """On unpaged caches in float32."""
    near, *caches = (pages.read(slice(None)) for pages in (x.near, *(stream.pages for stream in x.streams)))

    def call() -> Tensor:
        far, *index = (stream.on_torch(cache) for stream, cache in zip(x.streams, caches, strict=True))
        chosen = x.choose(index[0], x.workload.tokens) if index else None
        if chosen is not None:
            x.chosen.fill_(-1)[:, :, 0, : chosen.shape[2]] = chosen
        return x.attend(near, far, chosen, x.workload.tokens)

    return call


def installed_peers(device: str) -> dict[str, Callable[[Inputs], Call | None]]:
    if device == "cpu":
        return {**floors(device), "torch": _torch}
    if importlib.util.find_spec("vllm"):
        return {**floors(device), "vllm_chain": importlib.import_module("rapt.bench.vllm_compressed").chain}
    return dict(floors(device))
