"""A small cache as rows of bytes, one for each token's keys and one for its values. It does not import SGLang.

A row has the codes of all its heads and then their scales, so SGLang moves a token whole without knowing the format.
"""

from dataclasses import dataclass

from torch import Tensor

from rapt.integrations.planes import plane_sizes

# By --kv-cache-dtype. SGLang's own int8 and nvfp4 are other formats.
SMALL = {f"rapt_{name}": name for name in ("int8", "k8v4", "int4", "nvfp4")}
_ALIGNMENT = 16


@dataclass(frozen=True)
class Rows:
    format: str
    heads: int
    head_size: int
    value_size: int

    def widths(self) -> list[int]:
        sizes = plane_sizes(self.format, self.head_size, self.value_size)
        used = (self.heads * (sizes[f"{side}_cache"][1] + sizes[f"{side}_scales"][1]) for side in "kv")
        return [-(-size // _ALIGNMENT) * _ALIGNMENT for size in used]

    def planes(self, keys: Tensor, values: Tensor) -> dict[str, Tensor]:
        """From rows as [slots, 1, width], `allocate_cache`'s keywords as [slots, Hk, ...]."""
        planes, rest = {}, {"k": keys[:, 0], "v": values[:, 0]}
        for name, (dtype, size) in plane_sizes(self.format, self.head_size, self.value_size).items():
            side, count = name[0], self.heads * size
            planes[name] = rest[side][:, :count].view(dtype).unflatten(1, (self.heads, -1))
            rest[side] = rest[side][:, count:]
        return planes
