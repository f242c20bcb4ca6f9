"""Attention over a context that is spread across the ranks of a torch.distributed group. Every rank makes the call."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import rapt
from rapt._frameworks import framework_of
from rapt.api import _outputs


def _refuse_positions(q: Tensor, options: dict[str, Any]) -> None:
    given = [
        name
        for name in ("alibi_slopes", "tree_mask", "rotary_cos", "key_indices", "bias")
        if options.get(name) is not None
    ]
    if max(options.get("window_size", (-1, -1))) >= 0:
        given.append("window_size")
    if options.get("attention_chunk"):
        given.append("attention_chunk")
    longest = q.shape[1] if q.ndim == 4 else options.get("max_seqlen_q") or len(q)
    if options.get("causal") and longest > 1:
        given.append("causal, with more than one query,")
    if given:
        raise NotImplementedError(f"{given[0]} needs the keys' positions in the whole context, which no rank knows")


def _merged(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    """In order, and in fp32."""
    joined, joined_lse = outs[0].float(), lses[0]
    for part, part_lse in zip(outs[1:], lses[1:], strict=True):
        joined, joined_lse = rapt.merge_states(joined, joined_lse, part.float(), part_lse)
    return joined, joined_lse


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    sinks: Tensor | None = None,
    return_softmax_lse: bool = False,
    **options: Any,
) -> Any:
    """Every rank gives the same q and its own share of the keys, and gets the same result.

    Only the rank that is to store new tokens gives `k` and `v`. The options are those of the local function.
    """
    _refuse_positions(q, options)
    out, lse = _outputs(framework_of("q", q), q, v_cache, None, None, True)
    try:
        out, lse = rapt.flash_attn_with_kvcache(
            q, k_cache, v_cache, k, v, sinks=sinks if dist.get_rank(group) == 0 else None, return_softmax_lse=True,
            out=out, softmax_lse=lse, **options,
        )  # fmt: skip
    except Exception:
        out.fill_(math.nan), lse.fill_(math.nan)  # the other ranks get NaN, and are not left waiting
        raise
    finally:
        outs, lses = ([torch.empty_like(x) for _ in range(dist.get_world_size(group))] for x in (out, lse))
        dist.all_gather(outs, out, group)
        dist.all_gather(lses, lse, group)
    joined, joined_lse = _merged(outs, lses)
    # Through copy_, the results keep the local call's refusal of a backward pass.
    return (out.copy_(joined), lse.copy_(joined_lse)) if return_softmax_lse else out.copy_(joined)


def lightning_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slope: Tensor,
    state: Tensor | None = None,
    *,
    group: dist.ProcessGroup | None = None,
    cu_seqlens: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Rank r has each request's tokens that follow those of rank r - 1. Rank 0 starts from `state`, or from zeros.

    Returns this rank's output and the state after its tokens, [B, H, Dk, Dv] in fp32.
    """
    rank, requests = dist.get_rank(group), len(q) if cu_seqlens is None else len(cu_seqlens) - 1
    pool = q.new_zeros(requests, *k.shape[-2:], v.shape[-1], dtype=torch.float32)
    slots = torch.arange(requests, device=q.device)
    if rank > 0:
        dist.recv(pool, group=group, group_src=rank - 1)
    try:
        if rank == 0 and state is not None:
            if state.shape != pool.shape:
                raise ValueError(f"state has shape {list(state.shape)}, expected {list(pool.shape)}")
            pool.copy_(state)
        return rapt.lightning_attn(q, k, v, slope, pool, slots, slots, cu_seqlens=cu_seqlens, **options), pool
    except Exception:
        pool.fill_(math.nan)
        raise
    finally:
        if rank + 1 < dist.get_world_size(group):
            dist.send(pool, group=group, group_dst=rank + 1)
