"""Importing this registers `attn_implementation="rapt"`."""

from transformers import AttentionInterface, AttentionMaskInterface

from rapt.integrations.transformers import minimax
from rapt.integrations.transformers.attention import NAME, attend, make_mask

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)
minimax.replace_lightning_layers()
