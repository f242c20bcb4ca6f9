"""DeepSeek-V4's choosing and attention. Its pooling stays vLLM's, whose states are paged for the prefix cache."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.utils import extract_layer_index
from vllm.models.deepseek_v4.attention import DeepseekV4Attention
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla.compressor_utils import get_compressed_slot_mapping

from rapt.integrations.vllm import patches
from rapt.integrations.vllm.backend import RaptBuilder
from rapt.integrations.vllm.layer import CompressedLayer, Step


@dataclass(kw_only=True)
class CacheStep(Step):
    """vLLM's kernels write the caches, and read these as well. A slot is a row's, on the token that completes it."""

    block_size: int
    num_prefill_tokens: int
    num_decode_tokens: int = 0


class CacheBuilder(RaptBuilder):
    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)  # a drafter's layers count on the order
        self.supports_draft_decode_metadata_update = False  # the slots are its own
        self.slots = torch.empty(vllm_config.scheduler_config.max_num_batched_tokens, dtype=torch.int64, device=device)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> CacheStep:
        step, spec = super().build(common_prefix_len, common_attn_metadata), self.kv_cache_spec
        if spec.tokens_per_state > 1:
            slots = get_compressed_slot_mapping(
                step.num_actual_tokens, step.slot_mapping, step.query_start_loc, step.seq_lens, step.block_table,
                spec.num_states, spec.tokens_per_state, out=self.slots,
            )  # fmt: skip
            step = replace(step, slot_mapping=slots)
        return CacheStep(**vars(step), block_size=spec.block_size, num_prefill_tokens=step.num_actual_tokens)


@functools.cache
def _backend(stock: Any) -> type:
    """The pages keep vLLM's sizes and layout."""

    class CacheBackend(stock):
        @staticmethod
        def get_name() -> str:
            return "CUSTOM"

        @staticmethod
        def get_builder_cls() -> type[CacheBuilder]:
            return CacheBuilder

    CacheBackend.__qualname__ = f"Rapt{stock.__name__}"  # by which vLLM tells backends apart
    return CacheBackend


def _attend(stock: Any, layer: CompressedLayer, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
    steps, window, heads = get_forward_context().attn_metadata, stock.swa_cache_layer, stock.n_local_heads
    if not isinstance(steps, dict):
        output.zero_()
        return
    layer.attend(
        q[:, :heads], stock.attn_sink[:heads], output[:, :heads], (window.kv_cache, steps[window.prefix]),
        (stock.kv_cache, steps[stock.prefix]) if stock.compressor else None,
        stock.topk_indices_buffer if stock.indexer else None,
    )  # fmt: skip


def _objection(layer: Any, vllm_config: Any) -> str | None:
    parallel, backend = vllm_config.parallel_config, vllm_config.attention_config.backend
    if extract_layer_index(layer.prefix) >= vllm_config.model_config.hf_config.num_hidden_layers:
        return "it is a drafter's"
    if layer.max_image_tokens:
        return "an image's tokens see each other"
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        return "it has context parallelism"
    if current_platform.is_cpu():
        return None
    if backend is not None and backend.name != "CUSTOM":
        return f"the backend {backend.name} is set"
    is_hopper = current_platform.is_cuda() and current_platform.is_device_capability_family(90)
    return None if is_hopper else "Rapt's kernel for its rows is tuned only on Hopper"


def adopt(vllm_config: Any) -> None:
    """The model names its attention's class itself, so the layers are taken once they are built."""
    for layer in vllm_config.compilation_config.static_forward_context.values():
        if not isinstance(layer, DeepseekV4Attention):
            continue
        owners = [layer, layer.swa_cache_layer, *([layer.indexer.k_cache] if layer.indexer else [])]
        if reason := _objection(layer, vllm_config):
            for owner in owners:
                owner.left_by_rapt = reason
            continue
        for owner in owners:
            patches.take_cache(owner, _backend(type(owner).get_attn_backend(owner)))
        ours = CompressedLayer(layer.scale, layer.window_size, layer.compress_ratio, bool(envs.VLLM_BATCH_INVARIANT))
        layer.forward_mqa = functools.partial(_attend, layer, ours)
