"""The serving keywords, where a random case would seldom get to."""

import math
import re
from dataclasses import replace

import oracle
import pytest
import rapt
import torch
from cases import Case, Sequence, check_case, offsets
from conftest import cpu_threads

sixteen_bits = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
short_and_long_queries = pytest.mark.parametrize("q_len", [1, 70])
STEP = (Sequence(1, 2500, 1), Sequence(1, 0, 1), Sequence(1, -1, 1), Sequence(1, 47, 1))
MIXED = (Sequence(1, 1500, 1), Sequence(64, 1000, 64), Sequence(3, 100, 3), Sequence(0, 9, 2), Sequence(40, 0, 30))


@pytest.mark.parametrize(("entry", "sequences"), [("kvcache", STEP), ("ragged", MIXED)], ids=["step", "mixed"])
@pytest.mark.parametrize(
    "features",
    [
        {"sinks": "narrow", "dim": 64, "window": (127, 0)},
        {"sinks": "float32", "chunk": 300, "rotary_pairs": 64, "rotary_interleaved": False},
        {"tree": True, "sinks": "float32"},
        {"tree": True, "page": 1, "dim": 64, "softcap": 3.0},
        {"tree": True, "page": 0, "dim": 256, "invariant": True},
        {"tree": True, "rotary_pairs": 32, "window": (20, 0), "seed": 1},
        {"fp8": "batch", "rotary_pairs": 32, "rotary_fp32": True},
        {"fp8": "heads", "dim": 64, "dtype": torch.float16, "tree": True},
        {"fp8": "one", "dim": 192, "dim_v": 128, "sinks": "narrow"},
        {"fp8": "none", "dim": 256, "invariant": True, "rotary_pairs": 8},
        {"dim": 192, "dim_v": 128},
        {"dim": 192, "dim_v": 128, "page": 3, "alibi": "heads"},
        {"dim": 64, "dim_v": 200},
        {"dim": 128, "dim_v": 64, "latent": True},
        {"dim": 576, "dim_v": 512, "latent": True, "kv_heads": 1},
        {"dim": 576, "dim_v": 512, "latent": True, "kv_heads": 1, "fp8": "one", "invariant": True},
        {"dim": 576, "dim_v": 576, "kv_heads": 1, "group": 1},
    ],
    ids=lambda features: ",".join(f"{name}={value}" for name, value in features.items()),
)
def test_features_on_the_tuned_sizes(tiled, entry, sequences, features):
    check_case(replace(Case(entry, sequences, group=4, dim=128, page=16, causal=True, append=True), **features), tiled)


@pytest.mark.parametrize("count", [64, 65, 256, 257, 700])
@pytest.mark.parametrize("invariant", [False, True])
def test_append_to_many_sequences(tiled, count, invariant):
    sequences = tuple(Sequence(1, b * 37 % 90 - 1 + 1200 * (b == 5), 1) for b in range(count))
    check_case(Case("kvcache", sequences, dim=16, page=8, append=True, rotary_pairs=8, invariant=invariant), tiled)


def test_latent_attention_with_many_heads(target):
    sequences = (Sequence(2, 900), Sequence(2, 33))
    check_case(Case("kvcache", sequences, kv_heads=1, group=21, dim=576, dim_v=512, latent=True, page=64), target)


def test_keys_and_values_in_one_pool_of_pages(target):
    """As Transformers' continuous batching has them."""
    pool, (q, k, v) = target.randn(6, 4, 2, 64), target.randn(3, 1, 2, 2, 64)
    apart, options = (pool[:-1].clone(), pool[1:].clone()), {"cache_seqlens": 3, "provider": target.provider}
    outs = [
        rapt.flash_attn_with_kvcache(q, *caches, k, v, block_table=target.tensor([[4, 0]]), **options)
        for caches in (apart, (pool[:-1], pool[1:]))
    ]
    assert torch.equal(*outs) and torch.equal(pool[::2], apart[0][::2]) and torch.equal(pool[1::2], apart[1][::2])
    with pytest.raises(ValueError, match="k_cache is written and overlaps v_cache"):
        rapt.flash_attn_with_kvcache(q, pool[:-1], pool[1:], k[:, :1], v[:, :1], **options)


@short_and_long_queries
def test_a_sequence_sees_what_another_appends_to_a_shared_page(target, q_len):
    q, k, v = target.randn(4, q_len, 2, 64), target.randn(4, 1, 1, 64), target.randn(4, 1, 1, 64)
    k_cache, v_cache = target.randn(2, 1, 300, 1, 64)
    k_cache[0, 20:] = v_cache[0, 20:] = math.nan
    out = rapt.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cache_seqlens=target.tensor([23, 20, 22, 21]),
        cache_batch_idx=target.tensor([0] * 4), provider=target.provider,
    )  # fmt: skip
    assert oracle.same_bits(k_cache[0, [23, 20, 22, 21]], k[:, 0])
    for b, length in enumerate([24, 21, 23, 22]):
        oracle.assert_attention(out[b], q[b], k_cache[0, :length], v_cache[0, :length])


@short_and_long_queries
def test_two_tokens_for_one_slot_are_attended_to_as_stored(target, q_len):
    q, k, v = target.randn(2, q_len, 2, 64), target.randn(2, 1, 1, 64), target.randn(2, 1, 1, 64)
    k_cache, v_cache = target.randn(2, 1, 300, 1, 64)
    out = rapt.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cache_seqlens=20, cache_batch_idx=target.tensor([0, 0]), provider=target.provider
    )
    assert ((k_cache[0, 20] == k[0, 0]) | (k_cache[0, 20] == k[1, 0])).all()
    for b in range(2):
        oracle.assert_attention(out[b], q[b], k_cache[0, :21], v_cache[0, :21])


@sixteen_bits
@short_and_long_queries
def test_every_fp8_value_is_read_exactly(target, dtype, q_len):
    stored = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).view(2, 1, 1, 128)
    q = target.randn(2, q_len, 1, 128, dtype=dtype)
    out = rapt.flash_attn_func(q, target.to(torch.zeros_like(stored)), target.to(stored), provider=target.provider)
    torch.testing.assert_close(out.cpu(), stored.to(dtype).expand_as(out), rtol=0, atol=0, equal_nan=True)


@sixteen_bits
def test_every_16_bit_value_is_quantised_as_torch_does(target, dtype):
    new = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(256, 2, 128)
    descale = torch.tensor([1.0, 0.37])
    expected = oracle.quantise(new, descale).float()
    by_slot, appended = (target.to(torch.zeros(2, 1, 256, 2, 128, dtype=torch.float8_e4m3fn)) for _ in range(2))
    options = {"k_descale": target.to(descale), "v_descale": target.to(descale), "provider": target.provider}
    new = target.to(new)
    rapt.write_cache(*by_slot, new, new, target.to(torch.arange(256)), **options)
    rapt.flash_attn_with_kvcache(new[None, :1], *appended, new[None], new[None], cache_seqlens=0, **options)
    for cache in (*by_slot, *appended):
        torch.testing.assert_close(cache[0].cpu().float(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [1e-20, 1e20])
def test_fp8_under_bf16_queries_outside_the_range_of_fp16(target, size):
    q, k = target.randn(1, 1, 2, 64) * size, target.to(torch.randn(1, 99, 1, 64).to(torch.float8_e4m3fn))
    out = rapt.flash_attn_func(q, k, k, softmax_scale=0.1 / size, provider=target.provider)
    oracle.assert_attention(out[0], q[0], k[0].cpu().float(), k[0].cpu().float(), scale=0.1 / size)


@short_and_long_queries
def test_extreme_sinks(target, q_len):
    q, k = target.to(torch.zeros(2, q_len, 3, 64, dtype=torch.float16)), target.randn(2, 4, 3, 64, dtype=torch.float16)
    out, lse = rapt.flash_attn_with_kvcache(
        q, k, torch.ones_like(k), cache_seqlens=target.tensor([4, 0]), return_softmax_lse=True,
        sinks=target.tensor([-math.inf, math.log(4), 1000], torch.float32), provider=target.provider,
    )  # fmt: skip
    assert out[:, -1, :, 0].tolist() == [[1, 0.5, 0], [0, 0, 0]]
    expected = torch.tensor([[math.log(4), math.log(8), 1000], [-math.inf, math.log(4), 1000]])
    torch.testing.assert_close(lse[..., -1].cpu(), expected)


@pytest.mark.parametrize("seed", [0, 1], ids=["any-bits", "real"])
@pytest.mark.parametrize(
    "features",
    [
        {},
        {"rotary_pairs": 16, "softcap": 3.0},
        {"window": (2, 0), "page": 1},
        {"chunk": 5, "alibi": "batch", "invariant": True},
        {"dim": 512, "window": (150, -1), "fp8": "one"},
        {"dim": 576, "dim_v": 512, "latent": True, "alibi": "heads"},
    ],
    ids=lambda features: ",".join(features),
)
def test_trees_beside_prefill_chunks(tiled, features, seed):
    sequences = (
        Sequence(9, 400, 9),
        Sequence(65, 30, 65),
        Sequence(64, 0, 64),
        Sequence(1, 77, 1),
        Sequence(90, 9, 70),
    )
    case = Case("ragged", sequences, kv_heads=1, group=3, page=16, append=True, tree=True, seed=seed)
    check_case(replace(case, **features), tiled)


def test_a_node_is_the_last_token_of_its_path(target):
    """With rotary, a window and ALiBi, each node gets what plain decoding along its branch gives."""
    q, k, v = (target.randn(1, 4, 2, 32, dtype=torch.float32) for _ in range(3))
    caches, angles = target.randn(2, 1, 16, 2, 32, dtype=torch.float32), target.randn(16, 16, dtype=torch.float32)
    options = {
        "rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "cache_seqlens": 9, "window_size": (3, 0),
        "alibi_slopes": target.tensor([0.5, 0.1], torch.float32), "provider": target.provider,
    }  # fmt: skip
    tree = rapt.flash_attn_with_kvcache(
        q, *caches.clone(), k, v, tree_mask=target.tensor([[1, 3, 5, 13]], torch.int64), **options
    )
    for path in ([0, 1], [0, 2, 3]):
        alone = rapt.flash_attn_with_kvcache(q[:, path], *caches.clone(), k[:, path], v[:, path], **options)
        torch.testing.assert_close(tree[:, path], alone)


def z(*shape, dtype=torch.float16):
    return torch.zeros(shape, dtype=dtype)


TREE, FP8 = {"tree_mask": z(2, 1, dtype=torch.int64)}, z(2, 5, 2, 8, dtype=torch.float8_e4m3fn)
LATENT, NEW = z(2, 5, 2, 8), {"k": z(2, 1, 2, 8), "cache_seqlens": 0}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sinks": z(2)}, "sinks has shape [2], expected [H] = [4]"),
        ({"k_descale": torch.ones(2)}, "k_descale is given and the cache is float16"),
        ({"k_cache": FP8, "v_descale": torch.ones(2)}, "v_descale is given and the cache is float16"),
        (
            {"k_cache": FP8, "v_cache": FP8, "v_descale": torch.ones(3, 2)},
            "v_descale has shape [3, 2], expected [B, Hk]",
        ),
        ({"k_cache": FP8, "q": torch.zeros(2, 1, 4, 8)}, "v_cache is float16"),
        ({"k_cache": FP8.view(torch.float8_e5m2)}, "or float8_e4m3fn, int8, uint8 or float4_e2m1fn_x2 for a cache"),
        ({"attention_chunk": -1}, "attention_chunk is -1"),
        ({"attention_chunk": 1.5}, "attention_chunk is 1.5"),
        ({**TREE, "q": z(2, 65, 4, 8)}, "tree_mask has shape [2, 1], expected [B, Lq] = [2, 65]"),
        ({"tree_mask": z(2, 1, dtype=torch.bool)}, "tree_mask is bool"),
        ({"k_cache": LATENT, "v_cache": LATENT[..., :4], **NEW, "v": z(2, 1, 2, 4)}, "expected v to be a view of"),
    ],
)
def test_wrong_keyword(changes, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        rapt.flash_attn_with_kvcache(
            **{"q": z(2, 1, 4, 8), "k_cache": z(2, 5, 2, 8), "v_cache": z(2, 5, 2, 8), **changes}
        )


class Request:
    def __init__(self, q_len, k_len, dim, dtype):
        self.q = torch.randn(q_len, 8, dim).bfloat16()
        self.k, self.v = torch.randn(2, k_len, 2, dim).to(dtype)


def bits_of(target, requests, index, page, spare=1, **options):
    """Runs the batch, with `spare` times the room, and gives one request's output and LSE. Page 0 is packed keys."""
    q_at, k_at = (offsets(len(getattr(r, name)) for r in requests) for name in "qk")
    k, v = (torch.cat([getattr(r, name).float() for r in requests]) for name in "kv")
    if page:
        columns = spare * -(-max(len(r.k) for r in requests) // page)
        first_pages = torch.tensor(offsets(-(-len(r.k) // page) for r in requests))
        slots = torch.cat(
            [first * page + torch.arange(len(r.k)) for first, r in zip(first_pages, requests, strict=False)]
        )
        room = spare * int(first_pages[-1]) * page
        k, v = (x.new_zeros(room, *x.shape[1:]).index_copy(0, slots, x).unflatten(0, (-1, page)) for x in (k, v))
        options["block_table"] = target.to(first_pages[:-1, None] + torch.arange(columns))
    out, lse = rapt.flash_attn_varlen_func(
        target.to(torch.cat([r.q for r in requests])), *(target.to(x.to(requests[0].k.dtype)) for x in (k, v)),
        target.tensor(q_at), target.tensor(k_at), spare * max(len(r.q) for r in requests), 0, batch_invariant=True,
        return_softmax_lse=True, provider=target.provider, **options,
    )  # fmt: skip
    rows = slice(q_at[index], q_at[index + 1])
    return oracle.bits(out[rows]).tolist(), oracle.bits(lse[:, rows]).tolist()


@pytest.mark.parametrize(("q_len", "k_len"), [(1, 5000), (1, 200), (5, 1900), (30, 1100), (150, 400)])
@pytest.mark.parametrize(
    ("dim", "dtype", "window"),
    [(128, torch.bfloat16, (-1, 0)), (64, torch.bfloat16, (777, 0)),
     (256, torch.bfloat16, (333, 0)), (128, torch.float8_e4m3fn, (-1, 0))],
)  # fmt: skip
def test_batch_invariance(target, q_len, k_len, dim, dtype, window):
    if target.device == "cpu" and dim > 64 and (q_len > 1 or target.provider != "cpu"):
        pytest.skip("on the CPU the head size and the type choose nothing")
    mine, scale = Request(q_len, k_len, dim, dtype), 20 if target.finds_faults_late else 1
    others = [Request(90 if b == 3 else b % 2 + 1, 90 + scale * (b * 53 % 200), dim, dtype) for b in range(31)]
    alone = bits_of(target, [mine], 0, 256, window_size=window)
    assert bits_of(target, [*others[:17], mine, *others[17:]], 17, 256, window_size=window) == alone
    assert bits_of(target, [mine], 0, 256, spare=8, window_size=window) == alone
    for page in (0, 1, 16):
        assert bits_of(target, [others[0], mine], 1, page, window_size=window) == alone
    for count in (1, 5):
        with cpu_threads(count), rapt.sm_margin(25 * count):
            assert bits_of(target, [mine], 0, 256, window_size=window) == alone
