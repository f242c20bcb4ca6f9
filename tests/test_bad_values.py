"""A bad value inside a tensor: refused on the CPU; NaN rows and a fault on a GPU."""

import re

import oracle
import pytest
import rapt
import torch
from cases import CANARY, Case, Memory

pytestmark = pytest.mark.parametrize("q_len", [1, 70])


def expect_fault(target, function, good, changes, message, others_survive=True):
    """Runs `good` with `changes`, which spoil sequence 1 of 3, then `good` itself."""
    memory = Memory(Case("kvcache", ()), target.device)
    placed = {name: memory.place(good[name], CANARY) for name in ("k_cache", "v_cache") if name in good}
    out = memory.place(torch.full_like(good["q"], CANARY), CANARY)
    bad = {**good, **placed, **{name: target.to(x) for name, x in changes.items()}}
    if not target.finds_faults_late:
        with pytest.raises(ValueError, match=re.escape(message)):
            function(**bad, out=out, provider=target.provider)
        memory.assert_only_written()
    else:
        function(**bad, out=out, provider=target.provider)
        with pytest.raises(ValueError, match=re.escape(message)):
            rapt.check()
        rapt.check()
        memory.assert_only_written(out, *placed.values())

    original = {name: good[name].clone() for name in placed}
    expected = function(**good, provider=target.provider)
    assert expected.isfinite().all()
    if target.finds_faults_late and others_survive:
        out, expected = (x.view(3, -1, *x.shape[-2:]) for x in (out, expected))
        assert out[1, -1].isnan().all()
        torch.testing.assert_close(out[0::2], expected[0::2], rtol=0, atol=0.02)
        for name, cache in placed.items():
            assert ((cache == original[name]) | (cache == good[name])).all(), "a write went through the bad value"


def kvcache_call(target, q_len, paged):
    """Three sequences with room for 32 keys each, and an append."""
    shape = (6, 16, 2, 64) if paged else (3, 32, 2, 64)
    call = {
        "q": target.randn(3, q_len, 4, 64), "k_cache": target.randn(*shape), "v_cache": target.randn(*shape),
        "k": target.randn(3, 1, 2, 64), "v": target.randn(3, 1, 2, 64), "cache_seqlens": target.tensor([5, 20, 31]),
    }  # fmt: skip
    if paged:
        call["block_table"] = target.tensor([[0, 1], [2, 3], [4, 5]])
    return call


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("cache_seqlens", [5, 32, 31], "cache_seqlens: sequence 1 appends past the cache's capacity, to length 33"),
        ("cache_seqlens", [5, 2**32 + 20, 31], f"cache_seqlens: sequence 1 has length {2**32 + 20}, expected 0 to 32"),
        ("cache_seqlens", [5, 2**63 - 1, 31], "cache_seqlens: sequence 1 has length"),
        ("cache_batch_idx", [0, 3, 2], "cache_batch_idx: sequence 1 has row 3, expected 0 to 2"),
        ("cache_batch_idx", [0, -1, 2], "cache_batch_idx: sequence 1 has row -1"),
        ("cache_leftpad", [0, 22, 0], "cache_leftpad: sequence 1 has padding 22, expected 0 to 21"),
        ("cache_leftpad", [0, -4, 0], "cache_leftpad: sequence 1 has padding -4"),
    ],
)
def test_lengths_and_rows(target, q_len, paged, name, values, message):
    call = kvcache_call(target, q_len, paged)
    expect_fault(target, rapt.flash_attn_with_kvcache, call, {name: torch.tensor(values)}, message)


@pytest.mark.parametrize("page", [6, -1, 2**32 + 3])
@pytest.mark.parametrize("column", [0, 1])
def test_page_outside_the_pool(target, q_len, page, column):
    call = kvcache_call(target, q_len, paged=True)
    table = call["block_table"].long()
    table[1, column] = page
    message = f"block_table: sequence 1 has page id {page}, expected 0 to 5"
    expect_fault(target, rapt.flash_attn_with_kvcache, call, {"block_table": table}, message)


@pytest.mark.parametrize("tile", range(3))
def test_page_outside_a_small_cache(own, q_len, tile):
    """In each tile of 128 keys, since two blocks of a prompt load those in turn."""
    q, cache = own.randn(3, q_len, 16, 128), rapt.allocate_cache(72, 16, 1, 128, "int4", like=own.randn(1))
    k, v = own.randn(2, 72 * 16, 1, 128)
    rapt.write_cache(k=k, v=v, slots=own.to(torch.arange(72 * 16)), **cache, provider=own.provider)
    table = own.to(torch.arange(72).view(3, 24))
    call = cache | {"cache_seqlens": 384, "block_table": table, "provider": own.provider}
    expected = rapt.flash_attn_with_kvcache(q, **call)
    table[1, 8 * tile + 3] = 72
    out = torch.zeros_like(expected)
    with pytest.raises(ValueError, match="block_table: sequence 1 has page id 72"):
        rapt.flash_attn_with_kvcache(q, **call, out=out)
        rapt.check()
    if own.finds_faults_late:
        assert out[1].isnan().all() and oracle.same_bits(out[0::2], expected[0::2])


def test_rotary_position(target, q_len):
    call = kvcache_call(target, q_len, paged=False)
    call.update(cache_seqlens=target.tensor([5, 20, 7]), rotary_cos=target.randn(21, 8), rotary_sin=target.randn(21, 8))
    short = {name: call[name][:20] for name in ("rotary_cos", "rotary_sin")}
    message = "rotary_cos: sequence 1 needs position 20, expected 0 to 19"
    expect_fault(target, rapt.flash_attn_with_kvcache, call, short, message)


def varlen_call(target, q_len):
    return {
        "q": target.randn(3 * q_len, 4, 64), "k": target.randn(90, 2, 64), "v": target.randn(90, 2, 64),
        "cu_seqlens_q": target.tensor([0, q_len, 2 * q_len, 3 * q_len]), "cu_seqlens_k": target.tensor([0, 30, 60, 90]),
        "max_seqlen_q": q_len, "max_seqlen_k": 30,
    }  # fmt: skip


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("value", [-5, 0, 10**6, 2**40])
def test_offsets_out_of_order(target, q_len, name, value):
    call = varlen_call(target, q_len)
    offsets = call[name].long()
    offsets[2] = value
    changes = {name: offsets, "max_seqlen_q": 1000}
    expect_fault(target, rapt.flash_attn_varlen_func, call, changes, f"has offset {value}", others_survive=False)


def test_used_keys_beyond_the_sequence(target, q_len):
    message = "seqused_k: sequence 1 has length 31, expected 0 to 30"
    changes = {"seqused_k": torch.tensor([30, 31, 30])}
    expect_fault(target, rapt.flash_attn_varlen_func, varlen_call(target, q_len), changes, message)


def test_query_longer_than_its_stated_maximum(target, q_len):
    call = varlen_call(target, q_len)
    changes = {"cu_seqlens_q": torch.tensor([0, 0, 2 * q_len, 3 * q_len])}
    message = f"max_seqlen_q: sequence 1 has query length {2 * q_len}, expected 0 to {q_len}"
    expect_fault(target, rapt.flash_attn_varlen_func, call, changes, message, others_survive=False)
    if target.finds_faults_late:
        out = rapt.flash_attn_varlen_func(
            **{**call, "cu_seqlens_q": target.to(changes["cu_seqlens_q"])}, provider=target.provider
        )
        with pytest.raises(ValueError, match="max_seqlen_q"):
            rapt.check()
        assert out[: 2 * q_len].isnan().all() and out[2 * q_len :].isfinite().all()


def test_fault_warns_at_the_next_call_without_failing_it(gpu, q_len):
    call = kvcache_call(gpu, q_len, paged=False)
    expected = rapt.flash_attn_with_kvcache(**call, provider=gpu.provider)
    rapt.flash_attn_with_kvcache(**{**call, "cache_seqlens": gpu.tensor([5, 99, 31])}, provider=gpu.provider)
    torch.cuda.synchronize()
    with pytest.warns(RuntimeWarning, match="cache_seqlens: sequence 1 has length 99"):
        assert oracle.same_bits(rapt.flash_attn_with_kvcache(**call, provider=gpu.provider), expected)
    with pytest.raises(ValueError, match="length 99"):
        rapt.check(call["q"].device, wait=False)
