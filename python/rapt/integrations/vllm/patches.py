"""What Rapt replaces where vLLM has no extension point, beside the layers of fused.py and compressed.py."""

import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

from vllm import ModelRegistry
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import MambaSpec

from rapt.integrations.vllm import choice, delta, faults, indexer

_indexers: set[str] = set()  # the names of the caches of those that Rapt took


def keep_gemma4_unnamed() -> None:
    """Without FlashAttention-4, vLLM itself names Triton's backend. That must not pass for the user's choice."""
    from vllm.model_executor.models.config import Gemma4Config

    stock = Gemma4Config.verify_and_update_config

    def configure(vllm_config: Any) -> None:
        attention, asked = vllm_config.attention_config, vllm_config.attention_config.backend
        stock(vllm_config)
        if asked is None and attention.backend == AttentionBackendEnum.TRITON_ATTN and choice.is_gemma4(vllm_config):
            attention.backend = AttentionBackendEnum.CUSTOM

    Gemma4Config.verify_and_update_config = staticmethod(configure)


@functools.cache
def watch_for_faults(logger: logging.Logger, has_peers: bool) -> None:
    """Tokens leave a worker through these methods, which have waited for them by then."""
    from vllm.v1.outputs import AsyncModelRunnerOutput
    from vllm.v1.worker.gpu_worker import Worker

    watch = faults.Watch(logger, exits=has_peers)
    watch.follow(Worker, "execute_model")
    watch.follow(Worker, "sample_tokens")
    for output in AsyncModelRunnerOutput.__subclasses__():
        watch.follow(output, "get_output")


def make_room_for_recent(vllm_config: Any, layers: list[Any]) -> None:
    """vLLM sizes its pages by what the model's class says of its states."""
    if not layers:
        return
    model = vllm_config.model_config
    kind = ModelRegistry.resolve_model_cls(model.architecture, model_config=model)[0]
    stock = vars(kind).get("stock_specs") or getattr(kind, "get_mamba_specs_from_config", lambda _: ())
    own = MambaSpec(block_size=-1, shapes=layers[0].get_state_shape(), dtypes=layers[0].get_state_dtype())
    kind.stock_specs, kind.get_mamba_specs_from_config = stock, staticmethod(lambda config: (*stock(config), own))


def _shared_indexer(stock: Callable[..., Any]) -> Callable[..., Any]:
    """One function serves every layer of its module, a drafter's too, which may have been left to vLLM."""
    from rapt.integrations.vllm.selection import choose

    def function(*given: Any, **keywords: Any) -> Any:
        if given[1] not in _indexers:
            return stock(*given, **keywords)
        return choose(given[1], given[3], given[5], given[6], given[13], 1, keywords["dense_mha_metadata_layer_name"])

    return function


def take_cache(cache: Any, backend: type) -> None:
    """For a cache that names its backend itself."""
    cache.is_rapts, cache.get_attn_backend = True, lambda: backend


def take_indexer(layer: Any, backend: type) -> None:
    """DeepSeek-V3.2's model for CUDA bypasses the operator of selection.py, and calls its function."""
    model: Any = sys.modules[type(layer).__module__]
    if model.__name__ == "vllm.models.deepseek_v32.attention":
        if not _indexers:
            model.sparse_attn_indexer = _shared_indexer(model.sparse_attn_indexer)
        _indexers.add(layer.k_cache.prefix)
    elif model.__name__ != "vllm.model_executor.models.deepseek_v2":
        raise NotImplementedError(
            f"Rapt takes the indexer of DeepSeek-V3.2 and GLM-5, but not that of {model.__name__}"
        )
    elif current_platform.is_cpu():  # where no indexer is left to vLLM
        model.per_token_group_quant_fp8 = indexer.quantise
    take_cache(layer.k_cache, backend)


def take_cpu_delta_rule() -> None:
    from vllm.model_executor.layers.mamba.ops.cpu.gdn_attention import ops  # which module that is, varies

    ops.fused_sigmoid_gating_delta_rule_update_cpu, ops.chunk_gated_delta_rule_cpu = delta.decode, delta.prefill
