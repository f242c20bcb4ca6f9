"""Rapt, in place of the flash-attn 3 that SGLang ships."""

from rapt.compat.sglang import *  # noqa: F403
