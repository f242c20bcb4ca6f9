"""The delta rule, with the signatures of the three operators that vLLM calls for it on a CPU. It does not import vLLM.

Each request's state is updated in place, in a pool [slots, H, Dk, Dv].
"""

from typing import Any

from torch import Tensor

import rapt
from rapt.integrations.vllm.requests import Requests, drafts, prompts


def _advance(
    requests: Requests,
    A_log: Tensor,
    dt_bias: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    initial_state_source: Tensor,
    use_qk_l2norm_in_kernel: bool,
) -> Any:
    return requests.run(
        rapt.gated_delta_rule, [*(x.flatten(0, -3) for x in (q, k, v)), a, b], initial_state_source,
        normalize_qk=use_qk_l2norm_in_kernel, beta_sigmoid=True, A_log=A_log.float(), dt_bias=dt_bias.float(),
    )  # fmt: skip


def decode(*, initial_state_indices: Tensor, cu_seqlens: Tensor, **step: Any) -> Any:
    return _advance(Requests(initial_state_indices, initial_state_indices, cu_seqlens), **step)[:, None]


def verify(*, spec_state_indices: Tensor, num_accepted_tokens: Tensor, cu_seqlens: Tensor, **step: Any) -> Any:
    return _advance(drafts(len(step["a"]), cu_seqlens, spec_state_indices, num_accepted_tokens), **step)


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
    if head_first or not output_final_state:
        raise NotImplementedError("Rapt takes vLLM's delta rule with tokens first, and stores its final states")
    requests = prompts(query.shape[1], cu_seqlens, initial_state_indices, checkpoint_offsets, checkpoint_slots)
    tokens = [x[0] for x in (query, key, value, g, beta)]
    out = requests.run(rapt.gated_delta_rule, tokens, initial_state, normalize_qk=use_qk_l2norm_in_kernel)
    return out[None], initial_state
