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


FORMATS = {"auto": None, "fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def stored(x, scale, name):
    if name == "auto":
        return x
    limit = torch.finfo(FORMATS[name]).max
    return (x.float() / scale.reshape(-1, 1)).clamp(-limit, limit).to(FORMATS[name]).view(torch.uint8)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("is_flash", [False, True])
def test_caching(device, name, dtype, is_flash):
    """Magnitudes run from under FP8's least to over its greatest. The last token is padding."""
    k, v = (torch.randn(2, 6, 2, 32, device=device) * torch.logspace(-7, 4.3, 32, device=device)).to(dtype)
    slots = torch.tensor([9, -1, 0, 4, 11], device=device)
    scales = torch.tensor([[0.5, 4.0], [0.125, 1.0]] if is_flash else [0.5, 0.125], device=device)
    wanted = torch.full((2, 12, 2, 32), 3, dtype=dtype if name == "auto" else torch.uint8, device=device)
    k_cache, v_cache = wanted.clone().unflatten(1, (3, 4))
    for cache, x, scale in zip(wanted, (k, v), scales, strict=True):
        cache[slots[slots >= 0]] = stored(x, scale, name)[:5][slots >= 0]
    if is_flash:
        infini.reshape_and_cache_flash(k, v, slots, *scales, name, k_cache, v_cache)
    else:
        k_cache = k_cache.unflatten(3, (4, 8)).permute(0, 2, 3, 1, 4).contiguous()
        v_cache = v_cache.permute(0, 2, 3, 1).contiguous()
        infini.reshape_and_cache(k, v, k_cache, v_cache, slots, *scales, name)
        k_cache, v_cache = k_cache.permute(0, 3, 1, 2, 4).flatten(3), v_cache.permute(0, 3, 1, 2)
    assert torch.equal(torch.stack((k_cache, v_cache)).flatten(1, 2), wanted)


def test_caching_refuses_before_it_writes():
    x, one, slots = torch.ones(1, 2, 8), torch.ones(()), torch.tensor([0])
    k_cache, v_cache = torch.zeros(1, 2, 2, 3, 4), torch.zeros(1, 2, 8, 3)
    for error, words, arguments in (
        (ValueError, "value_cache is not", (v_cache.mT, slots, one, one, "auto")),
        (TypeError, "since kv_cache_dtype is 'auto'", (v_cache.half(), slots, one, one, "auto")),
        (TypeError, "expected torch.uint8 or", (v_cache, slots, one, one, "fp8")),
        (ValueError, "kv_cache_dtype is 'int8'", (v_cache, slots, one, one, "int8")),
        (ValueError, "expected one number", (v_cache, slots, torch.ones(2), one, "fp8")),
        (ValueError, "slots", (v_cache, slots + 3, one, one, "auto")),
    ):
        with pytest.raises(error, match=words):
            infini.reshape_and_cache(x, x, k_cache, *arguments)
    assert not k_cache.any() and not v_cache.any()


def test_classes(device):
    for operator in (infini.FlashAttnVarlenFunc, infini.FlashAttnWithKvcache, infini.ReshapeAndCacheFlash):
        assert 0 in operator.active_implementation_indices({"cuda": "nvidia"}.get(device, device))
        assert operator.active_implementation_indices("abacus") == []
    q, k = torch.randn(2, 1, 3, 2, 8, device=device)
    out = torch.empty_like(q)
    for slot in infini.FlashAttnWithKvcache.active_implementation_indices(device):
        infini.FlashAttnWithKvcache(q, k, k, out)(q, k, k, out.zero_(), implementation_index=slot)
        oracle.assert_attention(out[0], q[0], k[0], k[0])
