import math

import oracle
import pytest
import rapt
import torch
from cases import CANARY, Case, Memory

every_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])


@every_dtype
@pytest.mark.parametrize("packed", [False, True])
def test_merged_halves_equal_the_whole(target, dtype, packed):
    q, k, v = (target.randn(2, n, 3, 40, dtype=dtype) for n in (9, 100, 100))
    parts = []
    for keys in (slice(0, 37), slice(37, 100)):
        out, lse = rapt.flash_attn_func(q, k[:, keys], v[:, keys], return_softmax_lse=True, provider=target.provider)
        parts += [out[1], lse[1]] if packed else [out, lse]
    out, lse = rapt.merge_states(*parts, provider=target.provider)
    out, lse = (out, lse) if packed else (out[1], lse[1])
    oracle.assert_attention(out, q[1], k[1], v[1])
    torch.testing.assert_close(lse.cpu().double().T, oracle.attend(q[1], k[1], v[1])[1], rtol=0, atol=1e-3)


def test_merge_of_empty_distant_and_nan_parts(target):
    inf, nan = math.inf, math.nan
    rows = [  # out_a, lse_a, out_b, lse_b, out, lse
        (nan, -inf, 2, 0.5, 2, 0.5),
        (nan, inf, 2, -500, 2, -500),
        (3, 500, nan, inf, 3, 500),
        (nan, inf, nan, -inf, 0, -inf),
        (3, 1000, 2, -1000, 3, 1000),
        (3, 1000, 2, 1000, 2.5, 1000 + math.log(2)),
        (3, nan, 2, 0, nan, nan),
        (3, -inf, 2, nan, nan, nan),
    ]
    columns = [c[None] if i % 2 else c[:, None, None] for i, c in enumerate(target.tensor(rows, torch.float32).T)]
    result = rapt.merge_states(*columns[:4], provider=target.provider)
    torch.testing.assert_close(result, tuple(columns[4:]), equal_nan=True)


@every_dtype
@pytest.mark.parametrize("layout", ["plain", "head_major", "interleaved", "unaligned"])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_write_by_slot(target, dtype, layout, index_dtype):
    memory = Memory(Case("kvcache", (), layout=layout, index_dtype=index_dtype), target.device)
    expected = [torch.randn(4, 5, 3, dim).to(dtype) for dim in (72, 21)]
    caches = [memory.place(x, CANARY) for x in expected]
    new = [memory.place(torch.randn(4, 3, dim).to(dtype)) for dim in (72, 21)]
    rapt.write_cache(*caches, *new, memory.indices([19, -1, 0, 7]), provider=target.provider)
    for cache, before, rows in zip(caches, expected, new, strict=True):
        before.flatten(0, 1)[[19, 0, 7]] = rows[[0, 2, 3]].cpu()
        assert oracle.same_bits(cache, before)
    memory.assert_only_written(*caches)


@pytest.mark.parametrize("slot", [20, -2, 2**32])
def test_slot_out_of_range(target, slot):
    memory = Memory(Case("kvcache", ()), target.device)
    caches = [memory.place(torch.zeros(4, 5, 1, 8), CANARY) for _ in range(2)]
    new = target.to(torch.ones(2, 1, 8))
    with pytest.raises(ValueError, match=f"slots: token 1 has slot {slot}, expected -1 to 19"):
        rapt.write_cache(*caches, new, new, target.tensor([3, slot], torch.int64), provider=target.provider)
        rapt.check()
    assert caches[0].sum() == (8 if target.finds_faults_late else 0)
    memory.assert_only_written(*caches)
