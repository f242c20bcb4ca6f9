"""Caches of 4 and 8 bits, where a random case would seldom get to."""

import math

import numpy as np
import oracle
import pytest
import rapt
import torch
from small_formats import E8M0, FORMATS, FP4, FP8, NORM_ERRORS, check_round_trip, empty_cache

SCALED = ("int8", "k8v4", "int4", "nvfp4")
every_format = pytest.mark.parametrize("name", FORMATS)
every_allocation = pytest.mark.parametrize("format", SCALED)


def filled(target, format, k, v, page=16):
    """A cache whose first slots hold k and v."""
    cache = rapt.allocate_cache(-(-len(k) // page), page, *k.shape[1:], format, value_size=v.shape[-1], like=k)
    rapt.write_cache(k=k, v=v, slots=target.to(torch.arange(len(k))), **cache, provider=target.provider)
    return cache


def read(target, cache, count):
    return rapt.read_cache(slots=target.to(torch.arange(count)), dtype=torch.float32, **cache, provider=target.provider)


def as_bytes(x):
    return x.cpu().view(torch.uint8) if x.itemsize == 1 else x.cpu().contiguous().view(torch.uint8)


# Version 1 of the stored format: a token's codes and scales, and the 16 channels that they read as. Never change these.
VERSION_1 = {
    "int8": ("7f8100012040c0fe0a141e28f6ece2d8", "0000003e", [
        0.96875, 4.96875, 5.03125, -8.90625, 5.34375, 9.59375, 7.59375, 7.03125,
        0.96875, 4.96875, 5.03125, -8.90625, 7.15625, -12.09375, -2.59375, -7.03125,
    ]),
    "int4": ("f00f871e2d3c4b69", "00000040", [
        0, 21, 0, 19, 0, -1, 0, -9, 0, -9, 0, 25, 0, 11, 0, 7,
    ]),
    "nvfp4": ("1032547698badcfe", "3c", [
        0, 0.75, 1.5, 2.25, 3, 4.5, 6, 9, -0, -0.75, -1.5, -2.25, -3, -4.5, -6, -9,
    ]),
    "mxfp4": ("1032547698badcfe", "7e81", [
        0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, -0, -2, -4, -6, -8, -12, -16, -24,
    ]),
    "mxfp8": ("0001083840777e80b8fe3c4a55c9d3e1", "80", [
        0, 0.00390625, 0.03125, 2, 4, 480, 896, -0, -2, -896, 3, 10, 26, -9, -22, -72,
    ]),
}  # fmt: skip


@pytest.mark.parametrize("name", VERSION_1)
def test_version_1_reads_as_it_was_stored(own, name):
    codes, scales, channels = VERSION_1[name]
    codes, scales = (torch.tensor([[[[*bytes.fromhex(x)]]]], dtype=torch.uint8) for x in (codes, scales))
    codes, scales = own.to(codes).view(FORMATS[name].dtype), own.to(scales).view(FORMATS[name].scale_type)
    k, v = read(own, {"k_cache": codes, "v_cache": codes, "k_scales": scales, "v_scales": scales}, 1)
    assert k.flatten().tolist() == v.flatten().tolist() == channels


@every_format
@pytest.mark.parametrize(
    ("dim", "groups", "dtype"),
    [(96, 3, torch.bfloat16), (128, 1, torch.float16), (576, 9, torch.float32), (16, 1, torch.bfloat16)],
)
def test_round_trip(own, name, dim, groups, dtype):
    check_round_trip(name, own, dim, groups, dtype)


@pytest.mark.parametrize("dim", [64, 80, 128, 256])
def test_int4_is_close_and_does_not_shrink(own, dim):
    x = own.randn(2048, 1, dim, dtype=torch.float32)
    k, _ = read(own, filled(own, "int4", x, x), len(x))
    assert (k - x).norm() <= 0.106 * x.norm()
    torch.testing.assert_close((k * x).sum(-1), (x * x).sum(-1), rtol=1e-3, atol=0)


@every_allocation
def test_a_tokens_bytes_depend_on_it_alone(own, format):
    """Written among others, alone, or by an append."""
    k, v = own.randn(2, 40, 2, 128) * own.to(10 ** torch.linspace(-2, 2, 40)[:, None, None]).bfloat16()
    together = filled(own, format, k, v, page=1)
    for token in (0, 17, 39):
        alone = filled(own, format, k[token : token + 1], v[token : token + 1], page=1)
        assert all(torch.equal(as_bytes(alone[name][0]), as_bytes(x[token])) for name, x in together.items())
    appended = rapt.allocate_cache(40, 1, 2, 128, format, like=k)
    table = own.tensor([[*range(40)]])
    rapt.flash_attn_with_kvcache(
        k[None], k=k[None], v=v[None], cache_seqlens=0, block_table=table, **appended, provider=own.provider
    )
    assert all(torch.equal(as_bytes(appended[name]), as_bytes(x)) for name, x in together.items())


@every_format
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("side", "kv")
@pytest.mark.parametrize("q_len", [1, 140])
def test_what_is_not_finite_reaches_the_output(own, name, value, side, q_len):
    cache = empty_cache(name, own, (1, 140, 2, 128), {"nvfp4": 8, "mxfp4": 4}.get(name, 1))
    new = {"k": own.randn(140, 2, 128), "v": own.randn(140, 2, 128)}
    new[side][0, 1, 5] = value
    rapt.write_cache(slots=own.to(torch.arange(140)), **new, **cache, provider=own.provider)
    scales = cache[f"{side}_scales"].cpu().float()
    assert scales[0, 0, 1, 0].isnan() and scales.isnan().sum() == 1
    out = rapt.flash_attn_with_kvcache(own.randn(1, q_len, 2, 128), causal=True, **cache, provider=own.provider)
    assert out[0, :, 1, 5].isnan().all() and out[0, :, 0].isfinite().all()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_the_same_in_fp8_under_fp32_queries(target, value):
    x = target.randn(1, 3, 1, 32, dtype=torch.float32)
    cache = rapt.allocate_cache(1, 3, 1, 32, "fp8", like=x) | {"v_scales": x.new_ones(1, 3, 1, 2)}
    v = x.clone()
    v[0, 2, 0, 20] = value
    out = rapt.flash_attn_with_kvcache(x, k=x, v=v, cache_seqlens=0, **cache, provider=target.provider)
    assert cache["v_scales"].isnan().flatten().tolist() == [False] * 5 + [True]
    assert out[..., 20].isnan().all() and out[..., :16].isfinite().all()


@every_allocation
@pytest.mark.parametrize(("dim", "value_size"), [(64, 64), (192, 128)])
def test_an_allocated_cache(own, format, dim, value_size):
    k, v, q = own.randn(75, 2, dim), own.randn(75, 2, value_size), own.randn(1, 3, 8, dim)
    cache = filled(own, format, k, v)
    out = rapt.flash_attn_with_kvcache(
        q, cache_seqlens=75, block_table=own.tensor([[*range(5)]]), causal=True, **cache, provider=own.provider
    )
    stored = [x.cpu() for x in read(own, cache, 80)]
    exact, _ = oracle.attend(q[0].cpu(), *(x[:75] for x in stored), causal=True)
    assert (out[0].cpu() - exact).norm() <= NORM_ERRORS[torch.bfloat16] * exact.norm()
    for x, given, name in zip(stored, (k.cpu(), v.cpu()), ("k_cache", "v_cache"), strict=True):
        assert (x[:75] - given).norm() <= (0.01 if cache[name].dtype == torch.int8 else 0.11) * given.float().norm()
        assert not x[75:].any()


@pytest.mark.parametrize(
    ("format", "size"), [("auto", 512), ("fp8", 256), ("int8", 264), ("k8v4", 200), ("int4", 136), ("nvfp4", 144)]
)
def test_bytes_of_a_token(format, size):
    cache = rapt.allocate_cache(3, 16, 2, 128, format, like=torch.ones((), dtype=torch.float16))
    assert sum(x.untyped_storage().nbytes() for x in cache.values()) == 3 * 16 * 2 * size
    assert all(x.shape[:3] == (3, 16, 2) for x in cache.values())


def test_integers_in_numpy():
    k = np.random.default_rng(0).standard_normal((5, 2, 32), np.float32)
    cache = rapt.allocate_cache(2, 4, 2, 32, "k8v4", like=k)
    rapt.write_cache(k=k, v=k, slots=np.arange(5), **cache)
    got = rapt.read_cache(slots=np.arange(5), dtype=np.float32, **cache)
    assert np.abs(got[0] - k).max() < 0.03 and 0.03 < np.abs(got[1] - k).max() < 0.6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, FP8])
def test_a_cache_without_scales_reads_back(own, dtype):
    k, v = own.randn(2, 6, 2, 24).to(FP8).bfloat16()
    cache = {name: own.to(torch.zeros(2, 4, 2, 24).to(dtype)) for name in ("k_cache", "v_cache")}
    cache |= {"k_descale": own.tensor([0.5, 0.25], torch.float32)} if dtype == FP8 else {}
    k, v = (x.to(torch.bfloat16 if dtype == FP8 else dtype) for x in (k, v))
    rapt.write_cache(k=k, v=v, slots=own.to(torch.arange(6)), **cache, provider=own.provider)
    got = read(own, cache, 6)
    assert torch.equal(got[0], k.float()) and torch.equal(got[1], v.float())


@every_allocation
def test_copy_slots_moves_the_scales(own, format):
    cache = filled(own, format, *own.randn(2, 32, 2, 64))
    expected = {name: as_bytes(x).flatten(0, 1).clone() for name, x in cache.items()}
    sources, destinations = torch.tensor([3, 17, -1, 31]), torch.tensor([17, 3, 5, 0])
    rapt.copy_slots(sources=own.to(sources), destinations=own.to(destinations), **cache, provider=own.provider)
    for name, x in expected.items():
        x[[17, 3, 0]] = x[[3, 17, 31]]
        assert torch.equal(as_bytes(cache[name]).flatten(0, 1), x)


def int4_cache(**changes):
    return rapt.allocate_cache(1, 4, 2, 32, "int4", like=torch.ones(())) | changes


def zeros(last, dtype):
    return torch.zeros(1, 4, 2, last * dtype.itemsize, dtype=torch.uint8).view(dtype)


FP8_AS_BYTES = {"k_cache": zeros(32, torch.uint8), "v_cache": zeros(32, torch.uint8)}
FP8_HINT = "view it as float8_e4m3fn"
REFUSALS = [
    ({"k_scales": None}, f"k_scales is absent, expected it for a cache of uint8.*{FP8_HINT}"),
    ({"v_cache": zeros(32, torch.int8), "v_scales": None}, "v_scales is absent"),
    ({"k_cache": zeros(16, FP4), "k_scales": None}, "k_scales is absent"),
    (FP8_AS_BYTES | {"k_scales": None, "v_scales": None}, FP8_HINT),
    (FP8_AS_BYTES, FP8_HINT),
    ({"k_scales": zeros(1, E8M0)}, "k_scales is float8_e8m0fnu, expected a tensor of float32"),
    ({"k_cache": zeros(16, FP4)}, "k_scales is float32, expected a tensor of float8_e4m3fn or float8_e8m0fnu"),
    ({"v_scales": zeros(3, torch.float32)}, "v_scales has 3 groups"),
    ({"v_scales": torch.ones(1, 3, 2, 1)}, "v_scales has shape"),
    ({"k_descale": torch.ones(2)}, "k_descale"),
    ({"k_cache": zeros(32, E8M0)}, "k_cache is float8_e8m0fnu"),
]  # fmt: skip


@pytest.mark.parametrize(("changes", "message"), REFUSALS)
def test_a_cache_that_does_not_fit_is_refused_by_name(changes, message):
    x, cache = torch.ones(1, 2, 32), int4_cache(**changes)
    with pytest.raises((TypeError, ValueError), match=message):
        rapt.flash_attn_with_kvcache(x[None], k=x[None], v=x[None], cache_seqlens=0, **cache)
    with pytest.raises((TypeError, ValueError), match=message):
        rapt.write_cache(k=x, v=x, slots=torch.tensor([0]), **cache)
    assert not any(as_bytes(cache[name]).any() for name in ("k_cache", "v_cache"))


def test_integers_need_heads_that_can_be_rotated():
    cache = int4_cache(k_cache=zeros(40, torch.int8), v_cache=zeros(20, torch.uint8))
    with pytest.raises(ValueError, match="head sizes are 40 and 40, expected multiples of 16"):
        rapt.flash_attn_with_kvcache(torch.ones(1, 1, 2, 40), **cache)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 4, 2, 32, "int2"), "format is 'int2', expected one of auto, fp8, int8"),
        ((1, 0, 2, 32, "int8"), "page_size is 0"),
        ((1, 4, 2, 40, "int4"), "head_size is 40, expected a multiple of 16"),
        ((1, 4, 2, 4096, "auto"), "head_size is 4096"),
    ],
)
def test_allocations_that_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        rapt.allocate_cache(*arguments, like=torch.ones(()))


def test_a_bad_slot_is_not_read(own):
    cache = filled(own, "int8", *own.randn(2, 16, 1, 32))
    with pytest.raises(ValueError, match="slots"):
        read(own, cache, 17)
        rapt.check()


def test_a_provider_without_the_format_refuses():
    with pytest.raises(NotImplementedError, match="int4_cache"):
        rapt.flash_attn_with_kvcache(torch.ones(1, 1, 2, 32), **int4_cache(), provider="aten")


@every_allocation
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled(here, format, backend):
    def step(x, slots, cache):
        rapt.write_cache(k=x[0], v=-x[0], slots=slots, **cache)
        out = rapt.flash_attn_with_kvcache(x, k=x, v=x, cache_seqlens=len(slots), causal=True, **cache)
        rapt.copy_slots(sources=slots, destinations=slots + 8, **cache)
        return out, *rapt.read_cache(slots=slots + 8, dtype=x.dtype, **cache)

    x, slots, results = here.randn(1, 5, 2, 64), here.tensor([*range(5)]), []
    for function in (step, torch.compile(step, backend=backend, fullgraph=True)):
        cache = rapt.allocate_cache(1, 16, 2, 64, format, like=x)
        results.append([*function(x, slots, cache), *map(as_bytes, cache.values())])
    assert all(torch.equal(*pair) for pair in zip(*results, strict=True))


@every_allocation
def test_no_gradient_goes_missing_through_the_cache(format):
    x = torch.randn(4, 1, 32, requires_grad=True)
    cache = rapt.allocate_cache(1, 4, 1, 32, format, like=x)
    rapt.write_cache(k=x, v=x, slots=torch.arange(4), **cache)
    k, _ = rapt.read_cache(slots=torch.arange(4), dtype=torch.float32, **cache)
    out = rapt.flash_attn_with_kvcache(torch.ones(1, 1, 1, 32), **cache)
    for result in (k, out):
        with pytest.raises(NotImplementedError, match="no backward pass"):
            torch.autograd.grad(result.sum() + x.sum(), x, retain_graph=True)
