"""Sparse latent attention and its indexer, as in DeepSeek-V3.2. Prompts and decodes take the same two calls.

On CUDA, prompts so short that every key would be chosen take latent attention's prefill, which has fewer products.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention import sparse_mla_attention as sparse
from vllm.platforms import current_platform

from rapt.integrations.vllm import indexer, patches
from rapt.integrations.vllm.backend import RaptBackend, RaptBuilder
from rapt.integrations.vllm.latent import LatentBackend, LatentBuilder, LatentImpl
from rapt.integrations.vllm.layer import Step


@dataclass
class SparseStep(Step):
    """vLLM absorbs the projections into the queries of what it takes for decodes."""

    num_decodes: int = 0
    num_decode_tokens: int = 0
    num_prefills: int = 0
    prefill: None = None
    shardq: None = None


class SparseBuilder(RaptBuilder):
    _cudagraph_support = LatentBuilder._cudagraph_support

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        self.dense, self.count = None, vllm_config.model_config.hf_text_config.index_topk
        if layer.prefill_backend and not vllm_config.attention_config.sparse_mla_force_mqa:
            self.dense = LatentBuilder(kv_cache_spec, layer_names, vllm_config, device)
            self.reorder_batch_threshold = self.dense.reorder_batch_threshold

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        m = common_attn_metadata
        if self.dense and m.max_query_len > self.reorder_batch_threshold:
            first_prompt = (m.query_start_loc_cpu.diff() > self.reorder_batch_threshold).nonzero()[0]
            if m.seq_lens_cpu_upper_bound[first_prompt:].max() <= self.count:
                dense = self.dense.build(common_prefix_len, m)
                dense.prefill.route = sparse.SparseMLAPrefillRoute.DENSE_MHA
                return dense
        step = super().build(common_prefix_len, m)
        return SparseStep(**vars(step), num_decodes=len(step.seq_lens), num_decode_tokens=step.num_actual_tokens)


def _choose(name: str, q: Tensor, k: Tensor | None, weights: Tensor, out: Tensor, reader: str = "") -> None:
    """`reader` names the layer that reads the result, if vLLM lets it do without."""
    context = get_forward_context()
    steps = context.attn_metadata
    if isinstance(steps, dict) and (not reader or steps[reader].num_decodes):  # vLLM may be measuring its memory
        indexer.choose(q, k, weights, context.no_compile_layers[name].kv_cache, steps[name], out)


# So that torch.compile does not capture one step's metadata.
_operator = torch.library.custom_op("rapt::vllm_indexer", _choose, mutates_args=["out"])


class SparseImpl(LatentImpl, sparse.SharedTopkIndicesBuffer):
    is_sparse, supports_dense_mha_prefill = True, current_platform.is_cuda()

    def __init__(self, topk_indices_buffer: Tensor | None, index_group_builder: Any = None, **layer: Any) -> None:
        if layer["indexer"] is not None:  # or the layer takes an earlier one's indices
            patches.take_indexer(layer["indexer"], _operator, RaptBackend)
        super().__init__(**layer)
        self.init_topk_indices_buffer(layer["indexer"], topk_indices_buffer)

    def record_logical_topk_ready(self) -> None:
        """The indices are written and read on one stream."""

    def prepare_for_batch(self, attn_metadata: Any) -> None:
        """Nothing is planned."""

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any) -> tuple[Tensor, None]:
        (absorbed, rotated), step = q, attn_metadata if isinstance(attn_metadata, Step) else attn_metadata.decode.step
        indices = self.topk_indices_buffer[: len(absorbed), None]
        return self.layer.attend(absorbed, rotated, kv_c_and_k_pe_cache, step, layer._k_scale, indices), None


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
