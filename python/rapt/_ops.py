"""The binding's functions as torch operators, which a call takes only while something traces it.

Like the C functions they write to outputs that the caller has allocated, so the results' shapes are traced in api.py.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt import _in_place, _native

NO_BACKWARD = "Rapt is for inference: its attention has no backward pass"

# For each kind of python/binding/operators.h.
_TYPES = (
    "Tensor",
    "Tensor?",
    "Tensor({}!)",
    "Tensor({}!)?",
    "{cache}",
    "{cache}?",
    "bool",
    "SymInt",
    "SymInt?",
    "SymInt?",
    "float",
    "float?",
)
_ABSENT = {"bool": False, "SymInt": 0}

_library = torch.library.Library("rapt", "DEF")


def _run_guided(*call: Any) -> Any:
    from rapt.aten.guide import run_guided

    return run_guided(*call)


def _workspace(like: Tensor, floats: int) -> Tensor:
    return like.new_empty(floats, dtype=torch.float32)


def run(function: Callable[..., Any], like: Tensor, arguments: tuple[Any, ...]) -> None:
    """On real tensors."""
    # Asking for torch's number of threads makes it give that number to OpenMP in this thread too.
    is_native = like.is_cuda or (like.is_cpu and torch.get_num_threads())
    try:
        answer = function(_native.thread.address, *arguments) if is_native else False
    except OverflowError:
        raise _native.too_large(function, arguments) from None
    if answer is not None:
        _native.settle(answer, function, arguments, like, _workspace, _run_guided)


def _define(name: str, function: Callable[..., Any], cache: str) -> tuple[Any, ...]:
    """Returns what each parameter is when a call leaves it out."""
    types = {n: _TYPES[kind].format(n, cache=cache.format(n)) for n, kind in _native.PARAMETERS[function].items()}

    def implement(*arguments: Any) -> None:
        # Inductor's CUDA graphs allow nothing to outlive a call in their pool.
        in_pool = "torch._inductor.cudagraph_trees" in sys.modules
        with _native.passing_workspaces() if in_pool else contextlib.nullcontext():
            run(function, arguments[1], arguments)

    _in_place.define(_library, name, {"provider": "str?", **types}, implement)
    return None, *map(_ABSENT.get, types.values())


_DEFAULTS = {name: _define(name, function, "Tensor") for name, function in _native.OPERATORS.items()}
_define("kvcache_append", _native.OPERATORS["kvcache"], "Tensor({}!)")
_NEW_KEYS = 1 + list(_native.PARAMETERS[_native.OPERATORS["kvcache"]]).index("k")


def call(function: Callable[..., Any], given: tuple[Any, ...]) -> None:
    """Takes the arguments of one of _native's functions."""
    arguments = [x.detach() if isinstance(x, Tensor) and x.requires_grad else x for x in given]
    arguments[0] = None if given[0] is None else str(given[0])
    for name, defaults in _DEFAULTS.items():
        if function is _native.OPERATORS[name]:
            appends = name == "kvcache" and given[_NEW_KEYS] is not None
            getattr(torch.ops.rapt, "kvcache_append" if appends else name)(*arguments, *defaults[len(given) :])


@torch.library.custom_op("rapt::forward_only", mutates_args=(), schema="(Tensor result, Tensor[] inputs) -> Tensor")
def forward_only(result: Tensor, inputs: list[Tensor]) -> Tensor:
    """A compiler traces the backward pass ahead of time, so the refusal has to be an operator in it."""
    return result.clone()


@torch.library.custom_op("rapt::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor, like: Tensor) -> Tensor:
    raise NotImplementedError(NO_BACKWARD)


forward_only.register_fake(lambda result, inputs: torch.empty_like(result))
_refuse_gradient.register_fake(lambda gradient, like: torch.empty_like(like))
forward_only.register_autograd(
    lambda ctx, gradient: (None, [_refuse_gradient(gradient, x) for x in ctx.saved_tensors]),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[1]),
)
