"""Gives this process the stand-in device that the environment names. kit.py sets that up."""

import contextlib
import ctypes
import functools
import os
import types
from dataclasses import dataclass

import torch


@functools.cache
def library(name="torch_mlu"):
    loaded = ctypes.CDLL(f"{os.environ['RAPT_TEST_KIT']}/lib64/lib{name}.so", ctypes.RTLD_GLOBAL)
    loaded.stand_in_take_log.restype = ctypes.c_char_p
    return loaded


def take_log():
    """The vendor's functions that were called since the last time, each with its stream."""
    return [(name, int(stream)) for name, stream in map(str.split, library().stand_in_take_log().decode().splitlines())]


@dataclass(frozen=True)
class Stream:
    handle: int
    device: torch.device

    def __getattr__(self, name):
        if name != f"{self.device.type}_stream":
            raise AttributeError(name)
        return self.handle


@contextlib.contextmanager
def _using(stream):
    before = library().stand_in_current_stream()
    library().stand_in_set_stream(stream.handle)
    try:
        yield
    finally:
        library().stand_in_set_stream(before)


@functools.cache
def install():
    name = os.environ["RAPT_TEST_DEVICE"]
    if name == "cuda":
        return name
    library()
    torch.utils.rename_privateuse1_backend(name)
    module = types.ModuleType(name)
    vars(module).update(
        is_available=lambda: True, device_count=lambda: 1, current_device=lambda: 0, _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None, get_device_name=lambda index: "a stand-in", stream=_using,
        device=lambda device: contextlib.nullcontext(), default_stream=lambda device: Stream(1, device),
        current_stream=lambda device: Stream(library().stand_in_current_stream(), device), ExternalStream=Stream,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )  # fmt: skip
    torch._register_device_module(name, module)
    return name
