"""DeepSeek-V3.2's indexer on vLLM's tensors. It does not import vLLM."""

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


def choose(q: Tensor, k: Tensor | None, weights: Tensor, cache: Tensor, step: Step, out: Tensor) -> None:
    """Stores k unless that is done, and writes the chosen keys to the first rows of `out`.

    The cache is [blocks, page, D + 4] bytes. A block holds its keys in FP8, and after the last of them their scales.
    """
    (blocks, page, _), count = cache.shape, step.num_actual_tokens
    keys, scales = cache.view(blocks, -1).tensor_split([page * q.shape[2]], 1)
    keys, scales = (x.view(dtype).view(blocks, page, 1, -1) for x, dtype in ((keys, _FP8), (scales, torch.float32)))
    if k is not None:
        k = k[:count, None].bfloat16() if k.dtype == torch.float32 else k[:count, None]  # FP8 is written from 16 bits
        rapt.write_cache(keys, keys, k, k, step.slot_mapping, k_scales=scales, v_scales=scales)
    table = step.block_table
    if not (q.is_cuda and torch.cuda.is_current_stream_capturing()):  # the narrower, the more queries fit in a slab
        table = table[:, : -(-step.max_seq_len // page)]
    rapt.select_keys(
        q[:count], weights[:count], keys, out.shape[1], cache_seqlens=step.seq_lens, block_table=table,
        cu_seqlens_q=step.query_start_loc, max_seqlen_q=step.max_query_len, k_scales=scales, out=out[:count, None],
    )  # fmt: skip
