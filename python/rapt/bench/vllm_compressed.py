"""The kernels that vLLM runs on Hopper for DeepSeek-V4's layer, on one stream. Metadata and plans are not timed."""

import functools
import importlib
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt.bench.compressed import PAGE, ROTATED, Inputs, Pages, Stream
from rapt.bench.floors import Call
from rapt.bench.select import deepgemm_decode, deepgemm_prefill, vllm_deep_gemm


def _model(name: str) -> Any:
    return importlib.import_module(f"vllm.models.deepseek_v4.{name}")


def _integers(x: Inputs, *shape: int, value: int) -> Tensor:
    return x.chosen.new_full(shape, value)


def _compressor(stream: Stream) -> Callable[[], None]:
    """It keeps every token in float32, in pages of its own, and pools them from there."""
    (batch, tokens, width), dim, ratio = stream.x.shape, len(stream.norm), stream.ratio
    arange, page = functools.partial(torch.arange, device=stream.x.device), 4 if ratio == 4 else 8
    ring = (2 * ratio + tokens) // page + 2
    table = arange(batch)[:, None] * ring + arange(-(-(stream.before + tokens) // page)) % ring
    state = stream.angles.new_zeros(batch * ring, page, 2 * width)
    old = arange(max(stream.before - ratio * width // dim, 0), stream.before)
    biases = torch.cat([0 * stream.bias, stream.bias], 1).float()[old % ratio]
    state[table[:, old // page], old % page] = stream.state[:, old % stream.state.shape[1]] + biases
    new = stream.before + arange(tokens)
    key_slots = stream.pages.table[:, :1].long() * PAGE + new // ratio
    common = {
        "state_cache": state, "positions": new.repeat(batch), "block_size": page, "state_width": width,
        "slot_mapping": (table[:, new // page] * page + new % page).flatten(), "compress_ratio": ratio,
        "pdl_kwargs": {"launch_pdl": False},
    }  # fmt: skip
    save = functools.partial(
        _model("common.ops.save_partial_states")._SAVE_PARTIAL_STATES_KERNEL, kv=stream.x.flatten(0, 1).float(),
        score=stream.gates.flatten(0, 1).float(), ape=stream.bias.float(), **common,
    )  # fmt: skip
    is_index = stream.pages.rows == "index"
    pool = functools.partial(
        _model("common.ops.fused_compress_quant_cache").compress_norm_rope_store_triton if is_index
        else _model("nvidia.ops.sparse_attn_compress_cutedsl")._SPARSE_ATTN_COMPRESSOR_CUTEDSL_KERNEL,
        num_actual=batch * tokens, token_to_req_indices=arange(batch).int().repeat_interleave(tokens),
        block_table=table.int(), cos_sin_cache=torch.cat([stream.angles.cos(), stream.angles.sin()], 1),
        k_cache_metadata=types.SimpleNamespace(slot_mapping=key_slots.where(new % ratio == ratio - 1, -1).flatten()),
        kv_cache=stream.pages.pool, head_dim=dim, rope_head_dim=ROTATED, overlap=width > dim, use_fp4_cache=False,
        rms_norm_weight=stream.norm, rms_norm_eps=1e-6, quant_block=dim if is_index else 64,
        token_stride=dim + ROTATED * (not is_index), scale_dim=4 if is_index else 8, **common,
    )  # fmt: skip

    def call() -> None:
        save()
        pool()

    return call


def _slots(pages: Pages) -> Tensor:
    """Of all its keys, filled up to a multiple of 128."""
    keys = torch.arange(-(-pages.count // 128) * 128, dtype=torch.int32, device=pages.table.device)
    return (pages.table[:, :1] * PAGE + keys).where(keys < pages.count, -1)[:, None]


def _decode(x: Inputs, flashmla: Any) -> Call:
    w, far, index = x.workload, x.streams[0].pages, x.streams[-1].pages
    chosen, lengths, every_slot = x.chosen[:, 0, 0], _integers(x, w.batch, value=far.count), _slots(far)
    to_slots = functools.partial(
        _model("common.ops.cache_utils").compute_global_topk_indices_and_lens, chosen,
        torch.arange(w.batch).to(chosen), far.table, PAGE, lengths > 0,
    )  # fmt: skip
    choose = w.chosen and deepgemm_decode(x.index_q[:, 0], x.weights[:, 0], index.pool, index.table, lengths, chosen)
    attend = functools.partial(
        flashmla.flash_mla_with_kvcache, x.q, x.near.pool[:, :, None], None, None, w.dim,
        flashmla.get_mla_metadata()[0], is_fp8_kvcache=True, indices=_slots(x.near),
        topk_length=_integers(x, w.batch, value=x.near.count), attn_sink=x.sinks, extra_k_cache=far.pool[:, :, None],
    )  # fmt: skip

    def call() -> Any:
        slots, counts = every_slot, lengths
        if choose:
            choose()
            slots, counts = to_slots()
        return attend(extra_indices_in_kvcache=slots.view(w.batch, 1, -1), extra_topk_length=counts)[0]

    return call


def _prefill(x: Inputs, flashmla: Any) -> Call:
    """It copies the rows out in bfloat16, and attends to those."""
    w, far, index, ops = x.workload, x.streams[0].pages, x.streams[-1].pages, _model("common.ops.cache_utils")
    rows, chosen = x.q.new_empty(1, far.count + x.near.count, w.dim), x.chosen[0, :, 0]
    context, far_count, near_count = (_integers(x, 1, value=n) for n in (w.context, far.count, x.near.count))
    starts, key_starts = chosen.new_tensor([0, w.tokens]), chosen.new_tensor([0, far.count])
    keys = x.index_q.new_empty(far.count, w.indexer_dim), x.weights.new_empty(far.count)
    choose = w.chosen and deepgemm_prefill(x.index_q[0], x.weights[0], keys, x.is_seen(w.tokens).sum(1).int(), chosen)
    gather = importlib.import_module("vllm._custom_ops").cp_gather_indexer_k_quant_cache
    if not choose:
        chosen = _slots(far)[0].expand(w.tokens, -1).contiguous()

    def call() -> Any:
        if choose:
            gather(index.pool, keys[0], keys[1][:, None].view(torch.uint8), index.table, key_starts)
            choose()
        ops.dequantize_and_gather_k_cache(rows, far.pool, far_count, None, far.table, PAGE, 0)
        ops.dequantize_and_gather_k_cache(rows, x.near.pool, near_count, near_count, x.near.table, PAGE, far.count)
        indices, counts = ops.combine_topk_swa_indices(
            chosen, starts, context, near_count, w.window, w.ratio, chosen.shape[1], rows.shape[1], far.count
        )
        return flashmla.flash_mla_sparse_fwd(
            x.q[0], rows.view(-1, 1, w.dim), indices[:, None], w.dim**-0.5, attn_sink=x.sinks, topk_length=counts
        )[0][None]

    return call


def chain(x: Inputs) -> Call | None:
    w = x.workload
    if (w.rows, w.dim, w.window) != ("fp8", 512, 128) or w.heads not in (64, 128) or min(w.batch, w.tokens) > 1:
        return None
    if w.chosen and not vllm_deep_gemm():
        return None
    flashmla = importlib.import_module("vllm.third_party.flashmla.flash_mla_interface")
    steps, attend = [_compressor(s) for s in x.streams], (_decode if w.tokens == 1 else _prefill)(x, flashmla)

    def call() -> Any:
        for compress in steps:
            compress()
        return attend()

    return call
