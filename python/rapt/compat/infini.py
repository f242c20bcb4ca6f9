"""The attention operators of InfiniOps (`infini.ops`), for torch tensors: outputs come last, and nothing is returned.

`stream` is a raw handle, and by default the device's default stream. `implementation_index` is a provider's slot.
As in InfiniOps, a row that sees no key has an LSE of +inf.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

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


_FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
# InfiniOps' names of platforms, where torch has another.
_DEVICES = {"nvidia": "cuda", "metax": "cuda", "ascend": "npu", "cambricon": "mlu", "moore": "musa"}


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
        raise TypeError(f"the first argument is of type {type(like).__name__}, expected a torch tensor")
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


def _for_cache(x: Tensor, scale: Tensor, kv_cache_dtype: str, cache: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
    """The tokens, their descale and the cache, as write_cache takes them."""
    if kv_cache_dtype == "auto":
        if cache.dtype != x.dtype:
            raise TypeError(f"a cache is {cache.dtype}, expected {x.dtype} since kv_cache_dtype is 'auto'")
        return x, None, cache
    if kv_cache_dtype not in _FP8:
        raise ValueError(f"kv_cache_dtype is {kv_cache_dtype!r}, expected auto, {', '.join(_FP8)}")
    dtype = _FP8[kv_cache_dtype]
    if cache.dtype not in (torch.uint8, dtype):
        raise TypeError(f"a cache is {cache.dtype}, expected torch.uint8 or {dtype}")
    cache, scale = cache.view(torch.float8_e4m3fn), scale.reshape(-1)
    if dtype == torch.float8_e4m3fn:
        return x, scale, cache
    # Rapt has no E5M2, but stores any code of E4M3 unchanged.
    limit = torch.finfo(dtype).max
    codes = (x.float() / scale[:, None]).clamp(-limit, limit).to(dtype)
    return codes.view(torch.float8_e4m3fn).to(x.dtype), None, cache


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    kv_cache_dtype: str,
    key_cache: Tensor,
    value_cache: Tensor,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """The caches are [pages, page, H, D]. Tokens past the end of `slot_mapping` are padding."""
    with _on(stream, key):
        k, k_descale, k_cache = _for_cache(key[: len(slot_mapping)], k_scale, kv_cache_dtype, key_cache)
        v, v_descale, v_cache = _for_cache(value[: len(slot_mapping)], v_scale, kv_cache_dtype, value_cache)
        rapt.write_cache(
            k_cache, v_cache, k, v, slot_mapping, k_descale=k_descale, v_descale=v_descale,
            provider=implementation_index,
        )  # fmt: skip


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    v_scale: Tensor,
    kv_cache_dtype: str,
    *,
    stream: int | None = None,
    implementation_index: int | None = None,
) -> None:
    """The caches are [pages, H, D / x, page, x] and [pages, H, D, page]. Each scale is one number."""
    with _on(stream, key):
        writes = []
        for name, x, scale, cache, layout in (
            ("key_cache", key, k_scale, key_cache, "[pages, H, D / x, page, x]"),
            ("value_cache", value, v_scale, value_cache[..., None], "[pages, H, D, page]"),
        ):
            if cache.ndim != 5 or x.shape[1:] != (cache.shape[1], cache.shape[2] * cache.shape[4]):
                raise ValueError(f"{name} is not {layout} for tokens of shape {list(x.shape)}")
            if kv_cache_dtype != "auto" and scale.numel() != 1:
                raise ValueError(f"a scale has shape {list(scale.shape)}, expected one number")
            # To Rapt, each run of x channels is a head.
            pages, heads, runs, page, run = cache.shape
            cache = cache.view(pages, heads * runs, page, run).transpose(1, 2)
            x = x[: len(slot_mapping)].unflatten(2, (runs, run)).flatten(1, 2)
            writes.append(_for_cache(x, scale, kv_cache_dtype, cache))
        for x, descale, cache in writes:
            rapt.write_cache(
                cache, cache, x, x, slot_mapping, k_descale=descale, v_descale=descale, provider=implementation_index
            )


class _Operator:
    """InfiniOps' classes plan a call when they are made, and then take the same arguments. Rapt needs no plan."""

    _function: ClassVar[Callable[..., None]]
    _features: ClassVar[tuple[str, ...]]

    def __init__(self, *args: Any, **keywords: Any) -> None:
        pass

    def __call__(self, *args: Any, **keywords: Any) -> None:
        type(self)._function(*args, **keywords)

    @classmethod
    def active_implementation_indices(cls, device: str) -> list[int]:
        """The slots that run the operator on a platform or a type of device."""
        device, found = _DEVICES.get(device, device), set()
        for slot in {provider.slot for provider in rapt.providers() if not provider.absent}:
            with contextlib.suppress(ValueError):  # no such device
                if rapt.supports(device, "float16", 64, features=cls._features, provider=slot):
                    found.add(slot)
        return sorted(found)

    @staticmethod
    def clear_cache() -> None:
        pass


class FlashAttnWithKvcache(_Operator):
    _function, _features = flash_attn_with_kvcache, ("append",)


class FlashAttnVarlenFunc(_Operator):
    _function, _features = flash_attn_varlen_func, ("varlen",)


class LightningAttentionInfinilm(_Operator):
    _function, _features = lightning_attention_infinilm, ("lightning",)


class ReshapeAndCacheFlash(_Operator):
    _function, _features = reshape_and_cache_flash, ("write_cache", "fp8_cache")


class ReshapeAndCache(_Operator):
    _function, _features = reshape_and_cache, ("write_cache", "fp8_cache")
