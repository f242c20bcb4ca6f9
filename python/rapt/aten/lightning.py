"""Lightning attention, chunk by chunk. Requests of one length share their steps."""

import torch
from torch import Tensor

from rapt.aten.job import TILE_ELEMENTS, Job, groups_of

_CHUNK = 64


def _recur(job: Job, requests: Tensor, length: int, slopes: Tensor) -> None:
    outer, start, _, sources, destinations = requests.unbind(1)
    state = job.state.new_zeros(len(requests), *job.state.shape[1:], dtype=job.wide)
    loaded, stored = (sources >= 0).nonzero()[:, 0], (destinations >= 0).nonzero()[:, 0]
    if len(loaded):
        state[loaded.to(job.device)] = job.state[sources[loaded].to(job.device)].to(job.wide)
    outer, start = outer[:, None].to(job.device), start[:, None].to(job.device)
    lost = state.new_zeros(())  # what rounding took from the last change, as in Kahan's sum
    for first in range(0, length, _CHUNK):
        count = min(_CHUNK, length - first)
        i = job.arange(0, count)
        # [H, n] is the decay over n tokens, in float64 on the host because its error compounds.
        decay = (-slopes * torch.arange(count + 1, device="cpu")).exp().to(job.wide).to(job.device)
        q, k, v = (x[outer, start + first + i].to(job.wide).transpose(1, 2) for x in (job.q, job.k, job.v))
        within = (q @ k.mT * decay[:, (i[:, None] - i).abs()]).tril()
        out = (within @ v + q * decay[:, 1:, None] @ state) * job.scale
        job.out[outer, start + first + i] = out.transpose(1, 2).to(job.out.dtype)
        # A decay near 1 is applied as 1 + rest, since its rounding would add up over the chunks.
        is_slow = slopes * count < 0.5
        whole, rest = (
            x[..., None].to(job.wide).to(job.device)
            for x in ((-slopes * count * ~is_slow).exp(), (-slopes * count).expm1() * is_slow)
        )
        kept, change = state * whole, state * rest + (k * decay[:, :-1, None].flip(1)).mT @ v
        if first:
            change += lost * whole
        state = kept + change
        if first + count < length:
            lost = kept - state + change
    if len(stored):
        job.state[destinations[stored].to(job.device)] = state[stored.to(job.device)].to(job.state.dtype)


def run(job: Job) -> None:
    if not job.covered:
        job.out.zero_()
    _, heads, dim, dim_v = job.state.shape
    requests, slopes = (
        job.array("requests", job.request_count, 5),
        job.array("slopes", heads, 1, torch.float32).double(),
    )
    together = max(TILE_ELEMENTS // (heads * max(dim, _CHUNK) * max(dim_v, _CHUNK)), 1)
    for length, group in groups_of(requests[:, 2]):
        for some in group.split(together):
            _recur(job, requests[some], length, slopes)
