"""The inputs and contenders of MiniMax-M3's layer: each KV head chooses blocks, and attends to them in FP8."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.bench import select
from rapt.bench.floors import Call, floors
from rapt.bench.inputs import require_close
from rapt.bench.workloads import BlocksWorkload


class Inputs:
    """A token's K and V lie side by side, as in vLLM."""

    def __init__(self, workload: BlocksWorkload, seed: int) -> None:
        self.workload = w = workload
        self.index = select.Inputs(w, seed)
        random = torch.Generator(w.device).manual_seed(seed)
        randn = functools.partial(torch.randn, device=w.device, generator=random, dtype=getattr(torch, w.dtype))
        self.q = randn(len(self.index.q), w.indexer_heads * w.group, w.dim)
        cache = randn(len(self.index.k), w.indexer_heads, w.page, 2 * w.dim).to(torch.float8_e4m3fn)
        self.k, self.v = cache.transpose(1, 2).chunk(2, 3)
        self.chosen = self.index.table.new_zeros(len(self.q), w.indexer_heads, w.chosen)  # every contender writes it

    def check(self, contender: str, out: Tensor) -> None:
        """The choices, and the last KV head of the last query."""
        w, blocks = self.workload, self.chosen[-1, -1]
        self.index.check(contender, self.chosen)
        keys = (blocks[blocks >= 0, None] * w.block + torch.arange(w.block, device=w.device)).flatten()
        keys = keys[keys < self.index.k_lens[-1]]
        pages = self.index.table[-1, keys // w.page]
        k, v = (x.view(torch.uint8)[pages, keys % w.page, -1].view(x.dtype).double() for x in (self.k, self.v))
        wanted = (self.q[-1, -w.group :].double() @ k.T * w.dim**-0.5).softmax(1) @ v
        require_close(contender, w, "the last query", out[-1, -w.group :], wanted)


def rapt_call(x: Inputs, provider: str | None, fast_accum: bool = False) -> Call:
    w, index = x.workload, x.index
    choose: Any = select.rapt_call(index, provider, fast_accum)

    def call() -> Any:
        return rapt.flash_attn_with_kvcache(
            x.q, x.k, x.v, cache_seqlens=index.k_lens, block_table=index.table, cu_seqlens_q=index.offsets,
            max_seqlen_q=max(s[1] for s in w.seqs), causal=True, key_indices=choose(out=x.chosen), key_block=w.block,
            provider=provider,
        )  # fmt: skip

    return call


def _flashinfer(x: Inputs) -> Call | None:
    """As vLLM calls it."""
    w, index, choose = x.workload, x.index, select.flashinfer_blocks(x.index, x.chosen)
    if not choose or w.dtype != "bfloat16":
        return None
    ops, tokens = importlib.import_module("flashinfer.msa_ops"), {s[1] for s in w.seqs}
    attend = (
        functools.partial(ops.msa_sparse_decode_attention, seqlen_q=max(tokens))
        if len(tokens) == 1 and max(tokens) <= select.FLASHINFER_DECODE_TOKENS
        else functools.partial(ops.msa_sparse_attention, cu_seqlens_q=index.offsets)
    )
    k, v = x.k.transpose(1, 2), x.v.transpose(1, 2)
    return lambda: attend(
        x.q, k, v, choose().transpose(0, 1).contiguous(), page_table=index.table, seqused_k=index.k_lens, causal=True
    )


def installed_peers(device: str) -> dict[str, Callable[[Inputs], Call | None]]:
    peers: dict[str, Callable[[Inputs], Call | None]] = dict(floors(device))
    if device == "cuda" and importlib.util.find_spec("flashinfer"):
        peers["flashinfer"] = _flashinfer
    return peers
