"""Attention layers on vLLM's tensors. It does not import vLLM, so that it can be tested wherever Rapt runs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.cache import features_of
from rapt.integrations.vllm.pages import deepseek_v4_planes, planes

PAGE_STEP = 16  # keeps prefill on its fast path


@dataclass
class Step:
    """The names are those by which other parts of vLLM read a backend's metadata."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    max_seq_len: int
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor | None
    causal: bool
    shared_prefix: bool = False

    def stored_lengths(self) -> Tensor:
        """Of each request before the step. vLLM marks what must not be written by its slot, and that becomes -1."""
        assert self.slot_mapping is not None
        slots = self.slot_mapping[self.query_start_loc[:-1].clamp(max=len(self.slot_mapping) - 1)]
        return (self.seq_lens - self.query_start_loc.diff()).masked_fill(slots < 0, -1)


@dataclass
class Layer:
    head_size: int
    scale: float
    window: int | None = None  # keys to either side, the query's own included
    softcap: float = 0.0
    slopes: Tensor | None = None
    sinks: Tensor | None = None
    format: str = "auto"
    is_invariant: bool = False

    def check(self, device: object, dtype: torch.dtype, heads: int, kv_heads: int) -> str | None:
        """Raises if the layer cannot run, and returns a warning if it will be slow."""
        features = ["paged", "varlen", "write_cache", *features_of(self.format)]
        answer = rapt.supports(device, dtype, self.head_size, PAGE_STEP, features, heads=heads, kv_heads=kv_heads)
        layer = f"a layer with heads of {self.head_size} in {dtype} on {device}, in the cache format {self.format}"
        if answer.plan is None:
            raise NotImplementedError(f"Rapt cannot run {layer}: {answer.reason}; unset RAPT_VLLM")
        slow = f"Rapt has only its slow kernel, {answer.plan.kernel}, for {layer}; vLLM's own backend will be faster"
        return None if answer.plan.tuned else slow

    def _keywords(self, cache: Tensor, value_size: int, scales: tuple[Tensor, Tensor]) -> dict[str, Any]:
        descales = {"k_descale": scales[0], "v_descale": scales[1]} if self.format in ("fp8", "nvfp4") else {}
        return planes(cache, self.format, self.head_size, value_size) | descales

    def store(self, k: Tensor, v: Tensor, cache: Tensor, slots: Tensor, scales: tuple[Tensor, Tensor]) -> None:
        """k and v may have more rows than there are slots."""
        rapt.write_cache(
            k=k[: len(slots)], v=v[: len(slots)], slots=slots, **self._keywords(cache, v.shape[-1], scales)
        )

    def _options(self, q: Tensor, step: Step) -> dict[str, Any]:
        if self.slopes is not None:
            self.slopes = self.slopes.to(q.device)
        side, sinks = (self.window or 0) - 1, self.sinks
        return {
            "cu_seqlens_q": step.query_start_loc, "max_seqlen_q": step.max_query_len, "softmax_scale": self.scale,
            "window_size": (side, side), "softcap": self.softcap, "alibi_slopes": self.slopes,
            "sinks": sinks if sinks is None or sinks.dtype == q.dtype else sinks.float(),
            "batch_invariant": self.is_invariant,
        }  # fmt: skip

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, step: Step, lse: Tensor | None, **keys: Any
    ) -> None:
        rapt.flash_attn_varlen_func(
            q, k, v, max_seqlen_k=None, out=out, return_softmax_lse=lse is not None, softmax_lse=lse,
            **self._options(q, step), **keys,
        )  # fmt: skip

    def attend(
        self,
        q: Tensor,
        cache: Tensor,
        out: Tensor,
        step: Step,
        scales: tuple[Tensor, Tensor],
        q_scale: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> None:
        """`q_scale` counts if q is in FP8."""
        stored = self._keywords(cache, out.shape[-1], scales)
        self._attend(
            q, stored.pop("k_cache"), stored.pop("v_cache"), out, step, lse, cu_seqlens_k=None,
            seqused_k=step.seq_lens, causal=step.causal, block_table=step.block_table, shared_prefix=step.shared_prefix,
            q_descale=q_scale if q.dtype == torch.float8_e4m3fn else None, **stored,
        )  # fmt: skip

    def run(
        self, q: Tensor, cache: Tensor, out: Tensor, step: Step, scales: tuple[Tensor, Tensor], **rest: Any
    ) -> None:
        """Appends and attends. `rest` has k, v, `cache_seqlens` and the keywords of the rest of the layer."""
        rapt.flash_attn_with_kvcache(
            q, cu_seqlens_k_new=step.query_start_loc, block_table=step.block_table, causal=step.causal, out=out,
            shared_prefix=step.shared_prefix, **self._keywords(cache, out.shape[-1], scales), **self._options(q, step),
            **rest,
        )  # fmt: skip

    def encode(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, step: Step) -> None:
        self._attend(q, k, v, out, step, None, cu_seqlens_k=step.query_start_loc)

    def attend_to_new(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, step: Step, lse: Tensor) -> None:
        self._attend(q, k, v, out, step, lse, cu_seqlens_k=step.query_start_loc, causal=step.causal)


@dataclass
class LatentLayer:
    """The cache is [blocks, page, rank + R]: a token's latent, and then the rotated part of its key."""

    rank: int
    scale: float
    is_fp8: bool = False
    is_invariant: bool = False

    def _parts(self, cache: Tensor, scale: Tensor) -> tuple[tuple[Tensor, Tensor], dict[str, Any]]:
        rows = (cache.view(torch.float8_e4m3fn) if self.is_fp8 else cache)[:, :, None]
        descales = {"k_descale": scale, "v_descale": scale} if self.is_fp8 else {}
        return (rows[..., self.rank :], rows[..., : self.rank]), descales

    def store(self, latent: Tensor, rotated: Tensor, cache: Tensor, slots: Tensor, scale: Tensor) -> None:
        caches, descales = self._parts(cache, scale)
        rapt.write_cache(*caches, rotated[: len(slots)], latent[: len(slots), None], slots, **descales)

    def attend(
        self,
        absorbed: Tensor,
        rotated: Tensor,
        cache: Tensor,
        step: Step,
        scale: Tensor,
        indices: Tensor | None = None,
        wants_lse: bool = False,
    ) -> Any:
        caches, descales = self._parts(cache, scale)
        return rapt.flash_attn_varlen_func(
            rotated, *caches, step.query_start_loc, None, step.max_query_len, None, softmax_scale=self.scale,
            causal=step.causal, block_table=step.block_table, seqused_k=step.seq_lens, qv=absorbed, key_indices=indices,
            shared_prefix=step.shared_prefix, batch_invariant=self.is_invariant, return_softmax_lse=wants_lse,
            **descales,
        )  # fmt: skip


@dataclass
class CompressedLayer:
    """DeepSeek-V4's: a window of tokens, and in most layers a row for every `ratio` tokens, in separate pages."""

    scale: float
    window: int
    ratio: int
    is_invariant: bool = False

    def attend(
        self,
        q: Tensor,
        sinks: Tensor,
        out: Tensor,
        tokens: tuple[Tensor, Step],
        rows: tuple[Tensor, Step] | None = None,
        chosen: Tensor | None = None,
    ) -> None:
        """Each cache comes with its step. Without `chosen`, a query sees every complete row."""
        step, count = tokens[1], tokens[1].num_actual_tokens
        keys: dict[str, Any] = deepseek_v4_planes(tokens[0]) | {"block_table": step.block_table}
        if rows:
            keys = {"window_cache": keys, "block_table": rows[1].block_table, "key_ratio": self.ratio}
            keys |= deepseek_v4_planes(rows[0])
        rapt.flash_attn_with_kvcache(
            q[:count], v_cache=keys["k_cache"], cache_seqlens=step.seq_lens, cu_seqlens_q=step.query_start_loc,
            max_seqlen_q=step.max_query_len, softmax_scale=self.scale, causal=True, window_size=(self.window - 1, 0),
            sinks=sinks, key_indices=None if chosen is None else chosen[:count, None], out=out[:count],
            batch_invariant=self.is_invariant, **keys,
        )  # fmt: skip
