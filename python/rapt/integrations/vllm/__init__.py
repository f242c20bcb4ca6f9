"""The vLLM plug-in. vLLM loads it in every process, and it does nothing unless RAPT_VLLM is 1."""

import os

BACKEND = "rapt.integrations.vllm.backend.RaptBackend"


def register() -> None:
    asked = os.environ.get("RAPT_VLLM", "")
    if asked in ("", "0"):
        return
    if asked != "1":
        raise ValueError(f"RAPT_VLLM is {asked!r}, expected 0 or 1")
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    # CUDA takes the custom slot when --attention-backend names it. The CPU platform always takes its own.
    register_backend(AttentionBackendEnum.CUSTOM, BACKEND)
    register_backend(AttentionBackendEnum.CPU_ATTN, BACKEND)
