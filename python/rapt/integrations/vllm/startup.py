"""What the plug-in does as vLLM starts: when it is loaded, when the settings are final, and when a model is built."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.logger import init_logger
from vllm.platforms import current_platform

import rapt
from rapt.integrations.vllm import CUDA_LAYERS_VERSION, FUSED_LAYERS, choice, kinds, patches, platform, refusals

_logger = init_logger("vllm.rapt")


@functools.cache
def register_layers(knows_cuda_layers: bool) -> None:
    platform.adopt_current()
    if current_platform.is_cpu():
        from rapt.integrations.vllm import selection

        selection.register()
        if envs.VLLM_BATCH_INVARIANT:
            choice.reasons[kinds.DELTA] = kinds.NOT_INVARIANT
        else:
            patches.take_cpu_delta_rule()
        return
    patches.keep_gemma4_unnamed()
    if knows_cuda_layers and current_platform.is_cuda():
        from rapt.integrations.vllm import recurrent, selection

        recurrent.register()
        selection.register()
    else:
        reason = "on CUDA the plug-in takes it only from vLLM {}.{} on".format(*CUDA_LAYERS_VERSION)
        choice.reasons |= dict.fromkeys((kinds.SPARSE, kinds.DELTA, kinds.KDA, kinds.LIGHTNING, kinds.MAMBA), reason)


def configure(stock: Callable[[Any], None], vllm_config: Any) -> None:
    refusals.check(vllm_config, current_platform.is_cpu())
    model, scheduler, cache = vllm_config.model_config, vllm_config.scheduler_config, vllm_config.cache_config
    asked = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
    stock(vllm_config)
    if not current_platform.is_cpu() or model is None or not model.use_mla:
        return
    # vLLM's own CPU operator misreads the views that latent attention gives it.
    if "-rotary_embedding" not in (operators := vllm_config.compilation_config.custom_ops):
        operators.append("-rotary_embedding")
    if model.architecture in choice.SPARSE_MODELS:  # without AMX, vLLM turns these off for its latent kernel's sake
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = asked


def adopt_model(vllm_config: Any) -> None:
    layers = vllm_config.compilation_config.static_forward_context.values()
    if "vllm.models.deepseek_v4.attention" in sys.modules and kinds.SPARSE not in choice.reasons:
        from rapt.integrations.vllm import compressed

        compressed.adopt(vllm_config)
    _logger.info_once("%s", kinds.summary(layers, choice.reasons, current_platform.is_cpu(), rapt.__version__))
    if any(f"vllm.model_executor.models.{module}" in sys.modules for module in FUSED_LAYERS):
        from rapt.integrations.vllm import fused

        fused.adopt(vllm_config)
    if current_platform.is_cuda():
        patches.watch_for_faults(_logger, vllm_config.parallel_config.world_size > 1)
    patches.make_room_for_recent(vllm_config, [layer for layer in layers if getattr(layer, "has_recent", False)])
