"""Runs requests of lightning attention in awkward memory, against the recurrence in float64."""

import math

import oracle
import rapt
import torch
from cases import CANARY, Case, Memory, offsets

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}


def recurrence(q, k, v, slope, state, scale=1.0):
    """One request: [T, H, D] and a state [H, Dk, Dv]. Returns the output and the last state."""
    q, k, v, slope, state = (x.cpu().double() for x in (q, k, v, slope, state))
    out, decay = torch.empty_like(v), torch.exp(-slope)[:, None, None]
    for t in range(len(q)):
        state = decay * state + k[t, :, :, None] * v[t, :, None, :]
        out[t] = scale * (q[t, :, None] @ state)[:, 0]
    return out, state


def assert_close(got, exact, dtype):
    assert (got.cpu().double() - exact).norm() <= TOLERANCE[dtype] * exact.norm()


def check_requests(
    target, requests, *, dtype=torch.bfloat16, heads=2, dims=(64, 64), slopes=(0.01, 0.3), slots=8, packed=True,
    spare=0, scale=1.0, narrow_pool=False, layout="plain", index_dtype=torch.int32, sizes=(1, 1, 1, 1),
):  # fmt: skip
    """A request is (tokens, source, destination). `sizes` scales q, k, v and the pool. Slots that are no source
    hold NaN, as does the memory round every input."""
    memory = Memory(Case("kvcache", (), layout=layout, index_dtype=index_dtype), target.device)
    lengths, sources, destinations = ([r[i] for r in requests] for i in range(3))
    bounds = offsets(lengths)
    shape = (bounds[-1] + spare,) if packed else (len(requests), max(lengths, default=0))
    q, k, v = (
        memory.place((torch.randn(*shape, heads, dim) * size).to(dtype))
        for dim, size in zip((dims[0], *dims), sizes, strict=False)
    )
    out = memory.place(torch.full(v.shape, CANARY, dtype=dtype), CANARY)
    before = (torch.randn(slots, heads, *dims) * sizes[3]).to(dtype if narrow_pool else torch.float32)
    before[[slot for slot in range(slots) if slot not in sources]] = math.nan
    pool = memory.place(before, CANARY)
    slope = torch.tensor([slopes[h % len(slopes)] for h in range(heads)], dtype=torch.float32)
    rapt.lightning_attn(
        q, k, v, target.to(slope), pool, memory.indices(sources), memory.indices(destinations),
        cu_seqlens=memory.indices(bounds) if packed else None, scale=scale, out=out, provider=target.provider,
    )  # fmt: skip

    memory.assert_only_written(out, pool)
    others = [slot for slot in range(slots) if slot not in destinations]
    assert oracle.same_bits(pool[others], before[others])
    q, k, v, out = (x.cpu().flatten(0, -3) for x in (q, k, v, out))
    assert (out[bounds[-1] :] == 0).all()
    for b, (length, source, destination) in enumerate(requests):
        rows = slice(bounds[b], bounds[b + 1])
        start = before[source] if source >= 0 else torch.zeros(heads, *dims)
        exact, state = recurrence(q[rows], k[rows], v[rows], slope, start, scale)
        assert_close(out[rows], exact, dtype)
        if destination >= 0:
            assert_close(pool[destination], state, dtype)
            assert length or torch.equal(pool[destination].cpu(), start.to(pool.dtype))
