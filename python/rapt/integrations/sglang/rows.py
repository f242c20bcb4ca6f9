"""A small cache as rows of bytes, one for each token's keys and one for its values. It does not import SGLang.

A row has the codes of all its heads and then their scales, so SGLang moves a token whole without knowing the format.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from rapt.cache import FORMATS, Part

# By --kv-cache-dtype. SGLang's own int8 and nvfp4 are other formats.
SMALL = {f"rapt_{name}": name for name in ("int8", "k8v4", "int4", "nvfp4")}
_ALIGNMENT = 16


@dataclass(frozen=True)
class Rows:
    format: str
    heads: int
    head_size: int
    value_size: int

    def _sides(self) -> list[tuple[Part, int, int]]:
        """With the bytes of a row's codes, and of its scales."""
        return [
            (
                part,
                self.heads * dim * part.bits // 8,
                self.heads * part.groups(dim) * getattr(torch, part.scale_type).itemsize,
            )
            for part, dim in zip(FORMATS[self.format], (self.head_size, self.value_size), strict=True)
        ]

    def widths(self) -> list[int]:
        return [-(-(codes + scales) // _ALIGNMENT) * _ALIGNMENT for _, codes, scales in self._sides()]

    def planes(self, keys: Tensor, values: Tensor) -> dict[str, Tensor]:
        """From rows as [slots, 1, width], `allocate_cache`'s keywords as [slots, Hk, ...]."""
        planes = {}
        for side, rows, (part, codes, scales) in zip("kv", (keys, values), self._sides(), strict=True):
            planes[f"{side}_cache"] = rows[:, 0, :codes].view(getattr(torch, part.dtype))
            planes[f"{side}_scales"] = rows[:, 0, codes : codes + scales].view(getattr(torch, part.scale_type))
        return {name: x.unflatten(1, (self.heads, -1)) for name, x in planes.items()}
