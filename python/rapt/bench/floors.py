"""The memory floor: reading as many bytes as a call must move."""

import importlib.util
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

Call: TypeAlias = Callable[[], torch.Tensor]

# Contenders whose result is not attention, and so is not checked.
FLOORS = ("floor", "scaling")


def _cpu_floor(x: Any) -> Call:
    """A sum, as float32 whatever the type, so that no conversion slows it."""
    return torch.rand(x.workload.bytes_moved // 4).sum


def _gpu_floor(x: Any) -> Call:
    from rapt.bench.read_kernel import read

    data = torch.rand(x.workload.bytes_moved // 4, device="cuda")
    return lambda: read(data)


def floors(device: str) -> dict[str, Callable[[Any], Call]]:
    if device == "cpu":
        return {"floor": _cpu_floor}
    return {"floor": _gpu_floor} if importlib.util.find_spec("triton") else {}
