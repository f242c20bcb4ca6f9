"""The tensors of a small cache, for an engine that keeps them in bytes of its own."""

import torch

from rapt.cache import FORMATS


def plane_sizes(format: str, head_size: int, value_size: int) -> dict[str, tuple[torch.dtype, int]]:
    """The type of each of `allocate_cache`'s keywords, and its bytes for a token's head. The codes come first."""
    codes, scales = {}, {}
    for side, dim, part in zip("kv", (head_size, value_size), FORMATS[format], strict=True):
        scale_type = getattr(torch, part.scale_type)
        codes[f"{side}_cache"] = getattr(torch, part.dtype), dim * part.bits // 8
        scales[f"{side}_scales"] = scale_type, part.groups(dim) * scale_type.itemsize
    return codes | scales
