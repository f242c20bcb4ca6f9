"""The delta rule, KDA, lightning attention and Mamba-2 on CUDA. The projections stay vLLM's."""

import math
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointExporter
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.linear.bailing_linear_attn import BailingMoELinearAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from vllm.model_executor.models.bailing_moe_v3 import BailingMoeV3KimiDeltaAttention

import rapt
from rapt._arrays import MAX_CONV_WIDTH, MAX_DRAFTS, MAX_STATE_SIZE
from rapt.integrations.vllm.kinds import NOT_INVARIANT
from rapt.integrations.vllm.parts import CachedDraftsBackend, MambaBackend, Part, RecentBackend, parts_of, prompts
from rapt.integrations.vllm.requests import Requests, real


def _convolve(part: Part, x: Tensor, windows: Tensor, convolution: Any) -> Any:
    """By vLLM's kernels, whose windows also hold the drafts' inputs."""
    m, weights = part.m, (convolution.weight[:, 0], convolution.bias)
    if part.has_drafts:
        return causal_conv1d_update(
            x, windows, *weights, "silu", m.spec_state_indices_tensor[: m.num_spec_decodes, 0],
            m.num_accepted_tokens, m.spec_query_start_loc, m.spec_state_indices_tensor.shape[1],
            out=x.new_empty(x.shape),
        )  # fmt: skip
    slots, offsets = m.non_spec_state_indices_tensor, m.non_spec_query_start_loc
    if not m.num_prefills:
        return causal_conv1d_update(x, windows, *weights, "silu", slots[: len(x)], out=x.new_empty(x.shape))
    out = causal_conv1d_fn(x.T, *weights, windows, offsets, slots, m.has_initial_state, metadata=m).T
    if m.checkpoint is not None:
        exporter = MambaPrefillCheckpointExporter(convolution.weight.shape[2] - 1)
        exporter.export(m.checkpoint, raw_qkv=x, conv_state=windows, cu_seqlens=offsets)
    return out


def _heads(projections: list[Tensor], pool: Tensor) -> list[Tensor]:
    """q, k and v, from one tensor or three."""
    _, heads, dim, dim_v = pool.shape
    if len(projections) == 1:
        width = (projections[0].shape[1] - heads * dim_v) // 2
        projections = list(projections[0].tensor_split([width, 2 * width], 1))
    return [x.unflatten(1, (-1, size)) for x, size in zip(projections, (dim, dim, dim_v), strict=True)]


def _rule_alone(layer: Any, projections: dict[Any, Tensor], g: Tensor, beta: Tensor, out: Tensor, **gates: Any) -> None:
    """On vLLM's own states. Each of the `projections` stands under its convolution."""
    for part in parts_of(layer):
        windows, pool = layer.kv_cache[0] if is_conv_state_dim_first() else layer.kv_cache[0].mT, layer.kv_cache[1].mT
        pieces = zip(projections.items(), windows.chunk(len(projections), 1), strict=True)
        qkv = _heads([_convolve(part, x[part.rows], own, c) for (c, x), own in pieces], pool)
        part.run(rapt.gated_delta_rule, [*qkv, g[part.rows], beta[part.rows]], pool, out, normalize_qk=True, **gates)


class _Layer:
    """It becomes vLLM's own class again if Rapt cannot take it, and then says why."""

    has_recent = False

    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if reason := self.objection():
            self.left_by_rapt, self.__class__ = reason, type(self).__bases__[1]
        else:
            self.prepare()

    def objection(self: Any) -> str | None:
        states = self.get_state_dtype()[:2][-1]
        if self.cache_config.use_replayssm:
            return "ReplaySSM is on"
        if envs.VLLM_BATCH_INVARIANT and not self.may_have_recent():
            return NOT_INVARIANT
        if envs.VLLM_BATCH_INVARIANT and states != torch.float32:  # vLLM's own layer would refuse too
            raise ValueError(f"VLLM_BATCH_INVARIANT needs --mamba-ssm-cache-dtype float32, and the states are {states}")
        if states not in (torch.float32, self.model_config.dtype):
            return f"its states are in {states}, and the model is in {self.model_config.dtype}"
        return None

    def may_have_recent(self) -> bool:
        return False

    def prepare(self) -> None:
        pass


class _WholeLayer(_Layer):
    """`recent` lies behind the state, in what vLLM takes for a larger state and copies as one."""

    has_channel_gates: bool

    def may_have_recent(self: Any) -> bool:
        """A connector may cut states by their shapes."""
        return get_current_vllm_config().kv_transfer_config is None and self.num_spec <= MAX_DRAFTS

    def prepare(self: Any) -> None:
        heads, dim_v, dim = self.get_state_shape()[1]
        channels, _, width = self.conv1d.weight.shape
        if self.may_have_recent():
            self.recent_bytes = rapt.recent_bytes(
                heads, (channels - heads * dim_v) // (2 * dim), dim, dim_v, self.model_config.dtype,
                channel_gates=self.has_channel_gates, conv_width=width, drafts=self.num_spec,
            )  # fmt: skip
            self.state_shape, self.has_recent = (heads, dim_v, dim), True

    def get_state_shape(self: Any) -> Any:
        windows, (heads, dim_v, dim), *more = super().get_state_shape()  # type: ignore[misc]
        extra = -(-self.recent_bytes // (heads * dim * self.get_state_dtype()[1].itemsize)) if self.has_recent else 0
        return windows, (heads, dim_v + extra, dim), *more

    def get_kv_cache_spec(self: Any, vllm_config: Any) -> Any:
        """From 0.36 on, vLLM's layers also name their states' parts for connectors, by shapes that `recent` changes."""
        if self.has_recent:
            return MambaBase.get_kv_cache_spec(self, vllm_config)
        return super().get_kv_cache_spec(vllm_config)  # type: ignore[misc]

    def get_attn_backend(self: Any) -> Any:
        if not self.has_recent:
            return super().get_attn_backend()  # type: ignore[misc]
        return CachedDraftsBackend if self.num_spec and self.cache_config.enable_prefix_caching else RecentBackend

    def pools(self: Any) -> tuple[Tensor, dict[str, Any]]:
        """The states, and the keywords for `recent` and the convolution."""
        slots, size = self.kv_cache[1].flatten(1), math.prod(self.state_shape)
        return slots[:, :size].unflatten(1, self.state_shape).mT, {
            "recent": slots[:, size:].view(torch.uint8)[:, : self.recent_bytes], "drafts": self.num_spec,
            "conv_weight": self.conv1d.weight.data[:, 0], "conv_bias": self.conv1d.bias,
            "batch_invariant": envs.VLLM_BATCH_INVARIANT,
        }  # fmt: skip

    def run(self: Any, x: Tensor, g: Tensor, beta: Tensor, out: Tensor, gate: Tensor | None, **options: Any) -> None:
        """Without a `gate` the norm is left out."""
        if not self.has_recent:
            return _rule_alone(self, {self.conv1d: x}, g, beta, out, **options)
        for part in parts_of(self):
            pool, of_layer = self.pools()
            norm = {} if gate is None else self.norm_options() | {"norm_gate": gate[part.rows]}
            part.run(
                rapt.gated_delta_rule, [*_heads([x[part.rows]], pool), g[part.rows], beta[part.rows]], pool, out,
                normalize_qk=True, **of_layer, **norm, **options,
            )  # fmt: skip


class QwenDelta(_WholeLayer, QwenGatedDeltaNetAttention):
    has_channel_gates = False

    def prepare(self: Any) -> None:
        super().prepare()
        # With this, vLLM hands over the gate of a model in bfloat16, and leaves out its norm.
        self.enable_fused_gdn_spec_decode = self.has_recent and not self.gqa_interleaved_layout
        self.A_log.data, self.dt_bias.data = self.A_log.data.float(), self.dt_bias.data.float()

    def norm_options(self) -> dict[str, Any]:
        return {
            "norm_weight": self.norm.weight.data,
            "norm_eps": self.norm.eps,
            "norm_activation": self.norm.activation,
        }

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor, z: Any = None) -> None:
        is_scaled = self.beta_scale != 1
        self.run(
            mixed_qkv, a, self.beta_scale * b.float().sigmoid() if is_scaled else b, core_attn_out, z,
            beta_sigmoid=not is_scaled, A_log=self.A_log.data, dt_bias=self.dt_bias.data,
        )  # fmt: skip

    def _forward_core_fused_norm_packed(self, mixed_qkvz: Tensor, ba: Tensor, core_attn_out: Tensor) -> None:
        x, z = mixed_qkvz.tensor_split([len(self.conv1d.weight)], 1)
        b, a = self.split_ba(ba)
        self._forward_core(x, b, a, core_attn_out, z.view_as(core_attn_out))


class KimiDelta(_WholeLayer, KimiGatedDeltaNetAttention):
    has_channel_gates = True

    def norm_options(self) -> dict[str, Any]:
        return {"norm_weight": self.o_norm.weight.data, "norm_eps": self.o_norm.eps, "norm_activation": "sigmoid"}

    @eager_break_during_capture  # type: ignore[untyped-decorator]
    def _forward(self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor) -> None:
        self.run(
            mixed_qkv, g1[0], beta[0], core_attn_out[0], g2, beta_sigmoid=True, A_log=self.A_log.data,
            dt_bias=self.dt_bias.data.view(-1, self.head_dim), lower_bound=self.gate_lower_bound,
        )  # fmt: skip
        if not self.has_recent:
            core_attn_out.copy_(self.o_norm(core_attn_out, g2))


class Mamba(_WholeLayer, MambaMixer2):
    """Its norm stays vLLM's."""

    has_channel_gates = False

    def objection(self: Any) -> str | None:
        if not self.may_have_recent():
            return f"it has a KV connector, or more than {MAX_DRAFTS} drafts"
        if self.mamba_config.enable_stochastic_rounding:
            return "its states are rounded stochastically"
        if self.activation not in ("silu", "swish") or not 2 <= self.conv_kernel_size <= MAX_CONV_WIDTH:
            return f"its convolution has {self.conv_kernel_size} taps and {self.activation}"
        if max(self.head_dim, self.ssm_state_size) > MAX_STATE_SIZE:
            return f"its states are larger than {MAX_STATE_SIZE}"
        return super().objection()

    def get_attn_backend(self) -> Any:
        return MambaBackend

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        def run(x: Tensor, dt: Tensor, B: Tensor, C: Tensor, *rest: Tensor, **options: Any) -> Any:
            return rapt.mamba2(x, dt, self.A.data, B, C, *rest, **options)

        sizes = [self.tped_intermediate_size, *[self.groups_ssm_state_size // self.tp_size] * 2, self.tped_dt_size]
        for part in parts_of(self):
            x, B, C, dt = projected_states[part.rows, -sum(sizes) :].split_with_sizes(sizes, 1)  # the gate may lead
            (pool, of_layer), keys = self.pools(), (y.unflatten(1, (-1, self.ssm_state_size)) for y in (B, C))
            part.run(
                run, [x.unflatten(1, (-1, self.head_dim)), dt, *keys], pool, output.unflatten(1, (-1, self.head_dim)),
                D=self.D.data, dt_bias=self.dt_bias.data, dt_softplus=True, **of_layer,
            )  # fmt: skip


class LingDelta(_Layer, BailingMoeV3KimiDeltaAttention):
    def _forward(
        self,
        q_proj_states: Tensor,
        k_proj_states: Tensor,
        v_proj_states: Tensor,
        g1: Tensor,
        beta: Tensor,
        core_attn_out: Tensor,
    ) -> None:
        projections = {self.q_conv1d: q_proj_states, self.k_conv1d: k_proj_states, self.v_conv1d: v_proj_states}
        _rule_alone(self, projections, g1[0], beta[0], core_attn_out[0])


class Lightning(_Layer, BailingMoELinearAttention):
    def _prefill_and_mix_infer(self, q: Tensor, k: Tensor, v: Tensor, pool: Tensor, _: Tensor, m: Any) -> Tensor:
        """vLLM has widened q, k and v for its rotary, and has cleared the states of new requests."""
        tokens, first = [x.to(self.model_config.dtype) for x in (q, k, v)], m.num_decode_tokens
        out, slopes, parts = torch.empty_like(tokens[2]), self.tp_slope.flatten(), []
        if m.num_decodes:
            slots = real(m.state_indices_tensor_d[:first])
            parts.append((slice(first), Requests(slots, slots)))
        if m.num_prefills:
            offsets = m.query_start_loc[m.num_decodes :] - first
            parts.append((slice(first, None), prompts(len(q) - first, offsets, m.state_indices_tensor_p, m.checkpoint)))
        for rows, requests in parts:
            requests.run(rapt.lightning_attn, [x[rows] for x in tokens], slopes, pool, out=out[rows])
        return out.flatten(1).to(q.dtype)

    _decode_infer = _prefill_and_mix_infer


def register() -> None:
    for layer in (QwenDelta, KimiDelta, Mamba, LingDelta, Lightning):
        PluggableLayer.register_oot(layer, name=layer.__bases__[1].__name__)
