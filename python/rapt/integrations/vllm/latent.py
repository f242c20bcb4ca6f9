"""Latent attention. vLLM absorbs the projections into a decode's queries, and expands the keys of a prompt."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention import mla_attention as mla
from vllm.v1.attention.backend import AttentionCGSupport, AttentionType, MultipleOf
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import rapt
from rapt.integrations.vllm.backend import RaptBackend, RaptBuilder, require_shards, shares_prefixes
from rapt.integrations.vllm.layer import PAGE_STEP, LatentLayer, Step
from rapt.integrations.vllm.pages import PLAIN

_EVERY_REQUEST = 2**31 - 1


@dataclass
class Decodes(mla.MLACommonDecodeMetadata):
    step: Step


class LatentBuilder(mla.MLACommonMetadataBuilder[Any]):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = mla.QueryLenSupport.VARLEN
    # Over a long history, expanding the keys takes fewer products from about 170 queries on, and from about twice
    # that it also makes up for writing them. But it rounds differently.
    reorder_batch_threshold = _EVERY_REQUEST if envs.VLLM_BATCH_INVARIANT else 320

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.supports_draft_decode_metadata_update = self.dcp_world_size == 1

    update_draft_decode_metadata = RaptBuilder.update_draft_decode_metadata

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: Tensor | None,
    ) -> Decodes:
        step = Step(
            num_decode_tokens, max(max_query_len, 1), query_start_loc_device, max_seq_len, seq_lens_device,
            block_table_tensor, None, True, shares_prefixes(self.vllm_config, seq_lens_device),
        )  # fmt: skip
        return Decodes(block_table_tensor, seq_lens_device, dcp_tot_seq_lens_device, step)


class LatentImpl(mla.MLACommonImpl[Any]):
    supports_dcp = can_return_lse_for_decode = True  # vLLM gathers the queries, and merges the results

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        **sizes: Any,
    ) -> None:
        if alibi_slopes or sliding_window or logits_soft_cap or attn_type != AttentionType.DECODER:
            raise NotImplementedError("Rapt's latent backend takes only plain causal layers; unset RAPT_VLLM")
        if kv_cache_dtype not in PLAIN:
            known = ", ".join(PLAIN)
            raise NotImplementedError(f"--kv-cache-dtype is {kv_cache_dtype}, and Rapt's latent backend takes {known}")
        super().__init__(
            num_heads, head_size, scale, num_kv_heads, None, None, kv_cache_dtype, None, attn_type,
            kv_sharing_target_layer_name, **sizes,
        )  # fmt: skip
        if self.dcp_world_size > 1:
            require_shards(has_window=False, shares_keys=False)
        self.supports_quant_query_input = False  # the kernel would only widen them again
        self.layer = LatentLayer(
            sizes["kv_lora_rank"], scale, PLAIN[kv_cache_dtype] == "fp8", bool(envs.VLLM_BATCH_INVARIANT)
        )

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # a hint that the scale is 1
    ) -> None:
        if kv_cache.numel():
            self.layer.store(kv_c_normed, k_pe, kv_cache, slot_mapping.flatten(), k_scale)

    def forward_mqa(self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any) -> Any:
        absorbed, rotated = q if isinstance(q, tuple) else q.tensor_split([self.layer.rank], -1)
        given = absorbed, rotated, kv_c_and_k_pe_cache, attn_metadata.decode.step, layer._k_scale
        if self.dcp_world_size <= 1:
            return self.layer.attend(*given), None
        out, lse = self.layer.attend(*given, wants_lse=True)
        return out, lse.T.contiguous()


class LatentPrefill(MLAPrefillBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = RaptBackend.supported_dtypes

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def supports_out(self) -> bool:
        return True

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, wants_lse: bool, **options: Any) -> Any:
        lse = q.new_empty(q.shape[1::-1], dtype=torch.float32) if wants_lse else None
        return rapt.flash_attn_varlen_func(
            q, k, v, max_seqlen_k=None, softmax_scale=self.scale, return_softmax_lse=wants_lse, softmax_lse=lse,
            **options,
        )  # fmt: skip

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Any = None,
    ) -> Any:
        offsets, longest = self._prefill_metadata.query_start_loc, self._prefill_metadata.max_query_len
        lengths = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest}
        return self._attend(q, k, v, return_softmax_lse, causal=True, out=out, **lengths)

    def run_prefill_context_chunk(self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None) -> Any:
        offsets = {"cu_seqlens_q": chunk.query_start_loc, "cu_seqlens_k": chunk.cu_seq_lens}
        return self._attend(q, k, v, True, max_seqlen_q=chunk.max_query_len, out=out, **offsets)


class LatentBackend(mla.MLACommonBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = RaptBackend.supported_dtypes
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(PLAIN)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[LatentImpl]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type[LatentBuilder]:
        return LatentBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(PAGE_STEP)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return RaptBackend.supports_compute_capability(capability)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        """The builders cut a step by the host's lengths, which adaptive verification leaves behind."""
        return False
