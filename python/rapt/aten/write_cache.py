"""Writing to the cache, and reading it back."""

import torch
from torch import Tensor

from rapt.aten.job import Job

_FP8_MAX = 448


def rope(job: Job, x: Tensor, positions: Tensor) -> Tensor:
    """Rotary embedding of [..., heads, D], in float32."""
    cos, sin = (table[positions].float().unsqueeze(-2) for table in (job.rotary_cos, job.rotary_sin))
    pairs, rotated = cos.shape[-1], x.to(torch.float32, copy=True)
    if job.rotary_interleaved:
        a, b = rotated[..., 0 : 2 * pairs : 2], rotated[..., 1 : 2 * pairs : 2]
    else:
        a, b = rotated[..., :pairs], rotated[..., pairs : 2 * pairs]
    a[...], b[...] = a * cos - b * sin, a * sin + b * cos
    return rotated


def _indexable(cache: Tensor) -> Tensor:
    """Not every device can index FP8."""
    return cache.view(torch.uint8) if cache.itemsize == 1 else cache


def read(job: Job, cache: Tensor, pages: Tensor, slots: Tensor) -> Tensor:
    return _indexable(cache)[pages, slots].view(cache.dtype).to(job.wide)


def run(job: Job) -> None:
    if not job.move_count:
        return
    moves = job.array("moves", job.move_count, 7)
    counts = moves[:, 2]
    ahead = torch.arange(int(counts.sum()), device="cpu") - (counts.cumsum(0) - counts).repeat_interleave(counts)
    tokens = moves.repeat_interleave(counts, 0)
    tokens[:, [1, 4, 5]] += ahead[:, None]
    outer, token, _, page, slot, position, sequence = tokens.to(job.device).unbind(1)
    for cache, new, descale in ((job.k, job.new_k, job.k_descale), (job.v, job.new_v, job.v_descale)):
        if new is None:
            continue
        rows = new[outer, token]
        if cache is job.k and job.rotary_cos is not None:
            rows = rope(job, rows, position)
        if cache.itemsize == 1:
            rows = (rows.float() / (1 if descale is None else descale[sequence, :, None])).clamp(-_FP8_MAX, _FP8_MAX)
        _indexable(cache)[page, slot] = _indexable(rows.to(cache.dtype))
