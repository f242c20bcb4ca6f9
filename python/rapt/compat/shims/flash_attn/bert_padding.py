"""Between a padded batch, [B, L, ...], and its packed tokens."""

import torch
from torch import Tensor


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input[indices]


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    return torch.unflatten(index_put_first_axis(hidden_states, indices, batch * seqlen), 0, (batch, seqlen))


def _pack(padded: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if kept.shape != padded.shape[:2]:
        raise ValueError(f"the mask has shape {list(kept.shape)}, expected {list(padded.shape[:2])}")
    indices = kept.flatten().nonzero()[:, 0]
    offsets = torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return padded.flatten(0, 1)[indices], indices, offsets, max(lengths.tolist(), default=0)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Gives the tokens in either mask, their indices, cu_seqlens, the longest length, and the used lengths."""
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    return *_pack(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """A row of the second argument lists the lengths of that row's sequences, and then zeros."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _pack(hidden_states, kept, lengths[lengths != 0])
