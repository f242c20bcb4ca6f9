"""`bias`, where a random case would seldom get to."""

import math
import re
from dataclasses import replace

import oracle
import pytest
import rapt
import torch
from cases import Case, Sequence, check_case


@pytest.mark.parametrize(
    "features",
    [
        {"bias": "bool", "bias_axes": "bqk", "dim": 128, "causal": True},
        {"bias": "narrow", "bias_axes": "hqk", "dtype": torch.float16, "dim": 80, "softcap": 5.0, "alibi": "heads"},
        {"bias": "float32", "dim": 256, "page": 1, "window": (200, 9), "sinks": "float32", "fp8": "heads"},
        {"bias": "bool", "bias_axes": "bk", "page": 16, "append": True, "rotary_pairs": 8, "invariant": True},
    ],
    ids=lambda features: ",".join(features),
)
@pytest.mark.parametrize("q_len", [1, 130])
def test_long_rows(tiled, features, q_len):
    new = q_len * ("append" in features)
    sequences = (Sequence(q_len, 900, new, 70), Sequence(q_len, -1, new), Sequence(q_len, 65, new))
    check_case(replace(Case("kvcache", sequences, kv_heads=1, group=3), **features), tiled)


@pytest.mark.parametrize(("keys", "width"), [(1024, 1024), (1001, 1008), (1001, 1001)])
def test_single_keys_among_hidden_tiles(tiled, keys, width):
    """Hidden keys hold NaN. The mask's rows are aligned or not, and end within a vector or not."""
    q, (k, v) = tiled.randn(1, 150, 2, 64), tiled.randn(2, 1, keys, 1, 64)
    shown = torch.arange(150) * 347 % keys
    shown[64:] = torch.tensor([keys - 1, 335]).repeat(43)
    mask = tiled.to(torch.arange(width) == shown[:, None])[:, :keys]
    k[:, ~mask.any(0)] = v[:, ~mask.any(0)] = math.nan
    out = rapt.flash_attn_func(q, k, v, bias=mask, provider=tiled.provider)
    assert torch.equal(out, v[:, shown].expand_as(out))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_least_number_is_a_bias_like_any_other(target, dtype):
    """As in eager attention, a row that has it for every key gets their mean."""
    q, k, v = target.randn(3, 1, 70, 1, 64)
    least = torch.finfo(dtype).min
    bias = target.to(torch.full((70, 70), least, dtype=dtype).triu())
    out, lse = rapt.flash_attn_func(q, k, v, bias=bias, return_softmax_lse=True, provider=target.provider)
    torch.testing.assert_close(out[0, 0], v[0].float().mean(0).bfloat16(), rtol=2**-7, atol=1e-3)
    assert lse[0, 0, 0] == least
    oracle.assert_attention(out[0, 1:], q[0, 1:], k[0, :-1], v[0, :-1], causal=True)


def test_a_sequence_past_the_end_of_its_bias(target):
    q, cache = target.randn(2, 1, 2, 64), target.randn(2, 40, 2, 64)
    with pytest.raises(ValueError, match="bias: sequence 1 has length 21, expected 0 to 20"):
        lengths, bias = target.tensor([20, 21]), target.randn(20)
        rapt.flash_attn_with_kvcache(q, cache, cache, cache_seqlens=lengths, bias=bias, provider=target.provider)
        rapt.check()


def test_a_scalar_changes_only_the_lse(target):
    q, k, v = target.randn(3, 2, 9, 2, 64)
    (out, lse), (same, moved) = (
        rapt.flash_attn_func(
            q, k, v, bias=target.tensor(x, torch.float32), return_softmax_lse=True, provider=target.provider
        )
        for x in (0, 3)
    )
    torch.testing.assert_close((same, moved), (out, lse + 3), rtol=2**-7, atol=2e-3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bias": torch.zeros(2, 4, 3, 4)}, "bias has shape [2, 4, 3, 4], expected one that broadcasts to [B, H, Lq"),
        ({"bias": torch.zeros(2, 3, 5)}, "bias has shape [2, 3, 5]"),
        ({"bias": torch.zeros(6), "cache_seqlens": torch.tensor([1, 1])}, "bias has shape [6]"),
        ({"bias": torch.zeros(3), "cache_seqlens": 4}, "bias has shape [3]"),
        ({"bias": torch.zeros(1, 2, 4, 3, 5)}, "bias has 5 dimensions"),
        ({"bias": torch.zeros(5).bfloat16()}, "bias is bfloat16, expected a tensor of float16 or float32 or bool"),
        ({"bias": torch.zeros(5, dtype=torch.uint8)}, "bias is uint8"),
        ({"bias": torch.zeros(5, dtype=torch.int64)}, "bias is int64"),
        ({"bias": math.inf}, "bias is a number"),
        (
            {"bias": torch.zeros(5), "q": torch.zeros(6, 4, 8).half(), "cu_seqlens_q": torch.tensor([0, 3, 6])},
            "bias is given with cu_seqlens_q",
        ),
    ],
)
def test_wrong_bias(changes, message):
    cache = torch.zeros(2, 5, 2, 8).half()
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        rapt.flash_attn_with_kvcache(
            **{"q": torch.zeros(2, 3, 4, 8).half(), "k_cache": cache, "v_cache": cache} | changes
        )
