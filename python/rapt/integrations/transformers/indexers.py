"""The indexers of sparse models. Each function stands for a `forward`, and gives None to leave a call to it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt._arrays import MAX_SELECTED
from rapt.integrations.transformers.attention import NAME
from rapt.integrations.transformers.counts import Queries
from rapt.integrations.transformers.features import takes_more
from rapt.integrations.transformers.pooling import Groups

_POOLED = ("compress_keys", "key_ratio")


def _can_select(x: Tensor, head_size: int, count: int, features: tuple[str, ...]) -> bool:
    return 0 < count <= MAX_SELECTED and takes_more(x.device, x.dtype, head_size, "select_keys", features)


def _weights(indexer: Any, x: Tensor) -> Tensor:
    """The model's positive factors change no choice."""
    weights: Tensor = indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype))
    return weights


def _deepseek(
    rotary: str, indexer: Any, hidden_states: Tensor, q_resid: Tensor, position_embeddings: Any, attention_mask: Tensor,
    cache: Any = None, **_: Any,
) -> Tensor | None:  # fmt: skip
    if attention_mask.ndim != 2 or indexer.index_topk > MAX_SELECTED:  # packed sequences have one dimension
        return None
    module, rotated = sys.modules[type(indexer).__module__], indexer.qk_rope_head_dim
    q = indexer.wq_b(q_resid).unflatten(-1, (indexer.n_heads, -1))
    k = indexer.k_norm(indexer.wk(hidden_states))[:, :, None]
    heads = getattr(module, rotary)(q[..., :rotated], k[..., :rotated], *position_embeddings, unsqueeze_dim=2)
    q, k = (torch.cat([head, x[..., rotated:]], -1) for head, x in zip(heads, (q, k), strict=True))
    k = module.prepare_indexer_keys(k[:, :, 0], attention_mask)
    if cache is not None:
        k = cache.update_compressed_states(k, indexer.layer_idx, attention_mask, q.shape[1])
    queries = Queries(attention_mask, q.shape[1])
    return queries.places(queries.select(q, _weights(indexer, hidden_states), k, indexer.index_topk))


def _tokens_of_best(
    q: Tensor, weights: Tensor, k: Tensor, groups: Groups, budget: int, sees_open_group: bool
) -> Tensor:
    queries, ratio = Queries(groups.counts, q.shape[1]), groups.ratio
    chosen = queries.select(q, weights, k, budget // ratio, key_ratio=ratio, open_group=sees_open_group and ratio > 1)
    return queries.places((chosen[..., None] * ratio + torch.arange(ratio, device=q.device)).flatten(2))


def _glm5(
    indexer: Any, hidden_states: Tensor, q_resid: Tensor, attention_mask: Tensor, cache: Any = None, **_: Any
) -> Tensor | None:
    x, ratio, budget = hidden_states, indexer.index_kpool, indexer.index_topk
    if attention_mask.ndim != 2 or not _can_select(x, indexer.head_dim, budget // ratio, _POOLED):
        return None
    states = [indexer.k_norm(indexer.wk(x)), torch.nn.functional.linear(x, indexer.index_kpool_compress_gate)]
    groups = Groups(indexer, torch.cat(states, -1), attention_mask, cache, ratio)
    k = groups.keys(*groups.tokens.chunk(2, -1), bias=indexer.index_kpool_compress_ape.float())
    q = indexer.wq_b(q_resid).unflatten(-1, (indexer.n_heads, -1))
    return _tokens_of_best(q, _weights(indexer, x), k, groups, budget, indexer.index_kpool_always_select_tail)


def _qwen4(
    indexer: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Tensor, cache: Any = None, **_: Any
) -> Tensor | None:
    x, dim, ratio, norm = hidden_states, indexer.index_head_dim, indexer.compress_ratio, indexer.k_layernorm
    if attention_mask.ndim != 2 or not _can_select(x, dim, indexer.token_budget // ratio, _POOLED):
        return None
    (cos, sin), heads = position_embeddings, indexer.index_qk_proj(x).unflatten(-1, (-1, dim))
    q = indexer.q_layernorm(heads[:, :, : indexer.index_n_heads])
    q = sys.modules[type(indexer).__module__].apply_rotary_pos_emb(q, cos=cos, sin=sin, unsqueeze_dim=2)
    states = torch.cat([heads[:, :, -1], cos.expand(len(x), -1, -1), sin.expand(len(x), -1, -1)], -1)
    groups = Groups(indexer, states, attention_mask, cache, ratio)
    cos, _, sin, _ = groups.tokens[:, :, 0, dim:].chunk(4, -1)  # each table has its pairs twice
    k = groups.keys(
        groups.tokens[..., :dim], None, (cos, sin), k_norm=1 + norm.weight.float(), norm_eps=norm.eps,
        rotary_interleaved=False,
    )  # fmt: skip
    return _tokens_of_best(q, q.new_ones(q.shape[:3]), k, groups, indexer.token_budget, True)


def _minimax(
    indexer: Any, hidden_states: Tensor, position_embeddings: Any, attention_mask: Tensor, cache: Any = None, **_: Any
) -> tuple[Tensor, None] | None:
    """Its blocks have the padding in them. Only a query's own block is sure not to be all padding."""
    x, counts, dim = hidden_states, attention_mask, indexer.head_dim
    if (
        counts.ndim != 2
        or indexer.local_blocks > 1
        or not _can_select(x, dim, indexer.topk_blocks, ("select_blocks", "select_by_head"))
    ):
        return None
    q, k = indexer.q_norm(indexer.q_proj(x).unflatten(-1, (-1, dim))), indexer.k_norm(indexer.k_proj(x)[:, :, None])
    tables = (table[..., :dim] for table in position_embeddings)
    q, k = sys.modules[type(indexer).__module__].apply_rotary_pos_emb(q, k, *tables, unsqueeze_dim=2)
    slots = torch.arange(counts.shape[1], device=x.device) + counts[:, :1]
    if cache is not None:
        k = cache.update_compressed_states(k[:, :, 0], indexer.layer_idx, slots, x.shape[1])[:, :, None]
    places = (torch.arange(k.shape[1], device=x.device) - counts[:, :1]).clamp_max(counts.shape[1] - 2)
    k = k.masked_fill((counts.diff().gather(1, places) == 0)[..., None, None], torch.nan)  # which ranks last
    blocks = rapt.select_keys(
        q.to(k.dtype), None, k, indexer.topk_blocks, cache_seqlens=slots[:, -1], key_block=indexer.block_size,
        keep_last=max(indexer.local_blocks, 0),
    )  # fmt: skip
    return blocks.transpose(1, 2), None


_FORWARDS: dict[str, Callable[..., Any]] = {
    "DeepseekV32Indexer": functools.partial(_deepseek, "apply_rotary_pos_emb"),
    "GlmMoeDsaIndexer": functools.partial(_deepseek, "apply_rotary_pos_emb_interleave"),
    "Glm5NextTextIndexer": _glm5,
    **dict.fromkeys(["Qwen4TextQSAIndexer", "Qwen4MoeTextQSAIndexer", "Qwen4ExpTextQSAIndexer"], _qwen4),
    "MiniMaxM3VLIndexer": _minimax,
}


@functools.cache
def _make_switchable(kind: Any) -> None:
    module: Any = sys.modules[kind.__module__]
    stock_forward, stock_mask, our_forward = (
        kind.forward,
        module.build_attention_mask_from_topk,
        _FORWARDS[kind.__name__],
    )

    @functools.wraps(stock_forward)
    def forward(indexer: Any, *args: Any, **keywords: Any) -> Any:
        with torch.no_grad():
            chosen = our_forward(indexer, *args, **keywords) if indexer.config._attn_implementation == NAME else None
        return stock_forward(indexer, *args, **keywords) if chosen is None else chosen

    def mask(config: Any, *args: Any, **keywords: Any) -> Any:
        return None if config._attn_implementation == NAME else stock_mask(config, *args, **keywords)

    kind.forward, module.build_attention_mask_from_topk = forward, mask


def _pass_counts(layer: Any, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """MiniMax-M3 gives attention its blocks, and nothing of the padding in them."""
    on_rapt = layer.config._attn_implementation == NAME
    return args, {**keywords, "rapt_counts": keywords["attention_mask"]} if on_rapt else keywords


def adopt_indexers(model: Any) -> None:
    for layer in model.modules():
        kind: Any = type(getattr(layer, "indexer", None))
        is_known = kind.__name__ in _FORWARDS and hasattr(sys.modules[kind.__module__], "create_compression_mask")
        if not is_known or hasattr(layer, "rapt_adopted"):
            continue
        layer.rapt_adopted, layer.indexer.config = True, layer.config
        _make_switchable(kind)
        if _FORWARDS[kind.__name__] is _minimax:
            layer.register_forward_pre_hook(_pass_counts, with_kwargs=True)
