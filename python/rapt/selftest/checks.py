"""The calls that the self-test makes, on the CPU. Memory that a call must not use holds NaN."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import rapt

HEADS, KV_HEADS = 4, 2
DECODE, PREFILL = [(1, 700), (1, 1), (1, 129)], [(70, 70), (1, 300), (0, 0), (18, 400)]  # queries and keys
SMALL_FORMATS = ("int8", "k8v4", "int4", "nvfp4")


@dataclass(frozen=True)
class Check:
    name: str
    function: Callable[..., Any]
    arguments: dict[str, Any]
    written: tuple[str, ...] = ()
    fault: str = ""  # the argument whose bad value must be reported


def _offsets(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def _step(dtype: torch.dtype, batch: list[tuple[int, int]], dim: int = 128, page: int = 256) -> dict[str, Any]:
    """Without `page`, a dense cache."""
    q_lens, k_lens = map(list, zip(*batch, strict=True))
    size = page or max(k_lens) + 8
    columns = -(-(max(k_lens) + 8) // size)
    k, v = torch.randn(2, len(batch), columns * size, KV_HEADS, dim).to(dtype)
    for b, length in enumerate(k_lens):
        k[b, length:] = v[b, length:] = math.nan
    call = {"k_cache": k, "v_cache": v, "cache_seqlens": torch.tensor(k_lens, dtype=torch.int32), "causal": True}
    if page:
        order = torch.randperm(len(batch) * columns)
        call |= {name: x.view(-1, page, KV_HEADS, dim)[order] for name, x in (("k_cache", k), ("v_cache", v))}
        call["block_table"] = order.argsort().view(-1, columns).int()
    q = torch.randn(sum(q_lens), HEADS, dim).to(dtype)
    if len(set(q_lens)) == 1:
        return call | {"q": q.unflatten(0, (len(batch), -1))}
    return call | {"q": q, "cu_seqlens_q": _offsets(q_lens), "max_seqlen_q": max(q_lens)}


def _in_format(call: dict[str, Any], format: str) -> dict[str, Any]:
    k, v = call["k_cache"], call["v_cache"]
    cache = rapt.allocate_cache(len(k), k.shape[1], KV_HEADS, k.shape[3], format, like=k)
    rapt.write_cache(k=k.flatten(0, 1), v=v.flatten(0, 1), slots=torch.arange(len(k) * k.shape[1]), **cache)
    return call | cache


def _variations(dtype: torch.dtype, batch: list[tuple[int, int]]) -> Iterator[tuple[str, dict[str, Any]]]:
    def paged(**more: Any) -> dict[str, Any]:
        return _step(dtype, batch) | more

    count = len(batch)
    yield "dense cache", _step(dtype, batch, page=0)
    for page in (1, 16, 128, 256):
        yield f"pages of {page}", _step(dtype, batch, page=page)
    for dim in (40, 64, 256):
        yield f"head size {dim}", _step(dtype, batch, dim)
    yield "not causal", paged(causal=False)
    yield "lse", paged(return_softmax_lse=True)
    yield "window", paged(window_size=(33, 0), return_softmax_lse=True)
    yield "softcap", paged(softcap=1.5)
    yield "alibi", paged(alibi_slopes=torch.rand(HEADS) / 8, return_softmax_lse=True)
    yield "sinks", paged(sinks=3 * torch.randn(HEADS), return_softmax_lse=True)
    yield "attention_chunk", paged(attention_chunk=100)
    call = paged(key_block=8)
    yield "key_indices", call | {"key_indices": torch.randint(-1, 1, (*call["q"].shape[:-2], KV_HEADS, 3))}
    yield "batch_invariant", paged(batch_invariant=True)
    yield "cache_leftpad", paged(cache_leftpad=torch.tensor([keys // 3 for _, keys in batch]))
    call = _step(dtype, batch[::-1], page=0)
    yield "cache_batch_idx", _step(dtype, batch, page=0) | {
        "k_cache": call["k_cache"], "v_cache": call["v_cache"], "cache_batch_idx": torch.arange(count).flip(0),
    }  # fmt: skip
    call = paged(return_softmax_lse=True)
    call["cache_seqlens"][:2] = torch.tensor([0, -1])
    yield "empty and padding rows", call
    call = _step(dtype, batch, 192)
    yield "value_size", call | {"v_cache": call["v_cache"][..., 64:].contiguous()}
    new = dict(zip("kv", torch.randn(2, count, 3, KV_HEADS, 128).to(dtype), strict=True))
    angles = 7 * torch.rand(1024, 32)
    yield "append", paged(**new)
    tables = {"rotary_cos": angles.cos().to(dtype), "rotary_sin": angles.sin().to(dtype)}
    yield "rotary", paged(**new, **tables)
    call = paged(**tables, q_norm=torch.rand(128) + 0.5, k_norm=torch.rand(128) + 0.5)
    tokens = call["q"].shape[:-2]
    call |= dict(zip("kv", torch.randn(2, *tokens, KV_HEADS, 128).to(dtype), strict=True))
    call |= {"rotary_positions": torch.randint(1024, tokens), "out_gate": 3 * torch.randn_like(call["q"])}
    call["cache_seqlens"] -= torch.tensor([queries for queries, _ in batch])
    yield "whole layer", call | {"cu_seqlens_k_new": call.get("cu_seqlens_q")}
    if dtype != torch.float32:
        call = paged(**new, k_descale=torch.rand(count, KV_HEADS) + 0.5, v_descale=torch.rand(KV_HEADS) + 0.5)
        call |= {name: call[name].to(torch.float8_e4m3fn) for name in ("k_cache", "v_cache")}
        yield "fp8_cache", call
        stored = {name: x for name, x in call.items() if name not in ("k", "v", "k_descale", "v_descale")}
        scales = {name: torch.rand(*call["k_cache"].shape[:3], 2) + 0.5 for name in ("k_scales", "v_scales")}
        yield "token_scales", stored | scales
    for format in SMALL_FORMATS:
        yield f"cache in {format}", _in_format(_step(dtype, batch, page=16), format)
    call = _step(dtype, batch, 64)
    yield "qv", call | {"qv": torch.randn_like(call["q"])}


def _round_trip(k: Tensor, v: Tensor, **call: Any) -> tuple[Tensor, ...]:
    """Providers may round to other codes, but each keeps a vector's product with itself."""
    rapt.write_cache(k=k, v=v, **call)
    read = rapt.read_cache(dtype=torch.float32, **call)
    return tuple((x * given).sum(-1) for x, given in zip(read, (k, v), strict=True))


def _copied(sources: Tensor, destinations: Tensor, **call: Any) -> tuple[Tensor, ...]:
    rapt.copy_slots(sources=sources, destinations=destinations, **call)
    return rapt.read_cache(slots=destinations, dtype=torch.float32, **call)


def _other_operators(dtype: torch.dtype) -> Iterator[Check]:
    def randn(*shape: int) -> Tensor:
        return torch.randn(*shape).to(dtype)

    q, k, v = randn(190, HEADS, 128), randn(230, KV_HEADS, 128), randn(230, KV_HEADS, 128)
    lengths = {"cu_seqlens_q": _offsets([150, 40]), "cu_seqlens_k": _offsets([200, 30])}
    options = {"max_seqlen_q": 150, "max_seqlen_k": 200, "causal": True, "return_softmax_lse": True}
    yield Check("packed keys", rapt.flash_attn_varlen_func, {"q": q, "k": k, "v": v, **lengths, **options})
    tree = torch.tensor([[1, 3, 5, 11]] * 2)
    yield Check("tree_mask", rapt.flash_attn_with_kvcache, _step(dtype, [(4, 300), (4, 9)]) | {"tree_mask": tree})
    placed = _step(dtype, [(4, 300), (4, 9)]) | {"tree_mask": tree, "window_size": (2, 0)}
    yield Check("tree_positions", rapt.flash_attn_with_kvcache, placed)
    bias = torch.randn(HEADS, 190, 230).masked_fill(torch.rand(190, 230) < 0.3, -torch.inf)
    yield Check("bias", rapt.flash_attn_func, {"q": q[None], "k": k[None], "v": v[None], "bias": bias})
    parts = {"out_a": q, "lse_a": torch.randn(HEADS, 190), "out_b": q.flip(0), "lse_b": torch.randn(HEADS, 190)}
    yield Check("merge", rapt.merge_states, parts)
    caches = {"k_cache": randn(4, 16, KV_HEADS, 128), "v_cache": randn(4, 16, KV_HEADS, 128)}
    rows = {"k": k[:4], "v": v[:4], "slots": torch.tensor([63, -1, 15, 16])}
    yield Check("write_cache", rapt.write_cache, caches | rows, tuple(caches))
    pairs = {"sources": torch.tensor([63, 15, -1, 16]), "destinations": torch.tensor([15, 16, 0, 63])}
    yield Check("copy_slots", rapt.copy_slots, caches | pairs, tuple(caches))
    for format in SMALL_FORMATS:
        small = _in_format(caches, format)
        yield Check(f"write_cache in {format}", _round_trip, small | rows)
        yield Check(f"copy_slots in {format}", _copied, small | pairs)
    whole = {
        "q": randn(2, 5, HEADS, 64).round(),
        "k_cache": randn(2, 300, 1, 64).round(),
    }  # so that no score is rounded
    yield Check("select_keys", rapt.select_keys, whole | {"weights": torch.randn(2, 5, HEADS).round(), "count": 40})
    call = _step(dtype, [(3, 300), (3, 500)]) | {"key_indices": torch.randint(-9, 300, (2, 3, 1, 100))}
    yield Check("chosen keys", rapt.flash_attn_with_kvcache, call)
    for tokens in (1, 150):
        call = {name: randn(3, tokens, 2, 64) for name in "qkv"} | {
            "slope": torch.tensor([0.01, 0.7]), "state": torch.randn(4, 2, 64, 64),
            "initial_state_indices": torch.tensor([0, -1, 2]), "final_state_indices": torch.tensor([3, 1, 2]),
        }  # fmt: skip
        yield Check(f"lightning, {tokens} tokens", rapt.lightning_attn, call, ("state",))
        checkpoints = torch.full((3, tokens), -1).index_put(
            (torch.tensor(2), torch.tensor(tokens // 2)), torch.tensor(4)
        )
        call = call | {"state": torch.randn(5, 2, 64, 64), "checkpoint_indices": checkpoints}
        yield Check(f"lightning, checkpoints, {tokens} tokens", rapt.lightning_attn, call, ("state",))
        for gate, shape in (("head", (2,)), ("channel", (2, 64))):
            gated = {name: x for name, x in call.items() if name != "slope"} | {
                "g": randn(3, tokens, *shape), "beta": randn(3, tokens, 2), "A_log": torch.tensor([-3.0, 1.0]),
                "dt_bias": torch.randn(shape), "normalize_qk": True, "beta_sigmoid": True,
            }  # fmt: skip
            yield Check(f"delta rule, {gate} gates, {tokens} tokens", rapt.gated_delta_rule, gated, ("state",))


def _drafted(state: Tensor, recent: Tensor, conv_state: Tensor, provider: str, **call: Any) -> tuple[Tensor, ...]:
    """Steps that keep a path of the tree before. Providers may fill `recent` with other bits, so it is settled."""
    pools: dict[str, Any] = {"state": state, "recent": recent, "conv_state": conv_state, "provider": provider}
    outs = [rapt.gated_delta_rule(**call, **pools) for _ in range(7)]
    rapt.settle_states(slots=call["final_state_indices"], kept=call["kept"], **pools)
    return *outs, state, conv_state


def _recurrent_layers(dtype: torch.dtype) -> Iterator[Check]:
    def randn(*shape: int) -> Tensor:
        return torch.randn(*shape).to(dtype)

    size, channels, slots = 64, 4 * 64, torch.tensor([2, 0])
    pool = {"initial_state_indices": slots, "final_state_indices": slots}
    conv = {"conv_weight": randn(channels, 4), "conv_bias": randn(channels), "conv_state": randn(3, channels, 3)}
    for tokens in (1, 4, 150):
        q, k, v = randn(2, tokens, channels).unflatten(2, (4, size)).split([1, 1, 2], 2)
        gate, common = randn(2, tokens, 2), {"state": torch.randn(3, 2, size, size), **pool, **conv}
        layer = common | {
            "q": q, "k": k, "v": v, "g": -gate.abs(), "beta": gate, "normalize_qk": True, "beta_sigmoid": True,
            "norm_weight": torch.rand(size) + 0.5, "norm_gate": randn(2, tokens, 2, size),
        }  # fmt: skip
        if tokens == 4:
            recent = torch.zeros(3, rapt.recent_bytes(2, 1, size, size, dtype, conv_width=4, drafts=3)).byte()
            tree = {"tree_mask": torch.tensor([[1, 3, 5, 11]] * 2), "kept": torch.tensor([11, 5]), "drafts": 3}
            yield Check("recurrent layer, recent and trees", _drafted, layer | tree | {"recent": recent})
            continue
        yield Check(f"recurrent layer, {tokens} tokens", rapt.gated_delta_rule, layer, ("state", "conv_state"))
        mamba = {"x": v, "B": k, "C": q, "dt": gate, "A": -torch.rand(2), "D": torch.randn(2), "dt_softplus": True}
        yield Check(f"mamba2, {tokens} tokens", rapt.mamba2, common | mamba, ("state", "conv_state"))
        alone = {name.removeprefix("conv_"): x for name, x in conv.items()} | {"x": randn(2, tokens, channels)}
        yield Check(f"causal_conv, {tokens} tokens", rapt.causal_conv, alone | pool, ("state",))


def _compressed_keys(dtype: torch.dtype) -> Iterator[Check]:
    def randn(*shape: int) -> Tensor:
        return torch.randn(*shape).to(dtype)

    lengths, cache, angles = torch.tensor([301, 38]), randn(2, 80, 1, 64), torch.rand(320, 8)
    call = {
        "x": randn(2, 9, 128), "gates": randn(2, 9, 128), "k_cache": cache, "key_ratio": 4, "bias": randn(4, 128),
        "state": randn(2, 8, 256), "state_indices": torch.tensor([1, 0]), "cache_seqlens": lengths,
        "k_norm": randn(64), "rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_offset": 48,
    }  # fmt: skip
    yield Check("compress_keys", rapt.compress_keys, call, ("k_cache", "state"))
    call = {"q": randn(2, 5, HEADS, 64).round(), "k_cache": cache.round(), "cache_seqlens": lengths, "key_ratio": 4}
    blocks = {"weights": None, "count": 5, "key_block": 8, "keep_last": 1}
    yield Check("select_keys, blocks for each head", rapt.select_keys, call | blocks)

    def attend(k_cache: Tensor, near: Tensor, lse: Tensor, **rest: Any) -> Any:
        return rapt.flash_attn_with_kvcache(k_cache=k_cache, v_cache=k_cache, prior=(near, lse), causal=True, **rest)

    call |= {"q": randn(2, 5, HEADS, 80), "k_cache": cache, "rope_cache": randn(2, 80, 1, 16)}
    yield Check("compressed keys", attend, call | {"near": randn(2, 5, HEADS, 80), "lse": torch.randn(2, HEADS, 5) + 3})

    def attend_both(k_cache: Tensor, near: Tensor, **rest: Any) -> Any:
        rest |= {"window_cache": {"k_cache": near}, "window_size": (99, 0), "causal": True}
        return rapt.flash_attn_with_kvcache(k_cache=k_cache, v_cache=k_cache, **rest)

    call = {"q": randn(2, 1, 64, 512), "k_cache": randn(2, 80, 1, 512), "near": randn(2, 304, 1, 512)}
    yield Check("a window cache", attend_both, call | {"cache_seqlens": lengths, "key_ratio": 4})


def checks(dtype: torch.dtype) -> Iterator[Check]:
    torch.manual_seed(0)
    for phase, batch in (("decode", DECODE), ("prefill", PREFILL)):
        for name, call in _variations(dtype, batch):
            written = ("k_cache", "v_cache") if "k" in call else ()
            yield Check(f"{phase}, {name}", rapt.flash_attn_with_kvcache, call, written)
    yield from _other_operators(dtype)
    yield from _recurrent_layers(dtype)
    yield from _compressed_keys(dtype)
    for name in ("block_table", "cache_seqlens"):
        call = _step(dtype, DECODE)
        call[name][0] = 10**6
        yield Check(f"bad {name}", rapt.flash_attn_with_kvcache, call, fault=name)
