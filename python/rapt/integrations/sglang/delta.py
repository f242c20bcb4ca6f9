"""The convolution and the delta rule of Qwen3.5 and Qwen3-Next, on SGLang's pools. The norm stays SGLang's."""

from typing import Any

from sglang.srt.layers.attention.hybrid_linear_attn_backend import MambaAttnBackendBase
from sglang.srt.runtime_context import get_exec
from torch import Tensor

import rapt
from rapt.integrations.sglang.step import checkpoints_of, refuse, used_slots


class DeltaBackend(MambaAttnBackendBase):
    def __init__(self, runner: Any) -> None:
        super().__init__(runner)
        if self.state_pool.enable_linear_replayssm:
            raise refuse("ReplaySSM")
        if not runner.spec_algorithm.is_none():
            raise refuse("drafts with recurrent layers")
        if get_exec().deterministic.enable_deterministic_inference:
            raise refuse("the deterministic mode with recurrent layers")
        histories, dtype = self.state_pool.mamba_cache.conv[0], runner.model_config.dtype
        if histories.dtype != dtype:
            raise ValueError(f"the model is in {dtype} and its convolution's pool is not; set SGLANG_MAMBA_CONV_DTYPE")
        self.conv_states_shape = histories.shape

    def _run(self, layer: Any, x: Tensor, a: Tensor, b: Tensor, resumes: Tensor | None, **requests: Any) -> Tensor:
        """Without `resumes`, every request has a state to start from."""
        pools, slots = self.state_layer_cache(layer.layer_id), used_slots(self.forward_metadata.mamba_cache_indices)
        sources = slots if resumes is None else slots.where(resumes, -1)
        x = rapt.causal_conv(
            x, layer.conv_weights, pools.conv[0], sources, slots, bias=layer.bias, activation=layer.activation,
            **requests,
        )  # fmt: skip
        q, k, v = x.split([layer.q_dim, layer.k_dim, layer.v_dim], -1)
        q, k = (y.unflatten(-1, (-1, layer.head_k_dim)) for y in (q, k))
        out: Tensor = rapt.gated_delta_rule(
            q, k, v.unflatten(-1, (-1, layer.head_v_dim)), a, b, pools.temporal.mT, sources, slots, normalize_qk=True,
            beta_sigmoid=True, A_log=layer.A_log.float(), dt_bias=layer.dt_bias.float(), **requests,
        )  # fmt: skip
        return out.view(1, -1, *out.shape[-2:])

    def forward_decode(
        self, layer: Any, forward_batch: Any, mixed_qkv: Tensor | tuple[Tensor, Tensor], a: Tensor, b: Tensor, **_: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Given its two projections whole, it hands the norm's gate back."""
        m, gate, checkpoints = self.forward_metadata, None, None
        if isinstance(mixed_qkv, tuple):
            projections, (b, a) = mixed_qkv[0], mixed_qkv[1].chunk(2, -1)
            mixed_qkv, gate = projections[:, : -layer.v_dim], projections[:, -layer.v_dim :]
        if forward_batch.mamba_track_mask is not None:
            count = len(mixed_qkv)
            checkpoints = used_slots(m.mamba_track_indices[:count] * forward_batch.mamba_track_mask[:count])[:, None]
        x, a, b = (y.reshape(len(mixed_qkv), 1, -1) for y in (mixed_qkv, a, b))
        out = self._run(layer, x, a, b, None, checkpoint_indices=checkpoints)
        return out if gate is None else (out, gate.unflatten(1, (-1, layer.head_v_dim)))

    def forward_extend(
        self, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, **_: Any
    ) -> Tensor:
        m, checkpoints = self.forward_metadata, None
        if m.has_mamba_track_mask:
            counts, is_tracked = forward_batch.mamba_track_aligned_lens(), forward_batch.mamba_track_mask
            checkpoints = checkpoints_of(m.query_start_loc, len(mixed_qkv), is_tracked, counts, m.mamba_track_indices)
        resumes = forward_batch.extend_prefix_lens > 0
        a, b = (x.reshape(len(mixed_qkv), -1) for x in (a, b))
        return self._run(layer, mixed_qkv, a, b, resumes, cu_seqlens=m.query_start_loc, checkpoint_indices=checkpoints)
