"""What this machine has."""

import dataclasses
import importlib
import importlib.util
import platform
from typing import Any

import rapt
from rapt.plugin import vendors

ACCELERATORS = ("cuda", "npu", "mlu", "musa", "xpu", "mps")


def versions() -> str:
    torch = importlib.import_module("torch").__version__ if importlib.util.find_spec("torch") else "not installed"
    return f"Rapt {rapt.__version__}, Python {platform.python_version()}, torch {torch}, {platform.platform()}"


def devices() -> dict[str, str]:
    """From each device's name in torch to its description."""
    found = {"cpu": platform.machine()}
    if not importlib.util.find_spec("torch"):
        return found | ({"cuda:0": "an NVIDIA GPU"} if rapt.supports("cuda", "float16", 64, provider="cuda") else {})
    for kind in ACCELERATORS:
        module: Any = getattr(importlib.import_module("torch"), kind, None)
        for index in range(module.device_count() if module and module.is_available() else 0):
            found[f"{kind}:{index}"] = module.get_device_name(index) if hasattr(module, "get_device_name") else kind
    return found


def providers() -> list[rapt.ProviderInfo]:
    """With the vendors whose plug-ins are not built, and with `cuda` absent if it cannot reach a GPU."""
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch")  # the vendors' libraries need it
    listed = rapt.providers()
    listed += [vendor.info for vendor in vendors.bundled() if all(vendor.info.name != p.name for p in listed)]
    reason = rapt.supports("cuda", "float16", 64, provider="cuda").reason
    return [dataclasses.replace(p, absent=p.absent or reason) if p.name == "cuda" else p for p in listed]
