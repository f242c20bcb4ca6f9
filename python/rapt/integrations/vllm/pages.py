"""A layer's cache in each format, inside vLLM's blocks. It does not import vLLM.

vLLM's tensor is [blocks, Hk, page, C], in any order in memory. In 16 bits and FP8, C is a key and then its value. A
small format's C is no multiple of 16 bytes, so there a block's head holds all its keys, then its values, then the
scales of each.
"""

import torch
from torch import Tensor

from rapt.integrations.planes import plane_sizes

# By --kv-cache-dtype.
PLAIN = {"auto": "auto", "float16": "auto", "bfloat16": "auto", "fp8": "fp8", "fp8_e4m3": "fp8"}
SMALL = {"int8_per_token_head": "int8", "k8v4": "k8v4", "int4_per_token_head": "int4", "nvfp4": "nvfp4"}


def token_bytes(format: str, head_size: int, value_size: int) -> int:
    return sum(size for _, size in plane_sizes(format, head_size, value_size).values())


def planes(cache: Tensor, format: str, head_size: int, value_size: int) -> dict[str, Tensor]:
    """As `allocate_cache` gives them."""
    if format in PLAIN:
        tokens = (cache.view(torch.float8_e4m3fn) if format == "fp8" else cache).transpose(1, 2)
        return {"k_cache": tokens[..., :head_size], "v_cache": tokens[..., head_size:]}
    blocks, heads, page, _ = cache.shape
    if not cache[:1, :1].is_contiguous():  # the tokens are outside the heads
        cache = cache.transpose(1, 2)
    parts = plane_sizes(format, head_size, value_size)
    pieces = cache.view(blocks, heads, -1).split([page * size for _, size in parts.values()], -1)
    return {
        name: piece.view(dtype).view(blocks, heads, page, -1).transpose(1, 2)
        for (name, (dtype, _)), piece in zip(parts.items(), pieces, strict=True)
    }


def deepseek_v4_planes(cache: Tensor) -> dict[str, Tensor]:
    """The cache is [blocks, page, 584] bytes. A block has its rows of 448 FP8 and 64 bf16, and then their scales."""
    blocks, page, _ = cache.shape
    rows, scales = (x.view(blocks, page, 1, -1) for x in cache.view(blocks, -1).split([page * 576, page * 8], 1))
    return {
        "k_cache": rows[..., :448].view(torch.float8_e4m3fn),
        "k_scales": scales[..., :7].view(torch.float8_e8m0fnu),
        "rope_cache": rows[..., 448:].view(torch.bfloat16),
    }
