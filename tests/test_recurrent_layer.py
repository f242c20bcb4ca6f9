"""A whole recurrent layer: the convolution, `recent`, drafts and the gated norm, for the delta rule and Mamba-2."""

import dataclasses
import itertools
import math

import oracle
import pytest
import rapt
import torch
from conftest import Target, cpu_threads
from hypothesis import given, settings
from hypothesis import strategies as st
from recurrent_cases import HARD, Delta
from recurrent_layers import Engine, Layer, Request, check_conv, check_layer
from torch.utils._pytree import tree_leaves, tree_map

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
KDA = Delta("channel", "bounded", sigmoid=True, narrow_gates=True)
RULES = {"head": Layer(), "channel": Layer(KDA, norm="sigmoid"), "mamba2": Layer(None)}
rules = pytest.mark.parametrize("layer", RULES.values(), ids=RULES)
few = settings(max_examples=max(settings().max_examples // 4, 10))


@st.composite
def layers(draw):
    gate, activation = (
        draw(st.sampled_from(["head", "channel", ""])),
        draw(st.sampled_from(["", "softplus", "bounded"])),
    )
    delta = Delta(
        gate, activation, group=draw(st.integers(1, 3)), sigmoid=draw(st.booleans()), narrow_gates=draw(st.booleans())
    )
    sizes, drafts = st.sampled_from([8, 16, 24, 64, 128, 136, 13]), draw(st.sampled_from([0, 3, 15, 1, None]))
    narrow_pool = draw(st.booleans())
    return Layer(
        draw(st.sampled_from([delta, delta, None])), draw(st.sampled_from(DTYPES)), draw(st.integers(1, 2)),
        (draw(sizes), draw(sizes)), draw(st.sampled_from([4, 4, 3, 2, 0])),
        draw(st.sampled_from(["silu", "sigmoid", ""])),
        drafts, drafts is not None and not narrow_pool and draw(st.booleans()), draw(st.booleans()), narrow_pool,
        draw(st.booleans()), draw(st.sampled_from(["plain", "padded", "unaligned"])),
        draw(st.sampled_from([torch.int32, torch.int64])),
    )  # fmt: skip


def draw_requests(draw, slots, lengths):
    """No slot that one writes is another's."""
    free, requests = draw(st.permutations(range(slots))), []
    shared = free.pop()
    while len(free) > 1 and (not requests or draw(st.booleans())):
        length, own, other = draw(lengths), free.pop(), free.pop()
        named = (
            st.dictionaries(st.integers(0, length - 1), st.sampled_from([own, other]), max_size=3)
            if length
            else st.just({})
        )
        source, destination = (
            draw(st.sampled_from([own, own, shared, -1])),
            draw(st.sampled_from([own, own, other, -1])),
        )
        requests.append(Request(length, source, destination, checkpoints=draw(named) if draw(st.booleans()) else {}))
    return requests


@given(layer=layers(), data=st.data())
@few
def test_any_steps(own, layer, data):
    torch.manual_seed(0)
    engine, draw, masks = Engine(own, layer), data.draw, {}  # the masks of each slot's provisional tokens
    most = 0 if layer.drafts is None else layer.drafts + 1
    for _ in range(draw(st.integers(1, 5))):
        lengths = st.sampled_from([1, most, 0, 2, 15, 16, 17, 37])
        packed, requests = draw(st.booleans()), []
        for r in draw_requests(draw, layer.slots, lengths if packed else st.just(draw(lengths))):
            is_tree = r.length <= most and draw(st.booleans())
            parents = tuple(draw(st.integers(-1, t - 1)) for t in range(r.length * is_tree))
            kept = (
                draw(st.sampled_from([*masks[r.source], 0]))
                if masks.get(r.source)
                else draw(st.sampled_from([-1, 77]))
                if most
                else -1
            )
            requests.append(
                dataclasses.replace(
                    r, kept=kept, parents=parents, provisional=not most or draw(st.sampled_from([True, True, False]))
                )
            )
        engine.step(*requests, packed=packed, spare=packed * draw(st.integers(0, 2)))
        for r in requests:
            masks |= dict.fromkeys([*r.checkpoints.values(), r.destination])
            if r.provisional and r.length <= most and r.destination >= 0:
                masks[r.destination] = r.masks() if r.parents else [-1, *(2**n - 1 for n in range(1, r.length + 1))]
    engine.assert_pools({slot: draw(st.sampled_from(kept)) for slot, kept in masks.items() if kept})


@given(data=st.data())
@few
def test_any_convolution(own, data):
    torch.manual_seed(0)
    draw, lengths = data.draw, st.sampled_from([1, 0, 2, 3, 9, 64, 65, 130, 300])
    packed = draw(st.booleans())
    check_conv(
        own, draw_requests(draw, 6, lengths if packed else st.just(draw(lengths))), packed=packed,
        channels=draw(st.sampled_from([24, 1, 7, 256, 516, 1030])), width=draw(st.integers(2, 4)),
        dtype=draw(st.sampled_from(DTYPES)), activation=draw(st.sampled_from(["silu", None])),
        extras=draw(st.booleans()),
        layout=draw(st.sampled_from(["plain", "padded", "unaligned"])), spare=packed * draw(st.integers(0, 2)),
        size=draw(st.sampled_from([1, 1e-3, 40])),
    )  # fmt: skip


@pytest.mark.parametrize("gate", ["head", "channel"])
@pytest.mark.parametrize("values", HARD)
def test_hard_values(own, gate, values):
    layer = Layer(Delta(gate, values=values), torch.float16 if gate == "head" else torch.float32, width=0, drafts=3)
    check_layer(own, layer, [Request(40)], *[[Request(3)]] * 7, [Request(30)])


@pytest.mark.parametrize("size", [1e-4, 4000])
def test_fp16_outputs_that_only_the_norm_brings_into_range(own, size):
    layer = Layer(dtype=torch.float16, width=0, sizes=(size, size if size < 1 else 1e7))
    check_layer(own, layer, [Request(1, 1, 1), Request(40)], [Request(1)])


@rules
def test_a_decode_seldom_writes_the_state(own, layer):
    engine, writes = Engine(own, layer), 0
    for _ in range(50):
        before = engine.pools["state"].clone()
        engine.step(Request(1), packed=False)
        writes += not torch.equal(before, engine.pools["state"])
    assert writes == 3
    engine.assert_pools({0: -1})


@rules
@pytest.mark.parametrize("drafts", [None, 0, 2])
def test_many_decodes_in_a_step(own, layer, drafts):
    """A thread of the CPU takes several requests of a head at a time, with padding, forks and new ones among them."""
    engine, most = Engine(own, dataclasses.replace(layer, key_heads=2, drafts=drafts, slots=24)), (drafts or 0) + 1
    for step in range(7):
        requests = [Request(most - slot % most, slot, slot) for slot in range(23)]
        requests[step], requests[step + 5] = Request(0, -1, -1), Request(1, -1, step + 5)
        requests[step + 9], requests[22 - step] = Request(most, 23, step + 9), Request(1, 23, 22 - step)
        with cpu_threads(1):
            engine.step(*requests)
    engine.assert_pools(dict.fromkeys(range(23), -1))


@rules
def test_a_token_that_is_not_kept_leaves_no_trace(own, layer):
    engine = Engine(own, dataclasses.replace(layer, drafts=4))
    for parents, kept, spoiled in (((), 0b11, 2), ((-1, 0, 0, 2, 1), 0b1101, 1), ((), 0, 0)) * 3:
        tokens = engine.tokens(5)
        engine.step(Request(5, 0, 1, parents=parents), tokens=tokens)
        for x in tokens.values():
            x[spoiled] = math.nan
        engine.call([Request(5, 0, 1, parents=parents)], tokens)
        engine.step(Request(2, 1, 0, kept), Request(33, 1, 2, kept))


@rules
def test_slots_move_between_providers_as_bytes(own, layer):
    layer = dataclasses.replace(layer, drafts=2, dims=(20, 12))
    engine = Engine(own, layer)
    for i, length in enumerate((1, 3, 21, 2, 3, 1, 3, 3, 3, 2)):
        pools = engine.pools
        if i % 2:
            engine.target, engine.memory.device = dataclasses.replace(own, provider="reference", device="cpu"), "cpu"
            engine.pools = {name: x.cpu() for name, x in pools.items()}
        engine.step(Request(length))
        for name, x in pools.items():
            x.copy_(engine.pools[name])
        engine.target, engine.memory.device, engine.pools = own, own.device, pools


@pytest.mark.parametrize(
    "layer",
    [
        *RULES.values(),
        Layer(KDA, torch.float32, dims=(130, 150), transposed=True),
        Layer(dims=(128, 128), transposed=True),
        Layer(KDA, dims=(128, 120), transposed=True, width=2, extras=True),
        Layer(dtype=torch.float16, dims=(128, 64)),
    ],
    ids=[*RULES, "fp32", "128", "channels_128", "fp16"],
)
def test_a_token_has_the_same_bits_however_its_request_is_cut(own, layer):
    engine = Engine(own, dataclasses.replace(layer, drafts=7, invariant=True))
    tokens, others = engine.tokens(90), engine.tokens(40)
    whole = engine.call([Request(90, 5, 0, checkpoints={20: 1, 31: 2, 32: 3})], tokens, packed=False)

    def run(first, end, source, kept=-1, wrong=0, **options):
        """The last `wrong` tokens are other ones. A neighbour comes first."""
        given = {name: torch.cat([others[name][:3], x[first:end], others[name][:wrong]]) for name, x in tokens.items()}
        out = engine.call([Request(3, 5, 0), Request(end - first + wrong, source, 4, kept, **options)], given)
        assert oracle.same_bits(out[3 : 3 + end - first], whole[first:end]), (first, end)

    for slot, first in ((1, 21), (2, 32), (3, 33)):
        run(first, 60, slot)
    for first, end in itertools.pairwise((0, 1, 2, 15, 16, 17, 50, 50, 56, 64, 65, 90)):
        run(first, end, 4 if first else 5, provisional=first != 50)
    run(0, 9, 5)
    kept = -1
    for first, end in itertools.pairwise((9, 14, 17, 18, 18, 25, 30, 37, 44, 48, 49)):
        chain = tuple(range(-1, 7)) if first % 2 else ()
        run(first, end, 4, kept, wrong=8 - (end - first), parents=chain)
        kept = 2 ** (end - first) - 1


@rules
def test_a_long_prompt_has_the_bits_of_its_pieces_in_any_layout(own, layer):
    engine = Engine(own, dataclasses.replace(layer, dims=(128, 72), drafts=3, invariant=True))
    tokens = engine.tokens(420)
    whole = engine.step(Request(420, 5, 0), tokens=tokens)
    bounds = (0, 1, 2, 5, 21, 200, 201, 420)
    for layout, (first, end) in zip(itertools.cycle(("plain", "unaligned")), itertools.pairwise(bounds)):
        engine.memory.case = dataclasses.replace(engine.memory.case, layout=layout)
        piece = Request(end - first, 4 if first else 5, 4, checkpoints={90: 1, 150: 2} if first == 201 else {})
        assert oracle.same_bits(engine.call([piece], {n: x[first:end] for n, x in tokens.items()}), whole[first:end])


@rules
def test_a_draft_that_is_nan_changes_no_bit_before_it(own, layer):
    engine = Engine(own, dataclasses.replace(layer, drafts=4, invariant=True))
    engine.step(Request(13, 5, 0))
    tokens = engine.tokens(5)
    clean = engine.call([Request(5, 0, 1)], tokens)
    for spoiled, name in itertools.product((1, 4), tokens):
        given = tokens | {name: tokens[name].clone().index_fill(0, torch.tensor(spoiled), math.nan)}
        out = engine.call([Request(5, 0, 1)], given)
        assert oracle.same_bits(out[:spoiled], clean[:spoiled]) and out[spoiled].isnan().all(), (spoiled, name)


def test_the_bytes_of_version_1(own):
    """With these inputs every provider's arithmetic is exact."""
    size = rapt.recent_bytes(2, 1, 2, 3, "float16", channel_gates=True, conv_width=2, drafts=2)
    assert size == 2 * (32 + 4 * 48 + 18 * 64)
    state, recent = own.to(torch.zeros(1, 2, 2, 3)), own.to(torch.zeros(1, size, dtype=torch.uint8))
    x = own.to(32 + torch.arange(40, dtype=torch.float16).view(1, 4, 10))
    g, beta = own.to(-torch.arange(16.0).view(1, 4, 2, 2)), own.to(torch.arange(8.0).view(1, 4, 2) / 8192)
    qkv = x[..., None, :2], x[..., None, 2:4], x[..., 4:].unflatten(2, (2, 3))
    for tokens, masks in ((slice(1), [1]), (slice(1, 4), [1, 3, 5])):
        rapt.gated_delta_rule(
            *(y[:, tokens] for y in (*qkv, g, beta)), state, own.tensor([0]), own.tensor([0]), recent=recent, drafts=2,
            conv_weight=own.to(torch.tensor([[0, 2.0]]).expand(10, 2)), tree_mask=own.tensor([masks], torch.int64),
            provider=own.provider,
        )  # fmt: skip

    def padded(*values):
        return torch.cat(
            [torch.nn.functional.pad(y.cpu().contiguous().view(torch.uint8), (0, -y.nbytes % 16)) for y in values]
        )

    header = bytes.fromhex("01010102 0200 0300 02000000 01000000 02000000 01030100 1031547698badcfe")
    for head, record in enumerate(recent.cpu().view(2, -1)):
        q, k, v = qkv[0][0, :, 0], qkv[1][0, :, 0], qkv[2][0, :, head]
        ring = [padded(q[t], k[t], v[t]) for t in (3, 0, 1, 2)]
        rows = [padded(torch.tensor([0, beta[0, t, head], 1, 0]), 2 * k[t], 2 * v[t], g[0, t, head]) for t in range(4)]
        expected = torch.cat([torch.tensor(list(header), dtype=torch.uint8), *ring, *rows])
        assert torch.equal(record[: len(expected)], expected) and not record[len(expected) :].any()
    assert not state.any()


def _other_sizes(engine):
    other = Engine(engine.target, dataclasses.replace(engine.layer, dtype=torch.float16))
    other.call([Request(1, 0, 1)], other.tokens(1))
    engine.pools["recent"][1] = other.pools["recent"][1]


@pytest.mark.parametrize("length", [2, 40])
@pytest.mark.parametrize(
    ("fields", "spoil", "message"),
    [
        ({"kept": 0b110}, None, "kept: request 1 has 6, .* 4 provisional"),
        ({"kept": 0b0111}, None, "kept: request 1 has 7"),
        ({"kept": -1}, None, "kept: request 1 has -1"),
        ({"kept": -2}, None, "kept: request 1 has -2"),
        ({"kept": 1 << 40 | 1}, None, "kept: request 1"),
        ({}, lambda engine: engine.pools["recent"][1].random_(1, 256), "recent: request 1 has slot 1"),
        ({}, _other_sizes, "recent: request 1 has slot 1"),
        ({}, lambda engine: engine.pools["recent"][1].view(2, -1)[:, 20].fill_(30), "recent: request 1"),
        ({"source": 6}, None, "initial_state_indices: request 1 has slot 6"),
    ],
)
def test_bad_values(own, length, fields, spoil, message):
    engine = Engine(own, Layer(drafts=3))
    engine.step(Request(4, 0, 1, parents=(-1, 0, 0, 2)))
    if spoil:
        spoil(engine)
    requests = [Request(length, 0, 2), Request(length, **{"source": 1, "destination": 3, "kept": 1} | fields)]
    assert_faulted(engine, requests, message)


def assert_faulted(engine, requests, message):
    """The last request is the bad one."""
    before, tokens = (
        {name: x.clone() for name, x in engine.pools.items()},
        engine.tokens(sum(r.length for r in requests)),
    )
    with pytest.raises(ValueError, match=message):
        out = engine.call(requests, tokens)
        assert out[-requests[-1].length :].isnan().all() and out[: -requests[-1].length].isfinite().all()
        rapt.check()
    unwritten = [
        slot
        for slot in range(6)
        if slot not in [r.destination for r in requests[:-1]] or not engine.target.finds_faults_late
    ]
    assert all(oracle.same_bits(x[unwritten], before[name][unwritten]) for name, x in engine.pools.items())


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ([1, 3, 6], "has 6 for token 2"),
        ([3, 2, 4], "has 3 for token 0"),
        ([1, 3, 5, 9, 17], "token ., expected -1, since it has more than drafts . 1 = 4"),
        ([-1] * 39 + [1], "has 1 for token 39"),
    ],
)
def test_masks_that_are_no_tree(own, masks, message, monkeypatch):
    monkeypatch.setattr(Request, "masks", lambda r: masks if r.parents else [-1] * r.length)
    assert_faulted(
        Engine(own, Layer(drafts=3)),
        [Request(2), Request(len(masks), 1, 1, parents=(1,))],
        f"tree_mask: request 1 .*{message}",
    )


@pytest.mark.parametrize("length", [1, 40])
def test_a_positive_rate_is_a_bad_value(own, length):
    engine = Engine(own, Layer(None))
    engine.weights["A"].fill_(0.5)
    assert_faulted(engine, [Request(length)], "A: head . has 0.5, expected 0 or less")


@pytest.mark.parametrize(
    ("slots", "kept", "channels", "message"),
    [
        ([0, 0], -1, 96, "slots: entries . and . both have slot 0"),
        ([6], -1, 96, "slots: entry 0 has slot 6"),
        ([0], 2, 96, "kept: request 0 has 2"),
        ([0], -1, 160, "recent: request 0 has slot 0"),
    ],
)
def test_bad_values_in_settling(own, slots, kept, channels, message):
    engine = Engine(own, Layer(drafts=1))
    engine.step(Request(2))
    pools = engine.pools | {"conv_state": own.randn(6, channels, 3)}
    before = {name: x.clone() for name, x in pools.items()}
    with pytest.raises(ValueError, match=message):
        rapt.settle_states(
            **pools, slots=own.tensor(slots), kept=own.tensor([kept] * len(slots)), provider=own.provider
        )
        rapt.check()
    assert all(oracle.same_bits(x, before[name]) for name, x in pools.items())


@rules
def test_settled_slots_stay_usable(own, layer):
    engine = Engine(own, dataclasses.replace(layer, drafts=3))
    for kept in (0b1101, 0, 0b11):
        engine.step(Request(7))
        engine.step(Request(4, parents=(-1, 0, 0, 2)))
        rapt.settle_states(**engine.pools, slots=own.tensor([0]), kept=own.tensor([kept]), provider=own.provider)
        engine.model[0] = [engine.read(0, kept)]
        engine.step(Request(2, kept=12345))
    engine.assert_pools()


@pytest.mark.parametrize("clash", [False, True])
def test_thousands_of_requests(here, clash):
    """Past a thousand, the GPU compares their slots in a kernel of its own."""
    count = 3000
    x, slots = here.randn(count, 1, 8), here.to(torch.randperm(count))
    pool, destinations = here.to(torch.zeros(count, 8, 1, dtype=x.dtype)), slots.clone()
    if not clash:
        rapt.causal_conv(x, here.randn(8, 2), pool, slots, destinations)
        assert torch.equal(pool[slots], x.mT)
        return
    destinations[2900] = slots[7]
    with pytest.raises(ValueError, match=r"final_state_indices: request (7|2900) has slot .* request (7|2900) also"):
        out = rapt.causal_conv(x, here.randn(8, 2), pool, slots, destinations)
        assert out.isnan().any(2).nonzero()[:, 0].tolist() == [7, 2900] and not pool[slots[7]].any()
        rapt.check()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"conv_weight": torch.ones(96, 5)}, ValueError, "conv_weight has width 5, expected 2 to 4"),
        ({"conv_weight": torch.ones(95, 4)}, ValueError, r"conv_weight has shape \[95, 4\]"),
        ({"conv_weight": None, "conv_bias": torch.ones(96)}, ValueError, "conv_bias is given without conv_weight"),
        ({"recent": None}, ValueError, "conv_weight is given without conv_state or recent"),
        ({"conv_state": torch.ones(6, 96, 3)}, TypeError, "conv_state is float32"),
        ({"drafts": 1}, ValueError, r"recent has shape .*recent_bytes"),
        ({"drafts": 16}, ValueError, "drafts is 16, expected 0 to 15"),
        ({"recent": lambda x: torch.zeros(6, x.shape[1] + 8, dtype=x.dtype)[:, 8:]}, ValueError, "multiples of 16"),
        ({"recent": None, "conv_weight": None, "kept": torch.tensor([1])}, ValueError, "kept is given without recent"),
        (
            {"recent": None, "conv_weight": None, "batch_invariant": True},
            ValueError,
            "batch_invariant is given without",
        ),
        ({"state": lambda x: x.bfloat16(), "batch_invariant": True}, ValueError, "state in bfloat16, expected float32"),
        ({"provisional": torch.tensor([1])}, TypeError, "provisional is int64, expected a tensor of bool"),
        ({"norm_weight": None}, ValueError, "norm_weight and norm_gate must be given together"),
        ({"norm_activation": "relu"}, ValueError, "norm_activation is 'relu', expected 'silu' or 'sigmoid'"),
        ({"norm_eps": -1}, ValueError, "norm_eps is -1"),
        ({"provider": "aten"}, NotImplementedError, "it lacks causal_conv, gated_norm, recent"),
    ],
)
def test_wrong_call(changes, error, message):
    engine, slots = Engine(Target("cpu"), Layer()), torch.tensor([0])
    tokens = engine.tokens(1)
    given = (
        {name: x[None] for name, x in (engine.layer.split(tokens.pop("x")) | tokens).items()}
        | engine.weights
        | engine.pools
    )
    given |= {name: x(given[name]) if callable(x) else x for name, x in changes.items()}
    with pytest.raises(error, match=message):
        rapt.gated_delta_rule(**given, initial_state_indices=slots, final_state_indices=slots)


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((4, 3, 8, 8), {}, "key_heads is 3, expected a divisor of heads, 4"),
        ((4, 2, 257, 8), {}, "key_size is 257"),
        ((4, 2, 8, 8), {"conv_width": 1}, "conv_width is 1"),
        ((4, 2, 8, 8), {"drafts": 2**70}, "drafts is"),
    ],
)
def test_wrong_sizes(sizes, options, message):
    with pytest.raises(ValueError, match=message):
        rapt.recent_bytes(*sizes, torch.bfloat16, **options)


def _operands(engine, requests):
    """A function of them that runs a step, and tensors for it."""
    layer, target = engine.layer, engine.target
    tokens = {name: target.to(x) for name, x in engine.tokens(40).items()}
    fixed = {name: target.to(x) for name, x in engine.weights.items()} | {"drafts": layer.drafts}

    def run(tokens, state, recent, slots, kept, bounds):
        given = {name: x for name, x in tokens.items() if name != "x"} | fixed | layer.split(tokens["x"])
        if not layer.delta:
            given |= {"x": given.pop("v"), "B": given.pop("k"), "C": given.pop("q"), "dt_softplus": True}
        return (rapt.gated_delta_rule if layer.delta else rapt.mamba2)(
            **given, state=state, recent=recent, initial_state_indices=slots, final_state_indices=slots, kept=kept,
            cu_seqlens=bounds,
        )  # fmt: skip

    return run, (tokens, *engine.pools.values(), *map(target.tensor, requests))


@rules
def test_a_graph_sees_new_lengths_slots_and_kept(gpu, layer):
    run, operands = _operands(
        Engine(gpu, dataclasses.replace(layer, drafts=2)), ([0, 1, -1], [-1, -1, -1], [0, 3, 4, 40])
    )
    twins, graph = [x.clone() for x in operands[1:3]], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run(*operands)
    for requests in (
        ([0, 1, -1], [-1] * 3, [0, 3, 5, 40]),
        ([1, 2, 0], [1, 0, 3], [0, 30, 33, 33]),
        ([2, -1, 1], [0] * 3, [0, 1, 1, 2]),
    ):
        for x, values in zip(operands[3:], requests, strict=True):
            x.copy_(gpu.tensor(values))
        graph.replay()
        assert oracle.same_bits(out, run(operands[0], *twins, *operands[3:]))
        assert all(map(oracle.same_bits, operands[1:3], twins))


@pytest.mark.parametrize("packed", [False, True])
@rules
def test_a_decode_is_one_kernel(gpu, layer, packed):
    engine = Engine(gpu, dataclasses.replace(layer, drafts=3, slots=20, dims=(128, 128)))
    before = sum(rapt.kernels().values())
    engine.call([Request(4, slot, slot) for slot in range(20)], engine.tokens(80), packed)
    assert sum(rapt.kernels().values()) == before + 1


def test_compiled(here):
    parts = [
        _operands(Engine(here, dataclasses.replace(RULES[name], drafts=2)), ([0, 1], [-1, -1], [0, 3, 40]))
        for name in ("head", "mamba2")
    ]
    x, weight = here.randn(2, 5, 8), here.randn(8, 3)

    def step(delta, mamba, pool):
        outs = parts[0][0](*delta), parts[1][0](*mamba), rapt.causal_conv(x, weight, pool, delta[3], delta[3])
        rapt.settle_states(*delta[1:4])
        return outs

    operands = (parts[0][1], parts[1][1], here.randn(2, 8, 2))
    twins = tree_map(torch.clone, operands)
    results = torch.compile(step, fullgraph=True, backend="inductor" if here.device == "cuda" else "aot_eager")(
        *operands
    )
    assert all(map(oracle.same_bits, tree_leaves((results, operands)), tree_leaves((step(*twins), twins))))
