"""Makes a call again with what only Python knows: the kind of a vendor's device, its stream, and the tensors for
`aten`. python/binding/aten.h has the other side."""

import contextlib
import ctypes
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
import tvm_ffi

from rapt import _abi, _native, aten
from rapt.aten.job import Job, view_among

_Fetch = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_abi.Tensor), ctypes.c_void_p)
_Run = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_abi.Job))
_FAILED = 4

# An operator is the `run` of the module that has its feature's name.
_OPERATORS = {
    module.name: importlib.import_module(f"rapt.aten.{module.name}").run
    for module in pkgutil.iter_modules(aten.__path__)
    if module.name in _abi.FEATURES
}


class _Guide(ctypes.Structure):
    _fields_ = _abi.fields(
        (ctypes.c_int64, "device_type"), (ctypes.c_void_p, "stream"), (_Fetch, "fetch"), (_Run, "run")
    )


def stream_handle(stream: Any) -> int:
    """Each vendor's streams have an attribute like cuda_stream."""
    return int(getattr(stream, f"{stream.device.type}_stream"))


def _for_c(work: Callable[..., None], failures: list[BaseException]) -> Callable[..., int]:
    def callback(pointer: Any, *more: Any) -> int:
        try:
            with torch.inference_mode():
                work(pointer.contents, *more)
        except BaseException as error:  # it cannot pass through C, so it is raised on the other side
            failures.append(error)
            return _FAILED
        return 0

    return callback


def _lend(x: Any) -> Any:
    """Given a tensor itself, tvm_ffi would ask for its stream in a way that vendors need not support."""
    return tvm_ffi.from_dlpack(torch.utils.dlpack.to_dlpack(x.detach())) if isinstance(x, torch.Tensor) else x


def run_guided(operator: Callable[..., Any], like: torch.Tensor, arguments: tuple[Any, ...]) -> Any:
    tensors = [
        x if isinstance(x, torch.Tensor) else torch.from_dlpack(x) for x in arguments if hasattr(x, "__dlpack__")
    ]
    device, failures = like.device, list[BaseException]()

    def fetch(described: _abi.Tensor, to: int) -> None:
        copy = view_among(tensors, described, device).cpu()
        ctypes.memmove(to, copy.data_ptr(), copy.nbytes)

    def run(raw: _abi.Job) -> None:
        job = Job(raw, tensors, device)
        next(work for name, work in _OPERATORS.items() if job.needs(name))(job)

    guide = _Guide(
        _abi.DEVICES.get(device.type, _abi.OTHER_DEVICE),
        None,
        _Fetch(_for_c(fetch, failures)),
        _Run(_for_c(run, failures)),
    )
    with contextlib.ExitStack() as stack:
        if device.type in ("npu", "mlu", "musa"):
            module = getattr(torch, device.type)
            stack.enter_context(module.device(device))
            guide.stream = stream_handle(module.current_stream(device))
        if torch.amp.autocast_mode.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        _native.thread.lane.guide = ctypes.addressof(guide)
        try:
            return operator(_native.thread.address, *(arguments if device.type == "cuda" else map(_lend, arguments)))
        except RuntimeError:
            if failures:
                raise failures.pop() from None
            raise
        finally:
            _native.thread.lane.guide = None
