"""Softmax and latent layers. SGLang keeps the cache and writes it."""

from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.mem_cache.memory_pool import KVWriteLoc, window_write_locs
from sglang.srt.runtime_context import get_exec, get_memory, get_parallel, get_spec
from sglang.srt.utils import is_cpu
from torch import Tensor

from rapt.integrations.prefixes import pays_to_share
from rapt.integrations.sglang.rows import SMALL
from rapt.integrations.sglang.step import Step, Trees, check_batch, offsets_of, options_of, refuse

_WINDOW = IdSpaceKind.SLIDING_WINDOW
_CHAIN_DRAFTERS = ("EAGLE", "EAGLE3", "STANDALONE")
_MOST_DRAFTS = 64


def _check_settings(runner: Any) -> None:
    config = runner.model_config
    caches = (config.dtype,) if runner.use_mla_backend else (config.dtype, torch.float8_e4m3fn)
    spec, drafter = get_spec(), runner.spec_algorithm.name
    lacks = {
        f"drafts by {drafter}": drafter not in ("NONE", "NGRAM", *_CHAIN_DRAFTERS),
        "a draft model's trees": drafter in _CHAIN_DRAFTERS and spec.speculative_eagle_topk > 1,
        f"a tree of more than {_MOST_DRAFTS} drafts": drafter == "NGRAM"
        and spec.speculative_num_draft_tokens > _MOST_DRAFTS,
        "n-gram drafts in the deterministic mode": drafter == "NGRAM"  # a tree's bits depend on other requests' n-grams
        and get_exec().deterministic.enable_deterministic_inference,
        "multi-layer EAGLE": spec.enable_multi_layer_eagle,
        "a draft model with a pool for its windows": runner.is_draft_worker
        and runner.token_to_kv_pool.layer_router.routes_to(_WINDOW),
        f"this model's cache in {runner.kv_cache_dtype}": runner.kv_cache_dtype not in caches
        and runner.kv_cache_dtype_str not in SMALL,
        "a cache with a scale for each block": runner.kv_cache_dtype_str == "mxfp8",
        "unified memory": get_memory().enable_unified_memory,
        "decode context parallelism": get_parallel().dcp_enabled,
        "an encoder with a decoder": config.is_encoder_decoder,
    }
    for what, is_asked in lacks.items():
        if is_asked:
            raise refuse(what)


class RaptBackend(AttentionBackend):
    """Operators that a graph records make a step of the batch's own tensors, so a replay needs only its trees."""

    needs_cpu_seq_lens = False  # with drafts, SGLang would wait for them

    def __init__(self, runner: Any, drafted: int = 0) -> None:
        """A drafter's step has `drafted` keys beyond the batch's lengths."""
        _check_settings(runner)
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        self.runner_ids, self.page_size, self.is_latent = runner.runner_ids, runner.page_size, runner.use_mla_backend
        self.attention_chunk = runner.attention_chunk_size
        self.is_invariant = get_exec().deterministic.enable_deterministic_inference
        self.may_share = not get_memory().disable_radix_cache and not self.is_invariant
        self.is_fp8 = runner.kv_cache_dtype == torch.float8_e4m3fn
        self.is_small = runner.kv_cache_dtype_str in SMALL
        self.has_window_pool = self.kv_layers.routes_to(_WINDOW)
        self.has_bidirectional_images = runner.model_config.hf_config.model_type.startswith("gemma")
        self.steps: dict[bool, Step] = {}  # by whether the pool is the window's
        self.window_slots, self.drafted, self.trees = None, drafted, None
        if runner.spec_algorithm.is_ngram():
            size = len(self.req_to_token_pool.req_to_token), get_spec().speculative_num_draft_tokens
            self.trees = Trees(*size, runner.device, is_cpu())

    def _pages(self, batch: Any, in_window_pool: bool, longest: int | None) -> tuple[Tensor, Tensor | None]:
        slots, rows = self.req_to_token_pool.req_to_token[:, :longest], batch.req_pool_indices
        if self.page_size == 1 and not in_window_pool:
            return slots, rows
        slots = slots[rows, :: self.page_size]
        return (self.runner_ids.ids_in(_WINDOW, slots) if in_window_pool else slots) // self.page_size, None

    def _prepare(self, batch: Any, longest: int | None) -> None:
        check_batch(batch)
        verifies, offsets = batch.forward_mode.is_target_verify(), None
        if not verifies and not batch.forward_mode.is_decode_or_idle():
            offsets = offsets_of(batch.extend_seq_lens)
        added = batch.spec_info.draft_token_num if verifies else self.drafted
        lengths = batch.seq_lens + added if added else batch.seq_lens
        trees = self.trees.masks[: len(lengths)] if verifies and self.trees else None
        shares = self.may_share and pays_to_share(lengths)
        for pool in {False, self.has_window_pool}:
            table, rows = self._pages(batch, pool, None if longest is None else longest + added)
            self.steps[pool] = Step(table, rows, self.page_size, lengths, offsets, shares, trees)
        if self.has_window_pool:
            self.window_slots = window_write_locs(self.runner_ids, self.runner_ids.ids_in(_WINDOW, batch.out_cache_loc))

    def init_forward_metadata(self, forward_batch: Any) -> None:
        if forward_batch.forward_mode.is_dllm_extend():
            raise refuse("diffusion models")
        if self.has_bidirectional_images and forward_batch.contains_image_inputs():
            raise refuse("Gemma's images, whose tokens see each other")
        if not forward_batch.forward_mode.is_idle():
            self.init_forward_metadata_out_graph(forward_batch)
            lengths = forward_batch.seq_lens_cpu
            self._prepare(forward_batch, None if lengths is None else int(lengths.max()))

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        if self.trees:
            self.trees.read(forward_batch)

    def update_verify_buffers_to_fill_after_draft(self, spec_info: Any, cuda_graph_bs: int | None) -> None:
        """A chain does not depend on what was drafted."""

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        if not (forward_batch.forward_mode.is_decode_or_idle() or forward_batch.forward_mode.is_target_verify()):
            raise refuse("a prefill in one whole graph")
        self._prepare(forward_batch, None)

    def shared_read_ends(self, fm: Any) -> Any:
        """With pages of one token, every layer reads the scheduler's table in place."""
        return SharedReadEnds.UNKNOWN if self.page_size == 1 else super().shared_read_ends(fm)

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
        options["out"] = forward_batch._attn_output  # which the next piece of a prefill's graph reads
        descales = {"k_descale": layer.k_scale, "v_descale": layer.v_scale} if self.is_fp8 else {}
        if save_kv_cache and k is not None:
            slots = KVWriteLoc.for_batch(forward_batch, window_locs=self.window_slots)
            self.kv_layers.layer(layer.layer_id).store(layer, slots, k, v, *descales.values())
        q, cache = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim), self.kv_layers.read(layer.layer_id)
        step, keys = self.steps[self.has_window_pool and self.kv_layers.plays(layer.layer_id, _WINDOW)], cache.key()
        if self.is_small:
            pool = getattr(cache.view, "full_kv_pool", cache.view)
            out = step.attend(q, pool.rows.planes(keys, cache.value()), **options)
        elif not self.is_latent:
            out = step.attend(q, {"k_cache": keys, "v_cache": cache.value()}, **descales, **options)
        elif layer.qk_head_dim == keys.shape[-1]:
            out = step.attend(q, {"k_cache": keys, "v_cache": keys[..., : layer.v_head_dim]}, **options)
        elif k is None or v is None or any(forward_batch.extend_prefix_lens_cpu):
            raise refuse("a latent layer that expands its cached keys")
        else:
            out = step.attend_prompts(q, k, v, **options)
        return out.to(layer.out_dtype or out.dtype)

    forward_decode = forward_extend


class DraftSteps(AttentionBackend):
    """A backend for each decode of a draft model's chain."""

    needs_cpu_seq_lens = False

    def __init__(self, runner: Any, steps: int) -> None:
        self.attn_backends = self.attn_backend_list = [RaptBackend(runner, drafted) for drafted in range(1, steps)]
        self.runner_ids = runner.runner_ids

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata_in_graph(forward_batch)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        pass
