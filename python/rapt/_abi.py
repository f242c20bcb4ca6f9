"""The structs and constants of rapt.h and provider.h that Python reads itself, for ctypes."""

import ctypes
import itertools
from ctypes import POINTER, Structure, c_char_p, c_double, c_float, c_int64, c_uint64, c_void_p
from typing import Any

from rapt._native import BINDING

library = ctypes.CDLL(BINDING)  # which brings librapt's symbols
library.rapt_last_error.restype = library.rapt_feature_name.restype = c_char_p
library.rapt_provider_count.restype = library.rapt_kernel_count.restype = c_int64

ERRORS = {1: TypeError, 2: ValueError, 3: NotImplementedError, 4: RuntimeError}
DTYPES = {1: "float16", 2: "bfloat16", 3: "float32", 4: "int32", 5: "int64", 6: "float8_e4m3fn", 7: "bool"}
DEVICES = {"cpu": 1, "cuda": 2, "npu": 101, "mlu": 102, "musa": 103}
OTHER_DEVICE = 12
FEATURES = {
    name.decode(): 1 << bit
    for bit, name in enumerate(
        itertools.takewhile(bool, (library.rapt_feature_name(c_uint64(1 << bit)) for bit in range(64)))
    )
}


def last_error() -> str:
    return str(library.rapt_last_error().decode(errors="replace"))


def raise_status(status: int) -> None:
    if status:
        raise ERRORS[status](last_error())


def dtype_of(dtype: object) -> int:
    name = getattr(dtype, "__name__", None) or str(dtype).rpartition(".")[2]
    for number, known in DTYPES.items():
        if known == name:
            return number
    raise TypeError(f"dtype is {dtype!r}, expected float16, bfloat16 or float32")


def fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Tensor(Structure):
    _fields_ = fields(
        (c_void_p, "data"), (c_int64, "dtype device_type device_index ndim"), (c_int64 * 4, "shape strides")
    )


class Plan(Structure):
    _fields_ = fields(
        (c_uint64, "size"), (c_char_p, "provider kernel"), (c_int64, "tuned capturable"), (c_char_p, "reason")
    )


class Needs(Structure):
    _fields_ = fields(
        (c_uint64, "size"),
        (c_int64, "device_type device_index dtype head_size value_size page_size heads kv_heads"),
        (c_uint64, "features"),
    )


class ProviderInfo(Structure):
    _fields_ = fields(
        (c_uint64, "size"), (c_char_p, "name"), (c_int64, "device_type slot is_default"), (c_uint64, "dtypes"),
        (c_int64, "max_head_size"), (c_uint64, "features"), (c_char_p, "tested_on absent"),
    )  # fmt: skip


class RecentSizes(Structure):
    _fields_ = fields(
        (c_uint64, "size"), (c_int64, "heads key_heads key_size value_size dtype channel_gates conv_width drafts")
    )


class KernelInfo(Structure):
    _fields_ = fields((c_uint64, "size"), (c_char_p, "provider name"), (c_uint64, "launches"))


class Job(Structure):
    _fields_ = fields(
        (c_uint64, "size"), (POINTER(Needs), "needs"), (c_void_p, "stream"), (Tensor, "q k v out lse"),
        (c_int64, "move_count span_count columns"), (c_void_p, "moves spans pages"), (c_int64, "covered"),
        (Tensor, "new_k new_v rotary_cos rotary_sin"), (c_int64, "rotary_interleaved queries_advance"),
        (c_double, "scale softcap"), (c_int64, "window_left window_right attention_chunk"),
        (Tensor, "alibi_slopes sinks k_descale v_descale tree_mask"), (c_int64, "request_count"),
        (c_void_p, "requests"), (POINTER(c_float), "slopes"), (Tensor, "state out_a lse_a out_b lse_b"),
        (Tensor, "q_descale qv k_scales v_scales"), (c_int64, "v_scale_width"), (c_void_p, "checkpoints"),
        (Tensor, "g beta A_log dt_bias"), (c_int64, "normalize_qk beta_sigmoid"), (c_double, "lower_bound"),
        (Tensor, "key_indices"), (c_int64, "key_block"), (Tensor, "weights"), (c_int64, "pair_count"),
        (c_void_p, "slot_pairs span_is_tree"), (Tensor, "bias"),
    )  # fmt: skip
