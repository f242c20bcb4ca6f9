"""Sparse latent attention and its indexer, as in DeepSeek-V3.2. Prompts and decodes take the same two calls."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer

from rapt.integrations.vllm import indexer, patches
from rapt.integrations.vllm.backend import RaptBackend, RaptBuilder
from rapt.integrations.vllm.latent import LatentBackend, LatentImpl
from rapt.integrations.vllm.layer import Step


@dataclass
class SparseStep(Step):
    """vLLM absorbs the projections into the queries of what it takes for decodes."""

    num_decodes: int = 0
    num_decode_tokens: int = 0
    num_prefills: int = 0


class SparseBuilder(RaptBuilder):
    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> SparseStep:
        step = super().build(common_prefix_len, common_attn_metadata)
        return SparseStep(**vars(step), num_decodes=len(step.seq_lens), num_decode_tokens=step.num_actual_tokens)


@torch.library.custom_op("rapt::vllm_indexer", mutates_args=["out"])
def _choose(name: str, q: Tensor, k: Tensor, weights: Tensor, out: Tensor) -> None:
    """An operator, so that torch.compile does not capture one step's metadata."""
    context = get_forward_context()
    if isinstance(context.attn_metadata, dict):  # or vLLM is measuring its memory
        indexer.choose(q, k, weights, context.no_compile_layers[name].kv_cache, context.attn_metadata[name], out)


def _choose_keys(layer: Any, hidden_states: Tensor, q: Tensor, k: Tensor, weights: Tensor) -> Any:
    _choose(layer.k_cache.prefix, q, k, weights, layer.topk_indices_buffer)
    return layer.topk_indices_buffer


class SparseImpl(LatentImpl, SharedTopkIndicesBuffer):
    is_sparse, supports_dense_mha_prefill = True, False

    def __init__(self, topk_indices_buffer: Tensor | None, index_group_builder: Any = None, **layer: Any) -> None:
        if layer["indexer"] is not None:  # or the layer takes an earlier one's indices
            patches.take_indexer(layer["indexer"], _choose_keys, RaptBackend)
        super().__init__(**layer)
        self.init_topk_indices_buffer(layer["indexer"], topk_indices_buffer)

    def record_logical_topk_ready(self) -> None:
        """The indices are written and read on one stream."""

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any) -> tuple[Tensor, None]:
        (absorbed, rotated), indices = q, self.topk_indices_buffer[: attn_metadata.num_actual_tokens, None]
        return self.layer.attend(absorbed, rotated, kv_c_and_k_pe_cache, attn_metadata, layer._k_scale, indices), None


class SparseBackend(LatentBackend):
    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> Any:
        return SparseBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True
