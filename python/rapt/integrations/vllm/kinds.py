"""Says which of a model's kinds of layer run on Rapt. It does not import vLLM."""

import collections
from collections.abc import Iterable
from typing import Any

SOFTMAX, LATENT, SPARSE, INDEXER, DELTA = "softmax", "latent", "sparse", "indexer", "delta rule"
KDA, LIGHTNING, MAMBA, POOLING = "KDA", "lightning", "Mamba-2", "pooling"
NO_BACKEND = "the plug-in has no backend for it"
NOT_INVARIANT = "VLLM_BATCH_INVARIANT is set, which needs Qwen3.5's, Kimi's or Mamba-2's on CUDA, and no KV connector"

# By a part of the name of a layer's class or of one of its bases; the first that fits counts.
_KINDS = {
    "QwenGatedDeltaNet": DELTA, "Kimi": KDA, "GatedDeltaNet": "other delta rule", "LinearAttention": LIGHTNING,
    "MambaMixer2": MAMBA, "Mamba": "state space", "Indexer": INDEXER, "CrossAttention": "cross",
    "CompressorState": POOLING, "SWACache": "",  # which is part of a sparse layer
}  # fmt: skip


def _kind(layer: Any) -> str:
    backend, names = layer.get_attn_backend(), " ".join(cls.__name__ for cls in type(layer).__mro__)
    if backend.is_mla():
        return INDEXER if "Indexer" in names else SPARSE if backend.is_sparse() else LATENT
    return next((kind for part, kind in _KINDS.items() if part in names), SOFTMAX)


def _is_rapts(layer: Any) -> bool:
    return any(cls.__module__.startswith("rapt.") for cls in (type(layer), *layer.get_attn_backend().__mro__))


def summary(layers: Iterable[Any], reasons: dict[str, str], is_cpu: bool, version: str) -> str:
    def objection(layer: Any, kind: str) -> str | None:
        if _is_rapts(layer) or (kind == DELTA and is_cpu and kind not in reasons):
            return None
        return getattr(layer, "left_by_rapt", reasons.get(SPARSE if kind == INDEXER else kind, NO_BACKEND))

    counts = collections.Counter(
        (kind, objection(layer, kind))
        for layer in layers
        if hasattr(layer, "get_attn_backend") and (kind := _kind(layer))
    )
    taken = ", ".join(f"{n} {kind}" for (kind, reason), n in counts.items() if not reason)
    left = "; ".join(f"{n} {kind}: {reason}" for (kind, reason), n in counts.items() if reason)
    took = f"Attention runs on Rapt {version} in these layers: {taken}." if taken else f"Rapt {version} takes no layer."
    return f"{took} Left to vLLM: {left or 'none'}."
