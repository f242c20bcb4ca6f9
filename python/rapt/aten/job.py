"""A rapt_job, with torch's tensors."""

import ctypes
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rapt import _abi

TILE_ELEMENTS = 1 << 23  # of any temporary that a step makes


def view_among(tensors: list[Tensor], described: _abi.Tensor, device: torch.device) -> Tensor:
    """C describes views of the call's own tensors. Going back to those also serves devices without addresses."""
    dtype = getattr(torch, _abi.DTYPES[described.dtype])
    shape, strides = described.shape[: described.ndim], described.strides[: described.ndim]
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device)
    base = max(
        (x for x in tensors if x.data_ptr() == described.data and x.dtype == dtype),
        key=lambda x: x.untyped_storage().nbytes() - x.storage_offset() * x.itemsize,
    )
    return base.detach().as_strided(shape, strides)


class Job:
    """Has the fields of rapt_job. An absent tensor is None."""

    def __init__(self, raw: _abi.Job, tensors: list[Tensor], device: torch.device) -> None:
        self._raw, self._tensors, self.device = raw, tensors, device
        # A program may have let torch round the operands of float32 products, and these devices have float64.
        is_float32 = _abi.DTYPES[raw.needs.contents.dtype] == "float32" or self.needs("token_scales")
        exact = is_float32 and device.type in ("cpu", "cuda")
        self.wide = torch.float64 if exact else torch.float32

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._raw, name)
        if isinstance(value, _abi.Tensor):
            value = view_among(self._tensors, value, self.device) if value.dtype else None
        setattr(self, name, value)
        return value

    def needs(self, feature: str) -> bool:
        return bool(self._raw.needs.contents.features & _abi.FEATURES[feature])

    def array(self, name: str, rows: int, columns: int, dtype: torch.dtype = torch.int64) -> Tensor:
        """A copy of one of the host's arrays; a struct is a row."""
        copy = torch.empty(rows, columns, dtype=dtype, device="cpu")
        ctypes.memmove(copy.data_ptr(), getattr(self._raw, name), copy.nbytes)
        return copy

    def arange(self, first: int, end: int) -> Tensor:
        return torch.arange(first, end, device=self.device)


def groups_of(lengths: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each length, and the indices that have it."""
    for length in lengths.unique().tolist():
        yield length, (lengths == length).nonzero()[:, 0]
