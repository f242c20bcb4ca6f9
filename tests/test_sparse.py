"""select_keys, and attention over key_indices. tests/test_property.py combines the latter with every feature."""

import functools

import oracle
import pytest
import rapt
import torch
from cases import FP8, Case, Sequence, check_case
from conftest import Target, needs_gpu
from hypothesis import given, settings
from hypothesis import strategies as st
from select_cases import SCORES, Selection, check_selection

one_of = st.sampled_from


@settings(max_examples=settings.default.max_examples // 3)
@given(data=st.data())
def test_any_selection(target, data):
    if not target.is_complete:
        assert (
            "aten"
            in rapt.supports(target.device, "float16", 128, features="select_keys", provider=target.provider).reason
        )
        return
    draw = data.draw
    packed, q_lens = draw(st.booleans()), one_of([1, 2, 5, 19, 0])
    q_lens = q_lens if packed else st.just(draw(q_lens))
    lengths = draw(
        st.lists(st.tuples(q_lens, st.one_of(st.integers(-1, 20), st.integers(21, 600))), min_size=1, max_size=4)
    )
    case = Selection(
        tuple(lengths),
        draw(one_of([1, 7, 64, 333])),
        draw(one_of([1, 3, 16, 17, 33, 70])),
        draw(one_of([128, 64, 16, 6, 160])),
        draw(one_of([FP8, torch.bfloat16, torch.float16, torch.float32])),
        draw(one_of([0, 1, 3, 64])),
        draw(st.booleans()),
        draw(one_of(SCORES)),
        draw(one_of([1, 1, 0, 2])),
        packed,
        draw(one_of(["plain", "head_major", "padded", "unaligned"])),
        draw(one_of([torch.int32, torch.int64])),
        draw(st.integers(0, 1000)),
        draw(st.booleans()),
    )
    check_selection(case, target)


@pytest.mark.parametrize("values", ["ties", "normal"])
def test_selection_from_a_long_sequence(target, values):
    check_selection(Selection(((2, 70000),), 4096, 2, 16, FP8, values=values), target)


@needs_gpu
@pytest.mark.parametrize("fast_accum", [False, True])
def test_8k_queries_choose_from_a_million_keys_within_the_workspace(fast_accum):
    q, weights = torch.randn(1, 8192, 16, 128, device="cuda").round(), torch.randn(1, 8192, 16, device="cuda").round()
    k = torch.randn(1, 2**20, 1, 128, device="cuda").round()
    arguments = (q.to(FP8), weights, k.to(FP8), 2048)
    out = rapt.select_keys(*arguments, fast_accum=fast_accum)
    torch.cuda.reset_peak_memory_stats()
    assert torch.equal(rapt.select_keys(*arguments, fast_accum=fast_accum, out=torch.empty_like(out)), out)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2 * out.nbytes
    for i in (0, 4000, 8191):
        scores = weights[0, i].double() @ (q[0, i].double() @ k[0, : 2**20 - 8191 + i, 0].double().T).relu()
        assert torch.equal(out[0, i, 0].long(), scores.sort(descending=True, stable=True).indices[:2048].sort().values)


@pytest.mark.parametrize("group", [16, 128])
def test_rows_of_656_bytes(target, group):
    sequences = (Sequence(1, 900), Sequence(3, 200), Sequence(1, -1))
    sizes = {"kv_heads": 1, "group": group, "dim": 64, "dim_v": 512, "page": 64, "chosen": 2048}
    check_case(
        Case("ragged", sequences, **sizes, causal=True, qv=True, fp8="none", fp8_sides="v", groups=(0, 4)), target
    )


def step(target, heads=4, dim=64):
    """The arguments of both calls, for three sequences of 200 keys."""
    common = {"cache_seqlens": target.tensor([200] * 3), "block_table": target.tensor([*range(39)]).view(3, 13)}
    choosing = {
        "q": target.randn(3, 2, 4, 32),
        "weights": target.randn(3, 2, 4, dtype=torch.float32),
        "k_cache": target.randn(39, 16, 1, 32),
        "count": 50,
    }
    k = target.randn(39, 16, 1, dim)
    attending = {"q": target.randn(3, 2, heads, dim), "k_cache": k, "v_cache": k[..., :512], "causal": True}
    attending["batch_invariant"] = heads > 16  # or so small a call would not reach the wide kernel
    return (x | common | {"provider": target.provider} for x in (choosing, attending))


def assert_fault(target, call, message, spoiled, is_spoiled):
    """`spoiled` is the part of the result that needs the bad value."""
    if not target.finds_faults_late:
        with pytest.raises(ValueError, match=message):
            call()
        return None
    out = call()
    with pytest.raises(ValueError, match=message):
        rapt.check()
    assert is_spoiled(out[spoiled]).all()
    return out


@pytest.mark.parametrize("sizes", [(4, 64), (16, 576), (64, 576)])
@pytest.mark.parametrize(("block", "entry"), [(1, 200), (16, 13), (1, 2**40), (16, 2**62)])
def test_an_entry_past_the_sequence_is_a_bad_value(target, sizes, block, entry):
    _, call = step(target, *sizes)
    count = 300 // block
    entries = target.to(torch.randint(-1, 13, (3, 2, 1, count)))
    attend = functools.partial(rapt.flash_attn_with_kvcache, **call, key_indices=entries, key_block=block)
    good = attend()
    entries[1, 0, 0, count - 2] = entry
    message = f"key_indices: sequence 1 has entry {entry}, expected 0 to {199 // block}"
    if (out := assert_fault(target, attend, message, (1, 0), torch.isnan)) is not None:
        out[1, 0] = good[1, 0]
        assert oracle.same_bits(out, good)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
@pytest.mark.parametrize("heads", [64, 128])
@pytest.mark.parametrize(("name", "at", "value"), [("key_indices", (1, 0, 0, 3990), 200), ("block_table", (1, 12), 39)])
def test_a_bad_value_in_one_split_of_the_wide_kernel(dtype, heads, name, at, value):
    """With 128 heads in FP8, the two blocks of a cluster share the keys."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    gpu = Target("cuda", "cuda")
    _, call = step(gpu, heads, 576)
    cache, entries = call["k_cache"].to(dtype), gpu.to(torch.randint(-1, 192, (3, 2, 1, 4000)))
    entries[1, 0, 0, 3990] = 195  # the only one in its page
    call |= {"k_cache": cache, "v_cache": cache[..., :512], "key_indices": entries, "batch_invariant": False}
    before, good = rapt.kernels(), rapt.flash_attn_with_kvcache(**call)
    launched = " ".join(kernel for (_, kernel), _ in rapt.kernels().items() - before.items())
    assert "sm90_wide" in launched and "combine" in launched
    call[name][at] = value
    attend = functools.partial(rapt.flash_attn_with_kvcache, **call)
    out = assert_fault(gpu, attend, f"{name}: sequence 1 has .* {value}", (1, 0), torch.isnan)
    out[1, 0] = good[1, 0]
    assert oracle.same_bits(out, good)


def fp8_step(gpu, by_head, tokens):
    """Over pages of 128, one of which sequence 1 is sure to attend to."""
    shared = {"block_table": gpu.to(torch.randperm(90).view(3, 30)), "cache_seqlens": gpu.tensor([3800, 3000, 2600])}
    index_k, k, v = gpu.randn(3, 90, 128, 1, 128, dtype=FP8)
    choosing = {"q": gpu.randn(3, tokens, 4, 128, dtype=FP8), "k_cache": index_k, "fast_accum": True, **shared}
    if by_head:
        choosing |= {"weights": None, "count": 16, "key_block": 128, "keep_last": 1}
    else:
        choosing |= {"weights": gpu.randn(3, tokens, 4, dtype=torch.float32), "count": 100}
    entries = gpu.tensor(range(16)).repeat(3, tokens, 1, 1)
    attending = {"q": gpu.randn(3, tokens, 16, 128), "k_cache": k, "v_cache": v, "causal": True, **shared}
    return choosing | {"provider": gpu.provider}, attending | {
        "key_indices": entries,
        "key_block": 128,
        "provider": gpu.provider,
    }


@pytest.mark.parametrize("by_head", [False, True])
@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize(("name", "at", "value"), [("block_table", (1, 13), 90), ("cache_seqlens", 1, 3841)])
def test_a_bad_value_spoils_one_sequence_of_a_step_in_fp8(gpu, by_head, tokens, name, at, value):
    choosing, attending = fp8_step(gpu, by_head, tokens)
    calls = [
        (functools.partial(rapt.select_keys, **choosing), lambda x: x == -1),
        (functools.partial(rapt.flash_attn_with_kvcache, **attending), torch.isnan),
    ]
    good = [call() for call, _ in calls]
    choosing[name][at] = value
    for (call, is_spoiled), wanted in zip(calls, good, strict=True):
        out = assert_fault(gpu, call, f"{name}: sequence 1 has .* {value}", 1, is_spoiled)
        assert torch.equal(out[::2], wanted[::2])


@pytest.mark.parametrize("tokens", [1, 70])
def test_a_bad_block_in_one_split_spoils_one_query(gpu, tokens):
    _, call = fp8_step(gpu, True, tokens)
    attend = functools.partial(rapt.flash_attn_with_kvcache, **call)
    good = attend()
    call["key_indices"][1, 0, 0, 13] = 24
    out = assert_fault(gpu, attend, "key_indices: sequence 1 has entry 24, expected 0 to 23", (1, 0), torch.isnan)
    out[1, 0] = good[1, 0]
    assert oracle.same_bits(out, good)


@pytest.mark.parametrize("by_head", [False, True])
def test_a_decode_chooses_as_its_prompt_does_in_fp8(gpu, by_head):
    call, _ = fp8_step(gpu, by_head, 70)
    whole = rapt.select_keys(**call)
    for tokens in (1, 2, 3):
        last = {name: call[name][:, -tokens:] for name in ("q", "weights") if call[name] is not None}
        assert torch.equal(rapt.select_keys(**call | last), whole[:, -tokens:])


def test_a_block_longer_than_the_cache_names_every_key(target):
    """Walking 2**28 places for each of these queries would take hours."""
    q, k, v = target.randn(3, 1, 200, 4, 64)
    entries = target.tensor([-1, 0]).expand(1, 200, 1, 2)
    attend = functools.partial(rapt.flash_attn_func, q, k, v, key_block=2**28, provider=target.provider)
    oracle.assert_attention(attend(key_indices=entries)[0], q[0], k[0], v[0])
    assert_fault(target, lambda: attend(key_indices=entries + 1), "has entry 1, expected 0 to 0", 0, torch.isnan)


@pytest.mark.parametrize(("heads", "dim"), [(4, 64), (64, 576)])
def test_a_long_block_costs_the_keys_and_not_the_capacity(target, heads, dim):
    """Nor do its bits depend on the capacity."""
    q, k = target.randn(1, 3, heads, dim), target.randn(1, 1, 1, dim)
    options = {"cache_seqlens": 50, "key_indices": target.tensor([0, -1, 0]).expand(1, 3, 1, 3), "key_block": 3 * 10**8}
    v = target.randn(1, 1, 1, 64).expand(1, 10**9, 1, 64)
    caches = (k.expand(1, 10**9, 1, dim), k[..., :512].expand(1, 10**9, 1, -1) if dim > 512 else v)
    results = [
        rapt.flash_attn_with_kvcache(
            q, *(x[:, :capacity] for x in caches), **options, causal=True, batch_invariant=True,
            return_softmax_lse=True, provider=target.provider,
        )
        for capacity in (50, 10**9)
    ]  # fmt: skip
    exact = oracle.attend(q[0], *(x[0, :50] for x in caches), causal=True, counts=torch.full((1, 3, 50), 2))
    torch.testing.assert_close(results[0][1][0].T.cpu().double(), exact[1], rtol=0, atol=1e-3)
    assert all(map(oracle.same_bits, *results))


@pytest.mark.parametrize("sizes", [(4, 64), (64, 576)])
@pytest.mark.parametrize(("name", "at", "value"), [("block_table", (1, 2), 39), ("cache_seqlens", 1, 209)])
def test_a_bad_page_or_length_spoils_one_sequence(target, sizes, name, at, value):
    choosing, attending = step(target, *sizes)
    entries = target.tensor([0, 40, -1]).expand(3, 2, 1, 3)
    calls = [
        (functools.partial(rapt.select_keys, **choosing), lambda x: x == -1),
        (functools.partial(rapt.flash_attn_with_kvcache, **attending, key_indices=entries), torch.isnan),
    ]
    good = [call() for call, _ in calls]
    choosing[name][at] = value
    for (call, is_spoiled), wanted in zip(calls, good, strict=True):
        if (out := assert_fault(target, call, f"{name}: sequence 1 has .* {value}", 1, is_spoiled)) is not None:
            assert torch.equal(out[::2], wanted[::2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"count": 4097}, "count is 4097, expected 1 to 4096"),
        ({"count": 2**50}, "expected 1 to 4096"),
        ({"count": 0}, "count is 0"),
        ({"count": 1.5}, "count is 1.5, expected an integer"),
        ({"weights": torch.zeros(3, 2, 4).half()}, "weights is float16"),
        ({"weights": torch.zeros(3, 2, 5)}, r"weights has shape \[3, 2, 5\]"),
        ({"k_cache": torch.zeros(39, 16, 2, 32).bfloat16()}, r"k_cache has shape .* \[pages, page, 1, D\]"),
        ({"k_cache": torch.zeros(39, 16, 1, 32).half()}, "k_cache is float16"),
        ({"k_scales": torch.ones(39, 16, 1, 1)}, "k_scales is given and the cache is bfloat16"),
        ({"out": torch.zeros(3, 2, 1, 50).long()}, "out is int64"),
        ({"out": torch.zeros(3, 2, 1, 49).int()}, "out has shape"),
    ],
)
def test_bad_arguments_of_select_keys(here, change, message):
    call, _ = step(here)
    with pytest.raises((TypeError, ValueError), match=message):
        rapt.select_keys(**call | {name: here.to(x) for name, x in change.items()})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key_indices": torch.zeros(3, 2, 1, 5)}, "key_indices is float32"),
        ({"key_indices": torch.zeros(3, 2, 5).int()}, r"key_indices .* \[B, Lq, Hk or 1, n\]"),
        ({"key_indices": torch.zeros(3, 2, 4, 5).int()}, r"key_indices .* \[B, Lq, Hk or 1, n\]"),
        ({"key_block": 16}, "key_block is given without key_indices"),
        *(
            ({"key_indices": torch.zeros(3, 2, 1, 5).int(), "key_block": n}, f"key_block is {n}")
            for n in (0, -1, 2**30)
        ),
    ],
)
def test_bad_key_indices(here, change, message):
    _, call = step(here)
    with pytest.raises((TypeError, ValueError), match=message):
        rapt.flash_attn_with_kvcache(**call | {name: here.to(x) for name, x in change.items()})


def both(choosing, attending):
    return rapt.flash_attn_with_kvcache(**attending, key_indices=rapt.select_keys(**choosing))


def test_both_calls_compile(here):
    calls = list(step(here))
    assert oracle.same_bits(torch.compile(both, fullgraph=True)(*calls), both(*calls))


@pytest.mark.parametrize("sizes", [(4, 64), (64, 576)])
def test_a_graph_of_both_sees_new_lengths_and_tables(gpu, sizes):
    calls, graph = list(step(gpu, *sizes)), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = both(*calls)
    for lengths in ([30, -1, 208], [200, 5, 0]):
        calls[0]["cache_seqlens"].copy_(gpu.tensor(lengths))
        calls[0]["block_table"].copy_(torch.randperm(39).view(3, 13))
        calls[0]["weights"].normal_()
        graph.replay()
        assert oracle.same_bits(out, both(*calls))


@pytest.mark.parametrize("sizes", [(4, 64), (64, 576)])
def test_batch_invariance(target, sizes):
    _, call = step(target, *sizes)
    call |= {"key_indices": target.to(torch.randint(-1, 200, (3, 2, 1, 1100))), "batch_invariant": True}
    alone = call | {name: call[name][2:] for name in ("q", "cache_seqlens", "block_table", "key_indices")}
    assert oracle.same_bits(rapt.flash_attn_with_kvcache(**alone), rapt.flash_attn_with_kvcache(**call)[2:])


def test_merge_into_given_outputs(target):
    parts = [x for _ in range(2) for x in (target.randn(5, 3, 8), target.randn(3, 5, dtype=torch.float32))]
    wanted = rapt.merge_states(*parts, provider=target.provider)
    out, lse = map(torch.empty_like, wanted)
    assert rapt.merge_states(*parts, out=out, provider=target.provider)[0] is out
    assert rapt.merge_states(*parts, lse=lse, provider=target.provider)[1] is lse
    assert torch.equal(out, wanted[0]) and torch.equal(lse, wanted[1])
