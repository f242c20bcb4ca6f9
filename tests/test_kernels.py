"""Drives every kernel and body that the library lists, on purpose and with hard values.

A kernel's name picks its recipe. One without a recipe fails, with or without a GPU, and so does a recipe's call that
does not launch it.
"""

import dataclasses
import functools
import itertools
import re

import hard_values
import oracle
import pytest
import rapt
import torch
from cases import Case, Sequence, check_case
from compress_cases import GATES, Compression, check_compression
from compressed_attention import V4_ROWS, VALUES, Attending, check_attending
from conftest import Target, cpu_threads, needs_gpu
from recurrent_cases import HARD, Delta, check_requests
from recurrent_layers import Layer, Request, check_conv, check_layer
from select_cases import SCORES, WHOLE, Selection, check_selection
from small_formats import FORMATS, check_round_trip

FP8 = torch.float8_e4m3fn
WORDS = {
    "__half": torch.float16, "__nv_bfloat16": torch.bfloat16, "__nv_fp8_e4m3": FP8, "true": True, "false": False,
    "f16": torch.float16, "bf16": torch.bfloat16, "e4m3": FP8, "int8": "int8", "uint8": "int4",
    "from_int8": "int8", "from_int4b": "int4", "from_fp4": "nvfp4", "usual_format": "usual", "any_format": "any",
    "float4_e2m1fn_x2": "nvfp4", "small_cache": "small", "from_e4m3": "v4", "from_e2m1": "mxfp4",
    **{str(dtype).removeprefix("torch."): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32, FP8)},
}  # fmt: skip
C_DTYPES = {1: torch.float16, 2: torch.bfloat16, 3: torch.float32}
SHAPED = {"alibi": "heads", "sinks": "float32"}
FEW = ("", "far_rows", "large", "uneven_tokens")  # kinds of values, for another way into the same arithmetic
UNIT_SCORES = ("", "large", "uneven_tokens")  # for which the rule of integer caches holds
USUAL_PAIRS = (("int8", "int8"), ("int8", "int4"), ("int4", "int4"), ("nvfp4", "nvfp4"))
SEGMENTED = [(3000, 0, 0, {1500: 1}), (40, 2, 2)]  # recurrent requests
RECIPES = {}


def recipe(pattern):
    """The function takes the name's template arguments, and yields calls that take a target."""
    return functools.partial(RECIPES.setdefault, pattern)


def attention(*lengths, family="", kinds=("", *hard_values.KINDS), **fields):
    """A call for each kind of values. `lengths` are the arguments of each Sequence."""
    fields = {"entry": "ragged", "kv_heads": 1, "page": 16, "causal": True} | fields
    case = Case(sequences=tuple(Sequence(*n) for n in lengths), **fields)

    def check(case, target):
        check_case(case, dataclasses.replace(target, provider=target.provider + family))

    for values in kinds:
        if values not in UNIT_SCORES and any(FORMATS[name].is_integer for name in case.small if name):
            continue
        if values != "uneven_tokens" or any(case.groups):  # it is for the scales of tokens
            yield functools.partial(check, dataclasses.replace(case, values=values))


def small(k, v, dim, latent=False, **fields):
    """With the usual groups, unless the fields say others."""
    dims = {"dim": dim, "dim_v": 512, "latent": True} if latent else {"dim": dim}
    widths = {"nvfp4": 16, "mxfp4": 32, "": 2 * dim}
    groups = [dim // widths.get(name, 64 if latent else dim) for name in (k, v)]
    return {"small": (k, v), "groups": (groups[0], 0 if latent else groups[1]), **dims} | fields


def typed(dtype, fp8=False, dim=64):
    if dtype in FORMATS:
        return small(dtype, dtype, dim)
    return {"dtype": torch.bfloat16 if dtype == FP8 else dtype, "fp8": "heads" * (fp8 or dtype == FP8)}


def prompts(may_gate=True, **fields):
    if may_gate and not fields.get("fp8_queries"):
        yield from attention((70, 600), (20, 20), group=2, **fields | {"gate": True, "kinds": FEW[:1]})
    yield from attention((130, 700), (70, 70), group=2, **fields)
    yield from attention((300, 34), group=3, **fields | {"causal": False})


def shared(**fields):
    lengths = [(1 + b % 2, 600 + 9 * b, 0, 0, 0, 512) for b in range(7)]
    yield from attention(*lengths, (1, 300), shared_prefix=True, **{"group": 6} | fields)


def lightning(lengths, dims=(64, 64), **options):
    requests = [(n, b, b) for b, n in enumerate(lengths)]
    for sizes, scale in (((1, 1, 1, 1), 1), ((200, 100, 2**-9, 1), 2**-6), ((2**-8, 1, 50, 1e4), 2**-6)):
        yield functools.partial(
            check_requests, requests=requests, heads=4, dims=dims, slopes=(0, 1e-6, 0.3, 90), sizes=sizes, scale=scale,
            packed=len(set(lengths)) > 1, **options,
        )  # fmt: skip


def delta_rule(requests, gates=("head", "channel"), kinds=("", *HARD), family="", sigmoid=False, **options):
    """A request is (tokens, source, destination), and perhaps its checkpoints. `sigmoid` keeps keys of unit length
    and betas under 1."""

    def check(delta, sizes, target):
        target = dataclasses.replace(target, provider=target.provider + family)
        check_requests(
            target, requests, delta=delta, sizes=sizes, **{"heads": 1, "packed": len(requests) > 1} | options
        )

    for gate in gates:
        for values in kinds:
            yield functools.partial(check, Delta(gate, values=values, sigmoid=sigmoid), (1, 1, 1, 1))
        raw = Delta(gate, "softplus", group=2, sigmoid=True, narrow_gates=True)
        yield functools.partial(check, raw, (3000, 2**-9, 2**-6, 1e3))
        yield functools.partial(check, Delta(gate, "bounded", normalize=sigmoid, sigmoid=sigmoid), (2**-8, 1, 2000, 1))
        for activation in ("softplus", "bounded"):
            yield functools.partial(
                check, Delta(gate, activation, group=8, sigmoid=sigmoid, far_rates=True), (1, 1, 1, 1)
            )


def sparse(is_wide=False, **fields):
    """Split, whole, and in blocks. A small call reaches the wide kernel only under batch invariance."""
    yield from attention((1, 2100), (2, 300), (1, 0), chosen=4000 if is_wide else 700, **fields)
    fields |= {"invariant": is_wide}
    yield from attention((150, 400), chosen=40, **fields | {"kinds": FEW[:2]})
    yield from attention((3, 900), chosen=5, block=48, **fields | {"kinds": ("",), "window": (600, 0)})


def biased(**fields):
    fields |= {"entry": "kvcache", "group": 3}
    yield from attention((70, 700), (70, 34), bias="float32", **fields)
    yield from attention((1, 900), (1, 0), bias="bool", bias_axes="bk", kinds=FEW[:2], **fields | SHAPED)
    yield from attention((9, 400), bias="narrow", tree=True, kinds=FEW[:1], **fields)


def placed_trees(**fields):
    """Beside a sequence that is too long for a tree."""
    fields |= {"tree": True, "alibi": "heads", "window": (40, 1), "kinds": ("", "steep")}
    yield from attention((7, 300), (33, 50), (70, 90), **{"group": 2} | fields)


def compressed(*lengths, family="", kinds=VALUES, **fields):
    """With a prior of each type, and last in the output's place and with a gate."""

    def check(case, target):
        check_attending(case, dataclasses.replace(target, provider=target.provider + family))

    dtype = fields.get("dtype", torch.bfloat16)
    cases = [{"values": values, "prior": dtype, "in_place": True} for values in kinds]
    cases += [{"prior": torch.float32, "sinks": True}, {"prior": dtype, "in_place": True, "gate": True}]
    return [functools.partial(check, Attending(lengths, **{"page": 16} | case | fields)) for case in cases]


def selections(*lengths, family="", kinds=SCORES, **fields):
    def check(case, target):
        check_selection(case, dataclasses.replace(target, provider=target.provider + family))

    return [functools.partial(check, Selection(lengths, values=values, **fields)) for values in kinds]


# ---- Both devices ----


@recipe(r"append|rapt_append_kernel")
def _append(by_warps=None):
    for fields in (
        {},
        {"rotary_pairs": 16},
        {"rotary_pairs": 5, "fp8": "batch"},
        {"rotary_pairs": 16, "fp8": "one", "groups": (2, 1), "kinds": FEW},
        *(small(name, name, 96, rotary_pairs=16, kinds=FEW) for name in FORMATS),
        {"rotary_pairs": 32, "norms": "qk", "kinds": FEW[:1]},
        {"dim": 320, "rotary_pairs": 160, "norms": "q", "rotary_interleaved": False, "kinds": FEW[:1]},
        small("int8", "int8", 96, rotary_pairs=16, norms="qk", kinds=FEW[:1]),
        small("int4", "", 512, kinds=FEW[:1]),
        small("int8", "int8", 576, latent=True, kinds=FEW[:1]),
        small("int4", "nvfp4", 48, rotary_pairs=5, dtype=torch.float32, groups=(6, 3), kinds=FEW[:1]),
    ):
        if by_warps in (None, "groups" in fields):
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
def _write(by_warps=None):
    def check(target):
        rows, descale = (
            (torch.randn(2, 6, 3, 48) * 10 ** torch.linspace(-6, 4, 48)).bfloat16(),
            torch.tensor([1e-3, 1, 7]),
        )
        caches = target.to(torch.zeros(2, 2, 3, 3, 48).to(FP8))
        descales = dict.fromkeys(("k_descale", "v_descale"), target.to(descale))
        rapt.write_cache(*caches, *target.to(rows), target.tensor([5, 4, 3, 2, 1, 0]), **descales)
        assert oracle.same_bits(caches.flatten(1, 2), oracle.quantise(rows.flip(1), descale))

    if not by_warps:
        yield check
    if by_warps in (None, True):
        yield from (functools.partial(check_round_trip, name) for name in FORMATS)


@recipe(r"read|rapt_read_kernel")
def _read():
    return [functools.partial(check_round_trip, name) for name in FORMATS]


@recipe(r"copy_slots|rapt_copy_slots_kernel")
def _copy_slots():
    def check(target):
        bits = torch.randint(-(2**15), 2**15, (2, 4, 5, 3, 48), dtype=torch.int16)  # NaN of every kind among them
        caches, sources = target.to(bits.clone()), torch.randperm(20)
        rapt.copy_slots(*caches.view(torch.float16), target.to(sources), target.to(torch.arange(20)))
        assert torch.equal(caches.cpu().flatten(1, 2), bits.flatten(1, 2)[:, sources])

    yield check


@recipe(r"compress_keys|rapt_compress_kernel<")
def _compress(dtype=0, is_sliced=None):
    whole = [{"dim": 128, "overlap": True}, {"dim": 576, "ratio": 40}] if dtype else [{"dim": 43, "overlap": True}]
    sliced = (
        [{"dim": 512, "ratio": 128}, {"dim": 200, "ratio": 70, "overlap": True}]
        if dtype
        else [{"dim": 70, "ratio": 64}]
    )
    for shape, gates, size in itertools.product(sliced if is_sliced else whole, GATES, (1e-20, 1e20)):
        case = Compression(((9, 1), (2, 300), (1, 1)), gates=gates, size=size, dtype=C_DTYPES[dtype or 3], **shape)
        yield functools.partial(check_compression, case)
    span = case.ratio * (1 + case.overlap)  # a ring so large that several blocks write it
    steps = ((2 * span + 3, 1), (span + 1, 3 * span + 9), (4 * span + 1, span + 2), (span, span))
    yield functools.partial(check_compression, dataclasses.replace(case, steps=steps, taken_back=3 * span + 5, size=1))
    if is_sliced:  # so many keys that a block takes several slices
        for count in (40, 140):
            yield functools.partial(check_compression, dataclasses.replace(case, steps=((130,) * count,), size=1))


# ---- The CPU ----


@recipe(r"decode<")
def _cpu_decode(dtype, rows):
    shaped = SHAPED if rows % 2 else {}
    dim = 64 if rows % 3 == 0 else 48 if dtype in FORMATS else 40
    yield from attention((1, 270), (1, 33), group=rows, **{"dim": dim} | typed(dtype, dim=dim), **shaped)
    if dtype in ("int8", "int4"):  # in 16-bit integers, where the instruction set has their products
        yield from attention(
            (1, 270), (1, 33), group=rows, dtype=torch.float16, **small(dtype, dtype, 128, qv=rows == 2)
        )
    if rows == 4:
        yield from attention((3, 270), group=rows, chosen=70, kinds=FEW, **typed(dtype))


@recipe(r"prefill<")
def _cpu_prefill(dtype):
    yield from prompts(**typed(dtype))
    if dtype in FORMATS:
        yield from attention(
            (3, 700), group=20, chosen=250, kinds=FEW[:1], **small(dtype, "int8", 48, qv=True), **SHAPED
        )
        return
    yield from prompts(dim=40, **typed(dtype), **SHAPED)
    yield from attention((3, 700), group=20, chosen=250, kinds=FEW, **typed(dtype))
    yield from attention((70, 700), entry="kvcache", bias="float32", kinds=FEW, **typed(dtype))
    yield from attention(
        (70, 200), group=2, dim=24, dim_v=40, qv=True, **typed(dtype), groups=(3 * (dtype == FP8), 0), kinds=FEW
    )


@recipe(r"combine")
def _cpu_combine():
    def with_threads(call, target):
        with cpu_threads(4):
            call(target)

    return [functools.partial(with_threads, call) for call in attention((1, 2100), (9, 1100), **SHAPED)]


RECIPES["lightning_step"] = lambda: (c for d in C_DTYPES.values() for c in lightning([1, 1], (24, 43), dtype=d))
RECIPES["lightning_chunked"] = lambda: (c for d in C_DTYPES.values() for c in lightning([77, 2], (23, 43), dtype=d))


RECIPES["select_keys"] = lambda: selections((1, 2500), (20, 300), heads=5, dim=40)
RECIPES["delta_step"] = lambda: (c for t in (False, True) for c in delta_rule([(1, 0, 1)], dims=(43, 70), transposed=t))
RECIPES["delta_panels"] = lambda: (
    c for t in (False, True) for c in delta_rule([(45, 0, 0, {9: 1})], dims=(23, 43), transposed=t, dtype=torch.float32)
)


# ---- NVIDIA GPUs ----


def latent_forms(dim, fp8):
    """The first is the usual one."""
    yield {"dim": dim, "dim_v": dim - 64, "latent": True}
    yield {"dim": 64, "dim_v": dim - 64, "qv": True, "kinds": FEW}
    yield {"dim": dim - 48, "dim_v": 208, "latent": True, "kinds": ("",)}
    if fp8:
        yield {"dim": 64, "dim_v": 512, "qv": True, "fp8_sides": "v", "groups": (0, 4)}
        yield {"dim": 64, "dim_v": 512, "qv": True, "fp8_sides": "v", "dtype": torch.float16, "kinds": ("",)}
        yield {"dim": 576, "dim_v": 512, "latent": True, "groups": (9, 0), "fp8_queries": True, "kinds": FEW}
        yield {"dim": 576, "dim_v": 512, "latent": True, "groups": (1, 0), "kinds": FEW}


def forms(dtype, dim, scaled=False):
    """Ways into a kernel of this size. With FP8 its operands are half, whatever the queries are."""
    plain, fp8 = {"dim": dim, **typed(dtype)}, dtype == FP8
    plain |= {"groups": (dim // 32, 2)} if scaled and dim < 512 else {}
    if dim % 128 and dim > 256:
        return [plain | form for form in latent_forms(dim, fp8)]
    others = [{"fp8_queries": True}, {"dtype": torch.float16}] if fp8 else []
    others += [{"groups": (1, 0)}, {"groups": (0, 1), "dim": dim - 16}, {"groups": (2, dim // 32)}] if scaled else []
    others += [{"dim": 328 - 8 * fp8, "dim_v": 272}] if dim == 512 else []
    return [plain, *(plain | other | {"kinds": FEW} for other in others)]


def on_stream_k(calls):
    def limited(call, target):
        with rapt.sm_margin(1):
            call(target)

    return (functools.partial(limited, call) for call in calls)


def steps(group, **fields):
    """Of a decode that appends. The second token of the first sequence starts a tile."""
    lengths = (2, 1023, 2), (1, -1, 1), (2, 0, 2), (1, 300, 1)
    fields |= {"append": True, "group": group, "rotary_pairs": fields["dim"] // 32 * 8}
    yield from attention(*lengths, **fields)
    fields |= {"norms": "qk", "positions": True, "gate": True, "kinds": FEW[:1], "rotary_interleaved": False}
    yield from attention(*lengths, rotary_fp32=True, **fields | {"page": 3})
    yield from on_stream_k(
        attention(*[(1 + n % 2, 31 + 17 * n, 1 + n % 2) for n in range(24)], **fields | {"kv_heads": 2})
    )


@recipe(r"rapt_decode_kernel<")
def _decode(dtype, dim, lean, scaled, trees, appends, ordered):
    if ordered:
        fields = {"dim": dim, "invariant": True, **typed(dtype)}
        yield from steps(4, **fields)
        yield from steps(7, **fields | {"dim": dim - 16, "window": (700, 0), "sinks": "float32", "kinds": FEW})
        crowd = [(1, 20 + n, 1) for n in range(90)]  # which starts with the append kernel
        yield from attention(*crowd, group=7, kv_heads=4, append=True, norms="qk", **fields | {"kinds": FEW[:1]})
        yield from attention((1, 9000), group=5, **fields | {"kinds": FEW})
        yield from on_stream_k(attention((1, 4500), (2, 0), (2, 1300), group=3, **fields | {"kinds": FEW}))
        return
    if appends:
        yield from steps(4, dim=dim, **typed(dtype))
        yield from steps(20, dim=dim - 16, **typed(torch.float16, True) if dtype == FP8 else typed(dtype))
        return
    common = ({} if lean else SHAPED) | ({"family": ":mma"} if dim > 256 else {})
    fields, *others = (form | common for form in forms(dtype, dim, scaled))
    if trees and dim > 64:
        yield from placed_trees(**fields)
    if trees and not scaled and dim <= 256:
        yield from attention((5, 2100), (1, 0), (20, 300), group=3, tree=True, **fields)
        yield from shared(tree=True, kinds=FEW, **fields)
        yield from attention(
            (4, 3000), (9, 700), group=4, invariant=True, tree=True, window=(2000, 0), kinds=FEW, **fields
        )
        return
    for other in others:
        yield from attention((1, 700), (2, 70), group=8, **other)
    yield from attention((1, 2100), (1, 0), (2, 300), group=8, **fields)
    # Hopper has another kernel for those.
    tall = fields | ({"family": ":mma"} if lean and dtype == torch.bfloat16 else {})
    yield from attention((5, 1100), (1, 70), group=11, **tall)
    yield from attention((1, 250), (1, 0), (2, 40), group=4, **fields | {"kinds": FEW})  # splits in a cluster
    yield from attention(*[(1, 30 + 17 * n) for n in range(24)], group=4, **fields | {"kv_heads": 2}, spare_keys=2**14)
    yield from shared(**tall)
    if trees and dtype != FP8:
        yield from attention((4, 3000), group=4, invariant=True, tree=True, **fields)
    if dim > 256 or scaled:
        yield from attention((300, 34), group=4, **fields | {"causal": False, "kinds": FEW})
        yield from attention((700, 720), group=25, **fields | {"window": (90, 0), "kinds": ("",)})


@recipe(r"rapt_sm90_decode_kernel<")
def _tall_decode(dim):
    fields = {"dim": dim, "dtype": torch.bfloat16}
    yield from on_stream_k(attention((5, 1100), (1, 70), (2, 0), group=11, **fields))
    yield from shared(**fields)
    fields |= {"kinds": FEW}
    yield from shared(**fields | {"dim": dim - 16, "gate": True, "sinks": "float32", "group": 13})
    drafts = [(7 - n % 3, 259 - n) for n in range(153)]  # enough for a static schedule to have 64 rows
    yield from attention(*drafts, group=8, **fields | {"page": 3, "dim_v": dim - 24, "kinds": FEW[:2]})
    yield from on_stream_k(
        attention(*[(1 + n % 5, 30 + 97 * n) for n in range(24)], group=12, window=(900, 0), **fields)
    )


@recipe(r"rapt_small_decode_kernel<")
def _small_decode(k, v, dim, row_tiles, appends):
    if appends:
        calls = steps(4 * row_tiles, **small(k, v, dim))
        yield from on_stream_k(calls) if row_tiles == 2 and dim == 128 else calls
        return
    latent, rows = dim == 576, 8 * row_tiles
    is_halved = rows == 16 and dim in (128, 256)  # a small call's work tiles, under a static schedule
    if k == "any":
        pairs = [(name, name) for name in FORMATS] + [("", "int4"), ("mxfp4", ""), ("int4", "nvfp4")] * (not latent)
        forms = [small(*pair, dim, latent, **SHAPED, kinds=FEW[: 4 - 3 * (i % 2)]) for i, pair in enumerate(pairs)]
        forms += [
            small("mxfp4", "mxfp4", dim, latent),
            small("mxfp8", "mxfp8", dim, latent, fp8="heads", fp8_queries=True, kinds=FEW[:1]),
            *[small("", "int8", 64, dim_v=512, qv=True, groups=(0, 2), dtype=torch.float16, kinds=FEW)] * latent,
            small("int4", "int8", dim - 96, dtype=torch.float16, groups=(1, 1), kinds=FEW[:1]),
            {"dim": min(dim, 512) - 16, "fp8": "heads", "fp8_sides": "v", "groups": (0, 1), "kinds": FEW},
        ]
        yield from placed_trees(**small("nvfp4", "nvfp4", dim, latent), family=":mma")
        yield from sparse(group=19, **small("nvfp4", "nvfp4", dim, latent, kinds=FEW))
        yield from attention((1, 2100), (2, 300), chosen=700, group=3, **small("int4", "int4", dim, latent))
        yield from attention((2, 3000), group=4, invariant=True, **small("int8", "int8", dim, latent), family=":mma")
    elif k == "usual":
        pairs = [pair for pair in USUAL_PAIRS if not latent or pair[0] == pair[1]]
        forms = [small(*pair, dim, latent, dtype=torch.float16, kinds=FEW) for pair in pairs]
    else:
        forms = [small(k, v, dim, latent, fp8="batch" if k == "nvfp4" else "")]
    for form in forms:
        calls = attention((1, 2100), (1, 0), (1, 300), group=rows - 1, **form)
        yield from on_stream_k(calls) if is_halved else calls
    fields = forms[-1 if k == "usual" else 0] | {"kinds": FEW[:1]}
    many = [(1, 30 + 17 * n) for n in range(24)]
    yield from on_stream_k(attention(*many, group=rows, **fields | {"kv_heads": 2, "page": 3}))
    yield from attention(*[(1, 250), (1, 40)] * 60, group=rows, window=(200, 0), **fields | {"kv_heads": 2})
    if row_tiles == 2 or k == "any":
        yield from on_stream_k(attention((5, 1100), (1, 70), group=11, **fields))
        yield from on_stream_k(attention((300, 340), group=4, family=":mma", **fields))
        yield from shared(**fields)


@recipe(r"rapt_sm90_compressed_kernel<")
def _compressed(is_general):
    """Split and whole; chosen, in blocks, and all that a query sees. Only the general form has a prior or a gate."""
    in_fp4 = {"cache": "nvfp4", "window_rows": tuple(V4_ROWS.items())}
    others = ({"cache": "mxfp8", "scale_width": 64}, {}, {"dim": 448, "rope_channels": 64})
    form = {"group": 20} if is_general else {"group": 20, "window": 128, "prior": None, "gate": False}
    for fields in (rows | form for rows in (V4_ROWS, in_fp4)):
        yield from compressed((1, 2000), (2, 300), (1, 0), ratio=4, chosen=400, **fields)
        yield from compressed((70, 400), ratio=4, chosen=70, **fields | {"group": 70})[1::2]
        yield from compressed((1, 70000), (140, 300), (1, -1), (1, 50), ratio=128, kinds=(), **fields)[:1]
    for fields in (rows | form for rows in (V4_ROWS, *others)):
        yield from compressed(
            (3, 900), ratio=2, chosen=90, block=48 if is_general else 1, page=3, layout="padded", kinds=(), **fields
        )
    yield from compressed((1, 2000), (2, 30), ratio=4, kinds=(), **V4_ROWS | form | {"window": 0})
    yield from compressed((2, 2000), ratio=4, window=70, prior=None, gate=is_general, kinds=(), **V4_ROWS)[:1]


@recipe(r"rapt_sm90_wide_kernel<")
def _wide(dtype, dim, is_sparse):
    """It rounds a scaled key to half, and the bounds for hard values are for exact keys. A dense call with little
    capacity would stay on the decode kernel."""
    if is_sparse and dtype != FP8:
        yield from compressed(
            (1, 9000), (3, 300), ratio=2, dtype=dtype, group=40, kv_heads=2, invariant=True, kinds=VALUES[:1]
        )
    common = {"round_scales": True, "spare_keys": 0 if is_sparse else 2**15}
    fields, *others = (form | common for form in forms(dtype, dim, scaled=dtype == FP8))
    if is_sparse:
        # A small call over such rows in bfloat16 would go to the kernel for compressed keys.
        without_rope = {"dim": 512, "kinds": ("",), "invariant": dtype == torch.bfloat16}
        for form in (fields, *others, fields | without_rope):
            yield from sparse(True, group=70, **form)
            # A query with one block of rows, which has no cluster.
            yield from attention((40, 900), chosen=600, group=40, **form | {"kinds": ("",)})
            yield from attention((40, 400), chosen=300, group=40, **form | {"kinds": FEW, "invariant": True})
        return
    for other in others:
        yield from attention((1, 700), (2, 70), group=9, **other)
    yield from attention((1, 2100), (1, 0), (2, 300), group=9, **fields)
    yield from attention((2, 1100), (1, 70), group=50, **fields | SHAPED)
    yield from attention(*[(1, 30 + 7 * n) for n in range(40)], group=17, **fields | {"page": 3, "kinds": FEW})
    yield from prompts(**fields | {"kinds": FEW})
    yield from attention((130, 700), (1, 70), group=2, invariant=True, **fields | {"kinds": ("",)})
    yield from shared(**fields | {"kinds": FEW, "group": 9})


@recipe(r"rapt_sparse_kernel<")
def _sparse(dtype, latent):
    for dim in (576,) if latent else (128, 256, 512):
        for form in forms(dtype, dim):
            if form.get("groups") != (9, 0):
                yield from sparse(group=19, family=":mma", **form)
    if dtype != FP8:
        shape = {"dim": 512 if latent else 128, "dtype": dtype, "group": 19, "family": ":mma"}
        yield from compressed((1, 9000), (2, 300), (1, 0), ratio=4, **shape)
        if latent:  # so many blocks that their warps drift apart, with an LSE that replaces the prior's
            yield compressed((600, 610), ratio=4, kinds=VALUES[:1], **shape)[0]
    sizes = {"dim": 64, "dim_v": 512, "qv": True} if latent else {"dim": 256, "dim_v": 48, "kv_heads": 2}
    scaled = {"groups": (1, 2) if latent else (2, 1), "fp8_queries": True} if dtype == FP8 else {}
    yield from sparse(group=3, **sizes, **typed(dtype), **scaled, **SHAPED)
    yield from placed_trees(chosen=60, **sizes, **(typed(torch.float16, True) if dtype == FP8 else typed(dtype)))


@recipe(r"rapt_sm90_scores_kernel<")
def _scores(dtype, keys, size, family=""):
    common = {"dtype": dtype, "family": family, "dim": size}
    if keys != dtype:
        common |= {"keys": {FP8: "fp8"}.get(keys, keys), "groups": {"nvfp4": 8, "mxfp4": 4}.get(keys, 1)}
        common |= {"kinds": ("whole", "ties", "normal")}
    yield from selections((1, 9000), (70, 700), heads=4, by_head=True, block=128, count=16, keep_last=1, **common)
    yield from selections((2, 9001), (70, 702), heads=32, ratio=4, open_group=True, **common)
    yield from selections((1, 9000), (70, 700), **common)
    # Several passes, each of which starts before the last one's keys are chosen.
    yield from selections((300, 1300), (3, 2600), (260, 260), heads=20, **common | {"kinds": SCORES[:1]})
    shapes = ((3, 16), (16, 128), (20, 64), (100, 112), (256, 128)) if size == 128 else ((3, 144), (128, 256))
    for heads, dim in shapes if keys == dtype else ((3, 128), (256, 128)):
        fields = common | {"heads": heads, "dim": dim, "kinds": ("whole", "infinite")[: 1 + (keys == dtype)]}
        yield from selections((21, 400), (2, 1), (1, 3000), **fields)


@recipe(r"rapt_sm90_fp8_scores_kernel<")
def _fp8_scores(by_head):
    common = {"dtype": FP8, "fast_accum": True, "by_head": by_head}
    common |= {"heads": 4, "block": 128, "count": 16, "keep_last": 1} if by_head else {}
    whole = common | {"kinds": WHOLE[:1]}
    yield from selections((1, 9000), (70, 2700), **common)
    yield from selections((2, 19001), (70, 9702), ratio=4, groups=0, open_group=not by_head, **whole)
    # Several passes; and so many work tiles for a block that it laps its buffers.
    yield from selections((1100, 2400), (3, 2600), (260, 260), **whole | {"heads": 3 if by_head else 20})
    yield from selections(*((1, 300 + b) for b in range(700)), **whole | {"count": 2, "dim": 16})
    yield from selections((1, 400000), page=0, **whole | {"heads": 2, "dim": 16})
    for page, heads, dim, block in (
        (1, 1, 16, 32),
        (24, 16, 128, 64),
        (16, 20, 64, 96),
        (0, 100, 112, 256),
        (256, 256, 128, 128),
    ):
        fields = whole | {"page": page, "heads": heads, "dim": dim, "count": 7, "block": block if by_head else 1}
        yield from selections((21, 2400), (2, 1), (1, 3000), (0, 500), (2, 2500), **fields)
        yield from selections(
            (3, 2400), (3, -1), (3, 3000), packed=False, causal=False, index_dtype=torch.int64, **fields
        )


@recipe(r"rapt_warp_top_k_kernel")
def _warp_top_k():
    small = {"heads": 2, "dim": 16}
    yield from selections((3, 1000), (140, 145), (1, 700), (2, 0), count=32, keep_last=3, **small)
    yield from selections((30, 31), (1, 130), count=1, **small)
    yield from selections((600, 1900), (9, 2000), count=20, ratio=2, page=16, open_group=True, **small)


@recipe(r"rapt_sm90_blocks_kernel<")
def _sparse_blocks(dtype):
    """In clusters of each size, with more than 32 tiles for a warp, and after an append."""
    fields = {"dim": 128, "page": 64, "block": 128, **typed(dtype)}
    yield from attention((1, 5000), (2, 300), (1, 0), (1, 5), chosen=16, group=16, kv_heads=2, **fields)
    yield from attention((150, 2400), chosen=40, group=19, spare_queries=2, **fields | {"kinds": FEW})
    for tokens, dim in ((30, 48), (70, 112)):
        shape = {"dim": dim, "block": 32, "kinds": FEW[:2], "sinks": "float32", "gate": True}
        yield from attention((tokens, 900), chosen=33, group=3, kv_heads=2, **fields | shape)
    yield from attention((2, 700, 2), (1, 300, 1), chosen=4, group=4, append=True, **fields | {"kinds": FEW[:1]})
    shape = {"entry": "kvcache", "page": 0, "block": 96, "kinds": FEW[:1], "causal": False}
    yield from attention((2, 1000), (2, 97), chosen=5, group=8, **fields | shape)


RECIPES["rapt_sm80_scores_kernel<"] = functools.partial(_scores, family=":mma")
RECIPES["rapt_fallback_scores_kernel"] = lambda: (
    call
    for ways in ({}, {"block": 3}, {"by_head": True, "ratio": 2})
    for call in selections((1, 2500), (20, 300), heads=5, dim=40, dtype=torch.float32, **ways)
)


@recipe(r"rapt_top_k_kernel<")
def _top_k(threads):
    """One chunk, several, several windows of them, and several passes and windows of one."""
    small = {"heads": 2, "dim": 16}
    if threads == 256:  # for several lists of each
        yield from selections((200, 8100), (90, 4100), (2, 9), count=2048, by_head=True, **small)
        yield from selections((250, 260), (30, 2500), count=7, by_head=True, **small)
        return
    if threads == 512:  # for more queries than there are multiprocessors
        yield from selections((200, 16300), (90, 4100), (2, 9), count=4096, **small)
        yield from selections((150, 260), (30, 2500), count=7, **small)
        return
    yield from selections((2, 32768), count=4096, **small)
    yield from selections((1, 140000), (1, 40000), (1, 9), count=2047, **small)
    yield from selections((2, 500000), count=4096, page=256, **small)
    yield from selections((150, 70000), (3, 31000), count=2048, kinds=SCORES[:2], **small)


@recipe(r"rapt_combine_kernel<")
def _combine(narrow, is_sparse, has_prior):
    """After a static schedule, and after stream-K."""
    if has_prior:
        fields = V4_ROWS if narrow else {"dim": 128, "group": 17}
        yield from compressed((1, 20000), (1, 0), ratio=4 if narrow or is_sparse else 1, **fields)
        return
    if is_sparse:
        yield from attention((1, 2100), (2, 300), (1, 0), chosen=700, group=19, kv_heads=2, spare_queries=1, **SHAPED)
        return
    fields = {"group": 3, **SHAPED, **({"dim": 264, "group": 17} if narrow else {})}
    yield from attention((1, 20000), **fields | {"group": 17})
    yield from attention((1, 5000), *[(2, 100)] * 15, **fields | {"group": 31}, spare_keys=2**17)


RECIPES["rapt_prefix_(search|merge)_kernel"] = lambda: shared(**SHAPED)


@recipe(r"rapt_sm90_prefill_kernel<")
def _hopper(dtype, dim, shaped, multiplies_fp8, is_bare=False):
    common = {"dim_v": 128 * (dim == 192), **(SHAPED if shaped else {})}
    if dtype in (torch.float16, torch.bfloat16) and dim <= 128 and not shaped:
        common["invariant"] = not is_bare
    if dtype == "small":
        for pair in USUAL_PAIRS:
            yield from prompts(**small(*pair, dim) | common | ({"kinds": FEW} if shaped else {}))
        yield from attention((40, 2500), group=2, **small("int4", "int4", dim, page=3, layout="head_major") | common)
        yield from attention((140, 500), (1, 900), **small("nvfp4", "nvfp4", dim, fp8="heads", kinds=("",)) | common)
        # Pairs of blocks: split, with a second block that has no rows, and with more items than there are pairs.
        paired = small("int8", "int4", dim, kinds=FEW[:1], group=8) | common
        yield from attention((70, 5000), **paired | {"page": 3})
        yield from attention((100, 700), (9, 2100), (1, 300), (40, 40), **paired | {"window": (600, 0)})
        yield from attention((330, 400), (300, 300), **paired | {"kv_heads": 8})
        return
    fields, *others = (form | common for form in forms(dtype, dim))
    fields |= {"fp8_queries": multiplies_fp8}
    yield from prompts(not is_bare, **fields)
    yield from attention((40, 2500), group=2, **fields | {"page": 3})
    if not is_bare:
        yield from attention((2, 2500), (1, 0), (300, 1300), group=3, **fields | {"kinds": FEW, "invariant": True})
    for other in others:
        if shaped or other.get("fp8_queries", False) == multiplies_fp8:
            yield from prompts(not is_bare, **other)


@recipe(r"rapt_sm80_prefill_kernel<")
def _mma_prefill(cached, dtype, dim, has_bias):
    fp8 = cached == FP8
    if has_bias:
        yield from biased(dim=dim, **typed(dtype, fp8))
        return
    for shaped in ({}, SHAPED):
        yield from prompts(family=":mma", dim=dim, **typed(dtype, fp8), **shaped)
    if fp8:
        yield from prompts(family=":mma", dim=dim, **typed(dtype, fp8), fp8_queries=True, kinds=FEW)
    else:
        yield from compressed((130, 700), (70, 34), dim=dim, dtype=dtype, group=2)


@recipe(r"rapt_fallback_kernel<")
def _fallback(columns):
    for fields in ({"dtype": torch.float32}, {"fp8": "heads", "qv": True, "groups": (5, 0), **SHAPED}):
        yield from prompts(family=":plain", dim=50, dim_v=32 * columns, **fields)
        yield from compressed(
            (2, 900), (1, 0), ratio=4, group=3, family=":plain", dim=32 * columns - 5, rope_channels=5
        )
        yield from sparse(family=":plain", dim=50, dim_v=32 * columns, kinds=FEW, **fields)


def _past_hopper(dtype, dim):
    """The family under which a long recurrent request does not go to Hopper's kernel."""
    return ":mma" if dtype == torch.bfloat16 and 64 < dim <= 128 else ""


@recipe(r"rapt_lightning_chunked_kernel<")
def _chunked(dtype, dim):
    family = _past_hopper(dtype, dim)
    for call in lightning([1100, 7], (dim, 72), dtype=dtype):
        yield lambda target, call=call: call(dataclasses.replace(target, provider=target.provider + family))


@recipe(r"rapt_lightning_recurrent_kernel<")
def _recurrent(dtype, state):
    yield from lightning([77, 2], (23, 43), dtype=C_DTYPES[dtype], narrow_pool=state != 3)


@recipe(r"rapt_lightning_step_kernel<")
def _step(state):
    yield from lightning([1, 1], dtype=C_DTYPES[state], narrow_pool=True)


@recipe(r"rapt_check_kernel")
def _checkpoints():
    """More than its list holds at once."""
    yield from delta_rule(
        [(9000, 0, 0, {t: 1 + t % 3 for t in range(0, 9000, 3)}), (2, 5, 6, {0: 7})], ["head"], (), dims=(8, 8)
    )


@recipe(r"rapt_delta_recurrent_kernel<")
def _delta_recurrent(state, transposed):
    if not state:
        yield from delta_rule([(45, 0, 0, {9: 1})], dims=(23, 43), dtype=torch.float32)
        yield from delta_rule([(1, 0, 0)], kinds=(), dims=(250, 43), transposed=True, narrow_pool=True)
        return
    options = {"dtype": C_DTYPES[state], "narrow_pool": True, "transposed": transposed}
    yield from delta_rule([(7, 0, 0, {2: 1})], dims=(256, 40), **options)
    for dim in (12, 64, 96, 128):
        yield from delta_rule([(2, 0, 1)], ["channel"], (), dims=(dim, 256), **options)


@recipe(r"rapt_delta_step_kernel<")
def _delta_step(state, rows):
    """A larger call gives a thread more rows."""
    options = {"dtype": C_DTYPES[state], "narrow_pool": True, "slots": 2}
    yield from delta_rule([(1, 0, 0)], dims=(128, 128), heads=1 if rows == 8 else 200, **options)
    for dims in ((250, 44), (43, 252)):
        yield from delta_rule([(1, 0, 1)], kinds=(), dims=dims, heads=3 if rows == 8 else 300, **options)


@recipe(r"rapt_delta_chunked_kernel<")
def _delta_chunked(dtype, dim, per_channel, is_layer, _ordered):
    family = "" if per_channel else _past_hopper(dtype, dim)
    if is_layer:
        for own in sorted({"", family}):
            yield from _layer_prompts(dtype, dim, per_channel, own)
        return
    options = {"gates": ["channel" if per_channel else "head"], "dtype": dtype}
    yield from delta_rule([(150, 0, 0, {20: 1, 21: 2, 63: 3})], dims=(dim, 72), **options)
    yield from delta_rule(
        [(70, 0, 1), (9, -1, 2)], kinds=(), dims=(dim - 8, 136), transposed=True, family=":mma", **options
    )
    # Wide items, more than there are blocks; and segments.
    yield from delta_rule(
        [(20, 0, 0), (33, 1, 1)], kinds=(), dims=(dim, 128), heads=70, slots=2, narrow_pool=True, **options
    )
    yield from delta_rule(SEGMENTED, kinds=["no_decay"], dims=(dim, 72), family=family, **options)


@recipe(r"rapt_sm90_delta_kernel<")
def _delta_sm90(erases, is_layer):
    """The delta rule takes it from a few hundred tokens on."""
    if is_layer:
        yield from _layer_prompts(torch.bfloat16, 128, False, rules=slice(2) if erases else slice(2, 3))
        delta = Delta("head", "softplus", group=2, sigmoid=True) if erases else None
        for dims, width in (((128, 128), 4), ((72, 104), 2)):
            layer = Layer(delta, torch.bfloat16, dims=dims, width=width, drafts=3, extras=width == 2)
            yield functools.partial(_on_wide_items, layer)
            if erases:
                yield functools.partial(_on_items_of_both_widths, layer)
    elif erases:
        rule = functools.partial(delta_rule, gates=["head"], kinds=(), sigmoid=True)
        yield from rule([(510, 0, 0, {20: 1, 21: 2, 63: 3})], kinds=("", *HARD), dims=(128, 72))
        yield from rule([(503, 0, 1), (9, -1, 2)], dims=(120, 136), transposed=True)
        yield next(rule([(20, 0, 0), (492, 1, 1)], dims=(128, 128), heads=70, slots=2, narrow_pool=True))
        yield from rule(SEGMENTED, kinds=["no_decay"], dims=(128, 72))
        yield from rule([(383, 0, 0), (64, 1, 1), (65, -1, 2)], dims=(72, 200), layout="head_major")
    else:
        for requests in ([(150, 0, 0, {20: 1, 21: 2, 63: 3}), (70, 4, 5)], [(5000, 0, 0, {1500: 1})]):
            for call in lightning([], (120, 72)):
                yield functools.partial(call, requests=requests, packed=len(requests) > 1)


def _on_wide_items(layer, target):
    """With a multiprocessor for each head, and no more, an item has all of a head's columns."""
    calls = [Request(13), Request(3, 1, 1)], [Request(900, checkpoints={1: 3, 70: 4}), Request(19, 1, 2)]
    with rapt.sm_margin(torch.cuda.get_device_properties(0).multi_processor_count - layer.heads):
        check_layer(target, layer, *calls)


def _on_items_of_both_widths(layer, target):
    """Of three segments, the first has two narrow items for each head, and the second two wide ones."""
    calls = [Request(13)], [Request(2900, checkpoints={1: 3, 1100: 4})]
    with rapt.sm_margin(torch.cuda.get_device_properties(0).multi_processor_count - 4 * layer.heads - 1):
        check_layer(target, layer, *calls)


def _layer_prompts(dtype, dim, per_channel, family="", rules=slice(3)):
    """From slots that keep some tokens. With few heads the longest is cut into segments."""
    calls = (
        [Request(13), Request(3, 1, 1)], [Request(4), Request(20, 5, 5)],
        [Request(1500, checkpoints={1: 3, 20: 4}), Request(19, 1, 2)],
    )  # fmt: skip
    raw = Delta("channel" if per_channel else "head", "softplus", group=2, sigmoid=True)
    for delta, dim_v, width in ((raw, 72, 4), (raw, 40, 3), (None, 64, 4))[: 3 - per_channel][rules]:
        layer = Layer(delta, dtype, dims=(dim - 8 * (width == 3), dim_v), width=width, drafts=3, extras=per_channel)
        yield lambda target, layer=layer: check_layer(
            dataclasses.replace(target, provider=target.provider + family), layer, *calls
        )


STEPS = (
    [Request(13, provisional=False), Request(1, 1, 1), Request(0, 2, 3)],
    [Request(7, parents=(-1, 0, 0, 2, 1, -1, 3), checkpoints={4: 4}), Request(6, 1, 1), Request(8, 3, 2)],
    [Request(8, kept=0b1001101), Request(3, 1, 1, kept=0b11), Request(45, 2, 5, checkpoints={1: 3, 31: 2})],
)


def layers(calls=STEPS, kinds=("", *HARD), family="", gates=("head", "channel"), **fields):
    """For each rule. Hard values come without the convolution, which would change them."""

    def check(layer, target):
        check_layer(dataclasses.replace(target, provider=target.provider + family), layer, *calls)

    fields = {"drafts": 7} | fields
    if "head" in gates:
        yield functools.partial(check, Layer(None, extras=True, **fields))
    for gate in gates:
        raw = Delta(gate, "softplus", group=2, sigmoid=True, narrow_gates=True)
        yield functools.partial(check, Layer(raw, transposed=gate == "head", **fields))
        for values in kinds:
            yield functools.partial(check, Layer(Delta(gate, values=values), **{"width": 0} | fields))


@recipe(r"recurrent_layer")
def _cpu_layer():
    yield from layers(dims=(43, 70), dtype=torch.float32)
    yield from layers(kinds=(), dims=(64, 32), invariant=True)


@recipe(r"rapt_layer_kernel<")
def _layer(dtype, dim, packed=False):
    options = {"dtype": C_DTYPES[dtype or 3], "narrow_pool": packed}
    yield from layers(dims=(dim, 128), **options)
    yield from layers(kinds=(), dims=(dim - 8, 200), invariant=not packed, **options)
    is_narrow = packed or options["dtype"] != torch.bfloat16
    yield from layers(kinds=(), dims=(dim - 56, 24), width=3, **options | {"narrow_pool": is_narrow})
    yield from layers([[Request(16, checkpoints={3: 1}), Request(0, 2, 3)]], (), dims=(dim, 64), drafts=None, **options)
    if not dtype:  # the first is too large for shared memory
        yield from layers(kinds=(), dims=(dim, 256), drafts=15, family=":mma", **options)
        yield from layers(kinds=(), dims=(dim - 5, 43), layout="unaligned", dtype=torch.float16)


@recipe(r"rapt_ordered_layer_kernel<")
def _ordered_layer(dtype, per_channel, prompts):
    options = {"invariant": True, "gates": ["channel" if per_channel else "head"]}
    long = [[Request(330, checkpoints={70: 1}), Request(2, 2, 2)], [Request(7), Request(150, 2, 2)], [Request(40)]]
    calls = long if prompts else STEPS
    if not dtype:
        yield from layers(calls, dims=(123, 43), layout="unaligned", **options)
        return
    yield from layers(calls, dims=(128, 128), **options)
    yield from layers(calls, (), dims=(72, 24), width=3, drafts=9, family=":mma", **options)
    if prompts:  # too many for the blocks to pair
        yield from layers([[Request(150), Request(40, 1, 1)], [Request(3)]], (), dims=(64, 64), key_heads=18, **options)


@recipe(r"rapt_history_kernel")
def _history():
    yield from layers(kinds=(), dims=(256, 256))
    calls = [[Request(2, checkpoints={0: 1}), Request(3100, 2, 3, checkpoints={1: 2, 3099: 4})]]
    yield from layers(calls, (), dims=(13, 7), width=3, drafts=None, dtype=torch.float32)


@recipe(r"rapt_gated_norm_kernel<")
def _gated_norm(dtype, quads):
    for size in (1, 1e-4, 4000):
        fields = {"dtype": C_DTYPES[dtype or 1], "dims": (64, 128 * quads - 8), "sizes": (size, size), "width": 0}
        yield functools.partial(
            lambda layer, target: check_layer(target, layer, [Request(33), Request(2, 1, 1)]), Layer(**fields)
        )


@recipe(r"rapt_settle_kernel")
def _settle():
    yield from layers(STEPS[:2], dims=(250, 130), dtype=torch.float32)


@recipe(r"causal_conv|rapt_conv_kernel<")
def _conv(dtype=2):
    requests = [Request(200, checkpoints={0: 1, 70: 0}), Request(1, 2, 3), Request(0, 2, 4)]
    for size, width in ((1, 4), (1e-4, 3), (300, 2)):
        options = {"dtype": C_DTYPES[dtype or 3], "channels": 600 + (not dtype), "size": size, "width": width}
        yield functools.partial(check_conv, requests=requests, extras=width == 3, **options)


def calls_for(name):
    [make] = [make for pattern, make in RECIPES.items() if re.match(pattern, name)]
    words = re.findall(
        r"\w+", name.partition("<")[2].replace("from_fp4<true>", "from_fp4").replace("from_fp4<false>", "from_e2m1")
    )
    return list(make(*(int(w) if w.isdigit() else WORDS[w] for w in words if not w.endswith(("form", "shape")))))


KERNELS = list(rapt.kernels())


def test_every_kernel_has_a_recipe():
    assert KERNELS and all(calls_for(name) for _, name in KERNELS)


@pytest.fixture
def dirty_workspaces(monkeypatch):
    """A new workspace is whatever its allocator gives: here NaN, or -1."""
    find = rapt._native._find_workspace

    def find_dirty(allocate, like):
        find(lambda *size: allocate(*size).view(torch.int32).fill_(-1).view(torch.float32), like)

    monkeypatch.setattr(rapt._native, "_find_workspace", find_dirty)


@pytest.mark.usefixtures("dirty_workspaces")
@pytest.mark.parametrize(
    ("provider", "name"), [pytest.param(*k, marks=[needs_gpu] * (k[0] == "cuda")) for k in KERNELS]
)
def test_kernel(provider, name):
    if re.search(
        r"sm90|combine_kernel<true|rapt_decode_kernel<.*true, true>", name
    ) and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    for call in calls_for(name):
        before = rapt.kernels()[provider, name]
        with rapt._native.passing_workspaces():
            call(Target(provider, provider.partition(":")[0]))
        assert rapt.kernels()[provider, name] > before, f"it was not reached by {call}"
