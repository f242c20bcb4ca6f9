"""A whole recurrent layer's inputs and contenders."""

import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, normalize, rms_norm, silu, softplus

import rapt
from rapt.bench.delta import CHECKED_TOKENS, LOWER_BOUND, REMEMBERED_TOKENS
from rapt.bench.floors import Call, floors
from rapt.bench.inputs import require_close
from rapt.bench.workloads import LayerWorkload

WIDTH, EPS, KEPT_TOKENS, MAMBA_CHUNK = 4, 1e-6, 3, 128


class Inputs:
    """As the projections give them. Requests update their own slots, which are in shuffled order from 1 on, and the
    states lie as vLLM keeps them."""

    def __init__(self, workload: LayerWorkload, seed: int) -> None:
        self.workload = w = workload
        random = torch.Generator(w.device).manual_seed(seed)
        randn = functools.partial(torch.randn, device=w.device, generator=random)
        tokens, heads, dtype = (w.batch, w.tokens), w.heads[1], getattr(torch, w.dtype)
        self.x, self.weight = randn(*tokens, sum(w.widths), dtype=dtype), randn(sum(w.widths), WIDTH, dtype=dtype) / 2
        self.history = randn(w.batch + 1, WIDTH - 1, sum(w.widths), dtype=dtype).mT
        self.slots = 1 + torch.randperm(w.batch, dtype=torch.int32, device=w.device, generator=random)
        if w.rule == "conv":
            return
        gate = (heads, w.dim) if w.rule == "channel" else (heads,)
        self.g, self.dt_bias, self.A_log = randn(*tokens, *gate, dtype=dtype), randn(gate) - 3, randn(heads) / 2
        self.beta, self.z = randn(*tokens, heads, dtype=dtype), randn(*tokens, heads, w.dim_v, dtype=dtype)
        self.norm, self.skip = randn(w.dim_v, dtype=dtype), randn(heads)
        self.states = randn(w.batch + 1, heads, w.dim_v, w.dim, dtype=dtype if w.narrow_states else None).mT

    def parts(self, x: Tensor) -> list[Tensor]:
        """q, k and v. Mamba-2 has them the other way round."""
        w, order = self.workload, -1 if self.workload.rule == "mamba2" else 1
        pieces = x.split_with_sizes(w.widths[::order], -1)[::order]
        return [y.unflatten(-1, (-1, size)) for y, size in zip(pieces, (w.dim, w.dim, w.dim_v), strict=True)]

    def convolved(self, x: Tensor, history: Tensor) -> Tensor:
        weight = self.weight[:, None].to(x.dtype)
        return silu(conv1d(torch.cat([history.to(x.dtype), x.mT], -1), weight, groups=len(weight))).mT

    def log_decay(self, g: Tensor) -> Tensor:
        if self.workload.rule == "channel":
            return LOWER_BOUND * (self.A_log.exp()[:, None] * (g + self.dt_bias)).sigmoid()
        return -self.A_log.exp() * softplus(g + self.dt_bias)

    def normed(self, out: Tensor, z: Tensor) -> Tensor:
        gate = z.sigmoid() if self.workload.rule == "channel" else silu(z)
        return rms_norm(out, self.norm.shape, self.norm.to(out.dtype), EPS) * gate

    @functools.cached_property
    def exact(self) -> Tensor:
        """The last request's last tokens, by the recurrence in float64; of a tree, its first two."""
        w, slot = self.workload, self.slots[-1]
        tokens = slice(2) if w.tree else slice(-CHECKED_TOKENS - REMEMBERED_TOKENS * w.dim // 128, None)
        x = self.convolved(self.x[-1, tokens].double(), self.history[slot])
        if w.rule == "conv":
            return x[-CHECKED_TOKENS:]
        (q, k, v), g, state, rows = (
            self.parts(x.to(self.x.dtype).double()),
            self.g[-1, tokens].double(),
            self.states[slot].double(),
            [],
        )
        erases = w.rule != "mamba2"
        q, k = ((normalize(y, dim=-1) if erases else y).repeat_interleave(w.heads[1] // w.heads[0], 1) for y in (q, k))
        betas = self.beta[-1, tokens].double().sigmoid() if erases else softplus(g + self.dt_bias)
        for t, decay in enumerate(self.log_decay(g).exp().view(*v.shape[:2], -1, 1)):
            state = decay * state
            state = state + k[t, :, :, None] * betas[t, :, None, None] * (
                v[t, :, None] - erases * k[t, :, None] @ state
            )
            rows.append((q[t, :, None] @ state)[:, 0])
        out = torch.stack(rows)
        out = self.normed(out * w.dim**-0.5, self.z[-1, tokens].double()) if erases else out + self.skip[:, None] * v
        return out[-CHECKED_TOKENS:]

    def check(self, contender: str, out: Tensor) -> None:
        w = self.workload
        last = out.reshape(w.batch, w.tokens, -1)[-1, slice(2) if w.tree else slice(-CHECKED_TOKENS, None)]
        require_close(contender, w, "the last request", last, self.exact.flatten(1))


def _pools(x: Inputs, has_recent: bool) -> dict[str, Any]:
    w, pools = x.workload, {"state": x.states.clone(), "conv_state": x.history.clone()}
    if not has_recent:
        return pools
    size = rapt.recent_bytes(
        w.heads[1],
        w.heads[0],
        w.dim,
        w.dim_v,
        w.dtype,
        channel_gates=w.rule == "channel",
        conv_width=WIDTH,
        drafts=w.drafts,
    )
    pools["recent"] = x.x.new_zeros(w.batch + 1, size, dtype=torch.uint8)
    if not w.drafts:
        return pools
    masks = [1]
    for t in range(1, w.tokens):
        masks.append(1 << t | masks[(t - 1) // 2 if w.tree else t - 1])
    kept = max(mask for mask in masks if mask.bit_count() <= KEPT_TOKENS)
    trees = torch.tensor(masks, device=w.device).expand(w.batch, -1) if w.tree else None
    return pools | {"drafts": w.drafts, "kept": torch.full((w.batch,), kept, device=w.device), "tree_mask": trees}


def rapt_call(x: Inputs, provider: str | None, invariant: bool = False, has_recent: bool = True) -> Call | None:
    w = x.workload
    slots: dict[str, Any] = {"initial_state_indices": x.slots, "final_state_indices": x.slots}
    if w.rule == "conv":
        call = functools.partial(rapt.causal_conv, x.x, x.weight, x.history.clone(), **slots, provider=provider)
        return None if invariant else call
    if invariant and w.narrow_states:
        return None
    q, k, v = x.parts(x.x)
    options: dict[str, Any] = _pools(x, has_recent) | slots
    options |= {"conv_weight": x.weight, "dt_bias": x.dt_bias, "provider": provider}
    options["batch_invariant"] = invariant
    if w.rule == "mamba2":
        return functools.partial(rapt.mamba2, v, x.g, -x.A_log.exp(), k, q, D=x.skip, dt_softplus=True, **options)
    if w.rule == "channel":
        options |= {"lower_bound": LOWER_BOUND, "norm_activation": "sigmoid"}
    return functools.partial(
        rapt.gated_delta_rule, q, k, v, x.g, x.beta, normalize_qk=True, beta_sigmoid=True, A_log=x.A_log,
        norm_weight=x.norm, norm_gate=x.z, **options,
    )  # fmt: skip


def _transformers_mamba2(x: Inputs) -> Call:
    module = importlib.import_module("transformers.models.nemotron_h.modeling_nemotron_h")
    scan, history = inspect.unwrap(module.mamba2_chunk_scan), x.history[x.slots]
    options = {"D": x.skip, "dt_bias": x.dt_bias, "initial_states": x.states[x.slots].mT, "return_final_states": True}

    def call() -> Tensor:
        q, k, v = x.parts(x.convolved(x.x, history))
        out: Tensor = scan(v, x.g, -x.A_log.exp(), k, q, MAMBA_CHUNK, dt_softplus=True, **options)[0]
        return out

    return call


def _transformers(x: Inputs) -> Call | None:
    """Its torch code for Qwen3.5 or Nemotron-H, on states that are already gathered."""
    w = x.workload
    if w.rule == "mamba2" and w.tokens > 1 and not w.drafts:
        return _transformers_mamba2(x)
    if w.rule != "head" or w.drafts:
        return None
    module = importlib.import_module("transformers.models.qwen3_5.modeling_qwen3_5")
    rule = inspect.unwrap(getattr(module, f"torch_{'recurrent' if w.tokens == 1 else 'chunk'}_gated_delta_rule"))
    history, states = x.history[x.slots], x.states[x.slots].contiguous()

    def call() -> Tensor:
        q, k, v = x.parts(x.convolved(x.x, history))
        q, k = (y.repeat_interleave(w.heads[1] // w.heads[0], 2) for y in (q, k))
        options = {"initial_state": states, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        return x.normed(rule(q, k, v, x.log_decay(x.g), x.beta.sigmoid(), **options)[0], x.z)

    return call


def installed_peers(device: str) -> dict[str, Callable[[Inputs], Call | None]]:
    peers: dict[str, Callable[[Inputs], Call | None]] = {**floors(device)}
    if device == "cpu" and importlib.util.find_spec("transformers"):
        peers["torch"] = _transformers
    if device != "cpu" and importlib.util.find_spec("vllm"):
        from rapt.bench.vllm_layer import chain, replay

        peers |= {"vllm_chain": chain, "vllm_replay": replay}
    return peers
