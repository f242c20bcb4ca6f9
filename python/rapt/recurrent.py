"""The operators over a pool of states. As in api.py, the C library does the checking."""

import ctypes
from typing import Any, SupportsFloat, SupportsIndex

from rapt import _abi
from rapt._arrays import MAX_SIZE, MAX_STATE_SIZE, Framework
from rapt._frameworks import framework_of
from rapt._native import OPERATORS
from rapt.api import _LEAST_EPS, _NORM_EPS, Provider, Tensor, _eps, _integer, _outputs, _provider, _real

__all__ = ["causal_conv", "gated_delta_rule", "lightning_attn", "mamba2", "recent_bytes", "settle_states"]


def _output(framework: Framework, like: Tensor, v: Tensor, out: Tensor, most: int = MAX_STATE_SIZE) -> Tensor:
    if out is not None:
        framework.require_writable("out", out)
        return out
    if type(v) is type(like):
        return framework.empty_output(v, v, most)
    return framework.empty(like, framework.legal(framework.shape(v), most))


def _pools(framework: Framework, state: Tensor, conv_state: Tensor, recent: Tensor) -> tuple[Tensor, Tensor]:
    """Those that a layer writes."""
    framework.require_writable("state", state)
    framework.require_writable(*(("conv_state", conv_state) if recent is None else ("recent", recent)))
    return state, conv_state if recent is None else None


def _is_second(name: str, value: object, first: object, second: object) -> bool:
    if not (value is None or isinstance(value, str)) or value not in (first, second):
        raise ValueError(f"{name} is {value!r:.80}, expected {first!r} or {second!r}")
    return value == second


def lightning_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slope: Tensor,
    state: Tensor,
    initial_state_indices: Tensor,
    final_state_indices: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    scale: SupportsFloat = 1.0,
    checkpoint_indices: Tensor | None = None,
    out: Tensor | None = None,
    provider: Provider = None,
) -> Tensor:
    """MiniMax lightning attention over a pool of states, [slots, H, Dk, Dv].

    q and k are [B, T, H, Dk] and v is [B, T, H, Dv]; with `cu_seqlens` they are packed. Request b starts from slot
    `initial_state_indices[b]` (-1: zeros) and leaves its state in slot `final_state_indices[b]` (-1: nowhere).
    `checkpoint_indices` has a slot or -1 for each token, for the state after it.
    """
    framework = framework_of("q", q)
    framework.require_writable("state", state)
    out, _ = _outputs(framework, q, v, out, None, False, MAX_STATE_SIZE)
    arguments = (q, k, v, out, slope, state, initial_state_indices, final_state_indices, cu_seqlens)
    framework.call(
        OPERATORS["lightning"], q, (_provider(provider), *arguments, _real("scale", scale), checkpoint_indices)
    )
    framework.mark((out, state), (q, k, v, slope))
    return out


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    state: Tensor,
    initial_state_indices: Tensor,
    final_state_indices: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    scale: SupportsFloat | None = None,
    normalize_qk: bool = False,
    beta_sigmoid: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: SupportsFloat | None = None,
    checkpoint_indices: Tensor | None = None,
    conv_weight: Tensor | None = None,
    conv_bias: Tensor | None = None,
    conv_state: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_gate: Tensor | None = None,
    norm_eps: SupportsFloat = _NORM_EPS,
    norm_activation: str = "silu",
    recent: Tensor | None = None,
    drafts: SupportsIndex = 0,
    provisional: Tensor | None = None,
    kept: Tensor | None = None,
    tree_mask: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    provider: Provider = None,
) -> Tensor:
    """Gated DeltaNet and KDA over a pool of states, which follows `lightning_attn`'s rules.

    q and k are [B, T, Hk, Dk], v is [B, T, H, Dv] and beta [B, T, H]. The log decay g is [B, T, H], or for KDA
    [B, T, H, Dk]; with `A_log` it is raw, and the call applies the model's activation. `conv_weight` adds the layer's
    convolution, and `norm_weight` its gated norm. With `recent`, a decode step seldom writes the state, and up to
    `drafts` + 1 tokens can be taken back by the next call's `kept`.
    """
    framework = framework_of("q", q)
    pools, out = _pools(framework, state, conv_state, recent), _output(framework, q, v, out)
    bound = 0.0 if lower_bound is None else _real("lower_bound", lower_bound)
    if lower_bound is not None and bound == 0:  # which in C stands for none
        raise ValueError(f"lower_bound is {lower_bound}, expected a negative number")
    arguments = (
        _provider(provider), q, k, v, out, g, beta, state, initial_state_indices, final_state_indices, cu_seqlens,
        None if scale is None else _real("scale", scale), bool(normalize_qk), bool(beta_sigmoid), A_log, dt_bias,
        bound, checkpoint_indices, conv_weight, conv_bias, conv_state, recent, _integer("drafts", drafts), provisional,
        kept, tree_mask, bool(batch_invariant), norm_weight, norm_gate, _eps(norm_eps),
        _is_second("norm_activation", norm_activation, "silu", "sigmoid"),
    )  # fmt: skip
    framework.call(OPERATORS["gated_delta_rule"], q, arguments)
    inputs = (q, k, v, g, beta, A_log, dt_bias, conv_weight, conv_bias, conv_state, norm_weight, norm_gate)
    framework.mark((out, *pools), inputs)
    return out


def _limits(dt_limit: Any) -> tuple[float, float]:
    if dt_limit is None:
        return 0.0, 0.0
    try:
        least, most = dt_limit
    except (TypeError, ValueError):
        raise TypeError(f"dt_limit is {dt_limit!r:.80}, expected a pair of numbers") from None
    return _real("dt_limit[0]", least), _real("dt_limit[1]", most) or _LEAST_EPS


def mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    state: Tensor,
    initial_state_indices: Tensor,
    final_state_indices: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: Any = None,
    cu_seqlens: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    conv_weight: Tensor | None = None,
    conv_bias: Tensor | None = None,
    conv_state: Tensor | None = None,
    recent: Tensor | None = None,
    drafts: SupportsIndex = 0,
    provisional: Tensor | None = None,
    kept: Tensor | None = None,
    tree_mask: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    provider: Provider = None,
) -> Tensor:
    """Mamba-2 over a pool of states, [slots, H, N, P], with `gated_delta_rule`'s convolution and `recent`.

    x is [batch, T, H, P], dt [batch, T, H], and B and C [batch, T, G, N]. A, D and `dt_bias` are [H].
    """
    framework = framework_of("x", x)
    pools, out = _pools(framework, state, conv_state, recent), _output(framework, x, x, out)
    arguments = (
        _provider(provider), x, dt, A, B, C, out, state, initial_state_indices, final_state_indices, cu_seqlens,
        checkpoint_indices, D, dt_bias, bool(dt_softplus), *_limits(dt_limit), conv_weight, conv_bias, conv_state,
        recent, _integer("drafts", drafts), provisional, kept, tree_mask, bool(batch_invariant),
    )  # fmt: skip
    framework.call(OPERATORS["mamba2"], x, arguments)
    framework.mark((out, *pools), (x, dt, A, B, C, D, dt_bias, conv_weight, conv_bias, conv_state))
    return out


def causal_conv(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    initial_state_indices: Tensor,
    final_state_indices: Tensor,
    *,
    bias: Tensor | None = None,
    activation: str | None = "silu",
    cu_seqlens: Tensor | None = None,
    checkpoint_indices: Tensor | None = None,
    out: Tensor | None = None,
    provider: Provider = None,
) -> Tensor:
    """A recurrent layer's convolution of x, [B, T, C] or packed, by `weight` [C, W].

    `state` is the pool of the last inputs, [slots, C, W - 1], which follows `lightning_attn`'s rules.
    """
    framework = framework_of("x", x)
    framework.require_writable("state", state)
    out = _output(framework, x, x, out, MAX_SIZE)
    arguments = (
        _provider(provider), x, weight, out, state, initial_state_indices, final_state_indices, cu_seqlens,
        checkpoint_indices, bias, _is_second("activation", activation, "silu", None),
    )  # fmt: skip
    framework.call(OPERATORS["causal_conv"], x, arguments)
    framework.mark((out, state), (x, weight, bias))
    return out


def recent_bytes(
    heads: SupportsIndex,
    key_heads: SupportsIndex,
    key_size: SupportsIndex,
    value_size: SupportsIndex,
    dtype: object,
    *,
    channel_gates: bool = False,
    conv_width: SupportsIndex = 0,
    drafts: SupportsIndex = 0,
) -> int:
    """The size of a slot of `recent`, for queries of `dtype`. A new pool is zeros."""
    given = dict(
        heads=heads, key_heads=key_heads, key_size=key_size, value_size=value_size, conv_width=conv_width, drafts=drafts
    )
    counts = {name: min(max(_integer(name, size), -(2**63)), 2**63 - 1) for name, size in given.items()}
    sizes = _abi.RecentSizes(
        ctypes.sizeof(_abi.RecentSizes), dtype=_abi.dtype_of(dtype), channel_gates=bool(channel_gates), **counts
    )
    result = ctypes.c_int64()
    _abi.raise_status(_abi.library.rapt_recent_bytes(ctypes.byref(sizes), ctypes.byref(result)))
    return result.value


def settle_states(
    state: Tensor,
    recent: Tensor,
    slots: Tensor,
    *,
    kept: Tensor | None = None,
    conv_state: Tensor | None = None,
    provider: Provider = None,
) -> None:
    """Fold the kept tokens of these slots (-1 is skipped) into `state`, and give `conv_state` their last inputs."""
    framework = framework_of("state", state)
    for name, pool in (("state", state), ("recent", recent), ("conv_state", conv_state)):
        framework.require_writable(name, pool)
    framework.call(OPERATORS["settle_states"], state, (_provider(provider), state, recent, slots, kept, conv_state))
    framework.mark((state, conv_state), (state,))
