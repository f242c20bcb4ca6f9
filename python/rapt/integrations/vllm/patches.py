"""Everything of vLLM's that Rapt replaces, where vLLM has no extension point. `register` checks the version first."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.registry import AttentionBackendEnum

import rapt
from rapt.integrations.vllm import (
    BACKEND,
    CUDA_LAYERS_VERSION,
    LATENT_BACKEND,
    LATENT_PREFILL,
    SPARSE_BACKEND,
    delta,
    indexer,
    kinds,
)

_logger = init_logger("vllm.rapt")
_reasons: dict[str, str] = {}  # why a kind of layer was left
_latent_taken: set[bool] = set()  # whether Rapt took each latent or sparse layer that asked for a backend
_SPARSE_MODELS = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")


def _wrap(name: str, function: Callable[..., Any]) -> None:
    """The function gets the platform's own method first."""
    setattr(type(current_platform), name, staticmethod(functools.partial(function, getattr(current_platform, name))))


def _backend_for(config: Any) -> str:
    return SPARSE_BACKEND if config.use_sparse else LATENT_BACKEND if config.use_mla else BACKEND


def _objection(selected: Any, config: Any) -> str | None:
    """Why a layer keeps vLLM's backend."""
    if current_platform.is_cpu():  # which takes no name
        return None
    model = get_current_vllm_config().model_config
    architecture = model.architecture if model else ""
    # Without FlashAttention-4, vLLM itself names a backend for Gemma 4.
    is_default = selected == AttentionBackendEnum.TRITON_ATTN and architecture.startswith("Gemma4")
    if selected not in (None, AttentionBackendEnum.CUSTOM) and not is_default:
        return f"the backend {selected.name} is set"
    if config.use_sparse and (kinds.SPARSE in _reasons or architecture not in _SPARSE_MODELS):
        return _reasons.get(kinds.SPARSE, "the plug-in takes it only in DeepSeek-V3.2 and GLM-5")
    backend = resolve_obj_by_qualname(_backend_for(config))
    capability = current_platform.get_device_capability()
    return ", ".join(backend.validate_configuration(device_capability=capability, **config._asdict())) or None


def _choose_backend(stock: Any, selected_backend: Any, attn_selector_config: Any, **keywords: Any) -> Any:
    config = attn_selector_config
    objection = _objection(selected_backend, config)
    if config.use_mla:
        _latent_taken.add(not objection)
    if objection:
        _reasons[kinds.SPARSE if config.use_sparse else kinds.LATENT if config.use_mla else kinds.SOFTMAX] = objection
        return stock(selected_backend, attn_selector_config=config, **keywords)
    return _backend_for(config)


def _choose_prefill(stock: Any, *arguments: Any) -> Any:
    """A layer asks for this after its backend, unless its model names that."""
    return resolve_obj_by_qualname(LATENT_PREFILL) if _latent_taken == {True} else stock(*arguments)


def _configure_cpu(stock: Any, vllm_config: Any) -> None:
    model, scheduler, cache = vllm_config.model_config, vllm_config.scheduler_config, vllm_config.cache_config
    asked = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
    stock(vllm_config)
    if model is None or not model.use_mla:
        return
    # vLLM's own CPU operator misreads the views that latent attention gives it.
    if "-rotary_embedding" not in (operators := vllm_config.compilation_config.custom_ops):
        operators.append("-rotary_embedding")
    if model.architecture in _SPARSE_MODELS:  # without AMX, vLLM turns these off for its latent kernel's sake
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = asked


def _report(stock: Any, vllm_config: Any) -> None:
    """Each worker calls this once its model is built."""
    layers = vllm_config.compilation_config.static_forward_context.values()
    _logger.info_once("%s", kinds.summary(layers, _reasons, current_platform.is_cpu(), rapt.__version__))
    stock(vllm_config)


def take_indexer(layer: Any, choose: Callable[..., None], backend: type) -> None:
    """Its projections stay. `choose` gets its cache's name, q, k unless that is stored, the weights and the output."""
    model: Any = sys.modules[type(layer).__module__]
    if model.__name__ == "vllm.model_executor.models.deepseek_v2":

        def forward(hidden_states: Tensor, q: Tensor, k: Tensor, weights: Tensor) -> Any:
            choose(layer.k_cache.prefix, q, k, weights, layer.topk_indices_buffer)
            return layer.topk_indices_buffer

        model.per_token_group_quant_fp8, layer.indexer_op.forward = indexer.quantise, forward
    elif model.__name__ == "vllm.models.deepseek_v32.attention":

        def function(*given: Any, dense_mha_metadata_layer_name: str, **_: Any) -> None:
            choose(given[1], given[3], given[5], given[6], given[13], dense_mha_metadata_layer_name)

        model.sparse_attn_indexer = function
    else:
        raise NotImplementedError(
            f"Rapt takes the indexer of DeepSeek-V3.2 and GLM-5, but not that of {model.__name__}"
        )
    layer.k_cache.get_attn_backend = lambda: backend


@functools.cache
def apply(knows_cuda_layers: bool) -> None:
    _wrap("get_attn_backend_cls", _choose_backend)
    _wrap("get_mla_prefill_backend_cls", _choose_prefill)
    _wrap("update_block_size_for_backend", _report)
    if current_platform.is_cpu():
        from vllm.model_executor.layers.mamba.ops.cpu.gdn_attention import ops  # which module that is, varies

        _wrap("check_and_update_config", _configure_cpu)
        ops.fused_sigmoid_gating_delta_rule_update_cpu = delta.decode
        ops.fused_sigmoid_gating_delta_rule_update_spec_cpu = delta.verify
        ops.chunk_gated_delta_rule_cpu = delta.prefill
    elif knows_cuda_layers and current_platform.is_cuda():
        from rapt.integrations.vllm import recurrent

        recurrent.register()
    else:
        reason = "on CUDA the plug-in takes it only from vLLM {}.{} on".format(*CUDA_LAYERS_VERSION)
        _reasons.update(dict.fromkeys((kinds.SPARSE, kinds.DELTA, kinds.KDA, kinds.LIGHTNING), reason))
