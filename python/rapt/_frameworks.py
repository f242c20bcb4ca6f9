"""Finds the framework of a caller's tensor."""

import sys
from typing import Any

from rapt._arrays import CuPy, Framework, NumPy

KNOWN: dict[type, Framework] = {}


def framework_of(name: str, x: Any) -> Framework:
    framework = KNOWN.get(type(x))
    if framework is not None:
        return framework
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        from rapt._torch import TORCH

        if not torch.compiler.is_compiling():
            KNOWN[type(x)] = TORCH
        return TORCH
    if not hasattr(type(x), "__dlpack__"):
        raise TypeError(f"{name} is of type {type(x).__name__}, expected a tensor (an object with __dlpack__)")
    modules = {base.__module__.partition(".")[0] for base in type(x).__mro__}
    KNOWN[type(x)] = NumPy() if "numpy" in modules else CuPy() if "cupy" in modules else Framework()
    return KNOWN[type(x)]
