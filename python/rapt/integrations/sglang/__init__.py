"""The SGLang plug-in. SGLang loads it in every process, and it changes nothing until `--attention-backend rapt`."""

import functools
import logging
import pkgutil
from collections.abc import Callable
from typing import Any

import rapt

NAME = "rapt"
PAGE_SIZE = 16
_STREAM_OUTPUT = "sglang.srt.managers.scheduler_components.output_streamer.SchedulerOutputStreamer.stream_output"
_LINEAR_BACKEND = "sglang.srt.layers.attention.attention_registry._create_linear_attention_backend"
_ACCEPT = (
    "sglang.srt.layers.attention.hybrid_linear_attn_backend.HybridLinearAttnBackend.update_mamba_state_after_mtp_verify"
)
_DRAFT_BACKEND = "sglang.srt.speculative.draft_utils.DraftBackendFactory._create_backend"


def _stop_at_fault(*_arguments: Any, **_keywords: Any) -> None:
    """By the time that SGLang hands out a step's tokens it has waited for them."""
    try:
        rapt.check(wait=False)
    except ValueError as error:
        raise RuntimeError(f"Rapt's attention left NaN rows, so the engine stops: {error}") from error


def _linear_backend(create: Callable[..., Any], runner: Any, stock: type) -> Any:
    from rapt.integrations.sglang import delta, recent

    if reason := recent.objection():
        logging.getLogger(__name__).info("Rapt leaves the recurrent layers to SGLang, since %s.", reason)
    return create(runner, stock) if reason else delta.DeltaBackend(runner)


def _accept(
    stock: Callable[..., None],
    hybrid: Any,
    last_correct_step_indices: Any,
    mamba_track_indices: Any,
    mamba_steps_to_track: Any,
    model: Any,
    req_pool_indices: Any = None,
    state_slots: Any = None,
) -> None:
    from rapt.integrations.sglang.delta import DeltaBackend

    backend, last, tracks = hybrid.linear_attn_backend, last_correct_step_indices, mamba_track_indices
    if not isinstance(backend, DeltaBackend):
        return stock(hybrid, last, tracks, mamba_steps_to_track, model, req_pool_indices, state_slots)
    slots = state_slots or backend.forward_state_slots(len(last), tracks)
    return backend.accept(hybrid, last, None if tracks is None else mamba_steps_to_track, slots)


def _draft_backend(
    create: Callable[..., Any],
    factory: Any,
    role: str,
    makers: dict[str, Any],
    error: str,
    stamps_children: bool = False,
) -> Any:
    from rapt.integrations.sglang.backend import DraftSteps, RaptBackend

    def make() -> tuple[str, Any]:
        runner = factory.draft_model_runner
        return NAME, DraftSteps(runner, factory.speculative_num_steps) if stamps_children else RaptBackend(runner)

    return create(factory, role, makers | {NAME: make}, error, stamps_children)


@functools.cache
def _add_hooks() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    hooks = {
        _STREAM_OUTPUT: (_stop_at_fault, HookType.BEFORE),
        _LINEAR_BACKEND: (_linear_backend, HookType.AROUND),
        _ACCEPT: (_accept, HookType.AROUND),
        _DRAFT_BACKEND: (_draft_backend, HookType.AROUND),
    }
    for target, (hook, kind) in hooks.items():
        stock = pkgutil.resolve_name(target)
        HookRegistry.register(target, hook, kind)
        HookRegistry.apply_hooks()
        if pkgutil.resolve_name(target) is stock:  # SGLang only logs a failure
            raise RuntimeError(f"SGLang did not take Rapt's hook on {target}; another plug-in may have one there")


def _create(runner: Any) -> Any:
    from rapt.integrations.sglang.backend import RaptBackend

    backend = RaptBackend(runner)
    _add_hooks()
    return backend


def _default_pages(arguments: Any, stock: Callable[[Any], None]) -> None:
    """SGLang's own default is one token, which TMA cannot copy and for which a decode takes the general body."""
    from sglang.srt.arg_groups.overrides import declare_resolution, resolving_view

    stock(arguments)
    settings = resolving_view(arguments)
    if settings.attention_backend != NAME or settings.page_size is not None or settings.device != "cuda":
        return
    counts = max(settings.chunked_prefill_size, 0), settings.mamba_track_interval
    needs_tokens = settings.speculative_algorithm or settings.mamba_radix_cache_strategy == "no_buffer"
    if not needs_tokens and not any(count % PAGE_SIZE for count in counts):
        declare_resolution(arguments, NAME, page_size=PAGE_SIZE)


def register() -> None:
    import sglang

    if sglang.__version__.startswith("0."):  # which has only `rapt run`
        return
    from sglang.srt.arg_groups import choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    from rapt.integrations.sglang import recent, small

    small.register()
    recent.register()
    register_attention_backend(NAME)(_create)
    register_resolution_hook("handle_attention_backend_compatibility")(_default_pages)
    choices.add_attention_backend_choices([NAME])
    choices.add_deterministic_attention_backend_choices([NAME])
    choices.add_radix_supported_deterministic_attention_backend_choices([NAME])
