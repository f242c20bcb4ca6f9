"""Inputs that have broken other attention libraries."""

import math
from concurrent.futures import ThreadPoolExecutor

import oracle
import pytest
import rapt
import torch
from cases import Case, Sequence, check_case

every_dtype = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
short_and_long_queries = pytest.mark.parametrize("q_len", [1, 70])


@every_dtype
@short_and_long_queries
def test_nan_in_unused_slots(target, dtype, q_len):
    q, k, v = (target.randn(2, n, 2, 64, dtype=dtype) for n in (q_len, 3, 3))
    results = []
    for unused in (0.0, math.nan):
        k[0, 1:] = v[0, 1:] = unused
        results.append(
            rapt.flash_attn_with_kvcache(q, k, v, cache_seqlens=target.tensor([1, 3]), provider=target.provider)
        )
    assert results[1].isfinite().all()
    assert oracle.same_bits(*results)


@every_dtype
@short_and_long_queries
def test_one_key_past_a_page(target, dtype, q_len):
    q, k = target.to(torch.zeros(1, q_len, 2, 64, dtype=dtype)), target.randn(2, 16, 2, 64, dtype=dtype)
    out, lse = rapt.flash_attn_with_kvcache(
        q, k, torch.ones_like(k), cache_seqlens=17, block_table=target.tensor([[1, 0]]), return_softmax_lse=True,
        provider=target.provider,
    )  # fmt: skip
    torch.testing.assert_close(out, torch.ones_like(out), rtol=0, atol=2e-7)
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(17)), rtol=0, atol=1e-5)


@every_dtype
@short_and_long_queries
@pytest.mark.parametrize(("q_value", "k_value"), [(64, -64), (64, 64), (30000, -29000), (30000, 29000)])
def test_huge_scores(target, dtype, q_len, q_value, k_value):
    q = target.to(torch.full((1, q_len, 1, 128), q_value, dtype=dtype))
    k = target.to(torch.full((1, 1, 1, 128), k_value, dtype=dtype))
    assert (rapt.flash_attn_with_kvcache(q, k, torch.ones_like(k), provider=target.provider) == 1).all()


@short_and_long_queries
def test_sum_of_values_beyond_fp16(target, q_len):
    q, k = (
        target.to(torch.zeros(1, q_len, 1, 64, dtype=torch.float16)),
        target.randn(1, 4096, 1, 64, dtype=torch.float16),
    )
    assert (rapt.flash_attn_with_kvcache(q, k, torch.full_like(k, 32), provider=target.provider) == 32).all()


def test_cpu_sum_of_millions_of_values():
    """Added one at a time, such values would round to the same side throughout."""
    q = torch.zeros(1, 32, 1, 8, dtype=torch.bfloat16)
    v = torch.full((1, 1, 1, 8), 0.1, dtype=torch.bfloat16).expand(1, 2**22, 1, 8)
    assert (rapt.flash_attn_func(q, v, v) == v[:, :32]).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@short_and_long_queries
@pytest.mark.parametrize("slope", [0.01, 0.3, -0.3, 10])
def test_maximum_that_keeps_moving(target, dtype, q_len, slope):
    q, k, v = (target.randn(1, n, 1, 64, dtype=dtype) for n in (q_len, 700, 700))
    q[..., 0] = 8
    k[0, :, 0, 0] = torch.arange(700) * slope
    oracle.assert_attention(rapt.flash_attn_func(q, k, v, provider=target.provider)[0], q[0], k[0], v[0])


@every_dtype
def test_empty_first_sequence(target, dtype):
    check_case(Case("varlen", (Sequence(0, 0), Sequence(1, 1)), dtype, kv_heads=1, group=3), target)


@every_dtype
@pytest.mark.parametrize("q_len", [2, 300])
def test_more_queries_than_keys(target, dtype, q_len):
    check_case(Case("dense", (Sequence(q_len, 1),), dtype, causal=True), target)


@pytest.mark.parametrize("window", [(1, 1), (8, 0)])
@pytest.mark.parametrize("q_len", [1, 5, 150])
def test_window_without_causal(target, window, q_len):
    check_case(Case("kvcache", (Sequence(q_len, 200), Sequence(q_len, 3)), window=window), target)


@short_and_long_queries
def test_page_beyond_element_2_to_the_31(target, q_len):
    last = 2**31 // (16 * 2 * 64) + 1
    pool = torch.empty(last + 1, 16, 2, 64, dtype=torch.bfloat16, device=target.device)
    k_cache, v_cache = pool[:, :, :1], pool[:, :, 1:]
    q, k, v = (target.randn(1, n, 1, 64) for n in (q_len, 16, 16))
    pool[0] = math.nan
    rapt.write_cache(
        k_cache, v_cache, k[0, :9], v[0, :9], target.to(last * 16 + torch.arange(9)), provider=target.provider
    )
    out = rapt.flash_attn_with_kvcache(
        q,
        k_cache,
        v_cache,
        k[:, 9:],
        v[:, 9:],
        cache_seqlens=9,
        block_table=target.tensor([[last]]),
        provider=target.provider,
    )
    assert oracle.same_bits(k_cache[last], k[0]) and oracle.same_bits(v_cache[last], v[0])
    oracle.assert_attention(out[0], q[0], k[0], v[0])


@pytest.mark.parametrize("long_last", [False, True])
def test_65536_sequences(target, long_last):
    """With q = 0, a row's output is the mean of its values, here exactly its first value plus (length - 1) / 2."""
    count = 65536
    lengths = torch.arange(count) % 4 + 1
    q_lens = torch.ones(count, dtype=torch.int64)
    q_lens[-1] = 100 if long_last else 1
    v = (torch.arange(count)[:, None] % 101 + torch.arange(4)).half()[..., None, None].repeat(1, 1, 1, 8)
    q = torch.zeros(int(q_lens.sum()), 1, 8, dtype=torch.float16)
    out = rapt.flash_attn_varlen_func(
        target.to(q), target.to(v), target.to(v), target.to(torch.cat([torch.tensor([0]), q_lens.cumsum(0)])), None,
        int(q_lens[-1]), 4, seqused_k=target.to(lengths), block_table=target.to(torch.arange(count)[:, None]),
        provider=target.provider,
    )  # fmt: skip
    expected = (torch.arange(count) % 101 + (lengths - 1) / 2).repeat_interleave(q_lens)
    assert (out.cpu() == expected[:, None, None]).all()


@short_and_long_queries
@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("softcap", [0.0, 5.0])
def test_visible_nan_reaches_the_output(target, q_len, name, softcap):
    x = {"q": target.randn(2, q_len, 2, 64), "k": target.randn(2, 1500, 2, 64), "v": target.randn(2, 1500, 2, 64)}
    x[name][0, -1 if name == "q" else 700, 1, 5] = math.nan
    out = rapt.flash_attn_func(**x, causal=True, softcap=softcap, provider=target.provider)
    assert out[0, -1, 1, 5].isnan()
    assert out[1].isfinite().all() and out[0, :, 0].isfinite().all()


def ragged_call(target, lengths):
    q_lens, k_lens = zip(*lengths, strict=True)
    q, k, v = target.randn(sum(q_lens), 8, 128), target.randn(sum(k_lens), 2, 128), target.randn(sum(k_lens), 2, 128)
    cu_q, cu_k = (target.tensor([0, *lens]).cumsum(0) for lens in (q_lens, k_lens))
    return lambda: rapt.flash_attn_varlen_func(
        q, k, v, cu_q, cu_k, max(q_lens), 0, causal=True, provider=target.provider
    )


def test_same_bits_every_time(target):
    on_gpu = target.finds_faults_late and target.provider != "cuda:plain"
    call = ragged_call(target, [(1, 3000), (30, 6000 if on_gpu else 600), (2, 77), (130, 130), *[(700, 900)] * on_gpu])
    first = call().view(torch.int16)
    differences = sum((call().view(torch.int16) != first).sum() for _ in range(1000 if on_gpu else 3))
    assert differences == 0


def test_two_threads(target):
    calls = [ragged_call(target, [(1, 900 + 500 * i), (40, 100)]) for i in range(2)]
    expected = [call() for call in calls]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda call: [call() for _ in range(20)], calls))
    for outs, first in zip(results, expected, strict=True):
        assert all(oracle.same_bits(out, first) for out in outs)


@pytest.mark.parametrize("q_len", [1, 70])
def test_scores_of_minus_infinity_hide_their_keys(target, q_len):
    q, k, v = (target.randn(2, n, 1, 64) for n in (q_len, 900, 900))
    q[..., 0], k[0, ..., 0], k[1, :700, :, 0] = 1, -math.inf, -math.inf
    out, lse = rapt.flash_attn_func(q, k, v, return_softmax_lse=True, provider=target.provider)
    oracle.assert_attention(out[1], q[1], k[1, 700:], v[1, 700:])
    if target.is_complete:
        assert (out[0] == 0).all() and (lse[0] == -math.inf).all()
    else:
        assert ((out[0] == 0).all() and lse[0].isinf().all()) or out[0].isnan().all()


@pytest.mark.parametrize("q_len", [1, 70])
def test_a_descale_of_zero(target, q_len):
    q, (k, v) = target.randn(1, q_len, 1, 64), target.randn(2, 1, 90, 1, 64, dtype=torch.float8_e4m3fn)
    zero, options = target.tensor(0, torch.float32), {"provider": target.provider}
    oracle.assert_attention(
        rapt.flash_attn_func(q, k, v, k_descale=zero, **options)[0], q[0], 0 * k[0].float(), v[0].float()
    )
    assert (rapt.flash_attn_func(q, k, v, v_descale=zero, **options) == 0).all()
    new = target.to(torch.tensor([2.0, -3, 0, 1]).repeat(1, 1, 16).bfloat16())
    rapt.write_cache(k, v, new, new, target.tensor([0]), k_descale=zero, **options)
    torch.testing.assert_close(k[0, 0, 0, :3].cpu().float(), torch.tensor([448, -448, math.nan]), equal_nan=True)


@pytest.mark.parametrize("q_len", [1, 70])
@pytest.mark.parametrize("keys", [2**18, 2**21])
def test_sums_over_very_many_keys(here, q_len, keys):
    """Equal values make every truncation count in one direction."""
    q, k = here.randn(1, q_len, 1, 16, dtype=torch.float16), here.randn(1, keys, 1, 16, dtype=torch.float16)
    out = rapt.flash_attn_func(q, k, torch.ones_like(k[:, :1]).expand_as(k), batch_invariant=True)
    assert (out - 1).abs().max() <= 2e-3 + 0.01 * (keys - 2**18) / 1e6
