"""Softmax and latent layers. SGLang keeps the cache and writes it."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, window_write_locs
from sglang.srt.runtime_context import get_exec, get_memory, get_parallel
from torch import Tensor

from rapt.integrations.prefixes import pays_to_share
from rapt.integrations.sglang.step import Step, check_batch, offsets_of, options_of, refuse

_WINDOW = IdSpaceKind.SLIDING_WINDOW


def _check_settings(runner: Any) -> None:
    config = runner.model_config
    caches = (config.dtype,) if runner.use_mla_backend else (config.dtype, torch.float8_e4m3fn)
    lacks = {
        "speculative decoding": not runner.spec_algorithm.is_none(),
        f"this model's cache in {runner.kv_cache_dtype}": runner.kv_cache_dtype not in caches,
        "a cache with a scale for each block": runner.kv_cache_dtype_str == "mxfp8",
        "unified memory": get_memory().enable_unified_memory,
        "decode context parallelism": get_parallel().dcp_enabled,
        "an encoder with a decoder": config.is_encoder_decoder,
    }
    for what, is_asked in lacks.items():
        if is_asked:
            raise refuse(what)


class RaptBackend(AttentionBackend):
    """A step is made of the batch's own tensors by operators that a graph records, so a replay needs no preparing."""

    def __init__(self, runner: Any) -> None:
        _check_settings(runner)
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.runner_ids, self.page_size, self.is_latent = runner.runner_ids, runner.page_size, runner.use_mla_backend
        self.attention_chunk = runner.attention_chunk_size
        self.is_invariant = get_exec().deterministic.enable_deterministic_inference
        self.may_share = not get_memory().disable_radix_cache and not self.is_invariant
        self.is_fp8 = runner.kv_cache_dtype == torch.float8_e4m3fn
        self.has_window_pool = self.kv_layers.routes_to(_WINDOW)
        self.has_bidirectional_images = runner.model_config.hf_config.model_type.startswith("gemma")
        self.steps: dict[bool, Step] = {}  # by whether the pool is the window's
        self.window_slots = None

    def _step(self, batch: Any, in_window_pool: bool, longest: int | None, offsets: Tensor | None) -> Step:
        slots, rows = self.req_to_token_pool.req_to_token[:, :longest], batch.req_pool_indices
        if self.page_size > 1 or in_window_pool:
            slots, rows = slots[rows, :: self.page_size], None
            slots = (self.runner_ids.ids_in(_WINDOW, slots) if in_window_pool else slots) // self.page_size
        return Step(
            slots, rows, self.page_size, batch.seq_lens, offsets, self.may_share and pays_to_share(batch.seq_lens)
        )

    def _prepare(self, batch: Any, longest: int | None) -> None:
        check_batch(batch)
        offsets = None if batch.forward_mode.is_decode_or_idle() else offsets_of(batch.extend_seq_lens)
        self.steps = {pool: self._step(batch, pool, longest, offsets) for pool in {False, self.has_window_pool}}
        if self.has_window_pool:
            self.window_slots = window_write_locs(self.runner_ids, self.runner_ids.ids_in(_WINDOW, batch.out_cache_loc))

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if forward_batch.forward_mode.is_dllm_extend():
            raise refuse("diffusion models")
        if self.has_bidirectional_images and forward_batch.contains_image_inputs():
            raise refuse("Gemma's images, whose tokens see each other")
        if not forward_batch.forward_mode.is_idle():
            self._prepare(forward_batch, int(forward_batch.seq_lens_cpu.max()))

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        if not forward_batch.forward_mode.is_decode_or_idle():
            raise refuse("a prefill in one whole graph")
        self._prepare(forward_batch, None)

    def shared_read_ends(self, fm: Any) -> Any:
        """Every layer reads the scheduler's table in place."""
        return SharedReadEnds.UNKNOWN

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        pass

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        for name, value in others.items():
            if value is not None and value is not False:
                raise refuse(f"a layer that passes {name}")
        options = options_of(layer, self.attention_chunk) | {"sinks": sinks, "batch_invariant": self.is_invariant}
        descales = {"k_descale": layer.k_scale, "v_descale": layer.v_scale} if self.is_fp8 else {}
        if save_kv_cache and k is not None:
            slots = KVWriteLoc.for_batch(forward_batch, window_locs=self.window_slots)
            self.kv_layers.layer(layer.layer_id).store(layer, slots, k, v, *descales.values())
        q, cache = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim), self.kv_layers.read(layer.layer_id)
        step, keys = self.steps[self.has_window_pool and self.kv_layers.plays(layer.layer_id, _WINDOW)], cache.key()
        if not self.is_latent:
            out = step.attend(q, keys, cache.value(), **descales, **options)
        elif layer.qk_head_dim == keys.shape[-1]:
            out = step.attend(q, keys, keys[..., : layer.v_head_dim], **options)
        elif k is None or v is None or any(forward_batch.extend_prefix_lens_cpu):
            raise refuse("a latent layer that expands its cached keys")
        else:
            out = step.attend_prompts(q, k, v, **options)
        return out.to(layer.out_dtype or out.dtype)

    forward_decode = forward_extend
