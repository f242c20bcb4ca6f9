"""Hooks that let SGLang allocate Rapt's small caches. Any other --kv-cache-dtype passes through them."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.mem_cache.platform_kv_cache_dtype import register_kv_cache_dtype
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from rapt.integrations.sglang import NAME
from rapt.integrations.sglang.rows import SMALL, Rows


def _check_settings(arguments: Any, stock: Callable[[Any], None]) -> None:
    """SGLang leaves new formats to other platforms."""
    settings = resolving_view(arguments)
    if settings.kv_cache_dtype not in SMALL:
        return stock(arguments)
    backends = (
        settings.prefill_attention_backend,
        settings.decode_attention_backend,
        settings.speculative_draft_attention_backend,
    )
    needs = {
        f"--attention-backend {NAME} for every step": settings.attention_backend != NAME
        or set(backends) - {None, NAME},
        "no --disaggregation-mode": settings.disaggregation_mode != "null",
        "no --enable-hierarchical-cache": settings.enable_hierarchical_cache,
        "no --enable-lmcache": settings.enable_lmcache,
        "no --enable-page-major-kv-layout": settings.enable_page_major_kv_layout,
    }
    for what, is_missed in needs.items():
        if is_missed:
            raise ValueError(f"--kv-cache-dtype {settings.kv_cache_dtype} needs {what}")
    return None


def _pool_class(stock: Callable[..., type], configurator: Any, *, kind: str, default: type) -> type:
    from rapt.integrations.sglang.pool import SmallPool

    format = SMALL.get(configurator.kv_cache_dtype_str)
    if not format or kind != "mha":
        return stock(configurator, kind=kind, default=default)
    if configurator.use_mla_backend or configurator.is_hybrid_swa:
        raise ValueError(
            f"--kv-cache-dtype {configurator.kv_cache_dtype_str} takes no latent layers, and windows only with "
            "--disable-hybrid-swa-memory"
        )
    return type(f"SmallPool_{format}", (SmallPool,), {"format": format})


def _token_bytes(stock: Callable[..., int], sizer: Any, kvc: Any, num_layers: int, dcp_size: int | None = None) -> int:
    """SGLang counts a byte for each element."""
    from sglang.srt.runtime_context import get_parallel

    size, format, model = stock(sizer, kvc, num_layers, dcp_size), SMALL.get(kvc.kv_cache_dtype_str), kvc.model_config
    if not format:
        return size
    rows = Rows(format, model.get_num_kv_heads(get_parallel().attn_tp_size), model.head_dim, model.v_head_dim)
    return size * sum(rows.widths()) // (rows.heads * (rows.head_size + rows.value_size))


def register() -> None:
    for name in SMALL:
        register_kv_cache_dtype(name)
    register_resolution_hook("handle_platform_kv_cache_dtype_compatibility")(_check_settings)
    hooks: dict[str, Callable[..., Any]] = {
        "mem_cache.kv_cache_configurator.KVCacheConfigurator._resolve_kv_pool_class": _pool_class,
        "model_executor.pool_configurator.DefaultPoolConfigurator._compute_cell_size": _token_bytes,
    }
    for target, hook in hooks.items():
        HookRegistry.register(f"sglang.srt.{target}", hook, HookType.AROUND)
