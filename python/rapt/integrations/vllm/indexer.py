"""The indexer of DeepSeek-V3.2 and V4 on vLLM's tensors. It does not import vLLM."""

from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.integrations.vllm.layer import Step

_FP8 = torch.float8_e4m3fn


def quantise(x: Tensor, group_size: int, **_: Any) -> tuple[Tensor, Tensor]:
    """Rows of one group in FP8, and their scales. vLLM's own function needs Triton."""
    scales = x.view(-1, group_size).abs().amax(1, keepdim=True).float().clamp(min=1e-10) / torch.finfo(_FP8).max
    return (x / scales).to(_FP8), scales


def _parts(cache: Tensor) -> tuple[Tensor, Tensor]:
    """The cache is [blocks, page, D + 4] bytes. A block holds its keys in FP8, and then their scales."""
    blocks, page, width = cache.shape
    keys, scales = cache.view(blocks, -1).tensor_split([page * (width - 4)], 1)
    return keys.view(_FP8).view(blocks, page, 1, -1), scales.view(torch.float32).view(blocks, page, 1, 1)


def store(k: Tensor, cache: Tensor, step: Step) -> None:
    (keys, scales), k = _parts(cache), k[: step.num_actual_tokens, None]
    k = k.bfloat16() if k.dtype == torch.float32 else k  # FP8 is written from 16 bits
    rapt.write_cache(keys, keys, k, k, step.slot_mapping, k_scales=scales, v_scales=scales)


def choose(q: Tensor, weights: Tensor, cache: Tensor, step: Step, out: Tensor, ratio: int = 1) -> None:
    """Writes the chosen keys to the first rows of `out`. The sums are as short as in vLLM's own indexer."""
    (keys, scales), count, table = _parts(cache), step.num_actual_tokens, step.block_table
    if not (q.is_cuda and torch.cuda.is_current_stream_capturing()):  # the narrower, the more queries fit in a slab
        table = table[:, : -(-step.max_seq_len // (cache.shape[1] * ratio))]
    rapt.select_keys(
        q[:count], weights[:count], keys, out.shape[1], cache_seqlens=step.seq_lens, block_table=table,
        cu_seqlens_q=step.query_start_loc, max_seqlen_q=step.max_query_len, k_scales=scales, fast_accum=True,
        key_ratio=ratio, out=out[:count, None],
    )  # fmt: skip
