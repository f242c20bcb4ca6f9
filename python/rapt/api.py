"""The operators, with flash-attn's signatures. The C library does the checking; this only allocates results."""

import operator
from collections.abc import Mapping
from typing import Any, SupportsFloat, SupportsIndex, TypeAlias

from rapt._arrays import MAX_HEAD_SIZE, Framework, Written
from rapt._frameworks import KNOWN, framework_of
from rapt._native import OPERATORS

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache", "merge_states"]

# A torch tensor, a NumPy array, or anything else with __dlpack__.
Tensor: TypeAlias = Any
# Any pair of integers, a tensor of two included.
Window: TypeAlias = Any
Prior: TypeAlias = tuple[Tensor, Tensor] | None
Provider: TypeAlias = str | SupportsIndex | None

_KVCACHE = OPERATORS["kvcache"]
_NO_WINDOW = (-1, -1)
_NORM_EPS = 1e-6
_LEAST_EPS = 1e-300  # 0 in float32; in C, 0 itself stands for the default
_PLAIN_SCALES = (type(None), float)
_WINDOW_KEYS = ("k_cache", "k_scales", "rope_cache", "block_table", "cache_seqlens")


def _integer(name: str, value: Any) -> int:
    try:
        return value if type(value) is int else operator.index(value)  # torch.compile would fix an index's value
    except TypeError:
        raise TypeError(f"{name} is {value!r:.80}, expected an integer") from None


def _real(name: str, value: SupportsFloat) -> float:
    if type(value) not in (float, int) and not hasattr(value, "__float__"):  # torch.compile cannot always trace hasattr
        raise TypeError(f"{name} is {value!r:.80}, expected a number")
    return float(value)


def _provider(provider: Provider) -> str | int | None:
    return provider if provider is None or isinstance(provider, str) else _integer("provider", provider)


def _softmax(
    scale: SupportsFloat | None, causal: bool, window: Window, softcap: SupportsFloat, slopes: Tensor
) -> tuple[Any, ...]:
    left = right = -1
    if window is not _NO_WINDOW:
        try:
            left, right = map(operator.index, window)
        except (TypeError, ValueError):
            raise TypeError(f"window_size is {window!r:.80}, expected a pair of integers") from None
    if scale is not None and type(scale) is not float:
        scale = _real("softmax_scale", scale)
    if type(softcap) is not float:
        softcap = _real("softcap", softcap)
    return scale, bool(causal), left, right, softcap, slopes


def _serving(
    sinks: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
    chunk: SupportsIndex,
    tree_mask: Tensor,
    invariant: bool,
    shared: bool,
) -> tuple[Any, ...]:
    return sinks, k_descale, v_descale, _integer("attention_chunk", chunk), tree_mask, bool(invariant), bool(shared)


def _positive(name: str, value: SupportsIndex) -> int:
    if _integer(name, value) == 0:  # which in C stands for 1
        raise ValueError(f"{name} is 0, expected 1 or more")
    return _integer(name, value)


def _eps(norm_eps: SupportsFloat) -> float:
    return _real("norm_eps", norm_eps) or _LEAST_EPS


def _prior(prior: Prior) -> tuple[Tensor, Tensor]:
    if prior is None:
        return None, None
    if not isinstance(prior, (tuple, list)) or len(prior) != 2 or prior[0] is None or prior[1] is None:
        raise TypeError(f"prior is a {type(prior).__name__}, expected the pair (out, lse) of another call")
    return prior[0], prior[1]


def _window(cache: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    if not isinstance(cache, Mapping) or cache.get("k_cache") is None:
        raise TypeError(f"window_cache is a {type(cache).__name__} without k_cache, expected a dict that has it")
    for name in cache:
        if name not in _WINDOW_KEYS:
            raise TypeError(f"window_cache has {name!r:.80}, expected only {', '.join(_WINDOW_KEYS)}")
    return tuple(cache.get(name) for name in _WINDOW_KEYS)


def _lengths(q: Tensor, lengths: Any) -> tuple[Tensor, int | None]:
    """As a tensor, or as one number."""
    is_tensor = type(lengths) is type(q) or (type(lengths) is not int and hasattr(lengths, "__dlpack__"))
    if lengths is None or (is_tensor and getattr(lengths, "ndim", True)):
        return lengths, None
    return None, _integer("cache_seqlens", lengths)


def _empty_lse(framework: Framework, q: Tensor) -> Tensor:
    """[..., tokens, H, D] gives [..., H, tokens]. A wrong shape gives one that C will never get to see."""
    rows = framework.legal(framework.shape(q))
    return framework.empty(q, (*rows[:-3], rows[-2], rows[-3]) if len(rows) >= 3 else (0,), "float32")


def _outputs(
    framework: Framework, q: Tensor, v: Tensor, out: Tensor, lse: Tensor, wants_lse: bool, most: int = MAX_HEAD_SIZE
) -> tuple[Tensor, Tensor]:
    if lse is not None:
        if not wants_lse:
            raise ValueError("softmax_lse is given, expected return_softmax_lse=True with it")
        framework.require_writable("softmax_lse", lse)
    elif wants_lse:
        if out is not None:
            raise ValueError("out is given with return_softmax_lse=True, expected softmax_lse as well")
        lse = _empty_lse(framework, q)
    if out is None:
        return framework.empty_output(q, v, most), lse
    framework.require_writable("out", out)
    return out, lse


def _results(framework: Framework, out: Tensor, lse: Tensor, inputs: tuple[Tensor, ...], probs: bool = False) -> Any:
    framework.mark((out, lse), inputs)
    if lse is None:
        return out
    return (out, lse, None) if probs else (out, lse)


def _refuse_dropout(dropout_p: SupportsFloat) -> None:
    if _real("dropout_p", dropout_p):
        raise NotImplementedError(
            f"dropout_p is {dropout_p}, expected 0: Rapt is for inference, no provider has dropout"
        )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | SupportsIndex | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: SupportsFloat | None = None,
    causal: bool = False,
    window_size: Window = _NO_WINDOW,
    softcap: SupportsFloat = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: SupportsIndex = 0,
    return_softmax_lse: bool = False,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: SupportsIndex | None = None,
    sinks: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: SupportsIndex = 0,
    tree_mask: Tensor | None = None,
    batch_invariant: bool = False,
    shared_prefix: bool = False,
    q_descale: Tensor | None = None,
    qv: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    key_indices: Tensor | None = None,
    key_block: SupportsIndex = 1,
    bias: Tensor | None = None,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    norm_eps: SupportsFloat = _NORM_EPS,
    rotary_positions: Tensor | None = None,
    out_gate: Tensor | None = None,
    key_ratio: SupportsIndex = 1,
    rope_cache: Tensor | None = None,
    window_cache: Mapping[str, Tensor] | None = None,
    prior: Prior = None,
    out: Tensor | None = None,
    softmax_lse: Tensor | None = None,
    provider: Provider = None,
) -> Any:
    """Append `k` and `v` to the cache at `cache_seqlens`, if they are given, and attend over it.

    q is [B, Lq, H, D]. The caches are [rows, capacity, Hk, D], or with `block_table` [pages, page, Hk, D].
    `cu_seqlens_q` and `cu_seqlens_k_new` make q, and k with v, packed. `q_norm`, `k_norm`, `rotary_positions` and
    `out_gate` do the rest of a layer between its projections. `num_splits` is a hint that Rapt does not need.
    Returns out, or with `return_softmax_lse` (out, lse).
    """
    # An engine calls this for every layer of every step, so the usual case calls as few helpers as it can.
    framework = KNOWN.get(type(q)) or framework_of("q", q)
    is_compressed = key_ratio != 1 or not (prior is rope_cache is window_cache is None)
    is_layer = is_compressed or not (q_norm is k_norm is rotary_positions is out_gate is None)
    is_serving = is_layer or not (
        sinks is k_descale is v_descale is tree_mask is q_descale is qv is k_scales is v_scales is key_indices
        is bias is None
    ) or key_block != 1 or attention_chunk != 0 or batch_invariant or shared_prefix  # fmt: skip
    has_plain_scores = window_size is _NO_WINDOW and type(softcap) is float
    if (
        k is v is rotary_cos is rotary_sin is cache_batch_idx is cache_leftpad is alibi_slopes is cu_seqlens_k_new
        is softmax_lse is provider is None
        and has_plain_scores and not (is_serving or softcap or num_splits != 0 or return_softmax_lse)
    ):  # fmt: skip
        result = framework.paged_step(
            q, k_cache, v_cache, out, cache_seqlens, block_table, softmax_scale, causal, cu_seqlens_q, max_seqlen_q
        )
        if result is not None:
            return result
    cache_seqlens, length = _lengths(q, cache_seqlens)
    if num_splits != 0 and _integer("num_splits", num_splits) < 0:
        raise ValueError(f"num_splits is {num_splits}, expected 0 or more")
    if max_seqlen_q is not None:
        max_seqlen_q = _integer("max_seqlen_q", max_seqlen_q)
    if k is not None:
        framework.require_writable("k_cache", k_cache)
        framework.require_writable("v_cache", v_cache)
        framework.require_writable("k_scales", k_scales)
        framework.require_writable("v_scales", v_scales)
        framework.require_writable("rope_cache", rope_cache)
    written: Written
    values = v_cache if rope_cache is None else q
    if out is None and softmax_lse is None and not return_softmax_lse:
        out, lse, written = framework.empty_output(q, values), None, ()
    elif softmax_lse is None and not return_softmax_lse:
        framework.require_writable("out", out)
        lse, written = None, (out,)
    else:
        (out, lse), written = _outputs(framework, q, values, out, softmax_lse, return_softmax_lse), None
    if provider is not None:
        provider = _provider(provider)
    left = right = -1
    if not has_plain_scores or type(softmax_scale) not in _PLAIN_SCALES:
        softmax_scale, _, left, right, softcap, _ = _softmax(softmax_scale, causal, window_size, softcap, None)
    arguments: tuple[Any, ...] = (
        provider, q, k_cache, v_cache, out, lse, k, v, rotary_cos, rotary_sin, bool(rotary_interleaved),
        cache_seqlens, length, cache_batch_idx, cache_leftpad, block_table, cu_seqlens_q, cu_seqlens_k_new,
        max_seqlen_q, softmax_scale, bool(causal), left, right, softcap, alibi_slopes,
    )  # fmt: skip
    if is_serving:
        arguments += _serving(sinks, k_descale, v_descale, attention_chunk, tree_mask, batch_invariant, shared_prefix)
        arguments += (q_descale, qv, k_scales, v_scales, key_indices, _positive("key_block", key_block), bias)
    if is_layer:
        arguments += (q_norm, k_norm, _eps(norm_eps), rotary_positions, out_gate)
    if is_compressed:
        arguments += (*_prior(prior), _positive("key_ratio", key_ratio), rope_cache)
    window: tuple[Tensor, ...] = ()
    if window_cache is not None:
        window = _window(window_cache)
        arguments = (*arguments[:5], _empty_lse(framework, q) if lse is None else lse, *arguments[6:], *window)
    framework.call(_KVCACHE, q, arguments, written if k is None else None)
    if lse is None and not framework.tracks_gradients():
        return out
    if k is not None:
        appended = (k, v, k_norm, rotary_cos, rotary_sin, k_descale, v_descale)
        framework.mark((k_cache, v_cache, k_scales, v_scales, rope_cache), appended)
    inputs = (
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, alibi_slopes, sinks, qv, bias, q_norm, k_norm, out_gate,
        q_descale, k_descale, v_descale, k_scales, v_scales, rope_cache, *_prior(prior), *window,
    )  # fmt: skip
    return _results(framework, out, lse, inputs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: SupportsIndex,
    max_seqlen_k: SupportsIndex | None,
    dropout_p: SupportsFloat = 0.0,
    softmax_scale: SupportsFloat | None = None,
    causal: bool = False,
    window_size: Window = _NO_WINDOW,
    softcap: SupportsFloat = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    seqused_k: Tensor | None = None,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: SupportsIndex = 0,
    tree_mask: Tensor | None = None,
    batch_invariant: bool = False,
    shared_prefix: bool = False,
    q_descale: Tensor | None = None,
    qv: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    key_indices: Tensor | None = None,
    key_block: SupportsIndex = 1,
    prior: Prior = None,
    out: Tensor | None = None,
    softmax_lse: Tensor | None = None,
    provider: Provider = None,
) -> Any:
    """Attend over a packed batch.

    q is [total_q, H, D]. k and v are [total_k, Hk, D], or with `block_table` [pages, page, Hk, D]. `max_seqlen_k`
    is a hint that Rapt does not need, and every call is deterministic. Returns out, with `return_softmax_lse`
    (out, lse), or with `return_attn_probs` (out, lse, None).
    """
    framework = framework_of("q", q)
    _refuse_dropout(dropout_p)
    out, lse = _outputs(framework, q, v, out, softmax_lse, return_softmax_lse or return_attn_probs)
    arguments = (
        _provider(provider), q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k, _integer("max_seqlen_q", max_seqlen_q),
        seqused_k, block_table, *_softmax(softmax_scale, causal, window_size, softcap, alibi_slopes),
        *_serving(sinks, k_descale, v_descale, attention_chunk, tree_mask, batch_invariant, shared_prefix),
        q_descale, qv, k_scales, v_scales, key_indices, _positive("key_block", key_block), None, *_prior(prior),
    )  # fmt: skip
    framework.call(OPERATORS["varlen"], q, arguments)
    inputs = (q, k, v, alibi_slopes, sinks, qv, q_descale, k_descale, v_descale, k_scales, v_scales)
    return _results(framework, out, lse, (*inputs, *_prior(prior)), return_attn_probs)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: SupportsFloat = 0.0,
    softmax_scale: SupportsFloat | None = None,
    causal: bool = False,
    window_size: Window = _NO_WINDOW,
    softcap: SupportsFloat = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    attention_chunk: SupportsIndex = 0,
    tree_mask: Tensor | None = None,
    batch_invariant: bool = False,
    shared_prefix: bool = False,
    q_descale: Tensor | None = None,
    qv: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    key_indices: Tensor | None = None,
    key_block: SupportsIndex = 1,
    bias: Tensor | None = None,
    prior: Prior = None,
    out: Tensor | None = None,
    softmax_lse: Tensor | None = None,
    provider: Provider = None,
) -> Any:
    """Attend over a batch of equal lengths: q is [B, Lq, H, D], and k and v are [B, Lk, Hk, D].

    Returns what `flash_attn_varlen_func` does.
    """
    framework = framework_of("q", q)
    _refuse_dropout(dropout_p)
    out, lse = _outputs(framework, q, v, out, softmax_lse, return_softmax_lse or return_attn_probs)
    softmax = _softmax(softmax_scale, causal, window_size, softcap, alibi_slopes)
    softmax += _serving(sinks, k_descale, v_descale, attention_chunk, tree_mask, batch_invariant, shared_prefix)
    softmax += (q_descale, qv, k_scales, v_scales, key_indices, _positive("key_block", key_block), bias, *_prior(prior))
    framework.call(OPERATORS["dense"], q, (_provider(provider), q, k, v, out, lse, *softmax))
    inputs = (q, k, v, alibi_slopes, sinks, qv, bias, q_descale, k_descale, v_descale, k_scales, v_scales)
    return _results(framework, out, lse, (*inputs, *_prior(prior)), return_attn_probs)


def merge_states(
    out_a: Tensor,
    lse_a: Tensor,
    out_b: Tensor,
    lse_b: Tensor,
    *,
    out: Tensor | None = None,
    lse: Tensor | None = None,
    provider: Provider = None,
) -> tuple[Tensor, Tensor]:
    """Join the results over two disjoint sets of keys. An infinite LSE of either sign means an empty set."""
    framework = framework_of("out_a", out_a)
    framework.require_writable("lse", lse)
    if lse is None:
        lse = _empty_lse(framework, out_a)
    out, _ = _outputs(framework, out_a, out_a, out, None, False)
    inputs = (out_a, lse_a, out_b, lse_b)
    framework.call(OPERATORS["merge"], out_a, (_provider(provider), *inputs, out, lse))
    framework.mark((out, lse), inputs)
    return out, lse
