"""A whole model with random weights, through one loop in which only the attention and its cache differ."""

import functools
import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rapt.bench import padded, timing
from rapt.generate import graphs, models
from rapt.generate.runners import IMPLEMENTATION, PagedRunner

NEW_TOKENS, PAGE_SIZE = 16, 256
MODELS = ("qwen3-0.6b", "qwen3-4b")
BATCHES = {"2k": [2048], "32k": [32768], "batch32": [256 + (4096 - 256) * (11 * i % 32) // 31 for i in range(32)]}
CASES = [f"{model}-{batch}" for model in MODELS for batch in BATCHES]
PEERS: dict[str, Callable[[], padded.Attention]] = {"sdpa": padded.FastestSdpa, "eager": lambda: padded.eager}
LOGIT_ERROR = 0.1  # relative; rounding in bf16 gives a few hundredths, and a wrong mask about 1

Steps = list[Callable[[], Tensor]]


@dataclass(frozen=True)
class Result:
    name: str
    first_token_ms: dict[str, float]
    between_tokens_ms: dict[str, float]


def _steps(name: str, model: Any, prompts: list[list[int]], fed: Tensor, provider: str | None) -> Steps:
    if name in PEERS:
        model.set_attn_implementation(IMPLEMENTATION)
        peer = padded.PaddedRunner(model, PEERS[name](), prompts, NEW_TOKENS)
        return [peer.prefill, *(functools.partial(peer.decode, tokens, i) for i, tokens in enumerate(fed))]
    runner = PagedRunner(model, NEW_TOKENS, PAGE_SIZE, provider)
    runner.has_whole_layers = False  # so that only the attention differs
    runner.begin([len(prompt) for prompt in prompts])
    decodes = (runner.decode_step(tokens, [len(prompt) + i for prompt in prompts]) for i, tokens in enumerate(fed))
    return [functools.partial(runner.run, step) for step in (*runner.prefill_steps(prompts), *decodes)]


def _time(steps: Steps, rounds: int) -> tuple[Tensor, float, float]:
    """Every step is a graph of its own, which lets sdpa see exactly the keys that exist. Also gives the logits."""
    logits = torch.stack([step().float() for step in steps])
    pool = torch.cuda.graph_pool_handle() if logits.is_cuda else None
    replays = [graphs.capture(step, pool) for step in steps] if pool else steps

    def milliseconds(replay: Callable[[], Tensor]) -> float:
        start = time.perf_counter()
        replay().argmax(-1).tolist()
        return 1000 * (time.perf_counter() - start)

    times = []
    for _ in range(rounds + 1):
        time.sleep(timing.PAUSE_S)
        times.append([milliseconds(replay) for replay in replays])
    del times[0]  # a graph's first replay uploads it
    return logits, statistics.median(t[0] for t in times), statistics.median(ms for t in times for ms in t[1:])


@torch.inference_mode()
def measure(name: str, model: Any, lengths: list[int], peers: list[str], rounds: int, provider: str | None) -> Result:
    """Every contender is fed the same random tokens. They run one after another, as their caches would not all fit."""
    random = functools.partial(torch.randint, model.config.vocab_size, generator=torch.Generator().manual_seed(0))
    prompts, fed = [random((n,)).tolist() for n in lengths], random((NEW_TOKENS - 1, len(lengths))).to(model.device)
    result, logits = Result(name, {}, {}), {}
    for contender in ("rapt", *peers):
        gc.collect()
        torch.cuda.empty_cache()
        try:
            logits[contender], result.first_token_ms[contender], result.between_tokens_ms[contender] = _time(
                _steps(contender, model, prompts, fed, provider), rounds
            )
        except torch.OutOfMemoryError:
            print(f"model/{name} does not fit in this GPU's memory with {contender}", file=sys.stderr)
            if contender == "rapt":
                break
            continue
        error = float(((logits[contender] - logits["rapt"]).norm(dim=-1) / logits["rapt"].norm(dim=-1)).max())
        if not error < LOGIT_ERROR:
            raise ValueError(f"in model/{name}, the logits with {contender} and with Rapt differ by {error:.2g}")
    return result


def run(names: list[str], peers: list[str] | None, rounds: int, provider: str | None) -> Iterator[Result]:
    for name in names:
        if name != "model" and name.removeprefix("model/") not in CASES:
            raise ValueError(f"there is no workload {name!r}; the suite model has {', '.join(CASES)}")
    for shape in MODELS:
        batches = [batch for batch in BATCHES if {"model", f"model/{shape}-{batch}"} & set(names)]
        model = batches and models.load(shape, models.shape_config(shape), True, torch.bfloat16, torch.device("cuda"))
        for batch in batches:
            rivals = [peer for peer in PEERS if peers is None or peer in peers]
            yield measure(f"{shape}-{batch}", model, BATCHES[batch], rivals, rounds, provider)


def cells(results: list[Result]) -> list[list[str]]:
    names = list(dict.fromkeys(name for r in results for name in r.first_token_ms))

    def row(r: Result) -> list[str]:
        both = (r.first_token_ms, r.between_tokens_ms)
        return [r.name, *(f"{times[name]:.2f}" if name in times else "-" for times in both for name in names)]

    return [
        ["model (ms)", *(f"{part}: {name}" for part in ("first token", "between") for name in names)],
        *map(row, results),
    ]
