"""Makes SGLang's slots for the delta rule large enough for `recent`, if Rapt is to run those layers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import (
    attention_backends,
    get_context,
    get_disagg,
    get_exec,
    get_parallel,
    get_spec,
    process_model_config,
)

from rapt._arrays import MAX_DRAFTS
from rapt.integrations.sglang import NAME
from rapt.integrations.sglang.states import Slots


def _drafts() -> int:
    return int(get_spec().speculative_num_draft_tokens - 1 if get_spec().speculative_algorithm else 0)


def objection() -> str | None:
    """Why the layers stay SGLang's. Most of these read a state by its shape."""
    from sglang.srt.configs.hybrid_arch import linear_state_dtype
    from sglang.srt.configs.qwen3_next import Qwen3NextConfig

    if not get_context().is_config_namespace_published("exec") or set(attention_backends()) != {NAME}:
        return "another attention backend is set"
    model, settings = process_model_config(), get_exec()
    is_invariant = settings.deterministic.enable_deterministic_inference
    found = {
        "the model is not of Qwen3-Next's family": not isinstance(model.hf_text_config, Qwen3NextConfig),
        "ReplaySSM is on": settings.mamba.enable_linear_replayssm or settings.mamba.enable_linear_replayssm_spec,
        "checkpoints are in int8": settings.mamba.enable_int8_mamba_checkpoint,
        "a megakernel is on": settings.kernel.enable_nvidia_megakernel,
        "disaggregation is on": get_disagg().disaggregation_mode != "null",
        f"a step has more than {MAX_DRAFTS} drafts": _drafts() > MAX_DRAFTS,
        "drafts pass through a pipeline": _drafts() and get_parallel().pp_size > 1,
        "the states are not in fp32": linear_state_dtype(model)
        not in (torch.float32, *[model.dtype] * (not is_invariant)),
    }
    return next((reason for reason, holds in found.items() if holds), None)


def slots_of(shape: Any) -> Slots:
    sizes = shape.temporal[0], shape.num_k_heads_per_tp, shape.state_size, shape.head_dim
    return Slots(*sizes, process_model_config().dtype, shape.conv_kernel, _drafts())


def _shape(stock: Callable[..., Any], **sizes: Any) -> Any:
    shape = stock(**sizes)
    if objection():
        return shape
    from sglang.srt.configs.hybrid_arch import linear_state_dtype

    return dataclasses.replace(shape, temporal=slots_of(shape).shape(linear_state_dtype(process_model_config())))


def _without_states_for_drafts(configurator: Any) -> None:
    if not objection():
        configurator.allocate_intermediate_ssm = False


def register() -> None:
    HookRegistry.register("sglang.srt.configs.mamba_utils.Mamba2StateShape.create", _shape, HookType.AROUND)
    pools = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator.__post_init__"
    HookRegistry.register(pools, _without_states_for_drafts, HookType.BEFORE)
