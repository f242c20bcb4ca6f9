"""A step of a recurrent layer on CUDA, as the parts into which vLLM's metadata divides it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend, GDNAttentionMetadataBuilder
from vllm.v1.attention.backends.mamba2_attn import Mamba2AttentionBackend, Mamba2AttentionMetadata

from rapt.integrations.vllm import requests
from rapt.integrations.vllm.passes import once
from rapt.integrations.vllm.requests import Requests, real


class _Builder(GDNAttentionMetadataBuilder):
    """Also passes on the lengths of the requests with drafts."""

    def build(self, common_prefix_len: int, common_attn_metadata: Any, *arguments: Any, **keywords: Any) -> Any:
        m = super().build(common_prefix_len, common_attn_metadata, *arguments, **keywords)
        if m.num_spec_decodes:
            lengths = common_attn_metadata.seq_lens
            m.draft_lengths = (
                lengths[m.spec_sequence_masks_cpu] if m.num_prefills else lengths[: len(m.num_accepted_tokens)]
            )
        return m


class RecentBackend(GDNAttentionBackend):
    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class CachedDraftsBackend(RecentBackend):
    @staticmethod
    def get_builder_cls() -> type:
        return _Builder


class MambaBackend(Mamba2AttentionBackend):
    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


@dataclass
class Part:
    """Some of a step's tokens. `m` is vLLM's metadata."""

    m: Any
    rows: Any  # a slice, or indices
    requests: Requests
    has_drafts: bool = False

    def run(self, operator: Any, tokens: list[Tensor], pool: Tensor, out: Tensor, **options: Any) -> None:
        """`tokens` and the `norm_gate` are the part's own, and `out` is the whole step's."""
        in_place = out[self.rows] if isinstance(self.rows, slice) else None
        if self.requests.offsets is None and "norm_gate" in options:
            options["norm_gate"] = options["norm_gate"][:, None]
        result = self.requests.run(operator, tokens, pool, out=in_place, **options)
        if in_place is None:
            out[self.rows] = result


def prompts(count: int, offsets: Tensor, slots: Tensor, checkpoint: Any) -> Requests:
    copies = (None, None) if checkpoint is None else (checkpoint.checkpoint_offsets, real(checkpoint.state_indices))
    return requests.prompts(count, offsets, real(slots), *copies)


def _drafts(layer: Any, count: int, offsets: Tensor, slots: Tensor, accepted: Tensor, lengths: Any) -> Requests:
    """The requests' `lengths` are needed with `recent` and prefix caching."""
    accepted = accepted.clamp(1, slots.shape[1])  # torch's own check would end the CUDA context
    given, cache = (count, offsets, real(slots), accepted), layer.cache_config
    if not layer.has_recent:
        return requests.drafts(*given)
    if not cache.enable_prefix_caching:
        return requests.provisional_drafts(*given, None)
    return requests.provisional_drafts(*given, requests.near_page_end(lengths, cache.mamba_block_size, slots.shape[1]))


def _delta_drafts(layer: Any, m: Any) -> Part:
    count, lengths = m.num_spec_decode_tokens if m.num_prefills else m.num_actual_tokens, vars(m).get("draft_lengths")
    own = _drafts(layer, count, m.spec_query_start_loc, m.spec_state_indices_tensor, m.num_accepted_tokens, lengths)
    return Part(m, m.spec_token_indx if m.num_prefills else slice(count), own, True)


def _others(m: Any) -> Part:
    if not m.num_prefills:
        slots = real(m.non_spec_state_indices_tensor[: m.num_actual_tokens])
        return Part(m, slice(m.num_actual_tokens), Requests(slots, slots))
    count = m.num_prefill_tokens + m.num_decode_tokens
    own = prompts(count, m.non_spec_query_start_loc, m.non_spec_state_indices_tensor, m.checkpoint)
    own.sources = own.sources.where(m.has_initial_state, -1)
    return Part(m, m.non_spec_token_indx if m.num_spec_decodes else slice(count), own)


def _delta_parts(layer: Any, m: Any) -> list[Part]:
    parts = [_delta_drafts(layer, m)] if m.num_spec_decodes else []
    if m.num_prefills or m.num_decodes:
        parts.append(others := _others(m))
        if layer.has_recent and layer.num_spec:
            others.requests = requests.beside_drafts(others.requests)
    return parts


def _mamba_parts(layer: Any, m: Any) -> list[Part]:
    """The decodes come first, and with a drafter all of them count as drafts."""
    parts, first, count = [], m.num_decode_tokens, m.num_prefill_tokens
    if m.num_decodes and layer.num_spec:
        slots, accepted = m.state_indices_tensor_d, m.num_accepted_tokens
        own = _drafts(layer, first, m.query_start_loc_d, slots, accepted, m.seq_lens[: len(slots)])
        parts.append(Part(m, slice(first), own, True))
    elif m.num_decodes:
        slots = real(m.state_indices_tensor_d[:first, 0])
        parts.append(Part(m, slice(first), Requests(slots, slots)))
    if m.num_prefills:
        own = prompts(count, m.query_start_loc_p, m.state_indices_tensor_p, m.checkpoint_meta)
        own.sources = own.sources.where(m.has_initial_states_p, -1)
        parts.append(Part(m, slice(first, first + count), requests.beside_drafts(own) if layer.num_spec else own))
    return parts


def parts_of(layer: Any) -> list[Part]:
    """Layers with the same metadata share them."""
    context = get_forward_context()
    m = (context.attn_metadata or {}).get(layer.prefix)
    if m is None:  # vLLM is measuring its memory
        return []
    make = _mamba_parts if isinstance(m, Mamba2AttentionMetadata) else _delta_parts
    return once(id(m), lambda: make(layer, m))
