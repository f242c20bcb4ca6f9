"""The delta rule, with the signatures of the three operators that vLLM calls for it on a CPU. It does not import vLLM.

Each request's state is updated in place, in a pool [slots, H, Dk, Dv].
"""

from typing import Any

import torch
from torch import Tensor

import rapt


def _advance(
    A_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state_source: Tensor,
    cu_seqlens: Tensor,
    use_qk_l2norm_in_kernel: bool,
    **slots: Any,
) -> Any:
    q, k, v = (x.flatten(0, -3) for x in (q, k, v))
    return rapt.gated_delta_rule(
        q, k, v, a, b, initial_state_source, cu_seqlens=cu_seqlens, normalize_qk=use_qk_l2norm_in_kernel,
        beta_sigmoid=True, A_log=A_log.float(), dt_bias=dt_bias.float(), **slots,
    )  # fmt: skip


def decode(*, initial_state_indices: Tensor, **step: Any) -> Any:
    slots = initial_state_indices
    return _advance(**step, initial_state_indices=slots, final_state_indices=slots)[:, None]


def verify(*, spec_state_indices: Tensor, num_accepted_tokens: Tensor, **step: Any) -> Any:
    """A request resumes from its last accepted token's slot, and stores the state after its t-th in column t."""
    sources = spec_state_indices.gather(1, num_accepted_tokens[:, None].long() - 1)[:, 0]
    is_token = torch.arange(spec_state_indices.shape[1]) < step["cu_seqlens"].diff()[:, None]
    return _advance(
        **step, initial_state_indices=sources, final_state_indices=torch.full_like(sources, -1),
        checkpoint_indices=spec_state_indices[is_token],
    )  # fmt: skip


def prefill(
    *,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    output_final_state: bool,
    cu_seqlens: Tensor,
    head_first: bool,
    use_qk_l2norm_in_kernel: bool,
    initial_state_indices: Tensor,
    checkpoint_offsets: Tensor | None = None,
    checkpoint_slots: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """A request with an offset also stores its state after that many tokens, for the prefix cache."""
    if head_first or not output_final_state:
        raise NotImplementedError("Rapt takes vLLM's delta rule with tokens first, and stores its final states")
    checkpoints = None
    if checkpoint_offsets is not None and checkpoint_slots is not None:
        checkpoints, has_one = checkpoint_slots.new_full(query.shape[1:2], -1), checkpoint_offsets > 0
        checkpoints[(cu_seqlens[:-1] + checkpoint_offsets - 1)[has_one]] = checkpoint_slots[has_one]
    out = rapt.gated_delta_rule(
        query[0], key[0], value[0], g[0], beta[0], initial_state, initial_state_indices, initial_state_indices,
        cu_seqlens=cu_seqlens, normalize_qk=use_qk_l2norm_in_kernel, checkpoint_indices=checkpoints,
    )  # fmt: skip
    return out[None], initial_state
