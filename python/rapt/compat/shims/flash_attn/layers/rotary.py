"""Rotary embedding on its own, in torch operators. It computes in fp32 and rounds once."""

import torch
from torch import Tensor


def _positions(x: Tensor, offsets: Tensor | int, cu_seqlens: Tensor | None) -> Tensor:
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return tokens + (offsets[:, None] if isinstance(offsets, Tensor) and offsets.ndim else offsets)
    sequences = torch.bucketize(tokens, cu_seqlens[1:-1], right=True)
    return (
        tokens
        - cu_seqlens[sequences]
        + (offsets[sequences] if isinstance(offsets, Tensor) and offsets.ndim else offsets)
    )


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Tensor | int = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """x is [B, L, H, D], or with `cu_seqlens` [total, H, D]. A token whose position is outside the tables is NaN."""
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(f"x has shape {list(x.shape)}, expected [B, L, H, D], or with cu_seqlens [total, H, D]")
    if cos.ndim != 2 or cos.shape != sin.shape or not len(cos) or 2 * cos.shape[1] > x.shape[-1]:
        shapes = f"cos has shape {list(cos.shape)} and sin {list(sin.shape)}"
        raise ValueError(f"{shapes}, expected [positions, R/2] for both, with R at most {x.shape[-1]}")
    count, pairs = cos.shape
    if cu_seqlens is None and isinstance(seqlen_offsets, int) and not 0 <= seqlen_offsets <= count - x.shape[1]:
        raise ValueError(f"x has {x.shape[1]} tokens from position {seqlen_offsets}, and cos has {count} positions")
    positions = _positions(x, seqlen_offsets, cu_seqlens)
    known = positions.clamp(0, count - 1)
    cos = cos[known].float().masked_fill((known != positions)[..., None], torch.nan).unsqueeze(-2)
    sin = sin[known].float().unsqueeze(-2)
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    a, b = x[..., first].to(torch.float32, copy=True), x[..., second].to(torch.float32, copy=True)
    out = x if inplace else x.clone()
    out[..., first], out[..., second] = a * cos - b * sin, a * sin + b * cos
    return out


apply_rotary_emb_func = apply_rotary_emb
