"""The vLLM plug-in. vLLM loads it in every process, and it does nothing unless RAPT_VLLM is 1."""

import os
import re
from importlib.metadata import entry_points
from pathlib import Path

VERSIONS = ((0, 32), (0, 36))  # the first and last that the backend has been checked against
FUSED_LAYERS = {"qwen3": "Qwen3Attention", "qwen3_next": "Qwen3NextAttention"}  # by their modules in vLLM
CUDA_LAYERS_VERSION = (0, 35)  # the first for recurrent and sparse layers on CUDA, which follow vLLM's insides closely
K8V4_VERSION = (0, 35)  # the first that takes a cache type of a plug-in's
PLATFORM = "rapt.integrations.vllm.platform.RaptPlatform"
BACKEND = "rapt.integrations.vllm.backend.RaptBackend"
LATENT_BACKEND = "rapt.integrations.vllm.latent.LatentBackend"
LATENT_PREFILL = "rapt.integrations.vllm.latent.LatentPrefill"
SPARSE_BACKEND = "rapt.integrations.vllm.sparse.SparseBackend"


def _register_k8v4() -> None:
    import torch
    from vllm.config.cache import register_kv_cache_dtype
    from vllm.v1.kv_cache_interface import KVQuantMode

    handler = {"name": "k8v4", "torch_dtype": lambda _: torch.uint8, "quant_mode": lambda _: KVQuantMode.CUSTOM}
    register_kv_cache_dtype("k8v4")(type("K8V4", (), handler))


def _checked_version(name: str, root: Path) -> tuple[int, ...]:
    from rapt.integrations.vllm.interfaces import moved

    version, (first, last) = tuple(map(int, re.findall(r"\d+", name)[:2])), (".".join(map(str, x)) for x in VERSIONS)
    if version < VERSIONS[0]:
        raise NotImplementedError(f"vLLM is {name}, and Rapt's backend needs {first} or later; unset RAPT_VLLM")
    if version > VERSIONS[1] and (changed := moved(root)):
        raise NotImplementedError(
            f"vLLM is {name}, and has changed what Rapt's backend uses of {last}: {', '.join(changed)}; "
            "upgrade Rapt, or unset RAPT_VLLM"
        )
    return version


def platform_class() -> str | None:
    """vLLM only logs what this raises, so `register` does the checking. It allows one platform of a plug-in's."""
    if os.environ.get("RAPT_VLLM") != "1" or len(entry_points(group="vllm.platform_plugins")) > 1:
        return None
    from rapt.integrations.vllm.platform import stock_name

    return stock_name() and PLATFORM


def register() -> None:
    asked = os.environ.get("RAPT_VLLM", "")
    if asked in ("", "0"):
        return
    if asked != "1":
        raise ValueError(f"RAPT_VLLM is {asked!r}, expected 0 or 1")
    import vllm

    version = _checked_version(vllm.__version__, Path(vllm.__file__).parent)
    from vllm import envs
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    from rapt.integrations.vllm import startup

    # Only the names listed there enter the compile cache's key and reach Ray's actors.
    envs.environment_variables["RAPT_VLLM"] = lambda: asked
    register_backend(AttentionBackendEnum.CUSTOM, BACKEND)
    if version >= K8V4_VERSION:
        _register_k8v4()
    startup.register_layers(version >= CUDA_LAYERS_VERSION)
