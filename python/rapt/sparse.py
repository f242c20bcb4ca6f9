"""What comes before sparse attention: compressing keys, and choosing among them."""

from typing import SupportsFloat, SupportsIndex

from rapt._arrays import MAX_SELECTED
from rapt._frameworks import framework_of
from rapt._native import OPERATORS
from rapt.api import _NORM_EPS, Provider, Tensor, _eps, _integer, _lengths, _positive, _provider

__all__ = ["compress_keys", "select_keys"]


def select_keys(
    q: Tensor,
    weights: Tensor | None,
    k_cache: Tensor,
    count: SupportsIndex,
    *,
    cache_seqlens: Tensor | SupportsIndex | None = None,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: SupportsIndex | None = None,
    k_scales: Tensor | None = None,
    causal: bool = True,
    fast_accum: bool = False,
    key_ratio: SupportsIndex = 1,
    open_group: bool = False,
    key_block: SupportsIndex = 1,
    keep_last: SupportsIndex = 0,
    out: Tensor | None = None,
    provider: Provider = None,
) -> Tensor:
    """The `count` best keys that each query sees, for `key_indices`: in ascending position, and padded with -1.

    q is [B, Lq, H, D] or packed, and the cache has one KV head. Key j scores the sum over h of
    `weights[h] * max(0, q[h].k[j])`. Returns int32 [B, Lq, 1, count]. Without weights each head chooses by its own
    `q[h].k[j]`, and the result is [B, Lq, H, count]. With FP8, `fast_accum` lets Hopper sum each `q[h].k[j]` in about
    14 bits, at twice the rate.
    """
    framework = framework_of("q", q)
    count = _integer("count", count)
    if out is None:
        rows = framework.legal(framework.shape(q))
        entries = count + bool(open_group) if 0 < count <= MAX_SELECTED else 0
        out = framework.empty(q, (*rows[:-2], *(rows[-2:-1] if weights is None else (1,)), entries), "int32")
    framework.require_writable("out", out)
    arguments = (
        _provider(provider), q, weights, k_cache, out, count, bool(causal), *_lengths(q, cache_seqlens), block_table,
        cu_seqlens_q, None if max_seqlen_q is None else _integer("max_seqlen_q", max_seqlen_q), k_scales,
        bool(fast_accum), _positive("key_ratio", key_ratio), bool(open_group), _positive("key_block", key_block),
        _integer("keep_last", keep_last),
    )  # fmt: skip
    framework.call(OPERATORS["select_keys"], q, arguments)
    return out


def compress_keys(
    x: Tensor,
    gates: Tensor | None,
    k_cache: Tensor,
    key_ratio: SupportsIndex,
    *,
    bias: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    state: Tensor | None = None,
    state_indices: Tensor | None = None,
    cache_seqlens: Tensor | None = None,
    block_table: Tensor | None = None,
    k_scales: Tensor | None = None,
    k_descale: Tensor | None = None,
    rope_cache: Tensor | None = None,
    k_norm: Tensor | None = None,
    norm_eps: SupportsFloat = _NORM_EPS,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = True,
    rotary_offset: SupportsIndex = 0,
    rotary_positions: Tensor | None = None,
    provider: Provider = None,
) -> None:
    """Pool each group of `key_ratio` tokens that this step completes into a key, and norm, rotate and store it.

    x is [B, T, C] or packed. A channel is weighted by the softmax of `gates + bias` over the group, or without gates
    is the mean. `state` keeps each sequence's last tokens for the next step.
    """
    framework = framework_of("x", x)
    written = {"k_cache": k_cache, "k_scales": k_scales, "rope_cache": rope_cache, "state": state}
    for name, tensor in written.items():
        framework.require_writable(name, tensor)
    arguments = (
        _provider(provider), x, gates, k_cache, _integer("key_ratio", key_ratio), bias, cu_seqlens, state,
        state_indices, cache_seqlens, block_table, k_scales, k_descale, rope_cache, k_norm, _eps(norm_eps), rotary_cos,
        rotary_sin, bool(rotary_interleaved), _integer("rotary_offset", rotary_offset), rotary_positions,
    )  # fmt: skip
    framework.call(OPERATORS["compress_keys"], x, arguments)
    framework.mark(tuple(written.values()), (x, gates, bias, state, k_descale, k_norm, rotary_cos, rotary_sin))
