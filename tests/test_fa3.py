"""flash-attn 3's interface."""

import json
import math

import oracle
import pytest
import torch
from conftest import Target, needs_gpu
from rapt import fa3


def test_dense_and_packed_forms(here):
    qkv = here.randn(2, 40, 8, 64)
    q, k, v = qkv.split([4, 2, 2], 2)
    ones = here.tensor([[1.0, 1.0]] * 2, torch.float32)
    out, lse = fa3.flash_attn_func(
        q, k, v, 0.2, True, None, ones, 2 * ones, ones, (9, 0), 16, 3.0, 4, True, True, 8, True
    )
    oracle.assert_attention(out[1], q[1], k[1], v[1], scale=0.2, window=(9, 0), chunk=16, softcap=3.0)
    assert lse.shape == (2, 4, 40)
    oracle.assert_attention(fa3.flash_attn_qkvpacked_func(qkv, num_heads_q=4)[1], q[1], k[1], v[1])
    oracle.assert_attention(fa3.flash_attn_qkvpacked_func(torch.stack([v, k, v], 2))[1], v[1], k[1], v[1])
    bounds = here.tensor([0, 10, 40])
    out = fa3.flash_attn_varlen_func(q[0], k[0], v[0], bounds, bounds, 30, 30, None, here.tensor([10, 7]), causal=True)
    oracle.assert_attention(out[10:], q[0, 10:], k[0, 10:17], v[0, 10:17], causal=True)
    out = fa3.flash_attn_varlen_func(q[0], k[0], v[0], bounds, bounds, 30, 30, here.tensor([4, 20]), causal=True)
    oracle.assert_attention(out[10:30], q[0, 10:30], k[0, 10:], v[0, 10:], causal=True)
    assert not out[4:10].any() and not out[30:].any()


def test_engine_step_with_qv(here):
    q, qv, new = here.randn(4, 16, 64), here.randn(4, 16, 512), here.randn(4, 1, 576)
    pool, lengths, bounds = here.randn(2, 64, 1, 576), here.tensor([9, 50]), here.tensor([0, 1, 4])
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q, pool[..., 512:], pool[..., :512], new[..., 512:], new[..., :512], qv, cache_seqlens=lengths,
        page_table=here.tensor([[1], [0]]), cu_seqlens_q=bounds, cu_seqlens_k_new=bounds, max_seqlen_q=3, causal=True,
        scheduler_metadata=fa3.get_scheduler_metadata(2, 3, 64, 16, 1, 64, lengths), return_softmax_lse=True,
    )  # fmt: skip
    assert torch.equal(pool[0, 50:53], new[1:]) and lse.shape == (16, 4)
    oracle.assert_attention(out[1:], torch.cat([qv, q], -1)[1:], pool[0, :53], pool[0, :53, :, :512], causal=True)


def test_qv_over_caches_that_lie_apart(here):
    q, qv, k, v = (here.randn(2, n, heads, dim) for n, heads in ((5, 4), (90, 2)) for dim in (64, 256))
    out = fa3.flash_attn_func(q, k, v, qv=qv, causal=True)
    oracle.assert_attention(out[1], torch.cat([q, qv], -1)[1], torch.cat([k, v], -1)[1], v[1], causal=True)


def test_queries_in_fp8(here):
    q, k, v = (here.randn(2, 150, 2, 128).to(torch.float8_e4m3fn) for _ in range(3))
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), here.to(0.5 + torch.rand(3, 2, 2)), strict=True))
    out = fa3.flash_attn_func(q, k, v, causal=True, **descales)
    exact = [x[1].double() * by[1, :, None] for x, by in zip((q, k, v), descales.values(), strict=True)]
    assert out.dtype == torch.bfloat16
    oracle.assert_within_fp8(out[1], oracle.attend(*exact, causal=True)[0])


def test_combine(here):
    parts, lses = here.randn(3, 2, 5, 4, 24, dtype=torch.float32), here.randn(3, 2, 5, 4, dtype=torch.float32)
    lses[1, 0] = -math.inf
    out, lse = fa3.flash_attn_combine(parts, lses, out_dtype=torch.float16)
    torch.testing.assert_close(out, (parts * lses.softmax(0)[..., None]).sum(0).half())
    torch.testing.assert_close(lse, lses.logsumexp(0))


X, ONE = torch.zeros(1, 2, 1, 8, dtype=torch.float16), torch.tensor([1])
FP8 = X.to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fa3.flash_attn_func(X, FP8, FP8, q_descale=torch.ones(1, 1)), "q_descale is given"),
        (lambda: fa3.flash_attn_with_kvcache(X, X, X, rotary_cos=X, rotary_seqlens=ONE), "rotary_seqlens is given"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(NotImplementedError, match=message):
        call()


@needs_gpu
def test_sm_margin_leaves_multiprocessors_free(tmp_path):
    x, margin = Target("cuda", "cuda").randn(1, 4000, 1, 64), 10
    on_hopper = torch.cuda.get_device_capability() == (9, 0)
    with torch.profiler.profile() as profile:
        for q in (x[:, :1], x)[: 1 + on_hopper]:
            oracle.assert_attention(fa3.flash_attn_func(q, x, x, sm_margin=margin)[0, :1], q[0, :1], x[0], x[0])
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    grids = [event["args"]["grid"][0] for event in events if event.get("cat") == "kernel" and "rapt_" in event["name"]]
    assert grids == [torch.cuda.get_device_properties().multi_processor_count - margin] * (2 + on_hopper)
