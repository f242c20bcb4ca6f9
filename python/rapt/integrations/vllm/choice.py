"""Which of vLLM's softmax, latent and sparse layers get Rapt's backends, and why the others do not."""

from collections.abc import Callable
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from rapt.integrations.vllm import BACKEND, LATENT_BACKEND, LATENT_PREFILL, SPARSE_BACKEND, kinds

SPARSE_MODELS = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")

reasons = {kinds.POOLING: "its states are paged for the prefix cache"}  # why a kind of layer was left
_latent_taken: set[bool] = set()  # whether Rapt took each latent or sparse layer that asked for a backend


def is_gemma4(vllm_config: Any) -> bool:
    return bool(vllm_config.model_config and vllm_config.model_config.architecture.startswith("Gemma4"))


def _backend_for(config: Any) -> str:
    return SPARSE_BACKEND if config.use_sparse else LATENT_BACKEND if config.use_mla else BACKEND


def _objection(selected: Any, config: Any) -> str | None:
    model = get_current_vllm_config().model_config
    if model and model.is_diffusion:
        return "a diffusion model has causal and bidirectional requests in one step"
    if current_platform.is_cpu():  # which takes no name
        return None
    if selected not in (None, AttentionBackendEnum.CUSTOM):
        return f"the backend {selected.name} is set"
    if config.use_sparse and (kinds.SPARSE in reasons or not model or model.architecture not in SPARSE_MODELS):
        return reasons.get(kinds.SPARSE, "the plug-in takes it only in DeepSeek-V3.2, DeepSeek-V4 and GLM-5")
    from rapt.integrations.vllm.backend import objection_to_shards

    if config.use_dcp and (reason := objection_to_shards(config.has_sliding_window)):
        return reason
    backend = resolve_obj_by_qualname(_backend_for(config))
    capability = current_platform.get_device_capability()
    return ", ".join(backend.validate_configuration(device_capability=capability, **config._asdict())) or None


def backend(stock: Callable[[Any], Any], selected: Any, config: Any) -> Any:
    """`stock` is vLLM's own choice, given the backend that is set."""
    objection = _objection(selected, config)
    if config.use_mla:
        _latent_taken.add(not objection)
    if not objection:
        return _backend_for(config)
    if config.kv_cache_dtype == "k8v4":
        raise NotImplementedError(f"only Rapt has --kv-cache-dtype k8v4, and it leaves a layer to vLLM: {objection}")
    reasons[kinds.SPARSE if config.use_sparse else kinds.LATENT if config.use_mla else kinds.SOFTMAX] = objection
    if selected == AttentionBackendEnum.CUSTOM and is_gemma4(get_current_vllm_config()):
        selected = AttentionBackendEnum.TRITON_ATTN
    return stock(selected)


def latent_prefill() -> Any:
    """A layer asks for this after its backend, unless its model names that."""
    return resolve_obj_by_qualname(LATENT_PREFILL) if _latent_taken == {True} else None
