"""Runs compress_keys over some steps of a batch, and checks the cache against the formula in float64."""

import math
from dataclasses import dataclass

import oracle
import rapt
import torch
from cases import Case, Memory, offsets
from small_formats import FORMATS, block_of

GATES = ("none", "normal", "large", "hidden")


@dataclass(frozen=True)
class Compression:
    steps: tuple  # of each step, every sequence's tokens; a negative number is a padding row of so many
    ratio: int = 4
    dim: int = 48
    overlap: bool = False
    gates: str = "normal"
    size: float = 1.0  # of x
    dtype: torch.dtype = torch.bfloat16
    cache: str = ""  # one of FORMATS
    rope_channels: int = 0
    norm: bool = False
    pairs: int = 0
    interleaved: bool = True
    has_positions: bool = False
    page: int = 2
    taken_back: int = 0  # wrong tokens after each step
    layout: str = "plain"
    index_dtype: torch.dtype = torch.int32
    seed: int = 0


def pooled(x, gates, bias, ratio, dim):
    """[tokens, C] gives [keys, D]."""
    x, gates = (t[: len(t) // ratio * ratio].double().unflatten(0, (-1, ratio)) for t in (x, gates))
    gates = gates + bias
    if x.shape[2] > dim:
        x, gates = (
            torch.cat([torch.cat([torch.full_like(t[:1], fill), t[:-1]])[..., :dim], t[..., dim:]], 1)
            for t, fill in ((x, 0), (gates, -math.inf))
        )
    weights = gates.softmax(1)
    return (weights * x).sum(1), (weights * x.abs() * (4 + gates.abs().nan_to_num(posinf=0).amax(1, keepdim=True))).sum(
        1
    )


def draw_tokens(case, count, channels, random):
    x, gates = torch.randn(2, count, channels, generator=random)
    gates = gates * {"none": 0, "large": 300}.get(case.gates, 1)
    if case.gates == "hidden":
        gates[(torch.arange(count) % case.ratio != case.ratio // 2)[:, None] & (gates < 0)] = -math.inf
    return torch.stack([x * case.size, gates]).to(case.dtype)


def wanted_keys(case, tokens, positions, arguments):
    """And the errors that fp32 can give them."""
    keys, sizes = pooled(*tokens, arguments.get("bias", torch.zeros(())), case.ratio, case.dim)
    if case.norm:
        factor = (keys.square().mean(1, keepdim=True) + 1e-5).rsqrt() * arguments["k_norm"]
        keys, sizes = keys * factor, sizes * factor.abs()
    if case.pairs:
        first = case.dim - 2 * case.pairs
        rows = positions[case.ratio - 1 :: case.ratio] if case.has_positions else torch.arange(len(keys)) * case.ratio
        tables = (arguments["rotary_cos"], arguments["rotary_sin"])
        keys[:, first:] = oracle.turn(keys[:, None, first:], *tables, rows, case.interleaved)[:, 0]
    return keys, 2**-21 * sizes.amax(1, keepdim=True)


def assert_stored(case, rows, wanted, error):
    """`rows` has what each plane holds for one sequence."""
    dim, info = case.dim - case.rope_channels, torch.finfo(case.dtype)
    plain = [rows[name].double() for name in ("k_cache", "rope_cache")[bool(case.cache) :] if name in rows]
    if plain:
        plain = torch.cat(plain, 1)
        exact = wanted[:, -plain.shape[1] :]
        assert ((plain - exact).abs() <= info.eps / 2 * (exact.abs() + info.tiny) + error).all()
    if small := FORMATS.get(case.cache):
        n, exact = block_of(dim, dim), wanted[:, :dim]
        read = small.read(small.from_bytes(rows["k_cache"]), rows["k_scales"].view(small.scale_type).float(), n)
        best = small.read(*small.quantise(exact, dim // 16, n), n)
        assert ((read - exact).norm(dim=1) <= 1.5 * (best - exact).norm(dim=1) + error[:, 0] * dim).all()


def check_compression(case, target):
    """The state starts as NaN, and nothing but the complete groups' keys may change in the cache."""
    random = torch.Generator().manual_seed(case.seed)
    memory = Memory(Case("", (), layout=case.layout, index_dtype=case.index_dtype), target.device)
    lengths = torch.tensor(case.steps).clamp_min(0).sum(0).tolist()
    batch, most, channels = len(lengths), max(lengths) + case.taken_back + 1, case.dim * (1 + case.overlap)
    tokens = [draw_tokens(case, most, channels, random) for _ in lengths]
    positions = torch.randint(most, (batch, most), generator=random)
    page = case.page or most // case.ratio + 1
    columns = most // case.ratio // page + 1
    table = (torch.randperm if case.page else torch.arange)(batch * columns).view(batch, columns)
    dim, small, planes = case.dim - case.rope_channels, FORMATS.get(case.cache), {}

    def add_plane(name, width, dtype):
        is_bytes = dtype.itemsize == 1
        plane = torch.full((batch * columns, page, 1, width), 7, dtype=torch.uint8 if is_bytes else dtype)
        planes[name] = memory.place(plane, 7)
        return {name: planes[name].view(dtype)}

    arguments = add_plane("k_cache", dim // small.per_byte if small else dim, small.dtype if small else case.dtype)
    arguments |= add_plane("k_scales", dim // 16, small.scale_type) if small else {}
    arguments |= add_plane("rope_cache", case.rope_channels, case.dtype) if case.rope_channels else {}
    ring = case.ratio * (1 + case.overlap) + case.taken_back
    state = memory.place(
        torch.full((batch + 1, ring, channels * (1 + (case.gates != "none"))), math.nan).to(case.dtype)
    )
    arguments |= {"state": state, "state_indices": memory.indices(torch.randperm(batch + 1)[:batch])}
    if case.page:
        arguments["block_table"] = memory.indices(table)
    if case.gates != "none":
        arguments["bias"] = torch.randn(case.ratio, channels, generator=random)
    if case.norm:
        arguments |= {"k_norm": torch.randn(case.dim, generator=random), "norm_eps": 1e-5}
    if case.pairs:
        angles = 7 * torch.rand(most, case.pairs, generator=random)
        arguments |= {
            "rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": case.interleaved,
            "rotary_offset": case.dim - 2 * case.pairs,
        }  # fmt: skip

    done = torch.zeros(batch, dtype=torch.long)
    for step in map(torch.tensor, case.steps):
        parts, rows = [], []
        for b, count in enumerate(step.tolist()):
            own, wrong = slice(done[b], done[b] + max(count, 0)), -count if count < 0 else case.taken_back
            parts.append(torch.cat([tokens[b][:, own], tokens[b].new_ones(2, wrong, channels)], 1))
            rows.append(torch.cat([positions[b, own], positions.new_zeros(wrong)]))
        counts = [len(x) for x in rows]
        is_packed = len(set(counts)) > 1 or case.seed % 2
        join = torch.cat if is_packed else torch.stack
        x, gates = (memory.place(join([part[i] for part in parts])[..., None, :])[..., 0, :] for i in range(2))
        rapt.compress_keys(
            x, None if case.gates == "none" else gates, key_ratio=case.ratio,
            cu_seqlens=memory.indices(offsets(counts)) if is_packed else None,
            cache_seqlens=memory.indices(done.masked_fill(step < 0, -1)),
            rotary_positions=memory.indices(join(rows)) if case.has_positions and case.pairs else None,
            provider=target.provider, **{name: target.to(x) for name, x in arguments.items()},
        )  # fmt: skip
        done += step.clamp_min(0)
    rapt.check()
    memory.assert_only_written(state, *planes.values())
    for b, length in enumerate(lengths):
        rows = {name: plane.cpu()[table[b]].flatten(0, 2) for name, plane in planes.items()}
        assert all((x[(length + case.taken_back) // case.ratio :] == 7).all() for x in rows.values())
        rows = {name: x[: length // case.ratio].contiguous() for name, x in rows.items()}
        assert_stored(case, rows, *wanted_keys(case, tokens[b][:, :length], positions[b, :length], arguments))
