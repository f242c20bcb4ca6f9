"""What differs between the callers' frameworks: allocating, lending a tensor to C, the stream, and gradients."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tvm_ffi

from rapt import _native

# As in rapt.h.
MAX_SIZE, MAX_HEAD_SIZE, MAX_STATE_SIZE, MAX_SELECTED = 10**9, 576, 256, 4096
MAX_DRAFTS, MAX_CONV_WIDTH = 15, 4

# The caller's own tensors that a call writes, or None to have them looked up, which takes a microsecond.
Written = tuple[Any, ...] | None

_DLPACK_CUDA = (2, 13)  # device and managed memory


def _is_read_only(x: Any) -> bool:
    return getattr(getattr(x, "flags", None), "writeable", True) is False


class Framework:
    """Any DLPack producer. Results are allocated through its array namespace, or as NumPy arrays without one."""

    def shape(self, x: Any) -> Sequence[int]:
        """Empty for what is no tensor, which C then refuses by name."""
        return getattr(x if hasattr(x, "shape") else self.lend(x), "shape", ())

    def empty(self, like: Any, shape: Sequence[int], dtype: str = "") -> Any:
        """By default in the type of a result for `like`."""
        if not dtype and "float8" in str(getattr(like, "dtype", "")):
            raise TypeError(f"q is a {type(like).__name__} in FP8, expected `out` with it")
        if hasattr(like, "__array_namespace__"):
            xp = like.__array_namespace__()
            return xp.empty(tuple(shape), dtype=getattr(xp, dtype) if dtype else like.dtype, device=like.device)
        dtype = dtype or str(self.lend(like).dtype)
        if like.__dlpack_device__()[0] in _DLPACK_CUDA or dtype == "bfloat16":
            raise TypeError(
                f"a {type(like).__name__} has no __array_namespace__ to allocate {dtype} with on its device; "
                "convert it with torch.from_dlpack or cupy.from_dlpack"
            )
        import numpy

        return numpy.empty(shape, dtype)

    def zeros(self, like: Any, shape: Sequence[int], dtype: str = "") -> Any:
        if "float8" in dtype or "float4" in dtype:
            raise TypeError(f"like is a {type(like).__name__}, expected a torch tensor for a cache of {dtype}")
        x = self.empty(like, shape, dtype)
        x[...] = 0
        return x

    def name_of(self, dtype: Any) -> str:
        return str(getattr(dtype, "__name__", dtype)).rpartition(".")[2]

    def channels_in(self, dtype: Any) -> int:
        """Of one element."""
        return 2 if self.name_of(dtype) in ("uint8", "float4_e2m1fn_x2") else 1

    def head_size(self, x: Any) -> tuple[int, ...]:
        """In channels; empty for what is no tensor."""
        shape = self.shape(x)
        return (shape[-1] * self.channels_in((x if hasattr(x, "dtype") else self.lend(x)).dtype),) if shape else ()

    def is_past_limits(self, shape: Sequence[int], most: int) -> bool:
        return bool(shape) and (shape[-1] > most or math.prod(shape) > MAX_SIZE * shape[-1])

    def legal(self, shape: Sequence[int], most: int = MAX_HEAD_SIZE) -> Sequence[int]:
        """The shape of some rows, or an empty one if it is past the limits. C then refuses the input that it came
        from, and no memory has been taken for the result."""
        return [0] * len(shape) if self.is_past_limits(shape, most) else shape

    def empty_output(self, q: Any, v: Any, most: int = MAX_HEAD_SIZE) -> Any:
        return self.empty(q, self.legal((*self.legal(self.shape(q), most)[:-1], *self.head_size(v)), most))

    def workspace(self, like: Any, floats: int) -> Any:
        return self.lend(self.empty(like, (floats,), "float32"))

    def lend(self, x: Any) -> Any:
        if not hasattr(x, "__dlpack__"):
            return x
        # Only DLPack 1 can carry a read-only array, and older producers do not know the keyword.
        return tvm_ffi.from_dlpack(x.__dlpack__(max_version=(1, 0)) if _is_read_only(x) else x)

    def require_writable(self, name: str, x: Any) -> None:
        if _is_read_only(x) or type(x).__module__.startswith("jax"):
            raise ValueError(f"{name} is read-only, expected an array that this call can write")

    def run(self, operator: Callable[..., Any], like: Any, arguments: tuple[Any, ...]) -> None:
        try:
            answer = operator(_native.thread.address, *arguments)
        except OverflowError:
            raise _native.too_large(operator, arguments) from None
        if answer is not None:
            _native.settle(answer, operator, arguments, like, self.workspace, self.run_guided)

    def run_guided(self, operator: Callable[..., Any], like: Any, arguments: tuple[Any, ...]) -> Any:
        raise NotImplementedError(
            f"a {type(like).__name__} was given, and the provider `aten` and devices other than cpu and cuda take "
            "only torch tensors; convert it with torch.from_dlpack"
        )

    def call(
        self, operator: Callable[..., Any], like: Any, arguments: tuple[Any, ...], written: Written = None
    ) -> None:
        self.run(operator, like, tuple(map(self.lend, arguments)))
        device_type, index = like.__dlpack_device__()
        if device_type in _DLPACK_CUDA:
            # There is no way to learn the producer's stream, so the result must be complete on return.
            _native.check(index)

    def paged_step(self, *arguments: Any) -> Any:
        """A shorter way for an engine's usual call. Returns the output, or None to have the call take the long one."""

    def tracks_gradients(self) -> bool:
        return False

    def mark(self, written: tuple[Any, ...], inputs: tuple[Any, ...]) -> None:
        """After a call: a backward pass through what it has written must raise."""


class NumPy(Framework):
    def empty(self, like: Any, shape: Sequence[int], dtype: str = "") -> Any:
        return sys.modules["numpy"].empty(shape, dtype or like.dtype)


class CuPy(Framework):
    def empty(self, like: Any, shape: Sequence[int], dtype: str = "") -> Any:
        with like.device:
            return sys.modules["cupy"].empty(shape, dtype or like.dtype)

    def lend(self, x: Any) -> Any:
        if not isinstance(x, sys.modules["cupy"].ndarray):
            return super().lend(x)
        return tvm_ffi.from_dlpack(x.__dlpack__(stream=sys.modules["cupy"].cuda.get_current_stream().ptr or None))

    def call(
        self, operator: Callable[..., Any], like: Any, arguments: tuple[Any, ...], written: Written = None
    ) -> None:
        with like.device:
            stream = sys.modules["cupy"].cuda.get_current_stream().ptr
            with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", like.device.id), stream):
                self.run(operator, like, tuple(map(self.lend, arguments)))
