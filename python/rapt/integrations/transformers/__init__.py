"""Importing this registers `attn_implementation="rapt"`."""

import sys
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from rapt.integrations.transformers import batching, minimax
from rapt.integrations.transformers.attention import NAME, attend, set_batch_invariant
from rapt.integrations.transformers.cache import SmallCache
from rapt.integrations.transformers.deepseek_v4 import adopt_compressors
from rapt.integrations.transformers.delta import adopt_delta_layers
from rapt.integrations.transformers.indexers import adopt_indexers
from rapt.integrations.transformers.mamba import adopt_mamba_layers
from rapt.integrations.transformers.mask import make_mask
from rapt.integrations.transformers.packing import keep_sequences_apart

__all__ = ["SmallCache", "set_batch_invariant"]

_stock_check: Any = PreTrainedModel.get_correct_attn_implementation
_stock_post_init: Any = PreTrainedModel.post_init


def _check(model: Any, requested_attention: str | None, *args: Any, **keywords: Any) -> Any:
    """Transformers lets any model take a registered name. One with its own attention would then not run on Rapt."""
    if requested_attention == f"paged|{NAME}":
        batching.require_version()
    picks_a_class = any(name.endswith("ATTENTION_CLASSES") for name in vars(sys.modules[type(model).__module__]))
    if requested_attention == NAME and (picks_a_class or not model._can_set_attn_implementation()):
        raise NotImplementedError(
            f"{type(model).__name__} does not take its attention from Transformers' interface, so it cannot run on Rapt"
        )
    return _stock_check(model, requested_attention, *args, **keywords)


def _post_init(model: Any) -> None:
    _stock_post_init(model)
    adopt_delta_layers(model)
    adopt_mamba_layers(model)
    adopt_indexers(model)
    adopt_compressors(model)
    keep_sequences_apart(model)


PreTrainedModel.post_init = _post_init  # type: ignore[method-assign]
PreTrainedModel.get_correct_attn_implementation = _check  # type: ignore[assignment, method-assign]
AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
minimax.replace_lightning_layers()
batching.admit_rapt()
