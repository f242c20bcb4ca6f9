"""Lightning attention against its recurrence in float64."""

import math
import re

import oracle
import pytest
import rapt
import torch
from cases import CANARY
from conftest import Target, needs_gpu
from hypothesis import given
from hypothesis import strategies as st
from recurrent_cases import TOLERANCE, assert_close, check_requests, recurrence

every_dtype = pytest.mark.parametrize("dtype", list(TOLERANCE))
decode_and_prefill = pytest.mark.parametrize("tokens", [1, 70])
one_of = st.sampled_from


@given(data=st.data())
def test_any_requests(target, data):
    draw = data.draw
    torch.manual_seed(draw(st.integers(0, 1000)))
    packed, lengths = draw(st.booleans()), st.one_of(st.integers(0, 6), st.integers(7, 140))
    lengths = lengths if packed else st.just(draw(lengths))
    # Slots 0 and 1 are only read; request b owns slot b + 2.
    requests = [
        (draw(lengths), draw(one_of([b + 2, 0, 1, -1])), draw(one_of([b + 2, b + 2, -1])))
        for b in range(draw(one_of([1, 2, 4, 0])))
    ]
    size = st.one_of(one_of([64, 96, 128]), st.integers(1, 20).map(lambda n: 8 * n), st.integers(1, 256))
    dims = (draw(size), draw(size))
    check_requests(
        target, requests, dtype=draw(one_of(list(TOLERANCE))), heads=draw(one_of([1, 3])), dims=dims, packed=packed,
        slopes=draw(st.lists(one_of([0, 1e-3, 0.1, 2, 90, math.inf]), min_size=1, max_size=3)),
        spare=draw(one_of([0, 3])) * packed, scale=draw(one_of([1.0, 0.1, -2.0])), narrow_pool=draw(st.booleans()),
        layout=draw(one_of(["plain", "head_major", "interleaved", "padded", "unaligned"])),
        index_dtype=draw(one_of([torch.int32, torch.int64])),
    )  # fmt: skip


@decode_and_prefill
@pytest.mark.parametrize("narrow_pool", [False, True])
def test_fork_and_update_in_place(target, tokens, narrow_pool):
    check_requests(target, [(tokens, 3, 0), (tokens, 3, 6), (tokens, 5, 5)], narrow_pool=narrow_pool, packed=False)


@every_dtype
@pytest.mark.parametrize("tokens", [1, 63, 65, 257])
@pytest.mark.parametrize("dim", [64, 96, 128])
def test_slopes_and_part_filled_chunks(target, dtype, tokens, dim):
    check_requests(target, [(tokens, 1, 2)], dtype=dtype, heads=3, dims=(dim, dim), slopes=(0, 0.5, 2))


@decode_and_prefill
def test_no_source_padding_and_an_empty_request(target, tokens):
    check_requests(target, [(tokens, -1, 0), (tokens, -1, -1), (0, 1, 2), (0, -1, 4), (1, 3, 3), (tokens, 5, 5)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("lengths", [[2100], [1100, 1100], [1, 1300, 0, 513, 1025, 7, 600]])
def test_long_requests_with_few_heads(target, dtype, lengths):
    requests = [(n, b, b) for b, n in enumerate(lengths)]
    check_requests(target, requests, dtype=dtype, dims=(64, 72), slopes=(1e-3, 0), packed=len(lengths) > 2)


@decode_and_prefill
@pytest.mark.parametrize(
    ("sizes", "scale"), [((1e-3, 1, 1, 1e6), 1e-2), ((300, 300, 1e-3, 1), 1e-2), ((1, 0, 0, 1e-7), 1e6)]
)
def test_fp16_with_operands_outside_its_range(target, tokens, sizes, scale):
    check_requests(target, [(tokens, 0, 0)], dtype=torch.float16, sizes=sizes, scale=scale)


@every_dtype
def test_continuing_from_a_stored_state(target, dtype):
    q, k, v = (target.randn(1, 300, 2, 64, dtype=dtype) for _ in range(3))
    slope, pool = target.tensor([0.0, 0.02], torch.float32), target.randn(3, 2, 64, 64, dtype=torch.float32)

    def run(tokens, source, destination):
        indices = target.tensor([source]), target.tensor([destination])
        return rapt.lightning_attn(
            q[:, tokens], k[:, tokens], v[:, tokens], slope, pool, *indices, provider=target.provider
        )

    whole = run(slice(300), 0, 1)
    assert oracle.same_bits(whole, run(slice(300), 0, 1))
    assert_close(torch.cat([run(slice(256), 0, 2), run(slice(256, 300), 2, 2)], 1), whole.cpu().double(), dtype)
    assert_close(pool[2], pool[1].cpu().double(), torch.float32)


def test_slow_decay_over_4096_steps(target):
    x, pool = target.to(torch.zeros(1, 1, 1, 64, dtype=torch.bfloat16)), target.to(torch.ones(1, 1, 64, 64))
    slope, slot = target.tensor([1e-4], torch.float32), target.tensor([0])
    for _ in range(4096):
        rapt.lightning_attn(x, x, x, slope, pool, slot, slot, provider=target.provider)
    torch.testing.assert_close(pool, torch.full_like(pool, math.exp(-0.4096)), rtol=2e-4, atol=0)


def test_slow_decay_in_fp32_over_a_long_prompt(target):
    check_requests(target, [(8192, 0, 0)], dtype=torch.float32, dims=(8, 8), slopes=(1e-5, 1.3e-4))


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 1), (torch.float32, 0), (torch.float16, 0.1)])
def test_slow_decays_over_256k_tokens(target, dtype, size):
    """With keys of 0 the state only decays, and no noise hides a bias in its rounding."""
    tokens = 2**18 if target.is_complete else 2**16
    slope = torch.tensor([0, 4e-9, 1e-7, 1e-6, 1.3e-5])
    (q, k, v), before = (torch.randn(3, tokens, 5, 8) * size).to(dtype), torch.randn(1, 5, 8, 8)
    q[-1] = 1
    pool, slot = target.to(before.clone()), target.tensor([0])
    out = rapt.lightning_attn(
        *(target.to(x)[None] for x in (q, k, v)), target.to(slope), pool, slot, slot, provider=target.provider
    )
    decays = torch.exp(-slope.double() * torch.arange(tokens, -1, -1)[:, None])
    exact = torch.einsum("thk,thv->hkv", k * decays[1:, :, None], v.double()) + before[0] * decays[0, :, None, None]
    for head in range(5):
        assert_close(pool[0, head], exact[head], dtype)
        assert_close(out[0, -1, head], exact[head].sum(0), dtype)


@decode_and_prefill
def test_slot_beyond_element_2_to_the_31(target, tokens):
    last = 2**31 // (64 * 64) + 1
    pool = torch.empty(last + 2, 1, 64, 64, dtype=torch.bfloat16, device=target.device)
    q, k, v = (target.randn(1, tokens, 1, 64) for _ in range(3))
    pool[last], slope = target.randn(1, 64, 64), target.tensor([0.1], torch.float32)
    out = rapt.lightning_attn(
        q, k, v, slope, pool, target.tensor([last]), target.tensor([last + 1]), provider=target.provider
    )
    exact, state = recurrence(q[0], k[0], v[0], slope, pool[last])
    assert_close(out[0], exact, torch.bfloat16)
    assert_close(pool[last + 1], state, torch.bfloat16)


@pytest.mark.parametrize("tokens", [1, 5])
def test_1024_requests_of_64_heads(target, tokens):
    q, k, v = (target.randn(1024, tokens, 64, 8) for _ in range(3))
    pool, slope, slots = (
        target.randn(1024, 64, 8, 8, dtype=torch.float32),
        torch.rand(64),
        target.to(torch.randperm(1024)),
    )
    exact, state = recurrence(
        *(x.transpose(0, 1).flatten(1, 2) for x in (q, k, v)), slope.repeat(1024), pool[slots].flatten(0, 1)
    )
    out = rapt.lightning_attn(q, k, v, target.to(slope), pool, slots, slots, provider=target.provider)
    assert_close(out.transpose(0, 1).flatten(1, 2), exact, torch.bfloat16)
    assert_close(pool[slots].flatten(0, 1), state, torch.bfloat16)


@pytest.mark.parametrize("tokens", [1, 70, 1100])
@pytest.mark.parametrize(
    ("sources", "destinations", "spoiled", "message"),
    [
        ([0, 4, 2], [0, 1, 2], [1], "initial_state_indices: request 1 has slot 4, expected -1 to 3"),
        ([0, 1, 2], [0, -2, 2], [1], "final_state_indices: request 1 has slot -2, expected -1 to 3"),
        ([0, 1, 2], [0, 2**32 + 1, 2], [1], "final_state_indices: request 1 has slot 4294967297"),
        ([0, 1, 2], [0, 2, 3], [1, 2], "final_state_indices: request 1 has slot 2, which request 2 also names"),
        ([0, 1, 2], [0, 3, 3], [1, 2], "has slot 3, which request"),
        ([0, 1, 1], [0, 1, -1], [1, 2], "request 1 has slot 1, which request 2 also names"),
    ],
)
def test_bad_slots(target, tokens, sources, destinations, spoiled, message):
    q, k, v = (target.randn(3, tokens, 1, 64) for _ in range(3))
    slope, before = target.tensor([0.1], torch.float32), target.randn(4, 1, 64, 64, dtype=torch.float32)
    pool, out = before.clone(), torch.full_like(v, CANARY)
    indices = target.tensor(sources, torch.int64), target.tensor(destinations, torch.int64)
    with pytest.raises(ValueError, match=re.escape(message)):
        rapt.lightning_attn(q, k, v, slope, pool, *indices, out=out, provider=target.provider)
        rapt.check()
    if not target.finds_faults_late:
        assert oracle.same_bits(pool, before) and (out == CANARY).all()
    else:
        assert out[spoiled].isnan().all() and oracle.same_bits(pool[[*spoiled, 3]], before[[*spoiled, 3]])
        exact, state = recurrence(q[0], k[0], v[0], slope, before[0])
        assert_close(out[0], exact, torch.bfloat16)
        assert_close(pool[0], state, torch.bfloat16)


@decode_and_prefill
@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("slope", [-0.5], "slope: head 0 has -0.5, expected 0 or more"),
        ("slope", [math.nan], "slope: head 0 has nan"),
        ("cu_seqlens", [0, 999], "cu_seqlens: request 0 has offset 999"),
    ],
)
def test_bad_slopes_and_offsets(target, tokens, name, values, message):
    x, pool, slot = target.randn(tokens, 1, 64), target.to(torch.ones(1, 1, 64, 64)), target.tensor([0])
    arguments = {"slope": torch.zeros(1), "cu_seqlens": torch.tensor([0, tokens]), name: torch.tensor(values)}
    slope, cu_seqlens = map(target.to, arguments.values())
    with pytest.raises(ValueError, match=re.escape(message)):
        rapt.lightning_attn(x, x, x, slope, pool, slot, slot, cu_seqlens=cu_seqlens, provider=target.provider)
        rapt.check()
    assert (pool == 1).all()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"k": torch.zeros(1, 2, 3, 5)}, ValueError, "k has shape [1, 2, 3, 5], expected [B, T, H, Dk] = [1, 2, 3, 4]"),
        ({"state": torch.zeros(2, 3, 6, 4)}, ValueError, "expected [slots, H, Dk, Dv] = [*, 3, 4, 6]"),
        ({"state": torch.zeros(2, 3, 4, 6).half()}, TypeError, "state is float16, expected a tensor of float32"),
        ({"slope": torch.zeros(3, 1, 1)}, ValueError, "slope has shape [3, 1, 1], expected [H] = [3]"),
        ({"final_state_indices": None}, TypeError, "final_state_indices is absent"),
        ({"cu_seqlens": torch.tensor([0, 2])}, ValueError, "expected [total, H, Dk]"),
        ({"scale": math.inf}, ValueError, "scale is inf"),
    ],
)
def test_wrong_call(changes, error, message):
    arguments = {"q": torch.zeros(1, 2, 3, 4), "k": torch.zeros(1, 2, 3, 4), "v": torch.zeros(1, 2, 3, 6)}
    arguments.update(slope=torch.zeros(3), state=torch.zeros(2, 3, 4, 6))
    arguments.update(initial_state_indices=torch.tensor([0]), final_state_indices=torch.tensor([1]))
    with pytest.raises(error, match=re.escape(message)):
        rapt.lightning_attn(**{**arguments, **changes})


@needs_gpu
def test_graph_sees_new_offsets_and_slots():
    gpu = Target("cuda", "cuda")
    q, k, v = (gpu.randn(1200, 1, 64) for _ in range(3))
    slope, pool = gpu.tensor([0.01], torch.float32), gpu.randn(4, 1, 64, 64, dtype=torch.float32)
    bounds, sources, destinations = gpu.tensor([0, 1, 2]), gpu.tensor([-1, -1]), gpu.tensor([-1, -1])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = rapt.lightning_attn(q, k, v, slope, pool, sources, destinations, cu_seqlens=bounds)
    bounds[2], sources[1], destinations[1] = 1200, 3, 0
    graph.replay()
    exact, state = recurrence(q[1:], k[1:], v[1:], slope, pool[3])
    assert_close(out[1:], exact, torch.bfloat16)
    assert_close(pool[0], state, torch.bfloat16)


@pytest.mark.parametrize("dims", [(128, 128), (96, 96), (256, 132), (3, 64)])
@pytest.mark.parametrize("requests", [1, 9, 18])
def test_decode_with_few_and_many_heads(target, dims, requests):
    """The GPU cuts a state into narrower slabs the fewer heads there are."""
    check_requests(target, [(1, b, b) for b in range(requests)], heads=64, dims=dims, slots=requests, packed=False)
