"""The attention operators of InfiniOps (`infini.ops`), for torch tensors: outputs come last, and nothing is returned.

`stream` is a raw handle, and by default the device's default stream. `implementation_index` is a provider's slot.
As in InfiniOps, a row that sees no key has an LSE of +inf.
"""

import contextlib
import math
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.aten.guide import stream_handle

# Each operator's basic form, and then its full one.
_KVCACHE = (
    "q k_cache v_cache out",
    "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad block_table alibi_slopes "
    "softmax_scale causal window_size softcap rotary_interleaved num_splits return_softmax_lse out softmax_lse",
)
_VARLEN = (
    "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k out",
    "q k v cu_seqlens_q cu_seqlens_k alibi_slopes block_table max_seqlen_q max_seqlen_k dropout_p softmax_scale causal "
    "window_size softcap deterministic return_attn_probs out softmax_lse s_dmask",
)


def _bind(forms: tuple[str, str], args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    for names in map(str.split, forms):
        if len(args) <= len(names) and keywords.keys() == set(names[len(args) :]):
            call = dict(zip(names, args, strict=False)) | keywords
            if call["out"] is None:
                raise TypeError("out is None, expected a tensor for the result")
            return call
    basic, full = (f"({form.replace(' ', ', ')})" for form in forms)
    raise TypeError(f"{len(args) + len(keywords)} arguments are given, expected {basic} or {full}")


@contextlib.contextmanager
def _on(stream: int | None, like: Tensor) -> Iterator[None]:
    if not isinstance(like, Tensor):
        raise TypeError(f"q is of type {type(like).__name__}, expected a torch tensor")
    if like.is_cpu:
        yield
        return
    module, handle = getattr(torch, like.device.type), operator.index(stream or 0)
    chosen = module.current_stream(like.device) if handle else module.default_stream(like.device)
    if handle and handle != stream_handle(chosen):
        chosen = module.ExternalStream(handle, like.device)
    with module.stream(chosen):
        yield


def _mark_empty_rows(lse: Tensor | None) -> None:
    if lse is not None:
        lse.masked_fill_(lse == -math.inf, math.inf)


def flash_attn_with_kvcache(
    *args: Any, stream: int | None = None, implementation_index: int | None = None, **keywords: Any
) -> None:
    call = _bind(_KVCACHE, args, keywords)
    with _on(stream, call["q"]):
        rapt.flash_attn_with_kvcache(**call, provider=implementation_index)
        _mark_empty_rows(call.get("softmax_lse"))


def flash_attn_varlen_func(
    *args: Any, stream: int | None = None, implementation_index: int | None = None, **keywords: Any
) -> None:
    call = _bind(_VARLEN, args, keywords)
    s_dmask = call.pop("s_dmask", None)
    if s_dmask is not None and s_dmask.numel():
        raise ValueError(f"s_dmask has shape {list(s_dmask.shape)}, expected no elements: it belongs to dropout")
    with _on(stream, call["q"]):
        rapt.flash_attn_varlen_func(**call, provider=implementation_index)
        _mark_empty_rows(call.get("softmax_lse"))


def lightning_attention_infinilm(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slope: Tensor,
    initial_state: Tensor,
    initial_state_indices: Tensor,
    final_state_indices: Tensor,
    out: Tensor,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    if out is None:
        raise TypeError("out is None, expected a tensor for the result")
    with _on(stream, q):
        rapt.lightning_attn(
            q, k, v, slope, initial_state, initial_state_indices, final_state_indices, out=out,
            provider=implementation_index,
        )  # fmt: skip
