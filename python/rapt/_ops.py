"""The binding's functions as torch operators, which a call takes only while something traces it.

Like the C functions they write to outputs that the caller has allocated, so the results' shapes are traced in api.py.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rapt import _gradients, _in_place, _native  # noqa: F401 - a saved program may name the first one's operators
from rapt._arrays import Written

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
_ABSENT = {"bool": False, "SymInt": 0, "float": 0.0}

_library = torch.library.Library("rapt", "DEF")
_increment_versions, _thread = torch._C._increment_version, _native.thread


def _indices(function: Callable[..., Any], marks: str) -> list[int]:
    """Of the arguments whose type has one of these."""
    kinds = _native.PARAMETERS[function].values()
    return [1 + i for i, kind in enumerate(kinds) if any(mark in _TYPES[kind] for mark in marks.split())]


_KVCACHE = _native.OPERATORS["kvcache"]
_NEW_KEYS = 1 + list(_native.PARAMETERS[_KVCACHE]).index("k")
_WRITTEN = {function: _indices(function, "!") for function in _native.PARAMETERS}
_APPENDED = _indices(_KVCACHE, "! cache")


def _run_guided(*call: Any) -> Any:
    from rapt.aten.guide import run_guided

    return run_guided(*call)


def _workspace(like: Tensor, floats: int) -> Tensor:
    return like.new_empty(floats, dtype=torch.float32)


def _written(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Tensor, ...]:
    indices = _APPENDED if function is _KVCACHE and arguments[_NEW_KEYS] is not None else _WRITTEN.get(function, ())
    return tuple([x for i in indices if i < len(arguments) and isinstance(x := arguments[i], Tensor)])


def run(function: Callable[..., Any], like: Tensor, arguments: tuple[Any, ...], written: Written = None) -> None:
    """On tensors that nothing traces."""
    # Asking for torch's number of threads makes it give that number to OpenMP in this thread too.
    is_native = like.is_cuda or (like.is_cpu and torch.get_num_threads())
    if not is_native and like.is_meta:
        return call(function, arguments)
    try:
        answer = function(_thread.address, *arguments) if is_native else False
    except OverflowError:
        raise _native.too_large(function, arguments) from None
    if answer is not None:
        _native.settle(answer, function, arguments, like, _workspace, _run_guided)
    if written != () and not _thread.lane.querying:
        _increment_versions(written or _written(function, arguments))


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
_define("kvcache_append", _KVCACHE, "Tensor({}!)")


def call(function: Callable[..., Any], given: tuple[Any, ...]) -> None:
    """Takes the arguments of one of _native's functions."""
    arguments = [x.detach() if isinstance(x, Tensor) and x.requires_grad else x for x in given]
    arguments[0] = None if given[0] is None else str(given[0])
    for name, defaults in _DEFAULTS.items():
        if function is _native.OPERATORS[name]:
            appends = name == "kvcache" and given[_NEW_KEYS] is not None
            getattr(torch.ops.rapt, "kvcache_append" if appends else name)(*arguments, *defaults[len(given) :])
