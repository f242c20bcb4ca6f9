"""Rapt: attention over paged KV caches, on CPUs, NVIDIA GPUs and other accelerators."""

from rapt import compat
from rapt._native import Plan, check, explain, sm_margin, version
from rapt.api import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    lightning_attn,
    merge_states,
    write_cache,
)
from rapt.support import ProviderInfo, Support, load_plugin, providers, supports

__version__: str = version()

__all__ = [
    "Plan",
    "ProviderInfo",
    "Support",
    "check",
    "compat",
    "explain",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "lightning_attn",
    "load_plugin",
    "merge_states",
    "providers",
    "sm_margin",
    "supports",
    "write_cache",
]
