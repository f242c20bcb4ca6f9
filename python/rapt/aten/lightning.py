"""Lightning attention, chunk by chunk."""

import torch
from torch import Tensor

from rapt.aten.job import Job
from rapt.aten.pool import Take, run_requests, split_decay

_CHUNK = 64


def run(job: Job) -> None:
    slopes = job.array("slopes", job.state.shape[1], 1, torch.float32).double()

    def step(take: Take, count: int, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        i = job.arange(0, count)
        # [H, n] is the decay over n tokens, in float64 on the host because its error compounds.
        decay = (-slopes * torch.arange(count + 1, device="cpu")).exp().to(job.wide).to(job.device)
        whole, rest = (x[..., None].to(job.wide).to(job.device) for x in split_decay(-slopes * count))
        q, k, v = take(job.q), take(job.k), take(job.v)
        within = (q @ k.mT * decay[:, (i[:, None] - i).abs()]).tril()
        out = within @ v + q * decay[:, 1:, None] @ state
        return out, whole, state * rest + (k * decay[:, :-1, None].flip(1)).mT @ v

    run_requests(job, _CHUNK, step)
