"""Which providers there are, and what they can run."""

import ctypes
import operator
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import SupportsIndex

from rapt import _abi
from rapt._native import Plan
from rapt.api import Provider, _integer, _provider

_TORCH_DEVICES = ("hpu", "mps", "mtia", "xla", "xpu", "privateuseone")


@dataclass(frozen=True)
class ProviderInfo:
    """What a provider declares."""

    name: str
    device: str  # "any", or "" for a plug-in that could not be read
    slot: int
    dtypes: tuple[str, ...]
    max_head_size: int
    features: tuple[str, ...]
    tested_on: str
    absent: str | None  # why it cannot be used


@dataclass(frozen=True)
class Support:
    """True if the calls run. Otherwise `reason` says why not."""

    plan: Plan | None
    reason: str | None

    def __bool__(self) -> bool:
        return self.plan is not None


def _declared(index: int) -> ProviderInfo:
    info = _abi.ProviderInfo(ctypes.sizeof(_abi.ProviderInfo))
    _abi.raise_status(_abi.library.rapt_provider_at(ctypes.c_int64(index), ctypes.byref(info)))
    devices = {0: "any", _abi.OTHER_DEVICE: "other", **{number: name for name, number in _abi.DEVICES.items()}}
    return ProviderInfo(
        name=os.fsdecode(info.name),
        device=devices.get(info.device_type, ""),
        slot=info.slot,
        dtypes=tuple(name for number, name in _abi.DTYPES.items() if info.dtypes >> number & 1),
        max_head_size=info.max_head_size,
        features=tuple(name for name, bit in _abi.FEATURES.items() if info.features & bit),
        tested_on=info.tested_on.decode(errors="replace"),
        absent=info.absent and info.absent.decode(errors="replace"),
    )


def providers() -> list[ProviderInfo]:
    """The built-in providers and every plug-in that was found, those that failed to load included."""
    return [_declared(index) for index in range(_abi.library.rapt_provider_count())]


def kernels() -> dict[tuple[str, str], int]:
    """Each of Rapt's own kernels, by its provider and name, with how often this process has launched it."""
    found, info = {}, _abi.KernelInfo(ctypes.sizeof(_abi.KernelInfo))
    for index in range(_abi.library.rapt_kernel_count()):
        _abi.raise_status(_abi.library.rapt_kernel_at(ctypes.c_int64(index), ctypes.byref(info)))
        found[info.provider.decode(), info.name.decode()] = info.launches
    return found


def load_plugin(path: str | os.PathLike[str]) -> None:
    """Add a plug-in's provider. Installed ones, and those that RAPT_PLUGINS lists, load by themselves."""
    _abi.raise_status(_abi.library.rapt_load_plugin(os.fsencode(path)))


def _device(device: object) -> tuple[int, int]:
    match = re.fullmatch(r"([a-z]+)(?::(\d{1,9}))?", str(device))
    if not match or match[1] not in (*_abi.DEVICES, *_TORCH_DEVICES):
        raise ValueError(f"device is {device!r}, expected one of {', '.join((*_abi.DEVICES, *_TORCH_DEVICES))}")
    return _abi.DEVICES.get(match[1], _abi.OTHER_DEVICE), int(match[2] or 0)


def _size(name: str, value: SupportsIndex | None) -> int:
    if value is not None and not 0 < _integer(name, value) < 2**63:
        raise ValueError(f"{name} is {value}, expected a positive integer of 64 bits")
    return 0 if value is None else operator.index(value)


def supports(
    device: object,
    dtype: object,
    head_size: SupportsIndex,
    page_size: SupportsIndex | None = None,
    features: Iterable[str] | str = (),
    *,
    value_size: SupportsIndex | None = None,
    heads: SupportsIndex | None = None,
    kv_heads: SupportsIndex | None = None,
    provider: Provider = None,
) -> Support:
    """Ask, without tensors, whether every call with these sizes and features will run.

    `device` and `dtype` are names, or torch's objects. `features` has names that `rapt info` lists.
    """
    names = {features} if isinstance(features, str) else set(features)
    for name in names - _abi.FEATURES.keys():
        raise ValueError(f"features has {name!r}, expected names among {', '.join(_abi.FEATURES)}")
    sizes = dict(head_size=head_size, value_size=value_size, page_size=page_size, heads=heads, kv_heads=kv_heads)
    needs = _abi.Needs(
        ctypes.sizeof(_abi.Needs), *_device(device), _abi.dtype_of(dtype), *(_size(*size) for size in sizes.items()),
        sum(_abi.FEATURES[name] for name in names),
    )  # fmt: skip
    plan = _abi.Plan(ctypes.sizeof(_abi.Plan))
    choice = None if provider is None else str(_provider(provider)).encode()
    if _abi.library.rapt_supports(ctypes.byref(needs), choice, ctypes.byref(plan)):
        return Support(None, _abi.last_error())
    return Support(Plan.read(plan), None)
