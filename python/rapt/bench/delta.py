"""The gated delta rule's inputs and contenders."""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable

import torch
from torch import Tensor

import rapt
from rapt.bench.floors import Call, floors
from rapt.bench.inputs import require_close
from rapt.bench.workloads import DeltaWorkload

LOWER_BOUND = -5.0
CHECKED_TOKENS, REMEMBERED_TOKENS = 96, 4096  # the state has erased all but 1e-3 of anything older


class Inputs:
    """Raw gates and betas. Requests update their own slots, which are in shuffled order."""

    def __init__(self, workload: DeltaWorkload, seed: int) -> None:
        self.workload = w = workload
        random = torch.Generator(w.device).manual_seed(seed)
        randn = functools.partial(torch.randn, device=w.device, generator=random)
        tokens, heads, dtype = (w.batch, w.tokens), w.heads[1], getattr(torch, w.dtype)
        self.q, self.k = randn(2, *tokens, w.heads[0], w.dim, dtype=dtype)
        self.v, self.beta = randn(*tokens, heads, w.dim, dtype=dtype), randn(*tokens, heads, dtype=dtype)
        gate = (heads, w.dim) if w.gate == "channel" else (heads,)
        self.g, self.dt_bias, self.A_log = randn(*tokens, *gate, dtype=dtype), randn(gate) - 3, randn(heads) / 2
        self.lower_bound = LOWER_BOUND if w.gate == "channel" else None
        self.states = randn(w.batch, heads, w.dim, w.dim)
        self.slots = torch.randperm(w.batch, dtype=torch.int32, device=w.device, generator=random)

    def log_decay(self, g: Tensor) -> Tensor:
        if self.lower_bound:
            return self.lower_bound * (self.A_log.exp()[:, None] * (g + self.dt_bias)).sigmoid()
        return -self.A_log.exp() * torch.nn.functional.softplus(g + self.dt_bias)

    @functools.cached_property
    def exact(self) -> Tensor:
        """The last request's last tokens, by the recurrence in float64."""
        w = self.workload
        first = max(w.tokens - CHECKED_TOKENS - REMEMBERED_TOKENS * w.dim // 128, 0)
        q, k, v, g, beta = (x[-1, first:].double() for x in (self.q, self.k, self.v, self.g, self.beta))
        q, k = (torch.nn.functional.normalize(x, dim=-1).repeat_interleave(w.heads[1] // w.heads[0], 1) for x in (q, k))
        decay, state, rows = self.log_decay(g).exp().view(*v.shape[:2], -1, 1), self.states[-1].double(), []
        for t, rate in enumerate(beta.sigmoid()[..., None, None]):
            state = decay[t] * state
            state = state + k[t, :, :, None] * rate * (v[t, :, None] - k[t, :, None] @ state)
            rows.append((q[t, :, None] @ state)[:, 0] * w.dim**-0.5)
        return torch.stack(rows[-CHECKED_TOKENS:])

    def check(self, contender: str, out: Tensor) -> None:
        require_close(
            contender, self.workload, "the last tokens", out.view_as(self.v)[-1, -CHECKED_TOKENS:], self.exact
        )


def rapt_call(x: Inputs, provider: str | None) -> Call:
    w, checkpoints = x.workload, None
    pool = x.states.new_empty((1 + w.checkpoints) * w.batch, *x.states.shape[1:]).index_copy_(
        0, x.slots.long(), x.states
    )
    if w.checkpoints:  # the last at the last token, or if there is one alone, inside a chunk
        ends = (
            torch.arange(1, w.checkpoints + 1) * w.tokens // w.checkpoints
            if w.checkpoints > 1
            else [w.tokens * 3 // 5 + 1]
        )
        checkpoints = x.slots.new_full((w.batch, w.tokens), -1)
        checkpoints[:, [end - 1 for end in ends]] = torch.arange(w.batch, len(pool)).view(w.batch, -1).to(checkpoints)
    return functools.partial(
        rapt.gated_delta_rule, x.q, x.k, x.v, x.g, x.beta, pool.mT.contiguous().mT if w.transposed else pool, x.slots,
        x.slots if w.checkpoints < w.tokens else torch.full_like(x.slots, -1), normalize_qk=True, beta_sigmoid=True,
        A_log=x.A_log, dt_bias=x.dt_bias, lower_bound=x.lower_bound, checkpoint_indices=checkpoints, provider=provider,
    )  # fmt: skip


def _transformers(x: Inputs) -> Call:
    """Its torch code, given the gates ready."""
    model, ending = ("kimi_linear", "kimi_delta_attention") if x.lower_bound else ("qwen3_5", "gated_delta_rule")
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    name = f"{'torch_' * (not x.lower_bound)}{'recurrent' if x.workload.tokens == 1 else 'chunk'}_{ending}"
    q, k = (t.repeat_interleave(x.v.shape[2] // t.shape[2], 2) for t in (x.q, x.k))
    function, gates = inspect.unwrap(getattr(module, name)), (x.log_decay(x.g), x.beta.sigmoid())
    options = {"initial_state": x.states, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return lambda: function(q, k, x.v, *gates, **options)[0]


def _fla(x: Inputs) -> Call:
    """flash-linear-attention, on states that are already gathered."""
    rule = "kda" if x.lower_bound else "gated_delta_rule"
    module = importlib.import_module(f"fla.ops.{rule}")
    function = getattr(module, f"{'fused_recurrent' if x.workload.tokens == 1 else 'chunk'}_{rule}")
    options = {"A_log": x.A_log, "dt_bias": x.dt_bias.flatten(), "initial_state": x.states, "output_final_state": True}
    flags = dict.fromkeys((f"use_{name}_in_kernel" for name in ("qk_l2norm", "gate", "beta_sigmoid")), True)
    bound = {"lower_bound": x.lower_bound, "safe_gate": True} if x.lower_bound else {}
    return lambda: function(x.q, x.k, x.v, g=x.g, beta=x.beta, **options, **flags, **bound)[0]


def flashinfer_rule(states: Tensor, tokens: int) -> Callable[..., Tensor]:
    """Takes packed q, k and v, with the decays and betas in float32. The states are already gathered."""
    rule, before = importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule, states.mT.contiguous()
    offsets = torch.arange(len(states) + 1, dtype=torch.int32, device=states.device) * tokens
    options = {"initial_state": before, "output_state": torch.empty_like(before), "output_final_state": True}
    return lambda *inputs: rule(*inputs, cu_seqlens=offsets, backend="flashinfer", **options)[0]


def _flashinfer(x: Inputs) -> Call | None:
    """Its norms and gates are not timed."""
    w = x.workload
    if x.lower_bound or w.tokens == 1 or w.dim != 128 or w.dtype == "float32":
        return None
    q, k = (torch.nn.functional.normalize(y.float(), dim=-1).to(y.dtype) for y in (x.q, x.k))
    inputs = [y.flatten(0, 1) for y in (q, k, x.v, x.log_decay(x.g).exp(), x.beta.float().sigmoid())]
    return functools.partial(flashinfer_rule(x.states, w.tokens), *inputs)


@functools.cache
def _has_flashkda() -> bool:
    try:
        importlib.import_module("vllm._flashkda_C")
    except ImportError:
        return False
    return True


def _flashkda(x: Inputs) -> Call | None:
    """As vLLM ships it, on states that are already gathered."""
    w, ops = x.workload, torch.ops._flashkda_C
    if not x.lower_bound or w.tokens == 1 or (w.dim, w.dtype, w.heads[0]) != (128, "bfloat16", w.heads[1]):
        return None
    inputs = [t.flatten(0, 1)[None] for t in (x.q, x.k, x.v, x.g, x.beta)]
    out, states = torch.empty_like(inputs[2]), x.states.mT.contiguous()
    workspace = out.new_empty(ops.get_workspace_size(w.batch * w.tokens, w.heads[1], w.batch), dtype=torch.uint8)
    offsets = torch.arange(w.batch + 1, dtype=torch.int32, device=w.device) * w.tokens
    arguments = (
        w.dim**-0.5,
        out,
        workspace,
        x.A_log,
        x.dt_bias,
        x.lower_bound,
        offsets,
        states,
        torch.empty_like(states),
    )

    def call() -> Tensor:
        ops.fwd(*inputs, *arguments)
        return out

    return call


def _scaling(x: Inputs) -> Call | None:
    """The floor of decode, which writes as much as it reads."""
    return functools.partial(x.states.clone().mul_, 0.999) if x.workload.tokens == 1 else None


def installed_peers(device: str) -> dict[str, Callable[[Inputs], Call | None]]:
    peers: dict[str, Callable[[Inputs], Call | None]] = {}
    if device == "cpu" and importlib.util.find_spec("transformers"):
        peers["torch"] = _transformers
    if device != "cpu" and importlib.util.find_spec("fla"):
        peers["fla"] = _fla
    if device != "cpu" and importlib.util.find_spec("flashinfer"):
        peers["flashinfer"] = _flashinfer
    if device != "cpu" and _has_flashkda():
        peers["flashkda"] = _flashkda
    plain = {name: functools.partial(_without_checkpoints, peer) for name, peer in peers.items()}
    return {**floors(device), "scaling": _scaling, **plain}


def _without_checkpoints(peer: Callable[[Inputs], Call | None], x: Inputs) -> Call | None:
    return None if x.workload.checkpoints else peer(x)
