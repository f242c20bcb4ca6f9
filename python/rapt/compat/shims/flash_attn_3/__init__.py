"""Rapt, in place of flash-attn 3."""

from rapt.fa3 import *  # noqa: F403
