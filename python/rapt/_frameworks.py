"""What differs between the callers' frameworks: allocating, lending a tensor to C, the stream, and gradients."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi

from rapt import _native

_DLPACK_CUDA = (2, 13)  # device and managed memory


def _is_read_only(x: Any) -> bool:
    return getattr(getattr(x, "flags", None), "writeable", True) is False


class Framework:
    """Any DLPack producer. Results are allocated through its array namespace, or as NumPy arrays without one."""

    def shape(self, x: Any) -> Sequence[int]:
        """Empty for what is no tensor, which C then refuses by name."""
        return getattr(x if hasattr(x, "shape") else self.lend(x), "shape", ())

    def empty(self, like: Any, shape: Sequence[int], float32: bool = False) -> Any:
        if hasattr(like, "__array_namespace__"):
            xp = like.__array_namespace__()
            return xp.empty(tuple(shape), dtype=xp.float32 if float32 else like.dtype, device=like.device)
        dtype = "float32" if float32 else str(self.lend(like).dtype)
        if like.__dlpack_device__()[0] in _DLPACK_CUDA or dtype == "bfloat16":
            raise TypeError(
                f"a {type(like).__name__} has no __array_namespace__ to allocate {dtype} with on its device; "
                "convert it with torch.from_dlpack or cupy.from_dlpack"
            )
        import numpy

        return numpy.empty(shape, dtype)

    def empty_output(self, q: Any, v: Any) -> Any:
        return self.empty(q, (*self.shape(q)[:-1], *self.shape(v)[-1:]))

    def workspace(self, like: Any, floats: int) -> Any:
        return self.lend(self.empty(like, (floats,), float32=True))

    def lend(self, x: Any) -> Any:
        if not hasattr(x, "__dlpack__"):
            return x
        # Only DLPack 1 can carry a read-only array, and older producers do not know the keyword.
        return tvm_ffi.from_dlpack(x.__dlpack__(max_version=(1, 0)) if _is_read_only(x) else x)

    def require_writable(self, name: str, x: Any) -> None:
        if _is_read_only(x) or type(x).__module__.startswith("jax"):
            raise ValueError(f"{name} is read-only, expected an array that this call can write")

    def run(self, operator: Callable[..., Any], like: Any, arguments: tuple[Any, ...]) -> None:
        answer = operator(_native.thread.address, *arguments)
        if answer is not None:
            _native.settle(answer, operator, arguments, self, like)

    def run_guided(self, operator: Callable[..., Any], like: Any, arguments: tuple[Any, ...]) -> Any:
        raise NotImplementedError(
            f"a {type(like).__name__} was given, and the provider `aten` and devices other than cpu and cuda take "
            "only torch tensors; convert it with torch.from_dlpack"
        )

    def call(self, operator: Callable[..., Any], like: Any, arguments: tuple[Any, ...]) -> None:
        self.run(operator, like, tuple(map(self.lend, arguments)))
        device_type, index = like.__dlpack_device__()
        if device_type in _DLPACK_CUDA:
            # There is no way to learn the producer's stream, so the result must be complete on return.
            _native.check(index)

    def tracks_gradients(self) -> bool:
        return False

    def result(self, x: Any, arguments: tuple[Any, ...]) -> Any:
        return x


class NumPy(Framework):
    def empty(self, like: Any, shape: Sequence[int], float32: bool = False) -> Any:
        return sys.modules["numpy"].empty(shape, "float32" if float32 else like.dtype)


class CuPy(Framework):
    def empty(self, like: Any, shape: Sequence[int], float32: bool = False) -> Any:
        with like.device:
            return sys.modules["cupy"].empty(shape, "float32" if float32 else like.dtype)

    def lend(self, x: Any) -> Any:
        if not isinstance(x, sys.modules["cupy"].ndarray):
            return super().lend(x)
        return tvm_ffi.from_dlpack(x.__dlpack__(stream=sys.modules["cupy"].cuda.get_current_stream().ptr or None))

    def call(self, operator: Callable[..., Any], like: Any, arguments: tuple[Any, ...]) -> None:
        with like.device:
            stream = sys.modules["cupy"].cuda.get_current_stream().ptr
            with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", like.device.id), stream):
                self.run(operator, like, tuple(map(self.lend, arguments)))


class Torch(Framework):
    """tvm_ffi takes torch's tensors and current stream directly."""

    NO_BACKWARD = "Rapt is for inference: its attention has no backward pass"

    def __init__(self) -> None:
        import torch

        class NoBackward(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, result: Any, *inputs: Any) -> Any:
                ctx.mark_dirty(result)
                return result

            @staticmethod
            def backward(ctx: Any, *gradients: Any) -> Any:
                raise NotImplementedError(self.NO_BACKWARD)

        self.torch, self.is_tracing = torch, torch.compiler.is_compiling
        self.tracks_gradients = torch.is_grad_enabled  # type: ignore[method-assign]
        self.no_backward: Callable[..., Any] = NoBackward.apply

    def empty(self, like: Any, shape: Sequence[int], float32: bool = False) -> Any:
        return like.new_empty(shape, dtype=self.torch.float32) if float32 else like.new_empty(shape)

    def empty_output(self, q: Any, v: Any) -> Any:
        try:
            if q.shape[-1] == v.shape[-1] and q.is_contiguous():
                return self.torch.empty_like(q)  # far quicker than parsing a shape
        except (AttributeError, IndexError):
            pass
        return super().empty_output(q, v)

    def workspace(self, like: Any, floats: int) -> Any:
        return self.empty(like, (floats,), float32=True)

    def require_writable(self, name: str, x: Any) -> None:
        """Torch has no read-only tensors."""

    def call(self, operator: Callable[..., Any], like: Any, arguments: tuple[Any, ...], may_trace: bool = True) -> None:
        if may_trace and self.is_tracing():
            from rapt import _ops

            return _ops.call(operator, arguments)
        # Asking for torch's number of threads makes it give that number to OpenMP in this thread too.
        is_native = like.is_cuda or (like.is_cpu and self.torch.get_num_threads())
        answer = operator(_native.thread.address, *arguments) if is_native else False
        if answer is not None:
            _native.settle(answer, operator, arguments, self, like)

    def run_guided(self, operator: Callable[..., Any], like: Any, arguments: tuple[Any, ...]) -> Any:
        from rapt.aten.guide import run_guided

        return run_guided(operator, like, arguments)

    def result(self, x: Any, arguments: tuple[Any, ...]) -> Any:
        if not self.torch.is_grad_enabled():
            return x
        trained = [a for a in arguments if a is not None and getattr(a, "requires_grad", False)]
        if trained and self.is_tracing():
            from rapt import _ops

            return x.copy_(_ops.forward_only(x.detach(), trained))
        return self.no_backward(x, *trained) if trained else x


def _framework_for(kind: type) -> Framework | None:
    """None for a type that is no tensor."""
    if not hasattr(kind, "__dlpack__"):
        return None
    for base in kind.__mro__:
        known = {"torch": Torch, "numpy": NumPy, "cupy": CuPy}.get(base.__module__.partition(".")[0])
        if known:
            return known()
    return Framework()


KNOWN: dict[type, Framework] = {}


def framework_of(name: str, x: Any) -> Framework:
    framework = KNOWN.get(type(x))
    if framework is not None:
        return framework
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor) and torch.compiler.is_compiling():
        from rapt._ops import TORCH

        return TORCH
    framework = _framework_for(type(x))
    if framework is None:
        raise TypeError(f"{name} is of type {type(x).__name__}, expected a tensor (an object with __dlpack__)")
    KNOWN[type(x)] = framework
    return framework
