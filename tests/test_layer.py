"""The norms, rotary_positions and the gate, and the decode that appends by itself."""

import math
import re

import oracle
import pytest
import rapt
import torch
from conftest import Target, needs_gpu

FORMATS = ("auto", "fp8", "int8", "k8v4", "int4", "nvfp4")


def layer(target, lengths, tokens=1, dim=128, format="auto", heads=8, dtype=torch.bfloat16, columns=80):
    """A step as an engine has it: slices of one projection, and of one table."""
    batch = len(lengths)
    q, gate, k, v = target.randn(batch, tokens, 2 * heads + 4, dim, dtype=dtype).split([heads, heads, 2, 2], 2)
    angles = target.randn(2000, dim // 2, dtype=torch.float32)
    cos, sin = torch.cat([angles.cos(), angles.sin()], 1).to(dtype).chunk(2, 1)
    cache = rapt.allocate_cache(batch * columns, 16, 2, dim, format, like=q)
    old = target.randn(2, batch * columns * 16, 2, dim, dtype=dtype)
    rapt.write_cache(k=old[0], v=old[1], slots=target.to(torch.arange(len(old[0]))), **cache)
    return cache | {
        "q": q, "k": k, "v": v, "out_gate": gate, "rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": False,
        "q_norm": target.randn(dim, dtype=dtype), "k_norm": target.randn(dim, dtype=torch.float32), "causal": True,
        "rotary_positions": target.to(torch.randint(2000, (batch, tokens))), "cache_seqlens": target.tensor(lengths),
        "block_table": target.to(torch.arange(batch * columns).view(batch, -1)), "provider": target.provider,
    }  # fmt: skip


def planes(call):
    return [name for name in ("k_cache", "v_cache", "k_scales", "v_scales") if name in call]


def copied(call):
    return call | {name: call[name].view(torch.uint8).clone().view(call[name].dtype) for name in planes(call)}


def launches(call):
    before = sum(rapt.kernels().values())
    return rapt.flash_attn_with_kvcache(**call), sum(rapt.kernels().values()) - before


def test_it_is_the_chain_of_a_model(own):
    call = layer(own, [0, 0], tokens=70, dtype=torch.float32)
    given = {name: call[name].cpu().clone() for name in ("q", "k", "v", "out_gate", "q_norm", "k_norm")}
    out, lse = rapt.flash_attn_with_kvcache(**call, return_softmax_lse=True)
    tables = call["rotary_cos"].cpu(), call["rotary_sin"].cpu()
    for b, positions in enumerate(call["rotary_positions"].cpu()):
        q, k = (torch.nn.functional.rms_norm(given[x][b], (128,), given[f"{x}_norm"], 1e-6) for x in "qk")
        q, k = (oracle.turn(x, *tables, positions, False) for x in (q, k))
        exact, exact_lse = oracle.attend(q, k, given["v"][b], causal=True)
        torch.testing.assert_close(out[b].cpu().double(), exact * given["out_gate"][b].sigmoid(), rtol=0, atol=2e-5)
        torch.testing.assert_close(lse[b].cpu().double().T, exact_lse, rtol=0, atol=1e-4)
    assert all(torch.equal(call[name].cpu(), x) for name, x in given.items())


def test_a_norm_of_the_queries_needs_no_append(own):
    q, (k, v), weights = own.randn(2, 1, 4, 64) * 50, own.randn(2, 2, 90, 2, 64), own.randn(64)
    out = rapt.flash_attn_with_kvcache(q, k, v, q_norm=weights, norm_eps=0, provider=own.provider)
    oracle.assert_attention(out[1], oracle.normed(q[1], weights, 0).bfloat16(), k[1], v[1])


def test_an_eps_of_zero_is_not_the_default(own):
    call = layer(own, [9], dtype=torch.float32)
    tiny = call | {"q": call["q"] * 2**-20, "k": call["k"] * 2**-20, "norm_eps": 0}
    torch.testing.assert_close(rapt.flash_attn_with_kvcache(**tiny), rapt.flash_attn_with_kvcache(**call, norm_eps=0))


def test_gates_far_from_zero(own):
    call = layer(own, [40])
    plain = rapt.flash_attn_with_kvcache(**call | {"out_gate": None})
    call["out_gate"][:] = own.to(torch.tensor([math.inf, 200, -200, -math.inf]).repeat(32))
    assert torch.equal(rapt.flash_attn_with_kvcache(**call), plain * (call["out_gate"] > 0))


@pytest.mark.parametrize("tokens", [1, 3, 40])
@pytest.mark.parametrize("position", [-1, 2000, 2**32])
def test_a_position_outside_the_tables(own, tokens, position):
    call = layer(own, [30, 300, -1], tokens)
    call["rotary_positions"][2] = -5  # a padding row's are not read
    good, before = rapt.flash_attn_with_kvcache(**copied(call)), copied(call)
    call["rotary_positions"][1, -1] = position
    message = f"rotary_positions: sequence 1 has position {position}, expected 0 to 1999"
    with pytest.raises(ValueError, match=message):
        out = rapt.flash_attn_with_kvcache(**call)
        rapt.check()
    if own.finds_faults_late:
        assert out[1, -1].isnan().all() and torch.equal(out[::2], good[::2])
    else:
        assert torch.equal(call["k_cache"], before["k_cache"])


def test_positions_need_a_key_for_each_query(own):
    call = layer(own, [30, 40], 2)
    call |= {name: call[name].flatten(0, 1) for name in ("q", "k", "v", "out_gate", "rotary_positions")}
    with pytest.raises(ValueError, match=r"cu_seqlens_k_new: sequence [01] appends, with rotary_positions, a count"):
        rapt.flash_attn_with_kvcache(**call, cu_seqlens_q=own.tensor([0, 2, 4]), cu_seqlens_k_new=own.tensor([0, 1, 4]))
        rapt.check()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q_norm": torch.ones(64)}, "q_norm has shape [64], expected [D] = [128]"),
        ({"k_norm": torch.ones(128).half()}, "k_norm is float16"),
        ({"norm_eps": -1}, "norm_eps is -1"),
        ({"norm_eps": math.nan}, "norm_eps is nan"),
        ({"norm_eps": "small"}, "norm_eps is 'small'"),
        ({"rotary_cos": None, "rotary_sin": None}, "rotary_positions is given without rotary_cos"),
        (dict.fromkeys(("k", "v", "rotary_cos", "rotary_sin", "rotary_positions")), "k_norm is given without k"),
        (dict.fromkeys("kv", torch.ones(1, 2, 2, 128).bfloat16()), "with 1 queries and 2 new keys"),
        ({"rotary_positions": torch.zeros(1, 1)}, "rotary_positions is float32"),
        ({"rotary_positions": torch.zeros(1).long()}, "rotary_positions has shape [1]"),
        ({"out_gate": torch.ones(1, 1, 8, 128)}, "out_gate is float32"),
        ({"out_gate": torch.ones(1, 1, 1024).bfloat16()}, "out_gate has shape [1, 1, 1024]"),
        (dict.fromkeys(("out", "out_gate"), torch.ones(1, 1, 8, 128).bfloat16()), "overlaps"),
        ({"provider": "aten"}, "lacks qk_norm, rotary_positions, out_gate"),
    ],
)
def test_wrong_keyword(changes, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=re.escape(message)):
        rapt.flash_attn_with_kvcache(**layer(Target("cpu"), [5]) | changes)


@pytest.mark.parametrize("name", ["q_norm", "k_norm", "out_gate"])
def test_no_gradient_goes_missing(name):
    call = layer(Target("cpu"), [5])
    call[name] = call[name].clone().requires_grad_()
    with pytest.raises(RuntimeError):
        rapt.flash_attn_with_kvcache(**call).sum().backward()


def test_compiled(here):
    call = layer(here, [5, 70], 2)
    other = copied(call)
    compiled = torch.compile(rapt.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(**call, norm_eps=0.1), rapt.flash_attn_with_kvcache(**other, norm_eps=0.1))
    assert torch.equal(call["k_cache"], other["k_cache"])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("dim", "dtype"), [(64, torch.float16), (128, torch.bfloat16), (256, torch.bfloat16)])
def test_a_decode_stores_the_bytes_of_a_prompt(here, format, dim, dtype):
    whole = layer(here, [20, 300, 7], 24, dim, format, dtype=dtype)
    steps = copied(whole)
    rapt.flash_attn_with_kvcache(**whole)
    for first, end in ((0, 1), (1, 8), (8, 16), (16, 21), (21, 24)):
        tokens = {name: whole[name][:, first:end] for name in ("q", "k", "v", "out_gate", "rotary_positions")}
        rapt.flash_attn_with_kvcache(**steps | tokens | {"cache_seqlens": whole["cache_seqlens"] + first})
    assert all(oracle.same_bits(whole[name], steps[name]) for name in planes(whole))


@needs_gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("lengths", [[1200], [1200, 3, -1, 500], [30 * b for b in range(40)]], ids=len)
def test_a_decode_step_is_one_kernel(format, lengths):
    assert launches(layer(Target("cuda", "cuda"), lengths, format=format))[1] == 1


@needs_gpu
@pytest.mark.parametrize("format", ["auto", "int4"])
def test_a_step_of_many_short_requests_starts_with_the_append_kernel(format):
    call = layer(Target("cuda", "cuda"), [5 + b % 20 for b in range(600)], format=format, columns=2)
    rows = ("q", "k", "v", "out_gate", "rotary_positions", "cache_seqlens", "block_table")
    few, few_launches = launches(copied(call) | {name: call[name][:3] for name in rows})
    out, count = launches(call)
    assert few_launches == 1 < count and (out[:3] - few).norm() < 1e-2 * few.norm()


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("margin", [0, 1], ids=["static", "stream-K"])
def test_an_invariant_step_has_the_bits_of_a_prompt(here, dim, margin):
    """Its tokens lie across the end of a chunk of keys."""
    prompt = layer(here, [637, 1021, 0], tokens=30, dim=dim) | {"batch_invariant": True}
    step = copied(prompt) | {name: prompt[name][:, :4] for name in ("q", "k", "v", "out_gate", "rotary_positions")}
    with rapt.sm_margin(margin):
        out = rapt.flash_attn_with_kvcache(**step)
    assert oracle.same_bits(out, rapt.flash_attn_with_kvcache(**prompt)[:, :4])


@needs_gpu
@pytest.mark.parametrize("column", [0, 40, 74])
@pytest.mark.parametrize("margin", [0, 1], ids=["static", "stream-K"])
def test_a_bad_page_in_any_chunk_of_an_invariant_step(column, margin):
    call = layer(Target("cuda", "cuda"), [1190] * 3) | {"batch_invariant": True}
    table = call["block_table"].clone()
    table[1, column] = 999
    with rapt.sm_margin(margin):
        out, expected = (rapt.flash_attn_with_kvcache(**call | x) for x in ({"block_table": table}, {}))
    with pytest.raises(ValueError, match="block_table: sequence 1 has page id 999"):
        rapt.check()
    assert out[1].isnan().all() and expected.isfinite().all() and oracle.same_bits(out[::2], expected[::2])


@pytest.mark.parametrize(("format", "invariant"), [("auto", False), ("auto", True), ("int4", False)])
@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize("margin", [0, 1], ids=["static", "stream-K"])
def test_sequences_see_what_others_append_to_their_pages(own, format, invariant, tokens, margin):
    """The first three continue each other, the next three write one slot, and the last reads that."""
    lengths = [1023 + tokens, 1023, 1023 + 2 * tokens, 40, 40, 40, 90]
    call = layer(own, lengths, tokens, format=format) | {"out_gate": None, "batch_invariant": invariant}
    call["block_table"] = call["block_table"][[0, 0, 0, 3, 3, 3, 3]]
    with rapt.sm_margin(margin):
        out = rapt.flash_attn_with_kvcache(**call)
    tables, positions = (call["rotary_cos"].cpu(), call["rotary_sin"].cpu()), call["rotary_positions"].cpu()
    for b, length in enumerate(lengths):
        slots = own.to(torch.arange(length + tokens)) + 16 * call["block_table"][b, 0]
        k, v = rapt.read_cache(slots=slots, dtype=torch.float32, **{name: call[name] for name in planes(call)})
        q = oracle.turn(oracle.normed(call["q"][b], call["q_norm"], 1e-6).cpu(), *tables, positions[b], False)
        exact = oracle.attend(q.bfloat16(), k, v, causal=True)[0]
        assert (out[b].cpu() - exact).norm() < 1e-2 * exact.norm()
        assert b > 2 or (v[length:] - call["v"][b]).norm() < 0.2 * call["v"][b].float().norm()
