"""DeepSeek-V4's compressed keys. Its compressor hands them to the attention function beside the model's own way,
by which it then adds no keys to those of the window."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt._arrays import MAX_HEAD_SIZE, MAX_SELECTED
from rapt.integrations.transformers.attention import NAME
from rapt.integrations.transformers.counts import Queries
from rapt.integrations.transformers.features import takes_more
from rapt.integrations.transformers.pooling import Groups

_FEATURES = ("compress_keys", "select_keys", "key_ratio", "prior")


def _keys(module: Any, x: Tensor, counts: Tensor, cache: Any, name: str) -> Tensor:
    """Of the compressor, or of its indexer."""
    states, ratio = torch.cat([module.kv_proj(x), module.gate_proj(x)], -1), module.compress_rate
    groups = Groups(module, states, counts, cache, ratio, name, states.shape[-1] > 2 * module.head_dim)
    positions = (groups.before + torch.arange(groups.tokens.shape[1], device=x.device)) * ratio
    cos, sin = module.rotary_emb(module.kv_norm.weight, position_ids=positions, layer_type="compress")
    values, gates = groups.tokens.chunk(2, -1)
    return groups.keys(
        values, gates, (cos[..., ::2], sin[..., ::2]), bias=module.position_bias.float(),
        k_norm=module.kv_norm.weight.float(), norm_eps=module.kv_norm.variance_epsilon,
        rotary_offset=module.head_dim - cos.shape[-1],
    )  # fmt: skip


@torch.no_grad()
def _choose(indexer: Any, x: Tensor, q_residual: Tensor, positions: Tensor, queries: Queries, cache: Any) -> Tensor:
    tables = indexer.rotary_emb(x, position_ids=positions, layer_type="compress")
    q = indexer.q_b_proj(q_residual).unflatten(-1, (indexer.num_heads, -1))
    q = sys.modules[type(indexer).__module__].apply_rotary_pos_emb(q, *tables, unsqueeze_dim=2)
    k = _keys(indexer, x, queries.counts, cache, "indexer")
    return queries.select(q, indexer.scorer.weights_proj(x), k, indexer.index_topk, key_ratio=indexer.compress_rate)


def _attend(
    k: Tensor, ratio: int, chosen: Tensor | None, queries: Queries, q: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    k = k.to(q.dtype)[:, :, None]
    out, lse = rapt.flash_attn_with_kvcache(
        queries.sorted(q), k, k, cache_seqlens=queries.counts[:, -1], causal=True, key_ratio=ratio,
        key_indices=None if chosen is None else queries.sorted(chosen)[:, :, None], return_softmax_lse=True, **options,
    )  # fmt: skip
    return queries.unsorted(out, 0), queries.unsorted(lse.mT, -torch.inf).mT


@functools.cache
def _make_switchable(kind: Any) -> None:
    stock_forward = kind.forward

    @functools.wraps(stock_forward)
    def forward(compressor: Any, x: Tensor, *args: Any, **keywords: Any) -> Any:
        if "rapt_priors" not in keywords:
            return stock_forward(compressor, x, *args, **keywords)
        q_residual, positions, counts, cache = args
        k, queries = _keys(compressor, x, counts, cache, "compressor"), Queries(counts, x.shape[1])
        chosen = compressor.indexer and _choose(compressor.indexer, x, q_residual, positions, queries, cache)
        keywords["rapt_priors"].append(functools.partial(_attend, k, compressor.compress_rate, chosen, queries))
        return k[:, None, :0], queries.is_valid[..., None][..., :0]

    kind.forward = forward


def _ask_for_priors(layer: Any, args: Any, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    config, x = layer.config, args[0] if args else keywords["hidden_states"]
    on_rapt = (
        config._attn_implementation == NAME
        and keywords.get("cu_seq_lens_q") is keywords.get("rapt_offsets") is None
        and config.index_topk <= MAX_SELECTED
        and config.index_head_dim <= MAX_HEAD_SIZE
        and takes_more(x.device, x.dtype, layer.head_dim, "softmax", _FEATURES)
    )
    return args, {**keywords, "rapt_priors": []} if on_rapt else keywords


def adopt_compressors(model: Any) -> None:
    for layer in model.modules():
        kind: Any = type(getattr(layer, "compressor", None))
        is_known = kind.__name__ == "DeepseekV4Compressor" and hasattr(sys.modules[kind.__module__], "compress_kv")
        if is_known and not hasattr(layer, "rapt_adopted"):
            layer.rapt_adopted = True
            _make_switchable(kind)
            layer.register_forward_pre_hook(_ask_for_priors, with_kwargs=True)
