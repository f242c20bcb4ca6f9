"""The attention function. As for eager attention, the mask is all there is, and no mask means every key."""

from typing import Any

import torch
from torch import Tensor

import rapt
from rapt.integrations.transformers.cache import planes_of
from rapt.integrations.transformers.mask import Description, description_of
from rapt.integrations.transformers.runs import Runs, runs_of

NAME = "rapt"

_HIDDEN = -1e9  # or less, in an additive mask
_NEED_THE_KEYS = (
    "position_bias",
    "write_index",
    "cu_seq_lens_q",
    "rapt_offsets",
    "indices",
    "block_indices",
    "rapt_priors",
)


def _by_token(x: Tensor, dtype: torch.dtype) -> Tensor:
    x = x.to(dtype).transpose(1, 2)
    return x if x.stride(-1) == 1 else x.contiguous()


def _visible(mask: Any, batch: int, queries: int, keys: int) -> Tensor | None:
    """[B, Lq, Lk], unless the mask differs between heads or may add to the scores."""
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        given = f"has shape {list(mask.shape)}" if isinstance(mask, Tensor) else f"is a {type(mask).__name__}"
        raise NotImplementedError(f"the attention mask {given}, expected a tensor [B, H or 1, Lq, Lk]")
    if mask.shape[1] != 1:
        return None
    mask = mask[:, 0, :, :keys]
    if mask.dtype != torch.bool:
        if torch.compiler.is_compiling() or not mask.is_floating_point():
            return None
        if not ((mask == 0) | (mask <= max(torch.finfo(mask.dtype).min, _HIDDEN))).all():
            return None
        mask = mask == 0
    return torch.broadcast_to(mask, (batch, queries, keys))


def _bias(q: Tensor, keys: int, *terms: Tensor | None) -> Tensor:
    """The sum of some masks and biases, at least one, in a type that Rapt takes."""
    first, *others = (x[..., :keys] for x in terms if x is not None)
    for other in others:
        first, other = (torch.where(x, 0, -torch.inf) if x.dtype == torch.bool else x for x in (first, other))
        first = first + other
    return first if first.dtype in (torch.bool, q.dtype) else first.float()


def _same_sequence(offsets: Tensor, batch: int, queries: int) -> Tensor:
    tokens = torch.arange(batch * queries, device=offsets.device)
    sequences = torch.bucketize(tokens, offsets, right=True).view(batch, queries)
    return (sequences[:, :, None] == sequences[:, None])[:, None]


def _attend_runs(q: Tensor, k: Tensor, v: Tensor, runs: Runs, options: dict[str, Any]) -> Any:
    if runs.key_order is not None:
        k, v = (x.take_along_dim(runs.key_order[:, :, None, None], 1) for x in (k, v))
    return rapt.flash_attn_with_kvcache(
        q.flatten(0, 1), k, v, cache_seqlens=runs.ends, cache_batch_idx=runs.rows, cache_leftpad=runs.begins,
        causal=runs.causal, window_size=(runs.window - 1, -1), cu_seqlens_q=runs.offsets, max_seqlen_q=runs.longest,
        **options,
    )  # fmt: skip


def _attend_batch(
    q: Tensor, k: Tensor, v: Tensor, window: int, keywords: dict[str, Any], options: dict[str, Any]
) -> Any:
    """A step of continuous batching, which has no mask. With a block table, the new keys are still to be stored."""
    q, k, v, offsets = q[0], k[0], v[0], keywords["cu_seq_lens_k"]
    options = options | {"causal": True, "window_size": (window - 1, 0)}
    if keywords.get("block_table") is None:
        return rapt.flash_attn_varlen_func(
            q, k, v, keywords["cu_seq_lens_q"], offsets, keywords["max_length_q"], None, **options
        )
    return rapt.flash_attn_with_kvcache(
        q[:, None], keywords["k_cache"], keywords["v_cache"], k[:, None], v[:, None],
        cache_seqlens=offsets.diff()[: len(q)] - 1, block_table=keywords["block_table"], **options,
    )[:, 0]  # fmt: skip


def _runs(visible: Tensor, known: Description | None) -> Runs | None:
    runs = known.runs if known and known.is_read else runs_of(visible)
    if known and not torch.compiler.is_compiling():
        known.is_read, known.runs = True, runs
    return runs


def _attend_stored(q: Tensor, planes: dict[str, Any], mask: Any, options: dict[str, Any]) -> Any:
    """Over a small cache, in place. None if the mask needs the keys themselves."""
    k, v, scales = planes["k_cache"], planes["v_cache"], {name: x for name, x in planes.items() if "scales" in name}
    known = _description(mask, q, k)
    if mask is None or (known and known.visible is None and known.end == k.shape[1]):
        return rapt.flash_attn_with_kvcache(q, k, v, causal=mask is not None, **scales, **options)
    visible = _visible(known.visible if known and known.visible is not None else mask, len(q), q.shape[1], k.shape[1])
    runs = None if visible is None else _runs(visible, known)
    if runs is None or runs.key_order is not None or runs.blind is not None:
        return None
    return _attend_runs(q, k, v, runs, options | scales).unflatten(0, q.shape[:2])


def _attend_masked(q: Tensor, k: Tensor, v: Tensor, mask: Any, packing: Tensor | None, options: dict[str, Any]) -> Any:
    known, shape = _description(mask, q, k), (*q.shape[:2], k.shape[1])
    visible = _visible(known.visible if known else mask, *shape)
    if visible is None:
        return rapt.flash_attn_func(q, k, v, bias=_bias(q, k.shape[1], mask, packing), **options)
    if packing is not None:
        visible, known = visible & packing[:, 0], None
    runs = _runs(visible, known)
    blind = ~visible.any(-1) if runs is None else runs.blind
    if runs is None:
        out = rapt.flash_attn_func(q, k, v, bias=visible[:, None], **options)
    else:
        out = _attend_runs(q, k, v, runs, options).unflatten(0, shape[:2])
    if blind is None or not mask.is_floating_point() or options["sinks"] is not None:
        return out
    # Eager gives such a query the mean of all values, and some models carry that into other tokens.
    mean = v.mean(1, keepdim=True).repeat_interleave(q.shape[2] // v.shape[2], 2)
    return torch.where(blind[..., None, None], mean, out)


def _attend_biased(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, options: dict[str, Any]) -> Any:
    sinks = options["sinks"]
    if sinks is None or sinks.ndim != 4:
        return rapt.flash_attn_func(q, k, v, bias=bias, **options)
    # A sink for each query, [B, H, Lq, 1], is one more key whose value is 0.
    options = {**options, "sinks": None, "return_softmax_lse": True}
    out, lse = rapt.flash_attn_func(q, k, v, bias=bias, **options)
    return rapt.merge_states(out, lse, torch.zeros_like(out), sinks[..., 0].float())[0]


def _description(mask: Any, q: Tensor, k: Tensor) -> Description | None:
    known = description_of(mask)
    return known if known is not None and known.shape == (len(q), 1, q.shape[1], k.shape[1]) else None


def _chosen(module: Any, keywords: dict[str, Any], visible: Tensor | None) -> dict[str, Any]:
    """Rapt's keywords for a model's chosen keys or blocks. Blocks with hidden keys inside become single keys."""
    options: dict[str, Any] = {}
    if keywords.get("indices") is not None:
        entries, block = keywords["indices"], 1
    else:
        entries, block = keywords["block_indices"], module.indexer.block_size
    entries = entries[:, :, None] if entries.ndim == 3 else entries.transpose(1, 2)
    if (counts := keywords.get("rapt_counts")) is not None:  # see counts.py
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


def _reaches_back(chosen: dict[str, Any], offsets: Tensor) -> bool:
    """Whether a packed query has chosen a key from before its sequence. A compiled graph cannot look."""
    if torch.compiler.is_compiling():
        return False
    keys = chosen["key_indices"] * chosen.get("key_block", 1)
    tokens = torch.arange(keys.shape[0] * keys.shape[1], device=keys.device).view(keys.shape[:2])
    starts = offsets[torch.bucketize(tokens, offsets, right=True) - 1] - tokens[:, :1]
    return bool(((keys >= 0) & (keys < starts[..., None, None])).any())


def set_batch_invariant(model: torch.nn.Module, is_on: bool = True) -> None:
    """The model's attention then runs with `batch_invariant`."""
    for module in model.modules():
        vars(module)["rapt_batch_invariant"] = bool(is_on)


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
    asked = ["head_mask"] * (keywords.get("head_mask") is not None) + ["dropout"] * bool(dropout)
    asked += ["output_attentions"] * bool(keywords.get("output_attentions"))
    if asked:
        raise NotImplementedError(
            f'{type(module).__name__} uses {asked[0]}, which Rapt lacks; use attn_implementation="eager"'
        )
    if "rapt_trial" in keywords:  # see batching.py
        keywords["rapt_trial"](module, key, value, attention_mask, **keywords)
        return value.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3]), None
    # Under autocast the rotary embedding leaves q and k in fp32.
    q = _by_token(query, value.dtype)
    sinks = keywords.get("s_aux") if keywords.get("sinks") is None else keywords["sinks"]
    options: dict[str, Any] = {
        "softmax_scale": scaling,
        "softcap": keywords.get("softcap") or 0.0,
        "sinks": sinks if sinks is None or sinks.dtype == q.dtype else sinks.float(),
        "batch_invariant": getattr(module, "rapt_batch_invariant", False),
    }
    planes = planes_of(key, value)
    if planes and key.shape[0] == len(q) and all(keywords.get(name) is None for name in _NEED_THE_KEYS):
        out = _attend_stored(q, planes, attention_mask, options) if sinks is None or sinks.ndim == 1 else None
        if out is not None:
            return out, None
    k, v = (_by_token(x, q.dtype).expand(len(q), -1, -1, -1) for x in (key, value))
    (batch, queries), keys = q.shape[:2], k.shape[1]
    position_bias = keywords.get("position_bias")
    if "write_index" in keywords:
        return _attend_batch(q, k, v, module.rapt_window, keywords, options)[None], None
    offsets = keywords.get("cu_seq_lens_q")  # of packed sequences
    if offsets is not None and queries != keys:
        raise NotImplementedError(f"cu_seq_lens_q is given with {queries} queries and {keys} keys, expected no cache")

    if keywords.get("rapt_priors"):  # see deepseek_v4.py
        prior = keywords["rapt_priors"].pop()(q, **options | {"sinks": None})
        return rapt.flash_attn_func(q, k, v, bias=_bias(q, keys, attention_mask), prior=prior, **options), None

    if keywords.get("indices") is not None or keywords.get("block_indices") is not None:
        visible = None if attention_mask is None else _visible(attention_mask, batch, queries, keys)
        if position_bias is not None or (visible is None and attention_mask is not None):
            options["bias"] = _bias(q, keys, position_bias, attention_mask)
        chosen = _chosen(module, keywords, visible)
        if offsets is not None and ("rapt_counts" in keywords or _reaches_back(chosen, offsets)):
            raise NotImplementedError(
                f"the batch is packed, and the indexer of {type(module).__name__} chooses among other sequences' "
                "keys; pad the batch instead"
            )
        return rapt.flash_attn_with_kvcache(q, k, v, **options, **chosen), None

    known = _description(attention_mask, q, k)
    causal = known is not None and known.visible is None
    if offsets is None and known is not None and known.is_plain and queries == keys:
        offsets = keywords.get("rapt_offsets")  # see packing.py
    if position_bias is not None or (attention_mask is not None and not causal):
        packing = None if offsets is None else _same_sequence(offsets, batch, queries)
        if position_bias is None:
            return _attend_masked(q, k, v, attention_mask, packing, options), None
        return _attend_biased(q, k, v, _bias(q, keys, position_bias, attention_mask, packing), options), None

    if offsets is not None:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        out = rapt.flash_attn_varlen_func(q, k, v, offsets, offsets, queries, queries, causal=causal, **options)
        return out.unflatten(0, (batch, queries)), None
    if known:  # further keys are a static cache's empty slots
        k, v = k[:, : known.end], v[:, : known.end]
    return rapt.flash_attn_func(q, k, v, causal=causal, **options), None
