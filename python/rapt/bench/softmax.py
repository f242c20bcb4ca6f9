"""Softmax attention's contenders. Each prepares a call on some inputs, or gives None if it cannot run them."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import rapt
from rapt.bench.floors import Call, floors
from rapt.bench.inputs import Inputs

Contender: TypeAlias = Callable[[Inputs], Call | None]


def rapt_call(x: Inputs, provider: str | None) -> Call:
    w, (k, v, table) = x.workload, x.paged
    lengths = x.integers([*x.k_lens, *[-1] * w.padding])
    if len(set(x.q_lens)) == 1:
        q = x.q.unflatten(0, (len(x.q_lens), -1))
        q = torch.cat([q, q.new_zeros(w.padding, *q.shape[1:])])
        return lambda: rapt.flash_attn_with_kvcache(
            q,
            k,
            v,
            cache_seqlens=lengths,
            block_table=table,
            causal=w.causal,
            window_size=w.window_size,
            provider=provider,
        )
    offsets, longest = x.integers(x.q_offsets + x.q_offsets[-1:] * w.padding), max(x.q_lens)
    return lambda: rapt.flash_attn_varlen_func(
        x.q, k, v, offsets, None, longest, 0, causal=w.causal, window_size=w.window_size, block_table=table,
        seqused_k=lengths, provider=provider,
    )  # fmt: skip


def _is_uniform(x: Inputs) -> bool:
    return len(set(x.workload.lengths)) == 1


def _torch_cpu(x: Inputs) -> Call | None:
    """Head-major and contiguous, its best layout, with a mask only where is_causal cannot say it."""
    if not _is_uniform(x) or x.workload.window:
        return None
    q, k, v = (t.transpose(1, 2).contiguous() for t in x.batched())
    q_len, k_len = x.workload.lengths[0]
    causal = x.workload.causal and q_len > 1
    mask = q.new_full((q_len, k_len), -torch.inf).triu(k_len - q_len + 1) if causal and q_len < k_len else None
    return lambda: scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal and mask is None, enable_gqa=True
    ).transpose(1, 2)


def _cudnn(x: Inputs) -> Call | None:
    w = x.workload
    q_len, k_len = w.lengths[0]
    if not _is_uniform(x) or w.window or w.dtype == "float32" or w.dim % 8 or (w.causal and 1 < q_len < k_len):
        return None
    q, k, v = (t.transpose(1, 2) for t in x.batched())

    def call() -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return scaled_dot_product_attention(q, k, v, is_causal=w.causal and q_len > 1, enable_gqa=True).transpose(
                1, 2
            )

    return call


def _fa2(x: Inputs) -> Call | None:
    """The flash-attention 2 inside torch, unpaged."""
    w = x.workload
    if w.dtype == "float32" or w.dim % 8:
        return None
    offsets = (None, None) if _is_uniform(x) else (x.integers(x.q_offsets), x.integers(x.k_offsets))
    tensors = x.batched() if _is_uniform(x) else [x.q, x.k, x.v]
    window = {"window_size_left": w.window - 1, "window_size_right": 0} if w.window else {}
    arguments = (*tensors, *offsets, max(x.q_lens), max(x.k_lens), 0.0, w.causal, False)
    return lambda: torch.ops.aten._flash_attention_forward(*arguments, **window)[0]


def _flash_attn(x: Inputs) -> Call | None:
    """The flash-attn 2 package, paged."""
    w = x.workload
    if w.dtype == "float32" or w.dim % 8 or w.page % 256 or w.padding:
        return None
    module, (k, v, table) = importlib.import_module("flash_attn"), x.paged
    options = {"block_table": table, "causal": w.causal, "window_size": w.window_size}
    if len(set(x.q_lens)) == 1:
        q, lengths = x.q.unflatten(0, (len(x.q_lens), -1)), x.integers(x.k_lens)
        return lambda: module.flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths, **options)
    bounds = (x.integers(x.q_offsets), x.integers(x.k_offsets), max(x.q_lens), max(x.k_lens))
    return lambda: module.flash_attn_varlen_func(x.q, k, v, *bounds, **options)


def _fa3(x: Inputs) -> Call | None:
    """The flash-attn 3 package, paged."""
    w = x.workload
    if w.dtype == "float32" or w.dim % 8 or w.padding:
        return None
    function, (k, v, table) = importlib.import_module("flash_attn_interface").flash_attn_with_kvcache, x.paged
    lengths, offsets, longest = x.integers(x.k_lens), x.integers(x.q_offsets), max(x.q_lens)
    return lambda: function(
        x.q, k, v, cache_seqlens=lengths, page_table=table, cu_seqlens_q=offsets, max_seqlen_q=longest,
        causal=w.causal, window_size=w.window_size, num_splits=0,
    )  # fmt: skip


def installed_peers(device: str) -> dict[str, Contender]:
    if device == "cpu":
        return {**floors(device), "torch": _torch_cpu}
    peers: dict[str, tuple[str, Contender]] = {
        "cudnn": ("torch", _cudnn),
        "fa2": ("torch", _fa2),
        "flash_attn": ("flash_attn_2_cuda", _flash_attn),
        "fa3": ("flash_attn_interface", _fa3),
    }
    installed = {name: peer for name, (module, peer) in peers.items() if importlib.util.find_spec(module)}
    return {**floors(device), **installed}
