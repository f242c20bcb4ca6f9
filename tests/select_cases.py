"""Runs select_keys on a described batch, and checks it against the formula in float64."""

import math
from dataclasses import dataclass

import rapt
import torch
from cases import FP8, Case, Memory, offsets
from small_formats import FORMATS

WHOLE = ("whole", "ties", "rising", "infinite")  # numbers, whose scores no provider rounds
SCORES = (*WHOLE, "normal", "large", "nan")


@dataclass(frozen=True)
class Selection:
    lengths: tuple  # queries and keys of each sequence; negative keys mark a padding row
    count: int = 200
    heads: int = 64
    dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    page: int = 64
    causal: bool = True
    values: str = "whole"
    groups: int = 1  # of the scales, in FP8
    packed: bool = True
    layout: str = "plain"
    index_dtype: torch.dtype = torch.int32
    seed: int = 0
    fast_accum: bool = False
    ratio: int = 1  # the lengths count tokens
    open_group: bool = False
    block: int = 1
    keep_last: int = 0
    by_head: bool = False
    keys: str = ""  # "fp8" or one of FORMATS, in place of the queries' type


def draw(case, q_len, k_len, random):
    """q, the weights, k and its scales."""
    q, weights, k, scales = (
        torch.randn(shape, generator=random)
        for shape in ((q_len, case.heads, case.dim), (q_len, case.heads), (k_len, case.dim), (k_len, case.groups or 1))
    )
    if case.values in WHOLE:
        q, weights, k, scales = q.round(), weights.round(), k.round(), scales.sign() * (1 + (scales.abs() > 1))
    if case.values == "ties":
        k, scales = k[torch.arange(k_len) % 3], scales.abs() ** 0
    if case.values == "rising":
        q, weights, scales = q.abs(), weights.abs(), scales.abs() ** 0
        k = (torch.arange(k_len)[:, None] * case.dim > torch.arange(case.dim) * k_len).float()
    if case.values == "infinite" and case.dtype != FP8:  # a query's infinite scores are of one sign, or else 0
        q[..., 0], weights = 1, (1 + weights.abs()) * (1 - 2 * (torch.arange(q_len) % 3 == 1))[:, None]
        k[5::37, 0], k[9::41, 0] = math.inf, -math.inf
    if case.values == "large":
        q, weights, k = q * 80, weights * 1e20, k * 10 ** torch.linspace(-2, 1.9, case.dim)
    if case.values == "nan":
        k[torch.rand(k_len, generator=random) < 1 - case.count / (1.5 * k_len + case.count), -1] = math.nan
    if case.keys:
        return q.to(case.dtype), weights, FORMATS.get(case.keys, FORMATS["mxfp8"]).nearest(k), (scales.abs() > 1) + 1.0
    return q.to(case.dtype), weights, k.to(case.dtype), scales if case.dtype == FP8 and case.groups else scales**0


def assert_best(case, row, scores, rounding):
    """`row` has the best of some scores and the last ones, and then nothing."""
    contested = scores[: max(len(scores) - case.keep_last, 0)]
    best = contested.sort(descending=True, stable=True).indices[: case.count - case.keep_last].sort().values
    assert row[len(best) :].tolist() == list(range(len(contested), len(scores)))
    row = row[: len(best)]
    assert (row >= 0).all() and (row.diff() > 0).all()
    if case.values in WHOLE or not len(best):
        assert torch.equal(row.long(), best)
    else:
        assert (
            (contested[list(set(row.tolist()) ^ set(best.tolist()))] - contested[best].min()).abs() <= rounding
        ).all()


def assert_selected(case, out, tokens, q, weights, k, scales):
    k = k.double() * scales.repeat_interleave(case.dim // scales.shape[1], 1)
    for i, rows in enumerate(out):
        keys, in_open_group = divmod(max(tokens - case.causal * (len(q) - 1 - i), 0), case.ratio)
        scores, sizes = q[i].double() @ k[:keys].T, q[i].double().abs() @ k[:keys].T.abs()
        if not case.by_head:
            scores, sizes = weights[i, None].double() @ scores.relu(), weights[i, None].double().abs() @ sizes
        scores = scores.nan_to_num(-math.inf)  # below -inf
        blocks = torch.nn.functional.pad(scores, (0, -keys % case.block), value=-math.inf)
        blocks = blocks.view(len(rows), -(-keys // case.block), case.block).amax(2)
        count, last = min(case.count, blocks.shape[1]), [keys] * bool(case.open_group and in_open_group)
        step = 2**-14 if case.fast_accum and case.dtype == FP8 else 2**-20
        for row, own in zip(rows, blocks, strict=True):
            assert row[count:].tolist() == last + [-1] * (len(row) - count - len(last))
            assert_best(case, row[:count], own, step * sizes.nan_to_num().max() if keys else 0)


def check_selection(case, target):
    """The cache holds NaN, and the table -1, wherever no query sees a key."""
    random = torch.Generator().manual_seed(case.seed)
    memory = Memory(Case("", (), layout=case.layout, index_dtype=case.index_dtype), target.device)
    parts = [draw(case, q_len, max(tokens, 0) // case.ratio, random) for q_len, tokens in case.lengths]
    page = case.page or max(len(part[2]) for part in parts) + 2
    columns = max(len(part[2]) for part in parts) // page + 1
    pages = (torch.randperm if case.page else torch.arange)(len(parts) * columns).view(-1, columns)
    table = torch.full_like(pages, -1)
    planes = [torch.full((pages.numel(), page, 1, n), math.nan) for n in (case.dim, case.groups or 1)]
    for b, (q, _, k, scales) in enumerate(parts):
        keys = torch.arange(len(k) if len(q) else 0)
        table[b, keys // page] = pages[b, keys // page]
        for plane, rows in zip(planes, (k, scales), strict=True):
            plane[pages[b, keys // page], keys % page, 0] = rows.float()[keys]
    q, weights = (torch.cat([part[i].float() for part in parts]) for i in range(2))
    arguments = {"cache_seqlens": memory.indices([n for _, n in case.lengths]), "causal": case.causal}
    if case.packed:
        q, weights = (torch.cat([x, torch.full((2, *x.shape[1:]), math.nan)]) for x in (q, weights))
        arguments["cu_seqlens_q"] = memory.indices(offsets(n for n, _ in case.lengths))
    else:
        q, weights = (x.view(len(parts), case.lengths[0][0], *x.shape[1:]) for x in (q, weights))
    if case.page:
        arguments["block_table"] = memory.indices(table)
    if small := FORMATS.get(case.keys):
        k_cache = memory.place(small.to_bytes(planes[0]), 0).view(small.dtype)
        arguments["k_scales"] = target.to(planes[1].to(small.scale_type))
    else:
        k_cache = memory.place(planes[0].to(FP8 if case.keys else case.dtype))
        arguments["k_scales"] = memory.place(planes[1]) if k_cache.dtype == FP8 and case.groups else None
    out = memory.place(
        torch.full(
            (*q.shape[:-2], case.heads if case.by_head else 1, case.count + case.open_group), -7, dtype=torch.int32
        ),
        -7,
    )
    rapt.select_keys(
        memory.place(q.to(case.dtype)),
        None if case.by_head else memory.place(weights[..., None])[..., 0],
        k_cache,
        case.count,
        **arguments,
        fast_accum=case.fast_accum,
        key_ratio=case.ratio,
        open_group=case.open_group,
        key_block=case.block,
        keep_last=case.keep_last,
        out=out,
        provider=target.provider,
    )
    rapt.check()
    memory.assert_only_written(out)
    *rows, spare = out.cpu().flatten(0, -3).split([*(n for n, _ in case.lengths), 2 * case.packed])
    assert (spare == -1).all()
    for own, (_, tokens), part in zip(rows, case.lengths, parts, strict=True):
        assert_selected(case, own, tokens, *part)
