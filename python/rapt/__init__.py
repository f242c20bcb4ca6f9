"""Rapt: attention over paged KV caches, on CPUs, NVIDIA GPUs and other accelerators."""

from rapt import api, cache, compat, recurrent, sparse
from rapt._native import Plan, check, explain, sm_margin, version
from rapt.api import *  # noqa: F403
from rapt.cache import *  # noqa: F403
from rapt.recurrent import *  # noqa: F403
from rapt.sparse import *  # noqa: F403
from rapt.support import ProviderInfo, Support, kernels, load_plugin, providers, supports

__version__: str = version()

__all__ = [
    "Plan", "ProviderInfo", "Support", "check", "compat", "explain", "kernels", "load_plugin", "providers", "sm_margin",
    "supports",
]  # fmt: skip
__all__ += api.__all__
__all__ += cache.__all__
__all__ += recurrent.__all__
__all__ += sparse.__all__
