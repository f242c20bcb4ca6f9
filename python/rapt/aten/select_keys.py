"""Choosing keys: each tile's scores join the best so far."""

import math

import torch
from torch import Tensor

from rapt.aten import write_cache
from rapt.aten.job import TILE_ELEMENTS, Job

_KEYS = 4096


def _best(scores: Tensor, count: int) -> Tensor:
    """Their columns, in ascending order. NaN goes last in an ascending sort, and ties keep their order."""
    return (0 - scores).argsort(stable=True)[:, :count].sort().values


def _select(job: Job, q: Tensor, weights: Tensor, pages: Tensor, ends: Tensor, longest: int) -> Tensor:
    """A key that a query does not see scores NaN, and stands behind every key that it does."""
    scores, keys = q.new_empty(len(q), 0), ends.new_empty(len(q), 0)
    for first in range(0, longest, _KEYS):
        j = job.arange(first, min(first + _KEYS, longest))
        k = write_cache.read(job, False, pages[j // job.k.shape[1]], j % job.k.shape[1])[:, 0]
        tile = ((q @ k.T).relu() * weights[..., None]).sum(1).float()
        scores = torch.cat([scores, tile.masked_fill((j >= ends) | tile.isnan(), math.nan)], 1)
        keys = torch.cat([keys, torch.where(j < ends, j, -1)], 1)
        best = _best(scores, job.out.shape[-1])
        scores, keys = scores.gather(1, best), keys.gather(1, best)
    return keys


def run(job: Job) -> None:
    job.out.fill_(-1)
    spans, pages = job.array("spans", job.span_count, 8), job.array("pages", job.span_count, job.columns, torch.int32)
    step = max(TILE_ELEMENTS // (job.q.shape[2] * _KEYS), 1)
    for (_, outer, q_start, q_len, _, k_len, _, _), row in zip(
        spans.tolist(), pages.to(job.device).long(), strict=True
    ):
        for first in range(0, q_len, step):
            end = min(first + step, q_len)
            tokens, causal = slice(q_start + first, q_start + end), job.window_right == 0
            ends = k_len - causal * (q_len - 1 - job.arange(first, end)[:, None])
            q, weights = job.q[outer, tokens].to(job.wide), job.weights[outer, tokens]
            keys = _select(job, q, weights, row, ends, k_len - causal * (q_len - end))
            job.out[outer, tokens, 0, : keys.shape[1]] = keys
