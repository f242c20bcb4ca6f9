"""Under batch_invariant a token has the same bits in a prefill, in any chunk of it, and in a decode."""

import itertools

import oracle
import pytest
import rapt
import torch

FP8 = torch.float8_e4m3fn
LATENT = {"dim": 576, "dim_v": 512, "kv_heads": 1}
KINDS = {
    "usual": {},
    "fp16-64": {"dim": 64, "dtype": torch.float16, "heads": 6},
    "256": {"dim": 256, "window_size": (333, 0), "sinks": True},
    "192-128": {"dim": 192, "dim_v": 128, "heads": 2},
    "96": {"dim": 96, "attention_chunk": 500},
    "scores": {"softcap": 20.0, "alibi_slopes": True, "window_size": (700, 0)},
    "steep": {"softmax_scale": 30.0},
    "fp32": {"dim": 40, "dtype": torch.float32},
    "fp8": {"format": "fp8"},
    "fp8-tokens": {"format": "tokens"},
    "int8": {"format": "int8", "window_size": (600, 0)},
    "k8v4-fp16": {"format": "k8v4", "dtype": torch.float16, "window_size": (450, 0)},
    "int4-256": {"format": "int4", "dim": 256},
    "nvfp4": {"format": "nvfp4", "dim": 64},
    "512": {"dim": 512, "kv_heads": 1},
    "latent": LATENT,
    "latent-fp8": LATENT | {"format": "fp8"},
    "latent-tokens": LATENT | {"format": "tokens", "window_size": (900, 0)},
    "latent-nvfp4": LATENT | {"format": "nvfp4"},
    "chosen": {"chosen": 200},
    "chosen-latent": LATENT | {"chosen": 200, "heads": 20},
    "chosen-int4": {"chosen": 200, "format": "int4"},
}


class Sequence:
    """One sequence, in a pool that has a neighbour's keys too."""

    def __init__(self, target, length, dim=128, dim_v=0, heads=8, kv_heads=2, dtype=torch.bfloat16, format="auto",
                 chosen=0, **options):  # fmt: skip
        self.target, self.length, self.chosen = target, length, chosen
        self.room, latent = -(-length // 256) * 256, dim == 576
        self.q = target.randn(length, heads, dim, dtype=dtype)
        sizes = target.to(2 ** torch.randint(-3, 2, (2, self.room, kv_heads, 1)).double()).to(dtype)
        k, v = (
            target.randn(self.room, kv_heads, n, dtype=dtype) * x
            for n, x in zip((dim, dim_v or dim), sizes, strict=True)
        )
        like = {"value_size": dim if latent else dim_v or None, "like": self.q}
        self.cache = rapt.allocate_cache(1, self.room, kv_heads, dim, format.replace("tokens", "fp8"), **like)
        if format == "tokens":
            self.cache |= {f"{x}_scales": target.to(torch.ones(1, self.room, kv_heads, 1)) for x in "kv"}
        if latent:
            self.cache.pop("v_scales", None)
            self.cache["v_cache"], v = (
                self.cache["k_cache"][..., : self.cache["k_cache"].shape[-1] * 8 // 9],
                k[..., :512],
            )
        rapt.write_cache(k=k, v=v, slots=target.to(torch.arange(self.room)), **self.cache)
        for name in {"sinks", "alibi_slopes"} & options.keys():
            options[name] = target.to(torch.rand(heads) / 8)
        self.options = options | {"causal": True, "batch_invariant": True, "return_softmax_lse": True}
        self.entries = target.to((torch.rand(length, 1, chosen) * torch.arange(1, length + 1)[:, None, None]).int())

    def packed(self, spans, page):
        """Each span of tokens is a sequence of the call."""
        target, tokens = self.target, torch.cat([torch.arange(*span) for span in spans])
        cache = {name: x[0].unflatten(0, (-1, page)) for name, x in self.cache.items()}
        out, lse = rapt.flash_attn_with_kvcache(
            self.q[tokens], **cache, **self.options, cache_seqlens=target.tensor([end for _, end in spans]),
            block_table=target.to(torch.arange(self.room // page)).expand(len(spans), -1),
            cu_seqlens_q=target.tensor([0, *itertools.accumulate(end - first for first, end in spans)]),
            max_seqlen_q=max(end - first for first, end in spans), provider=target.provider,
            key_indices=self.entries[tokens] if self.chosen else None,
        )  # fmt: skip
        return tokens, out, lse

    def dense(self, first, end):
        cache = {name.removesuffix("_cache"): x[:, :end] for name, x in self.cache.items()}
        out, lse = rapt.flash_attn_func(
            self.q[None, first:end], **cache, **self.options, provider=self.target.provider,
            key_indices=self.entries[None, first:end] if self.chosen else None,
        )  # fmt: skip
        return torch.arange(first, end), out[0], lse[0]


def assert_same(whole, part):
    tokens, out, lse = part
    rows = tokens - whole[0][0]
    assert whole[1].isfinite().all() and whole[1].any()
    differing = (oracle.bits(out) != oracle.bits(whole[1][rows])).flatten(1).any(1)
    assert not differing.any(), f"tokens {tokens[differing].tolist()[:9]} of {len(tokens)}"
    assert oracle.same_bits(lse, whole[2][:, rows])


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_has_the_same_bits_however_its_sequence_is_cut(tiled, kind):
    if tiled.provider == "aten" and KINDS[kind].get("format", "fp8") not in ("fp8", "tokens"):
        pytest.skip("aten has no small caches")
    is_quick = tiled.provider in ("cuda", "cuda:mma")
    length, first = (2700, 0) if is_quick else (1100, 990)
    sequence = Sequence(tiled, length, **KINDS[kind])
    whole = sequence.packed([(first, length)], 256)
    cuts = [
        first,
        *(n for n in (1, 130, 511, 513, 1000, 1023, 1024, 1025, 1030, 2047, 2050) if first < n < length),
        length,
    ]
    assert_same(whole, sequence.packed(list(itertools.pairwise(cuts)), 16))
    assert_same(whole, sequence.packed([(n - 1, n) for n in range(length, first, -37)], 1))
    for span in ((length - 1, length), (1021, 1026), (length - 70, length)):
        assert_same(whole, sequence.dense(*span))


def test_the_same_bits_far_into_a_sequence(gpu):
    """Where Hopper's chunks of keys grow, and whether the blocks share them out or one takes them all."""
    sequence = Sequence(gpu, 40000)
    whole = sequence.packed([(39000, 40000)], 64)
    assert_same(whole, sequence.dense(39999, 40000))
    assert_same(whole, sequence.packed([(n, n + 2) for n in range(39000, 39990, 7)], 16))
    with rapt.sm_margin(100):
        assert_same(whole, sequence.dense(39500, 39504))


def test_left_padding_changes_no_bit(tiled):
    q, (k, v) = tiled.randn(1, 3, 4, 64), tiled.randn(2, 1, 1024, 2, 64)
    options = {"causal": True, "batch_invariant": True, "provider": tiled.provider}
    plain = rapt.flash_attn_func(q, k[:, 37:900], v[:, 37:900], **options)
    options |= {"cache_seqlens": 900, "cache_leftpad": tiled.tensor([37])}
    assert oracle.same_bits(rapt.flash_attn_with_kvcache(q, k, v, **options), plain)
    pages, table = (x.view(64, 16, 2, 64) for x in (k, v)), tiled.to(torch.arange(64))[None]
    assert oracle.same_bits(rapt.flash_attn_with_kvcache(q, *pages, block_table=table, **options), plain)


@pytest.mark.parametrize("dtype, fast_accum", [(torch.bfloat16, False), (FP8, False), (FP8, True)])
@pytest.mark.parametrize("heads", [4, 32, 64])
def test_a_query_chooses_the_same_keys_in_a_prefill_and_alone(here, heads, dtype, fast_accum):
    """The keys are one vector in many orders and a query's channels are equal, so rounding alone ranks them."""
    length, queries = 1500, 70
    keys = here.randn(128)[here.to(torch.rand(length, 128).argsort())].mul(8).to(dtype)[None, :, None]
    q = here.randn(1, queries, heads, 1).expand(-1, -1, -1, 128).to(dtype).contiguous()
    weights = here.randn(1, queries, heads, dtype=torch.float32)
    options = {"fast_accum": fast_accum}
    if dtype == FP8:
        options["k_scales"] = here.to(1 + torch.randint(3, (1, length, 1, 1)) * 2.0**-23)
    whole = rapt.select_keys(q, weights, keys, 300, **options)
    for i in (0, 1, 34, 69):
        rows, seen = slice(i, i + 1), length - queries + i + 1
        alone = rapt.select_keys(q[:, rows], weights[:, rows], keys, 300, cache_seqlens=seen, **options)
        assert torch.equal(alone, whole[:, rows])
