"""Lightning attention's inputs and contenders."""

import importlib
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

import rapt
from rapt.bench.floors import Call, floors
from rapt.bench.inputs import require_close
from rapt.bench.workloads import LightningWorkload

TORCH_CHUNK = 64


class Inputs:
    """Requests update their own slots, which are in shuffled order."""

    def __init__(self, workload: LightningWorkload, seed: int) -> None:
        self.workload = w = workload
        random = torch.Generator(w.device).manual_seed(seed)
        shape, dtype = (3, w.batch, w.tokens, w.heads, w.dim), getattr(torch, w.dtype)
        self.q, self.k, self.v = torch.randn(shape, dtype=dtype, device=w.device, generator=random)
        self.states = torch.randn(w.batch, w.heads, w.dim, w.dim, device=w.device, generator=random)
        self.slots = torch.randperm(w.batch, dtype=torch.int32, device=w.device, generator=random)
        self.slope = torch.exp2(-8 * torch.arange(1, w.heads + 1, device=w.device) / w.heads)

    def check(self, contender: str, out: Tensor) -> None:
        """Compares some tokens of the last request with the closed form in float64."""
        w = self.workload
        for t in {0, w.tokens // 3, w.tokens - 1}:
            q, k, v = self.q[-1, t].double(), self.k[-1, : t + 1].double(), self.v[-1, : t + 1].double()
            decay = torch.exp(-self.slope.double() * torch.arange(t + 1, -1, -1, device=w.device)[:, None])
            exact = torch.einsum("th,thv->hv", torch.einsum("hd,thd->th", q, k) * decay[1:], v)
            exact += torch.einsum("hd,hdv->hv", q * decay[0, :, None], self.states[-1].double())
            require_close(contender, w, f"token {t}", out[-1, t], exact)


def rapt_call(x: Inputs, provider: str | None) -> Call:
    pool = torch.empty_like(x.states).index_copy_(0, x.slots.long(), x.states)
    return lambda: rapt.lightning_attn(x.q, x.k, x.v, x.slope, pool, x.slots, x.slots, provider=provider)


def _torch_chunked(x: Inputs) -> Call:
    """In float32 whatever the type: that is torch's fastest on a processor without 16-bit products."""
    size = min(TORCH_CHUNK, x.workload.tokens)
    steps, slope = torch.arange(size + 1), x.slope[:, None, None]
    powers = torch.exp(-slope * steps[:, None])
    within = torch.exp(-slope * (steps[:size, None] - steps[:size]).clamp_min(0)).tril()

    def call() -> Tensor:
        state, outs = x.states, []
        for q, k, v in zip(*(t.transpose(1, 2).float().split(size, 2) for t in (x.q, x.k, x.v)), strict=True):
            n = q.shape[2]
            outs.append(((q @ k.mT) * within[:, :n, :n]) @ v + (q * powers[:, 1 : n + 1]) @ state)
            state = state * powers[:, n : n + 1] + (k * powers[:, :n].flip(1)).mT @ v
        return torch.cat(outs, 2).transpose(1, 2).to(x.q.dtype)

    return call


def _fla(x: Inputs) -> Call:
    """flash-linear-attention, on states that are already gathered."""
    module = importlib.import_module("fla.ops.simple_gla")
    function = module.fused_recurrent_simple_gla if x.workload.tokens == 1 else module.chunk_simple_gla
    options = {"g_gamma": -x.slope, "scale": 1.0, "initial_state": x.states, "output_final_state": True}
    return lambda: function(x.q, x.k, x.v, **options)[0]


def _scaling(x: Inputs) -> Call | None:
    """The floor of decode, which writes as much as it reads."""
    states = x.states.clone()
    return (lambda: states.mul_(0.999)) if x.workload.tokens == 1 else None


def installed_peers(device: str) -> dict[str, Callable[[Inputs], Call | None]]:
    peers: dict[str, Callable[[Inputs], Call | None]] = {**floors(device), "scaling": _scaling}
    if device == "cpu":
        peers["torch"] = _torch_chunked
    elif importlib.util.find_spec("fla"):
        peers["fla"] = _fla
    return peers
