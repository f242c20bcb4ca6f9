"""Rapt: attention over paged KV caches, on CPUs and NVIDIA GPUs."""

from rapt._native import Plan, check, explain, version
from rapt.api import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    lightning_attn,
    merge_states,
    write_cache,
)

__version__: str = version()

__all__ = [
    "Plan",
    "check",
    "explain",
    "flash_attn_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "lightning_attn",
    "merge_states",
    "write_cache",
]
