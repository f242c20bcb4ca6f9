"""The four forward functions of flash-linear-attention's delta rules, with their signatures, for torch tensors.

They copy each state in and out, as those do. An engine calls `rapt.gated_delta_rule` on its pool.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

import rapt

# Keywords that change only how flash-linear-attention gets its result.
_HINTS = {
    "chunk_size",
    "cu_seqlens_cpu",
    "chunk_indices",
    "safe_gate",
    "disable_recompute",
    "use_graph",
    "max_num_seqs",
}


def _rows(x: Tensor, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    x = x if x.dtype in dtypes else x.to(dtypes[0])
    return x if x.stride(-1) == 1 else x.contiguous()


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor | None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns the output, and the final states or None."""
    if "transpose_state_layout" in others:
        if state_v_first:
            raise ValueError("transpose_state_layout is given with state_v_first, expected one of the two")
        warnings.warn("transpose_state_layout is now state_v_first", DeprecationWarning, stacklevel=2)
        state_v_first = others.pop("transpose_state_layout")
    for name in others.keys() - _HINTS:
        if others[name] is not None and others[name] is not False:
            raise NotImplementedError(f"{name} is given, which Rapt's delta rule does not have")
    if v.ndim != 4 or (cu_seqlens is not None and len(v) != 1):
        raise ValueError(f"v has shape {list(v.shape)}, expected [B, T, H, Dv], and with cu_seqlens a B of 1")
    count, heads, sizes = len(v) if cu_seqlens is None else len(cu_seqlens) - 1, v.shape[2], (q.shape[-1], v.shape[-1])
    if initial_state is None:
        states = v.new_zeros(count, heads, *(sizes[::-1] if state_v_first else sizes), dtype=torch.float32)
    elif len(initial_state) == count:
        states = initial_state.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    else:
        raise ValueError(f"initial_state has {len(initial_state)} states, expected one for each of {count} sequences")
    if beta is None:
        beta, use_beta_sigmoid_in_kernel = v.new_ones(v.shape[:3]), False
    if allow_neg_eigval and use_beta_sigmoid_in_kernel:
        beta, use_beta_sigmoid_in_kernel = 2 * beta.float().sigmoid(), False
    gates: dict[str, Any] = {}
    if use_gate_in_kernel and g is not None:
        gates = {
            "A_log": states.new_zeros(heads) if A_log is None else A_log.float().flatten(),
            "lower_bound": lower_bound,
        }
        gates["dt_bias"] = None if dt_bias is None else dt_bias.float().reshape(g.shape[2:])
    dtype = q.dtype if q.dtype == k.dtype == v.dtype else torch.float32
    inputs = [_rows(x, (dtype,)) for x in (q, k, v)]
    inputs += [x if x is None else _rows(x, (torch.float32, dtype)) for x in (g, beta)]  # type: ignore[misc]
    if cu_seqlens is not None:
        inputs = [x if x is None else x[0] for x in inputs]
    slots = torch.arange(count, device=v.device)
    out = rapt.gated_delta_rule(
        inputs[0], inputs[1], inputs[2], inputs[3], inputs[4], states.mT if state_v_first else states, slots, slots,
        cu_seqlens=cu_seqlens, scale=scale, normalize_qk=use_qk_l2norm_in_kernel,
        beta_sigmoid=use_beta_sigmoid_in_kernel, **gates,
    )  # fmt: skip
    return out.view(v.shape).to(v.dtype), states if output_final_state else None


chunk_kda = chunk_gated_delta_rule


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    *more: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    if g is not None and gk is not None:
        raise NotImplementedError("g is given with gk, expected one of the two")
    return chunk_gated_delta_rule(q, k, v, gk if g is None else g, beta, *more, gv=gv, **options)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    *more: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    return chunk_kda(q, k, v, g, beta, *more, A_log=A_log, dt_bias=dt_bias, **options)
