"""SGLang's flash-attn 3. Its later parameters stand in another order than `rapt.fa3`'s, so they are taken by name."""

from typing import Any

import torch
from torch import Tensor

from rapt import fa3

__all__ = ["flash_attn_varlen_func", "flash_attn_with_kvcache", "get_scheduler_metadata", "is_fa3_supported"]


def _by_name(count: int, args: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    if len(args) > count:
        raise TypeError(f"{len(args)} arguments are given by position, expected at most {count}")
    fa3._refuse(score_mod=keywords.pop("score_mod", None), aux_tensors=keywords.pop("aux_tensors", None))
    return keywords


def flash_attn_with_kvcache(*args: Any, **keywords: Any) -> Any:
    return fa3.flash_attn_with_kvcache(*args, **_by_name(28, args, keywords))


def flash_attn_varlen_func(*args: Any, **keywords: Any) -> Any:
    return fa3.flash_attn_varlen_func(*args, **_by_name(9, args, keywords))


def get_scheduler_metadata(*args: Any, **keywords: Any) -> Tensor:
    """Rapt's kernels plan their own work, so the result is empty."""
    return torch.empty(0, dtype=torch.int32, device=(args[6] if len(args) > 6 else keywords["cache_seqlens"]).device)


def is_fa3_supported(device: object = None) -> bool:
    return True
