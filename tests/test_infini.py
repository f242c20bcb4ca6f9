"""InfiniOps' forms of the operators."""

import math

import oracle
import pytest
import rapt
import torch
from conftest import needs_gpu
from rapt.compat import infini


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.mark.parametrize("slot", [None, 0, 8])
def test_kvcache(device, slot):
    q, new = torch.randn(2, 3, 4, 8, device=device), torch.randn(2, 1, 2, 8, device=device)
    k, v = torch.randn(2, 2, 9, 2, 8, device=device)
    out, lse = torch.empty_like(q), torch.empty(2, 4, 3, device=device)
    assert infini.flash_attn_with_kvcache(q, k, v, out, implementation_index=slot) is None
    oracle.assert_attention(out[1], q[1], k[1], v[1])
    infini.flash_attn_with_kvcache(
        q, k, v, new, new, None, None, 1, None, None, None, None, 0.5, True, [-1, -1], 0.0, True, 0, True, out, lse,
        stream=0, implementation_index=slot,
    )  # fmt: skip
    assert torch.equal(k[:, 1], new[:, 0])
    oracle.assert_attention(out[1], q[1], k[1, :2], v[1, :2], scale=0.5, causal=True)
    assert (lse[..., 0] == math.inf).all() and lse[..., 1:].isfinite().all()


def test_varlen(device):
    x, offsets = torch.randn(5, 2, 8, device=device), torch.tensor([0, 2, 5], device=device)
    out, lse, slopes = torch.empty_like(x), torch.empty(2, 5, device=device), torch.rand(2, device=device)
    infini.flash_attn_varlen_func(x, x, x, offsets, offsets, 3, 3, out=out)
    oracle.assert_attention(out[2:], x[2:], x[2:], x[2:])
    full = (x, x, x, offsets, offsets, slopes, None, 3, 3, 0.0, None, True, (1, 0), 2.0, False, True, out, lse)
    infini.flash_attn_varlen_func(*full, x.new_empty(0))
    oracle.assert_attention(out[2:], x[2:], x[2:], x[2:], window=(1, 0), softcap=2.0, slopes=slopes)
    with pytest.raises(ValueError, match="s_dmask has shape"):
        infini.flash_attn_varlen_func(*full, x)
    with pytest.raises(TypeError, match="18 arguments are given, expected"):
        infini.flash_attn_varlen_func(*full)


def test_lightning(device):
    x, pool = torch.randn(1, 3, 2, 4, device=device), torch.randn(2, 2, 4, 4, device=device)
    rest = (torch.rand(2, device=device), pool, torch.tensor([0], device=device), torch.tensor([1], device=device))
    out = torch.empty_like(x)
    infini.lightning_attention_infinilm(x, x, x, *rest, out)
    assert torch.equal(out, rapt.lightning_attn(x, x, x, *rest))
