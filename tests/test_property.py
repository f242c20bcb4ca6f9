"""Every feature in combination, against the float64 formula."""

import dataclasses

import pytest
import torch
from cases import Case, Sequence, check_case
from conftest import ISAS, Target
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from small_formats import FORMATS

one_of = st.sampled_from


def sometimes(strategy, default):
    return st.one_of(st.just(default), strategy)


@st.composite
def cases(draw, target):
    """Within what the provider declares."""
    declared = target.info

    def feature(name, strategy, off):
        return draw(strategy) if name in declared.features else off

    def rarely(name, values, off, times=5):
        return feature(name, one_of([off] * (times - 1) * len(values) + values), off)

    entry = draw(one_of(["kvcache", "varlen", "ragged", "dense"]))
    cached, packed = entry in ("kvcache", "ragged"), entry in ("varlen", "ragged")
    append, seqused = cached and draw(st.booleans()), entry == "varlen" and draw(st.booleans())
    count = draw(one_of([1, 2, 3, 5, 0]))
    tree = count > 0 and rarely("tree_mask", [True], False)
    flat_tree = tree and feature("tree_positions", one_of([False, False, True]), True)
    most_queries = 64 if flat_tree or (tree and not packed) else 200
    q_lens = st.one_of(st.integers(1, 4), st.integers(0, 40), st.integers(41, most_queries))
    k_lens, new_lens = st.one_of(st.integers(0, 40), st.integers(41, 700)), st.integers(0, 20 * append)
    if not packed:
        q_lens, new_lens = st.just(draw(q_lens)), st.just(draw(new_lens))
    if entry == "dense":
        k_lens = st.just(draw(k_lens))
    padded = cached and feature("cache_leftpad", st.booleans(), False)
    sequences = []
    for _ in range(count):
        stored = -1 if (cached or seqused) and draw(st.integers(0, 7)) == 7 else draw(k_lens)
        leftpad = draw(st.integers(0, max(stored, 0))) if padded else 0
        sequences.append(Sequence(draw(q_lens), stored, draw(new_lens), leftpad))
    invariant = rarely("batch_invariant", [True], False)
    size = st.one_of(one_of([64, 96, 128, 192, 256]), st.integers(1, 32).map(lambda n: 8 * n), st.integers(1, 256))
    dim = draw(size)
    dim, dim_v = rarely(
        "value_size",
        [(dim, draw(size)), (192, 128), (576, 512), (dim + 320, draw(size)), (dim + 256, dim + 256), (64, 512)],
        (dim, 0),
        3,
    )
    dtypes = [getattr(torch, name) for name in declared.dtypes]
    dtype = draw(one_of(dtypes[:2] + dtypes))
    side = st.one_of(st.just(-1), st.integers(0, 12), st.integers(13, 300))
    fp8 = "" if dtype == torch.float32 else rarely("fp8_cache", ["none", "one", "heads", "batch"], "", 3)
    qv = rarely("qv", [True], False, 2 if dim == 64 else 9)
    latent = 0 < dim_v <= dim and draw(st.booleans())
    fp8_queries = bool(fp8) and rarely("fp8_queries", [True], False, 3)
    may_differ = qv or rarely("qv", [True], False)
    sides = draw(one_of(["kv", "v", "v", "k"])) if may_differ and not (latent or fp8_queries) else "kv"
    groups = [
        rarely("token_scales", [n for n in (1, 2, 4, 9) if size % n == 0], 0, 2) if fp8 and side in sides else 0
        for side, size in zip("kv", (dim, dim_v or dim), strict=True)
    ]
    chosen = rarely("key_indices", [0, 1, 5, 33, 150], None, 4) if sequences else None
    return Case(
        chosen=chosen,
        block=draw(one_of([1, 1, 3, 16, 64, 100, 10**6] if (chosen or 0) < 30 else [1, 1, 2])),
        heads_choose=draw(st.booleans()),
        fp8_queries=fp8_queries,
        fp8_sides=sides,
        groups=(groups[0], 0 if latent else groups[1]),
        qv=qv,
        entry=entry,
        sequences=tuple(sequences),
        dtype=dtype,
        kv_heads=draw(one_of([1, 2, 3])),
        group=draw(one_of([1, 2, 3, 4, 6, 8, 17])),
        dim=dim,
        dim_v=dim_v,
        page=0 if entry == "dense" else draw(one_of([0, 0, 1, 3, 8, 16, 24, 64, 100, 256])),
        layout=draw(one_of(["plain", "head_major", "interleaved", "padded", "plain", "unaligned"])),
        index_dtype=draw(one_of([torch.int32, torch.int64])),
        causal=draw(st.booleans()),
        window=(-1, -1) if flat_tree else draw(sometimes(st.tuples(side, side), (-1, -1))),
        scale=draw(one_of([None, None, None, 0.05, 0.0, -0.07])),
        softcap=feature("softcap", one_of([0.0, 0.0, 0.0, 1.5, 50.0]), 0.0),
        alibi=feature("alibi", one_of(["", "", "", "heads", "batch"]), "") if sequences and not flat_tree else "",
        append=append,
        rotary_pairs=feature("rotary", one_of([0, dim // 2, dim // 5]), 0) if append and not flat_tree else 0,
        rotary_interleaved=draw(st.booleans()),
        rotary_fp32=draw(st.booleans()),
        remap=cached and draw(st.booleans()),
        seqused=seqused,
        spare_queries=draw(one_of([0, 0, 1, 9])) if packed else 0,
        seed=draw(st.integers(0, 1000)),
        sinks=rarely("sinks", ["float32", "narrow"], "", 4),
        fp8=fp8,
        chunk=0 if flat_tree else rarely("attention_chunk", [1, 7, 64, 150], 0),
        tree=tree,
        bias=rarely("bias", ["bool", "float32", "narrow"], "", 3) if sequences and not packed else "",
        bias_axes=draw(one_of(["bhqk", "bqk", "hqk", "bk", "qk", "bhq"])),
        invariant=invariant,
        shared_prefix=not invariant and draw(one_of([False, False, True])),
        spare_keys=draw(one_of([0, 0, 2**15])),
        latent=latent,
    )


@given(data=st.data())
def test_any_case(target, data):
    try:
        check_case(data.draw(cases(target)), target)
    except NotImplementedError:
        reject()


@st.composite
def small_cases(draw, target):
    """Any case, with a small cache for K, for V, or for both."""
    case = draw(cases(target))
    usual = [(64, 0), (128, 0), (256, 0), (576, 512)]
    dim, dim_v = draw(one_of([*usual, (-case.dim // 16 * -16, -case.dim_v // 16 * -16)]))
    latent = dim_v and dim_v <= dim and (case.latent or dim == 576)
    names = one_of([*FORMATS, "int8", "int4", "nvfp4"])
    first = draw(names)
    small = [first, first if latent else draw(st.one_of(st.just(first), names, st.just("")))]
    small = small[:: draw(one_of([1, -1]))]
    groups = []
    for name, size, side in zip(small, (dim, dim_v or dim), "kv", strict=True):
        widths = [*[{"nvfp4": 16, "mxfp4": 32}.get(name, size)] * 3, size, 64, 32, 16, 8]
        width = draw(one_of([n for n in widths if size % n == 0 and not (latent and dim_v % n)]))
        groups.append(size // width if name or (case.fp8 and side in case.fp8_sides and case.seed % 2) else 0)
    return dataclasses.replace(
        case, dim=dim, dim_v=dim_v, latent=bool(latent), small=tuple(small),
        groups=(groups[0], 0 if latent else groups[1]), rotary_pairs=min(case.rotary_pairs, dim // 2),
        fp8_queries=case.fp8_queries and set(small) <= {"mxfp8", ""},
    )  # fmt: skip


@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_any_small_cache(own, data):
    check_case(data.draw(small_cases(own)), own)


@st.composite
def layer_cases(draw, target):
    """Any case or a usual decode, with some of the rest of a layer."""
    case = draw(st.one_of(cases(target), small_cases(target)))
    sequences = case.sequences or (Sequence(1, 5),)
    if draw(st.booleans()):
        sequences = tuple(Sequence(1 + s.q_len % 3 * (case.seed % 2), s.stored) for s in sequences)
        case = dataclasses.replace(
            case, softcap=0, alibi="", remap=False, chunk=0, tree=False, bias="", invariant=False, chosen=None,
            shared_prefix=False, scale=None, spare_queries=0, layout=case.layout.replace("unaligned", "plain"),
        )  # fmt: skip
    is_packed = case.entry in ("varlen", "ragged") or len({s.q_len for s in sequences}) > 1
    pairs = draw(one_of([0, case.dim // 2, case.dim // 2, case.dim // 4]))
    return dataclasses.replace(
        case, entry="ragged" if is_packed else "kvcache", append=True, rotary_pairs=pairs, fp8_queries=False,
        sequences=tuple(dataclasses.replace(s, new=s.q_len) for s in sequences), bias=case.bias * (not is_packed),
        norms=draw(one_of(["qk", "qk", "q", "k", ""])), positions=pairs > 0 and draw(st.booleans()),
        gate=draw(st.booleans()),
    )  # fmt: skip


@settings(max_examples=settings().max_examples // 3)
@given(data=st.data())
def test_any_layer(own, data):
    check_case(data.draw(layer_cases(own)), own)


EDGES = (1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 79, 80, 81, 95, 96, 97, 127, 128, 129, 191, 192, 193, 255, 256, 257)


@pytest.mark.parametrize("dim", [64, 96, 128, 192, 256])
@pytest.mark.parametrize(
    ("page", "group", "dtype", "causal"),
    [
        (0, 1, torch.float16, True),
        (16, 2, torch.bfloat16, True),
        (256, 1, torch.bfloat16, False),
        (1, 1, torch.float16, True),
    ],
)
def test_lengths_on_both_sides_of_tiles_and_pages(tiled, dim, page, group, dtype, causal):
    prompts = [Sequence(n, n) for n in EDGES]
    continued = [Sequence(q_len, n + 256) for n, q_len in zip(EDGES, (1, 70, 2, 20) * 7, strict=False)]
    sequences = (*prompts, *continued)
    check_case(Case("varlen", sequences, dtype, 1, group, dim, page=page, causal=causal), tiled)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize(
    "sequences",
    [
        pytest.param([(1, 20000)], id="one-long"),
        pytest.param([(1, 9000), (1, 0), (2, 700), (1, -1), *[(1, 30 + 7 * n) for n in range(40)]], id="ragged"),
        pytest.param([(40, 9000)], id="cached-prefix"),
        pytest.param([(1, 900), (150, 3000), (1, 2500), (3, 100), (70, 70)], id="mixed"),
    ],
)
def test_split_keys(tiled, dim, sequences):
    sequences = tuple(Sequence(*lengths) for lengths in sequences)
    check_case(Case("varlen", sequences, kv_heads=1, group=4, dim=dim, page=16, causal=True, seqused=True), tiled)


@pytest.mark.parametrize(
    "features",
    [
        {"page": 16, "append": True, "rotary_pairs": 32},
        {"page": 1, "dim": 128, "window": (3000, 0), "sinks": "float32", "index_dtype": torch.int64},
        {"dim": 96, "remap": True, "append": True, "alibi": "heads", "dtype": torch.float16},
    ],
    ids=["append", "window", "dense"],
)
@pytest.mark.parametrize(("kv_heads", "group", "q_len"), [(8, 4, 1), (8, 4, 4), (16, 3, 1), (32, 1, 3)])
def test_split_keys_of_one_request(gpu, features, kv_heads, group, q_len):
    sequences = (Sequence(q_len, 5001, q_len * ("append" in features)),)
    check_case(Case("kvcache", sequences, kv_heads=kv_heads, group=group, causal=True, **features), gpu)


@pytest.mark.parametrize(
    "features",
    [
        {"dim": 128, "page": 16},
        {"dim": 40, "dim_v": 24, "dtype": torch.float16, "window": (100, 0), "sinks": "float32"},
        {"dim": 64, "page": 3, "fp8": "heads"},
        {"dim": 128, "page": 16, "fp8": "batch", "dtype": torch.float16},
    ],
    ids=["paged", "dense", "fp8-64", "fp8-128"],
)
@pytest.mark.parametrize("batch", [1, 5, 40, 100])
def test_engine_step_on_the_smaller_decode_bodies(gpu, features, batch):
    """These leave out rotary, remapping and most masks, so drawn cases seldom reach them with an append."""
    sequences = tuple(Sequence(1 + b % 3, 2600 // batch + b % 7 * 19, 1 + b % 3) for b in range(batch))
    check_case(Case("ragged", sequences, kv_heads=8, group=4, causal=True, append=True, **features), gpu)


@pytest.mark.parametrize(("kv_heads", "group"), [(1, 71), (1, 128), (1, 300), (40, 1)])
@pytest.mark.parametrize("q_len", [1, 5])
def test_many_heads(target, kv_heads, group, q_len):
    sequences = (Sequence(q_len, 300), Sequence(q_len, 17))
    check_case(Case("kvcache", sequences, kv_heads=kv_heads, group=group, page=16, causal=True, alibi="heads"), target)


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("group", range(1, 9))
def test_cpu_decode_of_every_group(isa, group):
    """Each count of rows has its own kernel, and a thread goes on from an item to any other kind of item."""
    sequences = (Sequence(1, 1100), Sequence(1, 0), Sequence(9, 20), Sequence(1, 1), Sequence(1, -1), Sequence(1, 33))
    case = Case("ragged", sequences, group=group, dim=112, page=16, causal=True)
    check_case(case, Target(f"cpu:{isa}"))


def test_prompt_with_tall_items(target):
    """Enough rows that a matrix unit on one or two threads takes 1024 at a time."""
    check_case(Case("varlen", (Sequence(530, 600),), kv_heads=2, group=8, dim=32, page=16, causal=True), target)


def test_append_of_a_prompt_to_many_heads(target):
    check_case(
        Case("ragged", (Sequence(70, 9, 70), Sequence(1, 40, 1)), kv_heads=11, dim=136, page=16, append=True), target
    )
