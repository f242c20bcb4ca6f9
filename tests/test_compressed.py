"""Compressed keys: making them, choosing among them, and attention with key_ratio, a prior and a rope cache."""

import dataclasses
import functools

import oracle
import pytest
import rapt
import torch
from cases import FP8
from compress_cases import GATES, Compression, check_compression
from compressed_attention import V4_ROWS, VALUES, Attending, check_attending, draw_rows
from conftest import cpu_threads, needs_gpu
from hypothesis import given, settings
from hypothesis import strategies as st
from select_cases import SCORES, Selection, check_selection
from small_formats import E8M0, FORMATS

one_of = st.sampled_from
DTYPES = one_of([torch.bfloat16, torch.float16, torch.float32])
LAYOUTS, INDEX_TYPES = one_of(["plain", "padded", "unaligned", "interleaved"]), one_of([torch.int32, torch.int64])
a_third = settings(max_examples=settings.default.max_examples // 3)


@a_third
@given(data=st.data())
def test_any_compression(own, data):
    draw = data.draw
    batch, cache, dtype = draw(st.integers(1, 3)), draw(one_of(["", "", *FORMATS])), draw(DTYPES)
    rope_channels = 0 if cache.startswith("int") else draw(one_of([0, 0, 6, 64]))
    dim = draw(one_of([16, 96, 448] if cache else [1, 7, 33, 128, 512])) + rope_channels
    step = st.tuples(*[one_of([1, 1, 0, -2, 3, 4, 9, 37, 140])] * batch)
    case = Compression(
        tuple(draw(st.lists(step, min_size=1, max_size=5))), draw(one_of([4, 1, 2, 3, 128])), dim, draw(st.booleans()),
        draw(one_of(GATES)), draw(one_of([1, 1e-3, 300])), dtype, cache, rope_channels, draw(st.booleans()),
        draw(one_of([0, dim // 2, dim // 8])), draw(st.booleans()), draw(st.booleans()), draw(one_of([0, 1, 5])),
        draw(one_of([0, 0, 3])), draw(LAYOUTS), draw(INDEX_TYPES), draw(st.integers(0, 99)),
    )  # fmt: skip
    check_compression(case, own)


def test_a_key_has_the_same_bits_however_its_tokens_come(own):
    x, gates = torch.randn(2, 1, 40, 64).bfloat16()
    whole, cut = torch.zeros(2, 1, 10, 1, 32)
    own.call(rapt.compress_keys, x, gates, whole, 4)
    state = torch.empty(1, 8, 128).bfloat16()
    for begin, end in ((0, 3), (3, 4), (4, 21), (21, 22), (22, 40)):
        own.call(
            rapt.compress_keys, x[:, begin:end], gates[:, begin:end], cut, 4, state=state,
            state_indices=torch.tensor([0]), cache_seqlens=torch.tensor([begin]),
        )  # fmt: skip
    assert whole.all() and oracle.same_bits(whole, cut)
    assert oracle.same_bits(state[0], torch.cat([x, gates], 2)[0, 32:])  # as the manual lays it out


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"state_indices": torch.tensor([1, 1])}, "sequences 0 and 1 both have slot 1"),
        ({"state_indices": torch.tensor([0, 2])}, "state_indices: sequence 1 has slot 2"),
        ({"cache_seqlens": torch.tensor([0, 15])}, "k_cache: sequence 1 needs a capacity of 5"),
        ({"cache_seqlens": torch.tensor([0, 2**40])}, "cache_seqlens: sequence 1 has length"),
        ({"block_table": torch.tensor([[0, 1], [4, 3]])}, "block_table: sequence 1 has page id 4"),
        ({"rotary_cos": torch.ones(4, 2), "rotary_sin": torch.ones(4, 2)}, "rotary_cos: sequence 1 needs position 4"),
        (
            {"rotary_cos": torch.ones(9, 2), "rotary_sin": torch.ones(9, 2), "rotary_offset": 5},
            "expected 0 to D - R = 4",
        ),
        ({"rotary_offset": 4}, "rotary_offset is given without"),
        ({"state": torch.zeros(2, 3, 16)}, "at least the 4 of a key"),
        ({"state": None}, "must be given together"),
        ({"gates": None, "bias": torch.zeros(4, 8)}, "bias is given without gates"),
        ({"x": torch.ones(2, 5, 12)}, "x has 12 channels"),
        ({"key_ratio": 0}, "key_ratio is 0"),
    ],
)
def test_a_bad_compression(own, change, words):
    call = {
        "x": torch.ones(2, 5, 8), "gates": torch.ones(2, 5, 8), "k_cache": torch.zeros(4, 2, 1, 8), "key_ratio": 4,
        "state": torch.zeros(2, 4, 16), "state_indices": torch.tensor([0, 1]), "cache_seqlens": torch.tensor([0, 3]),
        "block_table": torch.tensor([[0, 1], [2, 3]]),
    }  # fmt: skip
    with pytest.raises(ValueError, match=words):
        own.call(rapt.compress_keys, **call | change)
    if own.finds_faults_late and "sequence 1 " in words:  # the other sequence is served
        assert call["k_cache"][0, 0].any() and call["state"][0].all() and not call["k_cache"][1].any()
    else:
        assert not call["state"].any() and ((own.finds_faults_late and "both" in words) or not call["k_cache"].any())


@a_third
@given(data=st.data())
def test_any_way_of_selecting(own, data):
    draw = data.draw
    ratio, block, count = draw(one_of([1, 2, 4, 7])), draw(one_of([1, 1, 3, 32, 128])), draw(one_of([1, 5, 16, 300]))
    keys = draw(one_of(["", "", "nvfp4", "mxfp4", "mxfp8", "fp8"]))
    lengths = st.tuples(one_of([1, 2, 19, 0]), one_of([-1, 0, 3, 64, 130, 900, 5000]))
    case = Selection(
        tuple(draw(st.lists(lengths, min_size=1, max_size=3))), count, draw(one_of([1, 4, 5])), draw(one_of([32, 256])),
        draw(DTYPES | st.just(FP8)), draw(one_of([0, 1, 64])), draw(st.booleans()),
        draw(one_of(["whole", "ties", "normal"] if keys else SCORES)), 2, True, draw(LAYOUTS), draw(INDEX_TYPES),
        ratio=ratio, open_group=ratio > 1 and block == 1 and draw(st.booleans()), block=block,
        keep_last=draw(one_of([0, 1, count])), by_head=draw(st.booleans()), keys=keys,
    )  # fmt: skip
    check_selection(case, own)


@pytest.mark.parametrize("block", [1, 5, 1000, 9002])
def test_blocks_of_a_sequence_that_threads_share(own, block):
    with cpu_threads(3):
        check_selection(Selection(((2, 9001),), 7, 3, 16, block=block, by_head=True, keep_last=2), own)


@a_third
@given(data=st.data())
def test_any_attention_over_compressed_keys(own, data):
    draw, dtype = data.draw, data.draw(DTYPES)
    lengths = draw(st.lists(st.tuples(one_of([1, 2, 37, 0]), one_of([-1, 0, 3, 38, 700])), min_size=1, max_size=3))
    rows = {
        "dim": draw(one_of([16, 48, 128, 512])), "rope_channels": draw(one_of([0, 0, 0, 5, 64])),
        "cache": draw(one_of(["", "", "mxfp8", "nvfp4"])),
    }  # fmt: skip
    case = Attending(
        tuple(lengths), draw(one_of([1, 2, 4, 128])), **draw(one_of([rows, rows, V4_ROWS])), dtype=dtype,
        group=draw(one_of([1, 4, 16, 24])), kv_heads=draw(one_of([1, 2])), causal=draw(st.booleans()),
        prior=draw(one_of([None, dtype, torch.float32])), in_place=draw(st.booleans()), chosen=draw(one_of([0, 9])),
        block=draw(one_of([1, 3])), page=draw(one_of([1, 16])), sinks=draw(st.booleans()), gate=draw(st.booleans()),
        invariant=draw(st.booleans()), values=draw(one_of(VALUES)), layout=draw(LAYOUTS), seed=draw(st.integers(0, 99)),
    )  # fmt: skip
    if draw(st.booleans()):
        plain = draw(one_of([(), (("cache", ""),)]))
        case = dataclasses.replace(case, prior=None, window=draw(one_of([1, 20, 128])), window_rows=plain)
    check_attending(case, own)


@pytest.mark.parametrize("function", ["dense", "varlen"])
def test_a_prior_in_the_other_functions(own, function):
    q, (k, v), cu = torch.randn(1, 20, 4, 32), torch.randn(2, 1, 50, 2, 32), torch.tensor([0, 20])

    def attend(keys, **options):
        options |= {"return_softmax_lse": True}
        if function == "dense":
            return own.call(rapt.flash_attn_func, q, k[:, keys], v[:, keys], **options)
        ends = torch.tensor([0, len(k[0, keys])])
        return own.call(rapt.flash_attn_varlen_func, q[0], k[0, keys], v[0, keys], cu, ends, 20, None, **options)

    out, lse = first = attend(slice(30))
    attend(slice(30, None), causal=True, prior=first, out=out, softmax_lse=lse)
    torch.testing.assert_close(first, attend(slice(None), causal=True))


def test_deepseek_v4s_pages_in_place(own):
    """A page has 64 rows of 448 FP8 and 64 bf16, and then 8 bytes of scales for each."""
    pool = torch.zeros(3, 64 * 584, dtype=torch.uint8)
    rows, scales = pool[:, : 64 * 576].view(3, 64, 1, 576), pool[:, 64 * 576 :].view(3, 64, 1, 8)
    cache = {
        "k_cache": rows[..., :448].view(FP8), "rope_cache": rows[..., 448:].view(torch.bfloat16),
        "k_scales": scales[..., :7].view(E8M0), "block_table": torch.tensor([[2, 0]]),
    }  # fmt: skip

    def stored(count):
        planes = (cache[name].double()[[2, 0]].flatten(0, 1)[:count] for name in ("k_cache", "k_scales", "rope_cache"))
        return torch.cat([oracle.dequantise_groups(next(planes), next(planes)), next(planes)], 2)

    q, x = torch.randn(1, 1, 8, 512).bfloat16(), torch.randn(1, 280, 512).bfloat16()
    attend = functools.partial(own.call, rapt.flash_attn_with_kvcache, q, v_cache=cache["k_cache"])
    own.call(rapt.compress_keys, x, None, key_ratio=4, **cache)
    means = x.double().view(70, 4, 1, 512).mean(1)
    assert (stored(70) - means).norm() < 0.04 * means.norm() and not pool[1].any() and not scales[..., 7].any()
    out = attend(cache_seqlens=280, key_ratio=4, **cache)
    oracle.assert_attention(out[0], q[0], stored(70), stored(70))

    k, angles = torch.randn(1, 1, 1, 512).bfloat16(), torch.rand(71, 32)
    tables = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    out = attend(k=k, v=k, cache_seqlens=70, **tables, **cache)
    q, k = (torch.cat([t[0, ..., :448], oracle.turn(t[0, ..., 448:], *tables.values(), [70], True)], 2) for t in (q, k))
    assert (stored(71)[70:] - k).norm() < 0.04 * k.double().norm()
    oracle.assert_attention(out[0], q, stored(71), stored(71))


X, CACHE, LSE = torch.zeros(1, 2, 2, 8), torch.zeros(1, 4, 2, 8), torch.zeros(1, 2, 2)
NEAR = CACHE.clone()
SPLIT = {"q": torch.zeros(1, 2, 2, 16), "rope_cache": CACHE.clone(), "key_ratio": 1}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"cache_seqlens": None}, "without cache_seqlens"),
        ({"cache_seqlens": 20}, "at most the capacity, 19"),
        ({"cache_seqlens": torch.tensor([20])}, "has length 20, expected 0 to 19"),
        ({"key_ratio": 0}, "key_ratio is 0"),
        ({"key_ratio": -1}, "key_ratio is -1"),
        ({"k": X, "v": X}, "with an append"),
        ({"window_size": (3, 0)}, "with a window"),
        ({"attention_chunk": 2}, "with attention_chunk"),
        ({"alibi_slopes": torch.ones(2)}, "with alibi_slopes"),
        ({"tree_mask": torch.tensor([[1, 3]])}, "with tree_mask"),
        ({"cache_leftpad": torch.tensor([0])}, "with cache_leftpad"),
        ({"key_indices": torch.ones(1, 2, 1, 1).int()}, "has entry 1, expected 0 to 0"),
        ({"prior": X}, "expected the pair"),
        ({"prior": (X[:, :1], LSE)}, "prior's out has shape"),
        ({"prior": (X, LSE.double())}, r"prior.1. is float64"),
        ({"prior": (CACHE[:, 1:3], LSE), "out": CACHE[:, :2], "k_cache": X, "v_cache": X}, "overlaps prior's out"),
        ({"rope_cache": CACHE}, r"q has shape .*D \+ R"),
        (SPLIT | {"v_cache": CACHE.clone()}, "expected v_cache to be k_cache"),
        (SPLIT | {"qv": X}, "rope_cache is given with qv"),
        (SPLIT | {"rope_cache": X}, "rope_cache has shape"),
        ({"window_cache": CACHE}, "expected a dict"),
        ({"window_cache": {"k_cache": CACHE, "scales": X}}, "window_cache has 'scales'"),
        ({"window_cache": {"k_cache": CACHE[..., :4]}}, "k_cache has shape .*in window_cache"),
        ({"window_cache": {"k_cache": CACHE}, "prior": (X, LSE)}, "window_cache is given with a prior"),
        ({"window_cache": {"k_cache": CACHE, "cache_seqlens": torch.tensor([5])}}, "has length 5, expected 0 to 4"),
        ({"window_cache": {"k_cache": NEAR}, "out": NEAR[:, :2]}, "overlaps k_cache.*in window_cache"),
    ],
)
def test_refusals(change, words):
    call = {"q": X, "k_cache": CACHE, "v_cache": CACHE, "cache_seqlens": 4, "key_ratio": 4}
    with pytest.raises((TypeError, ValueError), match=words):
        rapt.flash_attn_with_kvcache(**call | change)


@pytest.mark.parametrize(
    "change",
    [{"keep_last": 4}, {"keep_last": -1}, {"key_block": 0}, {"key_block": -2}, {"open_group": True}, {"key_ratio": 2}],
)
def test_refusals_of_selecting(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        rapt.select_keys(X, None, CACHE[:, :, :1], 3, **change)


def a_layer(x, gates, q, near, cache, state, lengths):
    slots = torch.arange(len(x), device=x.device)
    rapt.compress_keys(x, gates, cache, 4, state=state, state_indices=slots, cache_seqlens=lengths)
    common = {"cache_seqlens": lengths + x.shape[1], "key_ratio": 4, "causal": True}
    indices = rapt.select_keys(q[:, :, :1], None, cache, 3, keep_last=1, **common)
    out, lse = prior = rapt.flash_attn_func(q, near, near, return_softmax_lse=True)
    rapt.flash_attn_with_kvcache(
        q, cache, cache, key_indices=indices, prior=prior, out=out, softmax_lse=lse, return_softmax_lse=True, **common
    )
    window = {"k_cache": near, "cache_seqlens": lengths % 7}
    return out + rapt.flash_attn_with_kvcache(q, cache, cache, window_cache=window, window_size=(3, 0), **common)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_layer_compiles(here, backend):
    compiled = torch.compile(a_layer, backend=backend, fullgraph=True, dynamic=True)
    for b, n in ((2, 7), (3, 9)):
        shapes = ((b, n, 32), (b, n, 32), (b, n, 5, 16), (b, 6, 1, 16), (b, 11, 1, 16), (b, 8, 64))
        eager = [here.to(x) for x in (*map(torch.randn, shapes), torch.arange(b) + 17)]
        ours = [x.clone() for x in eager]
        torch.testing.assert_close((compiled(*ours), ours), (a_layer(*eager), eager), rtol=0, atol=0)


@needs_gpu
def test_a_layer_replays_in_a_graph():
    """Groups close in some steps and not in others."""
    shapes = ((3, 1, 128), (3, 1, 128), (3, 1, 20, 64), (3, 6, 1, 64), (3, 11, 1, 64), (3, 8, 256))
    eager = [*(torch.randn(shape).bfloat16().cuda() for shape in shapes), torch.tensor([17, 2, 30]).cuda()]
    a_layer(*eager)
    ours, graph = [x.clone() for x in eager], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = a_layer(*ours)
    for _ in range(9):
        graph.replay()
        torch.testing.assert_close((out, ours), (a_layer(*eager), eager), rtol=0, atol=0)
        for arguments in (eager, ours):
            arguments[0].mul_(-1.5), arguments[-1].add_(1)


@pytest.mark.parametrize("rows", [V4_ROWS, {"cache": "nvfp4"}, {}], ids=["v4", "nvfp4", "bf16"])
@pytest.mark.parametrize("spoiled", ["key_indices", "block_table", "window's block_table"])
@pytest.mark.parametrize("batch, entries", [(2, 2048), (150, 2048), (150, 192)], ids=["split", "whole", "few_keys"])
def test_a_bad_entry_or_page_spoils_its_sequence_alone(gpu, rows, spoiled, batch, entries):
    _, planes = draw_rows(Attending((), **rows), 2048)
    call = {name: gpu.to(x.unflatten(0, (-1, 64))) for name, x in planes.items()}
    call |= {
        "q": gpu.randn(batch, 1, 128, 512), "v_cache": call["k_cache"], "cache_seqlens": 8192, "key_ratio": 4,
        "block_table": gpu.tensor([range(32)] * batch), "provider": gpu.provider,
        "key_indices": gpu.tensor([[[range(2048 - entries, 2048)]]] * batch),
    }  # fmt: skip
    holder = call
    if spoiled.startswith("window"):
        spoiled, holder = "block_table", {name: call[name] for name in planes}
        holder |= {"block_table": call["block_table"].clone(), "cache_seqlens": gpu.tensor([1900] * batch)}
        call |= {"window_cache": holder, "window_size": (127, 0)}
    wanted = rapt.flash_attn_with_kvcache(**call)
    holder[spoiled][1, ..., -3] = 5000
    out = rapt.flash_attn_with_kvcache(**call)
    with pytest.raises(ValueError, match=f"{spoiled}: .*sequence 1"):
        rapt.check()
    assert out[1].isnan().all() and torch.equal(out[0], wanted[0]) and torch.equal(out[2:], wanted[2:])


def test_a_backward_pass_raises():
    x, cache = torch.randn(1, 4, 8, requires_grad=True), torch.zeros(1, 1, 1, 8)
    rapt.compress_keys(x, None, cache, 4)
    for result in (cache, rapt.flash_attn_func(X, X, X, prior=(x.view_as(X), LSE))):
        with pytest.raises(NotImplementedError):
            result.sum().backward()


FEATURES = (
    "compress_keys",
    "key_ratio",
    "prior",
    "rope_cache",
    "select_blocks",
    "select_by_head",
    "select_formats",
    "window_cache",
)


@pytest.mark.parametrize("feature", FEATURES)
def test_who_has_them(feature):
    wanted = [p.name for p in rapt.providers() if p.name in ("cpu", "cuda", "reference")]
    assert [p.name for p in rapt.providers() if feature in p.features] == wanted
    assert rapt.supports("cpu", "bfloat16", 128, features=feature)
    assert f"it lacks {feature}" in rapt.supports("cpu", "bfloat16", 128, features=feature, provider="aten").reason
