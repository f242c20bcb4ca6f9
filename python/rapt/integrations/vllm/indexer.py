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


def choose(q: Tensor, k: Tensor, weights: Tensor, cache: Tensor, step: Step, out: Tensor) -> None:
    """Stores k, and writes the chosen keys to the first rows of `out`.

    The cache is [blocks, page, D + 4] bytes. A block holds its keys in FP8, and after the last of them their scales.
    """
    (blocks, page, _), count = cache.shape, step.num_actual_tokens
    keys, scales = cache.view(blocks, -1).tensor_split([page * k.shape[1]], 1)
    keys, scales = (x.view(dtype).view(blocks, page, 1, -1) for x, dtype in ((keys, _FP8), (scales, torch.float32)))
    k = k[:count, None].bfloat16() if k.dtype == torch.float32 else k[:count, None]  # FP8 is written from 16 bits
    rapt.write_cache(keys, keys, k, k, step.slot_mapping, k_scales=scales, v_scales=scales)
    rapt.select_keys(
        q[:count], weights[:count], keys, out.shape[1], cache_seqlens=step.seq_lens, block_table=step.block_table,
        cu_seqlens_q=step.query_start_loc, max_seqlen_q=step.max_query_len, k_scales=scales, out=out[:count, None],
    )  # fmt: skip
