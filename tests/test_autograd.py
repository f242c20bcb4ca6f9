"""Autograd learns of everything that a call writes, and no gradient goes missing through it."""

import pytest
import rapt
import torch
from rapt import fla

SLOT, NO_BACKWARD = torch.tensor([0]), "no backward pass"


def write_cache(pool, x):
    rapt.write_cache(*pool, x[0], x[0], SLOT)


def append(pool, x):
    rapt.flash_attn_with_kvcache(x, *pool, x, x, cache_seqlens=0)


def copy_slots(pool, x):
    rapt.copy_slots(*pool, SLOT, SLOT + 1)


def given_out(pool, x):
    rapt.flash_attn_func(x, x, x, out=pool[0, :, :1])


def lightning(pool, x):
    rapt.lightning_attn(x, x, x, torch.ones(1), pool[0].transpose(1, 2), SLOT, SLOT)


def delta_rule(pool, x):
    rapt.gated_delta_rule(x, x, x, None, torch.ones(1, 1, 1), pool[0].transpose(1, 2), SLOT, SLOT)


def mamba2(pool, x):
    rapt.mamba2(x, torch.ones(1, 1, 1), -torch.ones(1), x, x, pool[0].transpose(1, 2), SLOT, SLOT)


def convolution(pool, x):
    rapt.causal_conv(x[0], torch.ones(8, 4), pool[0, :, :, 0, :3], SLOT, SLOT)


WRITERS = [write_cache, append, given_out, lightning, delta_rule, mamba2, convolution]


def new_pool():
    return torch.zeros(2, 1, 8, 1, 8)


@pytest.mark.parametrize("write", [*WRITERS, copy_slots])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_saved_tensor_is_known_to_have_changed(write, compiled):
    pool, weight = new_pool(), torch.ones(8, requires_grad=True)
    loss = (pool * weight).sum()
    with torch.no_grad():
        (torch.compile(write, backend="aot_eager", fullgraph=True) if compiled else write)(pool, torch.ones(1, 1, 1, 8))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_engines_step_is_the_same_without_gradients(here):
    """On a GPU it then takes a shorter way through Python."""
    (k_cache, v_cache), q = here.randn(2, 4, 16, 2, 64), here.randn(2, 1, 2, 64)
    options = {"cache_seqlens": here.tensor([20, 3]), "block_table": here.tensor([[3, 1], [0, 2]]), "causal": True}
    expected, out = rapt.flash_attn_with_kvcache(q, k_cache, v_cache, **options), torch.empty_like(q)
    with torch.no_grad():
        for _ in range(2):
            version = out._version
            assert rapt.flash_attn_with_kvcache(q, k_cache, v_cache, out=out.zero_(), **options) is out
            assert torch.equal(out, expected) and out._version > version + 1
            assert torch.equal(rapt.flash_attn_with_kvcache(q, k_cache, v_cache, **options), expected)
        packed = {"cu_seqlens_q": here.tensor([0, 1, 2]), "max_seqlen_q": 1, "softmax_scale": 0.125}
        torch.testing.assert_close(
            rapt.flash_attn_with_kvcache(q[:, 0], k_cache, v_cache, **options, **packed), out[:, 0]
        )
        with pytest.raises(ValueError, match="pending negation"):
            rapt.flash_attn_with_kvcache(torch._neg_view(q), k_cache, v_cache, **options)
        with pytest.raises(ValueError, match="block_table"):
            rapt.flash_attn_with_kvcache(q, k_cache, v_cache, **options | {"block_table": options["block_table"][:1]})


def test_what_is_only_read_or_explained_has_not_changed():
    pool, x = new_pool(), torch.ones(1, 1, 1, 8)
    rapt.flash_attn_with_kvcache(x, *pool)
    rapt.explain(rapt.flash_attn_with_kvcache, x, *pool, x.requires_grad_(), x, cache_seqlens=0)
    with pytest.raises(ValueError):
        rapt.flash_attn_with_kvcache(x, *pool, x, x, cache_seqlens=8)
    assert pool._version == 0 and not pool.requires_grad


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("compiled", [False, True])
def test_no_gradient_goes_missing_through_what_is_written(write, compiled):
    pool, expected, x = new_pool(), new_pool(), torch.randn(1, 1, 1, 8, requires_grad=True)
    for _ in range(2):
        (torch.compile(write, backend="aot_eager", fullgraph=True) if compiled else write)(pool, x)
        write(expected, x.detach())
    assert torch.equal(pool, expected) and expected.any()
    with pytest.raises(NotImplementedError, match=NO_BACKWARD):
        torch.autograd.grad(pool.sum() + x.sum(), x)


@pytest.mark.parametrize("write", [*WRITERS, copy_slots])
@pytest.mark.parametrize("is_leaf", [False, True])
def test_no_gradient_reaches_what_was_overwritten(write, is_leaf):
    start = new_pool().requires_grad_()
    pool = start if is_leaf else start * 2
    write(pool, torch.ones(1, 1, 1, 8))
    with pytest.raises(NotImplementedError, match=NO_BACKWARD):
        pool.sum().backward()


@pytest.mark.parametrize("are_halves", [False, True])
def test_a_compiled_append_with_gradients_loses_nothing(are_halves):
    def step(k_cache, v_cache, x, length):
        return rapt.flash_attn_with_kvcache(x, k_cache, v_cache, x, 2 * x, cache_seqlens=length)

    pool = new_pool()
    caches = [pool[i] if are_halves else pool[i].clone() for i in range(2)]
    x, expected = torch.randn(1, 1, 1, 8, requires_grad=True), new_pool()
    for length in torch.arange(3)[:, None]:
        out = torch.compile(step, fullgraph=True)(*caches, x, length)
        assert torch.equal(out, step(*expected, x.detach(), length))
    assert torch.equal(torch.stack(caches), expected)


def test_the_layers_of_one_pool_run_with_gradients():
    layers, x = [layer.unbind() for layer in torch.zeros(3, 2, 1, 8, 1, 8)], torch.ones(1, 1, 1, 8, requires_grad=True)
    for length in range(2):
        for caches in layers:
            x = rapt.flash_attn_with_kvcache(x, *caches, x, x, cache_seqlens=length)
    assert (x == 1).all() and all((k[0, :2] == 1).all() for k, _ in layers)


def test_a_pool_from_inference_mode_is_written():
    with torch.inference_mode():
        pool = new_pool()
    write_cache(pool, torch.ones(1, 1, 1, 8, requires_grad=True))
    assert pool.sum() == 16


@pytest.mark.parametrize("name", ["q_descale", "k_descale", "v_scales"])
def test_scales_are_inputs_too(name):
    x, scale = torch.ones(1, 1, 1, 8).to(torch.float8_e4m3fn), torch.ones((1,) * (4 if "scales" in name else 2))
    with pytest.raises(NotImplementedError, match=NO_BACKWARD):
        (rapt.flash_attn_func(x, x, x, **{name: scale.requires_grad_()}).sum() + scale.sum()).backward()


@pytest.mark.parametrize("trained", ["v", "initial_state"])
@pytest.mark.parametrize("state_v_first", [False, True])
def test_a_final_state(trained, state_v_first):
    inputs = {name: torch.randn(1, 4, 1, 16) for name in "qkv"} | {"initial_state": torch.randn(1, 1, 16, 16)}
    inputs[trained].requires_grad_()
    _, state = fla.chunk_gated_delta_rule(
        **inputs, g=None, beta=None, output_final_state=True, state_v_first=state_v_first
    )
    with pytest.raises(NotImplementedError, match=NO_BACKWARD):
        (state.sum() + inputs[trained].sum()).backward()
