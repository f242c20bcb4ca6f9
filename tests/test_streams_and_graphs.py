"""What only a GPU has."""

import subprocess
import sys

import oracle
import pytest
import rapt
import torch
from conftest import Target, needs_gpu

pytestmark = needs_gpu
short_and_long_queries = pytest.mark.parametrize("q_len", [1, 40])


class Step:
    """Two sequences of up to 4096 keys, in pages."""

    def __init__(self, gpu, q_len, lengths):
        self.q, self.k, self.v = gpu.randn(2, q_len, 4, 64), gpu.randn(512, 16, 1, 64), gpu.randn(512, 16, 1, 64)
        self.table = gpu.to(torch.arange(512).view(2, 256))
        self.lengths, self.provider = gpu.tensor(lengths), gpu.provider

    def __call__(self):
        return rapt.flash_attn_with_kvcache(
            self.q,
            self.k,
            self.v,
            cache_seqlens=self.lengths,
            block_table=self.table,
            causal=True,
            provider=self.provider,
        )

    def assert_right(self, out):
        for b, length in enumerate(self.lengths.tolist()):
            k, v = (x[self.table[b]].flatten(0, 1)[:length] for x in (self.k, self.v))
            oracle.assert_attention(out[b], self.q[b], k, v, causal=True)


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@short_and_long_queries
def test_graph_sees_new_lengths_and_tables(gpu, q_len):
    step = Step(gpu, q_len, [1, 1])
    graph, out = capture(step)
    for lengths in ([4096, 0], [1, 1], [17, 3000]):
        step.lengths.copy_(torch.tensor(lengths))
        step.table.copy_(torch.randperm(512).view(2, 256))
        graph.replay()
        step.assert_right(out)


def test_graph_reports_a_fault_at_each_replay(gpu):
    step = Step(gpu, 1, [1, 1])
    graph, out = capture(step)
    for length in (5000, 6000):
        step.lengths[1] = length
        graph.replay()
        with pytest.raises(ValueError, match=f"sequence 1 has length {length}"):
            rapt.check()
        assert out[0].isfinite().all() and out[1].isnan().all()


@short_and_long_queries
def test_two_graphs_replayed_at_once(gpu, q_len):
    steps = [Step(gpu, q_len, lengths) for lengths in ([4096, 700], [1500, 4000])]
    expected = [step() for step in steps]
    graphs = [capture(lambda step=step: [step() for _ in range(20)]) for step in steps]
    streams = [torch.cuda.Stream() for _ in graphs]
    for _ in range(5):
        torch.cuda.synchronize()
        for (graph, _), stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(1_000_000)  # so that both are queued before either starts
                graph.replay()
        torch.cuda.synchronize()
        for (_, outs), first in zip(graphs, expected, strict=True):
            assert all(oracle.same_bits(out, first) for out in outs)


def test_first_call_of_a_process_in_a_graph():
    program = """
import rapt, torch
x = torch.ones(1, 300, 2, 64, dtype=torch.float16, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    outs = [rapt.flash_attn_func(q, x, x) for q in (x[:, :1], x)]
graph.replay()
print([out.float().mean().item() for out in outs])
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[1.0, 1.0]\n"


@short_and_long_queries
def test_side_stream_is_used_and_not_waited_for(gpu, q_len):
    step = Step(gpu, q_len, [1, 1])
    lengths, stream, slept = gpu.tensor([4096, 33]), torch.cuda.Stream(), torch.cuda.Event()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
        torch.cuda._sleep(400_000_000)
        slept.record()
        step.lengths.copy_(lengths)
        out = step()
    assert not slept.query()
    stream.synchronize()
    step.assert_right(out)


def test_each_call_sees_the_output_of_the_one_before(gpu):
    """Kernels start early on Hopper, and must still run in order."""
    x, k = gpu.randn(300, 4, 64), gpu.randn(2000, 2, 64)
    cu_q, cu_k = gpu.tensor([0, 1, 299, 300]), gpu.tensor([0, 900, 1300, 2000])

    def chain(pause):
        q = x
        for _ in range(8):
            q = rapt.flash_attn_varlen_func(q, k, k, cu_q, cu_k, 298, 0, softmax_scale=0.5, provider=gpu.provider)
            pause()
        return q

    graph, out = capture(lambda: chain(lambda: None))
    graph.replay()
    assert oracle.same_bits(out, chain(torch.cuda.synchronize))


@pytest.mark.parametrize("changed", ["lengths", "table", "bad table", "new token's page", "new token's bad page"])
@pytest.mark.parametrize(("lengths", "columns"), [([4000, 700], 256), ([2000, 700], 128)], ids=["long", "short"])
def test_indices_that_the_kernel_ahead_is_still_writing(changed, lengths, columns):
    """Decode plans early, behind a kernel that lets it. This cache write does, and ends with the indices."""
    gpu = Target("cuda", "cuda")
    step, new = Step(gpu, 1, lengths), gpu.randn(2, 1, 1, 64)
    fresh, live, other = (torch.zeros(200_000, 1, 520, dtype=torch.int32, device="cuda") for _ in range(3))
    fresh[-1, 0, :514] = torch.cat([step.lengths, step.table.flatten()])
    step.lengths, step.table = live[-1, 0, :2], live[-1, 0, 2:514].view(2, 256)[:, :columns]
    slots, caches = gpu.to(torch.arange(200_000)), [x.view(torch.float32)[None] for x in (live, other)]

    def call():
        rapt.write_cache(*caches, *[fresh.view(torch.float32)] * 2, slots)
        return rapt.flash_attn_with_kvcache(
            step.q, step.k, step.v, new, new, cache_seqlens=step.lengths, block_table=step.table
        )

    graph, out = capture(call)
    live[-1] = fresh[-1]
    stale = (
        step.lengths if changed == "lengths" else step.table if "table" in changed else step.table[0, lengths[0] // 16]
    )
    stale.fill_(9999 if "bad" in changed else 33)
    before = step.k.clone()
    graph.replay()
    before.flatten(0, 1)[[lengths[0], 4096 + lengths[1]]] = new[:, 0]
    assert torch.equal(step.k, before)
    step.lengths += 1
    step.assert_right(out)


def test_devices_must_agree():
    x = torch.zeros(1, 1, 1, 8, device="cuda")
    with pytest.raises(ValueError, match="cache_seqlens is on cpu, expected the device of q, cuda:0"):
        rapt.flash_attn_with_kvcache(x, x, x, cache_seqlens=torch.tensor([1]))
    with pytest.raises(NotImplementedError, match="accept it: cuda"):
        rapt.flash_attn_func(x, x, x, provider="reference")
    pinned = torch.ones(1, 1, 1, 8).pin_memory()
    assert (rapt.flash_attn_func(pinned, pinned, pinned) == 1).all()


@pytest.mark.parametrize(
    ("q_len", "dim", "dtype", "kernel"),
    [
        (1, 128, torch.bfloat16, "decode"),
        (1, 40, torch.float16, "decode"),
        (500, 200, torch.bfloat16, "prefill"),
        (1, 100, torch.bfloat16, "plain"),
        (1, 128, torch.float32, "plain"),
    ],
)
def test_explain_names_the_kernel(q_len, dim, dtype, kernel):
    x = Target("cuda", "cuda").randn(1, q_len, 2, dim, dtype=dtype)
    plan = rapt.explain(rapt.flash_attn_func, x, x, x, provider="cuda:mma")
    assert plan == rapt.Plan("cuda", kernel, tuned=kernel != "plain", capturable=True)


def test_hopper_kernels_are_chosen_by_themselves():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    gpu = Target("cuda", "cuda")
    x, offsets = gpu.randn(500, 2, 128), gpu.tensor([0, 1, 500])
    assert rapt.explain(rapt.flash_attn_func, x[None], x[None], x[None]).kernel == "hopper"
    assert rapt.explain(rapt.flash_attn_func, x[None, :1], x[None], x[None]).kernel == "decode"
    assert rapt.explain(rapt.flash_attn_varlen_func, x, x, x, offsets, offsets, 499, 499).kernel == "decode+hopper"
