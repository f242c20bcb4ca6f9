"""Every way that torch can trace or wrap a call gives the right result or a clear error."""

import copy

import pytest
import rapt
import torch
from conftest import needs_gpu, output_of
from test_compile import assert_same_as_eager, calls, copies, every_operator
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx


@pytest.fixture(autouse=True)
def _uncached():
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield


def exported(function, arguments, strict=False):
    module = type("Step", (torch.nn.Module,), {"forward": lambda self, *given: function(*given)})()
    return torch.export.export(module, tuple(arguments), strict=strict)


TRACERS = {
    "jit": lambda f, arguments: torch.jit.trace(f, tuple(arguments), check_trace=False),
    "make_fx": lambda f, arguments: make_fx(f)(*arguments),
    "make_fx_fake": lambda f, arguments: make_fx(f, tracing_mode="symbolic")(*arguments),
    "make_fx_pre_dispatch": lambda f, arguments: make_fx(f, pre_dispatch=True)(*arguments),
    "export": lambda f, arguments: exported(f, arguments).module(),
    "export_strict": lambda f, arguments: exported(f, arguments, strict=True).module(),
    "export_functional": lambda f, arguments: exported(f, arguments).run_decompositions().module(),
}


@every_operator
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_trace_holds_the_call(here, name, tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    (function, *first), (_, *second) = calls(here, 3, 5)[name], calls(here, 3, 5)[name]
    numbers = [x for x in first if isinstance(x, int)]

    def step(*tensors):
        return function(*tensors, *numbers) if name != "write_cache" else function(*tensors) or tensors[2] + 1

    traced = TRACERS[tracer](step, copies(first[: len(first) - len(numbers)]))
    assert_same_as_eager(traced, step, second[: len(first) - len(numbers)])


def test_under_a_dispatch_mode():
    x = torch.randn(1, 5, 2, 8)
    with torch.utils.flop_counter.FlopCounterMode(display=False):
        out = rapt.flash_attn_func(x, x, x)
    assert torch.equal(out, rapt.flash_attn_func(x, x, x))


def test_shapes_without_memory():
    for context in (FakeTensorMode(), torch.device("meta")):
        with context:
            q, v = torch.empty(2, 1, 5, 2, 8)[1], torch.empty(1, 5, 2, 24)
            assert rapt.flash_attn_func(q, q, v).shape == v.shape


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_transforms_are_refused(transform):
    with pytest.raises(NotImplementedError, match=r"q is under vmap or another torch\.func transform"):
        transform(lambda x: rapt.flash_attn_func(x, x, x).sum())(torch.randn(1, 1, 5, 2, 8))


@pytest.mark.filterwarnings("ignore")
def test_a_tangent_is_refused():
    x = torch.randn(1, 5, 2, 8)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="v has a tangent"):
        rapt.flash_attn_func(x, x, forward_ad.make_dual(x.clone(), x))


@every_operator
def test_no_argument_is_misread(here, name):
    function, *arguments = calls(here, 3, 5)[name]
    for i, x in enumerate(arguments):
        if not isinstance(x, torch.Tensor):
            continue
        with FakeTensorMode():
            fake = torch.empty(2, *x.shape, dtype=x.dtype, device=x.device)[1]
        for wrapped, message in ((fake, "is a FakeTensor"), (torch._neg_view(x), "pending negation")):
            with pytest.raises((TypeError, ValueError), match=message):
                function(*arguments[:i], wrapped, *arguments[i + 1 :])


def test_a_parameter_is_a_tensor():
    x = torch.randn(1, 5, 2, 8)
    assert torch.equal(rapt.flash_attn_func(x, torch.nn.Parameter(x), x), rapt.flash_attn_func(x, x, x))


def test_a_slice_of_a_dtensor():
    program = """
import torch, rapt
from torch.distributed.tensor import DTensor, init_device_mesh
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
k = DTensor.from_local(torch.ones(2, 1, 64, 2, 64), init_device_mesh("cpu", (1,)))[1]
rapt.flash_attn_func(torch.ones(1, 1, 2, 64), k, k)
"""
    assert "TypeError: k is a DTensor" in output_of(program, GLOO_SOCKET_IFNAME="lo")


FP8 = torch.float8_e4m3fn
# A pool of three layers, and how a layer's K and V lie in it.
POOLS = {
    "halves": ((3, 2, 4, 16, 2, 16), torch.bfloat16, lambda x: (x[0], x[1])),
    "second_axis": ((3, 4, 2, 16, 2, 16), torch.bfloat16, lambda x: x.unbind(1)),
    "interleaved": ((3, 4, 2, 16, 32), torch.bfloat16, lambda x: x.transpose(1, 2).chunk(2, -1)),
    "bytes": ((3, 4, 2, 16, 2, 16), torch.uint8, lambda x: x.view(FP8).unbind(1)),
    "wide_bytes": ((3, 2, 4, 16, 2, 32), torch.uint8, lambda x: x.view(torch.bfloat16).unbind()),
}


@pytest.mark.parametrize("layout", POOLS)
@pytest.mark.parametrize("given", ["caches", "layer", "pool"])
@pytest.mark.parametrize(("dynamic", "mode"), [(True, torch.no_grad), (False, torch.inference_mode)])
def test_inductor_writes_views_in_place(here, layout, given, dynamic, mode):
    shape, dtype, split = POOLS[layout]
    before = {"caches": lambda pool, i: split(pool[i]), "layer": lambda pool, i: [pool[i]], "pool": lambda *x: x}[given]
    inside = {"caches": lambda *x: x, "layer": split, "pool": lambda pool, i: split(pool[i])}[given]

    def step(q, k, v, lengths, *caches):
        return rapt.flash_attn_with_kvcache(q, *inside(*caches), k, v, cache_seqlens=lengths)

    with mode():
        compiled, pool = torch.compile(step, fullgraph=True, dynamic=dynamic), here.to(torch.zeros(shape, dtype=dtype))
        expected = pool.clone()
        for layer in (2, 1, 0):
            rest = (*(here.randn(4, 1, 2, 16) for _ in "qkv"), here.tensor([3, 0, 9, 15 - layer]))
            if layer == 2:
                out, [code] = run_and_get_code(compiled, *rest, *before(pool, layer))
                assert "rapt.kvcache_append" in code and "_fused_" not in code and "copy_" not in code
            else:
                out = compiled(*rest, *before(pool, layer))
            assert torch.equal(out, step(*rest, *before(expected, layer))) and torch.equal(pool, expected)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_other_uses_of_a_pool_keep_their_order(here, backend):
    def step(pool, states, buffer, x, slots):
        total, old = pool.sum(), pool[1].clone()
        read = rapt.flash_attn_func(x, pool[0, :1], pool[1, :1])
        rapt.write_cache(pool[0], pool[1], x[0], x[0], slots)
        rapt.flash_attn_with_kvcache(x, pool[0], pool[1], -x, -x, cache_seqlens=3)  # its result is not used
        rapt.lightning_attn(x, x, x, torch.ones(2, device=x.device), states[1], slots[:1], slots[:1], out=buffer[1:])
        own = torch.zeros_like(pool)
        rapt.write_cache(own[0], own[1], x[0], x[0], slots)
        return pool.sum(), pool[1] - old, total, read, own, states.sum(), buffer + 1

    whole = [
        here.to(torch.randint(3, shape).float())
        for shape in ((2, 3, 8, 2, 4), (2, 3, 2, 4, 4), (2, 2, 2, 4), (1, 2, 2, 4))
    ]
    arguments = (*whole, here.tensor([1, 12]))
    ours, eager = copy.deepcopy(arguments), copy.deepcopy(arguments)
    compiled = torch.compile(step, backend=backend, fullgraph=True, dynamic=True)
    torch.testing.assert_close((compiled(*ours), ours), (step(*eager), eager))


@needs_gpu
@pytest.mark.parametrize("halves", [False, True])
@pytest.mark.parametrize("static", [False, True])
def test_reduce_overhead(halves, static):
    def step(q, k_cache, v_cache, lengths):
        return rapt.flash_attn_with_kvcache(q, k_cache, v_cache, q, -q, cache_seqlens=lengths)

    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    expected = torch.randn(2, 2, 900, 4, 64, device="cuda").half()
    caches = list(expected.clone()) if halves else [x.clone() for x in expected]
    for cache in caches * static:
        torch._dynamo.mark_static_address(cache)
    for i in range(5):
        q, lengths = torch.randn_like(expected[0, :, :1]), torch.tensor([7 + i, 800 - 99 * i], device="cuda")
        assert torch.equal(compiled(q, *caches, lengths).clone(), step(q, *expected, lengths))
        assert torch.equal(torch.stack(caches), expected)
