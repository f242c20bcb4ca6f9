"""The binding's functions as torch operators, which a call takes only while torch.compile or torch.export traces it.

Like the C functions they write to outputs that the caller has allocated, so the results' shapes are traced in api.py.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt import _native
from rapt._frameworks import Torch

TORCH = Torch()  # made at import, which torch.compile runs and does not trace

_OUTPUTS = "Tensor(o!) out, Tensor(l!)? lse"
_SOFTMAX = (
    "float? scale, bool causal, SymInt left, SymInt right, float softcap, Tensor? alibi_slopes, Tensor? sinks, "
    "Tensor? k_descale, Tensor? v_descale, SymInt attention_chunk, Tensor? tree_mask, bool batch_invariant"
)
_KVCACHE = (
    f"{_OUTPUTS}, Tensor? k, Tensor? v, Tensor? rotary_cos, Tensor? rotary_sin, bool rotary_interleaved, "
    "Tensor? cache_seqlens, SymInt? cache_seqlen, Tensor? cache_batch_idx, Tensor? cache_leftpad, Tensor? block_table, "
    f"Tensor? cu_seqlens_q, Tensor? cu_seqlens_k_new, SymInt? max_seqlen_q, {_SOFTMAX}"
)
_NO_SERVING = (None, None, None, 0, None, False)
# Places among the arguments of _native.kvcache, which may stop before the serving keywords.
_NEW_KEYS, _LENGTHS, _SERVING = 6, 11, 24

_library = torch.library.Library("rapt", "DEF")


def _fix_offset(x: Tensor) -> None:
    """Inductor silently takes 0 for the symbolic offset of a written view such as pool[layer] (torch 2.13 to 2.16).
    So the sizes that make up such an offset stop being dynamic."""
    offset: Any = x.storage_offset()
    if x._base is not None and isinstance(offset, torch.SymInt) and not offset.node.expr.is_Symbol:
        for size in (*x._base.shape[1:], offset):
            int(size)


def _define(name: str, parameters: str, function: Callable[..., Any]) -> None:
    def run(*arguments: Any) -> None:
        if function is _native.kvcache:
            lengths, length = arguments[_LENGTHS : _LENGTHS + 2]
            arguments = (*arguments[:_LENGTHS], length if lengths is None else lengths, *arguments[_LENGTHS + 2 :])
        TORCH.call(function, arguments[1], arguments, may_trace=False)

    def trace(*arguments: Any) -> None:
        for parameter, x in zip(getattr(torch.ops.rapt, name).default._schema.arguments, arguments, strict=True):
            if parameter.is_write and x is not None:
                _fix_offset(x)

    _library.define(f"{name}(str? provider, {parameters}) -> ()", tags=(torch.Tag.needs_fixed_stride_order,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"rapt::{name}", trace, lib=_library)


_define("kvcache", f"Tensor q, Tensor k_cache, Tensor v_cache, {_KVCACHE}", _native.kvcache)
_define("kvcache_append", f"Tensor q, Tensor(k!) k_cache, Tensor(v!) v_cache, {_KVCACHE}", _native.kvcache)
_define(
    "varlen",
    f"Tensor q, Tensor k, Tensor v, {_OUTPUTS}, Tensor cu_seqlens_q, Tensor? cu_seqlens_k, SymInt max_seqlen_q, "
    f"Tensor? seqused_k, Tensor? block_table, {_SOFTMAX}",
    _native.varlen,
)
_define("dense", f"Tensor q, Tensor k, Tensor v, {_OUTPUTS}, {_SOFTMAX}", _native.dense)
_define("merge", f"Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, {_OUTPUTS}", _native.merge)
_define(
    "write_cache",
    "Tensor(k!) k_cache, Tensor(v!) v_cache, Tensor k, Tensor v, Tensor slots, Tensor? k_descale, Tensor? v_descale",
    _native.write_cache,
)
_define(
    "lightning",
    "Tensor q, Tensor k, Tensor v, Tensor(o!) out, Tensor slope, Tensor(s!) state, Tensor initial_state_indices, "
    "Tensor final_state_indices, Tensor? cu_seqlens, float scale",
    _native.lightning,
)


def call(function: Callable[..., Any], given: tuple[Any, ...]) -> None:
    """Takes the arguments of one of _native's functions."""
    arguments = [x.detach() if isinstance(x, Tensor) and x.requires_grad else x for x in given]
    arguments[0] = None if given[0] is None else str(given[0])
    if function is _native.kvcache:
        if len(arguments) == _SERVING:
            arguments += _NO_SERVING
        arguments.insert(_LENGTHS + isinstance(arguments[_LENGTHS], Tensor), None)
        (torch.ops.rapt.kvcache if arguments[_NEW_KEYS] is None else torch.ops.rapt.kvcache_append)(*arguments)
        return
    for name in ("varlen", "dense", "merge", "write_cache", "lightning"):
        if function is getattr(_native, name):
            getattr(torch.ops.rapt, name)(*arguments)


@torch.library.custom_op("rapt::forward_only", mutates_args=(), schema="(Tensor result, Tensor[] inputs) -> Tensor")
def forward_only(result: Tensor, inputs: list[Tensor]) -> Tensor:
    """A compiler traces the backward pass ahead of time, so the refusal has to be an operator in it."""
    return result.clone()


@torch.library.custom_op("rapt::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor, like: Tensor) -> Tensor:
    raise NotImplementedError(Torch.NO_BACKWARD)


forward_only.register_fake(lambda result, inputs: torch.empty_like(result))
_refuse_gradient.register_fake(lambda gradient, like: torch.empty_like(like))
forward_only.register_autograd(
    lambda ctx, gradient: (None, [_refuse_gradient(gradient, x) for x in ctx.saved_tensors]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1]),
)
