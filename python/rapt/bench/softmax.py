"""Softmax attention's contenders. Each prepares a call on some inputs, or gives None if it cannot run them."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import rapt
from rapt.bench import cpu_peers
from rapt.bench.floors import Call, floors
from rapt.bench.inputs import FP8_DESCALE, Inputs, ancestors

Contender: TypeAlias = Callable[[Inputs], Call | None]


def _serving_keywords(x: Inputs) -> dict[str, Any]:
    w = x.workload
    descale = torch.full((w.heads[1],), FP8_DESCALE, device=w.device) if w.fp8 else None
    return {
        "sinks": x.sinks, "k_descale": descale, "v_descale": descale, "attention_chunk": w.chunk,
    }  # fmt: skip


def rapt_call(x: Inputs, provider: str | None, invariant: bool = False, shares: bool = True) -> Call:
    w, (k, v, table), uniform = x.workload, x.paged, len(set(x.q_lens)) == 1

    def rows(packed: Tensor) -> Tensor:
        if not uniform:
            return packed
        batched = packed.unflatten(0, (len(x.q_lens), -1))
        return torch.cat([batched, batched.new_zeros(w.padding, *batched.shape[1:])])

    stored = [k_len - q_len * w.rotary for q_len, k_len in w.lengths]
    options: dict[str, Any] = _serving_keywords(x)
    options |= {
        "cache_seqlens": x.integers([*stored, *[-1] * w.padding]), "block_table": table, "causal": w.causal,
        "window_size": w.window_size, "batch_invariant": invariant, "provider": provider,
    }  # fmt: skip
    if w.groups and shares and not invariant:
        options["shared_prefix"] = True
    if not uniform:
        options |= {
            "cu_seqlens_q": x.integers(x.q_offsets + x.q_offsets[-1:] * w.padding),
            "max_seqlen_q": max(x.q_lens),
        }
    if w.rotary:
        options |= {"k": rows(x.new_k), "v": rows(x.new_v), "cu_seqlens_k_new": options.get("cu_seqlens_q")}
        options |= {"rotary_cos": x.cos, "rotary_sin": x.sin, "rotary_interleaved": False}
    if w.tree:
        bits = [sum(1 << t for t in ancestors(i)) for q_len in x.q_lens for i in range(q_len)]
        options["tree_mask"] = rows(torch.tensor(bits, dtype=torch.uint64).view(torch.int64).to(w.device))
    return functools.partial(rapt.flash_attn_with_kvcache, rows(x.unturned_q), k, v, **options)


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


@functools.cache
def _vllm_flash() -> Any:
    """None unless vLLM's FlashAttention-3 imports and runs on this GPU."""
    try:
        module = importlib.import_module("vllm.vllm_flash_attn")
    except ImportError:
        return None
    return module if module.is_fa_version_supported(3) else None


def _fa3(x: Inputs, paged: bool = True, planned: bool = False) -> Call | None:
    """As vLLM ships it. `planned` leaves its scheduling kernel out of the time."""
    w, flash = x.workload, _vllm_flash()
    if w.dtype == "float32" or w.dim % 8 or w.dim > 256 or w.padding:
        return None
    offsets, lengths, longest = x.integers(x.q_offsets), x.integers(x.k_lens), (max(x.q_lens), max(x.k_lens))
    options: dict[str, Any] = {"causal": w.causal, "window_size": w.window_size}
    if planned:
        options["scheduler_metadata"] = flash.get_scheduler_metadata(
            len(lengths),
            *longest,
            *w.heads,
            w.dim,
            lengths,
            x.q.dtype,
            cu_seqlens_q=offsets,
            page_size=w.page,
            **options,
        )
    k, v, table = x.paged if paged else (x.k, x.v, None)
    if table is None:
        options["cu_seqlens_k"] = x.integers(x.k_offsets)
    else:  # it reads entries past a sequence's end
        options |= {"block_table": table.clamp_min(0), "seqused_k": lengths}
    return functools.partial(
        flash.flash_attn_varlen_func, x.q, k, v, longest[0], offsets, longest[1], fa_version=3, **options
    )


def installed_peers(device: str) -> dict[str, Contender]:
    peers: dict[str, Contender] = dict(floors(device))
    if device == "cpu":
        peers["torch"] = _torch_cpu
        if cpu_peers.has_vllm():
            peers["vllm"] = cpu_peers.vllm
        if cpu_peers.ggml_library():
            peers["ggml"] = cpu_peers.ggml
        return peers
    peers |= {"cudnn": _cudnn, "fa2": _fa2}
    if _vllm_flash():
        peers["fa3"] = _fa3
        peers["fa3_planned"] = functools.partial(_fa3, planned=True)
        peers["fa3_unpaged"] = functools.partial(_fa3, paged=False)
    return peers
