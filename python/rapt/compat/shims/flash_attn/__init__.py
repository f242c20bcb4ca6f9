"""Rapt, in place of flash-attn 2."""

from rapt.fa2 import *  # noqa: F403

__version__ = "2.8.3"
