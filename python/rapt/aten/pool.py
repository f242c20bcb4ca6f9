"""What the recurrent operators share: requests of one length take their chunks together."""

import functools
import itertools
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from rapt.aten.job import TILE_ELEMENTS, Job, groups_of

# Gives a chunk's rows of a tensor, as [request, head, token, ...].
Take: TypeAlias = Callable[[Tensor], Tensor]
# From those, their count and the state, to the unscaled output and (whole, change): the state becomes whole * state +
# change. A decay near 1 is a whole of 1 and a part of the change, since its rounding would add up over the chunks.
Step: TypeAlias = Callable[[Take, int, Tensor], tuple[Tensor, Tensor, Tensor]]


def split_decay(log: Tensor) -> tuple[Tensor, Tensor]:
    """Its whole and its rest."""
    is_slow = log > -0.5
    return log.exp().masked_fill(is_slow, 1), log.expm1().masked_fill(~is_slow, 0)


def _take(job: Job, rows: tuple[Tensor, Tensor], x: Tensor) -> Tensor:
    return x[rows].to(job.wide).transpose(1, 2)


def _store(job: Job, state: Tensor, slots: Tensor) -> None:
    stored = (slots >= 0).nonzero()[:, 0]
    if len(stored):
        job.state[slots[stored].long().to(job.device)] = state[stored.to(job.device)].to(job.state.dtype)


def _recur(job: Job, requests: Tensor, checkpoints: Tensor, chunk: int, step: Step) -> None:
    """`checkpoints` is [request, token]."""
    outer, start, _, sources, destinations = requests.unbind(1)
    state = job.state.new_zeros(len(requests), *job.state.shape[1:], dtype=job.wide)
    loaded, length = (sources >= 0).nonzero()[:, 0], checkpoints.shape[1]
    if len(loaded):
        state[loaded.to(job.device)] = job.state[sources[loaded].to(job.device)].to(job.wide)
    outer, start = outer[:, None].to(job.device), start[:, None].to(job.device)
    cuts = sorted({*range(0, length, chunk), length, *((checkpoints >= 0).any(0).nonzero()[:, 0] + 1).tolist()})
    lost = state.new_zeros(())  # what rounding took from the last change, as in Kahan's sum
    for first, end in itertools.pairwise(cuts):
        rows = (outer, start + job.arange(first, end))
        out, whole, change = step(functools.partial(_take, job, rows), end - first, state)
        job.out[rows] = (out * job.scale).transpose(1, 2).to(job.out.dtype)
        kept = state * whole
        if first:
            change += lost * whole
        state = kept + change
        if end < length:
            lost = kept - state + change
        _store(job, state, checkpoints[:, end - 1])
    _store(job, state, destinations)


def run_requests(job: Job, chunk: int, step: Step, head_elements: int = 0) -> None:
    """`head_elements` is the size of a step's largest temporary for one request and head, if that is no matrix."""
    if not job.covered:
        job.out.zero_()
    _, heads, dim, dim_v = job.state.shape
    requests = job.array("requests", job.request_count, 5)
    batch, tokens = job.out.shape[:2]
    slots = job.array("checkpoints", batch, tokens, torch.int32) if job.needs("checkpoints") else None
    together = max(TILE_ELEMENTS // (heads * max(max(dim, chunk) * max(dim_v, chunk), head_elements)), 1)
    for length, group in groups_of(requests[:, 2]):
        for some in (requests[indices] for indices in group.split(together)):
            tokens = some[:, 1:2] + torch.arange(length, device="cpu")
            _recur(job, some, torch.full_like(tokens, -1) if slots is None else slots[some[:, :1], tokens], chunk, step)
