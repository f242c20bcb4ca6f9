"""Merging two results."""

import math

import torch

from rapt.aten.job import Job


def run(job: Job) -> None:
    if not job.out.numel():
        return
    lses = torch.stack([job.lse_a, job.lse_b])
    empty = lses.isinf()
    lses = lses.masked_fill(empty, -math.inf)
    parts = torch.stack([job.out_a, job.out_b]).float() * lses.softmax(0)[..., None]
    job.out.copy_(parts.masked_fill(empty[..., None], 0).sum(0))
    job.lse.copy_(lses.logsumexp(0))
