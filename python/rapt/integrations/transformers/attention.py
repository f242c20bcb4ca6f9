"""The attention function. As for eager attention, the mask is all there is, and no mask means every key."""

from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.integrations.transformers.mask import description_of
from rapt.integrations.transformers.runs import Runs, runs_of

NAME = "rapt"

# Keywords by which a model changes the scores, outside the mask.
_REFUSED = ("position_bias", "head_mask")
_HIDDEN = -1e9  # or less, in an additive mask
_BIASED = 'Rapt cannot express this attention mask: it adds a bias to the scores; use attn_implementation="sdpa"'


def _visible(mask: Any, batch: int, queries: int, keys: int) -> Tensor:
    if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[1] != 1:
        given = f"has shape {list(mask.shape)}" if isinstance(mask, Tensor) else f"is a {type(mask).__name__}"
        raise NotImplementedError(f"the attention mask {given}, expected a tensor [B, 1, Lq, Lk]")
    mask = mask[:, 0, :, :keys]
    if mask.dtype != torch.bool:
        has_no_bias = mask.new_zeros((), dtype=torch.bool)
        if mask.is_floating_point():
            has_no_bias = ((mask == 0) | (mask <= max(torch.finfo(mask.dtype).min, _HIDDEN))).all()
        if torch.compiler.is_compiling():
            torch._assert_async(has_no_bias, _BIASED)
        elif not has_no_bias:
            raise NotImplementedError(_BIASED)
        mask = mask == 0
    return torch.broadcast_to(mask, (batch, queries, keys))


def _same_sequence(offsets: Tensor, batch: int, queries: int) -> Tensor:
    tokens = torch.arange(batch * queries, device=offsets.device)
    sequences = torch.bucketize(tokens, offsets, right=True).view(batch, queries)
    return sequences[:, :, None] == sequences[:, None]


def _attend_runs(q: Tensor, k: Tensor, v: Tensor, runs: Runs, options: dict[str, Any]) -> Any:
    if runs.key_order is not None:
        k, v = (x.take_along_dim(runs.key_order[:, :, None, None], 1) for x in (k, v))
    return rapt.flash_attn_with_kvcache(
        q.flatten(0, 1), k, v, cache_seqlens=runs.ends, cache_batch_idx=runs.rows, cache_leftpad=runs.begins,
        causal=runs.causal, window_size=(runs.window - 1, -1), cu_seqlens_q=runs.offsets, max_seqlen_q=runs.longest,
        **options,
    )  # fmt: skip


def _chosen(module: Any, keywords: dict[str, Any], visible: Tensor | None) -> dict[str, Any]:
    """Rapt's keywords for a model's chosen keys or blocks. Blocks with hidden keys inside become single keys."""
    options: dict[str, Any] = {}
    if keywords.get("indices") is not None:
        entries, block = keywords["indices"], 1
    else:
        entries, block = keywords["block_indices"], module.indexer.block_size
    entries = entries[:, :, None] if entries.ndim == 3 else entries.transpose(1, 2)
    if (counts := keywords.get("rapt_counts")) is not None:  # see indexers.py
        options |= {"cache_seqlens": counts.shape[1] - 1 + counts[:, 0], "causal": True}
        places = (torch.arange(counts.shape[1] - 1, device=counts.device) - counts[:, :1]) % (counts.shape[1] - 1)
        is_valid = (counts.diff() > 0).gather(1, places)
        visible = None if not torch.compiler.is_compiling() and is_valid.all() else is_valid[:, None]
    if visible is None:
        return options | {"key_indices": entries, "key_block": block}
    keys = (entries[..., None].long() * block + torch.arange(block, device=entries.device)).flatten(-2)
    is_seen = visible[:, :, None].take_along_dim(keys.clamp(0, visible.shape[-1] - 1), -1) & (keys < visible.shape[-1])
    if counts is not None:
        is_seen &= keys < options["cache_seqlens"][:, None, None, None]
    return options | {"key_indices": keys.masked_fill(~is_seen, -1)}


def attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes [B, heads, tokens, D] and gives [B, Lq, H, Dv]."""
    asked = [name for name in _REFUSED if keywords.get(name) is not None]
    asked += ["dropout"] * bool(dropout) + ["output_attentions"] * bool(keywords.get("output_attentions"))
    if asked:
        raise NotImplementedError(
            f'{type(module).__name__} uses {asked[0]}, which Rapt lacks; use attn_implementation="eager"'
        )
    # Under autocast the rotary embedding leaves q and k in fp32.
    q, k, v = (x.to(value.dtype).transpose(1, 2) for x in (query, key, value))
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    k, v = (x.expand(len(q), -1, -1, -1) for x in (k, v))
    (batch, queries), keys = q.shape[:2], k.shape[1]
    sinks = keywords.get("s_aux") if keywords.get("sinks") is None else keywords["sinks"]
    options: dict[str, Any] = {
        "softmax_scale": scaling,
        "softcap": keywords.get("softcap") or 0.0,
        "sinks": sinks if sinks is None or sinks.dtype == q.dtype else sinks.float(),
    }
    offsets = keywords.get("cu_seq_lens_q")  # of packed sequences
    if offsets is not None and queries != keys:
        raise NotImplementedError(f"cu_seq_lens_q is given with {queries} queries and {keys} keys, expected no cache")

    if keywords.get("indices") is not None or keywords.get("block_indices") is not None:
        visible = None if attention_mask is None else _visible(attention_mask, batch, queries, keys)
        return rapt.flash_attn_with_kvcache(q, k, v, **options, **_chosen(module, keywords, visible)), None

    known = description_of(attention_mask)
    if known is not None and known.shape != (batch, 1, queries, keys):
        known = None
    causal = known is not None and known.visible is None
    if attention_mask is not None and not causal:
        runs = known.runs if known and offsets is None else None
        if runs is None:
            visible = _visible(known.visible if known else attention_mask, batch, queries, keys)
            runs = runs_of(visible if offsets is None else visible & _same_sequence(offsets, batch, queries))
            if known and offsets is None and not torch.compiler.is_compiling():
                known.runs = runs
        out = _attend_runs(q, k, v, runs, options).unflatten(0, (batch, queries))
        if runs.blind is not None and attention_mask.is_floating_point() and sinks is None:
            # Eager gives such a query the mean of all values, and some models carry that into other tokens.
            mean = v.mean(1, keepdim=True).repeat_interleave(q.shape[2] // v.shape[2], 2)
            out = torch.where(runs.blind[..., None, None], mean, out)
        return out, None

    if offsets is not None:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        out = rapt.flash_attn_varlen_func(q, k, v, offsets, offsets, queries, queries, causal=causal, **options)
        return out.unflatten(0, (batch, queries)), None
    if known:  # further keys are a static cache's empty slots
        k, v = k[:, : known.end], v[:, : known.end]
    return rapt.flash_attn_func(q, k, v, causal=causal, **options), None
