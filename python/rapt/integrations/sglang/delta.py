"""The convolution and the delta rule of Qwen3.5 and Qwen3-Next as one call with `recent`. The norm stays SGLang's."""

from typing import Any

import torch
from sglang.srt.layers.attention.hybrid_linear_attn_backend import MambaAttnBackendBase
from sglang.srt.runtime_context import get_exec
from sglang.srt.utils import is_cpu
from torch import Tensor

from rapt.integrations.sglang import recent, states
from rapt.integrations.sglang.step import Trees, checkpoints_of, refuse, used_slots


class DeltaBackend(MambaAttnBackendBase):
    needs_cpu_seq_lens = False

    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        cache, self.slots = (
            self.state_pool.mamba_cache,
            recent.slots_of(runner.model_config.hf_text_config.mamba2_cache_params.shape),
        )
        if cache.temporal.shape[2:] != self.slots.shape(cache.temporal.dtype):
            raise RuntimeError("SGLang did not take Rapt's hook on the shape of its states")
        self.conv_states_shape, self.pools = cache.conv[0].shape, cache.temporal
        self.is_invariant = get_exec().deterministic.enable_deterministic_inference
        self.has_trees = runner.spec_algorithm.is_ngram()
        self.trees = Trees(len(self.req_to_token_pool.req_to_token), self.slots.drafts + 1, runner.device, is_cpu())
        self.requests: dict[str, Any] = {}

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        if self.has_trees:
            self.trees.read(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        super().init_forward_metadata_out_graph(forward_batch, in_capture)
        if self.has_trees:
            self.trees.read(forward_batch)

    def _requests(self, batch: Any, tokens: int) -> dict[str, Any]:
        """The keywords that all layers of a step share."""
        m, verifies = self.forward_metadata, batch.forward_mode.is_target_verify()
        slots = used_slots(m.mamba_cache_indices)
        options: dict[str, Any] = {"sources": slots, "slots": slots, "batch_invariant": self.is_invariant}
        if self.slots.drafts:
            options["kept"] = states.kept_of(self.pools[0])[slots]
            options["provisional"] = None if verifies else torch.zeros_like(slots, dtype=torch.bool)
        if verifies:
            options["tree_mask"] = self.trees.of(slots) if self.has_trees else None
        elif not batch.forward_mode.is_decode_or_idle():
            options |= {"sources": slots.where(batch.extend_prefix_lens > 0, -1), "cu_seqlens": m.query_start_loc}
            if m.has_mamba_track_mask:
                tracks = batch.mamba_track_mask, batch.mamba_track_aligned_lens(), m.mamba_track_indices
                options["checkpoint_indices"] = checkpoints_of(m.query_start_loc, tokens, *tracks)
        elif batch.mamba_track_mask is not None:
            tracked = m.mamba_track_indices[:tokens] * batch.mamba_track_mask[:tokens]
            options["checkpoint_indices"] = used_slots(tracked)[:, None]
        return options

    def forward_extend(
        self, layer: Any, forward_batch: Any, mixed_qkv: Tensor | tuple[Tensor, Tensor], a: Tensor, b: Tensor,
        linear_attn_output: Tensor | None = None, **_: Any,
    ) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
        """Given its two projections whole, it hands the norm's gate back."""
        if self.is_draft_worker or layer.activation not in ("silu", "swish"):
            raise refuse("a draft model with recurrent layers" if self.is_draft_worker else layer.activation)
        pool, gate = self.state_layer_cache(layer.layer_id).temporal, None
        if isinstance(mixed_qkv, tuple):
            projections, (b, a) = mixed_qkv[0], mixed_qkv[1].chunk(2, -1)
            mixed_qkv, gate = projections[:, : -layer.v_dim], projections[:, -layer.v_dim :]
        if pool.data_ptr() == self.pools.data_ptr():  # the first layer, so that a graph records it
            self.requests = self._requests(forward_batch, len(mixed_qkv))
        tokens = (-1,) if "cu_seqlens" in self.requests else (len(self.requests["slots"]), -1)
        x, a, b = (y.reshape(*tokens, y.shape[-1]) for y in (mixed_qkv, a, b))
        out = self.slots.run(layer, x, a, b, pool, out=linear_attn_output, **self.requests)
        return out if gate is None else (out, gate.unflatten(1, (-1, layer.head_v_dim)))

    forward_decode = forward_extend

    def accept(self, hybrid: Any, last: Tensor, tracked_last: Tensor | None, slots: Any) -> None:
        """Each request keeps its drafts' path to `last`, and the radix cache that to `tracked_last`, unless -1."""
        working, track, trees = slots.working[: len(last)], None, self.trees.masks[: len(last)]
        states.keep(self.pools[0], working, trees, last)
        if tracked_last is not None:
            track, steps = slots.track[: len(last)], tracked_last.clamp(max=0)
            hybrid._scatter_speculative_state_with_mask(self.pools, self.pools[:, :, None], track, steps, working)
            states.keep(self.pools[0], track, trees, tracked_last)
        hybrid._update_ple_state_after_mtp_verify(working, last, track, tracked_last)
