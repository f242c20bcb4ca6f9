"""vLLM's platform with Rapt's choices. vLLM imports this while it finds its platform, before most of it can load."""

import functools
from typing import Any

from vllm import platforms
from vllm.utils.import_utils import resolve_obj_by_qualname


@functools.cache
def _on_rapt(stock: Any) -> type:
    class RaptPlatform(stock):
        is_rapts = True

        @classmethod
        def check_and_update_config(cls, vllm_config: Any) -> None:
            from rapt.integrations.vllm import startup

            startup.configure(super().check_and_update_config, vllm_config)

        @classmethod
        def update_block_size_for_backend(cls, vllm_config: Any) -> None:
            """Each worker calls this once its model is built."""
            from rapt.integrations.vllm import startup

            startup.adopt_model(vllm_config)
            super().update_block_size_for_backend(vllm_config)

        @classmethod
        def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, **keywords: Any) -> Any:
            from rapt.integrations.vllm import choice

            stock = functools.partial(
                super().get_attn_backend_cls, attn_selector_config=attn_selector_config, **keywords
            )
            return choice.backend(stock, selected_backend, attn_selector_config)

        @classmethod
        def get_mla_prefill_backend_cls(cls, *arguments: Any) -> Any:
            from rapt.integrations.vllm import choice

            return choice.latent_prefill() or super().get_mla_prefill_backend_cls(*arguments)

    RaptPlatform.__qualname__ = "RaptPlatform"  # by which pickle finds it
    return RaptPlatform


def stock_name() -> str | None:
    return platforms.cuda_platform_plugin() or platforms.cpu_platform_plugin()  # type: ignore[no-any-return]


def __getattr__(name: str) -> type:
    if name != "RaptPlatform":
        raise AttributeError(name)
    return _on_rapt(resolve_obj_by_qualname(stock_name()))


def adopt_current() -> None:
    """vLLM asks for no platform of Rapt's under VLLM_TARGET_DEVICE, or if imported before RAPT_VLLM was set."""
    current: Any = type(platforms.current_platform)
    if not hasattr(current, "is_rapts"):
        platforms.current_platform.__class__ = _on_rapt(current)
