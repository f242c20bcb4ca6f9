"""Sparse latent attention and its indexer, as in DeepSeek-V3.2. Prompts and decodes take the same two calls.

On CUDA, prompts so short that every key would be chosen take latent attention's prefill, which has fewer products. The
beginnings of longer ones are dense too, if `runs.cut` finds that it pays.
"""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention import mla_attention as mla
from vllm.model_executor.layers.attention import sparse_mla_attention as sparse
from vllm.platforms import current_platform

import rapt
from rapt.integrations.vllm import patches, runs
from rapt.integrations.vllm.backend import RaptBackend, RaptBuilder
from rapt.integrations.vllm.latent import LatentBackend, LatentBuilder, LatentImpl
from rapt.integrations.vllm.layer import Step


@dataclass(kw_only=True)
class SparseStep(Step, mla.MLACommonMetadata[Any]):
    """vLLM absorbs the projections into the queries of what it takes for decodes.

    Its KV connectors know a latent cache by the second base.
    """

    seq_lens: Tensor  # named again, since they follow that base's defaults
    block_table: Tensor
    num_reqs: int
    num_decodes: int = 0
    num_decode_tokens: int = 0
    num_prefills: int = 0
    first_row: int = 0  # of the chosen keys
    parts: list[tuple[runs.Run, "SparseStep"]] = field(default_factory=list)  # vLLM takes a cut step for a dense one


def _as_decodes(step: Step, first_row: int = 0) -> SparseStep:
    requests, tokens = len(step.seq_lens), step.num_actual_tokens
    return SparseStep(
        **vars(step), num_reqs=requests, num_decodes=requests, num_decode_tokens=tokens, first_row=first_row
    )


class SparseBuilder(RaptBuilder):
    _cudagraph_support = LatentBuilder._cudagraph_support

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        for layer in layers:
            layer.impl.forward_layer = layer.forward_impl
        self.dense, self.count = None, vllm_config.model_config.hf_text_config.index_topk
        if layers[0].prefill_backend and not vllm_config.attention_config.sparse_mla_force_mqa:
            self.dense = LatentBuilder(kv_cache_spec, layer_names, vllm_config, device)
            self.reorder_batch_threshold = self.dense.reorder_batch_threshold

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        m = common_attn_metadata
        step = super().build(common_prefix_len, m)
        if not self.dense or m.max_query_len <= self.reorder_batch_threshold:
            return _as_decodes(step)
        queries, lengths = m.query_start_loc_cpu.diff(), m.seq_lens_cpu_upper_bound
        route = sparse.SparseMLAPrefillRoute.DENSE_MHA
        if lengths[(queries > self.reorder_batch_threshold).nonzero()[0] :].max() <= self.count:
            dense = self.dense.build(common_prefix_len, m)
            dense.prefill.route = route
            return dense
        cut = runs.cut(queries.tolist(), lengths[: len(queries)].tolist(), self.count, self.reorder_batch_threshold)
        if not cut:
            return _as_decodes(step)
        parts = [(run, _as_decodes(run.of(step), run.rows.start)) for run in cut]
        return SparseStep(**vars(step), num_reqs=m.num_reqs, prefill=SimpleNamespace(route=route), parts=parts)


class SparseImpl(LatentImpl, sparse.SharedTopkIndicesBuffer):
    is_sparse, supports_dense_mha_prefill = True, current_platform.is_cuda()
    supports_pcp = supports_dcp = can_return_lse_for_decode = False  # the indexer would see only its own rank's keys

    def __init__(self, topk_indices_buffer: Tensor | None, index_group_builder: Any = None, **layer: Any) -> None:
        if layer["indexer"] is not None:  # or the layer takes an earlier one's indices
            patches.take_indexer(layer["indexer"], RaptBackend)
        super().__init__(**layer)
        self.init_topk_indices_buffer(layer["indexer"], topk_indices_buffer)

    def record_logical_topk_ready(self) -> None:
        """The indices are written and read on one stream."""

    def prepare_for_batch(self, attn_metadata: Any) -> None:
        """Nothing is planned."""

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any) -> tuple[Tensor, None]:
        (absorbed, rotated), step = q, attn_metadata if isinstance(attn_metadata, Step) else attn_metadata.decode.step
        indices = self.topk_indices_buffer[getattr(step, "first_row", 0) :][: len(absorbed), None]
        return self.layer.attend(absorbed, rotated, kv_c_and_k_pe_cache, step, layer._k_scale, indices), None

    def forward_mha(
        self, q: Tensor, latent: Tensor, rotated: Tensor, cache: Tensor, step: Any, scale: Tensor, **outputs: Any
    ) -> None:
        if not isinstance(step, SparseStep):
            super().forward_mha(q, latent, rotated, cache, step, scale, **outputs)
            return
        for run, part in step.parts:
            inputs, out = (q[run.rows], latent[run.rows], rotated[run.rows]), outputs["output"][run.rows]
            if run.is_dense:
                self._attend_densely(*inputs, part, out)
            else:
                self.forward_layer(*inputs, cache, part, out)

    def _attend_densely(self, q: Tensor, latent: Tensor, rotated: Tensor, step: Step, out: Tensor) -> None:
        expanded = self.kv_b_proj(latent)[0].view(len(q), self.num_heads, -1)
        k, v = expanded.tensor_split([self.qk_nope_head_dim], -1)
        rapt.flash_attn_varlen_func(
            q, self._concat_k_nope_k_pe(k, rotated), v, step.query_start_loc, step.query_start_loc, step.max_query_len,
            None, softmax_scale=self.scale, causal=True, out=out.view(v.shape),
        )  # fmt: skip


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
