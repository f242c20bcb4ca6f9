"""Turns a mask, [B, Lq, Lk], into sequences for one call of Rapt, or finds that it cannot.

Each query must see one unbroken range of keys, once the keys that no query of its row sees are left out. Neighbouring
queries whose ranges follow a causal mask, a window or no mask then form a run, which is a sequence of its own.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

QUERIES_AT_ONCE = 1024  # bounds the temporaries


@dataclass(frozen=True)
class Runs:
    offsets: Tensor  # of the runs' queries, through the whole batch
    rows: Tensor
    begins: Tensor  # of the keys that any query of the run sees
    ends: Tensor
    longest: int
    causal: bool
    window: int  # 0: none
    key_order: Tensor | None  # [B, Lk]; the ranges count keys in this order
    blind: Tensor | None  # [B, Lq], if some queries see no key


def _ranges(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each query: its first key, its number of keys, and whether there is a gap between them."""
    parts = []
    for block in mask.split(QUERIES_AT_ONCE, 1):
        seen = block.to(torch.uint8)
        first, count = seen.argmax(-1), seen.sum(-1, dtype=torch.int32)
        span = seen.shape[-1] - seen.flip(-1).argmax(-1) - first
        parts.append(torch.stack([first, count, (count > 0) & (count != span)]))
    first, count, has_gap = torch.cat(parts, -1)
    return first, count, has_gap


def _starts(begins: Tensor, ends: Tensor) -> tuple[Tensor, bool, int]:
    """Which queries start a run, under the kind of mask that needs the fewest."""
    counts, begin_step, end_step = ends - begins, begins.diff(), ends.diff()
    widest, same = counts.max(), (begin_step == 0) & (end_step == 0)
    slides = (begin_step == 1) & (end_step == 1) & (counts[:, 1:] == widest)
    grows = ((begin_step == 0) & (end_step == 1)) | (same & (counts[:, 1:] == 0))
    causal = bool((slides | grows).sum() >= same.sum())
    starts = torch.nn.functional.pad(~(slides | grows) if causal else ~same, (1, 0), value=True)
    return starts, causal, int(widest) if causal and slides.any() else 0


def runs_of(mask: Tensor) -> Runs | None:
    batch, queries, _ = mask.shape
    if queries > 1 and torch.compiler.is_compiling():
        return None
    first, count, has_gap = _ranges(mask)
    key_order = None
    # A compiled decode step cannot look at the mask's values, and with one query any mask can be put in order.
    traced_decode = queries == 1 and torch.compiler.is_compiling()
    if traced_decode or has_gap.any():
        key_order = (~mask.any(1)).to(torch.uint8).argsort(stable=True)
        first, count, has_gap = _ranges(mask.gather(2, key_order[:, None].expand_as(mask)))
        if not traced_decode and has_gap.any():
            return None
    end, blind = first + count, None if traced_decode or count.all() else count == 0
    if queries == 1:
        offsets = torch.arange(batch + 1, device=mask.device)
        return Runs(offsets, offsets[:-1].clone(), first[:, 0], end[:, 0], 1, False, 0, key_order, blind)
    starts, causal, window = _starts(first, end)
    offsets = torch.nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=batch * queries)
    begins, ends = first.flatten()[offsets[:-1]], end.flatten()[offsets[1:] - 1]
    return Runs(
        offsets, offsets[:-1] // queries, begins, ends, int(offsets.diff().max()), causal, window, key_order, blind
    )
