"""torch.compile, and the operators that it sees."""

import subprocess
import sys

import pytest
import rapt
import torch
from conftest import Target
from rapt import fa2, fa3
from torch._inductor.utils import run_and_get_code


def engine_step(q, pool, k, v, lengths, table, cos):
    return rapt.flash_attn_with_kvcache(
        q, *pool.unbind(), k, v, cos, cos, lengths, block_table=table, causal=True, return_softmax_lse=True
    )


def calls(t: Target, b, n):
    """Each function with its arguments, for b sequences of n tokens."""
    q, k, v, pool = t.randn(b, n, 4, 16), t.randn(b, n, 2, 16), t.randn(b, n, 2, 16), t.randn(2, 25, 8, 2, 16)
    lengths, table = t.tensor([3] * b), t.tensor(list(range(2 * b))).view(b, 2)
    offsets, slots = t.tensor(list(range(0, b * n + 1, n))), t.tensor(list(range(b)))
    packed, lse = [x.flatten(0, 1).clone() for x in (q, k, v)], t.randn(b, 4, n, dtype=torch.float32)
    slope, state = t.tensor([0.1, 0.5], torch.float32), t.randn(b, 2, 16, 16, dtype=torch.float32)
    return {
        "kvcache_append": (engine_step, q, pool, k, v, lengths, table, t.randn(20, 4)),
        "kvcache": (
            lambda q, k, v, n: rapt.flash_attn_with_kvcache(q, k, v, cache_seqlens=n, attention_chunk=4, provider=0),
            q, k, v, n - 1,
        ),
        "varlen": (
            lambda q, k, v, cu, n: fa2.flash_attn_varlen_func(q, k, v, cu, cu, n, n, window_size=(3, 0), softcap=5),
            *packed, offsets, n,
        ),
        "dense": (lambda q, k, v: fa3.flash_attn_func(q, k, v, 0.3, True, return_attn_probs=True), q, k, v),
        "merge": (rapt.merge_states, q, lse, -q, 2 * lse),
        "write_cache": (rapt.write_cache, pool[0].clone(), pool[1].clone(), k[:, 0].clone(), v[:, 0].clone(), slots),
        "lightning": (rapt.lightning_attn, k, -k, v, slope, state, slots, slots.clone()),
        "gated_delta_rule": (
            lambda *x: rapt.gated_delta_rule(*x[:-2], normalize_qk=True, A_log=x[-2], checkpoint_indices=x[-1]),
            k, -k, v, v + 1, k[..., 0].sigmoid(), state.mT, slots, slots.clone(), slope, slots[:, None].repeat(1, n),
        ),
    }  # fmt: skip


every_operator = pytest.mark.parametrize("name", calls(Target("cpu"), 2, 2))


def copies(arguments):
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in arguments]


def assert_same_as_eager(compiled, function, arguments):
    ours, eager = copies(arguments), copies(arguments)
    torch.testing.assert_close((compiled(*ours), ours), (function(*eager), eager), rtol=0, atol=0)


@every_operator
def test_one_graph_serves_every_shape(here, name):
    compiled = torch.compile(calls(here, 2, 2)[name][0], backend="aot_eager", fullgraph=True, dynamic=True)
    rapt.flash_attn_func(*here.randn(3, 1, 1, 1, 8))  # a process's first eager call would cost one more graph
    for b, n in ((5, 7), (3, 9), (6, 11)):
        function, *arguments = calls(here, b, n)[name]
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_same_as_eager(compiled, function, arguments)


@every_operator
def test_opcheck(here, name):
    seen = []

    class Recorder(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if "rapt" in str(target):
                seen.append((target, copies(args)))
            return super().call_function(target, args, kwargs)

    function, *arguments = calls(here, 3, 5)[name]
    torch.compile(function, backend=lambda graph, _: Recorder(graph).run, fullgraph=True, dynamic=False)(*arguments)
    [(operator, arguments)] = seen
    assert operator is getattr(torch.ops.rapt, name)
    assert set(torch.library.opcheck(operator.default, tuple(arguments)).values()) == {"SUCCESS"}


def test_inductor_appends_in_place(here):
    _, *arguments = calls(here, 5, 7)["kvcache_append"]
    compiled = torch.compile(engine_step, fullgraph=True, dynamic=True)
    [code] = run_and_get_code(compiled, *copies(arguments))[1]
    assert "rapt.kvcache_append" in code and "_fused_" not in code  # no kernel of its own, so no copy
    assert_same_as_eager(compiled, engine_step, arguments)


@pytest.mark.parametrize("inside", [True, False])
def test_inductor_writes_to_the_right_layer(here, inside):
    def store(k_pool, v_pool, k, slots, layer):
        rapt.write_cache(*((k_pool[layer], v_pool[layer]) if inside else (k_pool, v_pool)), k, k, slots)

    compiled, pools = torch.compile(store, fullgraph=True, dynamic=True), here.randn(2, 4, 3, 5, 2, 8)
    expected, k = pools.clone(), here.randn(6, 2, 8)
    k_pool, v_pool = (x.clone() for x in pools)
    for layer in (2, 3, 1):
        compiled(*(x if inside else x[layer] for x in (k_pool, v_pool)), k, here.tensor(list(range(6))), layer)
        expected.flatten(2, 3)[:, layer, :6] = k
        assert torch.equal(torch.stack([k_pool, v_pool]), expected)


def test_backward_raises_only_when_it_runs(here):
    q = here.randn(1, 3, 2, 8).requires_grad_()
    out = torch.compile(lambda q: q + rapt.flash_attn_func(q, q, q), backend="aot_eager", fullgraph=True)(q)
    assert torch.equal(out, q + rapt.flash_attn_func(q, q, q))
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.sum().backward()


def test_bad_input_is_still_refused(here):
    x = here.randn(1, 3, 3, 8)
    with pytest.raises(ValueError, match="heads"):
        torch.compile(rapt.flash_attn_func, backend="aot_eager", fullgraph=True)(x, *here.randn(2, 1, 3, 2, 8))


def test_first_call_of_a_process_is_compiled():
    program = (
        "import torch, rapt; x = torch.ones(1, 2, 1, 8)\n"
        "assert torch.compile(rapt.flash_attn_func, backend='aot_eager', fullgraph=True)(x, x, x).equal(x)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
