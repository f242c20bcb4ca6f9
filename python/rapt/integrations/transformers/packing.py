"""Sequences that are packed into one row, where a model's masks are not enough to keep them apart.

Recurrences and convolutions have no mask. Rapt's layers get the keyword `rapt_starts`, which is true at each token that
begins another sequence, and a model with other such layers refuses. Some models do not show `position_ids` to their
masks, so attention gets the `rapt_offsets` that the positions stand for, and an indexer gets them as `cu_seq_lens_q`.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rapt.integrations.transformers.attention import NAME


def _starts_of(given: dict[str, Any]) -> Tensor | None:
    """[B, T]. As in Transformers' masks, positions count only where there is neither a mask nor a cache."""
    tokens = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
    offsets, positions = given.get("cu_seq_lens_q"), given.get("position_ids")
    if tokens is None or tokens.shape[1] < 2:
        return None
    if offsets is not None:
        indices = torch.arange(len(tokens) * tokens.shape[1], device=offsets.device).view(tokens.shape[:2])
        steps = torch.bucketize(indices, offsets, right=True).diff() != 0
    elif positions is None or any(
        given.get(name) is not None for name in ("attention_mask", "cache", "past_key_values")
    ):
        return None
    else:
        if positions.ndim == 3 and len(positions) != 4:  # multimodal positions begin with those of the text, if any
            return None
        steps = (positions[0] if positions.ndim == 3 else positions).diff() != 1
    starts = torch.nn.functional.pad(steps, (1, 0)).expand(tokens.shape[:2])
    return starts if torch.compiler.is_compiling() or starts.any() else None


def _offsets(model: Any, starts: Tensor) -> dict[str, Any]:
    lengths = numbered(starts).flatten().bincount()
    offsets, longest = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max())
    if not model.rapt_has_indexer:
        return {"rapt_offsets": offsets}
    if len(starts) > 1:
        raise NotImplementedError(f"{len(starts)} rows are packed, and a sparse model's indexer takes only one")
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": longest, "max_length_k": longest}


def _pack(model: Any, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    given, may_be_unpacked = (
        dict(zip(model.rapt_parameters, args, strict=False)) | keywords,
        torch.compiler.is_compiling(),
    )
    has_offsets, may_cache = given.get("cu_seq_lens_q") is not None, given.get("use_cache") is not False
    is_left_to_masks = not (model.rapt_mixes or model.rapt_has_indexer) and (
        has_offsets or may_cache or may_be_unpacked
    )
    if model.config._attn_implementation != NAME or is_left_to_masks or (starts := _starts_of(given)) is None:
        return None
    # Only positions that start again from 0 are surely packed.
    restarts = not has_offsets and not may_be_unpacked and (starts & (given["position_ids"] == 0)).any()
    if may_cache and not has_offsets and not restarts:
        return None
    if model.rapt_leak and not may_be_unpacked and given.get("seq_idx") is None:
        raise NotImplementedError(
            f"the batch is packed, and {model.rapt_leak} would carry one sequence into the next; pad the batch instead"
        )
    if restarts:  # with a cache the masks would not look at the positions
        keywords = keywords | _offsets(model, starts) | ({"use_cache": False} if may_cache else {})
    return args, (keywords | {"rapt_starts": starts}) if model.rapt_mixes else keywords


def _mixers(module: Any) -> Any:
    """The layers that convolve or recur over tokens, outside any model within this one."""
    for child in module.children():
        if isinstance(child, PreTrainedModel):
            continue
        if hasattr(child, "rapt_config") or any(isinstance(x, torch.nn.Conv1d) for x in child.children()):
            yield child
        else:
            yield from _mixers(child)


def _refuse_early(model: Any, args: Any, keywords: dict[str, Any]) -> None:
    """A model around a text model may make the masks and the cache itself, after which packing no longer shows."""
    given = dict(zip(model.rapt_parameters, args, strict=False)) | keywords
    for inner in model.children():
        if getattr(inner, "rapt_leak", None):
            _pack(inner, (), given)


def keep_sequences_apart(model: Any) -> None:
    parameters, mixers = list(inspect.signature(model.forward).parameters), list(_mixers(model))
    if hasattr(model, "rapt_parameters"):
        return
    if not {"position_ids", "use_cache", "kwargs"} <= set(parameters) or not (mixers or hasattr(model, "layers")):
        if any(getattr(inner, "rapt_leak", None) for inner in model.children()):
            model.rapt_parameters = parameters
            model.register_forward_pre_hook(_refuse_early, with_kwargs=True)
        return
    model.rapt_parameters, model.rapt_mixes = parameters, bool(mixers)
    model.rapt_has_indexer = any(getattr(layer, "indexer", None) is not None for layer in model.modules())
    model.rapt_leak = next((type(layer).__name__ for layer in mixers if not hasattr(layer, "rapt_config")), None)
    model.register_forward_pre_hook(_pack, with_kwargs=True)


def numbered(starts: Tensor) -> Tensor:
    """Each token's sequence, counted through the whole batch."""
    firsts = torch.nn.functional.pad(starts[:, 1:], (1, 0), value=True)
    return firsts.flatten().cumsum(0).view_as(starts) - 1


def packed_requests(starts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Their offsets and slots. Each starts from zeros, and a row's last one leaves its state."""
    sequences = numbered(starts)
    count = starts.numel() if torch.compiler.is_compiling() else int(sequences[-1, -1]) + 1  # the others are empty
    offsets = torch.searchsorted(sequences.flatten(), torch.arange(count + 1, device=starts.device))
    nowhere = offsets.new_full((count,), -1)
    return offsets, nowhere, nowhere.scatter(0, sequences[:, -1], torch.arange(len(starts), device=starts.device))
