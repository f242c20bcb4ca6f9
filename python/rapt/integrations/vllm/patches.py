"""Everything of vLLM's that Rapt replaces, where vLLM has no extension point. `register` checks the version first."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm import ModelRegistry, envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.kv_cache_interface import MambaSpec

import rapt
from rapt.integrations.vllm import (
    BACKEND,
    CUDA_LAYERS_VERSION,
    FUSED_LAYERS,
    LATENT_BACKEND,
    LATENT_PREFILL,
    SPARSE_BACKEND,
    delta,
    faults,
    indexer,
    kinds,
    refusals,
)

_logger = init_logger("vllm.rapt")
_reasons: dict[str, str] = {}  # why a kind of layer was left
_latent_taken: set[bool] = set()  # whether Rapt took each latent or sparse layer that asked for a backend
_indexers: set[str] = set()  # the names of the caches of those that Rapt took
_SPARSE_MODELS = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")


def _wrap(owner: object, name: str, function: Callable[..., Any]) -> None:
    """Replaces a method in the owner's class. The function gets vLLM's own first."""
    setattr(type(owner), name, staticmethod(functools.partial(function, getattr(owner, name))))


def _backend_for(config: Any) -> str:
    return SPARSE_BACKEND if config.use_sparse else LATENT_BACKEND if config.use_mla else BACKEND


def _is_gemma4(vllm_config: Any) -> bool:
    return bool(vllm_config.model_config and vllm_config.model_config.architecture.startswith("Gemma4"))


def _objection(selected: Any, config: Any) -> str | None:
    """Why a layer keeps vLLM's backend."""
    model = get_current_vllm_config().model_config
    if model and model.is_diffusion:
        return "a diffusion model has causal and bidirectional requests in one step"
    if current_platform.is_cpu():  # which takes no name
        return None
    if selected not in (None, AttentionBackendEnum.CUSTOM):
        return f"the backend {selected.name} is set"
    if config.use_sparse and (kinds.SPARSE in _reasons or not model or model.architecture not in _SPARSE_MODELS):
        return _reasons.get(kinds.SPARSE, "the plug-in takes it only in DeepSeek-V3.2 and GLM-5")
    from rapt.integrations.vllm.backend import objection_to_shards

    if config.use_dcp and not config.use_mla and (reason := objection_to_shards(config.has_sliding_window)):
        return reason
    backend = resolve_obj_by_qualname(_backend_for(config))
    capability = current_platform.get_device_capability()
    return ", ".join(backend.validate_configuration(device_capability=capability, **config._asdict())) or None


def _choose_backend(stock: Any, selected_backend: Any, attn_selector_config: Any, **keywords: Any) -> Any:
    config = attn_selector_config
    objection = _objection(selected_backend, config)
    if config.use_mla:
        _latent_taken.add(not objection)
    if objection and config.kv_cache_dtype == "k8v4":
        raise NotImplementedError(f"only Rapt has --kv-cache-dtype k8v4, and it leaves a layer to vLLM: {objection}")
    if objection:
        _reasons[kinds.SPARSE if config.use_sparse else kinds.LATENT if config.use_mla else kinds.SOFTMAX] = objection
        if selected_backend == AttentionBackendEnum.CUSTOM and _is_gemma4(get_current_vllm_config()):
            selected_backend = AttentionBackendEnum.TRITON_ATTN
        return stock(selected_backend, attn_selector_config=config, **keywords)
    return _backend_for(config)


def _configure_gemma4(stock: Any, vllm_config: Any) -> None:
    """Without FlashAttention-4, vLLM itself names Triton's backend. That must not pass for the user's choice."""
    attention, asked = vllm_config.attention_config, vllm_config.attention_config.backend
    stock(vllm_config)
    if asked is None and attention.backend == AttentionBackendEnum.TRITON_ATTN and _is_gemma4(vllm_config):
        attention.backend = AttentionBackendEnum.CUSTOM


def _choose_prefill(stock: Any, *arguments: Any) -> Any:
    """A layer asks for this after its backend, unless its model names that."""
    return resolve_obj_by_qualname(LATENT_PREFILL) if _latent_taken == {True} else stock(*arguments)


def _configure(stock: Any, vllm_config: Any) -> None:
    refusals.check(vllm_config, current_platform.is_cpu())
    model, scheduler, cache = vllm_config.model_config, vllm_config.scheduler_config, vllm_config.cache_config
    asked = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching
    stock(vllm_config)
    if not current_platform.is_cpu() or model is None or not model.use_mla:
        return
    # vLLM's own CPU operator misreads the views that latent attention gives it.
    if "-rotary_embedding" not in (operators := vllm_config.compilation_config.custom_ops):
        operators.append("-rotary_embedding")
    if model.architecture in _SPARSE_MODELS:  # without AMX, vLLM turns these off for its latent kernel's sake
        scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens, cache.enable_prefix_caching = asked


@functools.cache
def _watch_for_faults(has_peers: bool) -> None:
    """Tokens leave a worker through these methods, which have waited for them by then."""
    from vllm.v1.outputs import AsyncModelRunnerOutput
    from vllm.v1.worker.gpu_worker import Worker

    watch = faults.Watch(_logger, exits=has_peers)
    watch.follow(Worker, "execute_model")
    watch.follow(Worker, "sample_tokens")
    for output in AsyncModelRunnerOutput.__subclasses__():
        watch.follow(output, "get_output")


def _make_room_for_recent(vllm_config: Any, layers: list[Any]) -> None:
    """vLLM sizes its pages by what the model's class says of its states."""
    if not layers:
        return
    model = vllm_config.model_config
    kind = ModelRegistry.resolve_model_cls(model.architecture, model_config=model)[0]
    stock = vars(kind).get("stock_specs") or getattr(kind, "get_mamba_specs_from_config", lambda _: ())
    own = MambaSpec(block_size=-1, shapes=layers[0].get_state_shape(), dtypes=layers[0].get_state_dtype())
    kind.stock_specs, kind.get_mamba_specs_from_config = stock, staticmethod(lambda config: (*stock(config), own))


def _start(stock: Any, vllm_config: Any) -> None:
    """Each worker calls this once its model is built."""
    layers = vllm_config.compilation_config.static_forward_context.values()
    if "vllm.models.deepseek_v4.attention" in sys.modules:
        from rapt.integrations.vllm import compressed

        compressed.adopt(vllm_config)
    _logger.info_once("%s", kinds.summary(layers, _reasons, current_platform.is_cpu(), rapt.__version__))
    if any(f"vllm.model_executor.models.{module}" in sys.modules for module in FUSED_LAYERS):
        from rapt.integrations.vllm import fused

        fused.adopt(vllm_config)
    if current_platform.is_cuda():
        _watch_for_faults(vllm_config.parallel_config.world_size > 1)
    _make_room_for_recent(vllm_config, [layer for layer in layers if getattr(layer, "has_recent", False)])
    stock(vllm_config)


def _shared_indexer(stock: Callable[..., Any], choose: Callable[..., None]) -> Callable[..., Any]:
    """One function serves every layer of its module, a drafter's too, which may have been left to vLLM."""

    def function(*given: Any, **keywords: Any) -> Any:
        if given[1] not in _indexers:
            return stock(*given, **keywords)
        return choose(given[1], given[3], given[5], given[6], given[13], keywords["dense_mha_metadata_layer_name"])

    return function


def take_indexer(layer: Any, choose: Callable[..., None], backend: type) -> None:
    """Its projections stay. `choose` gets its cache's name, q, k unless that is stored, the weights and the output."""
    model: Any = sys.modules[type(layer).__module__]
    if model.__name__ == "vllm.model_executor.models.deepseek_v2":

        def forward(hidden_states: Tensor, q: Tensor, k: Tensor, weights: Tensor) -> Any:
            choose(layer.k_cache.prefix, q, k, weights, layer.topk_indices_buffer)
            return layer.topk_indices_buffer

        layer.indexer_op.forward = forward
        if current_platform.is_cpu():  # where no indexer is left to vLLM
            model.per_token_group_quant_fp8 = indexer.quantise
    elif model.__name__ == "vllm.models.deepseek_v32.attention":
        if not _indexers:
            model.sparse_attn_indexer = _shared_indexer(model.sparse_attn_indexer, choose)
        _indexers.add(layer.k_cache.prefix)
    else:
        raise NotImplementedError(
            f"Rapt takes the indexer of DeepSeek-V3.2 and GLM-5, but not that of {model.__name__}"
        )
    layer.k_cache.get_attn_backend = lambda: backend


def _take_cpu_delta_rule() -> None:
    from vllm.model_executor.layers.mamba.ops.cpu.gdn_attention import ops  # which module that is, varies

    if envs.VLLM_BATCH_INVARIANT:
        _reasons[kinds.DELTA] = kinds.NOT_INVARIANT
    else:
        ops.fused_sigmoid_gating_delta_rule_update_cpu, ops.chunk_gated_delta_rule_cpu = delta.decode, delta.prefill


@functools.cache
def apply(knows_cuda_layers: bool) -> None:
    _wrap(current_platform, "check_and_update_config", _configure)
    _wrap(current_platform, "get_attn_backend_cls", _choose_backend)
    _wrap(current_platform, "get_mla_prefill_backend_cls", _choose_prefill)
    _wrap(current_platform, "update_block_size_for_backend", _start)
    if current_platform.is_cpu():
        _take_cpu_delta_rule()
        return
    from vllm.model_executor.models.config import Gemma4Config

    _wrap(Gemma4Config(), "verify_and_update_config", _configure_gemma4)
    if knows_cuda_layers and current_platform.is_cuda():
        from rapt.integrations.vllm import recurrent

        recurrent.register()
    else:
        reason = "on CUDA the plug-in takes it only from vLLM {}.{} on".format(*CUDA_LAYERS_VERSION)
        _reasons.update(dict.fromkeys((kinds.SPARSE, kinds.DELTA, kinds.KDA, kinds.LIGHTNING, kinds.MAMBA), reason))
