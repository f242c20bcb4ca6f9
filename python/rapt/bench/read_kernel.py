"""The GPU's memory floor: a kernel that only reads."""

import torch
import triton
import triton.language as tl

BLOCK = 4096


@triton.jit  # type: ignore[untyped-decorator]
def _sum_blocks(data: tl.tensor, sums: tl.tensor, count: tl.int64, block: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN202
    at = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(data + at, mask=at < count, other=0.0)))


def read(data: torch.Tensor) -> torch.Tensor:
    sums = data.new_empty(triton.cdiv(len(data), BLOCK))
    _sum_blocks[(len(sums),)](data, sums, len(data), BLOCK, num_warps=8)
    return sums
