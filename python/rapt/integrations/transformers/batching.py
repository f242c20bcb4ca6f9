"""Continuous batching. Transformers lets only its own implementations in, and only flash attention has block tables."""

from typing import Any

import transformers
from packaging.version import Version

from rapt.integrations.transformers.attention import NAME


def admit_rapt() -> None:
    if Version(transformers.__version__) < Version("5.27"):  # whose attention functions write the cache themselves
        return
    from transformers.generation.continuous_batching import continuous_api, initialization

    manager: Any = continuous_api.ContinuousBatchingManager
    module: Any = initialization
    switch, ensure = manager.switch_to_cb_friendly_attn, module.ensure_block_table_is_available

    def keep_attention(self: Any, model: Any, *args: Any, **keywords: Any) -> None:
        if model.config._attn_implementation != NAME:
            switch(self, model, *args, **keywords)
        elif not model._supports_flash_attn:
            raise NotImplementedError(
                f"{type(model).__name__} does not support flash attention, so in continuous batching it would not "
                "tell Rapt its masks"
            )

    def keep_block_tables(config: Any, *args: Any, **keywords: Any) -> None:
        kinds = module.group_layers_by_attn_type(config)
        if config._attn_implementation != NAME or not all(
            module.ATTN_TYPE_TO_ALLOCATOR[kind].supports_block_table for kind in kinds
        ):
            ensure(config, *args, **keywords)

    manager.switch_to_cb_friendly_attn, module.ensure_block_table_is_available = keep_attention, keep_block_tables
