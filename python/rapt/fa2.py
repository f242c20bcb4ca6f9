"""The inference functions of flash-attn 2, for torch tensors. As there, a row that sees no key has an LSE of +inf."""

import math
from typing import Any

from torch import Tensor

import rapt
from rapt.api import Window


def _rows(x: Any) -> Any:
    """flash-attn copies an input, other than a cache, whose last dimension is not contiguous."""
    return x.contiguous() if isinstance(x, Tensor) and x.ndim and x.stride(-1) != 1 else x


def _as_flash_attn(result: Any) -> Any:
    if not isinstance(result, tuple):
        return result
    out, lse, *rest = result
    return out, lse.masked_fill(lse == -math.inf, math.inf), *rest


def _unpack(name: str, x: Tensor, ndim: int, count: int) -> tuple[Tensor, ...]:
    if x.ndim != ndim or x.shape[-3] != count:
        raise ValueError(
            f"{name} has shape {list(x.shape)}, expected [{'B, L' if ndim == 5 else 'total'}, {count}, H, D]"
        )
    return x.unbind(-3)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return _as_flash_attn(rapt.flash_attn_func(_rows(q), _rows(k), _rows(v), *options))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    if block_table is None:
        k, v = _rows(k), _rows(v)
    result = rapt.flash_attn_varlen_func(
        _rows(q), k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal,
        window_size, softcap, alibi_slopes, deterministic, return_attn_probs, block_table,
    )  # fmt: skip
    return _as_flash_attn(result)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    result = rapt.flash_attn_with_kvcache(
        _rows(q), k_cache, v_cache, _rows(k), _rows(v), rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx,
        cache_leftpad, block_table, softmax_scale, causal, window_size, softcap, rotary_interleaved, alibi_slopes,
        num_splits, return_softmax_lse,
    )  # fmt: skip
    return _as_flash_attn(result)


# The packed forms take the options of the function that they call.


def flash_attn_qkvpacked_func(qkv: Tensor, *options: Any, **keywords: Any) -> Any:
    q, k, v = _unpack("qkv", qkv, 5, 3)
    return flash_attn_func(q, k, v, *options, **keywords)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **keywords: Any) -> Any:
    k, v = _unpack("kv", kv, 5, 2)
    return flash_attn_func(q, k, v, *options, **keywords)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *options: Any, **keywords: Any
) -> Any:
    q, k, v = _unpack("qkv", qkv, 4, 3)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, **keywords)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *options: Any, **keywords: Any) -> Any:
    k, v = _unpack("kv", kv, 4, 2)
    return flash_attn_varlen_func(q, k, v, *options, **keywords)


__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
