"""Clocks. Each takes a contender's calls, one for each copy of the input, and gives a function that times a round
and returns the microseconds of one call."""

import functools
import statistics
import time
from collections.abc import Callable, Sequence

import torch

import rapt

COLD_BYTES = 256 << 20  # several times any last-level cache
GRAPH_CALLS = 16
LONG_CALL_US = 2000  # a graph of one such call is enough
REPLAYS = 15
FOREIGN_ELEMENTS = 4096
PAUSE_S = 0.2  # lets the GPU's clock recover from the last contender
CPU_CALLS = 3

Calls = Sequence[Callable[[], object]]


def _gpu_microseconds(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(1000 * start.elapsed_time(end))


def _replay_microseconds(graph: torch.cuda.CUDAGraph) -> float:
    """Queued back to back, so that no replay's time holds the host's delay in launching it."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return float(1000 * statistics.median(marks[i].elapsed_time(marks[i + 1]) for i in range(REPLAYS)))


@functools.cache
@torch.inference_mode(False)  # it is written outside that mode too
def _foreign_data() -> torch.Tensor:
    return torch.zeros(FOREIGN_ELEMENTS, device="cuda").add_(1)


@functools.cache
def _capturing_stream() -> torch.cuda.Stream:
    """Libraries keep a workspace for each stream."""
    return torch.cuda.Stream()


def _graph_of(calls: Calls, count: int) -> torch.cuda.CUDAGraph:
    """As in a model, a foreign kernel stands before each call. Back to back, calls would overlap each other."""
    graph, data = torch.cuda.CUDAGraph(), _foreign_data()
    # torch.cuda.graph would collect garbage and empty the allocator's cache for every graph.
    stream = _capturing_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            for i in range(count):
                data.add_(1)
                calls[i % len(calls)]()
        finally:
            graph.capture_end()
    return graph


def graph_clock(calls: Calls) -> Callable[[], float]:
    for call in calls:
        call()
    torch.cuda.synchronize()
    count = 1 if _gpu_microseconds(calls[0]) > LONG_CALL_US else -(-GRAPH_CALLS // len(calls)) * len(calls)
    graph, foreign = _graph_of(calls, count), _graph_of([lambda: None], count)

    def measure() -> float:
        _evictor("cuda").sum()  # a kernel that asks L2 to drop its lines first never displaces inputs left there
        time.sleep(PAUSE_S)
        return (_replay_microseconds(graph) - _replay_microseconds(foreign)) / count

    measure.calls = calls  # type: ignore[attr-defined]  # the graph reads their tensors
    return measure


@functools.cache
def _evictor(device: str) -> torch.Tensor:
    return torch.rand(COLD_BYTES // 4, device=device)


def cpu_clock(calls: Calls) -> Callable[[], float]:
    def once(call: Callable[[], object]) -> float:
        _evictor("cpu").sum()
        start = time.perf_counter()
        call()
        return 1e6 * (time.perf_counter() - start)

    return lambda: statistics.median(statistics.mean(map(once, calls)) for _ in range(CPU_CALLS))


def host_microseconds(provider: str | None) -> dict[str, float]:
    """What one paged decode call costs the Python thread that makes it. The GPU's queue never fills."""
    q = torch.randn(1, 1, 32, 128, dtype=torch.bfloat16, device="cuda")
    k, v = torch.randn(2, 1, 256, 8, 128, dtype=torch.bfloat16, device="cuda")
    lengths, table = torch.tensor([100], device="cuda"), torch.tensor([[0]], device="cuda")

    def burst(out: torch.Tensor | None, count: int = 200) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            rapt.flash_attn_with_kvcache(
                q, k, v, cache_seqlens=lengths, block_table=table, causal=True, out=out, provider=provider
            )
        return 1e6 * (time.perf_counter() - start) / count

    with torch.inference_mode():
        outs = {"allocating": None, "given_out": torch.empty_like(q)}
        return {name: statistics.median(burst(out) for _ in range(25)) for name, out in outs.items()}
