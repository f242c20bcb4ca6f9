"""Checks attention with key_ratio, a prior, a rope cache or a window cache against the formula in float64."""

import dataclasses
import math
from dataclasses import dataclass

import oracle
import rapt
import torch
from cases import Case, Memory, offsets
from small_formats import FORMATS

VALUES = ("", "large", "tiny", "far_rows", "faint_prior", "strong_prior")
SPLIT_FLOOR = 2**-38  # of a row's largest element: the wide kernel's splits keep their rows in half, with a scale


@dataclass(frozen=True)
class Attending:
    lengths: tuple  # queries and tokens of each sequence; negative tokens mark a padding row
    ratio: int = 1
    dim: int = 512
    rope_channels: int = 0
    cache: str = ""  # one of FORMATS
    scale_width: int = 16
    group: int = 64
    kv_heads: int = 1
    dtype: torch.dtype = torch.bfloat16
    causal: bool = True
    prior: torch.dtype | None = None  # that of the first query is empty
    in_place: bool = False  # the result replaces a prior of its type
    window: int = 0  # in place of a prior, so many tokens of a window cache
    window_rows: tuple = ()  # the fields in which its rows differ, as pairs
    chosen: int = 0
    block: int = 1
    page: int = 1
    sinks: bool = False
    gate: bool = False
    invariant: bool = False
    values: str = ""
    layout: str = "plain"
    seed: int = 0


V4_ROWS = {"dim": 448, "rope_channels": 64, "cache": "mxfp8", "scale_width": 64}


def draw_rows(case, keys):
    """Rows as they read, and the planes that hold them."""
    rows = torch.randn(keys, case.kv_heads, case.dim + case.rope_channels)
    if case.values == "far_rows":
        rows *= 2.0 ** torch.randint(-7, 5, (keys, 1, 1))
    rows = (rows * {"large": 30, "tiny": 2**-6}.get(case.values, 1)).to(case.dtype).double()
    planes = {"k_cache": rows[..., : case.dim].to(case.dtype)}
    if small := FORMATS.get(case.cache):
        codes, scales = small.quantise(rows[..., : case.dim], case.dim // case.scale_width, 1)
        rows[..., : case.dim] = small.read(codes, scales, 1)
        planes = {"k_cache": small.to_bytes(codes).view(small.dtype), "k_scales": scales.to(small.scale_type)}
    if case.rope_channels:
        planes["rope_cache"] = rows[..., case.dim :].to(case.dtype)
    return rows, planes


def paged(case, planes, counts):
    """The planes in shuffled pages, with NaN where there is no key; and their table."""
    columns = max(counts) // case.page + 1
    table = torch.randperm(len(counts) * columns).view(-1, columns)
    keys = torch.arange(columns * case.page)
    slots = (table[:, keys // case.page] * case.page + keys % case.page)[keys < torch.tensor(counts)[:, None]]
    pages = {}
    for name, plane in planes.items():
        rows = plane.contiguous().view(torch.uint8)
        pool = rows.new_full((table.numel() * case.page, *rows.shape[1:]), 255).index_copy(0, slots, rows[:-1])
        pages[name] = pool.view(plane.dtype).unflatten(0, (-1, case.page))
    return pages, table.masked_fill(torch.arange(columns) * case.page >= torch.tensor(counts)[:, None], -1)


def draw_prior(case, q):
    shift = {"faint_prior": -40, "strong_prior": 40}.get(case.values, 0)
    out, lse = torch.randn(q.shape).to(case.prior), torch.randn(q.shape[1], len(q)) * 3 + 5 + shift
    out[0], lse[:, 0] = math.nan, math.inf
    return out, lse


def draw_window(case, q, spans):
    """A window cache that holds only each sequence's last tokens; and the result over it, with its errors."""
    case = dataclasses.replace(case, **dict(case.window_rows))
    counts = [min(max(tokens, 0), queries + case.window + 2) for queries, tokens in case.lengths]
    rows, planes = draw_rows(case, sum(counts) + 1)
    pages, table = paged(case, planes, counts)
    results = []
    for begin, end, own in zip(spans, [*spans[1:], len(q)], rows[:-1].split([*counts, 0]), strict=True):
        age = torch.arange(begin - end, 0)[:, None] + len(own) - torch.arange(len(own) + 1)
        is_seen = (age >= 0) & (age < case.window) & (torch.arange(len(own) + 1) < len(own))
        keys = torch.cat([own, rows[-1:]])
        results.append(oracle.attend_with_bounds(q[begin:end], keys, keys, case.dtype, counts=is_seen[None] * 1))
    cache = pages | {"block_table": table, "cache_seqlens": torch.tensor(counts)}
    return cache, [torch.cat(x) for x in zip(*results, strict=True)]


def with_window(result, window, dtype):
    out, lse, error, lse_error = with_prior([*result[:3], result[3].maximum(window[3])], window, dtype)
    return out, lse, error + (window[1] - lse).exp().nan_to_num()[..., None] * window[2], lse_error


def with_prior(result, prior, dtype):
    """Each is an output and an LSE [queries, heads], and the first has their errors too."""
    out, lse, error, lse_error = result
    lses = torch.stack([lse, prior[1].double()])
    lses = lses.masked_fill(lses.isinf(), -math.inf)
    own, other = lses.softmax(0).nan_to_num()[..., None]
    other_part = other * prior[0].double().nan_to_num()
    info = torch.finfo(dtype)
    slack = info.eps + 2 * lse_error[..., None]
    total = lses.logsumexp(0)
    error = error * own + slack * (other_part.abs() + other * own * out.abs()) + info.tiny * info.eps
    return own * out + other_part, total, error, lse_error


def check_attending(case, target):
    torch.manual_seed(case.seed)
    memory = Memory(Case("", (), layout=case.layout), target.device)
    counts, heads = [max(n, 0) // case.ratio for _, n in case.lengths], case.kv_heads * case.group
    rows, planes = draw_rows(case, sum(counts) + 1)
    pages, table = paged(case, planes, counts)
    spans = offsets(n for n, _ in case.lengths)
    q = torch.randn(spans[-1] + 2, heads, rows.shape[2]).to(case.dtype)
    sinks = torch.randn(heads).to(case.dtype) if case.sinks else None
    gate = torch.randn(q.shape).to(case.dtype) if case.gate else None
    prior = draw_prior(case, q) if case.prior else None
    entries = torch.full((len(q), 1, case.chosen), -1)
    for b, count in enumerate(counts):
        entries[spans[b] : spans[b + 1]].random_(-1, -(-count // case.block))

    out, lse = memory.place(torch.zeros_like(q)), target.to(torch.zeros(heads, len(q)))
    given = prior and (memory.place(prior[0]), target.to(prior[1]))
    if case.in_place and case.prior == case.dtype:
        given = (out.copy_(prior[0]), lse.copy_(prior[1]))
    arguments = pages | {
        "cache_seqlens": torch.tensor([n for _, n in case.lengths]), "block_table": table, "sinks": sinks,
        "cu_seqlens_q": torch.tensor(spans), "key_indices": entries if case.chosen else None, "out_gate": gate,
    }  # fmt: skip
    arguments = {name: target.to(x) for name, x in arguments.items()}
    if case.window:
        cache, near = draw_window(case, q, spans)
        arguments |= {"window_cache": {n: target.to(x) for n, x in cache.items()}, "window_size": (case.window - 1, 0)}
    rapt.flash_attn_with_kvcache(
        memory.place(q), v_cache=arguments["k_cache"], **arguments, causal=case.causal, key_ratio=case.ratio,
        max_seqlen_q=max(n for n, _ in case.lengths), prior=given, key_block=case.block if case.chosen else 1, out=out,
        softmax_lse=lse, return_softmax_lse=True, batch_invariant=case.invariant, provider=target.provider,
    )  # fmt: skip
    rapt.check()
    memory.assert_only_written(out)

    ends, totals = [*spans[1:], len(q)], [*(n for _, n in case.lengths), 0]
    for begin, end, tokens, own in zip(spans, ends, totals, rows[:-1].split([*counts, 0]), strict=True):
        queries = torch.arange(begin, end)
        is_seen = (torch.arange(len(own)) + 1) * case.ratio <= tokens - case.causal * (end - 1 - queries[:, None])
        times = is_seen * (oracle.count_keys(entries[queries], case.block, len(own))[0] if case.chosen else 1)
        times, keys = torch.cat([times, 0 * queries[:, None]], 1), torch.cat([own, rows[-1:]])
        wanted = oracle.attend_with_bounds(q[queries], keys, keys, case.dtype, counts=times[None], sinks=sinks)
        if target.device == "cuda":
            wanted[2] += SPLIT_FLOOR * wanted[0].abs().amax(2, keepdim=True)
        if prior:
            wanted = with_prior(wanted, (prior[0][queries], prior[1].T[queries]), case.dtype)
        if case.window:
            wanted = with_window(wanted, [x[queries] for x in near], case.dtype)
        shares = gate[queries].double().sigmoid() if case.gate else 1
        oracle.assert_within(out.cpu()[queries], lse.cpu().T[queries], wanted[0] * shares, *wanted[1:])
