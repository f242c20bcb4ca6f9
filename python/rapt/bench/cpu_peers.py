"""vLLM's CPU kernel and ggml's flash attention. For a 16-bit workload each runs in its faster 16-bit type."""

import contextlib
import ctypes
import functools
import importlib
import sys
import weakref
from collections.abc import Callable
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

from rapt.bench import timing
from rapt.bench.floors import Call
from rapt.bench.inputs import Inputs

VLLM_PAGE = 128  # its default on a CPU
GGML_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30}


def _in_best_type(prepare: Callable[[Inputs, torch.dtype], Call], x: Inputs) -> Call | None:
    """Of the types in which the result is right."""
    if len(set(x.workload.lengths)) != 1 or x.workload.window:
        return None
    times = {}
    for dtype in [torch.float32] if x.workload.dtype == "float32" else [torch.bfloat16, torch.float16]:
        call = prepare(x, dtype)
        with contextlib.suppress(ValueError):
            x.check("a peer", call())
            times[call] = timing.cpu_clock([call])()
    return min(times, key=times.__getitem__, default=None)


@functools.cache
def has_vllm() -> bool:
    """Its build for CPUs."""
    with contextlib.suppress(ImportError):
        return bool(importlib.import_module("vllm.platforms").current_platform.is_cpu())
    return False


def _vllm(x: Inputs, dtype: torch.dtype) -> Call:
    """With its own packing of the cache, and its scheduling left out of the time."""
    ops, w = importlib.import_module("vllm._custom_ops"), x.workload
    isa = importlib.import_module("vllm.v1.attention.backends.cpu_attn")._get_attn_isa(dtype, VLLM_PAGE, w.dim)
    batch, columns = len(x.k_lens), -(-x.k_lens[0] // VLLM_PAGE)
    table = torch.arange(batch * columns, dtype=torch.int32).view(batch, columns)
    slots = (table[:, :1].long() * VLLM_PAGE + torch.arange(x.k_lens[0])).flatten()
    k, v = torch.zeros(2, batch * columns, w.heads[1], VLLM_PAGE, w.dim, dtype=dtype)
    ops.cpu_attn_reshape_and_cache(x.k.to(dtype), x.v.to(dtype), k, v, slots, isa)
    q, lengths, offsets = x.q.to(dtype), x.integers(x.k_lens), x.integers(x.q_offsets)
    plan = ops.cpu_attn_get_scheduler_metadata(batch, *w.heads, w.dim, lengths, dtype, offsets, w.causal, -1, isa, True)

    def call() -> Tensor:
        out = torch.empty_like(q)
        ops.cpu_attention_with_kv_cache(
            q, k, v, out, offsets, lengths, w.dim**-0.5, w.causal, None, -1, table, 0.0, plan, None
        )
        return out

    return call


class _GgmlParams(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


@functools.cache
def ggml_library() -> Any:
    """None unless the loader finds it, built with this machine's vector instructions."""
    try:
        library = ctypes.CDLL("libggml-cpu.so")
    except OSError:
        return None
    vectors = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "neon")
    if not getattr(library, f"ggml_cpu_has_{vectors}")():
        print(f"ggml is left out: libggml-cpu.so is built without {vectors}", file=sys.stderr)
        return None
    for name, parameters in {
        "init": [_GgmlParams], "free": [c_void_p], "new_tensor_4d": [c_void_p, c_int, *[c_int64] * 4],
        "get_data": [c_void_p], "flash_attn_ext": [*[c_void_p] * 5, *[c_float] * 3], "new_graph": [c_void_p],
        "build_forward_expand": [c_void_p] * 2, "backend_cpu_init": [], "backend_free": [c_void_p],
        "backend_cpu_set_n_threads": [c_void_p, c_int], "backend_graph_compute": [c_void_p] * 2,
    }.items():  # fmt: skip
        function = getattr(library, f"ggml_{name}")
        function.argtypes, function.restype = parameters, c_void_p
    return library


def _ggml(x: Inputs, dtype: torch.dtype) -> Call:
    """Unpaged and head-major. It takes queries in fp32, and needs a mask to be causal."""
    ggml, w, (q_len, k_len) = ggml_library(), x.workload, x.workload.lengths[0]
    q, k, v = (t.transpose(1, 2) for t in x.batched())
    operands = [q.float(), k.to(dtype), v.to(dtype)]
    if w.causal and q_len > 1:
        operands.append(torch.full((1, 1, q_len, k_len), -torch.inf, dtype=torch.float16).triu(k_len - q_len + 1))
    context = ggml.ggml_init(_GgmlParams(sum(t.nbytes for t in operands) + operands[0].nbytes + (1 << 20), None, False))
    backend = ggml.ggml_backend_cpu_init()

    def view(handle: int, like: Tensor) -> Tensor:
        memory = (ctypes.c_char * like.nbytes).from_address(ggml.ggml_get_data(handle))
        return torch.frombuffer(memory, dtype=like.dtype).view(like.shape)

    handles = [ggml.ggml_new_tensor_4d(context, GGML_TYPES[t.dtype], *reversed(t.shape)) for t in operands]
    for handle, t in zip(handles, operands, strict=True):
        view(handle, t).copy_(t)
    result = ggml.ggml_flash_attn_ext(context, *[*handles, None][:4], w.dim**-0.5, 0, 0)
    graph, out = ggml.ggml_new_graph(context), view(result, operands[0].transpose(1, 2))
    ggml.ggml_build_forward_expand(graph, result)
    ggml.ggml_backend_cpu_set_n_threads(backend, torch.get_num_threads())

    def call() -> Tensor:
        ggml.ggml_backend_graph_compute(backend, graph)
        return out

    weakref.finalize(call, ggml.ggml_free, context)
    weakref.finalize(call, ggml.ggml_backend_free, backend)
    return call


vllm, ggml = functools.partial(_in_best_type, _vllm), functools.partial(_in_best_type, _ggml)
