"""Drives every kernel and body that the library lists, on purpose and with hard values.

A kernel's name picks its recipe. One without a recipe fails, with or without a GPU, and so does a recipe's call that
does not launch it.
"""

import dataclasses
import functools
import re

import hard_values
import oracle
import pytest
import rapt
import torch
from cases import Case, Sequence, check_case
from conftest import Target, needs_gpu
from recurrent_cases import check_requests

FP8 = torch.float8_e4m3fn
WORDS = {
    "__half": torch.float16, "__nv_bfloat16": torch.bfloat16, "true": True, "false": False,
    **{str(dtype).removeprefix("torch."): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32, FP8)},
}  # fmt: skip
C_DTYPES = {1: torch.float16, 2: torch.bfloat16, 3: torch.float32}
SHAPED = {"alibi": "heads", "sinks": "float32"}
RECIPES = {}


def recipe(pattern):
    """The function takes the name's template arguments, and yields calls that take a target."""
    return functools.partial(RECIPES.setdefault, pattern)


def attention(*lengths, family="", **fields):
    """A call for each kind of values. `lengths` are the arguments of each Sequence."""
    case = Case("ragged", tuple(Sequence(*n) for n in lengths), **{"kv_heads": 1, "page": 16, "causal": True} | fields)

    def check(case, target):
        check_case(case, dataclasses.replace(target, provider=target.provider + family))

    for values in ("", *hard_values.KINDS):
        yield functools.partial(check, dataclasses.replace(case, values=values))


def typed(dtype, fp8=False):
    return {"dtype": torch.bfloat16 if dtype == FP8 else dtype, "fp8": "heads" * (fp8 or dtype == FP8)}


def prompts(**fields):
    yield from attention((130, 700), (70, 70), group=2, **fields)
    yield from attention((300, 34), group=3, **fields | {"causal": False})


def shared(**fields):
    lengths = [(1 + b % 2, 600 + 9 * b, 0, 0, 0, 512) for b in range(7)]
    yield from attention(*lengths, (1, 300), group=6, shared_prefix=True, **fields)


def lightning(lengths, dims=(64, 64), **options):
    requests = [(n, b, b) for b, n in enumerate(lengths)]
    for sizes, scale in (((1, 1, 1, 1), 1), ((200, 100, 2**-9, 1), 2**-6), ((2**-8, 1, 50, 1e4), 2**-6)):
        yield functools.partial(
            check_requests, requests=requests, heads=4, dims=dims, slopes=(0, 1e-6, 0.3, 90), sizes=sizes, scale=scale,
            packed=len(set(lengths)) > 1, **options,
        )  # fmt: skip


# ---- Both devices ----


@recipe(r"append|rapt_append_kernel")
def _append():
    for fields in ({}, {"rotary_pairs": 16}, {"rotary_pairs": 5, "fp8": "batch"}):
        yield from attention((70, 9, 70), (1, 40, 1), append=True, **fields | {"kv_heads": 3})


@recipe(r"merge|rapt_merge_kernel")
def _merge():
    def check(spread, target):
        outs, lses = torch.randn(2, 9, 3, 40) * 100, torch.randn(2, 3, 9) * spread - 3000
        out, lse = rapt.merge_states(*map(target.to, (outs[0], lses[0], outs[1], lses[1])))
        torch.testing.assert_close(
            out.cpu(), (outs * lses.double().softmax(0).mT[..., None]).sum(0).float(), rtol=0, atol=1e-4
        )
        torch.testing.assert_close(lse.cpu(), lses.double().logsumexp(0).float())

    return [functools.partial(check, spread) for spread in (1, 1000)]


@recipe(r"write|rapt_write_kernel")
def _write():
    def check(target):
        rows, descale = (
            (torch.randn(2, 6, 3, 48) * 10 ** torch.linspace(-6, 4, 48)).bfloat16(),
            torch.tensor([1e-3, 1, 7]),
        )
        caches = target.to(torch.zeros(2, 2, 3, 3, 48).to(FP8))
        descales = dict.fromkeys(("k_descale", "v_descale"), target.to(descale))
        rapt.write_cache(*caches, *target.to(rows), target.tensor([5, 4, 3, 2, 1, 0]), **descales)
        assert oracle.same_bits(caches.flatten(1, 2), oracle.quantise(rows.flip(1), descale))

    yield check


# ---- The CPU ----


@recipe(r"decode<")
def _cpu_decode(dtype, rows):
    shaped = SHAPED if rows % 2 else {}
    yield from attention((1, 270), (1, 33), group=rows, dim=40 if rows % 3 else 64, **typed(dtype), **shaped)


@recipe(r"prefill<")
def _cpu_prefill(dtype):
    yield from prompts(**typed(dtype))
    yield from prompts(dim=40, **typed(dtype), **SHAPED)


@recipe(r"combine")
def _cpu_combine():
    yield from attention((1, 2100), (9, 1100), invariant=True, **SHAPED)


RECIPES["lightning_step"] = lambda: (c for d in C_DTYPES.values() for c in lightning([1, 1], (24, 43), dtype=d))
RECIPES["lightning_chunked"] = lambda: (c for d in C_DTYPES.values() for c in lightning([77, 2], (23, 43), dtype=d))


# ---- NVIDIA GPUs ----


@recipe(r"rapt_decode_kernel<")
def _decode(dtype, dim, fp8, lean):
    fields = {"dim": dim, **typed(dtype, fp8), **({"dim_v": 512, "latent": True} if dim == 576 else {})}
    fields |= {} if lean else SHAPED
    yield from attention((1, 2100), (1, 0), (2, 300), group=8, **fields)
    yield from attention((5, 1100), (1, 70), group=11, **fields)
    yield from attention(*[(1, 30 + 17 * n) for n in range(24)], group=4, **fields | {"kv_heads": 2}, spare_keys=2**14)
    yield from shared(**fields)
    if not lean:
        yield from attention((4, 3000), group=4, invariant=True, **fields)
    if dim == 576:
        yield from attention((300, 34), group=4, **fields | {"causal": False})


@recipe(r"rapt_combine_kernel")
def _combine():
    """After a static schedule, and after stream-K."""
    fields = {"group": 3, **SHAPED}
    yield from attention((1, 20000), **fields)
    yield from attention((1, 5000), *[(2, 100)] * 15, **fields, spare_keys=2**17)


RECIPES["rapt_prefix_(search|merge)_kernel"] = lambda: shared(**SHAPED)


@recipe(r"rapt_sm90_prefill_kernel<")
def _hopper(dtype, dim, shaped):
    fields = {"dtype": dtype, "dim": dim, "dim_v": 128 * (dim == 192), **(SHAPED if shaped else {})}
    yield from prompts(**fields)
    yield from attention((40, 2500), group=2, **fields | {"page": 3})


@recipe(r"rapt_sm80_prefill_kernel<")
def _mma_prefill(dtype, dim, fp8):
    for shaped in ({}, SHAPED):
        yield from prompts(family=":mma", dim=dim, **typed(dtype, fp8), **shaped)


@recipe(r"rapt_fallback_kernel<")
def _fallback(columns):
    for fields in ({"dtype": torch.float32}, {"fp8": "heads", **SHAPED}):
        yield from prompts(family=":plain", dim=50, dim_v=32 * columns, **fields)


@recipe(r"rapt_lightning_chunked_kernel<")
def _chunked(dtype, dim):
    yield from lightning([1100, 7], (dim, 72), dtype=dtype)


@recipe(r"rapt_lightning_recurrent_kernel<")
def _recurrent(dtype, state):
    yield from lightning([77, 2], (23, 43), dtype=C_DTYPES[dtype], narrow_pool=state != 3)


@recipe(r"rapt_lightning_step_kernel<")
def _step(state):
    yield from lightning([1, 1], dtype=C_DTYPES[state], narrow_pool=True)


def calls_for(name):
    [make] = [make for pattern, make in RECIPES.items() if re.match(pattern, name)]
    words = re.findall(r"\w+", name.partition("<")[2])
    return list(make(*(int(w) if w.isdigit() else WORDS[w] for w in words if w != "form")))


KERNELS = list(rapt.kernels())


def test_every_kernel_has_a_recipe():
    assert KERNELS and all(calls_for(name) for _, name in KERNELS)


@pytest.mark.parametrize(
    ("provider", "name"), [pytest.param(*k, marks=[needs_gpu] * (k[0] == "cuda")) for k in KERNELS]
)
def test_kernel(provider, name):
    if "sm90" in name and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    for call in calls_for(name):
        before = rapt.kernels()[provider, name]
        call(Target(provider, provider.partition(":")[0]))
        assert rapt.kernels()[provider, name] > before, f"it was not reached by {call}"
