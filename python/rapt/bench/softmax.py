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
from rapt.bench.inputs import FP8_DESCALE, NORM_EPS, Inputs, ancestors, to_fp8
from rapt.bench.workloads import Workload

Contender: TypeAlias = Callable[[Inputs], Call | None]


def _serving_keywords(x: Inputs) -> dict[str, Any]:
    w = x.workload
    options = {"sinks": x.sinks, "attention_chunk": w.chunk}
    if w.cache:
        return options | x.scales
    if w.fp8 == "tokens":
        scales = torch.full((*x.paged[0].shape[:3], 1), FP8_DESCALE, device=w.device)
        return options | {"k_scales": scales, "v_scales": None if w.latent else scales.clone()}
    names = {False: "", "row": "", "all": "qkv"}.get(w.fp8, "kv")
    return options | {f"{name}_descale": torch.full((w.heads[1],), FP8_DESCALE, device=w.device) for name in names}


def _rows_of_bytes(cache: Tensor, dim_v: int) -> tuple[Tensor, Tensor, Tensor]:
    """From a latent cache in FP8, DeepSeek-V3.2's layout: V, a scale for each 128 channels, and K in bfloat16."""
    k = (cache[..., dim_v:].float() * FP8_DESCALE).bfloat16()
    parts = [cache[..., :dim_v], k.new_full((*k.shape[:3], dim_v // 128), FP8_DESCALE, dtype=torch.float32), k]
    rows = torch.cat([part.view(torch.uint8) for part in parts], -1).split([part[0, 0, 0].nbytes for part in parts], -1)
    v, scales, k = (view.view(part.dtype) for view, part in zip(rows, parts, strict=True))
    return k, v, scales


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
    if w.norms:
        options |= {"q_norm": x.norm, "k_norm": x.norm, "norm_eps": NORM_EPS}
    if w.chosen:
        options |= {"key_indices": rows(x.key_indices), "key_block": w.block}
    if w.tree:
        bits = [sum(1 << t for t in ancestors(i % 64)) for q_len in x.q_lens for i in range(q_len)]
        options["tree_mask"] = rows(torch.tensor(bits, dtype=torch.uint64).view(torch.int64).to(w.device))
    if w.bias:
        options |= {"bias": x.bias, "causal": False, "window_size": (-1, -1)}
    q = to_fp8(rows(x.unturned_q)) if w.fp8 == "all" else rows(x.unturned_q)
    if w.fp8 == "row":
        k, v, options["v_scales"] = _rows_of_bytes(k, w.dim_v)
        options["qv"], q = q[..., : w.dim_v], q[..., w.dim_v :]
    return functools.partial(rapt.flash_attn_with_kvcache, q, k, v, **options)


def attention_alone(x: Inputs, provider: str | None) -> Call:
    """Of a layer: on queries and a cache that are ready."""
    call: Any = rapt_call(x, provider)
    call()  # a peer may have stored other keys
    lengths = call.keywords["cache_seqlens"] + x.integers([*x.q_lens, *[0] * x.workload.padding])
    rest = dict.fromkeys(("k", "v", "cu_seqlens_k_new", "rotary_cos", "rotary_sin", "q_norm", "k_norm"))
    q = x.q.view_as(call.args[0])
    return functools.partial(call.func, q, *call.args[1:], **call.keywords | rest | {"cache_seqlens": lengths})


def _is_uniform(x: Inputs) -> bool:
    return len(set(x.workload.lengths)) == 1


def _torch_cpu(x: Inputs) -> Call | None:
    """Head-major and contiguous, its best layout, with a mask only where is_causal cannot say it."""
    if not _is_uniform(x) or x.workload.window or not x.workload.is_basic:
        return None
    q, k, v = (t.transpose(1, 2).contiguous() for t in x.batched())
    q_len, k_len = x.workload.lengths[0]
    causal = x.workload.causal and q_len > 1
    mask = q.new_full((q_len, k_len), -torch.inf).triu(k_len - q_len + 1) if causal and q_len < k_len else None
    return lambda: scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal and mask is None, enable_gqa=True
    ).transpose(1, 2)


def _gather_and_sdpa(x: Inputs) -> Call | None:
    """From unpaged rows, with a group's heads as the queries."""
    w = x.workload
    if w.fp8 or bool((x.key_indices < 0).any()):
        return None
    keys = (x.key_indices[..., None] * w.block + torch.arange(w.block)).flatten(2)
    firsts = x.integers(x.k_offsets[:-1]).repeat_interleave(x.integers(x.q_lens))[:, None, None]
    rows = ((firsts + keys) * w.heads[1] + torch.arange(w.heads[1])[:, None]).flatten()

    def call() -> Tensor:
        k = x.k.flatten(0, 1).index_select(0, rows).view(*keys.shape, -1)
        v = k if w.latent else x.v.flatten(0, 1).index_select(0, rows).view(*keys.shape, -1)
        return scaled_dot_product_attention(torch.unflatten(x.q, 1, (w.heads[1], -1)), k, v)[..., : w.value_size]

    return call


def _biased_sdpa(x: Inputs) -> Call:
    """With whichever kernel torch chooses. A group's heads repeat."""
    w = x.workload
    q, k, v = (t.transpose(1, 2) for t in x.batched())
    k, v = (t.repeat_interleave(w.heads[0] // w.heads[1], 1) for t in (k, v))
    bias = x.bias if w.bias == "heads" else x.bias.to(q.dtype).log()
    return lambda: scaled_dot_product_attention(q, k, v, bias[None]).transpose(1, 2)


def _sdpa(x: Inputs) -> Call | None:
    """For heads past 256, which only its memory-efficient kernel takes. A group's heads repeat or become queries."""
    w = x.workload
    q_len, k_len = w.lengths[0]
    if not _is_uniform(x) or w.window or w.latent or w.fp8 or w.chosen or w.dim <= 256 or 1 < q_len < k_len:
        return None
    q, k, v = (t.transpose(1, 2) for t in x.batched())
    if q_len == 1:
        return functools.partial(scaled_dot_product_attention, torch.unflatten(q[:, :, 0], 1, (w.heads[1], -1)), k, v)
    k, v = (t.repeat_interleave(w.heads[0] // w.heads[1], 1) for t in (k, v))
    return lambda: scaled_dot_product_attention(q, k, v, is_causal=w.causal).transpose(1, 2)


def _has_usual_heads(w: Workload) -> bool:
    return w.is_basic and w.dtype != "float32" and w.dim % 8 == 0 and w.dim <= 256


def _cudnn(x: Inputs) -> Call | None:
    w = x.workload
    q_len, k_len = w.lengths[0]
    if not _is_uniform(x) or w.window or not _has_usual_heads(w) or (w.causal and 1 < q_len < k_len):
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
    if not _has_usual_heads(w):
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


def _fa3_on_blocks(x: Inputs) -> Call | None:
    """Each query and KV head is a sequence, whose pages are its blocks. Making those tables is not timed."""
    w, entries = x.workload, x.key_indices
    if w.block != w.page or w.dim_v or w.fp8 or w.dim > 256 or w.dtype == "float32" or w.padding:
        return None
    k, v, table = x.paged
    sequences = torch.repeat_interleave(x.integers(x.q_lens))[:, None, None]
    tables = (table[sequences, entries.clamp_min(0)] * w.heads[1] + x.integers([*range(w.heads[1])])[:, None]).flatten(
        0, 1
    )
    k, v = (t.transpose(1, 2).reshape(-1, w.page, 1, w.dim) for t in (k, v))
    lengths, offsets = (entries >= 0).sum(-1).flatten().int() * w.page, x.integers([*range(len(tables) + 1)])
    return functools.partial(
        _vllm_flash().flash_attn_varlen_func, x.q.view(len(tables), -1, w.dim), k, v, 1, offsets, w.places,
        seqused_k=lengths, block_table=tables, fa_version=3,
    )  # fmt: skip


def _fa3(x: Inputs, paged: bool = True, planned: bool = False) -> Call | None:
    """As vLLM ships it. `planned` leaves its scheduling kernel out of the time."""
    w, flash = x.workload, _vllm_flash()
    if w.chosen:
        return _fa3_on_blocks(x) if paged and not planned else None
    dim = w.dim - w.dim_v * w.latent
    has_sizes = (
        (dim, w.dim_v) in ((64, 256), (64, 512))
        if w.latent
        else (dim, w.dim_v) == (192, 128) or (dim <= 256 and not w.dim_v)
    )
    if w.dtype == "float32" or w.dim % 8 or not has_sizes or w.padding or w.bias or (w.fp8 and (w.dim_v or not paged)):
        return None
    offsets, lengths, longest = x.integers(x.q_offsets), x.integers(x.k_lens), (max(x.q_lens), max(x.k_lens))
    options: dict[str, Any] = {"causal": w.causal, "window_size": w.window_size}
    q = to_fp8(x.q) if w.fp8 else x.q  # over a cache in FP8 it takes no other queries
    if planned:
        options["scheduler_metadata"] = flash.get_scheduler_metadata(
            len(lengths), *longest, *w.heads, dim, lengths, q.dtype, w.value_size, cu_seqlens_q=offsets,
            page_size=w.page, **options,
        )  # fmt: skip
    k, v, table = x.paged if paged else (x.k, x.v, None)
    if w.latent:
        options |= {"q_v": q[..., : w.dim_v], "softmax_scale": w.dim**-0.5}
        q, k = q[..., w.dim_v :], k[..., w.dim_v :]
    for name in "qkv" if w.fp8 else "":
        options[f"{name}_descale"] = torch.full((len(lengths), w.heads[1]), FP8_DESCALE, device=w.device)
    if table is None:
        options["cu_seqlens_k"] = x.integers(x.k_offsets)
    else:  # it reads entries past a sequence's end
        options |= {"block_table": table.clamp_min(0), "seqused_k": lengths}
    return functools.partial(
        flash.flash_attn_varlen_func, q, k, v, longest[0], offsets, longest[1], fa_version=3, **options
    )


def _fa4(x: Inputs) -> Call | None:
    """Where vLLM picks it on Hopper: over a cache in FP8."""
    call: Any = _fa3(x) if x.workload.fp8 and not x.workload.chosen else None
    return call and functools.partial(call, fa_version=4)


def _vllm_chain(x: Inputs) -> Call | None:
    """Its fused norms and rotary, its write to the cache, and FA3. The first changes q and k at every call."""
    w = x.workload
    if not w.norms or w.fp8 or w.padding or w.dim not in (64, 128, 256):
        return None
    ops = importlib.import_module("vllm._custom_ops")
    (k_cache, v_cache, table), heads = x.paged, [w.heads[0], w.heads[1], w.heads[1]]
    qkv = torch.cat([x.unturned_q, x.new_k, x.new_v], 1)
    q, k, v = qkv.split(heads, 1)
    positions, tables, one = x.positions.long(), torch.cat([x.cos, x.sin], 1), torch.ones((), device=w.device)
    slots = table[torch.repeat_interleave(x.integers(x.q_lens)), positions // w.page] * w.page + positions % w.page
    attend: Any = _fa3(x)

    def call() -> Tensor:
        ops.fused_qk_norm_rope(qkv.flatten(1), *heads, w.dim, NORM_EPS, x.norm, x.norm, tables, True, positions)
        ops.reshape_and_cache_flash(k, v, k_cache, v_cache, slots, "auto", one, one)
        out: Tensor = attend.func(q, *attend.args[1:], **attend.keywords)
        return out

    return call


@functools.cache
def _vllm_flashmla() -> Any:
    try:
        module = importlib.import_module("vllm.third_party.flashmla.flash_mla_interface")
    except ImportError:
        return None
    return module if torch.cuda.get_device_capability() == (9, 0) else None


def _sparse_flashmla(x: Inputs) -> Call | None:
    """Turning positions into slots is not timed. Its decode takes only rows of 656 bytes, and 64 or 128 heads."""
    w, flashmla, heads = x.workload, _vllm_flashmla(), x.workload.heads[0]
    if (
        not w.latent
        or w.dim not in (512, 576)
        or (w.dim_v, w.block, w.dtype, w.padding, w.chosen % 128) != (512, 1, "bfloat16", 0, 0)
    ):
        return None
    cache, _, table = x.paged
    pages = table[torch.repeat_interleave(x.integers(x.q_lens))[:, None, None], x.key_indices // w.page]
    slots = (pages * w.page + x.key_indices % w.page).masked_fill(x.key_indices < 0, -1)
    if not w.fp8 and heads in (8, 16, 32, 64, 128):
        return lambda: flashmla.flash_mla_sparse_fwd(x.q, cache.flatten(0, 1), slots, w.dim**-0.5)[0]
    if (w.fp8, w.dim, w.page) != ("row", 576, 64) or heads > 128 or len(set(x.q_lens)) > 1:
        return None
    rows = _rows_of_bytes(cache, w.dim_v)[1].as_strided((*cache.shape[:3], 656), (w.page * 656, 656, 656, 1))
    q = torch.nn.functional.pad(torch.unflatten(x.q, 0, (len(x.q_lens), -1)), (0, 0, 0, -heads % 64))
    options = {"is_fp8_kvcache": True, "indices": slots.view(*q.shape[:2], -1)}
    arguments = (q, rows, None, None, w.dim_v, flashmla.get_mla_metadata()[0])
    return lambda: flashmla.flash_mla_with_kvcache(*arguments, **options)[0][:, :, :heads]


def _flashmla(x: Inputs) -> Call | None:
    """It plans in its first call, which is not timed."""
    w, flashmla = x.workload, _vllm_flashmla()
    if w.chosen:
        return _sparse_flashmla(x)
    if (
        (w.latent, w.dim, w.dim_v, w.page) != (True, 576, 512, 64)
        or len(set(x.q_lens)) > 1
        or w.fp8
        or w.window
        or w.bias
        or w.padding
    ):
        return None
    cache, _, table = x.paged
    q = torch.unflatten(x.q, 0, (len(x.q_lens), -1))
    arguments = (q, cache, table.clamp_min(0), x.integers(x.k_lens), w.dim_v, flashmla.get_mla_metadata()[0])
    return lambda: flashmla.flash_mla_with_kvcache(*arguments, causal=w.causal)[0]


def _torch(x: Inputs) -> Call | None:
    w = x.workload
    return (_biased_sdpa if w.bias else _sdpa if w.device == "cuda" else _gather_and_sdpa if w.chosen else _torch_cpu)(
        x
    )


def installed_peers(device: str) -> dict[str, Contender]:
    peers: dict[str, Contender] = dict(floors(device))
    if device == "cpu":
        peers["torch"] = _torch
        if cpu_peers.has_vllm():
            peers["vllm"] = lambda x: cpu_peers.vllm(x) if x.workload.is_basic else None
        if cpu_peers.ggml_library():
            peers["ggml"] = lambda x: cpu_peers.ggml(x) if x.workload.is_basic else None
        return peers
    peers |= {"cudnn": _cudnn, "fa2": _fa2, "sdpa": _torch}
    if _vllm_flashmla():
        peers["flashmla"] = _flashmla
    if _vllm_flash():
        peers["fa3"] = _fa3
        peers["fa3_planned"] = functools.partial(_fa3, planned=True)
        peers["fa3_unpaged"] = functools.partial(_fa3, paged=False)
        peers["vllm_chain"] = _vllm_chain
        if _vllm_flash().is_fa_version_supported(4):
            peers["fa4"] = _fa4
    return peers
