"""What Rapt makes of SGLang's batches and layers. It does not import SGLang."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import rapt

# Of a batch or a layer: each attribute that changes the attention in a way that Rapt lacks, with its harmless value.
_BATCH_FEATURES = {
    "bidir_blocks": None, "multi_item_delimiter_indices": None, "dcp_kv_mask": None, "attn_cp_metadata": None,
    "cross_attention_custom_mask": None, "ragged_verify_layout": None,
}  # fmt: skip
_LAYER_FEATURES = {
    "is_cross_attention": False, "window_anchor_at_start": False, "xai_temperature_len": -1,
    "logit_capping_method": "tanh", "pos_encoding_mode": "NONE",
}  # fmt: skip


def refuse(what: str) -> NotImplementedError:
    return NotImplementedError(f"Rapt's backend does not take {what}; choose another --attention-backend")


def _require_plain(holder: Any, noun: str, features: dict[str, Any]) -> None:
    for name, harmless in features.items():
        value = getattr(holder, name)
        if value is not harmless and (harmless is None or value != harmless):
            raise refuse(f"a {noun} with {name}")


def check_batch(batch: Any) -> None:
    _require_plain(batch, "batch", _BATCH_FEATURES)


def options_of(layer: Any, attention_chunk: int | None) -> dict[str, Any]:
    """SGLang's window counts the keys before the query's own."""
    _require_plain(layer, "layer", _LAYER_FEATURES)
    if layer.attn_type.name not in ("DECODER", "ENCODER_ONLY"):
        raise refuse(f"a layer of the type {layer.attn_type.name}")
    is_causal, window = layer.attn_type.name == "DECODER", layer.sliding_window_size
    return {
        "softmax_scale": layer.scaling, "causal": is_causal, "softcap": max(layer.logit_cap or 0, 0),
        "window_size": (window, -1 if is_causal else window) if window >= 0 else (-1, -1),
        "attention_chunk": (attention_chunk or 0) if layer.use_irope else 0,
    }  # fmt: skip


@dataclass(frozen=True)
class Step:
    """One forward pass over one pool. `lengths` count its own tokens, which are stored before they are attended."""

    table: Tensor
    rows: Tensor | None
    page_size: int
    lengths: Tensor
    offsets: Tensor | None  # none if all requests have as many tokens
    shared_prefix: bool
    trees: Tensor | None = None

    def attend(self, q: Tensor, planes: dict[str, Tensor], out: Tensor | None = None, **options: Any) -> Tensor:
        """The caches and their scales are [slots, Hk, D]."""
        cache = {name: x.unflatten(0, (-1, self.page_size)) for name, x in planes.items()}
        queries = q.unflatten(0, (len(self.lengths), -1)) if self.offsets is None else q
        result: Tensor = rapt.flash_attn_with_kvcache(
            queries, **cache, cache_seqlens=self.lengths, out=heads_of(out, queries),
            cache_batch_idx=self.rows, block_table=self.table, cu_seqlens_q=self.offsets, tree_mask=self.trees,
            shared_prefix=self.shared_prefix, **options,
        )  # fmt: skip
        return result.view(len(q), -1)

    def attend_prompts(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None, **options: Any) -> Tensor:
        """Whole prompts, whose keys a latent layer has expanded."""
        result: Tensor = rapt.flash_attn_varlen_func(
            q, k, v, self.offsets, self.offsets, len(q), len(q), out=heads_of(out, q), **options
        )
        return result.flatten(1)


def heads_of(out: Tensor | None, like: Tensor) -> Tensor | None:
    """SGLang's buffer for a result, if Rapt can write it, with all but the last axis of `like`."""
    return None if out is None or out.dtype != like.dtype else out.view(*like.shape[:-1], -1)


def offsets_of(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))


def trees_of(mask: Tensor, lengths: Tensor, drafts: int) -> Tensor:
    """SGLang's flat mask has a row for each draft: a cell for each of `lengths` keys, and then for each draft.
    It ends before the requests that pad a graph."""
    nodes, widths = torch.arange(drafts, device=mask.device), lengths.long()[:, None] + drafts
    rows = (widths.cumsum(0) - widths) * drafts + nodes * widths
    cells = (rows + widths - drafts)[..., None] + nodes
    return (mask[cells.clamp(max=len(mask) - 1)].long() << nodes).sum(-1)


class Trees:
    """The masks of each request's drafts, in a buffer that a graph may hold. They start as chains."""

    def __init__(self, requests: int, tokens: int, device: Any, masks_drafts_alone: bool) -> None:
        """The mask of SGLang's CPU engine has the drafts alone."""
        self.chain = 2 * 2 ** torch.arange(tokens, device=device) - 1
        self.masks, self.masks_drafts_alone = self.chain.repeat(requests, 1), masks_drafts_alone

    def read(self, batch: Any) -> None:
        if batch.forward_mode.is_target_verify():
            lengths = batch.seq_lens[: batch.batch_size]
            masked = 0 * lengths if self.masks_drafts_alone else lengths
            self.masks[: len(lengths)] = trees_of(batch.spec_info.custom_mask, masked, len(self.chain))

    def of(self, slots: Tensor) -> Tensor:
        """What was read for padding may be no tree."""
        return self.masks[: len(slots)].where(slots[:, None] >= 0, self.chain)


def used_slots(slots: Tensor) -> Tensor:
    """SGLang pads a batch with slot 0 or -1 of a state pool."""
    return slots.where(slots > 0, -1)


def checkpoints_of(offsets: Tensor, tokens: int, is_tracked: Tensor, counts: Tensor, slots: Tensor) -> Tensor:
    """A tracked request's state after its first `counts` tokens goes to its slot."""
    places = (offsets[:-1] + counts - 1).where(is_tracked, tokens)
    return slots.new_full((tokens + 1,), -1).scatter_(0, places.long(), slots)[:tokens]
