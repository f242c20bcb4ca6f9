"""The classes by which vLLM knows an attention backend."""

import dataclasses
import functools
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.compilation import backends
from vllm.config import get_current_vllm_config
from vllm.distributed import get_dcp_group
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)

import rapt
from rapt.integrations.prefixes import pays_to_share
from rapt.integrations.vllm import pages, shards
from rapt.integrations.vllm.layer import PAGE_STEP, Layer, Step
from rapt.integrations.vllm.passes import once

# By the name of vLLM's KVQuantMode.
_SMALL_MODES = {"INT8_PER_TOKEN_HEAD": "int8", "CUSTOM": "k8v4", "INT4_PER_TOKEN_HEAD": "int4", "NVFP4": "nvfp4"}
_ENCODERS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)

_logger = init_logger("vllm.rapt")


def shares_prefixes(vllm_config: Any, lengths: Tensor) -> bool:
    may_share = vllm_config.cache_config.enable_prefix_caching and not envs.VLLM_BATCH_INVARIANT
    return bool(may_share) and pays_to_share(lengths)


class RaptBuilder(AttentionMetadataBuilder[Step]):
    """Rapt's kernels plan their own work from vLLM's buffers, so any batch can be replayed as a graph."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        self.heeds_spans = any(getattr(layers[name], "use_mm_prefix", True) for name in layer_names)
        self.supports_draft_decode_metadata_update = vllm_config.parallel_config.decode_context_parallel_size == 1

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """A step holds only the buffers that a drafter advances, so all its tokens can be drafted in one graph."""

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Step:
        m = common_attn_metadata
        # The CPU platform does not ask what a backend supports. A request of text alone has an empty list of spans.
        has_spans = self.heeds_spans and m.mm_req_doc_ranges and any(m.mm_req_doc_ranges.values())
        if isinstance(m.causal, Tensor) or has_spans or m.rswa_prefix_lens is not None:
            raise NotImplementedError("Rapt cannot express this model's attention mask; unset RAPT_VLLM")
        return Step(
            m.num_actual_tokens, m.max_query_len, m.query_start_loc, m.max_seq_len, m.seq_lens, m.block_table_tensor,
            m.slot_mapping, m.causal, shares_prefixes(self.vllm_config, m.seq_lens),
        )  # fmt: skip

    def use_cascade_attention(self, *args: Any, **keywords: Any) -> bool:
        return False


def objection_to_shards(has_window: bool) -> str | None:
    if envs.VLLM_BATCH_INVARIANT:
        return "it has decode context parallelism with VLLM_BATCH_INVARIANT"
    return shards.objection(get_current_vllm_config(), has_window)


def require_shards(has_window: bool, shares_keys: bool) -> None:
    if reason := "its keys are another layer's" if shares_keys else objection_to_shards(has_window):
        raise NotImplementedError(f"Rapt cannot spread a layer's cache over ranks: {reason}; unset RAPT_VLLM")


class RaptImpl(AttentionImpl[Step]):
    supports_dcp = can_return_lse_for_decode = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if not RaptBackend.supports_attn_type(attn_type):
            raise NotImplementedError(f"Rapt's backend has no attention of the type {attn_type}; unset RAPT_VLLM")
        if not RaptBackend.supports_kv_cache_dtype(kv_cache_dtype):
            known = ", ".join(RaptBackend.supported_kv_cache_dtypes)
            raise NotImplementedError(f"--kv-cache-dtype is {kv_cache_dtype}, and Rapt's backend takes {known}")
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, scale
        self.kv_cache_dtype, self.is_encoder = kv_cache_dtype, attn_type in _ENCODERS
        slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        format = "auto" if self.is_encoder else (pages.PLAIN | pages.SMALL)[kv_cache_dtype]
        is_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self.layer = Layer(
            head_size, scale, sliding_window, logits_soft_cap or 0.0, slopes, sinks, format, is_invariant
        )
        # vLLM builds a model with its type as torch's default, after it has chosen the worker's GPU.
        device = f"cuda:{torch.cuda.current_device()}" if current_platform.is_cuda() else current_platform.device_type
        if warning := self.layer.check(device, torch.get_default_dtype(), num_heads, num_kv_heads or num_heads):
            _logger.warning_once("%s.", warning)
        is_spread = self.dcp_world_size > 1 and not self.is_encoder
        self.shard = None
        if is_spread:
            require_shards(bool(sliding_window), bool(kv_sharing_target_layer_name))
            self.shard = shards.Shard(get_dcp_group().device_group, get_current_vllm_config().parallel_config)
        self.supports_quant_query_input = (
            current_platform.is_cuda() and format == "fp8" and not (is_invariant or is_spread)
        )
        # A drafter leaves single tokens unwritten, which an append cannot.
        self.may_append = backends.model_tag == "backbone" and not (
            self.is_encoder or is_spread or kv_sharing_target_layer_name or self.supports_quant_query_input
        )

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self.is_encoder:
            self.layer.store(key, value, kv_cache, slot_mapping, (layer._k_scale, layer._v_scale))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("Rapt does not quantise its output")
        if attn_metadata is None:  # vLLM is measuring its memory
            return output.zero_()
        step, scales = attn_metadata, (layer._k_scale, layer._v_scale)
        if self.is_encoder:
            self.layer.encode(query, key, value, output, step)
        elif self.shard:
            earlier = once(id(step), functools.partial(self.shard.earlier_keys, step))
            output.copy_(self.shard.attend(self.layer, [query, key, value], kv_cache, step, scales, earlier))
        else:
            self.layer.attend(query, kv_cache, output, step, scales, layer._q_scale)
        return output


class RaptBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*pages.PLAIN, *pages.SMALL]

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        format = _SMALL_MODES.get(spec.kv_quant_mode.name)
        if format is None or spec.state_content_bytes is not None:
            return spec
        return dataclasses.replace(
            spec, state_content_bytes=pages.token_bytes(format, spec.head_size, spec.head_size_v)
        )

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[RaptImpl]:
        return RaptImpl

    @staticmethod
    def get_builder_cls() -> type[RaptBuilder]:
        return RaptBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(PAGE_STEP)]

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return bool(rapt.supports("cpu", "bfloat16", head_size))

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, *_ENCODERS)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    supports_sliding_window = supports_non_causal = supports_batch_invariance = supports_sink
