"""The inputs and contenders of choosing keys."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.bench.floors import Call, floors
from rapt.bench.workloads import SelectWorkload

NEAR_TIE = 1e-3  # of the scores' spread
FLASHINFER_DECODE_TOKENS = 4  # at most


def _of_blocks(scores: Tensor, block: int) -> Tensor:
    """The last block that has a score is kept."""
    blocks = torch.nn.functional.max_pool1d(scores, block, ceil_mode=True)
    return blocks.scatter(-1, (blocks > -torch.inf).sum(-1, keepdim=True) - 1, torch.inf)


class Inputs:
    """Packed queries, and a cache whose pages are in shuffled order."""

    def __init__(self, workload: SelectWorkload, seed: int) -> None:
        self.workload = w = workload
        random = torch.Generator(w.device).manual_seed(seed)
        randn = functools.partial(torch.randn, device=w.device, generator=random)
        lengths = torch.tensor([s[1:] for s in w.seqs for _ in range(s[0])], dtype=torch.int32, device=w.device)
        self.q_lens, self.k_lens = lengths.T.clone(memory_format=torch.contiguous_format)  # a stride of 1, always
        self.offsets = torch.nn.functional.pad(self.q_lens.cumsum(0, dtype=torch.int32), (1, 0))
        dtype = torch.float8_e4m3fn if w.fp8 else getattr(torch, w.dtype)
        counts = -(-self.k_lens // w.page)
        order = torch.randperm(int(counts.sum()), dtype=torch.int32, device=w.device, generator=random)
        self.table = order.new_zeros(len(counts), max(int(counts.max()), -(-w.capacity // w.page)))
        self.table[torch.arange(self.table.shape[1], device=w.device) < counts[:, None]] = order
        self.q, self.k = (
            randn(int(self.offsets[-1]), w.indexer_heads, w.dim).to(dtype),
            randn(len(order), w.page, 1, w.dim).to(dtype),
        )
        self.weights = randn(self.q.shape[:2])
        self.scales = (randn(*self.k.shape[:3], 1) / 8 * w.has_scales).exp()

    def keys(self, b: int) -> tuple[Tensor, Tensor]:
        """A sequence's, as [Lk, D], and their scales."""
        k = self.k.view(torch.uint8)[self.table[b]].view(self.k.dtype)
        return k.flatten(0, 2)[: self.k_lens[b]], self.scales[self.table[b]].flatten()[: self.k_lens[b]]

    def check(self, contender: str, out: Tensor) -> None:
        """The first and last query of the first and last sequence, against the formula in float64."""
        w = self.workload
        for b in {0, len(self.q_lens) - 1}:
            k, scales = self.keys(b)
            for later in {0, int(self.q_lens[b]) - 1}:
                token = int(self.offsets[b + 1]) - 1 - later
                products = self.q[token].double() @ k[: len(k) - later].double().T * scales[: len(k) - later]
                scores = (
                    _of_blocks(products, w.block)[-1] if w.block else self.weights[token].double() @ products.relu()
                )
                count = min(w.chosen, len(scores))
                keys = out.view(len(self.q), -1, w.chosen)[token, -1, :count].unique()
                finite = scores.nan_to_num(posinf=0)
                least = scores.topk(count).values[-1] - NEAR_TIE * (finite.max() - finite.min())
                if len(keys) < count or keys[0] < 0 or keys[-1] >= len(scores) or scores[keys].min() < least:
                    raise ValueError(f"{contender} is wrong on {w.suite}/{w.name}, token {token}")


def rapt_call(x: Inputs, provider: str | None, fast_accum: bool = False) -> Call:
    w = x.workload
    return functools.partial(
        rapt.select_keys, x.q, None if w.block else x.weights, x.k, w.chosen, cache_seqlens=x.k_lens,
        block_table=x.table, cu_seqlens_q=x.offsets, max_seqlen_q=max(s[1] for s in w.seqs), provider=provider,
        k_scales=x.scales if w.has_scales else None, fast_accum=fast_accum, key_block=w.block or 1,
        keep_last=int(w.block > 0),
    )  # fmt: skip


def _torch(x: Inputs) -> Call | None:
    """A matrix product on unpaged keys in float32, and topk."""
    w = x.workload
    if len(w.seqs) > 1 or w.chosen * (w.block or 1) > w.seqs[0][2]:
        return None
    batch, q_len, k_len = w.seqs[0]
    k = torch.stack([k.float() * scales[:, None] for k, scales in map(x.keys, range(batch))])
    q, weights = x.q.float().view(batch, -1, w.dim), x.weights.view(batch, q_len, 1, -1)
    mask = k.new_full((q_len, k_len), -torch.inf).triu(k_len - q_len + 1)
    if w.block:
        mask = mask.repeat_interleave(w.indexer_heads, 0)
        return lambda: _of_blocks((q @ k.mT).add_(mask), w.block).topk(w.chosen).indices
    return lambda: ((weights @ (q @ k.mT).relu_().view(batch, q_len, -1, k_len))[:, :, 0] + mask).topk(w.chosen).indices


@functools.cache
def vllm_deep_gemm() -> Any:
    try:
        return importlib.import_module("vllm.third_party.deep_gemm")
    except ImportError:
        return None


def deepgemm_decode(q: Tensor, weights: Tensor, pages: Tensor, table: Tensor, lengths: Tensor, out: Tensor) -> Call:
    """Its scores, and then the top-k kernel that vLLM would choose, which leaves them unsorted."""
    gemm, longest, room = vllm_deep_gemm(), int(lengths.max()), pages.new_zeros(2**20)
    importlib.import_module("vllm._custom_ops")
    plan = gemm.get_paged_mqa_logits_metadata(lengths[:, None], pages.shape[1], gemm.get_num_sms())
    arguments = ((q[:, None], None), pages[:, :, None], weights, lengths[:, None], table, plan, longest)
    top_k = torch.ops._C.cooperative_topk if len(q) <= 64 else torch.ops._C.persistent_topk

    def call() -> Tensor:
        top_k(gemm.fp8_fp4_paged_mqa_logits(*arguments), lengths, out, room, out.shape[1], longest)
        return out

    return call


def deepgemm_prefill(q: Tensor, weights: Tensor, keys: tuple[Tensor, Tensor], ends: Tensor, out: Tensor) -> Call:
    gemm, ops, starts = vllm_deep_gemm(), importlib.import_module("vllm._custom_ops"), torch.zeros_like(ends)

    def call() -> Tensor:
        scores = gemm.fp8_fp4_mqa_logits((q, None), keys, weights, starts, ends, len(keys[0]))
        ops.top_k_per_row_prefill(scores, starts, ends, out, len(q), *scores.stride(), out.shape[1])
        return out

    return call


def _deepgemm(x: Inputs) -> Call | None:
    """Its planning, and a prompt's gathering of the keys, are not timed."""
    w, out = x.workload, x.k_lens.new_empty(len(x.q), x.workload.chosen)
    is_usual = (w.fp8, w.dim, w.page, w.block) == (True, 128, 64, 0) and w.indexer_heads in (32, 64)
    if not is_usual or w.chosen not in (512, 1024, 2048):
        return None
    if len(x.q) == len(x.k_lens):
        pages = torch.cat([t.flatten(1).view(torch.uint8) for t in (x.k, x.scales)], 1).view(-1, w.page, w.dim + 4)
        return deepgemm_decode(x.q, x.weights, pages, x.table, x.k_lens, out)
    ends = x.k_lens[0] - torch.arange(len(x.q) - 1, -1, -1, dtype=torch.int32, device=w.device)
    return deepgemm_prefill(x.q, x.weights, x.keys(0), ends, out) if len(x.k_lens) == 1 else None


def flashinfer_blocks(x: Inputs, out: Tensor | None = None) -> Call | None:
    """Its scores of blocks, and its top-k. Each query's count of blocks is not timed."""
    w, longest = x.workload, max(s[1] for s in x.workload.seqs)
    has_type = w.fp8 or (w.dtype == "bfloat16" and longest <= FLASHINFER_DECODE_TOKENS)
    if (w.dim, w.page, w.block, w.chosen) != (128, 128, 128, 16) or w.indexer_heads not in (1, 2, 4) or not has_type:
        return None
    ops, keys = importlib.import_module("flashinfer.msa_ops"), x.k.view(len(x.k), 1, w.page, w.dim)
    positions = (x.k_lens - x.offsets[1:]).repeat_interleave(x.q_lens) + torch.arange(len(x.q), device=w.device)
    blocks = (positions // w.block + 1).int()

    def call() -> Any:
        scores = ops.msa_proxy_score(
            x.q, keys, x.offsets, page_table=x.table, seqused_k=x.k_lens, max_seqlen_q=longest,
            max_k_tiles=x.table.shape[1],
        )  # fmt: skip
        return ops.msa_topk_select(scores, w.chosen, num_valid_pages=blocks, force_end_blocks=1, output=out)

    return call


def installed_peers(device: str) -> dict[str, Callable[[Inputs], Call | None]]:
    peers: dict[str, Callable[[Inputs], Call | None]] = dict(floors(device))
    if device == "cpu":
        peers["torch"] = _torch
        return peers
    if vllm_deep_gemm():
        peers["deepgemm"] = _deepgemm
    if importlib.util.find_spec("flashinfer"):
        peers["flashinfer"] = flashinfer_blocks
    return peers
